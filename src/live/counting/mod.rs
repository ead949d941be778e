//! `counting`: the job of `perf stat`.

mod counters;
mod exits;
mod reading;

use std::time::Duration;

use arrow::datatypes::SchemaRef;
use counters::{Counters, Place};
use perfql_base::columns::{Columns, Provenance};
use perfql_base::event_set::EventSet;
use perfql_base::{Job, Measurement, Output, Result, fail};
use perfql_linux::events::{Catalog, EventKind};
use perfql_linux::launch::{Finished, Program};
use reading::Estimate;

use crate::subject::{Ready, Subject};

/// perf stat's own, and what each of its `-d` adds.
const DEFAULT_EVENTS: &str =
    "task-clock,context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
const DETAILED_EVENTS: [&str; 3] = [
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Thread,
    Cpu,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub subject: Subject,
    pub events: Option<Vec<String>>,
    /// From 0 to 3.
    pub detail: usize,
    pub runs: u64,
    pub warmup: u64,
    pub names: Option<Vec<String>>,
    pub interval: Option<Duration>,
    pub split: Option<Split>,
}

pub struct Counting {
    request: Request,
    names: Vec<String>,
    events: EventSet,
}

struct Row<'a> {
    name: &'a str,
    run: u64,
    /// The stretch of time since the start that it covers.
    from: Duration,
    to: Duration,
    place: Place,
    /// Only on the rows that end a command's run.
    finished: Option<Finished>,
    /// perfql ended the command after `duration`, which is no failure of its own.
    was_stopped: bool,
    estimates: Vec<Estimate>,
}

impl Counting {
    pub fn new(request: Request) -> Result<Self> {
        let Request { subject, split, interval, .. } = &request;
        subject.check()?;
        let has_end = !subject.commands.is_empty() || subject.pid.is_some() || subject.duration.is_some();
        if !has_end && interval.is_none() {
            fail!("all_cpus needs a duration, an interval or a command");
        }
        if *split == Some(Split::Thread) && subject.all_cpus {
            fail!("all_cpus counts by CPU, not by thread; use per => 'cpu', or sampling");
        }
        if *split == Some(Split::Thread) && interval.is_some() && subject.pid.is_none() {
            fail!(
                "the kernel reports a command's threads only as they end, so per => 'thread' goes with interval only for a pid"
            );
        }
        let mut lists = request.events.clone().unwrap_or_else(|| vec![DEFAULT_EVENTS.into()]);
        lists.extend(DETAILED_EVENTS[..request.detail].iter().map(|&list| list.into()));
        let counting =
            Self { names: names(&request)?, events: EventSet::resolve(&Catalog::system(), &lists)?, request };
        let schema = counting.schema();
        let names = || schema.fields().iter().map(|field| field.name());
        match names().find(|name| names().filter(|other| other == name).count() > 1) {
            Some(name) => fail!("an event cannot be named {name}, which is already a column"),
            None => Ok(counting),
        }
    }

    fn columns<'a>(&self, rows: &'a [Row<'a>], provenance: &Provenance) -> Columns<'a, Row<'a>> {
        let nanoseconds = |duration: Duration| duration.as_nanos() as i64;
        // These are totals of the whole run, and would be wrong for a part of it.
        let is_whole = self.request.split.is_none() && self.request.interval.is_none();
        let usage = |row: &Row| row.finished.filter(|_| is_whole);
        let mut columns = Columns::of(rows)
            .column("name", |row| row.name)
            .column("run", |row| row.run as i64)
            .column("time", |row| nanoseconds(row.to))
            .column("tid", |row| row.place.thread.map(|thread| i64::from(thread.as_raw())))
            .column("cpu", |row| row.place.cpu.map(|cpu| cpu as i64))
            .column("duration_time", |row| nanoseconds(row.to - row.from))
            .column("user_time", |row| usage(row).map(|usage| nanoseconds(usage.user_time)))
            .column("system_time", |row| usage(row).map(|usage| nanoseconds(usage.system_time)))
            .column("max_rss", |row| row.finished.map(|finished| finished.max_rss_bytes as i64))
            .column("exit_code", |row| match row.finished {
                Some(finished) if !row.was_stopped => Some(i64::from(finished.exit.code())),
                _ => None,
            });
        let events = || self.events.shown.iter().enumerate().filter(|(_, event)| event.kind != EventKind::Tool);
        for (at, event) in events() {
            columns = if event.scale == 1.0 {
                columns.column(&event.column, |row| row.estimates[at].count.map(|count| count.round() as i64))
            } else {
                columns.column(&event.column, |row| row.estimates[at].count)
            };
        }
        let running = |shares: Columns<'a, Row<'a>>| match events().next() {
            Some(_) => events()
                .fold(shares, |shares, (at, event)| shares.column(&event.column, |row| row.estimates[at].running)),
            // Parquet cannot hold a struct with no field.
            None => shares.column("duration_time", |_| 1.0),
        };
        columns.nested("running", running).provenance(provenance)
    }

