//! Prepares a program that has just been started: finds what to track, measures the probes, and patches them in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use perfql_base::{Job, Result, fail};
use perfql_binary::patch::Tracked;
use perfql_binary::{ElfAddress, RuntimeAddress};
use perfql_inject::{Module, Process};
use perfql_linux::tracee::Registers;
use rustc_hash::FxHashSet;

use super::recorder::{self, HEADER_WORDS, PAIRS_PER_TURN, Routine, STALL};
use super::selection::{Selected, drop_repeats, select};
use crate::patching;
use crate::ring::{CHUNK, Slot};

const CALIBRATION_ROUNDS: usize = 4;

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

/// The binaries, the executable first, and what `functions` names in them. The loader gets to run only if that is not
/// all in the executable.
pub fn find(process: &mut Process, functions: Option<&[String]>, job: &Job) -> Result<(Vec<Module>, Vec<Selected>)> {
    let mut modules = vec![Module::open_executable(process)?];
    patching::check_patchable(&modules[0])?;
    let mut selected = match select(functions, &modules) {
        Err(_) if functions.is_some() && !modules[0].is_static_executable() => {
            process.load_libraries(&mut modules)?;
            select(functions, &modules)?
        }
        selected => selected?,
    };
    if functions.is_none() && modules[0].elf().section(".symtab").is_none() {
        let path = modules[0].binary.path.display();
        job.notice(format!("{path} is stripped, so only the functions that it exports are tracked"));
    }
    for item in selected.iter_mut().filter(|item| item.is_indirect) {
        if item.module == 0 {
            fail!(
                "{} is an indirect function, which the program has yet to resolve; name its implementations",
                item.name
            );
        }
        let module = &modules[item.module];
        let implementation = RuntimeAddress(process.call(module.runtime(item.address()))?);
        item.tracked = Tracked::Function(module.bias.to_elf(implementation));
    }
    drop_repeats(&mut selected);
    Ok((modules, selected))
}

/// Runs `turns` turns of the calibration loop, and gives the records of its probes.
fn run_probes<'a>(
    process: &mut Process,
    start: RuntimeAddress,
    slot: Slot<'a>,
    turns: u64,
) -> Result<Vec<&'a [AtomicU64]>> {
    process.run_aside(Registers { r12: turns, gs_base: slot.address.0, ..process.registers_at(start) })?;
    Ok(slot.unread().filter(|record| record[0].load(Ordering::Relaxed) as u32 != STALL).collect())
}

/// Maps a copy of the routine with the calibration loop, and gives the loop's address.
fn map_calibration(process: &Process, routine: &Routine) -> Result<RuntimeAddress> {
    let mut code = routine.recorder.code.clone();
    let offset = code.len().next_multiple_of(64);
    code.resize(offset, 0);
    code.extend(recorder::calibration(routine, offset as u64)?);
    Ok(process.map_code(None, &code)? + offset as u64)
}

/// What a probe adds to each channel: the mean of the middle half of many short runs of probes.
pub fn measure_probe_cost(process: &mut Process, routine: &Routine, slot: Slot, counters: usize) -> Result<Vec<f64>> {
    const RUN: usize = 2 * PAIRS_PER_TURN;
    let start = map_calibration(process, routine)?;
    let mut costs = vec![Vec::new(); counters + 1];
    for _ in 0..CALIBRATION_ROUNDS {
        let records = run_probes(process, start, slot, CHUNK / 2 / RUN as u64)?;
        for (channel, costs) in costs.iter_mut().enumerate() {
            let firsts = records.iter().step_by(RUN);
            let readings: Vec<u64> =
                firsts.map(|record| record[HEADER_WORDS + channel].load(Ordering::Relaxed)).collect();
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

pub fn patch(
    process: &Process,
    modules: &[Module],
    selected: Vec<Selected>,
    routine: &Routine,
    job: &Job,
) -> Result<Patched> {
    let (mut patched, mut skipped) = (Patched::default(), Vec::new());
    for (position, module) in modules.iter().enumerate() {
        let own = (0..).zip(&selected).filter(|(_, item)| item.module == position);
        let tracked: Vec<(u32, Tracked)> = own.map(|(id, item)| (id, item.tracked.clone())).collect();
        if tracked.is_empty() {
            continue;
        }
        let rewrite = patching::prepare(process, module, &tracked, &routine.recorder, job)?;
        patching::apply(process, &rewrite.edits)?;
        patched.rejoins.extend(rewrite.rejoins.iter().map(|address| *address as u32));
        patched
            .restartable
            .push(rewrite.recorder + routine.restartable.start..rewrite.recorder + routine.restartable.end);
        skipped.extend(rewrite.skipped.iter().map(|id| selected[*id as usize].name.as_str()));
    }
    if !skipped.is_empty() {
        skipped.sort_unstable();
        skipped.dedup();
        job.notice(format!("not tracked, because the code cannot be patched safely: {}", super::some_of(&skipped)));
    }
    let files: Vec<Arc<str>> = modules.iter().map(|module| module.binary.path_text().into()).collect();
    let site = |item: Selected| {
        let (module, address) = (&modules[item.module], item.address());
        let symbol = match item.tracked {
            Tracked::Function(_) if !item.name.starts_with("0x") => Some(item.name.clone()),
            _ => module.elf().function_at(address).map(|symbol| symbol.readable_name().into_owned()),
        };
        Site { file: Arc::clone(&files[item.module]), address, name: item.name, symbol }
    };
    patched.sites = selected.into_iter().map(site).collect();
    Ok(patched)
}

#[cfg(test)]
mod tests {
    use perfql_inject::rdpmc::{CAPABILITIES, INDEX, MAY_RDPMC, OFFSET, WIDTH};
    use perfql_linux::launch::Program;

    use super::*;
    use crate::ring::{DESCRIPTORS, MISSING, PAGES, SCRATCH, Slots};

    /// The time and the count of each probe, given the counter's page. `rdtsc` stands in for `rdpmc`.
    fn probes(page: &[(usize, u64)]) -> Vec<[u64; 2]> {
        let mut process = Process::launch(&Program::new("/bin/true"), None, &Job::default().cancel).unwrap();
        let mut routine = recorder::routine(1).unwrap();
        let code = &mut routine.recorder.code;
        let reads: Vec<usize> =
            (0..code.len()).filter(|at| code[*at..].starts_with(&[0x0f, 0x33, 0x48, 0xc1])).collect();
        assert_eq!(reads.len(), 3);
        reads.into_iter().for_each(|at| code[at + 1] = 0x31);
        let slots = Slots::share(&process, recorder::record_words(1)).unwrap();
        let (slot, start) = (slots.get(0), map_calibration(&process, &routine).unwrap());
        for (field, value) in page {
            process.write_words(slot.address + SCRATCH + *field as u64, &[*value]).unwrap();
        }
        slot.write(PAGES, slot.address.0 + SCRATCH);
        slot.write(DESCRIPTORS, u64::MAX);
        let records = run_probes(&mut process, start, slot, 2).unwrap();
        assert_eq!(records.len(), 4 * PAIRS_PER_TURN);
        records.iter().map(|record| [0, 1].map(|at| record[HEADER_WORDS + at].load(Ordering::Relaxed))).collect()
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
