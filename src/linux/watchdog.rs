//! Ends a wait that takes too long or is cancelled, by killing the process that it waits for.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::cancel::Cancel;
use crate::process_group::kill_group;
use crate::tracee::Interruption;

/// Long enough that the watchdog disturbs a measurement less than the timer tick does.
const PERIOD: Duration = Duration::from_millis(25);

#[derive(Default)]
struct State {
    waiting: bool,
    deadline: Option<Instant>,
    fired: Option<Interruption>,
    closed: bool,
}

pub(crate) struct Watchdog {
    state: Arc<Mutex<State>>,
    thread: JoinHandle<()>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watchdog {
    pub fn new(pid: Pid, cancel: Cancel) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = Arc::clone(&state);
        let watch = move || {
            loop {
                thread::park_timeout(PERIOD);
                let mut state = lock(&shared);
                let late = state.deadline.is_some_and(|deadline| Instant::now() >= deadline);
                if state.closed {
                    return;
                } else if state.waiting && (late || cancel.is_requested()) {
                    state.fired = Some(if late { Interruption::TimedOut } else { Interruption::Cancelled });
                    return kill_group(pid);
                }
            }
        };
        let thread = thread::Builder::new().name("watchdog".into()).stack_size(64 << 10).spawn(watch)?;
        Ok(Self { state, thread })
    }

    /// Runs `wait`, and says whether the process had to be killed.
    pub fn guard<T>(&self, deadline: Option<Instant>, wait: impl FnOnce() -> T) -> (T, Option<Interruption>) {
        {
            let mut state = lock(&self.state);
            (state.waiting, state.deadline) = (true, deadline);
        }
        let result = wait();
        let mut state = lock(&self.state);
        state.waiting = false;
        (result, state.fired)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        lock(&self.state).closed = true;
        self.thread.thread().unpark();
    }
}
