//! Commands, lists of files and other tools' results mean what they seem to.

use serde_json::json;

use crate::support::Sandbox;

#[test]
fn a_command_that_needs_a_shell_is_refused_with_the_form_that_works() {
    let sandbox = Sandbox::new();
    sandbox.sh("echo three > in.txt");
    for function in ["counting", "sampling"] {
        let advice = r#"shell syntax <, but no shell runs it. Write sh -c "wc -c < in.txt""#;
        sandbox.fails(&format!("FROM {function}('wc -c < in.txt')"), &[advice]);
    }
    sandbox.fails("FROM counting(['touch ran', 'true && false'])", &["shell syntax &&"]);
    assert!(!sandbox.path("ran").exists());
    sandbox.rows(
        r#"FROM counting('sh -c "wc -c < in.txt"', stdout => 'a'); FROM counting('echo', args => '<', stdout => 'b')"#,
    );
    assert_eq!(sandbox.sh("cat a b"), "6\n<\n");
}

#[test]
fn failed_runs_get_no_verdict() {
    let sandbox = Sandbox::new();
    let result =
        |command, seconds: f64, codes| json!({"command": command, "times": vec![seconds; 4], "exit_codes": codes});
    let results = [
        result("good", 1.0, json!([0, 0, 0, 0])),
        result("broken", 0.05, json!([1, 1, 1, 1])),
        result("flaky", 0.5, json!([0, 0, 139, 0])),
        result("killed", 0.5, json!([null, null, null, null])),
        result("quick", 0.5, json!([0, 0, 0, 0])),
    ];
    sandbox.write("h.json", json!({"results": results}).to_string());
    let ran = sandbox.run("SELECT [candidate, verdict, change::TEXT, significant::TEXT] AS row FROM compare('h.json')");
    let rows: Vec<_> = ran.rows().iter().map(|row| row["row"].clone()).collect();
    let none = |name| json!([name, "inconclusive", null, "false"]);
    assert_eq!(rows, [none("broken"), none("flaky"), none("killed"), json!(["quick", "lower", "-0.5", "true"])]);
    assert!(ran.stderr.contains("every run of 'broken' failed, with exit code 1"), "{}", ran.stderr);
    let waived = "FROM compare(SELECT * EXCLUDE (exit_code) FROM runs('h.json')) WHERE candidate = 'broken'";
    assert_eq!(sandbox.row(waived)["verdict"], "lower");

    sandbox.rows("FROM counting(['sleep 0.02', 'false'], runs => 4, events => 'duration_time', save => 'saved')");
    let ran = sandbox.run("FROM compare('saved')");
    assert_eq!(ran.rows()[0]["verdict"], "inconclusive");
    assert!(ran.stderr.contains("every run of 'false' failed"), "{}", ran.stderr);
    assert!(sandbox.run("FROM summary('saved')").stderr.contains("every run of 'false' failed"));
    // A program that perfql itself stops after `duration` has not failed.
    assert_eq!(
        sandbox.row("SELECT exit_code FROM counting('sleep 60', duration => '10ms')"),
        json!({"exit_code": null})
    );
}

#[test]
fn the_first_file_of_a_list_is_the_baseline() {
    let sandbox = Sandbox::new();
    sandbox.write("before.csv", "100,,faults,9,100.00,,\n".repeat(3));
    sandbox.write("after.csv", "150,,faults,9,100.00,,\n".repeat(3));
    sandbox.sh("touch -d 2020-01-01 after.csv");
    for rows in ["runs(['before.csv', 'after.csv'])", "['before.csv', 'after.csv']", "kept"] {
        let row = sandbox.row(&format!(
            "CREATE TABLE kept AS FROM runs(['before.csv', 'after.csv']) ORDER BY name;
             SELECT baseline, event, change FROM compare({rows})"
        ));
        assert_eq!(row, json!({"baseline": "before", "event": "faults", "change": 0.5}), "{rows}");
    }
    assert_eq!(sandbox.row("FROM compare(['after.csv', 'before.csv'])")["baseline"], "after");
}

#[test]
fn a_file_is_read_once_and_an_old_one_only_when_named() {
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir d; echo '7,,faults,9,100.00,,' | tee d/x.csv > d/x.csv.old; ln -s x.csv d/latest; ln -s d e");
    for paths in
        ["'d'", "'d/*'", "['d/x.csv', './d/x.csv']", "['d', 'e/x.csv', 'd/*.csv']", "'d/*.old'", "'d/x.csv.old'"]
    {
        assert_eq!(sandbox.number(&format!("SELECT sum(faults) FROM runs({paths})")), 7.0, "{paths}");
    }
    assert_eq!(sandbox.number("SELECT sum(faults) FROM runs(['d', 'd/x.csv.old'])"), 14.0);
    for format in ["csv", "json", "parquet"] {
        sandbox.rows(&format!("COPY (SELECT 7 AS a) TO '{format}/x.{format}'"));
        sandbox.sh(&format!("cd {format}; cp x.{format} x.{format}.old; ln -s x.{format} latest.{format}"));
        assert_eq!(sandbox.number(&format!("SELECT sum(a) FROM '{format}/*'")), 7.0, "{format}");
    }
    assert_eq!(sandbox.number("SELECT sum(a) FROM 'parquet'"), 7.0);
    sandbox.sh("mkdir r");
    let record = "SELECT count(*) FROM sampling('sh -c ''seq 3000000''', events => 'cpu-clock', save => 'r/perf.data')";
    let counts = [sandbox.number(record), sandbox.number(record)];
    assert_eq!(sandbox.number("SELECT count(*) FROM samples(['r', 'r/perf.data'])"), counts[1]);
    assert_eq!(sandbox.number("SELECT count(*) FROM 'r/perf.data.old'"), counts[0]);
}

#[test]
fn a_unit_comes_from_the_source_and_not_from_a_word_in_a_name() {
    let sandbox = Sandbox::new();
    let units =
        |rows: &str| sandbox.row(&format!("SELECT array_agg(unit) AS units FROM summary({rows})"))["units"].clone();
    let measured = "counting('true', events => 'duration_time')";
    assert_eq!(units(&format!("SELECT name, duration_time AS wall FROM {measured}")), json!(["ns"]));
    assert_eq!(units(&format!("SELECT name, duration_time / 1e6 AS duration_time FROM {measured}")), json!([null]));
    assert_eq!(
        units("SELECT 'a' AS name, 5 AS build_time, 3 AS latency_ms, 2 AS instructions"),
        json!([null, null, "count"])
    );

    sandbox.rows(&format!(
        "CREATE TABLE t(name TEXT, duration_time INT) AS VALUES ('a', 1500000);
         COPY t TO 'named.svg' OPTIONS (chart bar); COPY (SELECT name, max_rss AS peak FROM {measured}) TO 'traced.svg'"
    ));
    assert!(sandbox.sh("cat named.svg").contains("a: 1.5M"));
    assert!(sandbox.sh("cat traced.svg").contains("iB"));
}
