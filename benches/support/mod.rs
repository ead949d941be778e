//! What the benchmarks share: a scratch folder to run things in, and the tally of targets.

#![allow(dead_code, reason = "each benchmark is its own crate, and uses a part")]

use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde_json::Value;
use tempfile::TempDir;

pub const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The crates that carry the two libraries' sources.
const SOURCES: &str = r#"
[package]
name = "sources"
edition = "2024"
[lib]
path = "none.rs"
[dependencies]
libsqlite3-sys = { version = "=0.30.1", default-features = false }
zstd-sys = { version = "=2.2.1", default-features = false }
"#;

const FETCH_SOURCES: &str = r#"
    touch none.rs; cargo vendor --quiet > /dev/null
    cp vendor/libsqlite3-sys/sqlite3/sqlite3.c text
    zstd=vendor/zstd-sys/zstd/lib
    printf '#define %s\n' ZSTD_DISABLE_ASM ZSTD_NO_TRACE > zstd.c
    printf '#include "%s"\n' $zstd/common/*.c $zstd/compress/*.c $zstd/decompress/*.c >> zstd.c
"#;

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

    /// Runs a script beside the sources of zstd, as `zstd.c`, and of SQLite, as `text`. What it makes is then in the
    /// scratch folder. `BUILDS` names a folder that keeps that from one run to the next.
    pub fn build_with_libraries(&self, name: &str, script: &str) {
        let folder = format!("{}/{name}", std::env::var("BUILDS").unwrap_or(".".into()));
        self.sh(&format!(
            "mkdir -p '{folder}'; cd '{folder}'; [ -e built ] && exit
             cat > Cargo.toml <<'END'{SOURCES}END{FETCH_SOURCES}{script}
             touch built"
        ));
        self.sh(&format!("find '{folder}' -maxdepth 1 -type f -exec cp -t . {{}} +"));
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
        self.megabytes_with(&[], sql)
    }

    pub fn megabytes_with(&self, options: &[&str], sql: &str) -> f64 {
        let options: String = options.iter().map(|option| format!("'{option}', ")).collect();
        let command = format!("'{PERFQL}', args => [{options}'-c', '{}']", sql.replace('\'', "''"));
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

/// Does some work while `spinners` other threads keep CPUs busy.
pub fn under_load(spinners: usize, work: impl FnOnce()) {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    IS_LOADED.store(true, Ordering::Relaxed);
    let spin = || {
        while IS_LOADED.load(Ordering::Relaxed) {
            std::hint::black_box((0..1000u64).map(std::hint::black_box).sum::<u64>());
        }
    };
    let threads: Vec<_> = (0..spinners).map(|_| std::thread::spawn(spin)).collect();
    work();
    IS_LOADED.store(false, Ordering::Relaxed);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// `idle` and `loaded`, or the one that `ONLY` names.
pub fn loads() -> impl Iterator<Item = &'static str> {
    ["idle", "loaded"].into_iter().filter(|load| std::env::var("ONLY").map_or(true, |only| only == *load))
}
