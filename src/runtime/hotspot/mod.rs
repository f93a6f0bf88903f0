//! HotSpot: Java frames from an unmodified JVM, and the flags that its probes need.
//!
//! Offsets come from the tables that the JVM exports, never from a list of releases. A thread may stand at any
//! instruction, so each caller that is worked out is checked to be a place that a call returns to.

mod classes;
mod code_cache;
mod declaration;
mod fields;
mod flags;
mod frozen;
mod heap;
mod interpreter;
mod lines;
mod methods;
pub mod modified_utf8;
mod nmethod;
mod roster;
pub mod stand_ins;
mod tables;
mod tasks;
mod thread_list;
mod threads;
mod zgc;

use std::cell::OnceCell;
use std::rc::Rc;

use super::{GeneratedCode, Parked, Runtime, Stepped, Unloadable};
use crate::arch::hotspot::{caller_of_adapter, caller_of_compiled};
use crate::arch::unwind::{Exits, Way, caller_above, caller_by_frame_pointer, follows_call};
use crate::elf::Module;
use crate::events::Frame;
use crate::unwind::cache::Source;
use crate::unwind::{Cursor, Detail, Evidence, Reader};
pub use classes::{Class, Classes, StringLayout};
use code_cache::{Blob, CodeCache};
pub use declaration::{Method, Obstacle, type_name};
use frozen::Chunks;
use interpreter::TemplateInterpreter;
use lines::Position;
use methods::Methods;
use nmethod::Nmethod;
use tables::{Field, Tables};
use threads::Threads;

/// The module that generated code is shown in.
const MODULE: &str = "[hotspot]";
const INTERPRETER: &str = "Interpreter";
/// Parts of the names of the stubs that pass a call on. Others jump indirectly within themselves, or to a handler.
const DISPATCHERS: [&str; 5] = ["adapters", "vtable", "resolve_", "wrong_method", "ic_miss"];

pub const RUNTIME: Runtime = Runtime {
    environment: flags::environment,
    advice: flags::advice,
    switch: flags::switch,
    is_own: |frame| match frame {
        Frame::Java { class, .. } => class.starts_with("java/lang/RdtraceProbes"),
        _ => super::own_frames::is_in(frame, &[MODULE, "libjvm.so", "libjli.so", "librdtrace-java"]),
    },
    generated_code: Some(Jvm::load),
    threads: Some(roster::JavaThreads::load),
    tasks: Some(tasks::VirtualThreads::load),
    ..Runtime::PLAIN
};

struct Jvm {
    code: CodeCache,
    interpreter: TemplateInterpreter,
    methods: Methods,
    threads: Threads,
    call_stub_return: Field,
    tables: Tables,
    /// These are found when they are first needed, because their classes are loaded with the first virtual thread.
    chunks: OnceCell<Option<Chunks>>,
    /// This walk has passed a virtual thread's call to leave its carrier, which is copying its frames to the heap.
    freezing: bool,
    /// The frame pointer of the latest call stub that this walk has passed.
    entry: Option<u64>,
}

impl GeneratedCode for Jvm {
    fn begin_walk(&mut self) {
        self.methods.begin_walk();
        (self.entry, self.freezing) = (None, false);
    }

    fn show_lines(&mut self) {
        self.methods.shows_lines = true;
    }

    fn contains(&self, address: u64) -> bool {
        self.code.contains(address)
    }

    fn symbol(&mut self, address: u64, detail: Detail, reader: &Reader) -> Option<Frame> {
        let blob = self.code.blob_at(address, reader)?;
        match &blob.nmethod {
            _ if detail == Detail::Module => Some(Frame::Module(MODULE.into())),
            Some(nmethod) => nmethod.frames(None, &mut self.methods, reader)?.first().cloned(),
            None => stub(&blob.name).first().cloned(),
        }
    }

