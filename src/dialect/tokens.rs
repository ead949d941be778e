//! What is settled before parsing: where statements end, hex numbers, `$parameters`, and FROM without SELECT.

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use sqlparser::keywords::{Keyword, RESERVED_FOR_COLUMN_ALIAS};
use sqlparser::parser::ParserError;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::grammar::Grammar;
use crate::parameters::{Parameters, Places};
use crate::{IsSource, unsupported};

/// One statement of a script.
#[derive(Debug, PartialEq)]
pub struct Piece<'a> {
    pub text: &'a str,
    /// Counted from 1.
    pub line: usize,
}

/// The statements that end in a semicolon, and what follows them unless that is only space and comments.
pub fn split_statements(script: &str) -> (Vec<Piece<'_>>, Option<Piece<'_>>) {
    let mut tokens = Vec::new();
    let stuck = Tokenizer::new(&Grammar, script).tokenize_with_location_into_buf(&mut tokens).is_err();
    let mut cursor = Cursor { script, offset: 0, at: Location::new(1, 1) };
    let (mut whole, mut start) = (Vec::new(), None);
    for token in tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_))) {
        let place = (cursor.advance_to(token.span.start), token.span.start.line as usize);
        match token.token {
            Token::SemiColon => {
                whole.extend(start.take().map(|(from, line)| Piece { text: &script[from..place.0], line }))
            }
            _ => drop(start.get_or_insert(place)),
        }
    }
    if stuck && start.is_none() {
        let end = tokens.last().map_or(cursor.at, |token| token.span.end);
        start = Some((cursor.advance_to(end), end.line as usize));
    }
    (whole, start.map(|(from, line)| Piece { text: &script[from..], line }))
}

/// Turns lines and columns, in rising order, into byte offsets.
struct Cursor<'a> {
    script: &'a str,
    offset: usize,
    at: Location,
}

impl Cursor<'_> {
    fn advance_to(&mut self, location: Location) -> usize {
        while self.at < location
            && let Some(c) = self.script[self.offset..].chars().next()
        {
            self.offset += c.len_utf8();
            self.at = if c == '\n' {
                Location::new(self.at.line + 1, 1)
            } else {
                Location::new(self.at.line, self.at.column + 1)
            };
        }
        self.offset
    }
}

/// Each parameter becomes a quoted text, whose place is noted.
pub fn tokenize(text: &str, parameters: &Parameters, is_source: IsSource) -> Result<(Vec<TokenWithSpan>, Places)> {
    let mut source = Tokenizer::new(&Grammar, text).tokenize_with_location().map_err(ParserError::from)?;
    source.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    super::limits::check_shape(&source)?;
    check_words(&source)?;
    let (mut tokens, mut places) = (Vec::<TokenWithSpan>::new(), Places::new());
    // For each open parenthesis, whether a second one was opened with it.
    let mut doubled = Vec::new();
    for (index, TokenWithSpan { token, span }) in source.iter().enumerate() {
        let ahead = |distance: usize| source.get(index + distance).map(|token| &token.token);
        let behind = index.checked_sub(1).map(|index| &source[index].token);
        let is_key = ahead(1) == Some(&Token::Colon) && matches!(behind, Some(Token::LBrace | Token::Comma));
        let replacement = match token {
            // `0x12` and `X'12'` give the same token, but the first is one character shorter.
            Token::HexStringLiteral(digits) if span.end.column == span.start.column + digits.len() as u64 + 2 => {
                vec![if is_key { Token::SingleQuotedString(format!("0x{digits}")) } else { hex_number(digits)? }]
            }
            Token::Placeholder(name)
                if name.starts_with('$') && !name[1..].starts_with(|c: char| c.is_ascii_digit()) =>
            {
                let Some(text) = parameters.get(&name[1..]) else {
                    return plan_err!("{name} has no value; give it one with --set {}=VALUE", &name[1..]);
                };
                // The parser would take a text here for an interval.
                let is_frame = source
                    .get(index + 1)
                    .is_some_and(|next| matches!(keyword(next), Keyword::PRECEDING | Keyword::FOLLOWING));
                if is_frame && text.parse::<u64>().is_ok() {
                    vec![Token::Number(text.clone(), false)]
                } else {
                    places.insert(*span);
                    vec![Token::SingleQuotedString(text.clone())]
                }
            }
            // sqlparser 0.62 takes these after a brace for ODBC's literals, as in `{d '2025-01-31'}`.
            Token::Word(word) if is_key && ["d", "t", "ts", "fn"].contains(&word.value.to_lowercase().as_str()) => {
                vec![Token::make_word(&word.value, Some('"'))]
            }
            Token::Number(digits, is_long) => vec![Token::Number(digits.replace('_', ""), *is_long)],
            Token::Word(word) if index == 0 && matches!(word.keyword, Keyword::DESCRIBE | Keyword::DESC) => {
                let is_source = matches!(ahead(1), Some(Token::SingleQuotedString(_) | Token::Placeholder(_)))
                    || ahead(2) == Some(&Token::LParen) && !is_query_start(ahead(1));
                [token.clone()].into_iter().chain(select_all_from().into_iter().filter(|_| is_source)).collect()
            }
            Token::Word(word) if word.keyword == Keyword::FROM && is_query_without_select(&source, index) => {
                select_all_from()
            }
            // `summary(SELECT ...)` means `summary((SELECT ...))`.
            Token::LParen => {
                let calls_source = matches!(behind, Some(Token::Word(word)) if is_source(&word.value));
                let is_table = index > 1
                    && matches!(&source[index - 2].token, Token::Word(w) if matches!(w.keyword, Keyword::FROM | Keyword::JOIN));
                doubled.push(calls_source && is_table && is_query_start(ahead(1)));
                vec![Token::LParen; if doubled.last() == Some(&true) { 2 } else { 1 }]
            }
            Token::RParen => vec![Token::RParen; if doubled.pop() == Some(true) { 2 } else { 1 }],
            _ => vec![token.clone()],
        };
        tokens.extend(replacement.into_iter().map(|token| TokenWithSpan::new(token, *span)));
    }
    Ok((tokens, places))
}

