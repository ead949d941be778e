//! A scalar function from two plain functions.

use std::hash::{Hash, Hasher};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};

#[derive(Debug)]
pub struct Scalar {
    pub name: &'static str,
    /// Ends the sentence "NAME takes ...".
    pub takes: &'static str,
    /// The types to cast the arguments to, or `None` if they do not fit.
    pub coerce: fn(&[DataType]) -> Option<Vec<DataType>>,
    pub returns: DataType,
    pub evaluate: fn(&[ArrayRef]) -> Result<ArrayRef>,
}

impl Scalar {
    pub fn build(self) -> ScalarUDF {
        self.build_as(Volatility::Immutable)
    }

    pub fn build_as(self, volatility: Volatility) -> ScalarUDF {
        ScalarUDF::new_from_impl(Adapter { scalar: self, signature: Signature::user_defined(volatility) })
    }
}

/// A `coerce` for `count` numbers, taken as DOUBLE.
pub fn doubles(types: &[DataType], count: usize) -> Option<Vec<DataType>> {
    let fits = types.len() == count && types.iter().all(|kind| kind.is_numeric() || kind.is_null());
    fits.then(|| vec![DataType::Float64; count])
}

#[derive(Debug)]
struct Adapter {
    scalar: Scalar,
    signature: Signature,
}

impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.scalar.name == other.scalar.name
    }
}

impl Eq for Adapter {}

impl Hash for Adapter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.scalar.name.hash(state);
    }
}

impl ScalarUDFImpl for Adapter {
    fn name(&self) -> &str {
        self.scalar.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        (self.scalar.coerce)(types)
            .ok_or_else(|| plan_datafusion_err!("{} takes {}", self.scalar.name, self.scalar.takes))
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.scalar.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays =
            call.args.into_iter().map(|value| value.into_array(call.number_rows)).collect::<Result<Vec<_>>>()?;
        (self.scalar.evaluate)(&arrays).map(ColumnarValue::Array)
    }
}
