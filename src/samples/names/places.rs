//! Where a recording's binaries and debug files may be. All are local: nothing is fetched.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfql_base::access::Access;
use perfql_base::access::{Pinned, is_refusal};
use perfql_binary::Elf;

const DEBUG_FOLDER: &str = "/usr/lib/debug";

#[derive(Clone)]
pub struct Places {
    /// A folder that stands for the root of the machine that was recorded.
    symfs: Option<PathBuf>,
    /// Where `perf record` keeps a copy of each binary that it sampled.
    cache: Option<PathBuf>,
    pub access: Access,
}

impl Default for Places {
    fn default() -> Self {
        Self::new(None, Access::default())
    }
}

impl Places {
    pub fn new(symfs: Option<PathBuf>, access: Access) -> Self {
        let cache = std::env::var_os("PERF_BUILDID_DIR").map(PathBuf::from);
        Self { symfs, cache: cache.or_else(|| Some(std::env::home_dir()?.join(".debug"))), access }
    }

    /// The path under `symfs`, then its base name there.
    pub fn in_symfs(&self, path: &Path) -> Vec<PathBuf> {
        self.symfs.iter().flat_map(|symfs| under(symfs, path)).collect()
    }

    /// The same in a worker's symbol folders. What is there is not taken on trust, so it serves only with a build id.
    pub fn in_symbol_folders(&self, path: &Path) -> Vec<PathBuf> {
        self.access.symbol_folders().iter().flat_map(|folder| under(folder, path)).collect()
    }

    /// `part` is `elf`, `vdso`, `debug` or `kallsyms`. Old caches have the file itself in place of a folder.
    pub fn in_caches(&self, build_id: &str, part: &str) -> Vec<PathBuf> {
        let entries = self.cache.iter().chain(self.access.symbol_folders()).map(|cache| by_build_id(cache, build_id));
        entries.map(|entry| if entry.is_dir() { entry.join(part) } else { entry }).collect()
    }

    pub fn debug_files_by_id(&self, build_id: &str) -> Vec<PathBuf> {
        let installed = by_build_id(Path::new(DEBUG_FOLDER), build_id).with_extension("debug");
        let (supplied, kept) = (self.in_symfs(&installed), self.in_symbol_folders(&installed));
        [supplied, vec![installed], kept, self.in_caches(build_id, "debug")].concat()
    }

    /// In GDB's order, then the copy in perf's cache, which may date from before the binary was stripped.
    pub fn debug_files(&self, binary: &Path, elf: &Elf) -> Vec<PathBuf> {
        let mut candidates = elf.build_id.as_ref().map(|id| self.debug_files_by_id(id)).unwrap_or_default();
        if let (Some(name), Some(folder)) = (elf.debug_link(), binary.parent()) {
            let recorded_folder = self.symfs.iter().find_map(|symfs| folder.strip_prefix(symfs).ok());
            let relative = recorded_folder.or(folder.strip_prefix("/").ok()).unwrap_or(folder);
            let installed = Path::new(DEBUG_FOLDER).join(relative).join(&name);
            candidates.extend([folder.join(&name), folder.join(".debug").join(&name)]);
            candidates.extend(self.in_symfs(&installed).into_iter().chain([installed]));
        }
        candidates.extend(elf.build_id.iter().flat_map(|id| self.in_caches(id, "elf")));
        candidates
    }

    pub fn shared_debug_files(&self, binary: &Path, link: &str, build_id: &str) -> Vec<PathBuf> {
        let linked = binary.parent().unwrap_or(binary).join(link);
        [self.in_symfs(&linked), vec![linked], self.debug_files_by_id(build_id)].concat()
    }

    /// A recording can name any path, and opening a device or a FIFO could block.
    fn regular_file(&self, path: &Path) -> Result<(Pinned, Metadata), String> {
        match self.access.pin(path).and_then(|pinned| Ok((pinned.metadata()?, pinned))) {
            Ok((metadata, pinned)) if metadata.is_file() => Ok((pinned, metadata)),
            Ok(_) => Err("it is not a regular file".into()),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err("it is not on this machine".into()),
            Err(error) if is_refusal(&error) => Err(error.to_string()),
            Err(error) => Err(format!("it cannot be read ({error})")),
        }
    }

    pub fn read_elf(&self, path: &Path) -> Result<(Elf, Metadata), String> {
        let (path, metadata) = self.regular_file(path)?;
        let bytes =
            perfql_linux::contents::Contents::of(&path).map_err(|error| format!("it cannot be read ({error})"))?;
        Ok((Elf::parse(Arc::new(bytes)).map_err(|error| error.to_string())?, metadata))
    }

    pub fn read_text(&self, path: &Path) -> Option<String> {
        let bytes = std::fs::read(&*self.regular_file(path).ok()?.0).ok()?;
        Some(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Why a worker does not read a file, if that is the trouble.
    pub fn refusal(&self, path: &Path) -> Option<String> {
        self.access.check(path).err().filter(is_refusal).map(|error| format!("{}: {error}", path.display()))
    }
}

fn under(folder: &Path, path: &Path) -> impl Iterator<Item = PathBuf> {
    [path.strip_prefix("/").ok(), path.file_name().map(Path::new)].into_iter().flatten().map(|rest| folder.join(rest))
}

fn by_build_id(folder: &Path, build_id: &str) -> PathBuf {
    let (first, rest) = build_id.split_at_checked(2).unwrap_or((build_id, ""));
    folder.join(".build-id").join(first).join(rest)
}
