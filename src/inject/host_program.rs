//! The smallest dynamic executable, written on the spot, as a home for libraries and snippets. It needs no compiler.

use std::path::Path;

const BASE: u64 = 0x40_0000;
const HEADERS: usize = 64 + 4 * 56;

/// A program that has the loader load and initialize `library`, or libc, and whose entry point does nothing.
pub fn loading(library: Option<&Path>) -> Vec<u8> {
    let (loader, libc) = match Path::new("/lib64/ld-linux-x86-64.so.2").exists() {
        true => ("/lib64/ld-linux-x86-64.so.2", "libc.so.6"),
        false => ("/lib/ld-musl-x86_64.so.1", "libc.so"),
    };
    let mut file = vec![0; HEADERS];
    let mut append = |bytes: &[u8]| {
        let at = file.len().next_multiple_of(8);
        file.resize(at, 0);
        file.extend(bytes);
        file.push(0);
        at as u64
    };
    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let interpreter = append(loader.as_bytes());
    let strings = append(&[]);
    let libc = append(libc.as_bytes()) - strings;
    let library = library.map_or(libc, |path| append(path.as_os_str().as_encoded_bytes()) - strings);
    let symbols = append(&[0; 24]);
    // One empty bucket, and the null symbol's chain.
    let hash = append(&words(&[1 | 1 << 32, 0]));
    // DT_NEEDED twice, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL.
    let entries = [
        [1, library],
        [1, libc],
        [4, BASE + hash],
        [5, BASE + strings],
        [6, BASE + symbols],
        [10, symbols - strings],
        [11, 24],
        [0, 0],
    ];
    let dynamic = append(&words(entries.as_flattened()));
    let entry = append(&[0xcc; 16]);
    let size = file.len() as u64;

    let segment = |kind: u64, flags: u64, at: u64, size: u64, align: u64| {
        [kind | flags << 32, at, BASE + at, BASE + at, size, size, align]
    };
    let headers = [
        // 64-bit, little-endian, ET_EXEC for x86-64, with four program headers.
        &[0x0001_0102_464c_457f, 0, 2 | 62 << 16 | 1 << 32, BASE + entry, 64, 0, 64 << 32 | 56 << 48, 4][..],
        // PT_INTERP, PT_LOAD, PT_DYNAMIC and PT_GNU_STACK.
        &segment(3, 4, interpreter, loader.len() as u64 + 1, 1),
        &segment(1, 7, 0, size, 4096),
        &segment(2, 6, dynamic, size_of_val(&entries) as u64, 8),
        &[0x6474_e551 | 6 << 32, 0, 0, 0, 0, 0, 16],
    ];
    file[..HEADERS].copy_from_slice(&words(&headers.concat()));
    file
}
