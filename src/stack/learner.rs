//! Filling a process's cache, so that its threads can answer by themselves what the helper has just answered for them.
//!
//! The helper runs the target's own walk, and adds whatever that misses until it gets through. A stack is given its id
//! in the cache only if that walk then finds the same frames as the helper's thorough one did.

use std::rc::Rc;
use std::sync::atomic::AtomicU32;

use hashbrown::HashSet;

use super::cache_writer::{CacheWriter, Entry, SharedCache};
use super::stepper::{Code, Stepper};
use crate::elf::Module;
use crate::events::Frame;
use crate::runtime::{Detected, Interpreter};
use crate::unwind::cache::{Key, Miss, Position, Question, Trail, flags};
use crate::unwind::{Cursor, Detail, Reader, Step, infer};

/// How many entries one question may add. A stack that needs more gets them when it is next asked for.
const MAX_LESSONS: usize = 512;

pub struct Learner {
    writer: CacheWriter,
    trail: Box<Trail>,
    /// The modules that the cache may have entries for.
    modules: Rc<[Module]>,
    /// Places that have no simple rule, so that none is looked for again.
    ruleless: HashSet<Key>,
}

/// The helper's own answer to a question, and how it got there.
pub struct Lesson<'a> {
    pub question: Question,
    pub start: Position,
    pub answer: u64,
    /// The frames, if the answer is the id of a stack.
    pub frames: &'a [Frame],
    pub anchors: &'a [Anchor],
    /// The stack pointer of the last frame, if its caller could not be found.
    pub lost_at: Option<u64>,
}

/// One call of an interpreter that the thread is in.
pub struct Anchor {
    pub address: u64,
    /// The address of the interpreter's state for the thread.
    pub state: u64,
    /// Which of the process's interpreters it is.
    pub interpreter: usize,
}

/// What the helper knows of the process.
pub struct Sources<'a> {
    pub stepper: &'a mut Stepper,
    pub interpreters: &'a mut Detected<dyn Interpreter>,
    pub reader: &'a Reader<'a>,
}

impl Learner {
    pub fn new(cache: SharedCache) -> Learner {
        let trail = Box::new([const { AtomicU32::new(0) }; _]);
        Learner { writer: CacheWriter::new(cache), trail, modules: Rc::default(), ruleless: HashSet::new() }
    }

