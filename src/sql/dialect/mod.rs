//! Where perfql's SQL differs from DataFusion's. docs/sql.md describes it for users.

mod arithmetic;
mod array_has;
pub mod build;
mod column_names;
mod files;
mod limits;
mod paths;
mod probe;
mod rewrite;
mod struct_casts;
mod struct_stars;
mod struct_unions;
mod tokens;
mod using;

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{CopyToSource, DFParserBuilder, Statement};
use sqlparser::ast::{VisitMut, VisitorMut};
use sqlparser::dialect::GenericDialect;

pub use arithmetic::division;
pub use limits::{MAX_STATEMENT_BYTES, check_length, check_plan};
pub use paths::rows_at;
pub use tokens::{Parameters, Piece, split_statements, starts_query};

const DIALECT: GenericDialect = GenericDialect;

/// The parts that work inside DataFusion's planner, and so in `SessionContext::sql` too.
pub fn register(state: &mut SessionState) -> Result<()> {
    state.register_expr_planner(Arc::new(arithmetic::Arithmetic::new()))?;
    if let Ok(builtin) = state.udf("array_has") {
        state.register_udf(Arc::new(array_has::with_mixed_integers(builtin)))?;
    }
    // This rule takes a struct for the one of the same name that it was made from, and loses track of its fields.
    state.config_mut().options_mut().optimizer.enable_leaf_expression_pushdown = false;
    state.add_analyzer_rule(Arc::new(struct_casts::KeepStructFields));
    Ok(())
}

/// Parses one statement into what DataFusion understands. `state` learns the files that it names.
pub async fn parse(
    text: &str,
    parameters: &Parameters,
    context: &SessionContext,
    state: &mut SessionState,
) -> Result<Statement> {
    limits::check_length(text)?;
    let builder = DFParserBuilder::new(tokens::tokenize(text, parameters)?).with_dialect(&DIALECT);
    let mut statements = builder.with_recursion_limit(limits::MAX_NESTING).build()?.parse_statements()?;
    let (Some(mut statement), true) = (statements.pop_front(), statements.is_empty()) else {
        return plan_err!("give exactly one statement");
    };
    column_names::name_result(&mut statement);
    if let ControlFlow::Break(error) = visit(&mut statement, &mut rewrite::Rewrite { state }) {
        return Err(error);
    }
    limits::check_copies(&mut statement)?;
    files::open_quoted_paths(&mut statement, context, state).await?;
    struct_unions::wrap(&mut statement);
    state.register_relation_planner(Arc::new(struct_unions::UnionPlanner))?;
    using::spell_out(&mut statement, state).await?;
    struct_stars::expand(&mut statement, state).await?;
    Ok(statement)
}

/// Parses a text that holds one expression.
pub fn parse_expression(text: &str) -> Result<sqlparser::ast::Expr> {
    limits::check_length(text)?;
    let mut parser = sqlparser::parser::Parser::new(&DIALECT)
        .with_tokens_with_locations(tokens::tokenize(text, &Parameters::new())?);
    let expr = parser.parse_expr()?;
    parser.expect_token(&sqlparser::tokenizer::Token::EOF)?;
    Ok(expr)
}

/// DataFusion's own kinds of statement have no visitor.
fn visit<V: VisitorMut>(statement: &mut Statement, visitor: &mut V) -> ControlFlow<V::Break> {
    match statement {
        Statement::Statement(statement) => statement.visit(visitor),
        Statement::Explain(explain) => visit(&mut explain.statement, visitor),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => query.visit(visitor),
            CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        Statement::CreateExternalTable(_) | Statement::Reset(_) => ControlFlow::Continue(()),
    }
}
