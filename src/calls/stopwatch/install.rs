//! Patches the stopwatch's probes into the target, and into the binaries that may call it.

use std::sync::Mutex;

use iced_x86::{Code, FlowControl, Instruction};
use perfql_base::{Job, Result, fail, lock, refuse};
use perfql_binary::patch::{Rewrite, Tracked};
use perfql_binary::{Disassembler, ElfAddress, Image, RuntimeAddress};
use perfql_inject::relocate::Function;
use perfql_inject::{Module, Process, Remote};
use rustc_hash::{FxHashMap, FxHashSet};

use super::routine::Routine;
use super::{Place, Stopwatch};
use crate::patching::{self, Limit};

const INT3: u8 = 0xcc;
/// The size of a direct call or a jump. A jump that the patcher writes may also read this far into what follows it.
const BRANCH_SIZE: u64 = 5;
/// Reading a binary's code takes about a second for this many bytes, so a larger one is patched only if it must be.
const LARGE_BINARY: usize = 16 << 20;

pub struct Installer<'a> {
    stopwatch: &'a Stopwatch<'a>,
    routine: Routine,
    rejoins: &'a Mutex<FxHashSet<u64>>,
    job: &'a Job,
    /// The target's binary, once the program has loaded it.
    pub module: Option<Module>,
    /// The loader's function for debuggers, if it has a breakpoint because the target's library is yet to be loaded.
    pub loader_hook: Option<RuntimeAddress>,
    /// The addresses at which a thread is after the routine's trap.
    pub traps: FxHashSet<u64>,
    /// From where a starting probe returns to, to the instruction that it precedes.
    pub starts: FxHashMap<u64, u64>,
    /// The edits that take the probes out of the target's process again.
    pub originals: Vec<(u64, Vec<u8>)>,
}

impl<'a> Installer<'a> {
    pub fn new(stopwatch: &'a Stopwatch, routine: Routine, rejoins: &'a Mutex<FxHashSet<u64>>, job: &'a Job) -> Self {
        let (traps, starts, originals) = Default::default();
        Self { stopwatch, routine, rejoins, job, module: None, loader_hook: None, traps, starts, originals }
    }

    /// For a program that has just been launched.
    pub fn install(&mut self, process: &mut Process) -> Result<()> {
        let binary = self.stopwatch.binary;
        let runs_target =
            std::fs::read_link(format!("/proc/{}/exe", process.tracee.pid())).is_ok_and(|path| path == binary.path);
        let executable = if runs_target {
            Module::of_executable(binary.clone(), process)?
        } else {
            Module::open_executable(process)?
        };
        patching::check_patchable(&executable)?;
        let is_dynamic = !executable.is_static_executable();
        let mut modules = vec![executable];
        let hook = if is_dynamic { Some(process.load_libraries(&mut modules)?) } else { None };
        let Some(position) = modules.iter().position(|module| module.binary.path == binary.path) else {
            let Some(hook) = hook else { fail!("the command does not load {}", binary.path.display()) };
            self.originals.extend(patching::apply(process, &[(hook.0, vec![INT3])])?);
            self.loader_hook = Some(hook);
            return Ok(());
        };

        let module = modules[position].clone();
        let tracked = match &self.stopwatch.place {
            Place::IndirectFunction(_) if position == 0 => {
                fail!(
                    "{} is an indirect function, which the program has yet to resolve; name its implementation",
                    self.stopwatch.name
                )
            }
            Place::IndirectFunction(resolver) => {
                Tracked::Function(module.bias.to_elf(RuntimeAddress(process.call(module.runtime(*resolver))?)))
            }
            Place::Function(address) => Tracked::Function(*address),
            Place::Region(region) => Tracked::Region(region.clone()),
        };
        let self_calls = match tracked {
            Tracked::Function(entry) => redirect_recursion(process, &module, entry, &modules)?,
            _ => Vec::new(),
        };
        let rewrite = self.patch_target(process, module, tracked, self_calls)?;

        let is_in_library = position > 0;
        let has_foreign_tail_calls = rewrite.has_tail_calls_by_pointer || is_in_library && rewrite.has_tail_calls;
        let imports = if rewrite.has_tail_calls { self.stopwatch.symbol_names() } else { Vec::new() };
        for (other, caller) in modules.iter().enumerate().filter(|(other, _)| *other != position) {
            let may_catch = is_in_library && other == 0;
            if (has_foreign_tail_calls || may_catch) && caller.elf().bytes().len() < LARGE_BINARY {
                let callers = Tracked::Callers { imports: imports.clone(), by_pointer: has_foreign_tail_calls };
                let rewrite = self.prepare(process, caller, &[(0, callers)])?;
                self.apply(process, &rewrite)?;
            }
        }
        Ok(())
    }

