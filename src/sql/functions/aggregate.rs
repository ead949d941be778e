//! An aggregate function from a state that is a list of doubles.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use perfql_base::columns::list_array;

/// What an aggregate has seen so far. Partial ones travel between threads and machines as their words.
pub trait State: Clone + Debug + Send + Sync + 'static {
    /// Ends the sentence "NAME takes ...".
    const TAKES: &str;
    fn coerce(types: &[DataType]) -> Option<Vec<DataType>>;
    /// Adds each row to the state at the position that `group_of` gives for it.
    fn add(states: &mut [Self], group_of: impl Fn(usize) -> usize, arguments: &[ArrayRef]) -> Result<()>;
    fn write_words(&self, words: &mut Vec<f64>);
    fn merge(&mut self, words: &[f64]);
    fn results(states: &mut [Self]) -> ArrayRef;
    fn heap_size(&self) -> usize {
        0
    }
}

pub fn aggregate<S: State>(name: &'static str, empty: S) -> AggregateUDF {
    AggregateUDF::new_from_impl(Adapter { name, empty, signature: Signature::user_defined(Volatility::Immutable) })
}

/// Visits the rows of a DOUBLE array that are not NULL.
#[inline(always)]
pub fn for_each_value(array: &ArrayRef, mut visit: impl FnMut(usize, f64)) {
    let values = &array.as_primitive::<Float64Type>().values()[..];
    match array.nulls() {
        Some(nulls) => nulls.valid_indices().for_each(|row| visit(row, values[row])),
        None => (0..values.len()).for_each(|row| visit(row, values[row])),
    }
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
        Ok(S::results(&mut []).data_type().clone())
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
        Ok(Box::new(Single([self.empty.clone()])))
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Grouped { empty: self.empty.clone(), states: Vec::new() }))
    }
}

/// A list of words for each state.
fn exported<S: State>(states: &[S]) -> ArrayRef {
    let (mut words, mut lengths) = (Vec::new(), Vec::with_capacity(states.len()));
    for state in states {
        let start = words.len();
        state.write_words(&mut words);
        lengths.push(Some(words.len() - start));
    }
    list_array(&lengths, Arc::new(Float64Array::from(words)))
}

fn merge_exported<S: State>(states: &mut [S], group_of: impl Fn(usize) -> usize, lists: &ArrayRef) {
    let lists = lists.as_list::<i32>();
    let words = lists.values().as_primitive::<Float64Type>().values();
    for (row, ends) in lists.value_offsets().windows(2).enumerate().filter(|(row, _)| lists.is_valid(*row)) {
        states[group_of(row)].merge(&words[ends[0] as usize..ends[1] as usize]);
    }
}

#[derive(Debug)]
struct Single<S>([S; 1]);

impl<S: State> Accumulator for Single<S> {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        S::add(&mut self.0, |_| 0, arguments)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::try_from_array(&exported(&self.0), 0)?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        merge_exported(&mut self.0, |_| 0, &states[0]);
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&S::results(&mut self.0), 0)
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.0[0].heap_size()
    }
}

struct Grouped<S> {
    empty: S,
    states: Vec<S>,
}

/// The arguments with NULL for the first, which every aggregate skips, in the rows that its FILTER drops.
fn filtered(arguments: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
    let mut arguments = arguments.to_vec();
    if let Some(filter) = filter {
        let is_dropped = filter.iter().map(|is_kept| Some(is_kept != Some(true))).collect();
        arguments[0] = nullif(&arguments[0], &is_dropped)?;
    }
    Ok(arguments)
}

impl<S: State> GroupsAccumulator for Grouped<S> {
    fn update_batch(
        &mut self,
        arguments: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.states.resize(group_count, self.empty.clone());
        S::add(&mut self.states, |row| groups[row], &filtered(arguments, filter)?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        self.states.resize(group_count, self.empty.clone());
        merge_exported(&mut self.states, |row| groups[row], &states[0]);
        Ok(())
    }

    fn convert_to_state(&self, arguments: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut states = vec![self.empty.clone(); arguments[0].len()];
        S::add(&mut states, |row| row, &filtered(arguments, filter)?)?;
        Ok(vec![exported(&states)])
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![exported(&groups.take_needed(&mut self.states))])
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        Ok(S::results(&mut groups.take_needed(&mut self.states)))
    }

    fn size(&self) -> usize {
        self.states.capacity() * size_of::<S>() + self.states.iter().map(S::heap_size).sum::<usize>()
    }
}
