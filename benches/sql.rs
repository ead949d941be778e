//! What perfql's own SQL costs, beside DataFusion's: its functions, `summary` and `compare`, and joins to `analyze`.

mod support;

use std::process::ExitCode;

use support::{Bench, PERFQL, medians};

const ROUNDS: usize = 5;
const MAX_EXECUTABLE_MEGABYTES: f64 = 74.0;
const SAVED_RUNS: usize = 5000;
const MEMORY_LIMIT_MEGABYTES: f64 = 200.0;

/// Each of ours, with the nearest of DataFusion's. `/` is perfql's own, so `*` stands in for it.
const FUNCTIONS: [(&str, &str, &str); 3] = [
    ("sum({}) FROM generate_series(1, 30000000)", "ipc(value, value + 1.5)", "value * (value + 1.5)"),
    ("count({}) FROM generate_series(1, 10000000)", "nullif(hex(value), '')", "nullif(to_hex(value), '')"),
    (
        "max(x) FROM (SELECT {} AS x FROM generate_series(1, 10000000) GROUP BY value % 10000)",
        "p50(value::DOUBLE)",
        "median(value::DOUBLE)",
    ),
];

fn time_ratio(bench: &mut Bench, what: &str, queries: [&str; 2], most: f64) {
    let [ours, theirs] = queries.map(|sql| [PERFQL, "--format", "csv", "-c", sql]);
    let [ours, theirs] = medians(ROUNDS, [&|| bench.seconds(&ours) * 1e3, &|| bench.seconds(&theirs) * 1e3]);
    let figure = format!("{ours:.0} ms against {theirs:.0}: {:.2} (at most {most})", ours / theirs);
    bench.target(what, figure, ours / theirs <= most);
}

fn executable(bench: &mut Bench) {
    let bytes: f64 = bench.sh(&format!("strip -o stripped '{PERFQL}'; wc -c < stripped")).trim().parse().unwrap();
    let figure = format!("{:.0} MB (at most {MAX_EXECUTABLE_MEGABYTES})", bytes / 1e6);
    bench.target("the executable, stripped", figure, bytes / 1e6 <= MAX_EXECUTABLE_MEGABYTES);
    let time = |words: &[&str]| bench.seconds(words) * 1e3;
    let [ours, theirs] = medians(50, [&|| time(&[PERFQL, "-c", "SELECT 1"]), &|| time(&["perf", "--version"])]);
    bench.target(
        "SELECT 1, against perf --version",
        format!("{ours:.1} ms against {theirs:.1} (at most 10)"),
        ours <= 10.0,
    );
}

/// Over a million rows of two series in one file, and over thousands of saved runs.
fn statistics(bench: &mut Bench) {
    bench.rows(
        "CREATE TABLE two AS FROM benchmark(['imul rax, rax', 'add rax, rax'], name => ['a', 'b'], mode => 'latency',
             samples => 20, runs => 5, save => 'saved');
         COPY (SELECT two.* REPLACE (run + 5 * value AS run, cycles * (1 + random() / 10) AS cycles)
               FROM generate_series(0, 4999), two ORDER BY run, sample) TO 'million.parquet'",
    );
    bench.sh(&format!(
        "mkdir many; file=$(find saved -name '*.parquet' | head -1); for n in $(seq {SAVED_RUNS}); do cp $file many/$n.parquet; done"
    ));
    for (input, rows) in [("1M rows", "runs('million.parquet')"), ("5,000 saved runs", "runs('many')")] {
        let grouped = format!(
            "SELECT name, mode, config, data, inputs, source.cycles, p50(cycles / operations) FROM {rows} GROUP BY ALL"
        );
        for function in ["summary", "compare"] {
            let sql = format!("FROM {function}({rows}, events => 'cycles')");
            time_ratio(bench, &format!("{function} of {input}, against GROUP BY"), [&sql, &grouped], 2.0);
            let memory = bench.megabytes_with(&["--memory-limit", &format!("{MEMORY_LIMIT_MEGABYTES}M")], &sql);
            let figure = format!("{memory:.0} MB (under {MEMORY_LIMIT_MEGABYTES})");
            bench.target("  its memory, under that limit", figure, memory < MEMORY_LIMIT_MEGABYTES);
        }
    }
}

fn joins_to_a_listing(bench: &mut Bench) {
    let node = bench.sh("readlink -f \"$(command -v node)\"").trim().to_owned();
    bench.sh("perf record -e cpu-clock -o node.data node -e 'for (let i = 0; i < 1e6; i++) JSON.stringify({i})'");
    let hottest = "GROUP BY ALL ORDER BY 2 DESC LIMIT 10";
    let alone = bench.megabytes(&format!("SELECT name, count(assembly) FROM analyze('{node}') {hottest}"));
    for (form, rows) in [
        ("with recording", format!("sum(samples) FROM analyze('{node}', recording => 'node.data')")),
        ("with JOIN", format!("count(ip) FROM analyze('{node}') LEFT JOIN 'node.data' USING (file, address)")),
    ] {
        let memory = bench.megabytes(&format!("SELECT name, count(assembly) + {rows} {hottest}"));
        let figure = format!("{memory:.0} MB against {alone:.0} (at most 1.2 times)");
        bench.target(&format!("analyze of node {form}, against the listing"), figure, memory <= 1.2 * alone);
    }
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    executable(&mut bench);
    for (query, ours, theirs) in FUNCTIONS {
        let [ours_sql, theirs_sql] = [ours, theirs].map(|call| format!("SELECT {}", query.replace("{}", call)));
        time_ratio(&mut bench, ours, [&ours_sql, &theirs_sql], 1.5);
    }
    statistics(&mut bench);
    joins_to_a_listing(&mut bench);
    bench.finish()
}
