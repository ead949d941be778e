//! `call => N`: captures a program at the start of a call, so that copies of it can make that call again and again.
//!
//! The program runs twice up to the call. The first time it is forked there, which gives the *template* that every
//! measuring process is forked from. The second time the call is timed in place, which stopping for a fork would spoil.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iced_x86::Register;
use perfql_base::{Error, Job, Result, Value, refuse};
use perfql_binary::RuntimeAddress;
use perfql_calls::stopwatch::Capture;
use perfql_code::inputs::{Assignment, Key};
use perfql_inject::Process;
use perfql_linux::events::{Basic, Event, EventKind};
use perfql_linux::placement::THIS_THREAD;
use perfql_linux::sysfs;
use perfql_linux::tracee::{End, Registers, TraceError};

use crate::codegen::dataflow::RegisterSet;
use crate::codegen::restorer::Undo;
use crate::harness::reset::Reset;
use crate::harness::sandbox::{self, Policy};
use crate::harness::stepping::general_registers;
use crate::harness::{Harness, Recipe};
use crate::in_place::{check_nesting, values, wants_another_run};
use crate::inputs::Pool;
use crate::measure::Experiment;
use crate::program::Caller;
use crate::ranges::{Ranges, without};
use crate::request::Setting;
use crate::rows::Sample;
use crate::target::{Form, Target};
use crate::{Request, placement};

/// The stack on which the harness itself runs, so that it leaves the program's alone.
const HARNESS_STACK: u64 = 1 << 20;
/// Unless `runs` asks for them, no more templates are made once all of them hold this many kilobytes of memory.
const MAX_TEMPLATE_KILOBYTES: u64 = 2 << 20;

/// One call of one run of a program.
pub struct Replay {
    number: u64,
    pub template: Process,
    /// At the start of the function or the region.
    pub registers: Registers,
    pub is_region: bool,
    /// Its one input: the registers.
    pub pool: Rc<Pool>,
    pub policy: Policy,
    pub undo: Undo,
    /// Whether it changes nothing but the stack below its own frame, so that nothing need be put back.
    is_pure: bool,
    /// For each column, what the call took in its program.
    pub in_place: Vec<Option<f64>>,
}

/// For each target and then each call, a replay from each run of the program.
pub struct Replays(Vec<Vec<Vec<Replay>>>);

impl Replays {
    /// `cpus` are those that the programs may use.
    pub fn capture(experiment: &Experiment, targets: &[Target], cpus: &[usize]) -> Result<Self> {
        let Experiment { request, job, .. } = *experiment;
        let callers = Caller::for_all(targets, request, job)?;
        let mut numbers = request.call_numbers().to_vec();
        numbers.sort_unstable();
        let mut all: Vec<Vec<Vec<Replay>>> =
            targets.iter().map(|_| numbers.iter().map(|_| Vec::new()).collect()).collect();
        let (started, mut run, mut kilobytes) = (Instant::now(), 0, 0);
        // Whether a call can be replayed does not depend on `config`.
        let experiment = &Experiment { setting: &Setting::default(), ..*experiment };
        while wants_another_run(request, run, started.elapsed())
            && (request.runs.is_some() || kilobytes < MAX_TEMPLATE_KILOBYTES)
        {
            for (caller, of_target) in callers.iter().zip(&mut all) {
                job.progress("reaching the call", run as u64, request.runs.unwrap_or(1));
                placement::allow(THIS_THREAD, cpus)?;
                let (outcome, mut captures) =
                    caller.stopwatch.capture(&caller.program, request.launch.timeout, &numbers)?;
                if let Some(missing) =
                    numbers.iter().find(|number| captures.iter().all(|capture| capture.number != **number))
                {
                    return caller.refuse_missing(&outcome, Some(*missing));
                }
                captures.sort_by_key(|capture| capture.number);
                kilobytes += captures.iter().map(|capture| resident_kilobytes(&capture.process)).max().unwrap_or(0);
                placement::pin_this_thread(&experiment.counters.cpus)?;
                let learnt = captures.into_iter().map(|capture| Replay::learn(experiment, caller, capture));
                let mut replays = learnt.collect::<Result<Vec<_>>>()?;
                placement::allow(THIS_THREAD, cpus)?;
                time_in_place(caller, &mut replays, request, job)?;
                of_target.iter_mut().zip(replays).for_each(|(of_call, replay)| of_call.push(replay));
            }
            run += 1;
        }
        Ok(Self(all))
    }

