//! CSV as perfql, people and spreadsheets write it. docs/files.md has the rules.
//!
//! Each file is read twice, in constant memory: once to find its columns' types, and once for its rows.

mod layout;
mod numbers;
mod records;
mod survey;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use layout::Layout;
use numbers::Notation;
pub(crate) use numbers::reads_as_number;
use perfql_base::columns::batch_of;
use perfql_base::entry::Batches;
use perfql_base::{Job, Result, fail};
use rayon::prelude::*;
use records::Record;
use survey::{Contents, survey};
use values::Cells;

const BATCH_ROWS: usize = 4096;

/// Files with the same columns.
#[derive(Debug)]
pub struct Table {
    pub schema: SchemaRef,
    pub spoilt: Vec<SpoiltColumn>,
    files: Vec<Arc<Sheet>>,
}

/// A column of numbers that some cells have made text. Ordered as text, 900 would come after 12000.
#[derive(Clone, Debug)]
pub struct SpoiltColumn {
    pub name: String,
    /// The first such cell, and the remedy.
    pub explanation: String,
}

#[derive(Debug)]
struct Sheet {
    layout: Layout,
    notations: Vec<Notation>,
}

impl Table {
    /// `files` is not empty.
    pub fn open(files: &[PathBuf], job: &Job) -> Result<Self> {
        let look = |path: &PathBuf| {
            let layout = Layout::of(path)?;
            let (contents, notations): (Vec<Contents>, _) = survey(&layout, job)?.into_iter().unzip();
            Ok((Arc::new(Sheet { layout, notations }), contents))
        };
        let (mut sheets, mut columns) = (Vec::<Arc<Sheet>>::new(), Vec::new());
        for (path, looked) in files.iter().zip(files.par_iter().map(look).collect::<Vec<Result<_>>>()) {
            let name = path.display().to_string();
            let (sheet, contents) =
                looked.map_err(|error| if files.len() > 1 { error.within(&name) } else { error })?;
            if let Some(title) = &sheet.layout.title {
                job.notice(format!("{name}: skipped what is above the header, from \"{title}\""));
            }
            if let Some(first) = sheets.first().filter(|first| first.layout.names != sheet.layout.names) {
                let [own, firsts] = [&sheet, first].map(|sheet| sheet.layout.names.join(", "));
                fail!("{name} has the columns {own}, but {} has {firsts}", files[0].display());
            }
            columns.resize_with(contents.len(), Contents::default);
            columns.iter_mut().zip(contents).for_each(|(all, own)| all.add(own));
            sheets.push(sheet);
        }
        let (mut fields, mut spoilt) = (Vec::new(), Vec::new());
        for (name, contents) in sheets[0].layout.names.iter().zip(&columns) {
            fields.push(Field::new(name, contents.shape().data_type(), true));
            if let Some(cell) = contents.missing_number() {
                job.notice(format!("'{name}' is NULL where it has no number, as for {cell}"));
            }
            if let Some(cell) = contents.spoilt_by() {
                let column = SpoiltColumn { name: name.clone(), explanation: explanation(name, cell) };
                job.notice(&column.explanation);
                spoilt.push(column);
            } else if let Some(cell) = contents.quoted_number() {
                // Such text is usually meant, as a version is, so there is no notice.
                let explanation = format!(
                    "'{name}' is text, since its numbers are in quotes, as {cell} is. \"{name}\"::DOUBLE gives the numbers"
                );
                spoilt.push(SpoiltColumn { name: name.clone(), explanation });
            }
        }
        Ok(Self { schema: Arc::new(Schema::new(fields)), spoilt, files: sheets })
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|sheet| &sheet.layout.path)
    }

    /// The columns at these positions, file by file. No file is opened until its rows are wanted.
    pub fn read(&self, positions: Vec<usize>) -> Result<Batches> {
        let schema = Arc::new(self.schema.project(&positions)?);
        Ok(Box::new(self.files.clone().into_iter().flat_map(move |sheet| {
            let name = sheet.layout.path.display().to_string();
            let batches = sheet.batches(Arc::clone(&schema), positions.clone());
            let batches = batches.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            batches.map(move |batch| batch.map_err(|error| error.within(&name)))
        })))
    }
}

pub(super) fn column_names(path: &Path) -> Result<Vec<String>> {
    Ok(Layout::of(path)?.names)
}

fn explanation(name: &str, cell: &str) -> String {
    let text = cell.split('\'').nth(1).unwrap_or_default();
    let is_number =
        [Notation::DecimalPoint, Notation::DecimalComma].iter().any(|notation| notation.parse(text).is_some());
    if numbers::is_spaced_number(text) {
        format!(
            "'{name}' stays text, since {cell} could be one number or a list. For the first, write \
             regexp_replace(\"{name}\", '\\s', '', 'g')::DOUBLE"
        )
    } else if is_number && !text.contains(',') {
        format!(
            "'{name}' stays text, since the point of {cell} could mark decimals or thousands. For decimals write \
             \"{name}\"::DOUBLE, and for thousands replace(\"{name}\", '.', '')::DOUBLE"
        )
    } else if is_number {
        format!(
            "'{name}' stays text, since the comma of {cell} could mark decimals, thousands or a list. For decimals \
             write replace(\"{name}\", ',', '.')::DOUBLE, and for thousands replace(\"{name}\", ',', '')::DOUBLE"
        )
    } else {
        format!(
            "'{name}' stays text, since {cell} is not a number. TRY_CAST(\"{name}\" AS DOUBLE) makes such cells NULL"
        )
    }
}

impl Sheet {
    fn batches(self: Arc<Self>, schema: SchemaRef, positions: Vec<usize>) -> Result<Batches> {
        let mut rows = self.layout.rows()?;
        Ok(Box::new(std::iter::from_fn(move || match rows.by_ref().take(BATCH_ROWS).collect::<Result<Vec<_>>>() {
            Ok(none) if none.is_empty() => None,
            rows => Some(rows.and_then(|rows| self.batch(&rows, &schema, &positions))),
        })))
    }

    fn batch(&self, rows: &[Record], schema: &SchemaRef, positions: &[usize]) -> Result<RecordBatch> {
        let mut columns = Vec::new();
        for (field, &position) in schema.fields().iter().zip(positions) {
            let cells = Cells { rows, position, notation: self.notations[position], layout: &self.layout };
            columns.push(cells.to_array(field.data_type())?);
        }
        Ok(batch_of(Arc::clone(schema), columns, rows.len())?)
    }
}
