//! Finds what to track in a program, and plans its probes. Nothing in the program changes yet.

use std::ops::Range;
use std::sync::Arc;

use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::{Rewrite, Tracked};
use perfql_inject::{Module, Remote};
use rustc_hash::FxHashSet;

use super::recorder::{self, Design};
use super::selection::{Selected, needs_libraries, select};
use super::session::Session;
use super::values::{Integers, integers_of};
use crate::Site;
use crate::patching::{self, Edits, Limit};

/// It gives its block through a pointer, and not as its result. Allocators add prefixes of their own.
const STORING_FUNCTION: &str = "posix_memalign";

pub struct Plan {
    /// The executable first.
    pub modules: Vec<Module>,
    pub sites: Vec<Site>,
    /// With arguments: their types at each site.
    pub integers: Option<Vec<Integers>>,
    pub design: Design,
    pub patches: Arc<Patches>,
}

pub struct Patches {
    /// One for each binary that changes.
    pub rewrites: Vec<Rewrite>,
    /// The position of each one's binary in the plan's.
    modules: Vec<usize>,
    /// The addresses at which a record is half written, each with the one from which that is started again.
    half_written: Vec<(Range<u64>, u64)>,
}

impl Patches {
    /// Where a thread that is at `address` must go on from after a signal, if not from there.
    pub fn restart_from(&self, address: u64) -> Option<u64> {
        self.half_written.iter().find(|(addresses, _)| addresses.contains(&address)).map(|(_, restart)| *restart)
    }

    /// The low halves of the return addresses that have a `Rejoin` probe.
    pub fn rejoins(&self) -> FxHashSet<u32> {
        self.rewrites.iter().flat_map(|rewrite| &rewrite.rejoins).map(|address| *address as u32).collect()
    }

    /// The memory of all the stubs.
    pub fn new_code(&self) -> impl Iterator<Item = Range<u64>> {
        self.rewrites.iter().flat_map(patching::stub_memory)
    }

    /// Each new instruction that stands for one of the program's, with the address of that.
    pub fn stand_ins(&self) -> impl Iterator<Item = (u64, u64)> {
        self.rewrites.iter().flat_map(|rewrite| rewrite.stand_ins.iter().copied())
    }
}

impl Session<'_> {
    pub fn design(&self) -> Design {
        Design {
            counters: self.channels.counters(),
            has_values: self.has_arguments,
            wants_stand_ins: self.is_sampled,
            ..Design::default()
        }
    }

    /// The binaries, and what `functions` names in them. `add_libraries` is called only if that is not all in the executable.
    pub fn find(
        &self,
        executable: Module,
        add_libraries: impl FnOnce(&mut Vec<Module>) -> Result<()>,
        limit: Limit,
    ) -> Result<(Vec<Module>, Vec<Selected>)> {
        patching::check_patchable(&executable)?;
        if self.functions.is_none() && executable.elf().section_address(".symtab").is_none() {
            let path = executable.binary.path.display();
            self.job.notice(format!("{path} is stripped, so only the functions that it exports are tracked"));
        }
        let (items, mut modules) = (self.functions.unwrap_or_default(), vec![executable]);
        if !modules[0].is_static_executable() && needs_libraries(items, &modules[0], limit) {
            add_libraries(&mut modules)?;
        }
        let selected = select(items, &modules, limit);
        limit.check()?;
        Ok((modules, selected?))
    }
}

