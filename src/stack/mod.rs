//! Stacks and symbols of a running process: native frames from `unwind`, with those of a `runtime` among them.
//!
//! A frame that cannot be found with certainty is marked with `[unwalkable]`. What the helper finds out here, it
//! also writes to the process's cache (`unwind::cache`), from which the agent answers without the helper.

#![forbid(unsafe_code)]

mod cache_writer;
mod code_map;
mod interner;
mod learner;
mod lines;
mod perf_map;
mod stepper;
mod walker;

pub use cache_writer::{SharedCache, guard_words};
pub use interner::{Interned, Interner};
pub use walker::{Remains, Walker};

use crate::arch::abi::{General, RegisterSet, SP};
use crate::unwind::Reader;
pub use crate::unwind::cache::Question;
pub use crate::unwind::{Detail, Memory};

/// A thread that waits while its stack is walked.
#[derive(Clone, Copy)]
pub struct Thread<'a> {
    /// The thread's id in the tracer's pid namespace.
    pub tid: i32,
    /// The registers as the program's own code sees them. At a probe, the program counter is the probe's site and never
    /// a trampoline.
    pub registers: General,
    /// Those that are known, with the program counter among them.
    pub known: RegisterSet,
    pub memory: &'a dyn Memory,
}

impl Thread<'_> {
    fn reader(&self) -> Reader<'_> {
        Reader::on_stack(self.memory, self.registers[SP])
    }
}
