//! The first process of a target: it watches a few calls to see how they behave, and then calibrates the method.

use std::time::{Duration, Instant};

use iced_x86::Register;
use perfql_base::{Result, fail, refuse};
use perfql_explore::Routine;
use perfql_inject::Process;
use perfql_linux::sysfs;
use perfql_method::Shape;
use perfql_method::reduce::{Counts, Source};
use perfql_method::{Design, Method, Plan, Renewal, Traits, calibrate};

use super::changes::{AddressSpace, changes};
use super::program::WholeProgram;
use super::reset::Reset;
use super::watch::Conduct;
use super::{Harness, Recipe};
use crate::codegen::dataflow::is_straight;
use crate::codegen::{Body, link_through};
use crate::measure::Experiment;
use crate::target::Form;
use crate::{Mode, placement};

/// The inputs of a pool are watched for this long, or the second time where each takes snapshots.
const WATCH_TIME: Duration = Duration::from_millis(20);
const WATCH_TIME_WITH_SNAPSHOTS: Duration = Duration::from_millis(100);
/// Beyond this many cycles, even code that mostly waits has more instructions than can be stepped.
const MAX_STEPPED_CYCLES: f64 = 2e7;

/// All that the pilot found out.
pub struct Prepared<'a> {
    pub recipe: Recipe<'a>,
    pub plan: Plan,
    /// Whether the target has a `ret` of its own.
    pub has_return: bool,
    /// The counts of each input, where events are counted by single-stepping and it was short enough.
    pub stepped: Option<Vec<Counts>>,
}

pub fn prepare<'a>(experiment: &'a Experiment, mut recipe: Recipe<'a>) -> Result<Prepared<'a>> {
    if experiment.request.restore == Some(true) {
        recipe.reset = Reset::Everything;
    }
    // A program may size its threads by the CPUs that it finds at its start, so the pilot gets all of them.
    let mut harness = Harness::start(experiment, &Recipe { uses_threads: true, ..recipe }, 0)?;
    let has_return = matches!(harness.generator.body, Body::Call(_)) && harness.placed.added.instructions == 0.0;
    let (recipe, plan) = if harness.is_whole_program {
        let recipe = Recipe { usage: Some(harness.generator.usage), ..harness.recipe.clone() };
        drop(harness);
        prepare_program(experiment, recipe)?
    } else {
        let plan = harness.prepare_calls()?;
        (harness.recipe, plan)
    };

    let name = &recipe.target.name;
    if plan.design.method == Method::Region && plan.passes == 0.0 {
        refuse!("the region {name} is never reached; give its function's arguments with data");
    }
    if experiment.setting.mode == Mode::Throughput {
        if plan.design.method == Method::Region {
            experiment
                .job
                .notice("a region is timed pass by pass, so its throughput rows are the same measure as its latency");
        } else if matches!(recipe.reset, Reset::Inputs(_) | Reset::Replay) && plan.design.shape.calls() == 1 {
            experiment.job.notice(format!(
                "{name} changes its input, which is renewed for each call. So its calls cannot overlap, and its \
                 throughput rows are the same measure as its latency"
            ));
        }
    }
    let is_stepped = experiment.counters.sources.iter().any(|source| matches!(source, Source::Stepped(_)));
    let stepped = if is_stepped { count_by_stepping(experiment, &recipe, &plan)? } else { None };
    Ok(Prepared { recipe, plan, has_return, stepped })
}

