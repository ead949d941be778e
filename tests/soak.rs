//! Many statements of every kind in one REPL, after which it must hold no more than it did at the start.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use perfql_linux::sysfs;

use crate::support::recording::{Background, wait_until, with_programs};
use crate::support::{PERFQL, Sandbox};

/// A command that leaves its own id and its child's in the file `pids`, and hangs.
const FORKS_AND_HANGS: &str = "sleep 600 & echo $$ $! > pids.partial; mv pids.partial pids; wait";

/// What its output must hold, and the statement. One that is to say `cancelled` gets Ctrl-C once its target has forked.
const STATEMENTS: [(&str, &str); 20] = [
    ("42000", "SELECT 6000 * 7"),
    ("SIGSEGV", "FROM benchmark('t:crashes')"),
    ("hot", "SELECT symbol FROM functions(sampling('./spin both 0.02', call_graph => 'dwarf', save => 'x.data'))"),
    ("status 3", "FROM benchmark('t:exits')"),
    ("timeout", "FROM benchmark('t:hangs', data => {}, timeout => '20ms')"),
    ("cancelled", "FROM benchmark('t:forks_and_hangs', data => {}, timeout => '100s')"),
    ("true", "SELECT count(*) = 4 FROM benchmark('imul rax, rax', mode => 'latency', samples => 4, runs => 2)"),
    ("cancelled", "FROM counting('sh forks.sh')"),
    ("true", "SELECT max(exit_code) = 0 FROM counting('sh -c \"sleep 600 & true\"', save => 'saved')"),
    ("true", "SELECT count(*) > 0 FROM runs('saved')"),
    ("cancelled", "FROM sampling('sh forks.sh')"),
    ("true", "SELECT count(line) > 0 FROM 'x.data'"),
    ("timeout", "SELECT count(*) FROM sampling('sh -c \"sleep 600 & wait\"', timeout => '20ms')"),
    ("true", "SELECT count(*) > 0 FROM profile('./spin both 0.002')"),
    ("true", "SELECT start >= 0 FROM profile('./spin threads 600') LIMIT 1"),
    ("true", "SELECT count(data) > 0 FROM analyze('spin:hot')"),
    ("true", "SELECT count(*) = 2 FROM paths('cmp edi, 5; je 1f; nop; 1: nop')"),
    ("does not exist", "FROM counting('./missing')"),
    ("not a perf.data", "FROM samples('spin')"),
    ("true", "CREATE OR REPLACE TABLE s AS FROM symbols('t'); SELECT count(*) > 0 FROM s"),
];

fn is_alive(pid: &str) -> bool {
    sysfs::text(format!("/proc/{pid}/stat")).is_some_and(|stat| !stat.contains(") Z"))
}

/// The processes that the target reports, once it has.
fn take_pids(sandbox: &Sandbox) -> String {
    wait_until(|| sandbox.path("pids").exists());
    let pids = fs::read_to_string(sandbox.path("pids")).unwrap();
    fs::remove_file(sandbox.path("pids")).map(|()| pids).unwrap()
}

fn signal(perfql: &Background, signal: Signal) {
    kill(Pid::from_raw(perfql.0.id() as i32), signal).unwrap();
}

#[derive(Debug, PartialEq)]
struct Holdings {
    descriptors: usize,
    children: String,
    temporary_files: usize,
}

struct Repl {
    sandbox: Sandbox,
    perfql: Background,
    terminal: File,
}

impl Repl {
    fn start(sandbox: Sandbox) -> Self {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let side = || Stdio::from(terminal.slave.try_clone().unwrap());
        let mut command = sandbox.command(PERFQL);
        command
            .env("TERM", "dumb")
            .env("PERFQL_PAGER", "")
            .env("TMPDIR", sandbox.path("tmp"))
            .stdin(side())
            .stdout(side())
            .stderr(side());
        let mut repl = Self { perfql: Background(command.spawn().unwrap()), terminal: terminal.master.into(), sandbox };
        repl.read_to_prompt();
        repl
    }

    fn read_to_prompt(&mut self) -> String {
        let (mut screen, mut piece) = (Vec::new(), [0; 4096]);
        while !screen.ends_with(b"perfql> ") {
            let read = self.terminal.read(&mut piece);
            screen.extend(&piece[..read.unwrap_or_else(|_| panic!("it ended: {}", String::from_utf8_lossy(&screen)))]);
        }
        String::from_utf8_lossy(&screen).into_owned()
    }

