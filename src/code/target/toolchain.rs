//! The only places that call other programs: GNU `as` for assembly, and `cc` to link objects.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use perfql_base::{Error, Job, Result, fail, failure};
use perfql_binary::Elf;
use perfql_linux::limits;
use tempfile::TempDir;

/// `.rept` and `.fill` make any amount from a few words.
const MAX_SNIPPET_BYTES: u64 = 8 << 20;

/// The machine code of Intel-syntax text.
pub fn assemble(text: &str) -> Result<Vec<u8>> {
    let folder = Scratch::new()?;
    folder.write("snippet.s", format!(".intel_syntax noprefix; {text}\n").as_bytes())?;
    let mut assembler = Command::new("as");
    limits::confine(&mut assembler, 1 << 30, MAX_SNIPPET_BYTES);
    let object = folder.run(assembler.args(["--64", "--fatal-warnings", "snippet.s"]))?.map_err(|messages| {
        if messages.contains("out of memory") || messages.contains("SIGXFSZ") {
            return failure!(
                "'{text}' makes more code than the limit of {} MiB; repeat it less",
                MAX_SNIPPET_BYTES >> 20
            );
        }
        let causes: Vec<_> = messages.lines().filter_map(|line| line.split_once(": ")?.1.split_once(": ")).collect();
        let cause = causes.first().map_or(messages.as_str(), |(_, cause)| cause);
        failure!("cannot assemble '{text}': {cause}. A target is 'FILE:function', or Intel-syntax assembly")
    })?;
    let object = Elf::parse(Arc::new(object)).map_err(|error| failure!("cannot read what `as` wrote: {error}"))?;
    if object.section_needs_linking(".text") {
        fail!(
            "'{text}' uses a name that it does not define, perhaps a mistyped register. Code that needs data or \
               library calls goes in a .s file"
        );
    }
    let code = object.section(".text").filter(|code| !code.is_empty());
    Ok(code.ok_or_else(|| failure!("'{text}' holds no instruction"))?.into_owned())
}

/// The object file of an assembly file, in Intel or AT&T syntax.
pub(super) fn assemble_file(path: &Path) -> Result<Vec<u8>> {
    let folder = Scratch::new()?;
    let attempt = |intel: bool| {
        let is_preprocessed = path.extension().is_some_and(|extension| extension == "S");
        let mut command = Command::new(if is_preprocessed { "cc" } else { "as" });
        let prefix = if is_preprocessed { "-Wa," } else { "" };
        let syntax: &[&str] = if intel { &["-msyntax=intel", "-mmnemonic=intel", "-mnaked-reg"] } else { &[] };
        command
            .args(is_preprocessed.then_some("-c"))
            .arg("-g")
            .args(syntax.iter().map(|flag| format!("{prefix}{flag}")));
        folder.run(command.arg("-I").arg(path.parent().unwrap_or(path)).arg(path))
    };
    // In the wrong syntax some lines still assemble, with registers taken for symbols, so the text decides.
    let text = fs::read(path).map_err(|error| failure!("cannot read {}: {error}", path.display()))?;
    let uses_att_registers = text.windows(2).any(|pair| pair[0] == b'%' && b"rexyzabcds".contains(&pair[1]));
    let intel_first = cfg!(target_arch = "x86_64") && !uses_att_registers;
    match attempt(intel_first)? {
        Ok(object) => Ok(object),
        Err(messages) => {
            attempt(!intel_first)?.map_err(|_| failure!("cannot assemble {}:\n{messages}", path.display()))
        }
    }
}

/// A program that holds all of `object`, and what it needs from `archive` and the C and C++ libraries.
pub(super) fn link(object: &Elf, archive: Option<&Path>, name: &str, job: &Job) -> Result<Vec<u8>> {
    let folder = Scratch::new()?;
    folder.write("target.o", object.bytes())?;
    folder.write("main.s", b".text; .weak main; .type main, @function; main: ret\n")?;
    let attempt = |extra: &[&str]| {
        let mut command = Command::new("cc");
        command.args(["-no-pie", "-Wl,-z,noexecstack", "target.o", "main.s"]).args(archive);
        folder.run(command.args(["-Wl,--as-needed", "-lm", "-pthread"]).args(extra))
    };
    let Err(messages) = attempt(&[])? else { return folder.output() };
    if let Ok(program) = attempt(&["-lstdc++"])? {
        return Ok(program);
    }
    let missing = messages.split("undefined reference to ").nth(1).and_then(|rest| rest.lines().next());
    match (missing, attempt(&["-Wl,--unresolved-symbols=ignore-all"])?) {
        (Some(missing), Ok(program)) => {
            job.notice(format!(
                "{name} needs symbols that it does not define, such as {missing}; code that uses them will crash"
            ));
            Ok(program)
        }
        _ => fail!("cannot link {name}:\n{messages}"),
    }
}

/// A temporary folder in which a tool makes one file.
struct Scratch(TempDir);

fn scratch_failure(error: std::io::Error) -> Error {
    failure!("cannot use a temporary folder: {error}. Point TMPDIR at one that has room")
}

impl Scratch {
    fn new() -> Result<Self> {
        TempDir::with_prefix("perfql-").map(Self).map_err(scratch_failure)
    }

    fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        fs::write(self.0.path().join(name), contents).map_err(scratch_failure)
    }

    fn output(&self) -> Result<Vec<u8>> {
        fs::read(self.0.path().join("output")).map_err(scratch_failure)
    }

    /// What the tool made, or else its messages.
    fn run(&self, command: &mut Command) -> Result<Result<Vec<u8>, String>> {
        let tool = command.get_program().to_string_lossy().into_owned();
        command.args(["-o", "output"]).current_dir(self.0.path()).env("LC_ALL", "C").stdin(Stdio::null());
        let result =
            command.output().map_err(|error| failure!("cannot run `{tool}`: {error}. Install binutils and gcc"))?;
        if result.status.success() {
            return self.output().map(Ok);
        }
        let messages = String::from_utf8_lossy(&result.stderr).lines().take(10).collect::<Vec<_>>().join("\n");
        Ok(Err(if result.status.code().is_some() { messages } else { format!("`{tool}` ended by {}", result.status) }))
    }
}
