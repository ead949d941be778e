//! Folded stacks: `main;parse;read 250000` on each line.

use std::collections::BTreeMap;

use super::Stacks;
use crate::Result;
use crate::text::printable;

pub fn write(stacks: &Stacks) -> Result<String> {
    if stacks.events.len() > 1 {
        let names: Vec<_> = stacks.events.iter().map(|event| event.name.as_deref().unwrap_or("NULL")).collect();
        fail!(
            "folded stacks hold one event, and the rows have {}. Choose one with WHERE, or OPTIONS (event '{}')",
            names.join(", "),
            names[0]
        );
    }
    // The format has no escapes, and a semicolon would split `[u8; 4]` into two frames.
    let names: Vec<String> = stacks.labels().iter().map(|label| printable(label).replace(';', ":")).collect();
    // Functions that share a name make equal lines.
    let mut weights = BTreeMap::<String, f64>::new();
    for event in &stacks.events {
        for node in event.leaves() {
            let mut path: Vec<&str> = event.tree.stack(node).map(|id| names[id as usize].as_str()).collect();
            path.reverse();
            *weights.entry(path.join(";")).or_default() += node.cost.own;
        }
    }
    Ok(weights.iter().map(|(path, weight)| format!("{path} {weight}\n")).collect())
}
