//! Finds what can name the code of each mapping in a recording, and takes names from nothing that may be another build.

mod binary;
mod builds;
mod cache;
mod capture;
mod clock;
pub mod debuginfod;
mod generated;
mod keep;
mod kernel;
mod origin;
mod places;
mod sampled;
mod this_machine;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use binary::{Binary, source_lines};
pub(crate) use binary::{Function, Unwinding};
use builds::{Builds, Found};
pub use capture::key_of;
pub(crate) use clock::FileTimes;
pub(crate) use generated::Generated;
pub use keep::Listing;
use kernel::{KernelCode, Kernels};
pub use origin::Origin;
use origin::{FOREIGN, Identity};
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, lock};
use perfql_binary::{ElfAddress, JitFunction, build_id_text};
use perfql_perfdata::{Architecture, CacheKey, Image, ImageKind, KERNEL_NAME, Mapping, Timeline};
use places::Places;

use crate::Selection;

/// A system-wide recording from another machine can lack hundreds of binaries.
const MAX_NOTICES: usize = 5;

pub(super) enum Code {
    Binary(Arc<Binary>),
    Kernel(KernelCode),
    Function(Arc<str>),
    Nameless,
    /// It has names somewhere, but they are not to be had.
    Unavailable,
}

impl Code {
    pub fn function_at(&self, address: u64) -> Option<Function<'_>> {
        match self {
            Self::Binary(binary) => binary.function_at(ElfAddress(address)),
            Self::Kernel(kernel) => kernel.function_at(address),
            Self::Function(name) => Some(Function { name: Some(name), start: None, extent: Some(0..u64::MAX) }),
            Self::Nameless | Self::Unavailable => None,
        }
    }

    pub fn binary(&self) -> Option<&Arc<Binary>> {
        if let Self::Binary(binary) = self { Some(binary) } else { None }
    }
}

/// Shared by all the recordings and threads of one scan.
pub struct Names {
    places: Places,
    builds: Builds,
    kernels: Arc<Kernels>,
    reported: Mutex<Vec<String>>,
    pub(super) job: Job,
}

impl Names {
    /// For live samples.
    pub fn new(job: Job) -> Self {
        Self::of_recordings(None, Access::default(), Arc::new([]), job)
    }

    pub fn of_recordings(symfs: Option<PathBuf>, access: Access, recordings: Arc<[Entry]>, job: Job) -> Self {
        let places = Places::new(symfs, access, &job);
        let (builds, kernels) = (Builds::new(places.clone(), recordings), Kernels::new(places.clone()));
        Self { places, builds, kernels, reported: Mutex::default(), job }
    }

    /// The binary with a build id, at its recorded path or wherever else it is kept.
    pub(super) fn build(&self, build_id: &str, path: &str) -> Option<Arc<Binary>> {
        self.builds.with_key(&CacheKey::BuildId(build_id.into()), Path::new(path), &[]).ok()
    }

    pub(super) fn access(&self) -> &Access {
        &self.places.access
    }

    /// What names a mapping's code, unless that is generated. With it comes its build id, if that is known.
    pub(super) fn code(&self, origin: &Origin, timeline: &Timeline, mapping: &Mapping) -> (Code, Option<String>) {
        let image = &timeline.images()[mapping.image as usize];
        let mut build_id = origin.build_id_without_reading(image);
        let found = match image.kind {
            ImageKind::File | ImageKind::Vdso => {
                origin.capture.iter().for_each(|capture| capture.mark_sampled(image, mapping));
                let identity = origin.identity(image, mapping, Some(timeline), &self.builds);
                if let Identity::Known(CacheKey::BuildId(known)) = &identity {
                    build_id = Some(known.clone());
                }
                self.binary(origin, image, mapping, identity, timeline.last_mappings(mapping.image)).map(Code::Binary)
            }
            ImageKind::Kernel { .. } => self.kernels.code(origin, image, false).map(Code::Kernel),
            ImageKind::Module => {
                match timeline.images().iter().find(|image| matches!(image.kind, ImageKind::Kernel { .. })) {
                    Some(kernel) => self.kernels.code(origin, kernel, true).map(Code::Kernel),
                    None => Ok(Code::Unavailable),
                }
            }
            ImageKind::KernelFunction => Ok(Code::Function(image.path.as_str().into())),
            ImageKind::Jit | ImageKind::JitDump | ImageKind::Other => Ok(Code::Nameless),
        };
        let code = found.unwrap_or_else(|reason| {
            self.report(if image.kind == ImageKind::Module { "kernel modules" } else { image.file() }, &reason);
            Code::Unavailable
        });
        let build_id = build_id.or_else(|| Some(code.binary()?.build_id()?.to_owned()));
        (code, build_id)
    }

    pub(super) fn generated_code(
        &self,
        origin: &Origin,
        timeline: &Timeline,
        pid: i32,
        mapping: &Mapping,
        moment: u64,
    ) -> Arc<Mutex<Generated>> {
        origin.generated_code(pid, mapping, moment, timeline, &self.places)
    }

