//! The cache from a run-time address to its location. Every sample goes through it, so it is kept small
//! enough for the CPU's own caches: a page of a process leads to a page of a build, which lists ranges of its bytes.

use std::ops::RangeInclusive;

use perfql_perfdata::{Extent, SpaceId};
use rustc_hash::FxHashMap;

use super::location_table::{LocationId, NOWHERE};

const PAGE_BYTES: u64 = 4096;
const GRANULE_BYTES: u64 = 16;
const RECENT_PAGES: usize = 1 << 9;
/// Short-lived processes each bring new pages, so those are forgotten at this number.
const MAX_PROCESS_PAGES: usize = 1 << 17;

/// An address to look up. Return addresses are kept apart, and are given less 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub space: SpaceId,
    pub address: u64,
    pub is_return: bool,
}

impl Key {
    #[inline]
    fn page(self) -> (u64, SpaceId) {
        ((self.address & !(PAGE_BYTES - 1)) | u64::from(self.is_return), self.space)
    }

    #[inline]
    fn recent_position(self) -> usize {
        ((self.address / PAGE_BYTES) as usize + usize::from(self.is_return) * (RECENT_PAGES / 2)) % RECENT_PAGES
    }

    #[inline]
    fn offset(self) -> u16 {
        (self.address % PAGE_BYTES) as u16
    }
}

/// Bytes of a page, from `first` to `last`, that share a location.
#[derive(Clone, Copy)]
struct Span {
    first: u16,
    last: u16,
    location: LocationId,
}

struct Page {
    spans: Vec<Span>,
    /// For each granule, how many spans end before it. It spares a search, whose steps would each wait for memory.
    skipped: [u16; (PAGE_BYTES / GRANULE_BYTES) as usize],
}

impl Page {
    /// The position of the first span that does not end before `offset`.
    #[inline]
    fn position(&self, offset: u16) -> usize {
        let mut position = usize::from(self.skipped[usize::from(offset / GRANULE_BYTES as u16)]);
        let ends_before = |position| self.spans.get(position).is_some_and(|span: &Span| span.last < offset);
        // Most granules have no more spans than this, and a branch on each would be mispredicted.
        for _ in 0..3 {
            position += usize::from(ends_before(position));
        }
        while ends_before(position) {
            position += 1;
        }
        position
    }

    fn insert(&mut self, position: usize, span: Span) {
        self.spans.insert(position, span);
        self.skipped[usize::from(span.last / GRANULE_BYTES as u16) + 1..].iter_mut().for_each(|count| *count += 1);
    }
}

impl Default for Page {
    fn default() -> Self {
        Self { spans: Vec::new(), skipped: [0; _] }
    }
}

/// What is mapped at an address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum View {
    Unmapped,
    /// Its names change with time, so they are not kept here.
    Generated,
    /// A position in a mapping of a build. Mappings that have the same `layout` share their locations.
    Code {
        build: usize,
        layout: [u64; 3],
        position: u64,
    },
}

pub enum Lookup {
    /// With the moments at which that holds.
    Found(LocationId, RangeInclusive<u64>),
    Generated,
    /// It has yet to be worked out.
    Unknown,
}

#[derive(Clone, Copy)]
enum Target {
    Unmapped,
    Generated,
    /// A position in `Pages::list`.
    Page(u32),
}

/// A page of a process, and what is mapped there.
type Entry = ((u64, SpaceId), Extent<Target>);

pub struct Pages {
    /// Some of `of_processes`, each in the only place that it can have.
    recent: Box<[Option<Entry>; RECENT_PAGES]>,
    of_processes: FxHashMap<(u64, SpaceId), Extent<Target>>,
    /// By the view of each page's first byte, and whether it is for return addresses.
    of_builds: FxHashMap<(View, bool), u32>,
    list: Vec<Page>,
}

impl Default for Pages {
    fn default() -> Self {
        let (of_processes, of_builds, list) = Default::default();
        Self { recent: Box::new([None; _]), of_processes, of_builds, list }
    }
}

impl Pages {
    #[inline(always)]
    pub fn get(&mut self, key: Key, moment: u64) -> Lookup {
        let recent = &mut self.recent[key.recent_position()];
        if recent.as_ref().is_none_or(|(page, _)| *page != key.page()) {
            *recent = self.of_processes.get(&key.page()).map(|known| (key.page(), *known));
        }
        let Some((_, known)) = recent.as_ref().filter(|(_, known)| known.covers(moment, key.address)) else {
            return Lookup::Unknown;
        };
        let page = match known.value {
            Target::Unmapped => return Lookup::Found(NOWHERE, known.moments()),
            Target::Generated => return Lookup::Generated,
            Target::Page(page) => &self.list[page as usize],
        };
        match page.spans.get(page.position(key.offset())) {
            Some(span) if span.first <= key.offset() => Lookup::Found(span.location, known.moments()),
            _ => Lookup::Unknown,
        }
    }

    /// Notes what is mapped at a key.
    pub fn map(&mut self, key: Key, view: Extent<View>) {
        let target = match view.value {
            View::Unmapped => Target::Unmapped,
            View::Generated => Target::Generated,
            View::Code { build, layout, position } => {
                let start = View::Code { build, layout, position: position.wrapping_sub(key.offset().into()) };
                Target::Page(*self.of_builds.entry((start, key.is_return)).or_insert_with(|| {
                    self.list.push(Page::default());
                    self.list.len() as u32 - 1
                }))
            }
        };
        if self.of_processes.len() >= MAX_PROCESS_PAGES {
            self.forget_processes();
        }
        self.of_processes.insert(key.page(), view.with(target));
        self.recent[key.recent_position()] = None;
    }

    /// Gives a location to a key that was just mapped, and to `around` it: distances from the key, in bytes.
    pub fn insert(&mut self, key: Key, around: RangeInclusive<i64>, location: LocationId) {
        let Some(Target::Page(page)) = self.of_processes.get(&key.page()).map(|known| known.value) else { return };
        let page = &mut self.list[page as usize];
        let (position, spans) = (page.position(key.offset()), &page.spans);
        let lowest = spans[..position].last().map_or(0, |span| span.last + 1);
        let highest = spans.get(position).map_or(PAGE_BYTES as u16, |span| span.first) - 1;
        let [first, last] = [around.start(), around.end()]
            .map(|distance| distance.saturating_add(key.offset().into()).clamp(lowest.into(), highest.into()) as u16);
        page.insert(position, Span { first, last, location });
    }

    pub fn forget_processes(&mut self) {
        self.of_processes.clear();
        self.recent.fill(None);
    }
}
