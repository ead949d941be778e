//! Refuses a plan that would drop a struct's field, as DataFusion 55 does to make the items of a list or a map alike.

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;

/// It runs after type coercion, where every such loss has become a cast.
#[derive(Debug)]
pub struct KeepStructFields;

impl AnalyzerRule for KeepStructFields {
    fn name(&self) -> &str {
        "keep_struct_fields"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(|expr| check(expr, node))))?;
        Ok(plan)
    }
}

fn check(expr: &Expr, node: &LogicalPlan) -> Result<TreeNodeRecursion> {
    if let Expr::Cast(cast) = expr
        && cast.field.data_type().is_nested()
    {
        let schema: DFSchema = merge_schema(&node.inputs());
        if let Some(field) = cast.expr.get_type(&schema).ok().and_then(|from| lost_field(&from, cast.field.data_type()))
        {
            return plan_err!(
                "these structs have different fields, and combining them would drop '{field}'. Select the fields \
                 that you need by name"
            );
        }
    }
    Ok(TreeNodeRecursion::Continue)
}

fn lost_field(from: &DataType, to: &DataType) -> Option<String> {
    use DataType::{FixedSizeList, LargeList, List, Map, Struct};
    match (from, to) {
        (Struct(from), Struct(to)) => from.iter().find_map(|field| match to.find(field.name()) {
            Some((_, kept)) => lost_field(field.data_type(), kept.data_type()),
            None => Some(field.name().clone()),
        }),
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to) | LargeList(to) | FixedSizeList(to, _)) => {
            lost_field(from.data_type(), to.data_type())
        }
        // A map's entries are a struct of its key and its value, whose own names do not matter.
        (Map(from, _), Map(to, _)) => match (from.data_type(), to.data_type()) {
            (Struct(from), Struct(to)) => {
                from.iter().zip(to).find_map(|(from, to)| lost_field(from.data_type(), to.data_type()))
            }
            _ => None,
        },
        _ => None,
    }
}
