//! Writes perf.data files, and the records that describe what existed before a recording began.

use std::io::{self, Seek, SeekFrom, Write};

use crate::attr::{Attr, field};
use crate::features::{Metadata, feature};
use crate::header::{FILE_HEADER_SIZE, MAGIC, SECTION_SIZE};
use crate::image::{FileId, KERNEL_NAME};
use crate::kept::KeptFile;
use crate::record::{Record, kind, misc};
use crate::sample::ABI_64;

/// Little-endian fields, appended in order.
#[derive(Default)]
pub(crate) struct Fields(pub Vec<u8>);

impl Fields {
    pub fn u32s(mut self, values: &[u32]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self
    }

    pub fn u64s(mut self, values: &[u64]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    /// With a NUL, and padded to whole words.
    pub fn text(mut self, text: &str) -> Self {
        let end = self.0.len() + padded_length(text);
        self.0.extend(text.as_bytes());
        self.0.resize(end, 0);
        self
    }

    pub fn counted_text(self, text: &str) -> Self {
        self.u32s(&[padded_length(text) as u32]).text(text)
    }
}

fn padded_length(text: &str) -> usize {
    (text.len() + 1).next_multiple_of(8)
}

/// Makes records as the kernel would have written them: at time 0, unless they have a time of their own.
pub struct Synthesizer {
    /// The [`field`]s that end each record.
    trailer: Vec<u64>,
    pub records: Vec<u8>,
}

/// Where a sleeping thread is in user space.
pub struct Sleeper {
    /// The process, then the thread.
    pub task: (i32, i32),
    pub time: u64,
    pub stack_pointer: u64,
    pub program_counter: u64,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
}

fn task_word((pid, tid): (i32, i32)) -> u64 {
    u64::from(pid as u32) | u64::from(tid as u32) << 32
}

impl Synthesizer {
    /// The fields of the samples that [`Self::sleeper`] makes.
    pub const SLEEPER_FIELDS: u64 =
        field::IDENTIFIER | field::IP | field::TID | field::TIME | field::CPU | field::REGS_USER | field::STACK_USER;
    /// The size of a record has 16 bits.
    pub const MAX_SLEEPER_STACK_BYTES: u32 = 63 << 10;
    const NO_CPU: u64 = u32::MAX as u64;

    /// `attr` is the recording's first event.
    pub fn new(attr: &Attr) -> Self {
        let fields = [field::TID, field::TIME, field::ID, field::STREAM_ID, field::CPU, field::IDENTIFIER];
        let trailer = fields.into_iter().filter(|field| attr.has_trailer() && attr.has(*field)).collect();
        Self { trailer, records: Vec::new() }
    }

    fn add(&mut self, kind: u32, misc: u16, id: u64, body: Fields) {
        self.add_with(kind, misc, &[(field::IDENTIFIER, id)], body);
    }

    /// `values` are for some fields of the trailer. The others are 0.
    fn add_with(&mut self, kind: u32, misc: u16, values: &[(u64, u64)], body: Fields) {
        let value = |field: &u64| values.iter().find(|(own, _)| own == field).map_or(0, |(_, value)| *value);
        let trailer: Vec<u64> = self.trailer.iter().map(value).collect();
        Record { kind, misc, body: &body.u64s(&trailer).0 }.append_to(&mut self.records);
    }

    /// Says that a thread is asleep from a time on, or else has a CPU.
    pub fn switch(&mut self, task: (i32, i32), time: u64, is_asleep: bool) {
        let values = [(field::TID, task_word(task)), (field::TIME, time), (field::CPU, Self::NO_CPU)];
        self.add_with(kind::SWITCH, if is_asleep { misc::SWITCH_OUT } else { 0 }, &values, Fields::default());
    }

    /// A sample of the event with this id, whose registers are [`crate::Architecture::position_mask`].
    pub fn sleeper(&mut self, id: u64, sleeper: &Sleeper) {
        let &Sleeper { task, time, stack_pointer, program_counter, ref stack } = sleeper;
        let stack = stack.as_chunks::<8>().0.as_flattened();
        let mut body = Fields::default().u64s(&[id, program_counter, task_word(task), time, Self::NO_CPU, ABI_64]);
        body = body.u64s(&[stack_pointer, program_counter, stack.len() as u64]);
        if !stack.is_empty() {
            body = body.bytes(stack).u64s(&[stack.len() as u64]);
        }
        Record { kind: kind::SAMPLE, misc: misc::USER, body: &body.0 }.append_to(&mut self.records);
    }

