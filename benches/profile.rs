//! `profile` and `during`: true times and their cost beside uftrace, the start in a large binary, arguments and allocations
//! beside uftrace and heaptrack, planted slow calls, and attaching to Redis.
//!
//! `ONLY` names one part: `times`, `tiny`, `start`, `values`, `slow` or `redis`.

mod support;

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde_json::Value;
use support::{Bench, PERFQL, medians};

const CALLS: f64 = 1e7;
const ROUNDS: usize = 5;
const REQUESTS: u64 = 4000;
const REDIS_ROUNDS: usize = 200;

const BUILD: &str = r#"
    cc -O2 -c -x c text -o sqlite.o
    cc -O2 -I. -pthread -DEXTRA=0 -DTHREADS=1 -DSQLITE $REPOSITORY/benches/programs/units.c sqlite.o -o sqlite
"#;
const SQLITE: &str = "./sqlite 50 100000 0";

/// Makes some calls of a chain of multiplies, and writes how many nanoseconds each took.
const CALLER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
long links;
__attribute__((noipa)) long work(long x) {
  for (long i = 0; i < links; i++) x = x * x + 1;
  return x;
}
int main(int count, char **words) {
  long calls = atol(words[1]), x = 0;
  struct timespec start, end;
  links = atol(words[2]);
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long i = 0; i < calls; i++) x = work(x);
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls);
}
"#;

fn uftrace(bench: &Bench, words: &[&str]) -> f64 {
    bench.sh("rm -rf trace");
    bench.seconds(&[&["uftrace", "record", "-d", "trace", "--no-libcall", "--no-event", "-P"], words].concat())
}

/// The seconds that a query takes to count these calls.
fn counted(bench: &Bench, expected: f64, sql: &str) -> f64 {
    let start = Instant::now();
    assert_eq!(bench.number(sql), expected, "{sql}");
    start.elapsed().as_secs_f64()
}

