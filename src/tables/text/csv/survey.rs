//! One pass over a file's cells, which finds how it writes numbers and what each column holds.

use arrow::compute::kernels::cast_utils::{Parser, string_to_timestamp_nanos};
use arrow::datatypes::Date32Type;
use perfql_base::{Job, Result};

use super::layout::Layout;
use super::numbers::{Notation, Number, is_spaced_number, means_missing};
use super::records::Cell;
use crate::text::shape::Shape;

/// How much of a cell a message shows.
const SHOWN_CHARACTERS: usize = 40;
/// So many distinct words among numbers are marks such as `timeout`, however often they come.
const MAX_MARKS: usize = 3;
const DATE_LENGTH: usize = "2025-01-31".len();

/// What a column holds, in one file or in several.
#[derive(Clone, Default)]
pub struct Contents {
    /// Of the cells that are neither empty nor marked as missing.
    shape: Shape,
    /// How many cells look like numbers, and how many others have a value.
    numbers: usize,
    others: usize,
    /// The distinct texts of the others, up to one more than [`MAX_MARKS`].
    words: Vec<String>,
    /// Where the first cell is that cannot be read as a number, and its text.
    first_other: Option<String>,
    /// The same for the first that is marked as missing.
    first_missing: Option<String>,
    /// The same for the first number that is text because it is quoted.
    first_quoted: Option<String>,
}

impl Contents {
    pub fn add(&mut self, later: Self) {
        self.shape.widen(later.shape);
        self.numbers += later.numbers;
        self.others += later.others;
        later.words.iter().for_each(|word| self.note_word(word));
        self.first_other = self.first_other.take().or(later.first_other);
        self.first_missing = self.first_missing.take().or(later.first_missing);
        self.first_quoted = self.first_quoted.take().or(later.first_quoted);
    }

    fn note_word(&mut self, word: &str) {
        if self.words.len() <= MAX_MARKS && !self.words.iter().any(|known| known == word) {
            self.words.push(word.to_owned());
        }
    }

    pub fn shape(&self) -> Shape {
        // `n/a` is NULL only among numbers.
        let has_words = self.first_missing.is_some() && !self.shape.is_number();
        if has_words || self.shape.is_mixed() { Shape::Text } else { self.shape.clone() }
    }

    /// The first of the cells that become NULL.
    pub fn missing_number(&self) -> Option<&str> {
        if self.shape.is_number() { self.first_missing.as_deref() } else { None }
    }

    /// If only quotes keep it from being numbers: the first such cell.
    pub fn quoted_number(&self) -> Option<&str> {
        self.first_quoted.as_deref()
    }

    /// If it is text although it is mostly numbers: the first cell that makes it so.
    pub fn spoilt_by(&self) -> Option<&str> {
        let has_only_marks = self.numbers > 1 && self.words.len() <= MAX_MARKS;
        if self.numbers >= self.others.max(1) || has_only_marks { self.first_other.as_deref() } else { None }
    }
}

/// A column's numbers, as one notation reads them.
#[derive(Clone, Default)]
struct Reading {
    shape: Shape,
    /// The first cell that is a number only in the other notation.
    first_misfit: Option<String>,
}

#[derive(Clone, Default)]
struct Seen {
    /// Its shape leaves the numbers out.
    contents: Contents,
    with_points: Reading,
    with_commas: Reading,
    first_comma: Option<String>,
    first_point: Option<String>,
    has_bare_numbers: bool,
    /// The first number with quotes that it does not need.
    first_quoted_number: Option<String>,
}

impl Seen {
    fn add(&mut self, cell: Cell, delimiter: u8, place: impl Fn() -> String) {
        let text = cell.text.trim();
        if text.is_empty() {
            return;
        }
        let has_comma = text.contains(',');
        let has_point = text.contains('.');
        let with_point = Notation::DecimalPoint.parse(text);
        let with_comma = if has_comma || has_point { Notation::DecimalComma.parse(text) } else { with_point };
        if with_point.is_none() && with_comma.is_none() {
            return self.add_other(text, place);
        }
        self.contents.numbers += 1;
        if has_point {
            self.first_point.get_or_insert_with(&place);
        }
        if has_comma {
            self.first_comma.get_or_insert_with(&place);
        }
        let needs_quotes = has_comma && delimiter == b',';
        if cell.is_quoted && !needs_quotes {
            self.first_quoted_number.get_or_insert_with(&place);
        } else if !cell.is_quoted && !matches!(with_point, Some(Number::Hex(_))) {
            self.has_bare_numbers = true;
        }
        for (reading, number) in [(&mut self.with_points, with_point), (&mut self.with_commas, with_comma)] {
            match number {
                Some(Number::Integer(value)) => reading.shape.widen(Shape::integer(value)),
                Some(Number::Hex(_)) => reading.shape.widen(Shape::Integer { min: 0, max: u64::MAX.into() }),
                Some(Number::Float(_)) => reading.shape.widen(Shape::Float),
                None => drop(reading.first_misfit.get_or_insert_with(&place)),
            }
        }
    }

    fn add_other(&mut self, text: &str, place: impl Fn() -> String) {
        let contents = &mut self.contents;
        if means_missing(text) {
            contents.first_missing.get_or_insert_with(place);
            return;
        }
        if is_spaced_number(text) {
            contents.numbers += 1;
        } else {
            contents.note_word(text);
        }
        contents.others += 1;
        contents.first_other.get_or_insert_with(place);
        if !matches!(contents.shape, Shape::Text | Shape::Mixed) {
            contents.shape.widen(shape_of_other(text));
        }
    }

