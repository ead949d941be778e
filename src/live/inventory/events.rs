//! `events()`.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Columns;
use perfql_base::event_set::{EventSet, Member};
use perfql_base::{Job, Measurement, Output, Result};
use perfql_linux::events::{Catalog, Event, EventKind, Listed};

pub struct Events;

fn columns(rows: &[(Listed, bool)]) -> Columns<'_, (Listed, bool)> {
    Columns::of(rows)
        .column("name", |(event, _)| event.name.as_str())
        .column("kind", |(event, _)| event.kind.name())
        .column("pmu", |(event, _)| event.pmu.as_deref())
        .column("description", |(event, _)| event.description.as_deref())
        .column("available", |(_, available)| *available)
}

/// Some events can be opened only behind a leader, which then answers for them.
fn opens(set: &EventSet, group: &[Member]) -> bool {
    let (leader, encoding) = group[0];
    set.counted[leader].probe(encoding).is_ok()
}

fn can_count(set: &EventSet) -> bool {
    set.shown.iter().all(|event| event.kind == EventKind::Tool) || set.groups().iter().any(|group| opens(set, group))
}

/// Whether every event of a list is known, and can be counted here.
pub fn can_count_all(list: &str) -> bool {
    let Ok(set) = EventSet::resolve(&Catalog::system(), &[list]) else { return false };
    let is_encoded =
        |event: &Event| matches!(event.kind, EventKind::Tool | EventKind::Topdown) || !event.encodings.is_empty();
    set.counted.iter().all(is_encoded) && set.groups().iter().all(|group| opens(&set, group))
}

impl Measurement for Events {
    fn schema(&self) -> SchemaRef {
        columns(&[]).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let catalog = Catalog::system();
        let probe = |name: &str| EventSet::resolve(&catalog, &[name]).is_ok_and(|set| can_count(&set));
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
