//! The `annotate` report beside `perf annotate`, the time to explore fizz_buzz, and how much of real libraries is explored.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const ROUNDS: usize = 5;

fn sh(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().expect("the shell should start");
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn median_milliseconds(folder: &Path, script: &str) -> f64 {
    let time = |_| {
        let start = Instant::now();
        sh(folder, script);
        start.elapsed().as_secs_f64() * 1e3
    };
    let mut times: Vec<f64> = (0..ROUNDS).map(time).collect();
    times.sort_by(f64::total_cmp);
    times[ROUNDS / 2]
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let query = |sql: &str| format!("{PERFQL} --format csv -c \"{sql}\"");

    sh(
        folder,
        &format!(
            "cc -O1 -g {FIXTURES}/spin.c -o spin; perf record -q -N --no-bpf-event -o perf.data -e cpu-clock -c 20000 ./spin threads 11"
        ),
    );
    let samples = sh(folder, &query("SELECT samples FROM recording('perf.data')"));
    let theirs = median_milliseconds(folder, "perf annotate -i perf.data --stdio -s hot");
    let ours = median_milliseconds(folder, &format!("{PERFQL} report annotate --set target=spin:hot"));
    println!(
        "annotate, {} samples: perf {theirs:.0} ms, perfql {ours:.0} ms, {:.1} times",
        samples.lines().last().unwrap(),
        theirs / ours
    );
    let mut all_met = theirs / ours >= 3.0;

    let rust = "#[no_mangle] pub fn fizz_buzz(n: u32) -> u32 { match (n % 3, n % 5) { (0, 0) => 3, (0, _) => 1, (_, 0) => 2, _ => 0 } }";
    std::fs::write(folder.join("f.rs"), rust).unwrap();
    for level in [0, 2] {
        let c = |compiler: &str| format!("{compiler} -O{level} -w -shared -fPIC {FIXTURES}/explored.c");
        for build in [c("gcc"), c("clang"), format!("rustc -Copt-level={level} --crate-type cdylib f.rs")] {
            sh(folder, &format!("{build} -o f.so"));
            let outcomes = query(
                "SELECT count(DISTINCT 2 * signum(data.rdi % 3) + signum(data.rdi % 5)) FROM paths('f.so:fizz_buzz')",
            );
            let (found, time) = (sh(folder, &outcomes), median_milliseconds(folder, &outcomes));
            println!(
                "fizz_buzz by {}: {} outcomes in {time:.0} ms",
                build.split(" -w").next().unwrap(),
                found.lines().last().unwrap()
            );
            all_met &= found.ends_with("\n4\n") && time < 200.0;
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
        print!("{}", sh(folder, &query(&coverage)));
    }
    assert!(all_met, "a target was missed");
}