fn report(bench: &Bench, name: &str, settings: &[&str]) -> Vec<Value> {
    let settings = settings.iter().flat_map(|setting| ["--set", setting]);
    let words = Vec::from_iter([PERFQL, "report", name, "--format", "jsonl"].into_iter().chain(settings));
    bench.run(&words).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn times(bench: &mut Bench) {
    bench.write("caller.c", CALLER);
    bench.sh("cc -O2 caller.c -o caller");
    for links in ["9", "25", "100", "900"] {
        let rows = format!("profile('./caller 200000 {links}', summary => true)");
        let read = || bench.number(&format!("SELECT duration_time / calls FROM {rows} WHERE name = 'work'"));
        let untracked = || bench.run(&["./caller", "200000", links]).trim().parse().unwrap();
        let [truth, read] = medians(3 * ROUNDS, [&untracked, &read]);
        let is_met = (read - truth).abs() <= (0.05 * truth).max(3.0);
        bench.target(&format!("a call of {truth:.1} ns (within 3 ns or 5%)"), format!("{read:.1} ns"), is_met);
    }

    let (calls, call) = (CALLS.to_string(), format!("profile('./caller {CALLS} 0', functions => 'work'"));
    let [alone, theirs, summary, rows] = medians(
        ROUNDS,
        [
            &|| bench.seconds(&["./caller", &calls, "0"]),
            &|| uftrace(bench, &["work", "./caller", &calls, "0"]),
            &|| counted(bench, CALLS, &format!("SELECT calls FROM {call}, summary => true)")),
            &|| counted(bench, CALLS, &format!("SELECT count(duration_time) FROM {call})")),
        ],
    );
    let [theirs, summary, rows] = [theirs, summary, rows].map(|seconds| (seconds - alone) / CALLS * 1e9);
    for (what, ours) in [("added to a call, with summary", summary), ("added to a call, with a row for each", rows)] {
        let figure = format!("{ours:.0} ns; uftrace {theirs:.0} ns: {:.2} (0.33 at most)", ours / theirs);
        bench.target(what, figure, ours <= theirs / 3.0);
    }
    for calls in [10_000_000, 100_000_000] {
        let megabytes = bench.megabytes(&format!("SELECT count(duration_time) FROM profile('./caller {calls} 0')"));
        println!("{calls} rows: {megabytes:.0} MB at most");
    }
}

/// SQLite with every function tracked: each one's own time, against the samples of a run without probes.
fn tiny(bench: &mut Bench) {
    bench.build_with_libraries("profile", BUILD);
    let row = &bench.rows(&format!(
        "CREATE TABLE sampled AS SELECT symbol, sum(period) / 10 AS truth FROM sampling('{SQLITE}', events => 'cpu-clock', runs => 10, frequency => 10000)
         WHERE dso = 'sqlite' GROUP BY symbol HAVING count(*) >= 100;
         SELECT count(*) AS all, count(own) AS timed, count_if(abs(own - truth) <= off + 0.2 * truth) AS right
         FROM (SELECT symbol, exclusive.duration_time AS own, exclusive_uncertainty.duration_time AS off
               FROM profile('{SQLITE}', summary => true, functions => ['*', 'libc:*'])) JOIN sampled USING (symbol)"
    ))[0];
    let [all, timed, right] = ["all", "timed", "right"].map(|column| row[column].as_f64().unwrap());
    let figure = format!("{right} of {timed}; {} are NULL", all - timed);
    bench.target("SQLite's own times within their uncertainty and 20% (90%)", figure, right >= 0.9 * timed);
}

fn start(bench: &mut Bench) {
    let mut many = String::from("volatile long sink;\n");
    (0..10_000).for_each(|n| writeln!(many, "void f{n}(void) {{ sink += {n}; sink ^= 3; }}").unwrap());
    bench.write("many.c", &(many + "int main(void) { f9999(); }"));
    bench.sh("cc -O0 many.c -o many");
    let patch_all = "SELECT calls FROM profile('./many', summary => true) WHERE name = 'f9999'";
    let [theirs, ours] = medians(ROUNDS, [&|| uftrace(bench, &[".", "./many"]), &|| counted(bench, 1.0, patch_all)]);
    println!("10,000 functions: {:.0} ms; uftrace {:.0} ms", ours * 1e3, theirs * 1e3);

    let sysroot = bench.sh("rustc --print sysroot").trim().to_owned();
    let megabytes = bench.sh(&format!("du -m --apparent-size {sysroot}/lib/librustc_driver*.so | cut -f1"));
    for (functions, limit) in [("rustc_driver_impl::main", 1.0), ("*", 10.0)] {
        let sql = format!(
            "SELECT calls FROM profile('{sysroot}/bin/rustc --version', functions => 'librustc_driver:{functions}', summary => true)
             WHERE name = 'rustc_driver_impl::main'"
        );
        let [seconds] = medians(3, [&|| counted(bench, 1.0, &sql)]);
        let what = format!("{functions} in rustc's {} MB ({limit} s)", megabytes.trim());
        bench.target(&what, format!("{seconds:.2} s"), seconds <= limit);
    }
}

fn values(bench: &mut Bench) {
    bench.build_with_libraries("profile", BUILD);
    // It takes no pointer, which would differ from run to run.
    let (function, command) = ("sqlite3MemRoundup", ["./sqlite", "1", "100000", "0"]);
    let specification = [format!("{function}@arg1/i32"), format!("{function}@retval/i32")];
    uftrace(bench, &[&[function, "-A", &specification[0], "-R", &specification[1]], &command[..]].concat());
    let theirs =
        bench.sh(&format!("uftrace replay -d trace -f none | sed -n 's/.*{function}(\\(.*\\)) = \\(.*\\);/\\1 \\2/p'"));
    let ours = bench.rows(&format!(
        "SELECT (data.arg0 & 0xffffffff) || ' ' || (result & 0xffffffff) AS call FROM profile('{}', functions => '{function}', arguments => true) ORDER BY call_id",
        command.join(" ")
    ));
    let is_equal = !ours.is_empty() && ours.iter().map(|row| row["call"].as_str().unwrap()).eq(theirs.lines());
    bench.target(
        "arguments and results equal uftrace's",
        format!("{} calls; uftrace {}", ours.len(), theirs.lines().count()),
        is_equal,
    );

    let by_heaptrack = |command: &str| -> i64 {
        let count = "heaptrack_print heap.* | sed -n 's/^calls to allocation functions: \\([0-9]*\\).*/\\1/p'";
        bench
            .sh(&format!("rm -f heap.*; heaptrack -o heap {command} > /dev/null 2>&1; {count}"))
            .trim()
            .parse()
            .unwrap()
    };
    let counts = [SQLITE, "xz -kfc text", "ls -lR /usr/include"].map(|command| {
        let ours = report(bench, "allocations", &[&format!("command={command}")])[0]["allocations"].as_i64().unwrap();
        (command, ours, by_heaptrack(command) - by_heaptrack("/bin/true"))
    });
    for (command, ours, theirs) in counts {
        bench.target(&format!("allocations of {command}"), format!("{ours}; heaptrack {theirs}"), ours == theirs);
    }
}

fn slow(bench: &mut Bench) {
    bench.sh("cc -O2 -pthread $REPOSITORY/tests/fixtures/requests.c -o requests");
    let command = format!("command=./requests {REQUESTS}");
    let rows = report(bench, "slow_calls", &[&command, "function=handle", "rows=1000"]);
    let called_slow = rows.iter().filter(|row| row.get("duration_ms").is_some()).count() as u64;
    let is_planted = |row: &&Value| row["stack"].as_str().is_some_and(|stack| stack.contains("planted_"));
    let percent: f64 = rows.iter().filter(is_planted).filter_map(|row| row["percent"].as_f64()).sum();
    // Were a planted call taken for a typical one, its stack would have a typical time.
    let is_exact = called_slow == REQUESTS / 100 && rows.iter().filter(is_planted).all(|row| row["typical_ms"] == 0.0);
    bench.target("the slow calls are the planted ones", format!("{called_slow} of {}", REQUESTS / 100), is_exact);
    bench.target("their extra time on the planted causes (90%)", format!("{percent:.1}%"), percent >= 90.0);
}

/// Increments a counter again and again, and gives how many replies there were, and how many wrong ones.
fn count_up(socket: &std::path::Path, key: usize, is_done: &AtomicBool) -> (u64, u64) {
    let mut stream = BufReader::new(UnixStream::connect(socket).unwrap());
    let (mut replies, mut wrong) = (0, 0);
    while !is_done.load(Ordering::Relaxed) {
        let mut reply = String::new();
        if stream
            .get_mut()
            .write_all(format!("INCR k{key}\r\n").as_bytes())
            .and_then(|()| stream.read_line(&mut reply))
            .is_err()
        {
            return (replies, wrong + 1);
        }
        replies += 1;
        wrong += u64::from(reply != format!(":{replies}\r\n"));
    }
    (replies, wrong)
}

fn redis(bench: &mut Bench) {
    let (socket, is_done) = (bench.folder().join("redis.sock"), &AtomicBool::new(false));
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--unixsocket", "redis.sock", "--save", ""]).current_dir(bench.folder());
    let mut server = server.stdout(Stdio::null()).spawn().unwrap();
    bench.sh("for try in $(seq 100); do redis-cli -s redis.sock ping > /dev/null 2>&1 && break; sleep 0.05; done");
    let mappings =
        || BTreeSet::from_iter(bench.sh(&format!("grep r-xp /proc/{}/maps", server.id())).lines().map(String::from));
    let (before, socket) = (mappings(), &socket);
    let (tracked, (replies, wrong)) = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..4).map(|key| scope.spawn(move || count_up(socket, key, is_done))));
        let round = |functions: &&str| {
            let call = format!(
                "profile(pid => {}, duration => '20ms', summary => true, functions => {functions})",
                server.id()
            );
            bench.number(&format!("SELECT count(*) FROM {call} WHERE name = 'processCommand'")) == 1.0
        };
        let choices = ["'processCommand'", "'*'", "['processCommand', '*:{malloc,free,read,write,epoll_wait}']"];
        let tracked = choices.iter().copied().cycle().take(REDIS_ROUNDS).filter(round).count();
        is_done.store(true, Ordering::Relaxed);
        let counts = clients.into_iter().map(|client| client.join().unwrap());
        (tracked, counts.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1)))
    });
    let is_as_it_was = mappings() == before && server.try_wait().unwrap().is_none();
    server.kill().and_then(|()| server.wait()).unwrap();
    let figure = format!("{tracked} with calls; {wrong} of {replies} replies wrong");
    bench.target(
        &format!("{REDIS_ROUNDS} rounds on a loaded Redis"),
        figure,
        tracked == REDIS_ROUNDS && wrong == 0 && is_as_it_was,
    );
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    let names = ["times", "tiny", "start", "values", "slow", "redis"];
    for (name, part) in names.into_iter().zip([times, tiny, start, values, slow, redis]) {
        if std::env::var("ONLY").map_or(true, |only| only == name) {
            part(&mut bench);
        }
    }
    bench.finish()
}
