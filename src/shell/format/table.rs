//! A table, and its rows one field to a line. On a terminal, text is cut to fit; a number never is.

use std::io::{self, Write};

use perfql_pictures::{fitted, printable};
use unicode_width::UnicodeWidthStr;

use super::grid::{Column, Grid};
use super::values::NULL;
use crate::shell::style::{Color, Palette, wrapped};

/// Text is narrowed to the first of these before any column is left out, and to the second after.
const ROOMY: usize = 28;
const NARROW: usize = 14;
/// In a result of at most so many rows, text takes up to so many lines.
const WRAPPED_ROWS: usize = 30;
const WRAPPED_LINES: usize = 6;

struct Placed<'a> {
    column: &'a Column,
    /// Its widest line, with its name and without.
    natural: usize,
    widest_cell: usize,
    width: usize,
}

impl<'a> Placed<'a> {
    fn new(column: &'a Column) -> Self {
        let width = |text: &String| text.split('\n').map(|line| printable(line).width()).max().unwrap_or(0);
        let widest_cell = column.cells.iter().map(width).max().unwrap_or(0);
        let natural = widest_cell.max(width(&column.name));
        Self { column, natural, widest_cell, width: natural }
    }

    fn width_under(&self, cap: usize) -> usize {
        self.natural.min(if self.column.is_number { cap.max(self.widest_cell) } else { cap })
    }
}

/// Which columns a narrow screen does without first: how a number was made, and last of all the answer.
fn worth(name: &str) -> u8 {
    #[rustfmt::skip]
    const DETAILS: [&str; 20] = [
        "build_id", "measurement_id", "measured_at", "host", "cpu_model", "file", "recording", "encoding", "source_file",
        "iterations", "samples", "sample", "rejected", "n_baseline", "n_candidate", "p_mean", "p_gmean", "significant", "drift", "source",
    ];
    const ANSWERS: [&str; 9] =
        ["name", "mode", "event", "symbol", "assembly", "candidate", "change", "verdict", "operations"];
    let is_detail =
        DETAILS.contains(&name) || ["harness.", "running.", "source."].iter().any(|of| name.starts_with(of));
    if is_detail { 0 } else { 1 + u8::from(ANSWERS.contains(&name)) }
}

fn fits(columns: &[Placed], cap: usize, room: usize) -> bool {
    columns.iter().map(|placed| placed.width_under(cap) + 3).sum::<usize>() < room
}

/// Narrows and leaves out columns until the table fits, and gives the notes that say what is missing.
fn fit(columns: &mut Vec<Placed>, rows: usize, room: usize) -> Vec<String> {
    let mut notes = Vec::new();
    if !fits(columns, ROOMY, room) && rows > 1 && columns.iter().any(|placed| !placed.column.is_constant) {
        let value =
            |Placed { column, .. }| format!("{}={}", printable(&column.name), fitted(&column.cells[0], 2 * ROOMY));
        let can_move = |placed: &mut Placed| placed.column.is_constant && placed.column.name != "verdict";
        let same: Vec<String> = columns.extract_if(.., can_move).map(value).collect();
        notes.extend((!same.is_empty()).then(|| format!("In every row: {}", same.join(", "))));
    }
    let mut hidden = Vec::new();
    while !fits(columns, NARROW, room) && columns.len() > 1 {
        let from_middle = |position: usize| position.abs_diff(columns.len() / 2);
        let least = (0..columns.len()).min_by_key(|at| (worth(&columns[*at].column.name), from_middle(*at)));
        hidden.push(printable(&columns.remove(least.unwrap_or(0)).column.name));
    }
    hidden.sort();
    if !hidden.is_empty() {
        notes.insert(0, format!("No room for: {}. .mode line shows every column.", hidden.join(", ")));
    }
    let cap = (2..=room).rfind(|cap| fits(columns, *cap, room)).unwrap_or(2);
    columns.iter_mut().for_each(|placed| placed.width = placed.width_under(cap));
    notes
}