    pub fn recipe<'a>(&'a self, target: &'a Target, number: u64) -> Recipe<'a> {
        let of_target = &self.0[target.position];
        let replays = of_target.iter().find(|replays| replays[0].number == number).unwrap_or(&of_target[0]);
        let reset = if replays.iter().all(|replay| replay.is_pure) { Reset::Nothing } else { Reset::Replay };
        Recipe { reset, ..Recipe::new(target, replays[0].form(target), Rc::clone(&replays[0].pool), replays) }
    }
}

fn resident_kilobytes(process: &Process) -> u64 {
    let status = sysfs::text(format!("/proc/{}/status", process.tracee.pid())).unwrap_or_default();
    sysfs::field(&status, "RssAnon").and_then(|size| size.trim_end_matches(" kB").parse().ok()).unwrap_or_default()
}

/// Runs the program again, and gives each replay what its call took there. `replays` are in order.
fn time_in_place(caller: &Caller, replays: &mut [Replay], request: &Request, job: &Job) -> Result<()> {
    let numbers: Vec<u64> = replays.iter().map(|replay| replay.number).collect();
    let mut costs = vec![None; numbers.len()];
    caller.stopwatch.time(&caller.program, request.launch.timeout, numbers.last().copied(), None, &mut |call| {
        if let Ok(position) = numbers.binary_search(&call.number) {
            costs[position] = Some(call.cost);
        }
        Ok(())
    })?;
    for (replay, cost) in replays.iter_mut().zip(costs) {
        let why = match cost {
            Some(cost) if check_nesting(caller, &cost).is_ok() => {
                replay.in_place = values(caller, &cost, request);
                continue;
            }
            Some(_) => "its nested calls are too short to be timed there",
            None => "it did not end when the program was run again",
        };
        job.notice(format!("in_place is NULL for call {} of {}: {why}", replay.number, caller.target.name));
    }
    Ok(())
}

/// Says if a call's cost in place and replayed are further apart than caches and predictors can make them.
pub fn report_other_work(name: &str, number: u64, samples: &[Sample], request: &Request, job: &Job) {
    const FACTOR: f64 = 20.0;
    const COLD_START_NANOSECONDS: f64 = 10_000.0;
    let is_time = |event: &Event| event.kind == EventKind::Tool || event.basic == Some(Basic::Cycles);
    let Some(column) = request.events.shown.iter().position(is_time) else { return };
    let nanoseconds = |sample: &Sample, value: f64| match request.events.shown[column].kind {
        EventKind::Tool => value,
        _ => value / sample.ghz,
    };
    let least = |cost: &dyn Fn(&Sample) -> Option<f64>| {
        samples.iter().filter_map(|sample| Some(nanoseconds(sample, cost(sample)?))).min_by(f64::total_cmp)
    };
    if let Some(replayed) = least(&|sample| Some(sample.values[column]? / sample.operations as f64))
        && let Some(in_place) = least(&|sample| *sample.in_place.get(column)?)
        && replayed.max(in_place) > FACTOR * replayed.min(in_place) + COLD_START_NANOSECONDS
    {
        job.notice(format!(
            "call {number} of {name} took {in_place:.0} ns in its program and {replayed:.0} ns replayed, so the two did \
             other work. Page faults do that, and so does code that depends on the clock, its pid, shared memory or an \
             earlier run. call => 'all' gives its cost in the program"
        ));
    }
}

