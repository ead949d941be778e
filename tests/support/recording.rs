//! For tests of `samples`, `counting` and `sampling`.

use std::process::{Child, Stdio};

use super::{Ran, Sandbox, Value, has_program, kernel_allows, skip};

/// A sandbox with the fixtures `spin` and `touch` built, or `None` where perf events cannot be had at all.
pub fn with_programs() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    if !kernel_allows("cpu-clock") {
        skip("perf_event_open is not allowed here");
        return None;
    }
    sandbox.sh("cc -O1 -g -fno-omit-frame-pointer $FIXTURES/spin.c -o spin; cc -O1 $FIXTURES/touch.c -o touch");
    Some(sandbox)
}

/// The same, where `perf` is installed too.
pub fn with_perf() -> Option<Sandbox> {
    has_program("perf").then(with_programs).flatten()
}

/// Runs `perf record`, without adding to the user's cache of binaries.
pub const RECORD: &str = "perf record -q --no-buildid-cache --no-bpf-event -o perf.data";

/// A process that the test started, and ends.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Sandbox {
    /// Records user space by `cpu-clock` into `perf.data`.
    pub fn record(&self, options: &str, command: &str) {
        self.sh(&format!("{RECORD} -e cpu-clock:u {options} -- {command}"));
    }

    /// Whether the kernel reports a thread's counts as it ends, which some releases fail to do. perf is asked.
    pub fn kernel_reports_counts_at_exit(&self) -> bool {
        self.sh(&format!("{RECORD} -s -e page-faults:u sh -c '(true); true'; perf report -D"))
            .contains("PERF_RECORD_READ")
    }

    /// The only value of the only row.
    pub fn value(&self, sql: &str) -> Value {
        self.row(sql).as_object().unwrap().values().next().unwrap().clone()
    }

    pub fn number(&self, sql: &str) -> f64 {
        let value = self.value(sql);
        value.as_f64().unwrap_or_else(|| panic!("{sql} gave {value}"))
    }

    /// The commonest value of an expression among some samples.
    pub fn commonest(&self, expression: &str, samples: &str) -> Value {
        self.value(&format!("SELECT {expression} AS v FROM {samples} GROUP BY 1 ORDER BY count(*) DESC LIMIT 1"))
    }

    /// Starts a fixture, and waits until it has this many threads.
    pub fn start(&self, words: &[&str], threads: usize) -> Background {
        let mut command = self.command(self.path(words[0]).to_str().unwrap());
        let process = Background(command.args(&words[1..]).stdin(Stdio::null()).spawn().unwrap());
        wait_until(|| std::fs::read_dir(format!("/proc/{}/task", process.0.id())).unwrap().count() >= threads);
        process
    }
}

pub fn wait_until(mut is_ready: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_ready() {
        assert!(start.elapsed().as_secs() < 30, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

impl Ran {
    /// Checks that stderr holds `text` exactly once.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert_eq!(self.stderr.matches(text).count(), 1, "'{text}' in: {}", self.stderr);
        self
    }
}

#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value - expected).abs() <= expected * tolerance, "{value} is not within {tolerance} of {expected}");
}
