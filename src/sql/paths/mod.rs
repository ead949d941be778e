//! Which source a path stands for, told by what is there.

mod files;
mod spoilt;

use std::sync::Arc;

use datafusion::common::Result;
pub use files::open_quoted_paths;
use perfql_base::access::Access;
use perfql_dialect::syntax;
use perfql_tables::dataset::{Dataset, Question, Survey};
use perfql_tables::format::{Format, Runs, Samples};
pub use spoilt::SpoiltTables;
use sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, FunctionArgOperator, Ident, TableFactor, Value};

use crate::host::Host;
use crate::sources::common::LOCAL;

/// For a path that is given as `rows`. `first` is the path, or the first of a list of them.
pub fn rows_at(first: &Expr, paths: &Expr, host: &Host) -> Result<TableFactor> {
    let (survey, is_remote) = look_at(syntax::text_of(first).unwrap_or_default(), Some(host))?;
    Ok(call(&survey, paths.clone(), is_remote))
}

/// For a quoted path after FROM. `None` where it is a plain file of this machine, for DataFusion to read.
fn source_for(path: &str, host: Option<&Host>) -> Result<Option<TableFactor>> {
    let (survey, is_remote) = look_at(path, host)?;
    let is_ours = match survey.function() {
        // DataFusion reads plain Parquet faster, but knows neither workers nor our columns for folders.
        Some(function) if function == Runs::default().function() => is_remote || !survey.layout.keys.is_empty(),
        function => function.is_some(),
    };
    Ok(is_ours.then(|| call(&survey, syntax::text(path), is_remote)))
}

/// What the workers have at a path, or else what this machine has, and whether it was the workers.
fn look_at(path: &str, host: Option<&Host>) -> Result<(Survey, bool)> {
    let dataset = Dataset::new(Arc::new(Samples::default()), vec![path.into()], Access::default());
    let cluster = host.and_then(Host::cluster).filter(|_| Access::stays_below(path));
    let theirs = cluster.map(|cluster| cluster.survey(&dataset, Question::Formats)).transpose()?;
    let ours = || dataset.survey(Question::Formats);
    Ok(match theirs {
        Some(theirs) if !theirs.matched.is_empty() => (theirs, true),
        // So that the error says that no worker has it.
        Some(_) if ours().is_err() => {
            (Survey { formats: [dataset.format.function().into()].into(), ..Survey::default() }, true)
        }
        _ => (ours().unwrap_or_default(), false),
    })
}

/// A recording of this machine is never taken for the workers' without a word: that needs `local`.
fn call(survey: &Survey, paths: Expr, is_remote: bool) -> TableFactor {
    let runs = Runs::default().function();
    let function = survey.function().unwrap_or(runs);
    let mut arguments = vec![FunctionArg::Unnamed(FunctionArgExpr::Expr(paths))];
    if !is_remote && function == runs {
        let arg = FunctionArgExpr::Expr(Expr::value(Value::Boolean(true)));
        arguments.push(FunctionArg::Named { name: LOCAL.name.into(), arg, operator: FunctionArgOperator::RightArrow });
    }
    syntax::table(vec![Ident::new(function)].into(), Some(arguments))
}
