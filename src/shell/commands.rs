//! Dot-commands.

use std::io::Write;

use clap::ValueEnum;
use perfql_sql::{describe_function, expand_home, function_summaries};

use super::format::Format;
use super::{Failed, Shell, fail, reports};

const COMMANDS: [(&str, &str); 7] = [
    (".help [NAME]", "This list, or all about one function."),
    (".tables", "The tables and views that have been created."),
    (".mode FORMAT", "How results are written, as --format."),
    (".set NAME=VALUE", "Binds $NAME, as --set."),
    (".read FILE", "Runs a file of statements."),
    (".report [NAME]", "Runs a built-in report, or lists them."),
    (".quit", "Leaves the shell, as Ctrl-D does."),
];

impl Shell {
    pub(super) fn run_command(&mut self, line: &str) -> Result<(), Failed> {
        let line = line.trim().trim_end_matches(';');
        let (command, argument) =
            line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
        let print = |text: String| std::io::stdout().write_all(text.as_bytes()).or(Ok(()));
        let refuse = |message: String| fail(&message);
        match (command.to_lowercase().as_str(), argument) {
            (".quit" | ".exit", _) => self.finished = true,
            (".help", "") => print(help())?,
            (".help", name) => match describe_function(name) {
                Some(text) => print(text)?,
                None => fail(&format!("perfql has no function '{name}'; .help lists them"))?,
            },
            (".tables", _) => self.run_statement(
                "SELECT table_name AS name, lower(table_type) AS kind FROM information_schema.tables \
                 WHERE table_schema <> 'information_schema' ORDER BY 1",
                None,
            )?,
            (".mode", name) => match Format::from_str(name, true) {
                Ok(format) => self.settings.format = format,
                Err(_) => fail(&format!("the formats are: {}", Format::names()))?,
            },
            (".set", text) => match crate::assignment(text) {
                Ok((name, value)) => drop(self.settings.parameters.insert(name, value)),
                Err(message) => fail(&format!(".set: {message}"))?,
            },
            (".read", file) => self.run_script(&reports::from_file(&expand_home(file)).or_else(refuse)?)?,
            (".report", "") => print(reports::listing())?,
            (".report", name) => self.run_script(&reports::built_in(name).or_else(refuse)?)?,
            _ => fail(&format!("unknown command {command}; .help lists them"))?,
        }
        Ok(())
    }
}

fn help() -> String {
    let line = |(usage, meaning): (&str, &str)| format!("  {usage:<30}  {meaning}\n");
    let functions: String = function_summaries().iter().map(|(usage, meaning)| line((usage, meaning))).collect();
    format!("Commands\n{}\nFunctions\n{functions}", COMMANDS.map(line).concat())
}