/// Refuses words that the parser would take for an alias, or report without saying what is missing.
fn check_words(tokens: &[TokenWithSpan]) -> Result<()> {
    let mut previous: Option<&TokenWithSpan> = None;
    for (index, token) in tokens.iter().enumerate() {
        let starts_query = previous.is_none_or(|previous| previous.token == Token::LParen);
        let next = tokens.get(index + 1);
        let names_a_table = || {
            let is_name = next.is_some_and(|next| {
                matches!(next.token, Token::Word(_) | Token::SingleQuotedString(_) | Token::LParen)
                    && !RESERVED_FOR_COLUMN_ALIAS.contains(&keyword(next))
            });
            is_name && tokens[index..].iter().any(|later| matches!(keyword(later), Keyword::ON | Keyword::USING))
        };
        match (keyword(token), next.map(keyword)) {
            (Keyword::PIVOT, _) if starts_query && names_a_table() => return plan_err!("{}", unsupported::PIVOT),
            (Keyword::UNPIVOT, _) if starts_query && names_a_table() => return plan_err!("{}", unsupported::UNPIVOT),
            (Keyword::USING, Some(Keyword::SAMPLE)) => return plan_err!("{}", unsupported::SAMPLE),
            (Keyword::ASOF, Some(Keyword::JOIN | Keyword::LEFT)) => return plan_err!("{}", unsupported::ASOF),
            _ => {}
        }
        // In `10ms` or `0b101`, the letters would name a column that holds 10 or 0.
        if let (Some(number), Token::Word(word)) = (previous, &token.token)
            && matches!(number.token, Token::Number(..) | Token::HexStringLiteral(_))
            && number.span.end == token.span.start
            && word.quote_style.is_none()
            && !RESERVED_FOR_COLUMN_ALIAS.contains(&word.keyword)
            && !matches!(word.keyword, Keyword::AS | Keyword::AND | Keyword::OR)
        {
            return plan_err!("a number runs into the word {word}; put a space between them, or write text in quotes");
        }
        previous = Some(token);
    }
    Ok(())
}

fn select_all_from() -> Vec<Token> {
    vec![Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// The keywords at one depth, going one way, up to the parenthesis or set operator that bounds the query.
fn own_keywords<'a>(tokens: impl Iterator<Item = &'a TokenWithSpan>, deeper: Token, shallower: Token) -> Vec<Keyword> {
    let mut depth = 0;
    let with_depth = tokens.map(|token| {
        depth += i32::from(token.token == deeper) - i32::from(token.token == shallower);
        // A step of a pipe ends the query as a set operator does.
        (depth, if token.token == Token::VerticalBarRightAngleBracket { Keyword::UNION } else { keyword(token) })
    });
    let own = with_depth.take_while(|(depth, _)| *depth >= 0).filter(|(depth, _)| *depth == 0).map(|(_, word)| word);
    own.take_while(|word| !matches!(word, Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT)).collect()
}

/// Whether the FROM at `index` begins a query that has no SELECT, as in `FROM t WHERE x`.
fn is_query_without_select(tokens: &[TokenWithSpan], index: usize) -> bool {
    use Keyword::{ALL, ANALYZE, AS, BY, DESC, DESCRIBE, DISTINCT, EXPLAIN, FROM, NAME, SELECT, TRIM, VERBOSE, WITH};
    let before = own_keywords(tokens[..index].iter().rev(), Token::RParen, Token::LParen);
    let begins = match before[..] {
        [] => index < 2 || keyword(&tokens[index - 2]) != TRIM,
        [AS | EXPLAIN | ANALYZE | VERBOSE | DESCRIBE | DESC, ..] | [ALL | DISTINCT] | [NAME, BY, ..] => true,
        _ => before.contains(&WITH),
    };
    begins
        && !before.iter().any(|word| matches!(word, SELECT | FROM))
        && !own_keywords(tokens[index..].iter(), Token::LParen, Token::RParen).contains(&SELECT)
}

pub fn starts_query(word: &str) -> bool {
    ["SELECT", "FROM", "WITH", "VALUES"].iter().any(|keyword| word.eq_ignore_ascii_case(keyword))
}

fn is_query_start(token: Option<&Token>) -> bool {
    matches!(token, Some(Token::Word(word)) if word.quote_style.is_none() && starts_query(&word.value))
}

fn hex_number(digits: &str) -> Result<Token> {
    let number = u64::from_str_radix(&digits.replace('_', ""), 16);
    let number =
        number.map_err(|_| plan_datafusion_err!("0x{digits} is not a 64-bit number; write bytes as X'{digits}'"))?;
    Ok(Token::Number(number.to_string(), false))
}
