//! The clocks that the times in a recording can be of.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

use crate::Pid;
use crate::counter::{Attr, Counter, bindings};
use crate::ring::{Ring, page_size};

/// In nanoseconds. `None` if the kernel has no clock with this id.
pub fn now(clock_id: i32) -> Option<u64> {
    let time = clock_gettime(ClockId::from_raw(clock_id)).ok()?;
    Some(Duration::from(time).as_nanos() as u64)
}

pub fn monotonic_now() -> u64 {
    now(libc::CLOCK_MONOTONIC).unwrap_or(0)
}

/// The date at which the machine had been up for so many nanoseconds.
pub fn date_of_uptime(uptime: u64) -> Option<SystemTime> {
    SystemTime::now().checked_sub(Duration::from_nanos(now(libc::CLOCK_BOOTTIME)?.saturating_sub(uptime)))
}

/// Whether a file's time stamp is from before the machine had been up for so many nanoseconds.
pub fn is_before_uptime(stamp: SystemTime, uptime: u64) -> bool {
    /// Time stamps are of the last timer tick.
    const TICK: u64 = 10_000_000;
    date_of_uptime(uptime.saturating_sub(TICK)).is_some_and(|date| stamp < date)
}

pub fn is_before_boot(stamp: SystemTime) -> bool {
    is_before_uptime(stamp, 0)
}

/// The clock that perf events use by default. Nothing reads it but an event, so this samples one page fault of the
/// calling thread. `None` where perf events are not allowed.
pub fn perf_now() -> Option<u64> {
    let mut attr = Attr {
        type_: bindings::PERF_TYPE_SOFTWARE,
        size: size_of::<Attr>() as u32,
        config: bindings::PERF_COUNT_SW_PAGE_FAULTS.into(),
        sample_type: bindings::PERF_SAMPLE_TIME.into(),
        ..Attr::default()
    };
    attr.sample_period = 1;
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    let counter = Counter::open(&attr, Some(Pid::from_raw(0)), None, None).ok()?;
    let mut ring = Ring::new(&counter, page_size()).ok()?;
    let mut fresh_page = memmap2::MmapMut::map_anon(page_size()).ok()?;
    std::hint::black_box(&mut fresh_page)[0] = 1;
    counter.disable().ok()?;
    let mut records = Vec::new();
    ring.drain_into(&mut records);
    // A record is one word of header, and then the time.
    Some(u64::from_ne_bytes(*records.as_chunks().0.get(1)?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_clock_of_perf_events_runs_as_fast_as_the_others() {
        let Some(first) = super::perf_now() else { return eprintln!("skipped: perf events are not allowed here") };
        let started = std::time::Instant::now();
        std::thread::sleep(std::time::Duration::from_millis(20));
        let slept = started.elapsed().as_nanos() as u64;
        let passed = super::perf_now().unwrap() - first;
        assert!((slept * 9 / 10..slept + 5_000_000_000).contains(&passed), "{passed} ns in {slept}");
    }
}
