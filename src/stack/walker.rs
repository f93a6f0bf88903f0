//! The stacks and symbols of one process: each frame is left by the best means that its code offers.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::code_map::{CodeMap, Rule};
use super::{Interned, Interner, Thread};
use crate::arch::unwind::{Exits, caller_at_entry, caller_by_frame_pointer, follows_call, interrupted_by_signal};
use crate::elf::{Files, Module};
use crate::events::Frame;
use crate::runtime::{Detected, GeneratedCode, Interpreter};
use crate::unwind::{Cursor, Detail, Memory, Reader, Step};

/// No stack is followed further than this.
const MAX_DEPTH: usize = 1 << 20;
/// A sound stack changes to another region only for a signal, a coroutine or a runtime's own stack.
const MAX_SWITCHES: u32 = 64;

/// Walks the threads of one process until it calls `exec`. It reads nothing until it is first asked.
pub struct Walker {
    map: CodeMap,
    generators: Detected<dyn GeneratedCode>,
    interpreters: Detected<dyn Interpreter>,
}

/// A frame as the machine has it.
struct Physical {
    pc: u64,
    /// The part of the stack that is this frame's, where that is known.
    extent: Range<u64>,
    code: Code,
}

enum Code {
    /// The frame is named after the function that holds this address.
    Native(u64),
    /// A runtime generated the code from these functions, of which each is inlined in the next.
    Generated(Rc<[Frame]>),
    Unwalkable,
}

impl Walker {
    pub fn new(pid: i32, files: Rc<RefCell<Files>>) -> Walker {
        Walker {
            map: CodeMap::new(pid, files),
            generators: Detected::new(|runtime| runtime.generated_code),
            interpreters: Detected::new(|runtime| runtime.interpreter),
        }
    }

    /// Notes the modules as they are now, so that [`Walker::symbol`] still answers when the process has gone.
    pub fn modules_changed(&mut self, modules: impl Iterator<Item = Module>, memory: &dyn Memory) {
        self.map.begin_walk(None);
        self.map.adopt(modules, &Reader::new(memory));
    }

    /// `ustack(limit)`: one frame for each that the machine has.
    pub fn native(&mut self, thread: &Thread, limit: usize, interner: &mut Interner) -> Interned {
        let reader = thread.reader();
        let stack = self.walk(thread, limit, &reader);
        interner.intern(stack.iter().map(|frame| self.name(frame, &reader)).collect())
    }

    /// `jstack(limit)`: native frames, with a runtime's inlined and interpreted functions among them.
    pub fn mixed(&mut self, thread: &Thread, limit: usize, interner: &mut Interner) -> Interned {
        let reader = thread.reader();
        let stack = self.walk(thread, limit, &reader);
        let names: Vec<Frame> = stack.iter().map(|frame| self.name(frame, &reader)).collect();
        let extents: Vec<Range<u64>> = stack.iter().map(|frame| frame.extent.clone()).collect();
        self.interpreters.refresh(&self.map.shared, &reader);
        let calls_of = |interpreter: &mut (dyn Interpreter + 'static)| {
            interpreter.calls(thread.tid, &names, &extents, limit, &reader)
        };
        let mut calls: Vec<_> = self.interpreters.found().flat_map(calls_of).collect();
        let mut frames = Vec::with_capacity(names.len());
        for (frame, name) in stack.iter().zip(names) {
            let before = frames.len();
            frames
                .extend(calls.extract_if(.., |call| frame.extent.contains(&call.anchor)).flat_map(|call| call.frames));
            match &frame.code {
                _ if frames.len() > before => {}
                Code::Generated(methods) => frames.extend_from_slice(methods),
                _ => frames.push(name),
            }
        }
        if frames.last() == Some(&Frame::Unwalkable) {
            frames.extend(calls.into_iter().flat_map(|call| call.frames));
        }
        frames.truncate(limit);
        interner.intern(frames)
    }

