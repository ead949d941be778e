//! A program that has been initialized and then stopped, with room for generated code near its own.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use iced_x86::code_asm::{qword_ptr, rax};
use iced_x86::{Decoder, DecoderOptions, IcedError, Instruction};
use perfql_base::{Error, Job, Result, fail, failure};
use perfql_binary::{ElfAddress, FileKind, LoadBias, Machine, RuntimeAddress};
use perfql_code::target::BinaryFile;
use perfql_linux::Errno;
use perfql_linux::files::{MemoryFile, is_executable};
use perfql_linux::launch::Program;
use perfql_linux::maps::{self, Mapping};
use perfql_linux::tracee::{Registers, TraceError, Tracee};

use super::emitter::Emitter;
use super::{endings, host_program};

pub const PAGE: u64 = 4096;
const CODE_SIZE: u64 = 8 << 20;
const VARIABLES_SIZE: u64 = 4 << 20;
/// Half of what a 32-bit displacement spans, which leaves the rest for the binary itself.
const REACH: u64 = 1 << 30;

pub struct Process {
    pub tracee: Tracee,
    pub binary: Option<Arc<BinaryFile>>,
    pub bias: LoadBias,
    /// As it was stopped: at `main` if `at_main`, and otherwise at the entry point.
    pub initial: Registers,
    pub at_main: bool,
    /// How errors call the code that is being run.
    pub subject: String,
    /// Added to the message of a crash or a hang.
    pub advice: String,
    /// Generated code and its variables.
    pub near: Range<u64>,
    next_code: u64,
    next_variable: u64,
}

impl Process {
    /// Runs an executable up to `main`. A library, or no binary at all, gets a program of its own.
    pub fn start(binary: Option<&Arc<BinaryFile>>, template: &Program, timeout: Duration, job: &Job) -> Result<Self> {
        let is_program = binary.is_some_and(|binary| binary.elf.kind == FileKind::Executable);
        let stand_in = stand_in(binary.map(|binary| &**binary))?;
        let mut program = template.clone();
        program.path =
            stand_in.as_ref().map(MemoryFile::path).or(binary.map(|b| b.loadable_path())).unwrap_or_default();
        program.args.insert(0, binary.map_or("perfql-snippet".into(), |binary| binary.path.clone().into()));
        let tracee = Tracee::launch(&program, Some(timeout), &job.cancel)?;
        let mut process = Self {
            initial: tracee.registers()?,
            tracee,
            binary: binary.cloned(),
            bias: LoadBias::default(),
            at_main: false,
            subject: format!("while starting, {}", program.args[0].display()),
            advice: "; stderr => 'inherit' shows what it says".into(),
            near: 0..0,
            next_code: 0,
            next_variable: 0,
        };
        let entry = process.tracee.entry_point()?;
        match binary {
            Some(binary) if is_program => {
                process.bias = LoadBias::between(binary.elf.entry, RuntimeAddress(entry));
                process.run_to_main(binary, entry)?;
            }
            _ => process.initial = process.run_to(&[entry])?,
        }
        if let Some(library) = binary.filter(|_| !is_program) {
            process.bias = process.bias_of(library)?;
        }
        process.map_near(binary.map_or(entry & !(PAGE - 1), |binary| process.runtime(lowest_address(binary))))?;
        process.advice.clear();
        Ok(process)
    }

    pub fn runtime(&self, address: ElfAddress) -> u64 {
        self.bias.to_runtime(address).0
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        maps::mappings(self.tracee.pid()).map_err(|error| failure!("cannot read the program's mappings: {error}"))
    }

    /// The error that says how and where the program ended.
    pub fn explain(&self, error: TraceError) -> Error {
        endings::describe(error, &self.subject, Some(self))
    }

    pub fn resume(&mut self) -> Result<Registers> {
        self.tracee.resume().map_err(|error| self.explain(error))
    }

    pub fn step(&mut self) -> Result<Registers> {
        self.tracee.step().map_err(|error| self.explain(error))
    }

    pub fn run_to(&mut self, addresses: &[u64]) -> Result<Registers> {
        self.tracee.run_to(addresses).map_err(|error| self.explain(error))
    }

