//! Flame graphs, one for each event: callers below, callees above in order of name, and width by weight.

use std::borrow::Cow;
use std::collections::BTreeSet;

use perfql_base::stacks::{FunctionId, Matching};
use perfql_udf::stacks::{CallTree, Node};
use serde_json::json;

use super::{Stacks, difference};
use crate::canvas::{Anchor, Color, Font, INK, LABEL, MARGIN, SMALL, Scene, TITLE};
use crate::text::{brief, fitted, padded_name, printable};
use crate::units::Unit;
use crate::{Options, Result, escape_html};

const ROW: f64 = 17.0;
/// Frames past this depth are left out of SVG and PNG, with a note.
const DEEPEST: usize = 256;

struct Span {
    /// `None` for the root, which stands for all the stacks.
    function: Option<FunctionId>,
    depth: usize,
    start: f64,
    total: f64,
    color: Color,
    /// In a differential graph, how it differs from the baseline.
    change: Option<String>,
}

struct Flame<'a> {
    labels: &'a [Cow<'a, str>],
    measure: String,
    unit: Unit,
    /// Each before its callees, and so the root first.
    spans: Vec<Span>,
}

fn flames<'a>(stacks: &Stacks, labels: &'a [Cow<'a, str>], options: &Options) -> Vec<Flame<'a>> {
    let functions = stacks.functions();
    let matches = match options.baseline {
        Some(_) => difference::by_name(labels),
        None => functions.matched(Matching::AnyBinary),
    };
    let order = |node: &Node<f64>| (&labels[node.function as usize], functions.sort_key(node.function));
    let in_order = |tree: &CallTree<f64>| tree.depth_first(|a, b| order(a).cmp(&order(b)));
    let mut flames = Vec::new();
    for event in &stacks.events {
        let ((measure, unit), tree) = (stacks.measure(event), event.tree.regrouped(&matches));
        let Some(baseline) = &options.baseline else {
            flames.push(Flame { labels, measure, unit, spans: spans_of(&in_order(&tree), labels) });
            continue;
        };
        let (before, candidates): (Vec<_>, Vec<_>) =
            difference::sides(&tree).into_iter().partition(|(name, _)| labels[*name as usize] == **baseline);
        let Some((_, before)) = before.first() else { continue };
        for (name, after) in &candidates {
            let nodes = in_order(after);
            let mut spans = spans_of(&nodes, labels);
            let whole = before.nodes().iter().map(|node| node.cost.own).sum();
            let earlier = [whole].into_iter().chain(difference::totals_in(before, nodes.iter().map(|(node, _)| node)));
            let totals: Vec<(f64, f64)> = earlier.zip(spans.iter().map(|span| span.total)).collect();
            for ((span, color), (before, after)) in spans.iter_mut().zip(difference::colors(&totals)).zip(totals) {
                (span.color, span.change) = (color, Some(difference::describe(before, after)));
            }
            let measure =
                format!("{measure} of {} against {baseline} (red is more, blue less)", labels[*name as usize]);
            flames.push(Flame { labels, measure, unit, spans });
        }
    }
    flames
}

/// Fails unless the option `baseline` leaves something to draw.
pub fn check_baseline(stacks: &Stacks, options: &Options) -> Result<()> {
    let Some(baseline) = &options.baseline else { return Ok(()) };
    let labels = stacks.labels();
    if flames(stacks, &labels, options).is_empty() {
        let outermost = stacks.events.iter().flat_map(|event| event.tree.nodes()).filter(|node| node.parent.is_none());
        let names = BTreeSet::from_iter(outermost.map(|node| &*labels[node.function as usize]));
        fail!(
            "a difference needs stacks of '{baseline}' and of another series. There are: {}",
            Vec::from_iter(names).join(", ")
        );
    }
    Ok(())
}

/// `nodes` are depth first, each with its depth.
fn spans_of(nodes: &[(Node<f64>, u32)], labels: &[Cow<str>]) -> Vec<Span> {
    let mut spans =
        vec![Span { function: None, depth: 0, start: 0.0, total: 0.0, color: color_of("all"), change: None }];
    // For each span, where its next callee begins.
    let mut next_starts = vec![0.0];
    for (node, depth) in nodes {
        let caller = node.parent.map_or(0, |parent| parent as usize + 1);
        let (start, total, color) = (next_starts[caller], node.cost.total, color_of(&labels[node.function as usize]));
        next_starts[caller] += total;
        next_starts.push(start);
        spans.push(Span {
            function: Some(node.function),
            depth: *depth as usize + 1,
            start,
            total,
            color,
            change: None,
        });
    }
    spans[0].total = next_starts[0];
    spans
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

impl Span {
    /// What follows its amount.
    fn remark(&self) -> String {
        self.change.as_ref().map(|change| format!(", {change}")).unwrap_or_default()
    }
}

impl Flame<'_> {
    fn name(&self, span: &Span) -> &str {
        span.function.map_or("all", |id| &self.labels[id as usize])
    }

    fn heading(&self) -> String {
        format!("{}: {}{}", self.measure, self.unit.write(self.spans[0].total), self.spans[0].remark())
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
    for flame in flames(stacks, &stacks.labels(), options) {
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
            let tip =
                format!("{name} ({}, {:.2}%{})", flame.unit.write(span.total), 100.0 * width / length, span.remark());
            let gap = (width / 4.0).min(1.0);
            scene.fill((MARGIN + from, y - ROW + 1.0), (MARGIN + to - gap, y), span.color, 1.0, Some(tip));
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
    let flames = flames(stacks, &labels, options);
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
            let share = match &span.change {
                Some(change) => format!("{name} {change}"),
                None => format!("{name} {:.1}%", 100.0 * span.total / flame.spans[0].total),
            };
            let room = to.saturating_sub(from + 1);
            let text = if fitted(&share, room) == share { &share } else { name };
            let cells = match has_colors {
                true => {
                    format!("\x1b[38;5;16;48;5;{}m▏{}\x1b[0m", span.color.in_terminal(), padded_name(text, room))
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
        let row = |span: &Span| match span.change {
            Some(_) => json!([name(span), span.depth, span.total, span.color.to_string(), span.remark()]),
            None => json!([name(span), span.depth, span.total]),
        };
        let spans: Vec<_> = flame.spans.iter().map(row).collect();
        json!({"heading": printable(&flame.heading()), "multiples": flame.unit.multiples(), "spans": spans})
    };
    let names = || ["all"].into_iter().chain(labels.iter().map(|label| &**label));
    let data = json!({
        "names": names().map(printable).collect::<Vec<_>>(),
        "briefs": names().map(|name| printable(&brief(name)).into_owned()).collect::<Vec<_>>(),
        "colors": names().map(|name| color_of(name).to_string()).collect::<Vec<_>>(),
        "graphs": flames(stacks, &labels, options).iter().map(graph).collect::<Vec<_>>(),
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
