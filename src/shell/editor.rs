//! What the line editor asks of us: whether an entry is whole, its colours, and its completions.

use std::borrow::Cow;
use std::rc::Rc;

use perfql::Completions;
use perfql::Parameters;
use perfql_sql::assist::{Kind, lexemes, paths_from};
use perfql_sql::{function_summaries, starts_query};
use rustyline::completion::{Completer, Pair};
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};

use super::engine::Engine;
use super::format::Format;
use super::reader::is_whole;
use super::style::{Color, Palette};
use super::{commands, reports};

pub struct Assistant {
    pub engine: Rc<Engine>,
    pub parameters: Parameters,
    pub palette: Palette,
}

impl Helper for Assistant {}

impl Hinter for Assistant {
    type Hint = String;
}

impl Validator for Assistant {
    fn validate(&self, entry: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if is_whole(entry.input()) { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Highlighter for Assistant {
    fn highlight<'a>(&self, text: &'a str, _: usize) -> Cow<'a, str> {
        let (mut painted, mut done) = (String::new(), 0);
        if text.starts_with('.') {
            done = text.find(char::is_whitespace).unwrap_or(text.len());
            painted = self.palette.paint(Color::Bold, &text[..done]);
        }
        let (rest, mut done) = (&text[done..], 0);
        let all = lexemes(rest);
        for (index, lexeme) in all.iter().enumerate() {
            let color = match lexeme.kind {
                Kind::Keyword => Color::Blue,
                Kind::Text | Kind::OpenText => Color::Green,
                Kind::Number => Color::Yellow,
                Kind::Parameter => Color::Magenta,
                Kind::Comment => Color::Faint,
                Kind::Name if all.get(index + 1).is_some_and(|next| next.text == "(") => Color::Cyan,
                Kind::Name | Kind::Symbol => continue,
            };
            painted.extend([&rest[done..lexeme.start], &self.palette.paint(color, lexeme.text)]);
            done = lexeme.end();
        }
        (painted + &rest[done..]).into()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        self.palette.0 && kind != CmdKind::MoveCursor
    }
}

impl Completer for Assistant {
    type Candidate = Pair;

    fn complete(&self, text: &str, cursor: usize, _: &Context) -> rustyline::Result<(usize, Vec<Pair>)> {
        let Completions { start, candidates } =
            self.in_command(text, cursor).unwrap_or_else(|| self.engine.complete(text, cursor, &self.parameters));
        let folder = text[start..cursor].rfind('/').map_or(0, |slash| slash + 1);
        let pair =
            |replacement: String| Pair { display: replacement[folder..].trim_end_matches('\'').into(), replacement };
        Ok((start, candidates.into_iter().map(pair).collect()))
    }
}

impl Assistant {
    /// `None` where SQL is being written.
    fn in_command(&self, text: &str, cursor: usize) -> Option<Completions> {
        let before = Some(text[..cursor].trim_start()).filter(|before| before.starts_with('.'))?;
        let word = before.rsplit(' ').next()?;
        let among = |all: Vec<String>| Some(Completions::among(word, cursor, all));
        let owned = |all: &mut dyn Iterator<Item = &str>| all.map(String::from).collect::<Vec<_>>();
        let Some((command, argument)) = before.split_once(' ') else { return among(owned(&mut commands::names())) };
        let argument = argument.trim_start();
        let has_query = lexemes(argument).iter().any(|word| starts_query(word.text));
        match (command, word.split_once('=')) {
            (".plot" | ".watch", _) if has_query => None,
            (".schema", _) => {
                let query = format!("FROM {argument}");
                let found = self.engine.complete(&query, query.len(), &self.parameters);
                Some(Completions { start: cursor - (query.len() - found.start), ..found })
            }
            (".plot", Some((_, column))) => {
                let schema = self.engine.last_result()?.schema;
                Some(Completions::among(column, cursor, schema.fields().iter().map(|field| field.name())))
            }
            (".plot", None) => {
                let keys = perfql_pictures::Options::KEYS.iter().map(|key| format!("{key}="));
                among(keys.chain(owned(&mut perfql_pictures::Options::CHARTS.iter().copied())).collect())
            }
            // A report's value is most often a path or a target.
            (".set" | ".report" | ".read", Some((_, value))) => {
                let query = format!("FROM analyze('{value}");
                let found = self.engine.complete(&query, query.len(), &self.parameters);
                Some(Completions { start: cursor.checked_sub(query.len() - found.start)?, ..found })
            }
            (".report", None) if word == argument => among(owned(&mut reports::names())),
            (".report", None) => {
                let script = reports::named(argument.split(' ').next()?).ok()?;
                among(script.declared().map(|parameter| format!("{}=", parameter.name)).collect())
            }
            (".read" | ".output", _) => Some(Completions::among(argument, cursor, paths_from(argument))),
            (".mode", _) => among(Format::names()),
            (".timer" | ".pager", _) => among(vec!["on".into(), "off".into()]),
            (".help", _) => {
                let usages = function_summaries();
                among(owned(
                    &mut usages.iter().filter_map(|(usage, _)| usage.split('(').next()).chain(reports::names()),
                ))
            }
            _ => among(Vec::new()),
        }
    }
}
