//! When to stop adding runs.
//!
//! To stop as soon as an interval is narrow favours the moments at which the spread is small by luck, and that raises
//! the false alarms from 5% to nearly 7%. So the rule looks only now and then, never at the change itself, and wants
//! the interval narrow at several looks in a row.

use crate::difference::paired_test;
use crate::verdict::rein_in_outliers;

const RUNS_BETWEEN_LOOKS: u64 = 5;
const NARROW_LOOKS: u64 = 3;
const ALPHA: f64 = 0.05;

/// How far the interval of the change reaches to each side, as `compare` will give it. `None` without an interval.
pub fn reach(mut pairs: Vec<(f64, f64)>) -> Option<f64> {
    rein_in_outliers(&mut pairs);
    paired_test(&pairs, ALPHA).interval.map(|(low, high)| (high - low) / 2.0)
}

#[derive(Default)]
pub struct StoppingRule {
    narrow_looks: u64,
}

impl StoppingRule {
    /// To be asked once after each run. It calls `is_narrow` only when a look is due.
    pub fn is_met(&mut self, runs: u64, is_narrow: impl FnOnce() -> bool) -> bool {
        if runs == 0 || !runs.is_multiple_of(RUNS_BETWEEN_LOOKS) {
            return false;
        }
        self.narrow_looks = if is_narrow() { self.narrow_looks + 1 } else { 0 };
        self.narrow_looks >= NARROW_LOOKS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::{Context, Verdict, judge_pairs};

    /// A seeded source of values that are close to normal, with a standard deviation of 1.
    fn noise() -> impl FnMut() -> f64 {
        let mut state = 0x9e37_79b9_7f4a_7c15_u64;
        let mut uniform = move || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 11) as f64 / (1_u64 << 53) as f64
        };
        move || (0..12).map(|_| uniform()).sum::<f64>() - 6.0
    }

    #[test]
    fn stopping_by_the_rule_keeps_the_false_alarms_below_alpha() {
        let (mut noise, comparisons) = (noise(), 2000);
        for (spread, precision) in [(0.02, 0.01), (0.1, 0.05), (0.1, 0.035)] {
            let mut alarms = 0;
            for _ in 0..comparisons {
                let (mut pairs, mut rule) = (Vec::new(), StoppingRule::default());
                while !rule.is_met(pairs.len() as u64, || reach(pairs.clone()).unwrap() <= precision) {
                    pairs.push((1.0, 1.0 + spread * noise()));
                }
                assert!(reach(pairs.clone()).unwrap() <= precision);
                let verdict = judge_pairs(pairs, Context::at(ALPHA)).verdict;
                alarms += u32::from(matches!(verdict, Verdict::Lower | Verdict::Higher));
            }
            assert!(f64::from(alarms) <= ALPHA * f64::from(comparisons), "{alarms} alarms at {precision}");
        }
    }
}
