//! Finds the files in which a process names the code that it generates, and follows them while they grow.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use perfql_base::lock;
use perfql_binary::{JitCode, JitDumpReader, JitFunction, Written};
use perfql_linux::maps::mappings;
use perfql_linux::process_root::{self, Folder};
use perfql_linux::{Pid, clocks};
use perfql_perfdata::{Clock, Image, Mapping, Timeline, jit_map_path};

use super::binary::digest_of;
use super::origin::Origin;
use super::places::Places;

/// The name of a JIT map's copy in perf's cache.
pub(super) const CACHED_MAP: &str = "map";
/// No more of one file is read at a time. A jitdump holds the code too, and can be far larger.
const PIECE_BYTES: u64 = 64 << 20;
/// So many of the last bytes that were read of a map tell whether it has grown, or been written anew.
const TAIL_BYTES: usize = 256;

/// The generated code of one process.
#[derive(Default)]
pub struct Generated {
    pub code: JitCode,
    /// Its files have been read to their end for all moments up to this.
    read_until: u64,
    /// Nothing more will be written about the moments up to this.
    final_until: u64,
    /// `Some` while its files are followed.
    follower: Option<Follower>,
    dumps_seen: Vec<Mapping>,
}

impl Generated {
    /// Up to which moment an answer of this kind can no longer change.
    pub fn settled_until(&self, function: JitFunction) -> u64 {
        if function == JitFunction::Unlisted {
            return self.final_until;
        }
        // A writer that buffers its dump may not yet have told of newer code at the address.
        let dumps = self.follower.iter().flat_map(|follower| &follower.dumps);
        let read_until = dumps.map(|dump| dump.reader.last_time.unwrap_or(0)).fold(self.read_until, u64::min);
        read_until.max(self.final_until)
    }

    /// Reads what has been added to its files. Once the process has ended, or `is_last`, it lets go of them.
    fn poll(&mut self, origin: &Origin, is_last: bool) {
        let Some(follower) = &mut self.follower else { return };
        let started = clocks::monotonic_now();
        let is_last =
            is_last || follower.started.is_none() || process_root::start_time(follower.pid) != follower.started;
        for map in &mut follower.maps {
            map.poll(&mut self.code, origin, self.read_until, follower.started, is_last);
        }
        follower.dumps.retain_mut(|dump| dump.read(&mut self.code, origin).is_some());
        self.read_until = started;
        if is_last {
            (self.follower, self.final_until) = (None, clocks::monotonic_now());
            self.read_until = self.final_until;
        }
    }
}

struct Follower {
    pid: i32,
    /// In nanoseconds since boot. `None` if it had ended before it was first looked for.
    started: Option<u64>,
    maps: Vec<MapFile>,
    dumps: Vec<DumpFile>,
}

impl Follower {
    fn new(pid: i32) -> Self {
        let paths = own_map_path(pid).into_iter().chain([jit_map_path(pid).into()]);
        let mut maps: Vec<MapFile> = paths.filter_map(|path| MapFile::new(&path)).collect();
        maps.dedup_by(|a, b| a.name == b.name && a.folder.is_same_as(&b.folder));
        Self { pid, started: process_root::start_time(pid), maps, dumps: Vec::new() }
    }
}

/// Where a running process writes its map: under its own root, and by the pid that it knows itself by.
fn own_map_path(pid: i32) -> Option<PathBuf> {
    Some(process_root::in_root(pid, Path::new(&jit_map_path(process_root::own_pid(pid)?))))
}

/// A map that may not exist yet.
struct MapFile {
    folder: Folder,
    name: PathBuf,
    /// Its length and time stamp when it was last looked at.
    seen: Option<(u64, SystemTime)>,
    /// How much of it has been read, and the end of that.
    offset: u64,
    tail: Vec<u8>,
}

impl MapFile {
    fn new(path: &Path) -> Option<Self> {
        let (folder, name) = (Folder::open(path.parent()?)?, path.file_name()?.into());
        Some(Self { folder, name, seen: None, offset: 0, tail: Vec::new() })
    }

