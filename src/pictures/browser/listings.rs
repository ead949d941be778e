//! The instructions of the costliest functions, and which of them each frame is at.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use arrow::array::{Array, AsArray, RecordBatch, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use perfql_base::columns::Columns;
use perfql_base::stacks::{Functions, integers, texts};
use rustc_hash::FxHashMap;

use super::collected::{Code, Collected, Frame};
use crate::{Error, Result};

/// How many functions are listed for their own cost, and how many for their cost with callees. The views share these.
const HOTTEST: usize = 600;
const WIDEST: usize = 200;

/// A listing, and an instruction's position in its function.
pub type InstructionId = (u32, u32);

pub struct Instruction {
    /// In its function, of which a long one has only some instructions.
    pub position: u32,
    pub address: u64,
    pub assembly: String,
    pub block: i64,
    pub callee: Option<String>,
    pub line: Option<(String, i64)>,
}

pub struct Listing {
    pub file: String,
    pub name: String,
    pub instructions: Vec<Instruction>,
}

#[derive(Default)]
struct Addresses {
    starts: FxHashMap<u64, InstructionId>,
    /// The calls, by the addresses that they return to.
    returns: FxHashMap<u64, InstructionId>,
}

#[derive(Default)]
pub struct Listings {
    pub all: Vec<Listing>,
    /// By file and build id.
    builds: FxHashMap<(String, Option<String>), Addresses>,
}

/// The functions that are worth listing.
fn costliest_code(collected: &Collected) -> BTreeSet<Code> {
    let mut chosen = BTreeSet::new();
    for view in &collected.views {
        // A stack's first code of user space is where it was, even if it was in the kernel.
        let (mut own, mut total) = (FxHashMap::<Code, f64>::default(), FxHashMap::<Code, f64>::default());
        for (stack, &weight) in &view.stacks {
            let mut codes: Vec<Code> = stack.iter().filter_map(|frame| collected.frame(*frame).code).collect();
            if let Some(leaf) = codes.first() {
                *own.entry(*leaf).or_default() += weight as f64;
            }
            codes.sort_unstable();
            codes.dedup();
            codes.into_iter().for_each(|code| *total.entry(code).or_default() += weight as f64);
        }
        for (costs, most) in [(own, HOTTEST), (total, WIDEST)] {
            let mut costs: Vec<_> = costs.into_iter().collect();
            costs.sort_by_key(|(code, cost)| (Reverse(*cost as i64), *code));
            chosen.extend(costs.into_iter().take(most.div_ceil(collected.views.len())).map(|(code, _)| code));
        }
    }
    chosen
}

/// How many functions to list, and the places in them at which there are frames, as rows of samples.
pub fn wanted(collected: &Collected) -> Result<(usize, RecordBatch)> {
    let (chosen, places) = (costliest_code(collected), collected.places());
    let mut rows = BTreeSet::new();
    for frame in &collected.frames.values {
        if let (Some(code), Some(address)) = (frame.code, frame.address)
            && chosen.contains(&code)
        {
            // The byte before a return address is in the call.
            rows.insert((code, address.saturating_sub(frame.is_return.into())));
        }
    }
    let rows = Vec::from_iter(rows);
    let batch = Columns::of(&rows)
        .column("file", |(code, _)| places.text(Some(code.file)))
        .column("build_id", |(code, _)| places.text(code.build_id))
        .column("address", |(_, address)| *address)
        .column("symbol", |(code, _)| places.text(code.symbol))
        .into_batch()
        .map_err(|error| Error(error.to_string()))?;
    Ok((chosen.len(), batch))
}

impl Listings {
    pub fn new(batches: &[RecordBatch]) -> Result<Self> {
        let mut listings = Self::default();
        batches.iter().try_for_each(|batch| listings.add(batch))?;
        Ok(listings)
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let column = |name: &str| batch.schema_ref().index_of(name).map(|position| batch.column(position));
        let text = |name| texts(column(name)?);
        let number = |name| integers(column(name)?);
        let (files, build_ids, names) = (text("file")?, text("build_id")?, text("name")?);
        let (assembly, mnemonics) = (text("assembly")?, text("mnemonic")?);
        let (callees, source_files) = (text("callee")?, text("source_file")?);
        let (sizes, blocks, lines) = (number("size")?, number("block")?, number("line")?);
        let positions = number("index")?;
        let addresses = cast(column("address")?, &DataType::UInt64)?;
        for (row, &address) in addresses.as_primitive::<UInt64Type>().values().iter().enumerate() {
            let optional = |column: &StringViewArray| column.is_valid(row).then(|| column.value(row).to_owned());
            let (file, name) = (files.value(row), names.value(row));
            if self.all.last().is_none_or(|listing| listing.name != name) {
                self.all.push(Listing { file: file.into(), name: name.into(), instructions: Vec::new() });
            }
            let (listing, position) = (self.all.len() - 1, positions.value(row) as u32);
            let id = (listing as u32, position);
            self.all[listing].instructions.push(Instruction {
                position,
                address,
                assembly: assembly.value(row).into(),
                block: blocks.value(row),
                callee: optional(&callees),
                line: optional(&source_files).zip(lines.is_valid(row).then(|| lines.value(row))),
            });
            let build = self.builds.entry((file.into(), optional(&build_ids))).or_default();
            build.starts.insert(address, id);
            if mnemonics.is_valid(row) && mnemonics.value(row) == "call" {
                build.returns.insert(address.wrapping_add(sizes.value(row) as u64), id);
            }
        }
        Ok(())
    }

    /// The call that a frame is in, or else the instruction at which it was interrupted.
    pub fn find(&self, frame: &Frame, places: &Functions) -> Option<InstructionId> {
        let (code, address) = (frame.code?, frame.address?);
        let key = (places.text(Some(code.file))?.to_owned(), places.text(code.build_id).map(String::from));
        let build = self.builds.get(&key)?;
        let call = if frame.is_return { build.returns.get(&address) } else { None };
        call.or_else(|| build.starts.get(&address)).copied()
    }
}
