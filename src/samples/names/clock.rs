//! Relates the moments of a recording to the times at which files were changed.
//!
//! A recording's own time stamp will not do for that, since a copy gets a new one. Its samples' clock counts from a boot,
//! so reading that clock now gives their dates. If the boot was an earlier one, those dates are too late, never too early.

use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use perfql_linux::clocks;
use perfql_perfdata::Clock;

/// The scheduler's clock may gain or lose up to one part in this many against the time of day.
const DRIFT_DIVISOR: u32 = 2000;
/// For the reading of the two clocks.
const READING_ERROR: Duration = Duration::from_millis(2);
/// A file's time stamps are of the last timer tick, and so up to this much too early.
pub const TICK: Duration = Duration::from_millis(10);

/// The time stamps of a recording's file.
#[derive(Clone, Copy, Default)]
pub struct FileTimes {
    pub created: Option<SystemTime>,
    pub modified: Option<SystemTime>,
}

pub struct RecordingClock {
    pub clock: Clock,
    /// Of the first and last records. `None` where records have no times.
    moments: Option<RangeInclusive<u64>>,
    file: FileTimes,
    /// A moment and its date. Reading perf's clock can take 10 ms, so it waits until it is needed.
    anchor: OnceLock<Option<(u64, SystemTime)>>,
}

impl RecordingClock {
    pub fn new(clock: Clock, moments: Option<RangeInclusive<u64>>, file: FileTimes) -> Self {
        Self { clock, moments, file, anchor: OnceLock::new() }
    }

    fn anchor(&self) -> Option<(u64, SystemTime)> {
        self.moments.as_ref()?;
        *self.anchor.get_or_init(|| {
            let moment = match self.clock {
                Clock::Perf => clocks::perf_now(),
                Clock::System(id) => clocks::now(id),
            };
            Some((moment?, SystemTime::now()))
        })
    }

    /// The latest date of a moment by the clock alone. What was there before the recording has the moment 0.
    fn latest_by_clock(&self, moment: u64) -> Option<SystemTime> {
        let ((now, date), moment) = (self.anchor()?, moment.max(*self.moments.as_ref()?.start()));
        let distance = Duration::from_nanos(now.abs_diff(moment));
        let date = if moment < now { date.checked_sub(distance) } else { date.checked_add(distance) };
        date?.checked_add(distance / DRIFT_DIVISOR + READING_ERROR)
    }

    /// Whether something that happened at `date` certainly came after a moment.
    pub fn is_after(&self, date: SystemTime, moment: u64) -> bool {
        self.file.modified.is_some_and(|modified| date > modified)
            || !clocks::is_before_boot(date) && self.latest_by_clock(moment).is_some_and(|latest| date > latest)
    }

    pub fn is_after_end(&self, date: SystemTime) -> bool {
        self.is_after(date, self.moments.as_ref().map_or(0, |moments| *moments.end()))
    }

    /// Whether the file was being written for as long as the recording lasted, as a copy is not.
    fn is_original(&self) -> bool {
        let (Some(created), Some(modified), Some(moments)) = (self.file.created, self.file.modified, &self.moments)
        else {
            return false;
        };
        modified
            .duration_since(created)
            .is_ok_and(|took| took > TICK && took + TICK >= Duration::from_nanos(moments.end() - moments.start()))
    }

    /// Whether `date` came after a moment, but before the recorder had ended.
    pub fn is_between_and_end(&self, date: SystemTime, moment: u64) -> bool {
        if self.is_original() {
            (self.file.created..=self.file.modified).contains(&Some(date)) && self.is_after(date, moment)
        } else {
            self.is_after(date, moment) && !self.is_after_end(date)
        }
    }

    /// Whether the clock dates the recording to before its file was written, as it must if the boot is the same.
    pub fn may_be_of_this_boot(&self) -> bool {
        let (Some(moments), Some((now, date))) = (&self.moments, self.anchor()) else { return false };
        let Some(modified) = self.file.modified else { return true };
        let Some(age) = now.checked_sub(*moments.end()).map(Duration::from_nanos) else { return false };
        date.duration_since(modified).unwrap_or_default() <= age + age / DRIFT_DIVISOR + 2 * TICK
    }

    /// The latest moment at which a file with this time stamp was written, if that can be told.
    pub fn latest_moment(&self, stamp: SystemTime) -> Option<u64> {
        if !self.may_be_of_this_boot()
            || clocks::is_before_boot(stamp) && self.file.modified.is_some() && !self.is_original()
        {
            return None;
        }
        let (now, date) = self.anchor()?;
        let (distance, is_past) = match date.duration_since(stamp) {
            Ok(distance) => (distance, true),
            Err(future) => (future.duration(), false),
        };
        let nanoseconds = |duration: Duration| u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let now = now.saturating_add(nanoseconds(distance / DRIFT_DIVISOR + READING_ERROR + TICK));
        Some(if is_past {
            now.saturating_sub(nanoseconds(distance))
        } else {
            now.saturating_add(nanoseconds(distance))
        })
    }
}
