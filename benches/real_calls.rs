//! `benchmark` on real code: the ten hottest functions of zstd and of SQLite, and three over standard containers.
//!
//! Each program is built twice: as it is, and with each of those functions behind the wrapper of programs/timer.s.

mod support;

use std::process::{Command, ExitCode};

use support::{Bench, PERFQL, median};

const BUILD_LIBRARIES: &str = r#"
    cat zstd.c $REPOSITORY/benches/programs/zstd_work.c | cc -O2 -S -x c - -o zstd.s
    cat text $REPOSITORY/benches/programs/sqlite_work.c | cc -O2 -S -x c - -o sqlite.s
    c++ -O2 -S $REPOSITORY/benches/programs/containers.cpp
    for name in zstd sqlite containers; do c++ $name.s -o $name; done
    cc -O2 -c $REPOSITORY/benches/programs/timer.c
    rustc -O --edition 2024 $REPOSITORY/benches/programs/word_count.rs
    (cat $REPOSITORY/benches/programs/timer.s; echo 'timed count_words, 0') | as -o wrappers.o
    rustc -O --edition 2024 --cfg timed $REPOSITORY/benches/programs/word_count.rs -o word_count_timed -C link-args='timer.o wrappers.o -lc'
"#;

/// The independent timer's and perfql's figures agree within this share, or this many nanoseconds.
const SHARE: f64 = 0.1;
const NANOSECONDS: f64 = 5.0;
const RUNS: usize = 5;

/// How many of some functions met each target.
#[derive(Default)]
struct Tally {
    functions: usize,
    in_place: usize,
    replayed: usize,
    refused_by_name: usize,
    right_or_refused: usize,
}

fn agree(measured: f64, expected: f64) -> bool {
    (measured - expected).abs() <= NANOSECONDS.max(SHARE * expected)
}