    fn run_rounds(&mut self, rounds: usize) {
        for (expected, statement) in STATEMENTS.iter().cycle().take(rounds * STATEMENTS.len()) {
            writeln!(self.terminal, "{statement};").unwrap();
            if *expected == "cancelled" {
                let pids = take_pids(&self.sandbox);
                signal(&self.perfql, Signal::SIGINT);
                wait_until(|| !pids.split_whitespace().any(is_alive));
            }
            let screen = self.read_to_prompt().replacen(statement, "", 1);
            assert!(screen.contains(expected) && !screen.contains("internal error"), "{statement}: {screen}");
        }
    }

    fn holdings(&self) -> Holdings {
        let own = |name: &str| sysfs::entries(format!("/proc/{}/{name}", self.perfql.0.id()));
        Holdings {
            descriptors: own("fd").len(),
            children: own("task").iter().filter_map(|(_, thread)| sysfs::text(thread.join("children"))).collect(),
            temporary_files: sysfs::entries(self.sandbox.path("tmp")).len(),
        }
    }

    fn status(&self, field: &str) -> i64 {
        let status = sysfs::text(format!("/proc/{}/status", self.perfql.0.id())).unwrap();
        sysfs::field(&status, field).unwrap().trim_end_matches(" kB").parse().unwrap()
    }
}

fn soak(warm_up_rounds: usize, rounds: usize) {
    let Some(sandbox) = with_programs() else { return };
    sandbox.sh("cc -O2 -I$LIB $FIXTURES/targets.c -o t; mkdir tmp");
    sandbox.write("forks.sh", FORKS_AND_HANGS);
    let mut repl = Repl::start(sandbox);
    let (at_start, fresh) = (repl.holdings(), repl.status("RssAnon"));
    // Thread pools and the allocator's arenas fill once.
    repl.run_rounds(warm_up_rounds);
    let before = ["RssAnon", "Threads"].map(|field| repl.status(field));
    repl.run_rounds(rounds - warm_up_rounds);
    let after = ["RssAnon", "Threads"].map(|field| repl.status(field));
    eprintln!(
        "KiB of memory and threads went from {fresh} by way of {before:?} to {after:?}, with {:?}",
        repl.holdings()
    );
    assert_eq!(repl.holdings(), at_start);
    assert!(after[0] < before[0] + (24 << 10) && after[1] <= before[1] + 4);
}

#[test]
fn sixty_statements_leave_nothing_behind() {
    soak(1, 3);
}

#[test]
#[ignore = "it takes some minutes"]
fn two_thousand_statements_leave_nothing_behind() {
    soak(10, 100);
}

#[test]
fn killing_perfql_ends_what_it_launched_and_not_what_it_attached_to() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("forks.sh", FORKS_AND_HANGS);
    let start =
        |sql: &str| Background(sandbox.command(PERFQL).args(["-c", sql]).stderr(Stdio::null()).spawn().unwrap());
    for call in ["counting('sh forks.sh')", "sampling('sh forks.sh')", "profile('sh forks.sh', functions => 'malloc')"]
    {
        let perfql = start(&format!("SELECT count(*) FROM {call}"));
        let pids = take_pids(&sandbox);
        signal(&perfql, Signal::SIGKILL);
        wait_until(|| !pids.split_whitespace().any(is_alive));
    }
    let attached = sandbox.start(&["touch", "1", "1", "wait"], 2);
    for function in ["counting", "sampling"] {
        let perfql = start(&format!("SELECT count(*) FROM {function}(pid => {})", attached.0.id()));
        let is_event = |path: &_| fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains("perf_event"));
        wait_until(|| {
            sysfs::entries(format!("/proc/{}/fd", perfql.0.id())).iter().any(|(_, path)| is_event(path.as_path()))
        });
        drop(perfql);
        assert!(sysfs::text(format!("/proc/{}/stat", attached.0.id())).unwrap().contains(") S"));
    }
}

#[test]
fn a_descendant_in_a_group_of_its_own_is_killed_with_the_command() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("forks.sh", FORKS_AND_HANGS);
    let sql = "FROM counting('sh -c \"setsid sh forks.sh & wait\"')";
    let perfql = Background(sandbox.command(PERFQL).args(["-c", sql]).stderr(Stdio::null()).spawn().unwrap());
    let pids = take_pids(&sandbox);
    signal(&perfql, Signal::SIGINT);
    wait_until(|| !pids.split_whitespace().any(is_alive));
}
