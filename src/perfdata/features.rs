//! The optional sections that describe the recording: machine, command line, event names and build ids.

use rustc_hash::FxHashMap;

use crate::cursor::Cursor;
use crate::events::Events;
use crate::image::KERNEL_NAME;
use crate::kept::KeptFile;
use crate::record::{Mode, Record, misc};
use crate::tracepoints::{TraceField, read_tracing_data};

/// `HEADER_*`.
pub mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_ID: u64 = 2;
    pub const HOSTNAME: u64 = 3;
    pub const OS_RELEASE: u64 = 4;
    pub const VERSION: u64 = 5;
    pub const ARCH: u64 = 6;
    pub const CPU_COUNT: u64 = 7;
    pub const CPU_MODEL: u64 = 8;
    pub const COMMAND_LINE: u64 = 11;
    pub const EVENT_NAMES: u64 = 12;
    pub const DIRECTORY: u64 = 24;
    /// perfql's own. perf passes over the features that it does not know, and simpleperf's start at 128.
    pub const KEPT_FILES: u64 = 240;
}

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub host: Option<String>,
    pub kernel_release: Option<String>,
    pub perf_version: Option<String>,
    pub architecture: Option<String>,
    pub cpu_count: Option<u32>,
    pub online_cpu_count: Option<u32>,
    pub cpu_model: Option<String>,
    pub command_line: Vec<String>,
    /// This is the `data` file of a folder, and the samples are in the files beside it.
    pub is_folder_header: bool,
}

/// How a name refers to its event. In a pipe it can come before the event does.
enum Named {
    Id(u64),
    Position(usize),
    Tracepoint(u64),
}

#[derive(Default)]
pub struct Features {
    pub metadata: Metadata,
    /// The distinct ones that are listed for each path.
    pub build_ids: FxHashMap<String, Vec<Vec<u8>>>,
    pub kept_files: Vec<KeptFile>,
    names: Vec<(Named, String)>,
    /// By the id of each tracepoint.
    trace_fields: FxHashMap<u64, Vec<TraceField>>,
}

impl Features {
    pub fn is_used(feature: u64) -> bool {
        (feature::TRACING_DATA..=feature::EVENT_NAMES).contains(&feature)
            || matches!(feature, feature::DIRECTORY | feature::KEPT_FILES)
    }

    /// A damaged section gives as much as can be read.
    pub fn add(&mut self, feature: u64, bytes: &[u8]) -> Option<()> {
        let mut cursor = Cursor(bytes);
        let text = || Cursor(bytes).counted_text().filter(|text| !text.is_empty());
        match feature {
            feature::TRACING_DATA => read_tracing_data(bytes, &mut self.trace_fields)?,
            feature::BUILD_ID => Record::all(bytes).try_for_each(|record| self.add_build_id(record))?,
            feature::HOSTNAME => self.metadata.host = text(),
            feature::OS_RELEASE => self.metadata.kernel_release = text(),
            feature::VERSION => self.metadata.perf_version = text(),
            feature::ARCH => self.metadata.architecture = text(),
            feature::CPU_COUNT => {
                (self.metadata.cpu_count, self.metadata.online_cpu_count) = (cursor.u32(), cursor.u32())
            }
            feature::CPU_MODEL => self.metadata.cpu_model = text(),
            feature::COMMAND_LINE => {
                self.metadata.command_line = (0..cursor.u32()?).map_while(|_| cursor.counted_text()).collect();
            }
            feature::EVENT_NAMES => {
                let (count, attr_size) = (cursor.u32()?, cursor.u32()?);
                for position in 0..count as usize {
                    cursor.bytes(attr_size.into())?;
                    let (id_count, name) = (cursor.u32()?, cursor.counted_text()?);
                    let first_id = cursor.words(id_count.into())?.get(0);
                    self.names.push((first_id.map_or(Named::Position(position), Named::Id), name));
                }
            }
            feature::DIRECTORY => self.metadata.is_folder_header = true,
            feature::KEPT_FILES => self.kept_files = std::iter::from_fn(|| KeptFile::read(&mut cursor)).collect(),
            _ => {}
        }
        Some(())
    }

    pub fn add_build_id(&mut self, record: Record) -> Option<()> {
        let mut cursor = Cursor(record.body);
        cursor.i32()?;
        let padded = cursor.bytes(24)?;
        let length = if record.misc & misc::BUILD_ID_SIZE != 0 {
            usize::from(padded[20]).min(20)
        } else {
            // Older files pad the shorter kinds of id with zeros.
            [0, 8, 16].into_iter().find(|&length| padded[length..20].iter().all(|&byte| byte == 0)).unwrap_or(20)
        };
        let path = cursor.text();
        // Where perf found a vmlinux, the kernel's id is filed under that path.
        let is_kernel = record.mode() == Mode::Kernel && (path.contains("vmlinux") || path.starts_with(KERNEL_NAME));
        if length > 0 && record.mode() != Mode::Other {
            let listed = self.build_ids.entry(if is_kernel { KERNEL_NAME.to_owned() } else { path }).or_default();
            // Two show that the path does not tell the build, and more would say nothing new.
            if listed.len() < 2 && !listed.iter().any(|id| *id == padded[..length]) {
                listed.push(padded[..length].to_vec());
            }
        }
        Some(())
    }

    pub fn add_event_update(&mut self, record: Record) -> Option<()> {
        const NAME: u64 = 2;
        let mut cursor = Cursor(record.body);
        if let (NAME, id) = (cursor.u64()?, cursor.u64()?) {
            self.names.push((Named::Id(id), cursor.text()));
        }
        Some(())
    }

    pub fn add_event_type(&mut self, record: Record) -> Option<()> {
        let mut cursor = Cursor(record.body);
        self.names.push((Named::Tracepoint(cursor.u64()?), cursor.text()));
        Some(())
    }

    /// Gives them their names and their fields.
    pub fn describe_events(&mut self, events: &mut Events) {
        events.describe_tracepoints(|id| self.trace_fields.get(&id).cloned().unwrap_or_default());
        let attrs = events.list().iter().map(|event| &event.attr).enumerate();
        let tracepoints: FxHashMap<u64, usize> =
            attrs.filter(|(_, attr)| attr.is_tracepoint()).map(|(at, attr)| (attr.config, at)).collect();
        for (named, name) in self.names.drain(..) {
            let index = match named {
                Named::Id(id) => events.with_id(id),
                Named::Position(position) => Some(position),
                Named::Tracepoint(config) => tracepoints.get(&config).copied(),
            };
            if let Some(index) = index {
                events.rename(index, name);
            }
        }
    }
}
