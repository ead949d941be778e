//! The one typeface, which is built in, so that a picture needs none of the system's.

use std::sync::LazyLock;

use ttf_parser::{Face, GlyphId};

use crate::text::printable;

pub static FACE: LazyLock<Face<'static>> =
    LazyLock::new(|| Face::parse(dejavu::sans::regular(), 0).expect("the built-in font is valid"));

/// For viewers of SVG. The others are no wider than the first, by which text is laid out.
pub const FAMILY: &str = "DejaVu Sans,Verdana,Helvetica,Arial,sans-serif";

/// A character that the font lacks is an empty box.
pub fn glyph(c: char) -> GlyphId {
    FACE.glyph_index(c).unwrap_or_default()
}

/// As a share of the font's size. A viewer finds a missing character in another font, where it may be a full square.
pub fn advance(c: char) -> f64 {
    let units = FACE.glyph_index(c).and_then(|glyph| FACE.glyph_hor_advance(glyph));
    units.map_or(1.0, |units| f64::from(units) / f64::from(FACE.units_per_em()))
}

pub fn width(text: &str, size: f64) -> f64 {
    printable(text).chars().map(advance).sum::<f64>() * size
}
