//! `analyze(target)`: one row for each instruction.

use std::collections::BTreeSet;

use arrow::datatypes::SchemaRef;
use iced_x86::Instruction;
use perfql_base::columns::Columns;
use perfql_base::{Job, Measurement, Output, Result, failure};
use perfql_binary::{Cost, CostModel, Disassembler, ElfAddress, Image, SourceLine, Syntax, cpu_name, demangle};
use perfql_explore::{Access, Exploration};
use perfql_linux::topology;
use perfql_samples::names::source_lines;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::scope::{Piece, Scope};
use super::{ARGUMENT_NAMES, Exploring, memory_column, report_gaps};
use crate::target::locate;

const BATCH_ROWS: usize = 8192;
/// Exploring takes far longer than listing, so its rows are emitted sooner.
const EXPLORED_BATCH_ROWS: usize = 512;
const MAX_ACCESSES: usize = 64;
/// A binary of this size has about a million instructions.
const LARGE_FILE_BYTES: u64 = 8 << 20;

pub struct Analyze {
    pub exploring: Exploring,
    /// One of `CostModel::cpus`.
    pub cpu_model: Option<&'static str>,
    /// Whether a whole file's functions come in order of name, and not of address.
    pub is_by_name: bool,
}

/// What the paths through one instruction have in common.
#[derive(Clone, Default)]
struct Reach {
    arguments: [Option<BTreeSet<i64>>; 6],
    memory: Vec<Access>,
}

/// Fields that the statement does not read stay empty.
#[derive(Default)]
pub(super) struct Row<'a> {
    name: &'a str,
    symbol: Option<String>,
    index: i64,
    pub address: u64,
    encoding: &'a [u8],
    assembly: String,
    mnemonic: Option<String>,
    cost: Option<Cost>,
    block: i64,
    target: Option<u64>,
    callee: Option<String>,
    pub source: Option<SourceLine>,
    pub source_text: Option<String>,
    reach: Reach,
}

pub(super) fn columns<'a>(rows: &'a [Row<'a>], file: Option<&str>, build_id: Option<&str>) -> Columns<'a, Row<'a>> {
    let values = |row: &Row, at: usize| {
        row.reach.arguments[at].as_ref().map(|values| values.iter().copied().collect::<Vec<i64>>())
    };
    let data = |data: Columns<'a, Row<'a>>| {
        (0..).zip(ARGUMENT_NAMES).fold(data, |data, (at, name)| data.column(name, |row| values(row, at)))
    };
    Columns::of(rows)
        .column("file", |_| file)
        .column("build_id", |_| build_id)
        .column("name", |row| row.name)
        .column("symbol", |row| row.symbol.as_deref())
        .column("index", |row| row.index)
        .column("address", |row| row.address)
        .column("encoding", |row| row.encoding)
        .column("size", |row| row.encoding.len() as i64)
        .column("assembly", |row| row.assembly.as_str())
        .column("mnemonic", |row| row.mnemonic.as_deref())
        .column("latency", |row| row.cost.map(|cost| f64::from(cost.latency)))
        .column("throughput", |row| row.cost.map(|cost| cost.throughput))
        .column("uops", |row| row.cost.map(|cost| i64::from(cost.uops)))
        .column("block", |row| row.block)
        .column("target", |row| row.target)
        .column("callee", |row| row.callee.as_deref())
        .column("source_file", |row| row.source.as_ref().map(|source| &*source.file))
        .column("line", |row| row.source.as_ref().and_then(|source| source.line).map(i64::from))
        .column("source_text", |row| row.source_text.as_deref())
        .nested("data", data)
        .array("memory", memory_column(rows.iter().map(|row| &row.reach.memory[..])))
}

