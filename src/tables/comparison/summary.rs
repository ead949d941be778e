//! `summary`.

use arrow::array::RecordBatch;
use perfql_base::columns::Columns;
use perfql_base::units::Unit;
use perfql_base::{Job, Result};
use perfql_udf::robust::{mean, median, quantile};

use super::events::Event;
use super::observations::{Group, Observations, mean_of_operations};

const QUANTILES: [(&str, f64); 6] =
    [("min", 0.0), ("p10", 0.1), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];

struct Row<'a> {
    group: &'a Group,
    event: &'a Event,
    source: Option<&'a str>,
    operations: Option<f64>,
    count: usize,
    quantiles: [Option<f64>; 6],
    mean: Option<f64>,
    cost: Option<f64>,
    total_operations: f64,
    in_place: Option<f64>,
}

/// One row for each series, event and source. With no rows, it gives the schema.
pub fn summarize(observations: &Observations, events: &[Event], job: &Job) -> Result<RecordBatch> {
    let (groups, inputs) = (observations.groups("inputs")?, observations.texts("inputs"));
    let values: Vec<_> = events.iter().map(|event| observations.event(&event.column)).collect();
    let in_place: Vec<_> =
        events.iter().map(|event| observations.numbers(&format!("in_place.{}", event.column))).collect();
    let mut rows = Vec::new();
    let exit_codes = observations.numbers("exit_code");
    for group in &groups {
        if let Some(failure) = group.failure(&exit_codes) {
            job.notice(format!("{failure}. To leave failed runs out, select the rows WHERE exit_code = 0"));
        }
        for ((event, values), in_place) in events.iter().zip(&values).zip(&in_place) {
            let observed = values.observe(&group.rows);
            let mut sources = values.sources.distinct(&observed);
            // An event that was never counted keeps its row, of NULLs.
            sources.resize(sources.len().max(1), None);
            let is_one_source = sources.len() == 1;
            for source in sources {
                let own = || observed.iter().filter(|one| is_one_source || values.sources.at(one.row) == source);
                let (mut each, mut operations): (Vec<f64>, Vec<f64>) =
                    own().map(|one| (one.value, one.operations)).unzip();
                let mean = if group.is_stateful { mean_of_operations(own()) } else { mean(&each) };
                rows.push(Row {
                    group,
                    event,
                    source,
                    operations: median(&mut operations),
                    count: each.len(),
                    mean,
                    cost: if group.is_stateful { mean } else { median(&mut each) },
                    total_operations: operations.iter().sum(),
                    in_place: median(&mut own().filter_map(|one| in_place.at(one.row)).collect::<Vec<_>>()),
                    quantiles: QUANTILES.map(|(_, fraction)| quantile(&mut each, fraction)),
                });
            }
        }
    }
    let columns = observations
        .add_setting(
            Columns::of(&rows).column("name", |row| row.group.name.as_str()),
            rows.iter().map(|row| row.group.rows[0]),
        )?
        .column("event", |row| row.event.column.as_str())
        .column("unit", |row| row.event.unit.and_then(Unit::name))
        .column("source", |row| row.source)
        .column("operations", |row| row.operations.map(|operations| operations.round() as i64))
        .column("n", |row| row.count as i64);
    let columns = QUANTILES
        .iter()
        .enumerate()
        .fold(columns, |columns, (at, (name, _))| columns.column(name, |row| row.quantiles[at]));
    let columns = columns
        .column("mean", |row| row.mean)
        .column("cost", |row| row.cost)
        .column("in_place", |row| row.in_place)
        .column("total_operations", |row| row.total_operations.round() as i64)
        .column("call", |row| row.group.call)
        .column("inputs", |row| inputs.at(row.group.rows[0]));
    match observations.of_contexts("symbol") {
        Some(_) => columns.column("symbol", |row| row.group.symbol.as_deref()).into_batch(),
        None => columns.into_batch(),
    }
}
