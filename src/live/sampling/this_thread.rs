//! Samples a short piece of perfql's own work, with the events and buffers that `sampling` would use.

use perfql_base::event_set::EventSet;
use perfql_base::{Job, Result};
use perfql_perfdata::{Record, Sample, kind};

use super::Request;
use super::recorder::Recorder;
use crate::subject::Ready;

pub struct Sampled {
    /// The instruction pointer and the period of each sample.
    pub samples: Vec<(u64, u64)>,
    /// From 0 to 3, as many as the `p`s that the kernel accepted.
    pub precision: u64,
    /// Whether the kernel stopped sampling for a while, since that took too much time.
    pub was_throttled: bool,
}

/// The samples of `work` must fit in one buffer, which holds some thousands.
pub fn sample(events: &EventSet, work: impl FnOnce(), job: &Job) -> Result<Sampled> {
    let request = Request::default();
    let mut recorder = Recorder::open(&request, events, &Ready::this_thread(&request.subject), job)?;
    recorder.enable()?;
    work();
    recorder.disable();
    let (described, records) = (recorder.described(), recorder.drain());
    let samples = Record::all(&records).filter(|record| record.kind == kind::SAMPLE);
    let samples: Vec<_> = samples.filter_map(|record| Sample::of_record(&described, record)).collect();
    Ok(Sampled {
        samples: samples.iter().filter_map(|sample| sample.ip.zip(sample.period)).collect(),
        precision: samples.first().map_or(0, |sample| recorder.events[sample.event].attr.precise_ip()),
        was_throttled: Record::all(&records).any(|record| record.kind == kind::THROTTLE),
    })
}
