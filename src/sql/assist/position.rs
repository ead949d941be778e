//! Where in a statement the cursor is, and which tables the statement reads.

use super::lexemes::{Kind, Lexeme};
use crate::declaration::{Parameter, Source};
use crate::registry;
use perfql_dialect::starts_query;

/// The innermost call of one of our table functions that is still open.
pub struct InCall {
    pub source: &'static Source,
    pub parameter: Option<&'static Parameter>,
    /// Nothing of this argument has been written yet.
    pub at_argument: bool,
    /// Arguments that have been given by name.
    pub named: Vec<&'static str>,
    /// In a struct: the key whose value this is, or `None` where a key comes next.
    pub in_struct: Option<Option<String>>,
}

fn opens(lexeme: &Lexeme) -> bool {
    lexeme.kind == Kind::Symbol && matches!(lexeme.text, "(" | "[" | "{")
}

fn closes(lexeme: &Lexeme) -> bool {
    lexeme.kind == Kind::Symbol && matches!(lexeme.text, ")" | "]" | "}")
}

/// What follows an open bracket, cut at its own commas.
fn items<'a>(inside: &'a [Lexeme<'a>]) -> Vec<&'a [Lexeme<'a>]> {
    let mut depth = 0;
    let is_own_comma = |lexeme: &Lexeme| {
        depth += i32::from(opens(lexeme)) - i32::from(closes(lexeme));
        depth == 0 && lexeme.text == ","
    };
    inside.split(is_own_comma).collect()
}

/// `before` ends where the word under the cursor begins.
pub fn in_call(before: &[Lexeme]) -> Option<InCall> {
    let mut open = Vec::new();
    for (index, lexeme) in before.iter().enumerate() {
        if opens(lexeme) {
            open.push(index);
        } else if closes(lexeme) {
            open.pop();
        }
    }
    let parenthesis = *open.iter().rfind(|index| before[**index].text == "(")?;
    let source = registry::source(before[parenthesis.checked_sub(1)?].text)?;
    let arguments = items(&before[parenthesis + 1..]);
    let current = *arguments.last()?;
    if current.first().is_some_and(|first| starts_query(first.text)) {
        return None;
    }
    let by_name = |argument: &[Lexeme]| match argument {
        [name, arrow, ..] if arrow.text == "=>" => source.parameters().find(|parameter| name.is(parameter.name)),
        _ => None,
    };
    let brace = open.iter().rfind(|index| **index > parenthesis && before[**index].text == "{");
    Some(InCall {
        source,
        parameter: by_name(current).or_else(|| source.parameters().nth(arguments.len() - 1)),
        at_argument: current.is_empty(),
        named: arguments.iter().filter_map(|argument| Some(by_name(argument)?.name)).collect(),
        in_struct: brace.map(|brace| Some(items(&before[brace + 1..]).last()?.first()?.value())),
    })
}

/// The text of each table, quoted path and finished call that follows FROM or JOIN, and its alias.
pub fn relations<'a>(text: &'a str, all: &[Lexeme<'a>]) -> Vec<(&'a str, Option<&'a str>)> {
    let relation = |index: usize| {
        let first = all.get(index).filter(|first| matches!(first.kind, Kind::Name | Kind::Text))?;
        let mut last = index;
        if all.get(index + 1).is_some_and(opens) {
            let mut depth = 0;
            let ends_call = |lexeme: &Lexeme| {
                depth += i32::from(opens(lexeme)) - i32::from(closes(lexeme));
                depth == 0
            };
            last += 1 + all[index + 1..].iter().position(ends_call)?;
        }
        let alias = all[last + 1..].iter().find(|next| !next.is("AS")).filter(|next| next.kind == Kind::Name);
        Some((&text[first.start..all[last].end()], alias.map(|alias| alias.text)))
    };
    (1..all.len()).filter(|index| all[index - 1].is("FROM") || all[index - 1].is("JOIN")).filter_map(relation).collect()
}
