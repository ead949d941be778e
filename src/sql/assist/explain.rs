//! An error in the user's terms: where in the statement it is, and what may have been meant.

use std::ops::Range;

use datafusion::common::{Column, DataFusionError, SchemaError};
use datafusion::prelude::SessionContext;
use perfql_base::nearest_names;
use perfql_live::inventory::event_column;
use sqlparser::tokenizer::Location;

use super::candidates::{complete, tables};
use super::lexemes::{KEYWORDS, Kind, Lexeme, lexemes, offset_of};
use crate::error::error_message;
use crate::registry::{self, SOURCES};
use perfql_dialect::Parameters;

#[derive(Debug)]
pub struct Explained {
    pub message: String,
    /// Bytes of the statement.
    pub place: Option<Range<usize>>,
}

struct Statement<'a> {
    text: &'a str,
    lexemes: Vec<Lexeme<'a>>,
}

pub async fn explain(error: &DataFusionError, text: &str, context: &SessionContext, given: &Parameters) -> Explained {
    let Explained { message, place } = locate(error, text, context);
    // DataFusion does not say which fields a struct has, but completion knows.
    if let Some((name, place)) = between(&message, "Field ", " not found in struct").zip(place.clone()) {
        let fields = complete(context, text, place.start, given).await.candidates;
        if text[..place.start].ends_with('.') && !fields.is_empty() {
            let message = format!(
                "there is no field '{name}'{}. The fields are: {}",
                did_you_mean(name, &fields),
                fields.join(", ")
            );
            return Explained { message, place: Some(place) };
        }
    }
    Explained { message, place }
}

/// For an error from running a statement. Only those of table functions have a place.
pub fn explain_failure(error: &DataFusionError, text: &str) -> Explained {
    let message = error_message(error);
    let is_ours = message.split_once(": ").is_some_and(|(name, _)| registry::source(name).is_some());
    Explained { place: is_ours.then(|| Statement::of(text).mentioned(&message)).flatten(), message }
}

fn locate(error: &DataFusionError, text: &str, context: &SessionContext) -> Explained {
    let statement = Statement::of(text);
    let first = error.iter().next().unwrap_or(error);
    let span = first.diagnostic().and_then(|diagnostic| diagnostic.span).filter(|span| span.start.line > 0);
    let offset = |at: datafusion::common::Location| offset_of(text, Location::new(at.line, at.column));
    let known_place = span.map(|span| offset(span.start)..offset(span.end)).filter(|place| !place.is_empty());
    let message = error_message(error);
    let is_about_names =
        matches!(first.find_root(), DataFusionError::SchemaError(..) | DataFusionError::NotImplemented(_));
    if let Some(event) = is_about_names.then(|| statement.bare_event()).flatten() {
        return event;
    }
    let explained = match first.find_root() {
        DataFusionError::SchemaError(cause, _) => match &**cause {
            SchemaError::FieldNotFound { field, valid_fields } => Some(statement.unknown_column(field, valid_fields)),
            SchemaError::AmbiguousReference { field } => Some(Explained {
                message: format!("more than one table has a column '{0}'; write TABLE.{0}", field.name),
                place: statement.find(&field.name),
            }),
            _ => None,
        },
        DataFusionError::SQL(..) => return statement.syntax(&message),
        _ => statement.unknown_table(&message, context).or_else(|| statement.ungrouped(&message)),
    };
    match explained {
        Some(explained) => Explained { place: known_place.or(explained.place), ..explained },
        None => Explained { place: known_place.or_else(|| statement.mentioned(&message)), message },
    }
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split_once(after)?.0)
}

/// Ends a sentence about an unknown name.
pub fn did_you_mean(wanted: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    nearest_names(wanted, names).first().map(|nearest| format!(" (did you mean {nearest}?)")).unwrap_or_default()
}

impl<'a> Statement<'a> {
    fn of(text: &'a str) -> Self {
        Self { text, lexemes: lexemes(text).into_iter().filter(|lexeme| lexeme.kind != Kind::Comment).collect() }
    }

    fn find(&self, value: &str) -> Option<Range<usize>> {
        let found = self.lexemes.iter().find(|lexeme| lexeme.value().eq_ignore_ascii_case(value))?;
        Some(found.start..found.end())
    }

    /// `branch-misses` or `cycles:u`, which SQL reads as an operation on two columns.
    fn bare_event(&self) -> Option<Explained> {
        let is_joined = |a: &Lexeme, b: &Lexeme| {
            let is_part = |part: &Lexeme| part.kind != Kind::Text && !part.text.contains(['(', ')', ',', '/', '*']);
            let is_other_symbol = |part: &Lexeme| part.kind == Kind::Symbol && !matches!(part.text, "-" | ":");
            a.end() == b.start && [a, b].into_iter().all(|part| is_part(part) && !is_other_symbol(part))
        };
        self.lexemes.chunk_by(is_joined).find_map(|parts| {
            let place = parts[0].start..parts[parts.len() - 1].end();
            let spelt = self.text[place.clone()].trim_matches('"');
            let is_candidate = parts[0].kind == Kind::Name && spelt.trim_matches([':', '-']).contains([':', '-']);
            let column = is_candidate.then(|| event_column(spelt))??;
            Some(Explained { message: format!("{spelt} is an event; its column is {column}"), place: Some(place) })
        })
    }

