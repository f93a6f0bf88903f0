//! Unwinding code that has no tables, by following its instructions forward until it leaves its frame.
//!
//! Correct code gives its caller the same stack pointer on every path, so any path to a `ret` will do, whether or not
//! the thread will take it. That works from any instruction, in a prologue or an epilogue too. A path can still be
//! false, past a call that never returns, so paths without calls go first and the caller checks each answer.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashSet;
use iced_x86::{Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::{CALLEE_SAVED, LINKAGE};
use crate::arch::abi::{FP, PC, SP};
use crate::unwind::{Cursor, Known, Reader};

const MAX_INSTRUCTIONS: usize = 1000;

/// The instruction at `address`.
pub fn decode(reader: &Reader, address: u64) -> Option<Instruction> {
    let mut bytes = [0; 15];
    let length = reader.fill_code(address, &mut bytes);
    Some(Decoder::with_ip(64, &bytes[..length], address, 0).decode()).filter(|instruction| !instruction.is_invalid())
}

/// Whether the bytes before `address` spell a call, as they do before every return address.
pub fn follows_call(reader: &Reader, address: u64) -> bool {
    [5, 2, 3, 6, 7, 4]
        .into_iter()
        .filter_map(|length| decode(reader, address.wrapping_sub(length)))
        .any(|before| before.next_ip() == address && (before.is_call_near() || before.is_call_near_indirect()))
}

/// The DWARF number of the general register that `register` is, or is a part of.
pub fn number(register: Register) -> Option<usize> {
    const BY_ENCODING: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr().then(|| BY_ENCODING[register.full_register().number()])
}

/// How a path left its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Return,
    /// It jumped to a fixed address outside the code, which is taken to be a tail call.
    Jump,
    /// It jumped through a pointer, which is either a tail call or a `switch`.
    IndirectJump,
}

/// The callers that the paths from one instruction lead to: those found by returning first, then those by jumping.
pub struct Exits<'a> {
    reader: &'a Reader<'a>,
    code: Range<u64>,
    frame_size: &'a dyn Fn(&Instruction) -> Option<u64>,
    paths: VecDeque<Path>,
    jumps: VecDeque<(Way, Cursor)>,
    seen: HashSet<u64>,
    effects: InstructionInfoFactory,
}

#[derive(Clone)]
struct Path {
    registers: Known,
    stores: Vec<(u64, Option<u64>)>,
}

impl<'a> Exits<'a> {
    /// Follows the instructions in `code`.
    pub fn new(reader: &'a Reader<'a>, cursor: &Cursor, code: Range<u64>) -> Self {
        Self::with_frame_sizes(reader, cursor, code, &|_| None)
    }

    /// Like [`Exits::new`], but a path also ends at any instruction for which `frame_size` gives the size of the whole
    /// frame. That helps in a loop which never returns.
    pub(in crate::arch) fn with_frame_sizes(
        reader: &'a Reader<'a>,
        cursor: &Cursor,
        code: Range<u64>,
        frame_size: &'a dyn Fn(&Instruction) -> Option<u64>,
    ) -> Self {
        let paths = [Path { registers: cursor.registers, stores: Vec::new() }].into();
        let effects = InstructionInfoFactory::new();
        Self { reader, code, frame_size, paths, jumps: VecDeque::new(), seen: HashSet::new(), effects }
    }

    fn follow(&mut self, mut path: Path) -> Option<Cursor> {
        loop {
            let pc = path.registers[PC]?;
            if !self.code.contains(&pc) {
                self.jumps.extend(path.leave(self.reader, 0).map(|caller| (Way::Jump, caller)));
                return None;
            }
            if self.seen.len() >= MAX_INSTRUCTIONS || !self.seen.insert(pc) {
                return None;
            }
            let instruction = decode(self.reader, pc)?;
            path.registers[PC] = Some(instruction.next_ip());
            if let Some(size) = (self.frame_size)(&instruction) {
                path.registers[SP] = Some(path.registers[SP]?.wrapping_add(size).wrapping_sub(LINKAGE));
                path.registers[FP] = path.pop(self.reader);
                return path.leave(self.reader, 0);
            }
            match instruction.flow_control() {
                FlowControl::Return => return path.leave(self.reader, instruction.stack_pointer_increment() - 8),
                FlowControl::UnconditionalBranch => path.registers[PC] = Some(instruction.near_branch_target()),
                FlowControl::ConditionalBranch => {
                    let mut taken = path.clone();
                    taken.registers[PC] = Some(instruction.near_branch_target());
                    self.paths.push_front(taken);
                }
                FlowControl::IndirectBranch => {
                    self.jumps.extend(path.leave(self.reader, 0).map(|caller| (Way::IndirectJump, caller)));
                    return None;
                }
                FlowControl::Call | FlowControl::IndirectCall => {
                    path.forget_scratch();
                    self.paths.push_back(path);
                    return None;
                }
                FlowControl::Interrupt | FlowControl::Exception => return None,
                _ if instruction.mnemonic() == Mnemonic::Hlt => return None,
                _ => path.run(&instruction, self.reader, &mut self.effects),
            }
        }
    }
}

impl Iterator for Exits<'_> {
    type Item = (Way, Cursor);

    fn next(&mut self) -> Option<(Way, Cursor)> {
        while let Some(path) = self.paths.pop_front() {
            if let Some(caller) = self.follow(path) {
                return Some((Way::Return, caller));
            }
        }
        self.jumps.pop_front()
    }
}

