//! Refuses `data` that leaves out an argument on which a branch or an address depends.

use perfql_base::{Result, refuse};
use perfql_binary::{ElfAddress, RuntimeAddress, Signature};
use perfql_code::inputs::{ARGUMENT_REGISTERS, Key};
use perfql_inject::Process;
use perfql_linux::tracee::End;

use super::taint::{Labels, Memory, Taint};
use super::walk::{Argument, Next, Step, Visitor, Walk};
use crate::harness::{Harness, Recipe};
use crate::measure::Experiment;

/// The inputs of a pool that are checked, and the single steps for each.
const CHECKED_INPUTS: usize = 4;
const STEPS: usize = 4000;
/// The steps where the code reads no register that was left out. They serve to find an argument on the stack.
const STEPS_FOR_STACK: usize = 64;

/// Stops at the first branch or address that depends on any label.
#[derive(Default)]
struct FirstUse(Option<(Labels, &'static str, RuntimeAddress)>);

impl Memory for FirstUse {}

impl Visitor for FirstUse {
    fn visit(&mut self, _: &Process, step: &Step) -> Next {
        let at = RuntimeAddress(step.instruction.ip());
        if step.dependence.branch != 0 {
            self.0 = Some((step.dependence.branch, "a branch", at));
        } else if step.dependence.address != 0 {
            self.0 = Some((step.dependence.address, "an address", at));
        }
        if self.0.is_some() || step.taint.labels.is_empty() { Next::Stop } else { Next::Step }
    }
}

/// Runs the target on its inputs, with zero for what they leave out, up to the first use that matters.
pub fn check(experiment: &Experiment, recipe: &Recipe, function: ElfAddress) -> Result<()> {
    let Some(binary) = recipe.target.code.binary() else { return Ok(()) };
    let arguments = Argument::all(binary.is_go());
    for input in 0..recipe.pool.inputs.len().min(CHECKED_INPUTS) {
        // The call is abandoned half way, so each needs a process.
        let mut harness = Harness::start(experiment, recipe, 0)?;
        if harness.is_whole_program {
            return Ok(());
        }
        let (given, reads) = (harness.generator.arguments.given | harness.setup_registers().written, harness.reads());
        let (mut taint, mut steps) = (Taint::new(true), STEPS_FOR_STACK);
        for (position, argument) in arguments.iter().enumerate() {
            let is_left_out = match *argument {
                Argument::Register(register) => !given.has(register) && (reads.has(register) || binary.is_go()),
                Argument::Stack(word) => word >= harness.generator.arguments.stack_arguments,
            };
            if is_left_out {
                argument.mark(&mut taint, harness.generator.stack, 1 << position);
                steps = if matches!(argument, Argument::Register(_)) { STEPS } else { steps };
            }
        }
        let (watched, _) = harness.begin_call(input)?;
        let mut first_use = FirstUse::default();
        let walked = Walk::new(&mut harness.process, taint, false).run(watched.after, steps, &mut first_use);
        // A crash is left for the measurement to meet, which runs the code as `config` asks.
        if !matches!(harness.process.end, Some(End::Exited { .. })) {
            walked?;
        }
        if let Some((labels, kind, at)) = first_use.0 {
            let (argument, signature) =
                (arguments[labels.trailing_zeros() as usize], Signature::of(&binary.elf, function));
            let key = key_of(argument, binary.is_go());
            refuse!(
                "data leaves out {key}{} of {}, on which {kind} depends{}. Give it, as data => {{{key}: ...}}{}",
                parameter_in(argument, signature.as_ref()),
                recipe.target.name,
                harness.process.at(at),
                note_on_convention(signature.as_ref(), binary.is_go())
            );
        }
    }
    Ok(())
}

/// How `data` spells an argument.
pub fn key_of(argument: Argument, is_go: bool) -> String {
    match argument {
        Argument::Register(register) => match ARGUMENT_REGISTERS.iter().position(|other| *other == register) {
            Some(position) if !is_go => format!("arg{position}"),
            _ => Key::of(register).spelling,
        },
        Argument::Stack(word) => format!("arg{}", ARGUMENT_REGISTERS.len() as u64 + word),
    }
}

/// ` (rsi: the length of `bytes: &[u8]`)`, as far as that is known.
pub fn parameter_in(argument: Argument, signature: Option<&Signature>) -> String {
    let Argument::Register(register) = argument else { return " (on the stack)".into() };
    let described = signature.and_then(|signature| signature.describe(register));
    match (ARGUMENT_REGISTERS.contains(&register).then(|| Key::of(register).spelling), described) {
        (Some(register), Some(parameter)) => format!(" ({register}: {parameter})"),
        (Some(one), None) | (None, Some(one)) => format!(" ({one})"),
        (None, None) => String::new(),
    }
}

fn note_on_convention(signature: Option<&Signature>, is_go: bool) -> &'static str {
    if is_go {
        ". Go passes its arguments in rax, rbx, rcx, rdi, rsi and r8 to r11, so name them by those"
    } else if signature.is_some_and(|signature| signature.has_result_pointer) {
        ". Its result is returned through a hidden pointer, which is arg0, so its own arguments start at arg1"
    } else {
        ""
    }
}
