//! Where a value lies along an axis, and which values are marked.

use crate::units::Unit;

pub struct Axis {
    pub label: String,
    pub unit: Unit,
    pub is_log: bool,
    /// Whether only whole numbers are marked.
    is_whole: bool,
    low: f64,
    high: f64,
}

pub fn extent(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    values.into_iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)))
}

impl Axis {
    /// Around these values, with a margin except at zero. There is at least one, and on a log axis all are positive.
    pub fn new(label: String, unit: Unit, is_log: bool, values: impl Iterator<Item = f64> + Clone) -> Self {
        let is_whole = unit != Unit::Share && values.clone().all(|value| value.fract() == 0.0);
        let (least, most) = extent(values);
        let (low, high) = if is_log { (least.ln(), most.ln()) } else { (least, most) };
        let margin = match high - low {
            span if span > high.abs().max(low.abs()) * 1e-14 => span * 0.03,
            _ if is_log => 1.0,
            _ if unit == Unit::Date => 1e9,
            _ => (high.abs() * 0.05).max(if is_whole || high == 0.0 { 1.0 } else { f64::MIN_POSITIVE }),
        };
        let (low, high) = match is_log {
            true => ((low - margin).exp(), (high + margin).exp()),
            false if least >= 0.0 => ((low - margin).max(0.0), high + margin),
            false => (low - margin, high + margin),
        };
        Self { label, unit, is_log, is_whole, low, high }
    }

    /// From 0 to 1.
    pub fn place(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_log { value.max(self.low).ln() } else { value };
        ((scaled(value) - scaled(self.low)) / (scaled(self.high) - scaled(self.low))).clamp(0.0, 1.0)
    }

    /// The label, which says when the axis is logarithmic.
    pub fn caption(&self) -> String {
        match self.unit {
            Unit::Date => format!("{} (UTC)", self.label),
            _ if self.is_log => format!("{} (log scale)", self.label),
            _ => self.label.clone(),
        }
    }

    /// About `most` round values or fewer, each with its place and its text.
    pub fn ticks(&self, most: usize) -> Vec<(f64, String)> {
        let most = most.max(2);
        if self.is_log && self.high / self.low > 8.0 {
            return self.log_ticks(most).into_iter().map(|value| (self.place(value), self.unit.write(value))).collect();
        }
        let step = self.step((self.high - self.low) / most as f64);
        let first = (self.low / step).ceil();
        let values = (0..=most).map(|index| (first + index as f64) * step).take_while(|value| *value <= self.high);
        let size = self.high.abs().max(self.low.abs());
        values.map(|value| (self.place(value), self.unit.write_tick(value, size, step))).collect()
    }

    /// As many as fit along `length` without touching, where `room` is what a text takes with its gap.
    pub fn ticks_across(&self, length: f64, room: impl Fn(&str) -> f64) -> Vec<(f64, String)> {
        let is_clear =
            |pair: &[(f64, String)]| (pair[1].0 - pair[0].0) * length >= (room(&pair[0].1) + room(&pair[1].1)) / 2.0;
        let mut choices = (2..=10).rev().map(|most| self.ticks(most));
        choices
            .find(|ticks| ticks.windows(2).all(is_clear))
            .unwrap_or_else(|| self.ticks(2).into_iter().take(1).collect())
    }

    /// The smallest round step of at least this size.
    fn step(&self, least: f64) -> f64 {
        const SECONDS: [f64; 15] =
            [1., 2., 5., 15., 30., 60., 120., 300., 900., 1800., 3600., 7200., 10800., 21600., 43200.];
        let least = if self.is_whole { least.max(1.0) } else { least };
        match self.unit {
            Unit::Bytes | Unit::Address => least.log2().ceil().exp2(),
            Unit::Date if least > 1e9 => {
                let within_a_day = SECONDS.into_iter().find(|seconds| seconds * 1e9 >= least);
                within_a_day.unwrap_or_else(|| round_step((least / 86400e9).max(1.0)) * 86400.0) * 1e9
            }
            _ => round_step(least),
        }
    }

    fn log_ticks(&self, most: usize) -> Vec<f64> {
        let base: f64 = if self.unit == Unit::Bytes { 2.0 } else { 10.0 };
        let powers = self.low.log(base).floor() as i32..=self.high.log(base).ceil() as i32;
        let ticks = |stride: i32, multiples: &[f64]| -> Vec<f64> {
            let powers = powers.clone().filter(|power| power % stride == 0);
            let values = powers.flat_map(|power| multiples.iter().map(move |multiple| multiple * base.powi(power)));
            values.filter(|value| (self.low..=self.high).contains(value)).collect()
        };
        let finer = [ticks(1, &[1.0, 2.0, 5.0]), ticks(1, &[1.0, 3.0])].into_iter().filter(|_| base == 10.0);
        finer.chain((1..).map(|stride| ticks(stride, &[1.0]))).find(|ticks| ticks.len() <= most).unwrap_or_default()
    }
}

/// 1, 2 or 5 times a power of ten.
pub fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|multiple| multiple * power >= least).unwrap_or(10.0) * power
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(unit: Unit, is_log: bool, values: [f64; 2]) -> String {
        let axis = Axis::new(String::new(), unit, is_log, values.into_iter());
        axis.ticks(6).into_iter().map(|(_, text)| text).collect::<Vec<_>>().join(" | ")
    }

    #[test]
    fn ticks_are_round_and_distinct() {
        assert_eq!(texts(Unit::Plain, false, [0.0, 3.0]), "0 | 1 | 2 | 3");
        assert_eq!(texts(Unit::Plain, false, [2.998, 3.002]), "2.998 | 2.999 | 3 | 3.001 | 3.002");
        assert_eq!(texts(Unit::Nanoseconds, false, [0.0, 2e6]), "0 | 0.5 ms | 1 ms | 1.5 ms | 2 ms");
        assert_eq!(texts(Unit::Nanoseconds, true, [10.0, 1e5]), "10 ns | 100 ns | 1 µs | 10 µs | 100 µs");
        assert_eq!(texts(Unit::Bytes, true, [4096.0, 65536.0]), "4 KiB | 8 KiB | 16 KiB | 32 KiB | 64 KiB");
        assert_eq!(texts(Unit::Date, false, [0.0, 2.0 * 86400e9]).split(" | ").nth(1), Some("01-01 12:00"));
    }
}
