//! How much `sampling` slows a program, beside `perf record` at the same rate, and whether either loses samples.
//!
//! The program times its own fixed work. Both recorders write a file; perfql also answers a query on the live rows.

mod support;

use std::process::ExitCode;

use support::{Bench, PERFQL, median};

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

/// The program's own time, and how many samples were lost.
fn measure(bench: &Bench, words: &[&str]) -> (f64, f64) {
    bench.run(words);
    (bench.run(&["cat", "seconds"]).parse().unwrap(), bench.number("SELECT sum(lost) FROM recording('out.data')"))
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.write("work.c", PROGRAM);
    bench.sh("cc -O1 work.c -o work");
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
            (0..ROUNDS).map(|_| [&perfql[..], &perf, &["./work"]].map(|words| measure(&bench, words))).collect();
        let [ours, theirs] = [0, 1].map(|tool| median(rounds.iter().map(|round| round[tool].0 / round[2].0).collect()));
        bench.target(&format!("{label}: slowdown"), format!("{ours:.3}; perf {theirs:.3}"), ours <= theirs * NOISE);
        let [ours, theirs] = [0, 1].map(|tool| rounds.iter().map(|round| round[tool].1).sum::<f64>());
        bench.target(&format!("{label}: samples lost"), format!("{ours}; perf {theirs}"), ours == 0.0);
    }
    bench.finish()
}
