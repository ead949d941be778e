//! The table of `samples`, `recording` and `runs`: files that are read in parallel, here or on workers.

use std::any::Any;
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use futures::StreamExt;
use perfql_base::entry::Batches;
use perfql_base::{Error, Job, failure, lock};
use perfql_samples::MixedEvents;
use perfql_tables::dataset::{Dataset, Layout, Question, Survey, Wanted};
use perfql_tables::format::{Format, Samples};

use super::{OpenPartition, pushdown, scan_of, stream_of};
use crate::cluster::Cluster;
use crate::error::external;
use crate::host::Host;

#[derive(Clone, Debug)]
pub struct FilesTable {
    pub dataset: Dataset,
    layout: Layout,
    /// Where the files are, if not here.
    cluster: Option<Arc<dyn Cluster>>,
    host: Arc<Host>,
}

impl FilesTable {
    pub fn new(dataset: Dataset, cluster: Option<Arc<dyn Cluster>>, host: Arc<Host>) -> Result<Self> {
        let mut table = Self { dataset, layout: Layout::default(), cluster, host };
        table.layout = match (table.survey(Question::Columns), table.dataset.format.fixed_columns()) {
            (Ok(survey), _) if survey.layout.own.is_empty() => {
                return Err(table.holds_nothing(&table.dataset.patterns[0]));
            }
            (Ok(survey), _) => survey.layout,
            // A view may be defined before its recordings are made.
            (Err(_), Some(own)) if table.cluster.is_none() => Layout { own, keys: Vec::new() },
            (Err(error), _) => return Err(error),
        };
        Ok(table)
    }

    /// The format, if it is this one.
    pub fn format<F: Format>(&self) -> Option<&F> {
        (&*self.dataset.format as &dyn Any).downcast_ref()
    }

    /// The table of a scan, if that is of recordings.
    pub fn of_samples(scan: &TableScan) -> Option<(Self, Samples)> {
        let table = source_as_provider(&scan.source).ok()?.downcast_ref::<Self>()?.clone();
        let samples = table.format::<Samples>()?.clone();
        Some((table, samples))
    }

    /// The same recordings, read in another way.
    pub fn read_as(mut self, samples: Samples) -> Self {
        self.layout.own = samples.columns_like(&self.layout.own);
        self.dataset.format = Arc::new(samples);
        self
    }

    /// A scan like `scan`, of these columns of this table.
    pub fn scan_like(self, scan: &TableScan, projection: Option<Vec<usize>>) -> Result<LogicalPlan> {
        let (name, source) = (scan.table_name.clone(), provider_as_source(Arc::new(self)));
        LogicalPlanBuilder::scan_with_filters_fetch(name, source, projection, scan.filters.clone(), scan.fetch)?.build()
    }

    /// It fails unless each pattern has files somewhere.
    pub fn survey(&self, question: Question) -> Result<Survey> {
        let survey = match &self.cluster {
            Some(cluster) => cluster.survey(&self.dataset, question)?,
            None => self.dataset.survey(question).map_err(external)?,
        };
        match self.dataset.patterns.iter().find(|pattern| !survey.matched.contains(*pattern)) {
            Some(pattern) => Err(self.holds_nothing(pattern)),
            None => Ok(survey),
        }
    }

    fn holds_nothing(&self, pattern: &str) -> DataFusionError {
        external(match &self.cluster {
            Some(_) => failure!(
                "no worker has anything to read at {pattern}. Paths are relative to each worker's root; for a file \
                 on this machine, pass local => true"
            ),
            None => Error::Failed(self.dataset.format.nothing_at(pattern)),
        })
    }
}

#[async_trait]
impl TableProvider for FilesTable {
    fn schema(&self) -> SchemaRef {
        self.layout.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let takes_filter = self.dataset.format.takes_filter();
        let support = |filter: &&Expr| {
            if pushdown::is_about_folders(filter, &self.layout) || takes_filter && pushdown::is_for_decoder(filter) {
                TableProviderFilterPushDown::Inexact
            } else {
                TableProviderFilterPushDown::Unsupported
            }
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let scan = FileScan {
            dataset: self.dataset.clone(),
            layout: self.layout.clone(),
            projection: projection.cloned().unwrap_or_else(|| (0..self.schema().fields().len()).collect()),
            filters: filters.to_vec(),
            limit,
        };
        // A view's files, and its workers, may have gone since it was defined.
        self.survey(Question::Matches).map_err(|error| scan.failed(failure!("{}", crate::error_message(&error))))?;
        let threads = session.config().target_partitions();
        match &self.cluster {
            Some(cluster) => cluster.scan(scan, threads),
            None => scan.plan(threads, self.host.job(), MixedEvents::default()),
        }
    }
}

/// One scan of that table. It says all that a worker needs.
#[derive(Clone, Debug)]
pub struct FileScan {
    pub dataset: Dataset,
    pub layout: Layout,
    pub projection: Vec<usize>,
    /// They only spare work: the plan tests them again.
    pub filters: Vec<Expr>,
    pub limit: Option<usize>,
}

impl FileScan {
    pub fn schema(&self) -> Result<SchemaRef> {
        Ok(Arc::new(self.layout.schema().project(&self.projection)?))
    }

    fn failed(&self, error: Error) -> DataFusionError {
        external(error.within(self.dataset.format.function()))
    }

    /// A plan over the files of this machine.
    pub fn plan(self, threads: usize, job: Job, mixed_events: MixedEvents) -> Result<Arc<dyn ExecutionPlan>> {
        let files = self.dataset.files().map_err(|error| self.failed(error))?;
        let files = pushdown::prune(files, &self.layout, &self.filters)?;
        // A plain LIMIT wants the first rows of the file.
        let count = if self.limit.is_some() { 1 } else { self.dataset.useful_partitions(&files, threads).max(1) };
        let (columns, limit, filter) = (self.schema()?, self.limit, pushdown::for_decoder(&self.filters));
        let wanted = Wanted { layout: self.layout.clone(), columns: Arc::clone(&columns), filter, mixed_events };
        let unopened = Mutex::new(Vec::<Option<Batches>>::new());
        let open = Arc::new(move |number: usize| {
            let mut unopened = lock(&unopened);
            // It is the first, or the plan is being executed again, as in a recursive query.
            if unopened.get(number).is_none_or(Option::is_none) {
                let partitions = self.dataset.read(files.clone(), &wanted, count, &job);
                *unopened = partitions.map_err(|error| self.failed(error))?.into_iter().map(Some).collect();
            }
            let (batches, function) = (unopened[number].take().into_iter().flatten(), self.dataset.format.function());
            Ok(stream_of(batches.map(move |batch| batch.map_err(|error| error.within(function)))))
        });
        let partition = |number: usize| -> OpenPartition {
            let open = Arc::clone(&open);
            Box::new(move |_| open(number).unwrap_or_else(|error| futures::stream::iter([Err(error)]).boxed()))
        };
        scan_of(columns, (0..count).map(partition).collect(), limit)
    }
}
