//! Processes that see other files than perfql does: in namespaces, in a chroot, or with files that were deleted.

use std::process::Stdio;

use super::CLOCK;
use crate::support::recording::{Background, wait_until, with_perf, with_programs};
use crate::support::{Sandbox, skip};

/// The program and all that it starts end with `unshare`.
const UNSHARE: &str = "unshare --map-root-user --mount --pid --kill-child";

/// A sandbox with `inside/app` and `app`, which a container hides behind the first, and `hide.sh`, which does that.
fn with_namespaces(sandbox: Option<Sandbox>, flags: &str) -> Option<Sandbox> {
    let sandbox = sandbox?;
    if sandbox.sh(&format!("{UNSHARE} true && echo works || true")).is_empty() {
        skip("this user may not make namespaces");
        return None;
    }
    sandbox.sh("mkdir inside empty");
    sandbox.build_spinner("inside/app", "inner_work", flags);
    sandbox.build_spinner("app", "outer_work", flags);
    sandbox.write("hide.sh", "mount --bind inside/app app; exec ./app $1");
    Some(sandbox)
}

fn start(sandbox: &Sandbox, command: &str, program: &str) -> (Background, String) {
    let process = sandbox.command("sh").args(["-c", &format!("exec {command}")]).stdin(Stdio::null()).spawn().unwrap();
    let children = format!("/proc/{0}/task/{0}/children", process.id());
    let pid = || std::fs::read_to_string(&children).unwrap().trim().to_owned();
    wait_until(|| std::fs::read_to_string(format!("/proc/{}/comm", pid())).is_ok_and(|name| name.trim() == program));
    (Background(process), pid())
}

#[test]
fn a_launched_container_has_its_own_names_even_after_its_end() {
    for flags in ["-static", "-static -Wl,--build-id=none"] {
        let Some(sandbox) = with_namespaces(with_programs(), flags) else { return };
        sandbox.write("both.sh", format!("./app 0.2; {UNSHARE} sh hide.sh 0.3; {UNSHARE} chroot inside /app 0.3"));
        let ran = sandbox.run(&format!("SELECT count(symbol) FROM sampling('sh both.sh', {CLOCK}, save => 'x.data')"));
        assert_eq!(ran.stderr, "");
        let expected = ["outer_work", "inner_work", "inner_work"];
        assert_eq!(sandbox.symbols_by_process(&format!("sampling('sh both.sh', {CLOCK})")), expected, "{flags}");
        sandbox.sh("rm -r app inside");
        assert_eq!(sandbox.symbols_by_process("'x.data'"), expected, "{flags}");
    }
}

#[test]
fn a_container_can_unmount_what_was_sampled() {
    let Some(sandbox) = with_namespaces(with_programs(), "") else { return };
    // A file of this size would be mapped, and not read.
    sandbox.write("inner.sh", "set -e; mount -t tmpfs none empty; cp inside/app empty; truncate -s 20M empty/app; empty/app 0.5; umount empty");
    let ran = sandbox.run(&format!(
        "SELECT count(*) AS n FROM sampling('{UNSHARE} sh inner.sh', {CLOCK}) WHERE symbol = 'inner_work'"
    ));
    assert!(ran.stderr.is_empty() && ran.rows()[0]["n"].as_i64() > Some(500), "{ran:?}");
}

#[test]
fn a_running_container_is_named_from_its_own_files() {
    let Some(sandbox) = with_namespaces(with_perf(), "") else { return };
    let (_container, pid) = start(&sandbox, &format!("{UNSHARE} sh hide.sh 600"), "app");
    assert_eq!(
        sandbox.symbols_by_process(&format!("sampling(pid => {pid}, duration => '200ms', {CLOCK})")),
        ["inner_work"]
    );
    for options in ["", "-z"] {
        sandbox.record(&format!("{options} -p {pid}"), "sleep 0.2");
        assert_eq!(sandbox.symbols_by_process("'perf.data'"), ["inner_work"], "{options}");
    }
}

#[test]
fn a_container_that_ended_before_perf_gets_no_names_from_its_host() {
    let Some(sandbox) = with_namespaces(with_perf(), "") else { return };
    sandbox.record("", &format!("{UNSHARE} sh hide.sh 0.1"));
    assert_eq!(sandbox.symbols_by_process("'perf.data'"), ["NULL"]);
    sandbox.run("SELECT count(symbol) FROM 'perf.data'").says("as in a container");
}

#[test]
fn a_jit_map_is_found_under_the_pid_and_root_of_its_container() {
    let Some(sandbox) = with_namespaces(with_perf(), "") else { return };
    sandbox.write("jit.sh", "mount -t tmpfs none /tmp; exec ./spin jit $1");
    let expected = ["JS:generated loop"];
    let launched = format!("sampling('{UNSHARE} sh jit.sh 0.3', {CLOCK}, save => 'x.data')");
    assert_eq!(sandbox.symbols_by_process(&launched), expected);
    assert_eq!(sandbox.symbols_by_process("'x.data'"), expected);

    let (_container, pid) = start(&sandbox, &format!("{UNSHARE} sh jit.sh 600"), "spin");
    let ran = sandbox.run(&format!(
        "SELECT count(symbol) AS n FROM sampling(pid => {pid}, duration => '200ms', {CLOCK}) WHERE dso LIKE 'perf-%'"
    ));
    assert!(ran.stderr.is_empty() && ran.rows()[0]["n"].as_i64() > Some(100), "{ran:?}");
    sandbox.record(&format!("-p {pid}"), "sleep 0.2");
    assert_eq!(sandbox.symbols_by_process("'perf.data'"), expected);
}

#[test]
fn a_deleted_library_that_is_still_mapped_has_names() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.build_spinner("libwork.so", "library_work", "-shared -fPIC -Dmain=run");
    sandbox.write(
        "main.c",
        "int run(int, char **); int main(int count, char **arguments) { return run(count, arguments); }",
    );
    sandbox.sh("cc main.c -L. -lwork -Wl,-rpath,$PWD -o app");
    let process = sandbox.start(&["app", "600"], 1);
    let pid = process.0.id();
    wait_until(|| std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches("libwork").count() > 3);
    if sandbox.sh(&format!("cat /proc/{pid}/map_files/* 2>/dev/null | head -c 1")).is_empty() {
        return skip("this user may not open the files that a process has mapped");
    }
    sandbox.build_spinner("libwork.so", "newer_work", "-shared -fPIC");
    let call = format!("sampling(pid => {pid}, duration => '200ms', {CLOCK}, save => 'x.data')");
    assert_eq!(sandbox.symbols_by_process(&call), ["library_work"]);
    drop(process);
    assert_eq!(sandbox.symbols_by_process("'x.data'"), ["library_work"]);
}
