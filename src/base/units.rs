//! What a column's numbers measure, and how they are written. Each source declares the units of its columns.

use std::collections::HashMap;

use arrow::temporal_conversions::timestamp_ns_to_datetime;
use perfql_linux::events::{builtin_names, column_name};

/// The units that are known, by the columns' names. A struct's field has a dotted name.
pub type Units = HashMap<String, Unit>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// None, as after a query has scaled a value.
    Plain,
    Nanoseconds,
    /// Nanoseconds since some start. Its last digits matter, so a table does not round it.
    Instant,
    /// Nanoseconds since 1970.
    Date,
    Bytes,
    /// 0.05 reads 5%.
    Share,
    Address,
    Cycles,
    /// Of the pipeline, as top-down events count them.
    Slots,
    Count,
    /// A sum of samples' periods, whose unit is that of the row's event.
    Periods,
}

/// The events that do not simply count, by their columns.
const EVENTS: [(Unit, &[&str]); 4] = [
    (
        Unit::Nanoseconds,
        &[
            "duration_time",
            "user_time",
            "system_time",
            "cpu_time",
            "task_clock",
            "cpu_clock",
            "wall_clock",
            "offcpu_time",
        ],
    ),
    (Unit::Bytes, &["max_rss"]),
    (
        Unit::Cycles,
        &[
            "cycles",
            "cpu_cycles",
            "ref_cycles",
            "bus_cycles",
            "stalled_cycles_frontend",
            "stalled_cycles_backend",
            "idle_cycles_frontend",
            "idle_cycles_backend",
        ],
    ),
    (Unit::Slots, &["slots", "topdown_retiring", "topdown_bad_spec", "topdown_fe_bound", "topdown_be_bound"]),
];
/// The usual sample types of pprof profiles. One that has such a name and another unit is renamed when it is read.
const PROFILE_EVENTS: [(Unit, &[&str]); 2] =
    [(Unit::Nanoseconds, &["cpu", "wall", "delay"]), (Unit::Bytes, &["space", "alloc_space", "inuse_space"])];
/// An event's column may start with its PMU, as for `cpu_core/cycles/`, and end in its modifiers, as for `cycles:uk`.
const CORE_PMUS: [&str; 3] = ["cpu_core_", "cpu_atom_", "cpu_"];
const MODIFIERS: &str = "ukhpigdw";

impl Unit {
    /// What an event counts, by its column. For a source whose other numbers are all events.
    pub fn counted_by(column: &str) -> Self {
        Self::among_events(column).unwrap_or(Self::Count)
    }

    /// The same where the column may be anything: `None` unless it is that of an event that every machine has.
    pub fn of_known_event(column: &str) -> Option<Self> {
        let is_builtin = || builtin_names().iter().any(|name| spellings(column).contains(&&*column_name(name)));
        Self::among_events(column).or_else(|| is_builtin().then_some(Self::Count))
    }

    fn among_events(column: &str) -> Option<Self> {
        let spellings = spellings(column);
        EVENTS.iter().find(|(_, events)| events.iter().any(|event| spellings.contains(event))).map(|(unit, _)| *unit)
    }

    /// The unit in which an event's periods are drawn, by the event's name.
    pub fn of_event(event: &str) -> Self {
        if let Some((unit, _)) = PROFILE_EVENTS.iter().find(|(_, events)| events.contains(&event)) {
            return *unit;
        }
        if let Some(unit) = Self::spelled_in(event) {
            return unit;
        }
        // What follows the name, such as `/freq=99/`, says how it is sampled.
        Self::counted_by(&column_name(event.split([':', '/']).next().unwrap_or_default())).as_drawn()
    }

    /// The unit that a name spells out, as `wait_ns` does. That is how a query declares one for a picture.
    pub fn spelled_in(name: &str) -> Option<Self> {
        let is_one_name = name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.') && !name.contains("_per_");
        match name.rsplit(['_', '.']).next() {
            Some("ns") if is_one_name => Some(Self::Nanoseconds),
            Some("bytes") if is_one_name => Some(Self::Bytes),
            _ => None,
        }
    }

    /// The unit of an axis. All that are written as bare numbers are one there.
    pub fn as_drawn(self) -> Self {
        match self {
            Self::Instant => Self::Nanoseconds,
            Self::Cycles | Self::Slots | Self::Count | Self::Periods => Self::Plain,
            other => other,
        }
    }

    /// As `summary` gives it.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Nanoseconds | Self::Instant | Self::Date => Some("ns"),
            Self::Bytes => Some("bytes"),
            Self::Cycles => Some("cycles"),
            Self::Slots => Some("slots"),
            Self::Count => Some("count"),
            Self::Plain | Self::Share | Self::Address | Self::Periods => None,
        }
    }

    /// The multiples in which it is written, rising.
    pub fn multiples(self) -> &'static [(f64, &'static str)] {
        match self {
            Self::Nanoseconds | Self::Instant => &[(1.0, " ns"), (1e3, " µs"), (1e6, " ms"), (1e9, " s")],
            Self::Bytes => &[(1.0, " B"), (1024.0, " KiB"), (1048576.0, " MiB"), (1073741824.0, " GiB")],
            Self::Share => &[(0.01, "%")],
            _ => &[(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "G"), (1e12, "T")],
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
    pub fn write_tick(self, value: f64, size: f64, step: f64) -> String {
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

/// The column, and the same without its PMU or its modifiers.
fn spellings(column: &str) -> Vec<&str> {
    let mut spellings = vec![column];
    if let Some((event, modifiers)) = column.rsplit_once('_')
        && modifiers.chars().all(|letter| MODIFIERS.contains(letter))
    {
        spellings.push(event);
    }
    for spelling in spellings.clone() {
        spellings.extend(CORE_PMUS.iter().find_map(|pmu| spelling.strip_prefix(pmu)));
    }
    spellings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_has_its_unit_under_any_spelling_and_other_names_have_none() {
        for (column, unit) in [
            ("task_clock_u", Some(Unit::Nanoseconds)),
            ("cpu_core_cycles_uk", Some(Unit::Cycles)),
            ("cpu_clock", Some(Unit::Nanoseconds)),
            ("l1_dcache_load_misses", Some(Unit::Count)),
            ("time", None),
            ("build_time", None),
            ("duration_time_ms", None),
            ("clock_speed", None),
        ] {
            assert_eq!(Unit::of_known_event(column), unit, "{column}");
        }
        assert_eq!(Unit::counted_by("syscalls_sys_enter_clock_gettime"), Unit::Count);
        assert_eq!(Unit::spelled_in("wait_ns"), Some(Unit::Nanoseconds));
        assert_eq!(["bytes_per_ns", "cycles / wait_ns", "turns"].map(Unit::spelled_in), [None; 3]);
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
