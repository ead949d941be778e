//! The program that makes a target's real calls, and what is said when it does not make them.

use perfql_base::{Error, Job, Result, fail, refuse};
use perfql_binary::{FileKind, SymbolKind};
use perfql_calls::stopwatch::{Ending, Outcome, Place, Stopwatch};
use perfql_code::target::Code;
use perfql_linux::launch::{Exit, Program};

use crate::Request;
use crate::target::{Form, Target};

pub struct Caller<'a> {
    pub target: &'a Target,
    pub program: Program,
    pub stopwatch: Stopwatch<'a>,
}

impl<'a> Caller<'a> {
    /// One for each target. It creates the programs' output files.
    pub fn for_all(targets: &'a [Target], request: &'a Request, job: &'a Job) -> Result<Vec<Self>> {
        let stopwatch = |target: &'a Target| {
            let name = &target.name;
            let (binary, place) = match &target.code.code {
                Code::Snippet(_) => fail!("no program calls a snippet, so it takes no call; give it data"),
                _ if matches!(target.forms[0], Form::Main) => {
                    fail!("main of a stripped program takes no call; without one it is timed as it is")
                }
                Code::Function(binary, symbol) if symbol.kind == SymbolKind::IndirectFunction => {
                    (binary, Place::IndirectFunction(symbol.address))
                }
                Code::Function(binary, symbol) => (binary, Place::Function(symbol.address)),
                Code::Region(binary, region) => (binary, Place::Region(region.clone())),
            };
            if binary.loadable_path() != binary.path {
                fail!(
                    "{name} is in an object, an archive or an assembly file, which no program runs; name it in the linked program"
                );
            } else if request.commands.is_none() && binary.elf.kind != FileKind::Executable {
                fail!("{name} is in a library; give a program that calls it, with command => './program arguments'");
            }
            Stopwatch::new(name, binary, place, &request.events, request.fallback, job)
        };
        let stopwatches = targets.iter().map(stopwatch).collect::<Result<Vec<_>>>()?;
        let programs = match &request.commands {
            Some(commands) => request.launch.commands(commands)?,
            None => {
                // With arguments, even none, a command is a path and is not split into words.
                let mut launch = request.launch.clone();
                launch.args.get_or_insert_default();
                launch.commands(
                    &targets
                        .iter()
                        .flat_map(|target| target.code.binary())
                        .map(|binary| binary.path_text())
                        .collect::<Vec<_>>(),
                )?
            }
        };
        let callers = targets.iter().zip(programs.into_iter().cycle()).zip(stopwatches);
        Ok(callers.map(|((target, program), stopwatch)| Self { target, program, stopwatch }).collect())
    }

    /// The `inputs` column. It leaves out the program's name, which differs between two builds.
    pub fn describe(&self, calls: &str) -> String {
        let arguments: Vec<String> =
            self.program.args[1..].iter().map(|argument| argument.to_string_lossy().into_owned()).collect();
        let mut text = calls.to_owned();
        if !arguments.is_empty() {
            text += &format!(
                ", with the arguments {}",
                shlex::try_join(arguments.iter().map(String::as_str)).unwrap_or_default()
            );
        }
        if let Some(stdin) = &self.program.stdin {
            text += &format!(", reading {}", stdin.display());
        }
        text
    }

    fn command(&self) -> String {
        self.program.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Fails for a program that crashed, and says so if it did not end well.
    pub fn check_ending(&self, outcome: &Outcome, job: &Job) -> Result<()> {
        let command = self.command();
        match outcome.ending {
            Ending::Exited(Exit::Code(0)) | Ending::Stopped => {}
            Ending::Exited(exit @ Exit::Signal(_)) => {
                return Err(Error::Program(format!("{command} {exit}; stderr => 'inherit' shows what it says")));
            }
            Ending::Exited(exit) => job.notice(format!("{command} {exit}; the rows hold its calls up to then")),
            Ending::TimedOut => {
                job.notice(format!("{command} was killed at its timeout; the rows hold its calls up to then"))
            }
        }
        Ok(())
    }

    /// The refusal for a call that did not happen: the one with this number, or else any.
    pub fn refuse_missing<T>(&self, outcome: &Outcome, wanted: Option<u64>) -> Result<T> {
        let (name, command) = (&self.target.name, self.command());
        let ending = match outcome.ending {
            Ending::Exited(Exit::Code(0)) | Ending::Stopped => String::new(),
            Ending::Exited(exit) => format!(" before it {exit}; stderr => 'inherit' shows what it says"),
            Ending::TimedOut => " before its timeout".into(),
        };
        let hint = if outcome.has_lost_a_process {
            ". It started another program, which is not followed; name that one in command"
        } else if !outcome.has_loaded_target {
            ". It never loaded the target's file"
        } else if outcome.calls == 0 && ending.is_empty() {
            ". The compiler may have inlined it, or the program may need args"
        } else {
            ""
        };
        let calls = if outcome.calls == 1 { "1 call".into() } else { format!("{} calls", outcome.calls) };
        match wanted {
            Some(number) => refuse!("call {number} of {name} never happens: {command} made {calls}{ending}{hint}"),
            None if outcome.calls > 0 => refuse!("no call of {name} ended: {command} started {calls}{ending}"),
            None => refuse!("{name} is never called: {command} made {calls}{ending}{hint}"),
        }
    }
}
