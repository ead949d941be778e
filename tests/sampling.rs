//! `sampling`, and the files that it saves.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::recordings::assert_same_as_perf_script;
use crate::support::recording::{Background, assert_near, wait_until, with_perf, with_programs};
use crate::support::{PERFQL, kernel_allows, skip};

#[test]
fn the_default_is_4000_samples_a_second() {
    let Some(sandbox) = with_programs() else { return };
    let ran = sandbox.run(
        "SELECT event, count(*) AS n, avg((symbol = 'hot')::INT) AS hot FROM sampling('./spin both 0.3') GROUP BY ALL",
    );
    let row = &ran.rows()[0];
    assert_near(row["n"].as_f64().unwrap(), 1200.0, 0.4);
    assert_near(row["hot"].as_f64().unwrap(), 0.75, 0.2);
    assert_eq!(row["event"] == "cpu-clock", ran.stderr.contains("sampling cpu-clock"));
}

#[test]
fn a_period_is_events_for_each_sample_and_a_frequency_has_a_limit() {
    let Some(sandbox) = with_programs() else { return };
    let row = sandbox.row(
        "SELECT sum(period) AS faults, min(period) AS period, count(DISTINCT data_address) AS pages
         FROM sampling('./touch 10000 2', events => 'page-faults', period => 20) WHERE symbol = 'touch'",
    );
    assert_near(row["faults"].as_f64().unwrap(), 20_000.0, 0.02);
    assert_near(row["pages"].as_f64().unwrap(), 1000.0, 0.02);
    assert_eq!(row["period"], 20);
    sandbox
        .run("SELECT count(*) FROM sampling('true', events => 'cpu-clock', frequency => 100000000)")
        .says("frequency is lowered")
        .rows();
}

#[test]
fn a_saved_file_holds_the_live_rows_and_perf_reads_it() {
    let Some(sandbox) = with_perf() else { return };
    for options in [
        "events => ['cpu-clock:u', 'page-faults:u']",
        "events => 'cpu-clock:u', call_graph => 'fp'",
        "events => 'cpu-clock:u', call_graph => 'dwarf'",
    ] {
        let columns =
            "event, time, period, tid, comm, cpu, ip, file, build_id, address, symbol, line, stack, stack_complete";
        let live = sandbox.run(&format!(
            "SELECT {columns} FROM sampling('./spin threads 0.05', {options}, save => 'x.data') ORDER BY time, tid"
        ));
        assert_eq!(
            live.rows(),
            sandbox.rows(&format!("SELECT {columns} FROM 'x.data' ORDER BY time, tid")),
            "{options}"
        );
        assert_same_as_perf_script(&sandbox, "x.data");
        let hot = live
            .rows()
            .into_iter()
            .filter(|row| row["symbol"] == "hot" && row["event"] == "cpu-clock:u")
            .collect::<Vec<_>>();
        let reported = sandbox
            .sh("perf report -i x.data --stdio --no-children --no-inline -g none -F sample,symbol | grep -m1 -w hot");
        assert_eq!(reported.split_whitespace().next().unwrap(), hot.len().to_string());
        assert!(sandbox.sh("perf buildid-list -i x.data").contains(hot[0]["build_id"].as_str().unwrap()));
        if options.contains("call_graph") {
            assert!(hot.iter().all(
                |row| row["stack_complete"] == true && row["stack"].as_array().unwrap().contains(&json!("worker"))
            ));
            assert!(sandbox.sh("perf script -i x.data --no-inline -F ip,sym").contains("worker"));
        }
    }
    assert_eq!(sandbox.value("SELECT count(*) FROM samples(['x.data*', '*.old']) WHERE recording = 'x.data.old' AND stack_complete GROUP BY recording").as_i64().map(|n| n > 0), Some(true));
    let kept = sandbox.sh("cksum x.data*");
    sandbox.fails("FROM sampling('./x.data', save => 'x.data')", &["cannot run"]);
    sandbox.fails("FROM sampling('true', save => 'absent/x.data')", &["cannot save"]);
    assert_eq!(sandbox.sh("cksum x.data*"), kept);
}

