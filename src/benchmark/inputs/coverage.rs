//! Whether explored inputs cover a function: every branch that they decide was tried, and none of them decides how
//! much work there is. It is judged from the real calls, so it sees into libraries, which exploration does not.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use perfql_base::{Error, Result};
use perfql_binary::{Elf, ElfAddress, Image, RuntimeAddress, Symbol};
use perfql_code::analysis::Explored;
use perfql_code::inputs::ARGUMENT_REGISTERS;
use perfql_inject::{Module, Process};
use perfql_linux::launch::Exit;
use perfql_linux::tracee::{Activity, End};

use super::printing;
use super::taint::{Labels, Memory, Taint};
use super::walk::{Argument, Next, Step, Visitor, Walk, Walked};
use crate::harness::{Harness, sandbox};

const STEPS: usize = 3000;
/// The labels from this bit on stand for global variables, and the last of them for all the rest.
const FIRST_GLOBAL: u32 = 64;
pub const ARGUMENTS: Labels = (1 << FIRST_GLOBAL) - 1;
/// The label of the first argument.
const FIRST_ARGUMENT: Labels = 1;

/// Why explored inputs do not stand for the function's real ones.
pub enum Gap {
    /// These arguments decide how often a loop runs.
    Loop(Labels, String),
    /// A branch that depends on these arguments went only one way.
    Untried(Labels, String),
    /// So did one that depends on this variable, which the program would have set.
    Variable(String, String),
    /// An input crashed or hung, so the work on that path was not seen.
    Failure(String),
    TooLong,
}

/// A branch that depends on a label.
struct Branch {
    labels: Labels,
    /// Where it is, for a message.
    place: String,
    is_conditional: bool,
    /// Its address and those that it went to, in the measured binary.
    in_file: Option<ElfAddress>,
    destinations: HashSet<ElfAddress>,
}

/// What the calls with all the inputs have shown.
pub struct Coverage<'a> {
    image: Image<'a>,
    arguments: Vec<Argument>,
    /// `setup` may have given the variables their real values.
    trusts_variables: bool,
    /// Whether it uses any argument.
    pub has_arguments: bool,
    /// By place, which is the same in every process.
    branches: BTreeMap<String, Branch>,
    /// The variables that have a label, and those that the function itself has written.
    variables: Vec<ElfAddress>,
    written: HashSet<ElfAddress>,
    /// Those that are still zero after the program's constructors.
    zero: HashSet<ElfAddress>,
    /// The section of variables with first values.
    initialized: Range<u64>,
    gap: Option<Gap>,
}

/// How the call with one input ended.
pub enum Fate {
    Returned,
    /// It completes "it ...".
    Dropped(String),
}

/// Looks at one call.
struct Observer<'a, 'b> {
    coverage: &'a mut Coverage<'b>,
    module: Module,
    /// How often each branch with labels has run, by its address and by where its function returns to.
    runs: HashMap<(u64, u64), u32>,
    branches: HashMap<u64, String>,
    gap: Option<Gap>,
}

impl Observer<'_, '_> {
    /// A variable of the measured binary that can change.
    fn variable_at(&self, address: u64) -> Option<ElfAddress> {
        let address = self.module.bias.to_elf(RuntimeAddress(address));
        let is_variable = self.module.elf().segment_at(address).is_some_and(|segment| segment.writable);
        // What the loader fills in, such as the address of a library's function, is as it would be in the program.
        let is_loaders = self.coverage.image.relocation_over(address, 1).is_some()
            && !self.coverage.initialized.contains(&address.0);
        (is_variable && !is_loaders).then_some(address)
    }

