//! Cuts lines of input into dot-commands and statements, each as soon as it is whole.

use std::io::{self, BufRead, Read};

use perfql_sql::assist::{Kind, lexemes};
use perfql_sql::{MAX_STATEMENT_BYTES, Piece, split_statements};

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub text: String,
    pub is_command: bool,
    /// Counted from 1.
    pub line: usize,
    /// The lines of the comment just above it, without their dashes.
    pub comment: Vec<String>,
}

impl Entry {
    /// What follows `-- NAME:` in its comment.
    pub fn directive(&self, name: &str) -> Option<&str> {
        self.comment.iter().find_map(|line| Some(line.strip_prefix(name)?.trim()))
    }
}

#[derive(Default)]
pub struct Reader {
    pending: String,
    lines_before_pending: usize,
    /// A place in `pending` between two tokens, before which no statement ends.
    searched: usize,
    /// What would close the text or comment that the last search ended in.
    awaited: Option<&'static str>,
}

/// As `lines` gives them, but a line that never ends is an error before it fills the memory.
pub fn next_line(input: &mut impl BufRead) -> Option<io::Result<String>> {
    let line = input.take(MAX_STATEMENT_BYTES as u64 + 2).lines().next()?;
    Some(line.and_then(|line| match line.len() {
        ..=MAX_STATEMENT_BYTES => Ok(line),
        _ => Err(io::Error::other(format!("a line is longer than the limit of {} MiB", MAX_STATEMENT_BYTES >> 20))),
    }))
}

impl Reader {
    /// What has been read of a statement that is not yet whole.
    pub fn pending(&self) -> &str {
        &self.pending
    }

    pub fn push(&mut self, line: &str) -> Vec<Entry> {
        let line = line.trim_start_matches('\u{feff}');
        if line.trim_start().starts_with('.') && !self.is_within_statement() {
            self.lines_before_pending += self.pending.matches('\n').count() + 1;
            let comment = last_comment(&std::mem::take(&mut self.pending));
            self.searched = 0;
            return vec![Entry {
                text: line.trim().into(),
                is_command: true,
                line: self.lines_before_pending,
                comment,
            }];
        }
        self.pending.extend([line, "\n"]);
        self.awaited = self.awaited.filter(|end| !line.contains(end));
        if line.contains(';') && self.awaited.is_none() && self.finds_an_end() { self.take(false) } else { Vec::new() }
    }

    /// It reads only what is new, since every line of a long statement may have a semicolon in quotes.
    fn finds_an_end(&mut self) -> bool {
        let new = lexemes(&self.pending[self.searched..]);
        if let Some(last) = new.last() {
            self.searched += last.start;
            self.awaited = match last.kind {
                Kind::OpenText => Some("'"),
                // A whole comment is followed by the line's end.
                Kind::Comment if last.text.starts_with("/*") && last.text.ends_with('\n') => Some("*/"),
                _ => None,
            };
        }
        new.iter().any(|lexeme| lexeme.text == ";")
    }

    /// The last statement needs no semicolon.
    pub fn finish(&mut self) -> Vec<Entry> {
        self.take(true)
    }

    fn is_within_statement(&self) -> bool {
        split_statements(&self.pending).1.is_some()
    }

    fn take(&mut self, with_unfinished: bool) -> Vec<Entry> {
        let (whole, rest) = split_statements(&self.pending);
        let (mut entries, mut taken) = (Vec::new(), 0);
        for Piece { text, line } in whole.into_iter().chain(rest.filter(|_| with_unfinished)) {
            let start = text.as_ptr().addr() - self.pending.as_ptr().addr();
            let comment = last_comment(&self.pending[taken..start]);
            entries.push(Entry {
                text: text.into(),
                is_command: false,
                line: self.lines_before_pending + line,
                comment,
            });
            taken = start + text.len();
        }
        self.lines_before_pending += self.pending.drain(..taken).filter(|c| *c == '\n').count();
        self.searched = 0;
        entries
    }
}

/// Whether the lines end between statements.
pub fn is_whole(lines: &str) -> bool {
    let mut reader = Reader::default();
    lines.lines().for_each(|line| drop(reader.push(line)));
    !reader.is_within_statement()
}

fn last_comment(text: &str) -> Vec<String> {
    let lines = text.trim_end_matches([' ', '\t']).lines().rev();
    let mut lines: Vec<String> = lines.map_while(|line| Some(line.trim().strip_prefix("--")?.trim().into())).collect();
    lines.reverse();
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_know_their_lines_and_comments() {
        let script = "-- title\n\n-- why; and how\nSELECT\n.5; SELECT 2; -- two\n.mode csv\n-- last\n  SELECT 3";
        let mut reader = Reader::default();
        let mut entries: Vec<Entry> = script.lines().flat_map(|line| reader.push(line)).collect();
        entries.extend(reader.finish());
        let seen: Vec<_> =
            entries.iter().map(|entry| (entry.text.trim(), entry.line, entry.comment.join("|"))).collect();
        let expected =
            [("SELECT\n.5", 4, "why; and how"), ("SELECT 2", 5, ""), (".mode csv", 6, ""), ("SELECT 3", 8, "last")];
        assert_eq!(seen, expected.map(|(text, line, comment)| (text, line, comment.to_owned())));
    }

    #[test]
    fn a_statement_ends_on_the_line_of_its_own_semicolon() {
        let lines = [
            ("SELECT 'a;", 0),
            ("b;'' -- c;", 0),
            ("d', \"e;", 0),
            ("f\" /* g; /* h;", 0),
            ("*/ i;", 0),
            ("*/ -- j;", 0),
            ("; SELECT 'k;", 1),
            ("l'; SELECT 1 /* ; */", 1),
            ("; -- m;", 1),
            (".mode csv", 1),
            ("SELECT 2;", 1),
        ];
        let mut reader = Reader::default();
        assert_eq!(lines.map(|(line, _)| (line, reader.push(line).len())), lines);
    }

    #[test]
    fn many_lines_with_semicolons_in_quotes_are_one_statement() {
        for (first, each, last) in [("VALUES", "('a;b'),", "('c');"), ("SELECT '", "a;b", "';"), ("/*", "a;", "*/ 1;")]
        {
            let mut reader = Reader::default();
            let lines = [first].into_iter().chain(std::iter::repeat_n(each, 30_000)).chain([last]);
            assert_eq!(lines.flat_map(|line| reader.push(line)).count(), 1);
        }
    }
}
