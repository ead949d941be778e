//! What `counting` and `sampling` observe: a command, running processes or every CPU, from start to end.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use perfql_base::command::{Launch, Stream};
use perfql_base::repetition::{Player, Repetition, collision};
use perfql_base::{Cancel, Job, Result, fail, failure};
use perfql_binary::Elf;
use perfql_linux::contents::Contents;
use perfql_linux::counter::{self, Attr};
use perfql_linux::events::{HIGHEST_STANDARD_LEVEL, explain_refusal};
use perfql_linux::launch::{Child, Exit, Finished, HeldChild, Program};
use perfql_linux::limits;
use perfql_linux::placement::THIS_THREAD;
use perfql_linux::threads::{descendants_of, process_of, threads_of};
use perfql_linux::wait::{Watched, wait};
use perfql_linux::{Errno, Pid, sysfs};

use crate::left_out::LeftOut;

/// How soon a request to stop is noticed.
const CANCEL_PERIOD: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub commands: Vec<String>,
    pub launch: Launch,
    pub pids: Vec<i32>,
    /// Whether the processes that those have already started are observed too.
    pub has_children: bool,
    pub all_cpus: bool,
    /// When to stop, if nothing has ended by then.
    pub duration: Option<Duration>,
    /// One for each command.
    pub names: Option<Vec<String>>,
    pub repetition: Repetition,
}

impl Subject {
    pub fn check(&self) -> Result<()> {
        self.repetition.check(self.commands.len())?;
        if self.repetition.lockstep && self.all_cpus {
            fail!("all_cpus would count each program of a lockstep for the others too; leave one of them out");
        }
        match (self.commands.is_empty(), self.pids.first(), self.all_cpus) {
            (true, None, false) => fail!("give a command, or pid, or all_cpus => true"),
            (false, Some(_), _) | (_, Some(_), true) => fail!("pid goes with neither a command nor all_cpus"),
            _ => Ok(()),
        }
    }

    /// Each command's program, or one `None` where there is no command.
    pub(crate) fn programs(&self) -> Result<Vec<Option<Program>>> {
        if self.commands.is_empty() {
            return Ok(vec![None]);
        }
        Ok(self.launch.commands(&self.commands)?.into_iter().map(Some).collect())
    }

    /// Whether all its programs are written in Go.
    pub(crate) fn is_go(&self) -> bool {
        let of_commands = self.commands.iter().map(|command| Some(self.launch.find(command).ok()?.0));
        let paths = of_commands.chain(self.pids.iter().map(|pid| Some(format!("/proc/{pid}/exe").into())));
        let open = |path: PathBuf| Elf::parse(Arc::new(Contents::of(&path).ok()?)).ok();
        !self.all_cpus && paths.into_iter().all(|path| path.and_then(open).is_some_and(|elf| elf.is_go()))
    }

    /// What the rows call each command, or else the process or the machine.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let defaults = self.default_names();
        let names = self.names.as_ref().unwrap_or(&defaults);
        if names.len() != defaults.len() {
            fail!("name must have one entry for each command: {} were given for {}", names.len(), defaults.len());
        }
        let distinct = |(position, name): (usize, &String)| match names[..position]
            .iter()
            .filter(|earlier| *earlier == name)
            .count()
        {
            0 => Ok(name.clone()),
            _ if self.names.is_some() => fail!("the name '{name}' is given twice"),
            earlier => Ok(format!("{name} #{}", earlier + 1)),
        };
        names.iter().enumerate().map(distinct).collect()
    }

    fn default_names(&self) -> Vec<String> {
        let with_arguments = |command: &String| {
            let arguments = self.launch.args.iter().flatten();
            arguments.fold(command.clone(), |line, argument| format!("{line} {argument}"))
        };
        match (self.pids.is_empty(), self.commands.is_empty()) {
            (false, _) => vec![format!("pid {}", self.pid_list())],
            (true, true) => vec!["all CPUs".into()],
            (true, false) => self.commands.iter().map(with_arguments).collect(),
        }
    }

    fn pid_list(&self) -> String {
        self.pids.iter().map(i32::to_string).collect::<Vec<_>>().join(", ")
    }

    /// Why the kernel refused an event, and the remedy. `Err` where no event at all can be had.
    pub(crate) fn explain(&self, errno: Errno, attr: &Attr) -> Result<String> {
        let level = sysfs::paranoid_level().unwrap_or(2);
        let may_measure_itself = || {
            let mut harmless = dummy_attr();
            harmless.set_disabled(1);
            counter::Counter::open(&harmless, Some(Pid::from_raw(0)), None, None).is_ok()
        };
        match (errno, self.pids.first()) {
            (Errno::EMFILE | Errno::ENFILE, _) => fail!(
                "each event takes a file for every CPU or thread, and the limit of {} open files was reached. Raise it \
                 with `ulimit -n`, or ask for fewer events",
                limits::open_files().unwrap_or(0)
            ),
            (Errno::EACCES, _) if self.all_cpus && level > HIGHEST_STANDARD_LEVEL => fail!(
                "all_cpus needs `sysctl kernel.perf_event_paranoid=0` (it is {level}), or a level of at most \
                 {HIGHEST_STANDARD_LEVEL} and the capability PERFMON"
            ),
            (Errno::EACCES, _) if self.all_cpus && level > 0 => {
                fail!("all_cpus needs the capability PERFMON, or `sysctl kernel.perf_event_paranoid=0` (it is {level})")
            }
            (Errno::EACCES, Some(_)) if attr.exclude_kernel() == 1 && may_measure_itself() => fail!(
                "{} belongs to another user, or may not be traced. Run as its owner, or with the capability PERFMON",
                match (&self.pids[..], self.has_children) {
                    ([pid], false) => format!("process {pid}"),
                    _ => "one of the processes".into(),
                }
            ),
            _ => Ok(explain_refusal(errno, attr)),
        }
    }
}

