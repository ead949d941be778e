//! CSV as people and spreadsheets write it: with semicolons, decimal commas, blank rows or a title.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::csv::reader::{Format, ReaderBuilder};
use csv::StringRecord;
use perfql_base::{Job, Result, fail, failure};

/// A file that needs tidying is held in memory. Of a larger one, only so much is looked at.
const MAX_TIDIED_BYTES: usize = 64 << 20;
/// How many rows are looked at to find the delimiter and the header.
const FIRST_ROWS: usize = 200;

pub enum Csv {
    /// Any reader takes the files rightly as they are.
    Plain {
        delimiter: u8,
    },
    Tidied(RecordBatch),
}

/// One file, and what is irregular about it.
struct Sheet {
    text: String,
    delimiter: u8,
    /// The rows up to and including the header.
    skipped: usize,
    names: Vec<String>,
    has_spaces: bool,
    has_decimal_commas: Vec<bool>,
    is_plain: bool,
    is_whole: bool,
}

/// The files of one table, which must have the same columns.
pub fn read(files: &[PathBuf], job: &Job) -> Result<Csv> {
    let open = |file: &PathBuf, job: &Job| match Sheet::open(file, job) {
        Err(error) if files.len() > 1 => fail!("{}: {error}", file.display()),
        other => other,
    };
    let (mut first, mut is_plain) = (None, true);
    for file in files {
        let Sheet { names, delimiter, is_plain: is_this_plain, .. } = open(file, job)?;
        let (first_names, first_delimiter) = first.get_or_insert_with(|| (names.clone(), delimiter));
        if names != *first_names {
            let [ours, theirs] = [&names, first_names].map(|names| names.join(", "));
            fail!("{} has the columns {ours}, but {} has {theirs}", file.display(), files[0].display());
        }
        is_plain &= is_this_plain && delimiter == *first_delimiter;
    }
    let (names, delimiter) = first.unwrap_or_default();
    if is_plain {
        return Ok(Csv::Plain { delimiter });
    }
    let mut tidy = csv::Writer::from_writer(Vec::new());
    tidy.write_record(names).map_err(|error| failure!("{error}"))?;
    for file in files {
        open(file, &Job::default())?.write(&mut tidy)?;
    }
    let tidy = tidy.into_inner().map_err(|error| failure!("{error}"))?;
    let schema = Arc::new(Format::default().with_header(true).infer_schema(&tidy[..], None)?.0);
    let batches = ReaderBuilder::new(Arc::clone(&schema)).with_header(true).build(&tidy[..])?;
    Ok(Csv::Tidied(concat_batches(&schema, &batches.collect::<Result<Vec<_>, _>>()?)?))
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Text in memory, of any width, cannot fail to be read.
    reader.into_records().map_while(Result::ok)
}

