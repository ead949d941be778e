//! Criterion's folder, `target/criterion`.
//!
//! Each benchmark has a folder in it, and that has one for each set of results: `new` for the latest, `base` for a copy
//! of those, and any that `--save-baseline` named.

use std::io::Read;
use std::path::Path;

use perfql_base::access::Access;
use serde_json::Value;

use super::{Imported, MAX_BYTES, Row};

/// The files of one set of results that are read.
const SAMPLES: &str = "sample.json";
const DESCRIPTION: &str = "benchmark.json";
const LATEST: &str = "new";
/// A benchmark is named by a group, a function and a value, each of which is a folder.
const MAX_NAME_PARTS: usize = 3;

fn is_results(folder: &Path) -> bool {
    folder.join(SAMPLES).is_file() && folder.join(DESCRIPTION).is_file()
}

pub(super) fn is_samples_file(path: &Path) -> bool {
    path.ends_with(SAMPLES) && path.with_file_name(DESCRIPTION).is_file()
}

/// Whether this is a part of Criterion's folder other than the samples of the latest results.
pub fn is_extra(path: &Path) -> bool {
    let (Some(name), Some(parent)) = (path.file_name(), path.parent()) else { return false };
    if !path.is_dir() {
        name != SAMPLES && is_results(parent)
    } else if is_results(path) {
        name != LATEST && is_results(&parent.join(LATEST))
    } else {
        // A benchmark may have one of these names too.
        (name == "report" || name == "change")
            && !has_results(path, MAX_NAME_PARTS)
            && has_results(parent, MAX_NAME_PARTS + 1)
    }
}

/// Whether there are results at most `depth` folders below this one.
fn has_results(folder: &Path, depth: usize) -> bool {
    let mut inside = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    depth > 0 && inside.any(|path| is_results(&path) || has_results(&path, depth - 1))
}

/// All of the samples come from one process, so they are one run.
pub(super) fn read(path: &Path, text: &str, access: &Access) -> Result<Imported, String> {
    let samples: Value = serde_json::from_str(text).map_err(|error| format!("it is damaged JSON ({error})"))?;
    let description = description_beside(path, access).map_err(|error| format!("{DESCRIPTION} beside it: {error}"))?;
    let name = description["full_id"].as_str().ok_or_else(|| format!("{DESCRIPTION} beside it has no full_id"))?;
    // Older versions write a pair of lists.
    let list = |key: &str, position: usize| samples.get(key).or(samples.get(position))?.as_array();
    let lists = list("iters", 0).zip(list("times", 1)).filter(|(iterations, times)| iterations.len() == times.len());
    let (iterations, times) = lists.ok_or("it lacks a time for each number of iterations")?;
    let throughputs = description["throughput"].as_object().into_iter().flatten();
    let counters: Vec<_> = throughputs.map(|(unit, amount)| (unit.to_lowercase(), amount.as_f64())).collect();
    let mut rows = Vec::new();
    for (sample, (iterations, nanoseconds)) in (0..).zip(iterations.iter().zip(times)) {
        let operations = iterations.as_f64().filter(|count| *count >= 1.0 && count.fract() == 0.0);
        rows.push(Row {
            name: name.into(),
            sample: Some(sample),
            operations: Some(operations.ok_or_else(|| format!("{iterations} is no number of iterations"))? as i64),
            events: vec![("duration_time".into(), nanoseconds.as_f64())],
            counters: counters.clone(),
            ..Row::default()
        });
    }
    let folder = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.file_name()?.to_owned()));
    Ok(Imported { rows, baseline: folder.map(|name| name.to_string_lossy().into_owned()), ..Imported::default() })
}

fn description_beside(samples: &Path, access: &Access) -> std::io::Result<Value> {
    let mut text = String::new();
    access.open(&samples.with_file_name(DESCRIPTION))?.take(MAX_BYTES).read_to_string(&mut text)?;
    Ok(serde_json::from_str(&text)?)
}