/// An event that counts nothing, and that every user who may use perf events at all may open.
pub(crate) fn dummy_attr() -> Attr {
    use counter::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};
    let (size, config) = (size_of::<Attr>() as u32, PERF_COUNT_SW_DUMMY.into());
    let mut attr = Attr { type_: PERF_TYPE_SOFTWARE, size, config, ..Attr::default() };
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

/// A subject on which events can be opened. A command is held just before its `exec`.
pub(crate) struct Ready<'a> {
    pub subject: &'a Subject,
    /// `None` stands for every thread of a CPU.
    pub threads: Vec<Option<Pid>>,
    /// Those that were running already.
    pub processes: Vec<i32>,
    held: Option<HeldChild>,
    watched: Vec<Watched>,
    left_out: Option<LeftOut>,
}

impl<'a> Ready<'a> {
    pub fn new(subject: &'a Subject, program: Option<&Program>) -> Result<Self> {
        let held = program.map(Program::start_held).transpose()?;
        let mut processes = Vec::new();
        for &pid in &subject.pids {
            let process = process_of(pid).ok_or_else(|| failure!("there is no process {pid}"))?;
            processes.extend(Some(process).filter(|process| !processes.contains(process)));
        }
        let (descendants, mut left_out) = (descendants_of(&processes), None);
        if subject.has_children {
            processes.extend(descendants);
        } else {
            left_out = LeftOut::new(&processes, &descendants);
        }
        let child = held.as_ref().map(HeldChild::pid);
        let threads = match processes.is_empty() {
            true => vec![child.filter(|_| !subject.all_cpus)],
            false => processes.iter().flat_map(|&pid| threads_of(pid)).map(Some).collect(),
        };
        let watched = processes.iter().map(|&pid| Pid::from_raw(pid)).chain(child).map(Watched::new).collect();
        Ok(Self { subject, threads, processes, held, watched, left_out })
    }

    /// The calling thread. `subject` only words the errors.
    pub fn this_thread(subject: &'a Subject) -> Self {
        let (processes, watched) = (Vec::new(), Vec::new());
        Self { subject, threads: vec![Some(THIS_THREAD)], processes, held: None, watched, left_out: None }
    }

    /// Otherwise the caller enables its events, just before `start`.
    pub fn starts_at_exec(&self) -> bool {
        self.held.is_some() && !self.subject.all_cpus
    }

    /// Makes an event wait for the start, and follow new threads and children. A group's member goes with its leader.
    pub fn prepare(&self, attr: &mut Attr, is_leader: bool) {
        attr.set_inherit((!self.subject.all_cpus).into());
        attr.set_disabled(is_leader.into());
        attr.set_enable_on_exec((is_leader && self.starts_at_exec()).into());
        if !is_leader {
            attr.set_pinned(0);
        }
    }

