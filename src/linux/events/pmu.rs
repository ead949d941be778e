//! One PMU as sysfs describes it: its bit fields and named events.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::{Basic, Core, Encoding};
use crate::sysfs;
use crate::topology::Model;

#[derive(Clone, Debug)]
pub struct Pmu {
    pub name: String,
    pub type_: u32,
    /// The CPUs of a core type that is not the only one, or those through which a shared PMU is read.
    pub cpus: Option<Vec<usize>>,
    pub is_core: bool,
    /// Where the vendor's names for its events are known.
    pub core: Option<Core>,
    has_metrics: bool,
    folder: PathBuf,
    /// The configurations of the events in `BASIC` and `CLOCKS`, read when they are first needed.
    known: OnceLock<Vec<(&'static str, [u64; 4])>>,
}

/// What a list of terms selects.
#[derive(Clone, Debug)]
pub(super) struct Selected {
    pub encoding: Encoding,
    pub scale: f64,
    pub unit: Option<String>,
}

const WORDS: [&str; 4] = ["config", "config1", "config2", "config3"];

/// The kernel's names for the basic events, which tell their codes on this CPU.
const BASIC: [(&str, Basic); 3] =
    [("cpu-cycles", Basic::Cycles), ("instructions", Basic::Instructions), ("branch-instructions", Basic::Branches)];
/// The kernel's and the vendors' names for the other events that advance with time, whatever is executed.
const CLOCKS: [&str; 16] = [
    "ref-cycles",
    "bus-cycles",
    "slots",
    "topdown-total-slots",
    "topdown.slots_p",
    "cpu_clk_unhalted.distributed",
    "cpu_clk_unhalted.one_thread_active",
    "cpu_clk_unhalted.ref_distributed",
    "cpu_clk_unhalted.ref_tsc",
    "cpu_clk_unhalted.ref_tsc_p",
    "cpu_clk_unhalted.ref_xclk_any",
    "cpu_clk_unhalted.thread_any",
    "ls_not_halted_p0_cyc.p0_freq_cyc",
    "tsc",
    "aperf",
    "mperf",
];

impl Pmu {
    pub(super) fn read(name: String, folder: PathBuf, cpu: &Model) -> Option<Self> {
        let own_cpus = sysfs::list(folder.join("cpus"));
        let is_core = name == "cpu" || own_cpus.is_some();
        Some(Self {
            type_: sysfs::number(folder.join("type"))?,
            is_core,
            core: Core::of(cpu, &name).filter(|_| is_core),
            cpus: own_cpus.or_else(|| sysfs::list(folder.join("cpumask"))),
            has_metrics: is_core && folder.join("events/slots").exists(),
            name,
            folder,
            known: OnceLock::new(),
        })
    }

    /// Whether an encoding of this PMU is that of the event with this name, which is in `BASIC` or `CLOCKS`.
    fn encodes(&self, name: &str, encoding: &Encoding) -> bool {
        let known = self.known.get_or_init(|| {
            let names = BASIC.into_iter().map(|(name, _)| name).chain(CLOCKS);
            let defined = names.filter(|name| self.definition(name).is_some());
            defined.filter_map(|name| Some((name, self.select(name).ok()?.encoding.config))).collect()
        });
        known.contains(&(name, encoding.config))
    }

    /// Which basic event an encoding of this PMU is, however it was spelled.
    pub(super) fn basic(&self, encoding: &Encoding) -> Option<Basic> {
        BASIC.into_iter().find(|(name, _)| self.encodes(name, encoding)).map(|(_, basic)| basic)
    }

    pub(super) fn is_clock(&self, encoding: &Encoding) -> bool {
        CLOCKS.iter().any(|name| self.encodes(name, encoding))
    }

    pub fn event_names(&self) -> Vec<String> {
        let names = sysfs::entries(self.folder.join("events")).into_iter().map(|(name, _)| name);
        names
            .filter(|name| ![".scale", ".unit", ".snapshot", ".per-pkg"].iter().any(|end| name.ends_with(end)))
            .collect()
    }

