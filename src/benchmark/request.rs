//! What a `benchmark` call asks for.

use perfql_base::command::Launch;
use perfql_base::event_set::EventSet;
use perfql_base::{Result, fail};
use perfql_code::inputs::{Assignment, Sweep};
use perfql_linux::events::Catalog;

/// Above this, a sweep is more likely a mistake than a wish to wait for it.
const MAX_SERIES: usize = 2000;
const MAX_POOL: usize = 65_536;

/// An enum whose values SQL names.
macro_rules! named_values {
    ($(#[$doc:meta])* $kind:ident { $default:ident = $default_name:literal $(, $variant:ident = $name:literal)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $kind {
            #[default]
            $default,
            $($variant),*
        }

        impl $kind {
            pub const NAMED: &[(&str, Self)] = &[($default_name, Self::$default), $(($name, Self::$variant)),*];

            pub fn name(self) -> &'static str {
                Self::NAMED[self as usize].0
            }
        }
    };
}

named_values!(Mode { Latency = "latency", Throughput = "throughput" });
named_values!(
    /// Where data is found: L1, L2, L3 or memory.
    Level { Hot = "hot", Warm = "warm", Cool = "cool", Cold = "cold" }
);
named_values!(Temperature { Hot = "hot", Cold = "cold" });
named_values!(Branch { Predictable = "predictable", Unpredictable = "unpredictable" });
named_values!(Backend { Loop = "loop", Unroll = "unroll" });

/// One combination of `config`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State {
    pub dcache: Level,
    pub icache: Temperature,
    pub dtlb: Temperature,
    pub itlb: Temperature,
    pub branch: Branch,
    /// The code starts at a multiple of this, but not of twice this.
    pub code: Option<u64>,
    pub backend: Backend,
    pub cpu: Option<usize>,
    pub numa: Option<usize>,
    /// A nice value.
    pub priority: Option<i32>,
    pub seed: Option<i64>,
}

impl State {
    pub fn has_cold_code(&self) -> bool {
        self.icache == Temperature::Cold || self.itlb == Temperature::Cold
    }

    /// Whether a call undoes the state, so that it must be set again for the next.
    pub fn wears_off(&self) -> bool {
        self.dcache != Level::Hot || self.dtlb == Temperature::Cold || self.has_cold_code()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub targets: Vec<String>,
    pub names: Option<Vec<String>>,
    pub modes: Vec<Mode>,
    pub events: EventSet,
    pub data: Option<Sweep>,
    pub inputs: Option<Sweep>,
    pub states: Vec<State>,
    pub setup: Option<String>,
    pub teardown: Option<String>,
    pub restore: bool,
    pub launch: Launch,
    pub samples: Option<u64>,
    pub runs: Option<u64>,
    pub iterations: Option<u64>,
    pub operations: Option<u64>,
    pub fallback: bool,
}

/// What one series measures, for each target.
#[derive(Clone, Debug)]
pub struct Setting {
    pub mode: Mode,
    pub state: State,
    pub data: Assignment,
}

pub fn resolve_events(lists: &[String]) -> Result<EventSet> {
    EventSet::resolve(&Catalog::system(), lists)
}

impl Request {
    /// Refuses a sweep of `states` combinations before they are spelled out.
    pub fn check_size(&self, states: usize) -> Result<()> {
        let factors = [self.targets.len(), self.modes.len(), states, self.data.as_ref().map_or(1, Sweep::count)];
        match factors.into_iter().fold(1, usize::saturating_mul) {
            0..=MAX_SERIES => Ok(()),
            series => fail!(
                "the sweep has {series} series ({} targets, {} modes, {} of config, {} of data), and the limit is \
                 {MAX_SERIES}. Shorten the lists, or draw from one pool with `inputs`",
                factors[0],
                factors[1],
                factors[2],
                factors[3]
            ),
        }
    }

    pub fn check(&self) -> Result<()> {
        if let Some(names) = &self.names {
            if names.len() != self.targets.len() {
                fail!("there are {} targets and {} names; give one name for each", self.targets.len(), names.len());
            }
            if let Some(name) = names.iter().find(|name| names.iter().filter(|other| other == name).count() > 1) {
                fail!("the name '{name}' is given twice");
            }
        }
        if let Some(inputs) = &self.inputs {
            if inputs.count() > MAX_POOL {
                fail!("inputs has {} combinations, and the limit is {MAX_POOL}", inputs.count());
            }
            let pinned = self.data.iter().flat_map(|data| &data.keys);
            if let Some(key) =
                pinned.into_iter().find(|key| inputs.keys.iter().any(|other| other.slot.overlaps(&key.slot)))
            {
                fail!("{} is in both data and inputs; give it in one", key.spelling);
            }
        }
        if let Some((runs, samples)) = self.runs.zip(self.samples).filter(|(runs, samples)| runs > samples) {
            fail!("{runs} runs cannot share {samples} samples; give at least one sample for each run");
        }
        let own_columns = super::rows::columns(&Self::default(), &[], &Default::default()).schema();
        match self.events.shown.iter().find(|event| own_columns.index_of(&event.column).is_ok()) {
            Some(event) => {
                fail!("the event {} would take the name of another column; give it another name=", event.name)
            }
            None => Ok(()),
        }
    }

    pub(super) fn settings(&self) -> Vec<Setting> {
        let data = self.data.as_ref().map_or_else(|| vec![Assignment::default()], Sweep::combinations);
        let mut settings = Vec::new();
        for mode in &self.modes {
            for state in &self.states {
                settings.extend(data.iter().map(|data| Setting { mode: *mode, state: *state, data: data.clone() }));
            }
        }
        settings
    }
}
