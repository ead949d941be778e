//! `.plot`, and the charts of a page.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use perfql_pictures::Options;
use perfql_sql::starts_query;

use super::engine::Outcome;
use super::last_result::{Keeper, LastResult};
use super::{Failed, Shell, messages};

/// A comment that begins so, above a query, gives the options of its chart.
pub const DIRECTIVE: &str = "plot:";
const WIDTH_OFF_SCREEN: usize = 100;
const MOST_COLUMNS: usize = 160;
const MOST_LINES: usize = 24;

/// Reads `[CHART] [KEY=VALUE ...]`, and gives the query that may follow.
fn parse<'a>(mut text: &'a str, options: &mut Options) -> Result<&'a str, String> {
    loop {
        text = text.trim_start();
        let (key, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        if key.is_empty() || starts_query(key) {
            return Ok(text);
        }
        let (key, (value, rest)) = match rest.strip_prefix('=') {
            None => ("chart", (key, rest)),
            Some(rest) => match rest.chars().next().filter(|c| matches!(c, '\'' | '"')) {
                Some(quote) => {
                    (key, rest[1..].split_once(quote).ok_or(format!("the quote after {key}= is not closed"))?)
                }
                None => (key, rest.split_once(char::is_whitespace).unwrap_or((rest, ""))),
            },
        };
        options.set(key, value).map_err(|error| error.to_string())?;
        text = rest;
    }
}

/// The rows in one batch. `options` learns their units.
fn whole(result: Option<LastResult>, options: &mut Options) -> Result<RecordBatch, String> {
    let result = result.ok_or("there is no result to draw yet; run a query, or write one after .plot")?;
    options.set_units(result.units);
    let batches =
        result.batches.ok_or("the result is too large to draw here; aggregate it, or COPY it to a picture")?;
    concat_batches(&result.schema, &batches).map_err(|error| error.to_string())
}

impl Shell {
    pub(super) fn plot(&mut self, argument: &str) -> Result<(), Failed> {
        let wanted = if argument.is_empty() { self.last_chart.clone().unwrap_or_default() } else { argument.into() };
        let mut options = Options::default();
        let query = parse(&wanted, &mut options).or_else(|message| self.fail(&format!(".plot: {message}")))?;
        let screen = self.output.screen();
        if self.output.format.is_for_programs() && screen.is_none() {
            messages::say("notice", "a chart is left out, since this format holds only rows");
            return if query.is_empty() { Ok(()) } else { self.show(query) };
        }
        let result = if query.is_empty() {
            self.output.page.offered_chart = None;
            self.engine.last_result()
        } else {
            let mut keeper = Keeper::new(true, self.settings.memory_limit);
            let ran = self.engine.run(query, &self.settings.parameters, &mut [&mut keeper]);
            self.settle(ran, query)?;
            keeper.into_result()
        };
        let (width, height) = screen.map_or((WIDTH_OFF_SCREEN, MOST_LINES), |screen| {
            (screen.size.columns.min(MOST_COLUMNS), screen.size.lines.saturating_sub(3).clamp(8, MOST_LINES))
        });
        let (is_page, rows) = (self.output.is_page(), whole(result, &mut options));
        let draw = |rows: RecordBatch| match is_page {
            true => perfql_pictures::html_fragment(&rows, &options),
            false => perfql_pictures::terminal(&rows, &options, width, height, screen.is_some_and(|s| s.palette.0)),
        };
        let drawn = rows.and_then(|rows| draw(rows).map_err(|error| error.to_string()));
        let drawn = drawn.or_else(|message| self.fail(&format!(".plot: {message}")))?;
        let written = match self.output.format {
            _ if is_page => {
                self.output.page.collect_notices();
                self.output.add_to_page(&drawn)
            }
            super::format::Format::Markdown => self
                .output
                .write(drawn.lines().map(|line| format!("    {line}\n")).chain(["\n".into()]).collect::<String>()),
            _ => self.output.write(&drawn),
        };
        self.settle(written.map_err(Outcome::from), "")
    }

    /// The chart that goes with the last result, if it asks for one or suits one.
    pub(super) fn chart_for_page(&mut self) -> Result<(), Failed> {
        let mut options = Options::default();
        let asked = self.last_chart.clone();
        if let Some(asked) = asked.as_deref().filter(|asked| asked.trim() != "none") {
            parse(asked, &mut options).or_else(|message| self.fail(&format!("{DIRECTIVE} {message}")))?;
        } else if asked.is_some() {
            return Ok(());
        }
        let rows = whole(self.engine.last_result(), &mut options).ok().filter(|rows| rows.num_rows() > 0);
        let Some(rows) = rows.filter(|rows| asked.is_some() || perfql_pictures::suits_a_chart(rows)) else {
            return Ok(());
        };
        match perfql_pictures::html_fragment(&rows, &options) {
            Ok(chart) => self.output.page.offered_chart = Some(chart),
            Err(error) if asked.is_some() => messages::say("notice", &format!("a chart is left out: {error}")),
            Err(_) => {}
        }
        Ok(())
    }
}
