//! Generates the harness: routines that each time one window, and a driver that calls them between two gauges.

use iced_x86::code_asm::*;
use iced_x86::{Instruction, Register};
use perfql_linux::topology::Model;

use super::arguments::{Arguments, gpr, xmm};
use super::copy::{Function, TimedRegion};
use super::dataflow::RegisterSet;
use super::probes::{CURSOR, Probes, emit_timestamp};
use super::state::{Restorer, StateCode};
use super::subject::Hook;
use crate::Result;
use crate::benchmark::inputs::ARGUMENT_REGISTERS;
use crate::x86::emitter::{Emitter, emit};
use crate::x86::process::Process;

/// Dependent multiplies in a gauge's reference chain, in the anchor, and in a link, which they make longer than a call.
pub const REFERENCE_LINKS: u32 = 64 * 32;
pub const ANCHOR_LINKS: u32 = 10;
const PADDING_LINKS: u32 = 6;
pub const CANARY_ADDS: u32 = 64 * 160;
/// A gauge's record: the times before and after nothing, the reference chain and the canary.
pub const GAUGE_WORDS: usize = 6;

/// How the calls of a window are arranged, and so what is taken off its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Nothing between the calls. The baseline is the probes alone.
    BackToBack,
    /// An `lfence` before each call. The baseline calls the anchor, whose known latency is added back.
    Fenced,
    /// Each call's inputs wait for this result of the last. The baseline does the same with the anchor, or for a vector
    /// result, with an empty target.
    Linked(Register),
    /// Probes at the region's bounds. The baseline is the anchor as a region.
    Region,
}

impl Method {
    pub fn has_anchor(self) -> bool {
        match self {
            Self::Fenced | Self::Region => true,
            Self::Linked(result) => result.is_gpr(),
            Self::BackToBack => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::BackToBack => "back-to-back",
            Self::Fenced => "fenced",
            Self::Linked(_) => "linked",
            Self::Region => "region",
        }
    }
}

pub enum Body {
    Call(u64),
    /// Code that works anywhere.
    Bytes(Vec<u8>),
    /// Code that refers to its file.
    Instructions(Vec<Instruction>),
    Region {
        function: Function,
        begins: Vec<u64>,
        ends: Vec<u64>,
    },
}

/// What a window runs in the target's place.
#[derive(Clone, Copy, PartialEq)]
enum Stand {
    Target,
    Anchor,
    Empty,
    /// Not even the loop.
    Absent,
}

/// What is the same for every harness of one process.
pub struct Stage<'a> {
    pub body: &'a Body,
    pub arguments: &'a Arguments,
    pub setup: Option<&'a Hook>,
    pub teardown: Option<&'a Hook>,
    pub restorer: Option<&'a Restorer>,
    pub controls: Controls,
    pub stack: u64,
    pub usage: Usage,
    /// For inline code and regions.
    pub alignment: Option<u64>,
}

/// How the target uses registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Loaded for each call.
    pub inputs: RegisterSet,
    /// It leaves these as they are, and does not read them.
    pub spare: RegisterSet,
    /// Its copies may run on from each other's registers.
    pub runs_on: bool,
    /// Results that it leaves on the x87 stack.
    pub x87_results: u32,
}

impl Usage {
    /// The arguments in their order, then the rest. The CPU gets to the first one first.
    fn general_inputs(&self) -> impl Iterator<Item = Register> {
        let arguments = ARGUMENT_REGISTERS.into_iter().filter(|register| self.inputs.has(*register));
        arguments.chain((self.inputs & !RegisterSet::arguments()).general())
    }

    fn first_input(&self) -> Option<Register> {
        self.general_inputs().next()
    }
}

/// Variables by which the parent steers the harness, in this order.
#[derive(Clone, Copy)]
pub struct Controls(pub u64);

impl Controls {
    pub const SIZE: u64 = 128;
    const SAMPLES: u64 = 0;
    const WINDOWS: u64 = 1;
    const TRIPS: u64 = 2;
    const OUTPUT: u64 = 3;
    const WINDOWS_LEFT: u64 = 4;
    const TRIPS_LEFT: u64 = 5;
    const TABLE_END: u64 = 6;
    const DRIVER_STACK: u64 = 7;
    const ZERO: u64 = 8;
    const MXCSR: u64 = 10;
    const RESULT: u64 = 11;
    const TIME: u64 = 12;

