//! Takes hold of binaries and JIT maps while their processes run, since a container or a deploy takes them away.
//!
//! It sees each round before the query does, on a thread of its own, so that a slow query cannot make it late.

use std::collections::{HashMap, HashSet};

use perfql_perfdata::{
    CodeAddress, Events, Extent, Image, ImageId, ImageKind, Mapping, Mode, Record, Sample, SampleDecoder, SpaceId,
    Timeline, field, kind,
};
use perfql_samples::names::{Listing, Names, Origin, key_of};

use super::rounds::{Round, Rounds};

pub struct Keeper<'a> {
    rounds: Rounds,
    samples: SampleDecoder,
    files: Files<'a>,
}

struct Files<'a> {
    names: &'a Names,
    origin: &'a Origin,
    sampled_processes: HashSet<i32>,
    /// The mappings of the other processes, most of which never have a sample.
    of_idle_processes: HashMap<i32, Vec<(Image, Mapping)>>,
    /// Where stacks are unwound, any mapping of a sampled process may turn out to hold a caller.
    maybe_callers: Option<HashMap<(Image, u64), Mapping>>,
    /// The parts of each address space in which a sample has been seen since the timeline last grew.
    seen: HashMap<SpaceId, Vec<Extent<()>>>,
    seen_revision: u64,
    /// By image, process, and the moment of its mapping.
    captured: HashSet<(ImageId, i32, u64)>,
    has_kernel_samples: bool,
}

impl<'a> Keeper<'a> {
    pub fn new(events: Events, names: &'a Names, origin: &'a Origin) -> Self {
        let copies_stacks = events.list().iter().any(|event| event.attr.has(field::STACK_USER | field::REGS_USER));
        let files = Files {
            names,
            origin,
            sampled_processes: HashSet::new(),
            of_idle_processes: HashMap::new(),
            maybe_callers: copies_stacks.then(HashMap::new),
            seen: HashMap::new(),
            seen_revision: 0,
            captured: HashSet::new(),
            has_kernel_samples: false,
        };
        Self { rounds: Rounds::new(events), samples: SampleDecoder::default(), files }
    }

    pub fn take(&mut self, round: Round) {
        let files = &mut self.files;
        let settled = self.rounds.advance(round, |born, change| {
            let Some((pid, addresses, image)) = change.mapping() else { return };
            let mapping = Mapping { start: addresses.start, end: addresses.end, offset: 0, image: 0, pid, born };
            if files.sampled_processes.contains(&pid) {
                return files.note_mapping(image, mapping);
            }
            // A new process may be gone by its first sample. One that was already running is likely to stay.
            if born > 0 {
                files.names.capture_if_fleeting(files.origin, image, &mapping);
            }
            files.of_idle_processes.entry(pid).or_default().push((image.clone(), mapping));
        });
        let Rounds { events, timeline, .. } = &self.rounds;
        if std::mem::replace(&mut files.seen_revision, timeline.revision()) != timeline.revision() {
            files.seen.clear();
        }
        for record in Record::all(&settled).filter(|record| record.kind == kind::SAMPLE) {
            self.samples.decode(events, record, None, |sample| files.note_sample(timeline, sample));
        }
        files.origin.poll_generated_code(false);
    }

    /// For when the recording has ended, and so have the commands that it ran.
    pub fn finish(&self) {
        self.files.origin.poll_generated_code(true);
    }

    /// Copies what was sampled into perf's cache.
    pub fn keep(self) -> Listing {
        let Files { names, origin, maybe_callers, has_kernel_samples, .. } = self.files;
        for ((image, _), mapping) in maybe_callers.unwrap_or_default() {
            names.capture(origin, &image, &mapping);
        }
        names.keep(origin, &self.rounds.timeline, has_kernel_samples)
    }
}

impl Files<'_> {
    /// For one of a process that has samples.
    fn note_mapping(&mut self, image: &Image, mapping: Mapping) {
        self.names.capture_if_fleeting(self.origin, image, &mapping);
        if let (Some(mappings), ImageKind::File | ImageKind::Vdso) = (&mut self.maybe_callers, &image.kind) {
            mappings.insert(key_of(image, &mapping), mapping);
        }
    }

    fn note_sample(&mut self, timeline: &Timeline, sample: &Sample) {
        self.has_kernel_samples |= sample.mode == Mode::Kernel;
        let Some((pid, _)) = sample.task else { return };
        if self.sampled_processes.insert(pid) {
            for (image, mapping) in self.of_idle_processes.remove(&pid).unwrap_or_default() {
                self.note_mapping(&image, mapping);
            }
        }
        let Some(space) = timeline.process(pid, sample.moment).value else { return };
        let seen = self.seen.entry(space).or_default();
        let mut note = |CodeAddress { mode, address, .. }| {
            if mode != Mode::User || seen.iter().any(|extent| extent.covers(sample.moment, address)) {
                return;
            }
            let found = timeline.mapping(space, sample.moment, address);
            seen.push(found.with(()));
            if let Some(mapping) = found.value
                && self.captured.insert((mapping.image, pid, mapping.born))
            {
                // The process that made the mapping may have ended, and left it to this one.
                self.names.capture(
                    self.origin,
                    &timeline.images()[mapping.image as usize],
                    &Mapping { pid, ..mapping },
                );
            }
        };
        if let Some(address) = sample.ip {
            note(CodeAddress { mode: sample.mode, address, is_return: false });
        }
        sample.details().recorded_frames(sample.mode).for_each(note);
    }
}