fn prepare_program<'a>(experiment: &'a Experiment, mut recipe: Recipe<'a>) -> Result<(Recipe<'a>, Plan)> {
    let request = experiment.request;
    if request.operations.max(request.iterations).is_some_and(|count| count > 1) {
        fail!("main starts from a fresh process each time, so operations and iterations are 1");
    }
    let method = if matches!(recipe.form, Form::Region { .. }) { Method::Region } else { Method::Fenced };
    let design = Design { reads_cpu_time: method == Method::Fenced, ..Design::of(method, Shape::ONE_CALL) };
    // This run only shows whether it starts threads. It may also wait for the disk.
    recipe.uses_threads = WholeProgram { experiment, recipe: &recipe, design }.run(0, true)?.started_thread;
    let started = Instant::now();
    let run = WholeProgram { experiment, recipe: &recipe, design }.run(0, false)?;
    recipe.sleeps = run.has_blocked;
    Ok((recipe, calibrate::of_whole_program(design, &run.timing, started.elapsed())))
}

fn count_by_stepping(experiment: &Experiment, recipe: &Recipe, plan: &Plan) -> Result<Option<Vec<Counts>>> {
    let (name, job) = (&recipe.target.name, experiment.job);
    if recipe.uses_threads {
        job.notice(format!("instructions and branches are NULL for {name}: it uses threads. A PMU would count them"));
        return Ok(None);
    }
    let mut counted = None;
    if plan.usual_cycles < MAX_STEPPED_CYCLES || recipe.sleeps {
        let mut harness = Harness::start(experiment, recipe, 0)?;
        if !plan.is_whole_program {
            // A first call may initialize something.
            for input in 0..recipe.pool.inputs.len() {
                harness.watch_call(input)?;
            }
        }
        counted = harness.count_by_stepping()?;
    }
    match counted {
        None => job.notice(format!(
            "instructions and branches are NULL for {name}: it is too long to single-step. A PMU would count them"
        )),
        Some((_, false)) => job.notice(format!(
            "{name} does not run the same instructions in every call; its stepped counts are a mean of a few"
        )),
        Some((_, true)) => {}
    }
    Ok(counted.map(|(counts, _)| counts))
}

/// The nanoseconds on a CPU of all the threads of a process but the first.
fn time_of_other_threads(process: &Process) -> u64 {
    let pid = process.tracee.pid().to_string();
    let others = sysfs::entries(format!("/proc/{pid}/task")).into_iter().filter(|(thread, _)| *thread != pid);
    others.filter_map(|(_, folder)| sysfs::text(folder.join("schedstat"))?.split(' ').next()?.parse::<u64>().ok()).sum()
}

