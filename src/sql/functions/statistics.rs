//! The percentiles, `geomean` and `z_test`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{filter, not};
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, exec_err};
use perfql_base::columns::Columns;
use perfql_udf::difference::{Difference, z_test};
use perfql_udf::moments::Series;
use perfql_udf::robust::{finite, quantile};

use super::aggregate::{State, aggregate, present};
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

    fn returns() -> DataType {
        DataType::Float64
    }

    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.merge(&finite(present(&arguments[0])?.values()));
        Ok(())
    }

    fn words(&self) -> Vec<f64> {
        self.values.clone()
    }

    fn merge(&mut self, words: &[f64]) {
        self.values.extend_from_slice(words);
    }

    fn result(&mut self) -> Result<ScalarValue> {
        Ok(quantile(&mut self.values, self.fraction).into())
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

    fn returns() -> DataType {
        DataType::Float64
    }

    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.0.extend(present(&arguments[0])?.values());
        Ok(())
    }

    fn words(&self) -> Vec<f64> {
        self.0.to_words().into()
    }

    fn merge(&mut self, words: &[f64]) {
        words.as_chunks().0.iter().for_each(|words| self.0.merge(Series::from_words(*words)));
    }

    fn result(&mut self) -> Result<ScalarValue> {
        Ok(self.0.geometric_mean().into())
    }
}

#[derive(Clone, Debug, Default)]
struct ZTest {
    /// The baseline, then the candidate.
    sides: [Series; 2],
    alpha: Option<f64>,
}

fn as_struct(difference: Difference, alpha: f64) -> ArrayRef {
    Columns::of(&[difference])
        .column("change", |test| test.change)
        .column("ci_low", |test| test.interval.map(|(low, _)| low))
        .column("ci_high", |test| test.interval.map(|(_, high)| high))
        .column("p_mean", |test| test.p_mean)
        .column("p_gmean", |test| test.p_gmean)
        .column("p_value", Difference::p_value)
        .column("significant", |test| test.p_value().map(|p_value| p_value < alpha))
        .into_struct()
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

    fn returns() -> DataType {
        as_struct(Difference::default(), DEFAULT_ALPHA).data_type().clone()
    }

    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let is_candidate = arguments[1].as_boolean();
        for (side, rows) in self.sides.iter_mut().zip([&not(is_candidate)?, is_candidate]) {
            side.extend(present(&filter(&arguments[0], rows)?)?.values());
        }
        match arguments.get(2).map(present).transpose()?.and_then(|alphas| alphas.values().first().copied()) {
            Some(alpha) if alpha > 0.0 && alpha < 1.0 => self.alpha = Some(alpha),
            Some(alpha) => return exec_err!("z_test: alpha must be between 0 and 1, not {alpha}"),
            None => {}
        }
        Ok(())
    }

    fn words(&self) -> Vec<f64> {
        self.sides.iter().flat_map(|side| side.to_words()).chain(self.alpha).collect()
    }

    fn merge(&mut self, words: &[f64]) {
        let (sides, alpha) = words.as_chunks();
        self.sides.iter_mut().zip(sides).for_each(|(side, words)| side.merge(Series::from_words(*words)));
        self.alpha = self.alpha.or(alpha.first().copied());
    }

    fn result(&mut self) -> Result<ScalarValue> {
        let alpha = self.alpha.unwrap_or(DEFAULT_ALPHA);
        Ok(ScalarValue::Struct(Arc::new(
            as_struct(z_test(&self.sides[0], &self.sides[1], alpha), alpha).as_struct().clone(),
        )))
    }
}
