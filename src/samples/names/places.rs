//! Where a recording's binaries and debug files may be.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfql_base::Job;
use perfql_base::access::{Access, Pinned, is_refusal};
use perfql_binary::Elf;
use perfql_linux::contents::{Contents, MAX_COPIED_BYTES};
use perfql_linux::process_root;

use super::debuginfod::{Artifact, Client};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Of a JIT map or of kallsyms.
pub const MAX_TEXT_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct Places {
    /// A folder that stands for the root of the machine that was recorded.
    symfs: Option<PathBuf>,
    /// Where `perf record` keeps a copy of each binary that it sampled.
    cache: Option<PathBuf>,
    /// A running process, under whose own root to look too.
    process: Option<i32>,
    debuginfod: Option<Arc<Client>>,
    pub access: Access,
}

impl Default for Places {
    fn default() -> Self {
        Self::new(None, Access::default(), &Job::default())
    }
}

impl Places {
    pub fn new(symfs: Option<PathBuf>, access: Access, job: &Job) -> Self {
        let cache = std::env::var_os("PERF_BUILDID_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".debug")));
        Self { symfs, cache, process: None, debuginfod: Client::new(job.clone()), access }
    }

    pub fn with_process(&self, pid: i32) -> Self {
        Self { process: Some(pid), ..self.clone() }
    }

    pub fn cache(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    pub fn may_fetch(&self) -> bool {
        self.debuginfod.is_some()
    }

    /// From the cache of debuginfod's clients, or else from a server if that is allowed.
    pub fn fetch(&self, build_id: &str, artifact: Artifact) -> Option<Elf> {
        match &self.debuginfod {
            Some(client) => client.fetch(build_id, artifact),
            None => {
                let (cached, _) = self.read_elf(&artifact.cached(build_id)?).ok()?;
                (cached.build_id.as_deref() == Some(build_id)).then_some(cached)
            }
        }
    }

    /// All that a recorded path may mean. What is there is not taken on trust.
    pub fn everywhere(&self, path: &Path) -> Vec<PathBuf> {
        let in_process = self.process.map(|pid| process_root::in_root(pid, path));
        let in_symbol_folders = self.access.symbol_folders().iter().flat_map(|folder| under(folder, path));
        self.in_symfs(path).into_iter().chain([path.to_owned()]).chain(in_process).chain(in_symbol_folders).collect()
    }

    /// The path under `symfs`, then its base name there.
    pub fn in_symfs(&self, path: &Path) -> Vec<PathBuf> {
        self.symfs.iter().flat_map(|symfs| under(symfs, path)).collect()
    }

    /// `part` is `elf`, `vdso`, `debug` or `kallsyms`. Old caches have the file itself in place of a folder.
    pub fn in_caches(&self, build_id: &str, part: &str) -> Vec<PathBuf> {
        let entries = self.cache.iter().chain(self.access.symbol_folders()).map(|cache| by_build_id(cache, build_id));
        entries.map(|entry| if entry.is_dir() { entry.join(part) } else { entry }).collect()
    }

    pub fn debug_files_by_id(&self, build_id: &str) -> Vec<PathBuf> {
        let installed = by_build_id(Path::new(DEBUG_FOLDER), build_id).with_extension("debug");
        [self.everywhere(&installed), self.in_caches(build_id, "debug")].concat()
    }

    /// In GDB's order, then the copy in perf's cache, which may date from before the binary was stripped.
    pub fn debug_files(&self, binary: &Path, elf: &Elf) -> Vec<PathBuf> {
        let mut candidates = elf.build_id.as_ref().map(|id| self.debug_files_by_id(id)).unwrap_or_default();
        if let (Some(name), Some(folder)) = (elf.debug_link(), binary.parent()) {
            let recorded_folder = self.symfs.iter().find_map(|symfs| folder.strip_prefix(symfs).ok());
            let relative = recorded_folder.or(folder.strip_prefix("/").ok()).unwrap_or(folder);
            let installed = Path::new(DEBUG_FOLDER).join(relative).join(&name);
            let linked = [folder.join(&name), folder.join(".debug").join(&name), installed];
            candidates.extend(linked.iter().flat_map(|path| self.everywhere(path)));
        }
        candidates.extend(elf.build_id.iter().flat_map(|id| self.in_caches(id, "elf")));
        // A cached binary that has no build id has its debug file beside it.
        if elf.build_id.is_none() && binary.ends_with("elf") {
            candidates.push(binary.with_file_name("debug"));
        }
        candidates
    }

    pub fn shared_debug_files(&self, binary: &Path, link: &str, build_id: &str) -> Vec<PathBuf> {
        let linked = binary.parent().unwrap_or(binary).join(link);
        [self.everywhere(&linked), self.debug_files_by_id(build_id)].concat()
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

    /// Of a regular file.
    pub fn metadata(&self, path: &Path) -> Result<Metadata, String> {
        Ok(self.regular_file(path)?.1)
    }

    pub fn open(&self, path: &Path) -> Option<File> {
        File::open(&*self.regular_file(path).ok()?.0).ok()
    }

    pub fn generation(&self, path: &Path) -> Option<u32> {
        perfql_linux::inode::generation(&self.open(path)?)
    }

    /// With the file's metadata from after it was read.
    pub fn read_elf(&self, path: &Path) -> Result<(Elf, Metadata), String> {
        let (pinned, metadata) = self.regular_file(path)?;
        let read = || {
            // A large file is mapped, which would keep a container from unmounting its file system.
            let is_copied = self.process.is_some() && path.starts_with("/proc") && metadata.len() > MAX_COPIED_BYTES;
            let contents = if is_copied { contents_of_copy(&pinned)? } else { Contents::of(&pinned)? };
            // The process through which it was reached may have ended meanwhile.
            Ok::<_, io::Error>((contents, pinned.metadata().unwrap_or(metadata)))
        };
        let (contents, metadata) = read().map_err(|error| format!("it cannot be read ({error})"))?;
        Ok((Elf::parse(Arc::new(contents)).map_err(|error| error.to_string())?, metadata))
    }

    pub fn read_text(&self, path: &Path) -> Option<String> {
        let file = self.open(path)?;
        let mut bytes = Vec::with_capacity(file.metadata().ok()?.len().min(MAX_TEXT_BYTES) as usize);
        file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Why a worker does not read a file, if that is the trouble.
    pub fn refusal(&self, path: &Path) -> Option<String> {
        self.access.check(path).err().filter(is_refusal).map(|error| format!("{}: {error}", path.display()))
    }
}

fn contents_of_copy(path: &Path) -> io::Result<Contents> {
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut File::open(path)?, &mut copy)?;
    Contents::of(&perfql_linux::path_of(&copy))
}

fn under(folder: &Path, path: &Path) -> impl Iterator<Item = PathBuf> {
    [path.strip_prefix("/").ok(), path.file_name().map(Path::new)].into_iter().flatten().map(|rest| folder.join(rest))
}

pub fn by_build_id(folder: &Path, build_id: &str) -> PathBuf {
    let (first, rest) = build_id.split_at_checked(2).unwrap_or((build_id, ""));
    folder.join(".build-id").join(first).join(rest)
}