    /// Points the program at `address`, with its initial registers and a stack below the one that it was using.
    pub fn go_to(&self, address: u64) -> Result<()> {
        let stack = (self.initial.rsp - PAGE) & !63;
        Ok(self.tracee.set_registers(Registers { rip: address, rsp: stack, orig_rax: u64::MAX, ..self.initial })?)
    }

    pub fn instruction_at(&self, address: u64) -> Instruction {
        Decoder::with_ip(64, &self.tracee.read_some(address, 15), address, DecoderOptions::NONE).decode()
    }

    /// Code that starts on a new page, after all that has been installed.
    pub fn emitter(&self) -> Result<Emitter> {
        Emitter::at(self.next_code)
    }

    pub fn install(&mut self, code: Emitter) -> Result<()> {
        let (start, bytes) = code.finish()?;
        self.next_code = (start + bytes.len() as u64).next_multiple_of(PAGE);
        if self.next_code > self.near.start + CODE_SIZE {
            fail!("the generated code would exceed {} MB; use fewer operations, or the loop backend", CODE_SIZE >> 20);
        }
        Ok(self.tracee.write(start, &bytes)?)
    }

    /// Zeroed memory that generated code can address directly.
    pub fn variable(&mut self, size: u64) -> Result<u64> {
        let address = self.next_variable.next_multiple_of(size.next_power_of_two().min(64));
        self.next_variable = address + size;
        if self.next_variable > self.near.end {
            fail!("the harness needs more than {} MB for its variables", VARIABLES_SIZE >> 20);
        }
        Ok(address)
    }

    /// The variables that have been handed out.
    pub fn variables(&self) -> Range<u64> {
        self.near.start + CODE_SIZE..self.next_variable
    }

    /// Zeroed memory anywhere.
    pub fn allocate(&mut self, size: u64) -> Result<u64> {
        self.map(None, size, libc::PROT_READ | libc::PROT_WRITE)?
            .map_err(|errno| failure!("cannot map {size} bytes in the program: {}", errno.desc()))
    }

