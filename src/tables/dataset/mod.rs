//! Many files as one table: which there are, what columns they have, and their rows in parallel partitions.

mod folders;
mod listing;
mod notices;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema, SchemaRef};
pub use folders::Layout;
pub use listing::{matching_files, plain_files};
use perfql_base::access::Access;
use perfql_base::entry::{Batches, Entry};
use perfql_base::{Job, Result};
use perfql_samples::{Filter, MixedEvents};
use rustc_hash::FxBuildHasher;

use crate::format::{self, Format, Options, Partition, Scan};

/// Less than this is not worth a second thread, and then rows keep their order.
const PARALLEL_BYTES: u64 = 2 << 20;
const PARALLEL_FILES: usize = 64;

#[derive(Clone, Debug)]
pub struct Dataset {
    pub format: Arc<dyn Format>,
    pub patterns: Vec<String>,
    access: Access,
}

/// What planning needs to know. Each costs more than listing the files, so only one is answered at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Matches,
    Identities,
    Formats,
    Columns,
    Events,
}

/// The answer to a question. Those of several machines merge.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The patterns that have files.
    pub matched: BTreeSet<String>,
    /// The functions whose formats were recognized among the files.
    pub formats: BTreeSet<String>,
    pub layout: Layout,
    pub events: BTreeSet<String>,
    /// To find files that two machines both have. For `Identities` there is one for each file, and for `Matches` only
    /// one for each first part of a path, such as `host=a`.
    pub fingerprints: BTreeSet<u64>,
}

impl Survey {
    pub fn merge(&mut self, other: Self) {
        self.matched.extend(other.matched);
        self.formats.extend(other.formats);
        self.layout.merge(other.layout);
        self.events.extend(other.events);
    }

    /// The function that the path stands for, if a format was recognized.
    pub fn function(&self) -> Option<&'static str> {
        let formats = format::all(&Options::new());
        formats.iter().map(|format| format.function()).find(|function| self.formats.contains(*function))
    }
}

/// What one scan wants of the files.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub layout: Layout,
    /// A part of the layout's schema.
    pub columns: SchemaRef,
    /// Only some formats heed it.
    pub filter: Filter,
    pub mixed_events: MixedEvents,
}

impl Dataset {
    pub fn new(format: Arc<dyn Format>, patterns: Vec<String>, access: Access) -> Self {
        Self { format, patterns, access }
    }

    /// It opens none of them.
    pub fn files(&self) -> Result<Vec<Entry>> {
        Ok(self.list()?.0)
    }

    /// The files, each once, and the patterns that have any.
    fn list(&self) -> Result<(Vec<Entry>, BTreeSet<String>)> {
        let (mut files, mut matched) = (Vec::new(), BTreeSet::new());
        for (position, pattern) in self.patterns.iter().enumerate() {
            let found = listing::list(pattern, &self.access, Some(&*self.format))?;
            if !found.is_empty() {
                matched.insert(pattern.clone());
            }
            let list_position = (self.patterns.len() > 1).then_some(position);
            files.extend(found.into_iter().map(|file| Entry { list_position, ..file }));
        }
        Ok((listing::each_once(files), matched))
    }

    pub fn survey(&self, question: Question) -> Result<Survey> {
        let (files, matched) = self.list()?;
        let mut survey = Survey { matched, ..Survey::default() };
        survey.layout = Layout::new(self.format.fixed_columns().unwrap_or_default(), &files);
        match question {
            Question::Matches => survey.fingerprints.extend(files.iter().map(first_part_hash)),
            Question::Identities => survey.fingerprints.extend(files.iter().filter_map(fingerprint)),
            Question::Formats => survey.formats.extend(self.recognize(&files).map(String::from)),
            Question::Columns => survey.layout.own = self.format.columns(&files, &self.access)?,
            Question::Events => survey.events = self.format.events(&files, &self.access)?,
        }
        Ok(survey)
    }

    /// The function of the first file that a format recognizes.
    fn recognize(&self, files: &[Entry]) -> Option<&'static str> {
        let formats = format::all(&Options::new());
        // A folder of saved runs may hold a recording too, so those are looked at first.
        let parquet = files.iter().filter(|file| file.has_extension("parquet"));
        let format_of = |file: &Entry| formats.iter().find(|format| format.recognizes(file, &self.access));
        parquet.chain(files).find_map(format_of).map(|format| format.function())
    }

    pub fn useful_partitions(&self, files: &[Entry], threads: usize) -> usize {
        let is_small = || files.iter().map(|file| file.size().unwrap_or(PARALLEL_BYTES)).sum::<u64>() < PARALLEL_BYTES;
        if self.format.splits_files() && (files.len() > 1 || !is_small()) {
            threads
        } else if files.len() >= PARALLEL_FILES || !is_small() {
            threads.min(files.len())
        } else {
            1
        }
    }

    /// `count` partitions, which together give each row once. Each does its work on the thread that asks for a batch.
    pub fn read(&self, mut files: Vec<Entry>, wanted: &Wanted, count: usize, job: &Job) -> Result<Vec<Batches>> {
        self.format.retain_own(&mut files, &self.access, job)?;
        let files: Arc<[Entry]> = files.into();
        let own = wanted.columns.fields().iter().filter(|field| wanted.layout.own.find(field.name()).is_some());
        let partitions = self.format.read(Scan {
            files: Arc::clone(&files),
            columns: Arc::new(Schema::new(own.cloned().collect::<Fields>())),
            filter: wanted.filter.clone(),
            mixed_events: wanted.mixed_events.clone(),
            partitions: count,
            access: self.access.clone(),
            job: job.clone(),
            file_job: notices::limited(job),
        })?;
        let completed = |partition: Partition| -> Batches {
            let (files, Wanted { layout, columns, .. }) = (Arc::clone(&files), wanted.clone());
            Box::new(partition.map(move |item| item.and_then(|(at, rows)| layout.complete(rows, &files[at], &columns))))
        };
        Ok(partitions.into_iter().map(completed).collect())
    }
}

fn first_part_hash(file: &Entry) -> u64 {
    FxBuildHasher.hash_one(file.name.split('/').next())
}

/// A hash of the file's name, size and modification time.
fn fingerprint(file: &Entry) -> Option<u64> {
    let metadata = file.path.metadata().ok()?;
    Some(FxBuildHasher.hash_one((&file.name, metadata.len(), metadata.modified().ok()?)))
}
