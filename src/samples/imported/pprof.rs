//! pprof's profiles. Each sample type is an event, and a sample gives a row for each of its values that is not 0.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Read;

use perfql_base::pprof::{self, Message, Profile, ValueType};
use perfql_base::stacks::dso_name;
use perfql_base::units::Unit;
use perfql_base::{Error, Job, Result, demangle, fail, failure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::weights::weight_of_one_sample;
use super::{Contents, Fit, Format, Reader, Sample, read_error};
use crate::location_table::{Location, LocationId, LocationTable, Source};
use crate::texts::{TextId, Texts};

/// A profile is held in memory. Real ones expand to about five times their compressed size.
const FREE_BYTES: u64 = 16 << 20;
const MAX_EXPANSION: u64 = 100;
const MAX_BYTES: u64 = 1 << 30;
/// Go has four, and a converted recording has two for each event.
const MAX_SAMPLE_TYPES: usize = 256;

/// The units that are converted, each with its size in nanoseconds or bytes.
const UNITS: [(&[&str], Unit, i64); 7] = [
    (&["nanoseconds", "nanosecond", "ns"], Unit::Nanoseconds, 1),
    (&["microseconds", "microsecond", "us"], Unit::Nanoseconds, 1_000),
    (&["milliseconds", "millisecond", "ms"], Unit::Nanoseconds, 1_000_000),
    (&["seconds", "second", "s"], Unit::Nanoseconds, 1_000_000_000),
    (&["bytes", "byte"], Unit::Bytes, 1),
    (&["kilobytes", "kilobyte", "kb"], Unit::Bytes, 1 << 10),
    (&["megabytes", "megabyte", "mb"], Unit::Bytes, 1 << 20),
];

pub(super) struct Pprof;

impl Format for Pprof {
    fn name(&self) -> &'static str {
        "a pprof profile"
    }

    fn endings(&self) -> &'static [&'static str] {
        &[".pprof"]
    }

    /// The format has no magic number. Its writers begin with the sample types, or with the samples.
    fn fit(&self, head: &[u8]) -> Fit {
        let mut profile = Profile::default();
        // The head may end inside a field, and those before it are enough.
        _ = profile.merge(head);
        let has_type = profile.sample_type.iter().any(|kind| kind.name != 0 && kind.unit != 0);
        let has_sample = profile.sample.iter().any(|sample| !sample.location_id.is_empty() && !sample.value.is_empty());
        if has_type || has_sample { Fit::Certain } else { Fit::No }
    }

    fn open(&self, contents: &Contents, table: &mut LocationTable, job: &Job) -> Result<Box<dyn Reader>> {
        let profile = decode(contents)?;
        job.check_cancelled()?;
        let mut strings = Strings { table: &profile.string_table, ids: FxHashMap::default(), texts: &mut table.texts };
        let events = events(&profile, &mut strings)?;
        let threads = profile.sample.iter().map(|sample| thread_of(sample, &mut strings)).collect::<Result<_>>()?;
        let (locations, nameless_files) = locations(&profile, table)?;
        let samples = profile.sample;
        Ok(Box::new(PprofReader { samples, threads, events, locations, nameless_files, next_value: 0 }))
    }
}

fn damaged(what: impl std::fmt::Display) -> Error {
    failure!("it is a truncated or damaged pprof profile ({what}); copy it again")
}

fn decode(contents: &Contents) -> Result<Profile> {
    let limit = contents.size().saturating_mul(MAX_EXPANSION).saturating_add(FREE_BYTES).min(MAX_BYTES);
    let mut bytes = Vec::new();
    contents.read()?.take(limit + 1).read_to_end(&mut bytes).map_err(read_error)?;
    if bytes.len() as u64 > limit {
        match limit {
            MAX_BYTES => fail!("it holds more than 1 GiB, which is the limit for a pprof profile"),
            _ => fail!(
                "it expands to over {MAX_EXPANSION} times its size, unlike a real profile. If it is one, gunzip it"
            ),
        }
    }
    let profile = Profile::decode(&bytes[..]).map_err(damaged)?;
    if profile.string_table.first().is_none_or(|first| !first.is_empty()) {
        return Err(damaged("its table of strings is missing"));
    }
    if profile.sample_type.len() > MAX_SAMPLE_TYPES {
        return Err(damaged(format!("it has more than {MAX_SAMPLE_TYPES} sample types")));
    }
    if profile.sample.iter().any(|sample| sample.value.len() != profile.sample_type.len()) {
        return Err(damaged("a sample does not have one value for each sample type"));
    }
    Ok(profile)
}

/// A profile's table of strings. Each entry is converted once, however often it is used.
struct Strings<'a> {
    table: &'a [Vec<u8>],
    ids: FxHashMap<(u64, Meaning), TextId>,
    texts: &'a mut Texts,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Meaning {
    Plain,
    Symbol,
    /// The base name of a binary.
    Dso,
}

