//! Measures the series of a request with a harness: a pilot process for each target settles how, and then fresh ones
//! give the samples.

use std::rc::Rc;
use std::time::{Duration, Instant};

use perfql_base::{Error, Job, Result, failure};
use perfql_linux::events::Event;
use perfql_linux::launch::Program;
use perfql_linux::placement::{THIS_THREAD, allowed_cpus, current_cpu};
use perfql_linux::tsc;
use perfql_method::collect::{BestCanary, Collected, Round, collect};
use perfql_method::reduce::{Reducer, Source, Stepped};
use perfql_method::{Design, Machine, Options, Plan, Sampler, calibrate};

use crate::harness::counters::Counters;
use crate::harness::pilot::{self, Prepared};
use crate::harness::program::WholeProgram;
use crate::harness::{Harness, Recipe};
use crate::inputs::{Pools, refusal};
use crate::placement;
use crate::replay::{self, Replays};
use crate::request::{Backend, Mode, Request, Setting};
use crate::rows::{Sample, Series};
use crate::target::Target;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// The user is told of a busy core if it may have raised a figure by this share.
const NOTABLE_ERROR: f64 = 0.03;

/// What all the processes of one series have in common.
#[derive(Clone, Copy)]
pub struct Experiment<'a> {
    pub request: &'a Request,
    pub setting: &'a Setting,
    pub counters: &'a Counters,
    /// The program to launch, without its path and name.
    pub template: &'a Program,
    pub seed: i64,
    pub ticks_per_nanosecond: f64,
    pub job: &'a Job,
}

impl Experiment<'_> {
    pub fn timeout(&self) -> Duration {
        self.request.launch.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub fn options(&self) -> Options {
        let Request { samples, runs, iterations, operations, .. } = *self.request;
        Options {
            samples,
            runs,
            iterations,
            operations,
            is_throughput: self.setting.mode == Mode::Throughput,
            is_unrolled: self.setting.state.backend == Backend::Unroll,
            state_wears_off: self.setting.wears_off(),
        }
    }
}

pub fn measure(request: &Request, job: &Job) -> Result<Vec<Series>> {
    measure_with(request, job, &|cpus| Counters::new(request, cpus, job))
}

/// `new_counters` is given the CPUs that may be used.
pub fn measure_with(
    request: &Request,
    job: &Job,
    new_counters: &dyn Fn(Vec<usize>) -> Result<Counters>,
) -> Result<Vec<Series>> {
    let targets = Target::resolve_all(request, job)?;
    let (settings, allowed) = (request.settings(), allowed_cpus());
    settings.iter().try_for_each(|setting| placement::check(&setting.state, &allowed))?;
    let ticks_per_nanosecond = tsc::frequency().ok_or_else(|| failure!("the TSC cannot be read"))? / 1e9;
    let mut template = Program::default();
    if request.calls.is_none() {
        template = request.launch.template()?;
        template.args = request.launch.args.iter().flatten().map(Into::into).collect();
    }
    // For each value of `config.cpu`.
    let mut all_counters: Vec<(Option<usize>, Counters)> = Vec::new();
    for cpu in settings.iter().map(|setting| setting.state.cpu) {
        if all_counters.iter().all(|(known, _)| *known != cpu) {
            all_counters.push((cpu, new_counters(cpu.map_or_else(|| allowed.clone(), |cpu| vec![cpu]))?));
        }
    }
    // One seed and one idea of a quiet machine serve the whole call, so that its series can be set side by side.
    let (seed, mut best_canary) = (fastrand::i64(0..1 << 31), BestCanary::default());
    let (mut pools, mut replays, mut all) = (Pools::default(), None, Vec::new());
    for (number, setting) in settings.iter().enumerate() {
        job.progress("measuring series", number as u64, settings.len() as u64);
        let counters = &all_counters.iter().find(|(cpu, _)| *cpu == setting.state.cpu).unwrap_or(&all_counters[0]).1;
        let seed = setting.state.seed.unwrap_or(seed);
        let experiment =
            Experiment { request, setting, counters, template: &template, seed, ticks_per_nanosecond, job };
        if setting.call.is_some() && replays.is_none() {
            replays = Some(Replays::capture(&experiment, &targets, &allowed)?);
        }
        placement::pin_this_thread(&counters.cpus)?;
        let mut prepared: Vec<Prepared> = Vec::new();
        for target in &targets {
            prepared.push(match replays.as_ref().zip(setting.call) {
                Some((replays, call)) => pilot::prepare(&experiment, replays.recipe(target, call))?,
                None => prepare(&experiment, target, &mut pools, &prepared)?,
            });
        }
        all.extend(measure_in_lockstep(&experiment, prepared, &mut best_canary)?);
    }
    Ok(all)
}

