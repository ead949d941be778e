//! The text around the source lines that have samples.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::collected::Collected;
use crate::text::{fitted, printable};

/// How many lines are kept on each side of one that has samples.
const CONTEXT: u32 = 20;
const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_COLUMNS: usize = 240;
const TAB_WIDTH: usize = 4;

/// The lines that a page wants of each source file.
#[derive(Default)]
pub struct Sources<'a> {
    wanted: BTreeMap<&'a str, BTreeSet<u32>>,
    pub line_count: usize,
}

fn modified(path: &str) -> Option<SystemTime> {
    std::fs::metadata(path).ok()?.modified().ok()
}

/// Debug information can name any path, and opening a device or a FIFO could block.
fn read(path: &str) -> Option<String> {
    let metadata = std::fs::metadata(path).ok()?;
    if !metadata.is_file() || !(1..=MAX_FILE_BYTES).contains(&metadata.len()) {
        return None;
    }
    Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned())
}

impl<'a> Sources<'a> {
    pub fn want(&mut self, file: &'a str, line: u32) {
        let lines = self.wanted.entry(file).or_default();
        let before = lines.len();
        lines.extend(line.saturating_sub(CONTEXT).max(1)..=line.saturating_add(CONTEXT));
        self.line_count += lines.len() - before;
    }

    /// Each file that is on this machine, by its path: its lines, and whether it was edited after it was compiled.
    pub fn json(&self, collected: &Collected) -> Value {
        let places = collected.places();
        let builds: BTreeSet<_> = places.ids().filter_map(|id| places.source_file(id).zip(places.file(id))).collect();
        // A binary may have been rebuilt since it was recorded.
        let recorded = collected.recordings.iter().filter_map(|path| modified(path)).min();
        let mut files = serde_json::Map::new();
        for (&path, wanted) in &self.wanted {
            let Some(text) = read(path) else { continue };
            let binaries = builds.range((path, "")..).take_while(|(source, _)| *source == path);
            let built = binaries.filter_map(|(_, binary)| modified(binary)).chain(recorded).min();
            let is_edited = built.is_some_and(|built| modified(path) > Some(built));
            let lines = (1..).zip(text.lines()).filter(|(number, _)| wanted.contains(number));
            let shown = |line: &str| fitted(&line.replace('\t', &" ".repeat(TAB_WIDTH)), MAX_COLUMNS);
            let lines: BTreeMap<u32, String> = lines.map(|(number, line)| (number, shown(line))).collect();
            files.insert(printable(path).into(), json!({"isEdited": is_edited, "lines": lines}));
        }
        files.into()
    }
}
