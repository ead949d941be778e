//! A binary as one process has loaded it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfql_base::{Result, failure};
use perfql_binary::{Elf, ElfAddress, FileKind, LoadBias, RuntimeAddress};
use perfql_code::target::BinaryFile;
use perfql_linux::Pid;
use perfql_linux::maps::Mapping;
use perfql_linux::tracee::entry_point;

use crate::{PAGE, Remote};

#[derive(Clone)]
pub struct Module {
    pub binary: Arc<BinaryFile>,
    pub bias: LoadBias,
}

impl Module {
    /// The executable of a process, which must be `binary`.
    pub fn of_executable(binary: Arc<BinaryFile>, remote: &Remote) -> Result<Self> {
        let entry = entry_point(remote.task.0).map_err(|error| failure!("cannot control the program: {error}"))?;
        Ok(Self { bias: LoadBias::between(binary.elf.entry, RuntimeAddress(entry)), binary })
    }

    /// Reads whichever executable a process runs.
    pub fn open_executable(remote: &Remote) -> Result<Self> {
        let link = PathBuf::from(format!("/proc/{}/exe", remote.task.0));
        let binary = BinaryFile::open_loaded(std::fs::read_link(&link).unwrap_or_default(), &link)?;
        Self::of_executable(Arc::new(binary), remote)
    }

    /// `None` if the process has not loaded `binary`.
    pub fn find(binary: &Arc<BinaryFile>, mappings: &[Mapping]) -> Option<Self> {
        let is_own = |mapping: &&Mapping| binary.path == Path::new(&mapping.name);
        mappings.iter().filter(is_own).find(|mapping| mapping.executable)?;
        let first = mappings.iter().filter(is_own).find(|mapping| mapping.offset == 0)?;
        let bias = LoadBias::between(lowest_address(&binary.elf), RuntimeAddress(first.range.start));
        Some(Self { binary: Arc::clone(binary), bias })
    }

    /// Reads the libraries in `mappings` that are not among `known`, in the order in which the loader searches them.
    pub fn open_libraries(task: Pid, mappings: &[Mapping], known: &[Self]) -> Vec<Self> {
        let mut libraries: Vec<Self> = Vec::new();
        // The loader maps downwards.
        for mapping in mappings.iter().rev().filter(|mapping| mapping.executable && mapping.name.starts_with('/')) {
            let (path, Range { start, end }) = (Path::new(&mapping.name), &mapping.range);
            // The first is the very file, even if it was deleted, but takes a privilege. The second is a container's.
            let sources =
                [format!("/proc/{task}/map_files/{start:x}-{end:x}"), format!("/proc/{task}/root{}", mapping.name)];
            let mut sources = sources.iter().map(Path::new).chain([path]);
            if known.iter().chain(&libraries).all(|module| module.binary.path != path)
                && let Some(binary) = sources.find_map(|source| BinaryFile::open_loaded(path.to_owned(), source).ok())
            {
                libraries.extend(Self::find(&Arc::new(binary), mappings));
            }
        }
        libraries
    }

    pub fn elf(&self) -> &Elf {
        &self.binary.elf
    }

    pub fn runtime(&self, address: ElfAddress) -> RuntimeAddress {
        self.bias.to_runtime(address)
    }

    /// From its lowest address to its highest, in the process.
    pub fn extent(&self) -> Range<u64> {
        let end = self.elf().segments.iter().map(|segment| segment.address.0 + segment.size).max().unwrap_or(0);
        self.runtime(lowest_address(self.elf())).0..self.runtime(ElfAddress(end)).0
    }

    /// Whether it holds its own copy of the C library.
    pub fn is_static_executable(&self) -> bool {
        self.elf().kind == FileKind::Executable && self.elf().interpreter.is_none()
    }
}

fn lowest_address(elf: &Elf) -> ElfAddress {
    ElfAddress(elf.segments.iter().map(|segment| segment.address.0).min().unwrap_or(0) / PAGE * PAGE)
}