    /// The name of an address.
    pub fn symbol(&mut self, memory: &dyn Memory, address: u64, detail: Detail) -> Frame {
        let reader = Reader::new(memory);
        self.begin_walk(None);
        let generated = self.generator_at(address, &reader).and_then(|code| code.symbol(address, detail, &reader));
        generated.unwrap_or_else(|| self.map.name(address, address, detail, &reader))
    }

    /// `ucaller`: where the running function returns to, or 0 if that cannot be found.
    pub fn caller(&mut self, thread: &Thread) -> u64 {
        self.walk(thread, 2, &thread.reader()).get(1).map_or(0, |frame| frame.pc)
    }

    /// `ustackdepth`: how many frames `ustack()` would show without a limit.
    pub fn depth(&mut self, thread: &Thread) -> u64 {
        self.walk(thread, MAX_DEPTH, &thread.reader()).len() as u64
    }

    fn begin_walk(&mut self, tid: Option<i32>) {
        self.map.begin_walk(tid);
        self.generators.found().for_each(GeneratedCode::begin_walk);
    }

    fn walk(&mut self, thread: &Thread, limit: usize, reader: &Reader) -> Vec<Physical> {
        self.begin_walk(Some(thread.tid));
        let limit = limit.min(MAX_DEPTH);
        let mut cursor = Cursor { registers: thread.registers.map(Some), interrupted: true };
        let (mut stack, mut switches) = (Vec::with_capacity(limit.min(32)), 0);
        while stack.len() < limit {
            let generator = self.known_generator_at(cursor.pc());
            if let Some((parked, carrier)) = generator.and_then(|code| code.parked(&cursor, reader)) {
                let physical = |(pc, methods)| Physical { pc, extent: 0..0, code: Code::Generated(methods) };
                stack.extend(parked.into_iter().map(physical));
                cursor = carrier;
            }
            let (code, mut step) = self.step(&cursor, reader);
            if step == Step::Lost {
                self.generators.refresh(&self.map.shared, reader);
                step =
                    self.generators.found().find_map(|code| code.resume(&cursor, reader)).map_or(Step::Lost, Step::Gap);
            }
            if let Step::Caller(next) | Step::Gap(next) = &step {
                switches += u32::from(next.sp() <= cursor.sp());
                if switches > MAX_SWITCHES {
                    step = Step::Lost;
                }
            }
            let end = match &step {
                Step::Caller(caller) if !caller.interrupted => caller.sp(),
                _ => cursor.sp(),
            };
            stack.push(Physical { pc: cursor.pc(), extent: cursor.sp()..end, code });
            if matches!(step, Step::Gap(_) | Step::Lost) {
                stack.push(Physical { pc: 0, extent: 0..0, code: Code::Unwalkable });
            }
            let (Step::Caller(next) | Step::Gap(next)) = step else { break };
            cursor = next;
        }
        // A frame that could not even be named needs no second mark.
        stack.dedup_by(|next, previous| matches!((&next.code, &previous.code), (Code::Unwalkable, Code::Unwalkable)));
        stack.truncate(limit);
        stack
    }

    fn step(&mut self, cursor: &Cursor, reader: &Reader) -> (Code, Step) {
        if let Some(code) = self.generator_at(cursor.pc(), reader) {
            return match code.step(cursor, reader) {
                Some((frames, caller)) => (Code::Generated(frames), caller.into()),
                None => (Code::Unwalkable, Step::Lost),
            };
        }
        let (inside, step) = match self.map.rule(cursor, reader) {
            // A signal handler returns to the first instruction of the code that ends it.
            Some(Rule::Cfi(rule)) if rule.signal => (cursor.pc(), rule.step(cursor, reader)),
            Some(Rule::Cfi(rule)) => (cursor.inside(), rule.step(cursor, reader)),
            Some(Rule::Go(rule)) => (cursor.inside(), rule.step(cursor, reader)),
            None => {
                reader.use_files(&self.map.shared);
                match interrupted_by_signal(cursor, reader) {
                    Some(interrupted) => (cursor.pc(), Step::Caller(interrupted)),
                    None => (cursor.inside(), self.step_without_tables(cursor, reader)),
                }
            }
        };
        match step {
            Step::Caller(caller) if !caller.interrupted && !self.is_code(caller.pc(), reader) => {
                (Code::Native(inside), Step::Lost)
            }
            step => (Code::Native(inside), step),
        }
    }

