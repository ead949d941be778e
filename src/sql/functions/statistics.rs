//! The percentiles, `geomean` and `z_test`.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, exec_err};
use perfql_base::columns::{Cell, Columns};
use perfql_udf::difference::z_test;
use perfql_udf::moments::Series;
use perfql_udf::robust::quantile;

use super::aggregate::{State, aggregate, for_each_value};
use super::scalar::doubles;
use crate::declaration::{Function, Implementation};

pub const DEFAULT_ALPHA: f64 = 0.05;

macro_rules! percentile {
    ($declaration:ident, $percent:literal) => {
        pub static $declaration: Function = Function {
            usage: concat!("p", $percent, "(value)"),
            description: concat!("The exact ", $percent, "th percentile, interpolated between the two nearest values."),
            example: concat!("SELECT p", $percent, "(value) FROM generate_series(0, 100)"),
            implementation: Implementation::Aggregate(|name| {
                aggregate(name, Percentile { fraction: f64::from($percent) / 100.0, values: Vec::new() })
            }),
        };
    };
}

percentile!(P10, 10);
percentile!(P50, 50);
percentile!(P90, 90);
percentile!(P99, 99);

pub static GEOMEAN: Function = Function {
    usage: "geomean(value)",
    description: "The geometric mean. It is NULL if any value is zero or negative.",
    example: "SELECT geomean(value) FROM generate_series(1, 10)",
    implementation: Implementation::Aggregate(|name| aggregate(name, GeometricMean::default())),
};

pub static Z_TEST: Function = Function {
    usage: "z_test(value, is_candidate [, alpha])",
    description: "Two-sided z-tests on the mean and on the geometric mean, as a struct of `change`, `ci_low`, `ci_high`, \
                  `p_mean`, `p_gmean`, `p_value` and `significant`. For measurements, use `compare`.",
    example: "SELECT z_test(value, value > 5).p_value FROM generate_series(1, 10)",
    implementation: Implementation::Aggregate(|name| aggregate(name, ZTest::default())),
};

#[derive(Clone, Debug)]
struct Percentile {
    fraction: f64,
    values: Vec<f64>,
}

impl State for Percentile {
    const TAKES: &str = "a number";

    fn coerce(types: &[DataType]) -> Option<Vec<DataType>> {
        doubles(types, 1)
    }

    fn add(states: &mut [Self], group_of: impl Fn(usize) -> usize, arguments: &[ArrayRef]) -> Result<()> {
        for_each_value(&arguments[0], |row, value| {
            // NaN and the infinities are no measurements.
            if value.is_finite() {
                states[group_of(row)].values.push(value);
            }
        });
        Ok(())
    }

    fn write_words(&self, words: &mut Vec<f64>) {
        words.extend_from_slice(&self.values);
    }

    fn merge(&mut self, words: &[f64]) {
        self.values.extend_from_slice(words);
    }

    fn results(states: &mut [Self]) -> ArrayRef {
        Cell::array(states.iter_mut().map(|state| quantile(&mut state.values, state.fraction)).collect())
    }

    fn heap_size(&self) -> usize {
        self.values.capacity() * size_of::<f64>()
    }
}

#[derive(Clone, Debug, Default)]
struct GeometricMean(Series);

impl State for GeometricMean {
    const TAKES: &str = "a number";

    fn coerce(types: &[DataType]) -> Option<Vec<DataType>> {
        doubles(types, 1)
    }

    fn add(states: &mut [Self], group_of: impl Fn(usize) -> usize, arguments: &[ArrayRef]) -> Result<()> {
        for_each_value(&arguments[0], |row, value| states[group_of(row)].0.extend(&[value]));
        Ok(())
    }

    fn write_words(&self, words: &mut Vec<f64>) {
        words.extend(self.0.to_words());
    }

    fn merge(&mut self, words: &[f64]) {
        words.as_chunks().0.iter().for_each(|words| self.0.merge(Series::from_words(*words)));
    }

    fn results(states: &mut [Self]) -> ArrayRef {
        Cell::array(states.iter().map(|state| state.0.geometric_mean()).collect())
    }
}

#[derive(Clone, Debug, Default)]
struct ZTest {
    /// The baseline, then the candidate.
    sides: [Series; 2],
    alpha: Option<f64>,
}

impl State for ZTest {
    const TAKES: &str = "a number, a condition that is true for the candidate's rows, and optionally alpha";

    fn coerce(types: &[DataType]) -> Option<Vec<DataType>> {
        let [value, DataType::Boolean | DataType::Null, alpha @ ..] = types else { return None };
        Some(
            [doubles(std::slice::from_ref(value), 1)?, vec![DataType::Boolean], doubles(alpha, alpha.len().min(1))?]
                .concat(),
        )
    }

    fn add(states: &mut [Self], group_of: impl Fn(usize) -> usize, arguments: &[ArrayRef]) -> Result<()> {
        let is_candidate = arguments[1].as_boolean();
        let alphas = arguments.get(2).map(|alphas| alphas.as_primitive::<Float64Type>());
        if let Some(alpha) = alphas.into_iter().flatten().flatten().find(|alpha| !(*alpha > 0.0 && *alpha < 1.0)) {
            return exec_err!("z_test: alpha must be between 0 and 1, not {alpha}");
        }
        for_each_value(&arguments[0], |row, value| {
            let state = &mut states[group_of(row)];
            if is_candidate.is_valid(row) {
                state.sides[usize::from(is_candidate.value(row))].extend(&[value]);
            }
            state.alpha = state.alpha.or(alphas.filter(|alphas| alphas.is_valid(row)).map(|alphas| alphas.value(row)));
        });
        Ok(())
    }

    fn write_words(&self, words: &mut Vec<f64>) {
        words.extend(self.sides.iter().flat_map(|side| side.to_words()).chain(self.alpha));
    }

    fn merge(&mut self, words: &[f64]) {
        let (sides, alpha) = words.as_chunks();
        self.sides.iter_mut().zip(sides).for_each(|(side, words)| side.merge(Series::from_words(*words)));
        self.alpha = self.alpha.or(alpha.first().copied());
    }

    fn results(states: &mut [Self]) -> ArrayRef {
        let test = |Self { sides: [baseline, candidate], alpha }: &Self| {
            let alpha = alpha.unwrap_or(DEFAULT_ALPHA);
            (z_test(baseline, candidate, alpha), alpha)
        };
        Columns::of(&states.iter().map(test).collect::<Vec<_>>())
            .column("change", |(test, _)| test.change)
            .column("ci_low", |(test, _)| test.interval.map(|(low, _)| low))
            .column("ci_high", |(test, _)| test.interval.map(|(_, high)| high))
            .column("p_mean", |(test, _)| test.p_mean)
            .column("p_gmean", |(test, _)| test.p_gmean)
            .column("p_value", |(test, _)| test.p_value())
            .column("significant", |(test, alpha)| test.p_value().map(|p_value| p_value < *alpha))
            .into_struct()
    }
}
