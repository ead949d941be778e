//! The names of code that a process generated, from its `perf-PID.map` and its jitdump file.
//!
//! A compiler reuses addresses, so a name holds only from the moment at which it was written. A jitdump has those
//! moments. A map has none, but whoever reads it as it grows knows between which two readings each line appeared.

use std::fmt::Write;
use std::ops::{Range, RangeInclusive};

use gimli::{EndianSlice, LittleEndian, Reader};
use rustc_hash::FxHashMap;

/// What is known of when a name was written, on the clock of the samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub after: u64,
    pub by: u64,
}

impl Written {
    pub const ANY_TIME: Self = Self { after: 0, by: u64::MAX };

    fn may_be_during(self, life: &RangeInclusive<u64>) -> bool {
        self.by >= *life.start() && self.after < *life.end()
    }
}

struct Entry {
    addresses: Range<u64>,
    name: Box<str>,
    written: Written,
    is_from_dump: bool,
}

/// What was at an address at some moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JitFunction {
    /// A number for [`JitCode::name`].
    Named(usize),
    /// Several functions were there, and nothing says which of them at that moment.
    InDoubt,
    Unlisted,
}

/// An entry's place in the order of addresses.
struct Slot {
    start: u64,
    entry: usize,
    /// The highest end among this entry and those before it.
    reach: u64,
}

#[derive(Default)]
pub struct JitCode {
    /// In the order in which they were written.
    entries: Vec<Entry>,
    slots: Vec<Slot>,
}

/// Starts the line by which [`JitCode::to_text`] says when the following lines were written.
const TIMES_MARK: &str = "# written ";

impl JitCode {
    /// Whether any name may be of the process that had this life.
    pub fn has_any_during(&self, life: &RangeInclusive<u64>) -> bool {
        self.entries.iter().rev().any(|entry| entry.written.may_be_during(life))
    }

    pub fn name(&self, function: usize) -> &str {
        &self.entries[function].name
    }

    /// Adds lines of `START SIZE name`, in hex.
    pub fn add_map(&mut self, text: &str, written: Written) {
        self.entries.extend(text.lines().filter_map(|line| parse_line(line, written, false)));
        self.index();
    }

    /// A map that also has the times, in comments.
    pub fn to_text(&self) -> String {
        let (mut text, mut last) = (String::new(), None);
        for Entry { addresses, name, written, is_from_dump } in &self.entries {
            if last.replace((written, is_from_dump)) != Some((written, is_from_dump)) {
                let source = if *is_from_dump { "jitdump" } else { "map" };
                _ = writeln!(text, "{TIMES_MARK}{} {} {source}", written.after, written.by);
            }
            _ = writeln!(text, "{:x} {:x} {name}", addresses.start, addresses.end - addresses.start);
        }
        text
    }

    /// Reads what `to_text` wrote.
    pub fn from_text(text: &str) -> Self {
        let (mut code, mut written, mut is_from_dump) = (Self::default(), Written::ANY_TIME, false);
        for line in text.lines() {
            if let Some(times) = line.strip_prefix(TIMES_MARK)
                && let [after, by, source] = times.split(' ').collect::<Vec<_>>()[..]
                && let (Ok(after), Ok(by)) = (after.parse(), by.parse())
            {
                (written, is_from_dump) = (Written { after, by }, source == "jitdump");
            }
            code.entries.extend(parse_line(line, written, is_from_dump));
        }
        code.index();
        code
    }

    fn index(&mut self) {
        if self.slots.len() == self.entries.len() {
            return;
        }
        for (entry, Entry { addresses, .. }) in self.entries.iter().enumerate().skip(self.slots.len()) {
            self.slots.push(Slot { start: addresses.start, entry, reach: 0 });
        }
        self.slots.sort_by_key(|slot| slot.start);
        let mut reach = 0;
        for slot in &mut self.slots {
            reach = self.entries[slot.entry].addresses.end.max(reach);
            slot.reach = reach;
        }
    }

