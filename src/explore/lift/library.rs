//! Calls to other binaries. Their instructions are not known, so a path with one is never complete.

use std::ops::ControlFlow::{self, Break, Continue};

use iced_x86::Register;
use perfql_binary::never_returns;

use super::flags::Recipe;
use crate::ARGUMENT_REGISTERS;
use crate::machine::{Cut, Decision, Machine, Step};
use crate::memory::{IMPORT_SPACING, IMPORTS};
use crate::term::Term;

/// Stands for the target of a function pointer that is an input, or unknown.
pub const UNKNOWN_CODE: u64 = IMPORTS.end - IMPORT_SPACING;
const CALLER_SAVED: [Register; 3] = [Register::RAX, Register::R10, Register::R11];
/// Past this many bytes, the result of a search or comparison is unknown.
const MAX_SCANNED: u64 = 256;

/// For well-known functions: their arguments (`p` for a pointer), and whether they write to the caller's memory.
fn signature(name: &str) -> Option<(&'static str, bool)> {
    Some(match name {
        "strlen" | "puts" | "printf" | "atoi" | "atol" | "strdup" => ("p", false),
        "strcmp" | "strcasecmp" | "strstr" | "strspn" | "strcspn" | "strpbrk" => ("pp", false),
        "strncmp" | "strncasecmp" | "memcmp" | "bcmp" => ("ppn", false),
        "strchr" | "strrchr" | "strnlen" => ("pn", false),
        "memchr" => ("pnn", false),
        "putchar" | "malloc" | "free" | "_Znwm" | "_Znam" | "_ZdlPv" | "_ZdlPvm" | "_ZdaPv" => ("n", false),
        "__printf_chk" | "__errno_location" | "__tls_get_addr" | "fprintf" | "fwrite" | "fputs" | "rand" => ("", false),
        "strcpy" | "strcat" | "stpcpy" => ("pp", true),
        "memcpy" | "memmove" | "strncpy" => ("ppn", true),
        "memset" => ("pnn", true),
        _ => return None,
    })
}

/// What a function that only reads looks for.
#[derive(Clone, Copy, PartialEq)]
enum Sought {
    End,
    Difference,
    Byte,
}

/// Also whether it stops at a NUL, and the register that limits it.
fn scanning(name: &str) -> Option<(Sought, bool, Option<Register>)> {
    Some(match name {
        "strlen" => (Sought::End, true, None),
        "strnlen" => (Sought::End, true, Some(Register::RSI)),
        "strcmp" => (Sought::Difference, true, None),
        "strncmp" => (Sought::Difference, true, Some(Register::RDX)),
        "memcmp" | "bcmp" => (Sought::Difference, false, Some(Register::RDX)),
        "strchr" => (Sought::Byte, true, None),
        "memchr" => (Sought::Byte, false, Some(Register::RDX)),
        _ => return None,
    })
}

impl Machine<'_> {
    /// Takes a search or comparison one byte further. It ends with its result, if that can be known.
    fn scan_byte(&mut self, name: &str) -> Step<ControlFlow<Option<Term>>> {
        let (t, done) = (self.terms, self.terms.constant(self.state.scanned, 64));
        let Some((sought, is_text, limit)) = scanning(name).filter(|_| self.state.scanned < MAX_SCANNED) else {
            return Ok(Break(None));
        };
        let nothing_found = Break(Some(if sought == Sought::End { done } else { t.zero(64) }));
        match limit.map(|limit| t.eq(self.register(limit), done)) {
            Some(is_over) if t.is_unknown(is_over) => return Ok(Break(None)),
            Some(is_over) if self.decide(is_over, Decision::Branch)? => return Ok(nothing_found),
            _ => {}
        }
        let here = t.add(self.register(Register::RDI), done);
        let byte = self.load(here, 8)?;
        let other = match sought {
            Sought::End => t.zero(8),
            Sought::Difference => {
                let there = t.add(self.register(Register::RSI), done);
                self.load(there, 8)?
            }
            Sought::Byte => self.register(Register::SIL),
        };
        if t.is_unknown(byte) || t.is_unknown(other) {
            return Ok(Break(None));
        }
        Ok(match (sought, self.decide(t.eq(byte, other), Decision::Branch)?) {
            (Sought::Difference, false) => Break(Some(t.sub(t.resize(byte, 64), t.resize(other, 64)))),
            (Sought::Byte, true) => Break(Some(here)),
            _ if is_text && self.decide(t.is_zero(byte), Decision::Branch)? => nothing_found,
            _ => Continue(()),
        })
    }

    /// Stands in for the function of another binary that `pc` has reached, and returns from it.
    pub fn library_call(&mut self) -> Step {
        let name = self.image.import(((self.state.pc - IMPORTS.start) / IMPORT_SPACING) as u32);
        let reason = name.map_or("call through a function pointer".into(), |name| format!("call to {name}"));
        self.spoil(&reason);
        if name.is_some_and(never_returns) {
            return Err(Cut(reason.into()));
        }
        let (arguments, writes) = name.and_then(signature).unwrap_or(("", true));
        for (kind, register) in arguments.chars().zip(ARGUMENT_REGISTERS) {
            let value = self.register(register);
            if kind == 'p' && !self.terms.is_unknown(value) {
                self.lay_out(value)?;
            }
        }
        let Break(result) = self.scan_byte(name.unwrap_or_default())? else {
            self.state.scanned += 1;
            return Ok(());
        };
        // The bound on forks is for each call.
        self.state.forks_at.remove(&self.state.pc);
        self.state.scanned = 0;
        if writes {
            self.expose_arguments();
        }
        self.state.pc = self.return_address()?;
        self.forget_registers(&ARGUMENT_REGISTERS);
        self.forget_registers(&CALLER_SAVED);
        self.forget_vectors();
        self.set_flags(Recipe::Undefined);
        if let Some(result) = result {
            self.set_register(Register::RAX, result);
        }
        // A call that is the last thing in its function does not come back.
        if self.image.is_function_end(self.elf_address(self.state.pc)) { Err(Cut(reason.into())) } else { Ok(()) }
    }
}
