//! CSV as `--format csv` writes it: structs as dotted columns, lists as JSON, and no cell that is a formula.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::writer::{EncoderOptions, make_encoder};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlanBuilder, Volatility, create_udf};
use perfql_pictures::flat_columns;

const OPTION: &str = "format.guard_formulas";

/// Puts an apostrophe before text that a spreadsheet would run. It is for text cells only, never for numbers.
pub fn guard_formula(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}").into() } else { text.into() }
}

/// Each value as JSON text.
pub fn json_texts(column: &ArrayRef) -> Result<ArrayRef, arrow::error::ArrowError> {
    let field = Arc::new(Field::new("", column.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(&field, column, &options)?;
    let text = |row| {
        let mut bytes = Vec::new();
        (!encoder.is_null(row)).then(|| encoder.encode(row, &mut bytes))?;
        String::from_utf8(bytes).ok()
    };
    Ok(Arc::new((0..column.len()).map(text).collect::<StringArray>()))
}

pub fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string(),
    }
}

fn cells(column: ArrayRef, is_guarded: bool) -> Result<ArrayRef> {
    Ok(match column.data_type() {
        kind if is_guarded && is_text(kind) => {
            let texts = cast(&column, &DataType::Utf8View)?;
            Arc::new(texts.as_string_view().iter().map(|text| text.map(guard_formula)).collect::<StringArray>())
        }
        kind if kind.is_nested() => json_texts(&column)?,
        _ => column,
    })
}

pub fn flatten_and_guard(copy: &mut CopyTo) -> Result<()> {
    let is_guarded = match copy.options.remove(OPTION).map(|value| value.to_lowercase()).as_deref() {
        None | Some("true") => true,
        Some("false") => false,
        Some(other) => return plan_err!("guard_formulas is true or false, not '{other}'"),
    };
    let mut columns = Vec::new();
    for (qualifier, field) in copy.input.schema().iter() {
        let whole = Expr::from((qualifier, field));
        if copy.partition_by.contains(field.name()) {
            columns.push(whole);
            continue;
        }
        let no_rows = RecordBatch::new_empty(Arc::new(Schema::new([Arc::clone(field)])));
        for (index, (name, empty)) in flat_columns(&no_rows)?.into_iter().enumerate() {
            let flat_cells = move |arguments: &[ColumnarValue]| {
                let batch = RecordBatch::try_from_iter([("", ColumnarValue::values_to_arrays(arguments)?.remove(0))])?;
                cells(flat_columns(&batch)?.swap_remove(index).1, is_guarded).map(ColumnarValue::Array)
            };
            let (from, to) = (field.data_type().clone(), cells(empty, is_guarded)?.data_type().clone());
            let is_changed = from.is_nested() || is_guarded && is_text(&from);
            let function =
                create_udf(&format!("csv_cells_{index}"), vec![from], to, Volatility::Immutable, Arc::new(flat_cells));
            let column = if is_changed { function.call(vec![whole.clone()]) } else { whole.clone() };
            columns.push(column.alias_qualified(
                qualifier.cloned(),
                if is_guarded { guard_formula(&name) } else { name.as_str().into() },
            ));
        }
    }
    copy.input = Arc::new(LogicalPlanBuilder::from(Arc::clone(&copy.input)).project(columns)?.build()?);
    Ok(())
}
