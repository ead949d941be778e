//! Moves the code of each program to new physical pages, in every run.
//!
//! Where code lies in physical memory changes its speed by a few percent. The page cache keeps a file in one place, so
//! a build would be as lucky or unlucky in all its runs, and that would pass for a difference between builds.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use super::family::Family;
use crate::maps::{Mapping, asks_for_huge_pages, mappings};
use crate::page_map::{OF_A_FILE, PRESENT, PageMap};
use crate::ring::page_size;

/// A process reaches most of its code early. So it is visited after 1, 2, 4 and 8 turns, and from then on this often.
const TURNS_BETWEEN_VISITS: u32 = 16;
const SMALLEST_HUGE_PAGE: u64 = 2 << 20;

/// Files, by device and inode.
pub type Files = BTreeSet<([u32; 2], u64)>;

/// For one run of all the programs.
pub struct CodePages<'a> {
    /// The binaries that all the programs load, in this run or an earlier one. Their luck is the same for all, so they
    /// stay in place.
    common: &'a mut Files,
    /// For each program.
    loaded: Vec<Files>,
    turns: BTreeMap<Pid, u32>,
}

impl<'a> CodePages<'a> {
    pub fn new(common: &'a mut Files, programs: usize) -> Self {
        Self { common, loaded: vec![Files::new(); programs], turns: BTreeMap::new() }
    }

    /// For a program that is stopped, between two of its turns.
    pub fn renew(&mut self, seat: usize, family: &Family) {
        for process in family.processes() {
            let turns = self.turns.entry(process).or_default();
            *turns += 1;
            if turns.is_power_of_two() || turns.is_multiple_of(TURNS_BETWEEN_VISITS) {
                // It fails for a process that has just ended, or has gained privileges.
                let _ = self.visit(seat, process);
            }
        }
    }

    fn visit(&mut self, seat: usize, process: Pid) -> io::Result<()> {
        let file_of = |mapping: &Mapping| (mapping.device, mapping.inode);
        let mut constant = mappings(process)?;
        constant.retain(|mapping| mapping.inode != 0 && mapping.readable && !mapping.writable && !mapping.shared);
        let binaries: Files = constant.iter().filter(|mapping| mapping.executable).map(file_of).collect();
        self.loaded[seat].extend(&binaries);
        self.common.extend(binaries.iter().filter(|file| self.loaded.iter().all(|loaded| loaded.contains(file))));

        let page_map = PageMap::of(process)?;
        let memory = File::options().read(true).write(true).open(format!("/proc/{process}/mem"))?;
        let is_own = |file| binaries.contains(&file) && !self.common.contains(&file);
        for mapping in constant.iter().filter(|mapping| is_own(file_of(mapping))) {
            let cached = pages_in_cache(&page_map, mapping)?;
            let may_be_huge = mapping.range.end - mapping.range.start >= SMALLEST_HUGE_PAGE;
            if cached.is_empty() || (may_be_huge && asks_for_huge_pages(process, mapping)?) {
                continue;
            }
            cached.into_iter().try_for_each(|page| copy_page(&memory, page))?;
        }
        Ok(())
    }
}

/// Only those that the process has touched, so that its page faults and its resident size stay as they are.
fn pages_in_cache(page_map: &PageMap, mapping: &Mapping) -> io::Result<Vec<u64>> {
    let pages = mapping.range.clone().step_by(page_size()).zip(page_map.entries(&mapping.range)?);
    Ok(pages.filter(|(_, entry)| entry & (PRESENT | OF_A_FILE) == PRESENT | OF_A_FILE).map(|(page, _)| page).collect())
}

/// The kernel answers a write to a private mapping with a private copy of the page. The file stays as it is.
fn copy_page(memory: &File, page: u64) -> io::Result<()> {
    let mut byte = [0];
    memory.read_exact_at(&mut byte, page)?;
    memory.write_all_at(&byte, page)
}
