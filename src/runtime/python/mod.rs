//! CPython: the Python frames of a thread, its functions, and the library through which those are probed.
//!
//! Each call of the interpreter's C function leaves a mark in its own C frame. The marks tell which thread state is
//! this thread's, and exactly where among the native frames each run of Python frames belongs, without symbols.

mod builds;
mod dicts;
mod functions;
mod objects;
mod offsets;
#[allow(dead_code, reason = "some of it is for the library alone")]
#[path = "library/protocol.rs"]
pub mod protocol;
pub mod resident;
mod roster;
mod tasks;

use std::iter::successors;
use std::ops::Range;

use hashbrown::HashMap;

use super::{Advice, Call, Interpreter, Runtime, Script, Unloadable, exported};
use crate::elf::Module;
use crate::events::Frame;
use crate::procfs::own_id;
use crate::unwind::Reader;
use crate::unwind::cache::FrameList;
pub use builds::Build;
pub use functions::{Function, Functions};
use offsets::{Offsets, RELEASES};

const LIBRARY: &str = "libpython";
pub const INTERPRETER: &str = "_PyEval_EvalFrameDefault";
const MAX_INTERPRETERS: usize = 1024;
const MAX_THREADS: usize = 1 << 16;
const MAX_FRAMES: usize = 1 << 20;

pub const RUNTIME: Runtime = Runtime {
    advice: |modules, reader, script| Some(notice(modules, reader, script).map(Advice::Notice).into_iter().collect()),
    is_own: |frame| super::own_frames::is_in(frame, &[LIBRARY, "python", "[rdtrace-python]"]),
    threads: Some(roster::PythonThreads::load),
    interpreter: Some(Python::load),
    tasks: Some(tasks::Contexts::load),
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
        let expected = names.iter().filter(|name| self.is_native_part(name)).count();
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

        let name = |frame| {
            let running = self.offsets.list.running(frame, &mut |address| reader.word(address));
            running
                .and_then(|(code, instruction)| self.name(code, instruction, reader))
                .unwrap_or(Some(Frame::Unwalkable))
        };
        let named = |Call { anchor, state, frames }: Call<u64>| Call {
            anchor,
            state,
            frames: frames.into_iter().filter_map(name).take(limit).collect(),
        };
        found.into_iter().flat_map(|(_, calls)| calls).map(named).collect()
    }

    fn is_native_part(&self, name: &Frame) -> bool {
        matches!(name, Frame::Native { function, .. } if function.starts_with(INTERPRETER))
    }

    fn list(&self) -> FrameList {
        self.offsets.list
    }

    fn name(&self, code: u64, instruction: u64, reader: &Reader) -> Option<Option<Frame>> {
        let frame = objects::frame(code, instruction, &self.offsets, self.code_type, reader)?;
        Some(Some(frame).filter(|frame| !objects::is_constructor_shim(frame)))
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

    /// The newest comes first, and the main one last.
    fn interpreters(&self, reader: &Reader) -> impl Iterator<Item = u64> {
        let first = reader.pointer(self.runtime, self.offsets.interpreters);
        successors(first, |&at| reader.pointer(at, self.offsets.next_interpreter)).take(MAX_INTERPRETERS)
    }

    fn thread_states(&self, reader: &Reader) -> impl Iterator<Item = u64> {
        let Offsets { threads, next_thread, .. } = self.offsets;
        let of = move |interpreter| {
            successors(reader.pointer(interpreter, threads), move |&at| reader.pointer(at, next_thread))
        };
        self.interpreters(reader).flat_map(of).take(MAX_THREADS)
    }

    /// The calls of a thread state, innermost first, with the addresses of their frames.
    fn calls_of(&self, state: u64, reader: &Reader) -> impl Iterator<Item = Call<u64>> {
        let list = self.offsets.list;
        let (mut next, mut budget) = (list.first(state, &mut |address| reader.word(address)), MAX_FRAMES);
        std::iter::from_fn(move || {
            let mut frames = Vec::new();
            let note = |frames: &mut Vec<u64>, frame| {
                budget = budget.checked_sub(1)?;
                frames.push(frame);
                Some(())
            };
            let start = next.take().filter(|&start| start != 0)?;
            let (anchor, after) = list.call(start, &mut frames, |_, address| reader.word(address), note)?;
            next = Some(after);
            Some(Call { anchor, state, frames })
        })
    }
}
