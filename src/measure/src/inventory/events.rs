//! `events()`.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use perfql_linux::events::{Catalog, Event, EventKind, Listed};

use crate::columns::Columns;
use crate::{Job, Measurement, Output, Result};

pub struct Events;

fn columns(rows: &[(Listed, bool)]) -> Columns<'_, (Listed, bool)> {
    Columns::of(rows)
        .column("name", |(event, _)| event.name.as_str())
        .column("kind", |(event, _)| event.kind.name())
        .column("pmu", |(event, _)| event.pmu.as_deref())
        .column("description", |(event, _)| event.description.as_deref())
        .column("available", |(_, available)| *available)
}

fn can_count(event: &Event) -> bool {
    event.kind == EventKind::Tool || event.encodings.iter().any(|encoding| event.probe(encoding).is_ok())
}

impl Measurement for Events {
    fn schema(&self) -> SchemaRef {
        columns(&[]).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let catalog = Catalog::system();
        let probe = |name: &str| catalog.resolve(&[name]).is_ok_and(|events| events.iter().all(can_count));
        // Closing a tracepoint takes the kernel tens of milliseconds, so one of each kind answers for the rest.
        let mut tracepoints = HashMap::new();
        let mut rows = Vec::new();
        for event in catalog.list() {
            job.check_cancelled()?;
            let available = output.wants("available")
                && match event.kind {
                    EventKind::Tracepoint => {
                        let kind = ["syscalls:", "ftrace:"].map(|system| event.name.starts_with(system));
                        *tracepoints.entry(kind).or_insert_with(|| probe(&event.name))
                    }
                    _ => probe(&event.name),
                };
            rows.push((event, available));
        }
        output.emit(columns(&rows).into_batch()?)
    }
}
