//! The x86 time-stamp counter.

use std::sync::OnceLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The counter's value, on a machine that has one.
pub fn now() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has both instructions, and they touch no memory.
    return Some(unsafe {
        std::arch::x86_64::_mm_lfence();
        std::arch::x86_64::_rdtsc()
    });
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// Ticks per second, measured once against the kernel's raw clock, to about one part in 50,000.
pub fn frequency() -> Option<f64> {
    static FREQUENCY: OnceLock<Option<f64>> = OnceLock::new();
    *FREQUENCY.get_or_init(|| {
        let (first_ticks, first_time) = both_clocks(ClockId::CLOCK_MONOTONIC_RAW)?;
        std::thread::sleep(Duration::from_millis(2));
        let (ticks, time) = both_clocks(ClockId::CLOCK_MONOTONIC_RAW)?;
        Some(ticks.wrapping_sub(first_ticks) as f64 / (time - first_time).as_secs_f64())
    })
}

/// The counter, and the nanoseconds of the monotonic clock, at one moment.
pub fn with_monotonic_clock() -> Option<(u64, u64)> {
    both_clocks(ClockId::CLOCK_MONOTONIC).map(|(ticks, time)| (ticks, time.as_nanos() as u64))
}

/// Both clocks at one moment: of several tries, the one that took least time, so that no interrupt lies between them.
fn both_clocks(clock: ClockId) -> Option<(u64, Duration)> {
    let read = |_| {
        let before = now()?;
        let time = clock_gettime(clock).ok()?;
        let took = now()?.wrapping_sub(before);
        Some((took, before.wrapping_add(took / 2), time.into()))
    };
    (0..16).filter_map(read).min().map(|(_, ticks, time)| (ticks, time))
}