fn filled(row: &StringRecord) -> impl Iterator<Item = &str> {
    row.iter().map(str::trim).filter(|cell| !cell.is_empty())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// As `1.234.567` is with a point.
fn is_grouped(text: &str, mark: char) -> bool {
    let mut groups = text.trim_start_matches(['-', '+']).split(mark);
    let leads = groups.next().is_some_and(|first| is_digits(first) && first.len() <= 3 && !first.starts_with('0'));
    leads && text.contains(mark) && groups.all(|group| is_digits(group) && group.len() == 3)
}

/// `-1.234,5` as `-1234.5`.
fn with_decimal_point(cell: &str) -> Option<String> {
    let cell = cell.trim();
    let (whole, fraction) = cell.split_once(',').unwrap_or((cell, ""));
    let is_whole = is_digits(whole.strip_prefix(['-', '+']).unwrap_or(whole)) || is_grouped(whole, '.');
    let point = if cell.contains(',') { "." } else { "" };
    let number = format!("{}{point}{fraction}", whole.trim_start_matches('+').replace('.', ""));
    (is_whole && number.parse::<f64>().is_ok()).then_some(number)
}

fn is_number(cell: &str) -> bool {
    cell.contains(|c: char| c.is_ascii_digit()) && cell.parse::<f64>().is_ok() || with_decimal_point(cell).is_some()
}

/// The position of the header if this is the delimiter, and how many rows then have the header's width.
fn header_with(text: &str, delimiter: u8) -> Option<(usize, usize)> {
    let rows: Vec<_> =
        rows(text, delimiter).take(FIRST_ROWS).enumerate().filter(|(_, row)| filled(row).count() > 0).collect();
    let as_wide = |width: usize| rows.iter().filter(|(_, row)| row.len() == width).count();
    let width = rows.iter().map(|(_, row)| row.len()).filter(|width| *width > 1).max_by_key(|width| as_wide(*width))?;
    // A spreadsheet pads a title with delimiters.
    let is_title = |row: &StringRecord| row.len() != width || filled(row).count() == 1 && !row[0].trim().is_empty();
    let at = rows.iter().position(|(_, row)| !is_title(row)).unwrap_or(0);
    // Numbers in the supposed header suggest that it is data, and that the supposed title is the header.
    let is_data = match rows[..at].iter().any(|(_, row)| filled(row).count() > 1) {
        true => filled(&rows[at].1).any(is_number),
        false => filled(&rows[at].1).all(is_number),
    };
    let (position, header) = &rows[if is_data { 0 } else { at }];
    // Otherwise it is one column, some of whose values hold this character.
    let is_table = at == 0 || is_data || as_wide(width) > 1 && 2 * as_wide(width) > rows.len() - at;
    (header.len() > 1 && is_table).then(|| (*position, as_wide(header.len())))
}

/// The text, and whether it was UTF-8.
fn decode(bytes: Vec<u8>) -> Result<(String, bool)> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map(|text| (text, true)).map_err(|error| {
                let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = before.split(|byte| *byte == b'\n').count();
                failure!("line {line} is not UTF-8. Save it as \"CSV UTF-8\", or convert it with iconv")
            });
        }
    };
    Ok((
        String::from_utf16_lossy(&bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>()),
        false,
    ))
}

