//! Prepares a program that has just been started: finds what to track, shares memory with it, and patches it.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use perfql_base::{Job, Result, fail, failure};
use perfql_binary::patch::{self, Tracked};
use perfql_binary::{Elf, ElfAddress, Image, LoadBias, Machine, RuntimeAddress};
use perfql_inject::process::PAGE;
use perfql_linux::maps::{self, Mapping};
use perfql_linux::shared::SharedWords;
use perfql_linux::tracee::{Registers, Tracee};
use rustc_hash::FxHashSet;

use super::recorder::{self, PAIRS_PER_TURN, Routine};
use super::ring::{CHUNK, HEADER_WORDS, STALL, Shape, Slot, Slots};
use super::selection::{Module, Selected, drop_repeats, select};

/// The threads that can be alive at once, where the address space allows.
const MAX_THREADS: u64 = 4096;
const MIN_THREADS: u64 = 8;
const CALIBRATION_ROUNDS: usize = 4;
/// Where the kernel may put the heap's start, and some room for it to grow.
const HEAP_ZONE: u64 = 0x5000_0000;
/// Where the slots go if they can, so as not to take the space around the libraries.
const FAR_AWAY: u64 = 0x2000_0000_0000;
const LOWEST_MAPPABLE: u64 = 0x10_0000;

/// A tracked function, region or label, as its rows show it.
pub struct Site {
    pub file: Arc<str>,
    pub address: ElfAddress,
    pub name: String,
    pub symbol: Option<String>,
}

#[derive(Default)]
pub struct Patched {
    pub sites: Vec<Site>,
    /// The low halves of the return addresses that have a `Rejoin` probe.
    pub rejoins: FxHashSet<u32>,
    /// The addresses at which a record is half written.
    pub restartable: Vec<Range<u64>>,
}

pub struct Installer<'a> {
    pub tracee: Tracee,
    pub routine: Routine,
    /// Where the routine's first copy is, followed by the calibration loop.
    pub home: u64,
    job: &'a Job,
}

fn mappings(tracee: &Tracee) -> Result<Vec<Mapping>> {
    maps::mappings(tracee.pid()).map_err(|error| failure!("cannot read the program's mappings: {error}"))
}

impl<'a> Installer<'a> {
    pub fn new(tracee: Tracee, shape: Shape, job: &'a Job) -> Result<Self> {
        Ok(Self { tracee, routine: recorder::routine(shape)?, home: 0, job })
    }

    fn system_call(&mut self, what: &str, number: i64, arguments: &[u64]) -> Result<u64> {
        self.tracee
            .system_call(number, arguments)?
            .map_err(|errno| failure!("cannot {what} in the program: {}", errno.desc()))
    }

