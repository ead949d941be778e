//! The `perfql` command.

mod shell;

use std::ffi::OsStr;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{CommandFactory, Parser, Subcommand};
use perfql::{Parameters, Session, cluster};
use shell::commands::assignment;
use shell::format::Format;
use shell::output::Output;
use shell::{Failed, OnFailure, Settings, Shell, live, program, reports};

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

    /// Writes CSV text as it is, even where a spreadsheet would run it as a formula
    #[arg(long, global = true)]
    no_formula_guard: bool,

    /// Refuses to launch or attach to programs, or to write files
    #[arg(long, global = true)]
    no_run: bool,

    /// Allows fetching binaries and debug files from the servers in DEBUGINFOD_URLS
    #[arg(long, global = true)]
    debuginfod: bool,

    /// Memory for sorts, joins and grouping, such as 2G
    #[arg(long, global = true, value_name = "SIZE", value_parser = byte_count)]
    memory_limit: Option<usize>,

    #[command(flatten)]
    cluster: cluster::ClusterOptions,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Runs a report; without NAME, lists the built-in ones
    Report {
        /// A built-in report, or a file
        #[arg(value_parser = ReportName)]
        name: Option<String>,
        /// Prints its SQL instead, to read or to adapt
        #[arg(long, requires = "name")]
        sql: bool,
        /// The program to run, and its arguments
        #[arg(last = true, requires = "name", value_name = "PROGRAM")]
        program: Vec<String>,
    },
    /// Prints the script that makes a shell complete perfql's arguments
    Completions { shell: clap_complete::Shell },
    /// Prints the header that defines labels, such as PERF_LABEL, to copy into a project
    Header {
        #[arg(ignore_case = true)]
        language: shell::headers::Language,
    },
    /// Prints the manual page, for `man -l -`
    Man,
    /// Prints the reference of all SQL functions, as Markdown
    Reference,
    /// Serves the recordings under a folder to `perfql --workers`
    Worker(cluster::WorkerOptions),
}

const EXAMPLE: &str = "Examples:
  perfql report overview -- ./a.out 1000
  perfql -c \"SELECT name, median(cycles / operations) FROM benchmark('a.out:fizz_buzz', mode => 'latency') GROUP BY ALL\"

Exit status: 0 done, 1 a statement failed, 2 bad usage.";

const BAD_USAGE: u8 = 2;

/// Any text, since it may be a file; shell completion offers the built-in names.
#[derive(Clone)]
struct ReportName;

impl TypedValueParser for ReportName {
    type Value = String;

    fn parse_ref(&self, cli: &clap::Command, arg: Option<&clap::Arg>, text: &OsStr) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(cli, arg, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(reports::names().map(PossibleValue::new)))
    }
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
    perfql_linux::wait::keep_ended_children();
    // Planning recurses over the statement, which can be deep.
    let thread = std::thread::Builder::new().stack_size(Session::STACK_SIZE).spawn(|| run(cli));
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
    if cli.debuginfod {
        perfql_sql::allow_debuginfod()?;
    }
    let mut parameters: Parameters = cli.parameters.into_iter().collect();
    let script = match (&cli.action, &cli.file) {
        (Some(_), _) if cli.file.is_some() || !cli.command.is_empty() => {
            return Err("give only one of -c, a file and a subcommand".into());
        }
        (Some(Action::Worker(worker)), _) => return cluster::serve(worker, &cli.cluster, cli.memory_limit).map(Ok),
        (Some(Action::Reference), _) => return Ok(print(perfql_sql::reference_page())),
        (Some(Action::Completions { shell }), _) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "perfql", &mut script);
            return Ok(print(String::from_utf8_lossy(&script).into()));
        }
        (Some(Action::Header { language }), _) => return Ok(print(language.header().into())),
        (Some(Action::Man), _) => return Ok(print(shell::manual::page(Cli::command()))),
        (Some(Action::Report { name: None, .. }), _) => return Ok(print(reports::listing())),
        (Some(Action::Report { name: Some(name), sql, program }), _) => {
            let script = reports::named(name)?;
            if !program.is_empty() {
                program::bind(program, &script, &mut parameters)?;
            }
            let script = live::adapt(script.suited_to(parameters.keys()), &parameters)?;
            shell::messages::say_notices_once();
            if *sql {
                return Ok(print(script.text));
            }
            Some(script)
        }
        (None, Some(file)) => Some(live::adapt(reports::from_file(file)?, &parameters)?),
        (None, None) => None,
    };
    let interactive = script.is_none() && cli.command.is_empty() && std::io::stdin().is_terminal();
    if script.is_some() || !cli.command.is_empty() {
        perfql_linux::heap::grow_in_large_steps();
    }
    let settings = Settings {
        parameters: parameters.clone(),
        may_run: !cli.no_run,
        memory_limit: cli.memory_limit,
        cluster: cli.cluster,
        interactive,
    };
    let mut shell = Shell::new(settings, Output::new(cli.format, !cli.no_formula_guard, interactive))?;
    let ran = match script {
        Some(script) => {
            script.note_unused(parameters.keys());
            shell.run_script(&script, parameters)
        }
        None if interactive => shell::repl::run(&mut shell),
        None if cli.command.is_empty() => {
            shell.run_stream(std::io::BufReader::new(std::io::stdin()), OnFailure::Continue)
        }
        None => shell.run_texts(&cli.command),
    };
    Ok(shell.close().and(ran))
}
