//! Opens and reads perf_event counters, and explains refusals.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::unistd::Pid;
pub use perf_event_open_sys::bindings;
pub use perf_event_open_sys::bindings::perf_event_attr as Attr;
use perf_event_open_sys::{ioctls, perf_event_open};

use crate::sysfs;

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
        let length = (&self.0).read(&mut bytes)?;
        Ok(bytes[..length].as_chunks::<8>().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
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

pub(crate) fn is_denied(errno: Errno) -> bool {
    matches!(errno, Errno::EACCES | Errno::EPERM)
}

/// Why `perf_event_open` refused, and the remedy.
pub fn explain_refusal(errno: Errno, attr: &Attr) -> String {
    let level = sysfs::paranoid_level().unwrap_or(2);
    // Intel's `any` term counts the core's other thread too, which takes what watching a whole CPU takes.
    let counts_sibling =
        cfg!(target_arch = "x86_64") && attr.type_ == bindings::PERF_TYPE_RAW && attr.config >> 21 & 1 == 1;
    let needed = if counts_sibling { 0 } else { 1 + attr.exclude_kernel() as i32 };
    let is_filtered = || sysfs::text("/proc/self/status").is_some_and(|s| sysfs::field(&s, "Seccomp") == Some("2"));
    let is_hardware =
        [bindings::PERF_TYPE_HARDWARE, bindings::PERF_TYPE_HW_CACHE, bindings::PERF_TYPE_RAW].contains(&attr.type_);
    match errno {
        Errno::EPERM | Errno::ENOSYS if is_filtered() => "a seccomp filter forbids perf_event_open; in a container, \
             add the capability PERFMON or use --security-opt seccomp=unconfined"
            .into(),
        Errno::ENOSYS => "this kernel was built without perf events".into(),
        _ if is_denied(errno) && level > needed => {
            format!("kernel.perf_event_paranoid is {level}; allow it with `sysctl kernel.perf_event_paranoid={needed}`")
        }
        _ if is_denied(errno) => "permission was denied; it needs the capability PERFMON, or a lower \
             kernel.perf_event_paranoid"
            .into(),
        Errno::EMFILE | Errno::ENFILE => "too many files are open; raise the limit with `ulimit -n`".into(),
        _ if is_hardware && !crate::events::Catalog::system().has_core_pmu() => crate::events::NO_PMU.into(),
        Errno::ENOENT | Errno::ENODEV | Errno::EOPNOTSUPP | Errno::EINVAL => {
            "this CPU or kernel does not support it here; events() lists what is available".into()
        }
        _ => format!("the kernel refused it ({})", errno.desc()),
    }
}