impl Replay {
    /// Makes a template of a capture, and tries the call to see that it can be replayed, and what it changes.
    fn learn(experiment: &Experiment, caller: &Caller, capture: Capture) -> Result<Self> {
        let Capture { number, process: template, had_threads } = capture;
        let (target, registers) = (caller.target, template.initial);
        let input = input_of(&template)?;
        let mut replay = Self {
            number,
            registers,
            is_region: matches!(target.forms[0], Form::Region { .. }),
            pool: Rc::new(Pool {
                description: Some(caller.describe(&format!("call {number}"))),
                ..Pool::of_one(input)
            }),
            policy: Policy::for_replay(&template, had_threads)?,
            template,
            undo: Undo::default(),
            is_pure: false,
            in_place: Vec::new(),
        };
        let recipe = Recipe::new(target, replay.form(target), Rc::clone(&replay.pool), std::slice::from_ref(&replay));
        let mut harness = Harness::start(experiment, &recipe, 0)?;
        harness.process.advice.clear();
        let (changed, undo) = match harness.learn_replay(&replay.template) {
            Ok(learnt) => learnt,
            Err(Error::Program(cause) | Error::Refused(cause)) => {
                let cause = match (sandbox::violation(&harness.process), harness.process.end) {
                    (Some(violation), _) => format!("it {violation}"),
                    (None, Some(End::Interrupted { .. })) if had_threads => {
                        format!("it may spin on a lock that another thread holds ({cause})")
                    }
                    (None, _) => cause,
                };
                refuse!(
                    "call {number} of {} cannot be replayed: {cause}. call => 'all' times it where it happens",
                    target.name
                )
            }
            Err(other) => return Err(other),
        };
        drop(harness);
        replay.is_pure =
            !replay.is_region && undo.system_calls.is_empty() && without(&changed, &replay.dead_stack()?).is_empty();
        replay.undo = undo;
        Ok(replay)
    }

    /// The form of the target whose function holds the captured instruction.
    fn form<'a>(&self, target: &'a Target) -> &'a Form {
        let holds_start = |form: &&Form| match form {
            Form::Region { listing, .. } => listing
                .instructions
                .iter()
                .any(|i| self.template.runtime(perfql_binary::ElfAddress(i.ip())).0 == self.registers.rip),
            _ => true,
        };
        target.forms.iter().find(holds_start).unwrap_or(&target.forms[0])
    }

    /// The stack from the return address down. A coroutine's stack may lie among other data, so it has none.
    fn dead_stack(&self) -> Result<Ranges> {
        let Registers { rsp, fs_base, .. } = self.registers;
        let own = self.template.mappings()?.into_iter().filter(|mapping| mapping.range.contains(&rsp));
        // The C library puts a thread's own variables at the top of its stack.
        let stacks = own.filter(|mapping| mapping.name == "[stack]" || (rsp..mapping.range.end).contains(&fs_base));
        Ok(stacks.map(|stack| stack.range.start..rsp + 8).collect())
    }

    /// The stack pointer with which a function is called, so that it gets its own frame and stack arguments.
    pub fn stack_before_call(&self) -> Option<RuntimeAddress> {
        (!self.is_region).then_some(RuntimeAddress(self.registers.rsp + 8))
    }

    /// A fresh copy of the program, with room for a harness.
    pub fn fork(&self, timeout: Duration, job: &Job) -> Result<Process> {
        let mut process = Process::fork(&self.template, Some(timeout), &job.cancel)?;
        process.module = self.template.module.clone();
        process.initial.rsp = (process.allocate(HARNESS_STACK)? + HARNESS_STACK).0;
        let code = process.module.as_ref().map_or(self.registers.rip..self.registers.rip, |module| module.extent());
        process.reserve_near(code)?;
        Ok(process)
    }
}

/// All the registers of a captured call, as if they had been given in `data`.
fn input_of(template: &Process) -> Result<Assignment> {
    let mut registers = template.initial;
    let general = general_registers(&mut registers);
    let integer =
        |register: Register| (Key::of(register), Arc::new(Value::Integer((*general[register.number()] as i64).into())));
    let vectors = template.task.vector_registers().map_err(TraceError::from)?;
    // Loading whole `ymm` registers would slow down code that has never used them.
    let is_wide = vectors.iter().any(|vector| vector[16..] != [0; 16]);
    let vector = |(number, bytes): (u32, &[u8; 32])| {
        let register = if is_wide { Register::YMM0 } else { Register::XMM0 } + number;
        (Key::of(register), Arc::new(Value::Bytes(bytes[..register.size()].into())))
    };
    Ok(RegisterSet::ALL.general().map(integer).chain((0..).zip(&vectors).map(vector)).collect())
}
