//! One process with a target, its inputs and the generated code in it: the x86-64 side of `method::Sampler`.

mod body;
mod changes;
pub mod counters;
#[cfg(test)]
mod emulated_pmu;
pub mod pilot;
mod pmu;
pub mod program;
mod records;
pub mod reset;
mod sampling;
pub mod sandbox;
pub mod stepping;
mod watch;

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Register;
use perfql_base::{Result, fail};
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::{ARGUMENT_REGISTERS, Key};
use perfql_explore::Routine;
use perfql_inject::Process;

use self::body::{Placed, place_body};
use self::reset::Reset;
use self::sampling::Installed;
use self::sandbox::Policy;
use crate::codegen::arguments::Arguments;
use crate::codegen::dataflow::{RegisterSet, Snippet, reads_at_entry};
use crate::codegen::probes::Probes;
use crate::codegen::{CACHE_LINE, Controls, Generator, Usage, WatchedCall, decode};
use crate::inputs::Pool;
use crate::measure::Experiment;
use crate::placement;
use crate::replay::Replay;
use crate::target::{Form, Target};

/// The room between the driver's stack and the target's, for stack arguments and for snippets that pop.
const STACK_GAP: u64 = 128 << 10;
/// The bits of MXCSR that say which exceptions have been raised.
const MXCSR_FLAGS: u32 = 0x3f;

/// How to make a process for one target of a series. The pilot process fills in what it finds out.
#[derive(Clone)]
pub struct Recipe<'a> {
    pub target: &'a Target,
    pub form: &'a Form,
    pub pool: Rc<Pool>,
    /// The captured calls that the runs are forked from, in turn. Without any, each run launches the program.
    pub replays: &'a [Replay],
    pub usage: Option<Usage>,
    pub reset: Reset,
    /// It has other threads work for it, so it gets all the allowed CPUs.
    pub uses_threads: bool,
    /// It leaves the CPU of its own accord.
    pub sleeps: bool,
    /// It changes memory or makes system calls.
    pub keeps_state: bool,
    /// Single-stepping can find the cache lines that it touches.
    pub has_exact_footprint: bool,
}

impl<'a> Recipe<'a> {
    pub fn new(target: &'a Target, form: &'a Form, pool: Rc<Pool>, replays: &'a [Replay]) -> Self {
        Self {
            target,
            form,
            pool,
            replays,
            usage: None,
            reset: Reset::Nothing,
            uses_threads: false,
            sleeps: false,
            keeps_state: false,
            has_exact_footprint: true,
        }
    }
}

pub struct Harness<'a> {
    experiment: &'a Experiment<'a>,
    pub recipe: Recipe<'a>,
    replay: Option<&'a Replay>,
    pub process: Process,
    pub generator: Generator,
    pub placed: Placed,
    /// For a snippet.
    snippet: Option<Snippet>,
    /// The target is `main`, or is in it, so it can be called only once.
    pub is_whole_program: bool,
    watched_call: Option<WatchedCall>,
    /// For each pass, once it has been needed.
    probes: Vec<Probes>,
    /// The pass whose hardware counters are on.
    counting: Option<usize>,
    installed: Option<Installed>,
    /// Where the records go.
    output: Range<u64>,
}

