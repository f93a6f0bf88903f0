//! Whether a process runs *tasks*: goroutines or virtual threads, which move between its threads.

use std::rc::Rc;

use crate::agent::task::Path;
use crate::elf::Module;
use crate::os::memory::Memory;
use crate::runtime::{self, Detected, TaskThread};
use crate::unwind::Reader;

/// The runtimes of one process that can have tasks.
pub struct Tasks(Detected<dyn runtime::Tasks>);

impl Default for Tasks {
    fn default() -> Tasks {
        Tasks(Detected::new(|runtime| runtime.tasks))
    }
}

impl Tasks {
    /// Whether the process has begun to use any, or else why they cannot be told apart.
    pub(super) fn are_in_use(&mut self, modules: &Rc<[Module]>, memory: Memory) -> Result<bool, &'static str> {
        let reader = Reader::new(&memory);
        self.0.refresh(modules, &reader);
        self.0.found().try_fold(false, |any, runtime| Ok(any | runtime.are_in_use(&reader)?))
    }

    /// The path to the task of one of its threads, and whether it is certain.
    pub fn path(&mut self, thread: TaskThread, memory: Memory) -> Option<(Path, bool)> {
        self.0.found().find_map(|runtime| runtime.path(thread, &Reader::new(&memory)))
    }
}