impl Plan {
    pub fn new(
        session: &Session,
        remote: &Remote,
        modules: Vec<Module>,
        selected: &[Selected],
        mut design: Design,
        limit: Limit,
    ) -> Result<Self> {
        let storing = (0..).zip(selected).filter(|(_, item)| item.name.ends_with(STORING_FUNCTION));
        design.storing_sites = storing.map(|(site, _)| site).collect();
        let routine = recorder::routine(&design)?;
        let mut patches = Patches { rewrites: Vec::new(), modules: Vec::new(), half_written: Vec::new() };
        let (mut free, mut skipped) = (remote.free_space()?, Vec::new());
        let exported = Arc::new(exported_names(&modules, selected));
        for (position, module) in modules.iter().enumerate() {
            let own = (0..).zip(selected).filter(|(_, item)| item.module == position);
            let mut tracked: Vec<(u32, Tracked)> = own.map(|(id, item)| (id, item.tracked.clone())).collect();
            // What a library's function throws is usually caught in the executable.
            if tracked.is_empty() && position == 0 && module.elf().section_address(".gcc_except_table").is_some() {
                tracked.push((0, Tracked::Callers { imports: Vec::new(), by_pointer: false }));
            } else if tracked.is_empty() {
                continue;
            }
            tracked.push((0, Tracked::Imports(Arc::clone(&exported))));
            let rewrite = patching::plan(module, &tracked, &routine.recorder, &free, limit)?;
            free = patching::stub_memory(&rewrite).fold(free, without);
            let at = |offset: u64| rewrite.recorder + offset;
            let half_written = routine.half_written.iter().map(|own| (at(own.start)..at(own.end), at(routine.restart)));
            patches.half_written.extend(half_written);
            skipped.extend(rewrite.skipped.iter().map(|id| selected[*id as usize].name.as_str()));
            patches.rewrites.push(rewrite);
            patches.modules.push(position);
        }
        if !skipped.is_empty() {
            skipped.sort_unstable();
            skipped.dedup();
            let names = super::some_of(&skipped);
            session.job.notice(format!("not tracked, because the code cannot be patched safely: {names}"));
        }
        let integers = session.has_arguments.then(|| integers_of(&modules, selected));
        Ok(Self { sites: sites(&modules, selected), modules, integers, design, patches: Arc::new(patches) })
    }

    /// For each rewrite: what its binary's file has in the place of each edit.
    pub fn originals(&self) -> Vec<Edits> {
        let undoing = |(rewrite, module): (&Rewrite, &usize)| {
            let module = &self.modules[*module];
            let original = |(address, edited): &(u64, Vec<u8>)| {
                let bytes = module.elf().bytes_at(module.bias.to_elf(RuntimeAddress(*address))).unwrap_or_default();
                (*address, bytes[..edited.len().min(bytes.len())].to_vec())
            };
            rewrite.edits.iter().map(original).collect()
        };
        self.patches.rewrites.iter().zip(&self.patches.modules).map(undoing).collect()
    }
}

/// The names by which the selected functions of libraries can be imported.
fn exported_names(modules: &[Module], selected: &[Selected]) -> FxHashSet<String> {
    let mut names = FxHashSet::default();
    for item in selected.iter().filter(|item| item.module > 0 && matches!(item.tracked, Tracked::Function(_))) {
        let symbols = modules[item.module].elf().symbols();
        let from_there = &symbols[symbols.partition_point(|symbol| symbol.address < item.address())..];
        let aliases = from_there.iter().take_while(|symbol| symbol.address == item.address());
        names.extend(aliases.filter(|symbol| symbol.global).map(|symbol| symbol.name.to_string()));
    }
    // The loader may give a name to a binary in which it is not tracked.
    for (position, module) in modules.iter().enumerate() {
        let tracked =
            FxHashSet::from_iter(selected.iter().filter(|item| item.module == position).map(Selected::address));
        let others = module.elf().symbols().iter().filter(|symbol| symbol.global && !symbol.superseded);
        for symbol in others.filter(|symbol| !tracked.contains(&symbol.address)) {
            names.remove(symbol.name.as_str());
        }
    }
    names
}

/// Free memory, less a part of one of its gaps.
fn without(free: Vec<Range<u64>>, taken: Range<u64>) -> Vec<Range<u64>> {
    let around = |gap: Range<u64>| [gap.start..gap.end.min(taken.start), gap.start.max(taken.end)..gap.end];
    free.into_iter().flat_map(around).filter(|gap| !gap.is_empty()).collect()
}

fn sites(modules: &[Module], selected: &[Selected]) -> Vec<Site> {
    let files: Vec<Arc<str>> = modules.iter().map(|module| module.binary.path_text().into()).collect();
    let site = |item: &Selected| {
        let (module, address) = (&modules[item.module], item.address());
        let symbol = match item.tracked {
            Tracked::Function(_) if !item.name.starts_with("0x") => Some(item.name.clone()),
            _ => module.elf().function_at(address).map(|symbol| symbol.readable_name().into_owned()),
        };
        Site { file: Arc::clone(&files[item.module]), address, name: item.name.clone(), symbol }
    };
    selected.iter().map(site).collect()
}