    fn fits_commas(&self) -> bool {
        self.contents.others == 0 && self.with_commas.first_misfit.is_none()
    }

    fn has_points_that_fit(&self) -> bool {
        self.first_point.is_some() && self.contents.others == 0 && self.with_points.first_misfit.is_none()
    }

    fn is_all_quoted(&self) -> bool {
        self.first_quoted_number.is_some() && !self.has_bare_numbers
    }

    /// What it holds, and how to read its numbers.
    fn settle(self, file: &Habits) -> (Contents, Notation) {
        let (fits_commas, is_all_quoted, mut contents) = (self.fits_commas(), self.is_all_quoted(), self.contents);
        if is_all_quoted && file.quotes_only_text {
            let first_quoted = if contents.others == 0 { self.first_quoted_number } else { None };
            let others = contents.numbers + contents.others;
            return (Contents { shape: Shape::Text, others, first_quoted, ..Contents::default() }, Notation::default());
        }
        if file.has_decimal_commas && fits_commas {
            contents.shape.widen(self.with_commas.shape);
            return (contents, Notation::DecimalComma);
        }
        // `1,250` is a thousand only beside a number that rules a decimal comma out, such as `3.5` or `1,250,000`.
        let unproven_comma = if self.with_commas.first_misfit.is_none() { self.first_comma } else { None };
        let unproven_point = self.first_point.filter(|_| file.has_doubtful_points && fits_commas);
        match self.with_points.first_misfit.or(unproven_comma).or(unproven_point) {
            Some(doubtful) => {
                contents.shape = Shape::Text;
                contents.first_other.get_or_insert(doubtful);
            }
            None => contents.shape.widen(self.with_points.shape),
        }
        (contents, Notation::DecimalPoint)
    }
}

pub fn boolean(text: &str) -> Option<bool> {
    [false, true].into_iter().find(|value| text.eq_ignore_ascii_case(if *value { "true" } else { "false" }))
}

fn shape_of_other(text: &str) -> Shape {
    let is_date = || text.len() == DATE_LENGTH && Date32Type::parse(text).is_some();
    if boolean(text).is_some() {
        Shape::Boolean
    } else if text.starts_with('[') {
        serde_json::from_str(text).unwrap_or(Shape::Text)
    } else if text.as_bytes().get("2025".len()) != Some(&b'-') {
        Shape::Text
    } else if is_date() {
        Shape::Date
    } else if string_to_timestamp_nanos(text).is_ok() {
        Shape::Timestamp
    } else {
        Shape::Text
    }
}

/// What all the columns of a file show about the program that wrote it.
struct Habits {
    has_decimal_commas: bool,
    /// Nothing says whether `1.250` has a fraction and `0,1` is a list, or the first has thousands and the second a fraction.
    has_doubtful_points: bool,
    /// It leaves names bare, so it quotes `"3.10"` to say that this is text.
    quotes_only_text: bool,
}

/// For each column, what it holds and how to read its numbers.
pub fn survey(layout: &Layout, job: &Job) -> Result<Vec<(Contents, Notation)>> {
    let mut columns = vec![Seen::default(); layout.names.len()];
    // Some programs quote every value below a bare header, whatever it is.
    let (mut quotes_every_cell, mut has_quoted_words) = (true, false);
    for row in layout.rows()? {
        job.check_cancelled()?;
        let row = row?;
        if quotes_every_cell {
            quotes_every_cell = row.cells().all(|cell| cell.is_quoted || cell.text.is_empty());
            has_quoted_words |= row.filled().any(|text| text.chars().all(char::is_alphabetic));
        }
        for (seen, cell) in columns.iter_mut().zip(row.cells()) {
            let shown = || cell.text.trim().chars().take(SHOWN_CHARACTERS).collect::<String>();
            seen.add(cell, layout.delimiter, || {
                format!("'{}' on line {} of {}", shown(), row.line, layout.path.display())
            });
        }
    }
    // Between commas, "1,2" is as likely a list. Elsewhere only a semicolon shows that 1,234 is not a thousand.
    let has_semicolons = layout.delimiter == b';' && columns.len() > 1;
    let shows_decimal_commas = |seen: &Seen| {
        seen.fits_commas() && seen.first_comma.is_some() && (has_semicolons || seen.with_points.first_misfit.is_some())
    };
    let quotes_only_text = !(layout.has_quoted_names || has_quoted_words && quotes_every_cell);
    let numbers = || columns.iter().filter(|seen| !(quotes_only_text && seen.is_all_quoted()));
    let has_commas = layout.delimiter != b',' && numbers().any(shows_decimal_commas);
    let has_points = !has_semicolons && numbers().any(Seen::has_points_that_fit);
    let shows_decimal_points = numbers().any(|seen| seen.has_points_that_fit() && !seen.fits_commas());
    let habits = Habits {
        has_decimal_commas: has_commas && !has_points,
        has_doubtful_points: has_commas && has_points && !shows_decimal_points,
        quotes_only_text,
    };
    for (seen, name) in columns.iter().zip(&layout.names) {
        if habits.has_decimal_commas && seen.fits_commas() && seen.first_point.is_some() {
            let path = layout.path.display();
            job.notice(format!("{path}: it has decimal commas, so the points in '{name}' mark thousands"));
        }
    }
    Ok(columns.into_iter().map(|seen| seen.settle(&habits)).collect())
}
