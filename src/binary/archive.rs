//! Static libraries.

use object::read::archive::ArchiveFile;

/// The contents of each member, or `None` if this is no archive.
pub fn archive_members(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let archive = ArchiveFile::parse(bytes).ok()?;
    Some(archive.members().map_while(Result::ok).filter_map(|member| member.data(bytes).ok()).collect())
}
