//! One thread's time from one record of it to the next.

use std::ops::Range;

use super::ThreadState;
use crate::record::Record;

/// What a record shows of the time just before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    WasOn,
    WasOff,
}

pub struct Span<'a> {
    pub times: Range<u64>,
    /// `None` where records were lost.
    pub state: Option<ThreadState>,
    pub stack: Option<Record<'a>>,
}

pub struct Thread {
    pub pid: i32,
    pub state: ThreadState,
    /// Up to when its time is accounted for. `None` for one that is known only from the list at the start.
    pub since: Option<u64>,
    pub cpu: Option<u32>,
    /// Running time that has not been given out yet.
    pub unsampled: u64,
    /// The sample record that shows where it waits, or is about to. Empty if there is none.
    pub stack: Vec<u8>,
    pub has_ended: bool,
}

impl Thread {
    pub fn new(pid: i32, state: ThreadState, since: Option<u64>) -> Self {
        Self { pid, state, since, cpu: None, unsampled: 0, stack: Vec::new(), has_ended: false }
    }

    /// Accounts for `times`, of which `gap` is the part in which records were lost. `sign` is that of the record at their end.
    pub fn pass(
        &mut self,
        times: Range<u64>,
        gap: Option<Range<u64>>,
        sign: Option<Sign>,
        most_unsampled: u64,
        give: &mut dyn FnMut(Span),
    ) {
        // The sign corrects a state that was only assumed, as at the start: a thread may want a CPU and not have it.
        let last_state = match (sign, self.state) {
            (Some(Sign::WasOn), _) => ThreadState::Running,
            (Some(Sign::WasOff), ThreadState::Running) => ThreadState::Preempted,
            (_, state) => state,
        };
        let stack = Record::first(&self.stack).filter(|_| self.state != ThreadState::Running);
        let spans = match gap {
            None => [Some(Span { times: times.clone(), state: Some(last_state), stack }), None, None],
            Some(gap) => {
                // Nothing says why it was off the CPU after the gap.
                let after = (sign == Some(Sign::WasOn)).then_some(ThreadState::Running);
                [
                    Some(Span { times: times.start..gap.start, state: Some(self.state), stack }),
                    Some(Span { times: gap.clone(), state: None, stack: None }),
                    Some(Span { times: gap.end..times.end, state: after, stack: None }),
                ]
            }
        };
        for span in spans.into_iter().flatten() {
            match span.state {
                Some(ThreadState::Running) => self.unsampled += span.times.end - span.times.start,
                _ => give(span),
            }
        }
        if self.unsampled > most_unsampled {
            // The rest is for the samples that may still come.
            let kept = most_unsampled / 2;
            let times = times.end - self.unsampled..times.end - kept;
            give(Span { times, state: Some(ThreadState::Running), stack: None });
            self.unsampled = kept;
        }
        if self.state != ThreadState::Running || sign == Some(Sign::WasOff) {
            self.stack.clear();
        }
        (self.state, self.since) = (last_state, Some(times.end));
    }
}