    fn step_without_tables(&mut self, cursor: &Cursor, reader: &Reader) -> Step {
        let exits = Exits::new(reader, cursor, 0..u64::MAX).map(|(_, caller)| caller);
        // This is how a handler of SIGSEGV sees a call through a bad pointer.
        let stray = (cursor.interrupted && !self.is_code(cursor.pc(), reader)).then(|| caller_at_entry(cursor, reader));
        let by_frame_pointer = std::iter::once_with(|| caller_by_frame_pointer(cursor, reader)).flatten();
        let mut candidates = stray.flatten().into_iter().chain(exits).chain(by_frame_pointer);
        let is_sound = |caller: &Cursor| {
            let returns = follows_call(reader, caller.pc()) || interrupted_by_signal(caller, reader).is_some();
            caller.sp() > cursor.sp() && returns && self.is_code(caller.pc(), reader)
        };
        match candidates.find(is_sound) {
            Some(caller) => Step::Caller(caller),
            // The ABI marks the outermost frame with a frame pointer of zero.
            None if cursor.fp() == Some(0) && self.map.is_in_module(cursor.pc(), reader) => Step::End,
            None => Step::Lost,
        }
    }

    fn is_code(&mut self, address: u64, reader: &Reader) -> bool {
        self.known_generator_at(address).is_some() || self.map.is_code(address, reader)
    }

    fn name(&mut self, frame: &Physical, reader: &Reader) -> Frame {
        match &frame.code {
            Code::Native(inside) => self.map.name(frame.pc, *inside, Detail::Address, reader),
            Code::Generated(methods) => methods.last().cloned().unwrap_or(Frame::Unwalkable),
            Code::Unwalkable => Frame::Unwalkable,
        }
    }

    /// The runtime that generated the code at `address`, among those that have already been found.
    fn known_generator_at(&mut self, address: u64) -> Option<&mut (dyn GeneratedCode + 'static)> {
        self.generators.found().find(|code| code.contains(address))
    }

    /// The runtime that generated the code at `address`. Runtimes are looked for only when no module holds it.
    fn generator_at(&mut self, address: u64, reader: &Reader) -> Option<&mut (dyn GeneratedCode + 'static)> {
        if self.known_generator_at(address).is_none() && !self.map.is_in_module(address, reader) {
            self.generators.refresh(&self.map.shared, reader);
        }
        self.known_generator_at(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::abi::{FP, PC, SP};
    use crate::unwind::Regions;

    #[test]
    fn a_stack_of_garbage_ends() {
        const STACK: u64 = 0x10_0000;
        let mut walker = Walker::new(std::process::id() as i32, Rc::default());
        let (mut interner, mut random) = (Interner::default(), fastrand::Rng::with_seed(1));
        let code = libc::getpid as *const () as u64;
        let mut deepest = 0;
        for _ in 0..300 {
            let mut word = || match random.u8(..8) {
                0 => u64::MAX - random.u64(..16),
                1 => STACK + random.u64(..512) * 8,
                _ => code - random.u64(..1 << 19),
            };
            let mut registers = std::array::from_fn(|_| word());
            let memory = Regions(vec![(STACK, (0..512).flat_map(|_| word().to_le_bytes()).collect())]);
            (registers[SP], registers[FP], registers[PC]) = (STACK, STACK + 64, code);
            let thread = Thread { tid: std::process::id() as i32, registers, memory: &memory };
            let depth = walker.depth(&thread) as usize;
            assert!(walker.mixed(&thread, 1000, &mut interner).new.is_none_or(|frames| frames.len() == depth));
            deepest = deepest.max(depth);
        }
        assert!((4..600).contains(&deepest), "{deepest}");
    }
}
