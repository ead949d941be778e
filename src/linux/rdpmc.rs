//! Reading an x86 counter from user space: whether the kernel allows it, and what it costs.

use crate::counter::Attr;

/// How a thread can read its own hardware counters, from the best case to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rdpmc {
    /// The instruction takes a few dozen cycles.
    Fast,
    /// A hypervisor intercepts the instruction, which then takes about a microsecond and disturbs the caches.
    Slow,
    /// Only a system call can read them.
    #[default]
    Forbidden,
}

#[cfg(not(target_arch = "x86_64"))]
impl Rdpmc {
    pub fn of(_: &Attr, _: Option<&[usize]>) -> Option<Self> {
        None
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::{ControlPage, MAY_RDPMC};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::io;
    use std::os::fd::{AsFd, AsRawFd};
    use std::sync::atomic::{Ordering, compiler_fence};

    use memmap2::{MmapOptions, MmapRaw};

    use super::{Attr, Rdpmc};
    use crate::counter::Counter;
    use crate::counter::bindings::perf_event_mmap_page;
    use crate::placement::{THIS_THREAD, set_cpus};
    use crate::ring::page_size;
    use crate::tsc;

    /// `cap_user_rdpmc`, among the page's capabilities.
    pub const MAY_RDPMC: u64 = 1 << 2;
    /// In ticks of the time-stamp counter. The instruction itself takes under 100, and an exit to the hypervisor several
    /// times this many.
    const MAX_FAST_READ_TICKS: u64 = 300;
    const READS_IN_A_TIMING: u64 = 16;
    const TIMINGS: usize = 8;

    impl Rdpmc {
        /// Tries an event on one of `cpus`, if it counts only there. `None` if it gets no counter.
        ///
        /// The event's own page is asked, since only root may read the PMU's `rdpmc` file in sysfs.
        pub fn of(attr: &Attr, cpus: Option<&[usize]>) -> Option<Self> {
            let mut attr = *attr;
            attr.set_pinned(1);
            let on_own_thread = || {
                if let Some(cpus) = cpus {
                    set_cpus(THIS_THREAD, cpus).ok()?;
                }
                let counter = Counter::open(&attr, Some(THIS_THREAD), None, None).ok()?;
                let page = ControlPage::of(&counter).ok()?;
                Self::judge(page.allows_rdpmc(), || page.ticks_of_a_read())
            };
            std::thread::scope(|scope| scope.spawn(on_own_thread).join().ok()?)
        }

        fn judge(is_allowed: bool, ticks_of_a_read: impl Fn() -> Option<u64>) -> Option<Self> {
            if !is_allowed {
                return Some(Self::Forbidden);
            }
            let fastest = (0..TIMINGS).filter_map(|_| ticks_of_a_read()).min()?;
            Some(if fastest <= MAX_FAST_READ_TICKS { Self::Fast } else { Self::Slow })
        }
    }

    /// The `perf_event_mmap_page` of an event of the calling thread.
    pub struct ControlPage(MmapRaw);

    /// The fields of that page that say how to read the count.
    struct State {
        /// It changes whenever the others do.
        lock: u32,
        is_allowed: bool,
        /// The hardware counter's number plus one, or 0 while the event has none.
        index: u32,
        offset: i64,
        width: u16,
    }

    impl State {
        /// The operand of `rdpmc`, if that may be used now.
        fn counter(&self) -> Option<u32> {
            self.index.checked_sub(1).filter(|_| self.is_allowed)
        }
    }

    impl ControlPage {
        pub fn of(counter: &Counter) -> io::Result<Self> {
            Ok(Self(MmapOptions::new().len(page_size()).map_raw_read_only(counter.as_fd().as_raw_fd())?))
        }

        fn state(&self) -> State {
            let page = self.0.as_ptr().cast::<perf_event_mmap_page>();
            // SAFETY: the mapping starts with that struct, and its union is integers. Volatile reads keep their order,
            // so `lock` is read first.
            unsafe {
                State {
                    lock: (&raw const (*page).lock).read_volatile(),
                    is_allowed: (&raw const (*page).__bindgen_anon_1.capabilities).read_volatile() & MAY_RDPMC != 0,
                    index: (&raw const (*page).index).read_volatile(),
                    offset: (&raw const (*page).offset).read_volatile(),
                    width: (&raw const (*page).pmc_width).read_volatile(),
                }
            }
        }

        fn allows_rdpmc(&self) -> bool {
            self.state().is_allowed
        }

        /// The event's count. `None` if `rdpmc` is not allowed, or the event has no counter now.
        pub fn count(&self) -> Option<u64> {
            loop {
                let state = self.state();
                let counter = state.counter()?;
                let (low, high): (u32, u32);
                // SAFETY: the kernel has said that this counter may be read, and the instruction touches no memory.
                unsafe {
                    std::arch::asm!("rdpmc", in("ecx") counter, out("eax") low, out("edx") high, options(nostack));
                }
                compiler_fence(Ordering::SeqCst);
                if self.state().lock == state.lock {
                    let spare = 64 - u32::from(state.width);
                    let raw = (i64::from(high) << 32 | i64::from(low)).wrapping_shl(spare).wrapping_shr(spare);
                    return Some(state.offset.wrapping_add(raw) as u64);
                }
            }
        }

        fn ticks_of_a_read(&self) -> Option<u64> {
            let counter = self.state().counter()?;
            let before = tsc::now()?;
            // SAFETY: as in `count`.
            unsafe {
                std::arch::asm!(
                    ".rept {reads}", "rdpmc", ".endr",
                    reads = const READS_IN_A_TIMING, in("ecx") counter, out("eax") _, out("edx") _, options(nostack),
                );
            }
            Some(tsc::now()?.wrapping_sub(before) / READS_IN_A_TIMING)
        }
    }

    #[cfg(test)]
    mod tests {
        use std::cell::Cell;
        use std::os::fd::OwnedFd;
        use std::os::unix::fs::FileExt;

        use super::*;

        #[test]
        fn the_page_says_whether_rdpmc_is_allowed() {
            let page_with = |capabilities: u64| {
                let file = tempfile::tempfile().unwrap();
                file.set_len(page_size() as u64).unwrap();
                // Its offset in linux/perf_event.h.
                file.write_all_at(&capabilities.to_ne_bytes(), 40).unwrap();
                ControlPage::of(&Counter::from(OwnedFd::from(file))).unwrap()
            };
            assert!(page_with(0b11110).allows_rdpmc() && !page_with(0b11010).allows_rdpmc());
            assert_eq!(page_with(0b11110).count(), None, "the event has no counter");
        }

        #[test]
        fn a_read_is_slow_only_if_it_is_never_fast() {
            let interrupted_at_first = Cell::new(9000);
            assert_eq!(Rdpmc::judge(true, || Some(interrupted_at_first.replace(35))), Some(Rdpmc::Fast));
            assert_eq!(Rdpmc::judge(true, || Some(2400)), Some(Rdpmc::Slow));
            assert_eq!((Rdpmc::judge(true, || None), Rdpmc::judge(false, || None)), (None, Some(Rdpmc::Forbidden)));
        }
    }
}
