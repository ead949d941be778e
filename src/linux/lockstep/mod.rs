//! Programs that are alive together and run in turns of a few milliseconds, so that the machine's noise hits all alike.

mod code_pages;
mod family;
mod pinning;

use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use code_pages::CodePages;
use family::Family;
use nix::unistd::Pid;
use pinning::{Pinning, Plan};

const SHORTEST_TURN: Duration = Duration::from_millis(3);
/// Stopping and continuing wakes every thread, so a program with many gets longer turns, and the others with it.
const TURN_FOR_EACH_THREAD: Duration = Duration::from_micros(200);
const LONGEST_TURN: Duration = Duration::from_millis(25);
/// That takes up to 20 µs of a thread's CPU time. Where one program has more threads than another, it would seem slower
/// by that, so this much is added for each, which keeps the error under half a percent.
const TURN_FOR_EACH_EXTRA_THREAD: Duration = Duration::from_millis(4);
/// A program counts as one that waits if more than one turn in this many finds it asleep.
const TURNS_FOR_ONE_IDLE: u64 = 50;

/// Runs the same programs again and again. It learns from each run where to put them in the next.
#[derive(Default)]
pub struct Lockstep {
    plan: Plan,
    code_pages: CodePages,
}

impl Lockstep {
    /// Calls `run` for each item on a thread of its own, and gives the results in order. Each call starts a program and
    /// has it join with its [`Player`]. The turns begin once all have joined or returned, and go in the items' order.
    pub fn run<I: Send, T: Send>(&mut self, items: Vec<I>, run: impl Fn(I, &Player) -> T + Sync) -> Vec<T> {
        let seats = items.iter().map(|_| Seat::default()).collect();
        let table = Table { state: Mutex::new(State { seats, turn: None }), changed: Condvar::new() };
        let mut pinning = Pinning::new(self.plan, items.len());
        self.code_pages.start_run(items.len());
        std::thread::scope(|scope| {
            let (table, run) = (&table, &run);
            let start = |(seat, item)| scope.spawn(move || run(item, &Player { table, seat }));
            let threads: Vec<_> = items.into_iter().enumerate().map(start).collect();
            table.give_turns(&mut pinning, &mut self.code_pages);
            self.plan = pinning.finish();
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
        })
    }
}

/// `threads` has the most that each program has had.
fn turn_length(threads: &[usize]) -> Duration {
    let [fewest, most] =
        [threads.iter().min(), threads.iter().max()].map(|count| count.map_or(1, |count| *count as u32));
    let usual = (SHORTEST_TURN + TURN_FOR_EACH_THREAD * (most - 1)).min(LONGEST_TURN);
    usual + TURN_FOR_EACH_EXTRA_THREAD * (most - fewest)
}

struct Table {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    seats: Vec<Seat>,
    turn: Option<Turn>,
}

#[derive(Clone, Copy)]
struct Turn {
    seat: usize,
    started: Instant,
    /// Its program is being stopped.
    is_ending: bool,
}

#[derive(Default)]
struct Seat {
    family: Option<Family>,
    has_left: bool,
    is_tracer_waiting: bool,
    turns: Vec<Range<Instant>>,
    /// The sum of those.
    played: Duration,
    /// The turns at whose end it was idle.
    idle_turns: u64,
}

