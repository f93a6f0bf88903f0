//! Runtimes that move their own *tasks* between threads. A `self->` variable belongs to the task there.

use crate::agent::task::Path;
use crate::unwind::Reader;

/// What tells a runtime which of its threads is meant.
#[derive(Clone, Copy)]
pub struct TaskThread {
    /// The thread pointer, from which its thread-local variables are found.
    pub pointer: u64,
    pub sp: u64,
}

pub trait Tasks {
    /// Whether the process has tasks, or else why they cannot be told apart. While the answer is no, this is asked
    /// again each time that the process makes a thread.
    fn are_in_use(&mut self, reader: &Reader) -> Result<bool, &'static str>;

    /// The path to the id of a thread's task, and whether it is certain to stay right.
    fn path(&mut self, thread: TaskThread, reader: &Reader) -> Option<(Path, bool)>;
}
