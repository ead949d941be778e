//! `counting`, on programs that fault in a known number of pages.

use serde_json::json;

use crate::support::recording::{assert_near, wait_until, with_perf, with_programs};
use crate::support::{Sandbox, Value, kernel_allows, skip, skip_on_this_machine};

fn numbers(rows: &[Value], column: &str) -> Vec<f64> {
    rows.iter().map(|row| row[column].as_f64().unwrap_or_else(|| panic!("{column} of {row}"))).collect()
}

/// A sandbox in which a command can be counted by thread.
fn with_thread_counts() -> Option<Sandbox> {
    let sandbox = with_perf()?;
    if !sandbox.kernel_reports_counts_at_exit() {
        skip_on_this_machine("this kernel does not report a thread's counts as it ends");
        return None;
    }
    Some(sandbox)
}

#[test]
fn counts_agree_with_perf_stat_from_exec_through_threads_and_children() {
    let Some(sandbox) = with_perf() else { return };
    for (command, pages) in [
        ("./touch 10000", 10_000.0),
        ("./touch 10000 2", 20_000.0),
        ("sh -c \"./touch 9000; ./touch 3000 2\"", 15_000.0),
    ] {
        let theirs = sandbox.sh(&format!("perf stat -x, -e page-faults {command} 2>&1 | cut -d, -f1"));
        let ours = sandbox.number(&format!("SELECT page_faults FROM counting('{command}')"));
        assert_near(ours, theirs.trim().parse().unwrap(), 0.01);
        assert!((pages..pages + 600.0).contains(&ours), "{ours}");
    }
    let theirs = sandbox.sh("perf stat -x, -e page-faults ./touch 0 2>&1 | cut -d, -f1");
    assert_near(sandbox.number("SELECT page_faults FROM counting('./touch 0')"), theirs.trim().parse().unwrap(), 0.25);
}

#[test]
fn an_event_that_cannot_be_counted_is_null_with_a_reason() {
    let Some(sandbox) = with_programs() else { return };
    let ran = sandbox.run("FROM counting('./spin both 0.05', detailed => true)");
    let row = &ran.rows()[0];
    let number = |column: &str| row[column].as_f64().unwrap();
    assert!(
        number("task_clock") >= 45e6
            && number("duration_time") >= 50e6
            && number("user_time") + number("system_time") >= 45e6,
        "{row}"
    );
    assert_eq!((&row["running"]["task_clock"], &row["exit_code"], &row["run"]), (&json!(1.0), &json!(0), &json!(0)));
    for column in [
        "cycles",
        "instructions",
        "branches",
        "branch_misses",
        "l1_dcache_loads",
        "llc_load_misses",
        "context_switches",
    ] {
        let is_explained = ran.stderr.to_lowercase().contains(&column.replace('_', "-"));
        assert!(row.get(column).unwrap().is_null() == is_explained, "{column}: {row} {}", ran.stderr);
    }
}

#[test]
fn max_rss_is_the_programs_and_not_perfqls() {
    let Some(sandbox) = with_programs() else { return };
    let page = sandbox.sh("getconf PAGESIZE").trim().parse::<f64>().unwrap();
    let rows = sandbox
        .rows("CREATE TABLE big AS FROM range(8000000); SELECT max_rss FROM counting(['./touch 0', './touch 10000'])");
    // The kernel keeps the total in batches, so two readings differ by some dozens of pages.
    let own = sandbox.sh("cc $FIXTURES/peak.c -o peak; ./peak").trim().parse::<f64>().unwrap() * 1024.0;
    let ours = sandbox.number("SELECT max_rss FROM counting('./peak')");
    assert!(
        (ours - own).abs() < 200.0 * page && numbers(&rows, "max_rss")[0] < own + 300.0 * page,
        "{own} {ours} {rows:?}"
    );
    assert_near(numbers(&rows, "max_rss")[1], 10_000.0 * page, 0.1);
}

#[test]
fn max_rss_is_not_added_up_over_threads() {
    let Some(sandbox) = with_thread_counts() else { return };
    let row = sandbox.row(
        "CREATE TABLE t AS FROM counting('./touch 100 2', events => 'page-faults', per => 'thread');
         SELECT mean, (SELECT max(max_rss) FROM t) AS peak FROM summary(t, 'max_rss')",
    );
    assert_eq!(row["mean"].as_f64(), row["peak"].as_f64());
}

