//! Runs each sqllogictest file of tests/sql in a context of its own.

use arrow::util::display::{ArrayFormatter, FormatOptions};
use perfql::datafusion::common::DataFusionError;
use perfql::datafusion::prelude::SessionContext;
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};
use tokio::runtime::Runtime;

use crate::support::in_repository;

struct Database {
    runtime: Runtime,
    context: SessionContext,
}

impl DB for Database {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, DataFusionError> {
        let batches = self.runtime.block_on(async { perfql::sql(&self.context, sql).await?.collect().await })?;
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = Vec::new();
        for batch in &batches {
            let columns: Vec<_> =
                batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &options).unwrap()).collect();
            rows.extend((0..batch.num_rows()).map(|row| columns.iter().map(|c| c.value(row).to_string()).collect()));
        }
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }
}

#[test]
fn every_file_gives_its_expected_rows() {
    let files: Vec<_> = in_repository("tests/sql").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    let run = |file| {
        let mut runner = Runner::new(|| async {
            let context = SessionContext::new();
            perfql::register_with(&context, perfql::Options::default().on_notice(|_| {}))?;
            Ok(Database { runtime: Runtime::new()?, context })
        });
        let records = sqllogictest::parse_file(file).unwrap();
        let failures = records.into_iter().filter_map(|record| runner.run(record).err());
        failures.map(|failure| failure.display(false).to_string()).collect::<Vec<_>>()
    };
    let failures: Vec<String> = files.iter().flat_map(run).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
