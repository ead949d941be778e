//! `profile`: every call of a running program's functions, from probes that are patched into its memory.
//!
//! One thread traces the program (`supervisor`), and another reads what its probes write (`reader`), so a slow query
//! never holds up a signal or a new thread.

#![cfg(target_arch = "x86_64")]

mod calls;
mod channels;
mod install;
mod reader;
mod recorder;
mod ring;
mod rows;
mod selection;
mod supervisor;

use std::sync::mpsc::channel;

use arrow::datatypes::SchemaRef;
use channels::Channels;
use perfql_base::command::Launch;
use perfql_base::event_set::EventSet;
use perfql_base::{Cancel, Job, Measurement, Output, Result};
use perfql_linux::events::{Catalog, Event};
use perfql_linux::launch::Exit;
use reader::Reader;
use supervisor::{Links, supervise};

/// How many names a notice lists.
const NAMES_SHOWN: usize = 20;

pub struct Profile {
    command: String,
    launch: Launch,
    functions: Option<Vec<String>>,
    events: EventSet,
    summary: bool,
}

impl Profile {
    pub fn new(
        command: String,
        launch: Launch,
        functions: Option<Vec<String>>,
        events: Option<Vec<String>>,
        summary: bool,
    ) -> Result<Self> {
        let catalog = Catalog::system();
        let usual = || {
            ["duration_time"].into_iter().chain(catalog.has_core_pmu().then_some("cycles")).map(String::from).collect()
        };
        let events = EventSet::resolve(&catalog, &events.unwrap_or_else(usual))?;
        Ok(Self { command, launch, functions, events, summary })
    }
}

fn some_of(names: &[&str]) -> String {
    let more =
        names.len().checked_sub(NAMES_SHOWN + 1).map(|more| format!(", and {} more", more + 1)).unwrap_or_default();
    names[..names.len().min(NAMES_SHOWN)].join(", ") + &more
}

/// Kills the program when the reader stops, however that happens.
struct Stopper(Cancel);

impl Drop for Stopper {
    fn drop(&mut self) {
        self.0.request();
    }
}

impl Measurement for Profile {
    fn schema(&self) -> SchemaRef {
        rows::schema(&self.events, self.summary)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let (program, channels) =
            (self.launch.commands(&[&self.command])?.remove(0), Channels::choose(&self.events, Event::probe, job)?);
        let ((news_in, news_out), (freed_in, freed_out), stop) = (channel(), channel(), Cancel::default());
        let exit = std::thread::scope(|scope| {
            let links = Links { news: news_in, freed: freed_out, stop: &stop };
            let supervisor = scope.spawn(|| supervise(self, &program, &channels, links, job));
            let stopper = Stopper(stop.clone());
            let read = Reader { profile: self, channels: &channels, news: news_out, freed: freed_in, job }.read(output);
            drop(stopper);
            read.and(supervisor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        match exit {
            Some(Exit::Code(0)) => {}
            Some(exit) => job.notice(format!("{} {exit}; the rows hold its calls up to then", self.command)),
            None => {
                job.notice(format!("{} was killed at its timeout; the rows hold its calls up to then", self.command))
            }
        }
        Ok(())
    }
}
