//! `call => 'all'`.

use serde_json::json;

use super::{number, with_caller, with_objects};
use crate::support::{Sandbox, has_program};

/// The calls that the rows cover, and the threads that made them.
fn calls_and_threads(sandbox: &Sandbox, arguments: &str) -> (f64, f64) {
    let row = sandbox.row(&format!(
        "SELECT sum(operations) AS calls, count(DISTINCT harness.tid) AS threads, sum(cycles) AS cycles
         FROM benchmark({arguments}, call => 'all')"
    ));
    assert!(number(&row["cycles"]) > 0.0, "{arguments}: {row}");
    (number(&row["calls"]), number(&row["threads"]))
}

#[test]
fn every_outermost_call_is_counted_once() {
    let sandbox = with_caller();
    for (target, what, calls, threads) in [
        ("work", "work", 5000, 1),
        ("work", "threads", 15000, 3),
        ("work", "forks", 10000, 2),
        ("count_down", "count_down", 5000, 1),
        ("forwards", "forwards", 5000, 1),
        ("forwards_to_libc", "forwards_to_libc", 5000, 1),
        ("descends", "descends", 5000, 1),
        ("jumps_out", "jumps_out", 5000, 1),
        ("checks_state", "checks_state", 5000, 1),
        ("ten_begin..ten_end", "has_region", 5000, 1),
    ] {
        let arguments = format!("'caller:{target}', args => ['{what}', '5000']");
        assert_eq!(calls_and_threads(&sandbox, &arguments), (calls.into(), threads.into()), "{arguments}");
    }
    assert_eq!(calls_and_threads(&with_objects(), "'objects:throws_if_odd'"), (100.0, 1.0));
}

#[test]
fn a_librarys_function_is_timed_in_the_command_that_calls_it() {
    let sandbox = with_caller();
    assert_eq!(calls_and_threads(&sandbox, "'libm.so.6:cbrt', command => './caller library 300'"), (300.0, 1.0));
    let strlen =
        |calls| calls_and_threads(&sandbox, &format!("'libc.so.6:strlen', command => './caller strlen {calls}'")).0;
    assert_eq!(strlen(700) - strlen(200), 500.0);
    sandbox.fails("FROM benchmark('libm.so.6:cbrt', call => 'all')", &["is in a library", "command =>"]);
    sandbox.fails("FROM benchmark('libm.so.6:cbrt', call => 'all', command => './caller')", &["never loaded"]);
}

#[test]
fn rows_are_stretches_whose_mean_keeps_the_rare_call() {
    let sandbox = with_caller();
    let all = "'caller:touches', call => 'all', args => ['touches', '1000'], events => 'page-faults'";
    let each =
        sandbox.rows(&format!("SELECT call, page_faults FROM benchmark({all}, operations => 1) WHERE call IN (9, 10)"));
    assert_eq!(each, [json!({"call": 9, "page_faults": 1.0}), json!({"call": 10, "page_faults": 101.0})]);
    // Rows of 7 calls, and a last one of 6, hold different numbers of the slow ones.
    let row = sandbox.row(&format!("FROM summary(benchmark({all}, operations => 7))"));
    assert!((number(&row["cost"]) - 11.0).abs() < 0.01 && row["mean"] == row["cost"], "{row}");
    assert_eq!((&row["total_operations"], &row["call"]), (&json!(1000), &json!(null)));
    assert_eq!(row["inputs"], "all calls, with the arguments touches 1000");
}

#[test]
fn two_builds_are_compared_and_drawn_by_their_means() {
    let sandbox = with_objects();
    sandbox.sh("c++ -O2 -DSLOW $FIXTURES/objects.cpp -o slow");
    let both = "['objects:sort_numbers', 'slow:sort_numbers'], name => ['old', 'new'], call => 'all'";
    let rows = sandbox.rows(&format!(
        "CREATE TABLE t AS FROM benchmark({both}, operations => 4);
         SELECT verdict, method, candidate_value FROM compare(t, events => 'cycles');
         SELECT sum(cycles) / sum(operations) AS mean FROM t WHERE name = 'new';
         COPY t TO 'means.svg'"
    ));
    assert_eq!((&rows[0]["verdict"], &rows[0]["method"]), (&json!("higher"), &json!("paired")));
    assert!((number(&rows[0]["candidate_value"]) / number(&rows[1]["mean"]) - 1.0).abs() < 0.2, "{rows:?}");
    assert!(sandbox.sh("cat means.svg").contains("the mean of all its calls"));

    let check = |more: &[&str]| {
        let targets = ["report", "regression", "--set", "old=objects:sort_numbers", "--set", "new=slow:sort_numbers"];
        sandbox.perfql(&[&targets, more].concat())
    };
    for inputs in [
        &["--set", "call=all"][..],
        &["--set", "call=3"],
        &["--set", "data={arg0: repeat('abcd', 3000), arg1: 3000}", "--set", "setup=fill"],
    ] {
        let ran = check(inputs);
        assert!(ran.status == Some(1) && ran.stderr.contains("regression: latency cycles went from"), "{ran:?}");
    }
    let ran = check(&[]);
    assert!(ran.status == Some(1) && ran.stderr.contains("needs real inputs"), "{ran:?}");
}

#[test]
fn a_program_that_does_not_make_the_calls_gets_no_figure() {
    let sandbox = with_caller();
    sandbox.fails("FROM benchmark('caller:never', call => 'all')", &["never is never called", "0 calls"]);
    sandbox.fails("FROM benchmark('caller:work', call => 'all', args => ['crashes'])", &["SIGABRT"]);
    sandbox.fails("FROM benchmark('caller:work', call => 'all', data => {})", &["call takes no data"]);
    sandbox.fails("FROM benchmark('caller:work', call => 'all', config => {dcache: 'cold'})", &["call => N"]);
    sandbox.fails("FROM benchmark('caller:work', call => 0)", &["the number of a call, from 1"]);
    sandbox.fails("FROM benchmark('nop', call => 1)", &["no program calls a snippet"]);
    if has_program("go") {
        sandbox.write("main.go", "package main\n\nfunc main() { println(1) }\n");
        sandbox.sh("GOCACHE=$PWD/cache go build -o program main.go");
        sandbox.fails("FROM benchmark('program:main.main', call => 'all')", &["Go"]);
        sandbox.fails("FROM profile('./program')", &["Go"]);
    }
}