    pub fn thread(&mut self, pid: i32, tid: i32, name: &str) {
        self.add(kind::COMM, 0, 0, Fields::default().u32s(&[pid as u32, tid as u32]).text(name));
    }

    pub fn mapping(
        &mut self,
        pid: i32,
        range: std::ops::Range<u64>,
        offset: u64,
        file_id: FileId,
        path: &str,
        executable: bool,
    ) {
        const READ: u32 = 1;
        const EXECUTE: u32 = 4;
        const PRIVATE: u32 = 2;
        let place = Fields::default().u32s(&[pid as u32; 2]).u64s(&[range.start, range.end - range.start, offset]);
        let identity = place.u32s(&file_id.device).u64s(&[file_id.inode, file_id.generation]);
        let (data, protection) = if executable { (0, READ | EXECUTE) } else { (misc::MMAP_DATA, READ) };
        self.add(kind::MMAP2, misc::USER | data, 0, identity.u32s(&[protection, PRIVATE]).text(path));
    }

    /// The kernel's image, which starts at the symbol `anchor`. Address 0 says that it is hidden.
    pub fn kernel(&mut self, anchor: &str, start: u64) {
        self.kernel_mapping([start, u64::MAX - start, start], &format!("{KERNEL_NAME}{anchor}"));
    }

    pub fn module(&mut self, name: &str, start: u64, size: u64) {
        self.kernel_mapping([start, size, 0], &format!("[{name}]"));
    }

    fn kernel_mapping(&mut self, place: [u64; 3], name: &str) {
        self.add(kind::MMAP, misc::KERNEL, 0, Fields::default().u32s(&[u32::MAX, 0]).u64s(&place).text(name));
    }

    /// Says that a CPU's buffer was full until a time. The kernel says so only with a later record.
    pub fn overflow(&mut self, cpu: usize, time: u64) {
        self.add_with(kind::LOST, 0, &[(field::TIME, time), (field::CPU, cpu as u64)], Fields::default().u64s(&[0, 0]));
    }

    /// The count of lost samples that the event with this id gave at the end.
    pub fn lost(&mut self, id: u64, count: u64) {
        self.add(kind::LOST_SAMPLES, 0, id, Fields::default().u64s(&[count]));
    }
}

pub struct BuildId {
    pub path: String,
    pub id: Vec<u8>,
    pub in_kernel: bool,
}

/// Until [`Writer::finish`], the file reads as an unfinished recording.
pub struct Writer<W> {
    output: W,
    /// The header's words from the size of an event's entry to the offset of the records.
    layout: [u64; 4],
    records_size: u64,
    event_names: Fields,
}

impl<W: Write + Seek> Writer<W> {
    /// Each event is its name, the bytes of its `perf_event_attr` (all of one size), and its ids.
    pub fn new(output: W, events: &[(&str, &[u8], &[u64])]) -> io::Result<Self> {
        let attr_size = events.first().map_or(0, |(_, attr, _)| attr.len());
        let (mut all_ids, mut entries) = (Fields::default(), Fields::default());
        let mut event_names = Fields::default().u32s(&[events.len() as u32, attr_size as u32]);
        for (name, attr, ids) in events {
            entries = entries.bytes(attr).u64s(&[FILE_HEADER_SIZE + all_ids.0.len() as u64, ids.len() as u64 * 8]);
            all_ids = all_ids.u64s(ids);
            event_names = event_names.bytes(attr).u32s(&[ids.len() as u32]).counted_text(name).u64s(ids);
        }
        let (entries_start, entries_size) = (FILE_HEADER_SIZE + all_ids.0.len() as u64, entries.0.len() as u64);
        let layout = [attr_size as u64 + SECTION_SIZE, entries_start, entries_size, entries_start + entries_size];
        let mut writer = Self { output, layout, records_size: 0, event_names };
        writer.write_header([0; 4])?;
        writer.output.write_all(&all_ids.bytes(&entries.0).0)?;
        Ok(writer)
    }

    fn write_header(&mut self, features: [u64; 4]) -> io::Result<()> {
        let header = Fields::default().bytes(MAGIC).u64s(&[FILE_HEADER_SIZE]).u64s(&self.layout);
        self.output.write_all(&header.u64s(&[self.records_size, 0, 0]).u64s(&features).0)
    }

    pub fn write_records(&mut self, records: &[u8]) -> io::Result<()> {
        self.records_size += records.len() as u64;
        self.output.write_all(records)
    }

