//! The things that get mapped: binaries, the kernel and its modules, and generated code.

pub const KERNEL_NAME: &str = "[kernel.kallsyms]";

/// An index into [`crate::Timeline::images`].
pub type ImageId = u32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ImageKind {
    File,
    Vdso,
    /// `anchor` is a symbol and the address that it had, which tells where the kernel was loaded.
    Kernel {
        anchor: Option<(String, u64)>,
    },
    Module,
    /// Kernel code such as a BPF program: one function, whose name is the image's path.
    KernelFunction,
    /// Anonymous executable memory. The path is that of the map file which a JIT compiler may have written.
    Jit,
    /// Memory with no symbols, such as `[stack]` or a mapped data file.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    pub kind: ImageKind,
    pub path: String,
    pub build_id: Option<Vec<u8>>,
    pub inode: Option<u64>,
}

impl Image {
    pub(crate) fn new(kind: ImageKind, path: String) -> Self {
        Self { kind, path, build_id: None, inode: None }
    }

    pub(crate) fn in_kernel(name: String, offset: u64) -> Self {
        match name.strip_prefix(KERNEL_NAME) {
            Some(symbol) => {
                let anchor = (!symbol.is_empty() && offset != 0).then(|| (symbol.to_owned(), offset));
                Self::new(ImageKind::Kernel { anchor }, KERNEL_NAME.to_owned())
            }
            // Entry trampolines are further mappings of the kernel's own text.
            None if !name.starts_with(['/', '[']) => Self::new(ImageKind::Other, KERNEL_NAME.to_owned()),
            None => Self::new(ImageKind::Module, name),
        }
    }

    pub(crate) fn in_process(name: String, pid: i32, executable: bool) -> Self {
        const ANONYMOUS: [&str; 8] =
            ["//anon", "/dev/zero", "/anon_hugepage", "[anon:", "[heap]", "[stack", "/SYSV", "/memfd:"];
        if !executable {
            Self::new(ImageKind::Other, name)
        } else if ANONYMOUS.iter().any(|prefix| name.starts_with(prefix)) {
            Self::new(ImageKind::Jit, format!("/tmp/perf-{pid}.map"))
        } else if name == "[vdso]" {
            Self::new(ImageKind::Vdso, name)
        } else if name.starts_with('/') {
            Self::new(ImageKind::File, name)
        } else {
            Self::new(ImageKind::Other, name)
        }
    }

    /// The path without the mark that the kernel adds once a file is unlinked.
    pub fn file(&self) -> &str {
        self.path.strip_suffix(" (deleted)").unwrap_or(&self.path)
    }

    /// The name that `perf report` shows for a file: its base name, or `[name]` for a kernel module.
    pub fn short_name(file: &str) -> std::borrow::Cow<'_, str> {
        if file.starts_with('[') {
            return file.into();
        }
        let base = file.rsplit('/').next().unwrap_or(file);
        match base.rsplit_once(".ko") {
            Some((module, "" | ".gz" | ".xz" | ".zst")) => format!("[{}]", module.replace('-', "_")).into(),
            _ => base.into(),
        }
    }
}
