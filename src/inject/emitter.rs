//! Assembles machine code for a known address.

use std::ops::{Deref, DerefMut};

use iced_x86::code_asm::{AsmMemoryOperand, CodeAssembler, qword_ptr};
use iced_x86::{BlockEncoder, BlockEncoderOptions, Instruction, InstructionBlock, OpKind, Register};
use perfql_base::Result;
use perfql_binary::RuntimeAddress;

/// Emits instructions in order: `emit!(code; lfence(); mov(rax, 1u64))`.
#[macro_export]
macro_rules! emit {
    ($code:expr; $($mnemonic:ident($($operand:expr),*));+ $(;)?) => {{
        $($code.$mnemonic($($operand),*)?;)+
    }};
}
pub use crate::emit;

/// The 8 bytes at an address, as an operand.
pub fn word(address: RuntimeAddress) -> AsmMemoryOperand {
    qword_ptr(address.0)
}

/// A `CodeAssembler` that knows where its code will be.
///
/// A memory operand that is a bare address, without `gs`, becomes RIP-relative, so variables must lie within 2 GB.
/// A label is valid until the next call of one of this type's own methods. Across those, branch to an address from
/// `here`.
pub struct Emitter {
    start: u64,
    bytes: Vec<u8>,
    pending: CodeAssembler,
}

/// A `jmp` whose destination is filled in later.
#[derive(Clone, Copy)]
pub struct OpenJump {
    end: usize,
}

impl Emitter {
    pub fn at(RuntimeAddress(start): RuntimeAddress) -> Result<Self> {
        Ok(Self { start, bytes: Vec::new(), pending: CodeAssembler::new(64)? })
    }

    /// The address of the next instruction.
    pub fn here(&mut self) -> Result<RuntimeAddress> {
        let mut instructions = self.pending.take_instructions();
        instructions.iter_mut().for_each(make_relative);
        self.encode(&instructions)?;
        Ok(RuntimeAddress(self.start + self.bytes.len() as u64))
    }

    pub fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.here()?;
        self.bytes.extend(bytes);
        Ok(())
    }

    /// Moves instructions here, and gives each one's new address. A branch to the `ip` of one of them follows it.
    pub fn relocated(&mut self, instructions: &[Instruction]) -> Result<Vec<RuntimeAddress>> {
        let start = self.here()?;
        Ok(self.encode(instructions)?.into_iter().map(|offset| start + u64::from(offset)).collect())
    }

    /// Pads with no-ops until the address is `remainder` past a multiple of `modulus`, and gives it.
    pub fn pad_to(&mut self, modulus: u64, remainder: u64) -> Result<RuntimeAddress> {
        let padding = (remainder % modulus + modulus - self.here()?.0 % modulus) % modulus;
        self.pending.nops_with_size(padding as usize)?;
        self.here()
    }

    pub fn open_jump(&mut self) -> Result<OpenJump> {
        self.raw(&[0xe9, 0, 0, 0, 0])?;
        Ok(OpenJump { end: self.bytes.len() })
    }

    pub fn close_jump(&mut self, jump: OpenJump, destination: RuntimeAddress) {
        let distance = destination.0.wrapping_sub(self.start + jump.end as u64) as u32;
        self.bytes[jump.end - 4..jump.end].copy_from_slice(&distance.to_le_bytes());
    }

    /// The code, and the address at which it belongs.
    pub fn finish(mut self) -> Result<(RuntimeAddress, Vec<u8>)> {
        self.here()?;
        Ok((RuntimeAddress(self.start), self.bytes))
    }

    fn encode(&mut self, instructions: &[Instruction]) -> Result<Vec<u32>> {
        if instructions.is_empty() {
            return Ok(Vec::new());
        }
        let block = InstructionBlock::new(instructions, self.start + self.bytes.len() as u64);
        let encoded = BlockEncoder::encode(64, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        self.bytes.extend(encoded.code_buffer);
        Ok(encoded.new_instruction_offsets)
    }
}

fn make_relative(instruction: &mut Instruction) {
    let is_bare = instruction.memory_base() == Register::None && instruction.memory_index() == Register::None;
    if !is_bare
        || instruction.segment_prefix() == Register::GS
        || !instruction.op_kinds().any(|kind| kind == OpKind::Memory)
    {
        return;
    }
    // With the accumulator, the assembler picks a form that holds the whole address.
    use iced_x86::Code::*;
    let code = match instruction.code() {
        Mov_RAX_moffs64 => Mov_r64_rm64,
        Mov_moffs64_RAX => Mov_rm64_r64,
        Mov_EAX_moffs32 => Mov_r32_rm32,
        Mov_moffs32_EAX => Mov_rm32_r32,
        Mov_AX_moffs16 => Mov_r16_rm16,
        Mov_moffs16_AX => Mov_rm16_r16,
        Mov_AL_moffs8 => Mov_r8_rm8,
        Mov_moffs8_AL => Mov_rm8_r8,
        other => other,
    };
    instruction.set_code(code);
    instruction.set_memory_base(Register::RIP);
    instruction.set_memory_displ_size(8);
}

impl Deref for Emitter {
    type Target = CodeAssembler;

    fn deref(&self) -> &CodeAssembler {
        &self.pending
    }
}

impl DerefMut for Emitter {
    fn deref_mut(&mut self) -> &mut CodeAssembler {
        &mut self.pending
    }
}
