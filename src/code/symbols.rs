//! `symbols(file)`.

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Columns;
use perfql_base::{Job, Measurement, Output, Result};
use perfql_binary::{Disassembler, Elf, ElfAddress, FileKind, Image, SourceLine, SymbolKind, labelled_regions};
use perfql_samples::names::source_lines;

use crate::target::{BinaryFile, locate};

pub struct Symbols {
    pub file: String,
}

struct Row {
    kind: &'static str,
    name: String,
    mangled: Option<String>,
    address: ElfAddress,
    size: Option<u64>,
    source: Option<SourceLine>,
    code_hash: Option<u64>,
}

fn columns<'a>(rows: &'a [Row], file: &str, build_id: Option<&str>) -> Columns<'a, Row> {
    Columns::of(rows)
        .column("kind", |row| row.kind)
        .column("name", |row| row.name.as_str())
        .column("address", |row| row.address.0)
        .column("size", |row| row.size.map(|size| size as i64))
        .column("source_file", |row| row.source.as_ref().map(|source| &*source.file))
        .column("line", |row| row.source.as_ref().and_then(|source| source.line).map(i64::from))
        .column("mangled", |row| row.mangled.as_deref())
        .column("file", |_| file)
        .column("build_id", |_| build_id)
        .column("code_hash", |row| row.code_hash.map(|hash| format!("{hash:016x}")))
}

fn rows_of(elf: &Elf) -> Vec<Row> {
    let row = |kind, name: String, address, size| Row {
        kind,
        name,
        mangled: None,
        address,
        size,
        source: None,
        code_hash: None,
    };
    let symbols = elf.symbols().iter().filter(|symbol| symbol.is_code()).map(|symbol| {
        let kind = if symbol.kind == SymbolKind::CodeLabel { "label" } else { "function" };
        let size = Some(symbol.size).filter(|size| *size > 0);
        Row { mangled: Some(symbol.name.to_string()), ..row(kind, symbol.readable_name().into(), symbol.address, size) }
    });
    let labels = elf.labels().iter().map(|label| row("label", label.name.clone(), label.address, None));
    let regions = labelled_regions(&elf.all_labels()).into_iter();
    let regions =
        regions.map(|region| row("region", region.name, region.begin, region.end.0.checked_sub(region.begin.0)));
    let mut rows: Vec<Row> = symbols.chain(labels).chain(regions).collect();
    rows.sort_by_key(|row| row.address);
    rows
}

impl Measurement for Symbols {
    fn schema(&self) -> SchemaRef {
        columns(&[], "", None).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let path = locate(&self.file)?;
        let parts = BinaryFile::read_unlinked(&path)?;
        if parts.iter().all(|elf| !elf.symbols().iter().any(|symbol| symbol.is_code())) {
            job.notice(format!("{} has no function symbols; it may be stripped", self.file));
        }
        for elf in parts {
            let mut rows = rows_of(&elf);
            if output.wants("source_file") || output.wants("line") {
                let addresses = rows.iter().map(|row| row.address);
                // An object may have no file of its own, and has no separate debug file.
                let sources = match elf.kind {
                    FileKind::Object => elf.source_lines(addresses),
                    _ => source_lines(&path, addresses)?,
                };
                rows.iter_mut().zip(sources).for_each(|(row, source)| row.source = source);
            }
            if output.wants("code_hash") {
                let image = Image::of(&elf);
                let disassembler = Disassembler::new(&image);
                for row in rows.iter_mut().filter(|row| row.kind == "function") {
                    job.check_cancelled()?;
                    row.code_hash = disassembler.code_hash(row.address);
                }
            }
            output.emit(columns(&rows, &path.to_string_lossy(), elf.build_id.as_deref()).into_batch()?)?;
        }
        Ok(())
    }
}

/// What may follow `FILE:` in a target.
pub fn target_names(file: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for elf in BinaryFile::read_unlinked(&locate(file)?)? {
        names.extend(elf.symbols().iter().filter(|symbol| symbol.is_code()).map(|code| code.readable_name().into()));
        names.extend(elf.labels().iter().map(|label| label.name.clone()));
    }
    Ok(names)
}
