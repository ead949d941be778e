//! `diff`: how each function's cost changed between two sets of samples.

use std::cmp::Reverse;

use arrow::array::RecordBatch;
use perfql_base::Job;
use perfql_base::columns::Columns;

use super::{CostSummary, Match, matches};

impl Match<'_> {
    fn own_change(&self) -> Option<(i64, Option<[f64; 2]>)> {
        Some(self.costs[0]?.own.change_to(self.costs[1]?.own))
    }

    /// Functions that cannot be matched may call each other, so they have no total together.
    fn total(&self, side: usize) -> Option<i64> {
        self.symbol.and(self.costs[side]).map(|costs| costs.total.count)
    }

    fn total_delta(&self) -> Option<i64> {
        Some(self.total(1)?.saturating_sub(self.total(0)?))
    }
}

pub fn diff_table(before: &CostSummary, after: &CostSummary, job: &Job) -> perfql_base::Result<RecordBatch> {
    let mut rows = matches([before, after], job);
    if rows.iter().any(|row| matches!(row.own_change(), Some((_, None)))) {
        job.notice(
            "diff: some changes have no interval, since their rows do not say how many samples they add up (merged is \
             NULL). Have the profiler write counts of samples",
        );
    }
    rows.sort_by_cached_key(|row| {
        (row.event, Reverse(row.own_change().map(|(delta, _)| delta.unsigned_abs())), row.symbol)
    });
    Columns::of(&rows)
        .column("event", |row| row.event)
        .column("symbol", |row| row.symbol)
        .column("before", |row| row.costs[0].map(|before| before.own.count))
        .column("after", |row| row.costs[1].map(|after| after.own.count))
        .column("delta", |row| row.own_change().map(|(delta, _)| delta))
        .column("ci_low", |row| row.own_change()?.1.map(|[low, _]| low))
        .column("ci_high", |row| row.own_change()?.1.map(|[_, high]| high))
        .column("total_before", |row| row.total(0))
        .column("total_after", |row| row.total(1))
        .column("total_delta", Match::total_delta)
        .into_batch()
}
