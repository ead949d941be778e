//! Opens counters inside the measured process: `rdpmc` works only where an event's page is mapped.

use perfql_base::{Result, failure};
use perfql_inject::process::{PAGE, Process};
use perfql_inject::rdpmc;
use perfql_linux::Errno;
use perfql_linux::counter::{DISABLE_REQUEST, ENABLE_REQUEST, attr_bytes, bindings};
use perfql_linux::events::explain_refusal;
use perfql_linux::tracee::{Registers, TraceError};

use super::meter::{Group, as_member};

/// A group as the process holds it.
#[derive(Clone, Debug, Default)]
pub struct OpenGroup {
    pub size: usize,
    /// The leader's descriptor.
    pub leader: u64,
    /// Each counter's mapped page. Without them, the group is read by a system call.
    pub pages: Vec<u64>,
}

/// What stands behind the counters: the kernel, or an emulation in tests.
pub trait Pmu {
    /// The group starts switched off.
    fn open(&self, process: &mut Process, group: &Group) -> Result<OpenGroup>;
    fn switch(&self, process: &mut Process, group: &OpenGroup, on: bool) -> Result<()>;
    /// Runs the harness up to its `int3`.
    fn resume(&self, process: &mut Process) -> Result<Registers, TraceError>;
}

pub struct Kernel;

impl Pmu for Kernel {
    fn open(&self, process: &mut Process, group: &Group) -> Result<OpenGroup> {
        let mut descriptors: Vec<u64> = Vec::new();
        for attr in &group.attrs {
            let attr = as_member(*attr, descriptors.is_empty());
            let address = process.variable(size_of_val(&attr) as u64)?;
            process.tracee.write(address, attr_bytes(&attr))?;
            let leader = descriptors.first().copied().unwrap_or(u64::MAX);
            let arguments = [address, 0, u64::MAX, leader, bindings::PERF_FLAG_FD_CLOEXEC.into()];
            let opened = process.system_call(libc::SYS_perf_event_open, &arguments)?;
            descriptors.push(
                opened.map_err(|errno| {
                    failure!("the program cannot open a counter: {}", explain_refusal(errno, &attr))
                })?,
            );
        }
        let mut pages = Vec::new();
        for descriptor in descriptors.iter().filter(|_| group.may_rdpmc) {
            let arguments = [0, PAGE, libc::PROT_READ as u64, libc::MAP_SHARED as u64, *descriptor];
            // Past the limit on locked memory, `read` still works.
            let Ok(page) = process.system_call(libc::SYS_mmap, &arguments)? else { break };
            // The page is not ordinary memory, so only the program itself can read it.
            if process.load(page + rdpmc::CAPABILITIES as u64)? & rdpmc::MAY_RDPMC != 0 {
                pages.push(page);
            }
        }
        if pages.len() < descriptors.len() {
            pages.clear();
        }
        Ok(OpenGroup { size: descriptors.len(), leader: descriptors.first().copied().unwrap_or(0), pages })
    }

    fn switch(&self, process: &mut Process, group: &OpenGroup, on: bool) -> Result<()> {
        let result =
            process.system_call(libc::SYS_ioctl, &[group.leader, if on { ENABLE_REQUEST } else { DISABLE_REQUEST }])?;
        result.map(drop).map_err(|errno: Errno| {
            failure!("cannot switch a counter: {}. Has the target closed its descriptor?", errno.desc())
        })
    }

    fn resume(&self, process: &mut Process) -> Result<Registers, TraceError> {
        process.tracee.resume()
    }
}
