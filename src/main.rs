//! The `perfql` command.

mod shell;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shell::format::Format;
use shell::{Failed, OnFailure, Settings, Shell, reports};

/// SQL over performance data.
///
/// With no statements, it starts a shell; with piped input, it runs that.
#[derive(Parser)]
#[command(version, after_help = EXAMPLE)]
struct Cli {
    /// A file of statements
    #[arg(value_name = "FILE.sql", conflicts_with = "command")]
    file: Option<PathBuf>,

    /// Statements to run
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,

    /// Binds $NAME as a value, never as SQL text
    #[arg(long = "set", global = true, value_name = "NAME=VALUE", value_parser = assignment)]
    parameters: Vec<(String, String)>,

    /// How results are written
    #[arg(long, global = true, value_enum, default_value_t, ignore_case = true)]
    format: Format,

    /// Refuses to launch or attach to programs, or to write files
    #[arg(long, global = true)]
    no_run: bool,

    /// Memory for sorts, joins and grouping, such as 2G
    #[arg(long, global = true, value_name = "SIZE", value_parser = byte_count)]
    memory_limit: Option<usize>,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Runs a built-in report; without NAME, lists them
    Report { name: Option<String> },
    /// Prints the reference of all SQL functions, as Markdown
    Reference,
}

const EXAMPLE: &str = "Example:
  perfql -c \"SELECT name, median(cycles / operations) FROM benchmark('a.out:fizz_buzz', mode => 'latency') GROUP BY ALL\"

Exit status: 0 done, 1 a statement failed, 2 bad usage.";

const BAD_USAGE: u8 = 2;

fn assignment(text: &str) -> Result<(String, String), String> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let parts = text.strip_prefix('$').unwrap_or(text).split_once('=').filter(|(name, _)| is_name(name));
    parts.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "write it as name=value".into())
}

fn byte_count(text: &str) -> Result<usize, String> {
    let upper = text.to_uppercase();
    let unit_at = upper.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(upper.len());
    let power = ["", "K", "M", "G", "T"].iter().position(|unit| *unit == upper[unit_at..].trim_end_matches(['I', 'B']));
    match (upper[..unit_at].trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * 1024f64.powi(power as i32)) as usize),
        _ => Err("write a size such as 512M or 2G".into()),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    // Planning recurses over the statement, which can be deep.
    let thread = std::thread::Builder::new().stack_size(shell::STACK_SIZE).spawn(|| run(cli));
    match thread.map(|thread| thread.join()) {
        Ok(Ok(Ok(Ok(())))) => ExitCode::SUCCESS,
        Ok(Ok(Ok(Err(Failed))) | Err(_)) => ExitCode::FAILURE,
        Ok(Ok(Err(misuse))) => {
            shell::messages::error(&misuse);
            ExitCode::from(BAD_USAGE)
        }
        Err(error) => {
            shell::messages::error(&format!("cannot start a thread: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// The outer error is bad usage.
fn run(cli: Cli) -> Result<Result<(), Failed>, String> {
    let print = |text: String| std::io::stdout().write_all(text.as_bytes()).or(Ok(()));
    let script = match (&cli.action, &cli.file) {
        (Some(_), _) if cli.file.is_some() || !cli.command.is_empty() => {
            return Err("give only one of -c, a file and a subcommand".into());
        }
        (Some(Action::Reference), _) => return Ok(print(perfql_sql::reference_page())),
        (Some(Action::Report { name: None }), _) => return Ok(print(reports::listing())),
        (Some(Action::Report { name: Some(name) }), _) => Some(reports::built_in(name)?),
        (None, Some(file)) => Some(reports::from_file(file)?),
        (None, None) => None,
    };
    let interactive = script.is_none() && cli.command.is_empty() && std::io::stdin().is_terminal();
    let settings = Settings {
        format: cli.format,
        parameters: cli.parameters.into_iter().collect(),
        may_run: !cli.no_run,
        memory_limit: cli.memory_limit,
        interactive,
    };
    let mut shell = Shell::new(settings)?;
    Ok(match script {
        Some(script) => shell.run_script(&script),
        None if interactive => shell::repl::run(&mut shell),
        None if cli.command.is_empty() => {
            shell.run_lines(std::io::BufReader::new(std::io::stdin()), None, OnFailure::Continue)
        }
        None => cli.command.iter().try_for_each(|text| shell.run_lines(text.as_bytes(), None, OnFailure::Stop)),
    })
}