    fn word(self, index: u64) -> AsmMemoryOperand {
        qword_ptr(self.0 + 8 * index)
    }

    pub fn set(self, process: &Process, samples: u64, windows: u64, trips: u64, output: u64) -> Result<()> {
        Ok(process.tracee.write(self.0, &[samples, windows, trips, output].map(u64::to_le_bytes).concat())?)
    }

    pub fn set_mxcsr(self, process: &Process, value: u32) -> Result<()> {
        Ok(process.tracee.write(self.0 + 8 * Self::MXCSR, &value.to_le_bytes())?)
    }

    /// What the last single call returned.
    pub fn result(self, process: &Process) -> Result<u64> {
        Ok(process.tracee.read_word(self.0 + 8 * Self::RESULT)?)
    }
}

#[derive(Clone, Copy)]
pub struct Design<'a> {
    pub method: Method,
    pub copies: u64,
    /// Whether the copies are in a loop. Without one, a single copy takes its input before the state is set.
    pub loops: bool,
    pub state: Option<&'a StateCode>,
    /// Hides the target's address from the front end until the window starts, so that cold code is not fetched early.
    pub gated: bool,
    /// The first window of each three runs an empty target, for counts and for the floor of the method.
    pub with_empty: bool,
}

/// Entry points. Each ends in an `int3`.
pub struct Driver {
    /// Takes the samples that the controls ask for.
    pub samples: u64,
    /// The same, with a second baseline window in the target's place.
    pub dry_run: u64,
    /// One window of the target.
    pub target_alone: u64,
    /// The inside copy of a region.
    pub region: Option<std::ops::Range<u64>>,
}

/// Where a call that is not timed stops, so that the parent can watch it.
#[derive(Clone, Copy)]
pub struct Inspection {
    pub start: u64,
    /// The `int3` that follows the target. Another comes just before it, and a third after the teardown.
    pub after: u64,
}

