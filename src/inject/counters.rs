//! Opens counters inside the measured thread: `rdpmc` works only in a process that has the event's page mapped.

use perfql_binary::RuntimeAddress;
use perfql_linux::Errno;
use perfql_linux::counter::{Attr, attr_bytes, bindings};

use crate::{PAGE, Remote};

/// Counters take descriptors from here up, so that the program's own get the numbers that they would have got.
const FIRST_DESCRIPTOR: u64 = 700;

/// A counter, as the program holds it.
#[derive(Clone, Copy, Debug)]
pub struct RemoteCounter {
    pub descriptor: u64,
    /// Its `perf_event_mmap_page`. Without one, it is read by a system call.
    pub page: Option<RuntimeAddress>,
}

impl RemoteCounter {
    /// Opens a counter for the thread of `remote`. `scratch` is memory of the program's with room for an `Attr`.
    pub fn open(
        remote: &Remote,
        attr: &Attr,
        leader: Option<Self>,
        wants_page: bool,
        scratch: RuntimeAddress,
    ) -> Result<Self, Errno> {
        const THIS_THREAD: u64 = 0;
        const NONE: u64 = u64::MAX;
        remote.write(scratch, attr_bytes(attr)).map_err(|_| Errno::ESRCH)?;
        let leader = leader.map_or(NONE, |leader| leader.descriptor);
        let arguments = [scratch.0, THIS_THREAD, NONE, leader, bindings::PERF_FLAG_FD_CLOEXEC.into()];
        let mut descriptor = remote.system_call(libc::SYS_perf_event_open, &arguments)?;
        let duplicate = [descriptor, libc::F_DUPFD_CLOEXEC as u64, FIRST_DESCRIPTOR];
        if let Ok(moved) = remote.system_call(libc::SYS_fcntl, &duplicate) {
            remote.system_call(libc::SYS_close, &[descriptor])?;
            descriptor = moved;
        }
        // Past the limit on locked memory there is no page, but `read` still works.
        let page = if wants_page { remote.map_shared(descriptor, PAGE, libc::PROT_READ).ok() } else { None };
        Ok(Self { descriptor, page })
    }

    /// Any thread of the process can close it.
    pub fn close(self, remote: &Remote) {
        if let Some(page) = self.page {
            let _ = remote.system_call(libc::SYS_munmap, &[page.0, PAGE]);
        }
        let _ = remote.system_call(libc::SYS_close, &[self.descriptor]);
    }
}
