//! Folded stacks: on each line the frames from the outermost, separated by semicolons, and then a weight.

use perfql_base::stacks::dso_name;
use perfql_base::{Job, Result, demangle, fail};
use perfql_perfdata::KERNEL_NAME;
use rustc_hash::FxHashMap;

use super::lines::{Lines, first_lines, is_blank_or_comment};
use super::weights::weight_of_one_sample;
use super::{Contents, Fit, Format, MAX_FRAMES, Reader, Sample, too_deep};
use crate::location_table::{Location, LocationId, LocationTable, Source};
use crate::texts::{TextId, Texts};

/// The format does not say what its weights count.
const EVENT: &str = "samples";

/// FlameGraph's scripts and async-profiler end a frame in a mark, which is no part of its name.
const KERNEL_MARK: &str = "_[k]";
const INLINED_MARK: &str = "_[i]";
/// Also compiled just in time, a waker, interpreted, and compiled by Java's C1.
const MARKS: [&str; 6] = [KERNEL_MARK, INLINED_MARK, "_[j]", "_[w]", "_[0]", "_[1]"];

pub(super) struct Folded;

impl Format for Folded {
    fn name(&self) -> &'static str {
        "folded stacks"
    }

    fn endings(&self) -> &'static [&'static str] {
        &[".folded", ".collapsed"]
    }

    fn fit(&self, head: &[u8]) -> Fit {
        let lines = first_lines(head);
        let stacks: Vec<&str> = lines.iter().filter_map(|line| Some(split_weight(line)?.0)).collect();
        if stacks.is_empty() || 2 * stacks.len() < lines.len() {
            Fit::No
        } else if 2 * stacks.len() > lines.len() && stacks.iter().any(|stack| stack.contains(';')) {
            Fit::Certain
        } else {
            Fit::Possible
        }
    }

    /// Goes through the weights once, since what one of them means depends on all.
    fn open(&self, contents: &Contents, table: &mut LocationTable, job: &Job) -> Result<Box<dyn Reader>> {
        let (mut lines, mut weights, mut doubly_weighted) = (Lines::of(contents)?, Vec::new(), 0);
        while lines.advance(job)? {
            if let Some((stack, weight)) = stack_and_weight(&lines)? {
                weights.push(weight);
                doubly_weighted += usize::from(split_weight(stack).is_some());
            }
        }
        if doubly_weighted > 0 && doubly_weighted == weights.len() {
            fail!("each of its stacks has two weights, as from difffolded.pl. Give the two profiles to diff instead");
        }
        Ok(Box::new(FoldedReader {
            lines: Lines::of(contents)?,
            event: table.texts.id(EVENT),
            sample_weight: weight_of_one_sample(weights),
            locations: FxHashMap::default(),
        }))
    }
}

/// A line's frames, and the number after them.
fn split_weight(line: &str) -> Option<(&str, &str)> {
    let (stack, weight) = line.rsplit_once([' ', '\t'])?;
    let is_number = weight.ends_with(|last: char| last.is_ascii_digit()) && weight.parse::<f64>().is_ok();
    is_number.then(|| (stack.trim(), weight))
}

/// `None` if the current line is no stack.
fn stack_and_weight(lines: &Lines) -> Result<Option<(&str, i64)>> {
    /// Above this, a number with a point or an exponent may have lost digits.
    const MAX_EXACT_FLOAT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    if is_blank_or_comment(&lines.text) {
        return Ok(None);
    }
    let Some((stack, weight)) = split_weight(&lines.text) else { return Ok(None) };
    match (weight.parse::<i64>(), weight.parse::<f64>()) {
        (Ok(whole), _) => Ok(Some((stack, whole))),
        (_, Ok(number)) if number.fract() == 0.0 && number.abs() <= MAX_EXACT_FLOAT => Ok(Some((stack, number as i64))),
        _ => fail!(
            "line {} has the weight {weight}, and a period is a whole number of 64 bits. Scale and round the weights",
            lines.number
        ),
    }
}

