//! The shell: reads statements and dot-commands, runs them, and writes their results.

mod browse;
pub mod commands;
mod editor;
mod engine;
pub mod format;
pub mod headers;
mod last_result;
pub mod live;
pub mod manual;
pub mod messages;
pub mod output;
mod output_file;
mod page;
mod plot;
pub mod program;
mod reader;
mod redraw;
pub mod repl;
pub mod reports;
mod style;
mod top;
mod watch;

use std::io::BufRead;
use std::rc::Rc;
use std::time::Instant;

use engine::{Engine, Outcome, Sink};
use last_result::Keeper;
use output::Output;
use perfql::Parameters;
use perfql_sql::assist::{Kind, lexemes};
use perfql_sql::{check_length, error_message};
use reader::{Entry, Reader};
use reports::Script;

/// A comment that begins so says when a person is not shown the result below it: `if empty`, or `on a page`.
const OMIT: &str = "omit:";

pub struct Settings {
    pub parameters: Parameters,
    pub may_run: bool,
    pub memory_limit: Option<usize>,
    pub cluster: perfql::ClusterOptions,
    pub interactive: bool,
}

/// A statement failed, and the user has been told why.
#[derive(Debug)]
pub struct Failed;

#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    Stop,
    Continue,
}

pub struct Shell {
    engine: Rc<Engine>,
    settings: Settings,
    output: Output,
    /// Off where nothing will ask for `_`, so that a long result streams in constant memory.
    keeps_results: bool,
    last_query: Option<String>,
    /// What the `plot:` comment above that query asked for.
    last_chart: Option<String>,
    shows_time: bool,
    /// `.quit` was given, or nobody reads the results any more.
    finished: bool,
    /// The scripts that are being read, one from another, and the line that each has reached.
    scripts: Vec<(String, usize)>,
}

impl Shell {
    pub fn new(settings: Settings, output: Output) -> Result<Self, String> {
        let engine = Rc::new(Engine::new(&settings)?);
        let (last_query, last_chart, scripts) = Default::default();
        let (keeps_results, shows_time, finished) = Default::default();
        Ok(Self { engine, settings, output, keeps_results, last_query, last_chart, shows_time, finished, scripts })
    }

    /// Ends the output, which for a page is more than a flush.
    pub fn close(mut self) -> Result<(), Failed> {
        let closed = self.output.close();
        self.settle(closed.map_err(Outcome::from), "")
    }

    /// Runs a file or a report with its own defaults, up to the first failure.
    pub fn run_script(&mut self, script: &Script, given: Parameters) -> Result<(), Failed> {
        if self.scripts.len() > 20 {
            return self.fail(&format!("{} reads itself", script.name));
        }
        let parameters = script.bind(given, self.output.is_for_people()).or_else(|message| self.fail(&message))?;
        self.output.page.describe(script, &parameters);
        let outer = std::mem::replace(&mut self.settings.parameters, parameters);
        self.scripts.push((script.name.clone(), 1));
        let outer_ctrl_c = self.engine.end_run_at_ctrl_c(live::may_end_early(script));
        let result = self.run_texts(&[&script.text]);
        self.engine.end_run_at_ctrl_c(outer_ctrl_c);
        self.scripts.pop();
        self.settings.parameters = outer;
        result
    }

    /// Runs each text up to the first failure.
    pub fn run_texts(&mut self, texts: &[impl AsRef<str>]) -> Result<(), Failed> {
        let looks_back = |text: &str| {
            let names_it = || lexemes(text).iter().any(|word| word.kind == Kind::Name && word.value() == "_");
            text.contains('_') && names_it() || text.lines().any(|line| line.trim_start().starts_with('.'))
        };
        self.keeps_results |= texts.iter().any(|text| looks_back(text.as_ref()));
        texts.iter().try_for_each(|text| self.run_lines(text.as_ref().as_bytes(), OnFailure::Stop))
    }

    /// Runs statements as they arrive.
    pub fn run_stream(&mut self, input: impl BufRead, on_failure: OnFailure) -> Result<(), Failed> {
        self.keeps_results = true;
        self.run_lines(input, on_failure)
    }

