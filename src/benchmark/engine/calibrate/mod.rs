//! Tries a target in a scout process, and settles how to measure it.

mod shape;

use std::time::{Duration, Instant};

use iced_x86::Register;
use perfql_base::{Error, Result, fail};
use perfql_udf::robust::{median, quantile, spread};

use self::shape::Shaper;
use super::Trial;
use super::dataflow::is_straight;
use super::harness::{ANCHOR_LINKS, Body, Method, Usage};
use super::memory::Snapshot;
use super::meter::Reader;
use super::pool::Pool;
use super::readings::{Reading, Timing, link_cycles};
use super::rig::{Build, Rig};
use super::stepping::Counts;
use super::subject::{Form, Subject};
use crate::rows::Shape;
use crate::{Backend, Mode};

/// A window this long makes the timer's step, and the pipeline's filling, a fifth of a percent.
const WINDOW_CYCLES: f64 = 16_000.0;
/// Samples grow, up to this factor, until they are precise enough.
const MAX_GROWTH: u64 = 4;
/// Where the calls of a sample are timed one by one, or must cover a pool, it may take this long.
const SAMPLE_TIME: Duration = Duration::from_millis(2);
/// A fence is exact to about this many cycles, which does not matter to a target longer than `SHORT_CYCLES`.
const FENCE_ERROR: f64 = 4.5;
const SHORT_CYCLES: f64 = 600.0;

/// How one target of a series is measured.
pub struct Plan<'a> {
    pub subject: &'a Subject,
    pub form: &'a Form,
    pub pool: Pool,
    pub usage: Usage,
    pub build: Build,
    pub sample_time: Duration,
    pub is_whole_program: bool,
    pub has_exact_footprint: bool,
    /// The target's own `ret` is missing from a difference with an empty function.
    pub has_return: bool,
    pub sleeps: bool,
    is_resolved_when_fenced: bool,
    /// For each input.
    pub stepped: Option<Vec<Counts>>,
}

pub fn plan<'a>(trial: &Trial, subject: &'a Subject, shared: Option<&Pool>) -> Result<Plan<'a>> {
    let mut first_error = None;
    for form in &subject.forms {
        match plan_form(trial, subject, form, shared) {
            Err(error @ Error::Failed(_)) => drop(first_error.get_or_insert(error)),
            done => return done,
        }
    }
    Err(first_error.unwrap_or(Error::Cancelled))
}

/// Targets in lockstep are measured alike where they can be, so that what the method adds is the same for all.
pub fn harmonize(plans: &mut [Plan]) {
    let is_linked = |method: &Method| matches!(method, Method::Linked(_));
    let methods: Vec<Method> = plans.iter().map(|plan| plan.build.method).collect();
    let links: Vec<Method> = methods.iter().copied().filter(is_linked).collect();
    if methods.contains(&Method::Fenced) || links.iter().any(|link| *link != links[0]) {
        let can_be_fenced = |plan: &&mut Plan| is_linked(&plan.build.method) && plan.is_resolved_when_fenced;
        plans.iter_mut().filter(can_be_fenced).for_each(|plan| plan.build.method = Method::Fenced);
    }
    // A busy spell in one target's calibration can make its samples several times shorter than its twin's.
    let size = |shape: Shape| (shape.calls() * shape.windows) as f64;
    let call_time = |plan: &Plan| plan.sample_time.as_secs_f64() / size(plan.build.shape);
    let (first, first_time, pool) = (plans[0].build.shape, call_time(&plans[0]), plans[0].pool.inputs.len());
    for plan in plans.iter_mut().filter(|plan| plan.pool.inputs.len() == pool) {
        let shape = plan.build.shape;
        let is_near = |a: f64, b: f64| a.max(b) <= MAX_GROWTH as f64 * a.min(b);
        let is_alike = shape.copies == first.copies && (shape.trips > 1) == (first.trips > 1);
        if is_alike && (is_near(size(shape), size(first)) || is_near(call_time(plan), first_time)) {
            plan.sample_time = plan.sample_time.mul_f64(size(first) / size(shape));
            plan.build.shape = first;
        }
    }
}

/// The cycles of the target's calls in one window, given the baseline's reading in cycles.
pub fn net_cycles(method: Method, calls: u64, target: f64, passes: f64, baseline: f64) -> f64 {
    let anchor = f64::from(ANCHOR_LINKS) * link_cycles();
    match method {
        Method::Region => target - passes * (baseline / calls as f64 - anchor),
        _ if method.has_anchor() => target - baseline + anchor * calls as f64,
        _ => target - baseline,
    }
}

