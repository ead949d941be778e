//! `.watch`: one query again and again, each result in the place of the last.

use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use perfql::Rows;
use perfql_sql::parse_duration;

use super::engine::{Outcome, Sink};
use super::format::{Encoder, Look};
use super::last_result::Keeper;
use super::{Failed, Shell, messages};

const LONGEST: Duration = Duration::from_hours(24);

struct Watch<'a> {
    every: Duration,
    count: u64,
    query: &'a str,
}

/// Reads `[INTERVAL] [count=N] [QUERY]`.
fn parse(mut text: &str) -> Result<Watch<'_>, String> {
    let (mut every, mut count) = (Duration::from_secs(1), u64::MAX);
    loop {
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if let Some(number) = word.strip_prefix("count=") {
            count = number.parse().map_err(|_| format!("count must be a whole number, not {number}"))?;
        } else if word.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            let interval = parse_duration(word).or_else(|| parse_duration(&format!("{word}s")));
            every = interval
                .filter(|interval| *interval <= LONGEST)
                .ok_or_else(|| format!("the interval must be a duration such as 500ms or 2s, not {word}"))?;
        } else {
            return Ok(Watch { every, count, query: text });
        }
        text = rest.trim_start();
    }
}

/// A result as the text of one screen.
struct Frame {
    look: Look,
    writer: Option<Box<dyn Encoder>>,
    text: Vec<u8>,
}

impl Sink for Frame {
    fn begin(&mut self, rows: &Rows) -> Result<(), Outcome> {
        self.writer =
            Some(self.look.writer(rows.schema(), rows.units(), rows.event_totals()).map_err(Outcome::failed)?);
        Ok(())
    }

    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome> {
        Ok(self.writer.iter_mut().try_for_each(|writer| writer.write(batch, &mut self.text))?)
    }
}

impl Shell {
    pub(super) fn watch(&mut self, argument: &str) -> Result<(), Failed> {
        let Watch { every, count, query } =
            parse(argument).or_else(|message| self.fail(&format!(".watch: {message}")))?;
        let Some(query) = Some(query.to_owned()).filter(|query| !query.is_empty()).or(self.last_query.clone()) else {
            return self.fail(".watch repeats the last query, or one that follows it; there is neither");
        };
        self.engine.forget_interrupts();
        let mut next = Instant::now();
        let ran = (0..count).try_for_each(|round| {
            self.engine.pause(next.saturating_duration_since(Instant::now()))?;
            next = Instant::now() + every;
            let mut keeper = Keeper::new(true, self.settings.memory_limit);
            match self.output.look_in_place() {
                Some(look) => self.redraw(&query, look, round, &mut keeper)?,
                None => {
                    let mut printer = self.output.printer();
                    self.engine.run(&query, &self.settings.parameters, &mut [&mut printer, &mut keeper])?;
                    printer.finish()?;
                }
            }
            keeper.into_result().into_iter().for_each(|result| self.engine.remember(result));
            Ok(())
        });
        match ran {
            // Ctrl-C is the usual way to stop.
            Err(Outcome::Cancelled) => self.finished = !self.settings.interactive,
            ran => self.settle(ran, &query)?,
        }
        self.last_query = Some(query);
        Ok(())
    }

    fn redraw(&mut self, query: &str, look: Look, round: u64, keeper: &mut Keeper) -> Result<(), Outcome> {
        let mut frame = Frame { look, writer: None, text: Vec::new() };
        messages::hold_notices(true);
        let ran = self.engine.run(query, &self.settings.parameters, &mut [&mut frame, keeper]);
        messages::hold_notices(false);
        ran?;
        frame.writer.iter_mut().try_for_each(|writer| writer.finish(&mut frame.text))?;
        let heading =
            format!("#{}  Ctrl-C stops  {}", round + 1, query.split_whitespace().collect::<Vec<_>>().join(" "));
        Ok(self.output.redraw(&heading, &frame.text, &messages::take_notices())?)
    }
}