/// The only value of a query, or its error.
fn attempt(bench: &Bench, sql: &str) -> Result<f64, String> {
    let output =
        Command::new(PERFQL).args(["--format", "csv", "-c", sql]).current_dir(bench.folder()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    text(&output.stdout).lines().nth(1).and_then(|value| value.parse().ok()).ok_or_else(|| text(&output.stderr))
}

fn hottest(bench: &Bench, program: &str) -> Vec<String> {
    let rows = bench.rows(&format!(
        "SELECT symbol FROM sampling('./{program} text', events => 'cpu-clock', frequency => 10000)
         WHERE file LIKE '%/{program}' AND symbol IS NOT NULL GROUP BY symbol ORDER BY count(*) DESC LIMIT 10"
    ));
    rows.iter().map(|row| row["symbol"].as_str().unwrap().to_owned()).collect()
}

/// Builds the program with every use of these functions going to their wrappers.
fn build_timed(bench: &Bench, program: &str, functions: &[String]) {
    let mut script = format!("cat $REPOSITORY/benches/programs/timer.s > timed.s; sed -E {program}.s");
    for name in functions {
        script += &format!(r" -e '/^\s+(call|j[a-z]+|lea|\.quad)/s/\b{name}($|[(@])/{name}_timed\1/'");
    }
    script += " >> timed.s\n";
    for (number, name) in functions.iter().enumerate() {
        script += &format!("echo 'timed {name}, {number}' >> timed.s\n");
    }
    bench.sh(&format!("{script}c++ timed.s timer.o -o {program}_timed"));
}

/// The calls, their mean and what the wrapper adds, from the last run of a timed program.
fn timer(bench: &Bench) -> [f64; 3] {
    let numbers: Vec<f64> = bench.sh("cat timed").split_whitespace().map(|word| word.parse().unwrap()).collect();
    numbers.try_into().unwrap()
}

fn check(bench: &Bench, program: &str, (number, name): (usize, &String), tally: &mut Tally) {
    let mean = |arguments: String| {
        attempt(
            bench,
            &format!("SELECT sum(duration_time) / sum(operations) FROM benchmark({arguments}, args => ['text'])"),
        )
    };
    let same_run = |_| {
        let ours = mean(format!("'{program}_timed:{name}_armed', call => 'all', env => {{TIMED: '{number}'}}"));
        let [_, theirs, wrapper] = timer(bench);
        (ours.unwrap_or_else(|error| panic!("{error}")) - wrapper, theirs)
    };
    let mut pairs: Vec<(f64, f64)> = (0..RUNS).map(same_run).collect();
    pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let ((ours, theirs), calls) = (pairs[RUNS / 2], timer(bench)[0]);
    let unmodified =
        (0..RUNS).map(|_| mean(format!("'{program}:{name}', call => 'all'"))).collect::<Result<_, _>>().map(median);
    let replayed = mean(format!("'{program}:{name}', call => {}", (calls / 2.0).floor() + 1.0));
    let unasked = mean(format!("'{program}:{name}', mode => 'latency'"));

    let shown = |figure: &Result<f64, String>| figure.as_ref().map_or("refused".into(), |time| format!("{time:.1}"));
    let figures = [&unmodified, &replayed, &unasked].map(|figure| format!("{:>13}", shown(figure))).concat();
    println!("{name:<44.44}{calls:>9}{theirs:>13.1}{ours:>13.1}{figures}");
    for error in [&unmodified, &replayed].into_iter().filter_map(|figure| figure.as_ref().err()) {
        println!("    {}", error.trim());
    }
    tally.functions += 1;
    tally.in_place += usize::from(agree(ours, theirs) && unmodified.is_ok());
    tally.replayed += usize::from(replayed.is_ok());
    tally.refused_by_name += usize::from(replayed.is_err_and(|error| error.contains("cannot be replayed")));
    tally.right_or_refused +=
        usize::from(unasked.map_or_else(|error| error.contains("needs real inputs"), |time| agree(time, theirs)));
}

fn real_code(bench: &mut Bench) {
    let (mut libraries, mut containers) = (Tally::default(), Tally::default());
    let columns = ["timer", "same run", "unmodified", "middle call", "no inputs"].map(|title| format!("{title:>13}"));
    println!("{:<44}{:>9}{}", "nanoseconds for each call", "calls", columns.concat());
    for program in ["zstd", "sqlite"] {
        let functions = hottest(bench, program);
        build_timed(bench, program, &functions);
        functions.iter().enumerate().for_each(|function| check(bench, program, function, &mut libraries));
    }
    let functions = ["sort_vector", "push_back"].map(String::from);
    build_timed(bench, "containers", &functions);
    functions.iter().enumerate().for_each(|function| check(bench, "containers", function, &mut containers));
    check(bench, "word_count", (0, &"count_words".into()), &mut containers);

    let all = libraries.functions + containers.functions;
    for (what, count) in [
        ("call => 'all': within 10% or 5 ns of the timer", libraries.in_place + containers.in_place),
        ("no call or data: right or refused", libraries.right_or_refused + containers.right_or_refused),
    ] {
        bench.target(what, format!("{count} of {all}"), count == all);
    }
    let Tally { functions, replayed, refused_by_name, .. } = libraries;
    let figure = format!("{replayed} of {functions} (18), and {refused_by_name} refused");
    bench.target("call => N: a figure", figure, replayed >= 18 && replayed + refused_by_name == functions);
}

fn known_costs(bench: &mut Bench) {
    for (name, cycles_for_each) in [("walk_list", 30.0), ("advance_all", 60.0)] {
        for items in [30, 300] {
            let cycles = bench.each("cycles", &format!("'containers:{name}', call => {items}"));
            bench.within(
                &format!("call => N: {name} of {items} heap objects"),
                cycles,
                cycles_for_each * f64::from(items),
                0.03,
            );
        }
    }
    for period in [100, 1000, 10_000, 100_000] {
        let in_loop =
            bench.sh(&format!("cc -O2 -DPERIOD={period} $REPOSITORY/benches/programs/rare.c -o rare; ./rare"));
        let cycles =
            bench.number("SELECT cost FROM summary(benchmark('rare:rare', mode => 'latency', events => 'cycles'))");
        bench.within(
            &format!("a slow call once in {period}, against a plain loop"),
            cycles,
            in_loop.trim().parse().unwrap(),
            0.1,
        );
    }
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.build_with_libraries("real_calls", BUILD_LIBRARIES);
    real_code(&mut bench);
    known_costs(&mut bench);
    bench.finish()
}
