//! Stacks and symbols of a running process: native frames from `unwind`, with those of a `runtime` among them.
//!
//! A frame that cannot be found with certainty is marked with [`Frame::Unwalkable`].

#![forbid(unsafe_code)]

mod image;
mod interner;
mod perf_map;
mod walker;

pub use interner::{Interned, Interner};
pub use walker::Walker;

pub use crate::unwind::{Detail, Memory};
use crate::unwind::{Reader, cursor};

/// A thread that waits while its stack is walked.
#[derive(Clone, Copy)]
pub struct Thread<'a> {
    /// As the tracer's pid namespace numbers it.
    pub tid: i32,
    /// By DWARF number, as the program's own code sees them: 16 is the instruction that it runs next, which is the
    /// site of a probe, never a trampoline.
    pub registers: [u64; 17],
    pub memory: &'a dyn Memory,
}

impl Thread<'_> {
    fn reader(&self) -> Reader<'_> {
        Reader::on_stack(self.memory, self.registers[cursor::RSP])
    }
}
