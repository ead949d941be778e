//! Puts probes into a process that is running, and takes them out again.
//!
//! The process is stopped only to change it, and each step leaves it able to run on if perfql dies there.

mod resume_points;

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use perfql_base::{Result, fail, failure, refuse};
use perfql_inject::{Home, Module, Remote};
use perfql_linux::threads::{is_asleep, is_stopped, process_of, seccomp_filters, threads_of, tracer_of};
use perfql_linux::tracee::{Attached, Change, Memory, Registers, Task, Tasks};
use perfql_linux::{Pid, sysfs};
use rustc_hash::{FxHashMap, FxHashSet};

use self::resume_points::{Stray, redirect};
use super::install::{Patches, Plan};
use super::recorder::Design;
use super::selection::{Selected, drop_repeats};
use super::session::{Gate, Ready, Session, mute, ticks};
use crate::patching::{self, Edits, Limit};
use crate::ring::{MEMORY_NAME, Slots};
use crate::supervisor::{Event, Supervisor, lost};

/// A thread whose ring is full waits no longer than this for a reader that has gone away.
const PATIENCE: Duration = Duration::from_millis(300);
/// The process may take the memory that was chosen for the stubs, so they are planned up to this many times.
const PLANS: usize = 3;
/// How often all the threads are asked to stop, before one that does not is given up on.
const TRIES_TO_STOP: u32 = 6;
/// Threads that are inside probes get so many short runs to come out.
const RUNS_TO_COME_OUT: u32 = 50;
const SHORT_RUN: Duration = Duration::from_millis(2);

/// What perfql has put into a process.
struct Installed {
    home: Home,
    patches: Arc<Patches>,
    /// For each of their rewrites: the edits that undo it.
    originals: Vec<Edits>,
    /// Whether the process has seccomp filters that perfql has not.
    is_filtered: bool,
}

/// The first thread of the process, or another if that has ended, after checking that it can be traced.
fn traceable_thread(process: Pid) -> Result<Task> {
    let is_alive = |thread: &Pid| is_asleep(process.as_raw(), thread.as_raw()).is_some();
    // Any other may end at any moment, and its files in /proc with it.
    let Some(thread) = [process].into_iter().chain(threads_of(process.as_raw())).find(is_alive) else {
        fail!("process {process} has ended")
    };
    if process == Pid::this() {
        fail!("process {process} is perfql itself");
    } else if let Some(tracer) = tracer_of(thread) {
        fail!("process {process} is already traced, by process {tracer}");
    } else if is_stopped(process.as_raw(), thread.as_raw()) {
        fail!("process {process} is stopped; continue it first");
    } else if Memory::of(thread).is_err() {
        let scope = sysfs::number::<u32>("/proc/sys/kernel/yama/ptrace_scope").unwrap_or(0);
        let yama = if scope > 0 { ", after `sysctl kernel.yama.ptrace_scope=0`" } else { "" };
        fail!("this user may not trace process {process}, or it is the kernel's. Run as root, or as its owner{yama}");
    }
    Ok(Task(thread))
}

/// The libraries in the order in which the loader searches them. It has private copies of some functions, so it comes last.
fn add_libraries(remote: &Remote, modules: &mut Vec<Module>) -> Result<()> {
    let mut libraries = Module::open_libraries(remote.task.0, &remote.mappings()?, modules);
    libraries.sort_by_key(|library| !library.elf().functions_named("_dl_debug_state").is_empty());
    modules.extend(libraries);
    Ok(())
}

/// Stops all the threads of a process that has no probes yet. Any child that it has started meanwhile is let go.
fn hold_all(attached: &mut Attached, process: Pid) -> Result<Vec<Task>> {
    for _ in 0..TRIES_TO_STOP {
        attached.hold(Duration::ZERO);
        let is_whole = loop {
            match attached.next_change().map_err(lost)? {
                Change::Started { task, .. } | Change::Spawned { task, .. } | Change::Exiting { task, .. } => {
                    Task(task).resume(0)
                }
                Change::Signalled { task, signal } => Task(task).resume(signal),
                Change::Gone { .. } | Change::Finished { .. } => {}
                Change::Held { is_whole } => break is_whole,
            }
        };
        let (own, others): (Vec<_>, Vec<_>) = attached.held().into_iter().partition(|(_, owner)| *owner == process);
        others.into_iter().for_each(|(task, _)| attached.detach(task));
        match is_whole {
            true if own.is_empty() => fail!("process {process} has ended, or called exec"),
            true => return Ok(own.into_iter().map(|(task, _)| task).collect()),
            false => attached.release(),
        }
    }
    fail!("a thread of process {process} does not stop; it may be waiting for a disk. Nothing was changed")
}

