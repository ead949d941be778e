//! Stays with the program while it runs: passes its signals on, and serves the probes' traps.

use perfql_base::repetition::Player;
use perfql_base::{Error, Job, Result, refuse};
use perfql_binary::RuntimeAddress;
use perfql_inject::{Process, Remote};
use perfql_linux::tracee::{Family, Registers, Task};
use rustc_hash::FxHashMap;

use super::install::Installer;
use super::routine::{CALLS, HELPER_TIME, NEXT_TRAP, NUMBER, OPEN_AT, PROBE_ARGUMENTS, TRACER_STOPS};
use super::{Capture, Ending, Outcome};
use crate::patching;
use crate::supervisor::{Event, Supervisor};

/// What a run is for.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// To time every call.
    Everything,
    /// To time the calls up to this one.
    Until(u64),
    /// To fork the program at the start of these calls, whose numbers are in order.
    Capture(&'a [u64]),
}

impl Goal<'_> {
    /// The number of the first call that must stop for perfql.
    pub fn first_trap(self) -> u64 {
        match self {
            Self::Everything => u64::MAX,
            Self::Until(last) => last + 1,
            Self::Capture(numbers) => numbers[0],
        }
    }
}

pub struct Follower<'a> {
    supervisor: Supervisor<'a, Family>,
    installer: Installer<'a>,
    goal: Goal<'a>,
    player: Option<&'a Player<'a>>,
    job: &'a Job,
    captures: Vec<Capture>,
    /// For each thread or process that was started during a call: that call's thread and number.
    owners: FxHashMap<Task, (Task, u64)>,
    has_spawned: bool,
}

impl<'a> Follower<'a> {
    pub fn new(
        supervisor: Supervisor<'a, Family>,
        installer: Installer<'a>,
        goal: Goal<'a>,
        player: Option<&'a Player>,
        job: &'a Job,
    ) -> Self {
        Self {
            supervisor,
            installer,
            goal,
            player,
            job,
            captures: Vec::new(),
            owners: FxHashMap::default(),
            has_spawned: false,
        }
    }

    /// The program is dead when this returns.
    pub fn follow(mut self) -> Result<(Outcome, Vec<Capture>)> {
        let ending = match self.run_to_goal() {
            // Unless the statement was cancelled, it was the reader that had the program killed.
            Err(Error::Cancelled) => self.job.check_cancelled().map(|()| Ending::Stopped)?,
            ending => ending?,
        };
        let outcome = Outcome {
            ending,
            calls: self.supervisor.slots.get(0).read(CALLS),
            has_loaded_target: self.installer.module.is_some(),
            has_lost_a_process: self.supervisor.has_lost_a_process,
        };
        Ok((outcome, self.captures))
    }

    fn run_to_goal(&mut self) -> Result<Ending> {
        loop {
            match self.supervisor.next_event()? {
                Event::Signal { task, signal: libc::SIGSTOP } if self.player.is_some() => {
                    self.count_stop(task);
                    self.player.inspect(|player| player.wait_for_turn());
                    task.resume(0);
                }
                Event::Signal { task, signal } => {
                    self.count_stop(task);
                    let is_own = signal == libc::SIGTRAP && self.serve_trap(task)?;
                    if self.has_reached_goal() {
                        return Ok(Ending::Stopped);
                    }
                    task.resume(if is_own { 0 } else { signal });
                }
                Event::Spawn { task, child } => {
                    self.count_stop(task);
                    self.has_spawned = true;
                    if let Some(owner) =
                        self.owners.get(&task).copied().or(self.open_call(task).map(|call| (task, call)))
                    {
                        self.owners.insert(child, owner);
                    }
                    task.resume(0);
                }
                Event::Exit { task, cpu_time } => {
                    self.charge_owner(task, cpu_time.unwrap_or_default());
                    task.resume(0);
                }
                Event::NoSlot(_) => {
                    refuse!("more than {} threads were alive at once", self.supervisor.slots.count() - 1)
                }
                Event::Held { .. } => {}
                Event::Finished(exit) => return Ok(exit.map_or(Ending::TimedOut, Ending::Exited)),
            }
        }
    }

    fn has_reached_goal(&self) -> bool {
        match self.goal {
            Goal::Everything => false,
            // With several threads, a later call may start before the last one has ended.
            Goal::Until(last) => !self.has_spawned && self.supervisor.slots.get(0).read(CALLS) > last,
            Goal::Capture(numbers) => self.captures.len() == numbers.len(),
        }
    }

    fn count_stop(&self, task: Task) {
        if let Some(slot) = self.supervisor.slot_of(task) {
            slot.add(TRACER_STOPS, 1);
        }
    }

    fn open_call(&self, task: Task) -> Option<u64> {
        let slot = self.supervisor.slot_of(task)?;
        (slot.read(OPEN_AT) != 0).then(|| slot.read(NUMBER))
    }

    /// Adds an ending thread's CPU time to the call that started it, if that is still open.
    fn charge_owner(&mut self, task: Task, nanoseconds: u64) {
        if let Some((owner, call)) = self.owners.remove(&task)
            && self.open_call(owner) == Some(call)
            && let Some(slot) = self.supervisor.slot_of(owner)
        {
            slot.add(HELPER_TIME, nanoseconds);
        }
    }

    /// Says whether the trap was one of perfql's, and not the program's own.
    fn serve_trap(&mut self, task: Task) -> Result<bool> {
        // The thread may just have been killed.
        let Ok(registers) = task.registers() else { return Ok(false) };
        if self.installer.loader_hook == Some(RuntimeAddress(registers.rip - 1)) {
            let remote = self.supervisor.remote(task)?;
            self.installer.install_late(&remote)?;
            // The loader's function does nothing but return.
            let rip = remote.read_word(RuntimeAddress(registers.rsp))?;
            remote.set_registers(Registers { rip, rsp: registers.rsp + 8, ..registers })?;
            return Ok(true);
        } else if !self.installer.traps.contains(&registers.rip) {
            return Ok(false);
        }
        let mut next_trap = None;
        if let Goal::Capture(numbers) = self.goal {
            if let Some(number) = self.open_call(task).filter(|number| numbers.contains(number)) {
                let capture = self.capture(&self.supervisor.remote(task)?, number)?;
                self.captures.push(capture);
            }
            next_trap = numbers.iter().find(|number| self.captures.iter().all(|done| done.number != **number));
        }
        self.supervisor.slots.get(0).write(NEXT_TRAP, next_trap.copied().unwrap_or(u64::MAX));
        Ok(true)
    }

    /// Forks a thread that has stopped in a starting probe, and takes the copy back to before the probe.
    fn capture(&mut self, original: &Remote, number: u64) -> Result<Capture> {
        let had_threads = perfql_linux::sysfs::entries(format!("/proc/{}/task", original.task.0)).len() > 1;
        let mut process = Process::fork(original, None, &self.job.cancel)?;
        self.supervisor.family.spare(&process.tracee);
        let in_probe = process.registers()?;
        let Some(start) = self.installer.starts.get(&process.read_word(RuntimeAddress(in_probe.rsp))?) else {
            refuse!("the program has written over the stack of a probe")
        };
        process.initial = Registers { rip: *start, rsp: in_probe.rsp + 8 + PROBE_ARGUMENTS as u64, ..in_probe };
        process.module = self.installer.module.clone();
        for original in self.installer.originals.iter().rev() {
            // A library that another process loaded late is not in this one.
            let _ = patching::apply(&process, std::slice::from_ref(original));
        }
        let slots = &self.supervisor.slots;
        process.unmap(slots.addresses())?;
        Ok(Capture { number, process, had_threads })
    }
}
