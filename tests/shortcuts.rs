//! What makes queries quick and small must not change their results.

use serde_json::json;

use crate::support::Sandbox;
use crate::support::recording::with_perf;

const STACKS: &str = "main;a 5\nmain;b 7\nmain;a 1\n";

/// A sandbox with `perf.data`, of two events in two processes, and with a copy of its rows that takes no shortcut.
fn with_recording() -> Option<Sandbox> {
    let sandbox = with_perf()?;
    sandbox.record("-e page-faults:u -F 5000 -g --sample-cpu", "sh -c './spin both 0.2; ./touch 3000'");
    sandbox.rows("COPY (FROM 'perf.data') TO 'copy.parquet'");
    Some(sandbox)
}

fn is_folded(sandbox: &Sandbox, sql: &str) -> bool {
    sandbox.run(&format!("EXPLAIN {sql}")).stdout.contains("folded rows")
}

#[test]
fn grouping_gives_the_same_whether_or_not_samples_are_folded() {
    let Some(sandbox) = with_recording() else { return };
    let foldable = [
        "SELECT count(*) AS n FROM {}",
        "SELECT event, dso, symbol, sum(period) AS cost, count(*) AS n, sum(merged) AS m FROM {} GROUP BY ALL",
        "SELECT event, source_file, line, count(line) AS n, count(*) FILTER (WHERE line > 22) AS late FROM {} GROUP BY ALL",
        "SELECT event, stack, stack_complete, sum(period) AS cost, count(*) AS n FROM {} GROUP BY ALL",
        "SELECT event, comm, stack, sum(period) AS cost, count(*) AS n FROM {} GROUP BY ALL",
        "SELECT comm, pid, tid, cpu, count(*) AS n, count(DISTINCT ip) AS ips, max(address) AS a FROM {} GROUP BY ALL",
        "SELECT upper(s.name) AS f, sum(cost) AS c, count(1) AS n FROM (SELECT symbol AS name, period AS cost FROM {}) s GROUP BY 1",
        "SELECT event, dso, count(*) AS n, sum(period) AS cost FROM {} WHERE comm = 'spin' GROUP BY ROLLUP (event, dso)",
        "SELECT count(*) AS n, count(symbol) AS named, sum(period) AS cost FROM {} WHERE symbol = 'absent'",
        "SELECT max(n) AS most FROM (SELECT count(*) AS n FROM {} GROUP BY symbol HAVING count(*) > 1) GROUP BY n % 2",
    ];
    let unfoldable = [
        "SELECT event, comm, period, address, symbol, line, stack, frames FROM {}",
        "SELECT event, max(period) AS most, count(*) AS n FROM {} GROUP BY ALL",
        "SELECT event, period, count(*) AS n FROM {} GROUP BY ALL",
        "SELECT event, sum(period) AS cost FROM {} WHERE period > 1 GROUP BY ALL",
        "SELECT event, sum(period * period) AS squares FROM {} GROUP BY ALL",
        "SELECT event, sum(line) AS lines, sum(1) AS n FROM {} GROUP BY ALL",
        "SELECT symbol, count(*) AS n, min(time) AS first FROM {} GROUP BY ALL",
        "SELECT count(*) AS n FROM (FROM {} LIMIT 77)",
        "SELECT count(*) AS n, count(period) AS periods FROM {} WHERE merged = 1",
    ];
    // These are folded too, but read no count of folded rows, so their plans do not show it.
    let sums = [
        "SELECT event, symbol, sum(period) AS cost FROM {} GROUP BY ALL",
        "SELECT sum(period) FILTER (WHERE event LIKE 'cpu%') AS a, sum(period) FILTER (WHERE event LIKE 'p%') AS b FROM {}",
    ];
    for query in foldable.iter().chain(&unfoldable).chain(&sums) {
        let [direct, copied] = ["'perf.data'", "'copy.parquet'"].map(|table| query.replace("{}", table));
        assert_eq!(is_folded(&sandbox, &direct), foldable.contains(query), "{direct}");
        let [direct_rows, copied_rows] = [&direct, &copied].map(|sql| {
            let mut rows = Vec::from_iter(sandbox.rows(sql).iter().map(ToString::to_string));
            rows.sort();
            rows
        });
        assert_eq!(direct_rows, copied_rows, "{direct}");
    }
    assert!(!is_folded(&sandbox, "SELECT count(*) FROM 'perf.data' WHERE random() < 0.5"));
}