impl<'a> Strings<'a> {
    fn bytes(&self, index: u64) -> Result<&'a [u8]> {
        let entry = usize::try_from(index).ok().and_then(|index| self.table.get(index));
        entry.map(Vec::as_slice).ok_or_else(|| damaged(format!("string {index} is missing")))
    }

    fn text(&self, index: u64) -> Result<Cow<'a, str>> {
        self.bytes(index).map(String::from_utf8_lossy)
    }

    /// An empty string is NULL.
    fn id(&mut self, index: u64, meaning: Meaning) -> Result<TextId> {
        if let Some(&id) = self.ids.get(&(index, meaning)) {
            return Ok(id);
        }
        let text = self.text(index)?;
        let id = match meaning {
            _ if text.is_empty() => TextId::NULL,
            Meaning::Plain => self.texts.id(&text),
            Meaning::Symbol => self.texts.id(&demangle(&text)),
            Meaning::Dso => self.texts.id(&dso_name(&text)),
        };
        self.ids.insert((index, meaning), id);
        Ok(id)
    }
}

/// A sample type.
struct Event {
    name: TextId,
    /// What turns its values into nanoseconds or bytes. 1 for a count.
    scale: i64,
    count: SampleCount,
}

/// How to find the number of samples that the profiler added up into one value.
#[derive(Clone, Copy)]
enum SampleCount {
    /// It is the value at this position.
    Given(usize),
    /// Each sample added this much.
    FixedWeight(i64),
    /// A heap profiler samples an allocation every `rate` bytes on average, and scales up the objects that it saw.
    /// The others are the positions of values.
    Allocations {
        objects: usize,
        bytes: usize,
        rate: i64,
    },
    Unknown,
}

impl SampleCount {
    /// `names` are those of the sample types, and `position` is that of one of them.
    fn of(profile: &Profile, names: &[Cow<str>], position: usize, strings: &Strings) -> Result<Self> {
        let find = |name: &str| names.iter().position(|own| own == name);
        let period_type = profile.period_type.map(|kind| strings.text(kind.name)).transpose()?.unwrap_or_default();
        let name = &names[position];
        // As in `alloc_objects` and `alloc_space`.
        if let Some(stem) = name.strip_suffix("objects").or(name.strip_suffix("space"))
            && let (Some(objects), Some(bytes)) = (find(&format!("{stem}objects")), find(&format!("{stem}space")))
            && period_type == "space"
            && profile.period > 0
        {
            return Ok(Self::Allocations { objects, bytes, rate: profile.period });
        }
        if let Some(samples) = find("samples")
            && (samples == position || period_type == *name)
            && profile.period > 0
        {
            return Ok(Self::Given(samples));
        }
        let weight = weight_of_one_sample(profile.sample.iter().map(|sample| sample.value[position]));
        Ok(weight.map_or(Self::Unknown, Self::FixedWeight))
    }

    fn among(self, values: &[i64], position: usize) -> Option<i64> {
        let count = match self {
            Self::Given(samples) => values[samples],
            Self::FixedWeight(weight) => values[position] / weight,
            Self::Allocations { objects, bytes, rate } => {
                let (objects, bytes) = (values[objects] as f64, values[bytes] as f64);
                // The chance that an object of the mean size is sampled. At a rate of 1, all are.
                let chance = if rate == 1 { 1.0 } else { -(-bytes / objects / rate as f64).exp_m1() };
                (objects * chance).round() as i64
            }
            Self::Unknown => return None,
        };
        Some(count.saturating_abs().max(1))
    }
}

fn events(profile: &Profile, strings: &mut Strings) -> Result<Vec<Event>> {
    let names = profile.sample_type.iter().map(|kind| strings.text(kind.name)).collect::<Result<Vec<_>>>()?;
    let mut events = Vec::<Event>::new();
    for (position, &ValueType { unit, .. }) in profile.sample_type.iter().enumerate() {
        let unit_name = strings.text(unit)?.to_lowercase();
        let known = UNITS.iter().find(|(spellings, ..)| spellings.contains(&&*unit_name));
        let (unit, scale) = known.map_or((Unit::Plain, 1), |&(_, unit, scale)| (unit, scale));
        // An event's name decides in which unit its periods are shown, and two types must never be added together.
        let mut name = names[position].to_string();
        let is_misleading = ![Unit::Plain, unit].contains(&Unit::of_event(&name));
        if is_misleading || events.iter().any(|earlier| strings.texts.text(earlier.name) == name) {
            name = format!("{name}_{}", unit.name().unwrap_or(&unit_name));
        }
        if events.iter().any(|earlier| strings.texts.text(earlier.name) == name) {
            name = format!("{name}_{position}");
        }
        let count = SampleCount::of(profile, &names, position, strings)?;
        events.push(Event { name: strings.texts.id(&name), scale, count });
    }
    Ok(events)
}

/// What a sample's labels say of its thread.
#[derive(Clone, Copy, Default)]
struct Thread {
    pid: Option<i32>,
    tid: Option<i32>,
    comm: TextId,
}

