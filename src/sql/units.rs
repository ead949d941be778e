//! Follows the units that sources declare through a plan. A name proves nothing: `x / 1e6 AS x` is common.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{DdlStatement, Distinct, Expr, LogicalPlan, Operator, TableScan, lit};
use perfql_base::units::{Unit, Units};

use crate::registry;

/// Functions whose result has the unit of their first argument.
#[rustfmt::skip]
const KEEP_UNIT: [&str; 16] = [
    "stddev", "p10", "p50", "p90", "p99", "min", "max", "avg", "median", "sum", "geomean", "percentile_cont",
    "first_value", "last_value", "round", "abs",
];
/// Dividing by these gives the cost of one operation, in the same unit.
const DENOMINATORS: [&str; 2] = ["operations", "calls"];

/// The units within one column, by what follows its name: nothing for itself, and `.field` for a field.
type Traced = BTreeMap<String, Unit>;

/// The units of the tables that results were stored in, by the tables' names.
#[derive(Default)]
pub struct StoredUnits(pub HashMap<String, Units>);

impl StoredUnits {
    /// The units of a statement's result. It also notes what the statement does to tables.
    pub fn follow(&mut self, plan: &LogicalPlan) -> Units {
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) if !table.if_not_exists => {
                drop(self.0.insert(table.name.table().into(), self.of(&table.input)))
            }
            LogicalPlan::Ddl(DdlStatement::DropTable(table)) => drop(self.0.remove(table.name.table())),
            LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) => drop(self.0.remove(table.name.table())),
            LogicalPlan::Dml(change) => drop(self.0.remove(change.table_name.table())),
            _ => {}
        }
        self.of(plan)
    }

    pub fn of(&self, plan: &LogicalPlan) -> Units {
        let (fields, traced) = (plan.schema().fields(), self.trace(plan));
        let mut units = Units::new();
        for (field, own) in fields.iter().zip(&traced) {
            // Two columns of one name may differ, and then the name has no unit.
            let mut namesakes = fields.iter().zip(&traced).filter(|(other, _)| other.name() == field.name());
            if namesakes.all(|(_, other)| other == own) {
                units.extend(own.iter().map(|(path, unit)| (format!("{}{path}", field.name()), *unit)));
            }
        }
        units
    }

    /// One for each column of the plan.
    fn trace(&self, plan: &LogicalPlan) -> Vec<Traced> {
        let over = |input: &LogicalPlan, exprs: &mut dyn Iterator<Item = &Expr>| -> Vec<Traced> {
            let columns = self.trace(input);
            exprs.map(|expr| of_expr(expr, input.schema(), &columns)).collect()
        };
        let columns = match plan {
            LogicalPlan::TableScan(scan) => self.declared(scan),
            LogicalPlan::Projection(select) => over(&select.input, &mut select.expr.iter()),
            LogicalPlan::Aggregate(group) => over(&group.input, &mut group.group_expr.iter().chain(&group.aggr_expr)),
            LogicalPlan::Window(window) => {
                [self.trace(&window.input), vec![Traced::new(); window.window_expr.len()]].concat()
            }
            LogicalPlan::Join(join) => [self.trace(&join.left), self.trace(&join.right)].concat(),
            LogicalPlan::Union(union) => {
                let all = union.inputs.iter().filter(|input| !has_no_rows(input)).map(|input| self.trace(input));
                all.reduce(|a, b| a.iter().zip(&b).map(|(a, b)| in_common(a, b)).collect()).unwrap_or_default()
            }
            LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Distinct(Distinct::All(_)) => self.trace(plan.inputs()[0]),
            _ => Vec::new(),
        };
        let width = plan.schema().fields().len();
        if columns.len() == width { columns } else { vec![Traced::new(); width] }
    }

    fn declared(&self, scan: &TableScan) -> Vec<Traced> {
        let table = scan.table_name.table();
        let source = table.split_once('#').and_then(|(function, _)| registry::source(function));
        let unit_of = |column: &str| match source {
            Some(source) => (source.units)(column),
            None => self.0.get(table)?.get(column).copied(),
        };
        let trace = |column: &Field| {
            let mut paths = Vec::new();
            add_numbers(String::new(), column.data_type(), &mut paths);
            paths
                .into_iter()
                .filter_map(|path| Some((path.clone(), unit_of(&format!("{}{path}", column.name()))?)))
                .collect()
        };
        scan.projected_schema.fields().iter().map(|column| trace(column)).collect()
    }
}

