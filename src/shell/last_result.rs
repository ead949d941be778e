//! The last result, which statements see as the table `_`.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use perfql::datafusion::datasource::MemTable;
use perfql::datafusion::prelude::SessionContext;
use perfql::{Rows, Units};
use perfql_sql::assist::{Kind, lexemes};
use perfql_tables::export::distinct_names;

use super::engine::{Outcome, Sink};

pub const NAME: &str = "_";
const WRITING: [&str; 5] = ["CREATE", "DROP", "INSERT", "UPDATE", "DELETE"];
const MOST_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct LastResult {
    pub schema: SchemaRef,
    pub units: Units,
    /// `None` if there were too many to keep.
    pub batches: Option<Vec<RecordBatch>>,
}

impl LastResult {
    pub const TOO_LARGE: &str =
        "the last result was too large to keep as _. CREATE TABLE t AS ... keeps one of any size";

    /// Makes it the table `_`, unless the user has one of that name, or the statement writes to it. It says whether it did.
    pub fn lend_to(&self, context: &SessionContext, statement: &str) -> bool {
        let words = if statement.contains(NAME) { lexemes(statement) } else { Vec::new() };
        let is_writing = words.first().is_some_and(|first| WRITING.iter().any(|verb| first.is(verb)));
        let subject = words.iter().find(|word| word.kind == Kind::Name && !WRITING.iter().any(|verb| word.is(verb)));
        let writes_it = is_writing && subject.is_some_and(|name| name.value() == NAME);
        let batches = self.batches.clone().filter(|_| !writes_it && !context.table_exist(NAME).unwrap_or(true));
        let table = batches.and_then(|batches| MemTable::try_new(Arc::clone(&self.schema), vec![batches]).ok());
        table.is_some_and(|table| context.register_table(NAME, Arc::new(table)).is_ok())
    }
}

/// Holds on to a result while it is written.
pub struct Keeper {
    room: usize,
    /// Batches are often slices of one allocation, which counts once.
    allocations: HashSet<usize>,
    result: Option<LastResult>,
}

impl Keeper {
    pub fn new(is_wanted: bool, memory_limit: Option<usize>) -> Self {
        let room = if is_wanted { memory_limit.map_or(MOST_BYTES, |limit| limit.min(MOST_BYTES)) } else { 0 };
        Self { room, allocations: HashSet::new(), result: None }
    }

    pub fn unbounded() -> Self {
        Self { room: usize::MAX, allocations: HashSet::new(), result: None }
    }

    /// `None` for a statement without a result.
    pub fn into_result(self) -> Option<LastResult> {
        self.result
    }

    fn new_bytes(&mut self, data: &arrow::array::ArrayData) -> usize {
        let unseen = data.buffers().iter().filter(|buffer| self.allocations.insert(buffer.data_ptr().addr().get()));
        let own: usize = unseen.map(|buffer| buffer.capacity()).sum();
        own + data.child_data().iter().map(|child| self.new_bytes(child)).sum::<usize>()
    }
}

impl Sink for Keeper {
    fn begin(&mut self, rows: &Rows) -> Result<(), Outcome> {
        let (schema, units) = (rows.schema(), rows.units());
        let named = schema.fields().iter().zip(distinct_names(schema));
        let fields: Vec<_> = named.map(|(field, name)| (**field).clone().with_name(name).with_nullable(true)).collect();
        let batches = (self.room > 0).then(Vec::new);
        self.result = Some(LastResult { schema: Arc::new(Schema::new(fields)), units: units.clone(), batches });
        Ok(())
    }

    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome> {
        if self.room > 0 {
            let bytes = batch.columns().iter().map(|column| self.new_bytes(&column.to_data())).sum();
            self.room = self.room.saturating_sub(bytes);
        }
        let Some(result) = &mut self.result else { return Ok(()) };
        match &mut result.batches {
            Some(batches) if self.room > 0 => {
                // A plan may describe a nested column a little otherwise than its rows do.
                if batches.is_empty() {
                    let typed = result.schema.fields().iter().zip(batch.columns());
                    let typed =
                        typed.map(|(field, column)| (**field).clone().with_data_type(column.data_type().clone()));
                    result.schema = Arc::new(Schema::new(typed.collect::<Vec<_>>()));
                }
                let columns = result.schema.fields().iter().zip(batch.columns());
                let columns = columns.map(|(field, column)| arrow::compute::cast(column, field.data_type()));
                let columns = columns.collect::<Result<_, _>>();
                match columns.and_then(|columns| RecordBatch::try_new(Arc::clone(&result.schema), columns)) {
                    Ok(batch) => batches.push(batch),
                    Err(_) => result.batches = None,
                }
            }
            _ => result.batches = None,
        }
        Ok(())
    }
}
