//! Internal to perfql: the calls of a running program, from probes that are patched into its memory.
//!
//! `profile` records every call of many functions, as rows or on a timeline for `sampling`. `stopwatch` times the
//! outermost calls of one, for `benchmark`. In both, one thread traces the program (`supervisor`) and another reads what
//! its probes write (`drain`), so a slow reader never holds up a signal or a new thread.

#[cfg(target_arch = "x86_64")]
mod channels;
#[cfg(target_arch = "x86_64")]
mod drain;
#[cfg(target_arch = "x86_64")]
mod patching;
#[cfg(target_arch = "x86_64")]
mod profile;
#[cfg(target_arch = "x86_64")]
mod ring;
#[cfg(target_arch = "x86_64")]
pub mod stopwatch;
#[cfg(target_arch = "x86_64")]
mod supervisor;
pub mod timeline;

use std::sync::Arc;
use std::time::Duration;

use perfql_base::command::Launch;
use perfql_binary::ElfAddress;
#[cfg(target_arch = "x86_64")]
pub use profile::{Profile, Request, track};

/// The program whose calls are tracked. Without a `duration`, that goes on until it ends.
#[derive(Clone, Debug)]
pub enum Subject {
    Command {
        text: String,
        launch: Box<Launch>,
        duration: Option<Duration>,
    },
    /// One that is running, and is left so.
    Process {
        pid: i32,
        duration: Option<Duration>,
    },
}

/// A tracked function, region or label, as its rows show it.
pub struct Site {
    pub file: Arc<str>,
    pub address: ElfAddress,
    pub name: String,
    pub symbol: Option<String>,
}

/// A program that has its probes.
pub struct Tracked<'a> {
    pub process: i32,
    pub sites: &'a [Site],
    pub timeline: &'a timeline::Timeline,
    /// Lets a command run, which waits before its first instruction until then.
    pub start: &'a (dyn Fn() + Sync),
    /// Kills a command or leaves a process, and returns once every call has ended.
    pub stop: &'a (dyn Fn() + Sync),
}

#[cfg(not(target_arch = "x86_64"))]
pub fn track(
    _: &Subject,
    _: &[String],
    _: bool,
    _: &perfql_base::Job,
    _: impl FnOnce(&Tracked) -> perfql_base::Result<()>,
) -> perfql_base::Result<()> {
    perfql_base::fail!("during patches x86-64 code, so it needs an x86-64 machine")
}
