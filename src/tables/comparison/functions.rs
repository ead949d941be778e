//! `compare` over samples: a verdict on each function's cost, with the run as the unit.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, RecordBatch};
use perfql_base::columns::LOCKSTEP;
use perfql_base::{Job, Result};
use perfql_linux::events::names_in;
use perfql_samples::summaries::{CodeChanges, CostSummary, Costs, Match, RunCosts, matches};
use perfql_udf::difference::Difference;
use perfql_udf::stacks::Estimate;
use perfql_udf::verdict::{Context, Verdict};

use super::Compare;
use super::compact::Needs;
use super::observations::{Group, Observations, ProcessKey};
use super::pairing;
use super::rows::{self, Row, Values};

/// A cost with fewer samples on both sides together is not tested, so that the correction is not spent on it.
const FEWEST_SAMPLES: f64 = 40.0;

/// Stopping and continuing a thread runs these kernel functions, so in lockstep their cost is mostly that of the turns.
/// The generic ones are where interrupts come back on, and so get the samples of the scheduler's code.
const RUN_BY_TURNS: [&str; 17] = [
    "__schedule",
    "_raw_spin_unlock_irq",
    "_raw_spin_unlock_irqrestore",
    "arch_do_signal_or_restart",
    "asm_sysvec_apic_timer_interrupt",
    "asm_sysvec_call_function_single",
    "asm_sysvec_reschedule_ipi",
    "do_notify_resume",
    "do_signal",
    "do_signal_stop",
    "exit_to_user_mode_loop",
    "exit_to_user_mode_prepare",
    "finish_task_switch",
    "get_signal",
    "irqentry_exit",
    "irqentry_exit_to_user_mode",
    "schedule",
];

/// The samples of one name.
struct Side<'a> {
    summary: CostSummary,
    runs: BTreeMap<ProcessKey<'a>, Vec<RunCosts>>,
}

/// One of a function's two costs.
#[derive(Clone, Copy)]
struct Cost {
    name: &'static str,
    part: fn(Costs) -> Estimate,
}

const OWN: Cost = Cost { name: "self", part: |costs| costs.own };
const TOTAL: Cost = Cost { name: "total", part: |costs| costs.total };

impl Compare {
    /// Each row of `states` is a run: its `name`, what tells it from the others, and the `state` of a [`CostSummary`].
    /// Without `events`, all are compared. With no rows, it gives the schema.
    pub fn functions(&self, states: &RecordBatch, events: Option<&[String]>, job: &Job) -> Result<RecordBatch> {
        let events = events.map(|lists| Vec::from_iter(lists.iter().flat_map(|list| names_in(list))));
        let needs = Needs::of_comparison(&[]);
        let observations = Observations::new(&needs, vec![needs.compact(states)?])?;
        let pairs = pairing::pairs(&observations, self.baseline.as_deref(), job)?;
        let (processes, states) = (observations.event("state"), states.column(states.schema().index_of("state")?));
        let side = |group: &Group| -> Result<Side> {
            let mut side = Side { summary: CostSummary::default(), runs: BTreeMap::new() };
            for &row in group.rows.iter() {
                let costs = side.summary.add_run(states.as_list::<i32>().value(row).as_struct())?;
                side.runs.entry(processes.process_of(row)).or_default().push(costs);
            }
            Ok(side)
        };
        let sides =
            pairs.iter().map(|[before, after]| Ok([side(before)?, side(after)?])).collect::<Result<Vec<_>>>()?;
        let (mut all, exit_codes) = (Vec::new(), observations.numbers("exit_code"));
        let lockstep = observations.numbers(LOCKSTEP);
        for (groups, sides) in pairs.iter().zip(&sides) {
            let took_turns =
                groups.iter().flat_map(|group| group.rows.iter()).any(|row| lockstep.at(*row) == Some(1.0));
            let mut own = self.rows_of(groups, sides, events.as_deref(), took_turns, job);
            rows::explain(&mut own, &exit_codes, job);
            all.extend(own);
        }
        rows::columns(&observations, &all)?
            .column("symbol", |row| row.symbol)
            .column("cost", |row| row.cost)
            .into_batch()
    }