    /// New private memory, at exactly `address` if that is given and free.
    pub fn map(&mut self, address: Option<u64>, size: u64, protection: i32) -> Result<Result<u64, Errno>> {
        let fixed = address.map_or(0, |_| libc::MAP_FIXED_NOREPLACE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
        let mapped =
            self.system_call(libc::SYS_mmap, &[address.unwrap_or(0), size, protection as u64, flags as u64, u64::MAX])?;
        Ok(mapped.and_then(|at| if address.is_none_or(|wanted| wanted == at) { Ok(at) } else { Err(Errno::EEXIST) }))
    }

    pub fn system_call(&mut self, number: i64, arguments: &[u64]) -> Result<Result<u64, Errno>> {
        self.tracee.system_call(number, arguments).map_err(|error| self.explain(error))
    }

    /// Calls a function that takes no arguments, and gives its result.
    pub fn call(&mut self, function: u64) -> Result<u64> {
        self.evaluate(|code| code.call(function))
    }

    /// A word of memory as the program itself sees it. A device's pages cannot be read from outside.
    pub fn load(&mut self, address: u64) -> Result<u64> {
        self.evaluate(|code| code.mov(rax, address).and_then(|()| code.mov(rax, qword_ptr(rax))))
    }

    /// What some instructions leave in `rax`.
    fn evaluate(&mut self, instructions: impl FnOnce(&mut Emitter) -> Result<(), IcedError>) -> Result<u64> {
        let mut code = self.emitter()?;
        self.go_to(code.here()?)?;
        instructions(&mut code)?;
        code.int3()?;
        self.install(code)?;
        Ok(self.resume()?.rax)
    }

    /// Calling into a program at its entry point would skip its constructors, and crash a static one.
    fn run_to_main(&mut self, binary: &BinaryFile, entry: u64) -> Result<()> {
        let named = |name: &str| binary.elf.find_function(name).ok().map(|symbol| self.runtime(symbol.address));
        let symbol = binary.elf.symbols().iter().find(|symbol| symbol.name == "main" && symbol.is_code());
        let main = match symbol {
            Some(symbol) => Some(self.runtime(symbol.address)),
            None => {
                let in_zig = named("start.posixCallMainAndExit").and_then(|_| {
                    let is_root = |name: &str| name.ends_with(".main") && name != "start.main";
                    binary
                        .elf
                        .symbols()
                        .iter()
                        .find(|symbol| is_root(&symbol.name))
                        .map(|symbol| self.runtime(symbol.address))
                });
                if self.initial.rip != entry {
                    self.initial = self.run_to(&[entry])?;
                }
                if in_zig.is_some() { in_zig } else { self.argument_of_startup(binary)? }
            }
        };
        if let Some(main) = main {
            (self.initial, self.at_main) = (self.run_to(&[main])?, true);
        }
        Ok(())
    }

    /// A stripped program's `main`: the start-up code passes it as the first argument of a call or jump into libc.
    fn argument_of_startup(&mut self, binary: &BinaryFile) -> Result<Option<u64>> {
        let mut registers = self.initial;
        for _ in 0..64 {
            let next = self.instruction_at(registers.rip);
            let is_code =
                binary.elf.segment_at(self.bias.to_elf(RuntimeAddress(registers.rdi))).is_some_and(|s| s.executable);
            let leaves = next.flow_control() != iced_x86::FlowControl::Next;
            if leaves && is_code {
                return Ok(Some(registers.rdi));
            } else if next.mnemonic() == iced_x86::Mnemonic::Syscall {
                break;
            }
            registers = self.step()?;
        }
        Ok(None)
    }

    fn bias_of(&self, library: &BinaryFile) -> Result<LoadBias> {
        let mappings = self.mappings()?;
        let first =
            mappings.iter().find(|mapping| mapping.offset == 0 && library.path.as_os_str() == mapping.name.as_str());
        let first = first.ok_or_else(|| failure!("the loader did not load {}", library.path.display()))?;
        Ok(LoadBias::between(lowest_address(library), RuntimeAddress(first.range.start)))
    }

    /// Takes the nearest gap below the binary. A non-PIE has none, so it gets one far enough above to leave its heap room.
    fn map_near(&mut self, binary: u64) -> Result<()> {
        let size = CODE_SIZE + VARIABLES_SIZE;
        let mappings = self.mappings()?;
        let gaps = mappings.iter().rev().filter(|mapping| mapping.range.start <= binary);
        let below =
            gaps.filter_map(|mapping| mapping.range.start.checked_sub(size + PAGE)).filter(|at| binary - at < REACH);
        let above = (1..8).map(|step| binary + REACH - step * size);
        let is_free =
            |at: &u64| *at >= 1 << 20 && !mappings.iter().any(|m| m.range.start < at + size && *at < m.range.end);
        let Some(start) = below.chain(above).find(is_free) else {
            fail!("there is no room for the harness near the program")
        };
        let parts = [(start, CODE_SIZE, libc::PROT_EXEC), (start + CODE_SIZE, VARIABLES_SIZE, libc::PROT_WRITE)];
        for (address, size, protection) in parts {
            let mapped = self.map(Some(address), size, libc::PROT_READ | protection)?;
            mapped.map_err(|errno| failure!("cannot map the harness into the program: {}", errno.desc()))?;
        }
        (self.near, self.next_code, self.next_variable) = (start..start + size, start, start + CODE_SIZE);
        Ok(())
    }
}

fn lowest_address(binary: &BinaryFile) -> ElfAddress {
    ElfAddress(binary.elf.segments.iter().map(|segment| segment.address.0).min().unwrap_or(0) & !(PAGE - 1))
}

/// What to execute in place of a binary that cannot be executed itself.
fn stand_in(binary: Option<&BinaryFile>) -> Result<Option<MemoryFile>> {
    let contents = match binary {
        None => host_program::loading(None),
        Some(binary) if binary.elf.machine != Machine::X86_64 => fail!("{} is not x86-64 code", binary.path.display()),
        Some(binary) => match binary.elf.kind {
            FileKind::SharedLibrary => host_program::loading(Some(&binary.path)),
            FileKind::Executable if is_executable(&binary.loadable_path()) => return Ok(None),
            // As build artifacts often are after a download.
            FileKind::Executable => binary.elf.bytes().to_vec(),
            _ => fail!("{} is neither a program nor a library", binary.path.display()),
        },
    };
    MemoryFile::new("perfql-host", &contents)
        .map(Some)
        .map_err(|error| failure!("cannot make a program in memory: {error}"))
}
