//! What is drawn, apart from the kind of file or screen that shows it.

pub mod braille;
pub mod font;
pub mod png;
pub mod svg;

use std::fmt;

use crate::text::{brief, shortened};

pub type Point = (f64, f64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Color(pub u8, pub u8, pub u8);

pub const INK: Color = Color(0x22, 0x26, 0x2b);
pub const FAINT: Color = Color(0x66, 0x6d, 0x76);
pub const GRID: Color = Color(0xe4, 0xe7, 0xeb);
pub const PAPER: Color = Color(0xff, 0xff, 0xff);

/// The first six are of Okabe and Ito's set, which people with any common colour vision can tell apart.
const SERIES: [u32; 20] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x7b4fc9, 0x8c6239, 0x7f8790, 0xa8b820, 0xb0203c,
    0x20c0b8, 0x283c8c, 0xf58fa0, 0x2c6414, 0xc820c8, 0xc8b080, 0x70d870, 0xb0a0f0, 0x504030,
];
pub const MOST_SERIES: usize = SERIES.len();

impl Color {
    pub fn of_series(index: usize) -> Self {
        let [_, red, green, blue] = SERIES[index % MOST_SERIES].to_be_bytes();
        Self(red, green, blue)
    }

    /// The nearest in a terminal's cube of 216 colours.
    pub fn in_terminal(self) -> u8 {
        let level = |part: u8| if part < 48 { 0 } else { (part.max(75) - 35) / 40 };
        16 + 36 * level(self.0) + 6 * level(self.1) + level(self.2)
    }

    /// Text in this colour, if the terminal has colours.
    pub fn paint(self, text: &str, has_colors: bool) -> String {
        if has_colors { format!("\x1b[38;5;{}m{text}\x1b[0m", self.in_terminal()) } else { text.to_owned() }
    }
}

impl fmt::Display for Color {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:02x}{:02x}{:02x}", self.0, self.1, self.2)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Anchor {
    Start,
    Middle,
    End,
    /// Centred, and read from the bottom up.
    Upright,
}

#[derive(Clone, Copy)]
pub struct Font {
    pub size: f64,
    pub color: Color,
}

pub const TITLE: Font = Font { size: 16.0, color: INK };
pub const LABEL: Font = Font { size: 12.0, color: INK };
pub const SMALL: Font = Font { size: 11.0, color: FAINT };

/// In pixels from the top left corner.
pub enum Shape {
    /// `tip` shows under the pointer.
    Box {
        from: Point,
        to: Point,
        color: Color,
        opacity: f64,
        tip: Option<String>,
    },
    Line {
        points: Vec<Point>,
        color: Color,
        width: f64,
    },
    Dots {
        centers: Vec<Point>,
        color: Color,
        radius: f64,
        opacity: f64,
    },
    /// `at` is on the baseline. The text is printable.
    Text {
        at: Point,
        text: String,
        font: Font,
        anchor: Anchor,
    },
}

pub struct Scene {
    pub width: f64,
    pub height: f64,
    pub shapes: Vec<Shape>,
}

impl Scene {
    pub fn new(width: usize) -> Self {
        Self { width: width as f64, height: 0.0, shapes: Vec::new() }
    }

    pub fn fill(&mut self, a: Point, b: Point, color: Color, opacity: f64, tip: Option<String>) {
        let (from, to) = ((a.0.min(b.0), a.1.min(b.1)), (a.0.max(b.0), a.1.max(b.1)));
        self.shapes.push(Shape::Box { from, to, color, opacity, tip });
    }

    pub fn line(&mut self, points: impl Into<Vec<Point>>, color: Color, width: f64) {
        self.shapes.push(Shape::Line { points: points.into(), color, width });
    }

    /// Any text, cut to `room` pixels. It gives the width that it took.
    pub fn text(&mut self, at: Point, text: &str, font: Font, anchor: Anchor, room: f64) -> f64 {
        let text = shortened(text, room, |c| font::advance(c) * font.size);
        let width = font::width(&text, font.size);
        self.shapes.push(Shape::Text { at, text, font, anchor });
        width
    }

    /// The same for what may be a function's name, which loses its least telling parts first.
    pub fn name(&mut self, at: Point, name: &str, font: Font, anchor: Anchor, room: f64) {
        let name = if font::width(name, font.size) > room { brief(name) } else { name.into() };
        self.text(at, &name, font, anchor, room);
    }

    /// Adds a line of text below all that is there.
    pub fn paragraph(&mut self, text: &str, font: Font) {
        self.height += font.size * 1.6;
        self.text((MARGIN, self.height - font.size * 0.4), text, font, Anchor::Start, self.width - 2.0 * MARGIN);
    }
}

pub const MARGIN: f64 = 14.0;
