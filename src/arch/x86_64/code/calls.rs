//! Where a function is entered and where it leaves.
//!
//! A function leaves by `ret` or by a jump to another function, or by running into the next. A jump to a part of itself that the compiler placed
//! elsewhere, such as `f.cold`, is no exit, and the exits of that part are the function's.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{Code, Convention, Function, direct_target, ends_flow};
use crate::address::{FileAddress, Point, When};
use crate::arch::abi::LANDING_BYTES;
use crate::elf::{Elf, SymbolKind};

/// A place at which a function leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub point: Point,
    pub is_tail_call: bool,
}

impl Code<'_> {
    /// The point that is passed once in each call, with the stack and the arguments as the caller left them.
    pub fn entry(&self, range: &Range<FileAddress>, convention: Convention) -> Point {
        let address = match convention {
            Convention::SystemV => after_endbr(self.elf, range.start),
            Convention::Go | Convention::GoAssembly => after_stack_check(&self.decode(range.clone())),
        };
        Point { address, when: When::Entered }
    }

    /// The exits of the function in `range`. A jump into the middle of one of its `siblings`, whose exits are counted
    /// along with its own, is none.
    pub fn exits(&self, range: &Range<FileAddress>, siblings: &[Range<FileAddress>]) -> Vec<Exit> {
        self.parts(range, siblings).1
    }

    /// The parts of that function, of which the first is the main one, and its exits.
    pub(super) fn parts(
        &self,
        range: &Range<FileAddress>,
        siblings: &[Range<FileAddress>],
    ) -> (Vec<Rc<Function>>, Vec<Exit>) {
        let mut parts = vec![self.decode(range.clone())];
        let mut exits = Vec::new();
        let mut next = 0;
        while let Some(part) = parts.get(next).cloned() {
            next += 1;
            let mut followed_tables = false;
            let real = self.real_instructions(&part);
            let last = part.instructions.iter().rposition(|instruction| instruction.mnemonic() != Mnemonic::Nop);
            for (index, instruction) in part.instructions.iter().enumerate().filter(|&(index, _)| real[index]) {
                let address = FileAddress(instruction.ip());
                let flow = instruction.flow_control();
                let leaves = match flow {
                    FlowControl::Return => instruction.mnemonic() == Mnemonic::Ret,
                    FlowControl::IndirectBranch if self.is_dispatch(&part, index) => {
                        if !std::mem::replace(&mut followed_tables, true) {
                            for &case in self.table_targets(&part) {
                                self.extend_parts(&mut parts, address, case, false);
                            }
                        }
                        false
                    }
                    FlowControl::IndirectBranch => self.frames.is_frameless_at(address) != Some(false),
                    FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                        let foreign =
                            direct_target(instruction).filter(|&to| !siblings.iter().any(|at| is_within(at, to)));
                        foreign.is_some_and(|to| !self.extend_parts(&mut parts, address, to, true))
                    }
                    // Hand-written code runs on into the next function, as glibc's `strcasecmp` does.
                    FlowControl::Next => {
                        Some(index) == last && part.range == *range && part.is_whole() && !ends_flow(instruction)
                    }
                    _ => false,
                };
                if leaves {
                    exits.push(Exit { point: passing(instruction), is_tail_call: flow != FlowControl::Return });
                }
            }
        }
        (parts, exits)
    }

    /// Whether `target` is in the function, after adding to `parts` the one that holds it. What a table points at is
    /// not `certain` to be jumped to, and needs more evidence.
    fn extend_parts(
        &self,
        parts: &mut Vec<Rc<Function>>,
        from: FileAddress,
        target: FileAddress,
        certain: bool,
    ) -> bool {
        if parts.iter().any(|part| part.range.contains(&target)) {
            return true;
        }
        let main = parts[0].range.clone();
        let part = match self.elf.symbol_at(target).filter(|symbol| symbol.kind != SymbolKind::Data) {
            Some(symbol) => {
                let owner = |name| self.elf.aliases(main.start).any(|alias| alias.name == name);
                let is_ours = cold_owner(symbol.name).is_some_and(|name| certain || owner(name));
                is_ours.then(|| self.decode(symbol.address..symbol.address + symbol.size))
            }
            // With no name to go by, a part is what is jumped to with the frame still up, or what jumps back.
            None => self.function_at(target).filter(|part| {
                certain && self.frames.is_frameless_at(from) == Some(false)
                    || part.instructions.iter().filter_map(direct_target).any(|to| is_within(&main, to))
            }),
        };
        part.filter(|part| part.range.contains(&target)).map(|part| parts.push(part)).is_some()
    }

    /// Whether an indirect jump selects a case of the function, as opposed to calling through a pointer.
    pub(super) fn is_dispatch(&self, function: &Function, index: usize) -> bool {
        const LOOK_BACK: usize = 24;
        let has_cases = || self.table_targets(function).iter().any(|&target| is_within(&function.range, target));
        let from_table = |load: &Instruction| match (load.memory_base(), load.memory_index()) {
            (_, Register::None) => false,
            (Register::None, _) => {
                let first = self.elf.pointer_at(FileAddress(load.memory_displacement64()));
                first.is_some_and(|case| self.is_label(function, case) || case == function.range.start && has_cases())
            }
            _ => has_cases(),
        };
        let jump = &function.instructions[index];
        if jump.op0_kind() == OpKind::Memory {
            return from_table(jump);
        }
        let mut register = jump.op0_register();
        for earlier in function.instructions[..index].iter().rev().take(LOOK_BACK) {
            let reads_only = matches!(earlier.mnemonic(), Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push);
            if earlier.is_call_near() || earlier.flow_control() == FlowControl::Return {
                break;
            }
            if earlier.op0_register().full_register() != register || reads_only || earlier.is_jmp_near_indirect() {
                continue;
            }
            match (earlier.mnemonic(), earlier.op1_kind()) {
                // Nobody computes a function pointer by adding two registers.
                (Mnemonic::Add, OpKind::Register) => return true,
                (Mnemonic::Lea, _) => return earlier.memory_index() != Register::None,
                (Mnemonic::Mov, OpKind::Register) => register = earlier.op1_register().full_register(),
                (Mnemonic::Mov, OpKind::Memory) => return from_table(earlier),
                _ => break,
            }
        }
        false
    }

    /// Whether `address` is inside `function` or its cold part, and so no function pointer.
    fn is_label(&self, function: &Function, address: FileAddress) -> bool {
        let is_cold = || self.elf.symbol_at(address).is_some_and(|symbol| cold_owner(symbol.name).is_some());
        let is_start = || self.starts_function(address) && address != function.range.end;
        self.elf.is_code(address) && (!is_start() || is_cold())
    }
}

