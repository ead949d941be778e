//! A UNION of structs with different fields has them all, NULL where a side lacks one.
//!
//! The query around a UNION must already see the wider struct while it is planned. So each is wrapped in a call that
//! only this file's planner knows.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::core::expr_fn::{get_field, named_struct};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Union, cast, lit, when};
use datafusion::sql::parser::Statement;
use sqlparser::ast::{self, FunctionArg, FunctionArgExpr, Query, SetExpr, SetOperator, TableFactor, VisitorMut};

use super::{build, visit};

/// No unquoted name has a space.
const CALL: &str = "united rows";

pub fn wrap(statement: &mut Statement) {
    let _ = visit(statement, &mut Wrap { recursive: 0 });
}

struct Wrap {
    /// How many enclosing queries have a WITH RECURSIVE, whose UNION must stay in sight.
    recursive: usize,
}

fn is_recursive(query: &Query) -> usize {
    query.with.as_ref().is_some_and(|with| with.recursive).into()
}

impl VisitorMut for Wrap {
    type Break = Infallible;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.recursive += is_recursive(query);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.recursive -= is_recursive(query);
        if self.recursive == 0
            && matches!(*query.body, SetExpr::SetOperation { op: SetOperator::Union, .. })
            && let Ok(mut union) = build::query("SELECT * FROM placeholder")
        {
            std::mem::swap(&mut query.body, &mut union.body);
            if let SetExpr::Select(select) = &mut *query.body {
                let rows = FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::Subquery(union)));
                select.from[0].relation = build::table(vec![ast::Ident::new(CALL)].into(), Some(vec![rows]));
            }
        }
        ControlFlow::Continue(())
    }
}

#[derive(Debug)]
pub struct UnionPlanner;

impl RelationPlanner for UnionPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Table { name, args: Some(call), .. } = &relation
            && name.to_string() == CALL
            && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::Subquery(union)))] = &call.args[..]
        {
            let plan = widen(context.plan(build::derived(union.clone()))?)?.data;
            return Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))));
        }
        Ok(RelationPlanning::Original(Box::new(relation)))
    }
}

fn widen(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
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
    let widest: Vec<DataType> =
        (0..union.schema.fields().len()).filter_map(|column| types(column).reduce(|a, b| united(&a, &b))).collect();
    let is_lacking = |(column, all): (usize, &DataType)| types(column).any(|own| lacks_a_field(&own, all));
    if !below.transformed && !widest.iter().enumerate().any(is_lacking) {
        return Ok(below);
    }
    let mut widened = Vec::new();
    for input in inputs {
        let mut columns = Vec::new();
        for (((qualifier, field), all), first) in input.schema().iter().zip(&widest).zip(union.schema.fields()) {
            columns.push(conformed(Expr::from((qualifier, field)), field.data_type(), all)?.alias(first.name()));
        }
        widened.push(Arc::new(LogicalPlanBuilder::from(input).project(columns)?.build()?));
    }
    Ok(Transformed::yes(LogicalPlan::Union(Union::try_new_with_loose_types(widened)?)))
}

/// Types that do not mix keep the first, for DataFusion to refuse.
fn united(first: &DataType, second: &DataType) -> DataType {
    match (first, second) {
        (DataType::Struct(first), DataType::Struct(second)) => {
            let added = second.iter().filter(|field| first.find(field.name()).is_none());
            let field = |field: &Arc<Field>| {
                let other = second.find(field.name()).map_or(field, |(_, other)| other);
                Field::new(field.name(), united(field.data_type(), other.data_type()), true)
            };
            DataType::Struct(first.iter().chain(added).map(field).collect())
        }
        _ => type_union_coercion(first, second).unwrap_or_else(|| first.clone()),
    }
}

fn lacks_a_field(own: &DataType, all: &DataType) -> bool {
    let (DataType::Struct(own), DataType::Struct(all)) = (own, all) else { return false };
    all.iter()
        .any(|field| own.find(field.name()).is_none_or(|(_, own)| lacks_a_field(own.data_type(), field.data_type())))
}

fn conformed(value: Expr, own: &DataType, all: &DataType) -> Result<Expr> {
    let (DataType::Struct(own_fields), DataType::Struct(fields)) = (own, all) else {
        return Ok(if own == all { value } else { cast(value, all.clone()) });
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
