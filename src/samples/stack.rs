//! A sample's stack: from its call chain or from its copy of the stack, and whether that is all of it.

use perfql_perfdata::{CodeAddress, Details, Mode, Step, Unwinder, Words};

use super::location_table::{Link, LocationId, Role};
use super::locations::{Locations, Site};

/// How much of a stack was found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Completeness {
    Whole,
    /// It reaches the start of its thread, but a function without a frame pointer hides its caller.
    SkipsCaller,
    /// The chain that the kernel or the CPU recorded ends early.
    BrokenChain,
    CopyTooShort,
    /// Unwinding met code that has neither unwind tables nor frame pointers.
    NoUnwindRule,
    /// It ends where Go left a goroutine's stack, and the sample has no chain to lead back.
    EndsAtBorrowedStack,
    /// It is whole but for the function that made Go leave a goroutine's stack.
    SkipsBorrower,
}

/// Appends the frames of one sample to those of a batch.
pub struct StackBuilder<'a> {
    pub site: &'a Site<'a>,
    pub locations: &'a mut Locations,
    pub stacks: &'a mut Vec<LocationId>,
}

/// Where a sample's thread was last in user space.
#[derive(Clone, Copy)]
struct UserLeaf {
    address: u64,
    location: LocationId,
    /// Of its frame in `stacks`.
    position: usize,
}

