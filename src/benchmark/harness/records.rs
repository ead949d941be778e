//! Turns the words that the harness wrote into one timing for each sample.

use std::collections::BTreeMap;
use std::time::Duration;

use perfql_inject::rdpmc::{NOT_COUNTING, RETRIED};
use perfql_method::multiplies::{REFERENCE_MULTIPLIES, multiply_cycles};
use perfql_method::timing::{Reading, Timing, WINDOW_NOISE};
use perfql_method::{Design, Method};
use perfql_udf::robust::{mean_without_outliers, median};

use crate::codegen::CLOCK_CHECK_WORDS;
use crate::codegen::clock_check::{self, CANARY_SPAN, EMPTY_SPAN, REFERENCE_SPAN};
use crate::codegen::probes::{COUNTS, CPU_TIME, CURSOR, CpuClock, STARTS, STOPS, TICKS, TROUBLE};

/// The clock rates on either side of a sample are the same within this factor. Beyond the second, the slower one
/// was interrupted.
const STEADY_RATE: f64 = 1.02;
const PLAUSIBLE_RATE: f64 = 1.1;
/// The two clocks are not read at one moment, so less time off the CPU than this means none.
const CLOCK_NOISE_NANOSECONDS: f64 = 5_000.0;

/// How the output of one driver is laid out, and what else it takes to read it.
pub struct Layout<'a> {
    pub design: Design,
    pub record_words: usize,
    pub with_empty: bool,
    pub cpu_clock: CpuClock,
    /// Whether the target left the CPU of its own accord. If not, any time off the CPU was a preemption.
    pub has_blocked: bool,
    pub ticks_per_nanosecond: f64,
    /// Where the table of inputs starts, the size of its records, and which input each of them is.
    pub table: u64,
    pub stride: u64,
    pub order: &'a [u32],
}

/// The ticks of one of the spans of a clock check.
fn span(check: &[u64], first: usize) -> f64 {
    check[first + 1].wrapping_sub(check[first]) as f64
}

/// What reading the clock takes, from the quickest checks only: there may be just two, one of which met a page fault.
fn reading_overhead(checks: &[&[u64]]) -> f64 {
    let spans = || checks.iter().map(|check| span(check, EMPTY_SPAN));
    let quickest = spans().fold(2.0 * WINDOW_NOISE, f64::min);
    let undisturbed: Vec<f64> = spans().filter(|ticks| *ticks < quickest + WINDOW_NOISE / 3.0).collect();
    perfql_udf::robust::mean(&undisturbed).unwrap_or(quickest)
}