impl Installed {
    /// Runs `work`, which makes system calls in a thread that is held.
    fn in_thread<T>(&self, task: Task, work: impl FnOnce(&Remote) -> Result<T>) -> Result<T> {
        let remote = Remote::of(task, self.home)?;
        if !self.is_filtered {
            return work(&remote);
        }
        Attached::without_seccomp(task, || work(&remote)).unwrap_or_else(|_| {
            refuse!(
                "the process has a seccomp filter, which may kill it for the memory that the probes need. Run as root, \
                 outside any container, or let perfql start the program"
            )
        })
    }

    /// Gives the process the stubs and the rings, or else nothing. `None` if it has taken the place of the stubs.
    fn map(&self, remote: &Remote, design: &Design) -> Result<Option<Slots>> {
        let is_free = |stubs: Range<u64>, taken: &Range<u64>| stubs.end <= taken.start || taken.end <= stubs.start;
        let mappings = remote.mappings()?;
        if !self.patches.new_code().all(|stubs| mappings.iter().all(|own| is_free(stubs.clone(), &own.range))) {
            return Ok(None);
        } else if !self.originals.iter().all(|originals| patching::holds(remote, originals)) {
            refuse!("its code differs from its files: a debugger or a uprobe has changed it, or a file was replaced");
        }
        self.home.move_in(remote)?;
        let stubs = self.patches.rewrites.iter().try_for_each(|rewrite| patching::map_stubs(remote, rewrite));
        let slots = stubs.and_then(|()| Slots::share(remote, design.record_words()));
        if slots.is_err() {
            self.patches.new_code().try_for_each(|stubs| remote.unmap(stubs))?;
            self.home.move_out(remote)?;
        }
        slots.map(Some)
    }

    /// For threads that are held and have their slots.
    fn patch(&self, tasks: &[Task]) -> Result<()> {
        let moved = self.patches.rewrites.iter().flat_map(|rewrite| rewrite.moved.iter().copied()).collect();
        let remote = Remote::of(tasks[0], self.home)?;
        redirect(&remote, tasks, &moved, |_| false)?;
        self.patches.rewrites.iter().try_for_each(|rewrite| patching::apply(&remote, &rewrite.edits).map(drop))
    }

    /// Gives a process whose threads are held its own code back, and says what may still lead into the stubs.
    fn unpatch(&self, tasks: &[Task], stand_ins: &FxHashMap<u64, u64>) -> Result<Option<Stray>> {
        let (remote, mut foreign) = (Remote::of(tasks[0], self.home)?, None);
        for (rewrite, originals) in self.patches.rewrites.iter().zip(&self.originals) {
            if patching::holds(&remote, &rewrite.edits) {
                patching::apply(&remote, originals)?;
            } else if !patching::holds(&remote, originals) {
                foreign = Some(Stray::Possible);
            }
        }
        let is_in_stubs = |address: u64| self.patches.new_code().any(|stubs| stubs.contains(&address));
        Ok(redirect(&remote, tasks, stand_ins, is_in_stubs)?.max(foreign))
    }

    /// For a process whose threads are held, and none of which can reach the stubs.
    fn unmap(&self, supervisor: &mut Supervisor<Attached>, process: Pid, tasks: &[Task]) -> Result<()> {
        for task in tasks {
            let remote = Remote::of(*task, self.home)?;
            remote.set_registers(Registers { gs_base: 0, ..remote.registers()? })?;
        }
        self.in_thread(tasks[0], |remote| {
            supervisor.close_counters(process, remote);
            let slots = supervisor.slots.addresses();
            self.patches.new_code().chain([slots]).try_for_each(|memory| remote.unmap(memory))?;
            self.home.move_out(remote)
        })
    }
}

/// The threads that are held, by process.
fn held_processes(attached: &Attached) -> FxHashMap<Pid, Vec<Task>> {
    let mut processes = FxHashMap::<Pid, Vec<Task>>::default();
    attached.held().into_iter().for_each(|(task, process)| processes.entry(process).or_default().push(task));
    processes
}