impl Stage<'_> {
    pub fn emit_inspection(&self, process: &Process, code: &mut Emitter) -> Result<Inspection> {
        let start = code.here()?;
        self.emit_prologue(process, code, true)?;
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        emit!(code; int3());
        emit_body(code, self.body)?;
        let after = code.here()?;
        emit!(code; int3());
        self.emit_hook(process, code, self.teardown)?;
        emit!(code; int3());
        Ok(Inspection { start, after })
    }

    pub fn emit_driver(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        design: Design,
        probes: &Probes,
    ) -> Result<Driver> {
        let baseline = match design.method {
            Method::BackToBack => Stand::Absent,
            method if method.has_anchor() => Stand::Anchor,
            _ => Stand::Empty,
        };
        let mut region = None;
        let mut windows = Vec::new();
        for stand in [Stand::Empty, baseline, Stand::Target].into_iter().skip(usize::from(!design.with_empty)) {
            let stand_in = self.emit_stand_in(process, code, stand, design, probes, &mut region)?;
            windows.push(self.emit_window(
                process,
                code,
                stand,
                stand_in.as_ref().unwrap_or(self.body),
                design,
                probes,
            )?);
        }
        let gauge = self.emit_gauge(code)?;
        let last = windows.len() - 1;
        let samples = self.emit_sample_loop(code, gauge, &windows)?;
        let target_alone = code.here()?;
        emit!(code; call(windows[last]); int3());
        windows[last] = windows[last - 1];
        Ok(Driver { samples, dry_run: self.emit_sample_loop(code, gauge, &windows)?, target_alone, region })
    }

    fn emit_sample_loop(&self, code: &mut Emitter, gauge: u64, windows: &[u64]) -> Result<u64> {
        let word = |index| self.controls.word(index);
        let sample = code.here()?;
        emit!(code; call(gauge); mov(rax, word(Controls::WINDOWS)); mov(word(Controls::WINDOWS_LEFT), rax));
        let window = code.here()?;
        windows.iter().try_for_each(|routine| code.call(*routine))?;
        emit!(code; dec(word(Controls::WINDOWS_LEFT)); jnz(window); dec(word(Controls::SAMPLES)); jnz(sample); call(gauge); int3());
        Ok(sample)
    }

    /// The chain takes the same cycles whatever else the core does. The canary slows when a sibling thread is busy.
    fn emit_gauge(&self, code: &mut Emitter) -> Result<u64> {
        let start = code.pad_to(64, 0)?;
        emit!(code; mov(r15, self.controls.word(Controls::OUTPUT)));
        let chain: &dyn Fn(&mut Emitter, u32) -> Result<(), IcedError> = &|code, _| code.imul_2(ebx, ebx);
        let canary =
            &|code: &mut Emitter, n: u32| code.add([r8, r9, r10, r11, r12, r13, rsi, rdi][n as usize % 8], rbx);
        for (count, instruction) in [(0, chain), (REFERENCE_LINKS / 64, chain), (CANARY_ADDS / 64, canary)] {
            let stamp = |code: &mut Emitter| {
                emit_timestamp(code, self.controls.0 + 8 * Controls::TIME)?;
                emit!(code; mov(qword_ptr(r15), rax); add(r15, 8));
                Ok::<_, crate::Error>(())
            };
            stamp(code)?;
            emit!(code; mov(ecx, 64));
            code.pad_to(64, 64 - 3)?;
            emit!(code; lfence());
            let top = code.here()?;
            (0..count).try_for_each(|n| instruction(code, n))?;
            if count > 0 {
                emit!(code; dec(ecx); jnz(top));
            }
            stamp(code)?;
        }
        emit!(code; mov(self.controls.word(Controls::OUTPUT), r15); ret());
        Ok(start)
    }

    /// What to run in place of `self.body`, if anything.
    fn emit_stand_in(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        stand: Stand,
        design: Design,
        probes: &Probes,
        region: &mut Option<std::ops::Range<u64>>,
    ) -> Result<Option<Body>> {
        let mut stand_in = Emitter::at(1 << 12)?;
        if stand == Stand::Anchor {
            let free = if self.counter() == Some(Register::RAX) { Register::RCX } else { Register::RAX };
            let [input, result] = match design.method {
                Method::Linked(result) => [self.usage.first_input().unwrap_or(result), result],
                _ => [free, free],
            };
            emit_multiplies(&mut stand_in, result, input, ANCHOR_LINKS)?;
        }
        let is_inline = matches!(self.body, Body::Bytes(_) | Body::Instructions(_));
        let end = stand_in.here()?;
        if !is_inline {
            emit!(stand_in; ret());
        }
        let (start, bytes) = stand_in.finish()?;
        Ok(match self.body {
            Body::Region { function, begins, ends } => {
                let stand_in = Function::of_straight_code(super::subject::decode(&bytes, start));
                let mut timed =
                    TimedRegion { function, begins, ends, probes, state: design.state, alignment: self.alignment };
                let (own_begins, own_ends) =
                    ([start], [end].into_iter().filter(|end| *end > start).collect::<Vec<_>>());
                if stand != Stand::Target {
                    timed = TimedRegion {
                        function: &stand_in,
                        begins: &own_begins,
                        ends: &own_ends,
                        alignment: Some(64),
                        ..timed
                    };
                }
                let (entry, inside) = timed.emit(process, code)?;
                *region = Some(inside);
                Some(Body::Call(entry))
            }
            _ if stand == Stand::Target => None,
            _ if is_inline => Some(Body::Bytes(bytes)),
            _ => {
                let address = code.pad_to(64, 0)?;
                code.raw(&bytes)?;
                Some(Body::Call(address))
            }
        })
    }

    fn emit_window(
        &self,
        process: &Process,
        code: &mut Emitter,
        stand: Stand,
        body: &Body,
        design: Design,
        probes: &Probes,
    ) -> Result<u64> {
        let word = |index| self.controls.word(index);
        let (is_target, is_batch) = (stand == Stand::Target, design.loops || design.copies > 1);
        let gate = match body {
            Body::Call(function) if design.gated && design.method != Method::Region => {
                Some(Body::Call(emit_gate(code, *function)?))
            }
            _ => None,
        };
        let start = code.pad_to(64, 0)?;
        emit!(code; mov(word(Controls::DRIVER_STACK), rsp));
        self.emit_prologue(process, code, is_target)?;
        (0..probes.record_words()).try_for_each(|index| code.mov(probes.total(index), 0))?;
        emit!(code;
            mov(rax, qword_ptr(self.arguments.cursor));
            mov(probes.total(CURSOR), rax);
            imul_3(rcx, word(Controls::TRIPS), (design.copies * self.arguments.stride) as i32);
            add(rax, rcx);
            mov(word(Controls::TABLE_END), rax);
            mov(rax, word(Controls::TRIPS));
            mov(word(Controls::TRIPS_LEFT), rax);
        );
        if design.method != Method::Region {
            design.state.iter().try_for_each(|state| state.emit(code))?;
            probes.emit_start(code)?;
        }
        self.emit_calls(code, (stand != Stand::Absent).then(|| gate.as_ref().unwrap_or(body)), design)?;
        if !is_batch && matches!(body, Body::Call(_)) {
            emit!(code; mov(word(Controls::RESULT), rax));
        }
        if design.method != Method::Region {
            probes.emit_stop(code)?;
        }
        emit!(code; cld(); mov(rsp, self.stack));
        if is_target {
            self.emit_hook(process, code, self.teardown)?;
            emit!(code; mov(rax, word(Controls::TABLE_END)); sub(rax, qword_ptr(self.arguments.cursor)));
            self.arguments.emit_advance(code)?;
        }
        emit!(code; mov(rdi, word(Controls::OUTPUT)));
        for index in 0..probes.record_words() {
            emit!(code; mov(rax, probes.total(index)); stosq());
        }
        emit!(code; mov(word(Controls::OUTPUT), rdi); mov(rsp, word(Controls::DRIVER_STACK)); ret());
        Ok(start)
    }

    /// Puts the stack, the floating-point state, memory and the frame in their starting condition.
    fn emit_prologue(&self, process: &Process, code: &mut Emitter, is_target: bool) -> Result<()> {
        emit!(code; mov(rsp, self.stack); cld(); fninit(); ldmxcsr(dword_ptr(self.controls.0 + 8 * Controls::MXCSR)));
        if Model::get().has("avx") {
            emit!(code; vzeroupper());
        }
        if is_target {
            self.restorer.iter().try_for_each(|restorer| restorer.emit(code))?;
        }
        self.arguments.emit_take_record(code)?;
        if is_target {
            self.emit_hook(process, code, self.setup)?;
            if let Some(Hook::Assembly(_)) = self.setup {
                self.arguments.emit_keep_prepared(code)?;
            }
        }
        Ok(())
    }

    fn emit_hook(&self, process: &Process, code: &mut Emitter, hook: Option<&Hook>) -> Result<()> {
        let Some(hook) = hook else { return Ok(()) };
        self.arguments.emit_load_given(code)?;
        match hook {
            Hook::Function(address) => emit!(code; call(process.runtime(*address))),
            Hook::Assembly(bytes) => code.raw(bytes)?,
        }
        Ok(code.mov(rsp, self.stack)?)
    }

    /// The register that counts trips, or walks the table of inputs.
    pub fn counter(&self) -> Option<Register> {
        (self.usage.spare & !self.arguments.temporaries()).general().next_back()
    }

    /// The inside of a window, from the loading of registers on.
    fn emit_calls(&self, code: &mut Emitter, body: Option<&Body>, design: Design) -> Result<()> {
        let word = |index| self.controls.word(index);
        let stride = if design.loops || design.copies > 1 { self.arguments.stride } else { 0 };
        let counter = self.counter().map(gpr);
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        if let Some(counter) = counter {
            emit!(code; mov(counter, if stride > 0 { qword_ptr(self.arguments.cursor) } else { word(Controls::TRIPS) }));
        }
        let is_inline = !matches!(body, Some(Body::Call(_)));
        let (modulus, remainder) =
            self.alignment.filter(|_| is_inline).map_or((64, 0), |alignment| (2 * alignment, alignment));
        // The padding is jumped over, and the first copy follows the three bytes of the `lfence`.
        let over = code.open_jump()?;
        let fence = code.pad_to(modulus, remainder + 4 * modulus - 3)?;
        code.close_jump(over, fence);
        emit!(code; lfence());
        let Some(body) = body else { return Ok(()) };
        let top = code.here()?;
        let runs_on = self.usage.runs_on && design.method == Method::BackToBack && stride == 0;
        for copy in 0..design.copies {
            let link = if let Method::Linked(result) = design.method {
                self.link_register(result).zip(Some(result))
            } else {
                None
            };
            link.iter().try_for_each(|(zero, result)| self.emit_zero_after(code, *zero, *result))?;
            if !runs_on {
                let record = counter.filter(|_| stride > 0).map(|counter| counter + copy * stride);
                self.arguments.emit_call_inputs(code, self.usage.inputs, record)?;
            }
            match link {
                Some((zero, _)) if zero.is_gpr() => {
                    self.usage.general_inputs().try_for_each(|input| code.add(gpr(input), gpr(zero)))?;
                }
                Some((zero, _)) => {
                    self.usage.inputs.vectors().try_for_each(|input| code.orpd(xmm(input), xmm(zero)))?
                }
                None if design.method == Method::Fenced => emit!(code; lfence()),
                None => {}
            }
            emit_body(code, body)?;
            // A `long double` result would overflow the x87 stack, which is slow.
            (0..self.usage.x87_results).try_for_each(|_| code.ffreep(st0))?;
        }
        match counter {
            _ if !design.loops => {}
            Some(counter) if stride > 0 => {
                emit!(code; add(counter, (design.copies * stride) as i32); cmp(counter, word(Controls::TABLE_END)); jne(top));
            }
            Some(counter) => emit!(code; dec(counter); jnz(top)),
            None => emit!(code; dec(word(Controls::TRIPS_LEFT)); jnz(top)),
        }
        Ok(())
    }

    /// The register that links a call to the last one's `result`, if the target has inputs of that kind and one is free.
    pub fn link_register(&self, result: Register) -> Option<Register> {
        let taken = self.usage.inputs | self.arguments.temporaries() | RegisterSet::of(self.counter());
        match result.is_gpr() {
            true => self.usage.first_input().and((!taken).general().next()),
            // The baseline is then an empty target, which must pass its input on as its result.
            false => (!taken).vectors().next_back().filter(|_| self.usage.inputs.has(result)),
        }
    }

    /// Makes a zero that the CPU cannot know before it knows `result`.
    fn emit_zero_after(&self, code: &mut Emitter, zero: Register, result: Register) -> Result<()> {
        if result.is_gpr() {
            return emit_multiplies(code, zero, result, PADDING_LINKS);
        }
        emit!(code; movups(xmm(zero), ptr(self.controls.0 + 8 * Controls::ZERO)); andpd(xmm(zero), xmm(result)));
        Ok((0..PADDING_LINKS).try_for_each(|_| code.mulpd(xmm(zero), xmm(zero)))?)
    }
}

