//! Wall-clock profiles, against the program's own timers; and services of several processes.

use serde_json::{Value, json};

use crate::support::recording::{RECORD, assert_near, wait_until, with_perf, with_programs};
use crate::support::{PERFQL, Sandbox, has_program, in_repository, kernel_allows, skip_on_this_machine};

fn with_waits(sandbox: Option<Sandbox>) -> Option<Sandbox> {
    sandbox.inspect(|sandbox| {
        sandbox.sh("cc -O1 -g -fno-omit-frame-pointer -pthread $FIXTURES/waits.c -o waits");
    })
}

fn as_ordinary_user(sandbox: &Sandbox, arguments: &str) -> String {
    let as_nobody =
        if sandbox.sh("id -u") == "0\n" { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
    // That user may not be let into the folder of the build.
    sandbox.sh(&format!("chmod 777 .; exec 3< '{PERFQL}'; {as_nobody} /proc/self/fd/3 {arguments}"))
}

/// For each thread that printed its timers into `timers.json`, those and what the rows say.
fn beside_timers(samples: &str) -> String {
    format!(
        "SELECT place, waited, ran, lived, stolen, sum(period) AS life,
             sum(period) FILTER (WHERE state = 'running') AS running,
             sum(period) FILTER (WHERE array_has(stack, place)) AS there
         FROM {samples} JOIN 'timers.json' USING (tid) GROUP BY ALL ORDER BY place"
    )
}

/// The bounds are loose, since other tests keep the CPUs busy.
#[track_caller]
fn assert_agree(rows: &[Value]) {
    let number = |row: &Value, name: &str| row[name].as_f64().unwrap_or_else(|| panic!("no {name} in {rows:?}"));
    let [_, nap, lock] = rows else { panic!("{rows:?}") };
    for row in [nap, lock] {
        assert_near(number(row, "life"), number(row, "lived"), 0.2);
        assert_near(number(row, "there"), number(row, "waited"), 0.3);
    }
    let [running, ran, stolen] = ["running", "ran", "stolen"].map(|name| number(lock, name));
    assert!((0.7 * ran..1.3 * ran + stolen).contains(&running), "{lock}");
}

#[test]
fn each_wait_has_its_time_and_its_stack_live_and_saved() {
    let Some(sandbox) = with_waits(with_programs()) else { return };
    let totals = |samples: &str| {
        format!(
            "SELECT tid, state, count(*) AS n, sum(period) AS ns, count(symbol) AS named FROM {samples} GROUP BY ALL ORDER BY ALL"
        )
    };
    for call_graph in ["fp", "dwarf"] {
        let call = format!(
            "sampling('./waits', events => 'wall-clock', call_graph => '{call_graph}', stdout => 'timers.json', save => 'x.data')"
        );
        let live = sandbox.rows(&totals(&call));
        let saved = "samples('x.data', wall_clock => true)";
        assert_eq!(live, sandbox.rows(&totals(saved)));
        assert_agree(&sandbox.rows(&beside_timers(saved)));
        // One thread lives for far less than a period.
        let all = sandbox
            .row(&format!("SELECT count(DISTINCT tid) AS threads, count(*) - count(state) AS unknown FROM {saved}"));
        assert_eq!(all, json!({"threads": 5, "unknown": 0}));
        assert_eq!(sandbox.value(&format!("SELECT event FROM functions({saved}) WHERE symbol = 'nap'")), "wall-clock");
    }
    if has_program("perf") {
        sandbox.sh("perf script --show-switch-events -i x.data | grep -q 'PERF_RECORD_SWITCH OUT'");
    }
}

#[test]
fn an_ordinary_user_gets_the_amounts_and_the_stacks_of_long_waits() {
    let Some(sandbox) = with_waits(with_programs()) else { return };
    let call = "sampling('./waits', events => 'wall-clock', stdout => 'timers.json')";
    sandbox.write("it.sql", format!("CREATE TABLE lives AS FROM {call}; {}", beside_timers("lives")));
    let output = as_ordinary_user(&sandbox, "--format jsonl it.sql");
    assert_agree(&output.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<_>>());
}

#[test]
fn a_program_that_the_kernel_hides_is_named() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("it.sql", "SELECT count(*) FROM sampling('./hidden', events => 'wall-clock')");
    sandbox.sh("cp /bin/true hidden; chmod 111 hidden");
    assert!(as_ordinary_user(&sandbox, "it.sql 2>&1").contains("hidden has no rows from its exec on"));
}

