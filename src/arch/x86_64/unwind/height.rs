//! Finding the frame pointer of a thread that sleeps, for which the kernel tells only the stack pointer.
//!
//! A function sets its frame pointer from its stack pointer, and most move the stack pointer only by constants after
//! that. So the distance between the two at an instruction follows from the code that leads there.

use hashbrown::HashMap;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::decode;
use crate::unwind::Reader;

const MAX_INSTRUCTIONS: usize = 50_000;

/// How far the frame pointer is above the stack pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Height {
    /// The function has yet to set its frame pointer.
    Unset,
    Bytes(i64),
    Unknown,
}

fn after(instruction: &Instruction, height: Height, factory: &mut InstructionInfoFactory) -> Height {
    let is_register = |operand, register| {
        instruction.op_kind(operand) == OpKind::Register && instruction.op_register(operand) == register
    };
    let (sets_sp, constant) = (is_register(0, Register::RSP), instruction.try_immediate(1).ok().map(|it| it as i64));
    let mut writes_sp = || {
        let used = factory.info(instruction).used_registers();
        used.iter().any(|used| used.register() == Register::RSP && used.access() != OpAccess::Read)
    };
    let growth = match instruction.mnemonic() {
        Mnemonic::Mov if height == Height::Unset && is_register(0, Register::RBP) && is_register(1, Register::RSP) => {
            return Height::Bytes(0);
        }
        Mnemonic::Lea if sets_sp && instruction.memory_base() == Register::RBP && height != Height::Unset => {
            return Height::Bytes((instruction.memory_displacement64() as i64).wrapping_neg());
        }
        Mnemonic::Push | Mnemonic::Pop => Some(-i64::from(instruction.stack_pointer_increment())),
        Mnemonic::Sub if sets_sp => constant,
        Mnemonic::Add if sets_sp => constant.map(i64::wrapping_neg),
        Mnemonic::Call => Some(0),
        _ => (!writes_sp()).then_some(0),
    };
    match (height, growth) {
        (Height::Bytes(bytes), Some(growth)) => Height::Bytes(bytes.wrapping_add(growth)),
        (Height::Bytes(_), None) => Height::Unknown,
        _ => height,
    }
}

/// How far the frame pointer is above the stack pointer at the instruction that holds `inside`, if it is the same on
/// every path from the start of the `function`.
pub fn frame_height(function: std::ops::Range<u64>, inside: u64, reader: &Reader) -> Option<u64> {
    let (mut seen, mut factory, mut found) = (HashMap::new(), InstructionInfoFactory::new(), None);
    let mut pending = vec![(function.start, Height::Unset)];
    // The targets of a `switch` are not known. They are taken to be the code after a jump that no other path reaches.
    let (mut orphans, mut at_switch) = (Vec::new(), None);
    loop {
        let orphan = || std::iter::from_fn(|| orphans.pop()).find(|at| !seen.contains_key(at)).zip(at_switch);
        let Some((at, mut height)) = pending.pop().or_else(orphan) else { break };
        match seen.get(&at) {
            _ if seen.len() > MAX_INSTRUCTIONS => return None,
            Some(&known) if known == height || known == Height::Unknown => continue,
            Some(_) => height = Height::Unknown,
            None => {}
        }
        seen.insert(at, height);
        let Some(instruction) = decode(reader, at).filter(|_| function.contains(&at)) else { continue };
        if (at..instruction.next_ip()).contains(&inside) {
            found = Some(height);
        }
        let (next, height) = (instruction.next_ip(), after(&instruction, height, &mut factory));
        let flow = instruction.flow_control();
        if matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch) {
            pending.push((instruction.near_branch_target(), height));
        } else if flow == FlowControl::IndirectBranch && matches!(height, Height::Bytes(0..)) {
            at_switch = Some(height);
        }
        let goes_on = !matches!(
            flow,
            FlowControl::UnconditionalBranch
                | FlowControl::IndirectBranch
                | FlowControl::Return
                | FlowControl::Exception
        );
        if goes_on { pending.push((next, height)) } else { orphans.push(next) }
    }
    if let Height::Bytes(bytes) = found? { bytes.try_into().ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::Regions;

    /// The height at the last instruction, which is a call.
    fn height(body: &[u8]) -> Option<u64> {
        let code = [&[0x55, 0x48, 0x89, 0xe5], body, &[0xff, 0xd0]].concat();
        let (end, memory) = (0x1000 + code.len() as u64, Regions(vec![(0x1000, code)]));
        frame_height(0x1000..end, end - 1, &Reader::new(&memory))
    }

    #[test]
    fn constants_add_up_and_an_alloca_on_any_path_gives_no_answer() {
        // push rbx; sub rsp, 0x28; push 1
        assert_eq!(height(&[0x53, 0x48, 0x83, 0xec, 0x28, 0x6a, 1]), Some(0x38));
        // push rbx; je over; pop rbx; pop rbp; ret
        assert_eq!(height(&[0x53, 0x74, 3, 0x5b, 0x5d, 0xc3]), Some(8));
        // je over; sub rsp, rax
        assert_eq!(height(&[0x74, 3, 0x48, 0x29, 0xc4]), None);
    }
}
