//! pprof's profiles, with one sample type for each event.

use perfql_base::pprof::{Function, Line, Location, Mapping, Message, Profile, Sample, ValueType};
use rustc_hash::FxHashMap;

use super::Stacks;
use crate::Result;
use crate::text::printable;
use crate::units::Unit;

/// Numbers things from 1, as ids must be.
struct Ids<T> {
    by_key: FxHashMap<T, u64>,
    keys: Vec<T>,
}

impl<T: Clone + Eq + std::hash::Hash> Ids<T> {
    fn new() -> Self {
        Self { by_key: FxHashMap::default(), keys: Vec::new() }
    }

    fn of(&mut self, key: T) -> u64 {
        *self.by_key.entry(key.clone()).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() as u64
        })
    }

    fn all(self) -> impl Iterator<Item = (u64, T)> {
        (1..).zip(self.keys)
    }
}

pub fn write(stacks: &Stacks) -> Result<Vec<u8>> {
    let mut weights = stacks.events.iter().flat_map(|event| event.leaves()).map(|node| node.cost.own);
    if let Some(weight) = weights.find(|weight| weight.fract() != 0.0 || *weight >= i64::MAX as f64) {
        fail!("pprof holds whole numbers of 64 bits, and a stack weighs {weight}; scale and round the weights");
    }
    let (labels, frames) = (stacks.labels(), stacks.functions());
    let mut measures: Vec<_> = stacks.events.iter().map(|event| stacks.measure(event)).collect();
    if measures.is_empty() {
        measures.push(("samples".into(), Unit::Plain));
    }
    let mut texts = Ids::<&str>::new();
    // Unlike an id, a position among the strings counts from 0, where the empty one is.
    texts.of("");
    let mut position_of = |text| texts.of(text) - 1;
    // Unless it is told, pprof shows the last type.
    let mut profile = Profile { default_sample_type: position_of(&measures[0].0), ..Profile::default() };
    for (name, unit) in &measures {
        let unit = match unit {
            Unit::Nanoseconds => "nanoseconds",
            Unit::Bytes => "bytes",
            _ => "count",
        };
        profile.sample_type.push(ValueType { name: position_of(name), unit: position_of(unit) });
    }
    let (mut locations, mut functions, mut mappings) = (Ids::new(), Ids::new(), Ids::new());
    for (position, event) in stacks.events.iter().enumerate() {
        for node in event.leaves() {
            let mut value = vec![0; measures.len()];
            value[position] = node.cost.own as i64;
            // A location is a function, after the calls that are inlined into it.
            let stack: Vec<_> = event.tree.stack(node).collect();
            let places = stack.split_inclusive(|frame| !frames[*frame].is_inlined);
            let location_id = places.map(|place| locations.of(place.to_vec())).collect();
            profile.sample.push(Sample { location_id, value, label: Vec::new() });
        }
    }
    for (id, place) in locations.all() {
        let mut line = Vec::new();
        for &frame in &place {
            let function =
                (position_of(&labels[frame as usize]), position_of(frames.source_file(frame).unwrap_or_default()));
            line.push(Line { function_id: functions.of(function), line: frames[frame].line.unwrap_or(0).into() });
        }
        let file = position_of(frames.file(place[0]).unwrap_or_default());
        profile.location.push(Location { id, mapping_id: mappings.of(file), address: 0, line });
    }
    for (id, filename) in mappings.all() {
        // With all four set, pprof looks for no binary.
        profile.mapping.push(Mapping {
            id,
            filename,
            build_id: 0,
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
        });
    }
    for (id, (name, filename)) in functions.all() {
        profile.function.push(Function { id, name, system_name: 0, filename });
    }
    profile.string_table = texts.all().map(|(_, text)| printable(text).as_bytes().to_vec()).collect();
    Ok(profile.encode_to_vec())
}
