//! pprof's profile.proto, with one sample type for each event. The numbers are those of its fields.

use rustc_hash::FxHashMap;

use super::Stacks;
use crate::Result;
use crate::text::printable;
use crate::units::Unit;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn number(self, field: u64, value: impl Into<u64>) -> Self {
        self.varint(field << 3).varint(value.into())
    }

    fn bytes(self, field: u64, bytes: &[u8]) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(bytes.len() as u64);
        message.0.extend(bytes);
        message
    }

    fn nested(self, field: u64, build: impl FnOnce(Self) -> Self) -> Self {
        self.bytes(field, &build(Self::default()).0)
    }

    fn packed(self, field: u64, values: impl Iterator<Item = u64>) -> Self {
        self.nested(field, |list| values.fold(list, Self::varint))
    }
}

/// Numbers things from 1, as ids must be.
struct Ids<T> {
    by_key: FxHashMap<T, u64>,
    keys: Vec<T>,
}

impl<T: Copy + Eq + std::hash::Hash> Ids<T> {
    fn new() -> Self {
        Self { by_key: FxHashMap::default(), keys: Vec::new() }
    }

    fn of(&mut self, key: T) -> u64 {
        *self.by_key.entry(key).or_insert_with(|| {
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
    texts.of("");
    // Unless it is told, pprof shows the last type.
    let mut profile = Message::default().number(14, texts.of(&measures[0].0) - 1);
    for (name, unit) in &measures {
        let unit = match unit {
            Unit::Nanoseconds => "nanoseconds",
            Unit::Bytes => "bytes",
            _ => "count",
        };
        profile = profile.nested(1, |kind| kind.number(1, texts.of(name) - 1).number(2, texts.of(unit) - 1));
    }
    let (mut locations, mut functions, mut mappings) = (Ids::new(), Ids::new(), Ids::new());
    for (position, event) in stacks.events.iter().enumerate() {
        for node in event.leaves() {
            let values = (0..measures.len()).map(|other| if other == position { node.cost.own as u64 } else { 0 });
            let path = event.tree.stack(node).map(|frame| locations.of(frame));
            profile = profile.nested(2, |sample| sample.packed(1, path).packed(2, values));
        }
    }
    for (id, frame) in locations.all() {
        let [name, file, source_file] = [Some(&*labels[frame as usize]), frames.file(frame), frames.source_file(frame)]
            .map(|text| texts.of(text.unwrap_or_default()) - 1);
        let (mapping, function) = (mappings.of(file), functions.of((name, source_file)));
        let place = |place: Message| place.number(1, function).number(2, frames[frame].line.unwrap_or(0));
        profile = profile.nested(4, |location| location.number(1, id).number(2, mapping).nested(4, place));
    }
    // Each says that it has its functions, files, lines and inlined calls, so that pprof looks for no binary.
    for (id, file) in mappings.all() {
        let is_symbolized = |mapping: Message| (7..=10).fold(mapping, |mapping, field| mapping.number(field, true));
        profile = profile.nested(3, |mapping| is_symbolized(mapping.number(1, id).number(5, file)));
    }
    for (id, (name, source_file)) in functions.all() {
        profile = profile.nested(5, |function| function.number(1, id).number(2, name).number(4, source_file));
    }
    Ok(texts.all().fold(profile, |profile, (_, text)| profile.bytes(6, printable(text).as_bytes())).0)
}
