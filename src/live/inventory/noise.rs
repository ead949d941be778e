//! How often this machine disturbs a short timing.

use std::time::{Duration, Instant};

use perfql_linux::busy_work::{dependent_multiplies, independent_adds};
use perfql_udf::robust::quantile;

const DURATION: Duration = Duration::from_millis(100);
const TOLERANCE: f64 = 1.1;

/// The share of timings in which independent adds, measured against a multiply chain, ran well below their best rate.
pub fn disturbed_share() -> f64 {
    let time = |work: fn(u32), rounds| {
        let started = Instant::now();
        work(rounds);
        started.elapsed().as_secs_f64()
    };
    let (started, mut ratios) = (Instant::now(), Vec::new());
    while ratios.is_empty() || started.elapsed() < DURATION {
        let (before, adds, after) =
            (time(dependent_multiplies, 25), time(independent_adds, 150), time(dependent_multiplies, 25));
        ratios.push(adds / before.min(after).max(1e-9));
    }
    let best = quantile(&mut ratios, 0.002).unwrap_or(0.0);
    ratios.iter().filter(|ratio| **ratio > best * TOLERANCE).count() as f64 / ratios.len() as f64
}
