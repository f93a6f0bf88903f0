//! Where a tail call leads, and the entry and the exits of the code that it leads to. The stubs of a PLT count as such code.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::calls::{Exit, after_endbr, passing};
use super::{Code, direct_target};
use crate::address::{FileAddress, Point, When};
use crate::agent::step_tables::Target;

/// No stub of a PLT has more instructions, on its way to the dynamic linker.
const LONGEST_STUB: usize = 8;

/// The function or the stub that a jump arrives in.
pub struct Callee {
    pub function: Range<FileAddress>,
    /// A point that each call passes. A stub has none, since its exit follows at once.
    pub entry: Option<Point>,
    /// The jumps that may lead one call past that point again.
    pub loops: Vec<Point>,
    pub exits: Vec<Exit>,
}

/// The DWARF number of a general register.
pub(super) fn number(register: Register) -> Option<u8> {
    [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15]
        .get(register.number())
        .copied()
        .filter(|_| register.is_gpr64())
}

impl Code<'_> {
    fn instruction(&self, address: FileAddress) -> Option<Instruction> {
        self.decode(address..address + 15).instructions.first().copied()
    }

    /// Where the call or the tail call at `point` leads, in a process that has loaded the file with `bias`.
    pub fn jump_target(&self, point: Point, bias: u64) -> Option<Target> {
        let jump = self.instruction(point.address)?;
        let fixed = |address: FileAddress| Target { displacement: address.loaded(bias).0, ..Target::default() };
        Some(match (jump.flow_control(), jump.op0_kind()) {
            (FlowControl::IndirectBranch, OpKind::Register) => {
                Target { base: Some(number(jump.op0_register())?), ..Target::default() }
            }
            (FlowControl::IndirectBranch, _) if jump.is_ip_rel_memory_operand() => {
                Target { is_stored: true, ..fixed(FileAddress(jump.ip_rel_memory_address())) }
            }
            (FlowControl::IndirectBranch, _) => Target {
                displacement: jump.memory_displacement64(),
                base: number(jump.memory_base()),
                index: number(jump.memory_index()),
                scale: jump.memory_index_scale() as u8,
                is_stored: true,
            },
            (FlowControl::Next, _) => {
                let after = std::iter::successors(Some(jump), |at| self.instruction(FileAddress(at.next_ip())));
                fixed(FileAddress(after.skip(1).find(|at| at.mnemonic() != Mnemonic::Nop)?.ip()))
            }
            _ => fixed(direct_target(&jump)?),
        })
    }

    /// The jump through a table in which the stub at `address` ends, and whether it has pushed anything on the way.
    fn stub(&self, mut address: FileAddress) -> Option<(Instruction, bool)> {
        let mut pushes = false;
        for _ in 0..LONGEST_STUB {
            let at = self.instruction(address)?;
            address = match at.mnemonic() {
                Mnemonic::Jmp if at.is_ip_rel_memory_operand() => return Some((at, pushes)),
                Mnemonic::Jmp if pushes => direct_target(&at)?,
                Mnemonic::Endbr64 | Mnemonic::Push => FileAddress(at.next_ip()),
                Mnemonic::Mov if at.op0_register() == Register::R11D => FileAddress(at.next_ip()),
                _ => return None,
            };
            pushes |= at.mnemonic() == Mnemonic::Push;
        }
        None
    }

    /// If the code at `address` has a function bound at its first call, gives the place of the pointer to the dynamic
    /// linker's routine for that. The routine ends in a jump to the function, with the stack as it was.
    pub fn binder(&self, address: FileAddress) -> Option<FileAddress> {
        self.stub(address).filter(|&(_, pushes)| pushes).map(|(jump, _)| FileAddress(jump.ip_rel_memory_address()))
    }

    /// The call instruction that returns to `address` in its own function.
    pub fn call_before(&self, address: FileAddress) -> Option<FileAddress> {
        let function = self.function_at(address)?;
        let call = function.instructions[..function.index_of(address)?].last()?;
        (call.is_call_near() || call.is_call_near_indirect()).then(|| FileAddress(call.ip()))
    }

    /// The point that a return to `address` passes, and that the function's own branches do not.
    pub fn return_point(&self, address: FileAddress) -> Point {
        Point { address: after_endbr(self.elf, address), when: When::Entered }
    }

    /// What a jump to `address` arrives in.
    pub fn callee(&self, address: FileAddress) -> Option<Callee> {
        if let Some((jump, false)) = self.stub(address) {
            let exit = Exit { point: passing(&jump), is_tail_call: true };
            let function = address..FileAddress(jump.next_ip());
            return Some(Callee { function, entry: None, loops: Vec::new(), exits: vec![exit] });
        }
        let range = self.extent(self.bounds(address)?.start).filter(|range| range.contains(&address));
        let function = range.or_else(|| self.bounds(address))?;
        let (parts, exits) =
            if self.is_endless(function.start) { Default::default() } else { self.parts(&function, &[]) };
        let has_entry = !exits.is_empty() && !self.is_entered_midway(function.start);
        let entry = has_entry.then(|| self.entry(&function, self.convention_at(function.start)));
        let loops = entry.map(|entry| self.ways_back(&parts, entry)).unwrap_or_default();
        Some(Callee { function, entry, loops, exits })
    }
}
