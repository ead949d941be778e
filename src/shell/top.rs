//! `.top`: the costliest groups of a stream of samples, refreshed while it runs.
//!
//! The query runs once, so nothing goes unsampled between two refreshes. Each sample counts in exactly one of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use arrow::error::ArrowError;
use arrow::row::{OwnedRow, RowConverter, SortField};
use perfql::{EventTotals, Rows, Unit, Units};
use perfql_base::stacks::{integers, texts};
use perfql_linux::clocks::monotonic_now;
use perfql_sql::parse_duration;

use super::engine::{Outcome, Sink};
use super::format::Encoder;
use super::output::Output;
use super::{Failed, Shell, messages};

/// Rows come nearly in order of time. An interval is whole once a row has come that is this much later than its end.
const DISORDER: Duration = Duration::from_millis(400);
/// After this long without a row, nothing is running.
const IDLE: Duration = Duration::from_secs(1);
const LATE: &str = "some samples came after their interval was shown, and count in the next";
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_hours(24);

struct Request<'a> {
    every: Duration,
    /// How many refreshes to make, and how many rows each has. 0 is no limit.
    count: u64,
    rows: u64,
    query: &'a str,
}

/// Reads `[interval=TIME] [count=N] [rows=N] QUERY`. A value may be a `$parameter`.
fn parse<'a>(text: &'a str, parameters: &perfql::Parameters) -> Result<Request<'a>, String> {
    let mut request = Request { every: Duration::from_secs(2), count: 0, rows: 0, query: text };
    loop {
        let (word, rest) = request.query.split_once(char::is_whitespace).unwrap_or((request.query, ""));
        let Some((key, value)) = word.split_once('=') else { break };
        let value = value.strip_prefix('$').and_then(|name| parameters.get(name)).map_or(value, String::as_str);
        let number = || value.parse().map_err(|_| format!("{key} must be a whole number, not {value}"));
        match key {
            "count" => request.count = number()?,
            "rows" => request.rows = number()?,
            "interval" => {
                let interval = parse_duration(value).or_else(|| parse_duration(&format!("{value}s")));
                request.every = interval
                    .filter(|interval| (SHORTEST..=LONGEST).contains(interval))
                    .ok_or_else(|| format!("interval must be a duration from 100ms to a day, not {value}"))?;
            }
            _ => return Err(format!("there is no option {key}; there are interval, count and rows")),
        }
        request.query = rest.trim_start();
    }
    if request.query.is_empty() {
        return Err("it needs a query, such as SELECT time, event, period, symbol FROM sampling(pid => 1234)".into());
    }
    Ok(request)
}

/// The samples of one group in one interval.
#[derive(Default)]
struct Tally {
    event: Option<String>,
    samples: i64,
    cost: i64,
}

type Groups = HashMap<OwnedRow, Tally>;

/// The query's columns besides `time` and `period`, whose values make the groups.
struct Keys {
    names: Vec<String>,
    converter: RowConverter,
}

struct Top<'a> {
    request: &'a Request<'a>,
    output: &'a mut Output,
    keys: Option<Keys>,
    /// When the first interval began, on the samples' clock.
    start: u64,
    /// The time of the latest sample, and when the last rows came.
    latest: u64,
    last_rows: Instant,
    has_late_samples: bool,
    /// The intervals that have been shown, and the groups of later ones by their numbers.
    shown: u64,
    pending: BTreeMap<u64, Groups>,
    /// A format for programs gets all the refreshes as one result.
    writer: Option<Box<dyn Encoder>>,
    notices: Vec<String>,
}

fn failed(error: ArrowError) -> Outcome {
    Outcome::failed(format!(".top: {error}"))
}

