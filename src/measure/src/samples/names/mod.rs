//! Finds what can name the code of each image in a recording, and takes names from nothing that may be another build.

mod binary;
mod places;
pub(crate) mod this_machine;

use std::borrow::Cow;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

pub(crate) use binary::Binary;
use perfql_binary::{ElfAddress, SymbolMap, build_id_text, demangle, kallsyms_address};
use perfql_linux::sysfs;
use perfql_perfdata::{Image, ImageKind, KERNEL_NAME, Metadata};
pub(crate) use places::Places;
pub(crate) use places::read_elf;

use crate::Job;

/// A system-wide recording from another machine can lack hundreds of binaries.
const MAX_NOTICES: usize = 5;
const KALLSYMS: &str = "/proc/kallsyms";

/// Where and when a recording was made, to judge files by when it gives no build id for them.
pub(crate) struct Origin {
    pub metadata: Metadata,
    /// `None` while it is being recorded.
    pub written: Option<SystemTime>,
    /// The running process that is being recorded.
    pub process: Option<i32>,
    pub is_this_host: bool,
}

impl Origin {
    /// Where a running process's own files are, even if it is in a container or its program has been deleted.
    pub fn own_files(&self, path: &Path) -> Vec<PathBuf> {
        let of = |pid| [format!("/proc/{pid}/root{}", path.display()).into(), format!("/proc/{pid}/exe").into()];
        self.process.into_iter().flat_map(of).collect()
    }

    /// An unfinished recording names no machine, and then its files' inodes have to tell.
    pub fn new(metadata: Metadata, written: Option<SystemTime>, images: &[Image]) -> Self {
        let is_here = |image: &Image| {
            image.inode.is_some_and(|inode| {
                Path::new(image.file()).metadata().is_ok_and(|file| is_recorded_file(inode, &file))
            })
        };
        let is_this_host = match &metadata.host {
            Some(_) => metadata.host == sysfs::host_name(),
            None => images.iter().any(is_here),
        };
        Self { metadata, written, process: None, is_this_host }
    }

    fn seems_this_kernel(&self) -> bool {
        let release = &self.metadata.kernel_release;
        self.is_this_host && (release.is_none() || *release == sysfs::kernel_release())
    }
}

#[derive(Clone)]
pub(super) enum Code {
    Binary(Arc<Binary>),
    /// `shift` takes a recorded address to one of the map's.
    Map {
        map: Arc<SymbolMap>,
        shift: u64,
    },
    Function(Arc<str>),
    Nameless,
    /// It has names somewhere, but they are not to be had.
    Unavailable,
}

impl Code {
    pub fn name(&self, address: u64) -> Option<Cow<'_, str>> {
        match self {
            Self::Binary(binary) => binary.name(ElfAddress(address)),
            Self::Map { map, shift } => map.name_at(address.wrapping_add(*shift)).map(demangle),
            Self::Function(name) => Some(Cow::Borrowed(name)),
            Self::Nameless | Self::Unavailable => None,
        }
    }

    pub fn binary(&self) -> Option<&Binary> {
        if let Self::Binary(binary) = self { Some(binary) } else { None }
    }
}

/// Loads each file once. Threads that want different files do not wait for each other.
struct Files<T>(Mutex<HashMap<PathBuf, Arc<OnceLock<T>>>>);

impl<T: Clone> Files<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, path: &Path, load: impl FnOnce() -> T) -> T {
        let cell = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(path.to_owned()).or_default().clone();
        cell.get_or_init(load).clone()
    }
}

