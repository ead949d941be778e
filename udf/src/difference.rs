//! Whether a candidate differs from a baseline: one two-sided test on the mean, and another on the geometric mean.

use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use crate::moments::{Moments, Series};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    /// Of the mean, as a share of the baseline's: 0.05 is 5% more.
    pub change: Option<f64>,
    pub interval: Option<(f64, f64)>,
    pub p_mean: Option<f64>,
    /// `None` if any value is zero or negative.
    pub p_gmean: Option<f64>,
}

impl Difference {
    /// The larger of the two, so that both tests must agree. Without logarithms, the mean's alone.
    pub fn p_value(&self) -> Option<f64> {
        self.p_mean.map(|p_mean| p_mean.max(self.p_gmean.unwrap_or(0.0)))
    }
}

/// An estimate, with the square of its standard error. Without degrees of freedom it is normal.
#[derive(Clone, Copy)]
struct Estimate {
    value: f64,
    variance: f64,
    freedom: Option<f64>,
}

impl Estimate {
    fn of_mean(moments: Moments) -> Option<Self> {
        Some(Self { value: moments.mean, variance: moments.variance_of_mean()?, freedom: Some(moments.count - 1.0) })
    }

    /// The difference of two independent means, with the Welch-Satterthwaite degrees of freedom if there are few values.
    fn of_difference(baseline: Moments, candidate: Moments, few: bool) -> Option<Self> {
        let (a, b) = (baseline.variance_of_mean()?, candidate.variance_of_mean()?);
        let freedom = (a + b).powi(2) / (a * a / (baseline.count - 1.0) + b * b / (candidate.count - 1.0));
        Some(Self { value: candidate.mean - baseline.mean, variance: a + b, freedom: few.then_some(freedom) })
    }

    fn student(&self) -> Option<StudentsT> {
        StudentsT::new(0.0, 1.0, self.freedom?).ok()
    }

    /// With no spread at all, the two sides are either equal or certainly not.
    fn p_value(&self) -> Option<f64> {
        let statistic = if self.value == 0.0 { 0.0 } else { self.value.abs() / self.variance.sqrt() };
        match statistic {
            _ if !self.variance.is_finite() || !self.value.is_finite() => None,
            f64::INFINITY => Some(0.0),
            _ => Some(2.0 * self.student().map_or_else(|| Normal::standard().sf(statistic), |t| t.sf(statistic))),
        }
    }

    fn critical_value(&self, alpha: f64) -> f64 {
        -self.student().map_or_else(|| Normal::standard().inverse_cdf(alpha / 2.0), |t| t.inverse_cdf(alpha / 2.0))
    }
}

/// `residual` is the variance of `candidate - ratio * baseline`, which gives the ratio's interval by the delta method.
fn difference(
    means: [Moments; 2],
    tests: [Option<Estimate>; 2],
    residual: impl Fn(f64) -> Option<f64>,
    alpha: f64,
) -> Difference {
    let [baseline, candidate] = means;
    let change = Some((candidate.mean - baseline.mean) / baseline.mean.abs());
    let change = change.filter(|change| change.is_finite() && baseline.count > 0.0 && candidate.count > 0.0);
    let reach = || {
        Some(tests[0]?.critical_value(alpha) * residual(candidate.mean / baseline.mean)?.sqrt() / baseline.mean.abs())
    };
    let interval =
        change.zip(reach().filter(|reach| reach.is_finite())).map(|(change, reach)| (change - reach, change + reach));
    let [p_mean, p_gmean] = tests.map(|test| test?.p_value());
    Difference { change, interval, p_mean, p_gmean }
}

fn independent(baseline: &Series, candidate: &Series, alpha: f64, few: bool) -> Difference {
    let (a, b) = (baseline.values, candidate.values);
    let on_logarithms = || Estimate::of_difference(baseline.all_logarithms()?, candidate.all_logarithms()?, few);
    let residual = |ratio: f64| Some(b.variance_of_mean()? + ratio * ratio * a.variance_of_mean()?);
    difference([a, b], [Estimate::of_difference(a, b, few), on_logarithms()], residual, alpha)
}