/// What a few samples of one build showed, in cycles for each call.
#[derive(Clone, Copy)]
struct Tried {
    cycles: f64,
    /// In the quieter samples.
    least: f64,
    /// The same for an empty target.
    floor: f64,
    /// With the harness's share.
    gross: f64,
    spread: f64,
    /// The canary's rate did not change.
    is_calm: bool,
    passes: f64,
    sample_time: Duration,
}

fn try_build(rig: &mut Rig, build: Build, samples: usize) -> Result<Tried> {
    rig.install(Build { is_trial: true, ..build })?;
    let timings: Vec<Timing> = rig.sample(samples)?.into_iter().flatten().skip(usize::from(samples > 1)).collect();
    if timings.iter().any(|timing| timing.is_unbalanced) {
        fail!("{} is left by a jump that cannot be followed, such as a longjmp", rig.process.subject);
    }
    let calls = build.shape.calls();
    let per_call =
        |of: &dyn Fn(&Timing) -> f64| timings.iter().map(|timing| of(timing) / calls as f64).collect::<Vec<_>>();
    let net = |of: fn(&Timing) -> &Reading| {
        per_call(&|t| {
            net_cycles(
                build.method,
                calls,
                of(t).ticks / t.ticks_per_cycle,
                of(t).passes,
                t.baseline.ticks / t.ticks_per_cycle,
            )
        })
    };
    let middle = |mut values: Vec<f64>| median(&mut values).unwrap_or(0.0);
    let mut spans: Vec<f64> = timings.iter().map(|timing| timing.span).collect();
    Ok(Tried {
        cycles: middle(net(|timing| &timing.target)),
        least: quantile(&mut net(|timing| &timing.target), 0.25).unwrap_or(0.0),
        floor: quantile(&mut net(|timing| &timing.empty), 0.25).unwrap_or(0.0),
        gross: middle(per_call(&|timing| timing.target.ticks / timing.ticks_per_cycle)),
        spread: spread(&mut net(|timing| &timing.target)).unwrap_or(0.0),
        is_calm: timings.iter().all(|timing| (timing.canary / timings[0].canary - 1.0).abs() < 0.05),
        passes: timings.iter().map(|timing| timing.target.passes).sum(),
        sample_time: Duration::from_secs_f64(
            median(&mut spans).unwrap_or(0.0).max(0.0) / perfql_linux::tsc::frequency().unwrap_or(1e9),
        ),
    })
}

fn plan_form<'a>(trial: &Trial, subject: &'a Subject, form: &'a Form, shared: Option<&Pool>) -> Result<Plan<'a>> {
    let pool = super::explored::pool_for(trial, subject, form, shared)?;
    let mut rig = Rig::new(trial, subject, form, &pool, None)?;
    let is_region = matches!(form, Form::Region { .. });
    let method = if is_region { Method::Region } else { Method::Fenced };
    let mut plan = Plan {
        subject,
        form,
        pool: pool.clone(),
        usage: rig.fixtures.usage,
        build: Build { method, shape: Shape::ONE_CALL, is_trial: false },
        sample_time: Duration::ZERO,
        is_whole_program: rig.is_whole_program,
        has_exact_footprint: false,
        has_return: matches!(rig.fixtures.body, Body::Call(_)) && !rig.has_added_return,
        is_resolved_when_fenced: true,
        sleeps: false,
        stepped: None,
    };
    let tried = if plan.is_whole_program { scout_program(&mut plan, rig)? } else { scout_calls(&mut plan, &mut rig)? };
    if is_region && tried.passes == 0.0 {
        fail!("the region {} is never reached; give its function's arguments with data", subject.name);
    }
    if is_region && trial.setting.mode == Mode::Throughput {
        trial.job.notice("a region is timed pass by pass, so its throughput rows are the same measure as its latency");
    }
    if trial.meter.readers.iter().any(|reader| matches!(reader, Reader::Stepped(_))) {
        plan.stepped = count_by_stepping(trial, &plan, tried.cycles)?;
    }
    Ok(plan)
}

