//! Stacks and symbols of a running process.
//!
//! A walk is given one waiting thread's registers and a way to read memory, while the other threads run on. That
//! memory is untrusted: every loop is bounded, and a frame that cannot be found with certainty ends the stack with
//! [`Frame::Unwalkable`].

#![forbid(unsafe_code)]

mod cfi;
pub(crate) mod cursor;
pub(crate) mod emulate;
mod frame;
mod go;
mod image;
mod interner;
mod perf_map;
pub(crate) mod reader;
mod walker;

pub(crate) use cursor::{Cursor, Step};
pub(crate) use emulate::{Exits, follows_call};
pub use frame::Frame;
pub(crate) use image::own_id;
pub use interner::{Interned, Interner};
pub(crate) use reader::Reader;
pub use walker::{Detail, Walker};

/// The memory of one process.
pub trait Memory {
    /// Fills as much of `buffer` as is readable from `address` on, and returns how much that was.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;
}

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
