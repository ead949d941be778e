//! Finds binaries, and reads each build once, however many recordings name it and by whatever paths.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use perfql_base::entry::Entry;
use perfql_base::lock;
use perfql_binary::build_id_text;
use perfql_linux::process_root;
use perfql_perfdata::{CacheKey, Image, Mapping};

use super::cache::Cache;
use super::clock::TICK;
use super::debuginfod::Artifact;
use super::origin::{Origin, inode_time};
use super::{Binary, Places, this_machine};
use crate::input::sampled_binaries;

pub const VDSO: &str = "[vdso]";
/// Each container of a host may have its own stripped copy of one libc.
const MAX_COPIES_TRIED: usize = 16;

/// A binary, or why there is none.
pub type Found = Result<Arc<Binary>, String>;

/// A path at which a binary may be.
struct Candidate {
    source: PathBuf,
    /// The running process through which `source` leads to it.
    process: Option<i32>,
}

impl From<PathBuf> for Candidate {
    fn from(source: PathBuf) -> Self {
        Self { source, process: None }
    }
}

/// The files of the processes that made these mappings, in case they still run.
fn in_processes<'a>(path: &'a Path, mappings: &'a [Mapping]) -> impl Iterator<Item = Candidate> {
    mappings.iter().flat_map(|mapping| {
        let sources = process_root::mapped_file(mapping.pid, path, &(mapping.start..mapping.end));
        sources.map(|source| Candidate { source, process: Some(mapping.pid) })
    })
}

/// One state of one file.
#[derive(Clone, PartialEq, Eq, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

impl FileVersion {
    fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

pub struct Builds {
    places: Places,
    recordings: Arc<[Entry]>,
    /// For each build id, the paths that the headers of those recordings give it.
    recorded_paths: OnceLock<HashMap<String, BTreeSet<String>>>,
    vdso: OnceLock<Option<Arc<Binary>>>,
    by_key: Cache<CacheKey, Arc<Binary>>,
    /// For mappings whose builds only their inodes tell.
    by_file: Cache<FileVersion, Arc<Binary>>,
    /// The build id of each file that was tried, or why it is no binary.
    tried: Mutex<HashMap<FileVersion, Result<Option<String>, String>>>,
}

impl Builds {
    pub fn new(places: Places, recordings: Arc<[Entry]>) -> Self {
        let (by_key, by_file) = (Cache::default(), Cache::default());
        Self {
            places,
            recordings,
            recorded_paths: OnceLock::new(),
            vdso: OnceLock::new(),
            by_key,
            by_file,
            tried: Mutex::default(),
        }
    }

    fn read(&self, candidate: &Candidate, path: &Path) -> Result<Binary, String> {
        let Some(pid) = candidate.process else {
            return Binary::open(&candidate.source, &candidate.source, self.places.clone());
        };
        let binary = Binary::open(&candidate.source, path, self.places.with_process(pid))?;
        // Its debug file may be out of reach once the process has ended.
        binary.separate();
        Ok(binary)
    }

    pub fn vdso(&self) -> Found {
        let read = || Some(Arc::new(Binary::new(this_machine::vdso()?, Path::new(VDSO), self.places.clone())));
        Ok(self.vdso.get_or_init(read).clone().ok_or("this process has none to read")?)
    }

    /// It looks wherever any of the recordings saw the build, so that names do not depend on which is read first.
    /// `mappings` are some of this machine that were made of it.
    pub fn with_key(&self, key: &CacheKey, path: &Path, mappings: &[Mapping]) -> Found {
        self.by_key.get(key.clone(), || {
            let is_vdso = path == Path::new(VDSO);
            if is_vdso && let Some(own) = self.vdso().ok().filter(|own| own.key() == *key) {
                return Ok((own, 0));
            }
            let others = self.recorded_paths().get(key.text()).into_iter().flatten().map(Path::new);
            let paths = [path].into_iter().chain(others.filter(|other| *other != path && *other != Path::new(VDSO)));
            let cached = self.places.in_caches(key.text(), if is_vdso { "vdso" } else { "elf" });
            let candidates = (paths.flat_map(|path| self.places.everywhere(path)).map(Candidate::from))
                .chain(in_processes(path, mappings))
                .chain(cached.into_iter().map(Candidate::from));
            let mut copies = candidates.filter_map(|candidate| self.read_if(&candidate, path, key));
            let mut best =
                copies.next().or_else(|| self.substitute(key, path)).ok_or_else(|| self.why_not(key, path))?;
            if self.recordings.len() > 1 && !best.has_full_symbols() {
                best = copies.take(MAX_COPIES_TRIED).find(Binary::has_full_symbols).unwrap_or(best);
            }
            let size = best.size();
            Ok((Arc::new(best), size))
        })
    }

    /// For a binary that is nowhere: a server's copy, or else its debug file, which has its names but not its code.
    fn substitute(&self, key: &CacheKey, path: &Path) -> Option<Binary> {
        let CacheKey::BuildId(build_id) = key else { return None };
        let fetch = |artifact| Some(Binary::new(self.places.fetch(build_id, artifact)?, path, self.places.clone()));
        let mut debug_files = self.places.debug_files_by_id(build_id).into_iter();
        fetch(Artifact::Executable)
            .or_else(|| debug_files.find_map(|file| self.read_if(&file.into(), path, key)))
            .or_else(|| fetch(Artifact::DebugInfo))
    }

