//! Dot-commands.

use std::io;
use std::path::PathBuf;

use clap::ValueEnum;
use perfql_pictures::printable;
use perfql_sql::assist::did_you_mean;
use perfql_sql::{describe_function, expand_home, function_summaries};

use super::engine::Outcome;
use super::format::Format;
use super::style::wrapped;
use super::{Failed, Shell, live, reports};

pub const COMMANDS: [(&str, &str); 16] = [
    (".help [NAME]", "This list, or all about one function, report or command."),
    (".tables", "The tables and views that there are. _ holds the last result."),
    (".schema [NAME]", "The columns of every table, or of one table, quoted path or call."),
    (".mode [FORMAT]", "How results are written, as --format."),
    (".output [FILE]", "Writes results to a file; without one, to standard output again."),
    (".read FILE [NAME=VALUE ...]", "Runs a file of statements."),
    (".report [NAME] [NAME=VALUE ...]", "Runs a built-in report, or lists them."),
    (".set [NAME=VALUE]", "Binds $NAME, as --set; or lists the values."),
    (".plot [CHART] [KEY=VALUE ...] [QUERY]", "Draws the last result, or a query."),
    (".watch [INTERVAL] [count=N] [QUERY]", "Repeats a query, by default the last, every second until Ctrl-C."),
    (
        ".top [KEY=VALUE ...] QUERY",
        "Adds up streaming samples for each interval; the keys are interval, count and rows.",
    ),
    (".browse SAMPLES", "On a page: a flame graph that leads to callers, source and instructions."),
    (".timer on|off", "Says how long each statement took."),
    (".rows N", "How many rows a terminal shows: 1000."),
    (".pager on|off", "Whether a tall result goes through $PAGER, by default less."),
    (".quit", "Leaves the shell, as Ctrl-D does."),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().filter_map(|(usage, _)| usage.split(' ').next())
}

pub fn assignment(text: &str) -> Result<(String, String), String> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let parts = text.strip_prefix('$').unwrap_or(text).split_once('=').filter(|(name, _)| is_name(name));
    parts.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "write it as name=value".into())
}

/// A path may be quoted, and need not be.
fn path_of(text: &str) -> PathBuf {
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    expand_home(unquoted.unwrap_or(text))
}

impl Shell {
    pub(super) fn run_command(&mut self, line: &str) -> Result<(), Failed> {
        let line = line.trim_end_matches(';').trim_end();
        let (command, argument) =
            line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
        match (command.to_lowercase().as_str(), argument) {
            (".quit" | ".exit", _) => self.finished = true,
            (".help", name) => self.help(name)?,
            (".tables", _) => self.show(
                "SELECT table_name AS name, lower(table_type) AS kind FROM information_schema.tables \
                 WHERE table_schema <> 'information_schema' ORDER BY 1",
            )?,
            (".schema", "") => self.show(
                "SELECT table_name, column_name, data_type FROM information_schema.columns \
                 WHERE table_schema <> 'information_schema' ORDER BY table_name, ordinal_position",
            )?,
            (".schema", name) => match describe_function(name) {
                Some(text) if !self.engine.has_table(name) => self.print(&text)?,
                _ => self.show(&format!("DESCRIBE {name}"))?,
            },
            (".mode", "") => self.print(&format!("{}\n", self.output.format.name()))?,
            (".mode", name) => match Format::from_str(name, true) {
                Ok(format) => self.with_output(|output| output.set_format(format))?,
                Err(_) => self.fail(&format!("the formats are: {}", Format::names().join(", ")))?,
            },
            (".output", "" | "stdout") => self.with_output(super::Output::close)?,
            (".output", _) if !self.settings.may_run => self.fail(".output writes a file, which --no-run forbids")?,
            (".output", file) => {
                let redirected = self.output.redirect(&path_of(file), &Default::default());
                redirected.or_else(|error| self.fail(&format!("cannot write {file}: {error}")))?
            }
            (".set", "") => {
                let mut lines: Vec<String> = self.settings.parameters.iter().map(|(k, v)| format!("{k}={v}")).collect();
                lines.sort();
                self.print(&lines.iter().map(|line| format!("{}\n", printable(line))).collect::<String>())?
            }
            (".set", text) => {
                let spaced = |error| assignment(&text.replacen(' ', "=", 1).replacen("== ", "=", 1)).map_err(|_| error);
                let (name, value) =
                    assignment(text).or_else(spaced).or_else(|why| self.fail(&format!(".set: {why}")))?;
                self.settings.parameters.insert(name, value);
            }
            (".report", "") => self.print(&reports::listing())?,
            (".read", "") => self.fail(".read needs a file")?,
            (".read", _) => self.run_named(argument, |file| reports::from_file(&path_of(file)))?,
            (".report", _) => self.run_named(argument, reports::named)?,
            (".plot", _) => self.plot(argument)?,
            (".watch", _) => self.watch(argument)?,
            (".top", _) => self.top(argument)?,
            (".browse", _) => self.browse(argument)?,
            (".timer", _) => self.shows_time = self.switch(command, argument, self.shows_time)?,
            (".pager", _) => {
                let is_on = self.switch(command, argument, self.output.uses_pager)?;
                self.output.uses_pager = is_on && self.settings.interactive;
            }
            (".rows", number) => match number.parse() {
                Ok(rows) if rows > 0 => self.output.rows = rows,
                _ => self.fail(".rows needs a number, such as 40")?,
            },
            _ => {
                self.fail(&format!("unknown command {command}{}; .help lists them", did_you_mean(command, names())))?
            }
        }
        Ok(())
    }

