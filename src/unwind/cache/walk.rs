//! Answering a question about a thread's stack from the cache alone.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::fence;

use super::flags::{COUNT, DEAD_END, INTERRUPTS, MAY_END, NAMED_BY_WORD, RUNS_LIST};
use super::{Cache, Detail, Fingerprint, FrameList, Key, Place, Position, Rule, Source, Trail};
use crate::arch::abi::PAGE;

/// No stack is followed further than this.
pub const MAX_DEPTH: u32 = 1 << 20;
/// A sound stack changes to another region only for a signal, a coroutine or a runtime's own stack.
pub const MAX_SWITCHES: u32 = 64;
const DEFAULT_FRAMES: u32 = 256;
const MOST_FRAMES: u32 = 4096;
/// How many more frames are walked than are shown, when a runtime's own are left out.
const HIDDEN_FRAMES: u32 = 64;

/// The memory of the process whose stack is walked.
pub trait Words {
    /// Whether the page that holds `address` can be read.
    fn prove(&self, address: u64) -> bool;

    /// The word at `index` of an aligned array, in a page that has just been proved.
    fn word(&self, array: u64, index: usize) -> u64;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The id of the innermost `limit` frames. A `mixed` stack has inlined and interpreted functions too.
    /// With `shown`, a runtime's own frames are then left out, and so many of the others kept.
    Stack { mixed: bool, limit: u32, shown: Option<u32>, lines: bool },
    /// Where the running function returns to, or 0 if that cannot be found.
    Caller,
    /// How many frames the stack has.
    Depth,
    /// The id of an address's name.
    Symbol { address: u64, detail: Detail },
}

impl Question {
    /// The question for a script that asks for so many `frames`, or for the default with 0.
    #[inline(always)]
    pub fn stack(mixed: bool, frames: u32) -> Question {
        Question::Stack { mixed, limit: Self::limit(frames), shown: None, lines: false }
    }

    /// The same, for a mixed stack without the runtimes' own frames.
    #[inline(always)]
    pub fn without_runtime(frames: u32) -> Question {
        let shown = Self::limit(frames);
        Question::Stack { mixed: true, limit: 2 * shown + HIDDEN_FRAMES, shown: Some(shown), lines: false }
    }

    /// The same, with the file and the line of each frame if `wanted`.
    #[inline(always)]
    pub fn with_lines(mut self, wanted: bool) -> Question {
        if let Question::Stack { lines, .. } = &mut self {
            *lines = wanted;
        }
        self
    }

    #[inline(always)]
    fn limit(frames: u32) -> u32 {
        if frames == 0 { DEFAULT_FRAMES } else { frames.min(MOST_FRAMES) }
    }
}

/// What the cache lacks for an answer. An entry whose guard has failed counts as missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The place at which this frame stands.
    Place(Position),
    /// The names of the word in this frame.
    Word(Position),
    /// The state of the thread, whose interpreter runs in this frame.
    Thread(Position),
    /// The names of an instruction that the interpreter in this frame is running.
    Instruction { at: Position, code: u64, instruction: u64 },
    /// The name of an address.
    Symbol(u64, Detail),
    /// The id of a stack whose places are all known.
    Stack(Fingerprint),
    /// Nothing that could be added to the cache would help.
    Other,
}

impl Cache {
    /// Answers for the thread that stands at `start`.
    #[inline(always)]
    pub fn answer(&self, question: Question, start: Position, memory: impl Words, trail: &Trail) -> Result<u64, Miss> {
        let version = self.version.load(Acquire);
        if version % 2 == 1 {
            return Err(Miss::Other);
        }
        let (page, print) = (u64::MAX, Fingerprint::default());
        let answer = Walk { cache: self, memory, page, passed: 0, trail, print }.answer(question, start)?;
        fence(Acquire);
        if self.version.load(Relaxed) == version { Ok(answer) } else { Err(Miss::Other) }
    }
}