    fn map_code(&mut self, address: Option<u64>, code: &[u8]) -> Result<u64> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | address.map_or(0, |_| libc::MAP_FIXED_NOREPLACE);
        let arguments = [
            address.unwrap_or(0),
            code.len() as u64,
            (libc::PROT_READ | libc::PROT_EXEC) as u64,
            flags as u64,
            u64::MAX,
        ];
        let mapped = self.system_call("map code", libc::SYS_mmap, &arguments)?;
        self.tracee.write(mapped, code)?;
        Ok(mapped)
    }

    /// What `functions` names. Only if that is not all in the executable does the loader get to run first.
    pub fn find(&mut self, functions: Option<&[String]>) -> Result<(Vec<Module>, Vec<Selected>)> {
        let (link, entry) = (PathBuf::from(format!("/proc/{}/exe", self.tracee.pid())), self.tracee.entry_point());
        let bias = |elf: &Elf| LoadBias::between(elf.entry, RuntimeAddress(*entry.as_ref().unwrap_or(&0)));
        let mut modules = vec![Module::open(std::fs::read_link(&link).unwrap_or_default(), &link, bias)?];
        if modules[0].elf.machine != Machine::X86_64 {
            fail!("{} is not an x86-64 program", modules[0].path.display());
        }
        entry?;
        let mut selected = match select(functions, &modules) {
            Err(_) if functions.is_some() && modules[0].elf.interpreter.is_some() => {
                self.load_libraries(&mut modules)?;
                select(functions, &modules)?
            }
            selected => selected?,
        };
        if functions.is_none() && modules[0].elf.section(".symtab").is_none() {
            self.job.notice(format!(
                "{} is stripped, so only the functions that it exports are tracked",
                modules[0].path.display()
            ));
        }
        for item in selected.iter_mut().filter(|item| item.is_indirect) {
            if item.module == 0 {
                fail!(
                    "{} is an indirect function, which the program has yet to resolve; name its implementations",
                    item.name
                );
            }
            let bias = modules[item.module].bias;
            let implementation = self.call(bias.to_runtime(item.address()).0)?;
            item.tracked = Tracked::Function(bias.to_elf(RuntimeAddress(implementation)));
        }
        drop_repeats(&mut selected);
        Ok((modules, selected))
    }

    fn add_modules(&self, modules: &mut Vec<Module>) -> Result<()> {
        let all = mappings(&self.tracee)?;
        // The loader maps downwards, so this is the order in which it looks for symbols.
        for first in all.iter().rev().filter(|mapping| mapping.offset == 0 && mapping.name.starts_with('/')) {
            let path = PathBuf::from(&first.name);
            let has_code = all.iter().any(|mapping| mapping.name == first.name && mapping.executable);
            let lowest =
                |elf: &Elf| ElfAddress(elf.segments.first().map_or(0, |segment| segment.address.0 / PAGE * PAGE));
            if has_code && modules.iter().all(|module| module.path != path) {
                modules.extend(
                    Module::open(path.clone(), &path, |elf| {
                        LoadBias::between(lowest(elf), RuntimeAddress(first.range.start))
                    })
                    .ok(),
                );
            }
        }
        Ok(())
    }

    /// Runs until the loader tells debuggers that the libraries are there, which is before their constructors can start threads.
    fn load_libraries(&mut self, modules: &mut Vec<Module>) -> Result<()> {
        self.add_modules(modules)?;
        let hook =
            |loader: &Module| Some(loader.bias.to_runtime(loader.elf.find_function("_dl_debug_state").ok()?.address).0);
        let Some(hook) = modules.get(1).and_then(hook) else {
            fail!("the program's loader does not tell when it has loaded the libraries")
        };
        let loader = modules.len() - 1;
        while modules.len() == loader + 1 {
            self.tracee.run_to(&[hook])?;
            self.add_modules(modules)?;
            if modules.len() == loader + 1 {
                self.tracee.step()?;
            }
        }
        // The loader has private copies of some of libc's functions.
        modules[loader..].rotate_left(1);
        Ok(())
    }

    /// Runs code until an `int3`, on the stack below the program's, and leaves the registers as they were.
    fn run(&mut self, change: impl FnOnce(Registers) -> Registers) -> Result<Registers> {
        let saved = self.tracee.registers()?;
        self.tracee.set_registers(change(Registers {
            rsp: (saved.rsp - PAGE) / 16 * 16 - 8,
            orig_rax: u64::MAX,
            ..saved
        }))?;
        let after = self.tracee.resume()?;
        self.tracee.set_registers(saved)?;
        Ok(after)
    }

    fn call(&mut self, function: u64) -> Result<u64> {
        let trap = self.map_code(None, &[0xcc])?;
        let top = (self.tracee.registers()?.rsp - PAGE) / 16 * 16 - 8;
        self.tracee.write(top, &trap.to_le_bytes())?;
        Ok(self.run(|registers| Registers { rip: function, ..registers })?.rax)
    }

    fn calibration_offset(&self) -> u64 {
        (self.routine.recorder.code.len() as u64).next_multiple_of(64)
    }

    /// Maps the routine, and the slots in both processes.
    pub fn share(&mut self, shape: Shape) -> Result<Slots> {
        let mut code = self.routine.recorder.code.clone();
        code.resize(self.calibration_offset() as usize, 0);
        code.extend(recorder::calibration(&self.routine, self.calibration_offset())?);
        let name = code.len() as u64;
        code.extend(b"perfql\0");
        self.home = self.map_code(None, &code)?;
        let descriptor = self.system_call("create shared memory", libc::SYS_memfd_create, &[self.home + name, 0])?;
        let file = File::options().read(true).write(true).open(format!("/proc/{}/fd/{descriptor}", self.tracee.pid()));
        let file = file.map_err(|error| failure!("cannot share memory with the program: {error}"))?;
        let mut threads = MAX_THREADS;
        let slots = loop {
            let size = threads * shape.slot_bytes();
            let flags = (libc::MAP_SHARED | libc::MAP_NORESERVE) as u64;
            let memory = SharedWords::map(&file, size).map_err(|error| failure!("cannot map the buffers: {error}"));
            let arguments = [FAR_AWAY, size, (libc::PROT_READ | libc::PROT_WRITE) as u64, flags, descriptor, 0];
            match memory
                .and_then(|memory| Ok((memory, self.system_call("map the buffers", libc::SYS_mmap, &arguments)?)))
            {
                Ok((memory, address)) => break Slots { memory, shape, address },
                Err(error) if threads <= MIN_THREADS => return Err(error),
                Err(_) => threads /= 8,
            }
        };
        self.system_call("close a file", libc::SYS_close, &[descriptor])?;
        Ok(slots)
    }

    /// What a probe adds to each channel: the mean of the middle half of many short runs of them.
    pub fn calibrate(&mut self, slot: Slot, shape: Shape) -> Result<Vec<f64>> {
        const RUN: usize = 2 * PAIRS_PER_TURN;
        let (start, mut costs) = (self.home + self.calibration_offset(), vec![Vec::new(); shape.counters + 1]);
        for _ in 0..CALIBRATION_ROUNDS {
            self.run(|registers| Registers { rip: start, r12: CHUNK / 2 / RUN as u64, ..registers })?;
            let records: Vec<_> =
                slot.unread().filter(|record| record[0].load(Ordering::Relaxed) as u32 != STALL).collect();
            for (channel, costs) in costs.iter_mut().enumerate() {
                let readings: Vec<u64> = records
                    .iter()
                    .step_by(RUN)
                    .map(|record| record[HEADER_WORDS + channel].load(Ordering::Relaxed))
                    .collect();
                costs.extend(readings.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])));
            }
            slot.reset();
        }
        let middle_mean = |mut costs: Vec<u64>| {
            costs.sort_unstable();
            let middle = &costs[costs.len() / 4..costs.len() * 3 / 4];
            middle.iter().map(|cost| *cost as f64).sum::<f64>() / (middle.len() * RUN) as f64
        };
        Ok(costs.into_iter().map(middle_mean).collect())
    }

    /// The gaps between the program's mappings, but for those that its heap and stack grow into.
    fn free_space(&self, executable: &Module) -> Result<Vec<Range<u64>>> {
        let end = executable.elf.segments.iter().map(|segment| segment.address.0 + segment.size).max().unwrap_or(0);
        let heap = executable.bias.to_runtime(ElfAddress(end)).0.next_multiple_of(PAGE);
        let (mut free, mut start) = (Vec::new(), LOWEST_MAPPABLE);
        for mapping in mappings(&self.tracee)?.iter().take_while(|mapping| mapping.name != "[stack]") {
            free.push(
                if (heap..heap + HEAP_ZONE).contains(&start) { heap + HEAP_ZONE } else { start }..mapping.range.start,
            );
            start = mapping.range.end;
        }
        free.retain(|gap| gap.start < gap.end);
        Ok(free)
    }

    /// Changes close together are written at once.
    fn edit(&self, edits: &[(u64, Vec<u8>)]) -> Result<()> {
        for group in edits.chunk_by(|(first, _), (second, _)| second - first < PAGE) {
            let (start, end) =
                (group[0].0, group.iter().map(|(address, bytes)| address + bytes.len() as u64).max().unwrap_or(0));
            let mut code = self.tracee.read(start, (end - start) as usize)?;
            group
                .iter()
                .for_each(|(address, bytes)| code[(address - start) as usize..][..bytes.len()].copy_from_slice(bytes));
            self.tracee.write(start, &code)?;
        }
        Ok(())
    }

    pub fn patch(&mut self, modules: &[Module], selected: Vec<Selected>) -> Result<Patched> {
        let (mut patched, mut skipped, mut edits) = (Patched::default(), Vec::new(), Vec::new());
        for (at, module) in modules.iter().enumerate() {
            let own = (0..).zip(&selected).filter(|(_, item)| item.module == at);
            let tracked: Vec<(u32, Tracked)> = own.map(|(id, item)| (id, item.tracked.clone())).collect();
            if tracked.is_empty() {
                continue;
            }
            let rewrite = patch::rewrite(
                &Image::of(&module.elf),
                module.bias,
                &tracked,
                &self.routine.recorder,
                &self.free_space(&modules[0])?,
                &|| self.job.cancel.is_requested(),
            );
            self.job.check_cancelled()?;
            let rewrite = rewrite.ok_or_else(|| {
                failure!("there is no free memory within a jump's reach of {}", module.path.display())
            })?;
            rewrite.mappings.iter().try_for_each(|(address, code)| self.map_code(Some(*address), code).map(drop))?;
            edits.push(rewrite.edits);
            patched.rejoins.extend(rewrite.rejoins.iter().map(|address| *address as u32));
            patched.restartable.push(
                rewrite.recorder + self.routine.restartable.start..rewrite.recorder + self.routine.restartable.end,
            );
            skipped.extend(rewrite.skipped.iter().map(|id| selected[*id as usize].name.as_str()));
        }
        edits.iter().try_for_each(|edits| self.edit(edits))?;
        if !skipped.is_empty() {
            skipped.sort_unstable();
            skipped.dedup();
            self.job.notice(format!(
                "not tracked, because the code cannot be patched safely: {}",
                super::some_of(&skipped)
            ));
        }
        let files: Vec<Arc<str>> = modules.iter().map(|module| module.path.to_string_lossy().into()).collect();
        let site = |item: Selected| {
            let (module, address) = (&modules[item.module], item.address());
            let symbol = match item.tracked {
                Tracked::Function(_) if !item.name.starts_with("0x") => Some(item.name.clone()),
                _ => module.elf.function_at(address).map(|symbol| symbol.readable_name().into_owned()),
            };
            Site { file: Arc::clone(&files[item.module]), address, name: item.name, symbol }
        };
        patched.sites = selected.into_iter().map(site).collect();
        Ok(patched)
    }
}

