//! The events that the kernel defines for every machine.

use super::{Basic, EventKind};

pub(super) struct Builtin {
    pub name: String,
    pub kind: EventKind,
    pub config: u64,
    pub description: String,
}

/// Names, the usual one first, and a description. The position in a table is the event's `config`.
type Named = (&'static [&'static str], &'static str);

const HARDWARE: [Named; 10] = [
    (&["cycles", "cpu-cycles"], "Core clock cycles"),
    (&["instructions"], "Instructions retired"),
    (&["cache-references"], "Cache accesses, usually of the last level"),
    (&["cache-misses"], "Cache misses, usually of the last level"),
    (&["branches", "branch-instructions"], "Branch instructions retired"),
    (&["branch-misses"], "Mispredicted branches"),
    (&["bus-cycles"], "Bus clock cycles"),
    (&["stalled-cycles-frontend", "idle-cycles-frontend"], "Cycles in which no instruction was issued"),
    (&["stalled-cycles-backend", "idle-cycles-backend"], "Cycles in which no instruction was retired"),
    (&["ref-cycles"], "Cycles at the nominal clock rate"),
];

const SOFTWARE: [Named; 12] = [
    (&["cpu-clock"], "Nanoseconds on a CPU, by the CPU's timer"),
    (&["task-clock"], "Nanoseconds for which the task ran"),
    (&["page-faults", "faults"], "Page faults"),
    (&["context-switches", "cs"], "Context switches"),
    (&["cpu-migrations", "migrations"], "Moves to another CPU"),
    (&["minor-faults"], "Page faults that needed no I/O"),
    (&["major-faults"], "Page faults that needed I/O"),
    (&["alignment-faults"], "Unaligned accesses that the kernel fixed"),
    (&["emulation-faults"], "Instructions that the kernel emulated"),
    (&["dummy"], "Counts nothing"),
    (&["bpf-output"], "Output of BPF programs"),
    (&["cgroup-switches"], "Context switches to another control group"),
];

pub(super) const TOPDOWN: [(&str, &str); 4] = [
    ("topdown-retiring", "Pipeline slots that did useful work"),
    ("topdown-bad-spec", "Pipeline slots lost to wrong speculation"),
    ("topdown-fe-bound", "Pipeline slots that the front end left empty"),
    ("topdown-be-bound", "Pipeline slots that waited for the back end"),
];

/// Name, description, and which of `OPERATIONS` it has.
const CACHES: [(&str, &str, &[u64]); 7] = [
    ("L1-dcache", "Level 1 data cache", &[0, 1, 2]),
    ("L1-icache", "Level 1 instruction cache", &[0, 2]),
    ("LLC", "Last-level cache", &[0, 1, 2]),
    ("dTLB", "Data TLB", &[0, 1, 2]),
    ("iTLB", "Instruction TLB", &[0]),
    ("branch", "Branch predictor", &[0]),
    ("node", "Local memory node", &[0, 1, 2]),
];

const OPERATIONS: [(&str, &str); 3] = [("load", "loads"), ("store", "stores"), ("prefetch", "prefetches")];

/// Every built-in event, under its usual name or under each of its names.
pub(super) fn all(with_aliases: bool) -> Vec<Builtin> {
    let mut all = vec![Builtin {
        name: "duration_time".into(),
        kind: EventKind::Tool,
        config: 0,
        description: "Elapsed nanoseconds".into(),
    }];
    for (kind, table) in [(EventKind::Hardware, &HARDWARE[..]), (EventKind::Software, &SOFTWARE)] {
        for (config, (names, description)) in (0..).zip(table) {
            let names = names.iter().take(if with_aliases { names.len() } else { 1 });
            all.extend(names.map(|name| Builtin {
                name: (*name).into(),
                kind,
                config,
                description: (*description).into(),
            }));
        }
    }
    all.extend(TOPDOWN.map(|(name, description)| Builtin {
        name: name.into(),
        kind: EventKind::Topdown,
        config: 0,
        description: description.into(),
    }));
    for (id, (cache, description, operations)) in (0..).zip(CACHES) {
        for operation in operations {
            let (one, many) = OPERATIONS[*operation as usize];
            all.extend([(0, many.to_owned()), (1, format!("{one}-misses"))].map(|(result, what)| Builtin {
                name: format!("{cache}-{what}"),
                kind: EventKind::Cache,
                config: id | operation << 8 | result << 16,
                description: format!("{description} {}", what.replace('-', " ")),
            }));
        }
    }
    all
}

impl Builtin {
    pub fn basic(&self) -> Option<Basic> {
        match (self.kind, self.config) {
            (EventKind::Hardware, 0) => Some(Basic::Cycles),
            (EventKind::Hardware, 1) => Some(Basic::Instructions),
            (EventKind::Hardware, 4) => Some(Basic::Branches),
            _ => None,
        }
    }

    pub fn is_clock(&self) -> bool {
        ["bus-cycles", "ref-cycles"].contains(&self.name.as_str())
    }
}

/// Each name of each built-in event.
pub fn builtin_names() -> Vec<String> {
    all(true).into_iter().map(|event| event.name).collect()
}
