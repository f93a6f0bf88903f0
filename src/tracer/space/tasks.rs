//! Whether a process runs *tasks*: goroutines or virtual threads, which move between its threads.

use std::rc::Rc;

use super::Space;
use crate::agent::task::Path;
use crate::elf::Module;
use crate::runtime::{self, Detected, TaskThread};
use crate::unwind::Reader;

pub(super) struct Tasks {
    runtimes: Detected<dyn runtime::Tasks>,
    modules: Rc<[Module]>,
}

impl Default for Tasks {
    fn default() -> Tasks {
        Tasks { runtimes: Detected::new(|runtime| runtime.tasks), modules: Rc::default() }
    }
}

impl Space {
    /// Looks whether the process has begun to use tasks, in which case the next [`Self::prepare`] links every probe
    /// anew. Returns whether it has, or else why they cannot be told apart.
    pub fn find_tasks(&mut self) -> Result<bool, &'static str> {
        if self.probes.for_tasks {
            return Ok(false);
        }
        let (modules, memory) = (self.shared_modules(), self.memory());
        let (runtimes, reader) = (&mut self.tasks.runtimes, Reader::new(&memory));
        runtimes.refresh(&modules, &reader);
        for runtime in runtimes.found() {
            self.probes.for_tasks |= runtime.are_in_use(&reader)?;
        }
        if self.probes.for_tasks {
            self.modules.iter_mut().for_each(|loaded| loaded.generation = 0);
            self.syscalls.unlink();
        }
        Ok(self.probes.for_tasks)
    }

    /// The modules as a list that is replaced only when they change.
    pub fn shared_modules(&mut self) -> Rc<[Module]> {
        let known = &self.tasks.modules;
        if self.modules().count() != known.len()
            || !self.modules().zip(known.iter()).all(|(one, other)| one.same(other))
        {
            self.tasks.modules = self.modules().cloned().collect();
        }
        self.tasks.modules.clone()
    }

    /// The path to the task of one of its threads, and whether it is certain.
    pub fn task_path(&mut self, thread: TaskThread) -> Option<(Path, bool)> {
        let memory = self.memory();
        self.tasks.runtimes.found().find_map(|runtime| runtime.path(thread, &Reader::new(&memory)))
    }
}
