//! Processes that are running already, and must be left so.

use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{PERFQL, Sandbox, kernel_allows, skip};

/// Dropping it kills the process.
struct Server(Child);

impl Server {
    fn start(sandbox: &Sandbox, args: &[&str]) -> Self {
        sandbox.sh("[ -e restless ] || cc -O2 -w -pthread $FIXTURES/restless.c -o restless");
        let mut command = sandbox.command("./restless");
        let mut server = Self(command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        server.check();
        server
    }

    /// Waits until all its threads have done more work, and rightly.
    #[track_caller]
    fn check(&mut self) {
        let asked = self.0.stdin.as_ref().unwrap().write_all(b"\n");
        let answered = asked.and_then(|()| self.0.stdout.as_mut().unwrap().read_exact(&mut [0]));
        assert!(answered.is_ok(), "the server has ended: {:?}", self.0.wait());
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.0.id())).unwrap()
    }

    fn is_patched(&self) -> bool {
        self.file("maps").contains("perfql (deleted)")
    }

    /// The address and the bytes of each of its mappings of code.
    fn code(&self) -> Vec<(u64, Vec<u8>)> {
        let memory = std::fs::File::open(format!("/proc/{}/mem", self.0.id())).unwrap();
        let read = |line: &str| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            (start, bytes)
        };
        self.file("maps").lines().filter(|line| line.contains(" r-xp ")).map(read).collect()
    }

    /// Starts a perfql that stays with it, and waits until the probes are in.
    fn watch(&self, sandbox: &Sandbox) -> Child {
        let sql = format!("FROM profile(pid => {}, summary => true)", self.0.id());
        let mut perfql = sandbox.command(PERFQL).args(["-c", &sql]).stderr(Stdio::null()).spawn().unwrap();
        while !self.is_patched() {
            assert!(perfql.try_wait().unwrap().is_none(), "perfql has ended");
            std::thread::sleep(Duration::from_micros(200));
        }
        perfql
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_restless_server_is_tracked_and_left_as_it_was_again_and_again() {
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &[]);
    let (pid, code) = (server.0.id(), server.code());
    let choices = [
        "['step', 'steps']",
        "'*'",
        "['steps', 'libc:{usleep,waitpid,epoll_wait,fork,pthread_create}']",
        "'steps', arguments => true, events => 'page-faults'",
    ];
    for (round, functions) in choices.iter().cycle().take(12).enumerate() {
        let ran = sandbox.run(&format!(
            "SELECT count(*) AS calls FROM profile(pid => {pid}, duration => '100ms', functions => {functions}) WHERE name = 'steps'"
        ));
        assert!(ran.rows()[0]["calls"].as_u64() > Some(0), "{ran:?}");
        server.check();
        assert!(!server.is_patched() && server.code() == code, "round {round}: {}", ran.stderr);
    }
    assert!(
        server.file("status").contains("TracerPid:\t0")
            && !sandbox.sh(&format!("ls -l /proc/{pid}/fd/ || true")).contains("perf_event")
    );

    let row = sandbox.row(&format!(
        "SELECT min(duration_time) AS least, count_if(ended_by = 'detach' AND duration_time IS NOT NULL) AS partial
         FROM profile(pid => {pid}, duration => '300ms', functions => 'polls_once')"
    ));
    assert!(row["least"].as_f64() >= Some(4.9e6) && row["partial"] == 0, "{row}");
}

#[test]
fn the_server_goes_on_however_perfql_ends() {
    let sandbox = Sandbox::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut server = Server::start(&sandbox, &[]);
        let (code, mut perfql) = (server.code(), server.watch(&sandbox));
        kill(Pid::from_raw(perfql.id() as i32), signal).unwrap();
        perfql.wait().unwrap();
        server.check();
        assert!(server.code() == code, "{signal}");
    }
    // The first few land while the process is being changed.
    for microseconds in [0, 0, 100, 300, 1000, 100_000] {
        let mut server = Server::start(&sandbox, &[]);
        let mut perfql = server.watch(&sandbox);
        std::thread::sleep(Duration::from_micros(microseconds));
        perfql.kill().and_then(|()| perfql.wait()).unwrap();
        // Long enough for the rings to fill.
        (0..20).for_each(|_| server.check());
        assert!(!server.file("status").contains("SigBlk:\tffff"), "{microseconds}");
        sandbox.fails(&format!("FROM profile(pid => {}, duration => '1ms')", server.0.id()), &["restart it"]);
    }
}

#[test]
fn a_process_with_a_seccomp_filter_is_tracked_or_refused_and_never_killed() {
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &["filtered"]);
    let ran = sandbox.run(&format!(
        "SELECT calls FROM profile(pid => {}, duration => '100ms', functions => 'steps', summary => true)",
        server.0.id()
    ));
    assert!(ran.stderr.contains("seccomp") || ran.rows()[0]["calls"].as_u64() > Some(0), "{ran:?}");
    server.check();
    assert!(!server.is_patched());
}

#[test]
fn a_running_process_is_sampled_during_its_calls() {
    if !kernel_allows("cpu-clock") {
        return skip("perf events are not allowed");
    }
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &[]);
    let row = sandbox.row(&format!(
        "SELECT count(DISTINCT tid) AS threads, count(DISTINCT during.call_id) > 1 AS several
         FROM sampling(pid => {}, duration => '500ms', events => 'wall-clock', during => 'polls_once')
         WHERE during IS NOT NULL AND state = 'blocked'",
        server.0.id()
    ));
    assert_eq!(row, serde_json::json!({"threads": 1, "several": true}));
    server.check();
    assert!(!server.is_patched());
}

#[test]
fn what_cannot_be_attached_to_is_refused_with_the_cause() {
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &[]);
    let call = format!("FROM profile(pid => {}, duration => '1ms'", server.0.id());
    sandbox.fails(&format!("{call}, functions => 'stepp')"), &["step"]);
    sandbox.fails(&format!("{call}, stdout => 'out')"), &["only with a command"]);
    sandbox.fails(&format!("{call}, command => 'true')"), &["not both"]);
    let mut perfql = server.watch(&sandbox);
    sandbox.fails(&format!("{call})"), &["already traced"]);
    kill(Pid::from_raw(perfql.id() as i32), Signal::SIGTERM).unwrap();
    perfql.wait().unwrap();
    server.check();
    let pid = server.0.id();
    drop(server);
    sandbox.fails(&format!("FROM profile(pid => {pid})"), &["no process"]);
}
