//! Why the kernel would not open an event.

use nix::errno::Errno;

use super::{Catalog, NO_PMU};
use crate::counter::{Attr, bindings};
use crate::sysfs;

/// Debian's and Ubuntu's kernels have higher levels of kernel.perf_event_paranoid, which demand the capability SYS_ADMIN.
pub const HIGHEST_STANDARD_LEVEL: i32 = 2;

pub(super) fn is_denied(errno: Errno) -> bool {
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
        _ if is_denied(errno) && level > HIGHEST_STANDARD_LEVEL && attr.exclude_kernel() == 1 => format!(
            "kernel.perf_event_paranoid is {level}, which leaves perf events to root, whatever has the capability \
             PERFMON; allow them with `sysctl kernel.perf_event_paranoid={needed}`"
        ),
        _ if is_denied(errno) && level > needed => {
            format!("kernel.perf_event_paranoid is {level}; allow it with `sysctl kernel.perf_event_paranoid={needed}`")
        }
        _ if is_denied(errno) => "permission was denied; it needs the capability PERFMON, or a lower \
             kernel.perf_event_paranoid"
            .into(),
        Errno::EMFILE | Errno::ENFILE => "too many files are open; raise the limit with `ulimit -n`".into(),
        _ if is_hardware && !Catalog::system().has_core_pmu() => NO_PMU.into(),
        Errno::ENOENT | Errno::ENODEV | Errno::EOPNOTSUPP | Errno::EINVAL => {
            "this CPU or kernel does not support it here; events() lists what is available".into()
        }
        _ => format!("the kernel refused it ({})", errno.desc()),
    }
}