#[test]
fn commands_are_interleaved_after_their_warm_up() {
    let Some(sandbox) = with_programs() else { return };
    let rows = sandbox.rows(
        "SELECT name, run FROM counting(['sh -c \"echo a >> log\"', 'sh -c \"echo b >> log\"'], name => ['a', 'b'], runs => 3, warmup => 2, save => 'runs')",
    );
    let log = sandbox.sh("cat log");
    let log: Vec<_> = log.lines().collect();
    assert_eq!(log.len(), 10);
    assert!(log.chunks(2).all(|round| round[0] != round[1]));
    assert_eq!(rows, (0..6).map(|row| json!({"name": (["a", "b"][row % 2]), "run": row / 2})).collect::<Vec<_>>());
    assert_eq!(sandbox.value("SELECT count(*) FROM 'runs/*.parquet'"), 6);
    assert_eq!(sandbox.value("SELECT count(DISTINCT name) FROM counting(['true', 'true'])"), 2);
}

#[test]
fn threads_cpus_and_intervals_divide_the_count() {
    let Some(sandbox) = with_thread_counts() else { return };
    let rows = |arguments: &str| {
        sandbox.rows(&format!("FROM counting('./touch 8000 3', events => '{{page-faults,task-clock}}', {arguments})"))
    };
    let faults = numbers(&rows("per => 'thread'"), "page_faults");
    assert_eq!(faults.len(), 4);
    assert_eq!(faults.iter().filter(|faults| (8000.0..8020.0).contains(*faults)).count(), 3, "{faults:?}");
    assert!(faults.iter().any(|faults| (20.0..500.0).contains(faults)), "{faults:?}");

    let by_cpu = rows("per => 'cpu'");
    assert_eq!(by_cpu.len() as f64, sandbox.number("SELECT count(*) FROM cpus()"));
    assert_near(numbers(&by_cpu, "page_faults").iter().sum(), 24_000.0, 0.01);

    let intervals = rows("interval => '2ms'");
    assert!(intervals.len() > 1);
    assert_near(numbers(&intervals, "page_faults").iter().sum(), 24_000.0, 0.01);
    assert_eq!(Some(numbers(&intervals, "duration_time").iter().sum()), numbers(&intervals, "time").pop());
    assert_eq!(intervals.iter().filter(|row| row["exit_code"] == 0).count(), 1);
}

#[test]
fn the_first_thread_is_not_charged_with_a_child_that_outlives_the_command() {
    let Some(sandbox) = with_thread_counts() else { return };
    sandbox.write(
        "leave.sh",
        "(setsid sh -c 'touch ready; while [ -e ready ]; do sleep 0.05; done' &)\nuntil [ -e ready ]; do :; done",
    );
    let ran = sandbox.run("SELECT tid FROM counting('sh leave.sh', events => 'page-faults', per => 'thread')");
    sandbox.sh("rm ready");
    assert!(ran.says("outlived the command").rows().contains(&json!({"tid": null})));
}

#[test]
fn a_running_process_is_counted_in_all_its_threads_and_left_alone() {
    let Some(sandbox) = with_programs() else { return };
    let mut process = sandbox.start(&["touch", "5000", "2", "wait"], 3);
    let pid = process.0.id();
    let idle = sandbox.row(&format!("FROM counting(pid => {pid}, duration => '30ms', events => 'page-faults')"));
    assert!(idle["page_faults"].as_i64() < Some(50) && idle["exit_code"].is_null(), "{idle}");
    assert!(process.0.try_wait().unwrap().is_none());

    // The first interval's rows show that counting has begun.
    let sql = format!("FROM counting(pid => {pid}, per => 'thread', interval => '20ms', events => 'page-faults')");
    let output = std::fs::File::create(sandbox.path("rows")).unwrap();
    let mut perfql =
        sandbox.command(crate::support::PERFQL).args(["--format", "jsonl", "-c", &sql]).stdout(output).spawn().unwrap();
    wait_until(|| sandbox.path("rows").metadata().unwrap().len() > 0);
    sandbox.write("go", "");
    assert!(perfql.wait().unwrap().success());
    sandbox.sh("mv rows rows.jsonl");
    let faults = numbers(&sandbox.rows("SELECT sum(page_faults) AS n FROM 'rows.jsonl' GROUP BY tid ORDER BY n"), "n");
    assert!(faults.len() == 3 && faults[0] < 50.0 && faults[1] >= 5000.0 && faults[2] < 5050.0, "{faults:?}");
}

