//! What code does with registers, found without running it.

use std::collections::HashSet;
use std::ops::{BitAnd, BitOr, BitOrAssign, Not};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::ARGUMENT_REGISTERS;
use perfql_inject::Remote;

/// In bytes.
const SHORT_FUNCTION: usize = 256;

/// A set of bits: general registers by number, then vector registers, the flags, and memory as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RegisterSet(u64);

impl RegisterSet {
    const FLAGS: Self = Self(1 << 48);
    const MEMORY: Self = Self(1 << 49);
    /// The general registers but `rsp`, and `xmm0` to `xmm15`.
    pub const ALL: Self = Self(0xffff_ffef);
    /// `xmm0` to `xmm7`.
    const VECTOR_ARGUMENTS: Self = Self(0x00ff_0000);
    /// Those that a call keeps: rbx, rbp, and r12 to r15.
    pub const CALLEE_SAVED: Self = Self(0xf028);
    /// Those that a call may change: rax, rcx, rdx, rsi, rdi, r8 to r11, and the vector arguments.
    pub const CALLER_SAVED: Self = Self(0x00ff_0fc7);

    pub fn of(registers: impl IntoIterator<Item = Register>) -> Self {
        let bit = |register: Register| match register.full_register() {
            full if full.is_gpr64() => 1 << full.number(),
            full if full.is_zmm() => 1 << (16 + full.number()),
            _ => 0,
        };
        Self(registers.into_iter().map(bit).fold(0, u64::bitor))
    }

    pub fn arguments() -> Self {
        Self::of(ARGUMENT_REGISTERS) | Self::VECTOR_ARGUMENTS
    }

    pub fn has(self, register: Register) -> bool {
        !(self & Self::of([register])).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn general(self) -> impl DoubleEndedIterator<Item = Register> {
        (0..16u32).map(|number| Register::RAX + number).filter(move |register| (self & Self::ALL).has(*register))
    }

    pub fn vectors(self) -> impl DoubleEndedIterator<Item = Register> {
        (0..16u32).map(|number| Register::XMM0 + number).filter(move |register| self.has(*register))
    }
}

impl BitOr for RegisterSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for RegisterSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for RegisterSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for RegisterSet {
    type Output = Self;
    fn not(self) -> Self {
        Self(!self.0)
    }
}

#[derive(Clone, Copy, Default)]
struct Effects {
    reads: RegisterSet,
    writes: RegisterSet,
}

fn effects(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Effects {
    let info = factory.info(instruction);
    let registers = info.used_registers().iter().map(|used| (RegisterSet::of([used.register()]), used.access()));
    let memory = info.used_memory().iter().map(|used| (RegisterSet::MEMORY, used.access()));
    let mut effects = Effects::default();
    for (set, access) in registers.chain(memory) {
        if !matches!(access, OpAccess::Write | OpAccess::None | OpAccess::NoMemAccess) {
            effects.reads |= set;
        }
        if matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite) {
            effects.writes |= set;
        }
    }
    if instruction.rflags_read() != 0 {
        effects.reads |= RegisterSet::FLAGS;
    }
    if instruction.rflags_modified() != 0 {
        effects.writes |= RegisterSet::FLAGS;
    }
    effects
}

/// The caller-saved registers that a function may read before it writes them. The harness loads only those for each call.
pub fn reads_at_entry(process: &Remote, function: RuntimeAddress) -> RegisterSet {
    /// After this many instructions, it is taken to read every argument that it has not written.
    const BUDGET: usize = 400;
    let mut factory = InstructionInfoFactory::new();
    let (mut reads, mut seen) = (RegisterSet::default(), HashSet::new());
    let mut pending = vec![(function.0, RegisterSet::CALLER_SAVED)];
    while let Some((address, unwritten)) = pending.pop() {
        let unwritten = unwritten & !reads;
        if unwritten.is_empty() || !seen.insert((address, unwritten)) {
            continue;
        }
        let instruction = process.instruction_at(RuntimeAddress(address));
        let Effects { reads: read, writes } = effects(&instruction, &mut factory);
        reads |= read & unwritten;
        let through_table = instruction
            .is_ip_rel_memory_operand()
            .then(|| process.read_word(RuntimeAddress(instruction.memory_displacement64())).ok());
        let destination = (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch_target());
        // What a callee leaves in these registers is not the caller's input, so a call is not followed back.
        let next = match instruction.flow_control() {
            _ if seen.len() > BUDGET => None,
            FlowControl::Next => Some(vec![instruction.next_ip()]),
            FlowControl::ConditionalBranch => destination.map(|destination| vec![destination, instruction.next_ip()]),
            FlowControl::Return | FlowControl::Exception => Some(Vec::new()),
            FlowControl::Call if destination.is_some() => destination.map(|callee| vec![callee, instruction.next_ip()]),
            _ => destination.or(through_table.flatten()).map(|destination| vec![destination]),
        };
        match next {
            Some(next) => pending.extend(next.into_iter().map(|address| (address, unwritten & !writes))),
            None => reads |= unwritten & RegisterSet::arguments(),
        }
    }
    reads
}

/// Whether a short function runs to its `ret` without a branch.
pub fn is_straight(process: &Remote, function: RuntimeAddress) -> bool {
    let instructions = super::decode(&process.read_some(function, SHORT_FUNCTION), function.0);
    instructions.iter().map(Instruction::flow_control).find(|flow| *flow != FlowControl::Next)
        == Some(FlowControl::Return)
}

/// What the harness needs to know to repeat a snippet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Snippet {
    pub inputs: RegisterSet,
    pub used: RegisterSet,
    /// Inputs that it addresses memory with.
    pub pointers: RegisterSet,
    /// It loads its next pointer.
    pub chases: bool,
    /// It has no branch or repeat, so a copy may start with whatever the last one left.
    pub is_straight: bool,
    /// Each copy waits for all of the one before.
    pub is_chain: bool,
    /// The last register that it writes.
    pub result: Option<Register>,
    pub returns: bool,
    pub uses_wide_vectors: bool,
    /// It works on floats, and not on doubles.
    pub uses_singles: bool,
    /// Every register that it writes.
    pub written: RegisterSet,
}

