//! `call => 'all'`: times a program's calls where they happen, and adds them up in stretches.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use perfql_base::repetition::{Player, Runs, collision};
use perfql_base::{Job, Result, fail, refuse};
use perfql_calls::stopwatch::{Call, Cost, Ending};
use perfql_linux::events::EventKind;
use perfql_linux::launch::Exit;

use crate::program::Caller;
use crate::request::Setting;
use crate::rows::{Sample, Series};
use crate::target::Target;
use crate::{Request, placement};

/// By default, the most rows for one thread in one run.
const ROWS: usize = 100;
/// Rows are kept in memory until the program has ended.
const MAX_ROWS: usize = 20_000_000;
/// One target is run once, since the program may change things. A list is for comparing, which takes several runs of
/// each: this many, or down to the second number if they would take longer than `LIST_TIME`.
const LIST_RUNS: usize = 10;
const FEWEST_LIST_RUNS: usize = 5;
const LIST_TIME: Duration = Duration::from_secs(30);
/// What the guards of the probes may add to a nested call, and the share of the time that this may be at most.
const GUARD_CYCLES: f64 = 6.0;
const MAX_GUARD_SHARE: f64 = 0.2;
/// The share of their time for which calls may sleep before lockstep cannot tell how long they take.
const MAX_BLOCKED_SHARE: f64 = 0.02;

/// Whether another run of each program is due, after `done` that took `elapsed`.
pub fn wants_another_run(request: &Request, done: usize, elapsed: Duration) -> bool {
    match request.runs {
        Some(runs) => done < runs as usize,
        None if request.targets.len() == 1 => done == 0,
        None => done < FEWEST_LIST_RUNS || done < LIST_RUNS && elapsed < LIST_TIME,
    }
}

/// Consecutive calls of one thread.
struct Stretch {
    first_call: u64,
    gigahertz: f64,
    cost: Cost,
}

/// The stretches of one thread. All but the last have `length` calls.
struct Stretches {
    all: Vec<Stretch>,
    length: u64,
    /// When there would be more than this, they are joined in pairs.
    most: usize,
}

impl Stretches {
    fn new(request: &Request) -> Self {
        match request.operations {
            Some(length) => Self { all: Vec::new(), length, most: usize::MAX },
            None => Self { all: Vec::new(), length: 1, most: request.samples.map_or(ROWS, |samples| samples as usize) },
        }
    }

    fn add(&mut self, call: Call) {
        let is_last_full =
            |stretches: &Self| stretches.all.last().is_none_or(|last| last.cost.calls == stretches.length);
        if self.all.len() == self.most && is_last_full(self) {
            let mut singles = std::mem::take(&mut self.all).into_iter();
            while let Some(mut first) = singles.next() {
                singles.next().inspect(|second| first.cost.add(&second.cost));
                self.all.push(first);
            }
            self.length *= 2;
        }
        if is_last_full(self) {
            self.all.push(Stretch { first_call: call.number, gigahertz: call.gigahertz, cost: call.cost });
        } else if let Some(last) = self.all.last_mut() {
            last.cost.add(&call.cost);
        }
    }
}

pub fn measure(request: &Request, job: &Job) -> Result<Vec<Series>> {
    let targets = Target::resolve_all(request, job)?;
    let callers = Caller::for_all(&targets, request, job)?;
    let new_series = |caller: &Caller| Series {
        inputs: Some(caller.describe("all calls")),
        method: "in-place",
        is_stateful: true,
        ..Series::of(caller.target, Setting::default(), request, |event| caller.stopwatch.source(event))
    };
    let mut all: Vec<Series> = callers.iter().map(new_series).collect();
    let least = request.runs.unwrap_or(if request.repetition.precision.is_some() { 1 } else { LIST_RUNS as u64 });
    let (started, mut runs) = (Instant::now(), Runs::new(request.repetition, least, request.launch.timeout));
    let mut runner = request.repetition.runner();
    while let Some(run) = runs.next(job).map(|run| run as usize)
        && (request.repetition.precision.is_some() || wants_another_run(request, run, started.elapsed()))
    {
        let run_one =
            |position: usize, (), player: Option<&Player>| run_once(&callers[position], run, player, request, job);
        let mut endings = Vec::new();
        for (position, (samples, ending)) in
            runner.run_each(callers.len(), |_| Ok(()), run_one)?.into_iter().enumerate()
        {
            let calls: u64 = samples.iter().map(|sample| sample.operations).sum();
            for (column, event) in request.events.shown.iter().enumerate() {
                let total: Option<f64> = samples.iter().map(|sample| sample.values[column]).sum();
                total.inspect(|total| runs.record(&event.name, position, total / calls as f64));
            }
            all[position].samples.extend(samples);
            endings.push(ending);
        }
        if endings.iter().any(|ending| *ending != endings[0]) {
            refuse!(
                "the programs did not end alike, so they did not do the same work; stderr => 'inherit' shows what they say"
            );
        }
    }
    Ok(all)
}

