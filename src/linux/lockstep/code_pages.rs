//! Moves the code of each program to new physical pages, in every run.
//!
//! Where code lies in physical memory changes its speed by a few percent. The page cache keeps a file in one place, so
//! a build would be as lucky or unlucky in all its runs, and that would pass for a difference between builds.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use super::family::{Family, Offspring};
use crate::maps::{Mapping, asks_for_huge_pages, mappings};
use crate::page_map::{OF_A_FILE, PRESENT, PageMap};
use crate::ring::page_size;

/// A process reaches most of its code early. So it is visited after 1, 2, 4 and 8 turns, and from then on this often.
const TURNS_BETWEEN_VISITS: u32 = 16;
const SMALLEST_HUGE_PAGE: u64 = 2 << 20;

/// Files, by device and inode.
type Files = BTreeSet<([u32; 2], u64)>;

struct Process {
    turns: u32,
    offspring: Offspring,
    /// At the last visit.
    binaries: Files,
}

/// For all the runs of some programs. The first run moves nothing, and shows which binaries must stay in place.
#[derive(Default)]
pub struct CodePages {
    runs: usize,
    /// Those that all the programs load have the same luck for all. Those of a process that starts children would slow
    /// it down, since `fork` copies the page tables of a mapping once that has private pages.
    staying: Files,
    /// For each program of this run.
    loaded: Vec<Files>,
    processes: BTreeMap<Pid, Process>,
}

impl CodePages {
    pub fn start_run(&mut self, programs: usize) {
        self.runs += 1;
        self.loaded = vec![Files::new(); programs];
        self.processes.clear();
    }

    /// For a program that is stopped, between two of its turns.
    pub fn renew(&mut self, seat: usize, family: &Family) {
        for (pid, offspring) in family.processes() {
            let before = self.processes.remove(&pid);
            let has_forked = before.as_ref().is_some_and(|before| before.offspring != offspring);
            let (turns, mut binaries) = before.map_or((1, Files::new()), |before| (before.turns + 1, before.binaries));
            if has_forked {
                self.staying.extend(&binaries);
            }
            if has_forked || turns.is_power_of_two() || turns.is_multiple_of(TURNS_BETWEEN_VISITS) {
                binaries = self.visit(seat, pid);
            }
            self.processes.insert(pid, Process { turns, offspring, binaries });
        }
    }

    /// Gives the binaries that the process has loaded.
    fn visit(&mut self, seat: usize, process: Pid) -> Files {
        let file_of = |mapping: &Mapping| (mapping.device, mapping.inode);
        // Reading and writing fail for a process that has just ended, or has gained privileges.
        let mut constant = mappings(process).unwrap_or_default();
        constant.retain(|mapping| mapping.inode != 0 && mapping.readable && !mapping.writable && !mapping.shared);
        let binaries: Files = constant.iter().filter(|mapping| mapping.executable).map(file_of).collect();
        self.loaded[seat].extend(&binaries);
        self.staying.extend(binaries.iter().filter(|file| self.loaded.iter().all(|loaded| loaded.contains(file))));

        constant.retain(|mapping| binaries.contains(&file_of(mapping)) && !self.staying.contains(&file_of(mapping)));
        if self.runs > 1 && !constant.is_empty() {
            let _ = move_pages(process, &constant);
        }
        binaries
    }
}

fn move_pages(process: Pid, mappings: &[Mapping]) -> io::Result<()> {
    let page_map = PageMap::of(process)?;
    let memory = File::options().read(true).write(true).open(format!("/proc/{process}/mem"))?;
    for mapping in mappings {
        let cached = pages_in_cache(&page_map, mapping)?;
        let may_be_huge = mapping.range.end - mapping.range.start >= SMALLEST_HUGE_PAGE;
        if cached.is_empty() || (may_be_huge && asks_for_huge_pages(process, mapping)?) {
            continue;
        }
        cached.into_iter().try_for_each(|page| copy_page(&memory, page))?;
    }
    Ok(())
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