    /// Marks that every buffer has been read once more, which lets perf sort what came before.
    pub fn end_round(&mut self) -> io::Result<()> {
        let mut marker = Vec::new();
        Record { kind: kind::FINISHED_ROUND, misc: 0, body: &[] }.append_to(&mut marker);
        self.write_records(&marker)
    }

    /// `tracing_data` describes the tracepoints among the events; perf refuses a file that has some without it.
    pub fn finish(
        mut self,
        metadata: &Metadata,
        build_ids: &[BuildId],
        kept_files: &[KeptFile],
        tracing_data: Option<Vec<u8>>,
    ) -> io::Result<W> {
        self.end_round()?;
        let text = |text: &Option<String>| text.as_ref().map(|text| Fields::default().counted_text(text));
        let word_count = Fields::default().u32s(&[metadata.command_line.len() as u32]);
        let kept = kept_files.iter().fold(Fields::default(), |fields, file| file.append_to(fields));
        let sections = [
            (feature::TRACING_DATA, tracing_data.map(Fields)),
            (feature::BUILD_ID, Some(build_id_table(build_ids))),
            (feature::HOSTNAME, text(&metadata.host)),
            (feature::OS_RELEASE, text(&metadata.kernel_release)),
            (feature::VERSION, text(&metadata.perf_version)),
            (feature::ARCH, text(&metadata.architecture)),
            (
                feature::CPU_COUNT,
                metadata
                    .cpu_count
                    .map(|count| Fields::default().u32s(&[count, metadata.online_cpu_count.unwrap_or(count)])),
            ),
            (feature::CPU_MODEL, text(&metadata.cpu_model)),
            (
                feature::COMMAND_LINE,
                Some(metadata.command_line.iter().fold(word_count, |all, word| all.counted_text(word))),
            ),
            (feature::EVENT_NAMES, Some(std::mem::take(&mut self.event_names))),
            (feature::KEPT_FILES, (!kept_files.is_empty()).then_some(kept)),
        ];
        let sections: Vec<_> =
            sections.into_iter().filter_map(|(feature, fields)| Some((feature, fields?.0))).collect();
        let contents_start = self.layout[3] + self.records_size + sections.len() as u64 * SECTION_SIZE;
        let (mut features, mut table, mut contents) = ([0; 4], Fields::default(), Vec::new());
        for (feature, bytes) in sections {
            features[feature as usize / 64] |= 1 << (feature % 64);
            table = table.u64s(&[contents_start + contents.len() as u64, bytes.len() as u64]);
            contents.extend(bytes);
        }
        self.output.write_all(&table.bytes(&contents).0)?;
        self.output.seek(SeekFrom::Start(0))?;
        self.write_header(features)?;
        self.output.flush()?;
        Ok(self.output)
    }
}

fn build_id_table(build_ids: &[BuildId]) -> Fields {
    let mut table = Vec::new();
    for BuildId { path, id, in_kernel } in build_ids.iter().filter(|build_id| build_id.id.len() <= 20) {
        let mut padded = [0; 24];
        padded[..id.len()].copy_from_slice(id);
        padded[20] = id.len() as u8;
        let body = Fields::default().u32s(&[u32::MAX]).bytes(&padded).text(path);
        let misc = misc::BUILD_ID_SIZE | if *in_kernel { misc::KERNEL } else { misc::USER };
        Record { kind: 0, misc, body: &body.0 }.append_to(&mut table);
    }
    Fields(table)
}

pub struct Tracepoint {
    pub system: String,
    /// Its `format` file in tracefs.
    pub format: Vec<u8>,
}

/// `headers` are the files `header_page` and `header_event` of tracefs.
pub fn tracing_data(page_size: usize, headers: [Vec<u8>; 2], tracepoints: &[Tracepoint]) -> Vec<u8> {
    let file = |fields: Fields, bytes: &[u8]| fields.u64s(&[bytes.len() as u64]).bytes(bytes);
    // The magic and version, then little-endian with 8-byte longs.
    let mut fields = Fields::default().bytes(b"\x17\x08Dtracing0.6\0\0\x08").u32s(&[page_size as u32]);
    fields = file(fields.bytes(b"header_page\0"), &headers[0]);
    fields = file(fields.bytes(b"header_event\0"), &headers[1]);
    // None of ftrace's own events; then each tracepoint as a system of one.
    fields = fields.u32s(&[0, tracepoints.len() as u32]);
    for Tracepoint { system, format } in tracepoints {
        fields = file(fields.bytes(system.as_bytes()).bytes(&[0]).u32s(&[1]), format);
    }
    // No kernel symbols, printk formats or command names.
    fields.u32s(&[0, 0]).u64s(&[0]).0
}