impl Sink for Top<'_> {
    fn begin(&mut self, rows: &Rows) -> Result<(), Outcome> {
        let schema = rows.schema();
        if let Some(name) = ["time", "event", "period"].into_iter().find(|name| schema.index_of(name).is_err()) {
            return Err(Outcome::failed(format!(
                ".top needs the columns time, event and period, and {name} is missing"
            )));
        }
        let fields = schema.fields().iter().filter(|field| !["time", "period"].contains(&field.name().as_str()));
        let (names, kinds) =
            fields.map(|field| (field.name().clone(), SortField::new(field.data_type().clone()))).unzip();
        self.keys = Some(Keys { names, converter: RowConverter::new(kinds).map_err(failed)? });
        (self.start, self.last_rows) = (monotonic_now(), Instant::now());
        messages::end_progress();
        Ok(())
    }

    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome> {
        self.add(batch).map_err(failed)?;
        self.refresh_until(self.latest.saturating_sub(DISORDER.as_nanos() as u64))
    }

    fn follows_the_clock(&self) -> bool {
        true
    }

    fn tick(&mut self) -> Result<(), Outcome> {
        if self.last_rows.elapsed() < IDLE {
            return Ok(());
        }
        self.refresh_until(monotonic_now().saturating_sub(IDLE.as_nanos() as u64))
    }
}

impl<'a> Top<'a> {
    fn new(request: &'a Request<'a>, output: &'a mut Output) -> Self {
        Self {
            request,
            output,
            keys: None,
            start: 0,
            latest: 0,
            last_rows: Instant::now(),
            has_late_samples: false,
            shown: 0,
            pending: BTreeMap::new(),
            writer: None,
            notices: Vec::new(),
        }
    }

    /// Shows the intervals that ended before this time.
    fn refresh_until(&mut self, time: u64) -> Result<(), Outcome> {
        while self.shown < self.interval_at(time) {
            self.refresh()?;
        }
        Ok(())
    }

    fn interval_at(&self, time: u64) -> u64 {
        time.saturating_sub(self.start) / self.request.every.as_nanos() as u64
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        let Some(Keys { names, converter }) = &self.keys else { return Ok(()) };
        let column = |name: &str| Ok::<_, ArrowError>(batch.column(batch.schema_ref().index_of(name)?).clone());
        let keys = converter.convert_columns(&names.iter().map(|name| column(name)).collect::<Result<Vec<_>, _>>()?)?;
        let (times, periods) = (integers(&column("time")?)?, integers(&column("period")?)?);
        let (events, now, arrival) = (texts(&column("event")?)?, monotonic_now(), Instant::now());
        for (((key, time), period), event) in keys.iter().zip(&times).zip(&periods).zip(&events) {
            let time = time.map_or(now, |time| (time as u64).min(now));
            let interval = self.interval_at(time);
            if interval < self.shown && !std::mem::replace(&mut self.has_late_samples, true) {
                messages::notice(LATE);
            }
            (self.latest, self.last_rows) = (self.latest.max(time), arrival);
            let groups = self.pending.entry(interval.max(self.shown)).or_default();
            let tally =
                groups.entry(key.owned()).or_insert_with(|| Tally { event: event.map(Into::into), ..Tally::default() });
            tally.samples += 1;
            tally.cost = tally.cost.saturating_add(period.unwrap_or(1));
        }
        Ok(())
    }

