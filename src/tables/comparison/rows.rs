//! The rows of `compare`, and what is said of those without a verdict.

use std::collections::BTreeSet;

use perfql_base::columns::Columns;
use perfql_base::{Job, Result};
use perfql_udf::difference::Difference;
use perfql_udf::verdict::{Context, Judgement, SMALL_CHANGE, Verdict, judge_apart, judge_pairs};

use super::observations::{Group, Numbers, Observations};

pub const IN_ONE_LIST: &str = "Measure them together, as in benchmark([a, b]) or counting([a, b], lockstep => true)";

pub struct Row<'a> {
    pub groups: &'a [Group; 2],
    pub event: Option<&'a str>,
    pub symbol: Option<&'a str>,
    /// For a sampled function: `self` or `total`.
    pub cost: Option<&'static str>,
    pub source: Option<String>,
    pub inputs: Vec<String>,
    pub code_changed: Option<bool>,
    /// How many tests share `alpha` with this one, itself included.
    pub tests: usize,
    pub runs: [usize; 2],
    pub judged: Judgement,
    /// `None` if the processes are paired.
    pub drift: Option<f64>,
}

/// One value for each process.
pub enum Values {
    Paired(Vec<(f64, f64)>),
    Apart([Vec<f64>; 2]),
}

impl<'a> Row<'a> {
    /// The level in `context` is divided among the `tests`, which is Bonferroni's correction.
    pub fn judged(groups: &'a [Group; 2], values: Values, context: Context, tests: usize) -> Self {
        let context = Context { alpha: context.alpha / tests as f64, ..context };
        let (runs, judged, drift) = match values {
            Values::Paired(pairs) => ([pairs.len(); 2], judge_pairs(pairs, context), None),
            Values::Apart([before, after]) => {
                let (judged, drift) = judge_apart(&before, &after, context);
                ([before.len(), after.len()], judged, Some(drift))
            }
        };
        let (event, symbol, cost, source, inputs, code_changed) = Default::default();
        Self { groups, event, symbol, cost, source, inputs, code_changed, tests, runs, judged, drift }
    }
}

/// Takes the verdicts from a candidate if a run failed, since a program that fails early looks fast. Otherwise it gives
/// the remedy for those that are inconclusive. All the rows are of one pair of series.
pub fn explain(rows: &mut [Row], exit_codes: &Numbers, job: &Job) {
    if let Some(failure) = rows.first().and_then(|row| row.groups.iter().find_map(|group| group.failure(exit_codes))) {
        for row in rows {
            (row.judged.verdict, row.judged.difference) = (Verdict::Incomparable, Difference::default());
        }
        return job.notice(format!(
            "inconclusive: {failure}. Mend it; or if that is how it should end, compare the rows of \
             SELECT * EXCLUDE (exit_code)"
        ));
    }
    let with = |verdict| rows.iter().filter(move |row| row.judged.verdict == verdict);
    if with(Verdict::TooFewRuns).next().is_some() {
        job.notice(format!("inconclusive: each side needs at least 3 runs. {IN_ONE_LIST}, and runs => 10"));
    }
    if with(Verdict::WithinDrift).next().is_some() {
        job.notice(format!("inconclusive: separate runs drift by more than this change. {IN_ONE_LIST}"));
    }
    let events = Vec::from_iter(with(Verdict::TooWide).filter_map(|row| row.event).collect::<BTreeSet<_>>());
    if !events.is_empty() {
        let which = if rows[0].cost.is_some() { " of some functions" } else { "" };
        job.notice(format!(
            "inconclusive: {}{which} may have changed by more than {:.0}%, or not at all. Add runs, as \
             precision => 0.01 does. Whole programs need far fewer with lockstep => true",
            events.join(", "),
            100.0 * SMALL_CHANGE
        ));
    }
}

/// Those that every comparison has.
pub fn columns<'a>(observations: &Observations, rows: &'a [Row<'a>]) -> Result<Columns<'a, Row<'a>>> {
    let names = Columns::of(rows)
        .column("baseline", |row| row.groups[0].name.as_str())
        .column("candidate", |row| row.groups[1].name.as_str());
    Ok(observations
        .add_setting(names, rows.iter().map(|row| row.groups[1].rows[0]))?
        .column("event", |row| row.event)
        .column("source", |row| row.source.as_deref())
        .column("n_baseline", |row| row.runs[0] as i64)
        .column("n_candidate", |row| row.runs[1] as i64)
        .column("baseline_value", |row| row.judged.baseline)
        .column("candidate_value", |row| row.judged.candidate)
        .column("change", |row| row.judged.difference.change)
        .column("ci_low", |row| row.judged.difference.interval.map(|(low, _)| low))
        .column("ci_high", |row| row.judged.difference.interval.map(|(_, high)| high))
        .column("p_mean", |row| row.judged.difference.p_mean)
        .column("p_gmean", |row| row.judged.difference.p_gmean)
        .column("p_value", |row| row.judged.difference.p_value().map(|p| (p * row.tests as f64).min(1.0)))
        .column("significant", |row| matches!(row.judged.verdict, Verdict::Lower | Verdict::Higher))
        .column("method", |row| if row.drift.is_some() { "unpaired" } else { "paired" })
        .column("drift", |row| row.drift)
        .column("verdict", |row| match row.judged.verdict {
            Verdict::Lower => "lower",
            Verdict::Higher => "higher",
            Verdict::NoDifference => "no measurable difference",
            Verdict::TooFewRuns | Verdict::TooWide | Verdict::WithinDrift | Verdict::Incomparable => "inconclusive",
        })
        .column("call", |row| row.groups[1].call)
        .column("inputs", |row| (!row.inputs.is_empty()).then(|| row.inputs.join("; ")))
        .column("code_changed", |row| row.code_changed))
}
