//! From a command and its options to a program that can be started.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use perfql_linux::files::{find_in_path, resolve};
use perfql_linux::launch::{Output, Program};

pub use crate::shell_syntax::split_words;
use crate::{Result, expand_home, fail, failure};

/// Where a program's output goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Stream {
    #[default]
    Null,
    Inherit,
    File(PathBuf),
}

/// The options of every function that runs a program.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// With these, a command's text is the program's path as it stands.
    pub args: Option<Vec<String>>,
    pub env: Vec<(String, String)>,
    pub cwd: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub stdin: Option<PathBuf>,
    pub stdout: Stream,
    pub stderr: Stream,
}

impl Launch {
    /// The program of each command. It creates the output files, which the programs share.
    pub fn commands(&self, commands: &[impl AsRef<str>]) -> Result<Vec<Program>> {
        let found = commands.iter().map(|command| self.find(command.as_ref())).collect::<Result<Vec<_>>>()?;
        let template = self.template()?;
        let program = |(path, words): (PathBuf, Vec<String>)| Program {
            path,
            args: words.into_iter().map(Into::into).collect(),
            ..template.clone()
        };
        Ok(found.into_iter().map(program).collect())
    }

    /// A program with all but its path and arguments. It creates the output files.
    pub fn template(&self) -> Result<Program> {
        let stdout = open(&self.stdout)?;
        Ok(Program {
            env: self.env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            cwd: self.cwd.clone(),
            stdin: self.stdin.clone(),
            stderr: if self.has_one_output() { stdout.clone() } else { open(&self.stderr)? },
            stdout,
            ..Program::default()
        })
    }

    /// Whether standard output and standard error go to the same place, however its path is spelled.
    pub fn has_one_output(&self) -> bool {
        match (&self.stdout, &self.stderr) {
            (Stream::File(first), Stream::File(second)) if first != second => {
                matches!((resolve(first), resolve(second)), (Ok(first), Ok(second)) if first == second)
            }
            (first, second) => first == second,
        }
    }

    /// The program's absolute path, and its `argv`.
    pub fn find(&self, command: &str) -> Result<(PathBuf, Vec<String>)> {
        let words = match &self.args {
            Some(args) => [command.to_owned()].into_iter().chain(args.iter().cloned()).collect(),
            None => split_words(command)?,
        };
        let Some(name) = words.first().filter(|name| !name.is_empty()) else { fail!("the command is empty") };
        let local = self.cwd.as_deref().unwrap_or(Path::new("")).join(expand_home(name));
        let path = if name.contains('/') { None } else { find_in_path(Path::new(name)) };
        match std::path::absolute(path.unwrap_or(local)) {
            Ok(path) if path.exists() => Ok((path, words)),
            _ if name.contains('/') => fail!("the program {name} does not exist"),
            _ => fail!("the program {name} is neither in PATH nor in this folder"),
        }
    }
}

fn open(stream: &Stream) -> Result<Output> {
    Ok(match stream {
        Stream::Null => Output::Null,
        Stream::Inherit => Output::Inherit,
        Stream::File(path) => Output::File(Arc::new(
            File::create(path).map_err(|error| failure!("cannot write {}: {error}", path.display()))?,
        )),
    })
}
