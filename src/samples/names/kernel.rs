//! The names of the kernel and its modules, from kallsyms.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfql_binary::{Kallsyms, build_id_text};
use perfql_perfdata::{Image, ImageKind};

use super::binary::Function;
use super::cache::Cache;
use super::origin::Origin;
use super::places::Places;
use super::this_machine;

pub const KALLSYMS: &str = "/proc/kallsyms";

pub struct Symbols {
    kallsyms: Kallsyms,
    /// The symbols by which perf records where the kernel lies.
    anchors: [(&'static str, Option<u64>); 2],
}

impl Symbols {
    fn anchor(&self, name: &str) -> Option<u64> {
        self.anchors.iter().find(|(own, _)| *own == name)?.1
    }
}

/// Reads each kallsyms file once.
pub struct Kernels {
    places: Places,
    files: Cache<PathBuf, Option<Arc<Symbols>>>,
}

/// The kernel of one recording.
pub struct KernelCode {
    kernels: Arc<Kernels>,
    symbols: Arc<Symbols>,
    /// What takes a recorded address to one of `symbols`. Each boot moves the kernel's image as a whole.
    shift: u64,
    /// A symbol, and where it was during the recording.
    anchor: (String, u64),
    is_running: bool,
    /// Modules and BPF programs lie elsewhere after each boot, so they need a kallsyms of the recorded one.
    of_same_boot: std::sync::OnceLock<Option<Arc<Symbols>>>,
}

impl Kernels {
    pub fn new(places: Places) -> Arc<Self> {
        Arc::new(Self { places, files: Cache::default() })
    }

    fn read(&self, path: &Path) -> Option<Arc<Symbols>> {
        let Ok(symbols) = self.files.get(path.to_owned(), || {
            let text = self.places.read_text(path).unwrap_or_default();
            let size = text.len() as u64;
            let symbols = Kallsyms::parse(text).map(|kallsyms| {
                let anchors = ["_text", "_stext"].map(|name| (name, kallsyms.address_of(name)));
                Arc::new(Symbols { kallsyms, anchors })
            });
            Ok::<_, Infallible>((symbols, size))
        });
        symbols
    }

    /// A cached copy comes before the running kernel's own, which takes it some 50 ms to print.
    pub fn symbols(&self, build_id: Option<&str>, is_running: bool) -> Option<Arc<Symbols>> {
        let cached = build_id.into_iter().flat_map(|id| self.places.in_caches(id, "kallsyms"));
        let candidates = self.places.in_symfs(Path::new(KALLSYMS)).into_iter().chain(cached);
        candidates.chain(is_running.then(|| KALLSYMS.into())).find_map(|path| self.read(&path))
    }

    /// `image` is the kernel's own, even `for_module`.
    pub fn code(self: &Arc<Self>, origin: &Origin, image: &Image, for_module: bool) -> Result<KernelCode, String> {
        let ImageKind::Kernel { anchor: Some(anchor) } = &image.kind else {
            return Err(
                "kernel addresses were hidden from the recorder. Record as root, or with kernel.kptr_restrict=0".into(),
            );
        };
        let build_id = image.build_id.as_deref().map(build_id_text);
        let is_running = match &build_id {
            Some(build_id) => this_machine::is_this_kernel(build_id),
            None => origin.seems_this_kernel(),
        };
        let Some(symbols) = self.symbols(if for_module { None } else { build_id.as_deref() }, is_running) else {
            return Err(match self.places.refusal(Path::new(KALLSYMS)) {
                Some(refusal) if is_running => refusal,
                None if is_running => {
                    "/proc/kallsyms hides addresses from this user. Run as root, or with kernel.kptr_restrict=0".into()
                }
                _ => {
                    "the recording is not known to be of the running kernel. Copy its machine's /proc/kallsyms into a \
                      folder, and pass symfs => 'that folder'"
                        .into()
                }
            });
        };
        let shift =
            symbols.anchor(&anchor.0).ok_or_else(|| format!("kallsyms has no {}", anchor.0))?.wrapping_sub(anchor.1);
        if for_module && shift != 0 {
            return Err("the machine has been restarted since the recording, which moves them".into());
        }
        let (kernels, anchor) = (Arc::clone(self), anchor.clone());
        Ok(KernelCode { kernels, symbols, shift, anchor, is_running, of_same_boot: Default::default() })
    }
}

impl KernelCode {
    /// A function of the kernel's image starts at its distance from `_text`, which is the same after each boot.
    pub fn function_at(&self, address: u64) -> Option<Function<'_>> {
        let (kallsyms, shifted) = (&self.symbols.kallsyms, address.wrapping_add(self.shift));
        if kallsyms.image.contains(&shifted) {
            let (name, own) = kallsyms.find(shifted)?;
            let start = own.start.wrapping_sub(self.symbols.anchor("_text").unwrap_or(kallsyms.image.start));
            let extent = Some(own.start.wrapping_sub(self.shift)..own.end.wrapping_sub(self.shift));
            return Some(Function { name: Some(name), start: Some(start), extent });
        }
        let of_same_boot = self.of_same_boot.get_or_init(|| {
            let symbols = self.kernels.symbols(None, self.is_running)?;
            (symbols.anchor(&self.anchor.0) == Some(self.anchor.1)).then_some(symbols)
        });
        let (name, _) = of_same_boot.as_ref()?.kallsyms.find(address)?;
        Some(Function { name: Some(name), start: None, extent: None })
    }
}
