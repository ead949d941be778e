//! Opens counters inside the measured thread: `rdpmc` works only in a process that has the event's page mapped.

use std::mem::offset_of;

use perfql_binary::RuntimeAddress;
use perfql_linux::counter::{Attr, Counter, attr_bytes, bindings};
use perfql_linux::threads::process_of;
use perfql_linux::tracee::copy_descriptor;
use perfql_linux::{Errno, Pid};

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
        let mut descriptor = match open_in_program(remote, attr, leader, scratch) {
            // perfql may have the capability PERFMON, which the program does not inherit.
            Err(denied @ (Errno::EACCES | Errno::EPERM)) => open_for_program(remote, attr, leader, scratch)
                .map_err(|errno| if errno == Errno::ESRCH { errno } else { denied })?,
            opened => opened?,
        };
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

fn open_in_program(
    remote: &Remote,
    attr: &Attr,
    leader: Option<RemoteCounter>,
    scratch: RuntimeAddress,
) -> Result<u64, Errno> {
    const THIS_THREAD: u64 = 0;
    const NONE: u64 = u64::MAX;
    remote.write(scratch, attr_bytes(attr)).map_err(|_| Errno::ESRCH)?;
    let leader = leader.map_or(NONE, |leader| leader.descriptor);
    let arguments = [scratch.0, THIS_THREAD, NONE, leader, bindings::PERF_FLAG_FD_CLOEXEC.into()];
    remote.system_call(libc::SYS_perf_event_open, &arguments)
}

/// Opens the counter with perfql's own rights, and passes it to the program over a socket. The kernel checks rights
/// only as a counter is opened, so the program gains that counter and nothing else.
fn open_for_program(
    remote: &Remote,
    attr: &Attr,
    leader: Option<RemoteCounter>,
    scratch: RuntimeAddress,
) -> Result<u64, Errno> {
    let thread = remote.task.0;
    let process = Pid::from_raw(process_of(thread.as_raw()).ok_or(Errno::ESRCH)?);
    let leader = leader.map(|leader| copy_descriptor(process, leader.descriptor).map(Counter::from)).transpose()?;
    let counter = Counter::open(attr, Some(thread), None, leader.as_ref())?;

    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC;
    remote.system_call(libc::SYS_socketpair, &[libc::AF_UNIX as u64, kind as u64, 0, scratch.0])?;
    let both = remote.read_word(scratch).map_err(|_| Errno::ESRCH)?;
    let (sending, receiving) = (both & u64::from(u32::MAX), both >> 32);
    let received = copy_descriptor(process, sending)
        .and_then(|socket| counter.send_over(&socket))
        .and_then(|()| receive_descriptor(remote, receiving, scratch));
    for end in [sending, receiving] {
        remote.system_call(libc::SYS_close, &[end])?;
    }
    received
}

/// Makes the program take the one descriptor that is waiting in a socket of its own.
fn receive_descriptor(remote: &Remote, socket: u64, scratch: RuntimeAddress) -> Result<u64, Errno> {
    const HEADER_WORDS: usize = size_of::<libc::msghdr>() / 8;
    const CONTROL_BYTES: usize = size_of::<libc::cmsghdr>() + size_of::<i32>();
    const _: () = assert!(8 * HEADER_WORDS + CONTROL_BYTES.next_multiple_of(8) <= size_of::<Attr>());
    let control = scratch + 8 * HEADER_WORDS as u64;
    let mut header = [0; HEADER_WORDS];
    header[offset_of!(libc::msghdr, msg_control) / 8] = control.0;
    header[offset_of!(libc::msghdr, msg_controllen) / 8] = CONTROL_BYTES as u64;
    remote.write_words(scratch, &header).map_err(|_| Errno::ESRCH)?;
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    remote.system_call(libc::SYS_recvmsg, &[socket, scratch.0, flags as u64])?;
    let read_int = |address| remote.read_word(address).map(|word| word as i32).map_err(|_| Errno::ESRCH);
    // The kernel drops a descriptor for which the program has no number left.
    if read_int(scratch + offset_of!(libc::msghdr, msg_flags) as u64)? & libc::MSG_CTRUNC != 0 {
        return Err(Errno::EMFILE);
    }
    Ok(read_int(control + size_of::<libc::cmsghdr>() as u64)? as u64)
}