impl Table {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.lock(), condition).unwrap_or_else(PoisonError::into_inner)
    }

    fn give_turns(&self, pinning: &mut Pinning, code_pages: &mut CodePages) {
        let is_missing = |seat: &Seat| seat.family.is_none() && !seat.has_left;
        let mut state = self.wait_while(|state| state.seats.iter().any(is_missing));
        let mut families: Vec<Option<Family>> = state.seats.iter_mut().map(|seat| seat.family.take()).collect();
        drop(state);
        let mut most_threads = vec![1; families.len()];
        while families.iter().any(Option::is_some) {
            for (most, family) in most_threads.iter_mut().zip(&families) {
                *most = family.as_ref().map_or(0, Family::thread_count).max(*most);
            }
            let length = turn_length(&most_threads);
            for (seat, family) in families.iter_mut().enumerate() {
                if let Some(family) = family {
                    if self.may_write_to(seat, family) {
                        code_pages.renew(seat, family);
                    }
                    pinning.place(seat, family);
                }
                // The last program goes on being stopped, since that has a cost which the others have paid.
                family.take_if(|family| !self.give_turn(seat, family, length));
            }
        }
    }

    /// Before its first turn a program has not started. A tracer writes to its code too, except while it waits.
    fn may_write_to(&self, seat: usize, family: &Family) -> bool {
        let own = &self.lock().seats[seat];
        !own.turns.is_empty() && (own.is_tracer_waiting || !family.is_traced())
    }

    /// False if the program has left.
    fn give_turn(&self, seat: usize, family: &mut Family, length: Duration) -> bool {
        let started = Instant::now();
        self.lock().turn = Some(Turn { seat, started, is_ending: false });
        self.changed.notify_all();
        family.resume();
        let is_playing = |state: &mut State| !state.seats[seat].has_left;
        let waited = self.changed.wait_timeout_while(self.lock(), length, is_playing);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.seats[seat].has_left {
            state.turn = None;
            return false;
        }
        state.turn = Some(Turn { seat, started, is_ending: true });
        drop(state);

        let was_idle = family.is_idle();
        let ended = family.stop();
        let mut state = self.lock();
        state.turn = None;
        let own = &mut state.seats[seat];
        own.turns.push(started..ended);
        own.played += ended - started;
        own.idle_turns += u64::from(was_idle);
        true
    }
}

/// One program's part in [`Lockstep::run`].
pub struct Player<'a> {
    table: &'a Table,
    seat: usize,
}

impl Player<'_> {
    /// Stops a child that leads its own process group, until its first turn.
    pub fn join(&self, child: Pid) {
        let mut family = Family::new(child, false);
        family.stop();
        self.sit_down(family);
    }

    /// For a child that the caller traces, and holds stopped. It returns at the child's first turn.
    ///
    /// From then on each thread gets a SIGSTOP at the end of a turn. The tracer must answer that with
    /// [`Self::wait_for_turn`], and resume the thread without the signal.
    pub fn join_traced(&self, child: Pid) {
        self.sit_down(Family::new(child, true));
        self.wait_for_turn();
    }

    fn sit_down(&self, family: Family) {
        self.table.lock().seats[self.seat].family = Some(family);
        self.table.changed.notify_all();
    }

    pub fn wait_for_turn(&self) {
        self.table.lock().seats[self.seat].is_tracer_waiting = true;
        let is_not_own = |state: &mut State| state.turn.is_none_or(|turn| turn.seat != self.seat || turn.is_ending);
        self.table.wait_while(is_not_own).seats[self.seat].is_tracer_waiting = false;
    }

    /// How many programs take turns.
    pub fn players(&self) -> usize {
        self.table.lock().seats.len()
    }

    /// The length of its turns so far.
    pub fn elapsed(&self) -> Duration {
        let state = self.table.lock();
        let current = state.turn.filter(|turn| turn.seat == self.seat).map(|turn| turn.started.elapsed());
        state.seats[self.seat].played + current.unwrap_or_default()
    }

    /// How much of a past stretch of time was not its turn.
    pub fn paused_during(&self, stretch: Range<Instant>) -> Duration {
        let state = self.table.lock();
        let current = state.turn.filter(|turn| turn.seat == self.seat).map(|turn| turn.started..Instant::now());
        let earlier = state.seats[self.seat].turns.iter().rev().cloned();
        let recent = current.into_iter().chain(earlier).take_while(|turn| turn.end > stretch.start);
        let overlap = |turn: Range<Instant>| turn.end.min(stretch.end) - turn.start.max(stretch.start);
        (stretch.end - stretch.start).saturating_sub(recent.map(overlap).sum())
    }

    /// Whether the program sleeps or waits for input. That goes on while it is stopped, so its turns then add up to
    /// less than it would take alone.
    pub fn has_waited(&self) -> bool {
        let state = self.table.lock();
        let own = &state.seats[self.seat];
        own.idle_turns * TURNS_FOR_ONE_IDLE > own.turns.len() as u64
    }
}

impl Drop for Player<'_> {
    fn drop(&mut self) {
        self.table.lock().seats[self.seat].has_left = true;
        self.table.changed.notify_all();
    }
}
