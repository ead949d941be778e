//! The binaries of a recording that is under way. Each is read while it can still be reached, and held until the end.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use perfql_base::lock;
use perfql_linux::process_root;
use perfql_perfdata::{Image, Mapping};

use super::builds::Found;

/// An image, and when it was mapped. That moment is left at 0 where a build id tells all.
pub type Key = (Image, u64);

pub fn key_of(image: &Image, mapping: &Mapping) -> Key {
    (image.clone(), if image.build_id.is_some() { 0 } else { mapping.born })
}

#[derive(Default)]
pub struct Capture {
    binaries: Mutex<HashMap<Key, Found>>,
    /// The others were read only in case they would be.
    sampled: Mutex<HashSet<Key>>,
}

impl Capture {
    pub fn mark_sampled(&self, image: &Image, mapping: &Mapping) {
        lock(&self.sampled).insert(key_of(image, mapping));
    }

    /// What was found for this mapping before, or else what `find` finds now.
    pub fn binary(&self, image: &Image, mapping: &Mapping, find: impl FnOnce() -> Found) -> Found {
        let key = key_of(image, mapping);
        let known = lock(&self.binaries).get(&key).cloned();
        match known {
            // A build that was missed may yet be reached through another process.
            Some(found) if found.is_ok() || image.build_id.is_none() => found,
            _ => {
                let found = find();
                let mut all = lock(&self.binaries);
                let entry = all.entry(key).or_insert_with(|| found.clone());
                if entry.is_err() {
                    *entry = found;
                }
                entry.clone()
            }
        }
    }

    /// In order of time.
    pub fn sampled(&self) -> Vec<(Image, u64, Found)> {
        let binaries = lock(&self.binaries);
        let with_binary = |key: &Key| Some((key.0.clone(), key.1, binaries.get(key)?.clone()));
        let mut sampled: Vec<_> = lock(&self.sampled).iter().filter_map(with_binary).collect();
        sampled.sort_by_key(|(_, born, _)| *born);
        sampled
    }
}

/// Whether a running process has another file at an image's path than this one has, or none any more.
pub fn is_only_in_process(image: &Image, pid: i32) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let (path, is_deleted) = (Path::new(image.file()), image.file() != image.path);
    let ours = identity(path);
    is_deleted || ours.is_none() || ours != identity(&process_root::in_root(pid, path))
}