    fn step(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Stepped> {
        let blob = self.code.blob_at(cursor.pc(), reader)?;
        if let Some(nmethod) = &blob.nmethod {
            let stepped = self.step_compiled(&blob, nmethod, cursor, reader)?;
            self.freezing |= matches!(&*stepped.0, [Frame::Java { method, .. }] if &**method == "doYield");
            Some(stepped)
        } else if is_return_barrier(&blob, cursor, reader) {
            None
        } else if blob.name == INTERPRETER {
            self.step_interpreted(cursor, reader)
        } else if self.call_stub_return.get(reader) == Some(cursor.pc()) {
            self.entry = cursor.fp();
            Some((stub("call_stub"), caller_by_frame_pointer(cursor, reader)))
        } else {
            Some((stub(&blob.name), self.leave_stub(&blob, cursor, reader)))
        }
    }

    fn parked(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Vec<Parked>, Cursor)> {
        self.code
            .blob_at(cursor.pc(), reader)
            .filter(|blob| !self.freezing && is_return_barrier(blob, cursor, reader))?;
        let chunks = self.chunks.get_or_init(|| Chunks::new(&self.tables, &self.methods, reader)).as_ref()?;
        let stacks = chunks.stacks(self.threads.owner(cursor.sp(), reader)?, reader)?;
        self.walk_chunks(&stacks, reader).zip(self.threads.continuation_entry(cursor.sp(), reader))
    }

    fn resume(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
        let last = self.threads.last_java_frame(cursor.sp(), self.entry, reader);
        let mounted = self.threads.continuation_entry(cursor.sp(), reader).filter(|entry| entry.pc() != cursor.pc());
        last.into_iter().chain(mounted).filter(|frame| self.contains(frame.pc())).min_by_key(Cursor::sp)
    }

    fn possible_callers(&mut self, cursor: &Cursor, reader: &Reader) -> Vec<Cursor> {
        let Some(blob) = self.code.blob_at(cursor.pc(), reader).filter(|_| !cursor.interrupted) else {
            return Vec::new();
        };
        if let Some(nmethod) = &blob.nmethod {
            let (pc, mut callers) = (cursor.pc(), Vec::new());
            if nmethod.is_wrapper && self.threads.enters_continuation(pc, reader) {
                return callers;
            }
            if nmethod.scope_at(pc).is_none() && nmethod.true_pc_source(pc).is_none() {
                let note = |caller: &Cursor| {
                    callers.push(*caller);
                    false
                };
                follow_compiled(&blob, nmethod, cursor, note, reader);
            }
            callers.extend(caller_above(cursor.sp().wrapping_add(blob.frame_size), reader));
            callers
        } else if blob.name == INTERPRETER {
            self.interpreter
                .step(cursor, reader)
                .and_then(|(method, caller)| method.and(Some(caller)))
                .into_iter()
                .collect()
        } else if self.call_stub_return.get(reader) == Some(cursor.pc()) {
            caller_by_frame_pointer(cursor, reader).into_iter().collect()
        } else {
            stub_callers(&blob, cursor, reader).filter(|_| !deoptimises(&blob)).collect()
        }
    }

    fn identity(&mut self, address: u64, reader: &Reader) -> Option<Evidence> {
        let blob = self.code.blob_at(address, reader)?;
        let is_permanent = blob.name == INTERPRETER || blob.name.starts_with("StubRoutines");
        if is_permanent { Some(Evidence::new()) } else { self.code.evidence(&blob, reader) }
    }

    fn naming_word(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Source, Option<Evidence>)> {
        let blob = self.code.blob_at(cursor.pc(), reader)?;
        if blob.name != INTERPRETER {
            return Some((blob.nmethod.as_ref()?.true_pc_source(cursor.pc())?, self.code.evidence(&blob, reader)));
        }
        let method = self.interpreter.step(cursor, reader).and_then(|(method, _)| method);
        // The address of an instruction tells its method too.
        let slots = self.interpreter.slots;
        let position = slots.instruction_of(cursor, reader).map(Position::Address);
        let source = if self.methods.shows_lines && method.is_some_and(|it| self.methods.holds(it, position, reader)) {
            slots.instruction_source()
        } else {
            slots.method_source()
        };
        Some((source, method.and_then(|method| self.methods.evidence(method, reader))))
    }
}

impl Jvm {
    fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn GeneratedCode>), Unloadable> {
        let jvm = Jvm::describe(Tables::load(modules, reader)?, reader).ok_or(Unloadable::Unknown)?;
        Ok((jvm.tables.library.clone(), Box::new(jvm)))
    }

    fn describe(tables: Tables, reader: &Reader) -> Option<Jvm> {
        Some(Jvm {
            code: CodeCache::new(&tables, reader)?,
            interpreter: TemplateInterpreter::new(&tables)?,
            methods: Methods::new(&tables, reader)?,
            threads: Threads::new(&tables)?,
            call_stub_return: tables.field("StubRoutines::_call_stub_return_address")?,
            tables,
            chunks: OnceCell::new(),
            freezing: false,
            entry: None,
        })
    }

