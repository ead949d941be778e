//! The counts of single threads of a command. The kernel reports each as it exits, just before adding it to the total.

use std::collections::{BTreeMap, BTreeSet};

use perfql_base::{Result, fail, failure};
use perfql_linux::counter::Counter;
use perfql_linux::ring::Ring;
use perfql_perfdata::{Record, kind};

use super::reading::Reading;

/// For each CPU, shared out among the events. A thread takes about 100 bytes, and the rings are emptied every 25 ms.
const TOTAL_RING_BYTES: usize = 256 << 10;
const READ: u32 = 8;

pub struct Exits {
    ring: Ring,
    pub by_thread: BTreeMap<i32, Reading>,
    /// The threads that were started, and that ended, on this CPU, if the counter asks for those records.
    pub started: BTreeSet<i32>,
    pub ended: BTreeSet<i32>,
}

impl Exits {
    /// The kernel gives an inherited counter a ring only if it is tied to one CPU.
    pub fn of(counter: &Counter, event_count: usize) -> Result<Self> {
        let ring = Ring::new(counter, TOTAL_RING_BYTES / (event_count + 1).next_power_of_two()).map_err(|error| {
            failure!("no locked memory is left to follow threads ({error}); raise `ulimit -l`, or count fewer events")
        })?;
        Ok(Self { ring, by_thread: BTreeMap::new(), started: BTreeSet::new(), ended: BTreeSet::new() })
    }

    pub fn collect(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.ring.drain_into(&mut bytes);
        let is_nearly_full = bytes.len() + 128 > self.ring.capacity();
        for record in Record::all(&bytes) {
            if record.kind == kind::LOST || is_nearly_full {
                fail!("threads ended too fast to count each by itself; leave out per => 'thread'");
            }
            if let (kind::FORK | kind::EXIT, Some(numbers)) = (record.kind, record.body.as_chunks().0.first_chunk()) {
                let [_process, _parent, thread] = numbers.map(i32::from_ne_bytes);
                if record.kind == kind::FORK { &mut self.started } else { &mut self.ended }.insert(thread);
            }
            if let (READ, Some(words)) = (record.kind, record.body.as_chunks().0.first_chunk()) {
                let [task, count, enabled, running] = words.map(u64::from_ne_bytes);
                let reading = self.by_thread.entry((task >> 32) as i32).or_default();
                *reading = reading.plus(Reading { count, enabled, running });
            }
        }
        Ok(())
    }
}
