//! The stacks and symbols of one process, as the helper finds them: with every register, and whatever it takes.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::code_map::CodeMap;
use super::learner::{Anchor, Learner, Lesson, Sources};
use super::lines::Lines;
use super::stepper::{Code, Stepper};
use super::{Interned, Interner, SharedCache, Thread};
use crate::elf::{Files, Module};
use crate::events::Frame;
use crate::runtime::{Call, Detected, Interpreter, without_own_frames};
use crate::unwind::cache::{MAX_DEPTH, MAX_SWITCHES, Question};
use crate::unwind::{Cursor, Detail, Memory, Reader, Step};

/// Walks the threads of one process until it calls `exec`. It reads nothing until it is first asked.
pub struct Walker {
    stepper: Stepper,
    interpreters: Detected<dyn Interpreter>,
    /// This is present while the process has a cache.
    learner: Option<Learner>,
    lines: Lines,
}

/// The modules that a process had when it went.
pub struct Remains(CodeMap);

impl Remains {
    /// The name that an address had.
    pub fn symbol(&mut self, address: u64, detail: Detail) -> Frame {
        self.0.name(address, address, detail, &Reader::new(&Nothing))
    }
}

/// The memory of a process that has gone.
struct Nothing;

impl Memory for Nothing {
    fn read(&self, _: u64, _: &mut [u8]) -> usize {
        0
    }
}

/// A frame as the machine has it.
struct Physical {
    pc: u64,
    /// The part of the stack that is this frame's, where that is known.
    extent: Range<u64>,
    code: Code,
}

impl Walker {
    pub fn new(pid: i32, files: Rc<RefCell<Files>>) -> Walker {
        let interpreters = Detected::new(|runtime| runtime.interpreter);
        Walker { stepper: Stepper::new(CodeMap::new(pid, files)), interpreters, learner: None, lines: Lines::default() }
    }

    /// Gives the process a new, empty cache, or takes its cache away.
    pub fn use_cache(&mut self, cache: Option<SharedCache>) {
        self.learner = cache.map(Learner::new);
    }

    /// Notes the modules as they are now. This must come before any thread runs new code where a module was.
    pub fn modules_changed(&mut self, modules: impl Iterator<Item = Module>, memory: &dyn Memory) {
        self.stepper.begin_walk(None);
        self.stepper.map.adopt(modules, &Reader::new(memory));
        self.learner.iter_mut().for_each(|learner| learner.note_modules(&self.stepper.map.shared));
    }

    /// Takes the libraries of rdtrace's own that the process has.
    pub fn set_libraries(&mut self, libraries: impl Iterator<Item = Module>) {
        self.stepper.map.libraries = libraries.collect();
    }

    /// Answers `question` about `thread`. If the agent has asked it, the agent will next time find the answer by itself.
    pub fn answer(
        &mut self,
        question: Question,
        thread: &Thread,
        from_agent: bool,
        interner: &mut Interner,
    ) -> Interned {
        let (reader, mut anchors) = (thread.reader(), Vec::new());
        self.stepper.begin_walk(Some(thread.tid));
        if matches!(question, Question::Stack { lines: true, .. })
            && !std::mem::replace(&mut self.stepper.shows_lines, true)
        {
            // What has been learnt does not tell one line of a generated function from another.
            self.learner.iter_mut().for_each(Learner::forget);
        }
        let known = |number: usize| Some(thread.registers[number]).filter(|_| thread.known >> number & 1 != 0);
        let start = Cursor { registers: std::array::from_fn(known), interrupted: true };
        let stack = match question {
            Question::Stack { limit, .. } => self.walk(start, limit, &reader),
            Question::Caller => self.walk(start, 2, &reader),
            Question::Depth => self.walk(start, MAX_DEPTH, &reader),
            Question::Symbol { .. } => Vec::new(),
        };
        let frames = match question {
            Question::Caller | Question::Depth => Vec::new(),
            Question::Symbol { address, detail } => vec![self.stepper.symbol(address, detail, &reader)],
            Question::Stack { mixed, limit, .. } => {
                let names = stack.iter().map(|frame| self.stepper.name(frame.pc, &frame.code, &reader)).collect();
                if mixed { self.mix(thread.tid, &stack, names, limit as usize, &mut anchors, &reader) } else { names }
            }
        };
        let answer = match question {
            Question::Caller => Interned { id: stack.get(1).map_or(0, |frame| frame.pc), new: None },
            Question::Depth => Interned { id: stack.len() as u64, new: None },
            Question::Stack { shown, lines, .. } if shown.is_some() || self.stepper.shows_lines => {
                let mut frames = if shown.is_some() { without_own_frames(&frames) } else { frames.clone() };
                frames.truncate(shown.unwrap_or(u32::MAX) as usize);
                interner.intern(&if lines {
                    self.with_lines(frames, &stack, &reader)
                } else {
                    frames.into_iter().map(Frame::without_java_line).collect()
                })
            }
            _ => interner.intern(&frames),
        };
        if let Some(learner) = self.learner.as_mut().filter(|_| from_agent) {
            let lost_at = stack
                .last_chunk()
                .and_then(|[last, mark]| matches!(mark.code, Code::Unwalkable).then_some(last.extent.start));
            let lesson = Lesson {
                question,
                start: (&start).into(),
                answer: answer.id,
                frames: &frames,
                anchors: &anchors,
                lost_at,
            };
            let sources = Sources { stepper: &mut self.stepper, interpreters: &mut self.interpreters, reader: &reader };
            let outcome = learner.learn(&lesson, sources);
            log::debug!("thread {} asked the helper for {question:x?}; learning it gave {outcome:x?}", thread.tid);
        }
        answer
    }

