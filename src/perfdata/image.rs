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
    /// A jitdump file, which a JIT compiler maps only so that a recording has its path.
    JitDump,
    /// Memory with no symbols, such as `[stack]` or a mapped data file.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    pub kind: ImageKind,
    pub path: String,
    /// For a file, only if the record of its mapping has it.
    pub build_id: Option<Vec<u8>>,
    pub file_id: Option<FileId>,
}

/// Which file the kernel mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    /// Major and minor.
    pub device: [u32; 2],
    pub inode: u64,
    /// It tells apart the files that had one inode in turn. 0 where it is not known.
    pub generation: u64,
}

impl FileId {
    /// The device is left aside, since each container that runs one image sees its files on a device of its own.
    pub fn may_be(&self, other: &Self) -> bool {
        let is_same_generation = self.generation == other.generation || self.generation == 0 || other.generation == 0;
        self.inode == other.inode && is_same_generation
    }
}

impl Image {
    pub(crate) fn new(kind: ImageKind, path: String) -> Self {
        Self { kind, path, build_id: None, file_id: None }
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

    /// `has_build_id` tells a program that runs from a memfd from the code that a compiler writes to one.
    pub(crate) fn in_process(name: String, pid: i32, executable: bool, has_build_id: bool) -> Self {
        const ANONYMOUS: [&str; 8] =
            ["//anon", "/dev/zero", "/anon_hugepage", "[anon:", "[heap]", "[stack", "/SYSV", "/memfd:"];
        let base_name = name.rsplit('/').next().unwrap_or_default();
        if !executable {
            Self::new(ImageKind::Other, name)
        } else if !has_build_id && ANONYMOUS.iter().any(|prefix| name.starts_with(prefix)) {
            Self::new(ImageKind::Jit, jit_map_path(pid))
        } else if base_name.starts_with("jit-") && base_name.ends_with(".dump") {
            Self::new(ImageKind::JitDump, name)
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
}

/// Where a process lists the code that it generates. `pid` is the one by which it knows itself.
pub fn jit_map_path(pid: i32) -> String {
    format!("/tmp/perf-{pid}.map")
}
