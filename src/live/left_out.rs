//! Notices when the work of a service is done by children that were there before, and so are not observed.

use perfql_base::Job;
use perfql_linux::threads::cpu_time_of;

/// Less CPU time than this is no work.
const NOTABLE_NANOSECONDS: u64 = 5_000_000;

/// Processes, each with its CPU time at the start.
struct Clocks(Vec<(i32, u64)>);

impl Clocks {
    fn start(processes: &[i32]) -> Self {
        Self(processes.iter().filter_map(|&pid| Some((pid, cpu_time_of(pid)?))).collect())
    }

    /// Of those that are still there.
    fn used(&self) -> u64 {
        self.0.iter().filter_map(|&(pid, before)| cpu_time_of(pid)?.checked_sub(before)).sum()
    }
}

pub(crate) struct LeftOut {
    observed: Clocks,
    descendants: Clocks,
}

impl LeftOut {
    pub fn new(observed: &[i32], descendants: &[i32]) -> Option<Self> {
        (!descendants.is_empty())
            .then(|| Self { observed: Clocks::start(observed), descendants: Clocks::start(descendants) })
    }

    pub fn report(&self, job: &Job, name: &str) {
        let (own, theirs) = (self.observed.used(), self.descendants.used());
        if theirs > own.max(NOTABLE_NANOSECONDS) {
            job.notice(format!(
                "{name} used {} ms of CPU time, and the children that it had already started {} ms, which is not in the \
                 rows. To observe them too, pass children => true",
                own / 1_000_000,
                theirs / 1_000_000
            ));
        }
    }
}