/// Whether it says `WHERE false`, as does a query that only supplies columns to a union.
fn has_no_rows(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(select) => has_no_rows(&select.input),
        LogicalPlan::Filter(filter) => filter.predicate == lit(false),
        _ => false,
    }
}

fn add_numbers(path: String, data_type: &DataType, paths: &mut Vec<String>) {
    if let DataType::Struct(fields) = data_type {
        for field in fields {
            add_numbers(format!("{path}.{}", field.name()), field.data_type(), paths);
        }
    } else if data_type.is_numeric() {
        paths.push(path);
    }
}

fn in_common(first: &Traced, second: &Traced) -> Traced {
    first
        .iter()
        .filter(|(path, unit)| second.get(*path) == Some(unit))
        .map(|(path, unit)| (path.clone(), *unit))
        .collect()
}

fn only(unit: Unit) -> Traced {
    Traced::from([(String::new(), unit)])
}

fn of_expr(expr: &Expr, schema: &DFSchema, columns: &[Traced]) -> Traced {
    let of = |expr: &Expr| of_expr(expr, schema, columns);
    // What the query has multiplied or divided is known to have lost the unit that it had.
    let scaled = || {
        let had_unit = |column: &&datafusion::common::Column| {
            let is_traced = schema.maybe_index_of_column(column).is_some_and(|at| !columns[at].is_empty());
            is_traced || Unit::of_known_event(&column.name).is_some()
        };
        if expr.column_refs().iter().any(had_unit) { only(Unit::Plain) } else { Traced::new() }
    };
    match expr {
        Expr::Column(column) => schema.maybe_index_of_column(column).map(|at| columns[at].clone()).unwrap_or_default(),
        Expr::Alias(alias) => of(&alias.expr),
        Expr::AggregateFunction(call) if KEEP_UNIT.contains(&call.func.name()) => {
            call.params.args.first().map(of).unwrap_or_default()
        }
        Expr::BinaryExpr(sum) if matches!(sum.op, Operator::Plus | Operator::Minus) => {
            let common = in_common(&of(&sum.left), &of(&sum.right));
            match common.get("") {
                Some(Unit::Instant) => only(Unit::Nanoseconds),
                Some(Unit::Address) => only(Unit::Plain),
                _ => common,
            }
        }
        Expr::BinaryExpr(product) if product.op == Operator::Multiply => scaled(),
        Expr::ScalarFunction(call) => match (call.name(), call.args.as_slice()) {
            (name, [value, ..]) if KEEP_UNIT.contains(&name) => of(value),
            ("divide", [value, Expr::Column(by)]) if DENOMINATORS.contains(&by.name.as_str()) => of(value),
            ("divide" | "integer_divide" | "floor_divide" | "ceil_divide" | "trunc_divide", _) => scaled(),
            ("get_field", [whole, names @ ..]) => {
                let names = names.iter().map(|name| Some(format!(".{}", name.as_literal()?.try_as_str()??)));
                let Some(prefix) = names.collect::<Option<String>>() else { return Traced::new() };
                let within = |(path, unit): (String, Unit)| {
                    let rest = path.strip_prefix(&prefix)?;
                    (rest.is_empty() || rest.starts_with('.')).then(|| (rest.to_owned(), unit))
                };
                of(whole).into_iter().filter_map(within).collect()
            }
            _ => Traced::new(),
        },
        Expr::Cast(cast) if cast.field.data_type().is_numeric() => of(&cast.expr),
        _ => Traced::new(),
    }
}
