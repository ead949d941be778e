//! Whether a function has other instructions on one side than on the other.

use std::collections::{BTreeMap, BTreeSet};

use perfql_base::Job;
use perfql_base::stacks::FunctionId;
use perfql_binary::{Disassembler, Image, SymbolKind, cold_parent};
use perfql_udf::stacks::without_clone_suffix;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{CostSummary, Match};
use crate::names::Names;

/// From build id to path.
type Builds<'a> = BTreeMap<&'a str, &'a str>;
/// For each name, the hashes of the functions and clones that have it.
type Hashes<'a> = FxHashMap<&'a str, BTreeSet<u64>>;

pub struct CodeChanges<'a> {
    summaries: [&'a CostSummary; 2],
    builds: [Builds<'a>; 2],
    /// For each build that only one side has. `None` where it cannot be read.
    hashes: FxHashMap<&'a str, Option<Hashes<'a>>>,
}

fn build_of(summary: &CostSummary, function: FunctionId) -> Option<(&str, &str)> {
    let functions = &summary.reader.functions;
    functions.text(functions[function].build_id).zip(functions.file(function))
}

impl<'a> CodeChanges<'a> {
    pub fn new(summaries: [&'a CostSummary; 2], matches: &[Match<'a>], job: &Job) -> Self {
        let builds: [Builds; 2] =
            summaries.map(|summary| summary.reader.functions.ids().filter_map(|id| build_of(summary, id)).collect());
        let (names, wanted) = (Names::new(job.clone()), matches.iter().filter_map(|found| found.symbol).collect());
        let is_shared = |build_id: &str| builds.iter().all(|side| side.contains_key(build_id));
        let unshared = builds.iter().flatten().filter(|(build_id, _)| !is_shared(build_id));
        let hashes = unshared.map(|(build_id, path)| (*build_id, hashes_in(&names, build_id, path, &wanted))).collect();
        Self { summaries, builds, hashes }
    }

    /// `None` where a binary is missing, has no build id, or is not for x86-64.
    pub fn has_changed(&self, function: &Match) -> Option<bool> {
        let name = function.symbol?;
        let sampled_in = |side: usize| -> Option<Vec<&str>> {
            function.copies[side].iter().map(|id| Some(build_of(self.summaries[side], *id)?.0)).collect()
        };
        let sampled = [sampled_in(0)?, sampled_in(1)?];
        if sampled.iter().flatten().all(|build_id| !self.hashes.contains_key(build_id)) {
            return Some(false);
        }
        // A side that has no sample in the function may have it all the same, so all its own builds are looked at.
        let hashes_on = |side: usize| -> Option<BTreeSet<u64>> {
            let mut all = BTreeSet::new();
            for build in self.builds[side].keys().filter_map(|build_id| self.hashes.get(build_id)) {
                all.extend(build.as_ref()?.get(name).into_iter().flatten());
            }
            (!all.is_empty() || sampled[side].is_empty() && !self.builds[side].is_empty()).then_some(all)
        };
        Some(hashes_on(0)? != hashes_on(1)?)
    }
}

fn hashes_in<'a>(names: &Names, build_id: &str, path: &str, wanted: &FxHashSet<&'a str>) -> Option<Hashes<'a>> {
    let binary = names.build(build_id, path)?;
    let image = Image::of(&binary.elf);
    let (disassembler, mut hashes) = (Disassembler::new(&image), Hashes::default());
    for symbol in binary.symbols().iter().filter(|symbol| symbol.kind == SymbolKind::Function) {
        // A cold part is hashed with its function.
        if cold_parent(&symbol.name).is_none()
            && let Some(name) = wanted.get(without_clone_suffix(&symbol.readable_name(), |_| false))
        {
            // A debug file has the names, but not the code.
            image.code_at(symbol.address)?;
            hashes.entry(name).or_default().insert(disassembler.code_hash(symbol.address)?);
        }
    }
    Some(hashes)
}
