//! The distinct functions of some stacks, and which of them are one function in several builds.

use std::borrow::Cow;
use std::ops::Index;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StructArray};
use arrow::datatypes::UInt64Type;
use rustc_hash::{FxHashMap, FxHashSet};

use super::FunctionId;
use crate::columns::Columns;

/// A number that [`Functions::text`] turns back into text.
pub type TextId = u32;

/// One function of one build. The rows may leave any part unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub symbol: Option<TextId>,
    /// The binary's base name, or with [`super::Detail::paths`] its path.
    pub file: Option<TextId>,
    pub build_id: Option<TextId>,
    pub source_file: Option<TextId>,
    /// Where it starts, if that is what tells it from others of its name.
    pub address: Option<u64>,
    pub line: Option<u32>,
    /// Only with [`super::Detail::lines`].
    pub is_inlined: bool,
}

/// Which functions of one name count as one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Matching {
    /// Those in builds of one binary.
    SameBinary,
    AnyBinary,
}

#[derive(Debug, Default)]
pub struct Functions {
    list: Vec<Function>,
    /// For each function, the lowest address at which it was seen to start.
    starts: Vec<Option<u64>>,
    ids: FxHashMap<Function, FunctionId>,
    texts: Vec<Arc<str>>,
    text_ids: FxHashMap<Arc<str>, TextId>,
}

impl Index<FunctionId> for Functions {
    type Output = Function;

    fn index(&self, id: FunctionId) -> &Function {
        &self.list[id as usize]
    }
}

impl Functions {
    pub fn text_id(&mut self, text: Option<&str>) -> Option<TextId> {
        let text = text?;
        if let Some(&id) = self.text_ids.get(text) {
            return Some(id);
        }
        let (text, id) = (Arc::<str>::from(text), self.texts.len() as TextId);
        self.texts.push(Arc::clone(&text));
        self.text_ids.insert(text, id);
        Some(id)
    }

    pub fn text(&self, id: Option<TextId>) -> Option<&str> {
        Some(&self.texts[id? as usize])
    }

    pub fn id(&mut self, function: Function) -> FunctionId {
        *self.ids.entry(function).or_insert_with(|| {
            self.list.push(function);
            self.starts.push(None);
            self.list.len() as FunctionId - 1
        })
    }

    /// A function of which only the name is known.
    pub fn named(&mut self, name: &str) -> FunctionId {
        let symbol = self.text_id(Some(name));
        self.id(Function { symbol, ..Function::default() })
    }

    pub(super) fn note_start(&mut self, id: FunctionId, start: Option<u64>) {
        let known = &mut self.starts[id as usize];
        *known = known.iter().copied().chain(start).min();
    }

    pub fn start(&self, id: FunctionId) -> Option<u64> {
        self.starts[id as usize]
    }

    pub fn symbol(&self, id: FunctionId) -> Option<&str> {
        self.text(self[id].symbol)
    }

    pub fn file(&self, id: FunctionId) -> Option<&str> {
        self.text(self[id].file)
    }

    pub fn source_file(&self, id: FunctionId) -> Option<&str> {
        self.text(self[id].source_file)
    }

    pub fn ids(&self) -> std::ops::Range<FunctionId> {
        0..self.list.len() as FunctionId
    }

    /// An order that does not depend on which function was met first.
    pub fn sort_key(&self, id: FunctionId) -> impl Ord {
        (self.symbol(id), self.file(id), self.start(id), self.source_file(id), self.text(self[id].build_id))
    }

    /// For each function, the one that stands for it and for its copies in other builds.
    ///
    /// Functions match by name. Where one build has two of a name, nothing says which is which in the others, and they
    /// all stay apart.
    pub fn matched(&self, matching: Matching) -> Vec<FunctionId> {
        let names_without_binary: FxHashSet<_> = self
            .list
            .iter()
            .filter(|function| function.file.is_none())
            .filter_map(|function| function.symbol)
            .collect();
        let mut groups = FxHashMap::<_, Vec<FunctionId>>::default();
        for (id, function) in (0..).zip(&self.list) {
            let ignores_binary = function
                .symbol
                .is_some_and(|symbol| matching == Matching::AnyBinary || names_without_binary.contains(&symbol));
            // An address is no name: in another build it is another function.
            let is_address = self.symbol(id).and_then(perfql_udf::stacks::address_in_name).is_some();
            let file = if ignores_binary { None } else { function.file };
            let build_id = if is_address { function.build_id } else { None };
            groups.entry((function.symbol, file, build_id)).or_default().push(id);
        }
        let mut matches: Vec<FunctionId> = self.ids().collect();
        for group in groups.values().filter(|group| group.len() > 1) {
            let builds: FxHashSet<_> = group.iter().map(|&id| (self[id].file, self[id].build_id)).collect();
            let first = group.iter().copied().min_by_key(|&id| self.sort_key(id));
            if let Some(first) = first
                && builds.len() == group.len()
            {
                group.iter().for_each(|&id| matches[id as usize] = first);
            }
        }
        matches
    }

    /// A struct column of these functions, which [`Self::import`] reads.
    pub fn export(&self, ids: &[FunctionId]) -> ArrayRef {
        Columns::of(ids)
            .column("symbol", |&id| self.symbol(id))
            .column("file", |&id| self.file(id))
            .column("build_id", |&id| self.text(self[id].build_id))
            .column("source_file", |&id| self.source_file(id))
            .column("address", |&id| self[id].address)
            .column("start", |&id| self.start(id))
            .into_struct()
    }

    /// Gives numbers of this table to the functions that another one exported.
    pub fn import(&mut self, exported: &StructArray) -> Vec<FunctionId> {
        let mut texts = [0, 1, 2, 3].map(|field| exported.column(field).as_string::<i32>().iter());
        let [addresses, starts] = [4, 5].map(|field| exported.column(field).as_primitive::<UInt64Type>());
        let mut ids = Vec::new();
        for (address, start) in addresses.iter().zip(starts) {
            let [symbol, file, build_id, source_file] =
                texts.each_mut().map(|field| self.text_id(field.next().flatten()));
            let id = self.id(Function { symbol, file, build_id, source_file, address, ..Function::default() });
            self.note_start(id, start);
            ids.push(id);
        }
        ids
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        (self.texts.len() + self.list.len()) * 128
    }
}

/// The name that `perf report` shows for a file: its base name, or `[name]` for a kernel module.
pub fn dso_name(file: &str) -> Cow<'_, str> {
    if file.starts_with('[') {
        return file.into();
    }
    let base = file.rsplit('/').next().unwrap_or(file);
    match base.rsplit_once(".ko") {
        Some((module, "" | ".gz" | ".xz" | ".zst")) => format!("[{}]", module.replace('-', "_")).into(),
        _ => base.into(),
    }
}
