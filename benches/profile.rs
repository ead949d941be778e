//! `profile` beside uftrace: the time added to a call, and the time to patch; then its accuracy and memory.

mod support;

use std::fmt::Write;
use std::process::ExitCode;
use std::time::Instant;

use support::{Bench, medians};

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

fn uftrace(bench: &Bench, words: &[&str]) -> f64 {
    let seconds =
        bench.seconds(&[&["uftrace", "record", "-d", "trace", "--no-libcall", "--no-event", "-P"], words].concat());
    bench.sh("rm -r trace");
    seconds
}

/// The seconds that a query takes to count these calls.
fn counted(bench: &Bench, expected: f64, sql: &str) -> f64 {
    let start = Instant::now();
    assert_eq!(bench.number(sql), expected, "{sql}");
    start.elapsed().as_secs_f64()
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    let mut many = String::from("volatile long sink;\n");
    (0..10_000).for_each(|n| writeln!(many, "void f{n}(void) {{ sink += {n}; sink ^= 3; }}").unwrap());
    bench.write("many.c", &(many + "int main(void) { f9999(); }"));
    bench.write("caller.c", CALLER);
    bench.sh("cc -O2 caller.c -o caller; cc -O0 many.c -o many");

    let call = "profile('./caller 5000000 0', functions => 'work'";
    let [alone, theirs, summary, rows] = medians(
        ROUNDS,
        [
            &|| bench.seconds(&["./caller", "5000000", "0"]),
            &|| uftrace(&bench, &["work", "./caller", "5000000", "0"]),
            &|| counted(&bench, CALLS, &format!("SELECT calls FROM {call}, summary => true)")),
            &|| counted(&bench, CALLS, &format!("SELECT count(duration_time) FROM {call})")),
        ],
    );
    let [theirs, summary, rows] = [theirs, summary, rows].map(|seconds| (seconds - alone) / CALLS * 1e9);
    for (what, ours) in [("added to a call, with summary", summary), ("added to a call, with a row for each", rows)] {
        let figure = format!("{ours:.0} ns; uftrace {theirs:.0} ns: {:.2} (0.25 at most)", ours / theirs);
        bench.target(what, figure, ours <= theirs / 4.0);
    }

    let patch_all = "SELECT calls FROM profile('./many', summary => true) WHERE name = 'f9999'";
    let [theirs, ours] = medians(ROUNDS, [&|| uftrace(&bench, &[".", "./many"]), &|| counted(&bench, 1.0, patch_all)]);
    bench.target("10,000 functions", format!("{:.0} ms; uftrace {:.0} ms", ours * 1e3, theirs * 1e3), ours < theirs);

    for links in ["0", "20", "100", "1000"] {
        let rows = format!("profile('./caller 100000 {links}', summary => true)");
        let of = |name: &str| bench.number(&format!("SELECT duration_time / 1e5 FROM {rows} WHERE name = '{name}'"));
        let untracked = || bench.run(&["./caller", "100000", links]).trim().parse().unwrap();
        let [truth, callee, caller] = medians(ROUNDS, [&untracked, &|| of("work"), &|| of("main")]);
        println!("a call of {truth:.1} ns untracked reads {callee:.1} ns, and {caller:.1} ns in its caller");
    }

    for calls in [10_000_000, 100_000_000] {
        let megabytes = bench.megabytes(&format!("SELECT count(duration_time) FROM profile('./caller {calls} 0')"));
        println!("{calls} rows: {megabytes:.0} MB at most");
    }
    bench.finish()
}
