//! HotSpot: Java frames from an unmodified JVM, and the flags that its probes need.
//!
//! Offsets come from the tables that the JVM exports, never from a list of releases. A thread may stand at any
//! instruction, so each caller that is worked out is checked to be a place that a call returns to.

mod code_cache;
mod flags;
mod frozen;
mod interpreter;
mod methods;
mod nmethod;
mod tables;
mod threads;

use std::cell::OnceCell;
use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic};

use crate::elf::Module;
use crate::events::Frame;
use crate::unwind::cursor::{R13, RSP};
use crate::unwind::emulate::Way;
use crate::unwind::{Cursor, Detail, Exits, Reader, follows_call};
use code_cache::{Blob, CodeCache};
pub use flags::{advice, environment};
use frozen::Chunks;
use interpreter::Interpreter;
use methods::Methods;
use nmethod::Nmethod;
use tables::{Field, Tables};
use threads::Threads;

/// The module that generated code is shown in.
const MODULE: &str = "[hotspot]";
const INTERPRETER: &str = "Interpreter";
/// Parts of the names of the stubs that pass a call on. Others jump indirectly within themselves, or to a handler.
const DISPATCHERS: [&str; 5] = ["adapters", "vtable", "resolve_", "wrong_method", "ic_miss"];

/// Why a process has no JVM to read.
pub enum Unloadable {
    Absent,
    /// There may be one, but it is too early to read it.
    Starting,
    /// Its tables lack something.
    Unknown,
}

pub struct Jvm {
    code: CodeCache,
    interpreter: Interpreter,
    methods: Methods,
    threads: Threads,
    call_stub_return: Field,
    tables: Tables,
    /// Found when first needed, as the classes are loaded with the first virtual thread.
    chunks: OnceCell<Option<Chunks>>,
    /// This walk has passed a virtual thread's call to leave its carrier, which is copying its frames to the heap.
    freezing: bool,
    /// The frame pointer of the latest call stub that this walk has passed.
    entry: Option<u64>,
}

/// The names for one frame, innermost first, and its caller if that could be found.
type Stepped = (Rc<[Frame]>, Option<Cursor>);

/// The address and the names of a frame in the heap.
type Frozen = (u64, Rc<[Frame]>);

impl Jvm {
    pub fn load(modules: &[Module], reader: &Reader) -> Result<Jvm, Unloadable> {
        Jvm::describe(Tables::load(modules, reader)?, reader).ok_or(Unloadable::Unknown)
    }

    fn describe(tables: Tables, reader: &Reader) -> Option<Jvm> {
        Some(Jvm {
            code: CodeCache::new(&tables, reader)?,
            interpreter: Interpreter::new(&tables)?,
            methods: Methods::new(&tables, reader)?,
            threads: Threads::new(&tables)?,
            call_stub_return: tables.field("StubRoutines::_call_stub_return_address")?,
            tables,
            chunks: OnceCell::new(),
            freezing: false,
            entry: None,
        })
    }

    pub fn begin_walk(&mut self) {
        self.methods.begin_walk();
        (self.entry, self.freezing) = (None, false);
    }

    /// Whether `address` is in the JVM's generated code.
    pub fn generated(&self, address: u64) -> bool {
        self.code.contains(address)
    }

    /// The compiled method or the stub at `address`.
    pub fn symbol(&mut self, address: u64, detail: Detail, reader: &Reader) -> Option<Frame> {
        let blob = self.code.blob_at(address, reader)?;
        match &blob.nmethod {
            _ if detail == Detail::Module => Some(Frame::Module(MODULE.into())),
            Some(nmethod) => nmethod.frames(None, &mut self.methods, reader)?.first().cloned(),
            None => stub(&blob.name).first().cloned(),
        }
    }

    /// Names and leaves a frame of generated code.
    pub fn step(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Stepped> {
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
            Some((stub("call_stub"), cursor.by_frame_pointer(reader)))
        } else {
            Some((stub(&blob.name), self.leave_stub(&blob, cursor, reader)))
        }
    }

    /// If `cursor` stands in for the frames that a virtual thread has left in the heap: those, and its carrier's.
    pub fn thaw(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Vec<Frozen>, Cursor)> {
        self.code
            .blob_at(cursor.pc(), reader)
            .filter(|blob| !self.freezing && is_return_barrier(blob, cursor, reader))?;
        let chunks = self.chunks.get_or_init(|| Chunks::new(&self.tables, &self.methods, reader)).as_ref()?;
        let stacks = chunks.stacks(self.threads.owner(cursor.sp(), reader)?, reader)?;
        self.walk_chunks(&stacks, reader).zip(self.threads.continuation_entry(cursor.sp(), reader))
    }

