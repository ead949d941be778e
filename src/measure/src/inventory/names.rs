//! Names for completion and advice. Nothing here opens a counter or runs a tool.

use perfql_linux::events::Catalog;

use crate::Result;
use crate::event_set::EventSet;
use crate::target::{BinaryFile, locate};

pub fn event_names() -> Vec<String> {
    Catalog::system().list().into_iter().map(|event| event.name).collect()
}

/// The column of the one event that is spelt so.
pub fn event_column(spelling: &str) -> Option<String> {
    match &EventSet::resolve(&Catalog::system(), &[spelling]).ok()?.shown[..] {
        [event] => Some(event.column.clone()),
        _ => None,
    }
}

/// What may follow `FILE:` in a target.
pub fn target_names(file: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for elf in BinaryFile::read_unlinked(&locate(file)?)? {
        names.extend(elf.symbols().iter().filter(|symbol| symbol.is_code()).map(|code| code.readable_name().into()));
        names.extend(elf.labels().iter().map(|label| label.name.clone()));
    }
    Ok(names)
}
