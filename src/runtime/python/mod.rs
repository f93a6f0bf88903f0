//! CPython: Python frames, and the probes that some releases never fire.
//!
//! Each call of the interpreter's C function leaves a mark in its own C frame. The marks tell which thread state is
//! this thread's, and exactly where among the native frames each run of Python frames belongs, without symbols.

mod layout;
mod objects;

use std::iter::successors;
use std::ops::Range;

use hashbrown::HashMap;

use super::{Script, exported};
use crate::probe::Module;
use crate::unwind::{Frame, Reader};
use layout::{Entries, LAYOUTS, Layout};

const LIBRARY: &str = "libpython";
const INTERPRETER: &str = "_PyEval_EvalFrameDefault";
const MAX_INTERPRETERS: usize = 1024;
const MAX_THREADS: usize = 1 << 16;
const MAX_FRAMES: usize = 1 << 20;

pub struct Python {
    layout: &'static Layout,
    runtime: u64,
    code_type: u64,
    /// The thread state that each thread last had.
    states: HashMap<i32, u64>,
}

/// The frames that one call of the interpreter's C function is running, innermost first.
pub struct Call<F = Frame> {
    /// An address in that function's frame.
    pub anchor: u64,
    pub frames: Vec<F>,
}

/// The `N` of 3.N, which is exported from 3.11 on.
fn minor_version(modules: &[Module], reader: &Reader) -> Option<u64> {
    Some(reader.word(exported(modules, LIBRARY, "Py_Version")?.1)? >> 16 & 0xff)
}

pub fn advice(modules: &[Module], reader: &Reader, script: &Script) -> Vec<String> {
    let mut silent = vec!["function-entry", "function-return", "line"];
    silent.retain(|name| (script.enables)(("python", name)));
    if (silent.is_empty() && !script.jstack) || exported(modules, LIBRARY, "Py_GetVersion").is_none() {
        return Vec::new();
    }
    let mut advice = Vec::new();
    if let Some(minor @ (12 | 13)) = minor_version(modules, reader).filter(|_| !silent.is_empty()) {
        advice.push(format!(
            "{} will not fire: CPython 3.{minor} never reaches these probes; use CPython 3.11, or sample with \
             `profile-99 {{ @[jstack()] = count(); }}`",
            silent.join(", ")
        ));
    }
    if script.jstack && Python::find(modules, reader).is_none() {
        let (oldest, newest) = (LAYOUTS[0].minor, LAYOUTS[LAYOUTS.len() - 1].minor);
        advice.push(format!(
            "jstack() shows only the native frames of this Python: it reads the default builds of CPython 3.{oldest} \
             to 3.{newest}"
        ));
    }
    advice
}

impl Python {
    pub fn find(modules: &[Module], reader: &Reader) -> Option<Python> {
        let minor = minor_version(modules, reader)?;
        let address = |symbol| exported(modules, LIBRARY, symbol).map(|(_, address)| address);
        // Only a free-threaded build has this, and its objects have another header.
        if address("_Py_MergeZeroLocalRefcount").is_some() {
            return None;
        }
        Some(Python {
            layout: LAYOUTS.iter().find(|layout| layout.minor == minor)?,
            runtime: address("_PyRuntime")?,
            code_type: address("PyCode_Type")?,
            states: HashMap::new(),
        })
    }

    /// At least the innermost `limit` Python frames of a thread, whose native frames have these names and extents.
    /// `own_id` gives the thread's id in its own pid namespace.
    pub fn calls(
        &mut self,
        tid: i32,
        own_id: impl FnOnce() -> Option<i32>,
        names: &[Frame],
        extents: &[Range<u64>],
        limit: usize,
        reader: &Reader,
    ) -> Vec<Call> {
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
            let id = own_id().map(|id| id as u64);
            let state = self.thread_states(reader).find(|&state| reader.pointer(state, self.layout.thread_id) == id);
            found.extend(state.map(|state| (state, self.calls_of(state, reader).take(limit).collect())));
        }
        self.states.extend(found.first().map(|(state, _)| (tid, *state)));

        let name = |frame| objects::frame(frame, self.layout, self.code_type, reader).unwrap_or(Frame::Unwalkable);
        let named = |call: Call<u64>| Call {
            anchor: call.anchor,
            frames: call.frames.into_iter().take(limit).map(name).collect(),
        };
        found.into_iter().flat_map(|(_, calls)| calls).map(named).collect()
    }

    fn thread_states(&self, reader: &Reader) -> impl Iterator<Item = u64> {
        let layout = self.layout;
        let list =
            move |head, first, next| successors(reader.pointer(head, first), move |&at| reader.pointer(at, next));
        (list(self.runtime, layout.interpreters, layout.next_interpreter).take(MAX_INTERPRETERS))
            .flat_map(move |interpreter| list(interpreter, layout.threads, layout.next_thread))
            .take(MAX_THREADS)
    }

    /// The calls of a thread state, innermost first, with the addresses of their frames.
    fn calls_of(&self, state: u64, reader: &Reader) -> impl Iterator<Item = Call<u64>> {
        let layout = self.layout;
        let mut next = match layout.entries {
            Entries::CFrames { first, .. } => reader.pointer(state, first),
            Entries::Shims { path, .. } => path.iter().try_fold(state, |at, &offset| reader.pointer(at, offset)),
        };
        let mut budget = MAX_FRAMES;
        std::iter::from_fn(move || {
            let start = next.take()?;
            let mut frame = match layout.entries {
                Entries::CFrames { frame, .. } => reader.pointer(start, frame)?,
                Entries::Shims { .. } => start,
            };
            let mut frames = Vec::new();
            loop {
                budget = budget.checked_sub(1)?;
                let byte = |offset| reader.unsigned(frame.wrapping_add(offset), 1);
                match layout.entries {
                    Entries::CFrames { next: link, is_entry, .. } if byte(is_entry)? != 0 => {
                        frames.push(frame);
                        next = reader.pointer(start, link);
                        return Some(Call { anchor: start, frames });
                    }
                    Entries::Shims { owner, shim, .. } if byte(owner)? == shim => {
                        next = reader.pointer(frame, layout.previous);
                        return Some(Call { anchor: frame, frames });
                    }
                    _ => frames.push(frame),
                }
                frame = reader.pointer(frame, layout.previous)?;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Modules;
    use crate::unwind::Regions;

    /// The advice for Debian's Python, were its version the given one.
    fn advice_for(minor: u8) -> Vec<String> {
        let modules = Modules::of_program("/usr/bin/python3".as_ref()).unwrap().loaded;
        let (_, version) = exported(&modules, LIBRARY, "Py_Version").unwrap();
        let page = [vec![0; version as usize % 4096], vec![0xf0, 0, minor, 3]].concat();
        let script = Script {
            enables: &|(_, name)| ["line", "gc-start"].contains(&name),
            reads: &|_, _| false,
            jstack: true,
            samples: false,
        };
        advice(&modules, &Reader::new(&Regions(vec![(version & !4095, page)])), &script)
    }

    #[test]
    fn what_a_release_cannot_give_is_said() {
        assert_eq!(advice_for(11), [""; 0]);
        assert!(advice_for(12).concat().starts_with("line will not fire: CPython 3.12"));
        assert!(advice_for(99).concat().starts_with("jstack() shows only the native frames"));
    }
}