    /// The symbol that a call or jump in the measured binary leads to.
    fn callee(&self, instruction: &Instruction) -> Option<&str> {
        let (image, address) = (&self.coverage.image, self.module.bias.to_elf(RuntimeAddress(instruction.ip())));
        let in_file = Decoder::with_ip(64, image.code_at(address)?, address.0, DecoderOptions::NONE).decode();
        let own = || {
            image
                .branch_target(&in_file)
                .and_then(|target| self.module.elf().function_at(target).filter(|symbol| symbol.address == target))
        };
        image.imported_callee(&in_file).or_else(|| Some(own()?.name.as_str()))
    }

    fn note_zeros(&mut self, process: &Process) {
        const WORD: u64 = 8;
        for &variable in &self.coverage.variables {
            let end = symbol_of(self.module.elf(), variable).map_or(u64::MAX, |symbol| symbol.address.0 + symbol.size);
            let bytes = process.read_some(process.runtime(variable), WORD.min(end - variable.0) as usize);
            if bytes.iter().all(|byte| *byte == 0) {
                self.coverage.zero.insert(variable);
            }
        }
    }

    fn note_branch(&mut self, process: &Process, step: &Step) {
        let (at, labels) = (step.instruction.ip(), step.dependence.branch);
        let place = self.branches.entry(at).or_insert_with(|| process.at(RuntimeAddress(at))).clone();
        let runs = self.runs.entry((at, step.return_address)).or_default();
        *runs += 1;
        if (*runs > 1 || step.instruction.is_string_instruction() || step.instruction.mnemonic() == Mnemonic::Syscall)
            && labels & ARGUMENTS != 0
        {
            self.gap = Some(Gap::Loop(labels & ARGUMENTS, place.clone()));
        }
        let branch = self.coverage.branches.entry(place.clone()).or_insert_with(|| Branch {
            labels: 0,
            place,
            is_conditional: step.instruction.flow_control() == FlowControl::ConditionalBranch,
            in_file: self.module.extent().contains(&at).then(|| self.module.bias.to_elf(RuntimeAddress(at))),
            destinations: HashSet::new(),
        });
        branch.labels |= labels;
    }
}

impl Memory for Observer<'_, '_> {
    fn on_load(&mut self, address: u64) -> Labels {
        let Some(variable) = self.variable_at(address).filter(|variable| !self.coverage.written.contains(variable))
        else {
            return 0;
        };
        let variables = &mut self.coverage.variables;
        let position = variables.iter().position(|known| *known == variable).unwrap_or_else(|| {
            variables.push(variable);
            variables.len() - 1
        });
        1 << (FIRST_GLOBAL + position as u32).min(Labels::BITS - 1)
    }

    fn on_store(&mut self, address: u64) {
        self.coverage.written.extend(self.variable_at(address));
    }
}

impl Visitor for Observer<'_, '_> {
    fn visit(&mut self, process: &Process, step: &Step) -> Next {
        let Step { instruction, dependence, .. } = step;
        // Registers that are no arguments get read too: pushed to align the stack, or saved by a variadic callee.
        let is_own_code = step.depth == 0 && self.module.extent().contains(&instruction.ip());
        let mut used = dependence.branch | dependence.address;
        if instruction.mnemonic() == Mnemonic::Syscall {
            used |= step.taint.of_register(Register::RDI) & FIRST_ARGUMENT;
        } else if instruction.mnemonic() != Mnemonic::Push {
            used |= dependence.read & if is_own_code { ARGUMENTS } else { FIRST_ARGUMENT };
        }
        self.coverage.has_arguments |= used & ARGUMENTS != 0;

        if ![FlowControl::Next, FlowControl::ConditionalBranch].contains(&instruction.flow_control())
            && dependence.branch & ARGUMENTS == 0
            && let Some(callee) = self.callee(instruction)
        {
            if is_fixed_allocation(callee, step) {
                return Next::StepOver;
            }
            if printing::is_plain_print(callee, process, step) {
                let is_first_argument = |register: &Register| step.taint.of_register(*register) & FIRST_ARGUMENT != 0;
                self.coverage.has_arguments |= ARGUMENT_REGISTERS.iter().any(is_first_argument);
                return Next::StepOver;
            }
        }
        if dependence.branch != 0 {
            self.note_branch(process, step);
        }
        if self.gap.is_some() { Next::Stop } else { Next::Step }
    }
}

