//! `save`, `runs`, and what `compare` makes of real measurements.

use serde_json::json;

use crate::support::{PERFQL, Sandbox, has_program, in_repository, skip};

const TRUE: &str = "counting('true', events => 'duration_time', runs => 3, save => 'saved')";

#[test]
fn a_version_1_file_still_opens_whole() {
    let file = in_repository("tests/stored/version-1.parquet");
    let rows = Sandbox::new().rows(&format!("FROM runs('{}')", file.display()));
    let expected = std::fs::read_to_string(file.with_extension("jsonl")).unwrap();
    assert_eq!(
        rows,
        expected.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()).collect::<Vec<_>>()
    );
}

#[test]
fn what_is_saved_is_what_was_measured_even_under_a_limit() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.rows(&format!("FROM {TRUE}")), sandbox.rows("FROM runs('saved')"));
    sandbox.rows(&format!("SELECT name FROM {TRUE} LIMIT 1"));
    let sql = "SELECT count(*) AS n, count(DISTINCT measurement_id) AS saved, count(host) AS whole FROM runs('saved/*.parquet')";
    assert_eq!(sandbox.row(sql), json!({"n": 6, "saved": 2, "whole": 6}));
}

#[test]
fn writers_do_not_collide_and_a_failure_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("for writer in 1 2 3 4; do '{PERFQL}' -c \"FROM {TRUE}\" > /dev/null & done; wait"));
    // A limit on the size of files stands for a full disk.
    let full = sandbox.sh(&format!("trap '' XFSZ; ulimit -f 1; '{PERFQL}' -c \"FROM {TRUE}\" 2>&1 || true"));
    assert!(full.contains("cannot save") && full.contains("Nothing was added"), "{full}");
    // The command kills perfql, which is its parent, in mid-measurement.
    let killed = sandbox.run("FROM counting('sh', args => ['-c', 'kill -9 $PPID'], save => 'saved')");
    assert_eq!(killed.status, None);
    assert_eq!(sandbox.sh("ls saved | wc -l").trim(), "4");
    assert_eq!(sandbox.row("SELECT count(*) AS n FROM runs('saved')")["n"], 12);
}

#[test]
fn a_damaged_file_is_named_and_a_newer_one_refused() {
    let sandbox = Sandbox::new();
    let good = std::fs::read(in_repository("tests/stored/version-1.parquet")).unwrap();
    let version = good.windows(21).position(|bytes| bytes == b"perfql.format_version").unwrap() + 23;
    let changed = |at: usize, byte: u8| [&good[..at], &[byte], &good[at + 1..]].concat();
    for (name, bytes, reason) in [
        ("cut.parquet", good[..good.len() / 2].to_vec(), "damaged"),
        ("flipped.parquet", changed(40, !good[40]), "checksum"),
        ("newer.parquet", changed(version, b'2'), "format version 2"),
        ("notes.txt", b"hello".to_vec(), "not a saved run"),
    ] {
        sandbox.write(name, bytes);
        sandbox.fails(&format!("FROM runs('{name}')"), &[name, reason]);
    }
    sandbox.sh("mkdir empty");
    sandbox.fails("FROM runs('empty')", &["holds no runs"]);
}

