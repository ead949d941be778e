//! Finds binaries, and reads each build once, however many recordings name it and by whatever paths.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use perfql_base::entry::Entry;
use perfql_base::lock;
use perfql_binary::build_id_text;
use perfql_perfdata::Image;

use super::cache::Cache;
use super::origin::{Origin, check_identity};
use super::{Binary, Places, this_machine};
use crate::input::sampled_binaries;

const VDSO: &str = "[vdso]";
/// Each container of a host may have its own stripped copy of one libc.
const MAX_COPIES_TRIED: usize = 16;

type Found = Result<Arc<Binary>, String>;

pub struct Builds {
    places: Places,
    recordings: Arc<[Entry]>,
    /// For each build id, the paths that the headers of those recordings give it.
    recorded_paths: OnceLock<HashMap<String, BTreeSet<String>>>,
    by_id: Cache<String, Arc<Binary>>,
    /// For recordings without build ids.
    by_path: Cache<PathBuf, Found>,
    /// The build id at each path that was tried, or why there is no binary.
    tried: Mutex<HashMap<PathBuf, Result<Option<String>, String>>>,
}

impl Builds {
    pub fn new(places: Places, recordings: Arc<[Entry]>) -> Self {
        let (by_id, by_path) = (Cache::default(), Cache::default());
        Self { places, recordings, recorded_paths: OnceLock::new(), by_id, by_path, tried: Mutex::default() }
    }

    fn read(&self, path: &Path) -> Result<Binary, String> {
        if path != Path::new(VDSO) {
            return Binary::open(path, self.places.clone());
        }
        let elf = this_machine::vdso().ok_or("this process has none to read")?;
        Ok(Binary::new(elf, path, self.places.clone()))
    }

    /// It looks wherever any of the recordings saw the build, so that names do not depend on which is read first.
    pub fn with_id(&self, build_id: &str, path: &Path) -> Found {
        self.by_id.get(build_id.to_owned(), || {
            let others = self.recorded_paths().get(build_id).into_iter().flatten().map(Path::new);
            let paths = [path].into_iter().chain(others.filter(|other| *other != path));
            let cached = self.places.in_caches(build_id, if path == Path::new(VDSO) { "vdso" } else { "elf" });
            let candidates = paths.flat_map(|path| self.places_of(path)).chain(cached);
            let mut copies = candidates.filter_map(|candidate| self.read_if(&candidate, build_id));
            let from_debug_file =
                || self.places.debug_files_by_id(build_id).iter().find_map(|file| self.read_if(file, build_id));
            let mut best = copies.next().or_else(from_debug_file).ok_or_else(|| self.why_not(build_id, path))?;
            if self.recordings.len() > 1 && !best.has_full_symbols() {
                best = copies.take(MAX_COPIES_TRIED).find(Binary::has_full_symbols).unwrap_or(best);
            }
            let size = best.size();
            Ok((Arc::new(best), size))
        })
    }

    fn places_of(&self, path: &Path) -> Vec<PathBuf> {
        [self.places.in_symfs(path), vec![path.to_owned()], self.places.in_symbol_folders(path)].concat()
    }

    fn recorded_paths(&self) -> &HashMap<String, BTreeSet<String>> {
        self.recorded_paths.get_or_init(|| {
            let mut paths = HashMap::<_, BTreeSet<_>>::new();
            let recordings = self.recordings.iter().filter(|_| self.recordings.len() > 1);
            for (path, build_id) in recordings.flat_map(|file| sampled_binaries(&file.path, &self.places.access)) {
                paths.entry(build_id_text(&build_id)).or_default().insert(path);
            }
            paths
        })
    }

    fn read_if(&self, path: &Path, build_id: &str) -> Option<Binary> {
        let is_it = |found: &Result<Option<String>, String>| matches!(found, Ok(Some(own)) if own == build_id);
        if !lock(&self.tried).get(path).is_none_or(is_it) {
            return None;
        }
        let binary = self.read(path);
        let found = binary.as_ref().map(|binary| binary.build_id().map(String::from)).map_err(String::clone);
        let binary = binary.ok().filter(|_| is_it(&found));
        lock(&self.tried).insert(path.to_owned(), found);
        binary
    }

    fn why_not(&self, build_id: &str, path: &Path) -> String {
        let (tried, places) = (lock(&self.tried), self.places_of(path));
        match (places.iter().find_map(|place| tried.get(place)?.as_ref().ok()), tried.get(path)) {
            (Some(other), _) => {
                format!(
                    "its build id differs ({build_id} was recorded, {} is here)",
                    other.as_deref().unwrap_or("none")
                )
            }
            (None, reason) => reason.and_then(|reason| reason.clone().err()).unwrap_or_default(),
        }
    }

    /// What is under `symfs` is taken on trust.
    pub fn without_id(&self, origin: &Origin, image: &Image) -> Found {
        let path = Path::new(image.file());
        if let Some(supplied) = self.places.in_symfs(path).iter().find_map(|path| self.at(path).ok()) {
            return Ok(supplied);
        }
        let checked =
            |path: &Path| self.at(path).and_then(|binary| Ok(check_identity(origin, image, &binary).map(|()| binary)?));
        checked(path).or_else(|reason| origin.own_files(path).iter().find_map(|own| checked(own).ok()).ok_or(reason))
    }

    fn at(&self, path: &Path) -> Found {
        let Ok(found) = self.by_path.get(path.to_owned(), || {
            let found = self.read(path).map(Arc::new);
            let size = found.as_ref().map_or(0, |binary| binary.size());
            Ok::<_, Infallible>((found, size))
        });
        found
    }
}