#[test]
fn a_limit_or_ctrl_c_ends_the_program() {
    let Some(sandbox) = with_programs() else { return };
    let rows =
        sandbox.rows("SELECT pid FROM sampling('./spin both 600', save => 'x.data') WHERE symbol = 'hot' LIMIT 3");
    assert!(rows.len() == 3 && !Path::new(&format!("/proc/{}", rows[0]["pid"])).exists());
    assert_eq!(sandbox.value("SELECT truncated FROM recording('x.data') LIMIT 1"), false);

    let sql = "SELECT count(*) FROM sampling('sh', args => ['-c', 'echo $$ > pid; exec ./spin both 600'])";
    let mut perfql =
        Background(sandbox.command(PERFQL).args(["-c", sql]).stderr(std::process::Stdio::null()).spawn().unwrap());
    wait_until(|| sandbox.path("pid").metadata().is_ok_and(|file| file.len() > 0));
    kill(Pid::from_raw(perfql.0.id() as i32), Signal::SIGINT).unwrap();
    assert!(!perfql.0.wait().unwrap().success());
    assert!(!Path::new(&format!("/proc/{}", sandbox.sh("cat pid").trim())).exists());
}

#[test]
fn a_running_process_has_its_existing_threads_and_maps() {
    let Some(sandbox) = with_perf() else { return };
    let mut process = sandbox.start(&["spin", "threads", "600"], 3);
    let pid = process.0.id();
    let call = format!(
        "sampling(pid => {pid}, duration => '300ms', events => 'cpu-clock:u', call_graph => 'dwarf', save => 'x.data')"
    );
    let sql = format!("SELECT DISTINCT comm FROM {call} WHERE symbol = 'hot' AND stack_complete ORDER BY 1");
    let expected = [json!({"comm": "first"}), json!({"comm": "second"})];
    assert_eq!(sandbox.rows(&sql), expected);
    assert_same_as_perf_script(&sandbox, "x.data");
    assert!(sandbox.sh("perf script -i x.data --no-inline -F ip,sym").contains("worker"));
    sandbox.sh("mv touch spin");
    assert_eq!(sandbox.rows(&sql), expected, "its file has been replaced");
    assert!(process.0.try_wait().unwrap().is_none());
}

#[test]
fn all_cpus_names_a_process_that_was_already_running() {
    let Some(sandbox) = with_perf() else { return };
    let process = sandbox.start(&["spin", "warm", "600"], 1);
    let own = format!("WHERE pid = {} AND dso = 'spin' GROUP BY ALL ORDER BY count(*) DESC LIMIT 1", process.0.id());
    let ran = sandbox.run(&format!(
        "SELECT comm, symbol FROM sampling(all_cpus => true, duration => '200ms', events => 'cpu-clock') {own}"
    ));
    if !kernel_allows("all-cpus") {
        return skip("this user may not sample all CPUs");
    }
    assert_eq!(ran.rows(), [json!({"comm": "spin", "symbol": "warm"})]);
    sandbox.record("-a", "sleep 0.2");
    assert_eq!(sandbox.rows(&format!("SELECT comm, symbol FROM 'perf.data' {own}")), ran.rows());
}

#[test]
fn a_command_that_fails_keeps_its_samples() {
    let Some(sandbox) = with_programs() else { return };
    for (ending, notice) in [("exit 3", "exited with status 3"), ("kill -KILL $$", "killed by SIGKILL")] {
        let sql = format!(
            "SELECT count(*) AS n FROM sampling('sh', args => ['-c', './spin both 0.05; {ending}']) WHERE symbol = 'hot'"
        );
        assert!(sandbox.run(&sql).says(notice).rows()[0]["n"].as_i64() > Some(20));
    }
}

#[test]
fn lost_samples_are_reported_and_saved() {
    let Some(sandbox) = with_programs() else { return };
    // Stopping perfql, which is the program's parent, makes its buffers overflow.
    let script = "kill -STOP $PPID; ./touch 60000; kill -CONT $PPID";
    let call =
        format!("sampling('sh', args => ['-c', '{script}'], events => 'page-faults', period => 1, save => 'x.data')");
    let rows = sandbox.run(&format!("SELECT count(*) AS n FROM {call}")).says("samples were lost").rows();
    assert_near(
        rows[0]["n"].as_f64().unwrap() + sandbox.number("SELECT lost FROM recording('x.data')"),
        60_000.0,
        0.02,
    );
}