    /// From the estimates of the events that were opened to those of the columns.
    fn shown(&self, counters: &Counters, counted: &[Estimate], job: &Job) -> Vec<Estimate> {
        let counts = self.events.derive(&counted.iter().map(|estimate| estimate.count).collect::<Vec<_>>());
        let estimate = |(column, count): (usize, Option<f64>)| {
            let least = |inputs: std::ops::Range<usize>| {
                counted[inputs].iter().filter_map(|input| input.running).reduce(f64::min)
            };
            let running =
                self.events.inputs_of(column).into_iter().filter_map(least).reduce(|sum, more| (sum + more).min(1.0));
            if count.is_none() && running == Some(0.0) {
                job.notice(format!(
                    "{} is NULL where it never got a counter: the run was too short for so many events, its group is too \
                     large, or the program stayed on another kind of core",
                    self.events.shown[column].name
                ));
            }
            if counters.refusal_of(column).is_some() { Estimate::default() } else { Estimate { count, running } }
        };
        counts.into_iter().enumerate().map(estimate).collect()
    }

    fn run_once<'a>(
        &self,
        program: Option<&Program>,
        (name, run): (&'a str, u64),
        job: &Job,
        emit: &mut dyn FnMut(&[Row<'a>]) -> Result<()>,
    ) -> Result<()> {
        let ready = Ready::new(&self.request.subject, program)?;
        let mut counters = Counters::open(&self.events, &ready, self.request.split, job)?;
        if !ready.starts_at_exec() {
            counters.enable()?;
        }
        let mut running = ready.start()?;
        let mut report = |counters: &mut Counters, from, to, finished, was_stopped| {
            let rows = counters.read()?.into_iter().map(|(place, counted): (Place, Vec<_>)| Row {
                name,
                run,
                from,
                to,
                place,
                finished,
                was_stopped,
                estimates: self.shown(counters, &counted, job),
            });
            emit(&rows.collect::<Vec<_>>())
        };
        let (mut from, mut due) = (Duration::ZERO, self.request.interval);
        loop {
            running.wait(job, &[], due)?;
            job.check_cancelled()?;
            if running.has_ended() {
                break;
            }
            counters.collect_exits()?;
            let now = running.elapsed();
            if let Some(interval) = self.request.interval.filter(|_| due.is_some_and(|due| now >= due)) {
                report(&mut counters, std::mem::replace(&mut from, now), now, None, false)?;
                // On the original beat, so that lateness does not add up.
                due = Some(now + interval - Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64));
            }
        }
        let (to, was_stopped) = (running.elapsed(), running.has_reached_duration());
        let finished = running.finish(job, name)?;
        report(&mut counters, from, to, finished, was_stopped)
    }
}

fn names(request: &Request) -> Result<Vec<String>> {
    let defaults = request.subject.names();
    let names = request.names.as_ref().unwrap_or(&defaults);
    if names.len() != defaults.len() {
        fail!("name must have one entry for each command: {} were given for {}", names.len(), defaults.len());
    }
    let distinct = |(position, name): (usize, &String)| match names[..position]
        .iter()
        .filter(|earlier| *earlier == name)
        .count()
    {
        0 => Ok(name.clone()),
        _ if request.names.is_some() => fail!("the name '{name}' is given twice"),
        earlier => Ok(format!("{name} #{}", earlier + 1)),
    };
    names.iter().enumerate().map(distinct).collect()
}

impl Measurement for Counting {
    fn schema(&self) -> SchemaRef {
        self.columns(&[], &Provenance::default()).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let Request { runs, warmup, .. } = self.request;
        let (programs, provenance) = (self.request.subject.programs()?, Provenance::now());
        let mut order: Vec<usize> = (0..programs.len()).collect();
        for round in 0..warmup + runs {
            job.progress("counting", round, warmup + runs);
            // So that no command always follows the same other.
            fastrand::shuffle(&mut order);
            let mut held = vec![Vec::new(); programs.len()];
            for &command in &order {
                let label = (self.names[command].as_str(), round.saturating_sub(warmup));
                // A round's rows keep the order of the list, whose first command `compare` takes for the baseline.
                let output: &mut dyn Output = if programs.len() == 1 { output } else { &mut held[command] };
                self.run_once(programs[command].as_ref(), label, job, &mut |rows| {
                    if round < warmup { Ok(()) } else { output.emit(self.columns(rows, &provenance).into_batch()?) }
                })?;
            }
            held.into_iter().flatten().try_for_each(|batch| output.emit(batch))?;
        }
        Ok(())
    }
}
