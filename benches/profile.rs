//! `profile` beside uftrace: the time added to a call, and the time to patch; then its accuracy and memory.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
const CALLS: f64 = 5e6;
const ROUNDS: usize = 5;

/// Makes some calls of a chain of multiplies, and writes how many nanoseconds each took.
const CALLER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
long links;
__attribute__((noipa)) long work(long x) {
  for (long i = 0; i < links; i++) x = x * x + 1;
  return x;
}
int main(int count, char **words) {
  long calls = atol(words[1]), x = 0;
  struct timespec start, end;
  links = atol(words[2]);
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long i = 0; i < calls; i++) x = work(x);
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls);
}
"#;

/// Its time in seconds, and the last number that it printed.
fn run(folder: &Path, words: &[&str]) -> (f64, f64) {
    let start = Instant::now();
    let output =
        Command::new(words[0]).args(&words[1..]).current_dir(folder).output().expect("the command should start");
    let seconds = start.elapsed().as_secs_f64();
    assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
    (
        seconds,
        String::from_utf8_lossy(&output.stdout).lines().last().and_then(|line| line.parse().ok()).unwrap_or(f64::NAN),
    )
}

fn query(folder: &Path, sql: &str) -> (f64, f64) {
    run(folder, &[PERFQL, "--format", "csv", "-c", sql])
}

/// Runs them in turn, and gives the median of each.
fn medians<const N: usize>(measures: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..ROUNDS).map(|_| measures.map(|measure| measure())).collect();
    std::array::from_fn(|at| {
        let mut values: Vec<f64> = rounds.iter().map(|round| round[at]).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    })
}

fn uftrace(folder: &Path, words: &[&str]) -> f64 {
    let seconds =
        run(folder, &[&["uftrace", "record", "-d", "trace", "--no-libcall", "--no-event", "-P"], words].concat()).0;
    std::fs::remove_dir_all(folder.join("trace")).unwrap();
    seconds
}

fn counted(folder: &Path, expected: f64, sql: &str) -> f64 {
    let (seconds, calls) = query(folder, sql);
    assert_eq!(calls, expected, "{sql}");
    seconds
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let mut many = String::from("volatile long sink;\n");
    (0..10_000).for_each(|n| writeln!(many, "void f{n}(void) {{ sink += {n}; sink ^= 3; }}").unwrap());
    std::fs::write(folder.join("many.c"), many + "int main(void) { f9999(); }").unwrap();
    std::fs::write(folder.join("caller.c"), CALLER).unwrap();
    run(folder, &["sh", "-c", "cc -O2 caller.c -o caller && cc -O0 many.c -o many"]);

    let call = "profile('./caller 5000000 0', functions => 'work'";
    let [alone, theirs, summary, rows] = medians([
        &|| run(folder, &["./caller", "5000000", "0"]).0,
        &|| uftrace(folder, &["work", "./caller", "5000000", "0"]),
        &|| counted(folder, CALLS, &format!("SELECT calls FROM {call}, summary => true)")),
        &|| counted(folder, CALLS, &format!("SELECT count(duration_time) FROM {call})")),
    ]);
    let [theirs, summary, rows] = [theirs, summary, rows].map(|seconds| (seconds - alone) / CALLS * 1e9);
    println!(
        "added to a call: uftrace {theirs:.0} ns, summary {summary:.0} ns ({:.2}), rows {rows:.0} ns ({:.2})",
        summary / theirs,
        rows / theirs
    );

    let [their_patching, patching] = medians([&|| uftrace(folder, &[".", "./many"]), &|| {
        counted(folder, 1.0, "SELECT calls FROM profile('./many', summary => true) WHERE name = 'f9999'")
    }]);
    println!("10,000 functions: uftrace {:.0} ms, perfql {:.0} ms", their_patching * 1e3, patching * 1e3);

    for links in ["0", "20", "100", "1000"] {
        let of = |name: &str| {
            format!(
                "SELECT duration_time / 1e5 FROM profile('./caller 100000 {links}', summary => true) WHERE name = '{name}'"
            )
        };
        let [truth, callee, caller] =
            medians([&|| run(folder, &["./caller", "100000", links]).1, &|| query(folder, &of("work")).1, &|| {
                query(folder, &of("main")).1
            }]);
        println!("a call of {truth:.1} ns untracked reads {callee:.1} ns, and {caller:.1} ns in its caller");
    }

    for calls in [10_000_000, 100_000_000] {
        let inner = format!("SELECT count(duration_time) FROM profile(''./caller {calls} 0'')");
        let megabytes = query(
            folder,
            &format!(
                "SELECT max_rss / 1e6 FROM counting('{PERFQL}', args => ['-c', '{inner}'], events => 'task-clock')"
            ),
        )
        .1;
        println!("{calls} rows: {megabytes:.0} MB at most");
    }
    assert!(summary.max(rows) <= theirs / 4.0 && patching < their_patching, "a target was missed");
}