    /// The terms that a named event stands for.
    pub fn definition(&self, event: &str) -> Option<String> {
        let from_vendor = || Some(self.core.as_ref()?.event(event)?.terms.to_owned());
        self.entry("events", event).or_else(from_vendor)
    }

    /// The text of a file in one of its folders. A name that a user wrote must not lead out of that.
    fn entry(&self, folder: &str, name: &str) -> Option<String> {
        if name.contains('/') { None } else { sysfs::text(self.folder.join(folder).join(name)) }
    }

    pub(super) fn encoding(&self, type_: u32, config: u64) -> Encoding {
        Encoding {
            pmu: self.name.clone(),
            type_,
            config: [config, 0, 0, 0],
            cpus: self.cpus.clone(),
            on_core: self.is_core,
            is_shared: !self.is_core && self.cpus.is_some(),
            has_metrics: self.has_metrics && type_ == self.type_,
        }
    }

    /// Resolves `event=0x3c,umask=1`, or an event's name with terms that override its own.
    pub(super) fn select(&self, terms: &str) -> Result<Selected, String> {
        let mut selected = Selected { encoding: self.encoding(self.type_, 0), scale: 1.0, unit: None };
        let mut settings = Vec::new();
        for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            match self.definition(term) {
                Some(definition) => {
                    let beside = |ending: &str| self.folder.join("events").join(format!("{term}.{ending}"));
                    selected.scale = sysfs::number(beside("scale")).unwrap_or(1.0);
                    selected.unit = sysfs::text(beside("unit"));
                    settings.splice(0..0, definition.split(',').map(str::to_owned));
                }
                None => settings.push(term.to_owned()),
            }
        }
        for setting in settings.iter().filter(|setting| !setting.ends_with("=?")) {
            self.set(&mut selected.encoding.config, setting)?;
        }
        Ok(selected)
    }

    fn set(&self, config: &mut [u64; 4], setting: &str) -> Result<(), String> {
        if let Some(code) = raw_code(setting) {
            config[0] = code;
            return Ok(());
        }
        let (field, text) = setting.split_once('=').map_or((setting, "1"), |(field, text)| (field.trim(), text.trim()));
        let (word, ranges) = self.bit_field(field).ok_or_else(|| {
            let fields: Vec<_> = sysfs::entries(self.folder.join("format")).into_iter().map(|(name, _)| name).collect();
            format!("{} has no event or term '{field}'; its terms are: {}", self.name, fields.join(", "))
        })?;
        let number = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
        let mut rest = number.map_err(|_| format!("the value of {field} must be a number, not '{text}'"))?;
        for (low, high) in ranges {
            let mask = u64::MAX >> (63 - (high - low));
            config[word] = config[word] & !(mask << low) | (rest & mask) << low;
            rest = rest.checked_shr(high - low + 1).unwrap_or(0);
        }
        if rest == 0 { Ok(()) } else { Err(format!("{text} does not fit in {field}")) }
    }

    /// The config word of a field, and its ranges of bits from the lowest.
    fn bit_field(&self, field: &str) -> Option<(usize, Vec<(u32, u32)>)> {
        let position = |word: &str| WORDS.iter().position(|name| *name == word);
        if let Some(word) = position(field) {
            return Some((word, vec![(0, 63)]));
        }
        let format = self.entry("format", field)?;
        let (word, ranges) = format.split_once(':')?;
        let range = |range: &str| {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            Some((low.parse().ok()?, high.parse().ok()?)).filter(|(low, high)| low <= high && *high < 64)
        };
        Some((position(word)?, ranges.split(',').map(range).collect::<Option<_>>()?))
    }
}

/// The code of `r1a8` or `r0x1a8`.
pub(super) fn raw_code(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?;
    let digits = digits.strip_prefix("0x").unwrap_or(digits);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}
