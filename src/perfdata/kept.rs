//! The section in which perfql says which files it kept for a recording, where perf's list of build ids cannot.
//!
//! That list goes by path, and has no place for a binary without a build id or for the names of generated code.

use crate::cursor::Cursor;
use crate::image::FileId;
use crate::writer::Fields;

/// What the mappings of a file were, from some moment until that of the file's next entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeptFile {
    /// As its mappings have them. Generated code has the path of its process's map, and no file id.
    pub path: String,
    pub file_id: Option<FileId>,
    pub since: u64,
    /// `None` where the file could not be found while it was recorded.
    pub key: Option<CacheKey>,
}

/// What identifies the contents of a file, and names its copy in perf's cache. Both are in hex.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CacheKey {
    BuildId(String),
    /// The first 20 bytes of its SHA-256.
    Digest(String),
}

impl CacheKey {
    pub fn text(&self) -> &str {
        let (Self::BuildId(text) | Self::Digest(text)) = self;
        text
    }
}

const NO_KEY: u32 = 0;
const BUILD_ID: u32 = 1;
const DIGEST: u32 = 2;

impl KeptFile {
    pub(crate) fn append_to(&self, fields: Fields) -> Fields {
        let FileId { device, inode, generation } = self.file_id.unwrap_or_default();
        let (kind, key) = match &self.key {
            None => (NO_KEY, ""),
            Some(CacheKey::BuildId(id)) => (BUILD_ID, id.as_str()),
            Some(CacheKey::Digest(digest)) => (DIGEST, digest.as_str()),
        };
        fields
            .counted_text(&self.path)
            .u32s(&device)
            .u64s(&[inode, generation, self.since])
            .u32s(&[kind])
            .counted_text(key)
    }

    pub(crate) fn read(cursor: &mut Cursor) -> Option<Self> {
        let path = cursor.counted_text()?;
        let file_id =
            FileId { device: [cursor.u32()?, cursor.u32()?], inode: cursor.u64()?, generation: cursor.u64()? };
        let (since, kind, text) = (cursor.u64()?, cursor.u32()?, cursor.counted_text()?);
        // It becomes part of a path.
        let is_hex = !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        let key = match kind {
            BUILD_ID if is_hex => Some(CacheKey::BuildId(text)),
            DIGEST if is_hex => Some(CacheKey::Digest(text)),
            _ => None,
        };
        Some(Self { path, file_id: (file_id.inode != 0).then_some(file_id), since, key })
    }
}
