//! What is peculiar to Go's code: which of it never returns or is entered in the middle, and where it finds the running goroutine.

use std::ops::Range;

use iced_x86::{Mnemonic, OpKind, Register};

use super::{Call, Code, Function};
use crate::address::FileAddress;

/// The runtime's functions that never return. They switch stacks, or end in a `ret` that follows a call to `abort` and has
/// no room for a jump.
const ENDLESS: [&str; 5] = ["runtime.rt0_go", "runtime.morestack", "runtime.morestack_noctxt", "runtime.gogo", "gogo"];

/// The runtime's unrolled loops. A call skips as many of their rounds as it does not need.
const UNROLLED: [&str; 2] = ["runtime.duffzero", "runtime.duffcopy"];

/// The distance of a thread-local variable from the thread pointer.
pub enum ThreadOffset {
    Fixed(u64),
    /// The dynamic linker has stored it here.
    Stored(FileAddress),
}

impl Code<'_> {
    /// Whether the function that begins at `start` is Go's, and not the C of a program that has both. Only C has unwind
    /// tables there.
    pub fn is_go_at(&self, start: FileAddress) -> bool {
        self.elf.is_go() && self.frames.is_frameless_at(start).is_none()
    }

    fn is_one_of(&self, names: &[&str], start: FileAddress) -> bool {
        self.elf.is_go()
            && self.elf.symbol_at(start).is_some_and(|it| names.contains(&it.name.trim_end_matches(".abi0")))
    }

    pub fn is_endless(&self, start: FileAddress) -> bool {
        self.is_one_of(&ENDLESS, start)
    }

    pub(super) fn is_entered_midway(&self, start: FileAddress) -> bool {
        self.is_one_of(&UNROLLED, start)
    }

    /// The calls of the function in `range`, if it is one that is called at any of its instructions.
    pub fn midway_calls(&self, range: &Range<FileAddress>) -> Option<Vec<Call>> {
        self.is_entered_midway(range.start).then_some(())?;
        let starts = Vec::from_iter(self.decode(range.clone()).instructions.iter().map(|at| FileAddress(at.ip())));
        let mut calls = Vec::from_iter(self.callers(&starts).into_values().flatten().filter(|call| call.pushes_return));
        calls.sort_by_key(|call| call.point);
        Some(calls)
    }

    /// The first thread-local variable that `function` reads.
    pub fn first_thread_local(&self, function: &Function) -> Option<ThreadOffset> {
        let index = function.instructions.iter().position(|at| at.segment_prefix() == Register::FS)?;
        let (load, before) = (&function.instructions[index], &function.instructions[..index]);
        if load.memory_base() == Register::None {
            return Some(ThreadOffset::Fixed(load.memory_displacement64()));
        }
        let setter =
            before.iter().rfind(|at| at.mnemonic() == Mnemonic::Mov && at.op0_register() == load.memory_base())?;
        match setter.op1_kind() {
            OpKind::Memory => Some(ThreadOffset::Stored(FileAddress(setter.ip_rel_memory_address()))),
            _ => setter.try_immediate(1).ok().map(ThreadOffset::Fixed),
        }
    }
}