impl Session<'_> {
    pub fn attach(&self, pid: i32, duration: Option<Duration>, ready: Sender<Ready>) -> Result<()> {
        let process = Pid::from_raw(process_of(pid).ok_or_else(|| failure!("there is no process {pid}"))?);
        let task = traceable_thread(process)?;
        let remote = Remote::of(task, Home::in_padding(task)?)?;
        if remote.mappings()?.iter().any(|mapping| mapping.name.starts_with(&format!("/memfd:{MEMORY_NAME} "))) {
            refuse!("process {process} still has idle probes, as when perfql was killed; restart it to track it again");
        }
        let is_filtered = seccomp_filters(task.0) > seccomp_filters(Pid::this());
        if is_filtered && self.channels.counters() > 0 {
            refuse!(
                "process {process} has a seccomp filter, which may kill it for a counter; ask only for duration_time"
            );
        }
        let limit = Limit::new(&self.end, None);
        let executable = Module::open_executable(&remote)?;
        let (modules, mut selected) = self.find(executable, |modules| add_libraries(&remote, modules), limit)?;
        if let Some(Selected { name, .. }) = selected.iter().find(|item| item.is_indirect) {
            fail!(
                "{name} is an indirect function, which cannot be resolved in a running process; name its implementations"
            );
        }
        drop_repeats(&mut selected);
        let patience = (PATIENCE.as_nanos() as f64 / self.channels.nanoseconds_per_tick) as i32;
        let design = Design { patience: Some(patience), spins: is_filtered, wants_stand_ins: true, ..self.design() };

        for _ in 0..PLANS {
            let plan = Plan::new(self, &remote, modules.clone(), &selected, design.clone(), limit)?;
            let (home, patches) = (remote.home(), Arc::clone(&plan.patches));
            let installed = Installed { home, patches, originals: plan.originals(), is_filtered };
            let attached = Attached::seize(process, &self.end);
            let mut attached = attached.map_err(|error| failure!("cannot trace process {process}: {error}"))?;
            let tasks = hold_all(&mut attached, process)?;
            if tasks.iter().any(|task| task.registers().is_ok_and(|registers| registers.gs_base != 0)) {
                refuse!("process {process} uses the gs register, which the probes need");
            }
            let Some(slots) = installed.in_thread(tasks[0], |remote| installed.map(remote, &plan.design))? else {
                tasks.into_iter().for_each(|task| attached.detach(task));
                continue;
            };

            let slots = Arc::new(slots);
            let (for_reader, reader) = self.hand_over(process, plan, &slots, Gate::OpenSince(ticks()));
            let mut supervisor = Supervisor::new(attached, home, slots, self.channels, reader, self.job);
            for task in &tasks {
                if !supervisor.enrol(*task, process) {
                    self.leave_untracked(&supervisor.slots, *task);
                }
            }
            let stayed = installed.patch(&tasks).and_then(|()| {
                // If the reader has gone, it has also asked for the end.
                let _ = ready.send(for_reader);
                supervisor.family.finish_after(duration);
                supervisor.family.release();
                self.follow(&mut supervisor, &installed.patches)
            });
            if let Ok(Event::Finished(Some(exit))) = stayed {
                self.job.notice(format!("process {process} {exit}; the rows hold its calls up to then"));
            }
            return self.leave(&mut supervisor, &installed).and(stayed.map(drop));
        }
        fail!("process {process} keeps taking the memory that the probes were to have; track fewer functions")
    }

    /// Takes the probes out of every process that has them, and lets all go.
    fn leave(&self, supervisor: &mut Supervisor<Attached>, installed: &Installed) -> Result<()> {
        let stand_ins: FxHashMap<u64, u64> = installed.patches.stand_ins().collect();
        let (mut failed_stops, mut short_runs) = (0, 0);
        supervisor.family.hold(Duration::ZERO);
        let occupied = loop {
            let is_whole = matches!(self.follow(supervisor, &installed.patches)?, Event::Held { is_whole: true });
            supervisor.used_slots().for_each(mute);
            if is_whole {
                let mut occupied = FxHashMap::default();
                for (process, tasks) in held_processes(&supervisor.family) {
                    occupied
                        .extend(unless_gone(installed.unpatch(&tasks, &stand_ins), &tasks)?.map(|it| (process, it)));
                }
                // A thread that is surely inside a probe comes out at once, unless it gets no CPU.
                let most_runs = if occupied.values().any(|it| *it == Stray::Sure) { 10 } else { 1 } * RUNS_TO_COME_OUT;
                if occupied.is_empty() || short_runs >= most_runs {
                    break FxHashSet::from_iter(occupied.into_keys());
                }
                short_runs += 1;
            } else if failed_stops == TRIES_TO_STOP {
                fail!("a thread does not stop, so the probes stay in the process, where they now do nothing");
            } else {
                failed_stops += 1;
            }
            supervisor.family.release();
            supervisor.family.hold(SHORT_RUN);
        };
        for (process, tasks) in held_processes(&supervisor.family) {
            tasks.iter().for_each(|task| supervisor.dismiss(*task));
            if occupied.contains(&process) {
                self.job.notice(format!(
                    "process {process} keeps the memory of the probes, which now do nothing, since it may yet return to them"
                ));
            } else {
                unless_gone(installed.unmap(supervisor, process, &tasks), &tasks)?;
            }
            tasks.into_iter().for_each(|task| supervisor.family.detach(task));
        }
        Ok(())
    }
}

/// A process that has just been killed needs nothing more.
fn unless_gone<T: Default>(result: Result<T>, tasks: &[Task]) -> Result<T> {
    result.or_else(|error| if tasks[0].registers().is_err() { Ok(T::default()) } else { Err(error) })
}
