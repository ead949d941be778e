//! Lays a chart out in pixels.

use rustc_hash::FxHashSet;

use super::axis::{Axis, extent};
use super::{Body, Chart, Mark, Row, ticks_along};
use crate::Options;
use crate::canvas::{Anchor, Color, FAINT, GRID, INK, LABEL, MARGIN, Point, SMALL, Scene, Shape, TITLE, font};
use crate::options::Kind;

/// Below the plot, for the ticks and the label.
const FOOT: f64 = 44.0;

/// The part of the scene inside the axes.
#[derive(Clone, Copy)]
struct Area {
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
}

impl Area {
    fn x(&self, place: f64) -> f64 {
        self.left + place * (self.right - self.left)
    }

    fn y(&self, place: f64) -> f64 {
        self.bottom - place * (self.bottom - self.top)
    }
}

fn widest<'a>(texts: impl Iterator<Item = &'a String>, size: f64) -> f64 {
    texts.map(|text| font::width(text, size)).fold(0.0, f64::max)
}

impl Chart {
    pub fn scene(&self, options: &Options) -> Scene {
        let mut scene = Scene::new(options.width.unwrap_or(900));
        scene.height = MARGIN / 2.0;
        self.title.iter().for_each(|title| scene.paragraph(title, TITLE));
        self.draw_legend(&mut scene);
        scene.height += 10.0;
        let below = self.notes.len() as f64 * SMALL.size * 1.6 + MARGIN / 2.0;
        let asked = options.height.map(|height| (height as f64 - scene.height - FOOT - below).max(60.0));
        match &self.body {
            Body::Plot { kind, x, y, names, points } => {
                let area = draw_axes(&mut scene, x, y, names, asked.unwrap_or(380.0));
                let placed = |points: &Vec<Point>| {
                    points.iter().map(|point| (area.x(x.place(point.0)), area.y(y.place(point.1)))).collect()
                };
                for (series, points) in points.iter().map(placed).enumerate() {
                    draw_series(&mut scene, *kind, points, Color::of_series(series), area);
                }
            }
            Body::Rows { axis, rows } => self.draw_rows(&mut scene, axis, rows, asked),
        }
        self.notes.iter().for_each(|note| scene.paragraph(note, SMALL));
        scene.height = (scene.height + MARGIN / 2.0).round();
        scene
    }

    fn draw_legend(&self, scene: &mut Scene) {
        let (mut x, end) = (f64::INFINITY, scene.width - MARGIN);
        for (series, name) in self.legend().iter().enumerate() {
            if x + 16.0 + font::width(name, LABEL.size) > end {
                (x, scene.height) = (MARGIN, scene.height + 20.0);
            }
            let y = scene.height - 5.0;
            scene.fill((x, y - 10.0), (x + 11.0, y + 1.0), Color::of_series(series), 1.0, Some(name.clone()));
            x += 36.0 + scene.text((x + 16.0, y), name, LABEL, Anchor::Start, end - x - 16.0);
        }
    }

    fn draw_rows(&self, scene: &mut Scene, axis: &Axis, rows: &[Row], height: Option<f64>) {
        let pitch =
            height.map_or(if rows.len() > 12 { 20.0 } else { 30.0 }, |height| (height / rows.len() as f64).max(14.0));
        let labels = widest(rows.iter().map(|row| &row.label), LABEL.size).min(scene.width * 0.4);
        let headlines: Vec<String> = rows.iter().map(|row| row.mark.headline(axis.unit)).collect();
        let (top, end) = (scene.height, scene.width - MARGIN);
        let right = end - widest(headlines.iter(), LABEL.size) - 14.0;
        let area = Area { left: MARGIN + labels + 10.0, right, top, bottom: top + pitch * rows.len() as f64 };
        draw_bottom_axis(scene, axis, &[], area);
        let x = |value: f64| area.x(axis.place(value));
        for (index, (row, headline)) in rows.iter().zip(headlines).enumerate() {
            let (y, half, color) =
                (top + pitch * (index as f64 + 0.5), (pitch * 0.34).min(20.0), Color::of_series(row.series));
            scene.name((area.left - 10.0, y + 4.0), &row.label, LABEL, Anchor::End, labels);
            scene.text((end, y + 4.0), &headline, LABEL, Anchor::End, f64::INFINITY);
            let whisker = |scene: &mut Scene, from: f64, to: f64, color: Color| {
                scene.line([(x(from), y), (x(to), y), (x(to), y - half / 2.0), (x(to), y + half / 2.0)], color, 1.2);
            };
            let names = [row.label.as_str(), self.series[row.series].as_str()];
            let name = names.into_iter().filter(|name| !name.is_empty()).collect::<Vec<_>>().join(", ");
            match &row.mark {
                Mark::Bar { value, .. } if value.is_nan() => {}
                Mark::Bar { value, interval } => {
                    scene.fill(
                        (x(0.0), y - half),
                        (x(*value), y + half),
                        color,
                        0.85,
                        Some(format!("{name}: {headline}")),
                    );
                    if let Some((low, high)) = *interval {
                        whisker(scene, *value, low, INK);
                        whisker(scene, *value, high, INK);
                    }
                }
                Mark::Box { five: [low, first, median, third, high], outliers, count } => {
                    let [from, to] = [first, third].map(|value| axis.unit.write(*value));
                    let tip = format!("{name}: median {headline}, quartiles {from} and {to}, {count} rows");
                    let (left, right) = (x(*first), x(*third));
                    scene.fill((left, y - half), (right, y + half), color, 0.3, Some(tip));
                    let corners =
                        [(left, y - half), (right, y - half), (right, y + half), (left, y + half), (left, y - half)];
                    scene.line(corners, color, 1.2);
                    whisker(scene, *first, *low, color);
                    whisker(scene, *third, *high, color);
                    scene.line([(x(*median), y - half), (x(*median), y + half)], INK, 2.0);
                    let centers = distinct(outliers.iter().map(|value| (x(*value), y)).collect());
                    scene.shapes.push(Shape::Dots { centers, color, radius: 2.0, opacity: 0.6 });
                }
            }
        }
        if !axis.is_log && matches!(rows[0].mark, Mark::Bar { .. }) {
            scene.line([(x(0.0), area.top), (x(0.0), area.bottom)], FAINT, 1.0);
        }
    }
}

