//! The pieces of a statement that may be unfinished, with their places.

use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Location, Token, Tokenizer, Whitespace};

/// The parser knows a thousand, of which many are also our columns' names.
#[rustfmt::skip]
pub(super) const KEYWORDS: &[&str] = &[
    "ALL", "AND", "AS", "ASC", "BETWEEN", "BY", "CASE", "CAST", "COPY", "CREATE", "CROSS", "DESC", "DESCRIBE", "DISTINCT",
    "DROP", "ELSE", "END", "EXCEPT", "EXCLUDE", "EXISTS", "EXPLAIN", "FALSE", "FILTER", "FROM", "FULL", "GROUP", "HAVING",
    "IF", "ILIKE", "IN", "INNER", "INSERT", "INTERSECT", "INTO", "IS", "JOIN", "LEFT", "LIKE", "LIMIT", "NOT", "NULL",
    "NULLS", "OFFSET", "ON", "OPTIONS", "OR", "ORDER", "OUTER", "OVER", "PARTITION", "PARTITIONED", "QUALIFY", "RECURSIVE",
    "REPLACE", "RIGHT", "SELECT", "TABLE", "THEN", "TO", "TRUE", "UNION", "USING", "VALUES", "VIEW", "WHEN", "WHERE", "WITH",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Keyword,
    Name,
    Number,
    /// In single quotes.
    Text,
    /// Its closing quote is missing.
    OpenText,
    Parameter,
    Comment,
    Symbol,
}

#[derive(Clone, Copy, Debug)]
pub struct Lexeme<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub start: usize,
}

impl Lexeme<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    /// Without its quotes.
    pub fn value(&self) -> String {
        match (self.kind, self.text.chars().next()) {
            (Kind::OpenText, _) => self.text[1..].replace("''", "'"),
            (Kind::Text | Kind::Name, Some(quote @ ('\'' | '"' | '`'))) => {
                self.text[1..self.text.len() - 1].replace(&quote.to_string().repeat(2), &quote.to_string())
            }
            _ => self.text.into(),
        }
    }
}

/// The byte at a line and column, both of which count characters from 1.
pub(super) fn offset_of(text: &str, location: Location) -> usize {
    let lines = text.split_inclusive('\n').take((location.line as usize).saturating_sub(1));
    let line_start: usize = lines.map(str::len).sum();
    let within = text[line_start..].char_indices().nth((location.column as usize).saturating_sub(1));
    within.map_or(text.len(), |(offset, _)| line_start + offset)
}

/// Everything but white space.
pub fn lexemes(text: &str) -> Vec<Lexeme<'_>> {
    let mut tokens = Vec::new();
    let _ = Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens);
    let (mut all, mut start) = (Vec::new(), 0);
    for token in &tokens {
        // Tokens leave no gaps, so each one's extent is counted from the end of the last.
        let (from, to) = (token.span.start, token.span.end);
        let column = if to.line == from.line { (to.column + 1).saturating_sub(from.column) } else { to.column };
        let end = start + offset_of(&text[start..], Location::new((to.line + 1).saturating_sub(from.line), column));
        let own = &text[start..end];
        let kind = match &token.token {
            Token::Whitespace(Whitespace::Space | Whitespace::Newline | Whitespace::Tab) => None,
            Token::Whitespace(_) => Some(Kind::Comment),
            Token::Word(_) if KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(own)) => Some(Kind::Keyword),
            Token::Word(_) => Some(Kind::Name),
            Token::Number(..) | Token::HexStringLiteral(_) => Some(Kind::Number),
            Token::SingleQuotedString(_) => Some(Kind::Text),
            Token::Placeholder(_) => Some(Kind::Parameter),
            _ => Some(Kind::Symbol),
        };
        all.extend(kind.filter(|_| !own.is_empty()).map(|kind| Lexeme { kind, text: own, start }));
        start = end;
    }
    let rest = &text[start..];
    let kind = match rest.as_bytes() {
        [] => return all,
        [b'\'', ..] => Kind::OpenText,
        [b'/', b'*', ..] => Kind::Comment,
        _ => Kind::Symbol,
    };
    all.push(Lexeme { kind, text: rest, start });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_keep_their_places_across_lines_and_accents() {
        let text = "-- é\r\nselect 'ü''\n', 0x1f FROM f($x, 'open";
        let found: Vec<_> = lexemes(text).iter().map(|lexeme| (lexeme.kind, lexeme.text.trim_end())).collect();
        assert_eq!(found[..3], [(Kind::Comment, "-- é"), (Kind::Keyword, "select"), (Kind::Text, "'ü''\n'")]);
        assert_eq!((found[4], found[8]), ((Kind::Number, "0x1f"), (Kind::Parameter, "$x")));
        assert_eq!(found.last(), Some(&(Kind::OpenText, "'open")));
    }
}
