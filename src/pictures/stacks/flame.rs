//! Flame graphs, one for each event: callers below, callees above in order of name, and width by weight.

use std::borrow::Cow;

use perfql_base::stacks::{FunctionId, Matching};
use perfql_udf::stacks::Node;
use serde_json::json;

use super::{Event, Stacks};
use crate::canvas::{Anchor, Color, Font, INK, LABEL, MARGIN, SMALL, Scene, TITLE};
use crate::text::{brief, fitted, padded_name, printable};
use crate::units::Unit;
use crate::{Options, escape_html};

const ROW: f64 = 17.0;
/// Frames past this depth are left out of SVG and PNG, with a note.
const DEEPEST: usize = 256;

struct Span {
    /// `None` for the root, which stands for all the stacks.
    function: Option<FunctionId>,
    depth: usize,
    start: f64,
    total: f64,
}

struct Flame<'a> {
    labels: &'a [Cow<'a, str>],
    measure: String,
    unit: Unit,
    /// Each before its callees, and so the root first.
    spans: Vec<Span>,
}

fn flames<'a>(stacks: &Stacks, labels: &'a [Cow<'a, str>]) -> Vec<Flame<'a>> {
    let functions = stacks.functions();
    let matches = functions.matched(Matching::AnyBinary);
    let order = |node: &Node<f64>| (&labels[node.function as usize], functions.sort_key(node.function));
    let flame = |event: &Event| {
        let mut spans = vec![Span { function: None, depth: 0, start: 0.0, total: 0.0 }];
        // For each span, where its next callee begins.
        let mut next_starts = vec![0.0];
        for (node, depth) in event.tree.regrouped(&matches).depth_first(|a, b| order(a).cmp(&order(b))) {
            let caller = node.parent.map_or(0, |parent| parent as usize + 1);
            let (start, total) = (next_starts[caller], node.cost.total);
            next_starts[caller] += total;
            next_starts.push(start);
            spans.push(Span { function: Some(node.function), depth: depth as usize + 1, start, total });
        }
        spans[0].total = next_starts[0];
        let (measure, unit) = stacks.measure(event);
        Flame { labels, measure, unit, spans }
    };
    stacks.events.iter().map(flame).collect()
}

/// Warm, and the same for a name in every graph. What has no name is grey.
fn color_of(name: &str) -> Color {
    let [a, b, c, _] = crc32fast::hash(name.as_bytes()).to_le_bytes();
    match name {
        "all" => Color(0xdd, 0xe1, 0xe6),
        _ if name.starts_with('[') => Color(0xc8, 0xcc, 0xd2),
        _ => Color(236 + a % 20, 130 + b % 96, 64 + c % 48),
    }
}

impl Flame<'_> {
    fn name(&self, span: &Span) -> &str {
        span.function.map_or("all", |id| &self.labels[id as usize])
    }

    fn heading(&self) -> String {
        format!("{}: {}", self.measure, self.unit.write(self.spans[0].total))
    }

    /// The spans that are at least `least` wide when the whole is `length`, each with its two ends.
    fn placed(&self, length: f64, least: f64) -> impl Iterator<Item = (&Span, f64, f64)> {
        let scale = length / self.spans[0].total;
        let wide = self.spans.iter().filter(move |span| span.total * scale >= least);
        wide.map(move |span| (span, span.start * scale, (span.start + span.total) * scale))
    }
}

pub fn scene(stacks: &Stacks, options: &Options) -> Scene {
    let mut scene = Scene::new(options.width.unwrap_or(1200));
    scene.height = MARGIN / 2.0;
    options.title.iter().for_each(|title| scene.paragraph(title, TITLE));
    let length = scene.width - 2.0 * MARGIN;
    for flame in flames(stacks, &stacks.labels()) {
        scene.paragraph(&flame.heading(), LABEL);
        let depth = flame.placed(length, 0.2).map(|(span, ..)| span.depth).max().unwrap_or(0);
        if depth > DEEPEST {
            scene.paragraph(
                &format!("Only the outermost {DEEPEST} of {depth} frames are shown; HTML has them all."),
                SMALL,
            );
        }
        let bottom = (scene.height + 4.0 + ROW * (depth.min(DEEPEST) + 1) as f64).round();
        for (span, from, to) in flame.placed(length, 0.2).filter(|(span, ..)| span.depth <= DEEPEST) {
            let (name, y, width) = (flame.name(span), bottom - ROW * span.depth as f64, to - from);
            let tip = format!("{name} ({}, {:.2}%)", flame.unit.write(span.total), 100.0 * width / length);
            let gap = (width / 4.0).min(1.0);
            scene.fill((MARGIN + from, y - ROW + 1.0), (MARGIN + to - gap, y), color_of(name), 1.0, Some(tip));
            if width > 28.0 {
                scene.name(
                    (MARGIN + from + 3.0, y - 4.0),
                    name,
                    Font { size: 11.0, color: INK },
                    Anchor::Start,
                    width - 7.0,
                );
            }
        }
        scene.height = bottom + MARGIN / 2.0;
    }
    stacks.notes().iter().for_each(|note| scene.paragraph(note, SMALL));
    scene.height += MARGIN / 2.0;
    scene
}

