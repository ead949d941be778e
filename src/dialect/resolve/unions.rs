//! A UNION of structs with different fields has them all, NULL where a side lacks one.
//!
//! DataFusion 55 keeps the first side's fields. It also shows the first side's types to the query around the UNION,
//! and looks for the first side's names in one that ends in a LIMIT.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::functions::core::expr_fn::{get_field, named_struct};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Union, cast, lit, when};

pub fn widen(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(plan, LogicalPlan::Union(_) | LogicalPlan::Distinct(_)) {
        return Ok(Transformed::no(plan));
    }
    let below = plan.map_children(widen)?;
    let LogicalPlan::Union(union) = &below.data else { return Ok(below) };
    // Under BY NAME, each side's projection claims to have the types of the first.
    let truthful = |input: &Arc<LogicalPlan>| match LogicalPlan::clone(input) {
        projection @ LogicalPlan::Projection(_) => projection.recompute_schema(),
        other => Ok(other),
    };
    let inputs = union.inputs.iter().map(truthful).collect::<Result<Vec<_>>>()?;
    let types = |column: usize| inputs.iter().map(move |input| input.schema().field(column).data_type().clone());
    let widest = |column| types(column).try_fold(DataType::Null, |all, own| united(&all, &own));
    let widest = (0..union.schema.fields().len()).map(widest).collect::<Result<Vec<_>>>()?;
    let differs = |(column, all): (usize, &DataType)| types(column).any(|own| own != *all);
    let names: Vec<&String> = union.schema.fields().iter().map(|field| field.name()).collect();
    let keeps_other_names = |input: &LogicalPlan| {
        !matches!(input, LogicalPlan::Projection(_))
            && !input.schema().fields().iter().map(|field| field.name()).eq(names.iter().copied())
    };
    if !below.transformed && !widest.iter().enumerate().any(differs) && !inputs.iter().any(keeps_other_names) {
        return Ok(below);
    }
    let mut widened = Vec::new();
    for input in inputs {
        let mut columns = Vec::new();
        for (((qualifier, field), all), name) in input.schema().iter().zip(&widest).zip(&names) {
            columns.push(conformed(Expr::from((qualifier, field)), field.data_type(), all)?.alias(*name));
        }
        widened.push(Arc::new(LogicalPlanBuilder::from(input).project(columns)?.build()?));
    }
    Ok(Transformed::yes(LogicalPlan::Union(Union::try_new_with_loose_types(widened)?)))
}

fn united(first: &DataType, second: &DataType) -> Result<DataType> {
    Ok(match (first, second) {
        (DataType::Null, only) | (only, DataType::Null) => only.clone(),
        _ if first == second => first.clone(),
        (DataType::Struct(first), DataType::Struct(second)) => {
            let added = second.iter().filter(|field| first.find(field.name()).is_none());
            let field = |field: &Arc<Field>| {
                let other = second.find(field.name()).map_or(field, |(_, other)| other);
                Ok(Field::new(field.name(), united(field.data_type(), other.data_type())?, true))
            };
            DataType::Struct(first.iter().chain(added).map(field).collect::<Result<_>>()?)
        }
        _ => type_union_coercion(first, second).ok_or_else(|| {
            plan_datafusion_err!(
                "a column of the UNION is {first} on one side and {second} on another; cast one of them"
            )
        })?,
    })
}

fn conformed(value: Expr, own: &DataType, all: &DataType) -> Result<Expr> {
    if own == all {
        return Ok(value);
    }
    let (DataType::Struct(own_fields), DataType::Struct(fields)) = (own, all) else {
        return Ok(cast(value, all.clone()));
    };
    let mut arguments = Vec::new();
    for field in fields {
        arguments.push(lit(field.name()));
        arguments.push(match own_fields.find(field.name()) {
            Some((_, own)) => conformed(get_field(value.clone(), field.name()), own.data_type(), field.data_type())?,
            None => lit(ScalarValue::try_new_null(field.data_type())?),
        });
    }
    when(value.is_not_null(), named_struct(arguments)).end()
}
