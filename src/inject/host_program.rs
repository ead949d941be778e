//! The smallest dynamic executable, written on the spot, as a home for libraries and snippets. It needs no compiler.

use std::path::Path;

use object::elf::{self, Dyn64, FileHeader64, Ident, ProgramHeader64, Sym64};
use object::{I64, LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};

use crate::PAGE;

const BASE: u64 = 0x40_0000;
const SEGMENTS: usize = 4;
const HEADERS_SIZE: usize = size_of::<FileHeader64<LE>>() + SEGMENTS * size_of::<ProgramHeader64<LE>>();
const GLIBC: (&str, &str) = ("/lib64/ld-linux-x86-64.so.2", "libc.so.6");
const MUSL: (&str, &str) = ("/lib/ld-musl-x86_64.so.1", "libc.so");

/// A program that has the loader load and initialize `library`, or libc, and whose entry point does nothing.
pub fn loading(library: Option<&Path>) -> Vec<u8> {
    let (loader, libc) = if Path::new(GLIBC.0).exists() { GLIBC } else { MUSL };
    let mut file = vec![0; HEADERS_SIZE];
    // Adds a part and a NUL, and gives its offset.
    let mut append = |bytes: &[u8]| {
        let offset = file.len().next_multiple_of(8);
        file.resize(offset, 0);
        file.extend(bytes.iter().chain(&[0]));
        offset as u64
    };
    let interpreter = append(loader.as_bytes());
    let strings = append(&[]);
    let libc = append(libc.as_bytes()) - strings;
    let library = library.map_or(libc, |path| append(path.as_os_str().as_encoded_bytes()) - strings);
    let symbols = append(&[0; size_of::<Sym64<LE>>()]);
    // One bucket and one chain, both empty.
    let hash = append(bytes_of_slice(&[1u32, 1, 0, 0].map(|word| U32::<LE>::new(LE, word))));
    let entries = [
        (elf::DT_NEEDED, library),
        (elf::DT_NEEDED, libc),
        (elf::DT_HASH, BASE + hash),
        (elf::DT_STRTAB, BASE + strings),
        (elf::DT_SYMTAB, BASE + symbols),
        (elf::DT_STRSZ, symbols - strings),
        (elf::DT_SYMENT, size_of::<Sym64<LE>>() as u64),
        (elf::DT_NULL, 0),
    ]
    .map(|(tag, value)| Dyn64 { d_tag: I64::new(LE, tag), d_val: U64::new(LE, value) });
    let dynamic = append(bytes_of_slice(&entries));
    let entry = append(&[0xcc; 16]);

    let segments: [_; SEGMENTS] = [
        segment(elf::PT_INTERP, elf::PF_R, interpreter, loader.len() as u64 + 1, 1),
        segment(elf::PT_LOAD, elf::PF_R | elf::PF_W | elf::PF_X, 0, file.len() as u64, PAGE),
        segment(elf::PT_DYNAMIC, elf::PF_R | elf::PF_W, dynamic, size_of_val(&entries) as u64, 8),
        segment(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W, 0, 0, 16),
    ];
    file[..HEADERS_SIZE].copy_from_slice(&[bytes_of(&header(BASE + entry)), bytes_of_slice(&segments)].concat());
    file
}

fn header(entry: u64) -> FileHeader64<LE> {
    let size = size_of::<FileHeader64<LE>>();
    FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_SYSV,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_EXEC),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::new(LE, entry),
        e_phoff: U64::new(LE, size as u64),
        e_shoff: U64::default(),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, size as u16),
        e_phentsize: U16::new(LE, size_of::<ProgramHeader64<LE>>() as u16),
        e_phnum: U16::new(LE, SEGMENTS as u16),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    }
}

fn segment(
    kind: elf::ProgramType,
    flags: elf::ProgramFlags,
    offset: u64,
    size: u64,
    align: u64,
) -> ProgramHeader64<LE> {
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, offset),
        p_vaddr: U64::new(LE, BASE + offset),
        p_paddr: U64::new(LE, BASE + offset),
        p_filesz: U64::new(LE, size),
        p_memsz: U64::new(LE, size),
        p_align: U64::new(LE, align),
    }
}
