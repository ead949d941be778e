//! What to take off each sample for the harness.
//!
//! A baseline reading departs from the average by the timer's noise, which is its own, and by a busy sibling of the
//! core, which slows the target's harness too. Only the second belongs in a sample.

use perfql_udf::robust::{mean, mean_without_outliers, usual_range};

use crate::timing::WINDOW_NOISE;

/// A sample's two readings, in cycles.
#[derive(Clone, Copy)]
pub struct Pair {
    pub baseline: f64,
    pub target: f64,
}

/// For each pair, the average of `pooled`, moved towards the pair's own baseline as far as the target follows that.
/// It is `None` if there are no pairs.
pub fn for_each_sample(pairs: &[Pair], pooled: &mut [f64]) -> Option<Vec<f64>> {
    let average = mean_without_outliers(pooled, WINDOW_NOISE)?;
    let baselines = usual_range(pooled, WINDOW_NOISE)?;
    let targets = usual_range(&mut pairs.iter().map(|pair| pair.target).collect::<Vec<_>>(), WINDOW_NOISE)?;
    let is_usual = |pair: &&Pair| baselines.contains(&pair.baseline) && targets.contains(&pair.target);
    // A baseline that does not vary has no slope, and then nothing is to be moved.
    let share =
        slope(&pairs.iter().filter(is_usual).copied().collect::<Vec<_>>()).map_or(0.0, |slope| slope.clamp(0.0, 1.0));
    let departure = |pair: &Pair| if baselines.contains(&pair.baseline) { pair.baseline - average } else { 0.0 };
    Some(pairs.iter().map(|pair| average + share * departure(pair)).collect())
}

/// Of the target against the baseline, by least squares.
fn slope(pairs: &[Pair]) -> Option<f64> {
    let centre = mean(&pairs.iter().map(|pair| pair.baseline).collect::<Vec<_>>())?;
    let moment = |of: &dyn Fn(&Pair) -> f64| pairs.iter().map(|pair| (pair.baseline - centre) * of(pair)).sum::<f64>();
    Some(moment(&|pair| pair.target - pairs[0].target) / moment(&|pair| pair.baseline - centre))
        .filter(|slope| slope.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(readings: &[(f64, f64)]) -> Vec<f64> {
        let pairs: Vec<Pair> = readings.iter().map(|&(baseline, target)| Pair { baseline, target }).collect();
        let mut pooled: Vec<f64> = pairs.iter().map(|pair| pair.baseline).collect();
        for_each_sample(&pairs, &mut pooled)
            .unwrap()
            .iter()
            .zip(&pairs)
            .map(|(baseline, pair)| pair.target - baseline)
            .collect()
    }

    #[test]
    fn a_busy_spell_that_slows_the_harness_moves_neither_its_samples_nor_the_quiet_ones() {
        assert_eq!(net(&[(100.0, 121.0), (100.0, 121.0), (100.0, 121.0), (172.0, 193.0)]), [21.0; 4]);
    }

    #[test]
    fn noise_in_the_baseline_alone_is_averaged_away() {
        assert_eq!(net(&[(86.0, 121.0), (114.0, 121.0), (86.0, 121.0), (114.0, 121.0)]), [21.0; 4]);
        assert_eq!(net(&[(100.0, 121.0); 3]), [21.0; 3]);
    }

    #[test]
    fn an_interrupt_stays_in_the_window_that_it_hit() {
        let readings = [(100.0, 121.0), (120.0, 141.0), (9000.0, 131.0), (110.0, 9110.0)];
        assert_eq!(net(&readings), [21.0, 21.0, 21.0, 9000.0]);
    }
}
