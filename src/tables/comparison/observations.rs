//! Reads rows of `benchmark`, `counting`, `profile` or a user's own table as values for one operation.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, StringArray, UInt32Array, new_null_array};
use arrow::compute::{cast, concat, concat_batches, take};
use arrow::datatypes::DataType;
use perfql_base::columns::Columns;
use perfql_base::{Result, failure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::compact::{Compacted, Needs};
use super::settings::{SETTING, Settings};

/// A value for one operation, and the row that stands for it.
#[derive(Clone, Copy)]
pub struct Observation {
    pub row: usize,
    pub value: f64,
    pub operations: f64,
}

/// The cost of one operation over all of these, however many each stands for.
pub fn mean_of_operations<'a>(observed: impl IntoIterator<Item = &'a Observation>) -> Option<f64> {
    let add =
        |(total, operations), one: &Observation| (total + one.value * one.operations, operations + one.operations);
    let (total, operations) = observed.into_iter().fold((0.0, 0.0), add);
    (operations > 0.0).then(|| total / operations)
}

/// The rows of one name in one setting, in the order in which they came.
#[derive(Clone)]
pub struct Group {
    pub name: String,
    /// Which function of a suite it is.
    pub symbol: Option<String>,
    pub setting: String,
    /// The number of the call that its rows replay.
    pub call: Option<i64>,
    /// Whether its slow rows are its own doing, so that only the mean is its cost.
    pub is_stateful: bool,
    pub rows: Arc<Vec<usize>>,
}

impl Group {
    /// Says so if any of its runs ended with an exit code other than 0.
    pub fn failure(&self, exit_codes: &Numbers) -> Option<String> {
        let mut codes = self.rows.iter().filter_map(|row| exit_codes.at(*row));
        let code = codes.clone().find(|code| *code != 0.0)?;
        let share = if codes.all(|code| code != 0.0) { "every run" } else { "some runs" };
        Some(format!("{share} of '{}' failed, with exit code {code}", self.name))
    }
}

/// A value for each row.
pub struct Column<A> {
    values: A,
    /// For a column that has a value for each context.
    context_of_row: Option<Arc<Vec<u32>>>,
}

pub type Numbers = Column<Float64Array>;
pub type Texts = Column<StringArray>;

impl<A: Array> Column<A> {
    #[inline]
    fn position(&self, row: usize) -> Option<usize> {
        let position = self.context_of_row.as_ref().map_or(row, |contexts| contexts[row] as usize);
        self.values.is_valid(position).then_some(position)
    }
}

impl Numbers {
    #[inline]
    pub fn at(&self, row: usize) -> Option<f64> {
        Some(self.values.value(self.position(row)?))
    }
}

impl Texts {
    #[inline]
    pub fn at(&self, row: usize) -> Option<&str> {
        Some(self.values.value(self.position(row)?))
    }

    /// Each value that some observations have, once and in order.
    pub fn distinct<'a>(&self, observed: impl IntoIterator<Item = &'a Observation>) -> Vec<Option<&str>> {
        let mut positions = Vec::new();
        for position in observed.into_iter().map(|one| self.position(one.row)) {
            if positions.last() != Some(&position) {
                positions.push(position);
            }
        }
        let mut texts = Vec::from_iter(positions.into_iter().map(|position| Some(self.values.value(position?))));
        texts.sort_unstable();
        texts.dedup();
        texts
    }
}

/// All the rows of the input.
pub struct Observations {
    contexts: RecordBatch,
    context_of_row: Arc<Vec<u32>>,
    figures: FxHashMap<String, Float64Array>,
}

impl Observations {
    /// There must be at least one batch, which may be empty.
    pub fn new(needs: &Needs, mut batches: Vec<Compacted>) -> Result<Self> {
        let schema = batches.first().ok_or_else(|| failure!("there are no batches of rows"))?.contexts.schema();
        let contexts = concat_batches(&schema, batches.iter().map(|batch| &batch.contexts))?;
        let (mut context_of_row, mut earlier_contexts) = (Vec::new(), 0);
        for batch in &mut batches {
            context_of_row.extend(std::mem::take(&mut batch.context_of_row).iter().map(|own| earlier_contexts + own));
            earlier_contexts += batch.contexts.num_rows() as u32;
        }
        let mut figures = FxHashMap::default();
        for (position, path) in needs.figures.iter().enumerate() {
            let parts = Vec::from_iter(batches.iter_mut().filter_map(|batch| batch.figures[position].take()));
            if parts.iter().any(|part| part.null_count() < part.len()) {
                let whole = concat(&Vec::from_iter(parts.iter().map(|part| part as &dyn Array)))?;
                figures.insert(path.clone(), whole.as_primitive().clone());
            }
        }
        Ok(Self { contexts, context_of_row: Arc::new(context_of_row), figures })
    }

    /// A column with a value for each context.
    pub fn of_contexts(&self, path: &str) -> Option<&ArrayRef> {
        self.contexts.column_by_name(path)
    }

    /// The same as a type. All NULL if there is no such column.
    pub fn of_contexts_as(&self, path: &str, kind: &DataType) -> ArrayRef {
        let column = self.of_contexts(path).and_then(|column| cast(column, kind).ok());
        column.unwrap_or_else(|| new_null_array(kind, self.contexts.num_rows()))
    }

