//! What is peculiar to Go's code: which of it never returns, and where it finds the running goroutine.

use iced_x86::{Mnemonic, OpKind, Register};

use super::{Code, Convention, Function};
use crate::address::FileAddress;

/// The runtime's functions that never return. They switch stacks, or end in a `ret` that follows a call to `abort` and has
/// no room for a jump.
const ENDLESS: [&str; 5] = ["runtime.rt0_go", "runtime.morestack", "runtime.morestack_noctxt", "runtime.gogo", "gogo"];

/// The distance of a thread-local variable from the thread pointer.
pub enum ThreadOffset {
    Fixed(u64),
    /// The dynamic linker has stored it here.
    Stored(FileAddress),
}

impl Code<'_> {
    /// Whether the function that begins at `start` is Go's, and not the C of a program that has both.
    pub fn is_go_at(&self, start: FileAddress) -> bool {
        self.elf.is_go() && self.convention_in_go("", start) != Convention::NATIVE
    }

    pub fn is_endless(&self, start: FileAddress) -> bool {
        self.elf.is_go()
            && self.elf.symbol_at(start).is_some_and(|it| ENDLESS.contains(&it.name.trim_end_matches(".abi0")))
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
