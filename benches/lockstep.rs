//! Two builds of a whole program in lockstep: false alarms, and the changes found, beside hyperfine given the same time.
//!
//! `ROUNDS` changes the number of comparisons of each kind, 30. `ONLY=idle` or `ONLY=loaded` runs half.

mod support;

use std::process::ExitCode;
use std::time::Instant;

use serde_json::Value;
use support::{Bench, loads, median, under_load};

const BUILD: &str = r#"
    cc -O2 -c zstd.c; cc -O2 -c -x c text -o sqlite.o
    build() {
        name=$1; shift
        cc -O2 -I. -pthread -DEXTRA=0 $REPOSITORY/benches/programs/units.c "$@" -o $name
        cc -O2 -I. -pthread -DEXTRA=10 $REPOSITORY/benches/programs/units.c "$@" -o $name-slower
        cp $name $name-copy
    }
    build zstd -DTHREADS=1 zstd.o; build threads -DTHREADS=2 zstd.o; build sqlite -DTHREADS=1 -DSQLITE sqlite.o
"#;

const RUNS: usize = 20;
/// One more unit is 1% more work.
const UNITS: u32 = 100;
const SECONDS: f64 = 0.2;
const CHECKSUM_SHARE: f64 = 0.2;
/// hyperfine takes as long as perfql does, and is run in one round of this many.
const ROUNDS_FOR_ONE_OF_HYPERFINE: usize = 3;

/// A program, with the arguments that give it the wanted time and its checksum the wanted share.
struct Workload {
    program: &'static str,
    size: f64,
    checksum_bytes: f64,
}

impl Workload {
    fn calibrated(bench: &Bench, program: &'static str) -> Self {
        let mut own = Self { program, size: 100_000.0, checksum_bytes: 100_000.0 };
        for _ in 0..4 {
            let command = own.command("", UNITS);
            let seconds = median((0..5).map(|_| bench.seconds(&["sh", "-c", &command])).collect());
            let share = bench.number(&format!(
                "SELECT count_if(symbol = 'checksum') / count(*) FROM sampling('{command}', events => 'cpu-clock', runs => 5)"
            ));
            own.size *= SECONDS * (1.0 - CHECKSUM_SHARE) / (seconds * (1.0 - share));
            own.checksum_bytes *= SECONDS * CHECKSUM_SHARE / (seconds * share);
        }
        own
    }

    fn command(&self, build: &str, units: u32) -> String {
        format!("./{}{build} {units} {:.0} {:.0}", self.program, self.size, self.checksum_bytes)
    }
}

fn list(commands: &[String]) -> String {
    let names = Vec::from_iter((0..commands.len()).map(|position| position.to_string()));
    format!("{commands:?}, name => {names:?}, runs => {RUNS}, lockstep => true").replace('"', "'")
}

fn share(outcomes: &[bool]) -> f64 {
    100.0 * outcomes.iter().filter(|outcome| **outcome).count() as f64 / outcomes.len() as f64
}

fn count(outcomes: &[bool]) -> String {
    format!("{} of {}", outcomes.iter().filter(|outcome| **outcome).count(), outcomes.len())
}

/// For each later command, whether a z-test on hyperfine's times finds it different from the first, and which way.
fn by_hyperfine(bench: &Bench, commands: &[String]) -> Vec<Value> {
    bench.sh(&format!("hyperfine -N --runs {RUNS} --export-json times.json '{}'", commands.join("' '")));
    let test = |command: &String| {
        bench.rows(&format!(
            "SELECT test.significant, test.change FROM (SELECT z_test(duration_time, name = '{command}') AS test
             FROM runs('times.json') WHERE name IN ('{}', '{command}'))",
            commands[0]
        ))
    };
    commands[1..].iter().flat_map(test).collect()
}

fn whole_programs(bench: &mut Bench, label: &str, workload: &Workload, rounds: usize) {
    // Each with the percent of more work, and the least share of comparisons that must find it.
    let changes: &[(u32, f64)] =
        if workload.program == "zstd" { &[(0, 0.0), (2, 90.0), (1, 80.0)] } else { &[(0, 0.0), (2, 90.0)] };
    let later = changes.iter().map(|(percent, _)| workload.command("-copy", UNITS + percent));
    let commands: Vec<String> = [workload.command("", UNITS)].into_iter().chain(later).collect();
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        ours.push(bench.rows(&format!(
            "FROM compare(counting({}, events => 'task-clock'), events => 'task-clock') ORDER BY candidate",
            list(&commands)
        )));
        if round % ROUNDS_FOR_ONE_OF_HYPERFINE == 0 {
            theirs.push(by_hyperfine(bench, &commands));
        }
    }
    for (position, &(percent, least)) in changes.iter().enumerate() {
        let is_found = |rows: &Vec<Value>| {
            rows[position]["significant"] == true && (percent == 0 || rows[position]["change"].as_f64() > Some(0.0))
        };
        let [found, by_peer] = [&ours, &theirs].map(|rounds| rounds.iter().map(is_found).collect::<Vec<_>>());
        let typical = |column: &str| median(ours.iter().filter_map(|rows| rows[position][column].as_f64()).collect());
        let interval = format!("{:+.2}% to {:+.2}%", 100.0 * typical("ci_low"), 100.0 * typical("ci_high"));
        let figure = format!("{}, {interval}; hyperfine {}", count(&found), count(&by_peer));
        match percent {
            0 => bench.target(&format!("{label}: false alarms (3% at most)"), figure, share(&found) <= 3.0),
            _ => bench.target(&format!("{label}: {percent}% found ({least}%)"), figure, share(&found) >= least),
        }
    }
}

fn functions(bench: &mut Bench, label: &str, workload: &Workload, rounds: usize) {
    let commands = ["", "-copy", "-slower"].map(|build| workload.command(build, UNITS));
    let (mut flagged, mut named, mut seconds) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let started = Instant::now();
        let rows = bench
            .rows(&format!("FROM compare(sampling({}, events => 'cpu-clock')) WHERE significant", list(&commands)));
        seconds.push(started.elapsed().as_secs_f64() * 2.0 / commands.len() as f64);
        flagged.push(rows.iter().any(|row| row["candidate"] == "1"));
        let is_it = |row: &Value| row["candidate"] == "2" && row["symbol"] == "checksum" && row["verdict"] == "higher";
        named.push(rows.iter().any(is_it));
    }
    bench.target(&format!("{label}: a copy flags a function (5% at most)"), count(&flagged), share(&flagged) <= 5.0);
    let seconds = median(seconds);
    let figure = format!("{}, in {seconds:.1} s for two builds", count(&named));
    bench.target(
        &format!("{label}: the function is named (90%, 20 s)"),
        figure,
        share(&named) >= 90.0 && seconds <= 20.0,
    );
}

fn main() -> ExitCode {
    let rounds = std::env::var("ROUNDS").map_or(30, |rounds| rounds.parse().unwrap());
    let mut bench = Bench::new();
    bench.build_with_libraries("lockstep", BUILD);
    let workloads = ["zstd", "sqlite", "threads"].map(|program| Workload::calibrated(&bench, program));
    for load in loads() {
        let spinners = if load == "loaded" { std::thread::available_parallelism().unwrap().get() } else { 0 };
        under_load(spinners, || {
            for workload in &workloads {
                let label = format!("{load}, {}", workload.program);
                whole_programs(&mut bench, &label, workload, rounds);
                functions(&mut bench, &label, workload, rounds);
            }
        });
    }
    bench.finish()
}
