//! Hardware counters against a known loop and against perf. They run wherever there is a PMU; `.ci/arm` supplies one.

use serde_json::json;

use crate::support::recording::{Background, RECORD, assert_near, wait_until};
use crate::support::{PERFQL, Sandbox, Value, has_program, kernel_allows, number, skip, skip_on_this_machine};

const ROUNDS: u64 = 25_000_000;
const INSTRUCTIONS: f64 = 4.0 * ROUNDS as f64;
/// More than any CPU can count at once.
const TOO_MANY: usize = 36;

fn with_pmu() -> Option<Sandbox> {
    if !kernel_allows("cycles") {
        // Where a PMU is promised, these tests must not pass for lack of one.
        let skip = if std::env::var_os("PERFQL_EXPECT_PMU").is_some() { skip } else { skip_on_this_machine };
        skip("this machine has no PMU");
        return None;
    }
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O1 -g -fno-omit-frame-pointer $FIXTURES/known.c -o known");
    has_program("perf").then_some(sandbox)
}

/// The count of each event, where it has one, as `perf stat` gives it.
fn by_perf(sandbox: &Sandbox, events: &str, command: &str) -> Vec<f64> {
    let printed = sandbox.sh(&format!("perf stat -x ';' -e '{events}' {command} 2>&1"));
    printed.lines().filter_map(|line| line.split(';').next()?.parse().ok()).collect()
}

fn copies_of_instructions(count: usize) -> String {
    (0..count).map(|copy| format!("instructions/name=copy{copy}/u")).collect::<Vec<_>>().join(",")
}

#[test]
fn instructions_are_exact_and_as_perf_counts_them() {
    let Some(sandbox) = with_pmu() else { return };
    // An interrupt adds a few, so these runs are short, and the least of several counts.
    let least = |rounds| {
        let call = format!("counting('./known {rounds}', events => 'instructions:u', runs => 15)");
        sandbox.write("query.sql", format!("SELECT min(instructions_u) FROM {call} WHERE running.instructions_u = 1"));
        let printed = sandbox.sh(&format!("taskset -c 0 {PERFQL} --format csv query.sql"));
        printed.lines().last().unwrap().parse::<f64>().unwrap()
    };
    let (once, twice) = (least(100_000), least(200_000));
    let theirs = (0..5).map(|_| by_perf(&sandbox, "instructions:u", "./known 100000")[0]).fold(f64::MAX, f64::min);
    println!("{once} and {twice} instructions, and {theirs} by perf");
    assert_near(twice - once, 400_000.0, 5e-5);
    // perf adds to the program's environment, which the loader reads.
    assert_near(once, theirs, 0.005);
}

#[test]
fn user_and_kernel_add_up_or_the_kernel_is_refused() {
    let Some(sandbox) = with_pmu() else { return };
    let events = "{instructions:u,instructions:k,instructions}";
    let ran = sandbox.run(&format!("FROM counting('./known {ROUNDS}', events => '{events}')"));
    let row = &ran.rows()[0];
    let (user, both) = (number(&row["instructions_u"]), number(&row["instructions"]));
    assert_near(user, INSTRUCTIONS, 0.01);
    if nix::unistd::geteuid().is_root() || sandbox.sh("cat /proc/sys/kernel/perf_event_paranoid").trim() < "2" {
        let kernel = number(&row["instructions_k"]);
        assert_near(user + kernel, both, 1e-4);
        assert_near(kernel, by_perf(&sandbox, events, &format!("./known {ROUNDS}"))[1], 0.5);
    } else {
        ran.says("only user space").says("instructions:k is NULL");
        assert_near(user, both, 1e-5);
    }
}

#[test]
fn multiplexed_counts_are_scaled_and_a_group_takes_its_turns_together() {
    let Some(sandbox) = with_pmu() else { return };
    let events = format!("{{cycles:u,instructions:u,task-clock}},{}", copies_of_instructions(20));
    for per in ["NULL", "'thread'", "'cpu'"] {
        let call = format!("counting('taskset -c 0 ./known {}', events => '{events}', per => {per})", 10 * ROUNDS);
        let row = sandbox.row(&format!("FROM {call} WHERE instructions_u > 1e8"));
        for column in ["instructions_u", "copy0", "copy7", "copy19"] {
            assert_near(number(&row[column]), 10.0 * INSTRUCTIONS, 0.1);
            assert!((0.05..0.9).contains(&number(&row["running"][column])), "{column}: {row}");
        }
        assert_near(number(&row["task_clock"]), number(&row["duration_time"]), 0.5);
        assert_near(number(&row["running"]["task_clock"]), number(&row["running"]["cycles_u"]), 0.01);
    }
}

