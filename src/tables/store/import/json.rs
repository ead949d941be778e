//! The JSON of Google Benchmark and of hyperfine.

use perfql_linux::events::column_name;
use serde_json::Value;

use super::{Imported, Row};

pub(super) fn read(text: &str) -> Result<Option<Imported>, String> {
    if !text.contains("\"benchmarks\"") && !text.contains("\"results\"") {
        return Ok(None);
    }
    // Google Benchmark writes these, which JSON does not have.
    let text = ["-Infinity", "Infinity", "-NaN", "NaN"]
        .iter()
        .fold(text.to_owned(), |text, word| text.replace(&format!("\": {word}"), "\": null"));
    let root: Value = serde_json::from_str(&text).map_err(|error| format!("it is damaged JSON ({error})"))?;
    match (root["benchmarks"].as_array(), root["results"].as_array()) {
        (Some(benchmarks), _) => google_benchmark(&root["context"], &with_run_types(benchmarks)).map(Some),
        (_, Some(results)) => hyperfine(results).map(Some),
        _ => Ok(None),
    }
}

const BOOKKEEPING: [&str; 8] = [
    "family_index",
    "per_family_instance_index",
    "repetitions",
    "repetition_index",
    "threads",
    "iterations",
    "real_time",
    "cpu_time",
];

/// Far more statistics than a benchmark defines.
const MAX_AGGREGATES: usize = 32;

/// Old versions write no `run_type`. There, `NAME_mean` starts the aggregates of NAME, among which is `NAME_stddev`.
fn with_run_types(benchmarks: &[Value]) -> Vec<Value> {
    let name_of = |entry: &Value| entry["name"].as_str().unwrap_or_default().to_owned();
    let mut entries = benchmarks.to_vec();
    for (position, entry) in benchmarks.iter().enumerate() {
        if !entry.is_object() || entry.get("run_type").is_some() {
            continue;
        }
        if entry.get("big_o").or(entry.get("rms")).is_some() {
            entries[position]["run_type"] = "aggregate".into();
        }
        let name = name_of(entry);
        let Some(base) = name.strip_suffix("_mean") else { continue };
        // A benchmark that is itself called NAME_max has its own number of iterations.
        let statistic = |later: &Value| {
            let has_same_count = later["iterations"] == entry["iterations"] || later["iterations"] == 0;
            let statistic = name_of(later).strip_prefix(base)?.strip_prefix('_')?.to_owned();
            has_same_count.then_some(statistic)
        };
        let statistics: Vec<String> = benchmarks[position..].iter().take(MAX_AGGREGATES).map_while(statistic).collect();
        let is_repeated = statistics.get(1) == statistics.first();
        if !is_repeated && statistics.iter().any(|statistic| statistic == "stddev") {
            for (aggregate, statistic) in entries[position..].iter_mut().zip(statistics) {
                aggregate["run_type"] = "aggregate".into();
                aggregate["run_name"] = base.into();
                aggregate["aggregate_name"] = statistic.into();
            }
        }
    }
    entries
}

/// Each repetition counts as a run.
fn google_benchmark(context: &Value, benchmarks: &[Value]) -> Result<Imported, String> {
    let date = context["date"]
        .as_str()
        .and_then(|date| arrow::compute::kernels::cast_utils::string_to_timestamp_nanos(date).ok());
    let mut imported =
        Imported { host: context["host_name"].as_str().map(str::to_owned), measured_at: date, ..Imported::default() };
    let is_aggregate = |entry: &Value| entry["run_type"] == "aggregate";
    for entry in benchmarks {
        let name = entry["run_name"].as_str().or(entry["name"].as_str()).ok_or("a benchmark has no name")?;
        let earlier = imported.rows.iter().rev().find(|row| row.name == name);
        if entry["error_occurred"] == true || entry["skipped"] == true {
            imported.notices.push(format!("{name} was skipped or failed, and has no rows"));
            continue;
        } else if is_aggregate(entry) && (earlier.is_some() || entry["aggregate_name"] != "mean") {
            continue;
        } else if is_aggregate(entry) {
            imported.notices.push(
                "it has only aggregates, so each mean is one run; leave out --benchmark_report_aggregates_only".into(),
            );
        }
        let unit = [("ns", 1.0), ("us", 1e3), ("ms", 1e6), ("s", 1e9)]
            .into_iter()
            .find(|(unit, _)| entry["time_unit"] == *unit);
        let (_, nanoseconds) =
            unit.ok_or_else(|| format!("{name} has the unknown time_unit {}", entry["time_unit"]))?;
        let operations = if is_aggregate(entry) {
            1
        } else {
            entry["iterations"].as_i64().ok_or_else(|| format!("{name} has no iterations"))?
        };
        let total = |key: &str, scale: f64| entry[key].as_f64().map(|each| each * scale * operations as f64);
        let mut row = Row {
            name: name.into(),
            measurement: earlier.map_or(imported.rows.len(), |row| row.measurement),
            run: earlier.map_or(0, |row| row.run + 1),
            operations: Some(operations),
            events: vec![
                ("duration_time".into(), total("real_time", nanoseconds)),
                ("cpu_time".into(), total("cpu_time", nanoseconds)),
            ],
            ..Row::default()
        };
        for (key, value) in entry
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, value)| value.is_number() && !BOOKKEEPING.contains(&key.as_str()))
        {
            // These come from --benchmark_perf_counters, for one iteration.
            match key.as_str() {
                "CYCLES" | "INSTRUCTIONS" | "BRANCHES" | "BRANCH-MISSES" | "CACHE-MISSES" => {
                    row.events.push((column_name(key), total(key, 1.0)))
                }
                _ => row.counters.push((column_name(key), value.as_f64())),
            }
        }
        imported.rows.push(row);
    }
    Ok(imported)
}

/// For a run that a signal ended, to which hyperfine gives no exit code.
const KILLED: i64 = -1;

fn hyperfine(results: &[Value]) -> Result<Imported, String> {
    let mut rows = Vec::new();
    for (measurement, result) in results.iter().enumerate() {
        let (name, times) = result["command"]
            .as_str()
            .zip(result["times"].as_array())
            .ok_or("a result lacks its command or its times")?;
        rows.extend(times.iter().enumerate().map(|(run, seconds)| Row {
            name: name.into(),
            measurement,
            run: run as i64,
            exit_code: result["exit_codes"].get(run).map(|code| code.as_i64().unwrap_or(KILLED)),
            events: vec![("duration_time".into(), seconds.as_f64().map(|seconds| seconds * 1e9))],
            ..Row::default()
        }));
    }
    Ok(Imported { rows, ..Imported::default() })
}
