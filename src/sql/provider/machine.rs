//! Takes turns on the machine: one measurement at a time, and no scan beside it.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties};
use futures::{Stream, StreamExt};
use perfql_base::{Error, Job, lock};

pub const CANCEL_POLL: Duration = Duration::from_millis(10);

/// One for the whole process.
static MACHINE: Mutex<Machine> =
    Mutex::new(Machine { is_measuring: false, waiting_measurements: 0, busy_scans: 0, waiting_scans: Vec::new() });

struct Machine {
    is_measuring: bool,
    waiting_measurements: usize,
    busy_scans: usize,
    waiting_scans: Vec<Waker>,
}

/// Whether anything is waiting for the measurement that is running.
pub fn is_awaited() -> bool {
    let machine = lock(&MACHINE);
    machine.waiting_measurements > 0 || !machine.waiting_scans.is_empty()
}

/// The right to work, until it is dropped.
pub enum Turn {
    Measuring,
    /// Any number of scans can have it together. Each holds it for one batch.
    Scanning,
}

impl Turn {
    pub fn to_measure(job: &Job) -> Result<Self, Error> {
        lock(&MACHINE).waiting_measurements += 1;
        let turn = wait_for(job, || {
            let mut machine = lock(&MACHINE);
            let is_free = !machine.is_measuring && machine.busy_scans == 0;
            machine.is_measuring |= is_free;
            is_free.then(|| Self::Measuring)
        });
        let mut machine = lock(&MACHINE);
        machine.waiting_measurements -= 1;
        if turn.is_err() {
            machine.waiting_scans.drain(..).for_each(Waker::wake);
        }
        turn
    }

    pub fn to_scan(job: &Job) -> Result<Self, Error> {
        wait_for(job, || Self::try_to_scan(Waker::noop()))
    }

    fn try_to_scan(waker: &Waker) -> Option<Self> {
        let mut machine = lock(&MACHINE);
        if !machine.is_measuring && machine.waiting_measurements == 0 {
            machine.busy_scans += 1;
            return Some(Self::Scanning);
        }
        if !machine.waiting_scans.iter().any(|known| known.will_wake(waker)) {
            machine.waiting_scans.push(waker.clone());
        }
        None
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut machine = lock(&MACHINE);
        match self {
            Self::Scanning => machine.busy_scans -= 1,
            Self::Measuring => {
                machine.is_measuring = false;
                machine.waiting_scans.drain(..).for_each(Waker::wake);
            }
        }
    }
}

fn wait_for(job: &Job, attempt: impl Fn() -> Option<Turn>) -> Result<Turn, Error> {
    loop {
        job.check_cancelled()?;
        match attempt() {
            Some(turn) => return Ok(turn),
            None => std::thread::sleep(CANCEL_POLL),
        }
    }
}

/// The same stream, which stands still while a measurement runs or waits to.
pub fn between_measurements<S: Stream + Unpin>(mut scan: S) -> impl Stream<Item = S::Item> {
    futures::stream::poll_fn(move |context: &mut Context<'_>| match Turn::try_to_scan(context.waker()) {
        Some(_turn) => scan.poll_next_unpin(context),
        None => Poll::Pending,
    })
}

/// Makes DataFusion's own scans of files, such as Parquet, take turns as perfql's do. It must be the last rule.
#[derive(Debug)]
pub struct ScansYield;

impl PhysicalOptimizerRule for ScansYield {
    fn name(&self) -> &str {
        "scans_yield"
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let reads_files = |scan: &DataSourceExec| scan.data_source().is::<FileScanConfig>();
        let wrapped = plan.transform_up(|node| match node.downcast_ref().is_some_and(reads_files) {
            true => Ok(Transformed::yes(Arc::new(BetweenMeasurements(node)) as _)),
            false => Ok(Transformed::no(node)),
        })?;
        Ok(wrapped.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct BetweenMeasurements(Arc<dyn ExecutionPlan>);

impl DisplayAs for BetweenMeasurements {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for BetweenMeasurements {
    fn name(&self) -> &str {
        "BetweenMeasurements"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(children.pop().map_or(self, |scan| Arc::new(Self(scan))))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = between_measurements(self.0.execute(partition, context)?);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
