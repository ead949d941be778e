//! What the benchmarks share: a scratch folder to run things in, and the tally of targets.

#![allow(dead_code, reason = "each benchmark is its own crate, and uses a part")]

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use serde_json::Value;
use tempfile::TempDir;

pub const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub struct Bench {
    folder: TempDir,
    missed: usize,
}

impl Bench {
    pub fn new() -> Self {
        Self { folder: TempDir::with_prefix("perfql-bench-").unwrap(), missed: 0 }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The output of a command, which must succeed.
    pub fn run(&self, words: &[&str]) -> String {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.folder()).env("REPOSITORY", REPOSITORY);
        // Otherwise perf may be timed while it waits for a server of symbols.
        command.env("DEBUGINFOD_URLS", "").env("PERF_BUILDID_DIR", self.folder().join(".debug"));
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {}: {error}", words[0]));
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn write(&self, name: &str, contents: &str) {
        std::fs::write(self.folder().join(name), contents).unwrap();
    }

    /// `$REPOSITORY` names the checkout.
    pub fn sh(&self, script: &str) -> String {
        self.run(&["sh", "-ec", script])
    }

    pub fn seconds(&self, words: &[&str]) -> f64 {
        let started = Instant::now();
        self.run(words);
        started.elapsed().as_secs_f64()
    }

    pub fn rows(&self, sql: &str) -> Vec<Value> {
        let output = self.run(&[PERFQL, "--format", "jsonl", "-c", sql]);
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The only value of a query.
    pub fn number(&self, sql: &str) -> f64 {
        let rows = self.rows(sql);
        let value = rows[0].as_object().and_then(|row| row.values().next()?.as_f64());
        value.unwrap_or_else(|| panic!("{sql} gave {rows:?}"))
    }

    /// perfql's peak resident memory while it runs a statement.
    pub fn megabytes(&self, sql: &str) -> f64 {
        let command = format!("'{PERFQL}', args => ['-c', '{}']", sql.replace('\'', "''"));
        self.number(&format!("SELECT max_rss / 1e6 FROM counting({command}, events => 'task-clock')"))
    }

    /// The median for one operation of a benchmark with one series.
    pub fn each(&self, event: &str, arguments: &str) -> f64 {
        self.number(&format!("SELECT p50({event} / operations) AS each FROM benchmark({arguments})"))
    }

    pub fn target(&mut self, what: &str, figure: String, is_met: bool) {
        println!("{what:<58}{figure:<50}{}", if is_met { "met" } else { "MISSED" });
        self.missed += usize::from(!is_met);
    }

    pub fn within(&mut self, what: &str, measured: f64, expected: f64, share: f64) {
        let error = measured / expected - 1.0;
        let figure =
            format!("{measured:.2} against {expected:.2}: {:+.1}% (within {:.0}%)", 100.0 * error, 100.0 * share);
        self.target(what, figure, error.abs() <= share);
    }

    pub fn finish(self) -> ExitCode {
        ExitCode::from(u8::from(self.missed > 0))
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Takes the measures in turn, so that a busy spell falls on all alike, and gives the median of each.
pub fn medians<const N: usize>(rounds: usize, measures: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(|_| measures.map(|measure| measure())).collect();
    std::array::from_fn(|at| median(rounds.iter().map(|round| round[at]).collect()))
}
