//! Lays a chart out in a terminal's cells.

use unicode_width::UnicodeWidthStr;

use super::axis::Axis;
use super::{Body, Chart, Mark, Row, ticks_along};
use crate::canvas::Color;
use crate::canvas::braille::{Braille, mark};
use crate::options::Kind;
use crate::text::{fitted, padded, padded_name, printable};

/// The axis, its ticks and its label.
const FOOT: usize = 3;

impl Chart {
    pub fn terminal(&self, width: usize, height: usize, has_colors: bool) -> String {
        let use_marks = !has_colors && self.series.len() > 1;
        let mut lines: Vec<String> = self.title.iter().map(|title| fitted(title, width)).collect();
        let mut used = width;
        for (series, name) in self.legend().iter().enumerate() {
            let (name, key) = (fitted(name, width - 2), if use_marks { mark(series) } else { '■' });
            let entry = format!("{} {name}", Color::of_series(series).paint(&key.to_string(), has_colors));
            used += name.width() + 5;
            match lines.last_mut().filter(|_| used <= width) {
                Some(line) => line.extend(["   ", &entry]),
                None => {
                    used = name.width() + 2;
                    lines.push(entry);
                }
            }
        }
        let mut notes = self.notes.clone();
        let room = height.saturating_sub(lines.len() + notes.len() + FOOT + 1).max(4);
        match &self.body {
            Body::Plot { kind, x, y, names, points } => {
                let ticks = y.ticks((room / 3).max(3));
                let margin = ticks.iter().map(|(_, text)| text.width()).max().unwrap_or(0).min(width / 2) + 1;
                let mut dots = Braille::new(width - margin - 1, room);
                for (series, points) in points.iter().enumerate() {
                    let placed: Vec<_> = points.iter().map(|point| (x.place(point.0), y.place(point.1))).collect();
                    if *kind != Kind::Histogram {
                        placed.iter().for_each(|point| dots.dot(*point, series));
                    }
                    for ends in placed.windows(2).filter(|_| *kind != Kind::Scatter) {
                        if *kind != Kind::Histogram || ends[0].1 > 0.0 || ends[1].1 > 0.0 {
                            dots.line(ends[0], ends[1], series);
                        }
                    }
                }
                lines.push(fitted(&y.caption(), width));
                for (index, line) in dots.lines(has_colors, use_marks).into_iter().enumerate() {
                    lines.push(match ticks.iter().find(|(place, _)| dots.line_of(*place) == index) {
                        Some((_, text)) => format!("{:>1$} ┤{line}", fitted(text, margin - 1), margin - 1),
                        None => format!("{:margin$}│{line}", ""),
                    });
                }
                lines.extend(bottom_axis(x, names, margin, width - margin - 1, width));
            }
            Body::Rows { axis, rows } => {
                let shown = &rows[..rows.len().min(room)];
                if shown.len() < rows.len() {
                    notes.push(format!("Only the first {} fit here.", shown.len()));
                }
                let labels =
                    shown.iter().map(|row| printable(&row.label).width()).max().unwrap_or(0).min(width * 2 / 5);
                let headlines: Vec<_> =
                    shown.iter().map(|row| fitted(&row.mark.headline(axis.unit), width / 4)).collect();
                let numbers = headlines.iter().map(|text| text.width()).max().unwrap_or(0);
                let length = width - labels - numbers - 3;
                for (row, headline) in shown.iter().zip(headlines) {
                    let cells = Color::of_series(row.series).paint(&cells(row, axis, length, use_marks), has_colors);
                    lines.push(format!("{} │{cells} {headline:>numbers$}", padded_name(&row.label, labels)));
                }
                lines.extend(bottom_axis(axis, &[], labels + 1, length, width));
            }
        }
        lines.extend(notes.iter().map(|note| fitted(note, width)));
        lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
    }
}

fn cell_at(place: f64, length: usize) -> usize {
    ((place * length as f64) as usize).min(length - 1)
}

fn cells(row: &Row, axis: &Axis, length: usize, use_marks: bool) -> String {
    let mut cells = vec![' '; length];
    let at = |value: f64| cell_at(axis.place(value), length);
    let solid = |block: char| if use_marks { mark(row.series) } else { block };
    match &row.mark {
        Mark::Bar { value, .. } if value.is_nan() => {}
        Mark::Bar { value, interval } => {
            let zero = (axis.place(0.0) * length as f64).round() as usize;
            let end = axis.place(*value) * length as f64;
            if *value < 0.0 {
                cells[(end.round() as usize).min(zero)..zero].fill(solid('█'));
            } else if end > zero as f64 {
                cells[zero..end as usize].fill(solid('█'));
                if let Some(cell) = cells.get_mut(end as usize).filter(|_| !use_marks || (end as usize) == zero) {
                    *cell = solid([' ', '▏', '▎', '▍', '▌', '▋', '▊', '▉'][(end.fract() * 8.0) as usize]);
                }
            }
            if let Some((low, high)) = interval.filter(|(low, high)| at(*low) < at(*high)) {
                cells[at(low)..at(high)].iter_mut().filter(|cell| **cell == ' ').for_each(|cell| *cell = '─');
                (cells[at(low)], cells[at(high)]) = ('├', '┤');
            }
        }
        Mark::Box { five, outliers, .. } => {
            outliers.iter().for_each(|value| cells[at(*value)] = '·');
            let [low, first, median, third, high] = five.map(at);
            cells[low..=high].fill('─');
            (cells[low], cells[high]) = ('├', '┤');
            cells[first..=third].fill(solid('▒'));
            cells[median] = if use_marks && first == third { mark(row.series) } else { '█' };
        }
    }
    cells.into_iter().collect()
}

/// Its corner is in column `margin`.
fn bottom_axis(axis: &Axis, names: &[String], margin: usize, length: usize, width: usize) -> [String; FOOT] {
    let (mut rule, mut texts) = (vec!['─'; length], String::new());
    for (place, text) in ticks_along(axis, names, length as f64, |text| text.width() as f64 + 4.0) {
        let cell = cell_at(place, length);
        let start = (margin + 1 + cell).saturating_sub(text.width() / 2).min(width.saturating_sub(text.width()));
        if text.width() <= width && (texts.is_empty() || start > texts.width()) {
            rule[cell] = '┬';
            texts = padded(&texts, start) + &text;
        }
    }
    let caption = fitted(&axis.caption(), width);
    let indent =
        (margin + 1 + length / 2).saturating_sub(caption.width() / 2).min(width.saturating_sub(caption.width()));
    [format!("{:margin$}└{}", "", String::from_iter(rule)), texts, format!("{:indent$}{caption}", "")]
}
