//! How often `compare` cries wolf, and how often it finds a real change, beside the plain test on the same samples.
//!
//! `ROUNDS` changes the number of rounds, 200. `ONLY=idle` or `ONLY=loaded` runs half.

mod support;

use std::process::ExitCode;
use std::time::Instant;

use serde_json::Value;
use support::{Bench, PERFQL, loads, median, under_load};

/// Saved runs are compared with those of this many rounds before, which is seconds earlier.
const LAG: usize = 5;

/// The verdicts on one kind of pair.
#[derive(Default)]
struct Tally {
    rounds: usize,
    called_different: usize,
    called_higher: usize,
    plain_different: usize,
}

impl Tally {
    fn add(&mut self, verdict: &Value, plain: &Value) {
        self.rounds += 1;
        self.called_different += usize::from(verdict["significant"] == true);
        self.called_higher += usize::from(verdict["verdict"] == "higher");
        self.plain_different += usize::from(plain["significant"] == true);
    }

    /// The percentage, and how it is shown beside the plain test's.
    fn share(&self, count: usize, goal: &str) -> (f64, String) {
        let [ours, plain] = [count, self.plain_different].map(|count| 100.0 * count as f64 / self.rounds as f64);
        (ours, format!("{ours:.1}% ({goal}); plain test {plain:.1}%"))
    }
}

/// Compares the rows named `same` and `more` of table `t` with those named `base`.
fn judge(bench: &Bench, create: &str, tallies: &mut [Tally; 2]) {
    let plain = |name| {
        format!(
            "SELECT z_test(cycles / operations, name = '{name}').significant FROM t WHERE name IN ('base', '{name}')"
        )
    };
    let verdicts = "SELECT verdict, significant, method, change, ci_low, ci_high FROM compare(t, 'base', 'cycles') ORDER BY candidate DESC";
    let rows = bench.rows(&format!("CREATE TABLE t AS {create}; {verdicts}; {}; {}", plain("same"), plain("more")));
    if rows[0]["significant"] == true {
        eprintln!("a false alarm: {}", rows[0]);
    }
    tallies.iter_mut().enumerate().for_each(|(index, tally)| tally.add(&rows[index], &rows[2 + index]));
}

fn measure(bench: &mut Bench, load: &str, function: &str, rounds: usize) {
    let options = "mode => 'latency', data => {arg0: 3}";
    let (mut in_lockstep, mut apart, mut seconds) = (<[Tally; 2]>::default(), <[Tally; 2]>::default(), Vec::new());
    let folder = |round: usize| format!("{load}-{function}/{round}");
    for round in 0..rounds + LAG {
        let save = |file: &str| {
            format!(
                "SELECT count(*) FROM benchmark('{file}:{function}', name => '{file}', {options}, save => '{}');",
                folder(round)
            )
        };
        bench.rows(&(save("base") + &save("more10")));
        if round < LAG {
            continue;
        }
        let earlier = format!("FROM runs('{}') WHERE name = 'base'", folder(round - LAG));
        let renamed = "CASE name WHEN 'base' THEN 'same' ELSE 'more' END AS name";
        judge(
            bench,
            &format!("{earlier} UNION ALL SELECT * REPLACE ({renamed}) FROM runs('{}')", folder(round)),
            &mut apart,
        );

        let targets = ["base", "same", "more2"].map(|file| format!("'{file}:{function}'"));
        let call = format!("FROM benchmark([{}], name => ['base', 'same', 'more'], {options})", targets.join(", "));
        judge(bench, &call, &mut in_lockstep);
        if round % 10 == 0 {
            let started = Instant::now();
            bench.run(&[
                PERFQL,
                "-c",
                &format!("FROM compare(benchmark([{}, {}], {options}))", targets[0], targets[2]),
            ]);
            seconds.push(started.elapsed().as_secs_f64());
        }
    }
    let label = |what: &str| format!("{load}, {function}: {what}");
    let (share, figure) = in_lockstep[0].share(in_lockstep[0].called_different, "at most 3");
    bench.target(&label("lockstep, false alarms"), figure, share <= 3.0);
    let (share, figure) = in_lockstep[1].share(in_lockstep[1].called_higher, "at least 95");
    bench.target(&label("lockstep, 2% found"), figure, share >= 95.0);
    let longest = seconds.iter().copied().fold(0.0, f64::max);
    bench.target(
        &label("one comparison"),
        format!("{:.2} s, at worst {longest:.2} (under 1)", median(seconds)),
        longest < 1.0,
    );
    let (share, figure) = apart[0].share(apart[0].called_different, "at most 5");
    bench.target(&label("saved apart, false alarms"), figure, share <= 5.0);
    let has_goal = function == "latency_bound";
    let (share, figure) = apart[1].share(apart[1].called_higher, if has_goal { "at least 90" } else { "no target" });
    bench.target(&label("saved apart, 10% found"), figure, share >= 90.0 || !has_goal);
}

fn main() -> ExitCode {
    let rounds = std::env::var("ROUNDS").map_or(200, |rounds| rounds.parse().unwrap());
    let mut bench = Bench::new();
    for (file, percent) in [("base", 0), ("same", 0), ("more2", 2), ("more10", 10)] {
        bench.sh(&format!(
            "cc -O2 -fcf-protection=none -DPERCENT={percent} $REPOSITORY/benches/programs/changed.c -o {file}"
        ));
    }
    for load in loads() {
        under_load(usize::from(load == "loaded"), || {
            for function in ["latency_bound", "high_ipc"] {
                measure(&mut bench, load, function, rounds);
            }
        });
    }
    bench.finish()
}
