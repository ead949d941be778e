//! Mapped files. Touching a page that was cut off one raises SIGBUS, so a handler puts zeros there.

use std::ffi::{c_int, c_void};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use memmap2::{Mmap, MmapOptions};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::{Snapshot, changed};

/// What the handler knows of a mapping. It can take no lock, so there is a fixed number of these.
struct Guard {
    start: AtomicUsize,
    length: AtomicUsize,
    was_hit: AtomicBool,
}

static GUARDS: [Guard; 256] =
    [const { Guard { start: AtomicUsize::new(0), length: AtomicUsize::new(0), was_hit: AtomicBool::new(false) } }; _];
static LIVE: Mutex<Vec<Weak<Mapped>>> = Mutex::new(Vec::new());
static EARLIER_ACTION: OnceLock<Option<SigAction>> = OnceLock::new();

pub(super) struct Mapped {
    map: Mmap,
    guard: &'static Guard,
    snapshot: Snapshot,
    path: PathBuf,
}

impl Mapped {
    /// It gives the file back if that has to be copied instead.
    pub fn of(snapshot: Snapshot, path: &Path) -> Result<Arc<Self>, Snapshot> {
        let action = SigAction::new(SigHandler::SigAction(on_bus_error), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler uses only atomics and system calls.
        let is_handled = EARLIER_ACTION.get_or_init(|| unsafe { sigaction(Signal::SIGBUS, &action) }.ok()).is_some();
        // SAFETY: if the file changes, so do the bytes. Their readers check every bound, as for any damaged file, and
        // what they made of them is thrown away.
        let map = unsafe { MmapOptions::new().len(snapshot.size as usize).map(&snapshot.file) };
        let Some(map) = map.ok().filter(|_| is_handled) else { return Err(snapshot) };
        let claim = |guard: &&Guard| guard.start.compare_exchange(0, map.as_ptr().addr(), SeqCst, SeqCst).is_ok();
        let Some(guard) = GUARDS.iter().find(claim) else { return Err(snapshot) };
        guard.was_hit.store(false, SeqCst);
        guard.length.store(map.len(), SeqCst);
        let mapped = Arc::new(Self { map, guard, snapshot, path: path.to_owned() });
        LIVE.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&mapped));
        Ok(mapped)
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.guard.length.store(0, SeqCst);
        self.guard.start.store(0, SeqCst);
    }
}

/// Fails if any file that is still mapped has changed. The error names it.
pub fn check_mapped_files() -> io::Result<()> {
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.retain(|mapped| mapped.strong_count() > 0);
    live.iter().filter_map(Weak::upgrade).try_for_each(|mapped| {
        let checked = if mapped.guard.was_hit.load(SeqCst) { Err(changed()) } else { mapped.snapshot.check() };
        checked.map_err(|error| io::Error::other(format!("cannot read {}: {error}", mapped.path.display())))
    })
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. Only a mapping of ours is replaced, and it is alive, as it is being read.
    unsafe {
        let address = (*info).si_addr().addr();
        for guard in &GUARDS {
            let (start, length) = (guard.start.load(SeqCst), guard.length.load(SeqCst));
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            if address.wrapping_sub(start) < length {
                guard.was_hit.store(true, SeqCst);
                if libc::mmap(start as *mut _, length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // It is someone else's fault, which comes again and finds what would have handled it.
        let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
        let _ = sigaction(Signal::SIGBUS, EARLIER_ACTION.get().and_then(Option::as_ref).unwrap_or(&default));
    }
}