impl Harness<'_> {
    /// Watching the calls also finds a crash or a hang before the harness is involved.
    fn prepare_calls(&mut self) -> Result<Plan> {
        let started = Instant::now();
        let (watched, first_turn) = self.first_turn()?;
        let is_quick = started.elapsed() < WATCH_TIME_WITH_SNAPSHOTS;
        if self.replay.is_none() && self.snippet.is_none() && self.recipe.reset != Reset::Everything {
            self.process.advice = ". Its first call returned; restore => true puts back all that a call changes".into();
        }

        // The first turn may have initialized something, or waited for the disk, so only later ones show what is usual.
        // A replay is put back whole, and straight code does the same whatever it has stored, so neither has state.
        let may_keep_state = self.replay.is_none() && self.snippet.is_none_or(|snippet| !snippet.is_straight);
        let settled = if may_keep_state { Some((self.snapshot()?, AddressSpace::of(&self.process)?)) } else { None };
        let others_before = time_of_other_threads(&self.process);
        let mut conduct = self.watch_turn(watched)?;
        self.recipe.sleeps = conduct.sleeps;
        self.recipe.uses_threads = conduct.started_thread || time_of_other_threads(&self.process) > others_before;
        let has_changed = |harness: &Self, conduct: Conduct| -> Result<bool> {
            let Some((snapshot, space)) = &settled else { return Ok(false) };
            let reaches_outside =
                conduct.made_system_call || space.has_writable_shared_memory() || harness.recipe.uses_threads;
            Ok(reaches_outside || !changes(&harness.process, snapshot, &harness.lasting_scope(space))?.is_empty())
        };
        let mut keeps_state = has_changed(self, conduct)?;

        conduct.add(first_turn);
        self.generator.usage.spare = self.generator.usage.spare & !conduct.clobbered;
        self.generator.usage.x87_results = conduct.x87_results;
        self.recipe.usage = Some(self.generator.usage);
        if !self.recipe.uses_threads {
            placement::pin_beside_this_thread(self.process.tracee.pid())?;
        }
        self.prepare_state()?;
        let (traits, options) = (self.traits(), self.experiment.options());
        let mut plan = calibrate::calibrate(self, &traits, options)?;

        // Some state changes only now and then, as by the clock. The turn leaves the same input last as before.
        if may_keep_state && !keeps_state && is_quick {
            let conduct = self.watch_turn(watched)?;
            keeps_state = has_changed(self, conduct)?;
        }
        (plan.keeps_state, self.recipe.keeps_state) = (keeps_state, keeps_state);
        Ok(plan)
    }

    fn watch_turn(&mut self, inputs: usize) -> Result<Conduct> {
        let mut conduct = Conduct::default();
        for input in 0..inputs {
            conduct.add(self.watch_call(input)?);
        }
        Ok(conduct)
    }

    /// Calls as many inputs as time allows, and gives their number. If the target changes its input, it sets a reset.
    fn first_turn(&mut self) -> Result<(usize, Conduct)> {
        let (started, mut conduct) = (Instant::now(), Conduct::default());
        let has_input_in_memory =
            !self.generator.arguments.memory.is_empty() || matches!(self.generator.setup, Some(Routine::Function(_)));
        let decides = self.experiment.request.restore.is_none() && self.snippet.is_none();
        if !has_input_in_memory || !decides {
            let mut called = 0;
            while called < self.recipe.pool.inputs.len() && (called == 0 || started.elapsed() < WATCH_TIME) {
                conduct.add(self.watch_call(called)?);
                called += 1;
            }
            return Ok((called, conduct));
        }
        let (called, reset) =
            self.learn_inputs(&mut conduct, |input| input == 0 || started.elapsed() < WATCH_TIME_WITH_SNAPSHOTS)?;
        let may_be_output =
            reset.renewal() == Renewal::EachCall && self.generator.setup.is_none() && !conduct.started_thread;
        let is_quick = called == self.recipe.pool.inputs.len() && started.elapsed() < WATCH_TIME_WITH_SNAPSHOTS;
        let plain = Recipe { uses_threads: false, ..self.recipe.clone() };
        if may_be_output && is_quick && Harness::start(self.experiment, &plain, 0)?.only_overwrites()? {
            // The inputs have been put back, and this turn must end as later ones do.
            self.watch_turn(called)?;
        } else {
            self.recipe.reset = reset;
            self.install_reset()?;
        }
        Ok((called, conduct))
    }

    fn traits(&self) -> Traits {
        let generator = &self.generator;
        let (results, is_straight) = match (self.snippet, &generator.body) {
            (Some(snippet), body) if body.is_inline() => (Vec::from_iter(snippet.result), snippet.is_straight),
            (_, Body::Call(function)) => (vec![Register::RAX, Register::XMM0], is_straight(&self.process, *function)),
            _ => (Vec::new(), false),
        };
        let inputs = self.recipe.pool.inputs.len() as u64;
        Traits {
            is_region: matches!(generator.body, Body::Region { .. }),
            inputs,
            inline_instructions: match self.recipe.form {
                Form::Inline(instructions, _) if generator.body.is_inline() => Some(instructions.len() as u64),
                _ => None,
            },
            is_chain: self.snippet.is_some_and(|snippet| snippet.is_chain) && generator.usage.runs_on && inputs == 1,
            has_branches: !is_straight,
            links: results
                .into_iter()
                .filter(|result| generator.link_register(*result).is_some())
                .map(link_through)
                .collect(),
            has_setup: generator.setup.is_some(),
            renewal: self.recipe.reset.renewal(),
        }
    }
}
