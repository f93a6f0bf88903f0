//! Finding the *task* that a thread is running: a goroutine, a JVM's virtual thread or an asyncio task.
//!
//! The helper knows the runtime, and leaves in the thread's slot a path through its memory to the task's id. The agent
//! and the helper both follow it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::roaming::Roamer;

/// A thread that the runtime does not know may just be starting. So the helper is asked again at each of its first
/// firings, and then once in a while.
const EAGER_FIRINGS: u64 = 256;
const LATER_FIRINGS: u64 = 4096;
const SETTLED: u64 = u64::MAX;

/// The way to the id of a thread's task. All zeroes leads to none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The address of a word that is zero while the thread runs no task.
    pub guard: u64,
    /// The bits of that word which do not count.
    pub beside_guard: u64,
    /// The address of the first word.
    pub start: u64,
    /// For as long as these are not zero, the word is a pointer, and the next one lies at this offset from it.
    pub offsets: [u64; 3],
    /// An id that stands for the thread itself.
    pub own: u64,
    /// The last word holds an id only if it has `mark` under `mask`. The id is its other bits. The ones with which
    /// `mask` ends cover bits that are not part of either.
    pub mask: u64,
    pub mark: u64,
}

/// A [`Path`] in a slot.
#[repr(C)]
pub struct TaskFinder {
    /// How many firings have had no certain path, or `SETTLED`.
    doubts: AtomicU64,
    guard: AtomicU64,
    beside_guard: AtomicU64,
    start: AtomicU64,
    offsets: [AtomicU64; 3],
    own: AtomicU64,
    mask: AtomicU64,
    mark: AtomicU64,
}

impl TaskFinder {
    /// Leaves a path, which is looked for again unless it `is_certain`.
    #[cfg(not(rdtrace_agent))]
    pub fn set(&self, path: Path, is_certain: bool) {
        let cells = [&self.guard, &self.beside_guard, &self.start, &self.own, &self.mask, &self.mark]
            .into_iter()
            .chain(&self.offsets);
        let words =
            [path.guard, path.beside_guard, path.start, path.own, path.mask, path.mark].into_iter().chain(path.offsets);
        cells.zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        if is_certain {
            self.doubts.store(SETTLED, Relaxed);
        }
    }

    /// Whether the helper should look for the path now.
    #[inline(always)]
    pub fn wants_path(&self) -> bool {
        let doubts = self.doubts.load(Relaxed);
        doubts != SETTLED && {
            self.doubts.store(doubts + 1, Relaxed);
            doubts < EAGER_FIRINGS || doubts.is_multiple_of(LATER_FIRINGS)
        }
    }

    #[cfg(not(rdtrace_agent))]
    pub fn is_settled(&self) -> bool {
        self.doubts.load(Relaxed) == SETTLED
    }

    /// The frame at `sp`, if that is on the stack of a goroutine. The path to one begins with the thread's `g`, whose first
    /// two words are the bounds of its stack.
    #[inline(always)]
    pub fn roamer(&self, sp: u64, mut word: impl FnMut(u64) -> Option<u64>) -> Option<Roamer> {
        let stack = word(Some(self.start.load(Relaxed)).filter(|&start| start != 0)?).filter(|&g| g != 0)?;
        let bounds = word(stack)?..word(stack.wrapping_add(8))?;
        bounds.contains(&sp).then_some(Roamer { stack, depth: bounds.end.wrapping_sub(sp), sp })
    }

    /// The id of the task, if the thread is running one. `word` reads the target's memory.
    #[inline(always)]
    pub fn follow(&self, mut word: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let mut load = |address| word(address).filter(|&word| word != 0);
        let guard = load(Some(self.guard.load(Relaxed)).filter(|&guard| guard != 0)?)?;
        (guard & !self.beside_guard.load(Relaxed) != 0).then_some(())?;
        let mut offsets = self.offsets.iter().map(|offset| offset.load(Relaxed)).take_while(|&offset| offset != 0);
        let first = load(self.start.load(Relaxed))?;
        let last = offsets.try_fold(first, |at, offset| load(at.wrapping_add(offset)))?;
        let mask = self.mask.load(Relaxed);
        let lowered = |word: u64| word.wrapping_shr(mask.trailing_ones());
        let is_task = last != self.own.load(Relaxed) && lowered(last & mask) == lowered(self.mark.load(Relaxed));
        is_task.then_some(lowered(last & !mask))
    }
}
