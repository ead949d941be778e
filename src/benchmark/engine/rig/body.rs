//! Makes a target callable in one process.

use perfql_base::{Result, fail};
use perfql_binary::{Disassembler, Image, RuntimeAddress};
use perfql_inject::process::Process;

use crate::engine::copy::{Function, biased};
use crate::engine::harness::Body;
use crate::engine::subject::Form;

/// The body to run, and for code in a file, the address of the original function.
pub(super) fn place_body(
    process: &mut Process,
    form: &Form,
    is_called: bool,
    alignment: Option<u64>,
) -> Result<(Body, Option<u64>)> {
    let bias = process.bias.0;
    Ok(match form {
        Form::Inline(instructions, bytes) => {
            let body = if process.binary.is_some() {
                Body::Instructions(with_landing(biased(instructions, bias)))
            } else {
                Body::Bytes(bytes.clone())
            };
            if !is_called {
                return Ok((body, None));
            }
            let mut code = process.emitter()?;
            let address = alignment.map_or(code.here(), |alignment| code.pad_to(2 * alignment, alignment))?;
            crate::engine::harness::emit_body(&mut code, &body)?;
            code.ret()?;
            process.install(code)?;
            (Body::Call(address), None)
        }
        Form::Function { .. } | Form::Main => {
            let entry = match form {
                Form::Function { address, is_indirect: true } => process.call(process.runtime(*address))?,
                Form::Function { address, .. } => process.runtime(*address),
                _ if process.at_main => process.initial.rip,
                _ => fail!("the program has no main: its start-up code is not libc's"),
            };
            let (Some(alignment), Some(binary)) = (alignment, process.binary.clone()) else {
                return Ok((Body::Call(entry), Some(entry)));
            };
            let listing =
                Disassembler::new(&Image::of(&binary.elf)).function(process.bias.to_elf(RuntimeAddress(entry)));
            if listing.instructions.is_empty() {
                fail!("config.code cannot be applied: the code of {} is not in its file", process.subject);
            }
            (Body::Call(Function::new(&listing, entry, bias).install_aligned(process, alignment)?), Some(entry))
        }
        Form::Region { function, listing, bounds } => {
            let [begins, ends] = [&bounds.begins, &bounds.ends]
                .map(|places| places.iter().map(|place| process.runtime(*place)).collect());
            let entry = process.runtime(*function);
            (Body::Region { function: Function::new(listing, entry, bias), begins, ends }, Some(entry))
        }
    })
}

/// A jump to the end of the instructions needs something there to follow. It takes no bytes.
fn with_landing(mut instructions: Vec<iced_x86::Instruction>) -> Vec<iced_x86::Instruction> {
    let mut landing = iced_x86::Instruction::with(iced_x86::Code::Zero_bytes);
    landing.set_ip(instructions.last().map_or(0, |last| last.next_ip()));
    instructions.push(landing);
    instructions
}
