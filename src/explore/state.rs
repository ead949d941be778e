//! One path's registers, memory and history. It is cloned at every fork, so the large parts are shared.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::lift::Flags;
use crate::solver::Model;
use crate::term::Term;

/// One byte of a term, counted from its lowest.
pub type Byte = (Term, u8);

const LINE: u64 = 64;

#[derive(Clone, Default)]
pub struct Memory(FxHashMap<u64, Rc<[Option<Byte>; LINE as usize]>>);

impl Memory {
    pub fn get(&self, address: u64) -> Option<Byte> {
        self.0.get(&(address / LINE))?[(address % LINE) as usize]
    }

    pub fn set(&mut self, address: u64, value: Term, size: u64) {
        for index in 0..size {
            let at = address.wrapping_add(index);
            let line = self.0.entry(at / LINE).or_insert_with(|| Rc::new([None; LINE as usize]));
            Rc::make_mut(line)[(at % LINE) as usize] = Some((value, index as u8));
        }
    }

    pub fn keep_only(&mut self, range: std::ops::Range<u64>) {
        self.0.retain(|line, _| (range.start / LINE..=range.end / LINE).contains(line));
        if let Some(line) = self.0.get_mut(&(range.end / LINE)) {
            Rc::make_mut(line)[(range.end % LINE) as usize..].fill(None);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Event {
    Instruction(u64),
    Access {
        address: u64,
        written: bool,
        value: Term,
    },
    /// A load from a constant table, whose index the rest of the path may still change.
    TableAccess {
        address: Term,
        value: Term,
    },
    /// Memory that the path takes as an input.
    Cell {
        address: u64,
        value: Term,
    },
    /// The way that a conditional move went.
    Selected(bool),
}

/// The events of all paths, as a tree: each links to the one before it.
#[derive(Default)]
pub struct History(Vec<(Option<u32>, Event)>);

impl History {
    pub fn add(&mut self, last: &mut Option<u32>, event: Event) {
        self.0.push((*last, event));
        *last = Some(self.0.len() as u32 - 1);
    }

    pub fn up_to(&self, last: Option<u32>) -> Vec<Event> {
        let chain = std::iter::successors(last, |at| self.0[*at as usize].0);
        let mut events: Vec<Event> = chain.map(|at| self.0[at as usize].1).collect();
        events.reverse();
        events
    }
}

#[derive(Clone)]
pub struct State {
    pub pc: u64,
    /// In the order of their encoding: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 and on.
    pub registers: [Term; 16],
    /// The low and high halves of ymm0 to ymm15.
    pub vectors: [[Term; 2]; 16],
    pub flags: Flags,
    pub memory: Memory,

    /// What must hold for the code to come this way.
    pub facts: Vec<Term>,
    /// Inputs under which the facts hold.
    pub model: Model,
    /// Terms to which the facts leave one value.
    pub fixed: FxHashMap<Term, u64>,

    /// Which of set-up, target and teardown is running.
    pub stage: usize,
    /// Whether instructions belong to the target, or to its region where it is one.
    pub recording: bool,
    /// The argument registers as the target found them.
    pub arguments: [Term; 6],
    /// A bit for each register that the target has yet to write.
    pub unwritten: u16,
    pub return_addresses: Vec<u64>,
    /// Set while the instruction at `pc` is run again, after a fork or by `rep`.
    pub repeating: bool,
    /// The bytes that the library function at `pc` has been through.
    pub scanned: u64,
    pub last_event: Option<u32>,

    pub steps: u32,
    pub forks_at: FxHashMap<u64, u32>,
    pub pointers: u64,
    pub cells: u32,
    /// The lowest address on the stack that other code may know.
    pub escaped: u64,
    /// Whether unmodelled code may have written to any memory that it can reach.
    pub clobbered: bool,
    /// The first thing that made the path incomplete.
    pub reason: Option<Rc<str>>,
}