fn count_by_stepping(trial: &Trial, plan: &Plan, cycles: f64) -> Result<Option<Vec<Counts>>> {
    /// Beyond this, even code that mostly waits has more instructions than the budget.
    const HOPELESS_CYCLES: f64 = 2e7;
    let name = &plan.subject.name;
    let mut rig = Rig::new(trial, plan.subject, plan.form, &plan.pool, Some(plan.usage))?;
    let counted = if cycles < HOPELESS_CYCLES || plan.sleeps {
        // A first call may initialize something.
        (0..plan.pool.inputs.len())
            .filter(|_| !plan.is_whole_program)
            .try_for_each(|input| rig.watch_call(input).map(drop))?;
        rig.count_by_stepping()?
    } else {
        None
    };
    let Some((mut counts, is_steady)) = counted else {
        trial.job.notice(format!(
            "instructions and branches are NULL for {name}: it is too long to single-step. A PMU would count them"
        ));
        return Ok(None);
    };
    if !is_steady {
        trial.job.notice(format!(
            "{name} does not run the same instructions in every call; its stepped counts are a mean of a few"
        ));
    }
    for counts in counts.iter_mut().filter(|_| rig.has_added_return) {
        (counts.instructions, counts.branches) = (counts.instructions - 1.0, counts.branches - 1.0);
    }
    Ok(Some(counts))
}

fn scout_program(plan: &mut Plan, rig: Rig) -> Result<Tried> {
    let trial = rig.trial;
    if trial.request.operations.max(trial.request.iterations).is_some_and(|count| count > 1) {
        fail!("main starts from a fresh process each time, so operations and iterations are 1");
    }
    drop(rig);
    // The first run may wait for the disk.
    let (mut timing, mut started) = (Timing::default(), Instant::now());
    for _ in 0..2 {
        started = Instant::now();
        (timing, plan.sleeps) = plan.start(trial)?.run_program(0)?;
        if !plan.sleeps {
            break;
        }
    }
    plan.sample_time = started.elapsed();
    let cycles = timing.target.ticks / timing.ticks_per_cycle;
    Ok(Tried {
        cycles,
        least: cycles,
        floor: 0.0,
        gross: cycles,
        spread: 0.0,
        is_calm: true,
        passes: timing.target.passes,
        sample_time: plan.sample_time,
    })
}

impl Plan<'_> {
    /// Whether the windows that run without the targets are the same code.
    pub fn has_baseline_of(&self, other: &Plan) -> bool {
        let code = |plan: &Plan| {
            let usage = (plan.usage.inputs, plan.usage.runs_on, plan.usage.x87_results);
            (plan.build, usage, plan.has_return, plan.pool.inputs.len(), std::mem::discriminant(plan.form))
        };
        code(self) == code(other)
    }

    /// A fresh process with the planned harness.
    pub fn start<'a>(&'a self, trial: &'a Trial) -> Result<Rig<'a>> {
        let mut rig = Rig::new(trial, self.subject, self.form, &self.pool, Some(self.usage))?;
        rig.prepare_state(self.has_exact_footprint)?;
        rig.install(self.build)?;
        Ok(rig)
    }
}

fn scout_calls(plan: &mut Plan, rig: &mut Rig) -> Result<Tried> {
    let (request, setting) = (rig.trial.request, rig.trial.setting);
    watch(plan, rig)?;
    plan.has_exact_footprint = rig.prepare_state(true)?;

    let pool = plan.pool.inputs.len() as u64;
    let is_one_by_one = setting.state.wears_off() || request.restore || plan.build.method == Method::Region;
    // Back to back, each input of a pool meets the state once.
    let overlapped = if setting.mode == Mode::Throughput && plan.build.method != Method::Region { pool } else { 1 };
    let fixed_calls = request.operations.or(is_one_by_one.then_some(overlapped));
    let once = Build { shape: Shape { windows: pool.min(64), ..Shape::ONE_CALL }, ..plan.build };
    let mut single = try_build(rig, once, 1)?;
    if single.sample_time < SAMPLE_TIME {
        single = try_build(rig, once, 4)?;
    }

    let is_batch = fixed_calls.is_none_or(|calls| calls > 1);
    let is_chain = rig.snippet.is_some_and(|snippet| snippet.is_chain) && plan.usage.runs_on && pool == 1;
    if plan.build.method == Method::Fenced && is_batch && (setting.mode == Mode::Throughput || is_chain) {
        plan.build.method = Method::BackToBack;
    } else if plan.build.method == Method::Fenced && is_batch && !is_one_by_one && single.cycles < SHORT_CYCLES {
        try_linking(plan, rig, fixed_calls)?;
    }

    let shaper = Shaper::new(plan, rig);
    let (shape, tried) = match (fixed_calls, request.iterations) {
        (Some(calls), windows) => {
            let windows = windows.or(request.operations.filter(|_| !is_one_by_one).map(|_| 1));
            shaper.windows_of(rig, plan.build, shaper.of_calls(calls)?, windows, single)?
        }
        (None, _) if setting.state.backend == Backend::Unroll => {
            let calls = ((WINDOW_CYCLES / single.cycles.max(1.0)) as u64)
                .clamp(1, shaper.unrolled)
                .next_multiple_of(pool.min(shaper.unrolled));
            shaper.windows_of(rig, plan.build, shaper.of_calls(calls)?, request.iterations, single)?
        }
        (None, Some(trips)) => {
            let shape = Shape { copies: shaper.looped, trips, windows: 1 };
            (shape, try_build(rig, Build { shape, ..plan.build }, 1)?)
        }
        (None, None) => shaper.trips(rig, plan.build, single)?,
    };
    (plan.build.shape, plan.sample_time) = (shape, tried.sample_time);
    Ok(tried)
}

