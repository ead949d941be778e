//! Summaries that a few wild values do not move. Those that take a mutable slice reorder it. No values give `None`.

use std::ops::RangeInclusive;

/// Scales a median absolute deviation to the standard deviation of a normal distribution.
const MAD_TO_SIGMA: f64 = 1.4826;

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The exact quantile, interpolated between the two nearest values: type 7 of Hyndman and Fan, NumPy's default.
pub fn quantile(values: &mut [f64], fraction: f64) -> Option<f64> {
    let position = values.len().checked_sub(1)? as f64 * fraction;
    let (_, below, above) = values.select_nth_unstable_by(position as usize, f64::total_cmp);
    match above.iter().copied().min_by(f64::total_cmp) {
        Some(next) if position.fract() > 0.0 && next != *below => Some(*below + (next - *below) * position.fract()),
        _ => Some(*below),
    }
}

pub fn median(values: &mut [f64]) -> Option<f64> {
    quantile(values, 0.5)
}

/// The standard deviation, estimated from the median absolute deviation.
pub fn spread(values: &mut [f64]) -> Option<f64> {
    let centre = median(values)?;
    Some(MAD_TO_SIGMA * median(&mut values.iter().map(|value| (value - centre).abs()).collect::<Vec<_>>())?)
}

/// Within six spreads of the median, or within `noise` of it.
pub fn usual_range(values: &mut [f64], noise: f64) -> Option<RangeInclusive<f64>> {
    let (centre, reach) = (median(values)?, (6.0 * spread(values)?).max(noise));
    Some(centre - reach..=centre + reach)
}

/// The mean of the values in the [`usual_range`].
///
/// A median or an interquartile mean of a timer that moves in steps would snap to a step; this does not.
pub fn mean_without_outliers(values: &mut [f64], noise: f64) -> Option<f64> {
    let usual = usual_range(values, noise)?;
    mean(&values.iter().copied().filter(|value| usual.contains(value)).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        let mut values = [40.0, 10.0, 30.0, 20.0];
        assert_eq!(
            [0.0, 0.1, 0.5, 1.0].map(|fraction| quantile(&mut values, fraction)),
            [10.0, 13.0, 25.0, 40.0].map(Some)
        );
        assert_eq!(quantile(&mut [], 0.5), None);
    }

    #[test]
    fn a_stepped_timer_is_averaged_and_an_interrupt_is_not() {
        assert_eq!(mean_without_outliers(&mut [0.0, 0.0, 0.0, 28.0, 9000.0], 100.0), Some(7.0));
    }
}
