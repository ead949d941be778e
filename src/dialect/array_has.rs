//! Lets `array_has` look for a signed integer among addresses, and for an unsigned one among register values.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};

pub fn with_mixed_integers(builtin: Arc<ScalarUDF>) -> ScalarUDF {
    ScalarUDF::new_from_impl(ArrayHas { builtin, signature: Signature::user_defined(Volatility::Immutable) })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ArrayHas {
    builtin: Arc<ScalarUDF>,
    signature: Signature,
}

impl ScalarUDFImpl for ArrayHas {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let is_whole = |kind: &DataType| kind.is_integer() || matches!(kind, DataType::Decimal128(_, 0));
        if let [DataType::List(item), wanted] = types
            && item.data_type() != wanted
            && is_whole(item.data_type())
            && is_whole(wanted)
        {
            let exact = DataType::Decimal128(38, 0);
            return Ok(vec![DataType::new_list(exact.clone(), true), exact]);
        }
        let fields: Vec<_> = types.iter().map(|kind| Arc::new(Field::new("", kind.clone(), true))).collect();
        Ok(fields_with_udf(&fields, self.builtin.as_ref())?.iter().map(|field| field.data_type().clone()).collect())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.builtin.invoke_with_args(call)
    }
}
