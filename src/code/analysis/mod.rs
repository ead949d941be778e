//! `analyze` and `paths`: what can be known about code without running it.

mod instructions;
mod paths;
mod pins;
#[cfg(target_arch = "x86_64")]
mod pool;
mod sampled;
mod scope;
mod tallies;

use std::collections::BTreeSet;
use std::time::Duration;

use arrow::array::ArrayRef;
pub use instructions::Analyze;
pub use paths::Paths;
use perfql_base::Job;
use perfql_base::columns::{Columns, list_array};
pub use perfql_binary::CostModel;
use perfql_explore::{Access, Budget, Exploration, LOOP_BOUND};
use perfql_linux::events::column_name;
#[cfg(target_arch = "x86_64")]
pub use pool::{Explored, ExploredInput, explored_inputs};
pub use sampled::SampledCode;
pub use tallies::Tallies;

use crate::inputs::Sweep;

const ARGUMENT_NAMES: [&str; 6] = ["rdi", "rsi", "rdx", "rcx", "r8", "r9"];
/// The time for each function when a whole file is explored.
const TIME_IN_A_FILE: Duration = Duration::from_millis(50);

/// What to explore, and how far.
#[derive(Clone, Debug, Default)]
pub struct Exploring {
    /// A target, or a file for all its functions.
    pub target: String,
    pub data: Option<Sweep>,
    pub setup: Option<String>,
    pub teardown: Option<String>,
    pub max_paths: Option<usize>,
    pub budget: Option<Duration>,
}

impl Exploring {
    fn budget(&self, is_whole_file: bool) -> Budget {
        let usual = Budget::default();
        let time = self.budget.unwrap_or(if is_whole_file { TIME_IN_A_FILE } else { usual.time });
        let scale = (time.as_secs_f64() / usual.time.as_secs_f64()).max(1.0);
        Budget {
            paths: self.max_paths.unwrap_or(usual.paths),
            steps: (f64::from(usual.steps) * scale) as u32,
            // A larger budget is asked for because of a few hard branches, so they get more than their share.
            conflicts: (usual.conflicts as f64 * scale * scale.min(8.0)) as u64,
            time,
            ..usual
        }
    }
}

/// Each event once, with the name of its column.
pub fn event_columns(events: Vec<String>) -> Vec<(String, String)> {
    let mut columns = BTreeSet::new();
    events
        .into_iter()
        .map(|name| (column_name(&name), name))
        .filter(|(column, _)| columns.insert(column.clone()))
        .collect()
}

/// Says what an exploration may have missed.
fn report_gaps(name: &str, exploration: &Exploration, job: &Job) {
    if exploration.bounded {
        job.notice(format!(
            "{name} may have more paths than the {} found: exploration stops at {LOOP_BOUND} turns of a loop, at max_paths \
             and at its budget. Pin inputs with data, or raise those",
            exploration.paths.len()
        ));
    }
    if exploration.undecided > 0 {
        job.notice(format!(
            "in {name}, the solver could neither reach nor rule out {} of the branches; allow it more with budget => '30s'",
            exploration.undecided
        ));
    }
}

/// A column of lists of `{address, size, access, value}`.
fn memory_column<'a>(lists: impl Iterator<Item = &'a [Access]> + Clone) -> ArrayRef {
    let accesses: Vec<&Access> = lists.clone().flatten().collect();
    let items = Columns::of(&accesses)
        .column("address", |access| access.address)
        .column("size", |access| i64::from(access.size))
        .column("access", |access| if access.written { "write" } else { "read" })
        .column("value", |access| access.value);
    list_array(&lists.map(|list| Some(list.len())).collect::<Vec<_>>(), items.into_struct())
}
