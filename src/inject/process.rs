//! A process that perfql has started and can run piece by piece, with room for generated code near its own.

use std::ops::{Deref, Range};
use std::time::Duration;

use iced_x86::code_asm::{qword_ptr, rax};
use perfql_base::{Cancel, Error, Result, fail, failure};
use perfql_binary::{ElfAddress, RuntimeAddress, patch};
use perfql_linux::launch::Program;
use perfql_linux::tracee::{Activity, End, Registers, TraceError, Tracee};

use crate::emitter::{Emitter, emit};
use crate::{Home, Module, PAGE, Remote, endings};

const CODE_SIZE: u64 = 8 << 20;
const VARIABLES_SIZE: u64 = 4 << 20;
const CACHE_LINE: u64 = 64;
const INT3: u8 = 0xcc;

/// Dropping it kills the process. Its memory and system calls are those of the `Remote` that it dereferences to.
pub struct Process {
    pub tracee: Tracee,
    remote: Remote,
    /// The binary that holds the measured code, if there is one.
    pub module: Option<Module>,
    /// The registers with which generated code starts.
    pub initial: Registers,
    /// Whether `initial` is the state at the first instruction of `main`.
    pub at_main: bool,
    /// What an error calls the code that is being run, and the advice that it adds.
    pub running: String,
    pub advice: String,
    /// Why the process will not run on, once that is so.
    pub end: Option<End>,
    /// The room for generated code and its variables. It is empty until `reserve_near` is called.
    pub near: Range<u64>,
    next_code: RuntimeAddress,
    next_variable: RuntimeAddress,
}

impl Deref for Process {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}

impl Process {
    /// Starts a program, stopped before its loader's first instruction.
    pub fn launch(program: &Program, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        let tracee = Tracee::launch(program, timeout, cancel)?;
        let remote = Remote::of(tracee.task(), Home::on_own_page(tracee.task())?)?;
        let name = program.args.first().cloned().unwrap_or_default();
        let mut process = Self::of(tracee, remote)?;
        process.running = format!("while starting, {}", name.display());
        process.advice = "; stderr => 'inherit' shows what it says".into();
        Ok(process)
    }

    /// Forks a stopped thread. The copy has only that thread, and is stopped with its registers.
    pub fn fork(original: &Remote, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        let tracee = Tracee::fork(original.task, original.home().address.0, timeout, cancel)?;
        let remote = Remote::of(tracee.task(), original.home())?;
        Self::of(tracee, remote)
    }

    fn of(tracee: Tracee, remote: Remote) -> Result<Self> {
        Ok(Self {
            initial: remote.registers()?,
            tracee,
            remote,
            module: None,
            at_main: false,
            running: "the program".into(),
            advice: String::new(),
            end: None,
            near: 0..0,
            next_code: RuntimeAddress(0),
            next_variable: RuntimeAddress(0),
        })
    }

    /// Where an address of the measured binary is. Without a binary, it stands for itself.
    pub fn runtime(&self, address: ElfAddress) -> RuntimeAddress {
        self.module.as_ref().map_or(RuntimeAddress(address.0), |module| module.runtime(address))
    }

    /// The error that says how and where the program ended.
    pub fn explain(&mut self, error: TraceError) -> Error {
        match error {
            TraceError::Ended(end) => {
                self.end = Some(end);
                endings::describe(end, self)
            }
            other => other.into(),
        }
    }

    /// Runs until an `int3`.
    pub fn resume(&mut self) -> Result<Registers> {
        self.tracee.resume().map_err(|error| self.explain(error))
    }

    /// Like `resume`, and notes in `activity` what the program asks of the kernel.
    pub fn resume_watching(&mut self, activity: &mut Activity) -> Result<Registers> {
        self.tracee.resume_watching(activity).map_err(|error| self.explain(error))
    }

    pub fn step(&mut self) -> Result<Registers> {
        self.tracee.step().map_err(|error| self.explain(error))
    }

