//! Paths and patterns, as arguments give them.

use std::path::PathBuf;

use crate::{Result, expand_home, fail, failure};

/// The path itself if it exists, or else what it matches as a pattern, sorted. It is never empty.
pub fn matching_files(pattern: &str) -> Result<Vec<PathBuf>> {
    let path = expand_home(pattern);
    match path.metadata() {
        Ok(_) => return Ok(vec![path]),
        Err(_) if pattern.contains(['*', '?', '[']) => {}
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => fail!("the file {pattern} does not exist"),
        Err(error) => fail!("cannot open {pattern}: {error}"),
    }
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches =
        glob::glob_with(&path.to_string_lossy(), options).map_err(|e| failure!("bad pattern {pattern}: {e}"))?;
    match matches.collect::<Result<Vec<_>, _>>() {
        Ok(none) if none.is_empty() => fail!("no file matches {pattern}"),
        Ok(files) => Ok(files),
        Err(error) => fail!("cannot search for {pattern}: {error}"),
    }
}