    /// The function at an address, and the moments for which that answer holds.
    ///
    /// `life` is from the process's start to its end or `exec`. What was written outside it is another program's.
    pub fn find(&self, address: u64, moment: u64, life: &RangeInclusive<u64>) -> (JitFunction, RangeInclusive<u64>) {
        let started = &self.slots[..self.slots.partition_point(|slot| slot.start <= address)];
        let mut candidates: Vec<(usize, &Entry)> = (started.iter().rev())
            .take_while(|slot| slot.reach > address)
            .map(|slot| (slot.entry, &self.entries[slot.entry]))
            .filter(|(_, entry)| address < entry.addresses.end)
            .filter(|(_, entry)| entry.written.may_be_during(life))
            .collect();
        candidates.sort_unstable_by_key(|(number, _)| *number);

        let turns = candidates.iter().flat_map(|(_, entry)| [entry.written.after.saturating_add(1), entry.written.by]);
        let first = turns.clone().filter(|turn| *turn <= moment).max().unwrap_or(0);
        let last = turns.filter(|turn| *turn > moment).min().map_or(u64::MAX, |turn| turn - 1);

        let (of_dump, of_map): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|(_, entry)| entry.is_from_dump);
        let mut possible = possibly_current(&of_dump, moment);
        if possible.is_empty() {
            possible = possibly_current(&of_map, moment);
        }
        if let (true, Some((_, earliest))) = (possible.is_empty(), of_map.first()) {
            // A line can be written well after its code has run: the writer buffers it, or lists all its code at exit.
            possible = of_map.iter().copied().filter(|(_, entry)| entry.written == earliest.written).collect();
        }
        let function = match &possible[..] {
            [] => JitFunction::Unlisted,
            [(number, one), others @ ..] if others.iter().all(|(_, other)| other.name == one.name) => {
                JitFunction::Named(*number)
            }
            _ => JitFunction::InDoubt,
        };
        (function, first..=last)
    }
}

/// The last entry that had certainly been written at a moment, and the later ones that may have been.
fn possibly_current<'a>(entries: &[(usize, &'a Entry)], moment: u64) -> Vec<(usize, &'a Entry)> {
    let last_certain = entries.iter().rposition(|(_, entry)| entry.written.by <= moment).unwrap_or(0);
    let may_be_written = |written: Written| written.after < moment || written.by <= moment || written.after == 0;
    entries[last_certain..].iter().copied().filter(|(_, entry)| may_be_written(entry.written)).collect()
}

fn parse_line(line: &str, written: Written, is_from_dump: bool) -> Option<Entry> {
    let hex = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim().split_once(' ')?;
    let (size, name) = rest.trim_start().split_once(' ')?;
    let start = hex(start)?;
    Some(Entry {
        addresses: start..start.checked_add(hex(size)?)?,
        name: name.trim_start().into(),
        written,
        is_from_dump,
    })
}

const DUMP_MAGIC: u32 = 0x4a69_5444;
/// Set where its times are the CPU's own counter, and not `CLOCK_MONOTONIC`.
const DUMP_HAS_CPU_TIMES: u64 = 1;
const DUMP_HEADER_BYTES: usize = 40;
/// A record starts with its kind, its size and its time.
const RECORD_HEADER_BYTES: usize = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

/// Reads a jitdump file, which may still be growing.
#[derive(Default)]
pub struct JitDumpReader {
    /// Whether its times are those of `CLOCK_MONOTONIC`; `None` until its header has been read.
    has_monotonic_times: Option<bool>,
    /// The entry for each of the file's own numbers of code, by which a move refers to it.
    loaded: FxHashMap<u64, usize>,
    /// The time of its last record, before which nothing is missing.
    pub last_time: Option<u64>,
}

impl JitDumpReader {
    /// Adds the whole records at the start of `bytes`, and gives their length. `None` if the file is damaged there.
    ///
    /// `to_written` takes a record's time on `CLOCK_MONOTONIC`, if it has one, to the clock of the samples.
    pub fn read(
        &mut self,
        bytes: &[u8],
        code: &mut JitCode,
        to_written: impl Fn(Option<u64>) -> Written,
    ) -> Option<usize> {
        let mut rest = EndianSlice::new(bytes, LittleEndian);
        let outcome = self.read_records(&mut rest, code, to_written);
        code.index();
        outcome.map(|()| bytes.len() - rest.len())
    }

    fn read_records(
        &mut self,
        rest: &mut EndianSlice<LittleEndian>,
        code: &mut JitCode,
        to_written: impl Fn(Option<u64>) -> Written,
    ) -> Option<()> {
        if self.has_monotonic_times.is_none() {
            let Ok(mut header) = rest.clone().split(DUMP_HEADER_BYTES) else { return Some(()) };
            let [magic, _version, size, _machine, _, _pid] = [(); 6].map(|()| header.read_u32().unwrap_or(0));
            let [_time, flags] = [(); 2].map(|()| header.read_u64().unwrap_or(0));
            if magic != DUMP_MAGIC || (size as usize) < DUMP_HEADER_BYTES {
                return None;
            }
            rest.skip(size as usize).ok()?;
            self.has_monotonic_times = Some(flags & DUMP_HAS_CPU_TIMES == 0);
        }
        while let Ok(mut header) = rest.clone().split(RECORD_HEADER_BYTES) {
            let (kind, size, time) =
                (header.read_u32().ok()?, header.read_u32().ok()? as usize, header.read_u64().ok()?);
            if size > rest.len() {
                break;
            }
            let mut body = rest.split(size).ok()?;
            body.skip(RECORD_HEADER_BYTES).ok()?;
            let time = (self.has_monotonic_times == Some(true)).then_some(time);
            self.last_time = self.last_time.max(time);
            if let CODE_LOAD | CODE_MOVE = kind {
                let (addresses, name) = self.read_code(kind, body, code)?;
                code.entries.push(Entry { addresses, name, written: to_written(time), is_from_dump: true });
            }
        }
        Some(())
    }

