//! The text that `perf script` prints.
//!
//! A sample begins with a heading: `comm pid/tid [cpu] seconds: period event:`. Its call chain follows, with a frame on
//! each line. Without one, the sampled frame is at the end of the heading.

use perfql_base::stacks::dso_name;
use perfql_base::{Job, Result, demangle, fail};
use rustc_hash::FxHashMap;

use super::lines::{Lines, first_lines, is_blank_or_comment};
use super::{Contents, Fit, Format, MAX_FRAMES, Reader, Sample, too_deep};
use crate::location_table::{Location, LocationId, LocationTable, Source};
use crate::texts::{TextId, Texts};

const UNKNOWN: &str = "[unknown]";
/// It stands in place of the binary, or after the source line if that is printed.
const INLINED: &str = " (inlined)";
/// The width to which perf pads an address.
const ADDRESS_WIDTH: usize = 16;

pub(super) struct PerfScript;

impl Format for PerfScript {
    fn name(&self) -> &'static str {
        "the text of perf script"
    }

    fn endings(&self) -> &'static [&'static str] {
        &[]
    }

    fn fit(&self, head: &[u8]) -> Fit {
        let lines = first_lines(head);
        let is_frame = |line: &String| line.starts_with('\t') && Frame::parse(line).is_some();
        if lines.iter().any(|line| Heading::parse(line).is_some()) {
            Fit::Certain
        } else if lines.iter().any(is_frame) {
            // Its headings lack a field, and reading it will say which are needed.
            Fit::Possible
        } else {
            Fit::No
        }
    }

    fn open(&self, contents: &Contents, _: &mut LocationTable, _: &Job) -> Result<Box<dyn Reader>> {
        Ok(Box::new(ScriptReader {
            lines: Lines::of(contents)?,
            is_line_waiting: false,
            has_samples: false,
            is_truncated: false,
            lost: 0,
            frames: Vec::new(),
            demangled: FxHashMap::default(),
            locations: FxHashMap::default(),
        }))
    }
}

struct Heading<'a> {
    comm: &'a str,
    pid: Option<i32>,
    tid: Option<i32>,
    cpu: Option<u32>,
    time: u64,
    period: Option<i64>,
    /// `None` for the kernel's other records, which options such as `--show-mmap-events` print.
    event: Option<&'a str>,
    /// Whatever follows: a tracepoint's fields, a data address, the sampled frame.
    rest: &'a str,
}

impl<'a> Heading<'a> {
    /// A thread's name may hold anything, so the fields are found from the time outwards.
    fn parse(line: &'a str) -> Option<Self> {
        line.match_indices(": ").find_map(|(colon, _)| Self::around_time(&line[..colon], &line[colon + 1..]))
    }

    fn around_time(before: &'a str, after: &'a str) -> Option<Self> {
        let (mut before, time) = split_last_word(before);
        let time = nanoseconds(time)?;
        // The letters of `-F +misc`.
        before = before.trim_end().trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let (earlier, word) = split_last_word(before);
        let cpu = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')?.parse().ok());
        if cpu.is_some() {
            before = earlier;
        }
        let (comm, task) = split_last_word(before);
        // A single number is the thread's, unless the fields were chosen otherwise.
        let (pid, tid) = match task.split_once('/') {
            Some((pid, tid)) => (Some(pid.parse().ok()?), tid.parse().ok()?),
            None => (None, task.parse().ok()?),
        };
        let (mut word, mut rest) = split_first_word(after);
        let period = word.parse::<u64>().ok().map(crate::decoder::signed);
        if period.is_some() {
            (word, rest) = split_first_word(rest);
        }
        let event = if word.starts_with("PERF_RECORD_") { None } else { Some(word.strip_suffix(':')?) };
        Some(Self { comm: comm.trim(), pid, tid: Some(tid), cpu, time, period, event, rest })
    }

    /// It begins at the last field that is padded as an address. A data address would come before it.
    fn sampled_frame(&self) -> Option<Frame<'a>> {
        let bytes = self.rest.as_bytes();
        let is_address_at = |start: usize| {
            let (field, next) =
                (bytes[start..start + ADDRESS_WIDTH].trim_ascii_start(), bytes.get(start + ADDRESS_WIDTH));
            let is_word = bytes[start - 1] == b' ' && next.is_none_or(|&next| next == b' ');
            is_word && !field.is_empty() && field.iter().all(u8::is_ascii_hexdigit)
        };
        let last_start = bytes.len().checked_sub(ADDRESS_WIDTH)?;
        Frame::parse(&self.rest[(1..=last_start).rev().find(|&start| is_address_at(start))?..])
    }
}

fn split_last_word(text: &str) -> (&str, &str) {
    let text = text.trim_end();
    text.rsplit_once(' ').unwrap_or(("", text))
}

