//! Two builds of a whole program in lockstep: false alarms, and the changes found, beside hyperfine given the same time.
//!
//! `ROUNDS` changes the number of comparisons of each kind, 30. `ONLY=idle` or `ONLY=loaded` runs half, and `PROGRAM=zstd`
//! a third.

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

/// Whether a z-test on hyperfine's times finds the second command different from the first, and which way.
fn by_hyperfine(bench: &Bench, [first, second]: &[String; 2]) -> Value {
    bench.sh(&format!("hyperfine -N --runs {RUNS} --export-json times.json '{first}' '{second}'"));
    let test = format!("SELECT z_test(duration_time, name = '{second}') AS test FROM runs('times.json')");
    bench.rows(&format!("SELECT test.significant, test.change FROM ({test})")).remove(0)
}

fn whole_programs(bench: &mut Bench, label: &str, workload: &Workload, rounds: usize) {
    // Each with the percent of more work, and the least share of comparisons that must find it.
    let changes: &[(u32, f64)] =
        if workload.program == "zstd" { &[(0, 0.0), (2, 90.0), (1, 80.0)] } else { &[(0, 0.0), (2, 90.0)] };
    for &(percent, least) in changes {
        let commands = [workload.command("", UNITS), workload.command("-copy", UNITS + percent)];
        let query =
            format!("FROM compare(counting({}, events => 'task-clock'), events => 'task-clock')", list(&commands));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for round in 0..rounds {
            ours.extend(bench.rows(&query));
            if round % ROUNDS_FOR_ONE_OF_HYPERFINE == 0 {
                theirs.push(by_hyperfine(bench, &commands));
            }
        }
        let is_found = |row: &Value| row["significant"] == true && (percent == 0 || row["change"].as_f64() > Some(0.0));
        let [found, by_peer] = [&ours, &theirs].map(|rounds| rounds.iter().map(is_found).collect::<Vec<_>>());
        let typical = |column: &str| median(ours.iter().filter_map(|row| row[column].as_f64()).collect());
        let interval = format!("{:+.2}% to {:+.2}%", 100.0 * typical("ci_low"), 100.0 * typical("ci_high"));
        let figure = format!("{}, {interval}; hyperfine {}", count(&found), count(&by_peer));
        match percent {
            0 => bench.target(&format!("{label}: false alarms (3% at most)"), figure, share(&found) <= 3.0),
            _ => bench.target(&format!("{label}: {percent}% found ({least}%)"), figure, share(&found) >= least),
        }
    }
}

fn functions(bench: &mut Bench, label: &str, workload: &Workload, rounds: usize) {
    let significant = |build: &str| {
        let commands = list(&[workload.command("", UNITS), workload.command(build, UNITS)]);
        bench.rows(&format!("FROM compare(sampling({commands}, events => 'cpu-clock')) WHERE significant"))
    };
    let (mut flagged, mut named, mut seconds) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        flagged.push(!significant("-copy").is_empty());
        let started = Instant::now();
        named.push(significant("-slower").iter().any(|row| row["symbol"] == "checksum" && row["verdict"] == "higher"));
        seconds.push(started.elapsed().as_secs_f64());
    }
    bench.target(&format!("{label}: a copy flags a function (5% at most)"), count(&flagged), share(&flagged) <= 5.0);
    let seconds = median(seconds);
    let figure = format!("{}, in {seconds:.1} s", count(&named));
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
    let is_wanted = |program: &&str| std::env::var("PROGRAM").map_or(true, |wanted| wanted == *program);
    let programs = ["zstd", "sqlite", "threads"].into_iter().filter(is_wanted);
    let workloads = Vec::from_iter(programs.map(|program| Workload::calibrated(&bench, program)));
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
