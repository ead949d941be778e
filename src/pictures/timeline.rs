//! Calls in the Trace Event Format, which Perfetto and the Firefox Profiler show on a timeline.

use arrow::array::{Array, AsArray, Float64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Schema};
use perfql_base::stacks::{integers, texts};
use serde_json::json;

use crate::Result;

const COLUMNS: [&str; 7] = ["name", "start", "finish", "duration_time", "pid", "tid", "call_id"];
const NANOSECONDS_PER_MICROSECOND: f64 = 1000.0;

/// The events so far, each after a comma.
#[derive(Default)]
pub struct Timeline {
    events: Vec<u8>,
    /// The rows that have no place in time.
    pub left_out: usize,
}

impl Timeline {
    pub fn suits(schema: &Schema) -> bool {
        let has = |name: &str| schema.index_of(name).is_ok();
        has("name") && has("start") && (has("finish") || has("duration_time"))
    }

    pub fn reads(column: &str) -> bool {
        COLUMNS.contains(&column)
    }

    pub fn size(&self) -> usize {
        self.events.len()
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let nulls = arrow::array::new_null_array(&DataType::Int64, batch.num_rows());
        let column = |name: &str| batch.column_by_name(name).unwrap_or(&nulls);
        let number = |name: &str| -> Result<Float64Array> {
            Ok(cast(column(name), &DataType::Float64)?.as_primitive::<Float64Type>().clone())
        };
        let (starts, finishes, durations) = (number("start")?, number("finish")?, number("duration_time")?);
        let (pids, tids, ids) = (integers(column("pid"))?, integers(column("tid"))?, integers(column("call_id"))?);
        for (row, name) in texts(column("name"))?.iter().enumerate() {
            let at = |times: &Float64Array| times.is_valid(row).then(|| times.value(row));
            let id = |ids: &arrow::array::Int64Array| ids.is_valid(row).then(|| ids.value(row));
            // A duration leaves the probes out, so a caller's may end before its last callee does.
            let length = at(&finishes).zip(at(&starts)).map(|(finish, start)| finish - start).or(at(&durations));
            let Some((start, length)) = at(&starts).zip(length) else {
                self.left_out += 1;
                continue;
            };
            let event = json!({
                "ph": "X",
                "cat": "call",
                "name": name.unwrap_or("?"),
                "ts": start / NANOSECONDS_PER_MICROSECOND,
                "dur": length / NANOSECONDS_PER_MICROSECOND,
                "pid": id(&pids).unwrap_or(1),
                "tid": id(&tids).unwrap_or(1),
                "args": {"data": {"call_id": id(&ids), "duration_time": at(&durations)}},
            });
            self.events.extend(b",\n");
            serde_json::to_writer(&mut self.events, &event).map_err(std::io::Error::from)?;
        }
        Ok(())
    }

    pub fn write(&self) -> Vec<u8> {
        let events = self.events.get(1..).unwrap_or_default();
        [b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[", events, b"\n]}\n"].concat()
    }
}
