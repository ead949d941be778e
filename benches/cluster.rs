//! Queries 240 recordings through workers on loopback: the bytes that move, and what a second core adds.
//!
//! `cargo bench --features cluster --bench cluster` needs two cores and `taskset`.

mod support;
#[path = "../tests/support/workers.rs"]
mod workers;

use std::process::{Command, ExitCode};

use support::{Bench, PERFQL, median};
use workers::{Relay, Worker};

const HOSTS: usize = 24;
const DAYS: usize = 10;
const MODES: [&str; 4] = ["both", "deep", "library", "threads"];
const ROUNDS: usize = 5;

const TOP_FUNCTIONS: &str = "SELECT dso, symbol, sum(period) AS cost FROM 'PATH' GROUP BY ALL ORDER BY cost DESC";
const SELF_AND_TOTAL: &str = "FROM functions('PATH')";
const EVERY_DAY: &str = "host=*/day=*/perf.data";
const ONE_DAY: &str = "host=*/day=0/perf.data";

/// `all` holds every host, and `half0` and `half1` each half of them. The files are links to four real recordings.
fn make_fleet(bench: &Bench) {
    bench.sh("mkdir bin; cc -O1 -g -fno-omit-frame-pointer $REPOSITORY/tests/fixtures/spin.c -o bin/spin");
    for mode in MODES {
        bench.rows(&format!(
            "SELECT count(*) FROM sampling('bin/spin {mode} 1', events => 'cpu-clock:u', frequency => 10000, \
             call_graph => 'fp', save => '{mode}.data')"
        ));
    }
    for (host, day) in (0..HOSTS).flat_map(|host| (0..DAYS).map(move |day| (host, day))) {
        for root in ["all".into(), format!("half{}", host * 2 / HOSTS)] {
            let folder = bench.folder().join(format!("{root}/host={host}/day={day}"));
            let recording = bench.folder().join(format!("{}.data", MODES[host % MODES.len()]));
            std::fs::create_dir_all(&folder)
                .and_then(|()| std::fs::hard_link(recording, folder.join("perf.data")))
                .unwrap();
        }
    }
}

fn pinned_worker(bench: &Bench, root: &str, cpu: &str) -> Worker {
    let mut command = Command::new("taskset");
    command.args(["-c", cpu, PERFQL, "worker", "--root", root, "--symbols", "bin", "--symbols", "/usr"]);
    Worker::start(command.current_dir(bench.folder()))
}

fn query<'a>(workers: &'a str, sql: &'a str) -> [&'a str; 7] {
    [PERFQL, "--workers", workers, "--format", "csv", "-c", sql]
}

fn bytes_moved(bench: &mut Bench, pair: &[Worker; 2]) {
    let relays = pair.each_ref().map(|worker| Relay::to(worker, |_| {}));
    let workers = format!("{},{}", relays[0].address, relays[1].address);
    let moved = |bench: &Bench, sql: &str, path| {
        let rows = bench.run(&query(&workers, &sql.replace("PATH", path))).lines().count() - 1;
        (rows, relays.iter().map(Relay::bytes).sum::<usize>())
    };
    for (question, sql) in [("top functions", TOP_FUNCTIONS), ("self and total", SELF_AND_TOTAL)] {
        let [(_, few), (rows, all)] = [ONE_DAY, EVERY_DAY].map(|path| moved(bench, sql, path));
        let figure = format!("{few} and {all} for {rows} rows (within 10%)");
        bench.target(
            &format!("bytes from {HOSTS} and {} recordings: {question}", HOSTS * DAYS),
            figure,
            all * 10 < few * 11,
        );
    }
    for slice in [100_000_000, 10_000_000, 1_000_000] {
        let sql = format!("SELECT host, time - time % {slice}, sum(period) FROM 'PATH' GROUP BY ALL");
        let (rows, bytes) = moved(bench, &sql, EVERY_DAY);
        println!("{:<58}{bytes} for {rows} rows", format!("bytes for each host's slices of {} ms", slice / 1_000_000));
    }
}

fn rates(bench: &mut Bench, one: &Worker, pair: &[Worker; 2], samples: f64) {
    let two = format!("{},{}", pair[0].address, pair[1].address);
    for (question, sql) in [("top functions", TOP_FUNCTIONS), ("self and total", SELF_AND_TOTAL)] {
        let sql = sql.replace("PATH", EVERY_DAY);
        let sorted = |workers| {
            bench.run(&query(workers, &sql)).lines().map(String::from).collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(sorted(&one.address), sorted(&two));
        let round = |_| (bench.seconds(&query(&one.address, &sql)), bench.seconds(&query(&two, &sql)));
        let (alone, together): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let (alone, together) = (median(alone), median(together));
        let figure = format!("{:.2} times: {together:.2} s against {alone:.2} (at least 1.6)", alone / together);
        bench.target(&format!("two workers against one: {question}"), figure, alone / together >= 1.6);
        println!("{:<58}{:.1} million a second", "  one worker's samples", samples / alone / 1e6);
    }
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    make_fleet(&bench);
    let samples = bench.rows("SELECT count(*) AS n FROM 'all'")[0]["n"].as_f64().unwrap();
    let megabytes = bench.sh("du --summarize --count-links --apparent-size -m all | cut -f 1");
    println!("{} recordings, {samples} samples, {} MiB", HOSTS * DAYS, megabytes.trim());

    // Two threads of one core would not be two cores.
    let cpus = bench.rows("SELECT min(cpu) AS cpu FROM cpus() WHERE allowed GROUP BY socket, core ORDER BY 1 LIMIT 2");
    let [first, second] = [0, 1].map(|at| cpus.get(at).expect("it needs two cores")["cpu"].to_string());
    let pair = [pinned_worker(&bench, "half0", &first), pinned_worker(&bench, "half1", &second)];
    bytes_moved(&mut bench, &pair);
    let one = pinned_worker(&bench, "all", &first);
    rates(&mut bench, &one, &pair, samples);
    bench.finish()
}
