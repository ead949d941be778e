//! Saved runs: one Parquet file for each measurement. docs/saved-runs.md describes the format.

mod import;
mod read;
mod unite;
mod write;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub use read::Runs;
pub use write::Saving;

const FORMAT_VERSION: u32 = 1;
/// Keys of the file's metadata.
const VERSION_KEY: &str = "perfql.format_version";
const FUNCTION_KEY: &str = "perfql.function";
/// `LENGTH:CRC`, of the bytes that precede the footer. Parquet's pages would not notice a changed bit.
const CHECKSUM_KEY: &str = "perfql.crc32";

fn checksum(file: &File, length: u64) -> io::Result<String> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    for offset in (0..length).step_by(buffer.len()) {
        let part = &mut buffer[..(length - offset).min(1 << 16) as usize];
        file.read_exact_at(part, offset)?;
        hasher.update(part);
    }
    Ok(format!("{length}:{:08x}", hasher.finalize()))
}
