//! Puts live records in order of time.
//!
//! A round is one pass over the rings. A record can reach us a round later than a newer one from another CPU, but no
//! later than that. So once a round has been read, all is known up to the newest time of the round before.

use std::sync::Arc;

use perfql_perfdata::{Change, Events, Losses, Record, Timeline, kind};

/// The records of one pass over the rings.
pub type Round = Arc<Vec<u8>>;

pub struct Rounds {
    pub events: Events,
    pub timeline: Timeline,
    pub losses: Losses,
    pub sample_records: u64,
    /// Every record up to this time has been taken in.
    pub settled: u64,
    /// The last round, whose samples are still to be decoded, and its newest time.
    held: (Round, u64),
    changes: Vec<(u64, Change)>,
}

impl Rounds {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            timeline: Timeline::default(),
            losses: Losses::default(),
            sample_records: 0,
            settled: 0,
            held: (Round::default(), 0),
            changes: Vec::new(),
        }
    }

    /// Takes a round in, and gives back the one before it, for which the timeline is now complete.
    /// `on_change` sees each new change at once, with its time.
    pub fn advance(&mut self, round: Round, mut on_change: impl FnMut(u64, &Change)) -> Round {
        let (settled, mut newest) = (self.held.1, self.held.1);
        for record in Record::all(&round) {
            let time = self.events.time_of(record).unwrap_or(0);
            newest = newest.max(time);
            if record.kind == kind::SAMPLE {
                self.sample_records += 1;
                continue;
            }
            self.losses.add(&self.events, record);
            if let Some(change) = Change::parse(record) {
                on_change(time, &change);
                self.changes.push((time, change));
            }
        }
        self.timeline.extend(self.changes.extract_if(.., |(time, _)| *time <= settled).collect());
        self.settled = settled;
        std::mem::replace(&mut self.held, (round, newest)).0
    }
}
