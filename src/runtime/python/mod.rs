//! CPython: the Python frames of a thread.
//!
//! Each call of the interpreter's C function leaves a mark in its own C frame. The marks tell which thread state is
//! this thread's, and exactly where among the native frames each run of Python frames belongs, without symbols.

mod objects;
mod offsets;

use std::iter::successors;
use std::ops::Range;

use hashbrown::HashMap;

use super::{Advice, Call, Interpreter, Runtime, Script, Unloadable, exported};
use crate::elf::Module;
use crate::events::Frame;
use crate::procfs::own_id;
use crate::unwind::Reader;
use offsets::{Entries, Offsets, RELEASES, SHIM};

const LIBRARY: &str = "libpython";
const INTERPRETER: &str = "_PyEval_EvalFrameDefault";
const MAX_INTERPRETERS: usize = 1024;
const MAX_THREADS: usize = 1 << 16;
const MAX_FRAMES: usize = 1 << 20;

pub const RUNTIME: Runtime = Runtime {
    advice: |modules, reader, script| Some(notice(modules, reader, script).map(Advice::Notice).into_iter().collect()),
    interpreter: Some(Python::load),
    ..Runtime::PLAIN
};

struct Python {
    offsets: Offsets,
    runtime: u64,
    code_type: u64,
    /// The thread state that each thread last had.
    states: HashMap<i32, u64>,
}

fn notice(modules: &[Module], reader: &Reader, script: &Script) -> Option<String> {
    let is_python = || exported(modules, LIBRARY, "Py_GetVersion").is_some();
    (script.jstack && is_python() && Python::find(modules, reader).is_none()).then(|| {
        let (oldest, newest) = RELEASES.into_inner();
        format!(
            "jstack() shows only the native frames of this Python: it reads the default builds of CPython 3.{oldest} \
             to 3.{newest}"
        )
    })
}

impl Interpreter for Python {
    fn calls(&mut self, tid: i32, names: &[Frame], extents: &[Range<u64>], limit: usize, reader: &Reader) -> Vec<Call> {
        let is_interpreter =
            |name: &&Frame| matches!(name, Frame::Native { function, .. } if &**function == INTERPRETER);
        let expected = names.iter().filter(is_interpreter).count();
        let on_stack = |state: u64| {
            let mut calls = self.calls_of(state, reader).peekable();
            let anchor = calls.peek()?.anchor;
            extents
                .iter()
                .any(|extent| extent.contains(&anchor))
                .then(|| (state, calls.take(limit).collect::<Vec<_>>()))
        };
        // A thread that has entered a subinterpreter has a state in each.
        let known = self.states.get(&tid).and_then(|&state| on_stack(state));
        let mut found = match known.filter(|(_, calls)| calls.len() >= expected) {
            Some(known) => vec![known],
            None => self.thread_states(reader).filter_map(on_stack).collect(),
        };
        if found.is_empty() && names.last() == Some(&Frame::Unwalkable) {
            let id = own_id(tid).map(|id| id as u64);
            let state = self.thread_states(reader).find(|&state| reader.pointer(state, self.offsets.thread_id) == id);
            found.extend(state.map(|state| (state, self.calls_of(state, reader).take(limit).collect())));
        }
        self.states.extend(found.first().map(|(state, _)| (tid, *state)));

        let name = |frame| objects::frame(frame, &self.offsets, self.code_type, reader).unwrap_or(Frame::Unwalkable);
        let named = |call: Call<u64>| Call {
            anchor: call.anchor,
            frames: call
                .frames
                .into_iter()
                .map(name)
                .filter(|at| !objects::is_constructor_shim(at))
                .take(limit)
                .collect(),
        };
        found.into_iter().flat_map(|(_, calls)| calls).map(named).collect()
    }
}

impl Python {
    fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn Interpreter>), Unloadable> {
        let (home, _) = exported(modules, LIBRARY, "Py_GetVersion").ok_or(Unloadable::Absent)?;
        Ok((home.clone(), Box::new(Python::find(modules, reader).ok_or(Unloadable::Absent)?)))
    }

    fn find(modules: &[Module], reader: &Reader) -> Option<Python> {
        let address = |symbol| exported(modules, LIBRARY, symbol).map(|(_, address)| address);
        let (minor, runtime) = (reader.word(address("Py_Version")?)? >> 16 & 0xff, address("_PyRuntime")?);
        let offsets = Offsets::find(minor, runtime, reader)?;
        Some(Python { offsets, runtime, code_type: address("PyCode_Type")?, states: HashMap::new() })
    }

    fn thread_states(&self, reader: &Reader) -> impl Iterator<Item = u64> {
        let offsets = &self.offsets;
        let list =
            move |head, first, next| successors(reader.pointer(head, first), move |&at| reader.pointer(at, next));
        (list(self.runtime, offsets.interpreters, offsets.next_interpreter).take(MAX_INTERPRETERS))
            .flat_map(move |interpreter| list(interpreter, offsets.threads, offsets.next_thread))
            .take(MAX_THREADS)
    }

    /// The calls of a thread state, innermost first, with the addresses of their frames.
    fn calls_of(&self, state: u64, reader: &Reader) -> impl Iterator<Item = Call<u64>> {
        let offsets = &self.offsets;
        let mut next = match offsets.entries {
            Entries::CFrames { first, .. } => reader.pointer(state, first),
            Entries::Shims { holder, frame, .. } => {
                holder.into_iter().chain([frame]).try_fold(state, |at, offset| reader.pointer(at, offset))
            }
        };
        let mut budget = MAX_FRAMES;
        std::iter::from_fn(move || {
            let start = next.take()?;
            let mut frame = match offsets.entries {
                Entries::CFrames { frame, .. } => reader.pointer(start, frame)?,
                Entries::Shims { .. } => start,
            };
            let mut frames = Vec::new();
            loop {
                budget = budget.checked_sub(1)?;
                let byte = |offset| reader.unsigned(frame.wrapping_add(offset), 1);
                match offsets.entries {
                    Entries::CFrames { next: link, is_entry, .. } if byte(is_entry)? != 0 => {
                        frames.push(frame);
                        next = reader.pointer(start, link);
                        return Some(Call { anchor: start, frames });
                    }
                    Entries::Shims { owner, .. } if byte(owner)? == SHIM => {
                        next = reader.pointer(frame, offsets.previous);
                        return Some(Call { anchor: frame, frames });
                    }
                    _ => frames.push(frame),
                }
                frame = reader.pointer(frame, offsets.previous)?;
            }
        })
    }
}
