//! The shell: reads statements and dot-commands, runs them, and writes their results.

mod commands;
mod engine;
pub mod format;
pub mod messages;
pub mod repl;
pub mod reports;

use std::io::BufRead;

use engine::{Engine, Outcome};
use format::Format;
use perfql_sql::{Parameters, Piece, split_statements};
use reports::Script;

pub const STACK_SIZE: usize = 256 << 20;

pub struct Settings {
    pub format: Format,
    pub parameters: Parameters,
    pub may_run: bool,
    pub memory_limit: Option<usize>,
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
    engine: Engine,
    settings: Settings,
    /// `.quit` was given, or nobody reads the results any more.
    finished: bool,
    /// How many scripts are being read, one from another.
    depth: usize,
}

impl Shell {
    pub fn new(settings: Settings) -> Result<Self, String> {
        Ok(Self { engine: Engine::new(&settings)?, settings, finished: false, depth: 0 })
    }

    /// Runs a file or a report with its own defaults, up to the first failure.
    pub fn run_script(&mut self, script: &Script) -> Result<(), Failed> {
        if self.depth > 20 {
            return fail(&format!("{} reads itself", script.name));
        }
        let parameters = script.bind(&self.settings.parameters).or_else(|message| fail(&message))?;
        let outer = std::mem::replace(&mut self.settings.parameters, parameters);
        self.depth += 1;
        let result = self.run_lines(script.text.as_bytes(), Some(&script.name), OnFailure::Stop);
        self.depth -= 1;
        self.settings.parameters = outer;
        result
    }

    /// Runs each statement as soon as its last line has been read. The last needs no semicolon.
    pub fn run_lines(&mut self, input: impl BufRead, file: Option<&str>, on_failure: OnFailure) -> Result<(), Failed> {
        let (mut pending, mut first_line, mut result) = (String::new(), 1, Ok(()));
        let mut lines = input.lines().map(Some).chain([None]).enumerate();
        while let Some((index, line)) = lines.next().filter(|_| !self.finished) {
            let line = line.transpose().or_else(|error| fail(&format!("cannot read the statements: {error}")))?;
            let text = line.as_deref().unwrap_or_default().trim_start_matches('\u{feff}');
            let is_command = text.trim_start().starts_with('.') && split_statements(&pending).1.is_none();
            if pending.is_empty() {
                first_line = index + 1;
            }
            let mut outcomes = Vec::new();
            if is_command {
                pending.clear();
                outcomes.push(self.run_command(text));
            } else {
                pending.extend([text, "\n"]);
            }
            if !is_command && (text.contains(';') || line.is_none()) {
                let (whole, rest) = split_statements(&pending);
                let (last, rest) = if line.is_none() { (rest, None) } else { (None, rest) };
                for Piece { text, line } in whole.into_iter().chain(last) {
                    if self.finished || on_failure == OnFailure::Stop && outcomes.iter().any(Result::is_err) {
                        break;
                    }
                    outcomes.push(self.run_statement(text, file.map(|file| (file, first_line + line - 1))));
                }
                (pending, first_line) =
                    rest.map(|rest| (rest.text.to_owned(), first_line + rest.line - 1)).unwrap_or_default();
            }
            result = outcomes.into_iter().fold(result, Result::and);
            if on_failure == OnFailure::Stop && result.is_err() {
                break;
            }
        }
        result
    }

    fn run_statement(&mut self, text: &str, place: Option<(&str, usize)>) -> Result<(), Failed> {
        let place = place.map(|(file, line)| format!("{file}:{line}: ")).unwrap_or_default();
        match self.engine.run(text, &self.settings) {
            Outcome::Done => Ok(()),
            Outcome::Failed(message) => fail(&format!("{place}{message}")),
            Outcome::Cancelled => {
                self.finished = !self.settings.interactive;
                fail("cancelled")
            }
            Outcome::OutputClosed => {
                self.finished = true;
                Ok(())
            }
        }
    }
}

fn fail<T>(message: &str) -> Result<T, Failed> {
    messages::error(message);
    Err(Failed)
}