fn draw_axes(scene: &mut Scene, x: &Axis, y: &Axis, names: &[String], height: f64) -> Area {
    let ticks = y.ticks((height / 45.0) as usize);
    let left = MARGIN + 28.0 + widest(ticks.iter().map(|(_, text)| text), SMALL.size);
    let area = Area { left, right: scene.width - 2.0 * MARGIN, top: scene.height, bottom: scene.height + height };
    for (place, text) in &ticks {
        scene.line([(left, area.y(*place)), (area.right, area.y(*place))], GRID, 1.0);
        scene.text((left - 6.0, area.y(*place) + 4.0), text, SMALL, Anchor::End, f64::INFINITY);
    }
    scene.text((MARGIN + 10.0, area.y(0.5)), &y.caption(), LABEL, Anchor::Upright, height);
    draw_bottom_axis(scene, x, names, area);
    area
}

fn draw_bottom_axis(scene: &mut Scene, axis: &Axis, names: &[String], area: Area) {
    let length = area.right - area.left;
    for (place, text) in ticks_along(axis, names, length, |text| font::width(text, SMALL.size) + 20.0) {
        let (x, half) = (area.x(place), font::width(&text, SMALL.size) / 2.0);
        scene.line([(x, area.top), (x, area.bottom)], GRID, 1.0);
        let at = (x.min(scene.width - half - 2.0).max(half + 2.0), area.bottom + 16.0);
        scene.text(at, &text, SMALL, Anchor::Middle, f64::INFINITY);
    }
    scene.line([(area.left, area.bottom), (area.right, area.bottom)], FAINT, 1.0);
    scene.text((area.x(0.5), area.bottom + 36.0), &axis.caption(), LABEL, Anchor::Middle, length);
    scene.height = area.bottom + FOOT;
}

fn draw_series(scene: &mut Scene, kind: Kind, points: Vec<Point>, color: Color, area: Area) {
    let few = points.len() <= 100;
    match kind {
        Kind::Histogram => {
            for top in points.windows(2).filter(|ends| ends[0].1 == ends[1].1 && ends[0].1 < area.bottom) {
                scene.fill(top[0], (top[1].0, area.bottom), color, 0.35, None);
            }
            // Empty bins get no outline, which would hide the other series' along the bottom.
            for hill in points.chunk_by(|a, b| a.1 < area.bottom || b.1 < area.bottom).filter(|hill| hill.len() > 1) {
                scene.line(hill, color, 1.4);
            }
        }
        Kind::Scatter => {
            let (radius, opacity) = if few { (3.5, 0.85) } else { (2.2, 0.5) };
            scene.shapes.push(Shape::Dots { centers: distinct(points), color, radius, opacity });
        }
        _ => {
            scene.line(thinned(&points), color, if few || kind == Kind::Ecdf { 2.0 } else { 1.2 });
            if few && kind == Kind::Line {
                scene.shapes.push(Shape::Dots { centers: points, color, radius: 3.0, opacity: 1.0 });
            }
        }
    }
}

/// One point for each pixel, so that a million rows make a file of bounded size.
fn distinct(mut points: Vec<Point>) -> Vec<Point> {
    let mut seen = FxHashSet::default();
    points.retain(|(x, y)| seen.insert((*x as i32, *y as i32)));
    points
}

/// The first, lowest, highest and last point of each half pixel across, which look the same as all of them.
fn thinned(points: &[Point]) -> Vec<Point> {
    let mut kept = Vec::new();
    for column in points.chunk_by(|a, b| (a.0 * 2.0) as i64 == (b.0 * 2.0) as i64) {
        match column {
            [first, _, _, _, .., last] => {
                let (least, most) = extent(column.iter().map(|point| point.1));
                kept.extend([*first, (first.0, most), (last.0, least), *last]);
            }
            _ => kept.extend(column),
        }
    }
    kept
}
