//! `perf_event_attr`, of any age: what an event counts, and which fields its samples have.

use crate::cursor::Words;

/// `PERF_SAMPLE_*`.
pub mod field {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const WEIGHT: u64 = 1 << 14;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

/// `PERF_FORMAT_*`.
pub mod read {
    pub const TIMES: u64 = 0b11;
    pub const ID: u64 = 1 << 2;
    pub const GROUP: u64 = 1 << 3;
    pub const LOST: u64 = 1 << 4;
}

/// `PERF_SAMPLE_BRANCH_*`.
pub mod branch {
    pub const CALL_STACK: u64 = 1 << 11;
    pub const HW_INDEX: u64 = 1 << 17;
    pub const COUNTERS: u64 = 1 << 19;
}

/// `PERF_COUNT_SW_*`.
pub mod software {
    pub const CPU_CLOCK: u64 = 0;
    pub const TASK_CLOCK: u64 = 1;
    pub const CONTEXT_SWITCHES: u64 = 3;
    pub const DUMMY: u64 = 9;
    pub const BPF_OUTPUT: u64 = 10;
}

mod flag {
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HV: u64 = 1 << 6;
    pub const FREQUENCY: u64 = 1 << 10;
    pub const PRECISE_SHIFT: u32 = 15;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const EXCLUDE_HOST: u64 = 1 << 19;
    pub const EXCLUDE_GUEST: u64 = 1 << 20;
    pub const USE_CLOCK_ID: u64 = 1 << 25;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

/// The size of the first version.
pub const MIN_SIZE: usize = 64;

const TYPE_SOFTWARE: u32 = 1;
const TYPE_TRACEPOINT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attr {
    pub(crate) pmu_type: u32,
    pub(crate) config: u64,
    period_or_frequency: u64,
    pub(crate) fields: u64,
    pub(crate) read_format: u64,
    flags: u64,
    pub(crate) branch_format: u64,
    pub(crate) user_registers: u64,
    /// The most of the user stack that a sample copies.
    pub stack_copy_bytes: u32,
    clock_id: i32,
}

/// What the times of an event's records are read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    /// The scheduler's, which no system call reads.
    #[default]
    Perf,
    /// The one that `clock_gettime` has under this id.
    System(i32),
}

impl Clock {
    pub const MONOTONIC: Self = Self::System(1);
}

impl Attr {
    /// Fields that an old attr lacks are zero, and those of a newer one are ignored.
    pub fn parse(bytes: &[u8]) -> Self {
        let word = |index| Words::new(bytes).get(index).unwrap_or(0);
        Self {
            pmu_type: word(0) as u32,
            config: word(1),
            period_or_frequency: word(2),
            fields: word(3),
            read_format: word(4),
            flags: word(5),
            branch_format: word(9),
            user_registers: word(10),
            stack_copy_bytes: word(11) as u32,
            clock_id: (word(11) >> 32) as i32,
        }
    }

    /// Whether samples have any of these [`field`]s.
    #[inline]
    pub fn has(&self, fields: u64) -> bool {
        self.fields & fields != 0
    }

    /// How many of these one-word fields samples have.
    pub(crate) fn count(&self, fields: u64) -> usize {
        (self.fields & fields).count_ones() as usize
    }

    fn is(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// Samples a second, where the kernel was left to choose the period.
    pub fn frequency(&self) -> Option<u64> {
        self.is(flag::FREQUENCY).then_some(self.period_or_frequency)
    }

    #[inline]
    pub fn fixed_period(&self) -> Option<u64> {
        (!self.is(flag::FREQUENCY)).then_some(self.period_or_frequency)
    }

    pub fn clock(&self) -> Clock {
        if self.is(flag::USE_CLOCK_ID) { Clock::System(self.clock_id) } else { Clock::Perf }
    }

    pub(crate) fn inherits(&self) -> bool {
        self.is(flag::INHERIT)
    }

    /// Whether records other than samples end with a sample's identifying fields.
    pub(crate) fn has_trailer(&self) -> bool {
        self.is(flag::SAMPLE_ID_ALL)
    }

    /// The event that perf adds only to receive mappings and thread names.
    pub fn is_dummy(&self) -> bool {
        self.is_software(software::DUMMY)
    }

    #[inline]
    pub(crate) fn is_software(&self, config: u64) -> bool {
        (self.pmu_type, self.config) == (TYPE_SOFTWARE, config)
    }

    pub(crate) fn is_tracepoint(&self) -> bool {
        self.pmu_type == TYPE_TRACEPOINT
    }

    /// Whether the kernel writes a record each time that a thread gets or leaves a CPU.
    pub fn records_switches(&self) -> bool {
        self.is(flag::CONTEXT_SWITCH)
    }

    /// The name that perf makes up for an event that the file does not name.
    pub(crate) fn default_name(&self) -> String {
        let name = self.generic_name().unwrap_or_else(|| match self.pmu_type {
            TYPE_TRACEPOINT => format!("tracepoint {}", self.config),
            4 => format!("r{:x}", self.config),
            other => format!("type {other}, config {:#x}", self.config),
        });
        match self.modifiers() {
            modifiers if modifiers.is_empty() => name,
            modifiers => format!("{name}:{modifiers}"),
        }
    }

    fn generic_name(&self) -> Option<String> {
        const HARDWARE: &str = "cycles instructions cache-references cache-misses branches branch-misses bus-cycles \
            stalled-cycles-frontend stalled-cycles-backend ref-cycles";
        const SOFTWARE: &str = "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults \
            major-faults alignment-faults emulation-faults dummy bpf-output cgroup-switches";
        let pick = |names: &'static str, index: u64| names.split(' ').nth(index as u8 as usize);
        let name = match self.pmu_type {
            0 => pick(HARDWARE, self.config)?.to_owned(),
            TYPE_SOFTWARE => pick(SOFTWARE, self.config)?.to_owned(),
            3 => {
                let cache = pick("L1-dcache L1-icache LLC dTLB iTLB branch node", self.config)?;
                let accesses = "loads stores prefetches";
                let misses = "load-misses store-misses prefetch-misses";
                format!(
                    "{cache}-{}",
                    pick(if self.config >> 16 & 1 == 0 { accesses } else { misses }, self.config >> 8)?
                )
            }
            _ => return None,
        };
        // The upper half names the PMU on a hybrid CPU, whose two kinds of cycles must stay apart.
        Some(if self.config >> 32 == 0 { name } else { format!("pmu{}/{name}/", self.config >> 32) })
    }

    fn modifiers(&self) -> String {
        let included = |letters: &[(u64, char)]| -> String {
            letters.iter().filter(|(exclusion, _)| !self.is(*exclusion)).map(|(_, letter)| letter).collect()
        };
        let mut modifiers = String::new();
        if self.is(flag::EXCLUDE_KERNEL | flag::EXCLUDE_USER | flag::EXCLUDE_HV) {
            modifiers = included(&[(flag::EXCLUDE_KERNEL, 'k'), (flag::EXCLUDE_USER, 'u'), (flag::EXCLUDE_HV, 'h')]);
        }
        modifiers += &"p".repeat((self.flags >> flag::PRECISE_SHIFT & 3) as usize);
        // perf shows host and guest only where they differ from what the other modifiers imply.
        if self.is(flag::EXCLUDE_HOST) || self.is(flag::EXCLUDE_GUEST) != modifiers.is_empty() {
            modifiers += &included(&[(flag::EXCLUDE_HOST, 'H'), (flag::EXCLUDE_GUEST, 'G')]);
        }
        modifiers
    }
}