impl<'a> Coverage<'a> {
    pub fn new(image: Image<'a>, is_go: bool, has_setup: bool) -> Self {
        let (branches, variables, written, zero) = Default::default();
        let data =
            image.elf().and_then(|elf| Some((elf.section_address(".data")?.0, elf.section(".data")?.len() as u64)));
        Self {
            initialized: data.map_or(0..0, |(start, size)| start..start + size),
            zero,
            image,
            arguments: Argument::all(is_go),
            trusts_variables: has_setup,
            has_arguments: false,
            branches,
            variables,
            written,
            gap: None,
        }
    }

    /// The first of the arguments that have these labels.
    pub fn argument(&self, labels: Labels) -> Argument {
        self.arguments[labels.trailing_zeros() as usize]
    }

    /// Calls the target with one input. Unless it returned, the harness's process is of no more use.
    pub fn observe(&mut self, harness: &mut Harness, input: usize, is_go: bool) -> Result<Fate> {
        let Some(module) = harness.process.module.clone() else { return Ok(Fate::Returned) };
        let (reads, mut taint) = (harness.reads(), Taint::new(false));
        for (position, argument) in self.arguments.iter().enumerate() {
            if is_go || !matches!(argument, Argument::Register(register) if !reads.has(*register)) {
                argument.mark(&mut taint, harness.generator.stack, 1 << position);
            }
        }
        let mut observer =
            Observer { coverage: self, module, runs: HashMap::new(), branches: HashMap::new(), gap: None };
        let mut call = || {
            let (watched, _) = harness.begin_call(input)?;
            let mut walk = Walk::new(&mut harness.process, std::mem::replace(&mut taint, Taint::new(false)), true);
            let walked = walk.run(watched.after, STEPS, &mut observer);
            for (from, to) in walk.edges {
                if let Some(branch) =
                    observer.branches.get(&from).and_then(|place| observer.coverage.branches.get_mut(place))
                {
                    branch.destinations.insert(observer.module.bias.to_elf(RuntimeAddress(to)));
                }
            }
            let walked = walked?;
            observer.note_zeros(&harness.process);
            harness.finish_target(watched, &mut Activity::default())?;
            harness.run_teardown().map(|()| walked)
        };
        let outcome = call();
        let found = observer.gap;
        match outcome {
            Ok(walked) => {
                let is_unfinished = walked == Walked::GaveUp;
                self.gap = self.gap.take().or(found).or(is_unfinished.then_some(Gap::TooLong));
                Ok(Fate::Returned)
            }
            Err(Error::Program(cause)) => Ok(Fate::Dropped(match deliberate_end(&harness.process) {
                Some(deed) => deed,
                None => {
                    self.gap.get_or_insert(Gap::Failure(cause));
                    "crashes or hangs".into()
                }
            })),
            Err(other) => Err(other),
        }
    }

    /// Whether a call has already shown that the inputs do not cover the function.
    pub fn has_gap(&self) -> bool {
        self.gap.is_some()
    }

    /// Once every input has been observed: why they do not cover the function, if they do not.
    pub fn gap(&mut self, explored: &Explored) -> Option<Gap> {
        let has_gone_every_way = |branch: &Branch| {
            // Exploration may have shown that there is no other way.
            let possible = branch.in_file.and_then(|address| explored.successors.get(&address));
            let is_all_there_is = explored.has_tried_all
                && possible.is_some_and(|ways| ways.iter().all(|way| branch.destinations.contains(way)));
            branch.is_conditional && branch.destinations.len() > 1 || is_all_there_is && branch.labels & ARGUMENTS != 0
        };
        let untried =
            self.branches.values().filter(|branch| !has_gone_every_way(branch)).find_map(|branch| {
                match branch.labels & ARGUMENTS {
                    0 => self.variable_behind(branch, |_| true),
                    arguments => Some(Gap::Untried(arguments, branch.place.clone())),
                }
            });
        self.gap.take().or(untried)
    }