    /// Forgets everything if a module has been unloaded.
    pub fn note_modules(&mut self, modules: &Rc<[Module]>) {
        let old = std::mem::replace(&mut self.modules, modules.clone());
        if !Rc::ptr_eq(&old, modules) && !old.iter().all(|old| modules.iter().any(|module| module.same(old))) {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.writer.clear();
        self.ruleless.clear();
    }

    /// Adds what the target needs to give the lesson's answer. Fails with what it would still miss.
    pub fn learn(&mut self, lesson: &Lesson, mut sources: Sources) -> Result<(), Miss> {
        for _ in 0..MAX_LESSONS {
            self.note_modules(&sources.stepper.map.shared);
            self.writer.make_room();
            let miss = match self.writer.cache().answer(lesson.question, lesson.start, sources.reader, &self.trail) {
                Ok(answer) if answer == lesson.answer => return Ok(()),
                Ok(_) => return self.distrust(),
                Err(miss) => miss,
            };
            let learnt = match miss {
                Miss::Place(at) => self.learn_place(at, lesson, &mut sources),
                Miss::Word(at) => self.learn_word(at, lesson.is_mixed(), &mut sources),
                Miss::Thread(at) => lesson.anchor_above(at).and_then(|anchor| {
                    self.writer.insert(Key::thread(at.sp), Entry::default().with_value(anchor.state))
                }),
                Miss::Instruction { at, code, instruction } => {
                    let interpreter =
                        lesson.anchor_above(at).and_then(|anchor| sources.interpreters.found().nth(anchor.interpreter));
                    interpreter.and_then(|it| self.learn_instruction(it, code, instruction, sources.reader))
                }
                Miss::Stack(print) if print.length as usize > self.trail.len() => None,
                Miss::Stack(print) if !self.writer.frames(print, &self.trail).eq(lesson.frames) => {
                    return self.distrust();
                }
                Miss::Stack(print) => return self.writer.insert_stack(print, &self.trail, lesson.answer).ok_or(miss),
                Miss::Symbol(address, detail) => self.learn_symbol(address, detail, lesson.answer, &mut sources),
                Miss::Other => None,
            };
            learnt.ok_or(miss)?;
        }
        Err(Miss::Other)
    }

    /// Forgets everything, because the two walks disagree.
    fn distrust(&mut self) -> Result<(), Miss> {
        self.writer.clear();
        Err(Miss::Other)
    }

    fn learn_place(&mut self, at: Position, lesson: &Lesson, sources: &mut Sources) -> Option<()> {
        let (Sources { stepper, interpreters, reader }, cursor) = (sources, Cursor::from(at));
        let key =
            Some(Key::frame(at.pc, at.interrupted, lesson.is_mixed())).filter(|key| !self.ruleless.contains(key))?;
        let identity = stepper.identity(cursor.inside(), reader)?;
        let (code, step) = stepper.step(&cursor, reader);
        if step == Step::Lost {
            // An interpreter's frames are shown after the mark, so they must all have been passed.
            let may_run_more = lesson.is_mixed()
                && interpreters.found().next().is_some()
                && (lesson.anchors.is_empty() || lesson.anchor_above(at).is_some());
            (lesson.lost_at == Some(at.sp) && !may_run_more && stepper.is_dead_end(&cursor, reader)).then_some(())?;
            let mut entry = self.writer.named([stepper.name(at.pc, &code, reader), Frame::Unwalkable].into());
            entry.count |= flags::DEAD_END;
            let guard = self.writer.guard(&identity, reader)?;
            return self.writer.insert(key, entry.with_value(at.fp).with_guard(guard));
        }
        let Some(rule) = infer(at, &step, reader, |cursor, reader| stepper.possible_steps(cursor, reader)) else {
            self.ruleless.extend(matches!(code, Code::Native(_)).then_some(key));
            return None;
        };
        let mut names = names(at, &code, lesson.is_mixed(), stepper, reader);
        let runs = |anchor: &&Anchor| matches!(&step, Step::Caller(caller) if !caller.interrupted && anchor.address < caller.sp());
        let word = stepper.known_generator_at(at.pc).and_then(|code| code.naming_word(&cursor, reader));
        let mut entry = Entry::default();
        if let Some((source, _)) = word {
            (entry.count, entry.names) = (flags::NAMED_BY_WORD, source.0);
        } else if let Some(anchor) = lesson.anchor_above(at).filter(runs) {
            let list = interpreters.found().nth(anchor.interpreter)?.list();
            (entry.count, entry.names) = (flags::RUNS_LIST, self.writer.words(list.to_words().into())?);
        } else {
            // An interpreter's function that runs nothing now may run something when it next stands here.
            let is_idle = |name: &Frame| {
                !matches!(name, Frame::Native { offset: 0, .. })
                    && interpreters.found().any(|it| it.is_native_part(name))
            };
            if lesson.is_mixed() && names.iter().any(is_idle) {
                return None;
            }
            names.extend(matches!(step, Step::Gap(_)).then_some(Frame::Unwalkable));
            entry = self.writer.named(names.into());
        }
        entry.count |= if step == Step::End { flags::MAY_END } else { 0 };
        let guard = self.writer.guard(&identity, reader)?;
        self.writer.insert(key, entry.with_rule(rule).with_guard(guard))
    }

    fn learn_word(&mut self, at: Position, mixed: bool, sources: &mut Sources) -> Option<()> {
        let (Sources { stepper, reader, .. }, cursor) = (sources, Cursor::from(at));
        let (source, evidence) = stepper.known_generator_at(at.pc)?.naming_word(&cursor, reader)?;
        let word = source.value(at, 0, &mut |address| reader.word(address))?;
        let (code, Step::Caller(_)) = stepper.step(&cursor, reader) else { return None };
        let guard = self.writer.guard(&evidence?, reader)?;
        let entry = self.writer.named(names(at, &code, mixed, stepper, reader).into());
        self.writer.insert(Key::word(word, mixed), entry.with_guard(guard))
    }

    fn learn_symbol(&mut self, address: u64, detail: Detail, id: u64, sources: &mut Sources) -> Option<()> {
        let guard = self.writer.guard(&sources.stepper.identity(address, sources.reader)?, sources.reader)?;
        self.writer.insert(Key::symbol(address, detail), Entry::default().with_value(id).with_guard(guard))
    }

    fn learn_instruction(
        &mut self,
        interpreter: &dyn Interpreter,
        code: u64,
        instruction: u64,
        reader: &Reader,
    ) -> Option<()> {
        let (name, evidence) = reader.witness(|| interpreter.name(code, instruction, reader))?;
        let guard = self.writer.guard(&evidence, reader)?;
        let entry = self.writer.named(name.into_iter().collect());
        self.writer.insert(Key::instruction(instruction), entry.with_value(code).with_guard(guard))
    }
}

impl Lesson<'_> {
    fn is_mixed(&self) -> bool {
        matches!(self.question, Question::Stack { mixed: true, .. })
    }

    /// The innermost call of an interpreter that is not below the frame at `at`.
    fn anchor_above(&self, at: Position) -> Option<&Anchor> {
        self.anchors.iter().filter(|anchor| anchor.address >= at.sp).min_by_key(|anchor| anchor.address)
    }
}

fn names(at: Position, code: &Code, mixed: bool, stepper: &mut Stepper, reader: &Reader) -> Vec<Frame> {
    match code {
        Code::Generated(methods) if mixed => methods.to_vec(),
        _ => vec![stepper.name(at.pc, code, reader)],
    }
}