    fn step_interpreted(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Stepped> {
        let Some((method, caller)) = self.interpreter.step(cursor, reader) else {
            return Some((stub(INTERPRETER), None));
        };
        let frames = match method {
            Some(method) => {
                let position = self.interpreter.slots.instruction_of(cursor, reader).map(Position::Address);
                Rc::from([self.methods.frame_at(method, position, reader)?])
            }
            None => stub(INTERPRETER),
        };
        Some((frames, Some(caller).filter(|caller| self.contains(caller.pc()) && self.is_return(caller, reader))))
    }

    fn step_compiled(&mut self, blob: &Blob, nmethod: &Nmethod, cursor: &Cursor, reader: &Reader) -> Option<Stepped> {
        let mut sp = cursor.sp();
        let pc = nmethod.true_pc(cursor.pc(), sp, reader).filter(|pc| blob.range.contains(pc))?;
        let is_entry = nmethod.is_wrapper && self.threads.enters_continuation(pc, reader);
        if is_entry {
            // A thawed frame may have had its arguments copied in between.
            sp = self.threads.continuation_entry(sp, reader).map_or(sp, |entry| entry.sp());
        }
        let end = sp.wrapping_add(blob.frame_size);
        let safepoint = nmethod.scope_at(pc).filter(|_| !cursor.interrupted || pc != cursor.pc());
        if safepoint.is_some() || is_entry {
            let caller = caller_above(end, reader).filter(|caller| self.is_return(caller, reader));
            return Some((nmethod.frames(safepoint, &mut self.methods, reader)?, caller));
        }

        let in_body = (nmethod.body..nmethod.stubs).contains(&pc);
        let in_handler = !nmethod.is_wrapper && pc >= nmethod.exception_handler;
        let mut is_sound =
            |caller: &Cursor| caller.sp() > sp && self.contains(caller.pc()) && self.is_return(caller, reader);
        let followed = (!in_handler).then(|| follow_compiled(blob, nmethod, cursor, &mut is_sound, reader));
        let whole = || caller_above(end, reader).filter(|caller| in_body && blob.frame_size > 0 && is_sound(caller));
        let caller = followed.flatten().or_else(whole);
        if !nmethod.is_wrapper && !in_handler && pc >= nmethod.stubs {
            // The method has made a call, which passes through here on its way to the interpreter.
            return Some((stub("static_call_stub"), caller));
        }
        // In a prologue or an epilogue, nothing inlined is running.
        let has_frame = in_body && caller.is_none_or(|caller| caller.sp() >= end);
        let scope = has_frame.then(|| nmethod.scope_near(pc, cursor.inside(), reader)).flatten();
        Some((nmethod.frames(scope, &mut self.methods, reader)?, caller))
    }

    fn leave_stub(&mut self, blob: &Blob, cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
        let caller = stub_callers(blob, cursor, reader)
            .find(|caller| caller.sp() >= cursor.sp() && self.is_return(caller, reader))?;
        (!deoptimises(blob) || self.code.blob_at(caller.pc(), reader)?.nmethod.is_some()).then_some(caller)
    }

    /// Whether a call can return to where `caller` stands.
    fn is_return(&mut self, caller: &Cursor, reader: &Reader) -> bool {
        let pc = caller.pc();
        let is_recorded = |blob: Rc<Blob>| match &blob.nmethod {
            Some(nmethod) => nmethod.scope_at(pc).is_some() || nmethod.deopt_handlers.contains(&pc),
            None => blob.name == INTERPRETER || is_return_barrier(&blob, caller, reader),
        };
        self.contains(pc) && self.code.blob_at(pc, reader).is_some_and(is_recorded) || follows_call(reader, pc)
    }
}

/// The first caller that the instructions of a compiled method lead to, and that `accept` takes.
fn follow_compiled(
    blob: &Blob,
    nmethod: &Nmethod,
    cursor: &Cursor,
    mut accept: impl FnMut(&Cursor) -> bool,
    reader: &Reader,
) -> Option<Cursor> {
    let accept = |(way, caller): &(Way, Cursor)| (*way != Way::IndirectJump || nmethod.is_wrapper) && accept(caller);
    caller_of_compiled(cursor, blob.range.clone(), blob.frame_size, |pc| nmethod.scope_at(pc).is_some(), accept, reader)
}

/// The callers that a stub may have, the likeliest first.
fn stub_callers<'a>(blob: &Blob, cursor: &Cursor, reader: &'a Reader) -> impl Iterator<Item = Cursor> + use<'a> {
    let is_adapter = blob.name.contains("adapters");
    let dispatches = DISPATCHERS.iter().any(|part| blob.name.contains(part));
    let exits = Exits::new(reader, cursor, blob.range.clone())
        .filter(move |(way, _)| *way != Way::IndirectJump || dispatches)
        .map(
            move |(way, caller)| {
                if is_adapter && way == Way::IndirectJump { caller_of_adapter(caller) } else { caller }
            },
        );
    let has_frame = blob.frame_size > 0 && !cursor.interrupted;
    has_frame
        .then(|| caller_above(cursor.sp().wrapping_add(blob.frame_size), reader))
        .flatten()
        .into_iter()
        .chain(exits)
}

/// Whether the stub replaces a compiled frame by interpreted ones, which hold nothing until the work is done.
fn deoptimises(blob: &Blob) -> bool {
    ["DeoptimizationBlob", "UncommonTrapBlob"].contains(&blob.name.as_str())
}

/// Whether `cursor` is what a virtual thread's outermost frame on the stack returns to, to fetch more from the heap.
fn is_return_barrier(blob: &Blob, cursor: &Cursor, reader: &Reader) -> bool {
    !cursor.interrupted && blob.name.starts_with("StubRoutines (continuation") && !follows_call(reader, cursor.pc())
}

fn stub(name: &str) -> Rc<[Frame]> {
    Rc::from([Frame::Native { module: MODULE.into(), function: name.into(), offset: 0 }])
}