/// The PMU is made out to be that of CPU 0 alone, as one kind of core of a hybrid is.
#[test]
fn events_of_one_kind_of_core_are_scaled_too() {
    let Some(sandbox) = with_pmu() else { return };
    let lists = sandbox.sh("ls /sys/bus/event_source/devices/*/cpus 2> /dev/null || true");
    if !nix::unistd::geteuid().is_root() || lists.is_empty() {
        return skip_on_this_machine("it needs root, and a PMU that lists its CPUs");
    }
    let call = format!("counting('./known {}', events => '{}')", 10 * ROUNDS, copies_of_instructions(20));
    sandbox.write("query.sql", format!("SELECT copy0, running.copy0 AS share FROM {call}"));
    let first = lists.lines().last().unwrap();
    let script = format!("echo 0 > cpus; mount --bind cpus {first}; taskset -c 0 {PERFQL} --format jsonl query.sql");
    let row: Value = serde_json::from_str(&sandbox.sh(&format!("unshare --mount sh -ec '{script}'"))).unwrap();
    assert_near(number(&row["copy0"]), 10.0 * INSTRUCTIONS, 0.1);
    assert!(number(&row["share"]) < 0.9, "{row}");
}

#[test]
fn what_does_not_fit_in_its_group_is_null() {
    let Some(sandbox) = with_pmu() else { return };
    let ran = sandbox
        .run(&format!("FROM counting('./known {ROUNDS}', events => '{{{}}}')", copies_of_instructions(TOO_MANY)));
    let row = &ran.says("split the group").rows()[0];
    assert!(row[format!("copy{}", TOO_MANY - 1)].is_null());
    // Where a watchdog holds a counter, even the members that were accepted never run.
    match row["copy0"].as_f64() {
        Some(count) => assert_near(count, INSTRUCTIONS, 0.01),
        None => assert!(ran.stderr.contains("never got a counter"), "{}", ran.stderr),
    }
}

#[test]
fn rows_by_thread_cpu_and_interval_have_their_own_instructions() {
    let Some(sandbox) = with_pmu() else { return };
    let counts = |how: &str, order: &str| -> Vec<f64> {
        let call = format!("counting('./known {ROUNDS} 2', events => 'instructions:u', {how})");
        sandbox
            .rows(&format!("FROM {call} ORDER BY {order}"))
            .iter()
            .map(|row| number(&row["instructions_u"]))
            .collect()
    };
    let are_one_and_two_loops = |counts: &[f64]| {
        assert_near(counts[0], INSTRUCTIONS, 0.01);
        assert_near(counts[1], 2.0 * INSTRUCTIONS, 0.01);
    };
    are_one_and_two_loops(&counts("per => 'cpu'", "cpu"));
    if sandbox.kernel_reports_counts_at_exit() {
        let threads = counts("per => 'thread'", "tid");
        assert!(threads.len() == 3 && threads[0] < 0.01 * INSTRUCTIONS, "{threads:?}");
        are_one_and_two_loops(&threads[1..]);
    } else {
        sandbox.fails("FROM counting('./known 1 2', per => 'thread')", &["this kernel does not report"]);
    }
    let intervals = counts("interval => '10ms'", "time");
    assert!(intervals.len() > 1);
    assert_near(intervals.iter().sum(), 3.0 * INSTRUCTIONS, 0.01);
    if kernel_allows("all-cpus") {
        let all = counts("all_cpus => true, per => 'cpu'", "cpu");
        assert!(all[0] >= INSTRUCTIONS && all[1] >= 2.0 * INSTRUCTIONS, "{all:?}");
    }
}

#[test]
fn running_processes_have_their_own_instructions_by_thread() {
    let Some(sandbox) = with_pmu() else { return };
    // The second starts its loop once the first has ended, and the first once perfql has printed a row.
    sandbox.sh("mkfifo first second");
    let start = |script: String| Background(sandbox.command("sh").args(["-c", &script]).spawn().unwrap());
    let one = start(format!("read _ < first; ./known {ROUNDS}; echo > second"));
    let other = start(format!("read _ < second; ./known {}", 2 * ROUNDS));
    let pids = [one.0.id(), other.0.id()];
    let sql =
        format!("FROM counting(pid => {pids:?}, per => 'thread', interval => '50ms', events => 'instructions:u')");
    let output = std::fs::File::create(sandbox.path("rows.jsonl")).unwrap();
    let mut perfql = sandbox.command(PERFQL).args(["--format", "jsonl", "-c", &sql]).stdout(output).spawn().unwrap();
    wait_until(|| sandbox.path("rows.jsonl").metadata().unwrap().len() > 0);
    sandbox.sh("echo > first");
    assert!(perfql.wait().unwrap().success());
    for (pid, loops) in pids.into_iter().zip([1.0, 2.0]) {
        let count = sandbox.number(&format!("SELECT sum(instructions_u) FROM 'rows.jsonl' WHERE tid = {pid}"));
        assert_near(count, loops * INSTRUCTIONS, 0.02);
    }
}

