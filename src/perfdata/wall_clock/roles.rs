//! What each event of a recording is good for in a wall-clock profile.

use crate::attr::{Attr, field, software};
use crate::events::{Event, Events};

const NANOSECONDS_IN_A_SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Its samples show where threads run, each for as long as its period says.
    Clock,
    /// The same, but its periods are no times.
    Counter,
    /// Its samples show where threads leave the CPU.
    Leaving,
    /// perfql's own samples of threads that are asleep.
    Sleepers,
    /// Its samples stay as they are.
    Other,
}

pub fn roles(events: &Events) -> Vec<Role> {
    let is_clock = |attr: &Attr| attr.is_software(software::CPU_CLOCK) || attr.is_software(software::TASK_CLOCK);
    let is_switch =
        |event: &Event| event.attr.is_software(software::CONTEXT_SWITCHES) || event.name == "sched:sched_switch";
    let is_sleepers = |event: &Event| {
        let has_position = event.attr.has(field::STACK_USER) && event.attr.user_registers.count_ones() == 2;
        event.attr.is_dummy() && has_position
    };
    let all = events.list();
    let has_sleepers = all.iter().any(is_sleepers);
    let clock = all.iter().position(|event| is_clock(&event.attr));
    // In perfql's own recordings, the scheduler's tracepoint is there only if the user has asked for its rows.
    let leaving = all.iter().position(|event| is_switch(event) && !(has_sleepers && event.attr.is_tracepoint()));
    let role = |(position, event): (usize, &Event)| match Some(position) {
        own if own == clock => Role::Clock,
        own if own == leaving => Role::Leaving,
        _ if is_sleepers(event) => Role::Sleepers,
        // A hybrid CPU has one for each kind of core.
        _ if clock.is_none() && event.name.contains("cycles") && !event.attr.is_tracepoint() => Role::Counter,
        _ => Role::Other,
    };
    all.iter().enumerate().map(role).collect()
}

/// The running time that is usual between two samples, if the recording says.
pub fn usual_interval(events: &Events, roles: &[Role]) -> Option<u64> {
    let (event, role) =
        events.list().iter().zip(roles).find(|(_, role)| matches!(role, Role::Clock | Role::Counter))?;
    match event.attr.frequency() {
        Some(frequency) => NANOSECONDS_IN_A_SECOND.checked_div(frequency),
        None => event.attr.fixed_period().filter(|_| *role == Role::Clock),
    }
}
