//! The shape of the code that HotSpot generates for this processor, and of the frames that the code builds.

mod interpreter;

use std::iter::successors;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
pub use interpreter::{FrameSlots, Phase};

use super::abi::SP;
use super::unwind::{Exits, R13, Way, decode};
use crate::unwind::{Cursor, Reader};

/// How many instructions are searched for the end of a continuation's epilogue.
const MAX_EPILOGUE: usize = 64;

/// The first caller that a path through a compiled method leads to and that `accept` takes. At a safepoint, the frame
/// is known to be whole and to have `frame_size` bytes.
pub fn caller_of_compiled(
    cursor: &Cursor,
    code: Range<u64>,
    frame_size: u64,
    is_safepoint: impl Fn(u64) -> bool,
    accept: impl FnMut(&(Way, Cursor)) -> bool,
    reader: &Reader,
) -> Option<Cursor> {
    let frame_size = |instruction: &Instruction| {
        let recorded_at = match instruction.mnemonic() {
            Mnemonic::Call => instruction.next_ip(),
            // This is how a loop polls for a safepoint.
            Mnemonic::Test if instruction.memory_size().size() == 4 => instruction.ip(),
            _ => return None,
        };
        is_safepoint(recorded_at).then_some(frame_size)
    };
    Exits::with_frame_sizes(reader, cursor, code, &frame_size).find(accept).map(|(_, caller)| caller)
}

/// The caller of an adapter that jumps into the interpreter. The adapter has grown the stack by the arguments, and
/// keeps the caller's own stack pointer in `r13`.
pub fn caller_of_adapter(mut caller: Cursor) -> Cursor {
    caller.registers[SP] = caller.registers[R13].max(caller.registers[SP]);
    caller
}

/// The instruction that most likely runs after the one at `pc`. The compilers lay the likely path out to fall through.
pub fn likely_successor(pc: u64, reader: &Reader) -> Option<u64> {
    let instruction = decode(reader, pc)?;
    match instruction.flow_control() {
        FlowControl::UnconditionalBranch => Some(instruction.near_branch_target()),
        FlowControl::Return | FlowControl::IndirectBranch => None,
        _ => Some(instruction.next_ip()),
    }
}

/// The ways in which one instruction of `code` leads straight to another, as `(to, from)` and in that order. Both are
/// offsets from its start.
pub fn edges(code: Range<u64>, reader: &Reader) -> Vec<(u32, u32)> {
    let instructions = successors(decode(reader, code.start), |last| decode(reader, last.next_ip()));
    let onward = |instruction: Instruction| {
        let ends = match instruction.flow_control() {
            FlowControl::UnconditionalBranch => [Some(instruction.near_branch_target()), None],
            FlowControl::ConditionalBranch => [Some(instruction.near_branch_target()), Some(instruction.next_ip())],
            FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => [None; 2],
            _ => [Some(instruction.next_ip()), None],
        };
        let offset = |address: u64| (address - code.start) as u32;
        ends.into_iter().flatten().filter(|to| code.contains(to)).map(move |to| (offset(to), offset(instruction.ip())))
    };
    let mut edges = Vec::from_iter(instructions.take_while(|at| at.ip() < code.end).flat_map(onward));
    edges.sort_unstable();
    edges
}

/// The offset of `JavaThread::_cont_entry`. The code that a continuation returns to gives the thread, which is in `r15`,
/// its former values back, and this one last.
pub fn entry_offset(return_pc: u64, reader: &Reader) -> Option<u64> {
    let code = successors(decode(reader, return_pc), |last| decode(reader, last.next_ip())).take(MAX_EPILOGUE);
    let restores = |at: &Instruction| at.op0_kind() == OpKind::Memory && at.memory_base() == Register::R15;
    let last = code.take_while(|at| at.mnemonic() != Mnemonic::Ret).filter(restores).last()?;
    Some(last.memory_displacement64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::Regions;

    #[test]
    fn the_entry_is_the_last_member_that_the_epilogue_restores() {
        // mov [r15+0x100], rbx; mov rbx, [rsp]; mov [r15+0x200], rbx; ret; mov [r15+0x300], rbx
        let store = |page| vec![0x49, 0x89, 0x9f, 0, page, 0, 0];
        let code = [store(1), vec![0x48, 0x8b, 0x1c, 0x24], store(2), vec![0xc3], store(3)].concat();
        assert_eq!(entry_offset(0x1000, &Reader::new(&Regions(vec![(0x1000, code)]))), Some(0x200));
    }
}
