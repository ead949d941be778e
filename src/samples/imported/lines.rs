//! Reads a text format line by line, and keeps count of the lines that make no sense.

use std::io::{BufRead, Read};

use perfql_base::{Job, Result, fail};

use super::{Contents, read_error};

/// One folded stack is one line, and C++ names are long.
const MAX_LINE_BYTES: u64 = 64 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub(super) struct Lines {
    input: Box<dyn BufRead + Send>,
    bytes: Vec<u8>,
    /// The current line, without the white space at its end.
    pub text: String,
    /// Counted from 1.
    pub number: u64,
    pub skipped: u64,
    first_skipped: u64,
}

impl Lines {
    pub fn of(contents: &Contents) -> Result<Self> {
        let input = contents.read()?;
        Ok(Self { input, bytes: Vec::new(), text: String::new(), number: 0, skipped: 0, first_skipped: 0 })
    }

    /// Moves to the next line. False at the end of the file.
    pub fn advance(&mut self, job: &Job) -> Result<bool> {
        job.check_cancelled()?;
        self.bytes.clear();
        let length = (&mut self.input).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.bytes).map_err(read_error)?;
        self.number += 1;
        if length as u64 == MAX_LINE_BYTES {
            fail!("line {} is longer than {} MiB, so it is taken to be damaged", self.number, MAX_LINE_BYTES >> 20);
        }
        self.text.clear();
        self.text.push_str(tidied(&String::from_utf8_lossy(&self.bytes)));
        Ok(length > 0)
    }

    /// Whether the file ends in the current line, before its line break.
    pub fn is_unfinished(&self) -> bool {
        !self.bytes.ends_with(b"\n")
    }

    /// Notes that the current line is left out.
    pub fn skip(&mut self) {
        if self.skipped == 0 {
            self.first_skipped = self.number;
        }
        self.skipped += 1;
    }

    /// `expected` says what a line should have been.
    pub fn notice(&self, expected: &str) -> Option<String> {
        let first = self.first_skipped;
        match self.skipped {
            0 => None,
            1 => Some(format!("line {first} is not {expected}, and was left out")),
            count => Some(format!("{count} lines are not {expected}, and were left out. The first is line {first}")),
        }
    }
}

fn tidied(line: &str) -> &str {
    line.trim_start_matches(BYTE_ORDER_MARK).trim_end()
}

pub(super) fn is_blank_or_comment(line: &str) -> bool {
    line.is_empty() || line == "#" || line.starts_with("# ")
}

/// The first lines of a file that say something. There are none if it is not text.
pub(super) fn first_lines(head: &[u8]) -> Vec<String> {
    const LINES: usize = 50;
    if head.contains(&0) {
        return Vec::new();
    }
    let text = String::from_utf8_lossy(head);
    text.lines().map(tidied).filter(|line| !is_blank_or_comment(line)).take(LINES).map(String::from).collect()
}
