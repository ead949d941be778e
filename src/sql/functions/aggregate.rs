//! An aggregate function from a state that is a list of doubles.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};

/// What an aggregate has seen so far. Partial ones travel between threads and machines as their words.
pub trait State: Clone + Debug + Send + Sync + 'static {
    /// Ends the sentence "NAME takes ...".
    const TAKES: &str;
    fn coerce(types: &[DataType]) -> Option<Vec<DataType>>;
    fn returns() -> DataType;
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()>;
    fn words(&self) -> Vec<f64>;
    fn merge(&mut self, words: &[f64]);
    fn result(&mut self) -> Result<ScalarValue>;
    fn heap_size(&self) -> usize {
        0
    }
}

pub fn aggregate<S: State>(name: &'static str, empty: S) -> AggregateUDF {
    AggregateUDF::new_from_impl(Adapter { name, empty, signature: Signature::user_defined(Volatility::Immutable) })
}

/// The values of a DOUBLE array that are not NULL.
pub fn present(array: &ArrayRef) -> Result<Float64Array> {
    Ok(arrow::compute::filter(array, &arrow::compute::is_not_null(array)?)?.as_primitive::<Float64Type>().clone())
}

#[derive(Debug)]
struct Adapter<S> {
    name: &'static str,
    empty: S,
    signature: Signature,
}

impl<S> PartialEq for Adapter<S> {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl<S> Eq for Adapter<S> {}

impl<S> Hash for Adapter<S> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl<S: State> AggregateUDFImpl for Adapter<S> {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        S::coerce(types).ok_or_else(|| plan_datafusion_err!("{} takes {}", self.name, S::TAKES))
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(S::returns())
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(
            format!("{}[words]", call.name),
            DataType::new_list(DataType::Float64, true),
            true,
        ))])
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if call.is_distinct {
            return plan_err!("{} does not take DISTINCT; select the distinct values in a subquery", self.name);
        }
        Ok(Box::new(Accumulating(self.empty.clone())))
    }
}

#[derive(Debug)]
struct Accumulating<S>(S);

impl<S: State> Accumulator for Accumulating<S> {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.0.add(arguments)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![SingleRowListArrayBuilder::new(Arc::new(Float64Array::from(self.0.words()))).build_list_scalar()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0]
            .as_list::<i32>()
            .iter()
            .flatten()
            .for_each(|words| self.0.merge(words.as_primitive::<Float64Type>().values()));
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.0.result()
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.0.heap_size()
    }
}
