//! Each distinct string once, so that a row holds a number and a text column is one gather.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray, StringViewBuilder, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::error::ArrowError;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TextId(u32);

impl TextId {
    pub const NULL: Self = Self(0);

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }
}

pub struct Texts {
    ids: FxHashMap<Arc<str>, TextId>,
    /// By id.
    list: Vec<Arc<str>>,
    builder: StringViewBuilder,
    /// All the strings, unless some were added since it was made.
    table: Option<StringViewArray>,
}

impl Default for Texts {
    fn default() -> Self {
        let mut builder = StringViewBuilder::new().with_fixed_block_size(64 << 10);
        builder.append_value("");
        Self { ids: FxHashMap::default(), list: vec!["".into()], builder, table: None }
    }
}

impl Texts {
    pub fn id(&mut self, text: &str) -> TextId {
        if let Some(&id) = self.ids.get(text) {
            return id;
        }
        let (id, shared) = (TextId(self.list.len() as u32), Arc::<str>::from(text));
        self.ids.insert(Arc::clone(&shared), id);
        self.list.push(shared);
        self.builder.append_value(text);
        self.table = None;
        id
    }

    /// Empty for NULL.
    pub fn text(&self, id: TextId) -> &str {
        &self.list[id.0 as usize]
    }

    pub fn optional_id(&mut self, text: Option<impl AsRef<str>>) -> TextId {
        text.map_or(TextId::NULL, |text| self.id(text.as_ref()))
    }

    /// A Utf8View column whose rows share the strings' bytes.
    pub fn column(&mut self, ids: impl Iterator<Item = TextId>) -> Result<ArrayRef, ArrowError> {
        let indices: Vec<u32> = ids.map(|id| id.0).collect();
        let has_null = indices.contains(&TextId::NULL.0);
        let nulls =
            has_null.then(|| NullBuffer::new(BooleanBuffer::collect_bool(indices.len(), |row| indices[row] != 0)));
        let table = self.table.get_or_insert_with(|| self.builder.finish_cloned());
        arrow::compute::take(table, &UInt32Array::new(indices.into(), nulls), None)
    }
}
