//! `profile`: every call of a running program's functions.

mod attach;
mod call;
mod call_stack;
mod clock;
mod collected;
mod install;
mod launch;
mod pattern;
mod reader;
mod recorder;
mod rows;
mod selection;
mod session;
mod switches;
mod track;
mod values;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use perfql_base::event_set::EventSet;
use perfql_base::{Job, Measurement, Output, Result, fail};
use perfql_linux::events::{Catalog, Event};
use perfql_linux::placement;
use perfql_linux::threads::threads_of;
pub use track::track;

use self::session::Session;
use crate::Subject;
use crate::channels::{Channels, Fallback};

/// How many names a notice lists.
const NAMES_SHOWN: usize = 20;

pub struct Request {
    pub subject: Subject,
    pub functions: Option<Vec<String>>,
    pub events: Option<Vec<String>>,
    pub summary: bool,
    pub has_arguments: bool,
}

pub struct Profile {
    subject: Subject,
    functions: Option<Vec<String>>,
    events: EventSet,
    summary: bool,
    has_arguments: bool,
}

impl Profile {
    pub fn new(Request { subject, functions, events, summary, has_arguments }: Request) -> Result<Self> {
        if summary && has_arguments {
            fail!("a summary has no single calls, and so no arguments; leave one of the two out");
        }
        let catalog = Catalog::system();
        // In a process that is not perfql's own, counters would take up descriptors.
        let wants_cycles = matches!(subject, Subject::Command { .. }) && catalog.reads_cycles_quickly();
        let usual =
            || ["duration_time"].into_iter().chain(wants_cycles.then_some("cycles")).map(String::from).collect();
        let events = EventSet::resolve(&catalog, &events.unwrap_or_else(usual))?;
        Ok(Self { subject, functions, events, summary, has_arguments })
    }
}

/// The CPUs that any of its threads may run on.
fn cpus_of(subject: &Subject) -> Vec<usize> {
    let Subject::Process { pid, .. } = subject else { return placement::allowed_cpus() };
    let cpus: BTreeSet<usize> = threads_of(*pid).into_iter().filter_map(placement::cpus_of).flatten().collect();
    cpus.into_iter().collect()
}

/// A list of names for a notice, cut short if it is long.
fn some_of(names: &[&str]) -> String {
    if names.len() <= NAMES_SHOWN {
        return names.join(", ");
    }
    format!("{}, and {} more", names[..NAMES_SHOWN].join(", "), names.len() - NAMES_SHOWN)
}

impl Measurement for Profile {
    fn schema(&self) -> SchemaRef {
        rows::schema(&self.events, self.summary, self.has_arguments)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let channels = &Channels::choose(&self.events, &cpus_of(&self.subject), Fallback::None, Event::probe, job)?;
        if let Subject::Process { pid, .. } = self.subject {
            channels.check_confined(pid)?;
        }
        let session = Session::new(self.functions.as_deref(), self.has_arguments, channels, job);
        session.run(&self.subject, |ready| {
            let early_end = Arc::new(session.end.clone());
            job.offer_early_end(&early_end);
            self.read(ready, channels, job, output)
        })
    }
}