    /// While recording: takes hold of what names a sampled mapping's code, since it may soon be gone.
    pub fn capture(&self, origin: &Origin, image: &Image, mapping: &Mapping) {
        origin.capture.iter().for_each(|capture| capture.mark_sampled(image, mapping));
        self.hold(origin, image, mapping);
    }

    fn hold(&self, origin: &Origin, image: &Image, mapping: &Mapping) {
        match image.kind {
            ImageKind::File | ImageKind::Vdso => {
                let identity = origin.identity(image, mapping, None, &self.builds);
                _ = self.binary(origin, image, mapping, identity, &[]);
            }
            ImageKind::Jit => _ = origin.follow_generated_code(mapping.pid, mapping.born),
            ImageKind::JitDump => origin.follow_dump(image, mapping, &self.places),
            _ => {}
        }
    }

    /// While recording: takes hold of what names a mapping's code, if that cannot wait until it has a sample.
    pub fn capture_if_fleeting(&self, origin: &Origin, image: &Image, mapping: &Mapping) {
        match image.kind {
            ImageKind::File if !capture::is_only_in_process(image, mapping.pid) => {}
            ImageKind::Vdso => {}
            _ => self.hold(origin, image, mapping),
        }
    }

    /// Reads ahead what `code` will probably be asked for, and says nothing of what is missing.
    pub(super) fn prefetch(&self, path: &str, build_id: &[u8], selection: &Selection) {
        let build_id = build_id_text(build_id);
        if path == KERNEL_NAME {
            if selection.wants_symbols() {
                self.kernels.symbols(Some(&build_id), this_machine::is_this_kernel(&build_id));
            }
        } else if !self.places.may_fetch()
            && let Ok(binary) = self.builds.with_key(&CacheKey::BuildId(build_id), Path::new(path), &[])
        {
            if selection.wants_symbols() {
                binary.symbols();
            }
            if selection.wants_debug_info() {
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

    /// Says why generated code has no name, where the user can do something about it. `map` is its process's.
    pub(super) fn report_generated(&self, map: &str, function: JitFunction, has_any_names: bool) {
        if function == JitFunction::InDoubt {
            self.report(
                &format!("some of {map}"),
                "several functions were at one address, and nothing says which was there when. sampling() follows a map \
                 as it grows, and a jitdump has times (node --perf-prof, with perf record -k mono)",
            );
        } else if !has_any_names {
            let missing = "this code was generated at run time, and no such map file of its process describes it. Have \
                           the runtime write one (node --perf-basic-prof, python -X perf, java -XX:+DumpPerfMapAtExit)";
            self.report(map, &self.places.refusal(Path::new(map)).unwrap_or(missing.into()));
        }
    }

    /// `others` are more mappings of the image.
    fn binary(
        &self,
        origin: &Origin,
        image: &Image,
        mapping: &Mapping,
        identity: Identity,
        others: &[Mapping],
    ) -> Found {
        let is_64_bit_machine = origin.metadata.architecture.as_deref().and_then(Architecture::named).is_some();
        if image.kind == ImageKind::Vdso && mapping.end <= u32::MAX.into() && is_64_bit_machine {
            return Err("a 32-bit process has another one than the machine's own".into());
        }
        let path = Path::new(image.file());
        let mut mappings = Vec::new();
        if origin.is_this_host && image.kind == ImageKind::File {
            mappings.push(*mapping);
            mappings.extend(others.iter().rev().filter(|other| *other != mapping));
        }
        let supply = match self.access().root() {
            Some(_) => "Start the worker with --symbols and a folder that holds the recorded build",
            None => "Put the recorded build in a folder, and pass symfs => 'that folder'",
        };
        let with_remedy = |reason| format!("{reason}. {supply}");
        let find = || match identity {
            Identity::Known(key) => self.builds.with_key(&key, path, &mappings).map_err(with_remedy),
            Identity::ByInode { .. } if image.kind == ImageKind::Vdso => match self.builds.supplied(path) {
                Some(supplied) => Ok(supplied),
                None if origin.seems_this_kernel() => self.builds.vdso(),
                None => Err(with_remedy(FOREIGN.into())),
            },
            Identity::ByInode { is_one_build, doubt } => {
                if is_one_build && let Some(supplied) = self.builds.supplied(path) {
                    return Ok(supplied);
                }
                self.builds.mapped_file(origin, image, mapping, &mappings).map_err(|reason| match doubt {
                    Some(doubt) => format!("{doubt}. Record with sampling(), or with perf record --buildid-mmap"),
                    None => with_remedy(reason),
                })
            }
            Identity::Lost => Err("it was gone before the recorder could read it".into()),
        };
        match &origin.capture {
            Some(capture) => capture.binary(image, mapping, find),
            None => find(),
        }
    }
}
