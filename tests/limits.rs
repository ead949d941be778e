//! `counting` and `sampling` as a user without privileges, and under a container's limits; and files that are too large.

use crate::support::recording::{assert_near, with_programs};
use crate::support::{PERFQL, Ran, Sandbox, has_program, skip, skip_on_this_machine};

/// Runs statements after some shell commands. Root first gives up all its capabilities, and keeps only its files.
fn unprivileged(sandbox: &Sandbox, before: &str, sql: &str) -> Ran {
    let drop = if nix::unistd::geteuid().is_root() { "setpriv --bounding-set=-all --inh-caps=-all" } else { "" };
    let script = format!("{before} {drop} {PERFQL} --format jsonl -c \"$0\"");
    let output = sandbox.command("bash").args(["-c", &script, sql]).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn at_paranoid_level_2() -> Option<Sandbox> {
    if perfql_linux::sysfs::paranoid_level() != Some(2) {
        skip_on_this_machine("kernel.perf_event_paranoid is not 2");
        return None;
    }
    with_programs().filter(|_| has_program("setpriv"))
}

#[test]
fn an_ordinary_user_measures_user_space_and_is_told_so() {
    let Some(sandbox) = at_paranoid_level_2() else { return };
    for split in ["", ", per => 'thread'", ", per => 'cpu'"] {
        let sql = format!(
            "SELECT sum(page_faults) AS faults, sum(context_switches) AS switches FROM counting('./touch 5000 2'{split})"
        );
        let rows = unprivileged(&sandbox, "", &sql)
            .says("only user space")
            .says("context-switches, cpu-migrations are NULL")
            .rows();
        assert_near(rows[0]["faults"].as_f64().unwrap(), 10_000.0, 0.02);
        assert!(rows[0]["switches"].is_null());
    }
    let sql =
        "SELECT symbol FROM functions(sampling('./spin both 0.1', call_graph => 'dwarf', save => 'x.data')) LIMIT 1";
    assert_eq!(unprivileged(&sandbox, "", sql).says("only user space").rows()[0]["symbol"], "hot");
    for function in ["counting", "sampling"] {
        let ran = unprivileged(&sandbox, "", &format!("FROM {function}(all_cpus => true, duration => '10ms')"));
        assert_eq!(ran.says("kernel.perf_event_paranoid=0").status, Some(1));
    }
    unprivileged(&sandbox, "", "FROM counting('true', events => 'page-faults:k')").says("kernel.perf_event_paranoid=1");
}

#[test]
fn a_process_with_more_privileges_is_refused_by_name() {
    let Some(sandbox) = at_paranoid_level_2() else { return };
    if !nix::unistd::geteuid().is_root() {
        return skip("only root can start such a process");
    }
    let process = sandbox.start(&["touch", "1", "1", "wait"], 2);
    for function in ["counting", "sampling"] {
        let ran =
            unprivileged(&sandbox, "", &format!("FROM {function}(pid => {}, duration => '10ms')", process.0.id()));
        assert_eq!(ran.says("belongs to another user, or may not be traced").status, Some(1));
    }
}

#[test]
fn buffers_shrink_to_the_limit_on_locked_memory() {
    let Some(sandbox) = at_paranoid_level_2() else { return };
    let sql = "SELECT count(*) AS n FROM sampling('./spin both 0.1', call_graph => 'dwarf') WHERE symbol = 'hot'";
    let ran = unprivileged(&sandbox, "ulimit -l 0;", sql);
    // The kernel's own allowance is for each user, and other tests may hold all of it.
    assert!(
        ran.says("ulimit -l").stderr.contains("leaves no room") || ran.rows()[0]["n"].as_i64() > Some(0),
        "{ran:?}"
    );
}

#[test]
fn the_limit_on_open_files_is_raised_or_named() {
    let Some(sandbox) = with_programs().filter(|_| has_program("setpriv")) else { return };
    let events: Vec<_> = (0..40).map(|number| format!("software/config=2,name=faults{number}/u")).collect();
    for function in ["counting", "sampling"] {
        let sql = format!("SELECT count(*) FROM {function}('true', events => '{}')", events.join(","));
        assert_eq!(unprivileged(&sandbox, "ulimit -Sn 32;", &sql).rows().len(), 1);
        assert_eq!(unprivileged(&sandbox, "ulimit -n 16;", &sql).says("ulimit -n").status, Some(1));
        assert_eq!(unprivileged(&sandbox, "ulimit -n 32;", &sql).says("limit of 32 open files").status, Some(1));
    }
}

#[test]
fn a_seccomp_filter_is_named() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc $FIXTURES/no_perf_events.c -o filtered");
    let run = |sql: &str| sandbox.sh(&format!("./filtered {PERFQL} --format jsonl -c \"{sql}\" 2>&1 || echo failed"));
    let counted = run("SELECT task_clock, exit_code FROM counting('true')");
    assert!(counted.contains("seccomp") && counted.contains(r#"{"task_clock":null,"exit_code":0}"#), "{counted}");
    let sampled = run("FROM sampling('true')");
    assert!(sampled.contains("seccomp") && sampled.ends_with("failed\n"), "{sampled}");
}

#[test]
fn a_file_that_is_too_large_to_import_is_refused() {
    let sandbox = Sandbox::new();
    let write_sparse = |name: &str, start: &str, size: u64| {
        sandbox.write(name, start);
        std::fs::File::options().write(true).open(sandbox.path(name)).unwrap().set_len(size).unwrap();
    };
    write_sparse("stat.txt", "5,,faults,9,100.00,,\n", (1 << 30) + 1);
    sandbox.fails("FROM runs('stat.txt')", &["stat.txt", "limit of 1 GiB"]);
}