/// The rest keeps the space before it.
fn split_first_word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    text.split_at(text.find(' ').unwrap_or(text.len()))
}

/// From seconds with six or nine decimals.
fn nanoseconds(seconds: &str) -> Option<u64> {
    let (whole, fraction) = seconds.split_once('.')?;
    let scale = match fraction.len() {
        6 => 1000,
        9 => 1,
        _ => return None,
    };
    whole.parse::<u64>().ok()?.checked_mul(1_000_000_000)?.checked_add(fraction.parse::<u64>().ok()? * scale)
}

/// `address symbol+offset (binary)`. All but the address may be missing.
struct Frame<'a> {
    address: u64,
    symbol: &'a str,
    file: &'a str,
    is_inlined: bool,
}

impl<'a> Frame<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (address, rest) = split_first_word(text);
        let address = u64::from_str_radix(address, 16).ok()?;
        let (symbol, file, is_inlined) = match (rest.strip_suffix(INLINED), split_binary(rest)) {
            (Some(symbol), _) => (symbol, "", true),
            (None, Some((symbol, file))) => (symbol, file, false),
            (None, None) => (rest, "", false),
        };
        Some(Self { address, symbol: without_offset(symbol.trim()), file: without_offset(file), is_inlined })
    }
}

/// The text before a binary's name in parentheses, and that name. Symbols and paths may hold parentheses too.
fn split_binary(text: &str) -> Option<(&str, &str)> {
    let Some(start) = text.rfind(" (/").max(text.rfind(" ([")) else {
        let (symbol, file) = text.strip_suffix(')')?.rsplit_once(" (")?;
        return (!file.contains([' ', '(', ')'])).then_some((symbol, file));
    };
    let (symbol, inside) = (&text[..start], &text[start + " (".len()..]);
    let mut depth = 0;
    let is_closing = |character: char| {
        depth += i64::from(character == '(') - i64::from(character == ')');
        depth < 0
    };
    let file = &inside[..inside.find(is_closing).or(inside.rfind(')'))?];
    Some((symbol, file.strip_suffix(" (deleted)").unwrap_or(file)))
}

fn without_offset(name: &str) -> &str {
    match name.rsplit_once("+0x") {
        Some((name, offset)) if offset.bytes().all(|digit| digit.is_ascii_hexdigit()) => name,
        _ => name,
    }
}

/// A line that `-F +srcline` adds under a frame: `  file:line`, or `  binary[address]` where there is none.
struct SourceLine<'a> {
    place: Option<(&'a str, u32)>,
    is_inlined: bool,
}

impl<'a> SourceLine<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let text = line.strip_prefix("  ")?;
        let (text, is_inlined) = text.strip_suffix(INLINED).map_or((text, false), |text| (text, true));
        if text.ends_with(']') {
            return Some(Self { place: None, is_inlined });
        }
        let (file, line) = text.rsplit_once(':')?;
        let line: u32 = line.parse().ok()?;
        Some(Self { place: (line > 0 && file != "??").then_some((file, line)), is_inlined })
    }
}

/// A frame of the sample that is being read.
#[derive(Clone, Copy, Default)]
struct PendingFrame {
    address: u64,
    file: TextId,
    source: Source,
    is_inlined: bool,
}

struct ScriptReader {
    lines: Lines,
    /// Whether the current line ended the last sample, and is yet to be used.
    is_line_waiting: bool,
    has_samples: bool,
    is_truncated: bool,
    /// The samples that the kernel dropped, where the text says so.
    lost: u64,
    frames: Vec<PendingFrame>,
    /// The demangled name for each symbol as it is printed.
    demangled: FxHashMap<TextId, TextId>,
    /// By binary, and by functions from the innermost.
    locations: FxHashMap<(TextId, Vec<Source>), LocationId>,
}

impl ScriptReader {
    /// Moves to the next line. One that the file ends in may be cut inside a name, and is not used.
    fn advance(&mut self, job: &Job) -> Result<bool> {
        if std::mem::take(&mut self.is_line_waiting) {
            return Ok(true);
        }
        if !self.lines.advance(job)? {
            return Ok(false);
        }
        let text = &self.lines.text;
        let ends_in_binary = text.ends_with(')') && split_binary(text).is_some();
        self.is_truncated = self.lines.is_unfinished() && !ends_in_binary;
        Ok(!self.is_truncated)
    }

