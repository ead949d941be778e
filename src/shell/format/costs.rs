//! Sums of samples' periods for people: in the unit of each row's event, and with their share where the whole is known.

use std::collections::HashMap;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use arrow::error::ArrowError;
use perfql::{EventTotals, Unit};

use super::values::{NULL, round};

/// `events` has one entry for each row.
pub fn readable(
    chunks: &[ArrayRef],
    events: &[Option<String>],
    totals: &EventTotals,
) -> Result<Vec<String>, ArrowError> {
    let chunks = chunks.iter().map(|array| cast(array, &DataType::Float64)).collect::<Result<Vec<_>, _>>()?;
    let values: Vec<Option<f64>> = chunks.iter().flat_map(|array| array.as_primitive::<Float64Type>()).collect();
    let mut sizes = HashMap::<&str, Vec<f64>>::new();
    for (value, event) in values.iter().zip(events) {
        if let (Some(value), Some(event)) = (value, event) {
            sizes.entry(event).or_default().push(value.abs());
        }
    }
    let scales: HashMap<_, _> = sizes.into_iter().map(|(event, sizes)| (event, Scale::of(event, sizes))).collect();
    let text = |(value, event): (&Option<f64>, &Option<String>)| match (*value, event) {
        (None, _) => NULL.into(),
        (Some(value), None) => round(value),
        (Some(value), Some(event)) => {
            let amount = scales[event.as_str()].write(value);
            match totals.of(event) {
                Some(whole) if whole > 0 => format!("{amount} {:6.2}%", 100.0 * value / whole as f64),
                _ => amount,
            }
        }
    };
    Ok(values.iter().zip(events).map(text).collect())
}

/// How all the rows of one event are written, so that their points line up.
struct Scale {
    factor: f64,
    suffix: &'static str,
    decimals: usize,
}

impl Scale {
    /// The multiple suits the largest size, unless the median would then start with several zeros.
    fn of(event: &str, mut sizes: Vec<f64>) -> Self {
        const SMALLEST_MEDIAN: f64 = 0.1;
        const MEDIAN_DIGITS: i32 = 3;
        const LARGEST_DIGITS: i32 = 4;
        /// Smaller counts are short enough to be written exactly.
        const LONG_COUNT: f64 = 1e7;
        sizes.retain(|size| *size > 0.0);
        sizes.sort_by(f64::total_cmp);
        let (median, largest) = (*sizes.get(sizes.len() / 2).unwrap_or(&1.0), *sizes.last().unwrap_or(&1.0));
        let unit = Unit::of_event(event);
        let may_scale = unit != Unit::Plain || largest >= LONG_COUNT;
        let suits = |(factor, _): &&(f64, &str)| may_scale && *factor <= largest && median / factor >= SMALLEST_MEDIAN;
        let (factor, suffix) = *unit.multiples().iter().rfind(suits).unwrap_or(&unit.multiples()[0]);
        let are_whole = sizes.iter().all(|size| size % factor == 0.0);
        let decimals_for = |size: f64, digits: i32| (digits - 1 - (size / factor).log10().floor() as i32).max(0);
        let wanted = decimals_for(median, MEDIAN_DIGITS).max(decimals_for(largest, LARGEST_DIGITS));
        let decimals = if are_whole { 0 } else { wanted as usize };
        Self { factor, suffix, decimals }
    }

    fn write(&self, value: f64) -> String {
        let Self { factor, suffix, decimals } = *self;
        let amount = value / factor;
        // Fewer than two digits would misstate it.
        let is_too_small = amount.fract() != 0.0 && amount.abs() * 10f64.powi(decimals as i32) < 10.0;
        if is_too_small { round(amount) + suffix } else { format!("{amount:.decimals$}{suffix}") }
    }
}
