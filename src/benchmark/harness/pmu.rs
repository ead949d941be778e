//! The groups of counters of a harness, behind a trait so that tests can emulate a PMU.

use perfql_base::{Result, failure};
use perfql_inject::counters::RemoteCounter;
use perfql_inject::{Process, rdpmc};
use perfql_linux::counter::{Attr, DISABLE_REQUEST, ENABLE_REQUEST};
use perfql_linux::events::explain_refusal;
use perfql_linux::rdpmc::Rdpmc;
use perfql_linux::tracee::{Registers, TraceError};

use super::counters::{Group, as_member};
use crate::codegen::probes::OpenGroup;

/// What stands behind the counters: the kernel, or an emulation in tests.
pub trait Pmu {
    /// The group starts switched off. `with_threads` makes it count the threads that are started later too.
    fn open(&self, process: &mut Process, group: &Group, with_threads: bool) -> Result<OpenGroup>;
    fn switch(&self, process: &mut Process, group: &OpenGroup, on: bool) -> Result<()>;
    /// Runs the harness up to its `int3`.
    fn resume(&self, process: &mut Process) -> Result<Registers, TraceError>;
}

pub struct Kernel;

impl Pmu for Kernel {
    fn open(&self, process: &mut Process, group: &Group, with_threads: bool) -> Result<OpenGroup> {
        let scratch = process.variable(size_of::<Attr>() as u64)?;
        let mut counters: Vec<RemoteCounter> = Vec::new();
        for attr in &group.attrs {
            let mut attr = as_member(*attr, counters.is_empty());
            attr.set_inherit(with_threads.into());
            // Only the kernel can add up the counts of several threads.
            let opened = RemoteCounter::open(
                process,
                &attr,
                counters.first().copied(),
                group.rdpmc != Rdpmc::Forbidden && !with_threads,
                scratch,
            );
            counters.push(
                opened.map_err(|errno| {
                    failure!("the program cannot open a counter: {}", explain_refusal(errno, &attr))
                })?,
            );
        }
        let mut pages = Vec::new();
        for page in counters.iter().filter_map(|counter| counter.page) {
            // The page is not ordinary memory, so only the program itself can read it.
            if process.load(page + rdpmc::CAPABILITIES as u64)? & rdpmc::MAY_RDPMC != 0 {
                pages.push(page);
            }
        }
        if pages.len() < counters.len() {
            pages.clear();
        }
        Ok(OpenGroup { size: counters.len(), leader: counters.first().map_or(0, |leader| leader.descriptor), pages })
    }

    fn switch(&self, process: &mut Process, group: &OpenGroup, on: bool) -> Result<()> {
        let switched =
            process.system_call(libc::SYS_ioctl, &[group.leader, if on { ENABLE_REQUEST } else { DISABLE_REQUEST }]);
        switched.map(drop).map_err(|errno| {
            failure!("cannot switch a counter: {}. Has the target closed its descriptor?", errno.desc())
        })
    }

    fn resume(&self, process: &mut Process) -> Result<Registers, TraceError> {
        process.tracee.resume()
    }
}
