//! Where and when a recording was made, and what that says of the build behind each of its mappings.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use perfql_base::lock;
use perfql_binary::build_id_text;
use perfql_linux::{clocks, sysfs};
use perfql_perfdata::{
    CacheKey, Clock, FileId, Image, ImageId, ImageKind, KeptFile, Mapping, Metadata, Recording, Timeline,
};
use rustc_hash::FxHashMap;

use super::builds::Builds;
use super::capture::Capture;
use super::clock::{FileTimes, RecordingClock};
use super::generated::Generated;

pub struct Origin {
    pub metadata: Metadata,
    pub(super) is_this_host: bool,
    pub(super) clock: RecordingClock,
    /// Only while it is being recorded.
    pub(super) capture: Option<Capture>,
    /// Set when a recording that was under way has ended.
    pub(super) has_ended: AtomicBool,
    /// The names of each process's generated code, once they have been asked for.
    pub(super) generated: Mutex<FxHashMap<i32, Arc<Mutex<Generated>>>>,
    listed_build_ids: FxHashMap<String, Vec<Vec<u8>>>,
    /// For each path, in order of time.
    kept_files: FxHashMap<String, Vec<KeptFile>>,
    /// The paths from which more than one file was mapped.
    shared_paths: HashSet<String>,
    /// What is now at the path of each image that was asked about.
    files_here: Mutex<FxHashMap<ImageId, Option<std::fs::Metadata>>>,
    sees_our_files: OnceLock<bool>,
}

/// What a recording knows of the file behind a mapping.
pub(super) enum Identity {
    Known(CacheKey),
    /// Only its inode. `is_one_build` unless several were at its path. `doubt` says why no listed build id is used.
    ByInode {
        is_one_build: bool,
        doubt: Option<&'static str>,
    },
    /// The recorder could not find it either.
    Lost,
}

impl Origin {
    fn with_clock(metadata: Metadata, clock: RecordingClock) -> Self {
        Self {
            metadata,
            is_this_host: true,
            clock,
            capture: None,
            has_ended: AtomicBool::new(false),
            generated: Mutex::default(),
            listed_build_ids: FxHashMap::default(),
            kept_files: FxHashMap::default(),
            shared_paths: HashSet::new(),
            files_here: Mutex::default(),
            sees_our_files: OnceLock::new(),
        }
    }

    /// For a recording that begins now, on `CLOCK_MONOTONIC`.
    pub fn live(metadata: Metadata) -> Self {
        let clock =
            RecordingClock::new(Clock::MONOTONIC, Some(clocks::monotonic_now()..=u64::MAX), FileTimes::default());
        Self { capture: Some(Capture::default()), ..Self::with_clock(metadata, clock) }
    }

    pub fn of(recording: &Recording, file: FileTimes) -> Self {
        let clock = recording.events.list().first().map(|event| event.attr.clock()).unwrap_or_default();
        let mut origin =
            Self::with_clock(recording.metadata.clone(), RecordingClock::new(clock, recording.times.clone(), file));
        origin.is_this_host = match &recording.metadata.host {
            Some(host) => sysfs::host_name().as_ref() == Some(host),
            // An unfinished recording names no machine, and then its files' inodes have to tell.
            None => origin.sees_our_files(&recording.timeline),
        };
        origin.listed_build_ids = recording.listed_build_ids.clone();
        for kept in &recording.kept_files {
            origin.kept_files.entry(kept.path.clone()).or_default().push(kept.clone());
        }
        origin.kept_files.values_mut().for_each(|files| files.sort_by_key(|kept| kept.since));
        let mut first_files = FxHashMap::<&str, FileId>::default();
        for image in recording.timeline.images() {
            if let Some(file_id) = image.file_id {
                let first = first_files.entry(&image.path).or_insert(file_id);
                if !first.may_be(&file_id) {
                    origin.shared_paths.insert(image.path.clone());
                }
                first.generation = first.generation.max(file_id.generation);
            }
        }
        origin
    }

    pub(super) fn seems_this_kernel(&self) -> bool {
        let release = &self.metadata.kernel_release;
        self.is_this_host && (release.is_none() || *release == sysfs::kernel_release())
    }

    /// Whether some of the recorded processes had the files that this one has.
    fn sees_our_files(&self, timeline: &Timeline) -> bool {
        let is_here = |image: &Image| {
            image.file_id.is_some_and(|id| Path::new(image.file()).metadata().is_ok_and(|file| has_inode(&file, id)))
        };
        *self.sees_our_files.get_or_init(|| timeline.images().iter().any(is_here))
    }

    fn file_here(&self, image: &Image, id: ImageId) -> Option<std::fs::Metadata> {
        lock(&self.files_here).entry(id).or_insert_with(|| Path::new(image.file()).metadata().ok()).clone()
    }

    /// The entry that perfql saved for a file, as it was at a moment.
    pub(super) fn kept(&self, path: &str, file_id: Option<FileId>, moment: u64) -> Option<&KeptFile> {
        self.kept_files.get(path)?.iter().rfind(|kept| kept.file_id == file_id && kept.since <= moment)
    }

    /// That of the kernel or of a module, or one that a mapping's record has.
    pub fn build_id_without_reading(&self, image: &Image) -> Option<String> {
        if self.capture.is_some() && matches!(image.kind, ImageKind::Kernel { .. }) {
            return super::this_machine::kernel_build_id().map(|id| build_id_text(&id));
        }
        image.build_id.as_deref().map(build_id_text)
    }

