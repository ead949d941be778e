//! An aggregate function from a summary of samples. Its result, like its partial state, is the summary's state: a table in one value.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, Signature, SimpleAggregateUDF, Volatility};
use perfql_samples::summaries::Summary;

pub fn aggregate<S: Summary + Default + 'static>(name: &str) -> AggregateUDF {
    let table = DataType::new_list(S::default().state().data_type().clone(), true);
    let state = vec![Arc::new(Field::new("table", table.clone(), true))];
    let accumulator = Arc::new(|_: AccumulatorArgs| Ok(Box::new(Adapter(S::default())) as _));
    let signature = Signature::variadic_any(Volatility::Immutable);
    SimpleAggregateUDF::new_with_signature(name, signature, table, accumulator, state).into()
}

#[derive(Debug)]
struct Adapter<S>(S);

impl<S: Summary + 'static> Accumulator for Adapter<S> {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        Ok(self.0.add(columns)?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut tables = states[0].as_list::<i32>().iter().flatten();
        Ok(tables.try_for_each(|table| self.0.merge(table.as_struct()))?)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(SingleRowListArrayBuilder::new(self.0.state()).build_list_scalar())
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
