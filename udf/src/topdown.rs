//! The first level of top-down analysis: where a core's pipeline slots went.
//!
//! After A. Yasin, "A Top-Down Method for Performance Analysis and Counters Architecture" (ISPASS 2014).

/// The order of the four parts, here and everywhere.
pub const PARTS: [&str; 4] = ["retiring", "bad_spec", "fe_bound", "be_bound"];

/// How a kind of core's counters give the parts. Each variant lists the counts that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// Intel before Ice Lake: total slots, slots issued, slots retired, fetch bubbles, recovery bubbles. With SMT,
    /// the first and the last count half the core's width, and two more follow: the bus cycles in which the thread had
    /// the core to itself, and all those in which it ran. That is Intel's estimate of one thread's share.
    Bubbles,
    /// Intel's metrics register: slots, the four parts; then, where the core needs these corrections, the micro-operations
    /// that the front end dropped, and the machine clears.
    Metrics,
    /// Intel Atom: the four parts.
    Direct,
    /// AMD Zen 4 and 5: operations retired, operations dispatched, slots that the front end and the back end left empty.
    /// Slots that went to the core's other thread are in none of the parts.
    Dispatch,
}

impl Formula {
    /// The parts, in slots. `None` if these are not the counts that the formula takes.
    pub fn slots(self, counts: &[f64]) -> Option<[f64; 4]> {
        let parts = match (self, counts) {
            (Self::Bubbles, &[total, issued, retired, fetch, recovery]) => {
                let bad_spec = (issued - retired + recovery).max(0.0);
                [retired, bad_spec, fetch, total - retired - bad_spec - fetch]
            }
            (Self::Bubbles, &[total, issued, retired, fetch, recovery, alone, all]) => {
                let halves = 1.0 + if all > 0.0 { (alone / all).clamp(0.0, 1.0) } else { 1.0 };
                return self.slots(&[total * halves, issued, retired, fetch, recovery * halves]);
            }
            (Self::Metrics, &[slots, retiring, bad_spec, fe_bound, be_bound, ref corrections @ ..]) => {
                // The register holds each part as an 8-bit fraction, so their sum is only near the slots.
                let sum = retiring + bad_spec + fe_bound + be_bound;
                let in_slots = |part: f64| if sum > 0.0 { part / sum * slots } else { 0.0 };
                let correction = |position: usize| corrections.get(position).copied().unwrap_or(0.0);
                let fe_bound = (in_slots(fe_bound) - correction(0)).max(0.0);
                let be_bound = in_slots(be_bound) + 5.0 * correction(1);
                [in_slots(retiring), in_slots(sum) - in_slots(retiring) - fe_bound - be_bound, fe_bound, be_bound]
            }
            (Self::Direct, &[retiring, bad_spec, fe_bound, be_bound]) => [retiring, bad_spec, fe_bound, be_bound],
            (Self::Dispatch, &[retired, dispatched, fe_bound, be_bound]) => {
                [retired, dispatched - retired, fe_bound, be_bound]
            }
            _ => return None,
        };
        // The counters do not start at one instant, so a difference can come out slightly negative.
        Some(parts.map(|slots| slots.max(0.0)))
    }
}

/// Each part's share of all the slots, and the name of the largest. `None` unless they are counts of some slots.
pub fn shares(slots: [f64; 4]) -> Option<([f64; 4], &'static str)> {
    let total: f64 = slots.iter().sum();
    let largest = (0..4).rev().max_by(|&a, &b| slots[a].total_cmp(&slots[b]))?;
    (total > 0.0 && total.is_finite() && slots.iter().all(|&part| part >= 0.0))
        .then(|| (slots.map(|part| part / total), PARTS[largest]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn percentages(formula: Formula, counts: &[u64]) -> ([f64; 4], &'static str) {
        let counts: Vec<f64> = counts.iter().map(|&count| count as f64).collect();
        let (shares, bound) = shares(formula.slots(&counts).unwrap()).unwrap();
        (shares.map(|share| (share * 1000.0).round() / 10.0), bound)
    }

    /// Counts and percentages from `perf stat` output that was posted to the Linux kernel's mailing lists.
    #[test]
    fn real_intel_counts_give_what_perf_printed() {
        let counts = [4677067630, 476781750, 378991388, 2389693619, 1431602465, 3188888, 4934535];
        assert_eq!(percentages(Formula::Metrics, &counts), ([10.2, 7.6, 51.0, 31.1], "fe_bound"));
        assert_eq!(percentages(Formula::Metrics, &counts[..5]).0, [10.2, 8.1, 51.1, 30.6]);
        assert_eq!(percentages(Formula::Metrics, &[18693525, 3817732, 1418181, 5472824, 7984780]).0[0], 20.4);
    }

    #[test]
    fn real_amd_counts_give_what_perf_printed() {
        let counts = [214351198437, 219730483625, 5543991665, 39403115284];
        assert_eq!(percentages(Formula::Dispatch, &counts), ([81.0, 2.0, 2.1, 14.9], "retiring"));
    }

    #[test]
    fn before_ice_lake_the_back_end_is_the_rest() {
        assert_eq!(Formula::Bubbles.slots(&[1000.0, 350.0, 300.0, 200.0, 30.0]), Some([300.0, 80.0, 200.0, 420.0]));
    }

    #[test]
    fn no_slots_have_no_shares() {
        assert_eq!(shares(Formula::Metrics.slots(&[0.0; 5]).unwrap()), None);
        assert_eq!(shares([1.0, f64::NAN, 0.0, 0.0]), None);
    }
}
