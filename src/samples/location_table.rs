//! The distinct places in code that samples refer to. A row holds only their numbers.

use super::texts::{TextId, Texts};

pub type LocationId = u32;
pub const NOWHERE: LocationId = 0;

/// A function at a location. There are several where calls were inlined.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub file: TextId,
    pub build_id: TextId,
    pub address: Option<u64>,
    pub symbol: TextId,
    pub source_file: TextId,
    pub line: Option<u32>,
    pub inlined: bool,
    /// Where the function starts, unless it is inlined or has no fixed place.
    pub function_address: Option<u64>,
    /// The source file that defines the function.
    pub function_file: TextId,
}

/// What it says of a stack that it ends at a location.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Role {
    #[default]
    Callee,
    ThreadEntry,
    /// The same, and what lies beyond it on the stack is not its caller.
    StackSwitch,
    /// Its callers are on another stack, which only frame pointers lead to.
    BorrowedStack,
    /// Its binary is missing.
    Unknown,
}

impl Role {
    pub fn is_entry(self) -> bool {
        matches!(self, Self::ThreadEntry | Self::StackSwitch)
    }
}

/// Whether a chain of frame pointers goes on from a location to its caller.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Link {
    #[default]
    ToCaller,
    /// The function keeps no frame pointer here, so the chain skips its caller.
    SkipsCaller,
    Unknown,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: TextId,
    pub dso: TextId,
    pub build_id: TextId,
    /// These three are of the function that was not inlined.
    pub symbol: TextId,
    pub function_address: Option<u64>,
    pub function_file: TextId,
    /// Its frames, innermost first, are `first_frame..=last_frame`.
    pub first_frame: u32,
    pub last_frame: u32,
}

/// What checking a stack needs of each frame. It is kept apart from the rest, so that it stays in the CPU's caches.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Marks {
    pub role: Role,
    pub link: Link,
    pub is_code: bool,
}

impl Location {
    pub fn frame_count(&self) -> usize {
        (self.last_frame - self.first_frame) as usize + 1
    }
}

/// The part of a frame that debug information gives.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Source {
    pub symbol: TextId,
    pub function_file: TextId,
    pub source_file: TextId,
    pub line: Option<u32>,
}

pub struct LocationTable {
    pub texts: Texts,
    pub list: Vec<Location>,
    pub frames: Vec<Frame>,
    /// For each location, one that differs from it only in its frames. Most of a function's have the same.
    pub first_of_functions: Vec<LocationId>,
    marks: Vec<Marks>,
}

impl Default for LocationTable {
    fn default() -> Self {
        Self {
            texts: Texts::default(),
            list: vec![Location::default()],
            frames: vec![Frame::default()],
            first_of_functions: vec![NOWHERE],
            marks: vec![Marks::default()],
        }
    }
}

impl LocationTable {
    /// `sources` are innermost first. Of the last, which is the location's own function, only the line is used.
    pub fn add(&mut self, location: Location, address: Option<u64>, sources: &[Source]) -> LocationId {
        let Location { file, build_id, symbol, function_address, function_file, .. } = location;
        let (own, inlined) =
            sources.split_last().map_or((Source::default(), sources), |(own, inlined)| (*own, inlined));
        let (source_file, line) = (own.source_file, own.line);
        let outer = Frame {
            file,
            build_id,
            address,
            symbol,
            source_file,
            line,
            inlined: false,
            function_address,
            function_file,
        };
        let first_frame = self.frames.len() as u32;
        for &Source { symbol, function_file, source_file, line } in inlined {
            self.frames.push(Frame {
                symbol,
                function_file,
                source_file,
                line,
                inlined: true,
                function_address: None,
                ..outer
            });
        }
        self.frames.push(outer);
        self.list.push(Location { first_frame, last_frame: self.frames.len() as u32 - 1, ..location });
        self.marks.push(Marks::default());
        self.first_of_functions.push(self.list.len() as LocationId - 1);
        self.list.len() as LocationId - 1
    }

    pub fn mark(&mut self, id: LocationId, marks: Marks) {
        self.marks[id as usize] = marks;
    }

    #[inline]
    pub fn marks(&self, id: LocationId) -> Marks {
        self.marks[id as usize]
    }
}

impl std::ops::Index<LocationId> for LocationTable {
    type Output = Location;

    #[inline]
    fn index(&self, id: LocationId) -> &Location {
        &self.list[id as usize]
    }
}
