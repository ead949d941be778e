//! From the values of whole processes to a verdict that does not cry wolf. docs/method.md gives the reasons.

use crate::difference::{Difference, paired_test, unpaired_test};
use crate::moments::Moments;
use crate::robust::{mean, median, spread};

const FEWEST_RUNS: usize = 3;
/// The same code at two addresses, or in another order of turns, can differ by this much, however well it is measured.
const RESOLUTION: f64 = 0.005;
/// A pair's ratio is an outlier beyond this many standard deviations of the others.
const OUTLIER_DEVIATIONS: f64 = 3.0;
/// Reining in outliers makes an interval a little too narrow. A verdict takes it as this many times as wide.
const ALLOWANCE_FOR_OUTLIERS: f64 = 1.05;
/// Code that has only moved can differ by this much. An interval that reaches further cannot show that nothing changed.
pub const SMALL_CHANGE: f64 = 0.04;
/// Two separate measurements may be this far apart, however steady each is.
const LEAST_DRIFT: f64 = 0.03;
/// Two separate measurements may be this many of their processes' standard deviations apart.
const DRIFT_IN_DEVIATIONS: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Lower,
    Higher,
    NoDifference,
    TooFewRuns,
    /// The interval holds both zero and a change that matters.
    TooWide,
    WithinDrift,
    /// The two were not measured alike.
    Incomparable,
}

#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    pub baseline: Option<f64>,
    pub candidate: Option<f64>,
    pub difference: Difference,
    pub verdict: Verdict,
}

/// What is known about the event besides its values.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub alpha: f64,
    /// It counts instructions, which neither placement nor a busy machine changes.
    pub is_exact: bool,
    /// The change that the machine's state is known to account for, between two separate measurements.
    pub known_drift: f64,
    /// Both sides have the same instructions, though perhaps at other addresses.
    pub has_same_code: bool,
}

impl Context {
    /// For a time, of which nothing more is known.
    pub const fn at(alpha: f64) -> Self {
        Self { alpha, is_exact: false, known_drift: 0.0, has_same_code: false }
    }
}

fn direction(judged: &Judgement, context: Context, least_change: f64) -> Option<Verdict> {
    let is_large = context.is_exact || judged.difference.change.is_none_or(|change| change.abs() > least_change);
    let is_sure = judged.difference.p_value().is_some_and(|p_value| p_value < context.alpha);
    (is_large && is_sure).then_some(if judged.candidate < judged.baseline { Verdict::Lower } else { Verdict::Higher })
}

/// Pairs of processes that ran in lockstep.
pub fn judge_pairs(mut pairs: Vec<(f64, f64)>, context: Context) -> Judgement {
    rein_in_outliers(&mut pairs);
    let (baseline, candidate): (Vec<f64>, Vec<f64>) = pairs.iter().copied().unzip();
    let difference = paired_test(&pairs, context.alpha);
    let judged =
        Judgement { baseline: mean(&baseline), candidate: mean(&candidate), difference, verdict: Verdict::TooFewRuns };
    let reach = difference.interval.map_or(0.0, |(low, high)| (high - low) / 2.0);
    let resolution = if context.has_same_code { SMALL_CHANGE } else { RESOLUTION };
    let is_narrow = match difference.interval {
        Some((low, high)) => -SMALL_CHANGE <= low && high <= SMALL_CHANGE,
        None => baseline == candidate,
    };
    let otherwise = if is_narrow { Verdict::NoDifference } else { Verdict::TooWide };
    // Independent errors add in quadrature.
    let least_change = resolution.hypot(ALLOWANCE_FOR_OUTLIERS * reach);
    let verdict = direction(&judged, context, least_change).unwrap_or(otherwise);
    if pairs.len() < FEWEST_RUNS { judged } else { Judgement { verdict, ..judged } }
}

/// Now and then one process is far slower for its whole life, by the luck of its addresses. One such pair would hide a
/// difference that all the others show, so its ratio is pulled in to the edge of theirs.
pub(crate) fn rein_in_outliers(pairs: &mut [(f64, f64)]) {
    const FEWEST_PAIRS: usize = 8;
    let mut ratios: Vec<f64> = pairs.iter().map(|(baseline, candidate)| candidate / baseline).collect();
    if pairs.len() < FEWEST_PAIRS || !ratios.iter().all(|ratio| ratio.is_finite() && *ratio > 0.0) {
        return;
    }
    let Some((usual, spread)) = median(&mut ratios).zip(spread(&mut ratios)) else { return };
    let reach = (OUTLIER_DEVIATIONS * spread).max(2.0 * RESOLUTION * usual);
    for (baseline, candidate) in
        pairs.iter_mut().filter(|(baseline, candidate)| (candidate / baseline - usual).abs() > reach)
    {
        let ratio = (*candidate / *baseline).clamp(usual - reach, usual + reach);
        if ratio < usual { *baseline = *candidate / ratio } else { *candidate = *baseline * ratio }
    }
}

