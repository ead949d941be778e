//! Copies what named a recording's samples into perf's build-id cache, so that a saved recording keeps its names.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use perfql_base::{Cancel, lock};
use perfql_binary::{Elf, build_id_text};
use perfql_linux::files::OutputFile;
use perfql_perfdata::{BuildId, CacheKey, ImageKind, KERNEL_NAME, KeptFile, Timeline, jit_map_path};

use super::binary::digest_of;
use super::builds::VDSO;
use super::generated::CACHED_MAP;
use super::kernel::KALLSYMS;
use super::places::by_build_id;
use super::{Binary, Names, Origin, this_machine};

/// The mode of a cached copy, since its original may be private.
pub(super) const OWNER_ONLY: u32 = 0o600;

/// What the header of a saved recording says of its files.
#[derive(Default)]
pub struct Listing {
    pub build_ids: Vec<BuildId>,
    pub kept_files: Vec<KeptFile>,
}

impl Listing {
    fn add_build_id(&mut self, path: &str, build_id: &str) {
        let digits = build_id.as_bytes().chunks(2).filter_map(|pair| std::str::from_utf8(pair).ok());
        let id: Vec<u8> = digits.filter_map(|pair| u8::from_str_radix(pair, 16).ok()).collect();
        if !self.build_ids.iter().any(|listed| listed.id == id && listed.path == path) {
            self.build_ids.push(BuildId { path: path.to_owned(), id, in_kernel: path == KERNEL_NAME });
        }
    }
}

/// Writes to the cache, and remembers the first failure.
struct Store<'a> {
    folder: Option<&'a Path>,
    stored: HashSet<CacheKey>,
    failure: Option<io::Error>,
}

impl Store<'_> {
    /// Puts a file at `PATH/KEY/PART`, to which `.build-id/KE/Y` then leads. `is_as_good` judges one that is there.
    fn put(&mut self, path: &str, key: &str, part: &str, bytes: &[u8], is_as_good: impl FnOnce(&Path) -> bool) {
        let write = || {
            let cache = self.folder.ok_or_else(|| io::Error::other("there is no home folder"))?;
            let link = by_build_id(cache, key);
            if !link.is_dir() {
                let mut entry: PathBuf =
                    Path::new(path).components().filter(|part| matches!(part, Component::Normal(_))).collect();
                entry.push(key);
                fs::create_dir_all(cache.join(&entry))?;
                fs::create_dir_all(link.parent().unwrap_or(cache))?;
                // An old perf's entry, or a link to one that was deleted.
                _ = fs::remove_file(&link);
                match std::os::unix::fs::symlink(Path::new("../..").join(entry), &link) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
            if is_as_good(&link.join(part)) {
                return Ok(());
            }
            let file = OutputFile::create(&link.join(part), &Cancel::default())?;
            file.file().set_permissions(fs::Permissions::from_mode(OWNER_ONLY))?;
            file.file().write_all(bytes)?;
            file.commit()
        };
        let written = write();
        self.failure = self.failure.take().or(written.err());
    }

    fn put_binary(&mut self, path: &str, binary: &Binary, names: &Names) {
        let key = binary.key();
        if !self.stored.insert(key.clone()) {
            return;
        }
        let parts = [(if path == VDSO { "vdso" } else { "elf" }, Some(&binary.elf)), ("debug", binary.separate())];
        for (part, elf) in parts {
            let Some(elf) = elf else { continue };
            // perf makes hard links, which change with the file that they are of.
            let is_as_good = |cached: &Path| {
                let is_copy = |file: &fs::Metadata| file.nlink() == 1;
                let has_all = |own: &Elf| own.build_id == elf.build_id && own.bytes().len() >= elf.bytes().len();
                names
                    .places
                    .read_elf(cached)
                    .is_ok_and(|(own, file)| has_all(&own) && (is_copy(&file) || own.bytes().len() > elf.bytes().len()))
            };
            self.put(path, key.text(), part, elf.bytes(), is_as_good);
        }
    }
}

impl Names {
    /// Keeps the binaries and the generated code that were captured, and `with_kernel` the kernel's symbols.
    pub fn keep(&self, origin: &Origin, timeline: &Timeline, with_kernel: bool) -> Listing {
        let mut store = Store { folder: self.places.cache(), stored: HashSet::new(), failure: None };
        let mut listing = Listing::default();
        let mut last_keys = HashMap::new();
        for (image, born, found) in origin.capture.iter().flat_map(|capture| capture.sampled()) {
            if let Ok(binary) = &found {
                store.put_binary(image.file(), binary, self);
                binary.build_id().inspect(|build_id| listing.add_build_id(&image.path, build_id));
            }
            if image.kind == ImageKind::File && image.build_id.is_none() {
                let key = found.ok().map(|binary| binary.key());
                if last_keys.insert(image.clone(), key.clone()) != Some(key.clone()) {
                    listing.kept_files.push(KeptFile { path: image.path, file_id: image.file_id, since: born, key });
                }
            }
        }
        for image in timeline.images() {
            match (&image.kind, &image.build_id) {
                (ImageKind::Kernel { .. }, _) => self.keep_kernel(&mut store, &mut listing, with_kernel),
                (_, Some(build_id)) => listing.add_build_id(&image.path, &build_id_text(build_id)),
                _ => {}
            }
        }
        for (&pid, generated) in lock(&origin.generated).iter() {
            let text = lock(generated).code.to_text();
            if !text.is_empty() {
                let (path, digest) = (jit_map_path(pid), digest_of(text.as_bytes()));
                store.put(&path, &digest, CACHED_MAP, text.as_bytes(), Path::exists);
                listing.kept_files.push(KeptFile {
                    path,
                    file_id: None,
                    since: 0,
                    key: Some(CacheKey::Digest(digest)),
                });
            }
        }
        if let Some(error) = store.failure {
            let folder = store.folder.map(|folder| format!(" at {}", folder.display())).unwrap_or_default();
            self.job.notice(format!(
                "the recording is saved, but has names only for as long as its binaries stay: cannot copy them into \
                 perf's cache{folder}: {error}. PERF_BUILDID_DIR can name another folder"
            ));
        }
        listing
    }

    fn keep_kernel(&self, store: &mut Store, listing: &mut Listing, with_symbols: bool) {
        let Some(build_id) = this_machine::kernel_build_id().map(|id| build_id_text(&id)) else { return };
        listing.add_build_id(KERNEL_NAME, &build_id);
        let is_cached = self.places.in_caches(&build_id, "kallsyms").iter().any(|path| path.exists());
        if with_symbols && !is_cached {
            let text = self.places.read_text(Path::new(KALLSYMS)).unwrap_or_default();
            // It shows addresses only to a privileged user.
            if perfql_binary::kallsyms_address(&text, "_stext").is_some_and(|address| address != 0) {
                store.put(KERNEL_NAME, &build_id, "kallsyms", text.as_bytes(), Path::exists);
            }
        }
    }
}
