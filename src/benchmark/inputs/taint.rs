//! Follows which inputs each register and each byte of memory depends on, one instruction at a time.

use std::collections::HashMap;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use perfql_linux::tracee::Registers;

use crate::harness::stepping::value_of;

/// A set of inputs, a bit each. What the bits mean is the caller's choice.
pub type Labels = u128;

/// What one instruction depends on.
#[derive(Clone, Copy, Default)]
pub struct Dependence {
    /// Where it goes next, how often it repeats, or how much it asks of the kernel.
    pub branch: Labels,
    /// The addresses that it reads or writes.
    pub address: Labels,
    /// The registers and memory that it reads.
    pub read: Labels,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Location {
    /// A whole register; or of a general one, all but its lowest byte.
    Register(Register),
    /// That byte is often written alone, while the rest keeps something that is never used.
    LowByte(Register),
    Flags,
    Memory(u64),
}

pub struct Taint {
    /// Only what depends on something is here.
    pub labels: HashMap<Location, Labels>,
    /// Whether the result of a conditional move depends on its condition, and not only on what it chose.
    follows_conditions: bool,
    factory: InstructionInfoFactory,
}

/// These keep the upper lanes of a vector register, which scalar code never looks at.
const SCALAR_MERGES: [Mnemonic; 24] = {
    use Mnemonic::*;
    [
        Cvtsi2sd, Cvtsi2ss, Cvtss2sd, Cvtsd2ss, Sqrtsd, Sqrtss, Roundsd, Roundss, Rcpss, Rsqrtss, Movsd, Movss, Movlps,
        Movlpd, Movhlps, Vcvtsi2sd, Vcvtsi2ss, Vcvtss2sd, Vcvtsd2ss, Vsqrtsd, Vsqrtss, Vroundsd, Vroundss, Vrcpss,
    ]
};

fn locations(register: Register) -> Vec<Location> {
    let full = register.full_register();
    match register {
        Register::AH | Register::BH | Register::CH | Register::DH => vec![Location::Register(full)],
        _ if register.is_gpr8() => vec![Location::LowByte(full)],
        _ if register.is_gpr() => vec![Location::Register(full), Location::LowByte(full)],
        _ => vec![Location::Register(full)],
    }
}

/// The register whose old value an instruction names as a source, though its result does not depend on it.
fn ignored_source(instruction: &Instruction) -> Option<Register> {
    use Mnemonic::*;
    let is_register = |operand| instruction.op_count() > operand && instruction.op_kind(operand) == OpKind::Register;
    let last = instruction.op_count().checked_sub(1)?;
    let has_equal_sources = last > 0
        && is_register(last)
        && is_register(last - 1)
        && instruction.op_register(last) == instruction.op_register(last - 1);
    let immediate = instruction.try_immediate(last).ok();
    match instruction.mnemonic() {
        _ if !is_register(0) => None,
        Sbb | Pcmpeqb | Pcmpeqw | Pcmpeqd | Vpcmpeqb | Vpcmpeqw | Vpcmpeqd | Vpcmpeqq if has_equal_sources => {
            Some(instruction.op_register(last))
        }
        Or if immediate.is_some_and(|value| value as i32 == -1) => Some(instruction.op0_register()),
        And if immediate == Some(0) => Some(instruction.op0_register()),
        _ if has_equal_sources || instruction.is_string_instruction() => None,
        Bsf | Bsr => Some(instruction.op0_register()),
        // The three-operand forms take the upper lanes from their second operand.
        mnemonic if SCALAR_MERGES.contains(&mnemonic) => {
            Some(instruction.op_register(u32::from(instruction.encoding() != iced_x86::EncodingKind::Legacy)))
        }
        _ => None,
    }
}

fn is_read(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

impl Taint {
    pub fn new(follows_conditions: bool) -> Self {
        Self { labels: HashMap::new(), follows_conditions, factory: InstructionInfoFactory::new() }
    }

    fn at(&self, location: Location) -> Labels {
        self.labels.get(&location).copied().unwrap_or(0)
    }

    fn set(&mut self, location: Location, labels: Labels) {
        if labels == 0 {
            self.labels.remove(&location);
        } else {
            self.labels.insert(location, labels);
        }
    }

    pub fn of_register(&self, register: Register) -> Labels {
        locations(register).into_iter().fold(0, |labels, location| labels | self.at(location))
    }

    pub fn set_register(&mut self, register: Register, labels: Labels) {
        locations(register).into_iter().for_each(|location| self.set(location, labels));
    }

    pub fn set_memory(&mut self, bytes: std::ops::Range<u64>, labels: Labels) {
        bytes.for_each(|address| self.set(Location::Memory(address), labels));
    }

    /// What decides how long the system call that is about to be made sleeps, or how much it reads.
    fn of_system_calls_size(&self, registers: &Registers) -> Labels {
        let of_time = |start: u64| {
            let bytes = start..start.saturating_add(size_of::<libc::timespec>() as u64);
            bytes.fold(0, |labels, byte| labels | self.at(Location::Memory(byte)))
        };
        match registers.rax as i64 {
            libc::SYS_read | libc::SYS_pread64 => self.of_register(Register::RDX),
            libc::SYS_getrandom => self.of_register(Register::RSI),
            libc::SYS_nanosleep => of_time(registers.rdi),
            libc::SYS_clock_nanosleep => of_time(registers.rdx),
            _ => 0,
        }
    }

    /// Applies an instruction that is about to run.
    pub fn step(&mut self, instruction: &Instruction, registers: &Registers, memory: &mut dyn Memory) -> Dependence {
        let info = self.factory.info(instruction).clone();
        let (mut address, mut data) = (0, 0);
        let mut stores = Vec::new();
        for used in info.used_memory().iter().filter(|used| used.access() != OpAccess::NoMemAccess) {
            address |= self.of_register(used.base()) | self.of_register(used.index());
            let Some(start) = used.virtual_address(0, |register, _, _| value_of(register, registers)) else { continue };
            let bytes = start..start.saturating_add(used.memory_size().size() as u64);
            if is_read(used.access()) {
                data |=
                    bytes.clone().fold(memory.on_load(start), |labels, byte| labels | self.at(Location::Memory(byte)));
            }
            if used.access() != OpAccess::Read && used.access() != OpAccess::CondRead {
                memory.on_store(start);
                stores.push(bytes);
            }
        }
        let ignored = ignored_source(instruction).map(Register::full_register);
        let is_address_only = |register: Register| {
            let is_operand = (0..instruction.op_count()).any(|operand| {
                instruction.op_kind(operand) == OpKind::Register
                    && instruction.op_register(operand).full_register() == register.full_register()
            });
            !is_operand
                && !stores.is_empty()
                && [instruction.memory_base(), instruction.memory_index()].contains(&register)
        };
        for used in info.used_registers().iter().filter(|used| is_read(used.access())) {
            // What is stored does not depend on where. What is loaded does.
            if Some(used.register().full_register()) != ignored && !is_address_only(used.register()) {
                data |= self.of_register(used.register());
            }
        }
        let condition = if instruction.rflags_read() != 0 { self.at(Location::Flags) } else { 0 };
        let is_repeated =
            instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
        let branch = match instruction.flow_control() {
            FlowControl::ConditionalBranch | FlowControl::IndirectBranch | FlowControl::IndirectCall => {
                data | condition
            }
            _ if instruction.mnemonic() == Mnemonic::Syscall => self.of_system_calls_size(registers),
            _ if is_repeated => self.of_register(Register::RCX),
            _ => 0,
        };

        let is_conditional_move =
            instruction.condition_code() != iced_x86::ConditionCode::None && instruction.op_count() == 2;
        let is_control = instruction.flow_control() != FlowControl::Next;
        let result = match () {
            () if is_control => 0,
            () if is_conditional_move && !self.follows_conditions || instruction.is_string_instruction() => data,
            () => data | condition,
        };
        for used in info.used_registers().iter().filter(|used| used.register() != Register::RSP) {
            match used.access() {
                OpAccess::Write | OpAccess::ReadWrite => self.set_register(used.register(), result),
                OpAccess::CondWrite | OpAccess::ReadCondWrite if ignored.is_some() => {
                    self.set_register(used.register(), result)
                }
                OpAccess::CondWrite | OpAccess::ReadCondWrite => {
                    self.set_register(used.register(), result | self.of_register(used.register()))
                }
                _ => {}
            }
        }
        stores.into_iter().for_each(|bytes| self.set_memory(bytes, result));
        if instruction.rflags_modified() != 0 {
            self.set(Location::Flags, result);
        }
        if instruction.mnemonic() == Mnemonic::Syscall {
            self.set_register(Register::RAX, 0);
        }
        Dependence { branch, address, read: data | address }
    }
}

/// Hears of the memory that instructions use.
pub trait Memory {
    /// The labels that the memory at an address has besides those that were stored there.
    fn on_load(&mut self, _address: u64) -> Labels {
        0
    }

    fn on_store(&mut self, _address: u64) {}
}

#[cfg(test)]
mod tests {
    use perfql_code::target::assemble;

    use super::*;
    use crate::codegen::decode;

    struct Plain;
    impl Memory for Plain {}

    /// Whether the last instruction's branch or address depends on `rdx`.
    fn depends(text: &str) -> bool {
        let mut taint = Taint::new(true);
        taint.set_register(Register::RDX, 1);
        let process =
            perfql_inject::Process::launch(&perfql_linux::launch::Program::new("/bin/true"), None, &Default::default())
                .unwrap();
        let instructions = decode(&assemble(text).unwrap(), 0);
        let last = instructions
            .iter()
            .map(|instruction| taint.step(instruction, &process.initial, &mut Plain))
            .last()
            .unwrap();
        last.branch | last.address != 0
    }

    #[test]
    fn a_dependence_is_followed_through_registers_memory_and_flags() {
        for text in [
            "lea rax, [rdx + 1]; test rax, rax; jz .",
            "mov [rsp], rdx; xor edx, edx; mov ecx, [rsp]; mov al, [rdi + rcx]",
            "cmp edx, 1; cmove rax, rsi; jmp rax",
            "mov rcx, rdx; rep stosb",
            "movq xmm1, rdx; ucomisd xmm0, xmm1; ja .",
        ] {
            assert!(depends(text), "{text}");
        }
    }

    #[test]
    fn a_value_that_is_overwritten_or_ignored_leaves_none() {
        for text in [
            "xor edx, edx; test edx, edx; jz .",
            "cmp edi, 1; sete dl; test dl, dl; jz .",
            "cmp edi, 1; sbb edx, edx; mov al, [rdx]",
            "or edx, -1; mov al, [rdx]",
            "bsr edx, edi; mov al, [rdx]",
            "movq xmm1, rdx; cvtsi2sd xmm1, edi; ucomisd xmm0, xmm1; ja .",
            "mov [rsp], rdx; mov qword ptr [rsp], 0; cmp qword ptr [rsp], 0; jz .",
        ] {
            assert!(!depends(text), "{text}");
        }
    }
}