    /// Runs until the instruction at one of `addresses` is next.
    pub fn run_to(&mut self, addresses: &[RuntimeAddress]) -> Result<Registers> {
        let originals = addresses.iter().map(|address| self.read(*address, 1)).collect::<Result<Vec<_>>>()?;
        for address in addresses {
            self.write(*address, &[INT3])?;
        }
        let mut registers = self.resume()?;
        for (address, original) in addresses.iter().zip(&originals) {
            self.write(*address, original)?;
        }
        registers.rip -= 1;
        if !addresses.contains(&RuntimeAddress(registers.rip)) {
            return Err(self.explain(Tracee::stray_trap(&registers)));
        }
        self.set_registers(registers)?;
        Ok(registers)
    }

    /// The initial registers, but pointed at `address`, and with a stack below the one that the program was using.
    pub fn registers_at(&self, address: RuntimeAddress) -> Registers {
        let stack = RuntimeAddress(self.initial.rsp - PAGE).align_down(CACHE_LINE);
        Registers { rip: address.0, rsp: stack.0, orig_rax: u64::MAX, ..self.initial }
    }

    pub fn go_to(&self, address: RuntimeAddress) -> Result<()> {
        self.set_registers(self.registers_at(address))
    }

    /// Runs from `start` until an `int3`, and gives the registers there. The program's own are then put back.
    pub fn run_aside(&mut self, start: Registers) -> Result<Registers> {
        let saved = self.registers()?;
        self.set_registers(start)?;
        let after = self.resume()?;
        self.set_registers(saved)?;
        Ok(after)
    }

    /// Calls a function that takes no arguments, and gives its result.
    pub fn call(&mut self, function: RuntimeAddress) -> Result<u64> {
        let mut start = self.registers_at(function);
        start.rsp -= 8;
        self.write_words(RuntimeAddress(start.rsp), &[self.home().trap().0])?;
        Ok(self.run_aside(start)?.rax)
    }

    /// A word of memory as the program itself sees it. A device's pages cannot be read from outside.
    pub fn load(&mut self, address: RuntimeAddress) -> Result<u64> {
        let mut code = self.emitter()?;
        let start = code.here()?;
        emit!(code; mov(rax, address.0); mov(rax, qword_ptr(rax)); ret());
        self.install(code)?;
        self.call(start)
    }

    /// Maps the room for generated code, within a jump's reach of the addresses in `code`.
    pub fn reserve_near(&mut self, code: Range<u64>) -> Result<()> {
        // A page on either side keeps the kernel from joining it to a mapping of the program's.
        let size = CODE_SIZE + VARIABLES_SIZE;
        let Some(start) = patch::space_near(code, size + 2 * PAGE, &self.free_space()?) else {
            fail!("there is no room for the harness near the program")
        };
        let start = RuntimeAddress(start + PAGE);
        let parts = [(start, CODE_SIZE, libc::PROT_EXEC), (start + CODE_SIZE, VARIABLES_SIZE, libc::PROT_WRITE)];
        for (address, size, protection) in parts {
            let mapped = self.map(Some(address), size, libc::PROT_READ | protection);
            mapped.map_err(|errno| failure!("cannot map the harness into the program: {}", errno.desc()))?;
        }
        (self.near, self.next_code, self.next_variable) = (start.0..start.0 + size, start, start + CODE_SIZE);
        Ok(())
    }

    /// An emitter whose code starts on a new page, after all that has been installed.
    pub fn emitter(&self) -> Result<Emitter> {
        Emitter::at(self.next_code)
    }

    pub fn install(&mut self, code: Emitter) -> Result<()> {
        let (start, bytes) = code.finish()?;
        self.next_code = RuntimeAddress((start.0 + bytes.len() as u64).next_multiple_of(PAGE));
        if self.next_code.0 > self.near.start + CODE_SIZE {
            fail!("the generated code would exceed {} MB; use fewer operations, or the loop backend", CODE_SIZE >> 20);
        }
        self.write(start, &bytes)
    }

    /// Zeroed memory that generated code can address directly.
    pub fn variable(&mut self, size: u64) -> Result<RuntimeAddress> {
        let address = RuntimeAddress(self.next_variable.0.next_multiple_of(size.next_power_of_two().min(CACHE_LINE)));
        self.next_variable = address + size;
        if self.next_variable.0 > self.near.end {
            fail!("the harness needs more than {} MB for its variables", VARIABLES_SIZE >> 20);
        }
        Ok(address)
    }

    /// The variables that have been handed out.
    pub fn variables(&self) -> Range<u64> {
        self.near.start + CODE_SIZE..self.next_variable.0
    }
}
