//! Names for completion and advice. Nothing here opens a counter or runs a tool.

use perfql_base::event_set::EventSet;
use perfql_linux::events::Catalog;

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
