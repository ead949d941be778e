//! What each machine state costs under `benchmark`, against plain C loops in the same run.

mod support;

use std::process::ExitCode;

use support::{Bench, median};

const LEVELS: [&str; 4] = ["hot", "warm", "cool", "cold"];

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.sh("cc -O2 -fcf-protection=none -I$REPOSITORY/lib $REPOSITORY/benches/programs/peers.c -o peers");
    let cycles = |bench: &Bench, arguments: &str| median((0..3).map(|_| bench.each("cycles", arguments)).collect());
    let latency = |bench: &Bench, target: &str, config: &str| {
        cycles(bench, &format!("'peers:{target}', mode => 'latency', config => {{{config}}}"))
    };
    let in_c = |bench: &Bench, what: &str| {
        (0..3).map(|_| bench.sh(&format!("./peers {what}")).trim().parse().unwrap()).fold(f64::MAX, f64::min)
    };

    let caches = &bench.rows("SELECT l1d_size, l2_size FROM cpus()")[0];
    let [l1, l2] = ["l1d_size", "l2_size"].map(|cache| caches[cache].as_u64().unwrap());
    // Just past the level before: a larger chase also misses the TLB, and loses its part of a shared L3 to neighbours.
    let chases =
        [format!("chase {}", l1 / 2), format!("chase {}", 4 * l1), format!("chase {}", 2 * l2), "flushed-chase".into()];
    let ladder = LEVELS.map(|level| latency(&bench, "load", &format!("dcache: '{level}'")));
    for ((level, cycles), chase) in LEVELS.iter().zip(ladder).zip(&chases) {
        let chase = in_c(&bench, chase);
        bench.within(&format!("one load, dcache {level}, against a pointer chase"), cycles, chase, 0.25);
    }
    bench.target("the levels rise", format!("{ladder:.1?}"), ladder.is_sorted());

    // A call that is timed alone shows any error of the clock reads whole. The multiplies hide a call's own cost.
    let from_l2 = in_c(&bench, &chases[1]);
    for (form, ending) in [("snippet", ""), ("function", "; ret")] {
        let error = |loads: usize| {
            // Each word of a snippet's memory holds its own address, so these go from line to line.
            let steps = [0, 2368, -1664, 2688, -1984, 1600].map(|step| format!("mov rdi, [rdi + {step}]; "));
            let chain = format!("{}.rept 10; imul rdi, rdi, 1; .endr{ending}", steps[..loads].concat());
            let measured = cycles(&bench, &format!("'{chain}', mode => 'latency', config => {{dcache: 'warm'}}"));
            (measured - 30.0 - from_l2 * loads as f64).abs()
        };
        let worst = (1..=6).map(error).fold(0.0, f64::max);
        bench.target(
            &format!("1 to 6 loads from L2 in a {form}"),
            format!("off by {worst:.1} (at most 3)"),
            worst <= 3.0,
        );
    }

    for (target, axis) in [("load", "dtlb"), ("chain17", "icache"), ("chain17", "itlb")] {
        let [hot, cold] = ["hot", "cold"].map(|state| latency(&bench, target, &format!("{axis}: '{state}'")));
        bench.target(&format!("{target}, {axis} cold"), format!("{cold:.1} against {hot:.1} hot"), cold > hot + 10.0);
    }

    let [predictable, random] = ["predictable", "unpredictable"].map(|branch| {
        cycles(
            &bench,
            &format!(
                "'peers:branchy', mode => 'throughput', inputs => {{arg0: [0, 1]}}, config => {{branch: '{branch}'}}"
            ),
        )
    });
    let penalty = in_c(&bench, "branches 1") - in_c(&bench, "branches 0");
    bench.within("a random branch's penalty, against a C loop", random - predictable, penalty, 0.3);

    for before in ["nothing", "chain", "miss"] {
        let region = latency(&bench, &format!("after_{before}_begin..after_{before}_end"), "");
        bench.within(&format!("a region of 40 multiplies, after {before}"), region, 120.0, 0.08);
    }

    let states = LEVELS.map(|level| format!("dcache: '{level}'")).into_iter().chain(["dtlb: 'cold'".into()]);
    let empty: Vec<f64> = states.map(|state| latency(&bench, "empty", &state)).collect();
    let is_same = empty.iter().all(|cycles| (cycles - empty[0]).abs() <= 5.0);
    bench.target("an empty function in each data state (within 5 cycles)", format!("{empty:.1?}"), is_same);
    bench.finish()
}
