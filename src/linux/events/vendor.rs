//! Intel's and AMD's own names for core events, such as `mem_load_retired.l1_miss`.
//!
//! `examples/vendor_events.rs` generates the table. `vendor.LICENSE` credits its sources.

use std::sync::OnceLock;

use crate::topology::Model;

/// Each line, in order of name: a name, the cores that have it, its terms and its description.
const TABLE: &str = include_str!("vendor.tsv");

#[derive(Clone, Copy, Debug)]
pub(super) struct VendorEvent {
    pub name: &'static str,
    cores: &'static str,
    pub terms: &'static str,
    pub description: &'static str,
}

fn all() -> &'static [VendorEvent] {
    static ALL: OnceLock<Vec<VendorEvent>> = OnceLock::new();
    let parse = |line: &'static str| {
        let mut fields = line.split('\t');
        Some(VendorEvent {
            name: fields.next()?,
            cores: fields.next()?,
            terms: fields.next()?,
            description: fields.next()?,
        })
    };
    ALL.get_or_init(|| TABLE.lines().filter_map(parse).collect())
}

/// A name has an entry for each meaning that it has had.
fn named(name: &str) -> impl Iterator<Item = VendorEvent> {
    let name = name.to_lowercase();
    let later = &all()[all().partition_point(|event| *event.name < *name)..];
    later.iter().copied().take_while(move |event| event.name == name)
}

/// Whether any core has an event of this name.
pub(super) fn is_known(name: &str) -> bool {
    named(name).next().is_some()
}

/// A kind of core, by the name that Linux gives its list of events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Core(String);

impl Core {
    /// `pmu` tells the two kinds of core of a hybrid CPU apart.
    pub(super) fn of(cpu: &Model, pmu: &str) -> Option<Self> {
        let name = match (cpu.vendor.as_deref()?, cpu.family?, cpu.model?) {
            ("GenuineIntel", 6, model) => match model {
                0x4e | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6 => "skylake",
                0x55 if cpu.stepping? < 5 => "skylakex",
                0x55 => "cascadelakex",
                0x7d | 0x7e => "icelake",
                0x6a | 0x6c => "icelakex",
                0x8c | 0x8d => "tigerlake",
                0xa7 => "rocketlake",
                0x97 | 0x9a | 0xb7 | 0xba | 0xbf => "alderlake",
                0xbe => "alderlaken",
                0x8f => "sapphirerapids",
                0xcf => "emeraldrapids",
                0xaa | 0xac => "meteorlake",
                0xbd => "lunarlake",
                0xad | 0xae => "graniterapids",
                0xaf => "sierraforest",
                _ => return None,
            },
            ("AuthenticAMD", 0x17, 0x30..) => "amdzen2",
            ("AuthenticAMD", 0x19, ..=0x0f | 0x20..=0x5f) => "amdzen3",
            ("AuthenticAMD", 0x19, _) => "amdzen4",
            ("AuthenticAMD", 0x1a, ..=0x4f | 0x60..=0x7f) => "amdzen5",
            _ => return None,
        };
        Some(Self(if pmu == "cpu_atom" { format!("{name}/atom") } else { name.to_owned() }))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    pub(super) fn events(&self) -> impl Iterator<Item = VendorEvent> {
        all().iter().copied().filter(|event| self.has(event))
    }

    pub(super) fn event(&self, name: &str) -> Option<VendorEvent> {
        named(name).find(|event| self.has(event))
    }

    fn has(&self, event: &VendorEvent) -> bool {
        event.cores.split(' ').any(|core| core == self.0)
    }
}
