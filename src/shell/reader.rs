//! Cuts lines of input into dot-commands and statements, each as soon as it is whole.

use std::io::{self, BufRead, Read};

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

#[derive(Default)]
pub struct Reader {
    pending: String,
    lines_before_pending: usize,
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
            return vec![Entry {
                text: line.trim().into(),
                is_command: true,
                line: self.lines_before_pending,
                comment,
            }];
        }
        self.pending.extend([line, "\n"]);
        if line.contains(';') { self.take(false) } else { Vec::new() }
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
}
