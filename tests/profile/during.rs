//! Samples and waits with the calls around them, and calls on a timeline.

use serde_json::{Value, json};

use crate::support::{Sandbox, has_program, kernel_allows, skip};

fn with_program(build: &str) -> Option<Sandbox> {
    if !kernel_allows("cpu-clock") {
        skip("perf events are not allowed");
        return None;
    }
    let sandbox = Sandbox::new();
    sandbox.sh(build);
    Some(sandbox)
}

const REQUESTS: &str = "cc -O2 -pthread $FIXTURES/requests.c";

#[test]
fn each_row_has_the_call_that_its_stack_shows_on_the_programs_own_clock() {
    let Some(sandbox) = with_program(REQUESTS) else { return };
    let rows = sandbox.rows(
        "CREATE TABLE s AS FROM sampling('./a.out 600', events => ['wall-clock', 'calls'], during => ['handle', 'planted_spin'],
             call_graph => 'dwarf', frequency => 5000, stdout => 'log.csv');
         SELECT count(*) AS calls, count(DISTINCT request) AS requests FROM s JOIN 'log.csv' log USING (tid)
         WHERE event = 'calls' AND during.name = 'handle' AND during.start BETWEEN began - 2000 AND began + took
             AND during.duration_time <= took + 100;
         SELECT during.name AS name, count(DISTINCT during.call_id) AS calls FROM s WHERE list_contains(stack, 'planted_sleep') GROUP BY 1;
         SELECT during.name AS name, count(DISTINCT during.call_id) AS calls FROM s
         WHERE list_contains(stack, 'planted_spin') AND during.name = 'planted_spin' GROUP BY 1;
         SELECT count(during) AS inside, count(*) > 0 AS any FROM s WHERE list_contains(stack, 'between_requests');
         SELECT count(*) AS astray FROM s WHERE list_contains(stack, 'parse') AND during.name IS DISTINCT FROM 'handle'",
    );
    let expected = [
        json!({"calls": 600, "requests": 600}),
        json!({"name": "handle", "calls": 3}),
        json!({"name": "planted_spin", "calls": 3}),
        json!({"inside": 0, "any": true}),
        json!({"astray": 0}),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn stacks_unwind_through_patched_code_and_the_probes_have_no_rows() {
    let source = "__attribute__((noipa)) long tiny(long x) { return x * x + 1; }
        __attribute__((noipa)) long outer(long x) { for (int turn = 0; turn < 3000000; turn++) x = tiny(x) * x; return x; }
        int main() { return outer(3) == 1; }";
    let Some(sandbox) = with_program(&format!("echo '{source}' | cc -O2 -fno-omit-frame-pointer -x c -")) else {
        return;
    };
    for call_graph in ["dwarf", "fp"] {
        let ran = sandbox.run(&format!(
            "SELECT count_if(symbol = 'tiny') > 0 AS has_tiny, count_if(symbol IS NULL AND ip < 0x800000000000) AS unnamed,
                 count_if(symbol = 'tiny' AND stack[1:3] <> ['tiny', 'outer', 'main'] OR symbol = 'outer' AND stack[2] <> 'main') AS broken
             FROM sampling('./a.out', events => 'cpu-clock', frequency => 10000, during => ['tiny', 'outer'], call_graph => '{call_graph}')
             WHERE during IS NOT NULL"
        ));
        assert_eq!(ran.rows(), [json!({"has_tiny": true, "unnamed": 0, "broken": 0})], "{call_graph}");
        assert!(ran.stderr.contains("in the probes, and are left out"), "{}", ran.stderr);
    }
}

#[test]
fn a_tracked_command_ends_as_any_other_does() {
    let Some(sandbox) = with_program(REQUESTS) else { return };
    let endless = "sampling('./a.out 10000000', events => 'cpu-clock', during => 'handle'";
    assert_eq!(sandbox.rows(&format!("SELECT during FROM {endless}) LIMIT 5")).len(), 5);
    let count =
        |ending: &str| sandbox.run(&format!("SELECT count(during) > 0 AS any FROM {endless}, {ending} => '1s')"));
    let (stopped, timed_out) = (count("duration"), count("timeout"));
    assert!(stopped.rows()[0]["any"] == true && !stopped.stderr.contains("timeout"), "{stopped:?}");
    assert!(timed_out.rows()[0]["any"] == true && timed_out.stderr.contains("timeout"), "{timed_out:?}");
    sandbox.fails(&format!("FROM {endless}, runs => 2)"), &["one run"]);
    sandbox.fails(&format!("FROM {endless}, save => 'x.data')"), &["Parquet"]);
    sandbox.fails("FROM sampling('./a.out 1', during => 'handel')", &["handle"]);
    sandbox.fails("FROM sampling('./a.out 1', events => 'cpu-clock,calls')", &["during"]);
}

#[test]
fn the_slow_calls_report_finds_the_planted_causes() {
    let Some(sandbox) = with_program(REQUESTS) else { return };
    let settings = ["--set", "command=./a.out 1000", "--set", "function=handle", "--set", "slower_than_ms=18"];
    let rows = sandbox.perfql(&[&["report", "slow_calls", "--format", "jsonl"], &settings[..]].concat()).rows();
    let calls = |kind: &str| rows.iter().find(|row| row["kind"] == kind).unwrap()["calls"].as_u64().unwrap();
    assert!(calls("slow") >= 10 && calls("slow") + calls("typical") == 1000, "{rows:?}");
    let has = |state: &str, function: &str| {
        rows.iter()
            .any(|row| row["state"] == state && row["stack"].as_str().is_some_and(|stack| stack.contains(function)))
    };
    assert!(has("running", "planted_spin < handle") && has("blocked", "planted_sleep < handle"), "{rows:?}");
    assert!(!has("blocked", "between_requests"), "{rows:?}");

    let none_slow = ["--set", "command=./a.out 10", "--set", "function=handle", "--set", "slower_than_ms=100000"];
    sandbox.perfql(&[&["report", "slow_calls"], &none_slow[..]].concat()).says("no slow call has a sample");
}

#[test]
fn calls_are_nested_slices_of_a_trace() {
    let sandbox = super::build("g++ -O2");
    sandbox.rows(
        "CREATE TABLE calls AS FROM profile('./a.out calls', functions => ['main', 'fib']);
         COPY calls TO 'x.trace.json'; COPY calls TO 'x.json.gz'",
    );
    let trace: Value = serde_json::from_str(&sandbox.sh("cat x.trace.json")).unwrap();
    let span = |event: &Value| {
        let [start, length] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round() as i64);
        (start, start + length)
    };
    let spans = Vec::from_iter(trace["traceEvents"].as_array().unwrap().iter().map(span));
    assert_eq!(spans.len(), 178);
    assert!(spans.iter().all(|a| spans.iter().all(|b| !(a.0 < b.0 && b.0 < a.1 && a.1 < b.1))), "two slices cross");
    sandbox.fails("COPY (SELECT 1 AS name) TO 'y.trace.json'", &["start", "finish"]);

    if has_program("profiler-cli") {
        let markers =
            sandbox.sh("export HOME=$PWD PROFILER_CLI_SESSION_DIR=$PWD/sessions PROFILER_CLI_NO_SYMBOLICATE=1
             trap 'profiler-cli stop --all >&2' EXIT
             profiler-cli load --session s x.json.gz >&2 || true
             for _ in $(seq 60); do profiler-cli profile info --session s >&2 && break; sleep 0.5; done
             profiler-cli thread markers --session s");
        assert!(markers.lines().any(|line| line.contains("fib") && line.contains("177")), "{markers}");
    }
}

#[test]
fn a_recursive_call_is_a_part_of_the_outermost_one() {
    let program = "#include <unistd.h>
        void down(int depth, int is_slow) { if (depth) down(depth - 1, is_slow); else if (is_slow) usleep(200000); }
        int main() { for (int call = 0; call < 20; call++) down(2, call == 7); }";
    let Some(sandbox) = with_program(&format!("echo '{program}' | cc -x c -")) else { return };
    let settings = ["--set", "function=down", "--set", "slower_than_ms=190", "--", "./a.out"];
    let rows = sandbox.perfql(&[&["report", "slow_calls", "--format", "jsonl"], &settings[..]].concat()).rows();
    assert_eq!([&rows[0]["calls"], &rows[1]["calls"]], [19, 1], "{rows:?}");
    assert!(rows.iter().any(|row| row["state"] == "blocked" && row["extra_ms"].as_f64() > Some(190.0)), "{rows:?}");
}
