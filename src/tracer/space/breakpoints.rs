//! The breakpoint engine's sites. The instruction under a breakpoint is never put back to be stepped, since other
//! threads would pass unseen: it is emulated, or runs at another address.

use std::rc::Rc;

use crate::address::{Address, FileAddress, When};
use crate::arch::patch::{Instruction, LONGEST_INSTRUCTION, Stack};
use crate::arch::registers::Registers;
use crate::elf::Module;
use crate::os::memory::CodeMemory;
use crate::tracer::script::Hook;

#[derive(Clone)]
pub struct Breakpoint {
    pub(super) instruction: Instruction,
    /// Where a copy of the instruction stands, if it cannot be emulated.
    pub(super) displaced: Option<u64>,
    pub(super) hooks: Vec<(When, Rc<Hook>)>,
    /// Set on a branch back to its function's entry, which has a breakpoint that this way of arriving must not fire.
    pub loops_to: Option<u64>,
}

/// Only a debugger's way to a stack makes it grow, or still works once its process is not dumpable.
impl Stack for &CodeMemory {
    fn read(&mut self, address: Address) -> Option<u64> {
        Some(u64::from_ne_bytes(CodeMemory::read(self, address.0, 8).ok()?.try_into().ok()?))
    }

    fn write(&mut self, address: Address, value: u64) -> bool {
        CodeMemory::write(self, address.0, &value.to_ne_bytes()).is_ok()
    }
}

/// A stack on which everything succeeds.
struct AnyStack;

impl Stack for AnyStack {
    fn read(&mut self, _: Address) -> Option<u64> {
        Some(0)
    }

    fn write(&mut self, _: Address, _: u64) -> bool {
        true
    }
}

impl Breakpoint {
    pub(super) fn at(module: &Module, address: FileAddress) -> Option<Breakpoint> {
        let instruction =
            Instruction::decode(module.elf.bytes(address, LONGEST_INSTRUCTION as u64), module.address(address))?;
        Some(Breakpoint { instruction, displaced: None, hooks: Vec::new(), loops_to: None })
    }

    pub(super) fn can_be_emulated(&self) -> bool {
        self.instruction.emulate(&mut Registers::default(), &mut AnyStack)
    }

    /// The hooks that fire for a thread with these registers.
    pub fn hooks(&self, registers: &Registers, looped: bool) -> Vec<Rc<Hook>> {
        let fires = |(when, _): &&(When, _)| match when {
            When::Entered => !looped,
            When::Reached | When::Interrupted | When::Returned | When::Calling => true,
            When::Taken => self.instruction.is_taken(registers),
        };
        self.hooks.iter().filter(fires).map(|(_, hook)| hook.clone()).collect()
    }

    /// Takes a thread past the instruction. Returns false if the instruction faults, with the thread still before it.
    pub fn pass(&self, registers: &mut Registers, mut stack: &CodeMemory) -> bool {
        match self.displaced {
            Some(address) => registers.set_pc(address),
            None => return self.instruction.emulate(registers, &mut stack),
        }
        true
    }
}