impl Snippet {
    pub fn of(instructions: &[Instruction]) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let all: Vec<Effects> = instructions.iter().map(|instruction| effects(instruction, &mut factory)).collect();
        let mut snippet = Self { is_straight: true, ..Self::default() };
        let mut written = RegisterSet::default();
        for (instruction, effects) in instructions.iter().zip(&all) {
            let info = factory.info(instruction);
            let on_plain_memory =
                info.used_memory().iter().filter(|memory| !matches!(memory.segment(), Register::FS | Register::GS));
            snippet.pointers |=
                RegisterSet::of(on_plain_memory.map(|memory| memory.base())) & !written & RegisterSet::ALL;
            snippet.uses_wide_vectors |= info.used_registers().iter().any(|used| used.register().is_ymm());
            snippet.inputs |=
                effects.reads & RegisterSet::ALL & if snippet.is_straight { !written } else { RegisterSet::ALL };
            snippet.uses_singles |= instruction.memory_size().element_type() == iced_x86::MemorySize::Float32;
            snippet.used |= effects.reads | effects.writes;
            snippet.is_straight &=
                instruction.flow_control() == FlowControl::Next && !instruction.is_string_instruction();
            snippet.returns |= instruction.flow_control() == FlowControl::Return;
            if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
                snippet.inputs |= RegisterSet::arguments() | RegisterSet::of([Register::RAX]);
                snippet.used |= RegisterSet::CALLER_SAVED;
            }
            snippet.result = effects.writes.general().chain(effects.writes.vectors()).next().or(snippet.result);
            written |= effects.writes;
        }
        snippet.written = written;
        snippet.chases = !(snippet.pointers & written).is_empty();
        snippet.is_chain = snippet.is_straight && is_chain(&all);
        snippet
    }
}

/// Whether every instruction that has inputs lies on a cycle through the repeated code, and feeds only its own cycle.
fn is_chain(all: &[Effects]) -> bool {
    const LONGEST: usize = 4096;
    let count = all.len();
    if count > LONGEST {
        return false;
    }
    let (mut feeds, mut fed_by) = (vec![Vec::new(); count], vec![Vec::new(); count]);
    // The second turn through the code finds what feeds each instruction, from the same turn or the one before.
    let mut last_writer: [Option<usize>; 64] = [None; 64];
    for (turn, effects) in all.iter().chain(all).enumerate() {
        for (bit, writer) in last_writer.iter_mut().enumerate() {
            if let Some(writer) = *writer
                && turn >= count
                && effects.reads.0 >> bit & 1 == 1
                && !all[writer].reads.is_empty()
            {
                feeds[writer].push(turn - count);
                fed_by[turn - count].push(writer);
            }
            if effects.writes.0 >> bit & 1 == 1 {
                *writer = Some(turn % count);
            }
        }
    }
    let reach = |start: usize, edges: &[Vec<usize>]| {
        let (mut reached, mut pending) = (HashSet::new(), edges[start].clone());
        while let Some(next) = pending.pop() {
            if reached.insert(next) {
                pending.extend(&edges[next]);
            }
        }
        reached
    };
    let mut unplaced: HashSet<usize> = (0..count).filter(|index| !all[*index].reads.is_empty()).collect();
    let has_work = !unplaced.is_empty();
    while let Some(start) = unplaced.iter().copied().next() {
        let cycle = reach(start, &feeds);
        if !cycle.contains(&start) || cycle != reach(start, &fed_by) {
            return false;
        }
        unplaced.retain(|index| !cycle.contains(index));
    }
    has_work
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codegen::decode;
    use perfql_code::target::assemble;

    fn facts(text: &str) -> Snippet {
        Snippet::of(&decode(&assemble(text).unwrap(), 0))
    }

    #[test]
    fn a_chain_is_code_whose_copies_cannot_overlap() {
        let chains = [
            "imul rax, rax",
            "mov rax, [rax]",
            "imul rax, rbx; add rcx, rcx",
            "xor edx, edx; div rcx",
            "cmp rax, rbx; cmove rax, rcx",
            "mulsd xmm0, xmm1",
        ];
        for text in chains {
            assert!(facts(text).is_chain, "{text}");
        }
        for text in ["imul rax, rbx, 3", "mov rax, [rdi]", "imul rax, rax; imul rbx, rax", "nop", "1: dec rcx; jnz 1b"]
        {
            assert!(!facts(text).is_chain, "{text}");
        }
    }

    #[test]
    fn pointers_are_the_bases_that_nothing_has_set() {
        assert_eq!(
            facts("mov rax, [rdi + rcx]; mov rbx, [rax]; lea rdx, [rsi]").pointers,
            RegisterSet::of([Register::RDI])
        );
    }
}