#[cfg(test)]
mod tests {
    use perfql_linux::launch::Program;

    use super::super::ring::{DESCRIPTORS, MISSING, PAGES, SCRATCH};
    use super::*;
    use perfql_inject::rdpmc::{CAPABILITIES, INDEX, MAY_RDPMC, OFFSET, WIDTH};

    /// The time and the count of each probe, given the counter's page. `rdtsc` stands in for `rdpmc`.
    fn probes(page: &[(usize, u64)]) -> Vec<[u64; 2]> {
        let (job, shape) = (Job::default(), Shape { counters: 1 });
        let tracee = Tracee::launch(&Program::new("/bin/true"), None, &job.cancel).unwrap();
        let mut installer = Installer::new(tracee, shape, &job).unwrap();
        let code = &mut installer.routine.recorder.code;
        let reads: Vec<usize> =
            (0..code.len()).filter(|at| code[*at..].starts_with(&[0x0f, 0x33, 0x48, 0xc1])).collect();
        assert_eq!(reads.len(), 3);
        reads.into_iter().for_each(|at| code[at + 1] = 0x31);
        let slots = installer.share(shape).unwrap();
        let (slot, start) = (slots.get(0), installer.home + installer.calibration_offset());
        for (field, value) in page {
            installer.tracee.write(slot.address + SCRATCH + *field as u64, &value.to_le_bytes()).unwrap();
        }
        slot.write(PAGES, slot.address + SCRATCH);
        slot.write(DESCRIPTORS, u64::MAX);
        installer.run(|registers| Registers { rip: start, r12: 2, gs_base: slot.address, ..registers }).unwrap();
        let records = slot.unread().filter(|record| record[0].load(Ordering::Relaxed) as u32 != STALL);
        let readings: Vec<_> =
            records.map(|record| [0, 1].map(|at| record[HEADER_WORDS + at].load(Ordering::Relaxed))).collect();
        assert_eq!(readings.len(), 4 * PAIRS_PER_TURN);
        readings
    }

    #[test]
    fn probes_read_a_counter_through_its_page() {
        let readings = probes(&[(INDEX, 1), (OFFSET, 1 << 50), (CAPABILITIES, MAY_RDPMC), (WIDTH, 40)]);
        for [[time, count], [next_time, _]] in readings.array_windows() {
            let raw = count.wrapping_sub(1 << 50) as i64;
            assert!((-1 << 39..1 << 39).contains(&raw), "{raw:x} is not a signed number of 40 bits");
            assert!((raw as u64).wrapping_sub(*time) % (1 << 40) <= next_time - time);
        }
    }

    #[test]
    fn a_counter_that_is_off_or_may_not_be_read_falls_back_on_its_descriptor() {
        for page in [[(INDEX, 0), (CAPABILITIES, MAY_RDPMC), (WIDTH, 48)], [(INDEX, 1), (CAPABILITIES, 0), (WIDTH, 48)]]
        {
            assert!(probes(&page).iter().all(|[_, count]| *count == MISSING));
        }
    }
}
