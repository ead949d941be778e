//! Says how a traced program ended, and where.

use std::path::Path;

use perfql_base::Error;
use perfql_binary::{Elf, ElfAddress, FileOffset, RuntimeAddress, Syntax};
use perfql_code::target::BinaryFile;
use perfql_linux::launch::Exit;
use perfql_linux::tracee::{End, Fault, Interruption};

use crate::Process;

pub(crate) fn describe(end: End, process: &Process) -> Error {
    let Process { running, advice, .. } = process;
    Error::Program(match end {
        End::Interrupted { why: Interruption::Cancelled, .. } => return Error::Cancelled,
        End::Interrupted { instruction, .. } => {
            let timeout = process.tracee.timeout.unwrap_or_default();
            let place = instruction.map(|address| process.place(RuntimeAddress(address))).unwrap_or_default();
            format!("{running} hangs: it timed out after {timeout:?}{place}. If it is only slow, raise timeout{advice}")
        }
        End::Exited { exit: Exit::Signal(_), fault: Some(fault) } => {
            format!("{running} {end}{}{advice}", place_of_fault(process, fault))
        }
        End::Exited { .. } | End::Forbidden { .. } => format!("{running} {end}{advice}"),
        End::Replaced => format!("{running} {end}"),
    })
}

fn place_of_fault(process: &Process, fault: Fault) -> String {
    // After a call through a bad pointer, the return address is still on top of the stack.
    if fault.address == Some(fault.instruction)
        && let Ok(caller) = process.read_word(RuntimeAddress(fault.stack))
    {
        let from = process.function_at(RuntimeAddress(caller)).map(|function| format!(", perhaps from {function}"));
        return format!(" after a jump to {:#x}{}", fault.instruction, from.unwrap_or_default());
    }
    let access = fault.address.map(|address| format!(", accessing {address:#x}"));
    process.place(RuntimeAddress(fault.instruction)) + &access.unwrap_or_default()
}

impl Process {
    /// ` at f+0x4 (a.out:0x1139)`, which is the same in every process; or failing that, the address.
    pub fn at(&self, address: RuntimeAddress) -> String {
        format!(" at {}", self.function_at(address).unwrap_or_else(|| address.to_string()))
    }

    /// `` at f+0x4 (a.out:0x1139), `mov eax, [rdi]` ``, as far as that is known.
    fn place(&self, address: RuntimeAddress) -> String {
        let instruction = self.instruction_at(address);
        let encoding = self.read_some(address, instruction.len());
        let text =
            (!instruction.is_invalid()).then(|| format!("`{}`", Syntax::default().assembly(&instruction, &encoding)));
        match (self.function_at(address), text) {
            (Some(function), Some(text)) => format!(" at {function}, {text}"),
            (Some(one), None) | (None, Some(one)) => format!(" at {one}"),
            (None, None) => format!(" at {address}"),
        }
    }

    fn function_at(&self, address: RuntimeAddress) -> Option<String> {
        if let Some(module) = &self.module
            && module.extent().contains(&address.0)
        {
            return name_in(&module.binary.path, module.elf(), module.bias.to_elf(address));
        }
        let mappings = self.mappings().ok()?;
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address.0) && mapping.inode != 0)?;
        let elf = BinaryFile::read_unlinked(Path::new(&mapping.name)).ok()?.pop()?;
        let address = elf.address_of(FileOffset(address.0 - mapping.range.start + mapping.offset))?;
        name_in(Path::new(&mapping.name), &elf, address)
    }
}

fn name_in(path: &Path, elf: &Elf, address: ElfAddress) -> Option<String> {
    let file = path.file_name()?.display();
    Some(match elf.function_at(address) {
        Some(symbol) => format!("{}+{:#x} ({file}:{address})", symbol.readable_name(), address.0 - symbol.address.0),
        None => format!("{file}:{address}"),
    })
}