    fn run_lines(&mut self, mut input: impl BufRead, on_failure: OnFailure) -> Result<(), Failed> {
        let (mut reader, mut result) = (Reader::default(), Ok(()));
        let mut lines = std::iter::from_fn(|| reader::next_line(&mut input)).map(Some).chain([None]);
        while !self.finished
            && let Some(line) = lines.next()
        {
            let line = line.transpose().or_else(|error| self.fail(&format!("cannot read the statements: {error}")))?;
            for entry in line.map(|line| reader.push(&line)).unwrap_or_else(|| reader.finish()) {
                result = self.run_entry(&entry).and(result);
                if self.finished || on_failure == OnFailure::Stop && result.is_err() {
                    return result;
                }
            }
            check_length(reader.pending()).or_else(|error| self.fail(&error_message(&error)))?;
        }
        result
    }

    fn run_entry(&mut self, entry: &Entry) -> Result<(), Failed> {
        if let Some((_, line)) = self.scripts.last_mut() {
            *line = entry.line;
        }
        if self.output.is_page() && entry.directive(OMIT) == Some("on a page") {
            return Ok(());
        }
        self.output.page.introduce(entry, &self.settings.parameters);
        if entry.is_command { self.run_command(&entry.text) } else { self.run_statement(entry) }?;
        let kept = self.output.note_success(self.settings.interactive);
        self.settle(kept.map_err(Outcome::from), "")
    }

    fn run_statement(&mut self, entry: &Entry) -> Result<(), Failed> {
        let started = Instant::now();
        let mut keeper = Keeper::new(self.keeps_results || self.output.is_page(), self.settings.memory_limit);
        let caption = if self.scripts.is_empty() { String::new() } else { self.output.page.prose(entry) };
        let mut printer = self.output.printer();
        (printer.caption, printer.omits_empty) = (caption, entry.directive(OMIT) == Some("if empty"));
        let ran = self.engine.run(&entry.text, &self.settings.parameters, &mut [&mut printer, &mut keeper]);
        let elapsed = started.elapsed();
        let ran = ran.and_then(|()| printer.finish());
        let result = self.settle(ran, &entry.text).and_then(|()| self.after_statement(entry, keeper));
        if self.shows_time {
            messages::say("time", &format!("{:.3} s", elapsed.as_secs_f64()));
        }
        result
    }

    fn after_statement(&mut self, entry: &Entry, keeper: Keeper) -> Result<(), Failed> {
        // A look at the columns or the plan should not cost the user a measurement.
        let first_word = entry.text.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_uppercase();
        let is_about_data = !["DESCRIBE", "DESC", "EXPLAIN", "SHOW"].contains(&first_word.as_str());
        let Some(result) = keeper.into_result().filter(|_| is_about_data) else {
            if self.output.is_page() && first_word == "CREATE" {
                self.output.page.note_definition(&entry.text, &self.settings.parameters);
            }
            return Ok(());
        };
        self.engine.remember(result);
        self.last_query = Some(entry.text.clone());
        self.last_chart = entry.directive(plot::DIRECTIVE).map(Into::into);
        if self.output.is_page() { self.chart_for_page() } else { Ok(()) }
    }

    /// Runs a statement of the shell's own, whose result does not become `_`.
    fn show(&mut self, statement: &str) -> Result<(), Failed> {
        let mut printer = self.output.printer();
        let ran = self.engine.run(statement, &self.settings.parameters, &mut [&mut printer as &mut dyn Sink]);
        let ran = ran.and_then(|()| printer.finish());
        self.settle(ran, statement)
    }

    /// Tells the user how a statement ended.
    fn settle(&mut self, ran: Result<(), Outcome>, statement: &str) -> Result<(), Failed> {
        match ran {
            Ok(()) => Ok(()),
            Err(Outcome::Failed { message, place: Some(place) }) => {
                let lines_above = statement[..place.start].matches('\n').count();
                let first_line = self.scripts.last().map_or(1, |(_, line)| *line);
                self.scripts.last_mut().into_iter().for_each(|(_, line)| *line += lines_above);
                let failed = self.fail(&message);
                messages::point_at(statement, place, first_line + lines_above);
                failed
            }
            Err(Outcome::Failed { message, place: None }) => self.fail(&message),
            Err(Outcome::Cancelled) => {
                self.finished = !self.settings.interactive;
                self.fail("cancelled")
            }
            Err(Outcome::OutputClosed) => {
                self.finished = true;
                Ok(())
            }
        }
    }

    fn fail<T>(&mut self, message: &str) -> Result<T, Failed> {
        let place = self.scripts.last().map(|(file, line)| format!("{file}:{line}: ")).unwrap_or_default();
        let message = format!("{place}{message}");
        messages::error(&message);
        self.output.note_failure(&message);
        Err(Failed)
    }
}
