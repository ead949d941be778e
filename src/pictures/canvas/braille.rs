//! A terminal's cells as dots: each Braille character has two by four.

use super::{Color, Point};

/// Without colours, these tell series apart.
const MARKS: [char; super::MOST_SERIES] =
    ['*', 'o', '+', 'x', '#', '@', '%', '=', '&', '~', 'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j'];

pub struct Braille {
    width: usize,
    height: usize,
    /// The dots of each cell, and the series that was drawn there last.
    cells: Vec<(u8, usize)>,
}

pub fn mark(series: usize) -> char {
    MARKS[series % MARKS.len()]
}

impl Braille {
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height, cells: vec![(0, 0); width * height] }
    }

    /// The line that holds this height, from 0 at the bottom to 1 at the top.
    pub fn line_of(&self, y: f64) -> usize {
        dot(1.0 - y, self.height * 4) / 4
    }

    /// Both coordinates run from 0 to 1, from the bottom left corner.
    pub fn dot(&mut self, (x, y): Point, series: usize) {
        const BITS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];
        let (x, y) = (dot(x, self.width * 2), dot(1.0 - y, self.height * 4));
        let cell = &mut self.cells[y / 4 * self.width + x / 2];
        *cell = (cell.0 | BITS[y % 4][x % 2], series);
    }

    pub fn line(&mut self, from: Point, to: Point, series: usize) {
        let (across, up) = (to.0 - from.0, to.1 - from.1);
        let steps = (across.abs() * 2.0 * self.width as f64).max(up.abs() * 4.0 * self.height as f64).ceil().max(1.0);
        for step in 0..=steps as usize {
            let share = step as f64 / steps;
            self.dot((from.0 + across * share, from.1 + up * share), series);
        }
    }

    /// From the top. With `use_marks`, a cell shows its series' mark instead of its dots.
    pub fn lines(&self, has_colors: bool, use_marks: bool) -> Vec<String> {
        let cell = |&(dots, series): &(u8, usize)| match char::from_u32(0x2800 + u32::from(dots)) {
            _ if dots == 0 => ' ',
            Some(c) if !use_marks => c,
            _ => mark(series),
        };
        let run = |cells: &[(u8, usize)]| {
            let text: String = cells.iter().map(cell).collect();
            Color::of_series(cells[0].1).paint(&text, has_colors && cells[0].0 != 0)
        };
        let is_same_run = |a: &(u8, usize), b: &(u8, usize)| (a.0 == 0, a.1) == (b.0 == 0, b.1);
        self.cells.chunks(self.width).map(|cells| cells.chunk_by(is_same_run).map(run).collect()).collect()
    }
}

fn dot(share: f64, dots: usize) -> usize {
    (share.clamp(0.0, 1.0) * (dots - 1) as f64).round() as usize
}