    /// For a function without arguments, whose variables are usually its test data: one that is still zero, though the
    /// program has code to set it.
    pub fn unset_variable(&self) -> Option<Gap> {
        let is_unset = |variable| self.zero.contains(&variable) && is_ever_stored(&self.image, variable);
        self.branches.values().find_map(|branch| self.variable_behind(branch, is_unset))
    }

    fn variable_behind(&self, branch: &Branch, matters: impl Fn(ElfAddress) -> bool) -> Option<Gap> {
        let has_label = |(bit, _): &(u32, _)| branch.labels >> bit.min(&(Labels::BITS - 1)) & 1 == 1;
        let mut variables = (FIRST_GLOBAL..).zip(&self.variables).filter(has_label).map(|(_, variable)| *variable);
        // A variable that the function writes is its own state, and moves on as it is called.
        let variable = variables
            .find(|variable| !self.trusts_variables && !self.written.contains(variable) && matters(*variable))?;
        let name = symbol_of(self.image.elf()?, variable).map(|symbol| symbol.readable_name().into());
        Some(Gap::Variable(name.unwrap_or(format!("at {variable}")), branch.place.clone()))
    }
}

/// Whether it is a call of the allocator on which no label bears. An allocator that is linked statically branches on
/// variables of its own, which are not the program's to set.
fn is_fixed_allocation(callee: &str, step: &Step) -> bool {
    let arguments = match callee.trim_start_matches("__libc").trim_start_matches('_') {
        "malloc" | "free" => 1,
        "calloc" | "aligned_alloc" | "memalign" => 2,
        _ => return false,
    };
    ARGUMENT_REGISTERS[..arguments].iter().all(|register| step.taint.of_register(*register) == 0)
}

fn symbol_of(elf: &Elf, variable: ElfAddress) -> Option<&Symbol> {
    elf.symbols().iter().find(|symbol| (symbol.address.0..symbol.address.0 + symbol.size).contains(&variable.0))
}

/// Whether an instruction of the binary moves a value straight to this address.
fn is_ever_stored(image: &Image, variable: ElfAddress) -> bool {
    let text = image.elf().and_then(|elf| Some((elf.section_address(".text")?, elf.section(".text")?)));
    let Some((start, code)) = text else { return false };
    Decoder::with_ip(64, &code, start.0, DecoderOptions::NONE).into_iter().any(|instruction| {
        instruction.memory_displacement64() == variable.0
            && instruction.op0_kind() == OpKind::Memory
            && ![Mnemonic::Cmp, Mnemonic::Test].contains(&instruction.mnemonic())
    })
}

/// How a call ended, if the code meant that: it refused its input, or perfql refused what it did.
fn deliberate_end(process: &Process) -> Option<String> {
    sandbox::violation(process).or_else(|| match process.end? {
        End::Exited { exit: Exit::Code(_), .. } => Some("exits".into()),
        End::Exited { exit: Exit::Signal(libc::SIGILL | libc::SIGTRAP | libc::SIGABRT), .. } => Some("aborts".into()),
        End::Exited { exit: Exit::Signal(libc::SIGSEGV), fault } => {
            // A store to a fixed bad address is a way to abort. Any other may be through a pointer that nothing has set.
            let instruction = process.instruction_at(RuntimeAddress(fault?.instruction));
            let is_fixed = !instruction.is_invalid() && fault?.address == Some(instruction.memory_displacement64());
            (is_fixed && instruction.memory_base() == Register::None && instruction.memory_index() == Register::None)
                .then(|| "aborts".into())
        }
        _ => None,
    })
}
