//! `counting`: the job of `perf stat`.

mod counters;
mod coverage;
mod exits;
mod reading;

use std::ops::Range;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
pub(crate) use counters::Counters;
use counters::Place;
use perfql_base::columns::{Columns, Provenance};
use perfql_base::event_set::EventSet;
use perfql_base::repetition::{Player, Runner, Runs};
use perfql_base::{Job, Measurement, Output, Result, fail};
use perfql_linux::events::{Basic, Catalog, Event, EventKind};
use perfql_linux::launch::Program;
use perfql_linux::limits::MoreFiles;
pub(crate) use reading::Estimate;

use crate::subject::{Outcome, Ready, Subject};

/// perf stat's own, and what each of its `-d` adds.
const DEFAULT_EVENTS: &str =
    "task-clock,context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
const DETAILED_EVENTS: [&str; 3] = [
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

/// Any program waits in a run now and then, as for a file that is not yet cached.
const MAX_SHARE_OF_RUNS_WITH_WAITS: f64 = 0.2;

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
    /// The stretch of time since the start that it covers. `None` where lockstep has hidden that.
    times: Option<Range<Duration>>,
    place: Place,
    /// Only on the rows that end a command's run.
    outcome: Option<Outcome>,
    estimates: Vec<Estimate>,
}

impl Counting {
    pub fn new(request: Request) -> Result<Self> {
        let Request { subject, split, interval, .. } = &request;
        subject.check()?;
        let has_end = !subject.commands.is_empty() || !subject.pids.is_empty() || subject.duration.is_some();
        if !has_end && interval.is_none() {
            fail!("all_cpus needs a duration, an interval or a command");
        }
        if *split == Some(Split::Thread) && subject.all_cpus {
            fail!("all_cpus counts by CPU, not by thread; use per => 'cpu', or sampling");
        }
        if *split == Some(Split::Thread) && interval.is_some() && subject.pids.is_empty() {
            fail!(
                "the kernel reports a command's threads only as they end, so per => 'thread' goes with interval only for a pid"
            );
        }
        if subject.repetition.lockstep && interval.is_some() {
            fail!("in lockstep a program runs only part of the time, so it takes no interval");
        }
        let mut lists = request.events.clone().unwrap_or_else(|| vec![DEFAULT_EVENTS.into()]);
        lists.extend(DETAILED_EVENTS[..request.detail].iter().map(|&list| list.into()));
        let counting =
            Self { names: subject.names()?, events: EventSet::resolve(&Catalog::system(), &lists)?, request };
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
        let usage = |row: &Row| if is_whole { Some(row.outcome?.finished) } else { None };
        let mut columns = Columns::of(rows)
            .column("name", |row| row.name)
            .column("run", |row| row.run as i64)
            .column("time", |row| row.times.as_ref().map(|times| nanoseconds(times.end)))
            .column("tid", |row| row.place.thread.map(|thread| i64::from(thread.as_raw())))
            .column("cpu", |row| row.place.cpu.map(|cpu| cpu as i64))
            .column("duration_time", |row| row.times.as_ref().map(|times| nanoseconds(times.end - times.start)))
            .column("user_time", |row| usage(row).map(|usage| nanoseconds(usage.user_time)))
            .column("system_time", |row| usage(row).map(|usage| nanoseconds(usage.system_time)))
            .column("max_rss", |row| row.outcome.map(|outcome| outcome.finished.max_rss_bytes as i64))
            .column("exit_code", |row| row.outcome?.exit_code());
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

    /// The turns of lockstep cause context switches and the like, so the program's own cannot be told.
    fn without_spoilt(&self, mut estimates: Vec<Estimate>, job: &Job) -> Vec<Estimate> {
        for (event, estimate) in self.events.shown.iter().zip(&mut estimates) {
            if self.request.subject.repetition.lockstep && event.is_about_scheduling() {
                if self.request.events.is_some() {
                    job.notice(format!("{} is NULL, since the turns of lockstep cause it too", event.name));
                }
                *estimate = Estimate::default();
            }
        }
        estimates
    }

    fn run_once<'a>(
        &self,
        (ready, player): (Ready, Option<&Player>),
        (name, run): (&'a str, u64),
        job: &Job,
        emit: &mut dyn FnMut(Vec<Row<'a>>) -> Result<()>,
    ) -> Result<()> {
        // After the fork, so that the program keeps the limit that the user set.
        let _more_files = MoreFiles::allow();
        let mut counters = Counters::open(&self.events, &ready, self.request.split, job)?;
        if !ready.starts_at_exec() {
            counters.enable()?;
        }
        let mut running = ready.start(player)?;
        let mut report = |counters: &mut Counters, times: Option<Range<Duration>>, outcome| {
            let rows = counters.read(job)?.into_iter().map(|(place, estimates)| Row {
                name,
                run,
                times: times.clone(),
                place,
                outcome,
                estimates: self.without_spoilt(estimates, job),
            });
            emit(rows.collect())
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
                report(&mut counters, Some(std::mem::replace(&mut from, now)..now), None)?;
                // On the original beat, so that lateness does not add up.
                due = Some(now + interval - Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64));
            }
        }
        let times = if player.is_some_and(Player::has_waited) { None } else { Some(from..running.elapsed()) };
        report(&mut counters, times, running.finish(job, name)?)
    }