    /// `after` is the moment of the last call. A line that has no end yet is left for the next, unless this `is_last`.
    fn poll(
        &mut self,
        code: &mut JitCode,
        origin: &Origin,
        after: u64,
        process_start: Option<u64>,
        is_last: bool,
    ) -> Option<()> {
        let mut file = self.folder.open_file(&self.name)?;
        let metadata = file.metadata().ok()?;
        let seen = (metadata.len(), metadata.modified().ok()?);
        if self.seen.replace(seen) == Some(seen) && !is_last {
            return None;
        }
        let mut tail = vec![0; self.tail.len()];
        if file.read_exact_at(&mut tail, self.offset - self.tail.len() as u64).is_err() || tail != self.tail {
            (self.offset, self.tail) = (0, Vec::new());
        }
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(self.offset))
            .and_then(|_| (&file).take(super::places::MAX_TEXT_BYTES).read_to_end(&mut bytes))
            .ok()?;
        if !is_last {
            bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n')? + 1);
        }
        self.offset += bytes.len() as u64;
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));

        let modified = file.metadata().and_then(|metadata| metadata.modified()).ok()?;
        // An earlier process with this pid may have left it.
        if !process_start.is_some_and(|start| clocks::is_before_uptime(modified, start)) {
            let by = origin.clock.latest_moment(modified).unwrap_or(u64::MAX).min(clocks::monotonic_now());
            code.add_map(&String::from_utf8_lossy(&bytes), Written { after, by: by.max(after) });
        }
        Some(())
    }
}

struct DumpFile {
    file: File,
    reader: JitDumpReader,
    /// The start of a record whose end has not been written yet.
    partial: Vec<u8>,
}

impl DumpFile {
    /// Only the very file that was mapped will do, unless the user supplies one.
    fn open(image: &Image, mapping: &Mapping, places: &Places, origin: &Origin) -> Option<Self> {
        let path = Path::new(image.file());
        let supplied = places.in_symfs(path).into_iter().find_map(|path| places.open(&path));
        let mapped = || {
            let in_process = process_root::mapped_file(mapping.pid, path, &(mapping.start..mapping.end));
            let mut files = [path.to_owned()].into_iter().chain(in_process).filter_map(|path| places.open(&path));
            files.find(|file| {
                let is_it =
                    |metadata| origin.check_inode(image, &metadata, perfql_linux::inode::generation(file)).is_ok();
                file.metadata().is_ok_and(is_it)
            })
        };
        Some(Self { file: supplied.or_else(mapped)?, reader: JitDumpReader::default(), partial: Vec::new() })
    }

    /// `None` if it is damaged. What came before the damage is kept.
    fn read(&mut self, code: &mut JitCode, origin: &Origin) -> Option<()> {
        let to_written = |time| match time {
            Some(time) if origin.clock.clock == Clock::MONOTONIC => Written { after: time, by: time },
            _ => Written::ANY_TIME,
        };
        while (&self.file).take(PIECE_BYTES).read_to_end(&mut self.partial).ok()? > 0 {
            let whole = self.reader.read(&self.partial, code, to_written)?;
            self.partial.drain(..whole);
        }
        Some(())
    }
}

impl Origin {
    /// While recording: begins to follow the files of a process, unless they are followed already.
    pub fn follow_generated_code(&self, pid: i32, moment: u64) -> Arc<Mutex<Generated>> {
        let shared = Arc::clone(lock(&self.generated).entry(pid).or_default());
        let mut generated = lock(&shared);
        if generated.follower.is_none() && moment >= generated.final_until {
            generated.follower = Some(Follower::new(pid));
            generated.poll(self, self.has_ended.load(Ordering::Relaxed));
        }
        drop(generated);
        shared
    }

