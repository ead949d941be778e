//! Finds out that a program switches stacks inside tracked calls, as coroutines do.
//!
//! A call that is suspended looks like one that was left by an exception, until it returns after all.

use std::collections::BTreeSet;

use perfql_base::{Result, refuse};
use rustc_hash::FxHashMap;

use super::some_of;
use crate::Site;

/// The most calls that are remembered. A program that switches stacks shows it long before.
const MAX_REMEMBERED: usize = 1 << 16;

/// A call's process, its stack pointer, and the low half of its return address. Any thread may resume it.
pub type Place = (i32, u64, u32);

#[derive(Default)]
pub struct Switches {
    /// The site of each call that was left without a return.
    left: FxHashMap<Place, u32>,
    resumed: BTreeSet<u32>,
}

impl Switches {
    #[cold]
    pub fn note_left(&mut self, place: Place, site: u32) {
        if self.left.len() == MAX_REMEMBERED {
            self.left.clear();
        }
        self.left.insert(place, site);
    }

    /// For a return that ends no open call.
    pub fn note_stray_return(&mut self, place: Place) {
        self.resumed.extend(self.left.get(&place));
    }

    /// Fails if a call has been resumed. `argument` is the one that selects the functions.
    pub fn check(&self, sites: &[Site], argument: &str) -> Result<()> {
        let resumed = self.resumed.iter().map(|site| sites[*site as usize].name.as_str());
        if !self.resumed.is_empty() {
            refuse!(
                "the program switches stacks, as coroutines do, inside {}. Its calls then form no tree, and have no \
                 times. Give {argument} only functions that never yield, or use sampling() without during",
                some_of(&resumed.collect::<Vec<_>>())
            );
        }
        Ok(())
    }
}
