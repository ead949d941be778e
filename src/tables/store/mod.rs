//! Rows in files: saved runs, whose format docs/files.md describes, and other tools' results.

mod import;
mod read;
mod unite;
mod write;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub(crate) use import::criterion;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
pub(crate) use read::{Pipes, columns_of, read};
pub(crate) use unite::{conformed_column, united};
pub use write::Saving;

pub(crate) const PARQUET_MAGIC: &[u8] = b"PAR1";
const FORMAT_VERSION: u32 = 1;
/// Keys of the file's metadata.
const VERSION_KEY: &str = "perfql.format_version";
const FUNCTION_KEY: &str = "perfql.function";
/// `LENGTH:CRC`, of the bytes that precede the footer. Parquet's pages would not notice a changed bit.
const CHECKSUM_KEY: &str = "perfql.crc32";

fn writer_properties() -> WriterPropertiesBuilder {
    let compressed = WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
    compressed.set_max_row_group_row_count(Some(1 << 17))
}

fn checksum(file: &File, length: u64) -> io::Result<String> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    for offset in (0..length).step_by(buffer.len()) {
        let part = &mut buffer[..(length - offset).min(1 << 16) as usize];
        file.read_exact_at(part, offset)?;
        hasher.update(part);
    }
    Ok(format!("{length}:{:08x}", hasher.finalize()))
}
