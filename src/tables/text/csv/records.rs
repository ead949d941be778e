//! A file's rows of cells. The `csv` crate's own reader does not tell whether a cell was quoted, so its core is used.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use csv_core::ReadFieldResult;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use perfql_base::{Result, fail, failure};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub text: &'a str,
    pub is_quoted: bool,
}

pub struct Record {
    /// Where it starts, counted from 1.
    pub line: usize,
    text: String,
    /// Where each cell ends in `text`, and whether it was quoted.
    ends: Vec<(usize, bool)>,
}

impl Record {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    pub fn cell(&self, position: usize) -> Cell<'_> {
        let start = if position == 0 { 0 } else { self.ends[position - 1].0 };
        let (end, is_quoted) = self.ends[position];
        Cell { text: &self.text[start..end], is_quoted }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.width()).map(|position| self.cell(position))
    }

    /// The cells that are more than space, without the space around them.
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells().map(|cell| cell.text.trim()).filter(|text| !text.is_empty())
    }

    /// A spreadsheet writes an empty row as delimiters alone.
    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty() && !self.ends.iter().any(|(_, is_quoted)| *is_quoted)
    }

    /// `"",,` is how a row of NULLs is kept from looking blank.
    pub fn is_all_null(&self) -> bool {
        self.text.is_empty() && !self.ends[1..].iter().any(|(_, is_quoted)| *is_quoted)
    }
}

/// Empty lines are left out.
pub struct Records {
    input: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    parser: csv_core::Reader,
    line: usize,
    /// Room for the record that is being read.
    bytes: Vec<u8>,
    width: usize,
}

impl Records {
    pub fn open(path: &Path, delimiter: u8) -> Result<Self> {
        let file = File::open(path).map_err(|error| failure!("{error}"))?;
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Ok(Self {
            input: BufReader::with_capacity(BUFFER_BYTES, text),
            parser: csv_core::ReaderBuilder::new().delimiter(delimiter).build(),
            line: 1,
            bytes: vec![0; BUFFER_BYTES],
            width: 0,
        })
    }

    /// Moves to the start of the next record, and says whether there is one.
    fn skip_line_ends(&mut self) -> Result<bool> {
        loop {
            match self.input.fill_buf().map_err(|error| failure!("{error}"))?.first() {
                None => return Ok(false),
                Some(b'\n') => self.line += 1,
                Some(b'\r') => {}
                Some(_) => return Ok(true),
            }
            self.input.consume(1);
        }
    }

    fn read(&mut self) -> Result<Option<Record>> {
        if !self.skip_line_ends()? {
            return Ok(None);
        }
        let (line, mut length, mut ends) = (self.line, 0, Vec::with_capacity(self.width));
        // Of the cell that is being read: whether it is quoted, and how many quotes it has had.
        let (mut opens_quote, mut quotes) = (None, 0);
        loop {
            let input = self.input.fill_buf().map_err(|error| failure!("{error}"))?;
            let is_quoted = *opens_quote.get_or_insert(input.first() == Some(&b'"'));
            if input.is_empty() && is_quoted && quotes % 2 == 1 {
                fail!("line {line} opens a quote that is never closed");
            }
            let (result, read, written) = self.parser.read_field(input, &mut self.bytes[length..]);
            if is_quoted {
                quotes += input[..read].iter().filter(|byte| **byte == b'"').count();
                self.line += input[..read].iter().filter(|byte| **byte == b'\n').count();
            } else if input[..read].ends_with(b"\n") {
                self.line += 1;
            }
            self.input.consume(read);
            length += written;
            match result {
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::OutputFull => self.bytes.resize(2 * self.bytes.len(), 0),
                ReadFieldResult::End => return Ok(None),
                ReadFieldResult::Field { record_end } => {
                    ends.push((length, is_quoted));
                    (opens_quote, quotes) = (None, 0);
                    if record_end {
                        break;
                    }
                }
            }
        }
        self.width = ends.len();
        match str::from_utf8(&self.bytes[..length]) {
            Ok(text) if ends.iter().all(|(end, _)| text.is_char_boundary(*end)) => {
                Ok(Some(Record { line, text: text.to_owned(), ends }))
            }
            _ => fail!("line {line} is not UTF-8. Save it as \"CSV UTF-8\", or convert it with iconv"),
        }
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