/// A chain of `links` multiplies from `input` to `result`, which is 0.
fn emit_multiplies(code: &mut Emitter, result: Register, input: Register, links: u32) -> Result<()> {
    let [result, input] = [result, input].map(|register| get_gpr32(register.full_register32()).unwrap_or(eax));
    emit!(code; imul_3(result, input, 0));
    Ok((1..links).try_for_each(|_| code.imul_2(result, result))?)
}

pub fn emit_body(code: &mut Emitter, body: &Body) -> Result<()> {
    match body {
        Body::Call(function) => Ok(code.call(*function)?),
        Body::Bytes(bytes) => code.raw(bytes),
        Body::Instructions(instructions) => code.relocated(instructions).map(drop),
        Body::Region { function, .. } => Ok(code.call(function.entry)?),
    }
}

/// Jumps to `function` by a return that is always mispredicted, into a loop that fetches nothing.
fn emit_gate(code: &mut Emitter, function: u64) -> Result<u64> {
    let address = code.pad_to(8, 0)?;
    code.raw(&function.to_le_bytes())?;
    let gate = code.here()?;
    let [mut trap, mut leave] = [(); 2].map(|()| code.create_label());
    emit!(code; call(leave));
    code.set_label(&mut trap)?;
    emit!(code; pause(); lfence(); jmp(trap));
    code.set_label(&mut leave)?;
    emit!(code; add(rsp, 8); push(qword_ptr(address)); ret());
    Ok(gate)
}
