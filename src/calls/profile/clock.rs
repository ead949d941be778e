//! A thread's readings, less what its probes cost.

use perfql_method::multiplies::BASELINE_MULTIPLIES;

use super::recorder::{AFTER_LONG_CHAIN, AFTER_SHORT_CHAIN, CALIBRATED, LONG_CHAIN_MULTIPLIES, SHORT_CHAINS};
use crate::ring::MISSING;

/// The first chains of a pause only warm the code up.
const COLD_CHAINS: usize = 4;
/// A chain that took this many times as long as the quickest was interrupted.
const INTERRUPTED: f64 = 3.0;
/// The cost of a probe is the mean over about this many pauses, so that it follows the machine's speed.
const PAUSES_REMEMBERED: u32 = 8;

/// `N` is at least the number of channels.
pub struct Clock<const N: usize> {
    pub readings: [u64; N],
    /// What a probe adds to each channel.
    pub probe_cost: [f64; N],
    pauses: u32,
    /// What each chain of the current pause took, with its probe.
    short_chains: Vec<[f64; N]>,
    long_chains: Vec<[f64; N]>,
}

impl<const N: usize> Clock<N> {
    pub fn new() -> Self {
        Self { readings: [0; N], probe_cost: [0.0; N], pauses: 0, short_chains: Vec::new(), long_chains: Vec::new() }
    }

    /// What has passed since the last readings. A counter that could not be read gives NaN.
    #[inline(always)]
    fn elapse(&mut self, reading: impl Fn(usize) -> Option<u64>) -> [f64; N] {
        std::array::from_fn(|channel| {
            let Some(now) = reading(channel) else { return self.probe_cost[channel] };
            let before = std::mem::replace(&mut self.readings[channel], now);
            let is_missing = channel > 0 && (now == MISSING || before == MISSING);
            if is_missing { f64::NAN } else { now.wrapping_sub(before) as i64 as f64 }
        })
    }

    /// What the program has spent since the last readings. The clock moves in steps, so that may be less than nothing.
    #[inline(always)]
    pub fn advance(&mut self, reading: impl Fn(usize) -> Option<u64>) -> [f64; N] {
        let elapsed = self.elapse(reading);
        std::array::from_fn(|channel| elapsed[channel] - self.probe_cost[channel])
    }

    /// Takes in a record that follows one of the routine's own, and so ends no time of the program's.
    pub fn pass(&mut self, number: u32, reading: impl Fn(usize) -> Option<u64>) {
        let elapsed = self.elapse(reading);
        match number {
            AFTER_SHORT_CHAIN if self.short_chains.len() < SHORT_CHAINS => self.short_chains.push(elapsed),
            AFTER_LONG_CHAIN if self.long_chains.len() < SHORT_CHAINS => self.long_chains.push(elapsed),
            CALIBRATED => self.calibrate(),
            _ => {}
        }
    }

    /// The two lengths of chain show what a multiply takes, and so what a short chain leaves for its probe.
    fn calibrate(&mut self) {
        let warm = self.short_chains.get(COLD_CHAINS..).unwrap_or_default();
        if !warm.is_empty() && !self.long_chains.is_empty() {
            self.pauses = PAUSES_REMEMBERED.min(self.pauses + 1);
            for (channel, cost) in self.probe_cost.iter_mut().enumerate() {
                let least = |chains: &[[f64; N]]| chains.iter().map(|chain| chain[channel]).fold(f64::NAN, f64::min);
                let limit = INTERRUPTED * least(warm);
                let usual = || warm.iter().map(|chain| chain[channel]).filter(|elapsed| *elapsed <= limit);
                let short = usual().sum::<f64>() / usual().count() as f64;
                let multiply =
                    (least(&self.long_chains) - short) / f64::from(LONG_CHAIN_MULTIPLIES - BASELINE_MULTIPLIES);
                let measured = short - multiply * f64::from(BASELINE_MULTIPLIES);
                if measured >= 0.0 {
                    *cost += (measured - *cost) / f64::from(self.pauses);
                }
            }
        }
        self.short_chains.clear();
        self.long_chains.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_costs_what_the_chains_leave_whatever_interrupts_one() {
        let (mut clock, mut now) = (Clock::<1>::new(), 0);
        let mut chains = vec![(AFTER_SHORT_CHAIN, 50 + 2 * u64::from(BASELINE_MULTIPLIES)); SHORT_CHAINS];
        (chains[0].1, chains[9].1) = (200, 5000);
        chains.extend([(AFTER_LONG_CHAIN, 9000), (AFTER_LONG_CHAIN, 50 + 2 * u64::from(LONG_CHAIN_MULTIPLIES))]);
        for (number, ticks) in chains.into_iter().chain([(CALIBRATED, 50)]) {
            now += ticks;
            clock.pass(number, |_| Some(now));
        }
        assert_eq!(clock.advance(|_| Some(now + 80)), [30.0]);
    }
}
