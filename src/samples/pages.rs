//! The cache from a run-time address to its location. Every frame of every sample goes through it, so it is kept small
//! enough for the CPU's own caches: a page of a process leads to a page of an image, which lists ranges of its bytes.

use std::ops::RangeInclusive;

use perfql_perfdata::{Extent, ImageId, Mapping, SpaceId};
use rustc_hash::FxHashMap;

use super::locations::LocationId;

const PAGE_BYTES: u64 = 4096;
const GRANULE_BYTES: u64 = 16;
/// Short-lived processes each bring new pages, so those are forgotten at this number.
const MAX_PROCESS_PAGES: usize = 1 << 17;

/// An address to look up. Return addresses are kept apart, and are given less 1.
#[derive(Clone, Copy)]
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
        while self.spans.get(position).is_some_and(|span| span.last < offset) {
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

#[derive(Default)]
pub struct Pages {
    /// Each with the position of its image's page in `list`, if anything is mapped there.
    of_processes: FxHashMap<(u64, SpaceId), Extent<Option<u32>>>,
    of_images: FxHashMap<(ImageId, u64, bool), u32>,
    list: Vec<Page>,
}

impl Pages {
    /// `None` if it has yet to be worked out, and `Some(None)` if nothing is mapped there.
    #[inline]
    pub fn get(&self, key: Key, moment: u64) -> Option<Option<LocationId>> {
        let page = self.of_processes.get(&key.page()).filter(|page| page.covers(moment, key.address))?;
        let Some(page) = page.value else { return Some(None) };
        let page = &self.list[page as usize];
        let span = page.spans.get(page.position(key.offset()))?;
        (span.first <= key.offset()).then_some(Some(span.location))
    }

    /// Notes what is mapped at a key. `in_image` gives an address's place in the image, the same in every process.
    pub fn map(&mut self, key: Key, found: &Extent<Option<Mapping>>, in_image: impl Fn(&Mapping, u64) -> u64) {
        let page = found.value.as_ref().map(|mapping| {
            let start = in_image(mapping, key.address).wrapping_sub(key.offset().into());
            *self.of_images.entry((mapping.image, start, key.is_return)).or_insert_with(|| {
                self.list.push(Page::default());
                self.list.len() as u32 - 1
            })
        });
        if self.of_processes.len() >= MAX_PROCESS_PAGES {
            self.forget_processes();
        }
        self.of_processes.insert(key.page(), found.with(page));
    }

    /// Gives a location to a key that was just mapped, and to `around` it: distances from the key, in bytes.
    pub fn insert(&mut self, key: Key, around: RangeInclusive<i64>, location: LocationId) {
        let Some(page) = self.of_processes.get(&key.page()).and_then(|page| page.value) else { return };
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
    }

    pub fn forget_locations(&mut self, image: ImageId, is_stale: impl Fn(LocationId) -> bool) {
        for (_, &page) in self.of_images.iter().filter(|(key, _)| key.0 == image) {
            let page = &mut self.list[page as usize];
            for span in std::mem::take(page).spans.into_iter().filter(|span| !is_stale(span.location)) {
                page.insert(page.spans.len(), span);
            }
        }
    }
}