impl Sheet {
    fn open(path: &Path, job: &Job) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_TIDIED_BYTES as u64 + 1).read_to_end(&mut bytes));
        let is_whole = read.map_err(|error| failure!("{error}"))? <= MAX_TIDIED_BYTES;
        if !is_whole {
            bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
        }
        let (mut text, is_utf8) = decode(bytes)?;
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        // Of equals the last is taken: a comma is the likeliest to be part of a value.
        let found =
            [b',', b';', b'\t'].into_iter().filter_map(|delimiter| Some((delimiter, header_with(&text, delimiter)?)));
        let one_column = || {
            let delimiter = if rows(&text, b',').all(|row| row.len() == 1) { b',' } else { b';' };
            (delimiter, (rows(&text, delimiter).position(|row| filled(&row).count() > 0).unwrap_or(0), 0))
        };
        let (delimiter, (position, _)) = found.max_by_key(|(_, (_, alike))| *alike).unwrap_or_else(one_column);
        let Some(header) = rows(&text, delimiter).nth(position) else { fail!("it has no columns") };
        let titles =
            rows(&text, delimiter).take(position).filter(|row| filled(row).any(|cell| !cell.starts_with("sep=")));
        if let Some(title) = titles.filter_map(|row| filled(&row).next().map(str::to_owned)).next() {
            job.notice(format!("{}: skipped what is above the header, from \"{title}\"", path.display()));
        }
        let mut names: Vec<String> = Vec::new();
        for (index, name) in header.iter().map(str::trim).enumerate() {
            let name = if name.is_empty() { format!("column{}", index + 1) } else { name.to_owned() };
            names.push(if names.contains(&name) { format!("{name}:{}", index + 1) } else { name });
        }
        let is_plain = is_utf8 && position == 0 && header.iter().eq(&names);
        let has_spaces = header.iter().any(|name| name != name.trim());
        let mut sheet = Self {
            text,
            delimiter,
            skipped: position + 1,
            names,
            has_spaces,
            has_decimal_commas: Vec::new(),
            is_plain,
            is_whole,
        };
        sheet.survey(path, job)?;
        Ok(sheet)
    }

    /// Finds blank and ragged rows, and numbers with commas.
    fn survey(&mut self, path: &Path, job: &Job) -> Result<()> {
        #[derive(Clone, Default)]
        struct Seen {
            text: bool,
            comma: bool,
            /// One that cannot be a mark between thousands.
            decimal_comma: bool,
            point: bool,
        }
        let mut columns = vec![Seen::default(); self.names.len()];
        let mut rows = rows(&self.text, self.delimiter).skip(self.skipped).peekable();
        while let Some(row) = rows.next() {
            if filled(&row).count() == 0 && columns.len() > 1 {
                self.is_plain = false;
            } else if row.len() != columns.len() && (self.is_whole || rows.peek().is_some()) {
                let start = row.position().map_or(0, |position| position.byte() as usize);
                let blank = self.text[start..].bytes().take_while(|byte| b"\r\n".contains(byte)).count();
                fail!(
                    "line {} has {} fields, and the header has {}. Quote each value that holds '{}', such as a number \
                     with a decimal comma, and remove any footer",
                    self.text[..start + blank].matches('\n').count() + 1,
                    row.len(),
                    columns.len(),
                    char::from(self.delimiter).escape_default()
                );
            }
            for (seen, cell) in
                columns.iter_mut().zip(&row).filter(|(seen, cell)| !seen.text && !cell.trim().is_empty())
            {
                if !is_digits(cell) {
                    seen.text = with_decimal_point(cell).is_none();
                    seen.comma |= cell.contains(',');
                    seen.decimal_comma |= cell.contains(',') && !is_grouped(cell.trim(), ',');
                    seen.point |= cell.contains('.');
                }
            }
        }
        // Between commas, "1,2" is as likely a list. Elsewhere only a semicolon shows that 1,234 is not a thousand.
        let is_semicolon = self.delimiter == b';' && columns.len() > 1;
        let is_proof = |seen: &Seen| !seen.text && seen.comma && (is_semicolon || seen.decimal_comma);
        let uses_commas = self.delimiter != b',' && columns.iter().any(is_proof);
        for (seen, name) in columns.iter().zip(&self.names) {
            self.has_decimal_commas.push(uses_commas && !seen.text && (seen.comma || seen.point));
            if uses_commas && !seen.text && seen.point {
                job.notice(format!(
                    "{}: it has decimal commas, so the points in '{name}' mark thousands",
                    path.display()
                ));
            } else if !uses_commas && !seen.text && seen.comma {
                job.notice(format!(
                    "{}: '{name}' stays text, as its commas could mark decimals, thousands or a list. For decimals, \
                     write replace(\"{name}\", ',', '.')::DOUBLE",
                    path.display()
                ));
            }
        }
        self.is_plain &= !uses_commas;
        Ok(())
    }

    fn write(&self, tidy: &mut csv::Writer<Vec<u8>>) -> Result<()> {
        if !self.is_whole {
            fail!(
                "it is over {} MiB, and so must be plain: UTF-8, with the header first, decimal points and no blank rows",
                MAX_TIDIED_BYTES >> 20
            );
        }
        for row in rows(&self.text, self.delimiter).skip(self.skipped).filter(|row| filled(row).count() > 0) {
            let cell = |(cell, has_commas): (&str, &bool)| match has_commas {
                true => with_decimal_point(cell).unwrap_or_default(),
                false => (if self.has_spaces { cell.trim() } else { cell }).to_owned(),
            };
            tidy.write_record(row.iter().zip(&self.has_decimal_commas).map(cell))
                .map_err(|error| failure!("{error}"))?;
        }
        Ok(())
    }
}