fn thread_of(sample: &pprof::Sample, strings: &mut Strings) -> Result<Thread> {
    let mut thread = Thread::default();
    for label in &sample.label {
        let number = if label.text == 0 { label.number.try_into().ok() } else { None };
        match strings.bytes(label.key)? {
            b"pid" => thread.pid = number,
            b"tid" => thread.tid = number,
            b"comm" | b"thread" | b"thread name" => thread.comm = strings.id(label.text, Meaning::Plain)?,
            _ => {}
        }
    }
    Ok(thread)
}

/// For the id of each of a profile's locations, ours and its address in the process.
type Locations = FxHashMap<u64, (LocationId, Option<u64>)>;

/// Also gives the binaries of which the profile names no function at all.
fn locations(profile: &Profile, table: &mut LocationTable) -> Result<(Locations, BTreeSet<String>)> {
    let mut strings = Strings { table: &profile.string_table, ids: FxHashMap::default(), texts: &mut table.texts };
    let mut binaries = FxHashMap::from_iter([(0, Location::default())]);
    for mapping in &profile.mapping {
        let binary = Location {
            file: strings.id(mapping.filename, Meaning::Plain)?,
            dso: strings.id(mapping.filename, Meaning::Dso)?,
            build_id: strings.id(mapping.build_id, Meaning::Plain)?,
            ..Location::default()
        };
        if binaries.insert(mapping.id, binary).is_some() {
            return Err(damaged(format!("the id {} is not that of one mapping alone", mapping.id)));
        }
    }
    let mut functions = FxHashMap::from_iter([(0, Source::default())]);
    for function in &profile.function {
        let name = if function.name == 0 { function.system_name } else { function.name };
        let (symbol, file) = (strings.id(name, Meaning::Symbol)?, strings.id(function.filename, Meaning::Plain)?);
        if functions
            .insert(function.id, Source { symbol, function_file: file, source_file: file, line: None })
            .is_some()
        {
            return Err(damaged(format!("the id {} is not that of one function alone", function.id)));
        }
    }

    let (mut locations, mut named, mut unnamed) = (Locations::default(), FxHashSet::default(), FxHashSet::default());
    for location in &profile.location {
        let source = |line: &pprof::Line| match functions.get(&line.function_id) {
            Some(&function) => Ok(Source { line: line.line.try_into().ok().filter(|&line| line > 0), ..function }),
            None => Err(damaged(format!("function {} is missing", line.function_id))),
        };
        let sources = location.line.iter().map(source).collect::<Result<Vec<_>>>()?;
        let own = sources.last().copied().unwrap_or_default();
        // pprof itself accepts a location whose mapping is missing.
        let binary = binaries.get(&location.mapping_id).copied().unwrap_or_default();
        if own.symbol.is_null() { &mut unnamed } else { &mut named }.insert(binary.file);
        let id = table.add(Location { symbol: own.symbol, function_file: own.function_file, ..binary }, None, &sources);
        if locations.insert(location.id, (id, (location.address != 0).then_some(location.address))).is_some() {
            return Err(damaged(format!("the id {} is not that of one location alone", location.id)));
        }
    }
    let nameless = unnamed.difference(&named).filter(|file| !file.is_null());
    Ok((locations, nameless.map(|&file| table.texts.text(file).to_owned()).collect()))
}

struct PprofReader {
    samples: Vec<pprof::Sample>,
    /// For each sample.
    threads: Vec<Thread>,
    events: Vec<Event>,
    locations: Locations,
    nameless_files: BTreeSet<String>,
    /// Counted through the values of all the samples.
    next_value: usize,
}

impl Reader for PprofReader {
    fn next(&mut self, _: &mut LocationTable, stack: &mut Vec<LocationId>, _: &Job) -> Result<Option<Sample>> {
        while self.next_value < self.samples.len() * self.events.len() {
            let (number, position) = (self.next_value / self.events.len(), self.next_value % self.events.len());
            self.next_value += 1;
            let (sample, event) = (&self.samples[number], &self.events[position]);
            if sample.value[position] == 0 {
                continue;
            }
            let Some(period) = sample.value[position].checked_mul(event.scale) else {
                return Err(damaged("a value is too large for its unit"));
            };
            for id in &sample.location_id {
                stack.push(self.locations.get(id).ok_or_else(|| damaged(format!("location {id} is missing")))?.0);
            }
            let Thread { pid, tid, comm } = self.threads[number];
            return Ok(Some(Sample {
                event: event.name,
                period: Some(period),
                merged: event.count.among(&sample.value, position),
                pid,
                tid,
                comm,
                ip: sample.location_id.first().and_then(|leaf| self.locations[leaf].1),
                ..Sample::default()
            }));
        }
        Ok(None)
    }

    fn notices(&self) -> Vec<String> {
        const LISTED: usize = 5;
        // Names in brackets, such as `[vdso]`, are not files.
        let files: Vec<&str> =
            self.nameless_files.iter().map(String::as_str).filter(|file| !file.starts_with('[')).collect();
        if files.is_empty() {
            return Vec::new();
        }
        vec![format!(
            "it has no names for {}{}. Where those binaries are, pprof -proto writes a copy with names",
            files[..files.len().min(LISTED)].join(", "),
            if files.len() > LISTED { " and more" } else { "" }
        )]
    }
}
