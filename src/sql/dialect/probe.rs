//! Learns the columns of a part of a statement, by planning that part alone.

use datafusion::common::{DFSchemaRef, Result};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{self, Cte, Query, SelectItem, SetExpr, TableWithJoins, With};

use super::build;

/// For each enclosing query, its WITH, and how many of its subqueries have been visited. Its CTEs come first.
#[derive(Default)]
pub struct Scopes(Vec<(Option<With>, usize)>);

impl Scopes {
    pub fn enter(&mut self, query: &Query) {
        self.0.push((query.with.clone(), 0));
    }

    pub fn leave(&mut self) {
        self.0.pop();
        self.0.last_mut().into_iter().for_each(|(_, visited)| *visited += 1);
    }

    /// `SELECT item FROM from`, with the CTEs that are visible here.
    pub fn probe(&self, item: SelectItem, from: Vec<TableWithJoins>) -> Result<Statement> {
        let mut probe = build::query("SELECT 1")?;
        if let SetExpr::Select(select) = &mut *probe.body {
            (select.projection, select.from) = (vec![item], from);
        }
        for (with, visited) in &self.0 {
            let Some(with) = with.as_ref().filter(|_| *visited > 0) else { continue };
            let visible: Vec<Cte> = with.cte_tables.iter().take(*visited).cloned().collect();
            let all = probe.with.get_or_insert_with(|| With { cte_tables: Vec::new(), ..with.clone() });
            all.recursive |= with.recursive;
            all.cte_tables.extend(visible);
        }
        Ok(Statement::Statement(Box::new(ast::Statement::Query(probe))))
    }
}

pub async fn columns(probe: Statement, state: &SessionState) -> Result<DFSchemaRef> {
    Ok(state.statement_to_plan(probe).await?.schema().clone())
}
