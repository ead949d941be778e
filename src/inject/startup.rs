//! Runs a program's start-up code: until its libraries are loaded, or until `main`.

use std::sync::Arc;
use std::time::Duration;

use iced_x86::{FlowControl, Mnemonic};
use perfql_base::{Cancel, Result, fail, failure};
use perfql_binary::{FileKind, Machine, RuntimeAddress};
use perfql_code::target::BinaryFile;
use perfql_linux::files::{MemoryFile, is_executable};
use perfql_linux::launch::Program;
use perfql_linux::tracee::entry_point;

use crate::{Module, Process, host_program};

/// The C library's `_start` hands `main` on within this many instructions.
const STARTUP_STEPS: usize = 64;

impl Process {
    /// Runs an executable up to `main`, and reserves room for code near it. A library, or no binary at all, is loaded
    /// by a program that does nothing else. `template` has all but the path and the program's name.
    pub fn start(
        binary: Option<&Arc<BinaryFile>>,
        template: &Program,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Self> {
        let host = host_for(binary.map(Arc::as_ref))?;
        let mut program = template.clone();
        program.path = match (&host, binary) {
            (Some(host), _) => host.path(),
            (None, binary) => binary.map(|binary| binary.loadable_path()).unwrap_or_default(),
        };
        program.args.insert(0, binary.map_or("perfql-snippet".into(), |binary| binary.path.clone().into()));
        let mut process = Self::launch(&program, Some(timeout), cancel)?;
        let entry =
            entry_point(process.tracee.pid()).map_err(|error| failure!("cannot control the program: {error}"))?;
        let entry = RuntimeAddress(entry);
        match binary {
            Some(binary) if binary.elf.kind == FileKind::Executable => {
                let module = Module::of_executable(Arc::clone(binary), &process)?;
                process.module = Some(module.clone());
                process.run_to_main(&module, entry)?;
            }
            Some(library) => {
                process.initial = process.run_to(&[entry])?;
                let found = Module::find(library, &process.mappings()?);
                process.module =
                    Some(found.ok_or_else(|| failure!("the loader did not load {}", library.path.display()))?);
            }
            None => process.initial = process.run_to(&[entry])?,
        }
        process.reserve_near(process.module.as_ref().map_or(entry.0..entry.0, Module::extent))?;
        process.advice.clear();
        Ok(process)
    }

    /// Calling into a program at its entry point would skip its constructors, and crash a static one.
    fn run_to_main(&mut self, module: &Module, entry: RuntimeAddress) -> Result<()> {
        let symbols = module.elf().symbols();
        let mut main = symbols.iter().find(|symbol| symbol.name == "main" && symbol.is_code());
        if main.is_none() && module.elf().find_function("start.posixCallMainAndExit").is_ok() {
            // Zig names it after the root source file.
            main = symbols.iter().find(|symbol| symbol.name.ends_with(".main") && symbol.name != "start.main");
        }
        let mut main = main.map(|symbol| module.runtime(symbol.address));
        if main.is_none() {
            if self.initial.rip != entry.0 {
                self.initial = self.run_to(&[entry])?;
            }
            main = self.argument_of_startup(module)?;
        }
        if let Some(main) = main {
            (self.initial, self.at_main) = (self.run_to(&[main])?, true);
        }
        Ok(())
    }

    /// A stripped program's `main`: the start-up code passes it as the first argument of a call or jump into libc.
    fn argument_of_startup(&mut self, module: &Module) -> Result<Option<RuntimeAddress>> {
        let mut registers = self.initial;
        for _ in 0..STARTUP_STEPS {
            let (next, argument) = (self.instruction_at(RuntimeAddress(registers.rip)), RuntimeAddress(registers.rdi));
            let is_code =
                module.elf().segment_at(module.bias.to_elf(argument)).is_some_and(|segment| segment.executable);
            if next.flow_control() != FlowControl::Next && is_code {
                return Ok(Some(argument));
            } else if next.mnemonic() == Mnemonic::Syscall {
                break;
            }
            registers = self.step()?;
        }
        Ok(None)
    }

    /// Runs a dynamic program until its libraries are loaded, which is before their constructors can start threads.
    /// It adds them to `modules`, which holds the executable, and gives the function that the loader calls for
    /// debuggers whenever the libraries change.
    pub fn load_libraries(&mut self, modules: &mut Vec<Module>) -> Result<RuntimeAddress> {
        let loader = Module::open_libraries(self.task.0, &self.mappings()?, modules).pop();
        let hook_of =
            |loader: &Module| Some(loader.runtime(loader.elf().find_function("_dl_debug_state").ok()?.address));
        let Some(hook) = loader.as_ref().and_then(hook_of) else {
            fail!("the program's loader does not tell when it has loaded the libraries")
        };
        let known: Vec<Module> = modules.iter().cloned().chain(loader.clone()).collect();
        loop {
            self.initial = self.run_to(&[hook])?;
            let libraries = Module::open_libraries(self.task.0, &self.mappings()?, &known);
            if !libraries.is_empty() {
                // The loader comes last, since it has private copies of some of libc's functions.
                modules.extend(libraries.into_iter().chain(loader));
                return Ok(hook);
            }
            self.step()?;
        }
    }
}

/// What to execute in place of a binary that cannot be executed itself.
fn host_for(binary: Option<&BinaryFile>) -> Result<Option<MemoryFile>> {
    let contents = match binary {
        None => host_program::loading(None),
        Some(binary) if binary.elf.machine != Machine::X86_64 => fail!("{} is not x86-64 code", binary.path.display()),
        Some(binary) => match binary.elf.kind {
            FileKind::SharedLibrary => host_program::loading(Some(&binary.path)),
            FileKind::Executable if is_executable(&binary.loadable_path()) => return Ok(None),
            // Downloaded build artifacts often lack the permission to execute.
            FileKind::Executable => binary.elf.bytes().to_vec(),
            _ => fail!("{} is neither a program nor a library", binary.path.display()),
        },
    };
    let host = MemoryFile::new("perfql-host", &contents);
    host.map(Some).map_err(|error| failure!("cannot make a program in memory: {error}"))
}