struct Walk<'a, W> {
    cache: &'a Cache,
    memory: W,
    /// The page that was last proved.
    page: u64,
    /// The guard that last held, which the frames of a recursive function share.
    passed: u32,
    trail: &'a Trail,
    print: Fingerprint,
}

impl<'a, W: Words> Walk<'a, W> {
    #[inline(always)]
    fn answer(mut self, question: Question, start: Position) -> Result<u64, Miss> {
        let (mixed, limit) = match question {
            Question::Stack { mixed, limit, .. } => (mixed, limit),
            Question::Caller => (false, 2),
            Question::Depth => (false, MAX_DEPTH),
            Question::Symbol { address, detail } => {
                return self.find(Key::symbol(address, detail)).map(Place::value).ok_or(Miss::Symbol(address, detail));
            }
        };
        let last = self.frames(start, mixed, limit)?;
        let mut print = self.print;
        if let Question::Stack { shown: Some(shown), .. } = question {
            // The same frames have another id then, so the trail ends in a number that no names have.
            print.push(!shown, 0, self.trail);
        }
        if let Question::Stack { lines: true, .. } = question {
            print.push(u32::MAX, 0, self.trail);
        }
        print.frames = print.frames.min(limit);
        match question {
            Question::Caller => Ok(if print.length == 2 { last } else { 0 }),
            Question::Depth => Ok(print.frames.into()),
            _ => self.cache.stack(print, self.trail).ok_or(Miss::Stack(print)),
        }
    }

    /// Writes the trail of at least `limit` frames, or of all. Gives the address at which the last of them stands.
    #[inline(always)]
    fn frames(&mut self, mut at: Position, mixed: bool, limit: u32) -> Result<u64, Miss> {
        let (mut next_call, mut switches) = (None, 0);
        loop {
            let place = self.find(Key::frame(at.pc, at.interrupted, mixed)).ok_or(Miss::Place(at))?;
            let (count, names) = (place.count.load(Relaxed), place.names.load(Relaxed));
            if count & (NAMED_BY_WORD | RUNS_LIST) == 0 {
                self.print.push(names, count & COUNT, self.trail);
            } else if count & NAMED_BY_WORD != 0 {
                let word = Source(names).value(at, 0, &mut |address| self.load(address)).ok_or(Miss::Other)?;
                let named = self.find(Key::word(word, mixed)).ok_or(Miss::Word(at))?;
                self.push(named);
            } else {
                let end = Source(place.sp.load(Relaxed)).value(at, 0, &mut |address| self.load(address));
                next_call = Some(self.call(names, next_call, at, end.ok_or(Miss::Other)?, limit)?);
            }
            if self.print.frames >= limit {
                return Ok(at.pc);
            }
            if count & DEAD_END != 0 {
                let leads_nowhere = at.fp == place.value() || (1..at.sp).contains(&at.fp);
                return if leads_nowhere { Ok(at.pc) } else { Err(Miss::Place(at)) };
            }
            let [sp, pc, fp] = [place.sp.load(Relaxed), place.pc.load(Relaxed), place.fp.load(Relaxed)];
            let rule = Rule { sp: Source(sp), pc: Source(pc), fp: Source(fp), interrupts: count & INTERRUPTS != 0 };
            let caller = rule.caller(at, &mut |address| self.load(address)).ok_or(Miss::Other)?;
            if caller.pc == 0 && count & MAY_END != 0 {
                return Ok(at.pc);
            }
            switches += u32::from(caller.sp <= at.sp);
            if switches > MAX_SWITCHES || self.print.length >= MAX_DEPTH {
                return Err(Miss::Other);
            }
            at = caller;
        }
    }