/// The z-tests, with each side's own sample variance.
pub fn z_test(baseline: &Series, candidate: &Series, alpha: f64) -> Difference {
    independent(baseline, candidate, alpha, false)
}

/// The same with Student's t, as Welch's test.
pub(crate) fn unpaired_test(baseline: &[f64], candidate: &[f64], alpha: f64) -> Difference {
    independent(&Series::of(baseline), &Series::of(candidate), alpha, true)
}

/// The same on the differences within pairs of a baseline's and a candidate's value.
pub(crate) fn paired_test(pairs: &[(f64, f64)], alpha: f64) -> Difference {
    let moments = |of: &dyn Fn(f64, f64) -> f64| Moments::of(pairs.iter().map(|(a, b)| of(*a, *b)));
    let are_positive = pairs.iter().all(|(a, b)| *a > 0.0 && *b > 0.0);
    let on_logarithms = Estimate::of_mean(moments(&|a, b| (b / a).ln())).filter(|_| are_positive);
    let residual = |ratio: f64| moments(&|a, b| b - ratio * a).variance_of_mean();
    difference(
        [moments(&|a, _| a), moments(&|_, b| b)],
        [Estimate::of_mean(moments(&|a, b| b - a)), on_logarithms],
        residual,
        alpha,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASELINE: [f64; 5] = [10.0, 12.0, 11.0, 13.0, 9.5];
    const CANDIDATE: [f64; 5] = [11.5, 12.5, 13.0, 15.5, 10.0];

    #[track_caller]
    fn assert_p_values(found: Difference, expected: [f64; 2]) {
        for (found, expected) in [found.p_mean, found.p_gmean].into_iter().zip(expected) {
            assert!((found.unwrap() / expected - 1.0).abs() < 1e-8, "{found:?} is not {expected}");
        }
    }

    /// The expected values are SciPy's: `norm.sf`, `ttest_ind(equal_var=False)` and `ttest_rel`.
    #[test]
    fn the_tests_agree_with_scipy() {
        assert_p_values(
            z_test(&Series::of(&BASELINE), &Series::of(&CANDIDATE), 0.05),
            [0.207748896096, 0.212460477118],
        );
        assert_p_values(unpaired_test(&BASELINE, &CANDIDATE, 0.05), [0.247107827392, 0.249421594806]);
        assert_p_values(
            paired_test(&Vec::from_iter(BASELINE.into_iter().zip(CANDIDATE)), 0.05),
            [0.024896163460, 0.016244477187],
        );
    }

    #[test]
    fn degenerate_series_give_a_result_or_none() {
        let test = |a: &[f64], b: &[f64]| [z_test(&Series::of(a), &Series::of(b), 0.05), unpaired_test(a, b, 0.05)];
        assert_eq!(test(&[2.0; 3], &[2.0; 3]).map(|d| (d.p_value(), d.interval)), [(Some(1.0), Some((0.0, 0.0))); 2]);
        assert_eq!(test(&[2.0; 3], &[3.0; 3]).map(|d| (d.p_value(), d.change)), [(Some(0.0), Some(0.5)); 2]);
        assert_eq!(
            test(&[0.0; 3], &[3.0; 3]).map(|d| (d.p_value(), d.p_gmean, d.change)),
            [(Some(0.0), None, None); 2]
        );
        assert_eq!(test(&[2.0], &[3.0, 3.0]).map(|d| (d.p_value(), d.change)), [(None, Some(0.5)); 2]);
        assert_eq!(test(&[1.0, 2.0], &[f64::NAN]), [Difference::default(); 2]);
        assert_eq!(test(&[1e308, -1e308], &[1.0, 2.0]).map(|d| d.p_value()), [None; 2]);
    }
}