/// Processes that ran at different times. It also gives the drift that it allowed for, which widens the interval.
pub fn judge_apart(baseline: &[f64], candidate: &[f64], context: Context) -> (Judgement, f64) {
    let variation = |values: &[f64]| {
        let moments = Moments::of(values.iter().copied());
        moments
            .variance()
            .map(|variance| variance.sqrt() / moments.mean.abs())
            .filter(|share| share.is_finite())
            .unwrap_or(0.0)
    };
    let variation = variation(baseline).max(variation(candidate));
    let context = Context { is_exact: context.is_exact && variation == 0.0, ..context };
    let drift =
        if context.is_exact { 0.0 } else { LEAST_DRIFT.max(DRIFT_IN_DEVIATIONS * variation) + context.known_drift };
    let mut difference = unpaired_test(baseline, candidate, context.alpha);
    // Drift is a factor, the same whichever side it is on.
    let least_change = if difference.change < Some(0.0) { drift / (1.0 + drift) } else { drift };
    difference.interval =
        difference.interval.map(|(low, high)| ((1.0 + low) / (1.0 + drift) - 1.0, (1.0 + high) * (1.0 + drift) - 1.0));
    let judged =
        Judgement { baseline: mean(baseline), candidate: mean(candidate), difference, verdict: Verdict::TooFewRuns };
    let otherwise = if context.is_exact { Verdict::NoDifference } else { Verdict::WithinDrift };
    let clears_zero = context.is_exact || difference.interval.is_none_or(|(low, high)| low > 0.0 || high < 0.0);
    let verdict = direction(&judged, context, least_change).filter(|_| clears_zero).unwrap_or(otherwise);
    (if baseline.len().min(candidate.len()) < FEWEST_RUNS { judged } else { Judgement { verdict, ..judged } }, drift)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: Context = Context::at(0.05);

    fn wobbly(level: f64) -> Vec<f64> {
        (0..10).map(|run| level * (1.0 + 0.001 * f64::from(run % 3))).collect()
    }

    #[test]
    fn one_unlucky_process_does_not_hide_a_change() {
        let mut pairs: Vec<_> = wobbly(100.0).into_iter().zip(wobbly(102.0).into_iter().rev()).collect();
        pairs[3].0 *= 1.19;
        assert_eq!(judge_pairs(pairs, TIME).verdict, Verdict::Higher);
    }

    #[test]
    fn an_interval_that_barely_clears_zero_is_no_difference() {
        let judged = judge_pairs((0..10).map(|run| (100.0, 100.8 + f64::from(run % 2 * 2 - 1))).collect(), TIME);
        assert!(judged.difference.p_value() < Some(0.05) && judged.verdict == Verdict::NoDifference);
    }

    #[test]
    fn an_interval_that_holds_a_change_of_a_few_percent_is_no_proof_of_none() {
        let scattered = (0..10).map(|run| (100.0, 90.0 + 20.0 * f64::from(run % 2)));
        assert_eq!(judge_pairs(scattered.collect(), TIME).verdict, Verdict::TooWide);
        assert_eq!(judge_pairs(vec![(0.0, 0.0); 5], TIME).verdict, Verdict::NoDifference);
    }

    #[test]
    fn the_same_code_must_differ_by_more_than_a_move_explains() {
        let verdict = |level, has_same_code| {
            let pairs = wobbly(100.0).into_iter().zip(wobbly(level).into_iter().rev());
            judge_pairs(pairs.collect(), Context { has_same_code, ..TIME }).verdict
        };
        assert_eq!([verdict(103.0, false), verdict(103.0, true)], [Verdict::Higher, Verdict::NoDifference]);
        assert_eq!(verdict(110.0, true), Verdict::Higher);
    }

    #[test]
    fn a_tiny_change_counts_only_if_it_is_exact() {
        let pairs = vec![(1000.0, 999.0); 5];
        assert_eq!(judge_pairs(pairs.clone(), TIME).verdict, Verdict::NoDifference);
        assert_eq!(judge_pairs(pairs, Context { is_exact: true, ..TIME }).verdict, Verdict::Lower);
        assert_eq!(judge_pairs(vec![(1.0, 9.0); 2], TIME).verdict, Verdict::TooFewRuns);
    }

    #[test]
    fn separate_runs_must_differ_by_more_than_the_drift() {
        let verdict =
            |level, known_drift| judge_apart(&wobbly(100.0), &wobbly(level), Context { known_drift, ..TIME }).0.verdict;
        assert_eq!([verdict(102.0, 0.0), verdict(110.0, 0.1)], [Verdict::WithinDrift; 2]);
        assert_eq!([verdict(110.0, 0.0), verdict(90.0, 0.0)], [Verdict::Higher, Verdict::Lower]);
    }

    #[test]
    fn a_verdict_on_separate_runs_agrees_with_its_interval() {
        let scattered = |level: f64| Vec::from_iter((0..10).map(|run| level * (0.95 + 0.1 * f64::from(run % 2))));
        for level in 60..160 {
            let (judged, _) = judge_apart(&scattered(100.0), &scattered(f64::from(level)), TIME);
            let (low, high) = judged.difference.interval.unwrap();
            assert_eq!([judged.verdict == Verdict::Higher, judged.verdict == Verdict::Lower], [low > 0.0, high < 0.0]);
        }
    }
}
