//! From paths and patterns, as arguments give them, to files.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use perfql_base::access::{Access, is_refusal};
use perfql_base::entry::{Entry, STANDARD_INPUT, name_of};
use perfql_base::folders;
use perfql_base::{Result, expand_home, fail, failure};

use crate::format::Format;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The path itself if it exists, or else what it matches as a pattern, sorted. It is never empty.
pub fn matching_files(pattern: &str) -> Result<Vec<PathBuf>> {
    let path = expand_home(pattern);
    match path.metadata() {
        Ok(_) => return Ok(vec![path]),
        Err(_) if pattern.contains(WILDCARDS) => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => fail!("the file {pattern} does not exist"),
        Err(error) => fail!("cannot open {pattern}: {error}"),
    }
    match matches(&path, pattern)?.collect::<Result<Vec<_>>>()? {
        none if none.is_empty() => fail!("no file matches {pattern}"),
        files => Ok(files),
    }
}

fn matches<'a>(path: &Path, pattern: &'a str) -> Result<impl Iterator<Item = Result<PathBuf>> + use<'a>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths =
        glob::glob_with(&path.to_string_lossy(), options).map_err(|e| failure!("bad pattern {pattern}: {e}"))?;
    Ok(paths.map(move |path| path.map_err(|error| failure!("cannot search for {pattern}: {error}"))))
}

/// The same under a worker's root. It may be empty, since other workers may have the files.
fn matching_below(root: &Path, pattern: &str, access: &Access) -> Result<Vec<PathBuf>> {
    if !Access::stays_below(pattern) {
        fail!("{pattern} is outside the root; write paths relative to it, without '..'");
    }
    if !root.is_dir() {
        fail!("its root is gone");
    }
    let checked = |path: PathBuf| match access.check(&path) {
        Err(error) if is_refusal(&error) => fail!("cannot read {}: {error}", name_of(&path, access)),
        _ => Ok(path),
    };
    match checked(root.join(pattern))?.metadata() {
        Ok(_) => return Ok(vec![root.join(pattern)]),
        Err(_) if pattern.contains(WILDCARDS) => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => fail!("cannot open {pattern}: {error}"),
    }
    // One level at a time, so that a link that leads outside is refused before anything behind it is matched.
    let (mut prefix, mut found) = (PathBuf::from(glob::Pattern::escape(&root.to_string_lossy())), Vec::new());
    let mut parts = Path::new(pattern).components().peekable();
    while let Some(part) = parts.next() {
        prefix.push(part);
        let leads_on = |path: &Result<PathBuf>| parts.peek().is_none() || path.as_ref().map_or(true, |p| p.is_dir());
        found = matches(&prefix, pattern)?.filter(leads_on).map(|path| checked(path?)).collect::<Result<_>>()?;
    }
    Ok(found)
}

/// What a pattern matches, and the files in the folders among that.
pub(super) fn list(pattern: &str, access: &Access, format: Option<&dyn Format>) -> Result<Vec<Entry>> {
    // By itself, `**` matches only folders, and would miss the files beside them.
    let pattern = &if Path::new(pattern).ends_with("**") { format!("{pattern}/*") } else { pattern.to_owned() };
    let paths = match access.root() {
        Some(root) => matching_below(root, pattern, access)?,
        None if pattern == STANDARD_INPUT => vec![pattern.into()],
        None => matching_files(pattern)?,
    };
    let mut entries = Vec::new();
    let mut pending: Vec<_> = outermost(paths).into_iter().rev().map(|path| (path, true)).collect();
    while let Some((path, was_named)) = pending.pop() {
        let is_spelt_out = was_named && path.file_name() == Path::new(pattern).file_name();
        if !is_spelt_out && format.is_some_and(|format| format.is_extra(&path)) {
            continue;
        }
        if path.is_dir() && !format.is_some_and(|format| format.is_one_input(&path)) {
            let inside = access.check(&path).and_then(|()| inside(&path));
            let inside = inside.map_err(|error| failure!("cannot read {}: {error}", name_of(&path, access)))?;
            pending.extend(inside.into_iter().rev().map(|path| (path, false)));
        } else {
            entries.push(Entry::new(path, was_named, access));
        }
    }
    // `save` and perf keep the recording that they replace, with `.old` added. It is read only when it is asked for.
    let asks_for_old = Path::new(pattern).file_name().is_some_and(|name| name.to_string_lossy().contains(".old"));
    entries.retain(|entry| !entry.has_extension("old") || entry.was_named && asks_for_old);
    Ok(entries)
}

/// The files of a quoted path that no [`Format`] reads, each once. A folder stands for the Parquet files below it.
pub fn plain_files(pattern: &str) -> Result<Vec<PathBuf>> {
    let mut entries = list(pattern, &Access::default(), None)?;
    entries.retain(|entry| entry.was_named || entry.has_extension("parquet"));
    if entries.is_empty() {
        fail!("{pattern} holds no recordings and no Parquet files; name other files with a pattern such as '*.csv'");
    }
    Ok(each_once(entries).into_iter().map(|entry| entry.path).collect())
}

/// Several paths may lead to one file: two items of a list, or a link such as `latest` and what it points to.
///
/// The file keeps its first place, under the name with the fewest links in it. Under different `key=value` folders it
/// stands for different rows, and is read for each.
pub(super) fn each_once(entries: Vec<Entry>) -> Vec<Entry> {
    let links = |entry: &Entry| entry.path.ancestors().filter(|path| path.is_symlink()).count();
    let (mut kept, mut places) = (Vec::<Entry>::new(), HashMap::new());
    for entry in entries {
        let columns: Vec<_> = entry.folders().collect();
        let identity = (entry.path.canonicalize().unwrap_or_else(|_| entry.path.clone()), columns);
        let place = *places.entry(identity).or_insert(kept.len());
        match kept.get_mut(place) {
            None => kept.push(entry),
            Some(first) => {
                first.was_named |= entry.was_named;
                if links(&entry) < links(first) {
                    (first.path, first.name) = (entry.path, entry.name);
                }
            }
        }
    }
    kept
}

/// A pattern with `**` can match both a folder and what is in it, which must not be read twice.
fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let matched: HashSet<PathBuf> = paths.iter().cloned().collect();
    paths.retain(|path| !path.ancestors().skip(1).any(|folder| matched.contains(folder)));
    paths
}

/// Sorted, without what is hidden. A link to a folder, such as `latest`, would give its files twice, unless it is
/// named as a column's value.
fn inside(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        let is_wanted = match entry.file_type()? {
            _ if name.starts_with('.') => false,
            kind if kind.is_symlink() && path.is_dir() => {
                folders::parse(&name).is_some() && !folder.canonicalize()?.starts_with(path.canonicalize()?)
            }
            // A broken link that is named like data must not pass unnoticed.
            kind if kind.is_symlink() && !path.exists() => name.contains(['=', '.']),
            kind => kind.is_dir() || kind.is_file() || path.is_file(),
        };
        paths.extend(is_wanted.then_some(path));
    }
    paths.sort();
    Ok(paths)
}
