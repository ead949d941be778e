//! Tracepoints' fields and periods, each event's own rate, and the report on system calls.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::recording::{RECORD, assert_near, with_perf, with_programs};
use crate::support::{Sandbox, has_program, in_repository, may_trace, skip_on_this_machine};

/// perf needs tracefs to be mounted, so it gets mounts of its own.
fn with_tracefs(script: &str) -> String {
    format!("unshare -m sh -ec 'mount -t tracefs none /sys/kernel/tracing || true; {script}'")
}

#[test]
fn fields_agree_with_perf_script() {
    let Some(sandbox) = with_perf().filter(|_| may_trace()) else { return };
    let events = "sched:sched_process_exec,sched:sched_switch,raw_syscalls:sys_enter,raw_syscalls:sys_exit";
    let command = "sleep 0.01";
    sandbox
        .sh(&with_tracefs(&format!("{RECORD} -e {events} {command}; {RECORD} -o - -e {events} {command} > pipe.data")));
    sandbox.rows(&format!("SELECT count(*) FROM sampling('{command}', events => '{events}', save => 'own.data')"));
    for file in ["perf.data", "pipe.data", "own.data"] {
        let ours = sandbox.rows(&format!(
            "SELECT CASE event
                 WHEN 'sched:sched_process_exec' THEN concat('filename=', fields.filename, ' pid=', fields.pid, ' old_pid=', fields.old_pid)
                 WHEN 'sched:sched_switch' THEN concat('prev_comm=', fields.prev_comm, ' prev_pid=', fields.prev_pid, ' prev_prio=', fields.prev_prio)
                 WHEN 'raw_syscalls:sys_exit' THEN concat('NR ', fields.id, ' = ', fields.ret)
                 ELSE concat('NR ', fields.id, ' (', array_to_string(list_transform(fields.args, a -> substr(hex(a), 3)), ', '), ')')
             END AS text FROM '{file}' ORDER BY time"
        ));
        let theirs = sandbox.sh(&format!("perf script -F trace -i {file}"));
        assert!(ours.len() > 20 && ours.len() == theirs.lines().count() && theirs.contains("= -2"), "{file}: {theirs}");
        for (ours, theirs) in ours.iter().zip(theirs.lines()) {
            assert_eq!(ours["text"], theirs.split(" prev_state").next().unwrap().trim(), "{file}");
        }
    }
}

#[test]
fn fields_are_united_by_name_and_other_events_have_none() {
    let Some(sandbox) = with_programs().filter(|_| may_trace()) else { return };
    let rows = sandbox.rows(
        "SELECT DISTINCT event, fields IS NULL AS lacks, fields.filename LIKE '%/true' AS is_path, fields.fd
         FROM sampling('true', events => 'page-faults/period=1/,sched:sched_process_exec,syscalls:sys_enter_openat,syscalls:sys_enter_read')
         ORDER BY event",
    );
    let row = |event, lacks, is_path, fd| json!({"event": event, "lacks": lacks, "is_path": is_path, "fd": fd});
    assert_eq!(
        rows,
        [
            row("page-faults/period=1/", true, None, None),
            row("sched:sched_process_exec", false, Some(true), None),
            row("syscalls:sys_enter_openat", false, Some(false), None),
            row("syscalls:sys_enter_read", false, None, Some(3)),
        ]
    );
}

#[test]
fn a_public_recording_has_its_fields() {
    let folder = in_repository("../shared/perf-data");
    if !folder.exists() {
        return skip_on_this_machine("the public recordings are missing");
    }
    let switches = format!("'{}/zstd-dwarf-sched-switch.data' WHERE event = 'sched:sched_switch'", folder.display());
    let agree = "bool_and(fields.prev_pid = tid AND fields.prev_comm = comm)";
    assert_eq!(Sandbox::new().value(&format!("SELECT {agree} FROM {switches}")), true);
}

