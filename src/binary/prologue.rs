//! Where an x86-64 function's frame pointer is, for a stack of which only the stack pointer is known.

use std::collections::VecDeque;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

/// A frame this large is entered a page at a time, perhaps in a loop.
const PAGE_BYTES: u64 = 4096;

fn writes_stack_pointer(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::Register && instruction.op0_register() == Register::RSP
}

/// As `alloca` and aligning do.
fn takes_unknown_room(instruction: &Instruction) -> bool {
    let is_fixed = || instruction.try_immediate(1).is_ok_and(|size| size != PAGE_BYTES);
    writes_stack_pointer(instruction)
        && (instruction.mnemonic() == Mnemonic::And || instruction.mnemonic() == Mnemonic::Sub && !is_fixed())
}

/// `None` for one that takes the frame down.
fn growth(instruction: &Instruction) -> Option<i64> {
    match (instruction.mnemonic(), instruction.try_immediate(1)) {
        (Mnemonic::Push | Mnemonic::Pop, _) => Some(-i64::from(instruction.stack_pointer_increment())),
        (Mnemonic::Leave, _) => None,
        _ if !writes_stack_pointer(instruction) => Some(0),
        (Mnemonic::Sub, Ok(size)) => Some(size as i64),
        (Mnemonic::Add, Ok(size)) => (size as i64).checked_neg(),
        _ => None,
    }
}

/// How far the frame pointer is above the stack pointer at the instruction that holds `offset`. `code` is the whole
/// function. `None` where that varies, or cannot be followed.
pub fn frame_pointer_distance(code: &[u8], offset: u64) -> Option<u64> {
    let all: Vec<Instruction> = Decoder::with_ip(64, code, 0, DecoderOptions::NONE).into_iter().collect();
    if all.iter().any(takes_unknown_room) {
        return None;
    }
    let links = |instruction: &Instruction| {
        instruction.mnemonic() == Mnemonic::Mov
            && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP)
    };
    let position_of = |offset: u64| all.partition_point(|instruction| instruction.next_ip() <= offset);
    let ends_block = |at: &usize| {
        matches!(
            all[*at].flow_control(),
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch | FlowControl::Return
        )
    };
    let (wanted, mut is_seen, mut has_switch) = (position_of(offset), vec![false; all.len()], false);
    let mut pending = VecDeque::from([(all.iter().position(links)? + 1, 0_i64)]);
    while let Some((at, distance)) = pending.pop_front() {
        if at == wanted {
            return distance.try_into().ok();
        }
        let Some(instruction) = all.get(at).filter(|_| !std::mem::replace(&mut is_seen[at], true)) else { continue };
        let Some(distance) =
            growth(instruction).and_then(|more| distance.checked_add(more)).filter(|distance| *distance >= 0)
        else {
            continue;
        };
        let target = || (position_of(instruction.near_branch_target()), distance);
        match instruction.flow_control() {
            FlowControl::Return => {}
            FlowControl::UnconditionalBranch => pending.push_front(target()),
            FlowControl::ConditionalBranch => {
                [(at + 1, distance), target()].into_iter().for_each(|next| pending.push_front(next))
            }
            // Its cases are among the blocks that nothing else leads to, so they are tried last.
            FlowControl::IndirectBranch if !std::mem::replace(&mut has_switch, true) => {
                pending.extend((0..all.len()).filter(ends_block).map(|end| (end + 1, distance)));
            }
            FlowControl::IndirectBranch => {}
            _ => pending.push_front((at + 1, distance)),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pushes_and_locals_count_along_the_path_to_the_call() {
        // push rbp; mov rbp, rsp; push rbx; sub rsp, 24; je later; leave; ret; later: push 1; push 2; call; add rsp, 16; call
        let code =
            b"\x55\x48\x89\xe5\x53\x48\x83\xec\x18\x74\x02\xc9\xc3\x6a\x01\x6a\x02\xff\xd0\x48\x83\xc4\x10\xff\xd0";
        assert_eq!([18, 24].map(|offset| frame_pointer_distance(code, offset)), [Some(48), Some(32)]);
        // The same, with sub rsp, rax.
        assert_eq!(frame_pointer_distance(&[code, &b"\x48\x29\xc4"[..]].concat(), 24), None);
    }
}
