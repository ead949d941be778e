//! Wall-clock profiles beside a program's own timers, their cost to Redis, and system calls beside strace. It needs root.

mod support;

use std::net::TcpListener;
use std::process::{Command, ExitCode, Stdio};

use support::{Bench, PERFQL, medians};

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const REDIS_ROUNDS: usize = 21;

fn timers(bench: &mut Bench) {
    for (user, prefix, call_graph) in [("root", "", "dwarf"), ("root", "", "fp"), ("ordinary", AS_NOBODY, "fp")] {
        bench.write(
            "timers.sql",
            &format!(
                "CREATE TABLE lives AS
                 FROM sampling('./waits 100', events => 'wall-clock', call_graph => '{call_graph}', stdout => 'timers.json');
                 SELECT place, waited, ran, lived, sum(period) AS life, sum(if(state = 'running', period, 0)) AS running,
                     sum(if(array_has(stack, place), period, 0)) AS there
                 FROM lives JOIN 'timers.json' USING (tid) GROUP BY ALL ORDER BY place"
            ),
        );
        let output = bench
            .sh(&format!("rm -f timers.json; exec 3< '{PERFQL}'; {prefix} /proc/self/fd/3 --format jsonl timers.sql"));
        for row in output.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()) {
            let (place, milliseconds) =
                (row["place"].as_str().unwrap(), |name: &str| row[name].as_f64().unwrap() / 1e6);
            let what = |what| format!("{user}, {call_graph}, {place}: {what}");
            bench.within(&what("life"), milliseconds("life"), milliseconds("lived"), 0.01);
            // Most of an fsync is waits of under a millisecond, and time in the kernel.
            if place != "flush" || user == "root" {
                bench.within(&what("time in it"), milliseconds("there"), milliseconds("waited"), 0.03);
            }
            if place == "take_lock" {
                bench.within(&what("running"), milliseconds("running"), milliseconds("ran"), 0.03);
            }
        }
    }
}

fn system_calls(bench: &mut Bench) {
    let command = "env -u PWD tar czf /dev/null /usr/include/linux";
    let theirs = bench.sh(&format!(
        "strace -f -c -U name,calls -o counts {command} < /dev/null > /dev/null 2>&1
         awk '$2 + 0 > 0 && $1 != \"total\" {{ print $1 \",\" $2 }}' counts | sort"
    ));
    let report =
        bench.run(&[PERFQL, "report", "syscalls", "--set", &format!("command={command}"), "--format", "jsonl"]);
    let rows = report.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let ours: Vec<String> = rows
        .filter(|row| row.get("fd").is_none())
        .map(|row| format!("{},{}", row["syscall"].as_str().unwrap(), row["calls"]))
        .collect();
    let (equal, all) =
        (theirs.lines().filter(|line| ours.iter().any(|own| own == line)).count(), theirs.lines().count());
    bench.target(
        "tar: kinds of system call with strace's count",
        format!("{equal} of {all}"),
        equal == all && all == ours.len(),
    );
}

fn redis(bench: &mut Bench) {
    let port = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap().port().to_string();
    let mut server = Command::new("redis-server");
    server.args(["--port", &port, "--bind", "127.0.0.1", "--save", ""]).current_dir(bench.folder());
    let mut server = server.stdout(Stdio::null()).spawn().unwrap();
    bench
        .sh(&format!("for try in $(seq 100); do redis-cli -p {port} ping > /dev/null 2>&1 && break; sleep 0.05; done"));
    let load = format!("redis-benchmark -p {port} -t get -n 80000 --csv | tail -1 | cut -d'\"' -f4");
    let call = format!("sampling(pid => {}, events => 'wall-clock', call_graph => 'fp'", server.id());
    let throughput = |script: &str| bench.sh(script).trim().parse().unwrap();
    let during =
        |sql: String| throughput(&format!("'{PERFQL}' -c \"{sql}\" > /dev/null 2>&1 & sleep 0.7; {load}; kill $!"));
    let (saving, naming) = (
        || during(format!("SELECT count(*) FROM {call}, save => 'x.data')")),
        || during(format!("FROM functions({call}))")),
    );
    let [alone, saved, named] = medians(REDIS_ROUNDS, [&|| throughput(&load), &saving, &naming]);
    server.kill().and_then(|()| server.wait()).unwrap();
    for (how, observed) in [("saved", saved), ("named live", named)] {
        let figure = format!("{observed:.0} against {alone:.0} a second: {:+.1}%", 100.0 * (observed / alone - 1.0));
        bench.target(&format!("Redis's throughput, with the profile {how} (-10%)"), figure, observed > 0.9 * alone);
    }
}

fn many_switches(bench: &mut Bench) {
    bench.write("pairs.sh", "for cpu in 0 1; do taskset -c $cpu ./waits ping $1 & done; wait");
    let totals = |seconds: u32| {
        format!(
            "SELECT count_if(state <> 'running') / {seconds} AS rate, sum(period) FILTER (WHERE comm = 'waits') / 4e9 AS life,
                 sum(if(state IS NULL, period, 0)) / sum(period) AS unknown
             FROM sampling('sh pairs.sh {seconds}', events => 'wall-clock')"
        )
    };
    let row = &bench.rows(&totals(5))[0];
    let [rate, life, unknown] = ["rate", "life", "unknown"].map(|name| row[name].as_f64().unwrap());
    bench.target("Switches a second (100,000)", format!("{rate:.0}, with {:.1}% lost", 100.0 * unknown), rate >= 1e5);
    bench.within("  Each of four lives, in seconds", life, 5.0, 0.01);
    let [short, long] = [5, 20].map(|seconds| bench.megabytes(&totals(seconds)));
    bench.target(
        "  Memory over 5 s, and 20 s (within a fifth)",
        format!("{short:.0} and {long:.0} MB"),
        long < 1.2 * short,
    );
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.sh("chmod 777 .; cc -O1 -g -fno-omit-frame-pointer -pthread $REPOSITORY/tests/fixtures/waits.c -o waits");
    timers(&mut bench);
    system_calls(&mut bench);
    redis(&mut bench);
    many_switches(&mut bench);
    bench.finish()
}