#[test]
fn pyarrow_and_duckdb_open_saved_runs() {
    let sandbox = Sandbox::new();
    if !sandbox.command("python3").args(["-c", "import pyarrow, duckdb"]).output().is_ok_and(|ran| ran.status.success())
    {
        return skip("pyarrow or duckdb is not installed");
    }
    sandbox.rows(&format!("FROM {TRUE}"));
    sandbox.sh(&format!("cp '{}' old.parquet", in_repository("tests/stored/version-1.parquet").display()));
    let script = "import duckdb, pyarrow.parquet as pq
print(pq.read_table('saved').num_rows, pq.read_table('old.parquet')['config'][0]['dcache'])
print(duckdb.sql(\"SELECT (SELECT count(name) FROM 'saved/*.parquet'), min(config.dcache) FROM 'old.parquet'\").fetchall()[0])";
    sandbox.write("read.py", script);
    assert_eq!(sandbox.sh("python3 read.py"), "3 hot\n(3, 'hot')\n");
}

#[test]
fn perf_stat_output_reads_in_each_form() {
    if !has_program("perf") {
        return;
    }
    let sandbox = Sandbox::new();
    let stat = |options: &str| format!("perf stat -e page-faults:u,task-clock:u,bus-cycles:u {options} -- sleep 0.03");
    if !sandbox.command("sh").args(["-c", &stat("")]).output().unwrap().status.success() {
        return skip("perf cannot count here");
    }
    sandbox.sh(&[
        stat("-x, -o comma"),
        stat("-x';' -r 2 -o semicolon"),
        stat("-j -o json"),
        stat("-x, -I 10 -o intervals"),
    ]
    .join("\n"));
    sandbox
        .sh("(printf '\\357\\273\\277\\n'; sed 's/\\([0-9]\\)\\.\\([0-9]\\)/\\1,\\2/g; s/$/\\r\\n/' comma) > german");
    let fields = sandbox.sh("awk -F, '/page-faults/ { print $1 } /task-clock/ { printf \"%.0f\\n\", $1 * ($2 == \"msec\" ? 1e6 : 1) }' comma");
    let expected: Vec<f64> = fields.lines().map(|field| field.parse().unwrap()).collect();
    for file in ["comma", "german"] {
        let row = sandbox.row(&format!("FROM runs('{file}')"));
        assert_eq!(
            [&row["page_faults_u"], &row["task_clock_u"], &row["name"]],
            [&json!(expected[0]), &json!(expected[1]), &json!(file)]
        );
    }
    for file in ["semicolon", "json", "intervals"] {
        let ran = sandbox.run(&format!("SELECT n, mean FROM summary('{file}', 'page-faults:u')"));
        let faults = ran.rows()[0]["mean"].as_f64().unwrap();
        assert!(
            ran.rows()[0]["n"] == 1 && (faults / expected[0] - 1.0).abs() < 0.2 && ran.stderr.is_empty(),
            "{file}: {ran:?}"
        );
    }
}

#[test]
fn hyperfine_and_google_benchmark_read_into_the_same_columns() {
    let sandbox = Sandbox::new();
    let read = |file: &str| {
        serde_json::from_str::<serde_json::Value>(&sandbox.sh(&format!("sed 's/NaN/null/' {file}"))).unwrap()
    };
    let is_near = |found: &serde_json::Value, expected: f64| (found.as_f64().unwrap() / expected - 1.0).abs() < 1e-9;
    if has_program("hyperfine") {
        sandbox.sh("hyperfine -N -r 4 --export-json plain.json true 'sleep 0.01'; (printf '\\357\\273\\277'; sed 's/$/\\r/' plain.json) > saved.json");
        let row = sandbox.row("SELECT n, mean FROM summary('saved.json') WHERE name = 'sleep 0.01'");
        assert!(
            row["n"] == 4 && is_near(&row["mean"], 1e9 * read("plain.json")["results"][1]["mean"].as_f64().unwrap()),
            "{row}"
        );
        assert_eq!(
            sandbox.row("SELECT baseline, method FROM compare('saved.json')"),
            json!({"baseline": "true", "method": "unpaired"})
        );
    }
    let programs = "$LIB/../benches/programs";
    let build = format!(
        "cc -O2 -DNO_MAIN -c {programs}/peers.c && c++ {programs}/google_benchmark.cpp peers.o -lbenchmark -pthread"
    );
    if sandbox.sh(&format!("{build} && echo built || true")).is_empty() {
        return skip("Google Benchmark is not installed");
    }
    sandbox.sh("./a.out --benchmark_min_time=0.001 --benchmark_repetitions=3 --benchmark_out=google.json");
    let row = sandbox.row("SELECT name, n, mean FROM summary('google.json', 'duration_time')");
    assert!(
        row["name"] == "chained"
            && row["n"] == 3
            && is_near(&row["mean"], read("google.json")["benchmarks"][3]["real_time"].as_f64().unwrap()),
        "{row}"
    );
}

#[test]
fn commands_are_compared_in_pairs_against_the_first() {
    let call = "counting(['sleep 0.2', 'true'], events => 'duration_time', runs => 4)";
    let row = Sandbox::new()
        .row(&format!("SELECT baseline, method, verdict FROM compare(SELECT * FROM {call} WHERE exit_code = 0)"));
    assert_eq!(row, json!({"baseline": "sleep 0.2", "method": "paired", "verdict": "lower"}));
}

#[cfg(target_arch = "x86_64")]
mod of_benchmarks {
    use super::*;
    use crate::benchmark::with_targets;

    #[test]
    fn runs_unites_different_events_and_inputs() {
        let sandbox = with_targets();
        let save =
            |arguments: &str| format!("FROM benchmark({arguments}, mode => 'latency', samples => 1, save => 'saved');");
        sandbox.rows(
            &(save("'t:empty', data => {arg0: 1, level: 2}, events => 'cycles'")
                + &save("'t:empty', data => {rdi: 'a', xmm0: 0.5}, events => 'duration_time'")),
        );
        let sql = "SELECT data.rdi, data.level, data.xmm0, cycles IS NULL AS no_cycles, source.duration_time FROM runs('saved') ORDER BY measured_at";
        let expected = [
            json!({"rdi": "1", "level": 2, "xmm0": null, "no_cycles": false, "duration_time": null}),
            json!({"rdi": "a", "level": null, "xmm0": 0.5, "no_cycles": true, "duration_time": "tsc"}),
        ];
        assert_eq!(sandbox.rows(sql), expected);
    }

    #[test]
    fn saved_runs_match_by_setting_and_compare_says_when_they_do_not() {
        let sandbox = with_targets();
        let save = |name: &str, data: &str| {
            let options = "mode => 'latency', events => 'instructions:u', samples => 9, runs => 3, save => 'saved'";
            format!("FROM benchmark('t:count_down', name => '{name}', data => {{{data}}}, {options});")
        };
        sandbox.rows(&[save("old", "arg0: 2"), save("new", "rdi: 2"), save("other", "rdi: 3")].concat());
        let ran = sandbox.run("SELECT baseline, candidate, data.rdi, method, baseline_value FROM compare('saved')");
        assert_eq!(
            ran.rows(),
            [json!({"baseline": "old", "candidate": "new", "rdi": 2, "method": "unpaired", "baseline_value": 5.0})]
        );
        assert!(ran.stderr.contains("'other' matches none of 'old'") && ran.stderr.contains("rdi=3"), "{}", ran.stderr);
    }

    #[test]
    fn the_regression_report_fails_a_job_only_on_a_regression() {
        let sandbox = with_targets();
        let report = |old: &str, new: &str| {
            sandbox.perfql(&[
                "report",
                "regression",
                "--set",
                &format!("old=t:{old}"),
                "--set",
                &format!("new=t:{new}"),
                "--set",
                "event=instructions:u",
            ])
        };
        let slower = report("chain15", "chain17");
        assert!(
            slower.status == Some(1)
                && slower.stderr.contains("regression: latency instructions_u went from 17.0 to 19.0"),
            "{slower:?}"
        );
        assert_eq!([report("chain17", "chain15").status, report("chain17", "chain17").status], [Some(0); 2]);
    }

    #[test]
    fn the_studies_run() {
        let sandbox = with_targets();
        for (report, rows) in
            [("cache_ladder", 4), ("branch_penalty", 2), ("alignment", 7), ("latency_throughput", 1), ("compare", 2)]
        {
            let settings = ["--set", "target=t:second_key", "--set", "old=t:chain2", "--set", "new=t:chain15"];
            let found = sandbox.perfql(&[&["--format", "jsonl", "report", report][..], &settings].concat()).rows();
            assert!(
                found.len() == rows
                    && found.iter().flat_map(|row| row.as_object().unwrap()).all(|(name, value)| {
                        !value.is_null() || ["in_place", "inputs", "symbol"].contains(&name.as_str())
                    }),
                "{report}: {found:?}"
            );
        }
    }
}

#[test]
fn an_imported_event_may_be_named_like_a_column() {
    let sandbox = Sandbox::new();
    sandbox.write("stat.csv", "5,,host,9,100.00,,\n6,,running,9,100.00,,\n7,,cpu,9,100.00,,\n");
    let row = sandbox.row("SELECT [host_event, running_event, cpu_event] AS counts FROM runs('stat.csv')");
    assert_eq!(row["counts"], serde_json::json!([5.0, 6.0, 7.0]));
}
