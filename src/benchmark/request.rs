//! What a `benchmark` call asks for.

use perfql_base::command::Launch;
use perfql_base::event_set::EventSet;
use perfql_base::repetition::Repetition;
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
}

/// The `inputs` argument.
#[derive(Clone, Debug)]
pub enum Inputs {
    Pool(Sweep),
    /// The inputs that exploration finds, even if they do not cover the function.
    Explored,
}

/// The `call` argument: which of a program's real calls to measure.
#[derive(Clone, Debug, PartialEq)]
pub enum Calls {
    /// Each of them, where it happens.
    All,
    /// These, by replaying them. They are numbered from 1.
    Numbered(Vec<u64>),
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub targets: Vec<String>,
    pub names: Option<Vec<String>>,
    pub modes: Vec<Mode>,
    pub events: EventSet,
    pub data: Option<Sweep>,
    pub inputs: Option<Inputs>,
    pub calls: Option<Calls>,
    /// The programs that make those calls: one for all the targets, or one for each.
    pub commands: Option<Vec<String>>,
    pub states: Vec<State>,
    pub setup: Option<String>,
    pub teardown: Option<String>,
    /// Without it, only an input that the target changes is put back.
    pub restore: Option<bool>,
    pub launch: Launch,
    pub repetition: Repetition,
    pub samples: Option<u64>,
    pub runs: Option<u64>,
    pub iterations: Option<u64>,
    pub operations: Option<u64>,
    pub fallback: bool,
}

/// What one series measures, for each target.
#[derive(Clone, Debug, Default)]
pub struct Setting {
    pub mode: Mode,
    pub state: State,
    pub data: Assignment,
    /// The number of the call that is replayed.
    pub call: Option<u64>,
}

impl Setting {
    /// A replay has only one input, so its branches are made unpredictable by wiping what the predictor has learnt.
    pub fn wipes_predictor(&self) -> bool {
        self.call.is_some() && self.state.branch == Branch::Unpredictable
    }

    /// Whether a call undoes the state of the machine, so that it must be set again for the next.
    pub fn wears_off(&self) -> bool {
        let state = &self.state;
        state.dcache != Level::Hot || state.dtlb == Temperature::Cold || state.has_cold_code() || self.wipes_predictor()
    }
}

pub fn resolve_events(lists: &[String]) -> Result<EventSet> {
    EventSet::resolve(&Catalog::system(), lists)
}

impl Request {
    pub fn pool(&self) -> Option<&Sweep> {
        if let Some(Inputs::Pool(pool)) = &self.inputs { Some(pool) } else { None }
    }

    /// The calls to replay, if any.
    pub fn call_numbers(&self) -> &[u64] {
        if let Some(Calls::Numbered(numbers)) = &self.calls { numbers } else { &[] }
    }

    /// Refuses a sweep of `states` combinations before they are spelled out.
    pub fn check_size(&self, states: usize) -> Result<()> {
        let inputs = self.data.as_ref().map_or(self.call_numbers().len().max(1), Sweep::count);
        let factors = [self.targets.len(), self.modes.len(), states, inputs];
        match factors.into_iter().fold(1, usize::saturating_mul) {
            0..=MAX_SERIES => Ok(()),
            series => fail!(
                "the sweep has {series} series ({} targets, {} modes, {} of config, {} of data or call), and the limit is \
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
        self.check_real_calls()?;
        self.check_suite()?;
        self.repetition.check(self.targets.len())?;
        if self.repetition.precision.is_some() && self.calls != Some(Calls::All) {
            fail!(
                "precision adds runs of whole programs, so it needs call => 'all'. Without that, raise runs and samples"
            );
        }
        if matches!(self.inputs, Some(Inputs::Explored)) && self.data.is_some() {
            fail!("inputs => 'explored' chooses all the inputs, so it takes no data");
        }
        if let Some(inputs) = self.pool() {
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
        if let Some((runs, samples)) = self.runs.zip(self.samples)
            && runs > samples
            && self.calls != Some(Calls::All)
        {
            fail!("{runs} runs cannot share {samples} samples; give at least one sample for each run");
        }
        let own_columns = crate::rows::columns(&Self::default(), &[], &Default::default()).schema();
        match self.events.shown.iter().find(|event| own_columns.index_of(&event.column).is_ok()) {
            Some(event) => {
                fail!("the event {} would take the name of another column; give it another name=", event.name)
            }
            None => Ok(()),
        }
    }

    fn check_real_calls(&self) -> Result<()> {
        let Some(calls) = &self.calls else {
            if self.commands.is_some() {
                fail!("command is the program whose calls are measured, so it needs call => 'all' or call => N");
            }
            return Ok(());
        };
        let invented = [
            ("data", self.data.is_some()),
            ("inputs", self.inputs.is_some()),
            ("setup", self.setup.is_some()),
            ("teardown", self.teardown.is_some()),
            ("restore", self.restore.is_some()),
        ];
        if let Some((name, _)) = invented.iter().find(|(_, is_given)| *is_given) {
            fail!("a real call has its own arguments and memory, so call takes no {name}");
        }
        if let Some(commands) = &self.commands
            && ![1, self.targets.len()].contains(&commands.len())
        {
            fail!(
                "there are {} targets and {} commands; give one for each, or one for all",
                self.targets.len(),
                commands.len()
            );
        }
        if *calls == Calls::All {
            let shaping = [
                ("config", self.states != [State::default()]),
                ("mode => 'throughput'", self.modes != [Mode::Latency]),
                ("iterations", self.iterations.is_some()),
            ];
            if let Some((name, _)) = shaping.iter().find(|(_, is_given)| *is_given) {
                fail!(
                    "call => 'all' times each call as the program makes it, so it takes no {name}. Replay one, with call => N"
                );
            }
        }
        Ok(())
    }

    pub(crate) fn settings(&self) -> Vec<Setting> {
        let inputs: Vec<(Assignment, Option<u64>)> = match (&self.data, self.call_numbers()) {
            (Some(data), _) => data.combinations().into_iter().map(|data| (data, None)).collect(),
            (None, []) => vec![Default::default()],
            (None, numbers) => numbers.iter().map(|number| (Assignment::new(), Some(*number))).collect(),
        };
        let mut settings = Vec::new();
        for mode in &self.modes {
            for state in &self.states {
                settings.extend(inputs.iter().cloned().map(|(data, call)| Setting {
                    mode: *mode,
                    state: *state,
                    data,
                    call,
                }));
            }
        }
        settings
    }
}