    pub fn numbers(&self, path: &str) -> Numbers {
        match self.figures.get(path) {
            Some(values) => Column { values: values.clone(), context_of_row: None },
            None => self.by_context(self.of_contexts_as(path, &DataType::Float64).as_primitive().clone()),
        }
    }

    pub fn texts(&self, path: &str) -> Texts {
        self.by_context(self.of_contexts_as(path, &DataType::Utf8).as_string().clone())
    }

    fn by_context<A>(&self, values: A) -> Column<A> {
        Column { values, context_of_row: Some(Arc::clone(&self.context_of_row)) }
    }

    /// In the order in which each first appears. `split` names a further column that tells names apart.
    pub fn groups(&self, split: &str) -> Result<Vec<Group>> {
        let settings = Settings::of(self)?;
        let (names, symbols, splits) = (self.texts("name"), self.texts("symbol"), self.texts(split));
        let (calls, stateful) = (self.numbers("call"), self.numbers("harness.stateful"));
        let (mut groups, mut positions) = (Vec::<Group>::new(), FxHashMap::default());
        let (mut group_of_context, mut rows_of_group) = (vec![None; self.contexts.num_rows()], Vec::new());
        for (row, &context) in self.context_of_row.iter().enumerate() {
            let position = *group_of_context[context as usize].get_or_insert_with(|| {
                let (name, setting) = (names.at(row).unwrap_or_default(), settings.of_context(context as usize));
                let position =
                    *positions.entry((name, symbols.at(row), setting, splits.at(row))).or_insert(groups.len());
                if position == groups.len() {
                    groups.push(Group {
                        name: name.into(),
                        symbol: symbols.at(row).map(String::from),
                        setting: setting.into(),
                        call: calls.at(row).map(|number| number as i64),
                        is_stateful: false,
                        rows: Arc::default(),
                    });
                }
                groups[position].is_stateful |= stateful.at(row) == Some(1.0);
                position
            });
            rows_of_group.resize_with(groups.len(), Vec::new);
            rows_of_group[position].push(row);
        }
        Ok(groups.into_iter().zip(rows_of_group).map(|(group, rows)| Group { rows: Arc::new(rows), ..group }).collect())
    }

    /// The setting columns of some rows. One that the input lacks is NULL.
    pub fn add_setting<'r, Row>(
        &self,
        mut columns: Columns<'r, Row>,
        rows: impl Iterator<Item = usize>,
    ) -> Result<Columns<'r, Row>> {
        let indices: UInt32Array = rows.map(|row| self.context_of_row[row]).collect();
        for name in SETTING {
            let array = self.of_contexts(name).map(|array| take(array, &indices, None)).transpose()?;
            columns = columns.array(name, array.unwrap_or_else(|| new_null_array(&DataType::Utf8, indices.len())));
        }
        Ok(columns)
    }

    pub fn event(&self, name: &str) -> EventValues {
        EventValues {
            values: self.numbers(name),
            sources: self.texts(&format!("source.{name}")),
            operations: self.numbers("operations"),
            calls: self.numbers("calls"),
            is_part: self.numbers("running"),
            is_elapsed: name == "duration_time",
            is_peak: name == "max_rss",
            measurements: self.texts("measurement_id"),
            runs: self.numbers("run"),
            times: self.numbers("time"),
        }
    }
}

/// Which process a row came from: its measurement, and its run. A row that has neither stands alone.
pub type ProcessKey<'a> = (Option<&'a str>, Option<i64>, usize);

pub struct EventValues {
    values: Numbers,
    pub sources: Texts,
    /// The first of these that a row has is what its value is divided by.
    operations: Numbers,
    calls: Numbers,
    /// 1 for a row of `counting`, where intervals, threads and CPUs are parts of one run.
    is_part: Numbers,
    is_elapsed: bool,
    /// Every part of a run repeats the value of the whole.
    is_peak: bool,
    measurements: Texts,
    runs: Numbers,
    times: Numbers,
}

impl EventValues {
    pub fn process_of(&self, row: usize) -> ProcessKey<'_> {
        let (measurement, run) = (self.measurements.at(row), self.runs.at(row).map(|run| run as i64));
        (measurement, run, if measurement.is_none() && run.is_none() { row } else { 0 })
    }

    /// Those of these rows that have a value. The parts of a run are added up, and time that they share counts once.
    pub fn observe(&self, rows: &[usize]) -> Vec<Observation> {
        let mut observed: Vec<Observation> = Vec::with_capacity(rows.len());
        let (mut wholes, mut intervals) = (FxHashMap::default(), FxHashSet::default());
        for row in rows.iter().copied() {
            let operations = self.operations.at(row).or_else(|| self.calls.at(row)).unwrap_or(1.0);
            let value = self.values.at(row).map(|total| total / operations);
            let Some(value) = value.filter(|value| value.is_finite()) else { continue };
            let is_part = self.is_part.at(row) == Some(1.0);
            let place =
                if is_part { *wholes.entry(self.process_of(row)).or_insert(observed.len()) } else { observed.len() };
            if is_part && self.is_elapsed && !intervals.insert((place, self.times.at(row).map(f64::to_bits))) {
                continue;
            }
            match observed.get_mut(place) {
                Some(whole) if self.is_peak => whole.value = whole.value.max(value),
                Some(whole) => whole.value += value,
                None => observed.push(Observation { row, value, operations }),
            }
        }
        observed
    }
}
