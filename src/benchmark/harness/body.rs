//! Makes a target callable in one process.

use std::ops::Range;

use iced_x86::{Code, Instruction};
use perfql_base::{Result, fail};
use perfql_binary::{Disassembler, ElfAddress, Image, RuntimeAddress};
use perfql_inject::Process;
use perfql_inject::relocate::{Function, biased};
use perfql_method::reduce::Counts;

use crate::State;
use crate::codegen::dataflow::Snippet;
use crate::codegen::region::{RESUMING_BRANCHES, RESUMING_INSTRUCTIONS, install_resumed};
use crate::codegen::{Body, emit_body};
use crate::replay::Replay;
use crate::target::Form;

/// Where a target's code ended up.
#[derive(Default)]
pub struct Placed {
    /// The function in its file, if the target is one or is in one.
    pub original: Option<RuntimeAddress>,
    /// Where the code that is called is, if that is a copy.
    pub copy: Option<Range<u64>>,
    /// What the harness added so that it can be called, such as a snippet's `ret`.
    pub added: Counts,
}

pub(super) fn place_body(
    process: &mut Process,
    form: &Form,
    snippet: Option<Snippet>,
    replay: Option<&Replay>,
    state: &State,
) -> Result<(Body, Placed)> {
    let bias = process.module.as_ref().map(|module| module.bias).unwrap_or_default();
    let free_before = process.emitter()?.here()?;
    let mut placed = Placed::default();
    let body = match (form, replay) {
        (Form::Inline(instructions, bytes), _) => {
            let inline = match process.module {
                Some(_) => Body::Instructions(with_landing(biased(instructions, bias))),
                None => Body::Bytes(bytes.clone()),
            };
            let returns = snippet.is_some_and(|snippet| snippet.returns);
            // Code that is to be cold must lie apart from the harness.
            if !returns && !state.has_cold_code() {
                return Ok((inline, placed));
            }
            if !returns {
                placed.added = Counts { instructions: 1.0, branches: 1.0, passes: 0.0 };
            }
            Body::Call(install_as_function(process, &inline, state.code)?)
        }
        (Form::Region { function, listing, bounds }, Some(replay)) => {
            let (begin, stack) = (RuntimeAddress(replay.registers.rip), RuntimeAddress(replay.registers.rsp));
            let ends: Vec<u64> = bounds.ends.iter().map(|end| process.runtime(*end).0).collect();
            let function = Function::new(listing, process.runtime(*function), bias);
            placed.added = Counts { instructions: RESUMING_INSTRUCTIONS, branches: RESUMING_BRANCHES, passes: 0.0 };
            Body::Call(install_resumed(process, &function, (begin, stack), &ends, state.code)?)
        }
        (Form::Region { function, listing, bounds }, None) => {
            let runtime = |places: &[ElfAddress]| places.iter().map(|place| process.runtime(*place).0).collect();
            let function = Function::new(listing, process.runtime(*function), bias);
            placed.original = Some(function.entry);
            Body::Region { function, begins: runtime(&bounds.begins), ends: runtime(&bounds.ends) }
        }
        (Form::Function { .. } | Form::Main, _) => {
            let entry = match (form, replay) {
                (_, Some(replay)) => RuntimeAddress(replay.registers.rip),
                (Form::Function { address, is_indirect: true }, _) => {
                    RuntimeAddress(process.call(process.runtime(*address))?)
                }
                (Form::Function { address, .. }, _) => process.runtime(*address),
                _ if process.at_main => RuntimeAddress(process.initial.rip),
                _ => fail!("the program has no main: its start-up code is not libc's"),
            };
            placed.original = Some(entry);
            Body::Call(match state.code {
                Some(alignment) => function_at(process, entry)?.install_aligned(process, alignment)?,
                None => entry,
            })
        }
    };
    if matches!(body, Body::Call(entry) if process.near.contains(&entry.0)) {
        placed.copy = Some(free_before.0..process.emitter()?.here()?.0);
    }
    Ok((body, placed))
}

/// The function of the measured binary that starts at `entry`.
fn function_at(process: &Process, entry: RuntimeAddress) -> Result<Function> {
    if let Some(module) = &process.module {
        let listing = Disassembler::new(&Image::of(module.elf())).function(module.bias.to_elf(entry));
        if !listing.instructions.is_empty() {
            return Ok(Function::new(&listing, entry, module.bias));
        }
    }
    fail!("config.code cannot be applied: the code of {} is not in its file", process.running)
}

fn install_as_function(process: &mut Process, body: &Body, alignment: Option<u64>) -> Result<RuntimeAddress> {
    let mut code = process.emitter()?;
    let address = match alignment {
        Some(alignment) => code.pad_to(2 * alignment, alignment)?,
        None => code.here()?,
    };
    emit_body(&mut code, body)?;
    code.ret()?;
    process.install(code)?;
    Ok(address)
}

/// A jump to the end of the instructions needs something there to land on. This takes no bytes.
fn with_landing(mut instructions: Vec<Instruction>) -> Vec<Instruction> {
    let mut landing = Instruction::with(Code::Zero_bytes);
    landing.set_ip(instructions.last().map_or(0, |last| last.next_ip()));
    instructions.push(landing);
    instructions
}