/// Calls each input once under watch, which also finds a crash or a hang before the harness is involved.
fn watch(plan: &mut Plan, rig: &mut Rig) -> Result<()> {
    let given = Snapshot::of(&rig.process, &rig.fixtures.arguments.memory)?;
    let started = Instant::now();
    for input in (0..plan.pool.inputs.len()).take_while(|input| *input == 0 || started.elapsed() < 10 * SAMPLE_TIME) {
        let conduct = rig.watch_call(input)?;
        plan.usage.spare = plan.usage.spare & !conduct.clobbered;
        plan.usage.x87_results = conduct.x87_results;
        // The first call may wait for the disk.
        plan.sleeps |= conduct.sleeps && rig.watch_call(input)?.sleeps;
    }
    rig.fixtures.usage = plan.usage;
    let is_looked_after = rig.trial.request.restore || plan.subject.setup.is_some() || rig.snippet.is_some();
    if !is_looked_after && plan.pool.inputs.len() == 1 && !given.changes(&rig.process).is_empty() {
        let name = &plan.subject.name;
        rig.trial.job.notice(format!(
            "{name} changes the memory that it is given, and later calls see that; restore => true puts it back"
        ));
    }
    Ok(())
}

/// Links the calls where that keeps them apart as well as a fence does: where the result waits for all of the work.
fn try_linking(plan: &mut Plan, rig: &mut Rig, fixed_calls: Option<u64>) -> Result<()> {
    // A setup may prepare for just so many calls.
    let trips = fixed_calls
        .filter(|_| plan.subject.setup.is_some())
        .unwrap_or(128u64.next_multiple_of(plan.pool.inputs.len() as u64));
    let fenced = Build { shape: Shape { trips, ..Shape::ONE_CALL }, ..plan.build };
    let (results, is_straight) = match (rig.snippet, &rig.fixtures.body) {
        (Some(snippet), Body::Bytes(_) | Body::Instructions(_)) => {
            (Vec::from_iter(snippet.result), snippet.is_straight)
        }
        (_, Body::Call(function)) => (vec![Register::RAX, Register::XMM0], is_straight(&rig.process, *function)),
        _ => return Ok(()),
    };
    let first = try_build(rig, fenced, 12)?;
    plan.is_resolved_when_fenced = first.least > first.floor + FENCE_ERROR;
    let results: Vec<Register> =
        results.into_iter().filter(|result| rig.fixtures.stage().link_register(*result).is_some()).collect();
    for method in results.into_iter().map(Method::Linked) {
        let linked = try_build(rig, Build { method, ..fenced }, 12)?.least;
        // Both are lower bounds on a quiet core, and a busy spell must not decide between them.
        let (fenced, linked) = match linked > 0.6 {
            true => (
                first.least.min(try_build(rig, fenced, 12)?.least),
                linked.min(try_build(rig, Build { method, ..fenced }, 12)?.least),
            ),
            false => continue,
        };
        if linked > fenced - FENCE_ERROR || is_straight && !plan.is_resolved_when_fenced {
            plan.build.method = method;
            return Ok(());
        }
    }
    Ok(())
}