impl<'a> Harness<'a> {
    /// Starts a process for a run, and lays the inputs out in it. The target is called only if the recipe's reset has
    /// to find out what it changes.
    pub fn start(experiment: &'a Experiment, recipe: &Recipe<'a>, run: usize) -> Result<Self> {
        let (target, state) = (recipe.target, &experiment.setting.state);
        let replay = recipe.replays.iter().cycle().nth(run);
        let mut process = placement::start(experiment.counters.cpus_for(recipe), || match replay {
            Some(replay) => replay.fork(experiment.timeout(), experiment.job),
            None => launch(experiment, target),
        })?;
        process.running = format!("'{}'", target.name);
        placement::apply(state, &mut process)?;

        let snippet =
            if let Form::Inline(instructions, _) = recipe.form { Some(Snippet::of(instructions)) } else { None };
        let pool = replay.map_or(&*recipe.pool, |replay| &replay.pool);
        let has_assembly_setup = matches!(target.setup, Some(Routine::Code(_)));
        let mut arguments = Arguments::lay_out(&mut process, pool, &snippet.unwrap_or_default(), has_assembly_setup)?;
        let (body, placed) = place_body(&mut process, recipe.form, snippet, replay, state)?;
        let is_whole_program = process.at_main && placed.original == Some(RuntimeAddress(process.initial.rip));
        if is_whole_program {
            if experiment.request.pool().is_some() || !arguments.given.is_empty() {
                fail!("main takes its arguments from args and env; data can set only its variables and memory");
            }
            let initial = process.initial;
            for (register, value) in
                [(Register::RDI, initial.rdi), (Register::RSI, initial.rsi), (Register::RDX, initial.rdx)]
            {
                arguments.set_register(&process, register, value)?;
            }
        }

        // The program's own rounding and flush-to-zero settings.
        let mxcsr =
            process.task.float_registers().map_err(perfql_linux::tracee::TraceError::from)?.mxcsr & !MXCSR_FLAGS;
        let own_stack = RuntimeAddress(process.initial.rsp - STACK_GAP).align_down(CACHE_LINE);
        let generator = Generator {
            body,
            arguments,
            setup: target.setup.clone(),
            teardown: target.teardown.clone(),
            restorer: None,
            state: None,
            controls: Controls::allocate(&mut process, mxcsr)?,
            stack: replay.and_then(Replay::stack_before_call).unwrap_or(own_stack),
            usage: Usage::default(),
            alignment: state.code,
            has_cold_code: state.has_cold_code(),
        };
        let mut harness = Self {
            experiment,
            recipe: recipe.clone(),
            replay,
            process,
            generator,
            placed,
            snippet,
            is_whole_program,
            watched_call: None,
            probes: Vec::new(),
            counting: None,
            installed: None,
            output: 0..0,
        };
        harness.generator.usage = recipe.usage.unwrap_or_else(|| harness.guess_usage());
        harness.process.advice = harness.advice();
        if let Some(replay) = replay {
            sandbox::confine(&mut harness.process, replay.policy)?;
        } else if recipe.pool.was_explored {
            let policy = Policy::for_explored_inputs(&harness.process)?;
            sandbox::confine(&mut harness.process, policy)?;
        }
        harness.install_reset()?;
        Ok(harness)
    }

    /// The registers that an assembly `setup` uses.
    pub fn setup_registers(&self) -> Snippet {
        match &self.generator.setup {
            Some(Routine::Code(code)) => Snippet::of(&decode(code, 0)),
            _ => Snippet::default(),
        }
    }

    /// The argument registers that the function may read. A snippet has none.
    pub fn reads(&self) -> RegisterSet {
        self.placed.original.map(|entry| reads_at_entry(&self.process, entry)).unwrap_or_default()
    }

    /// From the code alone. Watching a call may show that fewer registers are spare.
    fn guess_usage(&self) -> Usage {
        let given = self.generator.arguments.given;
        let (inputs, spare) = match (self.snippet, self.replay) {
            (Some(snippet), _) => (snippet.inputs | given, !snippet.used & RegisterSet::ALL & !given),
            (None, Some(replay)) if replay.is_region => (RegisterSet::ALL, RegisterSet::default()),
            (None, Some(_)) => (self.reads(), RegisterSet::CALLEE_SAVED),
            (None, None) => (self.reads() | given, RegisterSet::CALLEE_SAVED & !given),
        };
        let runs_on = self.generator.body.is_inline() && self.snippet.is_some_and(|snippet| snippet.is_straight);
        Usage { inputs, spare: spare & !self.setup_registers().used, runs_on, x87_results: 0 }
    }

    fn has_no_inputs(&self) -> bool {
        self.recipe.pool.inputs[0].is_empty() && !matches!(self.generator.setup, Some(Routine::Code(_)))
    }

    /// What to add to the message of a crash or a hang.
    fn advice(&self) -> String {
        let (given, pointers) = (self.generator.arguments.given, self.snippet.unwrap_or_default().pointers);
        let unset = self.generator.usage.inputs & !given & !pointers;
        match ARGUMENT_REGISTERS.into_iter().find(|register| unset.has(*register)) {
            _ if self.replay.is_some() => ". call => 'all' times the call where it happens".into(),
            // What a function's `data` leaves out has been checked not to matter.
            Some(register) if self.snippet.is_some() && self.generator.setup.is_none() || self.has_no_inputs() => {
                let name = Key::of(register).spelling;
                format!(". It reads {name}, which was not given and so is 0; give it with data => {{{name}: ...}}")
            }
            _ => String::new(),
        }
    }
}

fn launch(experiment: &Experiment, target: &Target) -> Result<Process> {
    let mut template = experiment.template.clone();
    // Otherwise the first call of each library function would also look it up. A whole program really does that.
    if target.code.name != "main" {
        template.env.push(("LD_BIND_NOW".into(), "1".into()));
    }
    Process::start(target.code.binary(), &template, experiment.timeout(), &experiment.job.cancel)
}