    /// One run of each command of a list. Its rows keep the list's order, whose first `compare` takes for the baseline.
    fn run_list(
        &self,
        runner: &mut Runner,
        programs: &[Option<Program>],
        run: u64,
        job: &Job,
    ) -> Result<Vec<Vec<Row<'_>>>> {
        let subject = &self.request.subject;
        let prepare = |position: usize| Ready::new(subject, programs[position].as_ref());
        runner.run_each(programs.len(), prepare, |position, ready, player| {
            let mut all = Vec::new();
            self.run_once((ready, player), (&self.names[position], run), job, &mut |rows| {
                all.extend(rows);
                Ok(())
            })?;
            Ok(all)
        })
    }

    /// The runs in which a program's waits went unseen, or were short, are no fair sample of its elapsed time.
    fn drop_times_of_waiters(&self, rows: &mut [Row], job: &Job) {
        for name in &self.names {
            let own = || rows.iter().filter(|row| row.name == name);
            let waits = own().filter(|row| row.times.is_none()).count();
            let is_habit = waits as f64 > MAX_SHARE_OF_RUNS_WITH_WAITS * own().count() as f64;
            if waits > 0 {
                job.notice(format!(
                    "duration_time is NULL {} {name} slept or waited, since that goes on during the turns of the others. \
                     Compare task-clock, or leave lockstep out",
                    if is_habit { "because" } else { "in the few runs in which" }
                ));
            }
            rows.iter_mut().filter(|row| is_habit && row.name == name).for_each(|row| row.times = None);
        }
    }

    /// Notes what `precision` applies to: the events that were asked for, or else the times.
    fn record_costs(&self, position: usize, rows: &[Row], runs: &mut Runs) {
        let is_asked_for = self.request.events.is_some();
        let is_time = |event: &Event| event.unit.as_deref() == Some("ns") || event.basic == Some(Basic::Cycles);
        for (column, event) in self.events.shown.iter().enumerate() {
            if (is_asked_for || is_time(event))
                && let Some(total) = rows.iter().map(|row| row.estimates[column].count).sum()
            {
                runs.record(&event.name, position, total);
            }
        }
        if (!is_asked_for || self.events.shown.iter().any(|event| event.kind == EventKind::Tool))
            && let Some(times) = rows.last().and_then(|row| row.times.as_ref())
        {
            runs.record("duration_time", position, times.end.as_secs_f64());
        }
    }
}

impl Measurement for Counting {
    fn schema(&self) -> SchemaRef {
        self.columns(&[], &Provenance::default()).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let subject = &self.request.subject;
        let (programs, provenance) = (subject.programs()?, Provenance::now());
        let mut runner = subject.repetition.runner();
        for round in 0..self.request.warmup {
            job.progress("warming up", round, self.request.warmup);
            self.run_list(&mut runner, &programs, 0, job)?;
        }
        let mut emit = |rows: Vec<Row>| output.emit(self.columns(&rows, &provenance).into_batch()?);
        let mut runs = Runs::new(subject.repetition, self.request.runs, subject.launch.timeout);
        let mut held = Vec::new();
        while let Some(run) = runs.next(job) {
            if let [program] = &programs[..] {
                self.run_once((Ready::new(subject, program.as_ref())?, None), (&self.names[0], run), job, &mut emit)?;
                continue;
            }
            for (position, rows) in self.run_list(&mut runner, &programs, run, job)?.into_iter().enumerate() {
                self.record_costs(position, &rows, &mut runs);
                if subject.repetition.lockstep { held.extend(rows) } else { emit(rows)? }
            }
        }
        self.drop_times_of_waiters(&mut held, job);
        if held.is_empty() { Ok(()) } else { emit(held) }
    }
}
