//! Where a row's time was spent, on a CPU whose kinds of core count different events.

use std::collections::BTreeMap;

/// A count stands for a whole row if no more than this share of the row's time went unobserved.
pub const NEGLIGIBLE_SHARE: f64 = 0.01;

/// The time on each CPU, in any one unit.
#[derive(Default)]
pub struct Coverage(BTreeMap<usize, u64>);

impl Coverage {
    /// For a row that is about these CPUs themselves, whatever ran there.
    pub fn even(cpus: impl IntoIterator<Item = usize>) -> Self {
        Self(cpus.into_iter().map(|cpu| (cpu, 1)).collect())
    }

    pub fn add(&mut self, cpu: usize, time: u64) {
        *self.0.entry(cpu).or_default() += time;
    }

    /// The share of the time on the CPUs that pass a test. `None` if nothing ran, or nobody looked where.
    pub fn share(&self, includes: impl Fn(usize) -> bool) -> Option<f64> {
        let total: u64 = self.0.values().sum();
        let part: u64 = self.0.iter().filter(|(cpu, _)| includes(**cpu)).map(|(_, time)| time).sum();
        (total > 0).then(|| part as f64 / total as f64)
    }
}
