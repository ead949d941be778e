//! A scratch folder in which to build fixture programs and run perfql.

pub mod browser;
pub mod machines;
pub mod python;
pub mod recording;
pub mod terminal;
#[cfg(feature = "cluster")]
pub mod workers;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

pub use serde_json::Value;
use tempfile::TempDir;

pub const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");

/// A path in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Says that a test, or part of one, lacks something that can be installed or allowed. In CI, that fails it.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(std::env::var_os("PERFQL_FORBID_SKIPS").is_none(), "this test may not be skipped here: {reason}");
    skip_on_this_machine(reason);
}

/// The same for what CI cannot provide: a PMU, another CPU or kernel, or the public recordings.
pub fn skip_on_this_machine(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // This writes past the test harness's capture.
    std::io::stderr().write_all(format!("skipped {test}: {reason}\n").as_bytes()).unwrap();
}

/// Whether the kernel lets this user count `cpu-clock`, `cycles` or `all-cpus`. perfql itself is not asked, since a
/// fault of its own would then skip the tests that should find it.
pub fn kernel_allows(event: &str) -> bool {
    static ALLOWED: OnceLock<String> = OnceLock::new();
    let ask = "cc $FIXTURES/may_count.c -o ask; for event in cpu-clock cycles all-cpus; do if ./ask $event; then echo $event; fi; done";
    ALLOWED.get_or_init(|| Sandbox::new().sh(ask)).lines().any(|allowed| allowed == event)
}

/// Whether tracepoints can be sampled, which takes root and a kernel that has them. If not, the test says that it skipped.
pub fn may_trace() -> bool {
    let ask = "unshare -m sh -c 'mount -t tracefs none /sys/kernel/tracing; ls /sys/kernel/tracing/events' 2> /dev/null || true";
    let may = kernel_allows("all-cpus") && Sandbox::new().sh(ask).contains("raw_syscalls");
    if !may {
        skip_on_this_machine("tracepoints cannot be sampled here");
    }
    may
}

/// Whether a peer program is installed. If it is not, the test says that it skipped.
pub fn has_program(name: &str) -> bool {
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|folder| folder.join(name).is_file());
    if !found {
        skip(&format!("{name} is not installed"));
    }
    found
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    let Some(number) = value.as_f64() else { panic!("{value} is not a number") };
    number
}

pub struct Sandbox(TempDir);

/// How a run of perfql ended.
#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let ran = Self { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) };
        assert!(!ran.stderr.contains("panicked"), "{}", ran.stderr);
        ran
    }

    /// The rows of `--format jsonl`, from a run that must have succeeded.
    pub fn rows(&self) -> Vec<Value> {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("perfql-test-").unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// A command that runs in the sandbox, and keeps its state there.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env("XDG_STATE_HOME", self.0.path());
        // Cargo sets it, and users seldom do. It changes what libc allocates as a program starts.
        command.env_remove("LD_LIBRARY_PATH");
        command.env("PERF_BUILDID_DIR", self.path(".debug")).env("DEBUGINFOD_CACHE_PATH", self.path(".debuginfod"));
        command
    }

    /// Runs a shell command, which must succeed, and gives its output. `$FIXTURES` and `$LIB` name tests/fixtures and lib.
    pub fn sh(&self, script: &str) -> String {
        let mut command = self.command("sh");
        command.env("FIXTURES", in_repository("tests/fixtures")).env("LIB", in_repository("lib"));
        let output = command.args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn perfql(&self, args: &[&str]) -> Ran {
        self.perfql_with_input(args, b"")
    }

    pub fn perfql_with_input(&self, args: &[&str], input: &[u8]) -> Ran {
        let mut command = self.command(PERFQL);
        let mut child =
            command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        });
        Ran::of(output)
    }

    /// Runs statements with `--format jsonl`.
    pub fn run(&self, sql: &str) -> Ran {
        self.perfql(&["--format", "jsonl", "-c", sql])
    }

    pub fn rows(&self, sql: &str) -> Vec<Value> {
        self.run(sql).rows()
    }

    pub fn row(&self, sql: &str) -> Value {
        let mut rows = self.rows(sql);
        assert_eq!(rows.len(), 1, "{sql}: {rows:?}");
        rows.remove(0)
    }

    /// Checks that statements fail with a message that holds each of `parts`.
    #[track_caller]
    pub fn fails(&self, sql: &str, parts: &[&str]) {
        let ran = self.run(sql);
        assert_eq!(ran.status, Some(1), "{sql}: {ran:?}");
        // The excerpt of the statement would hold many a part by itself.
        let is_excerpt = |line: &&str| line.trim_start().trim_start_matches(char::is_numeric).starts_with(" | ");
        let message = ran.stderr.lines().take_while(|line| !is_excerpt(line)).collect::<Vec<_>>().join("\n");
        for part in parts {
            assert!(message.contains(part), "{sql}: no '{part}' in: {}", ran.stderr);
        }
    }
}