#[test]
fn perfs_switch_records_give_the_same() {
    let Some(sandbox) = with_waits(with_perf()) else { return };
    sandbox.record("", "true");
    sandbox.fails("FROM samples('perf.data', wall_clock => true)", &["no switch records", "--switch-events"]);
    if !kernel_allows("all-cpus") {
        return skip_on_this_machine("this user may not sample the kernel");
    }
    if std::thread::available_parallelism().unwrap().get() > 1 {
        sandbox.sh(&format!("{RECORD} -e cpu-clock --switch-events -qC0 sleep 0.05"));
        sandbox.fails("FROM samples('perf.data', wall_clock => true)", &["only some CPUs"]);
    }
    sandbox.sh(&format!("sleep 1 & {RECORD} -e cpu-clock --switch-events -p $! sleep 0.05; kill $!"));
    sandbox.run("FROM samples('perf.data', wall_clock => true)").says("does not say when it began");
    for options in ["", "-z", "-a"] {
        let events = "-e cpu-clock -e context-switches/period=1/ --switch-events";
        sandbox.sh(&format!("{RECORD} {events} --call-graph dwarf,2048 -m 1024 {options} ./waits > timers.json"));
        assert_agree(&sandbox.rows(&beside_timers("samples('perf.data', wall_clock => true)")));
    }
}

#[test]
fn the_threads_of_a_public_recording_lose_no_time() {
    let file = in_repository("../shared/perf-data/zstd-dwarf-sched-switch.data");
    if !file.exists() {
        return skip_on_this_machine("the public recordings are missing");
    }
    let lives = format!(
        "SELECT sum(period) / (max(time + period) - min(time)) AS share FROM samples('{}', wall_clock => true) GROUP BY tid",
        file.display()
    );
    let row = Sandbox::new()
        .row(&format!("SELECT count(*) > 2 AS has_threads, min(share) > 0.99 AS is_whole FROM ({lives})"));
    assert_eq!(row, json!({"has_threads": true, "is_whole": true}));
}

#[test]
fn a_service_is_its_master_and_the_workers_that_it_has_started() {
    let Some(sandbox) = with_waits(with_programs()) else { return };
    let server = sandbox.start(&["waits", "serve"], 1);
    let master = server.0.id();
    let worker =
        || std::fs::read_to_string(format!("/proc/{master}/task/{master}/children")).unwrap().trim().to_owned();
    wait_until(|| !worker().is_empty());
    let worker = worker();
    for source in ["counting", "sampling"] {
        sandbox
            .run(&format!("SELECT count(*) FROM {source}(pid => {master}, duration => '200ms')"))
            .says("children => true");
    }
    for subject in [format!("pid => {master}, children => true"), format!("pid => [{master}, {worker}, {worker}]")] {
        let counted = sandbox
            .row(&format!("SELECT task_clock / duration_time AS cpus FROM counting({subject}, duration => '200ms')"));
        assert!((0.05..1.1).contains(&counted["cpus"].as_f64().unwrap()), "{counted}");
        let rows = sandbox.rows(&format!(
            "SELECT sum(period) AS life, bool_and(state = 'blocked' AND array_has(stack, 'idle')) AS is_idle
             FROM sampling({subject}, events => 'wall-clock', duration => '200ms') GROUP BY pid ORDER BY pid = {worker}"
        ));
        let [asleep, busy] = &rows[..] else { panic!("{rows:?}") };
        assert!(asleep["is_idle"] == true && busy["is_idle"] == false && asleep["life"] == busy["life"], "{rows:?}");
        assert!(asleep["life"].as_f64().unwrap() >= 2e8, "{rows:?}");
    }
    let report =
        sandbox.perfql(&["report", "waits", "--set", &format!("pid={master},{worker}"), "--set", "duration=100ms"]);
    assert!(report.status == Some(0) && report.stdout.contains("idle < "), "{report:?}");
}

#[test]
fn the_report_names_the_waits() {
    let Some(sandbox) = with_waits(with_programs()) else { return };
    let report = sandbox.perfql(&["report", "waits", "--set", "command=./waits", "--format", "html"]);
    assert_eq!(report.status, Some(0), "{report:?}");
    for text in ["sleeper", "nap &lt; timed", "take_lock &lt; timed", "preempted_ms"] {
        assert!(report.stdout.contains(text), "{text}");
    }
}

#[test]
fn what_cannot_be_a_wall_clock_profile_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("x.folded", "main;f 1\n");
    for (call, cause) in [
        ("counting('true', events => 'wall-clock')", "is for sampling"),
        ("sampling('true', events => 'wall-clock,cpu-clock')", "leave those out"),
        ("sampling(['true', 'true'], events => 'wall-clock', lockstep => true)", "without lockstep"),
        ("samples('x.folded', wall_clock => true)", "only a perf.data file"),
    ] {
        sandbox.fails(&format!("FROM {call}"), &[cause]);
    }
}