pub fn terminal(stacks: &Stacks, options: &Options, width: usize, height: usize, has_colors: bool) -> String {
    let mut lines: Vec<String> = options.title.iter().map(|title| fitted(title, width)).collect();
    let labels = stacks.labels();
    let flames = flames(stacks, &labels);
    let room = (height / flames.len()).saturating_sub(3).max(4);
    for flame in flames {
        let spans: Vec<_> = flame.placed(width as f64, 1.0).filter(|(span, ..)| span.depth > 0).collect();
        let depth = spans.iter().map(|(span, ..)| span.depth).max().unwrap_or(0);
        // Where not all fit, the outer frames that every stack has say least.
        let shared = spans.iter().filter(|(span, ..)| span.total == flame.spans[0].total).count();
        let skipped = depth.saturating_sub(room).min(shared);
        let mut rows = vec![(String::new(), 0); (depth - skipped).min(room)];
        for (span, from, to) in spans {
            let Some((row, used)) = span.depth.checked_sub(skipped + 1).and_then(|row| rows.get_mut(row)) else {
                continue;
            };
            let (from, to, name) = ((from.round() as usize).max(*used), to.round() as usize, flame.name(span));
            let share = format!("{name} {:.1}%", 100.0 * span.total / flame.spans[0].total);
            let room = to.saturating_sub(from + 1);
            let text = if fitted(&share, room) == share { &share } else { name };
            let cells = match has_colors {
                true => {
                    format!("\x1b[38;5;16;48;5;{}m▏{}\x1b[0m", color_of(name).in_terminal(), padded_name(text, room))
                }
                false if room > 0 => format!("[{}]", padded_name(text, room - 1)),
                false => "|".into(),
            };
            if to > from {
                row.extend([" ".repeat(from - *used), cells]);
                *used = to;
            }
        }
        lines.push(fitted(&flame.heading(), width));
        if rows.len() < depth {
            lines.push(fitted(
                &format!("Frames {} to {} of {depth} fit here.", skipped + 1, skipped + rows.len()),
                width,
            ));
        }
        lines.extend(rows.into_iter().rev().map(|(row, _)| row));
    }
    lines.extend(stacks.notes().iter().map(|note| fitted(note, width)));
    lines.iter().flat_map(|line| [line.as_str(), "\n"]).collect()
}

pub fn html(stacks: &Stacks, options: &Options) -> String {
    let labels = stacks.labels();
    let graph = |flame: &Flame| {
        // The root's name comes first in the page's list.
        let name = |span: &Span| span.function.map_or(0, |id| id + 1);
        let spans: Vec<_> = flame.spans.iter().map(|span| json!([name(span), span.depth, span.total])).collect();
        json!({"heading": printable(&flame.heading()), "multiples": flame.unit.multiples(), "spans": spans})
    };
    let names = || ["all"].into_iter().chain(labels.iter().map(|label| &**label));
    let data = json!({
        "names": names().map(printable).collect::<Vec<_>>(),
        "briefs": names().map(|name| printable(&brief(name)).into_owned()).collect::<Vec<_>>(),
        "colors": names().map(|name| color_of(name).to_string()).collect::<Vec<_>>(),
        "graphs": flames(stacks, &labels).iter().map(graph).collect::<Vec<_>>(),
    });
    let paragraph = |tag: &str, text: &str| format!("<{tag}>{}</{tag}>", escape_html(&printable(text)));
    // Without a `<`, no name can end the script or open a comment.
    format!(
        "<div class=\"perfql-flames\"><style>{}</style>{}<noscript>This flame graph needs JavaScript.</noscript>\n\
         <script>({})(document.currentScript.parentElement, {});</script>{}</div>\n",
        include_str!("flame.css"),
        options.title.as_ref().map(|title| paragraph("h3", title)).unwrap_or_default(),
        include_str!("flame.js").trim_end(),
        data.to_string().replace('<', "\\u003c"),
        stacks.notes().iter().map(|note| paragraph("p", note)).collect::<String>(),
    )
}
