//! A scene as SVG. It has no ids, styles or scripts, so a page can hold several.

use super::{Anchor, PAPER, Point, Scene, Shape, font};
use crate::escape_html;
use crate::text::printable;

pub fn write(scene: &Scene) -> String {
    let (width, height) = (scene.width, scene.height.ceil());
    let shapes: String = scene.shapes.iter().map(element).collect();
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"{}\" role=\"img\">\n<rect width=\"100%\" height=\"100%\" fill=\"{PAPER}\"/>\n{shapes}</svg>\n",
        font::FAMILY
    )
}

fn element(shape: &Shape) -> String {
    match shape {
        Shape::Box { from: (x, y), to, color, opacity, tip } => {
            let tip = tip.as_ref().map(|tip| format!("<title>{}</title>", escape_html(&printable(tip))));
            let opacity = if *opacity < 1.0 { format!(" fill-opacity=\"{opacity}\"") } else { String::new() };
            format!(
                "<rect x=\"{x:.2}\" y=\"{y:.2}\" width=\"{:.2}\" height=\"{:.2}\" fill=\"{color}\"{opacity}>{}</rect>\n",
                to.0 - x,
                to.1 - y,
                tip.unwrap_or_default()
            )
        }
        Shape::Line { points, color, width } => {
            let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
            format!(
                "<polyline points=\"{}\" fill=\"none\" stroke=\"{color}\" stroke-width=\"{width}\" \
                 stroke-linejoin=\"round\"/>\n",
                points.join(" ")
            )
        }
        Shape::Dots { centers, color, radius, opacity } => {
            let circle = |(x, y): &Point| format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\"/>");
            let circles: String = centers.iter().map(circle).collect();
            format!("<g fill=\"{color}\" fill-opacity=\"{opacity}\">{circles}</g>\n")
        }
        Shape::Text { at: (x, y), text, font, anchor } => {
            let placing = match anchor {
                Anchor::Start => String::new(),
                Anchor::Middle => " text-anchor=\"middle\"".into(),
                Anchor::End => " text-anchor=\"end\"".into(),
                Anchor::Upright => format!(" text-anchor=\"middle\" transform=\"rotate(-90 {x:.1} {y:.1})\""),
            };
            // The pointer belongs to the box beneath, which has the tip.
            format!(
                "<text x=\"{x:.1}\" y=\"{y:.1}\" font-size=\"{}\" fill=\"{}\" pointer-events=\"none\"{placing}>{}</text>\n",
                font.size,
                font.color,
                escape_html(text)
            )
        }
    }
}