struct FoldedReader {
    lines: Lines,
    event: TextId,
    sample_weight: Option<i64>,
    /// By the text of a function and of the calls that are inlined into it.
    locations: FxHashMap<Box<str>, LocationId>,
}

impl Reader for FoldedReader {
    fn next(&mut self, table: &mut LocationTable, stack: &mut Vec<LocationId>, job: &Job) -> Result<Option<Sample>> {
        while self.lines.advance(job)? {
            let Some((frames, weight)) = stack_and_weight(&self.lines)? else {
                if !is_blank_or_comment(&self.lines.text) {
                    self.lines.skip();
                }
                continue;
            };
            if weight == 0 {
                continue;
            }
            if frames.matches(';').count() >= MAX_FRAMES {
                return Err(too_deep());
            }
            for text in location_texts(frames) {
                stack.push(match self.locations.get(text) {
                    Some(&known) => known,
                    None => *self.locations.entry(text.into()).or_insert(add_location(text, table)),
                });
            }
            let merged = self.sample_weight.map(|one| (weight / one).saturating_abs());
            return Ok(Some(Sample { event: self.event, period: Some(weight), merged, ..Sample::default() }));
        }
        Ok(None)
    }

    fn notices(&self) -> Vec<String> {
        self.lines.notice("a stack followed by a weight").into_iter().collect()
    }
}

/// Where the semicolons between frames are, last first. That of a Rust array, as in `[u8; 32]`, is part of a name.
fn separators(frames: &str) -> impl Iterator<Item = usize> {
    let ends_array = |rest: &str| {
        let after_length =
            rest.strip_prefix(' ').map(|rest| rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_'));
        after_length.is_some_and(|rest| rest.starts_with(']'))
    };
    frames.rmatch_indices(';').map(|(at, _)| at).filter(move |at| !ends_array(&frames[at + 1..]))
}

/// Cuts a stack before each frame that is not inlined, and gives the pieces leaf first.
fn location_texts(frames: &str) -> Vec<&str> {
    // Some profilers end each frame in a semicolon, and not only those before the last.
    let frames = frames.trim_end_matches(';');
    let (mut texts, mut end) = (Vec::new(), frames.len());
    let mut frame_end = end;
    for semicolon in separators(frames) {
        if !frames[..frame_end].ends_with(INLINED_MARK) {
            texts.push(&frames[semicolon + 1..end]);
            end = semicolon;
        }
        frame_end = semicolon;
    }
    texts.push(&frames[..end]);
    texts
}

fn add_location(text: &str, table: &mut LocationTable) -> LocationId {
    let (mut sources, mut end) = (Vec::new(), text.len());
    for start in separators(text).map(|semicolon| semicolon + 1).chain([0]) {
        sources.push(source_of(&text[start..end], &mut table.texts));
        end = start.saturating_sub(1);
    }
    let own = sources.last().copied().unwrap_or_default();
    let mut location = Location { symbol: own.symbol, function_file: own.function_file, ..Location::default() };
    if text.ends_with(KERNEL_MARK) {
        (location.file, location.dso) = (table.texts.id(KERNEL_NAME), table.texts.id(&dso_name(KERNEL_NAME)));
    }
    table.add(location, None, &sources)
}

fn source_of(frame: &str, texts: &mut Texts) -> Source {
    let frame = frame.trim();
    let frame = MARKS.iter().find_map(|mark| frame.strip_suffix(mark)).unwrap_or(frame);
    let mut source = Source::default();
    let name = match with_source_line(frame) {
        Some((name, file, line)) => {
            source.source_file = texts.id(file);
            source.function_file = source.source_file;
            source.line = (line > 0).then_some(line);
            name
        }
        None => frame,
    };
    if !matches!(name, "" | "[unknown]") {
        source.symbol = texts.id(&demangle(name));
    }
    source
}

/// The parts of `name (file:line)`, as py-spy writes a frame.
fn with_source_line(frame: &str) -> Option<(&str, &str, u32)> {
    let (name, place) = frame.strip_suffix(')')?.split_once(" (")?;
    let (file, line) = place.rsplit_once(':')?;
    Some((name, file, line.parse().ok()?))
}
