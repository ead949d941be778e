//! How many samples are behind a stack's weight, in a file that does not say.
//!
//! The interval of `diff` needs that. A weight may be a count of samples, that count times a fixed period, or a sum of
//! unequal amounts such as bytes or cycles, from which the count cannot be had.

/// A profile has many rare stacks. If most of them would have more samples than this, the weights are not counts.
const MAX_TYPICAL_SAMPLES: u64 = 1000;
/// Fewer distinct counts than this may well have a small common divisor by chance.
const TELLING_WEIGHTS: usize = 8;

/// The weight of one sample: the largest that divides all of these. `None` if they do not look like multiples of one.
pub(super) fn weight_of_one_sample(weights: impl IntoIterator<Item = i64>) -> Option<i64> {
    let mut weights: Vec<u64> = weights.into_iter().map(i64::unsigned_abs).filter(|&weight| weight > 0).collect();
    if weights.is_empty() {
        return None;
    }
    weights.sort_unstable();
    let median = weights[(weights.len() - 1) / 2];
    weights.dedup();
    let mut divisor = weights.iter().copied().fold(0, greatest_common_divisor);
    if weights.len() < TELLING_WEIGHTS && divisor <= MAX_TYPICAL_SAMPLES {
        divisor = 1;
    }
    if median / divisor <= MAX_TYPICAL_SAMPLES { divisor.try_into().ok() } else { None }
}

fn greatest_common_divisor(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_fixed_periods_give_their_samples_and_other_amounts_do_not() {
        assert_eq!(weight_of_one_sample([1, 7, 90_000]), Some(1));
        assert_eq!(weight_of_one_sample([100, 300]), Some(1));
        assert_eq!(weight_of_one_sample((1..=8).map(|samples| samples * 10)), Some(10));
        assert_eq!(weight_of_one_sample([500_000, 0, 750_000, -25_000_000]), Some(250_000));
        assert_eq!(weight_of_one_sample([1, 812_331, 1_650_007]), None);
        assert_eq!(weight_of_one_sample([0]), None);
        assert_eq!(weight_of_one_sample([i64::MIN]), None);
    }
}
