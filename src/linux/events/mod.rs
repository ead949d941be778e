//! Events as `perf list` spells them, resolved to what the kernel takes.

mod builtin;
mod catalog;
mod pmu;
mod refusal;
mod spelling;
mod tracefs;
mod vendor;

use std::path::PathBuf;

use nix::errno::Errno;

pub use builtin::builtin_names;
pub use catalog::{Catalog, Listed};
pub use pmu::Pmu;
pub use refusal::{HIGHEST_STANDARD_LEVEL, explain_refusal};
pub use spelling::{Modifiers, Rate, column_name, names_in};
pub use vendor::Core;

use crate::counter::{Attr, Counter, bindings};
use crate::placement::THIS_THREAD;

pub const NO_PMU: &str = "this machine has no PMU; use bare metal, or a VM that exposes the hardware counters";

#[derive(Debug, thiserror::Error)]
pub enum EventError {
    #[error("unknown event '{0}'")]
    Unknown(String),
    #[error("bad event '{name}': {problem}")]
    Bad { name: String, problem: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// `duration_time`, which perfql measures itself.
    Tool,
    Hardware,
    Cache,
    Software,
    Tracepoint,
    Raw,
    /// Defined by a PMU in sysfs, or by the CPU's vendor.
    Pmu,
    /// One of the four top-down columns, which are worked out from other events.
    Topdown,
}

impl EventKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tool => "tool",
            Self::Hardware => "hardware",
            Self::Cache => "cache",
            Self::Software => "software",
            Self::Tracepoint => "tracepoint",
            Self::Raw => "raw",
            Self::Pmu => "pmu",
            Self::Topdown => "topdown",
        }
    }
}

/// The hardware events whose meaning is the same on every CPU, so that they can be found without a PMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basic {
    Cycles,
    Instructions,
    Branches,
}

/// One way to open an event. A hybrid CPU has one for each core type that can count it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    pub pmu: String,
    pub type_: u32,
    /// `config` to `config3`.
    pub config: [u64; 4],
    /// The CPUs that it counts on, where that is not all of them.
    pub cpus: Option<Vec<usize>>,
    /// Whether it takes one of a core's hardware counters.
    pub on_core: bool,
    /// Whether it belongs to a part of the chip that CPUs share, such as a memory controller.
    pub is_shared: bool,
    /// Whether its PMU has Intel's register of top-down metrics. On others, the same codes are ordinary events.
    has_metrics: bool,
}

const SLOTS: u64 = 0x400;

impl Encoding {
    /// The CPUs of the one kind of core that it counts on, if there are other kinds.
    pub fn core_type(&self) -> Option<&[usize]> {
        if self.is_shared { None } else { self.cpus.as_deref() }
    }

    /// A software event as a member of a hardware event's group, where it counts only while that does.
    pub fn in_group_of(&self, hardware: &Self) -> Self {
        Self { pmu: hardware.pmu.clone(), cpus: hardware.cpus.clone(), ..self.clone() }
    }

    pub fn is_slots(&self) -> bool {
        self.has_metrics && self.config[0] == SLOTS
    }

    /// Whether it is a fraction of the slots. Only the kernel can make a count of that, in a group that `slots` leads.
    pub fn is_metric(&self) -> bool {
        self.has_metrics && self.config[0] & !0x700 == 0x8000
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// As it was spelled, with its modifiers.
    pub name: String,
    pub column: String,
    pub kind: EventKind,
    pub encodings: Vec<Encoding>,
    /// Why there is no encoding, if the event is known but not on this machine.
    pub missing: Option<String>,
    pub modifiers: Modifiers,
    /// Events in the same braces have the same number.
    pub group: Option<usize>,
    /// What to multiply a count by, to get `unit`.
    pub scale: f64,
    pub unit: Option<String>,
    pub basic: Option<Basic>,
    /// Whether it advances with time at a rate of its own, as reference cycles and pipeline slots do.
    pub is_clock: bool,
    /// How often to sample it, if its spelling says.
    pub rate: Option<Rate>,
    /// A tracepoint's folder in tracefs.
    pub trace_folder: Option<PathBuf>,
}

/// An attribute that the kernel accepted.
#[derive(Clone, Copy)]
pub struct Accepted {
    pub attr: Attr,
    /// The kernel's share was asked for by default, but is not allowed.
    pub narrowed_to_user: bool,
}

impl Event {
    /// Whether stopping and continuing a program causes it.
    pub fn is_about_scheduling(&self) -> bool {
        use crate::counter::bindings::{PERF_COUNT_SW_CONTEXT_SWITCHES, PERF_COUNT_SW_CPU_MIGRATIONS};
        let switches = [PERF_COUNT_SW_CONTEXT_SWITCHES, PERF_COUNT_SW_CPU_MIGRATIONS].map(u64::from);
        let is_switch = |encoding| switches.contains(&self.attr(encoding).config);
        self.kind == EventKind::Software && self.encodings.iter().any(is_switch)
            || ["sched:", "signal:"].iter().any(|system| self.name.starts_with(system))
    }