    /// The rows of one refresh, costliest first within each event.
    fn table(&self, groups: &Groups, is_in_place: bool) -> Result<RecordBatch, ArrowError> {
        let mut sorted: Vec<_> = groups.iter().collect();
        sorted.sort_by_key(|(key, tally)| (&tally.event, std::cmp::Reverse(tally.cost), *key));
        let most = if self.request.rows == 0 { usize::MAX } else { self.request.rows as usize };
        let (mut rows, mut percents) = (Vec::new(), Vec::new());
        for of_event in sorted.chunk_by(|a, b| a.1.event == b.1.event) {
            let whole: f64 = of_event.iter().map(|(_, tally)| tally.cost as f64).sum();
            for (key, tally) in of_event.iter().take(most) {
                rows.push((key.row(), *tally));
                percents.push((1e4 * tally.cost as f64 / whole).round() / 100.0);
            }
        }
        let numbers = |of: &dyn Fn(&Tally) -> i64| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|(_, tally)| of(tally))))
        };
        let mut columns = Vec::new();
        if !is_in_place {
            columns.push(("refresh", numbers(&|_| self.shown as i64)));
        }
        columns.push(("percent", Arc::new(Float64Array::from(percents))));
        columns.extend([("cost", numbers(&|tally| tally.cost)), ("samples", numbers(&|tally| tally.samples))]);
        if let Some(Keys { names, converter }) = &self.keys {
            columns.extend(names.iter().map(String::as_str).zip(converter.convert_rows(rows.iter().map(|row| row.0))?));
        }
        RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, column)| (name, column, true)))
    }

    /// Shows the next interval. After the last that was asked for, it cancels the query.
    fn refresh(&mut self) -> Result<(), Outcome> {
        let groups = self.pending.remove(&self.shown).unwrap_or_default();
        self.shown += 1;
        let in_place = self.output.look_in_place();
        let mut table = self.table(&groups, in_place.is_some()).map_err(failed)?;
        if let Some(screen) = in_place.and_then(|look| look.screen) {
            table = table.slice(0, table.num_rows().min(screen.rows));
        }
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => {
                let (look, units) =
                    (in_place.unwrap_or(self.output.look()), Units::from([("cost".into(), Unit::Periods)]));
                look.writer(table.schema_ref(), &units, &EventTotals::default()).map_err(Outcome::failed)?
            }
        };
        let mut bytes = Vec::new();
        writer.write(&table, &mut bytes)?;
        if self.output.format.is_for_programs() && in_place.is_none() {
            self.writer = Some(writer);
        } else {
            writer.finish(&mut bytes)?;
        }
        if in_place.is_some() {
            let samples: i64 = groups.values().map(|tally| tally.samples).sum();
            let heading = format!("#{}  {samples} samples  every {:?}  Ctrl-C stops", self.shown, self.request.every);
            self.notices.extend(messages::take_notices());
            self.output.redraw(&heading, &bytes, &self.notices)?;
        } else if self.output.is_page() {
            self.output.add_to_page(&String::from_utf8_lossy(&bytes))?;
        } else {
            self.output.write(&bytes)?;
        }
        if self.shown == self.request.count { Err(Outcome::Cancelled) } else { Ok(()) }
    }

    /// For when the query has ended by itself: shows what is left.
    fn drain(&mut self) -> Result<(), Outcome> {
        while !self.pending.is_empty() {
            self.refresh()?;
        }
        Ok(())
    }

    fn close(mut self) -> Result<(), Outcome> {
        let mut bytes = Vec::new();
        if let Some(writer) = &mut self.writer {
            writer.finish(&mut bytes)?;
        }
        Ok(self.output.write(&bytes)?)
    }
}

impl Shell {
    pub(super) fn top(&mut self, argument: &str) -> Result<(), Failed> {
        let request = parse(argument, &self.settings.parameters);
        let request = request.or_else(|message| self.fail(&format!(".top: {message}")))?;
        let is_in_place = self.output.look_in_place().is_some();
        let mut top = Top::new(&request, &mut self.output);
        messages::hold_notices(is_in_place);
        let ran = self.engine.run(request.query, &self.settings.parameters, &mut [&mut top]).and_then(|()| top.drain());
        messages::hold_notices(false);
        if is_in_place {
            messages::take_notices().iter().for_each(|notice| messages::say("notice", notice));
        }
        let is_complete = request.count > 0 && top.shown == request.count;
        let closed = match ran {
            // Ctrl-C is the usual way to stop.
            Err(Outcome::Cancelled) => {
                self.finished = !is_complete && !self.settings.interactive;
                top.close()
            }
            ran => ran.and_then(|()| top.close()),
        };
        self.settle(closed, request.query)
    }
}
