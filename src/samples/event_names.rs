//! The events that sample rows can hold, for a query that needs a column for each before it runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result, fail};

use super::input::Input;

const METADATA_KEY: &str = "perfql.events";

/// The events of some recordings. A named pipe can be read only once, so it is left for the query.
pub fn recorded_events(files: &[Entry], access: &Access) -> Result<BTreeSet<String>> {
    let (mut names, mut files) = (BTreeSet::new(), files.to_vec());
    super::retain_recordings(&mut files, access, &Job::default())?;
    for file in files.iter().filter(|Entry { path, .. }| path.is_file() || path.is_dir() || !path.exists()) {
        match Input::open(file, access, &Job::default())? {
            Input::PerfData(opened) => {
                names.extend(opened.recording.events.list().iter().map(|event| event.name.clone()))
            }
            Input::Imported(import) => fail!(
                "{} holds {}, whose samples cannot be tied to a binary's instructions. Record a perf.data file",
                import.name,
                import.format.name()
            ),
        }
    }
    Ok(names)
}

/// Notes on the `event` column which events it will hold.
pub fn declaring_events<'a>(schema: &Schema, names: impl Iterator<Item = &'a str>) -> SchemaRef {
    let metadata = [(METADATA_KEY.to_owned(), names.collect::<Vec<_>>().join("\n"))];
    let field = |field: &Arc<Field>| match field.name().as_str() {
        "event" => Field::clone(field).with_metadata(metadata.clone().into()),
        _ => Field::clone(field),
    };
    Arc::new(Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()))
}

pub fn declared_events(field: &Field) -> impl Iterator<Item = String> {
    field.metadata().get(METADATA_KEY).into_iter().flat_map(|names| names.lines()).map(String::from)
}