    pub fn encoding_on(&self, cpu: usize) -> Option<&Encoding> {
        self.encodings.iter().find(|encoding| encoding.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)))
    }

    /// The attribute that selects this event. How to count or sample it is left to the caller, and so is precision,
    /// which x86 refuses for an event that is only counted.
    pub fn attr(&self, encoding: &Encoding) -> Attr {
        let mut attr = Attr { type_: encoding.type_, size: size_of::<Attr>() as u32, ..Attr::default() };
        [attr.config, attr.config1, attr.config2, attr.config3] = encoding.config;
        self.modifiers.apply(&mut attr);
        // Some PMUs, such as `msr`, refuse every filter.
        if encoding.on_core && !self.modifiers.guest && !self.modifiers.host && cfg!(target_arch = "x86_64") {
            attr.set_exclude_guest(1);
        }
        attr
    }

    /// Tries the event on the calling thread. A metric cannot be opened alone, so its leader answers for it.
    pub fn probe(&self, encoding: &Encoding) -> Result<Accepted, String> {
        let open = |attr: &Attr| {
            let config = if encoding.is_metric() { SLOTS } else { attr.config };
            Counter::open(&Attr { config, ..*attr }, Some(THIS_THREAD), None, None)
        };
        let (result, accepted) = self.open_with(self.attr(encoding), open);
        result.map(|_| accepted).map_err(|errno| explain_refusal(errno, &accepted.attr))
    }

    /// Some hypervisors give counters without their interrupt.
    pub fn can_be_sampled(&self) -> bool {
        self.encodings.first().is_some_and(|encoding| {
            let mut attr = self.attr(encoding);
            attr.sample_period = 1 << 30;
            self.open_with(attr, |attr| Counter::open(attr, Some(THIS_THREAD), None, None)).0.is_ok()
        })
    }

    /// Like perf, it falls back on user space where the kernel's share is denied. It also gives what it last asked for.
    pub fn open_with(
        &self,
        mut attr: Attr,
        mut open: impl FnMut(&Attr) -> Result<Counter, Errno>,
    ) -> (Result<Counter, Errno>, Accepted) {
        // AMD's precise sampling refuses to leave guests out, and Apple's PMU refuses not to.
        let mut open = |attr: &mut Attr| match open(attr) {
            Err(errno @ (Errno::EINVAL | Errno::EOPNOTSUPP)) if !self.modifiers.guest && !self.modifiers.host => {
                let mut other = *attr;
                other.set_exclude_guest(attr.exclude_guest() ^ 1);
                open(&other).inspect(|_| *attr = other).or(Err(errno))
            }
            result => result,
        };
        let mut result = open(&mut attr);
        let narrowed_to_user = result.as_ref().is_err_and(|errno| refusal::is_denied(*errno))
            && !self.modifiers.names_a_level()
            && !self.counts_only_in_kernel();
        if narrowed_to_user {
            attr.set_exclude_kernel(1);
            attr.set_exclude_hv(1);
            result = open(&mut attr);
        }
        (result, Accepted { attr, narrowed_to_user })
    }

    /// Narrowed to user space, such an event would read a false 0.
    fn counts_only_in_kernel(&self) -> bool {
        let scheduler = [
            bindings::PERF_COUNT_SW_CONTEXT_SWITCHES,
            bindings::PERF_COUNT_SW_CPU_MIGRATIONS,
            bindings::PERF_COUNT_SW_CGROUP_SWITCHES,
        ];
        let is_scheduler = |encoding: &Encoding| scheduler.map(u64::from).contains(&encoding.config[0]);
        self.kind == EventKind::Tracepoint && !self.name.starts_with("syscalls:")
            || self.kind == EventKind::Software && self.encodings.iter().any(is_scheduler)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_are_left_out_or_not_as_the_pmu_demands_unless_the_user_chose() {
        let opens = |name: &str, accepted: u64| {
            let event = Catalog::system().resolve(&[name]).unwrap().remove(0);
            let any_file = || Counter::from(std::os::fd::OwnedFd::from(tempfile::tempfile().unwrap()));
            let open = |attr: &Attr| (attr.exclude_guest() == accepted).then(any_file).ok_or(Errno::EINVAL);
            let (result, asked) = event.open_with(event.attr(&Encoding { on_core: true, ..Encoding::default() }), open);
            result.is_ok() && asked.attr.exclude_guest() == accepted
        };
        assert!(opens("cycles:p", 0) && opens("cycles", 1) && !opens("cycles:H", 0));
    }
}