impl Path {
    fn run(&mut self, instruction: &Instruction, reader: &Reader, effects: &mut InstructionInfoFactory) {
        let is_whole = instruction.op0_kind() == OpKind::Register && instruction.op0_register().is_gpr64();
        let target = number(instruction.op0_register()).filter(|_| is_whole);
        let operand = |index| self.operand(instruction, index, reader);
        let combined = |combine: fn(u64, u64) -> u64| Some(combine(operand(0)?, operand(1)?));
        match (instruction.mnemonic(), target) {
            (Mnemonic::Mov, Some(target)) => self.registers[target] = operand(1),
            (Mnemonic::Mov, None) if instruction.memory_size().size() == 8 => {
                let store = self.address(instruction, 0).map(|address| (address, operand(1)));
                self.stores.extend(store);
            }
            (Mnemonic::Lea, Some(target)) => self.registers[target] = self.address(instruction, 1),
            (Mnemonic::Add, Some(target)) => self.registers[target] = combined(u64::wrapping_add),
            (Mnemonic::Sub, Some(target)) => self.registers[target] = combined(u64::wrapping_sub),
            (Mnemonic::And, Some(target)) => self.registers[target] = combined(|a, b| a & b),
            (Mnemonic::Pop, Some(target)) => self.registers[target] = self.pop(reader),
            (Mnemonic::Leave, _) => {
                self.registers[SP] = self.registers[FP];
                self.registers[FP] = self.pop(reader);
            }
            (mnemonic, _) if instruction.is_stack_instruction() => {
                let pushed = if mnemonic == Mnemonic::Push { operand(0) } else { None };
                let change = instruction.stack_pointer_increment();
                self.registers[SP] = self.registers[SP].map(|sp| sp.wrapping_add_signed(change.into()));
                self.stores.extend(self.registers[SP].filter(|_| change < 0).map(|sp| (sp, pushed)));
            }
            _ => {
                let used = effects.info(instruction).used_registers().iter();
                let written = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
                for register in written.filter_map(|used| number(used.register())) {
                    self.registers[register] = None;
                }
            }
        }
    }

    fn operand(&self, instruction: &Instruction, index: u32, reader: &Reader) -> Option<u64> {
        match instruction.op_kind(index) {
            OpKind::Register => self.registers[number(instruction.op_register(index))?],
            OpKind::Memory => self.load(self.address(instruction, index)?, reader),
            _ => instruction.try_immediate(index).ok(),
        }
    }

    fn address(&self, instruction: &Instruction, index: u32) -> Option<u64> {
        instruction.virtual_address(index, 0, |register, _, _| match register {
            Register::DS | Register::SS => Some(0),
            _ => self.registers[number(register)?],
        })
    }

    fn load(&self, address: u64, reader: &Reader) -> Option<u64> {
        match self.stores.iter().rfind(|(at, _)| *at == address) {
            Some((_, value)) => *value,
            // Reading the heap would cost a system call, and only what is on the stack can matter.
            None if reader.near_stack(address) || self.registers[SP] == Some(address) => reader.word(address),
            None => None,
        }
    }

    fn pop(&mut self, reader: &Reader) -> Option<u64> {
        let sp = self.registers[SP]?;
        let value = self.load(sp, reader);
        self.registers[SP] = sp.checked_add(8);
        value
    }

    fn forget_scratch(&mut self) {
        for number in (0..PC).filter(|number| *number != SP && !CALLEE_SAVED.contains(number)) {
            self.registers[number] = None;
        }
    }

    fn leave(mut self, reader: &Reader, arguments: i32) -> Option<Cursor> {
        self.registers[PC] = Some(self.pop(reader)?);
        self.registers[SP] = Some(self.registers[SP]?.wrapping_add_signed(arguments.into()));
        self.forget_scratch();
        Some(Cursor { registers: self.registers, interrupted: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::Regions;

    const CODE: u64 = 0x1000;
    const STACK: u64 = 0x10_0000;

    fn exits(code: &[u8], offset: u64, stack: &[u64], fp: u64) -> Vec<(Way, u64, u64, Option<u64>)> {
        let stack = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
        let memory = Regions(vec![(CODE, code.to_vec()), (STACK, stack)]);
        let reader = Reader::on_stack(&memory, STACK);
        let cursor = Cursor::new(CODE + offset, STACK, Some(fp));
        (Exits::new(&reader, &cursor, CODE..CODE + code.len() as u64))
            .map(|(way, caller)| (way, caller.pc(), caller.sp().wrapping_sub(STACK), caller.fp()))
            .collect()
    }

    #[test]
    fn every_instruction_of_a_function_leads_to_its_caller() {
        // push rbp; mov rbp, rsp; sub rsp, 16; call rax; leave; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 0x10, 0xff, 0xd0, 0xc9, 0xc3];
        for (offset, stack, fp) in [
            (0, &[0xca11][..], 0xf9),
            (1, &[0xf9, 0xca11], 0xf9),
            (4, &[0xf9, 0xca11], STACK),
            (8, &[1, 2, 0xf9, 0xca11], STACK + 16),
            (10, &[1, 2, 0xf9, 0xca11], STACK + 16),
            (11, &[0xca11], 0xf9),
        ] {
            assert_eq!(exits(&code, offset, stack, fp), [(Way::Return, 0xca11, stack.len() as u64 * 8, Some(0xf9))]);
        }
    }

    #[test]
    fn a_return_is_preferred_to_a_jump() {
        // je +2; jmp rax; pop rbx; ret
        let found = exits(&[0x74, 0x02, 0xff, 0xe0, 0x5b, 0xc3], 0, &[1, 0xca11], 0);
        assert_eq!(found, [(Way::Return, 0xca11, 16, Some(0)), (Way::IndirectJump, 1, 8, Some(0))]);
    }

    #[test]
    fn random_bytes_end() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let code: Vec<u8> = (0..256).map(|_| random.u8(..)).collect();
            assert!(exits(&code, 0, &[random.u64(..); 8], random.u64(..)).len() <= MAX_INSTRUCTIONS);
        }
    }
}
