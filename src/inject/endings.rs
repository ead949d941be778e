//! Says how a traced program ended, and where.

use std::path::Path;

use perfql_base::{Error, failure};
use perfql_binary::{FileOffset, Syntax};
use perfql_code::target::BinaryFile;
use perfql_linux::launch::{Exit, signal_name};
use perfql_linux::tracee::{End, Fault, Interruption, TraceError};

use super::process::Process;

pub(super) fn describe(error: TraceError, subject: &str, process: Option<&Process>) -> Error {
    let TraceError::Ended(end) = error else { return failure!("{error}") };
    let advice = process.map_or("", |process| &process.advice);
    let at = |address: Option<u64>| process.zip(address).map(|(process, at)| place(process, at)).unwrap_or_default();
    match end {
        End::Interrupted { why: Interruption::Cancelled, .. } => Error::Cancelled,
        End::Interrupted { instruction, .. } => {
            let timeout = process.and_then(|process| process.tracee.timeout).unwrap_or_default();
            failure!(
                "{subject} hangs: it timed out after {timeout:?}{}. If it is only slow, raise timeout{advice}",
                at(instruction)
            )
        }
        End::Exited { exit: Exit::Signal(signal), fault } => {
            let memory = fault.and_then(|fault| fault.address).map(|address| format!(", accessing {address:#x}"));
            let caller = process.zip(fault).and_then(|(process, fault)| caller_of_bad_jump(process, fault));
            let place =
                caller.unwrap_or_else(|| at(fault.map(|fault| fault.instruction)) + &memory.unwrap_or_default());
            failure!("{subject} crashed with {}{place}{advice}", signal_name(signal))
        }
        End::Exited { exit, .. } => failure!("{subject} {exit}, instead of returning{advice}"),
        End::Replaced => failure!("{subject} called exec, which replaces the program; name the program that it runs"),
    }
}

fn caller_of_bad_jump(process: &Process, fault: Fault) -> Option<String> {
    let caller = process.tracee.read_word(fault.stack).ok().filter(|_| fault.address == Some(fault.instruction))?;
    let from = function_at(process, caller).map(|function| format!(", perhaps from {function}")).unwrap_or_default();
    Some(format!(" after a jump to {:#x}{from}", fault.instruction))
}

/// ` at f+0x4 (a.out:0x1139), `mov eax, [rdi]``, as far as that is known.
fn place(process: &Process, address: u64) -> String {
    let instruction = process.instruction_at(address);
    let encoding = process.tracee.read_some(address, instruction.len());
    let text =
        (!instruction.is_invalid()).then(|| format!("`{}`", Syntax::default().assembly(&instruction, &encoding)));
    match (function_at(process, address), text) {
        (Some(function), Some(text)) => format!(" at {function}, {text}"),
        (Some(one), None) | (None, Some(one)) => format!(" at {one}"),
        (None, None) => format!(" at {address:#x}"),
    }
}

fn function_at(process: &Process, address: u64) -> Option<String> {
    let own =
        process.binary.as_ref().map(|binary| (binary, process.bias.to_elf(perfql_binary::RuntimeAddress(address))));
    let others;
    let (path, elf, at) = match own.filter(|(binary, at)| binary.elf.segment_at(*at).is_some()) {
        Some((binary, at)) => (binary.path.clone(), &binary.elf, at),
        None => {
            let mapping = process.mappings().ok()?.into_iter().find(|m| m.range.contains(&address) && m.inode != 0)?;
            others = BinaryFile::read_unlinked(Path::new(&mapping.name)).ok()?;
            let at = others.first()?.address_of(FileOffset(address - mapping.range.start + mapping.offset))?;
            (mapping.name.into(), others.first()?, at)
        }
    };
    let file = path.file_name()?.display();
    Some(match elf.function_at(at) {
        Some(symbol) => format!("{}+{:#x} ({file}:{at})", symbol.readable_name(), at.0 - symbol.address.0),
        None => format!("{file}:{at}"),
    })
}
