//! Keeps the programs of a lockstep on the same CPUs. Each CPU has noise of its own, which cancels only if they share it.
//!
//! A program can see its affinity, and may size a thread pool by it. So the first run is left alone, to learn how many
//! threads the programs have. In later runs a program is pinned only while it has them all, each to a CPU of its own.

use std::collections::BTreeSet;

use nix::unistd::Pid;

use super::family::Family;
use crate::placement::{allowed_cpus, cpus_of, set_cpus};

/// Threads that live for less than a turn may be missed, so a program with fewer turns than this is not known well enough.
const FEWEST_TURNS: usize = 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Plan {
    #[default]
    Learn,
    Pin {
        threads: usize,
    },
    LeaveAlone,
}

#[derive(Clone, Default)]
struct Program {
    turns: usize,
    most_threads: usize,
    pinned: Vec<Pid>,
}

/// For one run of all the programs.
pub struct Pinning {
    plan: Plan,
    allowed: Vec<usize>,
    /// The CPU for each program's first thread, second thread, and so on. Empty until one of them is pinned.
    chosen: Vec<usize>,
    programs: Vec<Program>,
}

impl Pinning {
    pub fn new(plan: Plan, programs: usize) -> Self {
        Self { plan, allowed: allowed_cpus(), chosen: Vec::new(), programs: vec![Program::default(); programs] }
    }

    /// For a program that is stopped, before each of its turns.
    pub fn place(&mut self, seat: usize, family: &Family) {
        let (threads, last_cpus): (Vec<Pid>, Vec<usize>) = family.threads_with_cpus().unzip();
        let program = &mut self.programs[seat];
        program.turns += 1;
        program.most_threads = program.most_threads.max(threads.len());
        let has_own_affinity = |thread: &Pid| cpus_of(*thread).is_some_and(|cpus| cpus != self.allowed);
        let is_unsuitable = match self.plan {
            Plan::Learn => threads.len() > self.allowed.len() || threads.iter().any(has_own_affinity),
            Plan::Pin { threads: usual } => threads.len() > usual,
            Plan::LeaveAlone => false,
        };
        if is_unsuitable {
            self.plan = Plan::LeaveAlone;
        }

        // Setting an affinity fails only for a thread that has just ended.
        let has_all_threads = self.plan == Plan::Pin { threads: threads.len() };
        if has_all_threads && program.pinned != threads {
            if self.chosen.is_empty() {
                // The scheduler has found the least busy ones.
                let mut seen = BTreeSet::new();
                self.chosen = last_cpus.iter().chain(&self.allowed).copied().filter(|cpu| seen.insert(*cpu)).collect();
            }
            for (thread, cpu) in threads.iter().zip(&self.chosen) {
                let _ = set_cpus(*thread, &[*cpu]);
            }
            program.pinned = threads;
        } else if !has_all_threads && !program.pinned.is_empty() {
            for thread in threads {
                let _ = set_cpus(thread, &self.allowed);
            }
            program.pinned.clear();
        }
    }

    /// The plan for the next run.
    pub fn finish(self) -> Plan {
        let (Plan::Learn, Some(first)) = (self.plan, self.programs.first()) else { return self.plan };
        let is_alike = |program: &Program| program.most_threads == first.most_threads && program.turns >= FEWEST_TURNS;
        if self.programs.iter().all(is_alike) { Plan::Pin { threads: first.most_threads } } else { Plan::LeaveAlone }
    }
}
