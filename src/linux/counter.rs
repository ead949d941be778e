//! Opens and reads perf_event counters.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
pub use perf_event_open_sys::bindings;
pub use perf_event_open_sys::bindings::perf_event_attr as Attr;
use perf_event_open_sys::{ioctls, perf_event_open};

/// The requests that `Counter::enable` and `disable` make, for a counter in another process.
pub const ENABLE_REQUEST: u64 = bindings::ENABLE as u64;
pub const DISABLE_REQUEST: u64 = bindings::DISABLE as u64;

/// One open event.
#[derive(Debug)]
pub struct Counter(File);

impl Counter {
    /// Counts one thread (0 is the caller), one CPU, or one thread while it is on one CPU.
    pub fn open(attr: &Attr, thread: Option<Pid>, cpu: Option<usize>, leader: Option<&Counter>) -> Result<Self, Errno> {
        let mut attr = *attr;
        let (thread, cpu) = (thread.map_or(-1, Pid::as_raw), cpu.map_or(-1, |cpu| cpu as i32));
        let leader = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        // SAFETY: `attr` is a live local, of at least the size that it states.
        let descriptor =
            unsafe { perf_event_open(&mut attr, thread, cpu, leader, bindings::PERF_FLAG_FD_CLOEXEC.into()) };
        // SAFETY: the descriptor is new, and nothing else owns it.
        Errno::result(descriptor).map(|descriptor| Self(unsafe { File::from_raw_fd(descriptor) }))
    }

    /// Starts it; a leader starts its group.
    pub fn enable(&self) -> Result<(), Errno> {
        // SAFETY: the descriptor is open, and the request takes no pointer.
        Errno::result(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    pub fn disable(&self) -> Result<(), Errno> {
        // SAFETY: the descriptor is open, and the request takes no pointer.
        Errno::result(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// The words that its `read_format` asks for. There are none if it is pinned and found no free counter.
    pub fn read(&self) -> io::Result<Vec<u64>> {
        let mut bytes = [0; 4096];
        // A group cannot be read for the moment in which a child that inherited it is being taken apart.
        const MOST_TRIES: usize = 10_000;
        let mut tries = 0;
        let length = loop {
            match (&self.0).read(&mut bytes) {
                Err(error) if error.raw_os_error() == Some(libc::ECHILD) && tries < MOST_TRIES => tries += 1,
                result => break result?,
            }
            std::thread::sleep(std::time::Duration::from_micros(50));
        };
        Ok(bytes[..length].as_chunks::<8>().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
    }

    /// Sends its descriptor, in an empty datagram, to whoever has the other end of a Unix socket.
    pub fn send_over(&self, socket: &OwnedFd) -> Result<(), Errno> {
        let rights = [ControlMessage::ScmRights(&[self.0.as_raw_fd()])];
        sendmsg::<()>(socket.as_raw_fd(), &[], &rights, MsgFlags::MSG_DONTWAIT, None).map(drop)
    }
}

impl From<OwnedFd> for Counter {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The attribute as the kernel and perf.data files take it.
pub fn attr_bytes(attr: &Attr) -> &[u8] {
    // SAFETY: the struct is integers with no padding between them, and the slice borrows it.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attr).cast(), size_of::<Attr>()) }
}