fn run_once(
    caller: &Caller,
    run: usize,
    player: Option<&Player>,
    request: &Request,
    job: &Job,
) -> Result<(Vec<Sample>, Ending)> {
    let (mut threads, mut calls) = (BTreeMap::<i32, Stretches>::new(), 0);
    let outcome = caller.stopwatch.time(&caller.program, request.launch.timeout, None, player, &mut |call| {
        calls += 1;
        if request.operations.is_some_and(|length| calls / length > MAX_ROWS as u64) {
            fail!("{} makes more than {MAX_ROWS} rows; raise operations, the calls in each", caller.target.name);
        }
        threads.entry(call.thread).or_insert_with(|| Stretches::new(request)).add(call);
        Ok(())
    })?;
    if let (Some(_), Ending::Exited(exit)) = (player, outcome.ending)
        && exit != Exit::Code(0)
    {
        return Err(collision(&caller.program.path.to_string_lossy(), exit));
    }
    if threads.is_empty() {
        return caller.refuse_missing(&outcome, None);
    }
    caller.check_ending(&outcome, job)?;
    if outcome.has_lost_a_process {
        job.notice("a process called exec; the calls of the program that it became are not in the rows");
    }
    let mut total = Cost::default();
    threads.values().flat_map(|stretches| &stretches.all).for_each(|stretch| total.add(&stretch.cost));
    check_nesting(caller, &total)?;
    if total.helper_nanoseconds > 0.0 && run == 0 && player.is_none() {
        placement::report_rivals(&caller.target.name, job);
    }
    let sample = |thread: i32, stretch: Stretch| Sample {
        run,
        thread: Some(thread),
        call: Some(stretch.first_call),
        operations: stretch.cost.calls,
        windows: stretch.cost.calls,
        ghz: stretch.gigahertz,
        values: values(caller, &stretch.cost, request),
        ..Sample::default()
    };
    let by_thread = threads
        .into_iter()
        .flat_map(|(thread, stretches)| stretches.all.into_iter().map(move |stretch| (thread, stretch)));
    let mut samples: Vec<Sample> = by_thread.map(|(thread, stretch)| sample(thread, stretch)).collect();
    samples.sort_by_key(|sample| sample.call);
    if let Some(player) = player {
        let has_waited = player.has_waited() && total.blocked_nanoseconds > MAX_BLOCKED_SHARE * total.nanoseconds;
        drop_spoilt_events(&mut samples, has_waited, request, job);
    }
    Ok((samples, outcome.ending))
}

/// Makes NULL what lockstep cannot measure.
fn drop_spoilt_events(samples: &mut [Sample], has_waited: bool, request: &Request, job: &Job) {
    for (column, event) in request.events.shown.iter().enumerate() {
        let why = if event.is_about_scheduling() {
            "the turns cause it too"
        } else if event.kind == EventKind::Tool && has_waited {
            "the calls sleep or wait, and that goes on during the turns of the others"
        } else {
            continue;
        };
        job.notice(format!("{} is NULL in lockstep, since {why}", event.name));
        samples.iter_mut().for_each(|sample| sample.values[column] = None);
    }
}

/// Refuses calls whose time is in good part that of the guards on their nested calls.
pub fn check_nesting(caller: &Caller, cost: &Cost) -> Result<()> {
    if cost.nested as f64 * GUARD_CYCLES > MAX_GUARD_SHARE * cost.cycles && cost.nested > cost.calls {
        refuse!(
            "{} is recursive, and its nested calls are so short that the probes would be much of their time. Replay one \
             with call => N, or benchmark the function that calls it",
            caller.target.name
        );
    }
    Ok(())
}

/// The value of each of the request's columns.
pub fn values(caller: &Caller, cost: &Cost, request: &Request) -> Vec<Option<f64>> {
    // Noise can take a short call below zero.
    let counted: Vec<_> =
        caller.stopwatch.values(cost).into_iter().map(|value| value.map(|value| value.max(0.0))).collect();
    request.events.derive(&counted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_are_joined_as_calls_come_and_lose_none() {
        for (most, calls, lengths) in
            [(4, 3, vec![1, 1, 1]), (4, 21, vec![8, 8, 5]), (3, 7, vec![4, 3]), (1, 5, vec![5])]
        {
            let mut stretches = Stretches::new(&Request { samples: Some(most), ..Request::default() });
            for number in 1..=calls {
                let mut cost = Cost::default();
                cost.calls = 1;
                stretches.add(Call { number, thread: 0, gigahertz: 3.0, cost });
            }
            assert_eq!(stretches.all.iter().map(|stretch| stretch.cost.calls).collect::<Vec<_>>(), lengths);
            assert_eq!(stretches.all.last().unwrap().first_call, calls + 1 - lengths.last().unwrap());
        }
    }
}