    /// Reads up to the next sample's heading, and gives what that says. Its frame, if it has one, is then pending.
    fn next_heading(&mut self, texts: &mut Texts, job: &Job) -> Result<Option<Sample>> {
        while self.advance(job)? {
            match Heading::parse(&self.lines.text) {
                Some(heading @ Heading { event: Some(event), comm, pid, tid, cpu, time, period, .. }) => {
                    let frame = heading.sampled_frame();
                    self.frames.clear();
                    self.frames.extend(frame.as_ref().map(|frame| pending(frame, &mut self.demangled, texts)));
                    let comm = if comm.is_empty() { TextId::NULL } else { texts.id(comm) };
                    let (event, time, ip) = (texts.id(event), Some(time), frame.map(|frame| frame.address));
                    return Ok(Some(Sample { event, period, merged: Some(1), time, pid, tid, comm, cpu, ip }));
                }
                Some(Heading { rest, .. }) => {
                    let lost = rest.strip_prefix(" lost ").and_then(|count| count.parse().ok());
                    self.lost = self.lost.saturating_add(lost.unwrap_or(0));
                }
                None if is_blank_or_comment(&self.lines.text) => {}
                None => self.lines.skip(),
            }
        }
        Ok(None)
    }

    /// Reads the lines under a heading. True if they are a call chain.
    fn read_frames(&mut self, texts: &mut Texts, job: &Job) -> Result<bool> {
        let mut is_chain = false;
        while self.advance(job)? && !self.lines.text.is_empty() {
            let line = self.lines.text.as_str();
            let is_indented = line.starts_with('\t') || line.starts_with(' ') && Heading::parse(line).is_none();
            if !is_indented {
                self.is_line_waiting = true;
                break;
            }
            if let Some(frame) = Frame::parse(line) {
                // What looked like a frame in the heading was then a data address.
                if !std::mem::replace(&mut is_chain, true) {
                    self.frames.clear();
                }
                self.frames.push(pending(&frame, &mut self.demangled, texts));
            } else if let (Some(source), Some(frame)) = (SourceLine::parse(line), self.frames.last_mut()) {
                frame.is_inlined |= source.is_inlined;
                frame.source.source_file = texts.optional_id(source.place.map(|(file, _)| file));
                frame.source.line = source.place.map(|(_, line)| line);
            } else {
                // If it was a frame, its caller must not take its place.
                if line.starts_with('\t') {
                    self.frames.push(PendingFrame::default());
                    is_chain = true;
                }
                self.lines.skip();
            }
            if self.frames.len() > MAX_FRAMES {
                return Err(too_deep());
            }
        }
        Ok(is_chain)
    }
}

fn pending(frame: &Frame, demangled: &mut FxHashMap<TextId, TextId>, texts: &mut Texts) -> PendingFrame {
    let mut id = |text: &str| if matches!(text, "" | UNKNOWN) { TextId::NULL } else { texts.id(text) };
    let (file, mut symbol) = (id(frame.file), id(frame.symbol));
    if !symbol.is_null() {
        symbol = *demangled.entry(symbol).or_insert_with(|| texts.id(&demangle(frame.symbol)));
    }
    let source = Source { symbol, ..Source::default() };
    PendingFrame { address: frame.address, file, source, is_inlined: frame.is_inlined }
}

impl Reader for ScriptReader {
    fn next(&mut self, table: &mut LocationTable, stack: &mut Vec<LocationId>, job: &Job) -> Result<Option<Sample>> {
        let Some(mut sample) = self.next_heading(&mut table.texts, job)? else {
            if !self.has_samples && self.lines.skipped > 0 {
                fail!("no sample in it has a thread, a time and an event. Print them with perf script's usual fields");
            }
            return Ok(None);
        };
        self.has_samples = true;
        if self.read_frames(&mut table.texts, job)? {
            // Depending on perf's version, the addresses of a chain are those of the process or of the binary.
            sample.ip = None;
        } else if self.is_truncated && self.frames.is_empty() {
            return Ok(None);
        }
        // Inlined calls come before their holder, at its address. perf marks that as inlined too where its symbol and
        // its debug information name it differently.
        for frames in self.frames.chunk_by(|inner, outer| inner.is_inlined && inner.address == outer.address) {
            let own = frames[frames.len() - 1];
            let sources: Vec<Source> = frames.iter().map(|frame| frame.source).collect();
            stack.push(*self.locations.entry((own.file, sources)).or_insert_with_key(|(_, sources)| {
                let mut location = Location { file: own.file, symbol: own.source.symbol, ..Location::default() };
                if !own.file.is_null() {
                    let dso = dso_name(table.texts.text(own.file)).into_owned();
                    location.dso = table.texts.id(&dso);
                }
                table.add(location, None, sources)
            }));
        }
        Ok(Some(sample))
    }

    fn notices(&self) -> Vec<String> {
        let mut notices: Vec<String> = self.lines.notice("part of a sample").into_iter().collect();
        if self.is_truncated {
            notices.push("it is truncated in the middle of a line; the lines before that were read".into());
        }
        if self.lost > 0 {
            notices.push(format!("{} samples were lost, so busy periods are under-counted", self.lost));
        }
        notices
    }

    fn is_truncated(&self) -> bool {
        self.is_truncated
    }
}