    /// Puts those of the source in place of the native ones among `frames`, which come from `stack` and are in its order.
    fn with_lines(&mut self, frames: Vec<Frame>, mut stack: &[Physical], reader: &Reader) -> Vec<Frame> {
        let mut located = Vec::with_capacity(frames.len());
        for frame in frames {
            let is_it = |it: &Physical| self.stepper.name(it.pc, &it.code, reader) == frame;
            let index = matches!(frame, Frame::Native { .. }).then(|| stack.iter().position(is_it)).flatten();
            match index.and_then(|index| stack.split_off(..=index)?.last()) {
                Some(&Physical { code: Code::Native(inside), .. }) => {
                    located.extend(self.lines.expand(&frame, inside, &self.stepper.map.shared));
                }
                _ => located.push(frame),
            }
        }
        located
    }

    /// Whether a walk has found an interpreter in the process.
    pub fn has_interpreter(&mut self) -> bool {
        self.interpreters.found().next().is_some()
    }

    /// Looks at the modules through thread `tid`, so that [`Walker::symbol`] still answers when the process has gone.
    pub fn take_last_look(&mut self, tid: i32, memory: &dyn Memory) {
        self.stepper.begin_walk(Some(tid));
        self.stepper.map.take_last_look(&Reader::new(memory));
    }

    /// Gives up all but the modules.
    pub fn retire(mut self) -> Remains {
        self.stepper.map.make_final();
        Remains(self.stepper.map)
    }

    /// The name of an address.
    pub fn symbol(&mut self, memory: &dyn Memory, address: u64, detail: Detail) -> Frame {
        self.stepper.begin_walk(None);
        self.stepper.symbol(address, detail, &Reader::new(memory))
    }

    fn walk(&mut self, mut cursor: Cursor, limit: u32, reader: &Reader) -> Vec<Physical> {
        let limit = limit.min(MAX_DEPTH) as usize;
        let (mut stack, mut switches) = (Vec::with_capacity(limit.min(32)), 0);
        while stack.len() < limit {
            let generator = self.stepper.generator_at(cursor.pc(), reader);
            if let Some((parked, carrier)) = generator.and_then(|code| code.parked(&cursor, reader)) {
                let physical = |(pc, methods)| Physical { pc, extent: 0..0, code: Code::Generated(methods) };
                stack.extend(parked.into_iter().map(physical));
                cursor = carrier;
            }
            let (code, mut step) = self.stepper.step(&cursor, reader);
            if step == Step::Lost {
                step = self.stepper.resume(&cursor, reader).map_or(Step::Lost, Step::Gap);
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

    /// Puts a runtime's inlined and interpreted functions among the `names` of the frames in `stack`.
    fn mix(
        &mut self,
        tid: i32,
        stack: &[Physical],
        names: Vec<Frame>,
        limit: usize,
        anchors: &mut Vec<Anchor>,
        reader: &Reader,
    ) -> Vec<Frame> {
        let extents: Vec<Range<u64>> = stack.iter().map(|frame| frame.extent.clone()).collect();
        self.interpreters.refresh(&self.stepper.map.shared, reader);
        let mut calls = Vec::new();
        for (index, interpreter) in self.interpreters.found().enumerate() {
            let found = interpreter.calls(tid, &names, &extents, limit, reader);
            anchors.extend(found.iter().map(|&Call { anchor, state, .. }| Anchor {
                address: anchor,
                state,
                interpreter: index,
            }));
            calls.extend(found);
        }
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
        frames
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
            let thread = Thread { tid: std::process::id() as i32, registers, known: u32::MAX, memory: &memory };
            let depth = walker.answer(Question::Depth, &thread, false, &mut interner).id as usize;
            assert!(
                walker
                    .answer(Question::stack(true, 1000), &thread, false, &mut interner)
                    .new
                    .is_none_or(|frames| frames.len() == depth)
            );
            deepest = deepest.max(depth);
        }
        assert!((4..600).contains(&deepest), "{deepest}");
    }
}
