//! Where Go's runtime keeps the pointer to the running goroutine.

use iced_x86::{Mnemonic, OpKind, Register};

use super::{Code, Function};
use crate::address::FileAddress;

/// The distance of a thread-local variable from the thread pointer.
pub enum ThreadOffset {
    Fixed(u64),
    /// The dynamic linker has stored it here.
    Stored(FileAddress),
}

impl Code<'_> {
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