    /// The nearest frame above `cursor` that the thread has a record of.
    pub fn resume(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
        let last = self.threads.last_java_frame(cursor.sp(), self.entry, reader);
        let mounted = self.threads.continuation_entry(cursor.sp(), reader).filter(|entry| entry.pc() != cursor.pc());
        last.into_iter().chain(mounted).filter(|frame| self.generated(frame.pc())).min_by_key(Cursor::sp)
    }

    fn step_interpreted(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Stepped> {
        let Some((method, caller)) = self.interpreter.step(cursor, reader) else {
            return Some((stub(INTERPRETER), None));
        };
        let frames = match method {
            Some(method) => Rc::from([self.methods.frame(method, reader)?]),
            None => stub(INTERPRETER),
        };
        Some((frames, Some(caller).filter(|caller| self.generated(caller.pc()) && self.is_return(caller, reader))))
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
            let caller = Cursor::above(reader, end).filter(|caller| self.is_return(caller, reader));
            return Some((nmethod.frames(safepoint, &mut self.methods, reader)?, caller));
        }

        let frame_size = |instruction: &Instruction| {
            let recorded_at = match instruction.mnemonic() {
                Mnemonic::Call => instruction.next_ip(),
                // The poll in a loop.
                Mnemonic::Test if instruction.memory_size().size() == 4 => instruction.ip(),
                _ => return None,
            };
            nmethod.scope_at(recorded_at).map(|_| blob.frame_size)
        };
        let in_body = (nmethod.body..nmethod.stubs).contains(&pc);
        let in_handler = !nmethod.is_wrapper && pc >= nmethod.exception_handler;
        let exits = Exits::new(reader, cursor, blob.range.clone(), &frame_size)
            .filter(|(way, _)| *way != Way::IndirectJump || nmethod.is_wrapper)
            .map(|(_, caller)| caller);
        let whole = Cursor::above(reader, end).filter(|_| in_body && blob.frame_size > 0);
        let caller = exits
            .take_while(|_| !in_handler)
            .chain(whole)
            .find(|caller| caller.sp() > sp && self.generated(caller.pc()) && self.is_return(caller, reader));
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
        let is_adapter = blob.name.contains("adapters");
        let dispatches = DISPATCHERS.iter().any(|part| blob.name.contains(part));
        let exits = Exits::new(reader, cursor, blob.range.clone(), &|_| None);
        let exits = exits.filter(|(way, _)| *way != Way::IndirectJump || dispatches).map(|(way, mut caller)| {
            // On the way into the interpreter, the stack has grown by the arguments.
            if is_adapter && way == Way::IndirectJump {
                caller.registers[RSP] = caller.registers[R13].max(caller.registers[RSP]);
            }
            caller
        });
        let has_frame = blob.frame_size > 0 && !cursor.interrupted;
        let whole = has_frame.then(|| Cursor::above(reader, cursor.sp().wrapping_add(blob.frame_size))).flatten();
        let mut candidates = whole.into_iter().chain(exits);
        let caller = candidates.find(|caller| caller.sp() >= cursor.sp() && self.is_return(caller, reader))?;
        // These replace a compiled frame by interpreted ones, which are hollow until the work is done.
        let deoptimises = ["DeoptimizationBlob", "UncommonTrapBlob"].contains(&blob.name.as_str());
        (!deoptimises || self.code.blob_at(caller.pc(), reader)?.nmethod.is_some()).then_some(caller)
    }

    /// Whether a call can return to where `caller` stands.
    fn is_return(&mut self, caller: &Cursor, reader: &Reader) -> bool {
        let pc = caller.pc();
        let is_recorded = |blob: Rc<Blob>| match &blob.nmethod {
            Some(nmethod) => nmethod.scope_at(pc).is_some() || nmethod.deopt_handlers.contains(&pc),
            None => blob.name == INTERPRETER || is_return_barrier(&blob, caller, reader),
        };
        self.generated(pc) && self.code.blob_at(pc, reader).is_some_and(is_recorded) || follows_call(reader, pc)
    }
}

/// Whether `cursor` is what a virtual thread's outermost frame on the stack returns to, to fetch more from the heap.
fn is_return_barrier(blob: &Blob, cursor: &Cursor, reader: &Reader) -> bool {
    !cursor.interrupted && blob.name.starts_with("StubRoutines (continuation") && !follows_call(reader, cursor.pc())
}

fn stub(name: &str) -> Rc<[Frame]> {
    Rc::from([Frame::Native { module: MODULE.into(), function: name.into(), offset: 0 }])
}
