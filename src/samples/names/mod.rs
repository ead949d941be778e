//! Finds what can name the code of each image in a recording, and takes names from nothing that may be another build.

mod binary;
mod builds;
mod cache;
mod origin;
mod places;
pub mod this_machine;

use std::borrow::Cow;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use binary::{Binary, source_lines};
use builds::Builds;
use cache::Cache;
pub use origin::{Origin, is_recorded_file};
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, lock};
use perfql_binary::{ElfAddress, SymbolMap, build_id_text, demangle, kallsyms_address};
use perfql_perfdata::{Image, ImageKind, KERNEL_NAME};
pub use places::Places;

/// A system-wide recording from another machine can lack hundreds of binaries.
const MAX_NOTICES: usize = 5;
const KALLSYMS: &str = "/proc/kallsyms";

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

struct Kallsyms {
    map: Arc<SymbolMap>,
    /// The symbols by which perf records where the kernel lies.
    anchors: [(&'static str, Option<u64>); 2],
}

/// Shared by all the recordings and threads of one scan.
pub struct Names {
    places: Places,
    builds: Builds,
    kernels: Cache<PathBuf, Option<Arc<Kallsyms>>>,
    jit_maps: Cache<PathBuf, Option<Arc<SymbolMap>>>,
    reported: Mutex<Vec<String>>,
    pub(super) job: Job,
}

impl Names {
    /// For live samples.
    pub fn new(job: Job) -> Self {
        Self::of_recordings(None, Access::default(), Arc::new([]), job)
    }

    pub fn of_recordings(symfs: Option<PathBuf>, access: Access, recordings: Arc<[Entry]>, job: Job) -> Self {
        let places = Places::new(symfs, access);
        let builds = Builds::new(places.clone(), recordings);
        Self { places, builds, kernels: Cache::default(), jit_maps: Cache::default(), reported: Mutex::default(), job }
    }

    pub(super) fn access(&self) -> &Access {
        &self.places.access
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
        } else if let Ok(binary) = self.builds.with_id(&build_id, Path::new(path)) {
            binary.name(ElfAddress(0));
            if with_lines {
                binary.debug_info();
            }
        }
    }

    fn report(&self, what: &str, reason: &str) {
        let mut reported = lock(&self.reported);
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

    fn binary(&self, origin: &Origin, image: &Image) -> Result<Arc<Binary>, String> {
        let found = match image.build_id.as_deref().map(build_id_text) {
            Some(build_id) => self.builds.with_id(&build_id, Path::new(image.file())),
            None => self.builds.without_id(origin, image),
        };
        let remedy = match self.access().root() {
            Some(_) => "Start the worker with --symbols and a folder that holds the recorded build",
            None => "Put the recorded build in a folder, and pass symfs => 'that folder'",
        };
        found.map_err(|reason| format!("{reason}. {remedy}"))
    }

    /// Reads and parses a text file once.
    fn parsed<T>(
        &self,
        cache: &Cache<PathBuf, Option<Arc<T>>>,
        path: &Path,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<Arc<T>> {
        let Ok(parsed) = cache.get(path.to_owned(), || {
            let text = self.places.read_text(path);
            Ok::<_, Infallible>(text.map_or((None, 0), |text| (parse(&text).map(Arc::new), text.len() as u64)))
        });
        parsed
    }

    fn kallsyms(&self, path: &Path) -> Option<Arc<Kallsyms>> {
        self.parsed(&self.kernels, path, |text| {
            let anchors = ["_text", "_stext"].map(|name| (name, kallsyms_address(text, name)));
            let map = Arc::new(SymbolMap::from_kallsyms(text));
            (!map.is_empty()).then_some(Kallsyms { map, anchors })
        })
    }

    fn kernel_symbols(&self, build_id: Option<&str>, is_running: bool) -> Option<Arc<Kallsyms>> {
        // The cached copy comes first, because the kernel takes some 50 ms to print its symbols.
        let cached = build_id.into_iter().flat_map(|id| self.places.in_caches(id, "kallsyms"));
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
        if let Some(refusal) = self.places.refusal(Path::new(KALLSYMS)).filter(|_| kallsyms.is_none() && is_running) {
            return Err(refusal);
        }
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
        let parse = |text: &str| Some(SymbolMap::from_jit_map(text));
        // The map of a running program still grows.
        let map = candidates.find_map(|path| match origin.written {
            Some(_) => self.parsed(&self.jit_maps, &path, parse),
            None => parse(&self.places.read_text(&path)?).map(Arc::new),
        });
        let missing = "this code was generated at run time, and no such map file describes it. Have the runtime write \
                       one (node --perf-basic-prof, python -X perf)";
        Ok(Code::Map { map: map.ok_or_else(|| self.places.refusal(path).unwrap_or(missing.into()))?, shift: 0 })
    }
}
