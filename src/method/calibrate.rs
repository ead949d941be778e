//! Tries a target in a pilot process, and settles how to measure it.

use std::time::Duration;

use perfql_base::{Result, fail};
use perfql_udf::robust::{mean, median, quantile, spread};

use crate::linking::{fence_where_possible, try_linking};
use crate::shape::{MAX_GROWTH, SAMPLE_TIME, Shaper};
use crate::timing::{Reading, Timing};
use crate::{Design, Method, Options, Plan, Renewal, Sampler, Shape, Traits};

/// A fence's error does not matter to a target that is longer than this.
const SHORT_CYCLES: f64 = 600.0;
/// The calls in a window with which links and fences are compared.
const LINK_TRIAL_CALLS: u64 = 128;
/// The most inputs that are each timed alone at first.
const MAX_SINGLE_CALLS: u64 = 64;
/// Canaries within this share of each other count as the same.
const CALM: f64 = 0.05;

/// What a few samples of one design showed. Times are in cycles for each call.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub cycles: f64,
    /// The same in the quieter samples, and in those for an empty target and for the canary.
    pub quiet_cycles: f64,
    pub quiet_empty_cycles: f64,
    pub quiet_canary: f64,
    /// With the harness's share.
    pub gross_cycles: f64,
    pub spread: f64,
    /// The canary's rate did not change.
    pub is_calm: bool,
    passes: f64,
    pub sample_time: Duration,
}

pub(crate) fn try_design(sampler: &mut dyn Sampler, design: Design, samples: usize) -> Result<Trial> {
    sampler.configure(Design { is_trial: true, ..design })?;
    // The first sample warms the code up, unless there is time for only one.
    let timings: Vec<Timing> = sampler.sample(samples)?.into_iter().flatten().skip(usize::from(samples > 1)).collect();
    if timings.iter().any(|timing| timing.is_unbalanced) {
        fail!("the region is left by a jump that cannot be followed, such as a longjmp");
    }
    match summarize(&timings, design) {
        Some(trial) => Ok(trial),
        None => fail!("the harness gave no sample"),
    }
}

pub(crate) fn summarize(timings: &[Timing], design: Design) -> Option<Trial> {
    let per_call = |of: &dyn Fn(&Timing) -> f64| -> Vec<f64> {
        timings.iter().map(|timing| of(timing) / design.shape.calls() as f64).collect()
    };
    let net = |of: fn(&Timing) -> &Reading| {
        per_call(&|timing| {
            design.net_cycles(timing.cycles(of(timing)), timing.cycles(&timing.baseline), of(timing).passes)
        })
    };
    let mut target = net(|timing| &timing.target);
    let mut spans: Vec<f64> = timings.iter().map(|timing| timing.span.as_secs_f64()).collect();
    Some(Trial {
        cycles: median(&mut target)?,
        quiet_cycles: quantile(&mut target, 0.25)?,
        quiet_empty_cycles: quantile(&mut net(|timing| &timing.empty), 0.25)?,
        quiet_canary: quantile(&mut timings.iter().map(|timing| timing.canary).collect::<Vec<_>>(), 0.25)?,
        gross_cycles: median(&mut per_call(&|timing| timing.cycles(&timing.target)))?,
        spread: spread(&mut target)?,
        is_calm: timings.iter().all(|timing| canaries_agree(timing.canary, timings[0].canary)),
        passes: mean(&timings.iter().map(|timing| timing.target.passes).collect::<Vec<_>>())?,
        sample_time: Duration::from_secs_f64(median(&mut spans)?),
    })
}

pub(crate) fn canaries_agree(one: f64, other: f64) -> bool {
    (one / other - 1.0).abs() < CALM
}