pub(super) fn cost_model(named: Option<&str>, job: &Job) -> Result<CostModel> {
    let name = named.unwrap_or_else(|| {
        let cpu = topology::Model::get();
        let (name, is_exact) =
            cpu_name(cpu.vendor.as_deref().unwrap_or(""), cpu.family.unwrap_or(0), cpu.model.unwrap_or(0));
        if !is_exact {
            let cpu = cpu.name.as_deref().unwrap_or("this CPU");
            job.notice(format!(
                "{cpu} has no cost model, so the figures are those of {name}; choose another with cpu_model"
            ));
        }
        name
    });
    CostModel::named(name).ok_or_else(|| failure!("there is no cost model for {name}"))
}

/// For each instruction that a path reaches, and for the others.
fn reach(exploration: &Exploration) -> (FxHashMap<ElfAddress, Reach>, Reach) {
    let is_read = |at: usize| exploration.paths.iter().any(|path| path.arguments[at].is_some());
    let unreached = Reach { arguments: std::array::from_fn(|at| is_read(at).then(BTreeSet::new)), memory: Vec::new() };
    let mut reached = FxHashMap::<ElfAddress, Reach>::default();
    for path in &exploration.paths {
        for address in path.addresses.iter().collect::<BTreeSet<_>>() {
            let lists = &mut reached.entry(*address).or_insert_with(|| unreached.clone()).arguments;
            lists
                .iter_mut()
                .zip(path.arguments)
                .for_each(|(list, value)| list.iter_mut().for_each(|list| list.extend(value)));
        }
        for (address, access) in &path.accesses {
            let memory = &mut reached.entry(*address).or_default().memory;
            if memory.len() < MAX_ACCESSES && !memory.contains(access) {
                memory.push(*access);
            }
        }
    }
    (reached, unreached)
}

/// The function that a call, or a jump out of its own function, goes to.
fn callee(image: &Image, instruction: &Instruction) -> Option<String> {
    let own = || {
        let target = image.branch_target(instruction)?;
        Some(image.elf()?.function_at(target).filter(|symbol| symbol.address == target)?.name.as_str())
    };
    image.imported_callee(instruction).or_else(own).map(|name| demangle(name).into_owned())
}

/// The lines of the source files that are on this machine.
#[derive(Default)]
pub(super) struct SourceFiles(FxHashMap<String, Vec<String>>);

impl SourceFiles {
    pub fn text(&mut self, source: &SourceLine) -> Option<String> {
        let read = || {
            let bytes =
                std::path::Path::new(&*source.file).is_file().then(|| std::fs::read(&*source.file).ok()).flatten();
            String::from_utf8_lossy(&bytes.unwrap_or_default()).lines().map(|line| line.trim().to_owned()).collect()
        };
        self.0.entry(source.file.to_string()).or_insert_with(read).get(source.line?.checked_sub(1)? as usize).cloned()
    }
}

/// Makes the rows, with only what the statement reads.
pub(super) struct Lister<'a> {
    pub image: &'a Image<'a>,
    pub syntax: Option<Syntax>,
    pub costs: Option<CostModel>,
    pub names: bool,
}

impl<'a> Lister<'a> {
    /// `is_wanted` takes an instruction's position.
    pub fn rows<'b>(
        &mut self,
        piece: &'b Piece,
        exploration: &Exploration,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Vec<Row<'b>>
    where
        'a: 'b,
    {
        let (image, (mut reached, unreached)) = (self.image, reach(exploration));
        let mut last_symbol: Option<(&str, String)> = None;
        let row = |(index, (instruction, block)): (i64, (&Instruction, u32))| {
            let address = ElfAddress(instruction.ip());
            let encoding = image.code_at(address).and_then(|code| code.get(..instruction.len())).unwrap_or_default();
            let symbol = if self.names { image.elf().and_then(|elf| elf.function_at(address)) } else { None };
            if symbol.map(|symbol| &*symbol.name) != last_symbol.as_ref().map(|(mangled, _)| *mangled) {
                last_symbol = symbol.map(|symbol| (&*symbol.name, symbol.readable_name().into_owned()));
            }
            Row {
                name: &piece.name,
                symbol: last_symbol.as_ref().map(|(_, name)| name.clone()),
                index,
                address: address.0,
                encoding,
                assembly: self.syntax.as_mut().map(|syntax| syntax.assembly(instruction, encoding)).unwrap_or_default(),
                mnemonic: self.syntax.as_mut().and_then(|syntax| syntax.mnemonic(instruction)),
                cost: self.costs.as_mut().and_then(|costs| costs.cost(instruction)),
                block: block.into(),
                target: image.branch_target(instruction).map(|target| target.0),
                callee: self.names.then(|| callee(image, instruction)).flatten(),
                reach: reached.remove(&address).unwrap_or_else(|| unreached.clone()),
                ..Row::default()
            }
        };
        let all = (0..).zip(piece.listing.instructions.iter().zip(piece.listing.blocks()));
        all.filter(|(index, _)| is_wanted(*index as usize)).map(row).collect()
    }
}

