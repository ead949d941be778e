//! Finds and opens the file of a target.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfql_base::{Job, Result, expand_home, fail, failure};
use perfql_binary::{Elf, FileKind, Machine, archive_members};
use perfql_linux::contents::{Contents, Snapshot};
use perfql_linux::files::{MemoryFile, find_in_path};

use super::toolchain;

#[derive(Debug)]
pub struct BinaryFile {
    /// The absolute, resolved path of what the user named.
    pub path: PathBuf,
    pub elf: Elf,
    /// The program that an object, an archive or an assembly file was linked into. `elf` then describes that.
    linked: Option<MemoryFile>,
}

/// The absolute, resolved path of a file. A bare name may also be a library that the loader knows, or be in `PATH`.
pub fn locate(file: &str) -> Result<PathBuf> {
    let path = expand_home(file);
    let elsewhere = || if file.contains(".so") { find_library(file) } else { find_in_path(&path) };
    let found = if path.exists() || file.contains('/') { None } else { elsewhere() };
    match found.as_ref().unwrap_or(&path).canonicalize() {
        Ok(path) if path.is_file() => Ok(path),
        Ok(_) => fail!("{file} is not a regular file"),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => fail!("the file {file} does not exist"),
        Err(error) => fail!("cannot open {file}: {error}"),
    }
}

fn find_library(name: &str) -> Option<PathBuf> {
    let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    // The loader's cache ends in a table of paths as C strings, in every version of its format.
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|byte| *byte == 0).filter_map(|text| str::from_utf8(text).ok()).map(PathBuf::from);
    let folders = std::env::split_paths(&search_path).map(|folder| folder.join(name));
    let usual = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"].map(|folder| Path::new(folder).join(name));
    let native = if cfg!(target_arch = "x86_64") { Machine::X86_64 } else { Machine::Aarch64 };
    folders
        .chain(cached.filter(|path| path.is_absolute() && path.ends_with(name)))
        .chain(usual)
        .find(|path| read(path).and_then(|bytes| parse(path, bytes)).is_ok_and(|elf| elf.machine == native))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path).and_then(|file| Snapshot::of(file)?.copy());
    bytes.map_err(|error| failure!("cannot read {}: {error}", path.display()))
}

fn parse(path: &Path, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Elf> {
    Elf::parse(Arc::new(bytes)).map_err(|error| {
        failure!("cannot use {}: {error}. Give an executable, library, object, archive or .s file", path.display())
    })
}

impl BinaryFile {
    /// The file's ELF contents as they are: one for most files, and one for each member of an archive.
    pub fn read_unlinked(path: &Path) -> Result<Vec<Elf>> {
        let bytes = match path.extension().and_then(|extension| extension.to_str()) {
            Some("s" | "S" | "asm") => toolchain::assemble_file(path)?,
            _ => read(path)?,
        };
        match archive_members(&bytes) {
            Some(members) => Ok(members.into_iter().filter_map(|member| parse(path, member.to_vec()).ok()).collect()),
            None => Ok(vec![parse(path, bytes)?]),
        }
    }

    /// Opens a file so that its addresses are final, linking it if need be. `wanted` picks the member of an archive.
    pub fn open_linked(file: &str, wanted: &str, job: &Job) -> Result<Self> {
        let path = locate(file)?;
        let mut parts = Self::read_unlinked(&path)?;
        let archive = (parts.len() > 1).then_some(path.as_path());
        let chosen = if archive.is_some() { member_with(&parts, wanted, file)? } else { 0 };
        if parts.is_empty() {
            fail!("the archive {file} holds no object files");
        }
        let elf = parts.swap_remove(chosen);
        if elf.kind != FileKind::Object {
            return Ok(Self { path, elf, linked: None });
        }
        let program = toolchain::link(&elf, archive, file, job)?;
        let linked =
            MemoryFile::new("perfql-linked", &program).map_err(|error| failure!("cannot link {file}: {error}"))?;
        let mut linked_elf = parse(&path, program)?;
        linked_elf.build_id = elf.build_id;
        Ok(Self { path, elf: linked_elf, linked: Some(linked) })
    }

    /// An executable or a library that a process has loaded from `path`. Its bytes are read from `source`. A large one
    /// is mapped, so its user must call `check_mapped_files`.
    pub fn open_loaded(path: PathBuf, source: &Path) -> Result<Self> {
        let contents = Contents::of(source).map_err(|error| failure!("cannot read {}: {error}", source.display()))?;
        Ok(Self { elf: parse(&path, contents)?, path, linked: None })
    }

    /// Whether it is a Go program. Those have a calling convention of their own, and stacks that move.
    pub fn is_go(&self) -> bool {
        self.elf.is_go()
    }

    /// The file to execute or load.
    pub fn loadable_path(&self) -> PathBuf {
        self.linked.as_ref().map_or_else(|| self.path.clone(), MemoryFile::path)
    }

    /// The text of the `file` column.
    pub fn path_text(&self) -> String {
        self.path.to_string_lossy().into_owned()
    }
}

fn member_with(members: &[Elf], wanted: &str, file: &str) -> Result<usize> {
    let is_global = |member: &Elf| member.find_function(wanted).is_ok_and(|symbol| symbol.global);
    let found =
        members.iter().position(is_global).or_else(|| members.iter().position(|m| m.find_places(wanted).is_ok()));
    found.ok_or_else(|| {
        let functions = members.iter().flat_map(Elf::symbols).filter(|symbol| symbol.is_code());
        let nearest = perfql_base::nearest_names(wanted, functions.map(|symbol| symbol.readable_name()));
        failure!("in {file}, no one function is named '{wanted}'. Nearest names: {}", nearest.join(", "))
    })
}
