//! `cpus()`.

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Columns;
use perfql_base::{Job, Measurement, Output, Result};
use perfql_linux::topology::{Cpu, Model, online_cpus};
use perfql_linux::{placement, tsc};

pub struct Cpus;

fn columns(cpus: &[Cpu]) -> Columns<'_, Cpu> {
    let allowed = placement::allowed_cpus();
    let bytes = |size: Option<u64>| size.map(|size| size as i64);
    Columns::of(cpus)
        .column("cpu", |cpu| cpu.id as i64)
        .column("core", |cpu| cpu.core)
        .column("socket", |cpu| cpu.socket)
        .column("numa", |cpu| cpu.node)
        .column("siblings", |cpu| cpu.siblings.iter().map(|id| *id as i64).collect::<Vec<_>>())
        .column("core_type", |cpu| cpu.core_type)
        .column("allowed", |cpu| allowed.contains(&cpu.id))
        .column("vendor", |_| Model::get().vendor.as_deref())
        .column("model", |_| Model::get().name.as_deref())
        .column("tsc_frequency", |_| tsc::frequency().map(|hz| (hz / 1e4).round() * 1e4))
        .column("max_frequency", |cpu| cpu.max_frequency_hz)
        .column("l1d_size", |cpu| bytes(cpu.caches.l1d))
        .column("l1i_size", |cpu| bytes(cpu.caches.l1i))
        .column("l2_size", |cpu| bytes(cpu.caches.l2))
        .column("l3_size", |cpu| bytes(cpu.caches.l3))
        .column("line_size", |cpu| bytes(cpu.caches.line))
}

impl Measurement for Cpus {
    fn schema(&self) -> SchemaRef {
        columns(&[]).schema()
    }

    fn run(&self, _: &Job, output: &mut dyn Output) -> Result<()> {
        output.emit(columns(&online_cpus().into_iter().map(Cpu::read).collect::<Vec<_>>()).into_batch()?)
    }
}