impl Layout<'_> {
    /// How many kinds of window take turns in a sample.
    fn kinds(&self) -> usize {
        2 + usize::from(self.with_empty)
    }

    fn sample_words(&self) -> usize {
        CLOCK_CHECK_WORDS + self.design.shape.windows as usize * self.kinds() * self.record_words
    }

    pub fn words(&self, samples: usize) -> usize {
        samples * self.sample_words() + CLOCK_CHECK_WORDS
    }

    pub fn parse(&self, words: &[u64]) -> Vec<Timing> {
        let checks: Vec<&[u64]> =
            words.chunks(self.sample_words()).map(|sample| &sample[..CLOCK_CHECK_WORDS]).collect();
        let overhead = reading_overhead(&checks);
        let samples = words.chunks_exact(self.sample_words()).zip(checks.windows(2));
        samples
            .map(|(sample, checks)| self.timing(&sample[CLOCK_CHECK_WORDS..], [checks[0], checks[1]], overhead))
            .collect()
    }

    /// `checks` are those before and after the sample's `windows`.
    fn timing(&self, windows: &[u64], checks: [&[u64]; 2], overhead: f64) -> Timing {
        let reference_cycles = f64::from(REFERENCE_MULTIPLIES) * multiply_cycles();
        let rates = checks.map(|check| (span(check, REFERENCE_SPAN) - overhead).max(1.0) / reference_cycles);
        let (slow, fast) = (rates[0].max(rates[1]), rates[0].min(rates[1]));
        let ticks_per_cycle = if slow < fast * PLAUSIBLE_RATE { (slow + fast) / 2.0 } else { fast };
        let canaries = checks.map(|check| (span(check, CANARY_SPAN) - overhead) / ticks_per_cycle);
        let elapsed = checks[1][EMPTY_SPAN].wrapping_sub(checks[0][EMPTY_SPAN]) as f64;
        let on_cpu = checks[1][clock_check::CPU_TIME].wrapping_sub(checks[0][clock_check::CPU_TIME]) as f64;
        let off_cpu = if self.cpu_clock == CpuClock::None { self.off_cpu(elapsed, on_cpu) } else { 0.0 };

        let records: Vec<&[u64]> = windows.chunks(self.record_words).collect();
        let of_kind = |kind: usize| records.iter().copied().skip(kind).step_by(self.kinds()).collect::<Vec<_>>();
        let mut timing = Timing {
            ticks_per_cycle,
            span: Duration::from_nanos(
                ((elapsed - if self.has_blocked { 0.0 } else { off_cpu }) / self.ticks_per_nanosecond) as u64,
            ),
            canary: if slow < fast * STEADY_RATE { canaries[0].max(canaries[1]) } else { f64::INFINITY },
            faster_canary: canaries[0].min(canaries[1]),
            empty: if self.with_empty { self.reading(&of_kind(0), 0.0, false) } else { Reading::default() },
            baseline: self.reading(&of_kind(self.kinds() - 2), 0.0, false),
            was_interrupted: off_cpu > 0.0 && !self.has_blocked,
            ..Timing::default()
        };
        self.set_target(&mut timing, &of_kind(self.kinds() - 1), off_cpu);
        timing
    }

    /// In ticks, from the elapsed ticks and the nanoseconds on the CPU.
    fn off_cpu(&self, elapsed: f64, on_cpu: f64) -> f64 {
        let difference = elapsed - on_cpu * self.ticks_per_nanosecond;
        if difference > CLOCK_NOISE_NANOSECONDS * self.ticks_per_nanosecond { difference } else { 0.0 }
    }

    /// `off_cpu` is the ticks that the sample spent off the CPU somewhere, if its windows do not read the CPU time.
    pub fn set_target(&self, timing: &mut Timing, records: &[&[u64]], off_cpu: f64) {
        let has = |trouble: i32| records.iter().any(|record| record[TROUBLE] & trouble as u64 != 0);
        timing.target = self.reading(records, off_cpu, self.design.keeps_slow_windows);
        timing.position = self.position_of(records[0]);
        timing.was_interrupted |= has(RETRIED);
        timing.was_not_counting = has(NOT_COUNTING);
        timing.is_unbalanced = records.iter().any(|record| record[STARTS] != record[STOPS]);
    }

    /// Where a window started in the order of inputs.
    fn position_of(&self, record: &[u64]) -> usize {
        (record[CURSOR].wrapping_sub(self.table) / self.stride.max(1)) as usize % self.order.len()
    }

    /// For each window, the ticks that it spent off the CPU.
    fn off_cpu_by_window(&self, records: &[&[u64]], ticks: &[f64], in_sample: f64) -> Vec<f64> {
        if self.cpu_clock == CpuClock::Thread {
            return records
                .iter()
                .zip(ticks)
                .map(|(record, ticks)| self.off_cpu(*ticks, record[CPU_TIME] as f64))
                .collect();
        }
        // These windows are far shorter than a preemption, so one that was hit stands out. A region's window is the
        // sum of many passes, and so may not.
        let mut off_cpu = vec![0.0; ticks.len()];
        if in_sample > 0.0 {
            let usual = if ticks.len() > 1 || self.design.method == Method::Region {
                median(&mut ticks.to_vec())
            } else {
                Some(0.0)
            };
            let longest = (0..ticks.len()).max_by(|a, b| ticks[*a].total_cmp(&ticks[*b]));
            if let Some((longest, usual)) = longest.zip(usual)
                && ticks[longest] - usual > in_sample / 2.0
            {
                off_cpu[longest] = in_sample.min(ticks[longest] - usual);
            }
        }
        off_cpu
    }

    fn reading(&self, records: &[&[u64]], off_cpu_in_sample: f64, keeps_slow_windows: bool) -> Reading {
        let column = |word: usize| -> Vec<f64> { records.iter().map(|record| record[word] as i64 as f64).collect() };
        let plain_mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
        let kept_mean = |values: Vec<f64>| {
            if keeps_slow_windows || values.len() == 1 { plain_mean(values) } else { self.usual_mean(records, &values) }
        };
        let elapsed = column(TICKS);
        let off_cpu = self.off_cpu_by_window(records, &elapsed, off_cpu_in_sample);
        let on_cpu = kept_mean(elapsed.iter().zip(off_cpu).map(|(elapsed, off_cpu)| elapsed - off_cpu).collect());
        Reading {
            ticks: if self.has_blocked { kept_mean(elapsed) } else { on_cpu },
            cpu_ticks: match self.cpu_clock {
                CpuClock::Process => kept_mean(column(CPU_TIME)) * self.ticks_per_nanosecond,
                CpuClock::Thread | CpuClock::None => on_cpu,
            },
            passes: plain_mean(column(STOPS)),
            counts: (COUNTS..self.record_words).map(|word| plain_mean(column(word))).collect(),
            kept_counts: (COUNTS..self.record_words).map(|word| kept_mean(column(word))).collect(),
        }
    }

    /// The mean of a value for each record, without outliers. Those are sought among the windows of one input, so that
    /// a slow input is not taken for one.
    fn usual_mean(&self, records: &[&[u64]], values: &[f64]) -> f64 {
        let mut by_input: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
        for (record, value) in records.iter().zip(values) {
            by_input.entry(self.order[self.position_of(record)]).or_default().push(*value);
        }
        let total =
            |mut values: Vec<f64>| Some(mean_without_outliers(&mut values, WINDOW_NOISE)? * values.len() as f64);
        by_input.into_values().filter_map(total).sum::<f64>() / values.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use perfql_method::Shape;

    fn layout(windows: u64, cpu_clock: CpuClock) -> Layout<'static> {
        Layout {
            design: Design {
                keeps_slow_windows: true,
                ..Design::of(Method::Fenced, Shape { windows, ..Shape::ONE_CALL })
            },
            record_words: COUNTS,
            with_empty: false,
            cpu_clock,
            has_blocked: false,
            ticks_per_nanosecond: 1.0,
            table: 0,
            stride: 0,
            order: &[0],
        }
    }

    /// At one tick a cycle. Reading the clock takes `empty` ticks here, and 70 in its other spans.
    fn check(now: u64, cpu_time: u64, empty: u64) -> Vec<u64> {
        vec![
            cpu_time,
            now,
            now + empty,
            0,
            70 + u64::from(REFERENCE_MULTIPLIES) * multiply_cycles() as u64,
            0,
            70 + 2560,
        ]
    }

    fn window(ticks: u64, cpu_time: u64) -> Vec<u64> {
        vec![ticks, 1, 1, 0, 0, cpu_time]
    }

    #[test]
    fn a_page_fault_in_one_clock_check_does_not_change_the_clock_rate() {
        let words = [check(0, 0, 30_000), window(500, 0), window(500, 0), check(40_000, 40_000, 70)].concat();
        assert_eq!(layout(1, CpuClock::None).parse(&words)[0].ticks_per_cycle, 1.0);
    }

    #[test]
    fn a_preemption_is_taken_off_the_window_that_it_hit_and_a_slow_call_is_not() {
        let target_ticks = |slow: u64, off_cpu: u64| {
            let windows = [500, 500 + slow, 500].map(|ticks| [window(100, 0), window(ticks, 0)].concat()).concat();
            let words = [check(0, 0, 70), windows, check(20_000 + slow, 20_000 + slow - off_cpu, 70)].concat();
            layout(3, CpuClock::None).parse(&words)[0].target.ticks
        };
        assert_eq!([target_ticks(3_000_000, 3_000_000), target_ticks(3_000_000, 0)], [500.0, 1_000_500.0]);
    }

    #[test]
    fn a_long_window_loses_its_time_off_the_cpu_unless_it_blocked() {
        let words =
            [check(0, 0, 70), window(100, 400), window(20_000_000, 10_000_000), check(20_100_000, 10_100_000, 70)]
                .concat();
        let read = |has_blocked| {
            let target = Layout { has_blocked, ..layout(1, CpuClock::Thread) }.parse(&words).remove(0).target;
            (target.ticks, target.cpu_ticks)
        };
        assert_eq!([read(false), read(true)], [(1e7, 1e7), (2e7, 1e7)]);
    }
}