impl StackBuilder<'_> {
    /// `leaf` is the sample's own address, in `mode`, and its location. `None` where it cannot be told what is missing.
    #[inline(never)]
    pub fn push(&mut self, mode: Mode, leaf: Option<(u64, LocationId)>, details: &Details) -> Option<Completeness> {
        let start = self.stacks.len();
        if let Some((_, location)) = leaf {
            self.stacks.push(location);
        }
        if !details.has_callers() {
            return None;
        }
        // A chain begins where the interrupt arrived. The sample's own address is that, or a more precise one.
        let mut repeats_leaf = leaf.map(|_| mode);
        let mut is_new = |frame: CodeAddress| repeats_leaf.take() != Some(frame.mode);
        let unwinder = Unwinder::new(self.locations.machine(), details);
        let (mut frames, mut user_leaf) = (details.recorded_frames(mode), None);
        while let Some(frame) = frames.next() {
            if unwinder.is_some() && frame.mode == Mode::User {
                continue;
            }
            let is_new = is_new(frame);
            let location = match leaf {
                Some((address, location)) if !is_new && address == frame.address => location,
                _ => self.locations.find(self.site, frame),
            };
            if is_new {
                self.stacks.push(location);
            }
            if frame.mode == Mode::User && user_leaf.is_none() {
                user_leaf = Some(UserLeaf { address: frame.address, location, position: self.stacks.len() - 1 });
            }
            frames.take_callers(|callers| self.locations.push_callers(self.site, frame.mode, callers, self.stacks));
        }
        match (unwinder, user_leaf) {
            (Some(unwinder), _) => {
                let location = self.locations.find(self.site, unwinder.frame());
                if is_new(unwinder.frame()) {
                    self.stacks.push(location);
                }
                self.unwind(start, unwinder, location, details)
            }
            (None, Some(leaf)) if details.follows_frame_pointers() => self.mend_chain(start, leaf, details),
            (None, _) => self.judge(start, Completeness::BrokenChain),
        }
    }

    /// For a sample in user space that has nothing but a chain. False, with nothing pushed, unless all the entries after
    /// the leaf are addresses.
    #[inline(always)]
    pub fn push_user_chain(&mut self, leaf: LocationId, callers: Words) -> bool {
        let start = self.stacks.len();
        self.stacks.push(leaf);
        let is_whole = self.locations.push_callers(self.site, Mode::User, callers, self.stacks) == callers.0.len();
        if !is_whole {
            self.stacks.truncate(start);
        }
        is_whole
    }

    /// For a stack in which no caller can be missing but those past its end. `otherwise` says why it may end early.
    fn judge(&self, start: usize, otherwise: Completeness) -> Option<Completeness> {
        let frames = self.stacks[start..].iter().rev().map(|&location| self.locations.table.marks(location));
        let mut roles = frames.filter(|location| location.is_code).map(|location| location.role);
        if roles.clone().any(Role::is_entry) {
            return Some(Completeness::Whole);
        }
        (roles.next() != Some(Role::Unknown)).then_some(otherwise)
    }

    /// Moves to the caller, and gives its location. Otherwise it gives why there is none.
    fn step(&mut self, unwinder: &mut Unwinder, location: LocationId) -> Result<LocationId, Step> {
        match unwinder.step(self.locations.frame_rule(location).map(|(rule, _)| rule)) {
            Step::Caller => {
                let caller = self.locations.find(self.site, unwinder.frame());
                if self.locations.table.marks(caller).is_code { Ok(caller) } else { Err(Step::Lost) }
            }
            end => Err(end),
        }
    }

    fn unwind(
        &mut self,
        start: usize,
        mut unwinder: Unwinder,
        mut location: LocationId,
        details: &Details,
    ) -> Option<Completeness> {
        loop {
            match self.locations.table.marks(location).role {
                Role::StackSwitch => return Some(Completeness::Whole),
                Role::BorrowedStack => {
                    let borrower = self.stacks.len() - 1;
                    self.continue_by_chain(&unwinder, location, details);
                    return match self.stacks.len() - 1 > borrower {
                        true => self.judge_chain(start, borrower, location),
                        false => self.judge(start, Completeness::EndsAtBorrowedStack),
                    };
                }
                _ => {}
            }
            // Of a sleeping thread, the kernel shows only the stack pointer.
            if self.locations.frame_rule(location).is_some_and(|(rule, _)| unwinder.lacks_frame_pointer(rule))
                && let Some(distance) = self.locations.frame_pointer_distance(self.site, location, unwinder.frame())
            {
                unwinder.place_frame_pointer(distance);
            }
            match self.step(&mut unwinder, location) {
                Ok(caller) => location = caller,
                Err(Step::Outermost) => return Some(Completeness::Whole),
                Err(_) if unwinder.has_read_past_copy() => {
                    self.continue_by_chain(&unwinder, location, details);
                    return self.judge(start, Completeness::CopyTooShort);
                }
                Err(_) => return self.judge(start, Completeness::NoUnwindRule),
            }
            self.stacks.push(location);
        }
    }

    /// Past the end of the copy, or of a stack that Go has borrowed, takes callers from the sample's chain for as long as
    /// their callees keep frame pointers.
    fn continue_by_chain(&mut self, unwinder: &Unwinder, mut location: LocationId, details: &Details) {
        let frames = details.recorded_frames(Mode::User);
        let mut callers = frames.filter(|frame| frame.mode == Mode::User && frame.is_return).peekable();
        if callers.peek().is_none() {
            return;
        }
        let Some(position) = unwinder.position_in_chain() else { return };
        for frame in callers.skip(position) {
            let callee = self.locations.table.marks(location);
            // Go's switches leave the frame pointer alone, so the chain stays sound past one that keeps none.
            let breaks_chain = callee.link == Link::SkipsCaller && callee.role != Role::BorrowedStack;
            if breaks_chain || callee.role == Role::StackSwitch {
                return;
            }
            location = self.locations.find(self.site, frame);
            if !self.locations.table.marks(location).is_code {
                return;
            }
            self.stacks.push(location);
        }
    }

    /// A chain of frame pointers skips the caller of each function that keeps none. This puts back those of the leaf,
    /// as far as the sample has the top of its stack or its link register, and looks for other gaps.
    fn mend_chain(&mut self, start: usize, leaf: UserLeaf, details: &Details) -> Option<Completeness> {
        let UserLeaf { address, mut location, mut position } = leaf;
        let skips_caller = |locations: &Locations, location| locations.table.marks(location).link == Link::SkipsCaller;
        if skips_caller(self.locations, location)
            && let Some((_, architecture)) = self.locations.frame_rule(location)
            && let Some(mut unwinder) = Unwinder::of_leaf(architecture, details, address)
        {
            while skips_caller(self.locations, location) {
                match self.step(&mut unwinder, location) {
                    Ok(caller) => location = caller,
                    Err(Step::Outermost) => {
                        // No function on the stack has set the frame pointer, so the chain is of no use.
                        self.stacks.truncate(position + 1);
                        return Some(Completeness::Whole);
                    }
                    Err(_) => break,
                }
                position += 1;
                self.stacks.insert(position, location);
            }
        }
        self.judge_chain(start, position, leaf.location)
    }

    /// For a stack whose frames after `position` come from a chain of frame pointers. `leaf` is its first in user space.
    #[inline(always)]
    pub fn judge_chain(&self, start: usize, position: usize, leaf: LocationId) -> Option<Completeness> {
        let table = &self.locations.table;
        let is_entry = |location: &LocationId| table.marks(*location).role.is_entry();
        if self.stacks[start..=position].iter().any(is_entry) {
            return Some(Completeness::Whole);
        }
        let mut has_gap = table.marks(self.stacks[position]).link == Link::SkipsCaller;
        for caller in &self.stacks[position + 1..] {
            if is_entry(caller) && has_gap {
                return Some(self.cause_of_gap(position));
            } else if is_entry(caller) {
                // Callers without unwind tables are taken to keep frame pointers, but a leaf often does not.
                return (table.marks(leaf).link != Link::Unknown).then_some(Completeness::Whole);
            }
            has_gap |= table.marks(*caller).link == Link::SkipsCaller;
        }
        self.judge(start, Completeness::BrokenChain)
    }

    /// For a stack that skips a caller of some frame from `position` on.
    fn cause_of_gap(&self, position: usize) -> Completeness {
        let marks = self.stacks[position..].iter().map(|&location| self.locations.table.marks(location));
        let mut gaps = marks.take_while(|marks| !marks.role.is_entry()).filter(|marks| marks.link == Link::SkipsCaller);
        if gaps.all(|gap| gap.role == Role::BorrowedStack) {
            Completeness::SkipsBorrower
        } else {
            Completeness::SkipsCaller
        }
    }
}
