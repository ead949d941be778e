//! Internal to perfql: where its SQL differs from DataFusion's. docs/sql.md describes that for users.
//!
//! A statement passes through four stages: its tokens, its syntax tree, DataFusion's planner (`resolve`, for what needs
//! the columns of a table), and the finished plan. What no stage can put right is refused.
//!
//! Each workaround names the fault of DataFusion that it hides. tests/upstream.rs fails when such a fault is gone.

mod arithmetic;
mod array_has;
mod column_names;
mod empty_windows;
mod grammar;
mod integers;
mod limits;
mod overflow;
pub mod parameters;
mod resolve;
pub mod scalar;
mod set_operations;
mod shorthands;
mod struct_casts;
pub mod syntax;
mod tokens;
mod unsupported;
mod walk;

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::{CopyToSource, DFParserBuilder, Statement};
pub use empty_windows::FillEmptyWindows;
use grammar::Grammar;
pub use limits::{MAX_STATEMENT_BYTES, check_length};
pub use overflow::with_overflow_checks;
pub use parameters::Parameters;
pub use shorthands::shorthand_names;
use sqlparser::ast::{Expr, VisitorMut};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;
pub use tokens::{Piece, split_statements, starts_query};

/// Tells the names of perfql's own table functions.
pub type IsSource = fn(&str) -> bool;

/// The parts that work inside DataFusion's planner, and so in `SessionContext::sql` too.
pub fn register(state: &mut SessionState) -> Result<()> {
    state.register_expr_planner(Arc::new(arithmetic::Arithmetic))?;
    if let Ok(builtin) = state.udf("array_has") {
        state.register_udf(Arc::new(array_has::with_mixed_integers(builtin)))?;
    }
    for function in [parameters::functions(), shorthands::functions()].concat() {
        state.register_udf(function)?;
    }
    state.register_function_rewrite(Arc::new(parameters::MatchOperands))?;
    state.add_analyzer_rule(Arc::new(struct_casts::KeepStructFields));
    state.add_analyzer_rule(Arc::new(overflow::CheckOverflow));
    // In DataFusion 55, this rule takes a struct for the one of the same name that it was made from.
    state.config_mut().options_mut().optimizer.enable_leaf_expression_pushdown = false;
    Ok(())
}

/// Lets a worker find by name the functions that are in a plan, though no statement names them.
pub fn register_hidden_functions(state: &mut SessionState) -> Result<()> {
    for function in [vec![arithmetic::division()], integers::functions(), overflow::functions()].concat() {
        state.register_udf(function)?;
    }
    Ok(())
}

/// Parses one statement, binds its parameters, and rewrites what needs only the syntax tree.
pub fn parse(text: &str, parameters: &Parameters, is_source: IsSource, state: &SessionState) -> Result<Statement> {
    limits::check_length(text)?;
    let (tokens, places) = tokens::tokenize(text, parameters, is_source)?;
    let builder = DFParserBuilder::new(tokens).with_dialect(&Grammar);
    let mut statements = builder.with_recursion_limit(limits::MAX_NESTING).build()?.parse_statements()?;
    let (Some(mut statement), true) = (statements.pop_front(), statements.is_empty()) else {
        return plan_err!("give exactly one statement");
    };
    unsupported::check_statement(&mut statement)?;
    parameters::mark(&mut statement, &places);
    column_names::name_columns(&mut statement);
    parameters::bind(&mut statement, &places, is_source, state);
    shorthands::expand(&mut statement, state)?;
    Ok(statement)
}

/// Parses a text that holds one expression.
pub fn parse_expression(text: &str) -> Result<Expr> {
    limits::check_length(text)?;
    let (tokens, _) = tokens::tokenize(text, &Parameters::new(), |_| false)?;
    let mut parser = Parser::new(&Grammar).with_recursion_limit(limits::MAX_NESTING).with_tokens_with_locations(tokens);
    let expr = parser.parse_expr()?;
    parser.expect_token(&Token::EOF)?;
    Ok(expr)
}

/// Plans a statement that `parse` gave. `state` is a copy that serves this statement alone.
pub async fn plan(mut statement: Statement, mut state: SessionState) -> Result<LogicalPlan> {
    limits::check_copies(&mut statement)?;
    resolve::prepare(&mut statement, &mut state)?;
    let plan = state.statement_to_plan(statement).await?;
    limits::check_plan(&plan)?;
    unsupported::check_plan(&plan)?;
    set_operations::count_duplicates(plan)
}

/// Visits a statement. DataFusion's own kinds of statement have no visitor.
pub fn visit<V: VisitorMut>(statement: &mut Statement, visitor: &mut V) -> ControlFlow<V::Break> {
    match statement {
        Statement::Statement(statement) => walk::walk(statement, visitor),
        Statement::Explain(explain) => visit(&mut explain.statement, visitor),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => walk::walk(query, visitor),
            CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        Statement::CreateExternalTable(_) | Statement::Reset(_) => ControlFlow::Continue(()),
    }
}

/// What a visitor that may fail returns. The error is boxed, since each frame of a visit has room for hundreds.
pub type Visited = ControlFlow<Box<DataFusionError>>;

/// [`visit`], up to the first error.
pub fn try_visit(statement: &mut Statement, visitor: &mut impl VisitorMut<Break = Box<DataFusionError>>) -> Result<()> {
    visit(statement, visitor).break_value().map_or(Ok(()), |error| Err(*error))
}

/// Ends a visit if `result` is an error.
pub fn stop_at_error(result: Result<()>) -> Visited {
    result.map_or_else(|error| ControlFlow::Break(Box::new(error)), ControlFlow::Continue)
}