    /// Called at the loader's breakpoint. It patches the target's library if the thread's process has just loaded it.
    pub fn install_late(&mut self, remote: &Remote) -> Result<()> {
        let Some(module) = Module::find(self.stopwatch.binary, &remote.mappings()?) else { return Ok(()) };
        let (first, tracked) = match &self.stopwatch.place {
            Place::Function(address) => (*address, Tracked::Function(*address)),
            Place::Region(region) => (region.begins[0], Tracked::Region(region.clone())),
            Place::IndirectFunction(_) => {
                fail!(
                    "{} is an indirect function of a library that is loaded late; name its implementation",
                    self.stopwatch.name
                )
            }
        };
        if !self.is_patched(remote, &module, first) {
            self.patch_target(remote, module, tracked, Vec::new())?;
        }
        Ok(())
    }

    /// Whether a process has the probes. Each process loads the library by itself, and may unload and load it again.
    fn is_patched(&self, remote: &Remote, module: &Module, first: ElfAddress) -> bool {
        let is_edited = |(address, original): &(u64, Vec<u8>)| {
            remote.read_some(RuntimeAddress(*address), original.len()) != *original
        };
        let has_been_patched = self.starts.values().any(|start| *start == module.runtime(first).0);
        has_been_patched
            && self.originals.iter().filter(|(address, _)| module.extent().contains(address)).any(is_edited)
    }

    fn patch_target(
        &mut self,
        remote: &Remote,
        module: Module,
        tracked: Tracked,
        self_calls: Vec<(u64, Vec<u8>)>,
    ) -> Result<Rewrite> {
        // A library may call its own function through the loader.
        let callers = Tracked::Callers { imports: self.stopwatch.symbol_names(), by_pointer: false };
        let mut rewrite = self.prepare(remote, &module, &[(0, tracked), (1, callers)])?;
        if !rewrite.skipped.is_empty() {
            refuse!(
                "{} cannot be patched safely; benchmark a function that calls it, or give it data",
                self.stopwatch.name
            );
        }
        let is_untouched = |(call, _): &(u64, Vec<u8>)| {
            rewrite.edits.iter().all(|(edit, bytes)| {
                *edit + BRANCH_SIZE.max(bytes.len() as u64) <= *call || call + BRANCH_SIZE <= *edit
            })
        };
        let self_calls: Vec<_> = self_calls.into_iter().filter(is_untouched).collect();
        rewrite.edits.extend(self_calls);
        rewrite.edits.sort();
        self.apply(remote, &rewrite)?;
        self.module = Some(module);
        Ok(rewrite)
    }

    /// Plans the probes for one binary, and maps their stubs.
    fn prepare(&self, remote: &Remote, module: &Module, tracked: &[(u32, Tracked)]) -> Result<Rewrite> {
        let limit = Limit::new(&self.job.cancel, None);
        let rewrite = patching::plan(module, tracked, &self.routine.recorder, &remote.free_space()?, limit)?;
        patching::map_stubs(remote, &rewrite).map(|()| rewrite)
    }

    fn apply(&mut self, remote: &Remote, rewrite: &Rewrite) -> Result<()> {
        self.originals.extend(patching::apply(remote, &rewrite.edits)?);
        self.traps.insert(rewrite.recorder + self.routine.after_trap);
        self.starts.extend(rewrite.starts.iter().copied());
        lock(self.rejoins).extend(&rewrite.rejoins);
        Ok(())
    }
}

/// Gives a recursive function a copy without probes, and the edits that send its calls of itself there. Even the
/// guards of the probes would slow a small function down. No exception can pass through the copy, so it is made only
/// where none can be thrown.
fn redirect_recursion(
    process: &mut Process,
    module: &Module,
    entry: ElfAddress,
    modules: &[Module],
) -> Result<Vec<(u64, Vec<u8>)>> {
    let listing = Disassembler::new(&Image::of(module.elf())).function(entry);
    let function = Function::new(&listing, module.runtime(entry), module.bias);
    let is_call = |instruction: &&Instruction| {
        matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
    };
    let is_self_call =
        |call: &&Instruction| call.code() == Code::Call_rel32_64 && call.near_branch64() == function.entry.0;
    let (own, others): (Vec<&Instruction>, Vec<_>) =
        function.instructions.iter().filter(is_call).partition(is_self_call);
    let jumps_away =
        function.instructions.iter().any(|i| function.is_exit(i) && i.flow_control() != FlowControl::Return);
    // The C library has such tables too, but only to clean up after a thread that is cancelled.
    let may_throw = |module: &Module| {
        module.elf().section_address(".gcc_except_table").is_some()
            && (module.is_static_executable() || module.elf().find_function("__libc_start_main").is_err())
    };
    if own.is_empty() || (jumps_away || !others.is_empty()) && modules.iter().any(may_throw) {
        return Ok(Vec::new());
    }
    process.reserve_near(module.extent())?;
    let alignment = 1 << function.entry.0.trailing_zeros().min(6);
    let copy = function.install_aligned(process, alignment)?;
    let redirected = |call: &Instruction| {
        let displacement = copy.0.wrapping_sub(call.next_ip()) as u32;
        (call.next_ip() - BRANCH_SIZE, [&[0xe8][..], &displacement.to_le_bytes()].concat())
    };
    Ok(own.into_iter().map(redirected).collect())
}
