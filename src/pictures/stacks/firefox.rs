//! The Firefox Profiler's processed format, with one track for each thread and event.

use fxprof_processed_profile::{
    CategoryColor, CpuDelta, Frame, FrameFlags, FrameInfo, Profile, ReferenceTimestamp, SamplingInterval, Timestamp,
};
use rustc_hash::FxHashMap;

use super::{Sample, Stacks};
use crate::Result;
use crate::text::printable;

/// Between samples that have no time.
const DEFAULT_INTERVAL: u64 = 1_000_000;

pub fn write(stacks: &Stacks, title: Option<&str>) -> Result<Vec<u8>> {
    let track_of = |sample: &Sample| (sample.event, sample.pid, sample.tid);
    let mut samples: Vec<&Sample> = stacks.samples.iter().collect();
    samples.sort_by_key(|sample| (track_of(sample), sample.time));
    let tracks = || samples.chunk_by(|a, b| track_of(a) == track_of(b));
    let start = samples.iter().filter_map(|sample| sample.time).min().unwrap_or(0);
    let gap = |pair: &[&Sample]| Some(pair[1].time?.abs_diff(pair[0].time?)).filter(|gap| *gap > 0);
    let is_cpu_time = stacks.events.iter().all(|event| stacks.is_cpu_time(event));
    let mut gaps: Vec<u64> = match is_cpu_time {
        true => samples.iter().map(|sample| sample.weight.ceil() as u64).collect(),
        false => tracks().flat_map(|track| track.windows(2).filter_map(gap)).collect(),
    };
    gaps.sort_unstable();
    let interval = gaps.get(gaps.len() / 2).copied().unwrap_or(DEFAULT_INTERVAL);
    let by_event = samples.chunk_by(|a, b| a.event == b.event);
    let units: Vec<f64> = by_event.map(unit_of_weight).collect();

    let epoch = ReferenceTimestamp::from_millis_since_unix_epoch(0.0);
    let mut profile = Profile::new(title.unwrap_or("perfql"), epoch, SamplingInterval::from_nanos(interval));
    profile.set_symbolicated(true);
    let category = profile.add_category("Code", CategoryColor::Yellow).into();
    let names: Vec<_> = stacks.labels().iter().map(|label| profile.intern_string(&printable(label))).collect();
    let zero = Timestamp::from_nanos_since_reference(0);
    let mut processes = FxHashMap::default();
    let mut heaviest = None;
    for track in tracks() {
        let (last, (event, pid, tid)) = (track[track.len() - 1], track_of(track[0]));
        let (measure, _) = stacks.measure(&stacks.events[event]);
        let name = match stacks.functions().text(last.comm).unwrap_or_default() {
            "" => measure,
            comm if stacks.events.len() > 1 => format!("{comm} ({measure})"),
            comm => comm.to_owned(),
        };
        let name = printable(&name);
        let process = *processes.entry((event, pid)).or_insert_with(|| profile.add_process(&name, pid, zero));
        let thread = profile.add_thread(process, tid, zero, pid == tid);
        profile.set_thread_name(thread, &name);
        profile.add_initial_visible_thread(thread);
        if event == 0 && heaviest.is_none_or(|(count, _)| count < track.len()) {
            heaviest = Some((track.len(), thread));
        }
        let mut interned = FxHashMap::default();
        for (index, sample) in track.iter().enumerate() {
            let stack = *interned.entry(sample.node).or_insert_with(|| {
                let tree = &stacks.events[event].tree;
                let functions = tree.stack(&tree.nodes()[sample.node as usize]);
                let path: Vec<_> = functions.map(|id| Frame::Label(names[id as usize])).collect();
                let info = |frame| FrameInfo { frame, category_pair: category, flags: FrameFlags::empty() };
                profile.intern_stack_frames(thread, path.into_iter().rev().map(info))
            });
            let time = sample.time.map_or(interval.saturating_mul(index as u64), |time| time.abs_diff(start));
            let weight = (sample.weight / units[event]).round() as i32;
            let busy = CpuDelta::from_nanos(sample.weight as u64);
            profile.add_sample(thread, Timestamp::from_nanos_since_reference(time), stack, busy, weight);
        }
    }
    heaviest.into_iter().for_each(|(_, thread)| profile.add_initial_selected_thread(thread));
    let mut document = serde_json::to_value(&profile).map_err(std::io::Error::from)?;
    // Other events say nothing of CPU time. Without it, the timeline shows where the samples are.
    if !is_cpu_time {
        document["meta"].as_object_mut().and_then(|meta| meta.remove("sampleUnits"));
        for thread in document["threads"].as_array_mut().into_iter().flatten() {
            thread["samples"].as_object_mut().and_then(|samples| samples.remove("threadCPUDelta"));
        }
    }
    Ok(document.to_string().into_bytes())
}

/// The format's weights are whole numbers of 32 bits, shown as "samples". Equal periods become 1 each, and others
/// keep their proportions.
fn unit_of_weight(samples: &[&Sample]) -> f64 {
    let weights = || samples.iter().map(|sample| sample.weight);
    let largest = weights().fold(0.0, f64::max);
    let common_divisor = |mut a: f64, mut b: f64| {
        while b > 0.0 {
            (a, b) = (b, a % b);
        }
        a
    };
    Some(weights().fold(0.0, common_divisor))
        .filter(|unit| largest / unit <= f64::from(i32::MAX))
        .unwrap_or(largest / 1e9)
}
