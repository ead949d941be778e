//! `setup` and `teardown`: from their text to code.

use perfql_base::{Result, failure};
use perfql_explore::Routine;

use super::{BinaryFile, TargetSpelling, assemble, locate};

/// A function of the target's file, with or without the file's name, or else assembly. Errors call it `argument`.
pub fn routine(argument: &str, text: &str, binary: Option<&BinaryFile>) -> Result<Routine> {
    let is_own = |file| binary.is_some_and(|binary| locate(file).is_ok_and(|path| path == binary.path));
    let name = match TargetSpelling::parse(text) {
        Ok(TargetSpelling::InFile { file, name }) if is_own(file) => name,
        _ => text.trim(),
    };
    match binary.map(|binary| binary.elf.find_function(name)) {
        Some(Ok(symbol)) => Ok(Routine::Function(symbol.address)),
        lookup => assemble(text).map(Routine::Code).map_err(|error| match lookup {
            Some(Err(unknown)) if !name.contains([' ', ';', '\n']) => {
                failure!("{argument} must be in the target's file, where {unknown}")
            }
            _ => failure!("{argument}: {error}"),
        }),
    }
}
