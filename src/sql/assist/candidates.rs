//! What could be written at the cursor.

use std::time::Duration;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use perfql_base::expand_home;
use perfql_code::symbols::target_names;
use perfql_live::inventory::event_names;

use super::lexemes::{KEYWORDS, Kind, Lexeme, lexemes};
use super::position::{InCall, in_call, relations};
use crate::declaration::Offer;
use crate::registry::SOURCES;
use perfql_dialect::Parameters;

/// Reading a large file's columns is not worth a longer wait.
const PATIENCE: Duration = Duration::from_secs(1);

/// Each candidate replaces the text from `start` to the cursor.
#[derive(Debug, Default)]
pub struct Completions {
    pub start: usize,
    pub candidates: Vec<String>,
}

impl Completions {
    /// Those of `all` that begin with `typed`, in any case. `typed` ends at `cursor`.
    pub fn among(typed: &str, cursor: usize, all: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let begins = |name: &String| name.get(..typed.len()).is_some_and(|start| start.eq_ignore_ascii_case(typed));
        let is_plain = |name: &String| !name.contains(char::is_control);
        let mut candidates: Vec<String> = all.into_iter().map(Into::into).filter(begins).filter(is_plain).collect();
        // The editor inserts the common start of all candidates, which must not undo what was typed.
        if candidates.iter().any(|name| name.starts_with(typed)) {
            candidates.retain(|name| name.starts_with(typed));
        }
        candidates.sort();
        candidates.dedup();
        Self { start: cursor - typed.len(), candidates }
    }
}

/// It plans what follows FROM, to learn the columns, and so runs nothing.
pub fn complete<'a>(
    context: &'a SessionContext,
    text: &'a str,
    cursor: usize,
    parameters: &'a Parameters,
) -> BoxFuture<'a, Completions> {
    Box::pin(async move {
        let mut before = lexemes(&text[..cursor]);
        let touched = before.pop_if(|last| last.end() == cursor && last.kind != Kind::Symbol);
        before.retain(|lexeme| lexeme.kind != Kind::Comment);
        let typed = touched.map_or("", |lexeme| lexeme.text);
        let call = in_call(&before);
        let all: Vec<String> = match touched.map(|lexeme| lexeme.kind) {
            Some(Kind::OpenText) => return in_text(&typed[1..], cursor, call),
            Some(Kind::Comment | Kind::Text | Kind::Number) => Vec::new(),
            Some(Kind::Parameter) => parameters.keys().map(|name| format!("${name}")).collect(),
            _ => match (call, before.as_slice()) {
                (Some(call), _) => in_arguments(&call, context),
                (_, [.., last]) if last.is("FROM") || last.is("JOIN") || last.is("DESCRIBE") => rows(context),
                (_, [.., owner, dot]) if dot.text == "." => members(owner, &columns(context, text, parameters).await),
                (_, []) => keywords(typed).collect(),
                _ => {
                    let columns = columns(context, text, parameters).await;
                    let own = columns.iter().flat_map(|(_, fields)| fields).map(|field| field.name().clone());
                    let mut names: Vec<String> = if columns.is_empty() { declared_columns() } else { own.collect() };
                    // Hundreds of functions would bury the columns.
                    let has_column = !Completions::among(typed, cursor, &names).candidates.is_empty();
                    names.extend(keywords(typed).filter(|_| !typed.is_empty()));
                    names.extend(functions(context).into_iter().filter(|_| !has_column));
                    names
                }
            },
        };
        Completions::among(typed, cursor, all)
    })
}

fn keywords(typed: &str) -> impl Iterator<Item = String> {
    let is_lower = typed.starts_with(char::is_lowercase);
    KEYWORDS.iter().map(move |keyword| if is_lower { keyword.to_lowercase() } else { (*keyword).into() })
}

fn functions(context: &SessionContext) -> Vec<String> {
    let state = context.state();
    let names = state.scalar_functions().keys().chain(state.aggregate_functions().keys());
    let names = names.chain(state.window_functions().keys()).chain(state.higher_order_functions().keys());
    // The dialect's own helpers have a space in their names.
    let names = names.map(String::as_str).filter(|name| !name.contains(' '));
    names.chain(perfql_dialect::shorthand_names().map(|name| name as &str)).map(|name| format!("{name}(")).collect()
}

/// The tables and views that have been created.
pub fn tables(context: &SessionContext) -> Vec<String> {
    let options = context.copied_config().options().catalog.clone();
    let schema = context.catalog(&options.default_catalog).and_then(|catalog| catalog.schema(&options.default_schema));
    schema.map(|schema| schema.table_names()).unwrap_or_default()
}

fn rows(context: &SessionContext) -> Vec<String> {
    SOURCES.iter().map(|source| format!("{}(", source.name)).chain(tables(context)).collect()
}

