//! Refuses a statement that would exhaust the stack, memory or patience of the planner. docs/sql.md lists these.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{ObjectName, Query, VisitorMut};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::syntax::normalized;
use super::visit;

pub const MAX_STATEMENT_BYTES: usize = 4 << 20;
pub const MAX_NESTING: usize = 200;
/// After a syntax error inside one of these, the parser reads it again as a plain call, so each level doubles the work.
const MAX_SPECIAL_NESTING: usize = 16;
/// A chain of operators is a tree as deep as it is long, which is walked again at every level.
const MAX_OPERATORS: usize = 1000;
const MAX_SET_OPERATIONS: usize = 1000;
const MAX_PLAN_STEPS: usize = 20_000;

pub fn check_length(text: &str) -> Result<()> {
    match text.len() {
        ..=MAX_STATEMENT_BYTES => Ok(()),
        _ => plan_err!(
            "the statement is longer than the limit of {} MiB; put its data in a CSV or Parquet file, and query that",
            MAX_STATEMENT_BYTES >> 20
        ),
    }
}

/// What lies between two brackets, or between CASE and END.
#[derive(Default)]
struct Level {
    is_case: bool,
    is_special: bool,
    /// Since the last comma or clause: the operators here, and the longest chain in any brackets.
    operators: usize,
    inner: usize,
    longest: usize,
}

pub fn check_shape(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword::*;
    let (mut outer, mut level) = (Vec::<Level>::new(), Level::default());
    let (mut previous, mut set_operations) = (NoKeyword, 0);
    for TokenWithSpan { token, .. } in tokens {
        let keyword = if let Token::Word(word) = token { word.keyword } else { NoKeyword };
        match (token, keyword) {
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, CASE) => {
                let special = [
                    ARRAY, CAST, CEIL, CONVERT, EXTRACT, FLOOR, NOT, OVERLAY, POSITION, SAFE_CAST, SUBSTR, SUBSTRING,
                    TRIM, TRY_CAST,
                ];
                // `x[1][2]...` is a chain too.
                level.operators += usize::from(*token == Token::LBracket);
                let (is_case, is_special) = (keyword == CASE, keyword == CASE || special.contains(&previous));
                outer.push(std::mem::replace(&mut level, Level { is_case, is_special, ..Level::default() }));
                if outer.len() > MAX_NESTING {
                    return plan_err!("the statement is nested over {MAX_NESTING} deep; flatten it with WITH");
                } else if outer.iter().chain([&level]).filter(|level| level.is_special).count() > MAX_SPECIAL_NESTING {
                    return plan_err!(
                        "CASE, CAST, NOT and their kind are nested over {MAX_SPECIAL_NESTING} deep; give one CASE many \
                         WHENs, or name the inner parts in a WITH"
                    );
                }
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, END) if keyword != END || level.is_case => {
                let longest = std::mem::replace(&mut level, outer.pop().unwrap_or_default()).longest;
                level.inner = level.inner.max(longest);
            }
            (_, UNION | INTERSECT | EXCEPT | JOIN) => {
                set_operations += 1;
                (level.operators, level.inner) = (0, 0);
            }
            (Token::Comma, _) | (_, SELECT | WHERE | WHEN) => (level.operators, level.inner) = (0, 0),
            (_, AND | OR | XOR | IS | LIKE | ILIKE | IN | BETWEEN | AT) => level.operators += 1,
            (Token::Word(_) | Token::Number(..) | Token::SingleQuotedString(_) | Token::Period, _) => {}
            _ => level.operators += 1,
        }
        level.longest = level.longest.max(level.operators + level.inner);
        if level.longest > MAX_OPERATORS {
            return plan_err!("an expression chains over {MAX_OPERATORS} operators; use IN (...), or join a table");
        } else if set_operations > MAX_SET_OPERATIONS {
            return plan_err!(
                "the statement has over {MAX_SET_OPERATIONS} unions and joins; use VALUES, or a pattern for many files"
            );
        }
        previous = keyword;
    }
    Ok(())
}

fn too_many_steps<T>() -> Result<T> {
    plan_err!(
        "with each view and WITH written out where it is used, the statement has over {MAX_PLAN_STEPS} steps; keep \
         what is used often with CREATE TABLE"
    )
}

/// A WITH is copied wherever it is used, so a short statement can have a plan too vast even to build.
pub fn check_copies(statement: &mut Statement) -> Result<()> {
    visit(statement, &mut Copies::default()).break_value().map_or(Ok(()), |()| too_many_steps())
}

#[derive(Default)]
struct Copies {
    steps_of_cte: HashMap<String, usize>,
    /// For each enclosing query, its steps so far, and the names of its CTEs that are yet to be visited, last first.
    open: Vec<(usize, Vec<String>)>,
}

impl Copies {
    fn add(&mut self, more: usize) -> ControlFlow<()> {
        let Some((steps, _)) = self.open.last_mut() else { return ControlFlow::Continue(()) };
        *steps += more;
        if *steps > MAX_PLAN_STEPS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl VisitorMut for Copies {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables).rev();
        self.open.push((1, ctes.map(|cte| normalized(&cte.alias.name)).collect()));
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<()> {
        let cte = name.0.last().and_then(|part| self.steps_of_cte.get(&normalized(part.as_ident()?)));
        self.add(2 + cte.copied().unwrap_or(0))
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        let (steps, _) = self.open.pop().unwrap_or_default();
        match self.open.last_mut().and_then(|(_, ctes)| ctes.pop()) {
            Some(name) => drop(self.steps_of_cte.insert(name, steps)),
            None => self.add(steps)?,
        }
        ControlFlow::Continue(())
    }
}

/// Views are copied likewise, and show only in the plan.
pub fn check_plan(plan: &LogicalPlan) -> Result<()> {
    let mut steps = 0;
    plan.apply_with_subqueries(|_| {
        steps += 1;
        if steps > MAX_PLAN_STEPS { too_many_steps() } else { Ok(TreeNodeRecursion::Continue) }
    })?;
    Ok(())
}
