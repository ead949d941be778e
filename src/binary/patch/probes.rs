//! Which instructions get which probes.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::code::{Code, Kind};
use super::{Probe, Tracked};
use crate::{ElfAddress, never_returns};

#[derive(Clone)]
pub struct Placed {
    /// The slot that it runs before.
    pub at: usize,
    pub probe: Probe,
    /// Jumps from these slots go past the probe: they loop within a call or a region, and do not start one.
    pub bypassed_by: Range<usize>,
}

/// `Leave` runs only if its jump is taken.
pub struct Probes {
    /// By slot, and then in the order in which they run.
    list: Vec<Placed>,
    /// For each `BUCKET` slots, the position of the first probe that is not before them.
    buckets: Vec<u32>,
}

const BUCKET: usize = 32;

enum Destination {
    Slot(usize),
    /// Another binary, or anywhere.
    Away,
    /// Within the function, or nowhere that returns.
    Irrelevant,
}

/// The ways out of one function or part.
#[derive(Default)]
struct Exits {
    returns: Vec<usize>,
    leaves: Vec<usize>,
    /// The units that it jumps or runs into.
    continuations: Vec<usize>,
}

fn destination(code: &Code, instruction: &Instruction) -> Destination {
    let Some(target) = code.image.branch_target(instruction) else {
        let is_final = code.image.imported_callee(instruction).is_some_and(never_returns);
        return if is_final { Destination::Irrelevant } else { Destination::Away };
    };
    match code.at(target.0) {
        Some(at) if code.unit_of(at).is_some() => Destination::Slot(at),
        _ if code.image.imported_callee(instruction).is_some_and(never_returns) => Destination::Irrelevant,
        _ => Destination::Away,
    }
}

/// Whether an indirect jump is surely a `switch` or a computed `goto`, and no tail call.
fn stays_inside(code: &Code, at: usize, jump: &Instruction, unit: &Range<usize>) -> bool {
    let adds_offset =
        |before: Instruction| before.mnemonic() == Mnemonic::Add && before.op0_register() == jump.op0_register();
    let first_entry =
        || code.image.pointer_at(ElfAddress(jump.memory_displacement64())).and_then(|target| code.at(target.0));
    let is_table = match jump.op0_kind() {
        OpKind::Register => {
            (at.saturating_sub(2).max(unit.start)..at).map(|before| code.instruction(before)).any(adds_offset)
        }
        _ => {
            jump.memory_base() == Register::None
                && first_entry().is_some_and(|target| target > unit.start && target < unit.end)
        }
    };
    is_table
        || !jump.is_ip_rel_memory_operand() && code.image.frames().is_frameless(ElfAddress(jump.ip())) == Some(false)
}

/// The probe for a tail call to code that has none.
fn leave_by(code: &Code, at: usize) -> Probe {
    const COPYING: [&str; 7] = ["memset", "memcpy", "memmove", "strcpy", "strncpy", "strcat", "strncat"];
    let callee = code.image.imported_callee(&code.instruction(at));
    if callee.is_some_and(|name| COPYING.contains(&name)) { Probe::LeaveForCopy } else { Probe::Leave }
}