#[test]
fn samples_of_cycles_add_up_to_the_count_by_period_and_by_frequency() {
    let Some(sandbox) = with_pmu() else { return };
    let command = format!("./known {}", 4 * ROUNDS);
    let cycles = by_perf(&sandbox, "cycles:u", &command)[0];
    for rate in ["period => 1000000", "frequency => 1000"] {
        let call = format!("sampling('{command}', events => 'cycles:u', {rate})");
        let row = sandbox.row(&format!(
            "SELECT sum(period) AS total, sum(period) FILTER (WHERE symbol = 'leaf') AS leaf FROM {call}"
        ));
        assert_near(number(&row["total"]), cycles, 0.2);
        assert_near(number(&row["leaf"]), number(&row["total"]), 0.02);
    }
    let call = format!("sampling('{command}', events => 'instructions:u', period => 1000000)");
    let theirs =
        sandbox.sh(&format!("{RECORD} -e instructions:u -c 1000000 {command}; perf script -F ip")).lines().count();
    assert_near(sandbox.number(&format!("SELECT count(*) FROM {call}")), theirs as f64, 0.1);
    assert_eq!(sandbox.commonest("event", &format!("sampling('{command}')")), "cycles");
}

/// The functions of the commonest stack, from the leaf to `main`.
fn commonest_stack(sandbox: &Sandbox, samples: &str) -> Value {
    sandbox.commonest("stack[:array_position(stack, 'main')]", samples)
}

#[test]
fn stacks_are_whole_and_a_saved_recording_is_one_that_perf_reads() {
    let Some(sandbox) = with_pmu() else { return };
    for call_graph in ["fp", "dwarf"] {
        let options =
            format!("events => 'cycles:u', period => 2000000, call_graph => '{call_graph}', save => 'ours.data'");
        let stack = commonest_stack(&sandbox, &format!("sampling('./known {ROUNDS}', {options})"));
        assert_eq!(stack, json!(["leaf", "middle", "outer", "main"]), "{call_graph}");
        let theirs = sandbox.sh("perf script -i ours.data -F period,ip,sym");
        let ours = sandbox.number("SELECT count(*) FROM 'ours.data'");
        assert_eq!(theirs.matches("2000000").count() as f64, ours);
        assert!(theirs.matches(" outer").count() as f64 > 0.9 * ours, "{theirs}");
    }
}

#[test]
fn perfs_own_recordings_have_whole_stacks() {
    let Some(sandbox) = with_pmu() else { return };
    for call_graph in ["fp", "dwarf"] {
        // Newer kernels refuse an ordinary user the kernel's frames, even for an event that has none.
        let options = format!("-e cycles:u -c 2000000 --user-callchains --call-graph {call_graph}");
        sandbox.sh(&format!("{RECORD} {options} ./known {ROUNDS}"));
        assert_eq!(
            commonest_stack(&sandbox, "'perf.data'"),
            json!(["leaf", "middle", "outer", "main"]),
            "{call_graph}"
        );
        let theirs = sandbox.sh("perf script -G -F ip,sym").matches("leaf").count() as f64;
        assert_eq!(sandbox.number("SELECT count(*) FROM 'perf.data' WHERE symbol = 'leaf'"), theirs);
    }
}

#[test]
fn stat_agrees_with_perf_stat() {
    let Some(sandbox) = with_pmu() else { return };
    let command = format!("./known {}", 4 * ROUNDS);
    let arguments = ["report", "stat", "--format", "jsonl", "--set", "runs=2", "--set", &format!("command={command}")];
    let row = sandbox.perfql(&arguments).rows().remove(0);
    let [milliseconds, cycles, instructions] = by_perf(&sandbox, "task-clock,cycles,instructions", &command)[..] else {
        panic!("perf did not count")
    };
    assert_near(number(&row["instructions"]), instructions, 0.1);
    assert_near(number(&row["ipc"]), instructions / cycles, 0.2);
    assert_near(number(&row["ghz"]), cycles / milliseconds / 1e6, 0.3);
    assert!(number(&row["running"]["cycles"]) > 0.0);
}

#[test]
fn both_self_tests_pass() {
    let Some(sandbox) = with_pmu() else { return };
    let rows = sandbox.rows("FROM preflight() WHERE name IN ('pmu', 'self_test')");
    assert!(rows.iter().all(|row| row["status"] == "ok"), "{rows:#?}");
    let rows = sandbox.perfql(&["report", "self_test", "--format", "jsonl"]).rows();
    assert!(rows.iter().all(|row| row["status"] != "failed"), "{rows:#?}");
    for name in
        ["instructions", "group", "oversized group", "multiplexing", "sampling by period", "sampling by frequency"]
    {
        assert!(rows.iter().any(|row| row["name"] == name && row["status"] == "ok"), "{name}: {rows:#?}");
    }
}

/// Only `.ci/arm` runs it, once it has set that level.
#[test]
#[ignore = "it needs a Debian kernel at a kernel.perf_event_paranoid of 3, and an ordinary user"]
fn debians_default_level_is_explained() {
    let ran = Sandbox::new().run("FROM counting('true', events => 'cycles')");
    assert!(ran.says("is 3").says("`sysctl kernel.perf_event_paranoid=2`").rows()[0]["cycles"].is_null());
}
