//! Many files as one table: which there are, what columns they have, and their rows in parallel partitions.

mod folders;
mod listing;
mod notices;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema, SchemaRef};
pub use folders::Layout;
pub use listing::matching_files;
use perfql_base::access::Access;
use perfql_base::entry::{Batches, Entry, STANDARD_INPUT};
use perfql_base::{Job, Result};
use perfql_samples as samples;
use perfql_samples::{Filter, MixedEvents, Selection};

use crate::store;

/// Less than this is not worth a second thread, and then rows keep their order.
const PARALLEL_BYTES: u64 = 2 << 20;
const PARALLEL_FILES: usize = 64;

#[derive(Clone, Debug)]
pub enum Format {
    /// A row for each sample of some recordings. `names_only` is that of [`Selection`].
    Samples { symfs: Option<String>, names_only: bool },
    /// A row for each event of some recordings.
    Overview,
    /// Parquet, and other tools' results.
    Runs,
}

#[derive(Clone, Debug)]
pub struct Dataset {
    pub format: Format,
    pub patterns: Vec<String>,
    access: Access,
    pipes: store::Pipes,
}

/// What planning needs to know. Each costs more than listing the files, so only one is answered at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Matches,
    Content,
    Columns,
    Events,
}

/// Where files differ, the later kind counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    #[default]
    Other,
    Recordings,
    Parquet,
}

/// The answer to a question. Those of several machines merge.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The patterns that have files.
    pub matched: BTreeSet<String>,
    pub content: Content,
    pub layout: Layout,
    pub events: BTreeSet<String>,
}

impl Survey {
    pub fn merge(&mut self, other: Self) {
        self.matched.extend(other.matched);
        self.content = self.content.max(other.content);
        self.layout.merge(other.layout);
        self.events.extend(other.events);
    }
}

/// What one scan wants of the files.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub layout: Layout,
    /// A part of the layout's schema.
    pub columns: SchemaRef,
    /// Only samples heed it.
    pub filter: Filter,
    pub mixed_events: MixedEvents,
}

impl Format {
    /// The SQL function.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Samples { .. } => "samples",
            Self::Overview => "recording",
            Self::Runs => "runs",
        }
    }

    /// `None` where they depend on the files.
    pub fn fixed_columns(&self) -> Option<Fields> {
        match self {
            Self::Samples { .. } => Some(Selection::everything().schema().fields().clone()),
            Self::Overview => Some(samples::overview_fields()),
            Self::Runs => None,
        }
    }
}

impl Dataset {
    pub fn new(format: Format, patterns: Vec<String>, access: Access) -> Self {
        Self { format, patterns, access, pipes: store::Pipes::default() }
    }

    fn files_of(&self, pattern: &str) -> Result<Vec<Entry>> {
        let is_whole = if matches!(self.format, Format::Runs) { |_: &_| false } else { samples::is_folder_recording };
        listing::list(pattern, &self.access, is_whole)
    }

