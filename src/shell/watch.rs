//! `.watch`: one query again and again, each result in the place of the last.

use std::io;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use perfql::Units;
use perfql_pictures::fitted;
use perfql_sql::parse_duration;

use super::engine::{Outcome, Sink};
use super::format::{Encoder, Look, Screen};
use super::last_result::Keeper;
use super::style::{Color, moves_cursor};
use super::{Failed, Shell, messages};

/// The heading, the table's rules and its notes.
const LINES_BESIDES_ROWS: usize = 9;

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
    fn begin(&mut self, schema: &SchemaRef, units: &Units) -> Result<(), Outcome> {
        self.writer = Some(self.look.writer(schema, units).map_err(Outcome::failed)?);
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
            match self.output.screen().filter(|_| moves_cursor(&io::stdout())) {
                Some(screen) => self.redraw(&query, screen, round, &mut keeper)?,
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

    fn redraw(&mut self, query: &str, screen: Screen, round: u64, keeper: &mut Keeper) -> Result<(), Outcome> {
        let rows = screen.size.lines.saturating_sub(LINES_BESIDES_ROWS).clamp(1, screen.rows);
        let look = Look { screen: Some(Screen { rows, may_wrap: false, ..screen }), ..self.output.look() };
        let mut frame = Frame { look, writer: None, text: Vec::new() };
        messages::hold_notices(true);
        let ran = self.engine.run(query, &self.settings.parameters, &mut [&mut frame, keeper]);
        messages::hold_notices(false);
        ran?;
        frame.writer.iter_mut().try_for_each(|writer| writer.finish(&mut frame.text))?;

        let aside = |text: String| screen.palette.paint(Color::Faint, &fitted(&text, screen.size.columns));
        let heading =
            format!("#{}  Ctrl-C stops  {}", round + 1, query.split_whitespace().collect::<Vec<_>>().join(" "));
        let mut lines = vec![aside(heading)];
        lines.extend(String::from_utf8_lossy(&frame.text).lines().map(Into::into));
        lines.extend(messages::take_notices().iter().map(|notice| aside(format!("notice: {notice}"))));
        lines.truncate(screen.size.lines.saturating_sub(1));
        // Each line is erased as it is replaced, which does not flicker as clearing the screen does.
        let body: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
        Ok(self.output.write(&format!("\x1b[H{body}\x1b[J"))?)
    }
}
