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
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {}: {error}", words[0]));
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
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

    /// The median for one operation of a benchmark with one series.
    pub fn each(&self, event: &str, arguments: &str) -> f64 {
        self.rows(&format!("SELECT p50({event} / operations) AS each FROM benchmark({arguments})"))[0]["each"]
            .as_f64()
            .unwrap()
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
