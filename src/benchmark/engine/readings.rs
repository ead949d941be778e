//! Turns the words that the harness wrote into one reading for each sample.

use std::collections::BTreeMap;

use perfql_inject::rdpmc::{NOT_COUNTING, RETRIED};
use perfql_linux::topology::Model;
use perfql_udf::robust::{mean, mean_without_outliers};

use super::harness::{GAUGE_WORDS, REFERENCE_LINKS};
use super::probes::{COUNTS, CURSOR, STARTS, STOPS, TICKS, TROUBLE};

/// No single window is called an outlier for less than this many ticks or cycles.
pub const WINDOW_NOISE: f64 = 150.0;

/// The latency of a 32-bit `imul`: 3 cycles on every Intel core and every Zen, 4 on AMD's Bulldozer family.
pub fn link_cycles() -> f64 {
    let model = Model::get();
    if model.vendor.as_deref() == Some("AuthenticAMD") && model.family == Some(0x15) { 4.0 } else { 3.0 }
}

/// The mean of a sample's windows of one kind.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub ticks: f64,
    /// Through a region; otherwise 1.
    pub passes: f64,
    /// For each counter, of all windows, and without those in which it was far higher than usual.
    pub counts: Vec<f64>,
    pub usual_counts: Vec<f64>,
}

/// One pass over one sample.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub ticks_per_cycle: f64,
    /// The ticks that the whole sample took, with its baselines and its state.
    pub span: f64,
    /// The slower of the canaries on either side, in cycles; infinite if the clock changed in between.
    pub canary: f64,
    pub faster_canary: f64,
    pub empty: Reading,
    pub baseline: Reading,
    pub target: Reading,
    /// The position in the order of inputs at which the sample starts.
    pub position: usize,
    /// The kernel moved a counter while it was being read.
    pub was_retried: bool,
    pub was_not_counting: bool,
    /// A region was entered and not left.
    pub is_unbalanced: bool,
}

impl Reading {
    fn mean(all: &[&Reading]) -> Self {
        let of =
            |part: &dyn Fn(&Reading) -> f64| all.iter().map(|reading| part(reading)).sum::<f64>() / all.len() as f64;
        let slots = 0..all[0].counts.len();
        Self {
            ticks: of(&|reading| reading.ticks),
            passes: of(&|reading| reading.passes),
            counts: slots.clone().map(|slot| of(&|reading| reading.counts[slot])).collect(),
            usual_counts: slots.map(|slot| of(&|reading| reading.usual_counts[slot])).collect(),
        }
    }
}

impl Timing {
    /// `all` must not be empty.
    pub fn mean(all: &[&Timing]) -> Self {
        let of = |part: fn(&Timing) -> f64| all.iter().map(|timing| part(timing)).sum::<f64>() / all.len() as f64;
        let reading =
            |part: fn(&Timing) -> &Reading| Reading::mean(&all.iter().map(|timing| part(timing)).collect::<Vec<_>>());
        Self {
            ticks_per_cycle: of(|timing| timing.ticks_per_cycle),
            canary: of(|timing| timing.canary),
            empty: reading(|timing| &timing.empty),
            baseline: reading(|timing| &timing.baseline),
            target: reading(|timing| &timing.target),
            was_not_counting: all.iter().any(|timing| timing.was_not_counting),
            ..all[0].clone()
        }
    }
}

/// How the output of one driver is laid out.
pub struct Layout<'a> {
    pub record_words: usize,
    pub windows: usize,
    pub with_empty: bool,
    /// From a cursor to a position in the order of inputs, and the input there.
    pub input_at: &'a dyn Fn(u64) -> (usize, u32),
}

