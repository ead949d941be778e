//! `benchmark`: times a function, a region or a snippet inside a real process. docs/benchmark-method.md explains how.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "without the engine, only the columns are used"))]

#[cfg(target_arch = "x86_64")]
mod engine;
mod request;
mod rows;

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Provenance;
use perfql_base::{Job, Measurement, Output, Result};
pub use perfql_code::inputs::{Assignment, Key, Slot, Sweep};
pub use request::{Backend, Branch, Level, Mode, Request, State, Temperature, resolve_events};

impl Measurement for Request {
    fn schema(&self) -> SchemaRef {
        rows::columns(self, &[], &Provenance::default()).schema()
    }

    #[cfg(target_arch = "x86_64")]
    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let provenance = Provenance::now();
        // All at once, so that the rest of the query does not compete with the series that are still to come.
        let series = engine::measure(self, job)?;
        let rows: Vec<_> = series.iter().flat_map(rows::Series::rows).collect();
        output.emit(rows::columns(self, &rows, &provenance).into_batch()?)
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn run(&self, _: &Job, _: &mut dyn Output) -> Result<()> {
        perfql_base::fail!("it needs x86-64; on this machine, use counting() to measure whole programs")
    }
}