fn exits(code: &Code, unit: &Range<usize>, probed: Option<&FxHashSet<String>>) -> Exits {
    let mut exits = Exits::default();
    let is_probed =
        |jump: &Instruction| probed.zip(code.image.imported_callee(jump)).is_some_and(|(all, name)| all.contains(name));
    for at in unit.clone() {
        match code.slots[at].kind {
            Kind::Return => exits.returns.push(at),
            kind @ (Kind::ShortJump | Kind::NearJump | Kind::IndirectJump) => {
                let jump = code.instruction(at);
                match destination(code, &jump) {
                    Destination::Slot(target) if !unit.contains(&target) => {
                        exits.continuations.extend(code.unit_of(target))
                    }
                    Destination::Away if is_probed(&jump) => {}
                    Destination::Away if kind != Kind::IndirectJump || !stays_inside(code, at, &jump, unit) => {
                        exits.leaves.push(at)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
    let is_real = |at: &usize| code.instruction(*at).mnemonic() != Mnemonic::Nop;
    if code.is_fallen_into(unit.end) && unit.clone().rfind(is_real).is_some_and(|at| code.slots[at].kind != Kind::Call)
    {
        let mut after = (unit.end..code.slots.len()).take_while(|at| code.is_fallen_into(*at));
        exits.continuations.extend(after.find_map(|at| code.unit_of(at)));
    }
    exits
}

/// `seeds`, and every unit that `next` leads to from them.
fn closure(seeds: impl IntoIterator<Item = usize>, mut next: impl FnMut(usize) -> Vec<usize>) -> FxHashSet<usize> {
    let (mut reached, mut pending, mut seeds) = (FxHashSet::default(), Vec::new(), seeds.into_iter());
    while let Some(unit) = pending.pop().or_else(|| seeds.next()) {
        if reached.insert(unit) {
            pending.extend(next(unit));
        }
    }
    reached
}

/// The probes that mark where something starts and ends; `None` if one of its places is not an instruction.
fn marks(code: &Code, id: u32, tracked: &Tracked) -> Option<Vec<Placed>> {
    let slots = |places: &[ElfAddress]| places.iter().map(|place| code.at(place.0)).collect::<Option<Vec<usize>>>();
    let placed = |at, probe, bypassed_by| Placed { at, probe, bypassed_by };
    Some(match tracked {
        Tracked::Function(address) => {
            let at = code.at(address.0)?;
            vec![placed(at, Probe::Enter(id), at..code.units[code.unit_of(at)?].end)]
        }
        Tracked::Callers { .. } | Tracked::Imports(_) => Vec::new(),
        Tracked::Label(copies) => slots(copies)?.into_iter().map(|at| placed(at, Probe::Pass(id), 0..0)).collect(),
        Tracked::Region(region) => {
            // A region may end with its function, and then the returns end it.
            let is_instruction =
                |end: &ElfAddress| code.at(end.0).is_some_and(|at| code.slots[at].kind != Kind::Padding);
            let is_past_code = |end: &ElfAddress| code.slots.binary_search_by_key(&end.0, |slot| slot.end()).is_ok();
            region.ends.iter().all(|end| is_instruction(end) || is_past_code(end)).then_some(())?;
            let ends = slots(&region.ends.iter().copied().filter(is_instruction).collect::<Vec<_>>())?;
            let body = |begin: usize| begin..ends.iter().copied().filter(|end| *end >= begin).min().unwrap_or(begin);
            let begins = slots(&region.begins)?.into_iter().map(|at| placed(at, Probe::Begin(id), body(at)));
            begins.chain(ends.iter().map(|at| placed(*at, Probe::End(id), 0..0))).collect()
        }
    })
}

/// The units from which control can pass to code without probes, and return from there.
fn leaving(watched: &FxHashSet<usize>, known: &FxHashMap<usize, Exits>) -> FxHashSet<usize> {
    let mut predecessors = FxHashMap::<usize, Vec<usize>>::default();
    for unit in watched {
        known[unit].continuations.iter().for_each(|next| predecessors.entry(*next).or_default().push(*unit));
    }
    let direct = watched.iter().copied().filter(|unit| !known[unit].leaves.is_empty());
    closure(direct, |unit| predecessors.get(&unit).cloned().unwrap_or_default())
}

pub fn returns_twice(name: &str) -> bool {
    name.ends_with("setjmp")
}

/// Whether it is the function that a C++ `catch`, or Rust's `catch_unwind`, calls first.
pub fn catches_exception(name: &str) -> bool {
    const RUST_NAMES: [&str; 2] = ["9panicking3try7cleanup", "9panicking12catch_unwind7cleanup"];
    name == "__cxa_begin_catch" || name.contains("7cleanup") && RUST_NAMES.iter().any(|part| name.contains(part))
}

/// The places at which a call can be found to have ended without a `ret` that has a probe.
fn arrivals(code: &Code, leaving: &FxHashSet<usize>, imports: &[String], by_pointer: bool) -> Vec<(usize, Probe)> {
    let image = code.image;
    let symbols = image.elf().map(|elf| elf.symbols()).unwrap_or_default();
    let lands = |name: &str| returns_twice(name) || !code.is_whole && catches_exception(name);
    let own_landings: Vec<ElfAddress> =
        symbols.iter().filter(|symbol| lands(&symbol.name)).map(|s| s.address).collect();
    let mut arrivals: Vec<(usize, Probe)> = code.landing_pads.iter().map(|at| (*at, Probe::Land)).collect();
    for at in (0..code.slots.len()).filter(|at| code.slots[*at].kind == Kind::Call && code.adjoins(at + 1)) {
        let call = code.instruction(at);
        let probe = match (destination(code, &call), image.imported_callee(&call)) {
            _ if image.branch_target(&call).is_some_and(|callee| own_landings.contains(&callee)) => Some(Probe::Land),
            (Destination::Slot(callee), _) => {
                code.unit_of(callee).filter(|unit| leaving.contains(unit)).map(|_| Probe::Rejoin)
            }
            (_, Some(name)) if imports.iter().any(|import| import == name) => Some(Probe::Rejoin),
            (_, Some(name)) => lands(name).then_some(Probe::Land),
            _ => by_pointer.then_some(Probe::Rejoin),
        };
        // After a call that ends its function comes only padding, or the next function.
        if code.unit_of(at) == code.unit_of(at + 1) {
            arrivals.extend(probe.map(|probe| (at + 1, probe)));
        }
    }
    arrivals
}

/// What was learnt in earlier rounds. Pinning more instructions leaves it true, or errs towards more probes.
#[derive(Default)]
pub struct Memo {
    exits: FxHashMap<usize, Exits>,
    arrivals: Option<Vec<(usize, Probe)>>,
    pub skipped: FxHashSet<u32>,
    pub has_tail_calls: bool,
    pub has_tail_calls_by_pointer: bool,
}

impl Probes {
    /// Skips whatever needs a probe on a pinned instruction.
    pub fn place(code: &Code, tracked: &[(u32, Tracked)], memo: &mut Memo) -> Self {
        let mut probes = Vec::new();
        let (known, found, skipped) = (&mut memo.exits, &mut memo.arrivals, &mut memo.skipped);
        let mut callers: Option<(&[String], bool)> = None;
        let mut watched = FxHashSet::default();
        let probed =
            tracked.iter().find_map(|(_, item)| if let Tracked::Imports(names) = item { Some(&**names) } else { None });
        known.reserve(tracked.len());
        for (id, item) in tracked {
            if let Tracked::Callers { imports, by_pointer } = item {
                callers = Some((imports, *by_pointer));
                continue;
            } else if skipped.contains(id) || matches!(item, Tracked::Imports(_)) {
                continue;
            }
            let marks = marks(code, *id, item).unwrap_or_default();
            let starts = marks.iter().filter(|placed| matches!(placed.probe, Probe::Enter(_) | Probe::Begin(_)));
            let units = closure(starts.filter_map(|placed| code.unit_of(placed.at)), |unit| {
                known.entry(unit).or_insert_with(|| exits(code, &code.units[unit], probed)).continuations.clone()
            });
            let exits = units.iter().flat_map(|unit| known[unit].returns.iter().chain(&known[unit].leaves)).copied();
            let loops = marks.iter().flat_map(|placed| placed.loops(code));
            if marks.is_empty()
                || marks.iter().map(|placed| placed.at).chain(exits).chain(loops).any(|at| code.slots[at].pinned)
            {
                skipped.insert(*id);
                continue;
            }
            probes.extend(marks);
            watched.extend(units);
        }
        let mut in_order = Vec::from_iter(&watched);
        in_order.sort_unstable();
        for Exits { returns, leaves, .. } in in_order.into_iter().map(|unit| &known[unit]) {
            let exits =
                returns.iter().map(|at| (*at, Probe::Return)).chain(leaves.iter().map(|at| (*at, leave_by(code, *at))));
            probes.extend(exits.map(|(at, probe)| Placed { at, probe, bypassed_by: 0..0 }));
        }
        if !watched.is_empty() || callers.is_some() {
            let arrivals = found.get_or_insert_with(|| {
                let leaving = leaving(&watched, known);
                memo.has_tail_calls = !leaving.is_empty();
                memo.has_tail_calls_by_pointer =
                    leaving.iter().any(|unit| code.slots[code.units[*unit].start].is_pointed_to);
                let (imports, by_pointer) = match callers {
                    // What is tracked in this very binary has no tail call whose return would have to be seen.
                    Some(_) if !watched.is_empty() && leaving.is_empty() => (&[][..], false),
                    callers => callers.unwrap_or_default(),
                };
                arrivals(code, &leaving, imports, by_pointer || memo.has_tail_calls_by_pointer)
            });
            for (at, probe) in arrivals.iter().filter(|(at, _)| !code.slots[*at].pinned) {
                probes.push(Placed { at: *at, probe: *probe, bypassed_by: 0..usize::MAX });
            }
        }
        Self::of(probes)
    }

    fn of(mut list: Vec<Placed>) -> Self {
        list.sort_by_key(|placed| placed.at);
        list.chunk_by_mut(|a, b| a.at == b.at).filter(|together| together.len() > 1).for_each(sort);
        list.dedup_by_key(|placed| (placed.at, placed.probe));
        let mut buckets = Vec::new();
        (0..).zip(&list).for_each(|(position, placed)| buckets.resize(placed.at / BUCKET + 1, position));
        Self { list, buckets }
    }

    pub fn all(&self) -> &[Placed] {
        &self.list
    }

    pub fn before(&self, at: usize) -> &[Placed] {
        let rest = self.buckets.get(at / BUCKET).map_or(&[][..], |first| &self.list[*first as usize..]);
        let rest = &rest[rest.iter().take_while(|placed| placed.at < at).count()..];
        &rest[..rest.iter().take_while(|placed| placed.at == at).count()]
    }

    /// Whether the slot's probes could all be done without.
    pub fn are_optional(&self, at: usize) -> bool {
        self.before(at).iter().all(|placed| matches!(placed.probe, Probe::Rejoin | Probe::Land))
    }
}

impl Placed {
    /// The jumps that must go past this probe.
    pub fn loops(&self, code: &Code) -> impl Iterator<Item = usize> {
        let must = matches!(self.probe, Probe::Enter(_) | Probe::Begin(_));
        must.then(|| code.jumps_to(self.at)).into_iter().flatten().filter(|source| self.bypassed_by.contains(source))
    }
}

/// What ends here comes before what starts, unless it also starts here; exits come last.
fn sort(placed: &mut [Placed]) {
    let begun: Vec<Probe> = placed.iter().map(|placed| placed.probe).collect();
    placed.sort_by_key(|placed| match placed.probe {
        Probe::Land | Probe::Rejoin => (0, 0),
        Probe::End(id) if !begun.contains(&Probe::Begin(id)) => (1, 0),
        Probe::Enter(_) => (2, 0),
        Probe::Begin(_) => (3, usize::MAX - placed.bypassed_by.end),
        Probe::Pass(_) | Probe::End(_) => (4, 0),
        Probe::Return | Probe::Leave | Probe::LeaveForCopy => (5, 0),
    });
}
