//! How often the programs of a list are run, and whether together: `runs`, `precision` and `lockstep`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use perfql_linux::launch::Exit;
use perfql_linux::lockstep::Lockstep;
pub use perfql_linux::lockstep::Player;
use perfql_udf::precision::{StoppingRule, reach};

use crate::{Error, Job, Result, fail};

/// How long `precision` goes on adding runs, unless `timeout` says.
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
/// A verdict needs so many runs, so `precision` makes them however long they take.
const FEWEST_RUNS: u64 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Repetition {
    /// The most that the interval of a change may reach to each side.
    pub precision: Option<f64>,
    pub lockstep: bool,
}

impl Repetition {
    pub fn check(&self, programs: usize) -> Result<()> {
        for (name, is_given) in [("lockstep", self.lockstep), ("precision", self.precision.is_some())] {
            if is_given && programs < 2 {
                fail!("{name} is for comparing, so it needs a list of two or more programs");
            }
        }
        Ok(())
    }

    pub fn runner(&self) -> Runner {
        Runner { lockstep: self.lockstep.then(Lockstep::default) }
    }
}

/// Makes the runs of one list of programs.
pub struct Runner {
    lockstep: Option<Lockstep>,
}

impl Runner {
    /// Runs each program once, in a random order, and gives the results in the order of their positions.
    /// `prepare` is called on this thread: in lockstep for all at first, and otherwise for each just before it runs.
    pub fn run_each<P: Send, T: Send>(
        &mut self,
        programs: usize,
        prepare: impl Fn(usize) -> Result<P>,
        run: impl Fn(usize, P, Option<&Player>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        // So that no program always follows the same other.
        let mut order: Vec<usize> = (0..programs).collect();
        fastrand::shuffle(&mut order);
        let results: Vec<T> = if let Some(lockstep) = &mut self.lockstep {
            let prepared = order.iter().map(|&position| Ok((position, prepare(position)?))).collect::<Result<_>>()?;
            let results = lockstep.run(prepared, |(position, prepared), player| run(position, prepared, Some(player)));
            results.into_iter().collect::<Result<_>>()?
        } else {
            order.iter().map(|&position| run(position, prepare(position)?, None)).collect::<Result<_>>()?
        };
        let by_position: BTreeMap<usize, T> = order.into_iter().zip(results).collect();
        Ok(by_position.into_values().collect())
    }
}

/// The error for a program that failed in lockstep.
pub fn collision(name: &str, exit: Exit) -> Error {
    Error::Program(format!(
        "{name} {exit}. In lockstep the programs are alive together, so they may have collided over a file, a port or \
         a lock: give each its own, or leave lockstep out. stderr => 'inherit' shows what they say"
    ))
}

/// Counts the runs of a measurement, and says when there are enough.
pub struct Runs {
    least: u64,
    precision: Option<f64>,
    time_limit: Duration,
    started: Instant,
    done: u64,
    rule: StoppingRule,
    /// For each thing that is compared, its cost by program and run.
    costs: BTreeMap<String, BTreeMap<(usize, u64), f64>>,
}

impl Runs {
    pub fn new(repetition: Repetition, least: u64, timeout: Option<Duration>) -> Self {
        Self {
            least: if repetition.precision.is_some() { least.max(FEWEST_RUNS) } else { least },
            precision: repetition.precision,
            time_limit: timeout.unwrap_or(DEFAULT_TIME_LIMIT),
            started: Instant::now(),
            done: 0,
            rule: StoppingRule::default(),
            costs: BTreeMap::new(),
        }
    }

    /// Notes a cost of one program in the current run. `precision` applies to each `what`.
    pub fn record(&mut self, what: &str, program: usize, cost: f64) {
        if self.precision.is_some() {
            self.costs.entry(what.to_owned()).or_default().insert((program, self.done - 1), cost);
        }
    }

    /// The number of the next run, from 0, if there is to be one.
    pub fn next(&mut self, job: &Job) -> Option<u64> {
        let is_enough = match self.precision {
            Some(precision) => self.is_precise_or_late(precision, job),
            None => self.done >= self.least,
        };
        if is_enough {
            return None;
        }
        job.progress("runs", self.done, self.least.max(self.done + 1));
        self.done += 1;
        Some(self.done - 1)
    }

    fn is_precise_or_late(&mut self, precision: f64, job: &Job) -> bool {
        let too_wide = || widest(&self.costs).filter(|(reach, _)| *reach > precision);
        let is_precise = self.rule.is_met(self.done, || too_wide().is_none());
        let is_late = self.started.elapsed() >= self.time_limit;
        if self.done < self.least || !(is_precise || is_late) {
            return false;
        }
        if let Some((reach, what)) = too_wide() {
            job.notice(format!(
                "the precision was not reached in {:.0?}: after {} runs, the change in {what} is known to ±{:.2}%. \
                 Raise timeout; lockstep => true needs the fewest runs",
                self.time_limit,
                self.done,
                100.0 * reach
            ));
        }
        true
    }
}

/// Of each later program against the first: the interval that reaches furthest, and what it is of.
fn widest(costs: &BTreeMap<String, BTreeMap<(usize, u64), f64>>) -> Option<(f64, &str)> {
    let mut reaches = Vec::new();
    for (what, costs) in costs {
        let mut pairs = BTreeMap::<usize, Vec<(f64, f64)>>::new();
        for (&(program, run), &cost) in costs.iter().filter(|((program, _), _)| *program > 0) {
            pairs.entry(program).or_default().extend(costs.get(&(0, run)).map(|baseline| (*baseline, cost)));
        }
        reaches.extend(pairs.into_values().filter_map(reach).map(|reach| (reach, what.as_str())));
    }
    reaches.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))
}