struct Kallsyms {
    map: Arc<SymbolMap>,
    /// The symbols by which perf records where the kernel lies.
    anchors: [(&'static str, Option<u64>); 2],
}

/// Shared by all the recordings and threads of one scan.
pub(crate) struct Names {
    places: Places,
    binaries: Files<Result<Arc<Binary>, String>>,
    kernels: Files<Option<Arc<Kallsyms>>>,
    jit_maps: Files<Option<Arc<SymbolMap>>>,
    reported: Mutex<Vec<String>>,
    job: Job,
}

impl Names {
    pub fn new(symfs: Option<PathBuf>, job: Job) -> Self {
        let (binaries, kernels, jit_maps) = (Files::new(), Files::new(), Files::new());
        Self { places: Places::new(symfs), binaries, kernels, jit_maps, reported: Mutex::default(), job }
    }

    /// `images` are all those of the recording.
    pub(super) fn code(&self, origin: &Origin, image: &Image, images: &[Image]) -> Code {
        let found = match image.kind {
            ImageKind::File | ImageKind::Vdso => self.binary(origin, image).map(Code::Binary),
            ImageKind::Kernel { .. } => self.kernel(origin, image, false),
            ImageKind::Module => match images.iter().find(|image| matches!(image.kind, ImageKind::Kernel { .. })) {
                Some(kernel) => self.kernel(origin, kernel, true),
                None => Ok(Code::Unavailable),
            },
            ImageKind::KernelFunction => Ok(Code::Function(image.path.as_str().into())),
            ImageKind::Jit => self.jit(origin, Path::new(&image.path)),
            ImageKind::Other => Ok(Code::Nameless),
        };
        found.unwrap_or_else(|reason| {
            self.report(if image.kind == ImageKind::Module { "kernel modules" } else { image.file() }, &reason);
            Code::Unavailable
        })
    }

    /// Reads ahead what `code` will probably be asked for, and says nothing of what is missing.
    pub(super) fn prefetch(&self, path: &str, build_id: &[u8], with_lines: bool) {
        let build_id = build_id_text(build_id);
        if path == KERNEL_NAME {
            self.kernel_symbols(Some(&build_id), this_machine::is_this_kernel(&build_id));
        } else if let Some(binary) =
            self.open(Path::new(path)).ok().filter(|binary| binary.build_id() == Some(&build_id))
        {
            binary.name(ElfAddress(0));
            if with_lines {
                binary.debug_info();
            }
        }
    }

    fn report(&self, what: &str, reason: &str) {
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        if reported.len() > MAX_NOTICES || reported.iter().any(|earlier| earlier == what) {
            return;
        }
        reported.push(what.to_owned());
        self.job.notice(if reported.len() <= MAX_NOTICES {
            format!("no names for {what}: {reason}")
        } else {
            "more binaries have no names; group the rows whose symbol IS NULL by file to list them".to_owned()
        });
    }

    fn open(&self, path: &Path) -> Result<Arc<Binary>, String> {
        self.binaries.get(path, || {
            if path != Path::new("[vdso]") {
                return Binary::open(path, self.places.clone()).map(Arc::new);
            }
            let elf = this_machine::vdso().ok_or("this process has none to read")?;
            Ok(Arc::new(Binary::new(elf, path, self.places.clone())))
        })
    }

    fn binary(&self, origin: &Origin, image: &Image) -> Result<Arc<Binary>, String> {
        let path = Path::new(image.file());
        let supplied = self.places.in_symfs(path);
        let found = match image.build_id.as_deref().map(build_id_text) {
            Some(build_id) => {
                let cached =
                    self.places.in_cache(&build_id, if image.kind == ImageKind::Vdso { "vdso" } else { "elf" });
                let candidates = supplied.into_iter().chain([path.to_owned()]).chain(cached);
                self.binary_with_id(&build_id, path, candidates.chain(self.places.debug_files_by_id(&build_id)))
            }
            None => match supplied.iter().find_map(|path| self.open(path).ok()) {
                Some(binary) => Ok(binary),
                None => {
                    let checked = |path: &Path| {
                        self.open(path).and_then(|binary| Ok(check_identity(origin, image, &binary).map(|()| binary)?))
                    };
                    checked(path)
                        .or_else(|reason| origin.own_files(path).iter().find_map(|own| checked(own).ok()).ok_or(reason))
                }
            },
        };
        found.map_err(|reason| format!("{reason}. Put the recorded build in a folder, and pass symfs => 'that folder'"))
    }

    fn binary_with_id(
        &self,
        build_id: &str,
        path: &Path,
        candidates: impl Iterator<Item = PathBuf>,
    ) -> Result<Arc<Binary>, String> {
        let mut other_build = None;
        for binary in candidates.filter_map(|candidate| self.open(&candidate).ok()) {
            if binary.build_id() == Some(build_id) {
                return Ok(binary);
            }
            other_build = other_build.or(Some(binary));
        }
        let found = other_build.map_or_else(|| self.open(path), Ok)?;
        Err(format!("its build id differs ({build_id} was recorded, {} is here)", found.build_id().unwrap_or("none")))
    }

    fn kallsyms(&self, path: &Path) -> Option<Arc<Kallsyms>> {
        self.kernels.get(path, || {
            let text = places::read_text(path)?;
            let anchors = ["_text", "_stext"].map(|name| (name, kallsyms_address(&text, name)));
            let map = Arc::new(SymbolMap::from_kallsyms(&text));
            (!map.is_empty()).then(|| Arc::new(Kallsyms { map, anchors }))
        })
    }

    fn kernel_symbols(&self, build_id: Option<&str>, is_running: bool) -> Option<Arc<Kallsyms>> {
        // The cached copy comes first, because the kernel takes some 50 ms to print its symbols.
        let cached = build_id.and_then(|id| self.places.in_cache(id, "kallsyms"));
        let candidates = self.places.in_symfs(Path::new(KALLSYMS)).into_iter().chain(cached);
        candidates.chain(is_running.then(|| KALLSYMS.into())).find_map(|path| self.kallsyms(&path))
    }

    /// Each boot moves the kernel as a whole, but its modules one by one.
    fn kernel(&self, origin: &Origin, image: &Image, for_module: bool) -> Result<Code, String> {
        let ImageKind::Kernel { anchor: Some((anchor, recorded_address)) } = &image.kind else {
            return Err(
                "kernel addresses were hidden from the recorder. Record as root, or with kernel.kptr_restrict=0".into(),
            );
        };
        let build_id = image.build_id.as_deref().map(build_id_text);
        let is_running = match &build_id {
            Some(build_id) => this_machine::is_this_kernel(build_id),
            None => origin.seems_this_kernel(),
        };
        let kallsyms = self.kernel_symbols(build_id.as_deref().filter(|_| !for_module), is_running);
        let kallsyms = kallsyms.ok_or(if is_running {
            "/proc/kallsyms hides addresses from this user. Run as root, or with kernel.kptr_restrict=0"
        } else {
            "the recording is not known to be of the running kernel. Copy its machine's /proc/kallsyms into a folder, \
             and pass symfs => 'that folder'"
        })?;
        let address = kallsyms.anchors.iter().find(|(name, _)| name == anchor).and_then(|(_, address)| *address);
        let shift = address.ok_or_else(|| format!("kallsyms has no {anchor}"))?.wrapping_sub(*recorded_address);
        if for_module && shift != 0 {
            return Err("the machine has been restarted since the recording, which moves them".into());
        }
        Ok(Code::Map { map: kallsyms.map.clone(), shift })
    }

    fn jit(&self, origin: &Origin, path: &Path) -> Result<Code, String> {
        let mut candidates = self.places.in_symfs(path).into_iter().chain(origin.is_this_host.then(|| path.to_owned()));
        let read = |path: &Path| Some(Arc::new(SymbolMap::from_jit_map(&places::read_text(path)?)));
        // The map of a running program still grows.
        let map = candidates.find_map(|path| match origin.written {
            Some(_) => self.jit_maps.get(&path, || read(&path)),
            None => read(&path),
        });
        let missing = "this code was generated at run time, and no such map file describes it. Have the runtime write \
                       one (node --perf-basic-prof, python -X perf)";
        Ok(Code::Map { map: map.ok_or(missing)?, shift: 0 })
    }
}

/// Without a build id, the evidence that a file is the recorded one is its inode, its age and the host's name.
fn check_identity(origin: &Origin, image: &Image, binary: &Binary) -> Result<(), &'static str> {
    const FOREIGN: &str = "the recording has no build id for it, and is not known to be from this machine";
    let Some(file) = &binary.file else {
        return if origin.seems_this_kernel() { Ok(()) } else { Err(FOREIGN) };
    };
    let is_same_inode = image.inode.map(|inode| is_recorded_file(inode, file));
    if is_same_inode != Some(true) && !origin.is_this_host {
        return Err(FOREIGN);
    }
    let is_replaced = is_same_inode == Some(false);
    let is_newer = origin.written.is_some_and(|written| file.modified().is_ok_and(|modified| modified > written));
    if is_replaced || is_newer { Err("it has changed since it was recorded") } else { Ok(()) }
}

/// On an overlay, `stat` may show another device than the kernel records, and a layer's number in the inode's top bits.
pub(crate) fn is_recorded_file(inode: u64, file: &std::fs::Metadata) -> bool {
    inode as u32 == file.ino() as u32
}