    /// With a player, the command runs only in its turns.
    pub fn start(self, player: Option<&'a Player>) -> Result<Running<'a>> {
        let Self { subject, held, watched, left_out, .. } = self;
        if let Some((player, held)) = player.zip(held.as_ref()) {
            player.join(held.pid());
        }
        let started = Instant::now();
        let child = held.map(HeldChild::release).transpose()?;
        Ok(Running { subject, child, watched, left_out, player, started, early_end: Arc::default(), ended: None })
    }
}

/// Dropping it kills a command, and leaves any other process alone.
pub(crate) struct Running<'a> {
    subject: &'a Subject,
    child: Option<Child>,
    /// It has ended when all of these have. Only the last is looked at.
    watched: Vec<Watched>,
    left_out: Option<LeftOut>,
    player: Option<&'a Player<'a>>,
    started: Instant,
    early_end: Arc<Cancel>,
    ended: Option<(Duration, Reason)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    Exit,
    Duration,
    Timeout,
    Cancel,
}

impl Running<'_> {
    /// Since the start, and no further than the end. The turns of other programs are left out.
    pub fn elapsed(&self) -> Duration {
        match (self.ended, self.player) {
            (Some((elapsed, _)), _) => elapsed,
            (None, Some(player)) => player.elapsed(),
            (None, None) => self.started.elapsed(),
        }
    }

    /// Lets the user end it as `duration` would.
    pub fn offer_early_end(&self, job: &Job) {
        job.offer_early_end(&self.early_end);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// Sleeps for a moment: no longer than to `until`, to the end, or until one of `events` has filled its ring.
    /// Gives the positions of the events that have hung up.
    pub fn wait(&mut self, job: &Job, events: &[BorrowedFd], until: Option<Duration>) -> Result<Vec<usize>> {
        let limits = [(self.subject.duration, Reason::Duration), (self.subject.launch.timeout, Reason::Timeout)];
        let moments = limits.iter().filter_map(|(limit, _)| *limit).chain(until);
        let timeout = moments.map(|moment| moment.saturating_sub(self.elapsed())).fold(CANCEL_PERIOD, Duration::min);
        let woken = wait(self.watched.last(), events, timeout).map_err(|error| failure!("cannot wait: {error}"))?;
        let elapsed = self.elapsed();
        let passed = limits.into_iter().find(|(limit, _)| limit.is_some_and(|limit| elapsed >= limit));
        let have_all_ended = woken.has_ended && self.watched.pop().is_some() && self.watched.is_empty();
        let reason = have_all_ended.then_some(Reason::Exit).or(passed.map(|(_, reason)| reason));
        let reason = reason.or(self.early_end.is_requested().then_some(Reason::Duration));
        self.ended = reason.or(job.cancel.is_requested().then_some(Reason::Cancel)).map(|reason| (elapsed, reason));
        Ok(woken.hung_up)
    }

    /// Ends a command that still runs, with whatever it started, and says if it failed.
    pub fn finish(mut self, job: &Job, name: &str) -> Result<Option<Outcome>> {
        self.left_out.as_ref().inspect(|left_out| left_out.report(job, name));
        let finished = self.child.as_mut().map(Child::kill).transpose();
        let finished = finished.map_err(|error| failure!("cannot wait for {name}: {error}"))?;
        match (self.ended, finished) {
            (Some((elapsed, Reason::Timeout)), Some(_)) => {
                job.notice(format!(
                    "{name} was killed at its timeout, after {:.1}s; its rows are kept",
                    elapsed.as_secs_f64()
                ));
            }
            (Some((_, Reason::Exit)), Some(Finished { exit, .. })) if exit != Exit::Code(0) => {
                if self.player.is_some() {
                    return Err(collision(name, exit));
                }
                let is_silenced = self.subject.launch.stderr == Stream::Null;
                let hint = if is_silenced { ". To see its messages, pass stderr => 'inherit'" } else { "" };
                job.notice(format!("{name} {exit}; its rows are kept{hint}"));
            }
            _ => {}
        }
        let was_stopped = matches!(self.ended, Some((_, Reason::Duration)));
        Ok(finished.map(|finished| Outcome { finished, was_stopped }))
    }
}

/// How a command ended.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub finished: Finished,
    /// perfql ended it after `duration`, which is no failure of its own.
    was_stopped: bool,
}

impl Outcome {
    pub fn exit_code(&self) -> Option<i64> {
        (!self.was_stopped).then(|| self.finished.exit.code().into())
    }
}