pub fn write(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    let mut columns: Vec<Placed> = grid.columns.iter().map(Placed::new).collect();
    let (mut notes, mut most_lines, mut palette) = (Vec::new(), 1, Palette::default());
    if let Some(screen) = grid.screen {
        if grid.total == 1 && !fits(&columns, ROOMY, screen.size.columns) {
            return write_lines(grid, out);
        }
        notes = fit(&mut columns, grid.total, screen.size.columns);
        most_lines = if screen.may_wrap && grid.shown <= WRAPPED_ROWS { WRAPPED_LINES } else { 1 };
        palette = screen.palette;
    }
    let rule = |[left, middle, right]: [&str; 3]| {
        let spans: Vec<String> = columns.iter().map(|placed| "─".repeat(placed.width + 2)).collect();
        palette.paint(Color::Faint, &format!("{left}{}{right}", spans.join(middle))) + "\n"
    };
    let bar = palette.paint(Color::Faint, "│");
    // A cell of several lines, such as a plan, makes its row as tall.
    let row = |index: Option<usize>| {
        let lines_of = |Placed { column, width, .. }: &Placed| -> Vec<String> {
            let text = index.map_or(&column.name, |index| &column.cells[index]);
            let lines = text.strip_suffix('\n').unwrap_or(text).split('\n');
            lines.flat_map(|line| wrapped(&printable(line), *width, most_lines)).collect()
        };
        let cells: Vec<Vec<String>> = columns.iter().map(lines_of).collect();
        let mut text = String::new();
        for line in 0..cells.iter().map(Vec::len).max().unwrap_or(1) {
            for (lines, placed) in cells.iter().zip(&columns) {
                let part = lines.get(line).map_or("", String::as_str);
                let padding = " ".repeat(placed.width.saturating_sub(part.width()));
                let part = match index {
                    None => palette.paint(Color::Bold, part),
                    Some(_) if part == NULL => palette.paint(Color::Faint, part),
                    Some(_) => part.into(),
                };
                let [left, right] = if placed.column.is_number { [padding, part] } else { [part, padding] };
                text.extend([&bar, " ", &left, &right, " "]);
            }
            text.extend([&bar, "\n"]);
        }
        text
    };
    write!(out, "{}{}{}", rule(["┌", "┬", "┐"]), row(None), rule(["├", "┼", "┤"]))?;
    (0..grid.shown).try_for_each(|index| out.write_all(row(Some(index)).as_bytes()))?;
    out.write_all(rule(["└", "┴", "┘"]).as_bytes())?;
    let count = (grid.screen.is_some() && grid.total > WRAPPED_ROWS).then(|| format!("{} rows.", grid.total));
    write_notes(grid, grid.row_note().or(count).into_iter().chain(notes), out)
}

fn write_notes(grid: &Grid, notes: impl IntoIterator<Item = String>, out: &mut dyn Write) -> io::Result<()> {
    let Some(screen) = grid.screen else { return Ok(()) };
    let most = if screen.may_wrap { usize::MAX } else { 1 };
    let mut lines = notes.into_iter().flat_map(|note| wrapped(&note, screen.size.columns, most));
    lines.try_for_each(|line| writeln!(out, "{}", screen.palette.paint(Color::Faint, &line)))
}

/// `name = value`, with a blank line after each row.
pub fn write_lines(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    let names: Vec<_> = grid.columns.iter().map(|column| printable(&column.name)).collect();
    let width = names.iter().map(|name| name.width()).max().unwrap_or(0);
    let palette = grid.screen.map(|screen| screen.palette).unwrap_or_default();
    for index in 0..grid.shown {
        for (name, column) in names.iter().zip(&grid.columns) {
            let padding = " ".repeat(width - name.width());
            writeln!(out, "{padding}{} = {}", palette.paint(Color::Bold, name), printable(&column.cells[index]))?;
        }
        writeln!(out)?;
    }
    write_notes(grid, grid.row_note(), out)
}