/// For a SELECT whose FROM is not written yet.
fn declared_columns() -> Vec<String> {
    let names = SOURCES.iter().flat_map(|source| source.columns.iter().copied().flatten());
    let names = names.flat_map(|(names, _)| names.split(", ")).filter(|name| !name.contains(char::is_uppercase));
    names.chain(["cycles", "instructions", "branches", "branch_misses", "task_clock"]).map(Into::into).collect()
}

/// For each relation that can be planned, its name and its columns.
async fn columns(context: &SessionContext, text: &str, parameters: &Parameters) -> Vec<(String, Vec<FieldRef>)> {
    let mut found = Vec::new();
    // Standard input is the terminal.
    for (relation, alias) in relations(text, &lexemes(text)).into_iter().filter(|(text, _)| !text.contains("'-'")) {
        let query = format!("SELECT * FROM {relation}");
        if let Ok(Ok(planned)) = tokio::time::timeout(PATIENCE, crate::plan(context, &query, parameters)).await {
            let name = alias.or(relation.split('(').next()).unwrap_or_default();
            found.push((name.to_owned(), planned.frame.schema().fields().to_vec()));
        }
    }
    found
}

/// The columns of a relation, or the fields of a struct.
fn members(owner: &Lexeme, columns: &[(String, Vec<FieldRef>)]) -> Vec<String> {
    let of_relation = columns.iter().filter(|(name, _)| owner.is(name)).flat_map(|(_, fields)| fields);
    let structs = columns.iter().flat_map(|(_, fields)| fields).filter(|field| owner.is(field.name()));
    let of_struct = structs.filter_map(|field| match field.data_type() {
        DataType::Struct(fields) => Some(fields),
        _ => None,
    });
    of_relation.chain(of_struct.flatten()).map(|field| field.name().clone()).collect()
}

/// The named values of the argument or key that is being written.
fn choices(call: &InCall) -> Option<Vec<&'static str>> {
    match (call.parameter?.offer, &call.in_struct) {
        (Offer::Choices(choices), None) => Some(choices()),
        (Offer::Keys(keys), Some(Some(key))) => keys().into_iter().find(|(name, _)| name == key).map(|(_, all)| all),
        _ => None,
    }
}

fn in_arguments(call: &InCall, context: &SessionContext) -> Vec<String> {
    let takes_rows = call.parameter.is_some_and(|parameter| parameter.takes_rows);
    let mut all = if takes_rows && call.in_struct.is_none() { rows(context) } else { Vec::new() };
    match (call.parameter.map(|parameter| parameter.offer), &call.in_struct) {
        _ if call.at_argument => {
            let unused = call.source.parameters().filter(|parameter| !call.named.contains(&parameter.name));
            all.extend(unused.map(|parameter| format!("{} => ", parameter.name)));
        }
        (Some(Offer::Keys(keys)), Some(None)) => all.extend(keys().iter().map(|(key, _)| format!("{key}: "))),
        (Some(Offer::Keys(_)), None) => all.push("{".into()),
        (Some(Offer::Boolean), _) => all.extend(["true".into(), "false".into()]),
        _ => all.extend(choices(call).into_iter().flatten().map(|choice| format!("'{choice}'"))),
    }
    all
}

/// Between quotes.
fn in_text(typed: &str, cursor: usize, call: Option<InCall>) -> Completions {
    if let Some(choices) = call.as_ref().and_then(choices) {
        return Completions::among(typed, cursor, choices.iter().map(|choice| format!("{choice}'")));
    }
    match call.and_then(|call| call.parameter).map(|parameter| parameter.offer) {
        Some(Offer::Events) => {
            return Completions::among(typed.rsplit([',', '{']).next().unwrap_or(typed), cursor, event_names());
        }
        // A file's name may hold a colon too.
        Some(Offer::Target) => {
            for (colon, _) in typed.match_indices(':') {
                if let Ok(names) = target_names(&typed[..colon].replace("''", "'")) {
                    let name = typed[colon + 1..].rsplit("..").next().unwrap_or_default();
                    return Completions::among(name, cursor, names.iter().map(|name| name.replace('\'', "''")));
                }
            }
        }
        _ => {}
    }
    let paths = paths_from(&typed.replace("''", "'"));
    Completions::among(typed, cursor, paths.iter().map(|path| path.replace('\'', "''")))
}

/// The entries of the folder that an unfinished path is in, spelt as it is. A folder ends in a slash.
pub fn paths_from(typed: &str) -> Vec<String> {
    let (folder, name) = typed.split_at(typed.rfind('/').map_or(0, |slash| slash + 1));
    let entries = std::fs::read_dir(expand_home(if folder.is_empty() { "." } else { folder }));
    let path = |entry: std::fs::DirEntry| {
        let own = entry.file_name().into_string().ok().filter(|own| own.starts_with(name))?;
        let slash = if entry.path().is_dir() { "/" } else { "" };
        (!name.is_empty() || !own.starts_with('.')).then(|| format!("{folder}{own}{slash}"))
    };
    entries.into_iter().flatten().flatten().filter_map(path).collect()
}
