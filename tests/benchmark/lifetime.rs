//! When a call is measured, and that nothing outlives its statement.

use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::{FEW, with_targets};
use crate::support::{PERFQL, Sandbox};

fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(60), "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

const FORKS_AND_HANGS: &str = "FROM benchmark('t:forks_and_hangs', data => {}, timeout => '100s');";

fn hanging_processes(sandbox: &Sandbox) -> Vec<String> {
    wait_for("the target", || std::fs::read_to_string(sandbox.path("pids")).ok())
        .split(' ')
        .map(str::to_owned)
        .collect()
}

fn wait_until_gone(pids: &[String]) {
    let is_gone =
        |pid: &String| std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z"));
    wait_for("the target's end", || pids.iter().all(is_gone).then_some(()));
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

#[test]
fn planning_runs_nothing() {
    let sandbox = with_targets();
    let call = "benchmark('t:crashes', stdout => 'made', save => 'saved')";
    sandbox.rows(&format!(
        "EXPLAIN FROM {call}; DESCRIBE {call}; CREATE VIEW v AS FROM {call}; DESCRIBE v; SELECT data.* FROM v LIMIT 0"
    ));
    assert_eq!(sandbox.sh("ls"), "t\n");
    let refused = sandbox.perfql(&["--no-run", "-c", "FROM benchmark('nop')"]);
    assert!(refused.status == Some(1) && refused.stderr.contains("--no-run"));
}

#[test]
fn a_call_is_measured_once_in_each_statement() {
    let call = format!("benchmark('nop', {FEW})");
    let distinct = |query: &str| format!("SELECT count(DISTINCT id) AS n FROM ({query}) AS ids(id)");
    let rows = Sandbox::new().rows(&[
        format!("CREATE VIEW v AS FROM {call}; CREATE TABLE earlier AS FROM v"),
        distinct(&format!("WITH b AS (FROM {call}) SELECT measurement_id FROM b UNION ALL SELECT max(measurement_id) FROM b WHERE cycles >= 0")),
        distinct("SELECT measurement_id FROM v UNION ALL SELECT (SELECT min(measurement_id) FROM v)"),
        distinct("WITH RECURSIVE r(n, id) AS (SELECT 0, min(measurement_id) FROM v UNION ALL SELECT n + 1, measurement_id FROM r, v WHERE n < 2) SELECT id FROM r"),
        distinct("SELECT measurement_id FROM v UNION ALL SELECT measurement_id FROM earlier"),
        format!("SELECT CAST((SELECT max(measurement_id) FROM {call}) <> (SELECT max(measurement_id) FROM {call}) AS INT) + 1 AS n"),
    ].join("; "));
    assert_eq!(rows, [1, 1, 1, 2, 2].map(|n| json!({"n": n})));
}

#[test]
fn two_calls_never_overlap() {
    let sandbox = with_targets();
    let call = format!("benchmark('t:holds_lock', data => {{}}, {FEW})");
    assert_eq!(
        sandbox.row(&format!("SELECT count(*) AS n FROM (FROM {call} UNION ALL FROM {call} UNION ALL FROM {call})"))["n"],
        12
    );
}

#[test]
fn ending_perfql_ends_its_children() {
    for ending in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let sandbox = with_targets();
        let mut perfql = sandbox.command(PERFQL).args(["-c", FORKS_AND_HANGS]).stderr(Stdio::null()).spawn().unwrap();
        let pids = hanging_processes(&sandbox);
        signal(&perfql, ending);
        assert!(!perfql.wait().unwrap().success());
        wait_until_gone(&pids);
    }
}

#[test]
fn the_repl_outlives_a_crash_and_a_cancelled_hang() {
    let sandbox = with_targets();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let side = || Stdio::from(terminal.slave.try_clone().unwrap());
    let mut perfql =
        sandbox.command(PERFQL).env("TERM", "dumb").stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
    drop(terminal.slave);
    let mut keyboard = std::fs::File::from(terminal.master);
    writeln!(keyboard, "FROM benchmark('t:crashes');\n{FORKS_AND_HANGS}").unwrap();
    let pids = hanging_processes(&sandbox);
    signal(&perfql, Signal::SIGINT);
    wait_until_gone(&pids);
    writeln!(keyboard, "SELECT 6000 *\n 7 AS answer;\n.quit").unwrap();
    let mut screen = Vec::new();
    // It ends with an error, when the other side closes.
    let _ = keyboard.read_to_end(&mut screen);
    let screen = String::from_utf8_lossy(&screen);
    assert!(["SIGSEGV", "cancelled", "42000"].iter().all(|part| screen.contains(part)), "{screen}");
    assert!(perfql.wait().unwrap().success());
}