/// Prepares the first form of a target that works. `earlier` are the targets before it in the list.
fn prepare<'a>(
    experiment: &'a Experiment,
    target: &'a Target,
    pools: &mut Pools,
    earlier: &[Prepared],
) -> Result<Prepared<'a>> {
    let shared = earlier.iter().map(|prepared| &prepared.recipe.pool).find(|pool| pool.was_explored);
    let mut attempt = |form| {
        let pool = pools.pool_for(experiment, target, form, shared)?;
        match pilot::prepare(experiment, Recipe::new(target, form, Rc::clone(&pool), &[])) {
            Err(Error::Program(cause)) if pool.was_explored => {
                Err(refusal(target, &format!("with them, {cause}"), false))
            }
            prepared => prepared,
        }
    };
    let mut outcome = attempt(&target.forms[0]);
    // Another function with a copy of the region may reach it, or take inputs that this one does not.
    for form in &target.forms[1..] {
        if matches!(outcome, Err(Error::Program(_) | Error::Refused(_))) {
            outcome = attempt(form).or(outcome);
        }
    }
    outcome
}

/// The real machine, which starts the processes of some prepared targets.
struct Launcher<'a> {
    experiment: &'a Experiment<'a>,
    prepared: &'a [Prepared<'a>],
    started: Instant,
}

impl Machine for Launcher<'_> {
    fn start(&self, target: usize, run: usize, design: Design) -> Result<Box<dyn Sampler + '_>> {
        let Prepared { recipe, plan, .. } = &self.prepared[target];
        if plan.is_whole_program {
            return Ok(Box::new(WholeProgram { experiment: self.experiment, recipe, design }));
        }
        let mut harness = Harness::start(self.experiment, recipe, run)?;
        harness.prepare_state()?;
        harness.configure(design)?;
        Ok(Box::new(harness))
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn cpu(&self) -> usize {
        current_cpu().unwrap_or(self.experiment.counters.cpus[0])
    }

    fn move_on(&self) -> Result<usize> {
        let cpus = &self.experiment.counters.cpus;
        let next = cpus.iter().copied().find(|cpu| *cpu > self.cpu()).unwrap_or(cpus[0]);
        placement::pin(THIS_THREAD, next).map(|()| next)
    }
}

fn measure_in_lockstep(
    experiment: &Experiment,
    mut prepared: Vec<Prepared>,
    best_canary: &mut BestCanary,
) -> Result<Vec<Series>> {
    let Experiment { counters, seed, job, .. } = *experiment;
    let mut plans: Vec<Plan> = prepared.iter().map(|prepared| prepared.plan.clone()).collect();
    calibrate::harmonize(&mut plans);
    let launcher = Launcher { experiment, prepared: &prepared, started: Instant::now() };
    let collected =
        collect(&launcher, &mut plans, counters.passes.len(), experiment.options(), seed, best_canary, job)?;
    prepared.iter_mut().zip(plans).for_each(|(prepared, plan)| prepared.plan = plan);
    Ok((0..prepared.len()).map(|position| series(experiment, &prepared, position, &collected)).collect())
}

/// Whether the windows that run without the two targets are the same code.
fn have_same_baseline(one: &Prepared, other: &Prepared) -> bool {
    let code = |Prepared { recipe, plan, has_return, .. }: &Prepared| {
        let usage = recipe.usage.map(|usage| (usage.inputs, usage.runs_on, usage.x87_results));
        let design = (plan.design.method, plan.design.shape, plan.design.reads_cpu_time, recipe.uses_threads);
        (design, usage, *has_return, plan.inputs, std::mem::discriminant(recipe.form))
    };
    code(one) == code(other)
}

