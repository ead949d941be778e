//! How much `sampling` slows a program, beside `perf record` at the same rate, and whether either loses samples.
//!
//! The program times its own fixed work. Both recorders write a file; perfql also answers a query on the live rows.

use std::path::Path;
use std::process::Command;

const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
const ROUNDS: usize = 15;
/// The medians of two identical series differ by about this much on a shared machine.
const NOISE: f64 = 1.02;

const PROGRAM: &str = r#"
#include <stdio.h>
#include <time.h>
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}
__attribute__((noinline)) unsigned long work(unsigned long x, int depth) {
  for (int i = 0; i < 1000; i++) x = x * x + 3;
  return depth ? work(x, depth - 1) ^ depth : x;
}
int main(void) {
  double start = now();
  unsigned long x = 1;
  for (int i = 0; i < 25000; i++) x = work(x, 10);
  fprintf(fopen("seconds", "w"), "%f", now() - start);
  return x == 42;
}
"#;

fn run(folder: &Path, words: &[&str]) -> String {
    let output =
        Command::new(words[0]).args(&words[1..]).current_dir(folder).output().expect("the command should start");
    assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The program's own time, and how many samples were lost.
fn measure(folder: &Path, words: &[&str]) -> (f64, u64) {
    run(folder, words);
    let lost = run(folder, &[PERFQL, "--format", "csv", "-c", "SELECT sum(lost) FROM recording('out.data')"]);
    (
        std::fs::read_to_string(folder.join("seconds")).unwrap().parse().unwrap(),
        lost.lines().last().unwrap().parse().unwrap(),
    )
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    std::fs::write(folder.join("work.c"), PROGRAM).unwrap();
    run(folder, &["cc", "-O1", "work.c", "-o", "work"]);
    println!("{:<16}{:>16}{:>16}{:>14}{:>12}", "rate", "perfql slowdown", "perf slowdown", "perfql lost", "perf lost");
    let mut all_met = true;
    for (label, frequency, dwarf) in [("20 kHz, flat", "20000", false), ("4 kHz, DWARF", "4000", true)] {
        let call_graph = if dwarf { "'dwarf'" } else { "NULL" };
        let call = format!(
            "sampling('./work', events => 'cpu-clock', frequency => {frequency}, call_graph => {call_graph}, save => 'out.data')"
        );
        let perfql = [PERFQL, "-c", &format!("FROM functions({call})")];
        let mut perf =
            vec!["perf", "record", "-N", "--no-bpf-event", "-o", "out.data", "-e", "cpu-clock", "-F", frequency];
        perf.extend(dwarf.then_some("--call-graph=dwarf").into_iter().chain(["./work"]));
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| [&perfql[..], &perf, &["./work"]].map(|words| measure(folder, words))).collect();
        let slowdown = |tool: usize| {
            let mut ratios: Vec<f64> = rounds.iter().map(|round| round[tool].0 / round[2].0).collect();
            ratios.sort_by(f64::total_cmp);
            ratios[ROUNDS / 2]
        };
        let lost = |tool: usize| rounds.iter().map(|round| round[tool].1).sum::<u64>();
        println!("{label:<16}{:>16.3}{:>16.3}{:>14}{:>12}", slowdown(0), slowdown(1), lost(0), lost(1));
        all_met &= slowdown(0) <= slowdown(1) * NOISE && lost(0) == 0;
    }
    assert!(all_met, "a target was missed");
}
