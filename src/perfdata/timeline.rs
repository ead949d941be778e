//! What was mapped in each process, and what each thread was called, at any moment of a recording.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::address_space::{AddressSpaces, Extent, Mapping, SpaceId};
use crate::image::{Image, ImageId, ImageKind};
use crate::sideband::{Change, Effect};

/// Of the mappings of one image, so many of the last are remembered.
const REMEMBERED_MAPPINGS: usize = 8;

/// An index into [`Timeline::names`].
pub type NameId = u32;

/// An answer, and the moments for which it holds, so that callers can cache it.
#[derive(Clone, Copy, Debug)]
pub struct During<T> {
    pub value: T,
    pub first: u64,
    pub last: u64,
}

impl<T> During<T> {
    #[inline]
    pub fn covers(&self, moment: u64) -> bool {
        self.first <= moment && moment <= self.last
    }
}

/// For each pid or tid, its values in order of the moment from which they hold.
#[derive(Default)]
struct Histories(FxHashMap<i32, Vec<(u64, Option<u32>)>>);

impl Histories {
    fn set(&mut self, task: i32, moment: u64, value: Option<u32>) {
        let history = self.0.entry(task).or_default();
        history.insert(history.partition_point(|&(from, _)| from <= moment), (moment, value));
    }

    fn get(&self, task: i32, moment: u64) -> During<Option<u32>> {
        let history = self.0.get(&task).map_or(&[][..], Vec::as_slice);
        let (past, future) = history.split_at(history.partition_point(|&(from, _)| from <= moment));
        let (first, value) = past.last().copied().unwrap_or((0, None));
        During { value, first, last: future.first().map_or(u64::MAX, |&(from, _)| from - 1) }
    }
}

pub struct Timeline {
    spaces: AddressSpaces,
    /// Old recordings stretch the kernel's image over its modules, so it lies in a space beneath theirs.
    kernel_image: SpaceId,
    kernel: SpaceId,
    processes: Histories,
    threads: Histories,
    names: Vec<String>,
    name_ids: FxHashMap<String, NameId>,
    images: Vec<Image>,
    image_ids: FxHashMap<Image, ImageId>,
    /// For each image.
    last_mappings: Vec<Vec<Mapping>>,
    /// The mappings of jitdump files, by process.
    jit_dumps: FxHashMap<i32, Vec<Mapping>>,
    /// For each process whose first thread has ended, when the last of its threads did.
    exits: FxHashMap<i32, u64>,
    /// The processes that have called exec, and mapped nothing since, with their new names.
    unmapped: FxHashMap<i32, String>,
    hidden_programs: Vec<String>,
    spaces_of_32_bits: FxHashSet<SpaceId>,
    revision: u64,
}

impl Default for Timeline {
    fn default() -> Self {
        let mut spaces = AddressSpaces::default();
        let kernel_image = spaces.create(None);
        let mut timeline = Self {
            kernel: spaces.create(Some((kernel_image, u64::MAX))),
            kernel_image,
            spaces,
            processes: Histories::default(),
            threads: Histories::default(),
            names: Vec::new(),
            name_ids: FxHashMap::default(),
            images: Vec::new(),
            image_ids: FxHashMap::default(),
            last_mappings: Vec::new(),
            jit_dumps: FxHashMap::default(),
            exits: FxHashMap::default(),
            unmapped: FxHashMap::default(),
            hidden_programs: Vec::new(),
            spaces_of_32_bits: FxHashSet::default(),
            revision: 0,
        };
        timeline.name_thread(0, 0, "swapper".to_owned());
        timeline
    }
}

impl Timeline {
    /// Each CPU writes its own records, so `changes` may be in any order. They must follow those of earlier calls.
    pub fn extend(&mut self, mut changes: Vec<(u64, Change)>) {
        changes.sort_by_key(|(moment, _)| *moment);
        for (moment, Change(effect)) in changes {
            self.revision += 1;
            self.apply(moment, effect);
        }
    }

