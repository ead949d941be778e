//! The calls of table functions in a statement, before it is planned.

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use perfql_dialect::{Visited, parameters, stop_at_error, syntax, try_visit};
use perfql_tables::dataset::matching_files;
use perfql_tables::text::holds_own_rows;
use sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, TableFactor, TableWithJoins, VisitorMut,
};

use crate::assist::did_you_mean;
use crate::binding::match_parameters;
use crate::registry::{self, SOURCES};

/// Refuses unknown functions, and makes a subquery of each table that is given as `rows`.
pub fn prepare(statement: &mut Statement, state: &SessionState) -> Result<()> {
    try_visit(statement, &mut Rewrite { state })
}

struct Rewrite<'a> {
    state: &'a SessionState,
}

impl VisitorMut for Rewrite<'_> {
    type Break = Box<DataFusionError>;

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> Visited {
        stop_at_error(match relation {
            TableFactor::Table { name, args: Some(call), .. } => self.rewrite_call(name, &mut call.args),
            TableFactor::Function { name, args, .. } => self.rewrite_call(name, args),
            _ => Ok(()),
        })
    }
}

impl Rewrite<'_> {
    /// DataFusion looks up only the tables that it sees after FROM, so a name given as `rows` becomes a subquery.
    fn rewrite_call(&self, function: &ObjectName, args: &mut [FunctionArg]) -> Result<()> {
        let name = function.to_string();
        let Some(source) = registry::source(&name) else {
            if self.state.table_functions().contains_key(&name) || name.eq_ignore_ascii_case("unnest") {
                return Ok(());
            }
            let names = || SOURCES.iter().map(|source| source.name);
            let hint = did_you_mean(&name, names());
            return plan_err!(
                "unknown table function '{name}'{hint}. There are: {}",
                names().collect::<Vec<_>>().join(", ")
            );
        };
        // The planner reports arguments that do not match.
        let Ok(matched) = match_parameters(source, args) else { return Ok(()) };
        let takes_rows: Vec<bool> = matched.iter().map(|(parameter, _)| parameter.takes_rows).collect();
        for (arg, _) in args.iter_mut().zip(takes_rows).filter(|(_, takes_rows)| *takes_rows) {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr))
            | FunctionArg::Named { arg: FunctionArgExpr::Expr(expr), .. } = arg
            {
                if parameters::is_argument(expr) {
                    *expr = parameters::as_typed(expr);
                }
                let is_text_table = syntax::text_of(expr).is_some_and(is_text_table);
                match expr {
                    _ if is_text_table => {
                        let path = Ident::with_quote('\'', syntax::text_of(expr).unwrap_or_default());
                        let relation = syntax::table(vec![path].into(), None);
                        *expr = Expr::Subquery(syntax::select_all(TableWithJoins { relation, joins: Vec::new() })?);
                    }
                    Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                        *expr = Expr::Subquery(syntax::query(&format!("SELECT * FROM {expr}"))?)
                    }
                    Expr::Array(_) => *expr = parameters::as_typed(expr),
                    Expr::Function(call) => {
                        if let FunctionArguments::List(list) = &mut call.args {
                            self.rewrite_call(&call.name, &mut list.args)?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Whether a path is to be read as it is after FROM, and not as another tool's results.
fn is_text_table(path: &str) -> bool {
    matching_files(path).is_ok_and(|files| holds_own_rows(&files[0]))
}
