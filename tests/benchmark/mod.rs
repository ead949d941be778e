//! `benchmark`. The tests rest on exact counts and on programs that check their own inputs; timing is for benches/.

mod counters;
mod defaults;
mod failures;
mod in_place;
mod inputs;
mod lifetime;
mod replay;
mod rows;
mod states;
mod targets;

use crate::support::{Sandbox, number};

/// Enough to show what a test looks for, and quick.
const FEW: &str = "mode => 'latency', samples => 4, runs => 2";

/// A sandbox with tests/fixtures/targets.c built as `t`.
pub fn with_targets() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 -g -fcf-protection=none -I$LIB $FIXTURES/targets.c -o t");
    sandbox
}

/// A sandbox with tests/fixtures/caller.c built as `caller`.
fn with_caller() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 -g -pthread -I$LIB $FIXTURES/caller.c -o caller");
    sandbox
}

fn with_objects() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh("c++ -O2 -g $FIXTURES/objects.cpp -o objects");
    sandbox
}

/// Instructions for each operation, for each series in order.
fn instructions(sandbox: &Sandbox, arguments: &str) -> Vec<f64> {
    let sql = format!(
        "SELECT instructions_u / operations AS each, sample FROM benchmark({arguments}, events => 'instructions:u', \
         mode => 'latency', samples => 3, runs => 1)"
    );
    let mut each: Vec<f64> = sandbox.rows(&sql).iter().map(|row| number(&row["each"])).collect();
    let median = |series: &mut [f64]| *series.select_nth_unstable_by(1, f64::total_cmp).1;
    each.chunks_mut(3).map(median).collect()
}

/// Runs a benchmark whose target aborts unless all is as it should be.
#[track_caller]
fn succeeds(sandbox: &Sandbox, arguments: &str) {
    assert!(
        number(&sandbox.row(&format!("SELECT count(duration_time) AS n FROM benchmark({arguments}, {FEW})"))["n"])
            >= 4.0
    );
}