/// Chooses the method, and how many calls make a window and a sample.
pub fn calibrate(sampler: &mut dyn Sampler, traits: &Traits, options: Options) -> Result<Plan> {
    let method = if traits.is_region { Method::Region } else { Method::Fenced };
    let each_input_once = Design::of(method, Shape { windows: traits.inputs.min(MAX_SINGLE_CALLS), ..Shape::ONE_CALL });
    let mut single = try_design(sampler, each_input_once, 1)?;
    if single.sample_time < SAMPLE_TIME {
        single = try_design(sampler, each_input_once, 4)?;
    }
    let mut plan = Plan {
        design: Design::of(method, Shape::ONE_CALL),
        sample_time: single.sample_time,
        usual_cycles: single.cycles,
        passes: single.passes,
        inputs: traits.inputs,
        is_resolved_when_fenced: true,
        fenced_cycles: None,
        sums_windows: false,
        is_whole_program: false,
        keeps_state: false,
    };

    // A call undoes a cold state or changes its input, so that has to be set up again outside the window.
    let is_set_up_each_time = options.state_wears_off || traits.renewal != Renewal::Never || traits.is_region;
    let calls_in_window = match traits.renewal {
        Renewal::EachCall => Some(1),
        _ if options.operations.is_some() || !is_set_up_each_time => options.operations,
        // Back to back, each input of a pool meets the state once.
        Renewal::Never | Renewal::EachWindow if options.is_throughput && !traits.is_region => Some(traits.inputs),
        _ => Some(1),
    };
    if method == Method::Fenced && calls_in_window != Some(1) {
        if options.is_throughput || traits.is_chain {
            plan.design.method = Method::BackToBack;
        } else if !is_set_up_each_time && single.cycles < SHORT_CYCLES {
            // A setup may prepare for just so many calls.
            let calls = match calls_in_window {
                Some(calls) if traits.has_setup => calls,
                _ => LINK_TRIAL_CALLS.next_multiple_of(traits.inputs),
            };
            try_linking(sampler, &mut plan, traits, calls)?;
        }
    }

    let shaper = Shaper::new(plan.design.method, traits, options.is_unrolled, single);
    (plan.design.shape, plan.sample_time) = match (calls_in_window, options.operations) {
        (Some(calls), Some(operations)) if calls < operations => {
            plan.sums_windows = true;
            shaper.with_windows(sampler, calls, Some(operations))?
        }
        (Some(calls), Some(_))
            if !is_set_up_each_time || matches!(traits.renewal, Renewal::EachCall | Renewal::BySetup) =>
        {
            shaper.with_windows(sampler, calls, options.iterations.or(Some(1)))?
        }
        (Some(calls), _) => shaper.with_windows(sampler, calls, options.iterations)?,
        (None, _) => shaper.choose(sampler, options.iterations)?,
    };
    Ok(plan)
}

/// The plan for `main`, or a region of it, given one run of the program and how long that took in all.
pub fn of_whole_program(design: Design, timing: &Timing, sample_time: Duration) -> Plan {
    Plan {
        design,
        sample_time,
        usual_cycles: timing.cycles(&timing.target),
        passes: timing.target.passes,
        inputs: 1,
        is_resolved_when_fenced: true,
        fenced_cycles: None,
        sums_windows: false,
        is_whole_program: true,
        keeps_state: false,
    }
}

/// Targets in lockstep are measured alike where they can be, so that what the method adds is the same for all.
pub fn harmonize(plans: &mut [Plan]) {
    let links: Vec<Method> = plans.iter().filter(|plan| plan.is_linked()).map(|plan| plan.design.method).collect();
    if plans.iter().any(|plan| plan.design.method == Method::Fenced) || links.iter().any(|link| *link != links[0]) {
        fence_where_possible(plans);
    }
    // A busy spell in one target's calibration can make its samples several times shorter than its twin's.
    let size = |plan: &Plan| plan.design.shape.calls_in_sample() as f64;
    let call_time = |plan: &Plan| plan.sample_time.as_secs_f64() / size(plan);
    let is_near = |a: f64, b: f64| a.max(b) <= MAX_GROWTH as f64 * a.min(b);
    let first = plans[0].clone();
    for plan in plans.iter_mut() {
        let (shape, wanted) = (plan.design.shape, first.design.shape);
        let has_same_code = shape.copies == wanted.copies && (shape.trips > 1) == (wanted.trips > 1);
        let is_alike = has_same_code && (plan.inputs, plan.sums_windows) == (first.inputs, first.sums_windows);
        if is_alike && (is_near(size(plan), size(&first)) || is_near(call_time(plan), call_time(&first))) {
            plan.sample_time = plan.sample_time.mul_f64(size(&first) / size(plan));
            plan.design.shape = wanted;
        }
    }
}
