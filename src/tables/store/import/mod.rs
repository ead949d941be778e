//! Other tools' results, read into the columns of `benchmark` and `counting`.

pub mod criterion;
mod json;
mod perf_stat;

use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use arrow::array::{RecordBatch, TimestampNanosecondArray};
use perfql_base::access::Access;
use perfql_base::columns::Columns;
use perfql_base::{Result, failure};

pub const KINDS: &str = "perf stat -x or -j, Google Benchmark's JSON, hyperfine's JSON, or Criterion";
/// Far more than any of these tools writes.
pub const MAX_BYTES: u64 = 1 << 30;
/// An event that was given one of these names, or none, gets a suffix.
const OWN_COLUMNS: [&str; 14] = [
    "",
    "name",
    "run",
    "operations",
    "time",
    "cpu",
    "exit_code",
    "running",
    "counters",
    "config",
    "measurement_id",
    "measured_at",
    "host",
    "cpu_model",
];

#[derive(Clone, Debug, Default, PartialEq)]
struct Row {
    name: String,
    /// Tells apart the measurements of one file. Those tools never interleave them.
    measurement: usize,
    run: i64,
    /// Its number within the run, where a run has several.
    sample: Option<i64>,
    operations: Option<i64>,
    time: Option<i64>,
    cpu: Option<i64>,
    cgroup: Option<String>,
    exit_code: Option<i64>,
    /// By column. Each is a total, in nanoseconds if it is a time.
    events: Vec<(String, Option<f64>)>,
    running: Vec<(String, Option<f64>)>,
    /// Google Benchmark's user counters, which may be totals, rates or means.
    counters: Vec<(String, Option<f64>)>,
}

#[derive(Debug, Default)]
struct Imported {
    rows: Vec<Row>,
    /// The name under which Criterion saved the results.
    baseline: Option<String>,
    host: Option<String>,
    /// Nanoseconds since 1970.
    measured_at: Option<i64>,
    notices: Vec<String>,
}

/// `None` if the file is of none of these kinds.
pub fn read(path: &Path, bytes: &[u8], access: &Access, notices: &mut Vec<String>) -> Result<Option<RecordBatch>> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let imported = if criterion::is_samples_file(path) {
        criterion::read(path, text, access).map(Some)
    } else if text.starts_with('{') && !text.contains("\"counter-value\"") {
        json::read(text)
    } else {
        perf_stat::read(text, &stem)
    };
    let Some(mut imported) = imported.map_err(|problem| failure!("cannot read {}: {problem}", path.display()))? else {
        return Ok(None);
    };
    notices.extend(imported.notices.iter().map(|notice| format!("{}: {notice}", path.display())));
    let modified = path
        .metadata()
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let measured_at = imported.measured_at.or(modified.map(|since| since.as_micros() as i64 * 1000));
    for row in &mut imported.rows {
        let clashing = row.events.iter_mut().chain(&mut row.running).filter(|(name, _)| OWN_COLUMNS.contains(&&**name));
        clashing.for_each(|(name, _)| name.push_str("_event"));
    }
    table(&imported, path, measured_at).map(Some)
}

fn table(imported: &Imported, path: &Path, measured_at: Option<i64>) -> Result<RecordBatch> {
    type Named = fn(&Row) -> &Vec<(String, Option<f64>)>;
    let rows = &imported.rows;
    fn add_named<'a>(mut columns: Columns<'a, Row>, rows: &[Row], named: Named) -> Columns<'a, Row> {
        for (name, _) in rows.iter().flat_map(named) {
            if !columns.has(name) {
                columns = columns
                    .column(name, |row| named(row).iter().find(|(own, _)| own == name).and_then(|(_, value)| *value));
            }
        }
        columns
    }
    let mut columns = Columns::of(rows)
        .column("name", |row| row.name.as_str())
        .column("run", |row| row.run)
        .column("operations", |row| row.operations.unwrap_or(1))
        .column("time", |row| row.time)
        .column("cpu", |row| row.cpu)
        .column("exit_code", |row| row.exit_code);
    if rows.iter().any(|row| row.sample.is_some()) {
        columns = columns.column("sample", |row| row.sample);
    }
    if imported.baseline.is_some() {
        columns = columns.column("baseline", |_| imported.baseline.as_deref());
    }
    // As part of the setting, so that a cgroup is never added to the one that it is in.
    if rows.iter().any(|row| row.cgroup.is_some()) {
        columns = columns.nested("config", |config| config.column("cgroup", |row| row.cgroup.as_deref()));
    }
    columns = add_named(columns, rows, |row| &row.events);
    for (name, named) in [("running", (|row| &row.running) as Named), ("counters", |row| &row.counters)] {
        if rows.iter().any(|row| !named(row).is_empty()) {
            columns = columns.nested(name, |fields| add_named(fields, rows, named));
        }
    }
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    columns
        .column("measurement_id", |row| format!("{}#{}", path.display(), row.measurement))
        .array(
            "measured_at",
            Arc::new(TimestampNanosecondArray::from(vec![measured_at; rows.len()]).with_timezone("UTC")),
        )
        .column("host", |_| imported.host.as_deref())
        .column("cpu_model", |_| None::<&str>)
        .into_batch()
}
