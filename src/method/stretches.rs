//! Collects long, unbroken stretches of calls, for targets that keep state.
//!
//! Such a target may have a slow call once in many thousands, as when a buffer is flushed or a table grows. That
//! cannot be told from a disturbance by its time, and a sample that holds one is longer, so it meets more
//! disturbances. Dropping any sample would therefore bias the mean. Instead the target is paused while the core is
//! busy, and the time for which it was preempted is taken off.

use std::time::Duration;

use perfql_base::Result;

use crate::Plan;
use crate::collect::{
    Collected, Collector, LOCKSTEP_PATIENCE, MOVE_AFTER, RUNS, Samplers, read_cpu_time_if_long, share_of,
};
use crate::disturbance::{Round, is_quiet, sensitivity};

/// The calls in a row that a process should make: four times the longest period of slow calls that is looked for.
const STRETCH: f64 = 400_000.0;
/// The time that one target's stretches may take in all.
const TIME_FOR_A_TARGET: Duration = Duration::from_secs(2);
/// A slower target gets fewer and longer stretches, down to this many.
const FEWEST_RUNS: usize = 5;
/// Targets take turns about this often, so that they meet the same machine.
const TURN_TIME: Duration = Duration::from_millis(1);
const MAX_TURNS_IN_A_ROW: f64 = 64.0;
const PATIENCE: Duration = Duration::from_millis(150);

/// Gives `rows` rounds, each the mean of several that were taken one after another.
pub(crate) fn collect(mut collector: Collector, plans: &mut [Plan], passes: usize, rows: usize) -> Result<Collected> {
    let call_seconds =
        |plan: &Plan| plan.sample_time.as_secs_f64() * passes as f64 / plan.design.shape.calls_in_sample() as f64;
    let affordable_calls = |plan: &Plan| TIME_FOR_A_TARGET.as_secs_f64() / call_seconds(plan);
    let fewest_calls = plans.iter().filter(|plan| plan.keeps_state).map(affordable_calls).fold(f64::MAX, f64::min);
    let default_runs = ((2.0 * fewest_calls / STRETCH) as usize).clamp(FEWEST_RUNS, RUNS).min(rows);
    let runs = collector.options.runs.map_or(default_runs, |runs| runs as usize);

    let calls_in_row = |plan: &Plan| affordable_calls(plan).min(STRETCH * runs as f64) / rows as f64;
    let row_seconds = plans.iter().map(|plan| calls_in_row(plan) * call_seconds(plan)).fold(0.0, f64::max);
    let shortest_turn = plans.iter().map(|plan| plan.sample_time * passes as u32).fold(TURN_TIME, Duration::max);
    let turns = (row_seconds / shortest_turn.as_secs_f64()).clamp(1.0, MAX_TURNS_IN_A_ROW) as usize;
    for plan in plans.iter_mut() {
        lengthen(plan, calls_in_row(plan) / turns as f64);
    }

    let patience = if plans.len() > 1 { LOCKSTEP_PATIENCE } else { PATIENCE };
    let mut taken: Vec<Vec<Round>> = Vec::new();
    for run in 0..runs {
        let mut samplers = collector.start(plans, run)?;
        let wanted = share_of(rows, runs, run) * turns;
        // All processes count from the same state. Each skips a different part of a period, so that a last, incomplete
        // period does not miss its slow call in every one of them.
        let skipped = 1 + wanted * run / (4 * runs);
        let mut rounds = collector.take_turns(&mut samplers, plans, skipped, 1)?;
        while rounds.len() < wanted {
            if rounds.last().is_some_and(|last| !is_quiet(last.canary, collector.best_canary.get())) {
                wait_for_quiet(&mut collector, &mut samplers, patience * (run + 1) as u32 / runs as u32)?;
            }
            rounds.extend(collector.take_turns(&mut samplers, plans, 0, 1)?);
        }
        taken.push(rounds);
    }
    let sensitivities = (0..plans.len()).map(|target| sensitivity(&taken, target)).collect();
    let merged = taken.iter().map(|rounds| rounds.chunks(turns).map(Round::mean).collect()).collect();
    let likely_errors = collector.likely_errors(&taken, plans, &collector.usual_when_quiet(&taken, plans));
    Ok(Collected { runs: merged, rejected: 0, sensitivities, likely_errors })
}

/// Makes a sample about `calls` calls long, by a whole factor, so that it keeps its mix of inputs.
fn lengthen(plan: &mut Plan, calls: f64) {
    let shape = &mut plan.design.shape;
    let factor = (calls / shape.calls_in_sample() as f64).round().max(1.0);
    if shape.trips > 1 {
        shape.trips *= factor as u64;
    } else {
        shape.windows *= factor as u64;
    }
    plan.sample_time = plan.sample_time.mul_f64(factor);
    plan.sums_windows = true;
    read_cpu_time_if_long(plan);
}

/// Returns when the canary is at its best, or when `Collector::waited` has reached `limit`.
fn wait_for_quiet(collector: &mut Collector, samplers: &mut Samplers, limit: Duration) -> Result<()> {
    let machine = collector.machine;
    let (started, mut moved) = (machine.now(), machine.now());
    while collector.waited + (machine.now() - started) < limit {
        let canary = samplers[0].canary()?;
        collector.best_canary.learn(canary);
        if is_quiet(canary, collector.best_canary.get()) {
            break;
        } else if machine.now() - moved > MOVE_AFTER {
            collector.move_on(samplers)?;
            moved = machine.now();
        }
    }
    collector.waited += machine.now() - started;
    Ok(())
}