    pub(super) fn follow_dump(&self, image: &Image, mapping: &Mapping, places: &Places) {
        let shared = self.follow_generated_code(mapping.pid, mapping.born);
        let mut generated = lock(&shared);
        if generated.dumps_seen.contains(mapping) {
            return;
        }
        generated.dumps_seen.push(*mapping);
        if let Some(mut dump) = DumpFile::open(image, mapping, places, self)
            && dump.read(&mut generated.code, self).is_some()
            && let Some(follower) = &mut generated.follower
        {
            follower.dumps.push(dump);
        }
    }

    /// While recording: reads what all the followed processes have added.
    pub fn poll_generated_code(&self, is_last: bool) {
        self.has_ended.store(is_last, Ordering::Relaxed);
        let all: Vec<_> = lock(&self.generated).values().cloned().collect();
        all.iter().for_each(|generated| lock(generated).poll(self, is_last));
    }

    /// The names of what a process generated. `mapping` is the one that was sampled, at `moment`.
    pub(super) fn generated_code(
        &self,
        pid: i32,
        mapping: &Mapping,
        moment: u64,
        timeline: &Timeline,
        places: &Places,
    ) -> Arc<Mutex<Generated>> {
        if self.capture.is_some() {
            return self.follow_generated_code(pid, moment);
        }
        let shared = Arc::clone(lock(&self.generated).entry(pid).or_default());
        let mut generated = lock(&shared);
        if generated.final_until == 0 {
            let code =
                self.kept_code(pid, places).unwrap_or_else(|| self.code_left_behind(pid, mapping, timeline, places));
            *generated = Generated { code, read_until: u64::MAX, final_until: u64::MAX, ..Generated::default() };
        }
        drop(generated);
        shared
    }

    /// The copy that `save` made.
    fn kept_code(&self, pid: i32, places: &Places) -> Option<JitCode> {
        let digest = self.kept(&jit_map_path(pid), None, 0)?.key.as_ref()?.text();
        let mut copies = places.in_caches(digest, CACHED_MAP).into_iter().filter_map(|path| places.read_text(&path));
        copies.find(|text| digest_of(text.as_bytes()) == digest).map(|text| JitCode::from_text(&text))
    }

    fn code_left_behind(&self, pid: i32, mapping: &Mapping, timeline: &Timeline, places: &Places) -> JitCode {
        let (mut code, path) = (JitCode::default(), PathBuf::from(jit_map_path(pid)));
        if let Some(text) = places.in_symfs(&path).iter().find_map(|path| places.read_text(path)) {
            code.add_map(&text, Written::ANY_TIME);
        } else if self.is_this_host {
            let is_running = self.is_still_running(pid, mapping);
            // Pids are soon used again, above all in containers.
            let exit = timeline.exit(pid).filter(|_| !is_running);
            let is_of_later_process = |modified| exit.is_some_and(|exit| self.clock.is_after(modified, exit));
            let own = if is_running { own_map_path(pid) } else { None };
            let read = |path: PathBuf| Some((places.read_text(&path)?, places.metadata(&path).ok()?.modified().ok()?));
            if let Some((text, modified)) = own.into_iter().chain([path]).find_map(read)
                && !is_of_later_process(modified)
            {
                code.add_map(&text, Written { after: 0, by: self.clock.latest_moment(modified).unwrap_or(u64::MAX) });
            }
        }
        for mapping in timeline.jit_dumps(pid) {
            if let Some(mut dump) = DumpFile::open(&timeline.images()[mapping.image as usize], mapping, places, self) {
                dump.read(&mut code, self);
            }
        }
        code
    }

    /// Whether the process that now has this pid is the recorded one.
    fn is_still_running(&self, pid: i32, mapping: &Mapping) -> bool {
        let Some(started) = process_root::start_time(pid).and_then(clocks::date_of_uptime) else { return false };
        let overlaps =
            |own: &perfql_linux::maps::Mapping| own.range.start < mapping.end && mapping.start < own.range.end;
        (pid != mapping.pid || !self.clock.is_after(started, mapping.born))
            && mappings(Pid::from_raw(pid)).is_ok_and(|own| own.iter().any(overlaps))
    }
}
