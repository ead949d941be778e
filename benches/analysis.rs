//! The `annotate` report beside `perf annotate`, the time to explore fizz_buzz, and how much of real libraries is explored.

mod support;

use std::process::ExitCode;

use support::{Bench, PERFQL, medians};

const ROUNDS: usize = 5;

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.sh(r#"cc -O1 -g "$REPOSITORY/tests/fixtures/spin.c" -o spin; cp "$REPOSITORY/tests/fixtures/explored.c" .
           perf record -q -N --no-bpf-event -o perf.data -e cpu-clock -c 20000 ./spin threads 11"#);
    let [theirs, ours] = medians(
        ROUNDS,
        [&|| bench.seconds(&["perf", "annotate", "-i", "perf.data", "--stdio", "-s", "hot"]) * 1e3, &|| {
            bench.seconds(&[PERFQL, "report", "annotate", "--set", "target=spin:hot"]) * 1e3
        }],
    );
    let what = format!("annotate, {} samples", bench.number("SELECT samples FROM recording('perf.data')"));
    bench.target(
        &what,
        format!("{ours:.0} ms; perf {theirs:.0} ms: {:.1} (3 or more)", theirs / ours),
        theirs / ours >= 3.0,
    );

    let rust = "#[no_mangle] pub fn fizz_buzz(n: u32) -> u32 { match (n % 3, n % 5) { (0, 0) => 3, (0, _) => 1, (_, 0) => 2, _ => 0 } }";
    bench.write("f.rs", rust);
    let outcomes =
        "SELECT count(DISTINCT 2 * signum(data.rdi % 3) + signum(data.rdi % 5)) FROM paths('f.so:fizz_buzz')";
    for level in [0, 2] {
        let c = |compiler: &str| (format!("{compiler} -O{level}"), "-w -shared -fPIC explored.c");
        for (compiler, rest) in
            [c("gcc"), c("clang"), (format!("rustc -Copt-level={level}"), "--crate-type cdylib f.rs")]
        {
            bench.sh(&format!("{compiler} {rest} -o f.so"));
            let found = bench.number(outcomes);
            let [time] = medians(ROUNDS, [&|| bench.seconds(&[PERFQL, "-c", outcomes]) * 1e3]);
            let figure = format!("{found} outcomes of 4 in {time:.0} ms (under 200)");
            bench.target(&format!("fizz_buzz by {compiler}"), figure, found == 4.0 && time < 200.0);
        }
    }

    for library in ["libc.so.6", "libz.so.1", "libm.so.6"] {
        let coverage = format!(
            "CREATE TABLE p AS SELECT name, complete, reason, exhaustive FROM paths('{library}', budget => '20ms');
             SELECT '{library}' AS library, count(*) AS functions, avg(exhaustive::INT) AS exhaustive,
                    avg(every::INT) AS all_complete, avg(one::INT) AS one_complete
             FROM (SELECT bool_and(exhaustive) AS exhaustive, bool_and(complete) AS every, bool_or(complete) AS one FROM p GROUP BY name);
             SELECT regexp_replace(reason, '^call to .*', 'call to a library') AS stopped_by, count(DISTINCT name) AS functions
             FROM p WHERE NOT complete GROUP BY ALL ORDER BY functions DESC LIMIT 16;
             SELECT count(latency) / count(*) AS with_cost FROM analyze('{library}')"
        );
        print!("{}", bench.run(&[PERFQL, "--format", "csv", "-c", &coverage]));
    }
    print!("{}", bench.run(&[PERFQL, "--format", "csv", "report", "model"]));
    bench.finish()
}