    fn rows_of<'a>(
        &self,
        groups: &'a [Group; 2],
        sides: &'a [Side; 2],
        events: Option<&[String]>,
        took_turns: bool,
        job: &Job,
    ) -> Vec<Row<'a>> {
        let summaries = sides.each_ref().map(|side| &side.summary);
        let mut functions = matches(summaries, job);
        for event in events.unwrap_or_default() {
            if !functions.iter().any(|function| function.event == Some(event)) {
                job.notice(format!("there are no samples of {event}"));
            }
        }
        let is_wanted =
            |event: Option<&str>| events.is_none_or(|events| events.iter().any(|own| Some(&**own) == event));
        functions.retain(|function| is_wanted(function.event) && function.costs.iter().all(Option::is_some));
        if took_turns {
            functions.retain(|function| !is_run_by_turns(function, summaries));
        }
        let has_callees =
            |function: &Match| function.costs.iter().flatten().any(|costs| costs.own.count != costs.total.count);
        let has_stacks = functions.iter().any(has_callees);

        let mut compared = Vec::new();
        for function in &functions {
            if samples(function, OWN) != 0.0 {
                compared.push((function, OWN));
            }
            // Functions that cannot be matched may call each other, so they have no total together.
            if has_stacks && function.symbol.is_some() {
                compared.push((function, TOTAL));
            }
        }
        let is_tested = |function, cost| samples(function, cost).is_nan() || samples(function, cost) >= FEWEST_SAMPLES;
        // The total of a leaf is the same test again.
        let is_distinct = |function, cost: Cost| cost.name == OWN.name || has_callees(function);
        let tests =
            compared.iter().filter(|(function, cost)| is_tested(function, *cost) && is_distinct(function, *cost));
        let (tests, code) = (tests.count().max(1), CodeChanges::new(summaries, &functions, job));

        let mut rows = Vec::new();
        for (function, cost) in compared {
            let code_changed = code.has_changed(function);
            // A total includes the callees, which may have changed.
            let has_same_code = code_changed == Some(false) && (cost.name == OWN.name || !has_callees(function));
            let context = Context { has_same_code, ..Context::at(self.alpha) };
            let mut row = Row::judged(groups, values(sides, function, cost), context, tests);
            if !is_tested(function, cost) && row.judged.verdict != Verdict::TooFewRuns {
                row.judged.verdict = Verdict::TooWide;
                row.judged.difference = Difference { change: row.judged.difference.change, ..Difference::default() };
            }
            rows.push(Row {
                event: function.event,
                symbol: function.symbol,
                cost: Some(cost.name),
                code_changed,
                ..row
            });
        }
        let size = |row: &Row| (row.judged.candidate.unwrap_or(0.0) - row.judged.baseline.unwrap_or(0.0)).abs();
        rows.sort_by(|a, b| {
            (a.event, a.cost).cmp(&(b.event, b.cost)).then(size(b).total_cmp(&size(a))).then(a.symbol.cmp(&b.symbol))
        });
        rows
    }
}

fn is_run_by_turns(function: &Match, summaries: [&CostSummary; 2]) -> bool {
    function.symbol.is_some_and(|symbol| RUN_BY_TURNS.contains(&symbol)) && function.is_in_kernel(summaries)
}

/// How many samples are behind a cost, on both sides together. NaN where the rows do not say.
fn samples(function: &Match, cost: Cost) -> f64 {
    let estimates = function.costs.into_iter().flatten().map(cost.part).filter(|estimate| estimate.count != 0);
    estimates.map(|estimate| (estimate.count as f64).powi(2) / estimate.variance).sum()
}

/// A function's cost in each run. Two sides are paired where they share a measurement.
fn values(sides: &[Side; 2], function: &Match, cost: Cost) -> Values {
    let value = |position: usize, run: &ProcessKey| {
        let Side { summary, runs } = &sides[position];
        let in_part = |part| (cost.part)(summary.in_run(part, function.event, &function.copies[position])).count as f64;
        runs.get(run).into_iter().flatten().map(in_part).fold(0.0, |sum, part| sum + part)
    };
    let has = |side: &Side, measurement: Option<&str>| side.runs.keys().any(|(own, ..)| *own == measurement);
    let is_shared = |(measurement, run, _): &&ProcessKey| {
        measurement.is_some() && run.is_some() && sides.iter().all(|side| has(side, *measurement))
    };
    // A run in which one side had no sample counts as 0 for that side.
    let shared: BTreeSet<&ProcessKey> = sides.iter().flat_map(|side| side.runs.keys()).filter(is_shared).collect();
    if shared.is_empty() {
        Values::Apart([0, 1].map(|position| sides[position].runs.keys().map(|run| value(position, run)).collect()))
    } else {
        Values::Paired(shared.into_iter().map(|run| (value(0, run), value(1, run))).collect())
    }
}
