//! A finished path, in the values that its model gives.

use iced_x86::Register;
use perfql_binary::ElfAddress;

use crate::machine::Machine;
use crate::memory::{ENTRY_STACK_POINTER, IMPORTS, STACK, THREAD};
use crate::search::EXIT;
use crate::state::Event;
use crate::term::{Shape, Term, signed};
use crate::{Access, Path};

/// A byte is most often text or a flag, and anything wider a signed number.
fn as_number(value: u128, width: u32) -> i64 {
    if width == 8 { value as i64 } else { signed(value, width) as i64 }
}

impl Access {
    /// The read that finds these bytes.
    pub fn of_cell(address: u64, bytes: &[u8]) -> Self {
        let value = bytes.iter().rev().fold(0, |value, byte| value << 8 | u128::from(*byte));
        Self { address, size: bytes.len() as u8, written: false, value: Some(as_number(value, bytes.len() as u32 * 8)) }
    }
}

impl Machine<'_> {
    /// An address as users see it: those of the binary without its load bias.
    fn shown(&self, address: u64) -> u64 {
        if self.in_image(address) { self.elf_address(address).0 } else { address }
    }

    fn shown_value(&mut self, term: Term) -> Option<i64> {
        let (value, width) = (self.evaluate(term), self.terms.width(term));
        let value = if width == 64 { self.shown(value as u64) as i64 } else { as_number(value, width) };
        (!self.terms.is_unknown(term) && !IMPORTS.contains(&(value as u64))).then_some(value)
    }

    fn access(&mut self, address: u64, written: bool, value: Term) -> Access {
        Access {
            address: self.shown(address),
            size: (self.terms.width(value) / 8) as u8,
            written,
            value: self.shown_value(value),
        }
    }

    /// The current path, and the ways that its conditional moves went.
    pub fn report(&mut self) -> (Path, Vec<bool>) {
        let is_placed_by_loader = |(input, value): (&Term, &u64)| {
            let moves = self.bias != 0 && self.in_image(*value)
                || IMPORTS.contains(value)
                || THREAD.contains(value)
                || value.abs_diff(EXIT) < 1 << 30;
            let is_given = matches!(self.terms.shape(*input), Shape::Input { default, .. } if default == *value);
            !is_given && (moves || (STACK.start..ENTRY_STACK_POINTER).contains(value))
        };
        if self.state.model.iter().any(is_placed_by_loader) {
            self.spoil("input that depends on where the program is loaded");
        }
        // The bits of those that no fact mentions do not matter.
        let decisive = self.terms.parts(&self.state.facts);
        let floats = (0u32..).zip(self.floats).filter(|(_, input)| decisive.binary_search(input).is_ok());
        let mut path = Path {
            floats: floats.map(|(at, input)| (Register::XMM0 + at, self.evaluate(input) as u64)).collect(),
            arguments: self.state.arguments.map(|argument| self.shown_value(argument)),
            cells: Vec::new(),
            addresses: Vec::new(),
            accesses: Vec::new(),
            reason: self.state.reason.as_deref().map(String::from),
        };
        let (mut selections, mut instruction) = (Vec::new(), ElfAddress(0));
        for event in self.history.up_to(self.state.last_event) {
            match event {
                Event::Instruction(address) => {
                    instruction = self.elf_address(address);
                    path.addresses.push(instruction);
                }
                Event::Access { address, written, value } => {
                    path.accesses.push((instruction, self.access(address, written, value)))
                }
                Event::TableAccess { address, value } => {
                    let address = self.evaluate(address) as u64;
                    path.accesses.push((instruction, self.access(address, false, value)));
                }
                Event::Cell { address, value } => {
                    let bytes = self.evaluate(value).to_le_bytes()[..self.terms.width(value) as usize / 8].to_vec();
                    path.cells.push((self.shown(address), bytes));
                }
                Event::Selected(way) => selections.push(way),
            }
        }
        (path, selections)
    }
}
