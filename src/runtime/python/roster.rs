//! The names that the `threading` module has for threads, and who holds and who waits for the GIL.

use std::ops::Range;

use hashbrown::HashMap;

use super::dicts::{Dicts, Entry, Storage};
use super::{LIBRARY, Python, objects};
use crate::elf::Module;
use crate::runtime::threads::{Holder, Lock, Subject, Threads};
use crate::runtime::{Unloadable, exported};
use crate::unwind::{Evidence, Reader};

/// `PyModuleObject.md_dict`
const MODULE_DICT: u64 = 16;
// In `struct _gil_runtime_state`.
const GIL_HOLDER: u64 = 8;
const GIL_LOCKED: u64 = 16;
/// The conditions and mutexes on which a thread sleeps until it has the GIL again.
const GIL_WAITS: Range<u64> = 32..208;

pub struct PythonThreads {
    python: Python,
    dicts: Dicts,
    /// The state of each thread, as of the last search.
    states: HashMap<i32, u64>,
    /// `threading._active`, which has each `Thread` under its `ident`.
    active: Option<u64>,
}

impl PythonThreads {
    pub fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn Threads>), Unloadable> {
        let load = || {
            let (home, version) = exported(modules, LIBRARY, "Py_Version")?;
            let (python, dicts) = (Python::find(modules, reader)?, Dicts { minor: reader.word(version)? >> 16 & 0xff });
            let threads = PythonThreads { python, dicts, states: HashMap::new(), active: None };
            Some((home.clone(), Box::new(threads) as _))
        };
        load().ok_or(Unloadable::Absent)
    }

    fn id_of(&self, state: u64, reader: &Reader) -> Option<i32> {
        Some(reader.pointer(state, self.python.offsets.thread_id)? as i32)
    }

    fn state(&mut self, thread: &Subject, reader: &Reader) -> Option<u64> {
        let known = self.states.get(&thread.id).copied();
        if known.is_some_and(|state| self.id_of(state, reader) == Some(thread.id)) {
            return known;
        }
        // A new state has its creator's id until its thread starts. The list has the newest first.
        let states = Vec::from_iter(self.python.thread_states(reader));
        self.states = states.iter().filter_map(|&state| Some((self.id_of(state, reader)?, state))).collect();
        // Older releases leave the parent's id in the one state that survives a fork.
        let is_inherited = |state: &u64| self.id_of(*state, reader).is_some_and(|id| !(thread.roster.has)(id));
        let inherited = || states.last().copied().filter(|_| thread.id == thread.roster.first).filter(is_inherited);
        self.states.get(&thread.id).copied().or_else(inherited)
    }

    /// A pointer in the main interpreter. 3.13 and 3.14 have its offset at these words of `_Py_DebugOffsets`.
    fn in_interpreter(&self, [v11, v12, v13, v14]: [u64; 4], reader: &Reader) -> Option<u64> {
        let offset = match self.dicts.minor {
            11 => v11,
            12 => v12,
            minor => reader.pointer(self.python.runtime, 8 * if minor == 13 { v13 } else { v14 })?,
        };
        reader.pointer(self.python.interpreters(reader).last()?, offset)
    }

    fn gil(&self, reader: &Reader) -> Option<u64> {
        match self.dicts.minor {
            11 => Some(self.python.runtime.wrapping_add(360)),
            _ => self.in_interpreter([0, 384, 14, 15], reader),
        }
    }

    /// The state of the thread that holds the GIL.
    fn gil_holder(&self, reader: &Reader) -> Option<u64> {
        let gil = self.gil(reader)?;
        reader.pointer(gil, GIL_HOLDER).filter(|_| reader.unsigned(gil.wrapping_add(GIL_LOCKED), 4) == Some(1))
    }

    fn waits_for_gil(&self, thread: &Subject, reader: &Reader) -> bool {
        (thread.futex)()
            .zip(self.gil(reader))
            .is_some_and(|(on, gil)| GIL_WAITS.contains(&on.address.wrapping_sub(gil)))
    }

    fn place(&self, storage: Storage, name: &str, reader: &Reader) -> Option<u64> {
        let is_it = |entry: &Entry| objects::string(entry.key, &self.python.offsets, reader).as_deref() == Some(name);
        storage.place(is_it, reader)
    }

    fn item(&self, dict: u64, name: &str, reader: &Reader) -> Option<u64> {
        reader.pointer(self.place(self.dicts.of_dict(dict, reader)?, name, reader)?, 0)
    }

    fn active(&mut self, reader: &Reader) -> Option<u64> {
        self.active = self.active.or_else(|| {
            let module = self.item(self.in_interpreter([888, 944, 11, 12], reader)?, "threading", reader)?;
            self.item(reader.pointer(module, MODULE_DICT)?, "_active", reader)
        });
        self.active
    }
}

impl Threads for PythonThreads {
    fn name(&mut self, thread: &Subject, reader: &Reader) -> Option<(String, Evidence)> {
        // `thread_id` comes just before `native_thread_id`. It is small enough to be its own hash.
        let ident = reader.pointer(self.state(thread, reader)?, self.python.offsets.thread_id - 8)?;
        let active = self.active(reader)?;
        let entry = self.dicts.of_dict(active, reader)?.place(|entry| entry.hash == Some(ident), reader)?;
        let object = reader.pointer(entry, 0)?;
        let storage = self.dicts.of_instance(object, reader)?;
        let place = self.place(storage, "_name", reader)?;
        reader.witness(|| {
            self.dicts.of_instance(object, reader).filter(|&now| now == storage)?;
            objects::string(reader.pointer(place, 0)?, &self.python.offsets, reader).map(|name| name.to_string())
        })
    }

    fn status(&mut self, thread: &Subject, reader: &Reader) -> Option<&'static str> {
        let state = self.state(thread, reader)?;
        match self.waits_for_gil(thread, reader) {
            true => Some("waiting for the GIL"),
            false => (self.gil_holder(reader) == Some(state)).then_some("holding the GIL"),
        }
    }

    fn lock(&mut self, thread: &Subject, reader: &Reader) -> Option<Lock> {
        self.waits_for_gil(thread, reader).then(|| {
            let holder = self.gil_holder(reader).and_then(|state| self.id_of(state, reader));
            let holder = holder.map(|id| if (thread.roster.has)(id) { id } else { thread.roster.first });
            let holder = holder.filter(|&id| id != thread.id).map_or(Holder::Unknown, Holder::Thread);
            Lock { name: "the GIL".into(), holder }
        })
    }
}
