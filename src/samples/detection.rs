//! Which files hold samples, and in which format.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use perfql_base::access::Access;
use perfql_base::entry::{Entry, STANDARD_INPUT};
use perfql_base::{Job, Result, fail};

use super::imported::{self, FORMATS, Fit, HEAD_BYTES};

/// In a folder, the file with the header. The samples are beside it, in `data.0` and so on.
pub(super) const HEADER_FILE: &str = "data";
/// A row of such a file, as in `a;b;run 1`, may look like a folded stack.
const TABLE_EXTENSIONS: [&str; 7] = ["csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow"];

/// From the most detailed to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    PerfData,
    /// A position in [`FORMATS`].
    Imported(usize),
}

impl Kind {
    /// By the start of the input, which it appends to `head`.
    pub fn detect(mut input: impl Read, least: Fit, head: &mut Vec<u8>) -> io::Result<Option<Self>> {
        const MAGIC_BYTES: u64 = 8;
        input.by_ref().take(MAGIC_BYTES).read_to_end(head)?;
        if perfql_perfdata::has_magic(head) {
            return Ok(Some(Self::PerfData));
        }
        input.take(HEAD_BYTES - MAGIC_BYTES).read_to_end(head)?;
        Ok(imported::detect(head, least).map(Self::Imported))
    }

    /// For a file that nobody has said is a profile. Reading a pipe would use it up, so only regular files are looked at.
    fn by_contents(file: &Entry, access: &Access) -> io::Result<Option<Self>> {
        if !file.path.is_file() {
            return Ok(None);
        }
        let kind = Self::detect(access.open(&file.path)?, Fit::Certain, &mut Vec::new())?;
        let extension = file.path.extension().unwrap_or_default();
        let is_table = TABLE_EXTENSIONS.iter().any(|table| extension.eq_ignore_ascii_case(table));
        Ok(kind.filter(|&kind| kind == Self::PerfData || !is_table))
    }

    /// The other profiler's format that a file's name promises.
    pub fn by_name(file: &Entry) -> Option<Self> {
        let name = file.name.to_lowercase();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        FORMATS
            .iter()
            .position(|format| format.endings().iter().any(|ending| name.ends_with(ending)))
            .map(Self::Imported)
    }

    /// For a file that was met in a folder. One that cannot be read, or is only named like a profile, is kept, to fail.
    fn in_folder(file: &Entry, access: &Access) -> Option<Self> {
        if file.has_extension("data") || file.path.is_dir() {
            return Some(Self::PerfData);
        }
        Self::by_contents(file, access).unwrap_or(Some(Self::PerfData)).or_else(|| Self::by_name(file))
    }
}

/// Whether `perf record --threads` or `--kcore` wrote it.
pub fn is_folder_recording(path: &Path) -> bool {
    path.join(HEADER_FILE).is_file() && ["data.0", "kcore_dir"].iter().any(|name| path.join(name).exists())
}

/// Whether `FROM 'path'` means `samples('path')`.
pub fn is_recording(file: &Entry, access: &Access) -> bool {
    file.name == STANDARD_INPUT
        || is_folder_recording(&file.path)
        || Kind::by_name(file).is_some()
        || Kind::by_contents(file, access).is_ok_and(|kind| kind.is_some())
}

/// Drops the files that were met in folders and hold no samples, or may hold those of another file again.
///
/// People keep `perf script` text and folded stacks beside the recording that they were made from. So under the same
/// `key=value` folders, a perf.data file stands for the other kinds. Without one, several kinds are refused.
pub fn retain_recordings(files: &mut Vec<Entry>, access: &Access, job: &Job) -> Result<()> {
    let kind_of = |file: &Entry| if file.was_named { None } else { Kind::in_folder(file, access) };
    let group_of = |file: &Entry| file.folders().collect::<Vec<_>>();
    let kinds: Vec<Option<Kind>> = files.iter().map(kind_of).collect();
    let mut most_detailed = HashMap::new();
    for (file, kind) in files.iter().zip(&kinds) {
        if let Some(kind) = *kind {
            most_detailed.entry(group_of(file)).and_modify(|best: &mut Kind| *best = kind.min(*best)).or_insert(kind);
        }
    }
    let (mut others, mut derived) = (Vec::new(), Vec::new());
    for (file, kind) in std::mem::take(files).into_iter().zip(kinds) {
        match kind {
            None if !file.was_named => others.push(file.name),
            Some(kind) if kind != most_detailed[&group_of(&file)] => {
                if let Kind::Imported(other) = most_detailed[&group_of(&file)] {
                    fail!(
                        "{} is in a folder with {}, and the two may or may not hold the same samples. Name the files \
                         to read, in a list or with a pattern",
                        file.name,
                        FORMATS[other].name()
                    );
                }
                derived.push(file.name);
            }
            _ => files.push(file),
        }
    }
    match &others[..] {
        [] => {}
        [one] => job.notice(format!("{one} is not a recording, and was passed over")),
        [first, more @ ..] => {
            job.notice(format!("{first} and {} more files are not recordings, and were passed over", more.len()));
        }
    }
    if let [first, more @ ..] = &derived[..] {
        let which =
            if more.is_empty() { format!("{first} was") } else { format!("{first} and {} more were", more.len()) };
        job.notice(format!(
            "{which} passed over, since more detailed files in the folder may hold the same samples. To read several \
             kinds of profile, name them in a list or with a pattern"
        ));
    }
    Ok(())
}
