//! Internal to perfql: `benchmark`, which times a function, a region or a snippet inside a real process.
//!
//! docs/method.md explains the method, and docs/architecture.md how the modules fit together.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "without the harness, only the columns are used"))]

#[cfg(target_arch = "x86_64")]
mod codegen;
#[cfg(target_arch = "x86_64")]
mod harness;
#[cfg(target_arch = "x86_64")]
mod in_place;
#[cfg(target_arch = "x86_64")]
mod inputs;
#[cfg(target_arch = "x86_64")]
mod measure;
#[cfg(target_arch = "x86_64")]
mod placement;
#[cfg(target_arch = "x86_64")]
mod program;
#[cfg(target_arch = "x86_64")]
mod ranges;
#[cfg(target_arch = "x86_64")]
mod replay;
mod request;
mod rows;
mod suite;
#[cfg(target_arch = "x86_64")]
mod target;

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Provenance;
use perfql_base::{Job, Measurement, Output, Result};
pub use perfql_code::inputs::Sweep;
pub use request::{Backend, Branch, Calls, Inputs, Level, Mode, Request, State, Temperature, resolve_events};

impl Measurement for Request {
    fn schema(&self) -> SchemaRef {
        rows::columns(self, &[], &Provenance::default()).schema()
    }

    #[cfg(target_arch = "x86_64")]
    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        const BATCH_ROWS: usize = 8192;
        let provenance = Provenance::now();
        // No row goes out before all are measured, so that the rest of the query does not compete with the target.
        let measure = |request: &Self| match request.calls {
            Some(Calls::All) => in_place::measure(request, job),
            _ => measure::measure(request, job),
        };
        let mut series = Vec::new();
        if self.is_suite() {
            for member in self.members(job)? {
                let own = measure(&member.request)?.into_iter();
                series.extend(own.map(|own| rows::Series { symbol: Some(member.symbol.clone()), ..own }));
            }
        } else {
            series = measure(self)?;
        }
        let mut rows = series.iter().flat_map(rows::Series::rows).peekable();
        while rows.peek().is_some() {
            // The values of `data` are built once for each batch, so they all go in one.
            let batch: Vec<_> = rows.by_ref().take(if self.data.is_some() { usize::MAX } else { BATCH_ROWS }).collect();
            output.emit(rows::columns(self, &batch, &provenance).into_batch()?)?;
        }
        Ok(())
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn run(&self, _: &Job, _: &mut dyn Output) -> Result<()> {
        perfql_base::fail!("it needs x86-64; on this machine, use counting() to measure whole programs")
    }
}
