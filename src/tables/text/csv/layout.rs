//! Where a file's table is: its delimiter, its header, and the title above that.

use std::path::{Path, PathBuf};

use perfql_base::{Result, fail};

use super::numbers::Notation;
use super::records::{Record, Records};
use crate::export::unguarded;

/// How many rows are looked at to find the delimiter and the header.
const FIRST_ROWS: usize = 200;
/// Of those that fit equally well the last is taken, since a comma is the likeliest to be part of a value.
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];

#[derive(Clone, Debug)]
pub struct Layout {
    pub path: PathBuf,
    pub delimiter: u8,
    /// How many records are above the header.
    header_position: usize,
    pub names: Vec<String>,
    /// The first text above the header.
    pub title: Option<String>,
    /// Whether spaces follow the delimiters, and so are not part of the values.
    pub has_spaces: bool,
    /// Where even the names are quoted, quotes say nothing about a value.
    pub has_quoted_names: bool,
}

impl Layout {
    pub fn of(path: &Path) -> Result<Self> {
        let mut best: Option<(u8, Header)> = None;
        for delimiter in DELIMITERS {
            // With the wrong delimiter, a quote may seem never to close. Other faults are met again below.
            let rows = Records::open(path, delimiter)?.take(FIRST_ROWS).map_while(Result::ok);
            if let Some(header) = find_header(rows)
                && best.as_ref().is_none_or(|(_, best)| header.rows_alike >= best.rows_alike)
            {
                best = Some((delimiter, header));
            }
        }
        let (delimiter, header_position) = match best {
            Some((delimiter, header)) => (delimiter, header.position),
            None => one_column(path)?,
        };
        let mut top: Vec<Record> = Records::open(path, delimiter)?.take(header_position + 1).collect::<Result<_>>()?;
        let Some(header) = top.pop().filter(|header| !header.is_blank()) else { fail!("it has no columns") };
        Ok(Self {
            path: path.to_owned(),
            delimiter,
            header_position,
            names: names_in(&header),
            title: top.iter().flat_map(Record::filled).find(|text| !text.starts_with("sep=")).map(String::from),
            has_spaces: header.cells().any(|name| !name.is_quoted && name.text != name.text.trim()),
            has_quoted_names: header.cells().all(|name| name.is_quoted),
        })
    }

    /// The rows below the header that are not blank. Each has a cell for each name.
    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Record>> + Send + use<>> {
        let mut records = Records::open(&self.path, self.delimiter)?;
        if records.nth(self.header_position).transpose()?.is_none_or(|header| names_in(&header) != self.names) {
            fail!("its header has changed since the statement or view was planned");
        }
        let (width, delimiter) = (self.names.len(), char::from(self.delimiter).escape_default().to_string());
        let quotes_everything = self.has_quoted_names;
        let is_blank = move |row: &Record| row.is_blank() || quotes_everything && row.filled().next().is_none();
        Ok(records.filter(move |row| !row.as_ref().is_ok_and(is_blank)).map(move |row| match row? {
            row if row.width() == width => Ok(row),
            row => fail!(
                "line {} has {} fields, and the header has {width}. Quote each value that holds '{delimiter}', such as \
                 a number with a decimal comma, and remove any footer",
                row.line,
                row.width()
            ),
        }))
    }
}

fn names_in(header: &Record) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for (number, cell) in (1..).zip(header.cells()) {
        let name = match unguarded(cell.text.trim()) {
            "" => format!("column{number}"),
            name => name.to_owned(),
        };
        names.push(if names.contains(&name) { format!("{name}:{number}") } else { name });
    }
    names
}

struct Header {
    position: usize,
    /// How many of the first rows have its width, and no quote in the middle of a cell.
    rows_alike: usize,
}

/// `None` if these rows, split at some delimiter, are no table of several columns.
fn find_header(rows: impl Iterator<Item = Record>) -> Option<Header> {
    let rows: Vec<(usize, Record)> = rows.enumerate().filter(|(_, row)| row.filled().next().is_some()).collect();
    let as_wide = |width: usize| rows.iter().filter(|(_, row)| row.width() == width).count();
    let widths = rows.iter().map(|(_, row)| row.width()).filter(|width| *width > 1);
    let width = widths.max_by_key(|width| as_wide(*width))?;
    // A spreadsheet pads a title with delimiters.
    let is_title =
        |row: &Record| row.width() != width || row.filled().count() == 1 && !row.cell(0).text.trim().is_empty();
    let at = rows.iter().position(|(_, row)| !is_title(row)).unwrap_or(0);
    // Numbers in the supposed header suggest that it is data, and that the supposed title is the header.
    let is_data = match rows[..at].iter().any(|(_, row)| row.filled().count() > 1) {
        true => rows[at].1.filled().any(is_number),
        false => rows[at].1.filled().all(is_number),
    };
    let (position, header) = &rows[if is_data { 0 } else { at }];
    // Otherwise it is one column, some of whose values hold this character.
    let is_table = at == 0 || is_data || as_wide(width) > 1 && 2 * as_wide(width) > rows.len() - at;
    let has_stray_quote = |row: &Record| row.cells().any(|cell| !cell.is_quoted && cell.text.ends_with('"'));
    let rows_alike = rows.iter().filter(|(_, row)| row.width() == header.width() && !has_stray_quote(row)).count();
    (header.width() > 1 && is_table).then_some(Header { position: *position, rows_alike })
}

fn is_number(text: &str) -> bool {
    let notations = [Notation::DecimalPoint, Notation::DecimalComma];
    text.contains(|c: char| c.is_ascii_digit()) && notations.iter().any(|notation| notation.parse(text).is_some())
}

/// The delimiter and the header's position of a file with one column, in which a comma is part of a value.
fn one_column(path: &Path) -> Result<(u8, usize)> {
    let has_commas = Records::open(path, b',')?.map_while(Result::ok).any(|row| row.width() > 1);
    let delimiter = if has_commas { b';' } else { b',' };
    let position = Records::open(path, delimiter)?.map_while(Result::ok).take_while(Record::is_blank).count();
    Ok((delimiter, position))
}