    fn with_output(&mut self, act: impl FnOnce(&mut super::Output) -> io::Result<()>) -> Result<(), Failed> {
        let done = act(&mut self.output);
        self.settle(done.map_err(Outcome::from), "")
    }

    fn print(&mut self, text: &str) -> Result<(), Failed> {
        let width = self.output.screen().map_or(usize::MAX, |screen| screen.size.columns);
        self.with_output(|output| output.print(&text.lines().map(|line| hanging(line, width)).collect::<String>()))
    }

    fn switch(&mut self, command: &str, word: &str, now: bool) -> Result<bool, Failed> {
        match word.to_lowercase().as_str() {
            "on" => Ok(true),
            "off" => Ok(false),
            "" => Ok(!now),
            _ => self.fail(&format!("write {command} on, or {command} off")),
        }
    }

    /// `argument` is a script's name, and values that hold for it alone.
    fn run_named(&mut self, argument: &str, open: fn(&str) -> Result<reports::Script, String>) -> Result<(), Failed> {
        let words = shlex::split(argument).unwrap_or_default();
        let own = words.iter().skip(1).map(|word| assignment(word)).collect::<Result<Vec<_>, _>>();
        let (name, own) = match own {
            Ok(own) if !own.is_empty() && !path_of(argument).exists() => (words[0].as_str(), own),
            _ => (argument, Vec::new()),
        };
        let script = open(name).or_else(|message| self.fail(&message))?;
        let script = script.suited_to(self.settings.parameters.keys().chain(own.iter().map(|(name, _)| name)));
        // A session's own $command or $pid does not make a report leave its recording.
        let script = live::adapt(script, &own.iter().cloned().collect()).or_else(|message| self.fail(&message))?;
        script.note_unused(own.iter().map(|(name, _)| name));
        self.run_script(&script, self.settings.parameters.clone().into_iter().chain(own).collect())
    }

    fn help(&mut self, name: &str) -> Result<(), Failed> {
        let line = |(usage, meaning): (&str, &str)| format!("  {usage:<38}  {meaning}\n");
        let functions = function_summaries();
        if name.is_empty() {
            let functions: String = functions.iter().map(|(usage, meaning)| line((usage, meaning))).collect();
            return self.print(&format!("Commands\n{}\nFunctions\n{functions}", COMMANDS.map(line).concat()));
        }
        let mut command = names().zip(COMMANDS).filter(|(known, _)| known[1..] == *name.trim_start_matches('.'));
        let command = command.next().map(|(known, (usage, meaning))| match known {
            ".plot" => {
                let (charts, keys) = (perfql_pictures::Options::CHARTS, perfql_pictures::Options::KEYS);
                format!("{usage}\n  {meaning}\n\n  charts  {}\n  keys    {}\n", charts.join(", "), keys.join(", "))
            }
            _ => format!("{usage}\n  {meaning}\n"),
        });
        let report = reports::built_in(name).map(|script| format!(".report {}", script.summary(name)));
        let texts: Vec<String> = [command, describe_function(name), report].into_iter().flatten().collect();
        if texts.is_empty() {
            let known = functions.iter().filter_map(|(usage, _)| usage.split('(').next()).chain(reports::names());
            return self
                .fail(&format!("perfql has no function '{name}'{}; .help lists them", did_you_mean(name, known)));
        }
        self.print(&texts.join("\n"))
    }
}

/// Wraps a line of help under the start of its last column.
fn hanging(line: &str, width: usize) -> String {
    let indent = line.rfind("  ").map(|gap| gap + 2).filter(|indent| indent + 30 < width).unwrap_or(0);
    let lines = wrapped(&line[indent..], width.min(10_000) - indent, usize::MAX);
    format!("{}{}\n", &line[..indent], lines.join(&format!("\n{:indent$}", "")))
}
