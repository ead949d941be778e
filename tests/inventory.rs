//! `symbols`, `cpus`, `events` and `preflight`, against the system's own tools.

use serde_json::json;

use crate::support::Sandbox;

#[test]
fn symbols_agree_with_nm_and_addr2line() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 -g $LIB/../examples/fizz_buzz.c");
    let row = sandbox.row("SELECT kind, address, size, source_file, line FROM symbols('a.out') WHERE name = 'hash'");
    let by_nm = sandbox.sh("nm -S -t d a.out | awk '$4 == \"hash\" { print $1 + 0, $2 + 0 }'");
    assert_eq!(format!("{} {}", row["address"], row["size"]), by_nm.trim());
    let place = sandbox.sh(&format!("addr2line -e a.out {:#x}", row["address"].as_u64().unwrap()));
    assert!(place.starts_with(&format!("{}:{}", row["source_file"].as_str().unwrap(), row["line"])), "{place} {row}");
    assert_eq!(row["kind"], "function");
    sandbox.fails("FROM symbols('.')", &["not a regular file"]);
}

#[test]
fn cpus_agree_with_getconf() {
    let sandbox = Sandbox::new();
    let row = sandbox.row("SELECT count(*) AS online, count(model) AS named FROM cpus()");
    let online: u64 = sandbox.sh("getconf _NPROCESSORS_ONLN").trim().parse().unwrap();
    assert_eq!(row, json!({"online": online, "named": online}));
}

#[test]
fn events_have_kinds_and_descriptions() {
    let sql = "SELECT kind FROM events() WHERE name IN ('cycles', 'L1-dcache-load-misses', 'page-faults', 'duration_time') AND description <> '' ORDER BY 1";
    assert_eq!(Sandbox::new().rows(sql), ["cache", "hardware", "software", "tool"].map(|kind| json!({"kind": kind})));
}

#[test]
fn preflight_agrees_with_events_and_gives_a_remedy_for_each_warning() {
    let sandbox = Sandbox::new();
    let rows = sandbox.rows("FROM preflight()");
    for name in ["kernel", "pmu", "rdpmc", "paranoid", "governor", "turbo", "smt", "hypervisor", "noise"] {
        let row = rows.iter().find(|row| row["name"] == name).unwrap();
        assert!(row["detail"].is_string() && (row["status"] == "warn") == row["remedy"].is_string(), "{row}");
    }
    let has_pmu = sandbox.row("SELECT available FROM events() WHERE name = 'cycles'")["available"] == true;
    assert_eq!(rows[1]["status"] == "ok", has_pmu);
    assert_eq!(rows[0]["detail"], sandbox.sh("uname -r").trim());
}

#[test]
fn the_self_test_counts_a_known_loop() {
    let Some(sandbox) = crate::support::recording::with_programs() else { return };
    let row = sandbox.row("FROM preflight() WHERE name = 'self_test'");
    assert!(row["detail"].as_str().unwrap().contains("page-faults: 500 of 500"), "{row}");
}

#[test]
fn the_deeper_self_test_fails_nothing_and_says_what_it_skips() {
    let Some(sandbox) = crate::support::recording::with_programs() else { return };
    let rows = sandbox.perfql(&["report", "self_test", "--format", "jsonl"]).rows();
    let status = |name: &str| rows.iter().find(|row| row["name"] == name).map(|row| row["status"].as_str().unwrap());
    assert_eq!(["kernel", "page-faults", "sampling by timer"].map(status), ["info", "ok", "ok"].map(Some), "{rows:#?}");
    assert_eq!(status("hardware counters").is_some(), status("multiplexing").is_none());
    assert!(rows.iter().all(|row| row["status"] != "failed"), "{rows:#?}");
}