#[test]
fn all_cpus_counts_every_cpu_for_the_duration() {
    let Some(sandbox) = with_programs() else { return };
    if !kernel_allows("all-cpus") {
        return skip("this user may not count all CPUs");
    }
    let ran = sandbox.run("FROM counting(all_cpus => true, duration => '50ms', per => 'cpu', events => 'cpu-clock')");
    assert_eq!(ran.rows().len() as f64, sandbox.number("SELECT count(*) FROM cpus()"));
    assert!(numbers(&ran.rows(), "cpu_clock").iter().all(|&time| time >= 49e6), "{}", ran.stdout);
}

#[test]
fn a_command_that_fails_keeps_its_rows() {
    let Some(sandbox) = with_programs() else { return };
    for (call, notice, code) in [
        ("'./spin both 0.01 fail'", "exited with status 3", 3),
        ("'sh', args => ['-c', 'kill -SEGV $$']", "was killed by SIGSEGV", 139),
        ("'./spin both 60', timeout => '100ms'", "killed at its timeout", 137),
    ] {
        let rows = sandbox.run(&format!("FROM counting({call}, events => 'task-clock')")).says(notice).rows();
        assert!(rows[0]["exit_code"] == code && rows[0]["task_clock"].as_i64() > Some(0), "{rows:?}");
    }
}

#[test]
fn a_command_has_its_folder_environment_and_streams() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.sh("mkdir inner; echo in > input");
    let options = "cwd => 'inner', env => {WORD: 'set'}, stdin => 'input', stdout => 'output'";
    sandbox.rows(&format!("FROM counting('sh', args => ['-c', 'cat; echo $WORD ${{PWD##*/}}'], {options})"));
    assert_eq!(sandbox.sh("cat output"), "in\nset inner\n");
    sandbox.fails("FROM counting('true', cwd => 'absent')", &["cannot enter absent"]);
}

#[test]
fn bad_requests_name_their_fault() {
    let sandbox = Sandbox::new();
    for (call, message) in [
        ("counting('./absent')", "does not exist"),
        ("sampling('no-such-program')", "neither in PATH"),
        ("counting()", "give a command, or pid"),
        ("counting('true', pid => 1)", "pid goes with neither"),
        ("counting(pid => 2147483647)", "no process 2147483647"),
        ("counting(all_cpus => true)", "needs a duration"),
        ("counting('true', events => 'cycels')", "nearest names: cycles"),
        ("counting('true', per => 'core')", "'thread', 'cpu'"),
        ("counting(['true', 'false'], name => 'x')", "one entry for each command"),
        ("sampling('true', frequency => 10, period => 10)", "not both"),
        ("sampling('true', call_graph => 'lbr')", "'fp', 'dwarf'"),
        ("sampling('true', events => 'duration_time')", "not sampled"),
    ] {
        sandbox.fails(&format!("FROM {call}"), &[message]);
    }
    sandbox.rows("EXPLAIN SELECT * FROM counting('touch ran'), sampling('touch ran')");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn unlike_events_of_one_column_name_are_both_counted() {
    let events = "software/config=2,name=n/u,software/config=7,name=n/u,software/config=2,name=n/u";
    let rows = Sandbox::new().rows(&format!("FROM counting('true', events => '{events}')"));
    if !kernel_allows("cpu-clock") {
        return skip("perf events are forbidden");
    }
    assert!(rows[0]["n"].as_i64() > Some(0) && rows[0]["n_2"] == 0 && rows[0].get("n_3").is_none(), "{rows:?}");
}

#[test]
fn a_parent_that_ignores_its_children_does_not_hide_ours() {
    let sql = "SELECT exit_code FROM counting('false', events => 'duration_time')";
    let script = format!("env --ignore-signal=CHLD {} --format csv -c \"{sql}\"", crate::support::PERFQL);
    assert_eq!(Sandbox::new().sh(&script), "exit_code\n1\n");
}

#[test]
fn a_group_is_read_while_children_come_and_go() {
    let Some(sandbox) = with_programs() else { return };
    let call = "counting('sh -c \"while :; do /bin/true; done\"', events => '{task-clock,page-faults}', interval => '1ms', duration => '1s')";
    assert!(sandbox.number(&format!("SELECT sum(page_faults) FROM {call}")) > 1000.0);
}