    /// It opens none of them.
    pub fn files(&self) -> Result<Vec<Entry>> {
        Ok(self.patterns.iter().map(|pattern| self.files_of(pattern)).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn survey(&self, question: Question) -> Result<Survey> {
        let (mut survey, mut files) = (Survey::default(), Vec::new());
        for pattern in &self.patterns {
            let found = self.files_of(pattern)?;
            survey.matched.extend(found.first().map(|_| pattern.clone()));
            files.extend(found);
        }
        survey.layout = Layout::new(self.format.fixed_columns().unwrap_or_default(), &files);
        match question {
            Question::Content => survey.content = self.content(&files),
            Question::Columns if matches!(self.format, Format::Runs) => {
                survey.layout.own = store::columns_of(&files, &self.access, &self.pipes)?;
            }
            Question::Events => survey.events = samples::recorded_events(&files, &self.access)?,
            Question::Matches | Question::Columns => {}
        }
        Ok(survey)
    }

    fn content(&self, files: &[Entry]) -> Content {
        let content = |file: &Entry| match file.first_bytes(&self.access).unwrap_or_default() {
            _ if file.name == STANDARD_INPUT || samples::is_folder_recording(&file.path) => Some(Content::Recordings),
            start if perfql_perfdata::has_magic(&start) => Some(Content::Recordings),
            start => start.starts_with(store::PARQUET_MAGIC).then_some(Content::Parquet),
        };
        // A folder of saved runs may hold a recording too.
        let parquet = files.iter().filter(|file| file.has_extension("parquet"));
        parquet.chain(files).find_map(content).unwrap_or_default()
    }

    pub fn useful_partitions(&self, files: &[Entry], threads: usize) -> usize {
        let is_small = || files.iter().map(|file| file.size().unwrap_or(PARALLEL_BYTES)).sum::<u64>() < PARALLEL_BYTES;
        match self.format {
            Format::Samples { .. } if files.len() > 1 || !is_small() => threads,
            _ if files.len() >= PARALLEL_FILES || !is_small() => threads.min(files.len()),
            _ => 1,
        }
    }

    /// `count` partitions, which together give each row once. Each does its work on the thread that asks for a batch.
    pub fn read(&self, mut files: Vec<Entry>, wanted: &Wanted, count: usize, job: &Job) -> Result<Vec<Batches>> {
        let own = wanted.columns.fields().iter().filter(|field| wanted.layout.own.find(field.name()).is_some());
        let own = Arc::new(Schema::new(own.cloned().collect::<Fields>()));
        let (access, pipes, of_files) = (self.access.clone(), self.pipes.clone(), notices::limited(job));
        if !matches!(self.format, Format::Runs) {
            samples::retain_recordings(&mut files, &access, job);
        }
        let files: Arc<[Entry]> = files.into();
        let partitions = match &self.format {
            Format::Samples { symfs, names_only } => {
                let mut selection = Selection { names_only: *names_only, ..Selection::everything() };
                selection.columns.retain(|column| own.index_of(column.name()).is_ok());
                selection.filter = wanted.filter.clone();
                let symfs = symfs.as_ref().map(|symfs| access.symfs(symfs)).transpose()?;
                let names = samples::names::Names::of_recordings(symfs, access, Arc::clone(&files), job.clone());
                samples::Scan::new(&files, selection, names, wanted.mixed_events.clone(), of_files).partitions(count)
            }
            Format::Overview => one_by_one(&files, count, move |file| {
                Ok(Box::new(std::iter::once(samples::overview(file, &access, &of_files))))
            }),
            Format::Runs => one_by_one(&files, count, move |file| store::read(file, &own, &access, &pipes, &of_files)),
        };
        let completed = |partition: Batches<(usize, RecordBatch)>| -> Batches {
            let (files, Wanted { layout, columns, .. }) = (Arc::clone(&files), wanted.clone());
            Box::new(partition.map(move |item| item.and_then(|(at, rows)| layout.complete(rows, &files[at], &columns))))
        };
        Ok(partitions.into_iter().map(completed).collect())
    }
}

/// Gives each partition a stretch of the files, so that one partition after another has the rows in order.
/// Each batch comes with the position of its file.
fn one_by_one(
    files: &Arc<[Entry]>,
    count: usize,
    read: impl Fn(&Entry) -> Result<Batches> + Clone + Send + 'static,
) -> Vec<Batches<(usize, RecordBatch)>> {
    let partition = |number: usize| -> Batches<(usize, RecordBatch)> {
        let (files, read) = (Arc::clone(files), read.clone());
        Box::new((files.len() * number / count..files.len() * (number + 1) / count).flat_map(move |at| {
            let batches = read(&files[at]).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            batches.map(move |batch| Ok((at, batch?)))
        }))
    };
    (0..count).map(partition).collect()
}
