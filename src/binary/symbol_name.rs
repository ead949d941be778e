//! A symbol's name. A large binary has hundreds of thousands, of which few are read, so each stays where the file has it.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::Bytes;

#[derive(Clone)]
pub struct SymbolName {
    bytes: Bytes,
    start: u32,
    length: u32,
}

impl SymbolName {
    /// The name in a part of a file.
    pub(crate) fn within(file: &Bytes, range: Range<usize>) -> Self {
        let name = &(**file).as_ref()[range.clone()];
        match (range.start.try_into(), name.len().try_into()) {
            (Ok(start), Ok(length)) if name.is_ascii() => Self { bytes: Arc::clone(file), start, length },
            _ => String::from_utf8_lossy(name).into_owned().into(),
        }
    }

    /// Only a mapped file that has changed gives bytes that are no text.
    #[inline]
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).unwrap_or_default()
    }

    /// It is quicker than `str::as_bytes`, which would first check them.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &(*self.bytes).as_ref()[self.start as usize..][..self.length as usize]
    }
}

impl Deref for SymbolName {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl From<String> for SymbolName {
    fn from(name: String) -> Self {
        Self { start: 0, length: name.len() as u32, bytes: Arc::new(name) }
    }
}

impl PartialEq for SymbolName {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for SymbolName {}

impl PartialEq<&str> for SymbolName {
    #[inline]
    fn eq(&self, other: &&str) -> bool {
        self.length as usize == other.len() && self.as_bytes() == other.as_bytes()
    }
}

impl fmt::Display for SymbolName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(formatter)
    }
}

impl fmt::Debug for SymbolName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, formatter)
    }
}