fn series(experiment: &Experiment, prepared: &[Prepared], position: usize, collected: &Collected) -> Series {
    let Experiment { request, setting, job, .. } = *experiment;
    let own @ Prepared { recipe, plan, .. } = &prepared[position];
    let rounds: Vec<&Round> = collected.runs.iter().flatten().collect();
    let order = || recipe.pool.order(setting.state.branch, plan.design.shape, experiment.seed);
    let reducer = Reducer {
        plan,
        rounds: &rounds,
        target: position,
        same_baseline: (0..prepared.len()).filter(|other| have_same_baseline(own, &prepared[*other])).collect(),
        ticks_per_nanosecond: experiment.ticks_per_nanosecond,
        has_return: own.has_return,
        stepped: own.stepped.clone().map(|counts| Stepped { counts, order: order() }),
    };
    let events = request.events.counted.iter().zip(&experiment.counters.sources);
    let columns: Vec<_> = events.map(|(event, source)| column(&reducer, recipe, event, *source, job)).collect();

    let runs = collected.runs.iter().enumerate().flat_map(|(run, rounds)| rounds.iter().map(move |_| run));
    let sample = |(number, (run, round)): (usize, (usize, &&Round))| {
        let (timing, operations) = (&round.samples[position][0], reducer.operations(round));
        // Noise can take a difference below zero.
        let totals: Vec<_> =
            columns.iter().map(|(_, values)| values[number].map(|each| (each * operations as f64).max(0.0))).collect();
        Sample {
            run,
            cpu: Some(round.cpu),
            thread: None,
            call: setting.call,
            operations,
            windows: plan.design.shape.windows * round.merged,
            ghz: experiment.ticks_per_nanosecond / timing.ticks_per_cycle,
            canary: Some(timing.canary / f64::from(crate::codegen::CANARY_ADDS)).filter(|canary| canary.is_finite()),
            values: request.events.derive(&totals),
            in_place: recipe.replays.iter().cycle().nth(run).map(|replay| replay.in_place.clone()).unwrap_or_default(),
        }
    };
    let samples: Vec<Sample> = runs.zip(&rounds).enumerate().map(sample).collect();
    let name = &recipe.target.name;
    if plan.keeps_state && plan.sums_windows && request.operations.is_none() {
        let calls: u64 = samples.iter().map(|sample| sample.operations).sum();
        job.notice(format!(
            "{name} keeps state between calls, so its slow calls count: the rows cover {calls} calls, about {} in a \
             row. Take their mean, as sum(cycles) / sum(operations)",
            calls / collected.runs.len() as u64
        ));
    }
    if collected.likely_errors[position] >= NOTABLE_ERROR {
        let percent = 100.0 * collected.likely_errors[position];
        job.notice(format!(
            "{name} may read about {percent:.0}% high: other work kept its core busy. Measure again when that has ended"
        ));
    }
    if recipe.uses_threads {
        placement::report_rivals(name, job);
    }
    if let Some(call) = setting.call {
        replay::report_other_work(name, call, &samples, request, job);
    }
    Series {
        inputs: recipe.pool.description.clone(),
        method: plan.design.method.name(),
        shape: Some(plan.design.shape),
        seed: Some(experiment.seed),
        event_passes: experiment.counters.passes.len(),
        rejected: collected.rejected,
        sensitivity: collected.sensitivities[position].map(|share| share.max(0.0)),
        is_stateful: plan.keeps_state,
        samples,
        ..Series::of(recipe.target, setting.clone(), request, |event| columns[event].0)
    }
}

/// The name of an event's source, if it gave any value, and each round's value for one operation.
fn column(
    reducer: &Reducer,
    recipe: &Recipe,
    event: &Event,
    mut source: Source,
    job: &Job,
) -> (Option<&'static str>, Vec<Option<f64>>) {
    let (event_name, name) = (&event.name, &recipe.target.name);
    match source {
        Source::Calibrated if recipe.sleeps && !recipe.uses_threads => {
            job.notice(format!("{event_name} is NULL for {name}: it sleeps or waits. Use duration_time or task-clock"));
            source = Source::Missing;
        }
        // A counter would miss the threads that were there before it was opened.
        Source::Counter { .. } if recipe.uses_threads && event.unit.as_deref() == Some("ns") => {
            source = Source::CpuTime
        }
        Source::Counter { pass, .. }
            if reducer.rounds.iter().any(|round| round.samples[reducer.target][pass].was_not_counting) =>
        {
            job.notice(format!(
                "{event_name} is NULL where its counter was lost, to another user of the PMU or to close()"
            ));
        }
        Source::Stepped(_) if reducer.stepped.is_some() && reducer.has_rare_costs() => {
            job.notice(format!(
                "{event_name} is NULL for {name}: single-stepping misses its rare slow calls. A PMU would count them"
            ));
            source = Source::Missing;
        }
        _ => {}
    }
    let values = reducer.per_operation(event, source);
    let source_name = match source {
        Source::Duration => "tsc",
        Source::Calibrated => "calibrated",
        Source::Stepped(_) => "stepped",
        Source::Counter { .. } if event.encodings.iter().any(|encoding| encoding.on_core) => "pmu",
        Source::Counter { .. } | Source::CpuTime | Source::Missing => "kernel",
    };
    (values.iter().any(Option::is_some).then_some(source_name), values)
}

impl Series {
    /// A series of a target, without samples. `source_of` names the source of one of `EventSet::counted`.
    pub fn of(
        target: &Target,
        setting: Setting,
        request: &Request,
        source_of: impl Fn(usize) -> Option<&'static str>,
    ) -> Self {
        let source = |column| request.events.inputs_of(column).into_iter().flatten().find_map(&source_of);
        let binary = target.code.binary();
        Self {
            file: binary.map(|binary| binary.path_text()),
            build_id: binary.and_then(|binary| binary.elf.build_id.clone()),
            name: target.name.clone(),
            symbol: None,
            code_hash: target.code_hash,
            position: target.position,
            setting,
            inputs: None,
            method: "",
            shape: None,
            seed: None,
            event_passes: 1,
            rejected: 0,
            sensitivity: None,
            is_stateful: false,
            sources: (0..request.events.shown.len()).map(source).collect(),
            samples: Vec::new(),
        }
    }
}