#[test]
fn a_tracepoint_keeps_its_own_period() {
    let Some(sandbox) = with_programs().filter(|_| may_trace()) else { return };
    let row = sandbox.row(
        "SELECT sum(period) AS period, sum(fields.runtime) AS runtime FROM sampling('./spin both 0.1', events => 'sched:sched_stat_runtime')",
    );
    assert!(row["period"] == row["runtime"] && row["period"].as_f64().unwrap() > 5e7, "{row}");
}

#[test]
fn each_event_can_have_its_own_rate() {
    let Some(sandbox) = with_programs() else { return };
    let events = "cpu-clock/freq=500/u,task-clock/period=250000,name=often/u";
    let rows = sandbox.rows(&format!(
        "SELECT event, avg(period) AS period FROM sampling('./spin both 0.1', events => '{events}', frequency => 50) GROUP BY 1 ORDER BY 1"
    ));
    assert!(rows[0]["event"] == "cpu-clock/freq=500/u" && rows[1]["event"] == "often", "{rows:?}");
    assert_near(rows[0]["period"].as_f64().unwrap(), 2e6, 0.01);
    assert_near(rows[1]["period"].as_f64().unwrap(), 25e4, 0.01);
    for (event, cause) in
        [("cpu-clock/freq=0/", "above 0"), ("cpu-clock/freq=9,period=9/", "one freq"), ("cpu-clock/x=1/", "not x=1")]
    {
        sandbox.fails(&format!("FROM sampling('true', events => '{event}')"), &[cause]);
    }
}

#[test]
fn system_calls_are_counted_as_strace_counts_them() {
    let Some(sandbox) = with_programs().filter(|_| may_trace() && has_program("strace")) else { return };
    sandbox.write("script", "dd if=/dev/zero of=/dev/null count=700 2> /dev/null; cat missing 2> /dev/null; true");
    let table = sandbox
        .sh("strace -f -c -U name,calls,errors -o counts env -u PWD sh script < /dev/null > /dev/null; cat counts");
    let mut theirs = BTreeMap::new();
    for words in
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).filter(|words| words[0] != "total")
    {
        if let Ok(calls) = words[1].parse::<i64>() {
            theirs.insert(words[0].to_owned(), (calls, words.get(2).map_or(0, |errors| errors.parse().unwrap())));
        }
    }
    let report = sandbox.perfql(&["report", "syscalls", "--set", "command=env -u PWD sh script", "--format", "jsonl"]);
    let rows = report.rows();
    assert_eq!(report.stderr, "");
    let counts = |row: &serde_json::Value| (row["calls"].as_i64().unwrap(), row["errors"].as_i64().unwrap());
    let by_call = rows.iter().filter(|row| row.get("fd").is_none());
    assert_eq!(
        BTreeMap::from_iter(by_call.map(|row| (row["syscall"].as_str().unwrap().to_owned(), counts(row)))),
        theirs
    );
    assert!(rows.iter().any(|row| row["syscall"] == "write" && row["fd"] == 1 && row["calls"] == 700), "{rows:?}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_calls_of_a_32_bit_program_and_its_child_have_their_own_names() {
    let Some(sandbox) = with_programs().filter(|_| may_trace()) else { return };
    // fork, getpid, waitpid and exit. With 64 bits, these numbers are open, writev, poll and write.
    let calls = [2, 20, 7, 1].map(|number| format!("mov ${number}, %eax; int $0x80\n")).concat();
    sandbox.write("old.s", format!(".globl _start\n_start: xor %ebx, %ebx; xor %ecx, %ecx; xor %edx, %edx\n{calls}"));
    if sandbox.sh("cc -m32 -nostdlib -static old.s -o old; ./old 2> /dev/null && echo runs || true").is_empty() {
        return skip_on_this_machine("the kernel runs no 32-bit programs");
    }
    let rows = sandbox.perfql(&["report", "syscalls", "--format", "jsonl", "--", "./old"]).rows();
    let calls =
        BTreeMap::from_iter(rows.iter().map(|row| (row["syscall"].as_str().unwrap(), row["calls"].as_i64().unwrap())));
    assert_eq!(calls, BTreeMap::from([("execve", 1), ("fork", 1), ("getpid", 2), ("waitpid", 2)]));
}
