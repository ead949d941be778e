//! Counts work whose counts are known, to see that the counters tell the truth.

use perfql_linux::busy_work::{counted_loop, touch_fresh_pages};
use perfql_linux::counter::Counter;
use perfql_linux::events::Catalog;
use perfql_linux::placement::{self, THIS_THREAD};

/// An event, and work that causes it this many times.
struct Trial {
    event: &'static str,
    work: fn(u32),
    rounds: u32,
    each_round: u32,
}

const HARDWARE: [Trial; 2] = [
    Trial { event: "instructions:u", work: counted_loop, rounds: 1_000_000, each_round: 4 },
    Trial { event: "branches:u", work: counted_loop, rounds: 1_000_000, each_round: 1 },
];
const SOFTWARE: Trial = Trial { event: "page-faults:u", work: touch_fresh_pages, rounds: 500, each_round: 1 };
/// Each interrupt can add one to a hardware count.
const TOLERANCE: f64 = 0.001;
const TRIES: usize = 3;

pub struct Count {
    /// The event, and how it was read.
    pub what: String,
    pub pmu: String,
    pub counted: i64,
    pub expected: i64,
}

impl Count {
    pub fn is_right(&self) -> bool {
        (self.counted - self.expected).abs() as f64 <= TOLERANCE * self.expected as f64
    }
}

impl Trial {
    /// The difference between twice the work and once, which leaves out what reading costs. The best of a few tries.
    fn count(&self, pmu: &str, how: &str, read: impl Fn() -> Option<u64>) -> Option<Count> {
        let expected = i64::from(self.rounds * self.each_round);
        let once = |rounds| {
            let before = read()?;
            (self.work)(rounds);
            Some(read()?.wrapping_sub(before) as i64)
        };
        let tries = (0..TRIES).filter_map(|_| Some(once(2 * self.rounds)? - once(self.rounds)?));
        let counted = tries.min_by_key(|counted| (counted - expected).abs())?;
        Some(Count { what: format!("{}{how}", self.event.trim_end_matches(":u")), pmu: pmu.into(), counted, expected })
    }
}

/// What could be counted, on each kind of core, and in each way that perfql reads counters.
pub fn counts(catalog: &Catalog) -> Vec<Count> {
    let (allowed, mut counts) = (placement::allowed_cpus(), Vec::new());
    for trial in HARDWARE.iter().chain([&SOFTWARE]) {
        let Ok([event]) = <[_; 1]>::try_from(catalog.resolve(&[trial.event]).unwrap_or_default()) else { continue };
        for encoding in &event.encodings {
            let Ok(mut accepted) = event.probe(encoding) else { continue };
            accepted.attr.set_pinned(1);
            let placed = placement::set_cpus(THIS_THREAD, encoding.cpus.as_ref().unwrap_or(&allowed));
            let opened = placed.and_then(|()| Counter::open(&accepted.attr, Some(THIS_THREAD), None, None));
            let Ok(counter) = opened else { continue };
            counts.extend(trial.count(&encoding.pmu, "", || counter.read().ok()?.first().copied()));
            #[cfg(target_arch = "x86_64")]
            if let Ok(page) = perfql_linux::rdpmc::ControlPage::of(&counter) {
                counts.extend(trial.count(&encoding.pmu, " by rdpmc", || page.count()));
            }
        }
    }
    let _ = placement::set_cpus(THIS_THREAD, &allowed);
    counts
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static COUNTER: Cell<u64> = const { Cell::new(u64::MAX - 5000) });

    #[test]
    fn the_cost_of_reading_is_left_out_and_a_wrong_count_is_seen() {
        let work = |rounds| COUNTER.set(COUNTER.get().wrapping_add(4 * u64::from(rounds)));
        let read = || Some(COUNTER.replace(COUNTER.get().wrapping_add(900)));
        let count = |each_round| {
            Trial { event: "instructions:u", work, rounds: 1000, each_round }.count("cpu", "", read).unwrap()
        };
        assert_eq!((count(4).counted, count(4).is_right(), count(5).is_right()), (4000, true, false));
    }
}
