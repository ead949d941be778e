//! `paths(target)`: one row for each feasible path.

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use perfql_base::columns::{Columns, list_array};
use perfql_base::{Job, Measurement, Output, Result};
use perfql_binary::Disassembler;
use perfql_explore::{Access, Path};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::scope::{Piece, Scope};
use super::{ARGUMENT_NAMES, Exploring, memory_column, report_gaps};

/// Functions that are explored side by side, and then emitted.
const GROUP: usize = 16;

pub struct Paths(pub Exploring);

struct Row<'a> {
    name: &'a str,
    number: i64,
    path: Path,
    memory: Vec<Access>,
    exhaustive: bool,
}

/// What the path finds in memory, and what it leaves there. Reading back a write is neither.
fn footprint(path: &Path) -> Vec<Access> {
    let mut touched = FxHashSet::default();
    let is_first = |access: &&Access| {
        let bytes = access.address..access.address + u64::from(access.size);
        bytes.filter(|byte| touched.insert(*byte)).count() > 0 && !access.written
    };
    let accesses = || path.accesses.iter().map(|(_, access)| access);
    let mut reads: Vec<Access> = accesses().filter(is_first).copied().collect();
    // What the set-up, or the code before a region, needs.
    let outside = path
        .cells
        .iter()
        .filter(|(address, _)| !reads.iter().any(|read| address.wrapping_sub(read.address) < read.size.into()));
    let outside: Vec<Access> = outside.map(|(address, bytes)| Access::of_cell(*address, bytes)).collect();
    let mut written = FxHashSet::default();
    let mut writes: Vec<Access> = accesses()
        .rev()
        .filter(|access| access.written && written.insert((access.address, access.size)))
        .copied()
        .collect();
    writes.reverse();
    reads.splice(0..0, outside);
    [reads, writes].concat()
}

/// Nothing in the code says for sure whether an argument is a float or a double, so both readings are given.
fn float_column(rows: &[Row]) -> ArrayRef {
    let all: Vec<_> = rows.iter().flat_map(|row| &row.path.floats).collect();
    let items = Columns::of(&all)
        .column("register", |(register, _)| format!("{register:?}").to_lowercase())
        .column("as_double", |(_, bits)| f64::from_bits(*bits))
        .column("as_float", |(_, bits)| f64::from(f32::from_bits(*bits as u32)))
        .column("bits", |(_, bits)| *bits as i64);
    list_array(&rows.iter().map(|row| Some(row.path.floats.len())).collect::<Vec<_>>(), items.into_struct())
}

fn columns<'a>(rows: &'a [Row<'a>], file: Option<&str>, build_id: Option<&str>) -> Columns<'a, Row<'a>> {
    let data = |data: Columns<'a, Row<'a>>| {
        (0..).zip(ARGUMENT_NAMES).fold(data, |data, (at, name)| data.column(name, |row| row.path.arguments[at]))
    };
    Columns::of(rows)
        .column("path", |row| row.number)
        .nested("data", data)
        .array("memory", memory_column(rows.iter().map(|row| &row.memory[..])))
        .column("addresses", |row| row.path.addresses.iter().map(|address| address.0).collect::<Vec<u64>>())
        .column("instructions", |row| row.path.addresses.len() as i64)
        .column("complete", |row| row.path.reason.is_none())
        .column("reason", |row| row.path.reason.as_deref())
        .column("exhaustive", |row| row.exhaustive)
        .column("file", |_| file)
        .column("build_id", |_| build_id)
        .column("name", |row| row.name)
        .array("float_data", float_column(rows))
}

impl Measurement for Paths {
    fn schema(&self) -> SchemaRef {
        columns(&[], None, None).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let scope = Scope::resolve(&self.0.target, job)?;
        let (image, requests, file) =
            (scope.image(), scope.requests(&self.0)?, scope.binary().map(|binary| binary.path_text()));
        let disassembler = Disassembler::new(&image);
        let is_called =
            |piece: &Piece| !image.is_plt(piece.entry) && image.frames().is_frameless(piece.entry) != Some(false);
        let pieces: Vec<Piece> =
            scope.pieces(&disassembler).filter(|piece| !scope.is_whole_file() || is_called(piece)).collect();
        for (done, group) in (0..).step_by(GROUP).zip(pieces.chunks(GROUP)) {
            job.check_cancelled()?;
            job.progress("exploring", done, pieces.len() as u64);
            let explorations: Vec<_> = group.par_iter().map(|piece| piece.explore(&image, &requests, job)).collect();
            let mut rows = Vec::new();
            for (piece, exploration) in group.iter().zip(explorations) {
                if !scope.is_whole_file() {
                    report_gaps(&piece.name, &exploration, job);
                }
                let exhaustive = !exploration.bounded
                    && exploration.undecided == 0
                    && exploration.paths.iter().all(|path| path.reason.is_none());
                let row =
                    |(number, path)| Row { name: &piece.name, number, memory: footprint(&path), path, exhaustive };
                rows.extend((0..).zip(exploration.paths).map(row));
            }
            output.emit(
                columns(&rows, file.as_deref(), scope.elf().and_then(|elf| elf.build_id.as_deref())).into_batch()?,
            )?;
        }
        Ok(())
    }
}