    /// Adds the frames that an interpreter is running in the native frame from `at` to `end`. `start` is what the
    /// previous such frame gave.
    #[inline(always)]
    fn call(&mut self, list: u32, start: Option<u64>, at: Position, end: u64, limit: u32) -> Result<u64, Miss> {
        let [low, high] = self.cache.words.get(list as usize..).and_then(<[_]>::first_chunk).ok_or(Miss::Other)?;
        let list = FrameList::from_words([low.load(Relaxed), high.load(Relaxed)]);
        let mut miss = if start.is_none() { Miss::Thread(at) } else { Miss::Other };
        let first = || {
            let state = self.cache.place(Key::thread(at.sp))?.value();
            list.first(state, &mut |address| self.load(address))
        };
        let start = start.or_else(first).ok_or(miss)?;
        let (before, mut unnamed) = (self.print.frames, None);
        // The list is followed to its anchor in any case, because only that shows it to be this thread's.
        let found = list.call(start, self, Self::load, |walk, frame| {
            if walk.print.frames < limit && unnamed.is_none() {
                let (code, instruction) = list.running(frame, &mut |address| walk.load(address))?;
                let place = walk.cache.place(Key::instruction(instruction));
                match place.filter(|place| place.value() == code && walk.holds(place)) {
                    Some(place) => walk.push(place),
                    None => unnamed = Some(Miss::Instruction { at, code, instruction }),
                }
            }
            Some(())
        });
        let (_, next) = found.filter(|(anchor, _)| (at.sp..end).contains(anchor)).ok_or(miss)?;
        miss = unnamed.unwrap_or(Miss::Other);
        if unnamed.is_none() && self.print.frames != before { Ok(next) } else { Err(miss) }
    }

    #[inline(always)]
    fn push(&mut self, place: &Place) {
        self.print.push(place.names.load(Relaxed), place.count.load(Relaxed) & COUNT, self.trail);
    }

    #[inline(always)]
    fn find(&mut self, key: Key) -> Option<&'a Place> {
        self.cache.place(key).filter(|place| self.holds(place))
    }

    /// Whether the memory that the place was worked out from is as it was.
    #[inline(always)]
    fn holds(&mut self, place: &Place) -> bool {
        let guard = place.guard.load(Relaxed);
        if guard != 0 && guard != self.passed {
            if !guard_holds(self.cache.words.get(guard as usize..).unwrap_or_default(), &self.memory) {
                return false;
            }
            self.passed = guard;
        }
        true
    }

    #[inline(always)]
    fn load(&mut self, address: u64) -> Option<u64> {
        // An address that is not aligned never equals a page's.
        if address & !(PAGE - 8) != self.page {
            if !address.is_multiple_of(8) || !self.memory.prove(address) {
                return None;
            }
            self.page = address & !(PAGE - 1);
        }
        Some(self.memory.word(address, 0))
    }
}

/// Whether the guard at the start of `words` holds.
///
/// The checks are in the order in which the helper read the memory, so a pointer is checked before it is followed.
#[inline(never)]
pub fn guard_holds(words: &[core::sync::atomic::AtomicU64], memory: &impl Words) -> bool {
    let (mut rest, mut page) = (words, u64::MAX);
    while let Some(([head, mask, value], after)) = rest.split_first_chunk() {
        let head = head.load(Relaxed);
        if head == 0 {
            return true;
        }
        let (address, further) = (head & ((1 << Cache::RUN_SHIFT) - 8), (head >> Cache::RUN_SHIFT) as usize);
        if core::mem::replace(&mut page, address / PAGE) != page && !memory.prove(address) {
            return false;
        }
        if memory.word(address, 0) & mask.load(Relaxed) != value.load(Relaxed) {
            return false;
        }
        rest = after;
        if further != 0 {
            let Some(values) = rest.split_off(..further) else { return false };
            let is_same = |(index, value): (usize, &core::sync::atomic::AtomicU64)| {
                memory.word(address + 8, index) == value.load(Relaxed)
            };
            if (address + 8 * further as u64) / PAGE != page || !values.iter().enumerate().all(is_same) {
                return false;
            }
        }
    }
    false
}