    /// A number that two mappings of an image share if they are sure to be of one build.
    pub fn version(&self, image: &Image, mapping: &Mapping) -> u64 {
        if image.kind != ImageKind::File {
            0
        } else if self.capture.is_some() {
            mapping.born
        } else if image.build_id.is_some() {
            0
        } else if let Some(kept) = self.kept(&image.path, image.file_id, mapping.born) {
            kept.since.saturating_add(2)
        } else {
            let Some(file) = self.file_here(image, mapping.image) else { return 0 };
            let is_changed = match self.listed_build_ids.contains_key(&image.path) {
                true => self.clock.is_between_and_end(change_time(&file), mapping.born),
                false => self.clock.is_after(inode_time(&file), mapping.born),
            };
            is_changed.into()
        }
    }

    /// `timeline` is `None` while it is being recorded.
    pub(super) fn identity(
        &self,
        image: &Image,
        mapping: &Mapping,
        timeline: Option<&Timeline>,
        builds: &Builds,
    ) -> Identity {
        if let Some(build_id) = &image.build_id {
            return Identity::Known(CacheKey::BuildId(build_id_text(build_id)));
        }
        if let Some(kept) = self.kept(&image.path, image.file_id, mapping.born) {
            return kept.key.clone().map_or(Identity::Lost, Identity::Known);
        }
        let listed = self.listed_build_ids.get(&image.path).map_or(&[][..], Vec::as_slice);
        if self.shared_paths.contains(&image.path) || listed.len() > 1 {
            let doubt =
                "several files were at this path during the recording, which does not say which build was which";
            return Identity::ByInode { is_one_build: false, doubt: Some(doubt) };
        }
        let (Some(build_id), Some(timeline)) = (listed.first().map(|id| build_id_text(id)), timeline) else {
            return Identity::ByInode { is_one_build: true, doubt: None };
        };
        match self.doubt_of_listing(image, mapping, timeline) {
            Some(doubt) if builds.build_id_at(Path::new(image.file())) == Ok(Some(build_id.clone())) => {
                Identity::ByInode { is_one_build: true, doubt: Some(doubt) }
            }
            _ => Identity::Known(CacheKey::BuildId(build_id)),
        }
    }

    /// perf lists the build id of whatever is at a path when it ends. If that was the file which is here now, this says
    /// why it cannot have been the mapped one.
    fn doubt_of_listing(&self, image: &Image, mapping: &Mapping, timeline: &Timeline) -> Option<&'static str> {
        if !self.is_this_host {
            return None;
        }
        let file = self.file_here(image, mapping.image)?;
        if self.clock.is_between_and_end(change_time(&file), mapping.born) {
            return Some("it was replaced during the recording, which has only the later build's id");
        }
        // A file that was made after the recording is not the one that perf read, but a copy of the right build.
        let was_another_file = image.file_id.is_some_and(|id| !has_inode(&file, id))
            && !self.clock.is_after_end(file.created().unwrap_or(change_time(&file)))
            && self.clock.may_be_of_this_boot()
            && self.sees_our_files(timeline);
        was_another_file.then_some(
            "the process had another file at this path, as in a container or before a deploy, and the recording \
             lacks its build id",
        )
    }

    /// Whether a file is the one that was mapped. `generation` is its inode's.
    pub(super) fn check_inode(
        &self,
        image: &Image,
        file: &std::fs::Metadata,
        generation: Option<u32>,
    ) -> Result<(), &'static str> {
        let is_it = |id: FileId| {
            has_inode(file, id) && (id.generation == 0 || generation.is_none_or(|own| own == id.generation as u32))
        };
        match image.file_id {
            Some(id) if is_it(id) => Ok(()),
            Some(_) if self.is_this_host => Err(CHANGED),
            Some(_) => Err(FOREIGN),
            None => Err("the recording has neither a build id nor an inode for it"),
        }
    }

    /// Whether a file has not been written to since a mapping was made of it. `is_inode_time_explained` if it has only
    /// been renamed, deleted or linked to, for all that is known.
    pub(super) fn check_unchanged(
        &self,
        mapping: &Mapping,
        file: &std::fs::Metadata,
        is_inode_time_explained: bool,
    ) -> Result<(), &'static str> {
        let changed = if is_inode_time_explained { write_time(file).min(inode_time(file)) } else { inode_time(file) };
        if self.clock.is_after(changed, mapping.born) { Err(CHANGED) } else { Ok(()) }
    }
}

const CHANGED: &str = "it has changed since it was recorded";
pub(super) const FOREIGN: &str = "the recording has no build id for it, and is not known to be from this machine";

/// When a file's inode last changed, which unlike the time of its contents nobody can set back.
pub(super) fn inode_time(file: &std::fs::Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}

/// When a file that perf listed last got new contents. perf makes a hard link to each, and that changes the inode too.
fn change_time(file: &std::fs::Metadata) -> SystemTime {
    if file.nlink() > 1 { write_time(file).min(inode_time(file)) } else { inode_time(file) }
}

/// When a file was made or last written to, as far as it says itself.
fn write_time(file: &std::fs::Metadata) -> SystemTime {
    file.created().ok().max(file.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// On an overlay, `stat` may show another device than the kernel records, and a layer's number in the inode's top bits.
fn has_inode(file: &std::fs::Metadata, id: FileId) -> bool {
    id.inode as u32 == file.ino() as u32
}
