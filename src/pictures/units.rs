//! What a column's numbers measure, and how they are written.

use arrow::datatypes::DataType;
use arrow::temporal_conversions::timestamp_ns_to_datetime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Plain,
    Nanoseconds,
    Bytes,
    /// 0.05 reads 5%.
    Share,
    Address,
    /// Nanoseconds since 1970.
    Date,
}

const TIMES: [&str; 8] =
    ["duration_time", "user_time", "system_time", "task_clock", "cpu_clock", "time", "start", "ns"];
/// Functions whose result has the unit of their argument.
pub const KEEP_UNIT: [&str; 12] =
    ["stddev", "p10", "p50", "p90", "p99", "min", "max", "avg", "mean", "median", "sum", "geomean"];

impl Unit {
    /// A column that was not given a name is called by its expression, such as `p50(duration_time / operations)`.
    pub(crate) fn of_column(name: &str, data_type: &DataType) -> Self {
        let name = name.to_lowercase().replace(' ', "");
        let call = name.strip_suffix(')').and_then(|name| name.split_once('('));
        let name = call.filter(|(function, _)| KEEP_UNIT.contains(function)).map_or(name.as_str(), |(_, inner)| inner);
        let name = name.strip_suffix("/operations").or(name.strip_suffix("/calls")).unwrap_or(name);
        let is_name = name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.') && !name.contains("_per_");
        let name = name.strip_prefix("exclusive.").unwrap_or(name);
        match name.strip_suffix("_u").or(name.strip_suffix("_k")).unwrap_or(name) {
            _ if matches!(data_type, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64) => Self::Date,
            _ if matches!(data_type, DataType::Duration(_)) => Self::Nanoseconds,
            _ if !is_name => Self::Plain,
            name if TIMES.contains(&name) || name.ends_with("_ns") => Self::Nanoseconds,
            name if name == "max_rss" || name == "bytes" || name.ends_with("_bytes") => Self::Bytes,
            "change" => Self::Share,
            "address" | "ip" | "data_address" => Self::Address,
            _ => Self::Plain,
        }
    }

    /// The unit of an event's periods.
    pub(crate) fn of_event(event: &str) -> Self {
        let is_clock = matches!(event.split([':', '/']).next(), Some("cpu-clock" | "task-clock"));
        if is_clock { Self::Nanoseconds } else { Self::Plain }
    }

    /// The multiples in which it is written, rising.
    pub fn multiples(self) -> &'static [(f64, &'static str)] {
        match self {
            Self::Nanoseconds => &[(1.0, " ns"), (1e3, " µs"), (1e6, " ms"), (1e9, " s")],
            Self::Bytes => &[(1.0, " B"), (1024.0, " KiB"), (1048576.0, " MiB"), (1073741824.0, " GiB")],
            Self::Share => &[(0.01, "%")],
            Self::Plain | Self::Address | Self::Date => &[(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "G"), (1e12, "T")],
        }
    }

    fn multiple_for(self, size: f64) -> (f64, &'static str) {
        let multiples = self.multiples();
        // 4096 reads better than 4.096k.
        let is_reached = |factor: f64| size >= factor && (self != Self::Plain || size >= 1e4);
        multiples.iter().copied().rfind(|(factor, _)| is_reached(*factor)).unwrap_or(multiples[0])
    }

    /// With four significant digits.
    pub fn write(self, value: f64) -> String {
        let (factor, _) = self.multiple_for(value.abs());
        let magnitude = if value == 0.0 { 0.0 } else { (value.abs() / factor).log10().floor() };
        self.write_tick(value, value.abs(), 10f64.powf(magnitude - 3.0) * factor)
    }

    /// In the multiple that suits `size`, with the digits that tell values `step` apart.
    pub(crate) fn write_tick(self, value: f64, size: f64, step: f64) -> String {
        let (factor, suffix) = self.multiple_for(size);
        match self {
            Self::Address => format!("{:#x}", value as u64),
            Self::Date => {
                let pattern = match step / 1e9 {
                    ..1.0 => "%H:%M:%S%.f",
                    ..60.0 => "%H:%M:%S",
                    ..86400.0 => "%m-%d %H:%M",
                    _ => "%Y-%m-%d",
                };
                let microseconds = (value / 1e3).round() as i64;
                timestamp_ns_to_datetime(microseconds.saturating_mul(1000))
                    .unwrap_or_default()
                    .format(pattern)
                    .to_string()
            }
            _ if value == 0.0 => format!("0{}", if self == Self::Share { suffix } else { "" }),
            _ => {
                let (value, step) = (value / factor, step / factor);
                // A step of a quarter needs two digits, and one of a tenth only one.
                let is_exact = |digits: &i32| {
                    let scaled = step * 10f64.powi(*digits);
                    scaled > 0.99 && (scaled - scaled.round()).abs() < 1e-6
                };
                let digits = (0..12).find(is_exact).unwrap_or(12) as usize;
                match value.abs() {
                    1e-6..1e12 => {
                        let text = format!("{value:.digits$}");
                        let text = if digits > 0 { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
                        format!("{text}{suffix}")
                    }
                    _ => format!("{:.3e}", value * factor),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_expression_that_keeps_its_unit_has_one() {
        let unit = |name| Unit::of_column(name, &DataType::Float64);
        for name in ["duration_time", "p50(duration_time / operations)", "exclusive.duration_time", "wait_ns"] {
            assert_eq!(unit(name), Unit::Nanoseconds, "{name}");
        }
        for name in ["duration_time / 1e6", "count(time)", "cycles / wait_ns", "sum(a) / sum(time)", "bytes_per_ns"] {
            assert_eq!(unit(name), Unit::Plain, "{name}");
        }
    }

    #[test]
    fn numbers_are_written_in_the_multiple_that_suits_them() {
        assert_eq!(Unit::Nanoseconds.write(1_234_567.0), "1.235 ms");
        assert_eq!(Unit::Nanoseconds.write(0.25), "0.25 ns");
        assert_eq!(Unit::Bytes.write(3.0 * 1048576.0), "3 MiB");
        assert_eq!(Unit::Share.write(-0.0512), "-5.12%");
        assert_eq!([4096.0, 120_000.0, 100.0].map(|value| Unit::Plain.write(value)), ["4096", "120k", "100"]);
    }
}