#[test]
fn summaries_give_the_same_whether_or_not_samples_are_folded() {
    let Some(sandbox) = with_perf() else { return };
    for options in ["", "-g"] {
        sandbox.record(&format!("-e page-faults:u -F 5000 {options}"), "sh -c './spin both 0.1; ./touch 3000'");
        sandbox.sh("rm -f copy.parquet");
        sandbox.rows("COPY (FROM 'perf.data') TO 'copy.parquet'");
        for query in [
            "FROM functions({})",
            "FROM functions({}, inline => true)",
            "SELECT event, depth, symbol, self, total FROM call_tree({})",
            "FROM functions((FROM {} WHERE dso = 'spin'))",
            "FROM functions((SELECT event, frames, 1 AS period FROM {}))",
            "FROM functions((FROM {} WHERE period > 1))",
        ] {
            let [direct, copied] = ["'perf.data'", "'copy.parquet'"]
                .map(|table| sandbox.rows(&(query.replace("{}", table) + " ORDER BY ALL")));
            assert!(!direct.is_empty() && direct == copied, "{query} {options}: {direct:?} {copied:?}");
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_listing_of_a_recording_has_readable_names() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.write("t.cpp", "namespace ns { void spin(int n) { for (volatile int i = 0; i < n; i = i + 1); } } int main() { ns::spin(2e8); }");
    for flag in ["", "-Wl,--build-id=none"] {
        sandbox.sh(&format!("g++ t.cpp {flag}"));
        sandbox.record("", "./a.out");
        let row = sandbox
            .row("SELECT name FROM analyze(recording => 'perf.data') GROUP BY name ORDER BY sum(samples) DESC LIMIT 1");
        assert_eq!(row["name"], "ns::spin(int)", "{flag}");
    }
}

#[test]
fn counting_the_rows_of_another_profilers_file_still_counts_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("x.folded", STACKS);
    let sql = "SELECT count(*) AS n, sum(period) AS cost FROM samples('x.folded') WHERE symbol = 'a'";
    assert!(is_folded(&sandbox, sql));
    assert_eq!(sandbox.row(sql), json!({"n": 2, "cost": 6}));
}

#[test]
fn summaries_give_the_same_whether_or_not_frames_are_a_dictionary() {
    let Some(sandbox) = with_recording() else { return };
    for rows in
        ["(FROM {})", "(FROM {} WHERE comm = 'spin')", "(SELECT event, period, frames FROM {} WHERE symbol <> 'hot')"]
    {
        for call in ["functions({})", "call_tree({})", "callers({}, 'main')", "diff({}, {})"] {
            let [direct, copied] = ["'perf.data'", "'copy.parquet'"]
                .map(|table| format!("FROM {}", call.replace("{}", &rows.replace("{}", table))));
            assert_eq!(sandbox.rows(&direct), sandbox.rows(&copied), "{direct}");
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_join_does_not_hold_the_listing_of_a_large_binary() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("truncate -s 9M spin");
    sandbox.record("", "./spin both 0.2");
    let sampled = sandbox.value("SELECT count(*) FROM 'perf.data' WHERE dso = 'spin' AND symbol NOT LIKE '%@plt'");
    let instructions = sandbox.value("SELECT count(*) FROM analyze('./spin')");
    let joined =
        "SELECT count(ip) FILTER (WHERE s.symbol NOT LIKE '%@plt') AS samples, count(DISTINCT a.address) AS listed
                  FROM analyze('./spin') a LEFT JOIN 'perf.data' s USING (file, address)";
    assert!(sandbox.run(&format!("EXPLAIN FORMAT indent {joined}")).stdout.contains("Right Join"));
    assert_eq!(sandbox.row(joined), json!({"samples": sampled, "listed": instructions}));

    let listing = "SELECT name, index, samples FROM analyze('./spin', recording => 'perf.data')";
    assert_eq!(sandbox.rows(listing), sandbox.rows(&format!("{listing} ORDER BY name, index")));
}

#[test]
fn summary_and_compare_keep_little_of_each_row() {
    let sandbox = Sandbox::new();
    let rows = |count: u32| {
        format!(
            "(SELECT if(value % 2 = 0, 'a', 'b') AS name, repeat('long ', 200) || value % 2 AS inputs, value // 1000 AS run,
                     'one' AS measurement_id, 100 + value % 2 * 50 AS cycles FROM generate_series(0, {}))",
            count - 1
        )
    };
    let limited = |sql: String| sandbox.perfql(&["--format", "jsonl", "--memory-limit", "12M", "-c", &sql]);
    let summary = limited(format!("SELECT name, n, p50 FROM summary({})", rows(100_000))).rows();
    assert_eq!(
        summary,
        [json!({"name": "a", "n": 50_000, "p50": 100.0}), json!({"name": "b", "n": 50_000, "p50": 150.0})]
    );
    let compared =
        limited(format!("SELECT n_baseline, round(change, 9) AS change FROM compare({})", rows(100_000))).rows();
    assert_eq!(compared, [json!({"n_baseline": 100, "change": 0.5})]);
    limited(format!("FROM summary({})", rows(300_000))).says("--memory-limit");
}

#[test]
fn a_scan_stands_still_while_a_program_is_measured() {
    let sandbox = Sandbox::new();
    // It prints how many ticks of CPU time perfql used during half a second of its run.
    sandbox.write(
        "watch.sh",
        "ticks() { cut -d ' ' -f 14 /proc/$PPID/stat; }; sleep 0.5; before=$(ticks); sleep 0.5; echo $(($(ticks) - before))",
    );
    sandbox
        .rows("COPY (SELECT value FROM generate_series(1, 400000)) TO 'x.parquet'; COPY (FROM 'x.parquet') TO 'x.csv'");
    for file in ["x.parquet", "x.csv"] {
        let sql = format!(
            "SELECT sum(n) AS n FROM (
                 SELECT count_if(reverse(repeat(value::text, 20)) <> '') AS n FROM '{file}'
                 UNION ALL SELECT count(*) FROM counting('sh watch.sh', events => 'duration_time', stdout => 'ticks'))"
        );
        assert_eq!(sandbox.row(&sql)["n"], 400_001);
        let ticks: u32 = sandbox.sh("cat ticks").trim().parse().unwrap();
        assert!(ticks <= 8, "{file}: {ticks}");
    }
}