    fn recorded_paths(&self) -> &HashMap<String, BTreeSet<String>> {
        self.recorded_paths.get_or_init(|| {
            let mut paths = HashMap::<_, BTreeSet<_>>::new();
            if self.recordings.len() > 1 {
                let binaries =
                    self.recordings.iter().flat_map(|file| sampled_binaries(&file.path, &self.places.access));
                for (path, build_id) in binaries {
                    paths.entry(build_id_text(&build_id)).or_default().insert(path);
                }
            }
            paths
        })
    }

    fn read_if(&self, candidate: &Candidate, path: &Path, key: &CacheKey) -> Option<Binary> {
        let build_id = if let CacheKey::BuildId(build_id) = key { Some(build_id.clone()) } else { None };
        let version = FileVersion::of(&self.places.metadata(&candidate.source).ok()?);
        if lock(&self.tried).get(&version).is_some_and(|found| *found != Ok(build_id)) {
            return None;
        }
        let binary = self.read(candidate, path);
        let found = binary.as_ref().map(|binary| binary.build_id().map(String::from)).map_err(String::clone);
        lock(&self.tried).insert(version, found);
        binary.ok().filter(|binary| binary.key() == *key)
    }

    /// The build id of the file at a path, or why there is no binary.
    pub fn build_id_at(&self, path: &Path) -> Result<Option<String>, String> {
        let version = FileVersion::of(&self.places.metadata(path)?);
        let known = lock(&self.tried).get(&version).cloned();
        known.unwrap_or_else(|| {
            let found = self.places.read_elf(path).map(|(elf, _)| elf.build_id);
            lock(&self.tried).insert(version, found.clone());
            found
        })
    }

    fn why_not(&self, key: &CacheKey, path: &Path) -> String {
        let here = match path == Path::new(VDSO) {
            true => self.vdso().map(|own| own.build_id().map(String::from)),
            false => self.build_id_at(path),
        };
        let supplied = self.places.in_symfs(path).into_iter().find_map(|place| self.build_id_at(&place).ok());
        match (supplied.map_or(here, Ok), key) {
            (Err(reason), _) => reason,
            (Ok(_), CacheKey::Digest(_)) => "it has changed since it was recorded".into(),
            (Ok(other), CacheKey::BuildId(build_id)) => {
                format!(
                    "its build id differs ({build_id} was recorded, {} is here)",
                    other.as_deref().unwrap_or("none")
                )
            }
        }
    }

    /// What the user put under `symfs` for a path, whatever build that is.
    pub fn supplied(&self, path: &Path) -> Option<Arc<Binary>> {
        let read = |source: PathBuf| self.unchanged(&self.places.metadata(&source).ok()?, &source.into(), path).ok();
        self.places.in_symfs(path).into_iter().find_map(read)
    }

    /// The very file of which `mapping` was made, if it is still as it was. `others` are more mappings of it.
    pub fn mapped_file(&self, origin: &Origin, image: &Image, mapping: &Mapping, others: &[Mapping]) -> Found {
        let path = Path::new(image.file());
        let checked = |candidate: Candidate| {
            let file = self.places.metadata(&candidate.source)?;
            let generation = self.places.generation(&candidate.source);
            origin.check_inode(image, &file, generation)?;
            let is_held = candidate.process.is_some_and(|pid| !candidate.source.starts_with(process_root::root(pid)));
            origin.check_unchanged(
                mapping,
                &file,
                is_held || self.was_last_linked_by_perf(&candidate.source, &file),
            )?;
            self.unchanged(&file, &candidate, path)
        };
        checked(path.to_owned().into())
            .or_else(|reason| in_processes(path, others).find_map(|candidate| checked(candidate).ok()).ok_or(reason))
    }

    /// Whether the last change to a file's inode was the hard link that perf made to it, under the build id that it has.
    fn was_last_linked_by_perf(&self, path: &Path, file: &Metadata) -> bool {
        let is_that_link = |link: &PathBuf| {
            let made = link.parent().and_then(|folder| folder.metadata().ok()?.modified().ok());
            self.places.metadata(link).is_ok_and(|link| (link.dev(), link.ino()) == (file.dev(), file.ino()))
                && made.is_some_and(|made| inode_time(file) <= made + TICK)
        };
        file.nlink() == 2
            && matches!(self.build_id_at(path), Ok(Some(id)) if self.places.in_caches(&id, "elf").iter().any(is_that_link))
    }

    /// Reads a file, unless it is no longer the one that `file` describes.
    fn unchanged(&self, file: &Metadata, candidate: &Candidate, path: &Path) -> Found {
        let version = FileVersion::of(file);
        self.by_file.get(version.clone(), || {
            let binary = self.read(candidate, path)?;
            if binary.file.as_ref().map(FileVersion::of) != Some(version) {
                return Err("it changed while it was being read".into());
            }
            let size = binary.size();
            Ok((Arc::new(binary), size))
        })
    }
}