impl Measurement for Analyze {
    fn schema(&self) -> SchemaRef {
        columns(&[], None, None).schema()
    }

    fn is_large(&self) -> bool {
        locate(&self.exploring.target)
            .ok()
            .and_then(|path| path.metadata().ok())
            .is_some_and(|file| file.len() >= LARGE_FILE_BYTES)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let scope = Scope::resolve(&self.exploring.target, job)?;
        let (image, file) = (scope.image(), scope.binary().map(|binary| binary.path_text()));
        let wants = |columns: &[&str]| columns.iter().any(|column| output.wants(column));
        let mut requests = scope.requests(&self.exploring)?;
        requests.retain(|_| wants(&["data", "memory"]));
        let (wants_lines, wants_text) = (wants(&["source_file", "line", "source_text"]), wants(&["source_text"]));
        let mut lister = Lister {
            image: &image,
            syntax: wants(&["assembly", "mnemonic"]).then(Syntax::default),
            costs: wants(&["latency", "throughput", "uops"]).then(|| cost_model(self.cpu_model, job)).transpose()?,
            names: wants(&["symbol", "callee"]),
        };
        let (disassembler, mut files) = (Disassembler::new(&image), SourceFiles::default());
        let mut pieces: Vec<Piece> = scope.pieces(&disassembler).collect();
        if self.is_by_name {
            pieces.sort_by(|a, b| a.name.cmp(&b.name));
        }
        if pieces.iter().all(|piece| piece.listing.instructions.is_empty()) {
            job.notice(format!("{} has no instructions", self.exploring.target));
        }
        let addresses =
            pieces.iter().flat_map(|piece| &piece.listing.instructions).map(|instruction| ElfAddress(instruction.ip()));
        let sources = if wants_lines {
            scope.binary().map(|binary| source_lines(&binary.loadable_path(), addresses))
        } else {
            None
        };
        let (mut sources, mut rest) = (sources.transpose()?.into_iter().flatten(), &pieces[..]);
        while !rest.is_empty() {
            job.check_cancelled()?;
            job.progress("analyzing", (pieces.len() - rest.len()) as u64, pieces.len() as u64);
            let mut room = if requests.is_empty() { BATCH_ROWS } else { EXPLORED_BATCH_ROWS };
            let fits = |piece: &&Piece| {
                let left = room.saturating_sub(piece.listing.instructions.len());
                std::mem::replace(&mut room, left) > 0
            };
            let group;
            (group, rest) = rest.split_at(rest.iter().take_while(fits).count());
            let explorations: Vec<Exploration> =
                group.par_iter().map(|piece| piece.explore(&image, &requests, job)).collect();
            if !scope.is_whole_file() {
                report_gaps(&group[0].name, &explorations[0], job);
            }
            let mut rows: Vec<Row> = group
                .iter()
                .zip(&explorations)
                .flat_map(|(piece, found)| lister.rows(piece, found, |_| true))
                .collect();
            for (row, source) in rows.iter_mut().zip(&mut sources) {
                if wants_text {
                    row.source_text = source.as_ref().and_then(|source| files.text(source));
                }
                row.source = source;
            }
            output.emit(
                columns(&rows, file.as_deref(), scope.elf().and_then(|elf| elf.build_id.as_deref())).into_batch()?,
            )?;
        }
        Ok(())
    }
}