impl Layout<'_> {
    fn kinds(&self) -> usize {
        2 + usize::from(self.with_empty)
    }

    fn sample_words(&self) -> usize {
        GAUGE_WORDS + self.windows * self.kinds() * self.record_words
    }

    pub fn words(&self, samples: usize) -> usize {
        samples * self.sample_words() + GAUGE_WORDS
    }

    pub fn parse(&self, words: &[u64]) -> Vec<Timing> {
        let gauges: Vec<&[u64]> = words.chunks(self.sample_words()).map(|sample| &sample[..GAUGE_WORDS]).collect();
        let span = |gauge: &[u64], part: usize| gauge[2 * part + 1].wrapping_sub(gauge[2 * part]) as f64;
        // From the quickest ones only: a short block has two gauges, and the first may have met a page fault.
        let empty: Vec<f64> = gauges.iter().map(|gauge| span(gauge, 0)).collect();
        let quickest = empty.iter().copied().fold(f64::MAX, f64::min).min(2.0 * WINDOW_NOISE);
        let undisturbed: Vec<f64> = empty.into_iter().filter(|ticks| *ticks < quickest + WINDOW_NOISE / 3.0).collect();
        let overhead = mean(&undisturbed).unwrap_or(0.0);
        let rate = |gauge: &[u64]| (span(gauge, 1) - overhead).max(1.0) / (f64::from(REFERENCE_LINKS) * link_cycles());
        let timing = |(sample, pair): (&[u64], &[&[u64]])| {
            let (slow, fast) = (rate(pair[0]).max(rate(pair[1])), rate(pair[0]).min(rate(pair[1])));
            let is_steady = slow < fast * 1.02;
            let ticks_per_cycle = if slow < fast * 1.1 { (slow + fast) / 2.0 } else { fast };
            let canary = (span(pair[0], 2).max(span(pair[1], 2)) - overhead) / ticks_per_cycle;
            let records: Vec<&[u64]> = sample[GAUGE_WORDS..].chunks(self.record_words).collect();
            let of_kind = |kind: usize| records.iter().copied().skip(kind).step_by(self.kinds()).collect::<Vec<_>>();
            let mut timing = Timing {
                ticks_per_cycle,
                span: pair[1][0].wrapping_sub(pair[0][0]) as f64,
                canary: if is_steady { canary } else { f64::INFINITY },
                faster_canary: (span(pair[0], 2).min(span(pair[1], 2)) - overhead) / ticks_per_cycle,
                empty: self.reading(&of_kind(0)),
                baseline: self.reading(&of_kind(self.kinds() - 2)),
                ..Timing::default()
            };
            self.set_target(&mut timing, &of_kind(self.kinds() - 1));
            timing
        };
        words.chunks_exact(self.sample_words()).zip(gauges.windows(2)).map(timing).collect()
    }

    pub fn set_target(&self, timing: &mut Timing, records: &[&[u64]]) {
        let has = |trouble: i32| records.iter().any(|record| record[TROUBLE] & trouble as u64 != 0);
        timing.target = self.reading(records);
        timing.position = (self.input_at)(records[0][CURSOR]).0;
        timing.was_retried = has(RETRIED);
        timing.was_not_counting = has(NOT_COUNTING);
        timing.is_unbalanced = records.iter().any(|record| record[STARTS] != record[STOPS]);
    }

    /// Outliers are sought among the windows of one input, so that a slow input is not taken for one.
    fn reading(&self, records: &[&[u64]]) -> Reading {
        let mut by_input: BTreeMap<u32, Vec<&[u64]>> = BTreeMap::new();
        for record in records {
            by_input.entry((self.input_at)(record[CURSOR]).1).or_default().push(record);
        }
        let column = |records: &[&[u64]], word: usize| {
            records.iter().map(|record| record[word] as i64 as f64).collect::<Vec<_>>()
        };
        let plain = |word| mean(&column(records, word)).unwrap_or(0.0);
        let usual = |word| {
            let total = |group: &Vec<&[u64]>| {
                mean_without_outliers(&mut column(group, word), WINDOW_NOISE).unwrap_or(0.0) * group.len() as f64
            };
            by_input.values().map(total).sum::<f64>() / records.len() as f64
        };
        Reading {
            ticks: usual(TICKS),
            passes: plain(STOPS),
            counts: (COUNTS..self.record_words).map(plain).collect(),
            usual_counts: (COUNTS..self.record_words).map(usual).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_fault_in_one_gauge_does_not_change_the_clock_rate() {
        let chain = u64::from(REFERENCE_LINKS) * link_cycles() as u64;
        let gauge = |empty: u64| [0, empty, 0, 70 + chain, 0, 70 + 2560];
        let record = [500, 1, 1, 0, 0];
        let words = [&gauge(30_000)[..], &record, &record, &gauge(70)].concat();
        let layout = Layout { record_words: COUNTS, windows: 1, with_empty: false, input_at: &|_| (0, 0) };
        assert_eq!(layout.parse(&words)[0].ticks_per_cycle, 1.0);
    }
}
