//! The tasks of asyncio and its like, which the library numbers while `py` probes are enabled.

use std::mem::offset_of;

use super::Python;
use super::protocol::{CONTEXT_WORD, Control, STAMP_MASK, STAMPED};
use super::resident::IMAGE;
use crate::agent::task::Path;
use crate::elf::Module;
use crate::runtime::{TaskThread, Tasks, Unloadable};
use crate::unwind::Reader;

pub struct Contexts {
    python: Python,
    /// The address of [`Control::has_tasks`].
    flag: u64,
}

impl Contexts {
    pub fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn Tasks>), Unloadable> {
        let library = modules.iter().find(|it| it.is_own_library() && IMAGE.is(it)).ok_or(Unloadable::Absent)?;
        let flag = library.address(IMAGE.symbol("rdtrace_control")).0 + offset_of!(Control, has_tasks) as u64;
        let python = Python::find(modules, reader).ok_or(Unloadable::Starting)?;
        Ok((library.clone(), Box::new(Contexts { python, flag })))
    }
}

impl Tasks for Contexts {
    fn are_in_use(&mut self, reader: &Reader) -> Result<bool, &'static str> {
        Ok(reader.pointer(self.flag, 0).is_some())
    }

    fn path(&mut self, thread: TaskThread, reader: &Reader) -> Option<(Path, bool)> {
        // `thread_id` is a `pthread_t`, which is the thread pointer. A new state has its creator's until its thread
        // starts, and the list has the newest first.
        let is_its = |&state: &u64| reader.pointer(state, self.python.offsets.thread_id - 8) == Some(thread.pointer);
        let start = self.python.thread_states(reader).filter(is_its).last()?.wrapping_add(self.python.offsets.context);
        let offsets = [CONTEXT_WORD, 0, 0];
        Some((Path { guard: start, start, offsets, mask: STAMP_MASK, mark: STAMPED, ..Path::default() }, true))
    }
}