    fn read_code(
        &mut self,
        kind: u32,
        mut body: EndianSlice<LittleEndian>,
        code: &JitCode,
    ) -> Option<(Range<u64>, Box<str>)> {
        // The process and thread, and an address that repeats the code's. A move has the old address next.
        body.skip(if kind == CODE_MOVE { 24 } else { 16 }).ok()?;
        let (start, size, number) = (body.read_u64().ok()?, body.read_u64().ok()?, body.read_u64().ok()?);
        let name: Box<str> = if kind == CODE_MOVE {
            code.entries[*self.loaded.get(&number)?].name.clone()
        } else {
            body.read_null_terminated_slice().ok()?.to_string_lossy().replace(['\n', '\r'], " ").trim().into()
        };
        // A map cannot hold an empty name, and a saved recording keeps its names in one.
        let name = if name.is_empty() { "[unnamed]".into() } else { name };
        let addresses = start..start.checked_add(size)?;
        self.loaded.insert(number, code.entries.len());
        Some((addresses, name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_at(code: &JitCode, address: u64, moment: u64, life: RangeInclusive<u64>) -> &str {
        let (function, moments) = code.find(address, moment, &life);
        for edge in [*moments.start(), *moments.end()] {
            assert_eq!(code.find(address, edge, &life).0, function);
        }
        match function {
            JitFunction::Named(function) => code.name(function),
            JitFunction::InDoubt => "in doubt",
            JitFunction::Unlisted => "unlisted",
        }
    }

    #[test]
    fn an_address_that_is_reused_has_each_name_in_its_time() {
        let mut code = JitCode::default();
        code.add_map("1010 10 old\nnonsense\n", Written { after: 10, by: 20 });
        code.add_map("0x1000 0x100 new one\r\n", Written { after: 50, by: 60 });
        for code in [&code, &JitCode::from_text(&code.to_text())] {
            let names = [5, 15, 50, 55, 60].map(|moment| name_at(code, 0x1014, moment, 0..=99));
            assert_eq!(names, ["old", "old", "old", "in doubt", "new one"]);
            assert_eq!(
                [0xfff, 0x1000, 0x1100].map(|at| name_at(code, at, 70, 0..=99)),
                ["unlisted", "new one", "unlisted"]
            );
        }
        assert_eq!(name_at(&code, 0x1014, 40, 30..=45), "unlisted", "other programs with this pid wrote both");
    }

    #[test]
    fn without_times_only_an_address_with_one_name_has_it() {
        let mut code = JitCode::default();
        code.add_map("1000 20 first\n1010 20 second\n1000 8 first\n", Written::ANY_TIME);
        assert_eq!([0x1000, 0x1010, 0x1020].map(|at| name_at(&code, at, 7, 0..=9)), ["first", "in doubt", "second"]);
    }

    #[test]
    fn a_dump_is_read_in_any_pieces_and_follows_moves() {
        let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        let record = |kind: u32, time, fields: &[u64], name: &[u8]| {
            let size = (RECORD_HEADER_BYTES + 8 * fields.len() + name.len()) as u64;
            [&words(&[u64::from(kind) | size << 32, time]), &words(fields), name].concat()
        };
        let dump = [
            words(&[DUMP_MAGIC.into(), 40, 0, 0, 0]),
            record(CODE_LOAD, 10, &[0, 0x1000, 0x1000, 16, 7], b"first\0code"),
            record(CODE_MOVE, 20, &[0, 0x2000, 0x1000, 0x2000, 16, 7], b""),
            record(CODE_LOAD, 30, &[0, 0x1000, 0x1000, 16, 8], b"second\0"),
        ]
        .concat();
        let exactly = |time: Option<u64>| Written { after: time.unwrap(), by: time.unwrap() };
        for cut in 0..dump.len() {
            let (mut reader, mut code) = (JitDumpReader::default(), JitCode::default());
            let read = reader.read(&dump[..cut], &mut code, exactly).unwrap();
            assert_eq!(reader.read(&dump[read..], &mut code, exactly), Some(dump.len() - read));
            let places = [(0x1000, 9), (0x1000, 29), (0x1000, 30), (0x2000, 25)];
            assert_eq!(
                places.map(|(at, moment)| name_at(&code, at, moment, 0..=99)),
                ["unlisted", "first", "second", "first"]
            );
        }
        assert_eq!(JitDumpReader::default().read(&[0; 64], &mut JitCode::default(), exactly), None);
    }
}