/// Whether `address` is in `function`, and not where it is called.
pub fn is_within(function: &Range<FileAddress>, address: FileAddress) -> bool {
    function.contains(&address) && address != function.start
}

/// The point at which `transfer` is certain to pass control to its target.
pub fn passing(transfer: &Instruction) -> Point {
    let when = if transfer.flow_control() == FlowControl::ConditionalBranch { When::Taken } else { When::Reached };
    Point { address: FileAddress(transfer.ip()), when }
}

/// The first instruction at `address` that can be replaced: indirect branches must go on landing on an `endbr64`.
pub fn after_endbr(elf: &Elf, address: FileAddress) -> FileAddress {
    address + if elf.bytes(address, LANDING_BYTES) == [0xf3, 0x0f, 0x1e, 0xfa] { LANDING_BYTES } else { 0 }
}

/// The function that a symbol such as `f.cold` or `f.cold.3` is a part of.
pub fn cold_owner(name: &str) -> Option<&str> {
    let (owner, rest) = name.rsplit_once(".cold")?;
    (rest.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())).then_some(owner)
}

/// A Go function starts over each time that it has grown its stack or been preempted there.
fn after_stack_check(function: &Function) -> FileAddress {
    const LONGEST_CHECK: usize = 8;
    let starts_over = |branch: &&Instruction| {
        let Some(block) = direct_target(branch).and_then(|target| function.index_of(target)) else { return false };
        let mut transfers = function.instructions[block..].iter().filter(|at| at.flow_control() != FlowControl::Next);
        transfers.next().is_some_and(Instruction::is_call_near)
            && transfers.next().and_then(direct_target) == Some(function.range.start)
    };
    let keeps_stack = |at: &&Instruction| at.mnemonic() == Mnemonic::Cmp || at.op0_register() != Register::RSP;
    let prologue = function.instructions.iter().take(LONGEST_CHECK).take_while(keeps_stack);
    let check = prologue.filter(|at| at.is_jcc_short_or_near()).take_while(starts_over).last();
    check.map_or(function.range.start, |branch| FileAddress(branch.next_ip()))
}
