//! A scene as PNG.

use std::io::Write;

use tiny_skia::{FillRule, LineJoin, Paint, PathBuilder, Pixmap, Rect, Stroke, Transform};

use super::{Anchor, Color, Font, Point, Scene, Shape, font};
use crate::Result;

/// Pixels for each of the scene's, as on a dense screen.
const DENSITY: f32 = 2.0;
const MOST_PIXELS: f32 = 128e6;

pub fn write(scene: &Scene) -> Result<Vec<u8>> {
    let (width, height) = (scene.width as f32 * DENSITY, scene.height.ceil() as f32 * DENSITY);
    let Some(mut image) = (width * height <= MOST_PIXELS).then(|| Pixmap::new(width as u32, height as u32)).flatten()
    else {
        fail!(
            "{width} by {height} pixels is too large for a PNG, which may have {} million; draw less, or write .svg or .html",
            MOST_PIXELS / 1e6
        );
    };
    image.fill(tiny_skia::Color::WHITE);
    for shape in &scene.shapes {
        draw(shape, &mut image);
    }
    encode(&image)
}

fn paint(Color(red, green, blue): Color, opacity: f64) -> Paint<'static> {
    let mut paint = Paint::default();
    paint.set_color_rgba8(red, green, blue, (opacity * 255.0) as u8);
    paint
}

/// `None` if the shape is empty.
fn draw(shape: &Shape, image: &mut Pixmap) -> Option<()> {
    let scale = Transform::from_scale(DENSITY, DENSITY);
    match shape {
        Shape::Box { from, to, color, opacity, .. } => {
            let path = PathBuilder::from_rect(Rect::from_ltrb(from.0 as f32, from.1 as f32, to.0 as f32, to.1 as f32)?);
            image.fill_path(&path, &paint(*color, *opacity), FillRule::Winding, scale, None);
        }
        Shape::Line { points, color, width } => {
            let mut path = PathBuilder::new();
            path.move_to(points.first()?.0 as f32, points[0].1 as f32);
            points[1..].iter().for_each(|(x, y)| path.line_to(*x as f32, *y as f32));
            let stroke = Stroke { width: *width as f32, line_join: LineJoin::Round, ..Stroke::default() };
            image.stroke_path(&path.finish()?, &paint(*color, 1.0), &stroke, scale, None);
        }
        Shape::Dots { centers, color, radius, opacity } => {
            for (x, y) in centers {
                let circle = PathBuilder::from_circle(*x as f32, *y as f32, *radius as f32)?;
                image.fill_path(&circle, &paint(*color, *opacity), FillRule::Winding, scale, None);
            }
        }
        Shape::Text { at, text, font, anchor } => draw_text(*at, text, *font, *anchor, image),
    }
    Some(())
}

fn draw_text(at: Point, text: &str, Font { size, color }: Font, anchor: Anchor, image: &mut Pixmap) {
    let mut baseline = Transform::from_scale(DENSITY, DENSITY).pre_translate(at.0 as f32, at.1 as f32);
    if anchor == Anchor::Upright {
        baseline = baseline.pre_rotate(-90.0);
    }
    let mut x = match anchor {
        Anchor::Start => 0.0,
        Anchor::Middle | Anchor::Upright => -font::width(text, size) / 2.0,
        Anchor::End => -font::width(text, size),
    };
    let unit = size as f32 / f32::from(font::FACE.units_per_em());
    for c in text.chars() {
        let mut outline = Outline(PathBuilder::new());
        font::FACE.outline_glyph(font::glyph(c), &mut outline);
        if let Some(path) = outline.0.finish() {
            let place = baseline.pre_translate(x as f32, 0.0).pre_scale(unit, -unit);
            image.fill_path(&path, &paint(color, 1.0), FillRule::Winding, place, None);
        }
        x += font::advance(c) * size;
    }
}

struct Outline(PathBuilder);

impl ttf_parser::OutlineBuilder for Outline {
    fn move_to(&mut self, x: f32, y: f32) {
        self.0.move_to(x, y);
    }

    fn line_to(&mut self, x: f32, y: f32) {
        self.0.line_to(x, y);
    }

    fn quad_to(&mut self, x1: f32, y1: f32, x: f32, y: f32) {
        self.0.quad_to(x1, y1, x, y);
    }

    fn curve_to(&mut self, x1: f32, y1: f32, x2: f32, y2: f32, x: f32, y: f32) {
        self.0.cubic_to(x1, y1, x2, y2, x, y);
    }

    fn close(&mut self) {
        self.0.close();
    }
}

/// The image is opaque, so its premultiplied pixels are plain RGBA. Flat colours need no row filter.
fn encode(image: &Pixmap) -> Result<Vec<u8>> {
    let mut pixels = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::new(4));
    for row in image.data().chunks(image.width() as usize * 4) {
        pixels.write_all(&[0])?;
        pixels.write_all(row)?;
    }
    let header = [&image.width().to_be_bytes()[..], &image.height().to_be_bytes(), &[8, 6, 0, 0, 0]].concat();
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    for (kind, data) in [(b"IHDR", header), (b"IDAT", pixels.finish()?), (b"IEND", Vec::new())] {
        let chunk = [kind, &data[..]].concat();
        file.extend([&(data.len() as u32).to_be_bytes(), &chunk[..], &crc32fast::hash(&chunk).to_be_bytes()].concat());
    }
    Ok(file)
}
