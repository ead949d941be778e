//! The table of a measurement: all its scans in one statement share one run.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use perfql_base::{Measurement, lock};

use super::run::{Run, Work};
use super::{projected, scan_of};
use crate::arguments::Arguments;
use crate::declaration::Source;
use crate::file_uses::{self, FileUse};

pub struct MeasuredTable {
    schema: SchemaRef,
    work: Work,
    pub file_uses: Vec<FileUse>,
    /// The run of each statement that is under way, by the time at which that started. Its plan keeps a run alive.
    runs: Mutex<Vec<(Option<i64>, Weak<Run>)>>,
}

impl MeasuredTable {
    pub fn new(source: &'static Source, measurement: Box<dyn Measurement>, arguments: &Arguments) -> Result<Self> {
        Ok(Self {
            schema: measurement.schema(),
            work: Work { source, measurement: measurement.into(), host: Arc::clone(&arguments.host) },
            file_uses: file_uses::of_call(source, arguments)?,
            runs: Mutex::default(),
        })
    }

    pub fn is_large(&self) -> bool {
        self.work.measurement.is_large()
    }

    fn run_of(&self, session: &dyn Session) -> Arc<Run> {
        let statement =
            session.execution_props().query_execution_start_time.and_then(|time| time.timestamp_nanos_opt());
        let mut runs = lock(&self.runs);
        runs.retain(|(_, run)| run.strong_count() > 0);
        let planned = runs.iter().filter(|(owner, _)| *owner == statement).filter_map(|(_, run)| run.upgrade());
        // A frame that is executed again keeps its start time, but by then its first run has started.
        planned.into_iter().find(|run| !run.has_started()).unwrap_or_else(|| {
            let run = Arc::new(Run::new(self.work.clone()));
            runs.push((statement, Arc::downgrade(&run)));
            run
        })
    }
}

#[async_trait]
impl TableProvider for MeasuredTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema = projected(&self.schema, projection)?;
        let run = self.run_of(session);
        run.add_scan(&schema);
        scan_of(schema, vec![Box::new(move |_| Arc::clone(&run).read())], limit)
    }
}

impl fmt::Debug for MeasuredTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.work.source.name)
    }
}