    fn apply(&mut self, moment: u64, effect: Effect) {
        match effect {
            Effect::Map { pid, start, length, offset, image } => {
                let space = match pid {
                    None if matches!(image.kind, ImageKind::Kernel { .. }) => self.kernel_image,
                    None => self.kernel,
                    Some(pid) => {
                        self.process(pid, moment).value.unwrap_or_else(|| self.start_process(pid, moment, None))
                    }
                };
                if image.kind == ImageKind::Vdso && start <= u32::MAX.into() {
                    self.spaces_of_32_bits.insert(space);
                }
                let image = *self.image_ids.entry(*image).or_insert_with_key(|image| {
                    self.images.push(image.clone());
                    self.last_mappings.push(Vec::new());
                    (self.images.len() - 1) as ImageId
                });
                let (end, pid) = (start.saturating_add(length), pid.unwrap_or(-1));
                self.unmapped.remove(&pid);
                let mapping = Mapping { start, end, offset, image, pid, born: moment };
                self.spaces.map(space, mapping);
                self.remember(mapping);
            }
            Effect::Name { pid, tid, name, is_exec } => {
                if is_exec {
                    self.start_process(pid, moment, None);
                    self.unmapped.insert(pid, name.clone());
                }
                self.name_thread(tid, moment, name);
            }
            Effect::Fork { pid, tid, parent_pid, parent_tid, already_ran } => {
                if pid != parent_pid && pid == tid && !already_ran {
                    let inherited = self.process(parent_pid, moment).value.map(|space| (space, moment));
                    self.start_process(pid, moment, inherited);
                }
                if !already_ran || self.thread_name(tid, moment).value.is_none() {
                    self.threads.set(tid, moment, self.thread_name(parent_tid, moment).value);
                }
            }
            Effect::Exit { pid, tid } => {
                self.hidden_programs.extend(self.unmapped.remove(&pid));
                if pid == tid || self.exits.contains_key(&pid) {
                    self.exits.insert(pid, moment);
                }
            }
        }
    }

    fn remember(&mut self, mapping: Mapping) {
        let last = &mut self.last_mappings[mapping.image as usize];
        if last.len() == REMEMBERED_MAPPINGS {
            last.remove(0);
        }
        last.push(mapping);
        if self.images[mapping.image as usize].kind == ImageKind::JitDump {
            self.jit_dumps.entry(mapping.pid).or_default().push(mapping);
        }
    }

    fn start_process(&mut self, pid: i32, moment: u64, inherited: Option<(SpaceId, u64)>) -> SpaceId {
        let space = self.spaces.create(inherited);
        if inherited.is_some_and(|(parent, _)| self.is_32_bit(parent)) {
            self.spaces_of_32_bits.insert(space);
        }
        self.exits.remove(&pid);
        self.processes.set(pid, moment, Some(space));
        space
    }

    fn name_thread(&mut self, tid: i32, moment: u64, name: String) {
        let id = *self.name_ids.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            (self.names.len() - 1) as NameId
        });
        self.threads.set(tid, moment, Some(id));
    }

    /// For the kernel, its modules and the vdso. A file's path alone does not say which build was mapped from it.
    pub(crate) fn add_build_ids(&mut self, by_path: &FxHashMap<String, Vec<Vec<u8>>>) {
        for image in self.images.iter_mut().filter(|image| image.build_id.is_none() && image.kind != ImageKind::File) {
            image.build_id = by_path.get(&image.path).and_then(|ids| ids.last()).cloned();
        }
    }

    /// Changes whenever the timeline grows, which ends the validity of every [`During`] and [`Extent`].
    pub fn revision(&self) -> u64 {
        self.revision
    }

    #[inline]
    pub fn kernel(&self) -> SpaceId {
        self.kernel
    }

    pub fn process(&self, pid: i32, moment: u64) -> During<Option<SpaceId>> {
        self.processes.get(pid, moment)
    }

    /// The place of its vdso tells.
    pub fn is_32_bit(&self, space: SpaceId) -> bool {
        self.spaces_of_32_bits.contains(&space)
    }

    /// The programs that seem to end as they start, since the kernel then takes their events away.
    pub fn hidden_programs(&self) -> &[String] {
        &self.hidden_programs
    }

    /// When the last process with this pid ended, if it did.
    pub fn exit(&self, pid: i32) -> Option<u64> {
        self.exits.get(&pid).copied()
    }

    pub fn thread_name(&self, tid: i32, moment: u64) -> During<Option<NameId>> {
        self.threads.get(tid, moment)
    }

    pub fn mapping(&self, space: SpaceId, moment: u64, address: u64) -> Extent<Option<Mapping>> {
        self.spaces.find(space, moment, address)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// A few, oldest first: those of the processes that are likeliest to be still running.
    pub fn last_mappings(&self, image: ImageId) -> &[Mapping] {
        &self.last_mappings[image as usize]
    }

    pub fn jit_dumps(&self, pid: i32) -> &[Mapping] {
        self.jit_dumps.get(&pid).map_or(&[], Vec::as_slice)
    }
}
