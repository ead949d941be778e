//! Chooses between linking a target's calls and fencing them. A link is the more exact, but only if the result waits for
//! all of the work. Otherwise the calls overlap, and read too low.

use perfql_base::Result;

use crate::calibrate::{Trial, canaries_agree, summarize, try_design};
use crate::collect::Collected;
use crate::timing::Timing;
use crate::{Design, Method, Plan, Sampler, Shape, Traits};

/// A fence is exact to about this many cycles.
const FENCE_ERROR: f64 = 4.5;
/// After a fence, the core also takes a moment to fill. Code that keeps all its units busy loses up to this share and these
/// cycles to that. Zen 5, which is the widest core that was tried, loses the most.
const REFILL_SHARE: f64 = 0.06;
const REFILL_CYCLES: f64 = 2.0;
/// Linked calls that take less than this are not waiting for each other at all.
const LEAST_LINKED_CYCLES: f64 = 0.6;
const TRIAL_SAMPLES: usize = 12;
/// Links and fences are tried in pairs until one leads by so many votes, and at most so often.
const DECISIVE_LEAD: i32 = 10;
const MOST_PAIRS: usize = 20;
/// The votes of a pair whose canaries agree. Any other has one, since the core was busier during one of its trials.
const VOTES_OF_A_CALM_PAIR: i32 = 5;

fn calls_overlap(linked_cycles: f64, fenced_cycles: f64) -> bool {
    linked_cycles <= fenced_cycles * (1.0 - REFILL_SHARE) - REFILL_CYCLES - FENCE_ERROR
}

/// Makes the plan link its calls, if that keeps them apart in the pilot. `calls` make a window of a trial.
pub(crate) fn try_linking(sampler: &mut dyn Sampler, plan: &mut Plan, traits: &Traits, calls: u64) -> Result<()> {
    let shape = Shape { trips: calls, ..Shape::ONE_CALL };
    let mut attempt = |method| try_design(sampler, Design::of(method, shape), TRIAL_SAMPLES);
    let first = attempt(Method::Fenced)?;
    plan.is_resolved_when_fenced = first.quiet_cycles > first.quiet_empty_cycles + FENCE_ERROR;
    let mut least_fenced = first.quiet_cycles;
    for method in traits.links.iter().copied().map(Method::Linked) {
        if attempt(method)?.quiet_cycles <= LEAST_LINKED_CYCLES {
            continue;
        }
        let is_too_short_to_fence = !traits.has_branches && !plan.is_resolved_when_fenced;
        let try_both = || {
            let fenced = attempt(Method::Fenced)?;
            least_fenced = least_fenced.min(fenced.quiet_cycles);
            Ok([fenced, attempt(method)?])
        };
        if is_too_short_to_fence || link_wins_vote(try_both)? {
            plan.design.method = method;
            plan.fenced_cycles = plan.is_resolved_when_fenced.then_some(least_fenced);
            break;
        }
    }
    Ok(())
}

/// A busy spell in one trial would tip the choice, so only trials that were taken side by side are compared, and no
/// single pair decides.
fn link_wins_vote(mut try_both: impl FnMut() -> Result<[Trial; 2]>) -> Result<bool> {
    let mut lead: i32 = 0;
    for _ in 0..MOST_PAIRS {
        let [fenced, linked] = try_both()?;
        let votes = if canaries_agree(fenced.quiet_canary, linked.quiet_canary) { VOTES_OF_A_CALM_PAIR } else { 1 };
        lead += if calls_overlap(linked.quiet_cycles, fenced.quiet_cycles) { -votes } else { votes };
        if lead.abs() >= DECISIVE_LEAD {
            break;
        }
    }
    Ok(lead > 0)
}

/// Collects samples by the plans, and confirms their links.
///
/// A core that was busy throughout the pilot had no idle units for calls to overlap in. So where linked calls turn out
/// quicker than the pilot's fenced ones, fenced samples are collected too. If those show an overlap, they are the
/// result, and the plans become theirs.
pub(crate) fn collect_confirmed(
    plans: &mut [Plan],
    mut collect: impl FnMut(&mut [Plan]) -> Result<Collected>,
) -> Result<Collected> {
    let mut fenced_plans = plans.to_vec();
    fence_where_possible(&mut fenced_plans);
    let linked = collect(plans)?;
    let overlaps = |target: usize, fenced_cycles: Option<f64>| {
        let cycles = cycles_of_a_call(&linked, target, &plans[target]).zip(fenced_cycles);
        cycles.is_some_and(|(linked, fenced)| calls_overlap(linked, fenced))
    };
    let is_in_doubt = |target: &usize| plans[*target].is_linked() && overlaps(*target, plans[*target].fenced_cycles);
    let in_doubt = Vec::from_iter((0..plans.len()).filter(is_in_doubt));
    if in_doubt.is_empty() {
        return Ok(linked);
    }
    let fenced = collect(&mut fenced_plans)?;
    if !in_doubt.into_iter().any(|target| overlaps(target, cycles_of_a_call(&fenced, target, &fenced_plans[target]))) {
        return Ok(linked);
    }
    plans.clone_from_slice(&fenced_plans);
    Ok(fenced)
}

/// All but the targets that are too short for a fence.
pub(crate) fn fence_where_possible(plans: &mut [Plan]) {
    for plan in plans.iter_mut().filter(|plan| plan.is_linked() && plan.is_resolved_when_fenced) {
        plan.design.method = Method::Fenced;
    }
}

fn cycles_of_a_call(collected: &Collected, target: usize, plan: &Plan) -> Option<f64> {
    let timings: Vec<Timing> = collected.runs.iter().flatten().map(|round| round.samples[target][0].clone()).collect();
    summarize(&timings, plan.design).map(|trial| trial.quiet_cycles)
}
