//! From COPY's format and OPTIONS, which are DataFusion's, to an encoder.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::config::{ConfigFileType, TableOptions};
use datafusion::common::file_options::csv_writer::CsvWriterOptions;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::file::properties::WriterPropertiesBuilder;
use perfql_tables::export::{Csv, CsvStyle, Ipc, Json, NewEncoder, Parquet};

pub type Options = HashMap<String, String>;

/// `None` for a format that an embedding program has added.
pub fn encoder_for(format: &str, mut options: Options, state: &SessionState) -> Result<Option<NewEncoder>> {
    Ok(Some(match format {
        "csv" => {
            let guards_formulas = take_switch(&mut options, "format.guard_formulas")?.unwrap_or(true);
            let csv = parsed(ConfigFileType::CSV, &options, state)?.csv;
            refuse_compression(csv.compression)?;
            let options = CsvWriterOptions::try_from(&csv)?.writer_options;
            let style = CsvStyle { options, guards_formulas, marks_text: true, escape: None };
            Arc::new(move |schema| Ok(Box::new(Csv::new(schema, style.clone())?)))
        }
        "json" => {
            let json = parsed(ConfigFileType::JSON, &options, state)?.json;
            refuse_compression(json.compression)?;
            Arc::new(move |schema| Ok(Box::new(Json::new(schema, !json.newline_delimited))))
        }
        "parquet" => {
            let mut parquet = parsed(ConfigFileType::PARQUET, &options, state)?.parquet;
            // Arrow's writer adds the schema itself, which DataFusion would otherwise insist on doing.
            let skips_schema = std::mem::replace(&mut parquet.global.skip_arrow_metadata, true);
            let properties = WriterPropertiesBuilder::try_from(&parquet)?.build();
            let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(skips_schema);
            Arc::new(move |schema| Ok(Box::new(Parquet::new(schema, options.clone())?)))
        }
        "arrow" => Arc::new(|schema| Ok(Box::new(Ipc::new(schema)?))),
        _ => return Ok(None),
    }))
}

/// Removes an option that is `true` or `false`.
pub fn take_switch(options: &mut Options, key: &str) -> Result<Option<bool>> {
    match options.remove(key).map(|value| value.trim().to_lowercase()).as_deref() {
        None => Ok(None),
        Some("true") => Ok(Some(true)),
        Some("false") => Ok(Some(false)),
        Some(other) => plan_err!("{} is true or false, not '{other}'", key.trim_start_matches("format.")),
    }
}

fn parsed(format: ConfigFileType, options: &Options, state: &SessionState) -> Result<TableOptions> {
    let mut all = state.default_table_options();
    all.set_config_format(format);
    all.alter_with_string_hash_map(options)?;
    Ok(all)
}

fn refuse_compression(compression: CompressionTypeVariant) -> Result<()> {
    if compression.is_compressed() {
        return plan_err!("CSV and JSON are written uncompressed; write Parquet, or pipe the rows to a compressor");
    }
    Ok(())
}