    fn unknown_column(&self, wanted: &Column, valid: &[Column]) -> Explained {
        let mut names: Vec<&str> = Vec::new();
        for name in valid.iter().map(|column| column.name.as_str()).filter(|name| !name.contains('(')) {
            names.extend(Some(name).filter(|name| !names.contains(name)));
        }
        let (name, place) = (&wanted.name, self.find(&wanted.name));
        let is_measured = self.lexemes.iter().any(|lexeme| {
            registry::source(lexeme.text).is_some_and(|source| source.parameters().any(|p| p.name == "events"))
        });
        let event = name.replace('_', "-");
        let message = match &wanted.relation {
            Some(table) if names.contains(&name.as_str()) => {
                let tables = valid.iter().filter(|column| column.name == *name).filter_map(|c| c.relation.as_ref());
                let owners: Vec<String> = tables.map(|table| format!("{}.{name}", table.table())).collect();
                format!("there is no column '{table}.{name}'. There is: {}", owners.join(", "))
            }
            _ if is_measured && event_column(&event).is_some() => {
                format!("there is no column '{name}'. To measure that event, add '{event}' to events => [...]")
            }
            _ if names.is_empty() => format!("there is no column '{name}'. Text is written in single quotes"),
            _ => {
                let is_quoted = place.as_ref().is_some_and(|place| self.text[place.start..].starts_with('"'));
                let advice = if is_quoted { " Text is written in single quotes." } else { "" };
                let hint = did_you_mean(name, &names);
                format!("there is no column '{name}'{hint}.{advice} The columns are: {}", names.join(", "))
            }
        };
        Explained { message, place }
    }

    fn unknown_table(&self, message: &str, context: &SessionContext) -> Option<Explained> {
        let name = between(message, "table '", "' not found")?;
        let name = name.strip_prefix("datafusion.public.").unwrap_or(name);
        let known = tables(context).into_iter().chain(SOURCES.iter().map(|source| format!("{}(...)", source.name)));
        let message = match name {
            "_" => "_ is the last result, which can only be read, and there is no last result to read".into(),
            _ if std::path::Path::new(name).exists() => format!("there is no table {name}. Write a path as '{name}'"),
            _ => format!("there is no table '{name}'{}", did_you_mean(name, known)),
        };
        Some(Explained { message, place: self.find(name.split('.').next()?) })
    }

    fn ungrouped(&self, message: &str) -> Option<Explained> {
        let name = between(message, "column \"", "\" must appear in the GROUP BY")?.rsplit('.').next()?;
        let message =
            format!("{name} must be in GROUP BY, or inside an aggregate. GROUP BY ALL takes every such column");
        Some(Explained { message, place: self.find(name) })
    }

    fn syntax(&self, message: &str) -> Explained {
        let located = message.rsplit_once(" at Line: ").and_then(|(message, place)| {
            let (line, column) = place.split_once(", Column: ")?;
            Some((message, offset_of(self.text, Location::new(line.parse().ok()?, column.parse().ok()?))))
        });
        let Some((message, offset)) = located else {
            let end = self.lexemes.last().filter(|_| message.ends_with("EOF")).map(Lexeme::end);
            return Explained { message: message.replace("EOF", "the end"), place: end.map(|end| end..end) };
        };
        let index = self.lexemes.partition_point(|lexeme| lexeme.end() <= offset);
        // A mistyped keyword is often taken for an alias, and the word after it gets the blame.
        let suspects = self.lexemes.get(index).into_iter().chain(index.checked_sub(1).map(|last| &self.lexemes[last]));
        for word in suspects.filter(|word| word.kind == Kind::Name && word.text.len() > 3) {
            let is_close = |keyword: &&&str| strsim::damerau_levenshtein(keyword, &word.text.to_uppercase()) == 1;
            if let Some(keyword) = KEYWORDS.iter().filter(|keyword| keyword.len() > 3).find(is_close) {
                let message = format!("{message} (did you mean {keyword}?)");
                return Explained { message, place: Some(word.start..word.end()) };
            }
        }
        let place = self.lexemes.get(index).map_or(offset..offset, |lexeme| lexeme.start..lexeme.end());
        Explained { message: message.into(), place: Some(place) }
    }

    /// The first thing that the message names and the statement holds; failing that, the call that it came from.
    fn mentioned(&self, message: &str) -> Option<Range<usize>> {
        let (function, cause) = message.split_once(": ").filter(|(name, _)| registry::source(name).is_some()).unzip();
        let cause = cause.unwrap_or(message);
        let refused = cause.rsplit_once(", not ").map(|(_, value)| value.trim_matches('\''));
        let mut quoted = cause.split('\'').skip(1).step_by(2).take(1).filter(|quoted| !quoted.is_empty());
        let within_text = |part: &str| {
            let mut texts = self.lexemes.iter().filter(|lexeme| lexeme.kind == Kind::Text);
            texts.find_map(|lexeme| lexeme.text.find(part).map(|at| lexeme.start + at..lexeme.start + at + part.len()))
        };
        let subject = between(cause, "Field ", " not found").or(cause.split(' ').next());
        (refused.and_then(|value| self.find(value)))
            .or_else(|| quoted.find_map(|part| self.find(part).or_else(|| within_text(part))))
            .or_else(|| self.find(subject.filter(|word| !KEYWORDS.contains(&word.to_uppercase().as_str()))?))
            .or_else(|| self.find(function?))
    }
}
