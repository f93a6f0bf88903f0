//! Firing `return` for a call that has ended in a jump to another function.
//!
//! No return address is changed. Instead the jump leaves a *note* under the stack pointer, and the function that it
//! leads to is *followed*: each of its exits has a hook. One that is another jump passes the notes on, and a `ret` with
//! the same stack pointer fires them. What such a hook does is called its *step*.
//!
//! A `longjmp` or an exception leaves notes behind. So a note also says which function now has the frame and where that
//! will return to, and is thrown away when a step finds otherwise. The same call instruction may next call that very
//! function, so its entry has a step too, which throws away the notes that no jump has just brought there.
//!
//! Generated code cannot be followed. A chain that leads there is fired by a step after the call instruction that began
//! it, and a step before that instruction throws away what an earlier call has left.
//!
//! A step before a call also fires the `entry` of a function that is called in its middle, and so has no one place for it.
//!
//! The agent and the helper both run this, on the same notes. The tables are the helper's and can be trusted. The notes
//! are the target's to forge.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::arch::abi::{SP, general};

/// The step stands before a jump. With neither this nor [`ENTERS`], it stands before a `ret`.
pub const JUMPS: u8 = 1;
/// It stands at an entry, which fires unless the call has been handed over.
pub const ENTERS: u8 = 2;
/// It jumps into the middle of another function, whose own `return` is therefore not due.
pub const LODGES: u8 = 4;
/// It jumps to another implementation of the same function, whose `entry` is therefore not due.
pub const HANDS_OVER: u8 = 8;
/// It is in Go code, whose notes are kept as [`super::roaming`] describes.
pub const ROAMS: u8 = 16;
/// It stands before a call instruction or, with [`ENTERS`], where that returns to. Its frame is that of the function called.
pub const BESIDE_CALL: u8 = 32;
/// A chain has this flag from a jump until the entry of the function that the jump leads to.
const IN_FLIGHT: u8 = 64;

/// The holder of a chain that has gone to code which cannot be followed.
const ABROAD: u64 = 1;
/// A return address has this bit among the destinations of the [`Tables`].
pub const RETURN_MARK: u64 = 1 << 63;
pub const RETURN_ADDRESS_BYTES: u64 = 8;

/// The most calls of one thread that can be waiting for their `return`.
const MOST_NOTES: usize = 1 << 17;
/// A slot has this in place of the address of its notes while only the helper can reach them.
pub const ELSEWHERE: u64 = 1;
/// In a longer chain of jumps, those from one place share a note, so that a loop of tail calls takes no more room.
const LONGEST_CHAIN: usize = 64;
/// The most firings at one `ret`.
const MOST_FIRINGS: u64 = 1 << 22;

/// Where a jump leads: to `base + index * scale + displacement`, or to the address that is stored there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub displacement: u64,
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub scale: u8,
    pub is_stored: bool,
}

impl Target {
    pub fn is_fixed(&self) -> bool {
        !self.is_stored && self.base.is_none()
    }

    pub fn find(&self, thread: &mut impl Stepping) -> Option<u64> {
        let mut value = |register: Option<u8>| register.map_or(0, |number| thread.register(general(number)));
        let scaled = value(self.index).wrapping_mul(self.scale.into());
        let address = value(self.base).wrapping_add(scaled).wrapping_add(self.displacement);
        if self.is_stored { thread.word(address) } else { Some(address) }
    }
}

/// What a step is made from.
#[cfg(not(rdtrace_agent))]
pub struct NewStep {
    pub pc: u64,
    /// The start and the end of the function that it belongs to, or of the call instruction that it stands beside.
    pub function: [u64; 2],
    pub target: Target,
    pub flags: u8,
    /// The index of its hook in the span, if it has a jump.
    pub hook: Option<u32>,
    /// The position and the count of the sites that only the step may fire, among those of the [`Tables`].
    pub sites: [u32; 2],
}

const STEP_WORDS: usize = 6;

#[cfg(not(rdtrace_agent))]
impl NewStep {
    pub fn to_words(&self) -> [u64; STEP_WORDS] {
        let Target { displacement, base, index, scale, is_stored } = self.target;
        let [base, index] = [base, index].map(|register| register.unwrap_or(u8::MAX));
        let [a, b, c, d] = self.hook.unwrap_or(u32::MAX).to_le_bytes();
        let small = u64::from_le_bytes([self.flags | u8::from(is_stored) << 7, base, index, scale, a, b, c, d]);
        let (key, [first, count]) = (Step::key(self.pc, self.flags & ENTERS != 0), self.sites.map(u64::from));
        [key, self.function[0], self.function[1], displacement, small, first | count << 32]
    }
}

/// The words of a [`NewStep`]. They are read where they lie, since most firings need few of them.
#[derive(Clone, Copy)]
pub struct Step<'a>(&'a [u64; STEP_WORDS]);

impl Step<'_> {
    /// An entry and a jump can share an address.
    pub fn key(pc: u64, enters: bool) -> u64 {
        pc << 1 | u64::from(!enters)
    }

    pub fn pc(self) -> u64 {
        self.0[0] >> 1
    }

    fn function(self) -> Range<u64> {
        self.0[1]..self.0[2]
    }

    fn flags(self) -> u8 {
        self.0[4] as u8
    }

    /// Whether it has any of these flags.
    pub fn has(self, flags: u8) -> bool {
        self.flags() & flags != 0
    }

    #[inline(always)]
    pub fn target(self) -> Target {
        let [flags, base, index, scale, ..] = self.0[4].to_le_bytes();
        let register = |number| Some(number).filter(|&number| number != u8::MAX);
        Target { displacement: self.0[3], base: register(base), index: register(index), scale, is_stored: flags >= 128 }
    }

    pub fn hook(self) -> Option<u32> {
        Some((self.0[4] >> 32) as u32).filter(|&hook| hook != u32::MAX)
    }

    fn sites(self) -> [usize; 2] {
        [self.0[5] as u32 as usize, (self.0[5] >> 32) as usize]
    }

    fn has_sites(self) -> bool {
        self.sites()[1] != 0
    }

    /// The place of its frame's return address, under which the frame's notes are kept.
    #[inline(always)]
    pub fn frame(self, thread: &mut impl Stepping) -> u64 {
        thread.register(SP as u8).wrapping_sub(if self.has(BESIDE_CALL) { RETURN_ADDRESS_BYTES } else { 0 })
    }

    /// Whether it has work to do for a frame that has no notes.
    #[inline(always)]
    pub fn starts_chain(self) -> bool {
        self.has_sites() || self.has(LODGES | HANDS_OVER)
    }

    /// Whether it has no work to do in a thread that has no notes of its own.
    #[cfg(not(rdtrace_agent))]
    pub fn is_passive(self) -> bool {
        !self.starts_chain() && !self.has(ROAMS)
    }

    /// Whether a jump to `address` is a call, and not a `switch` after all.
    pub fn leaves_for(self, address: u64) -> bool {
        !self.holds(address) || address == self.function().start
    }

    fn holds(self, address: u64) -> bool {
        self.function().contains(&address)
    }
}

/// The steps of one process. The words are the counts of steps and of destinations, then the steps in the order of their
/// keys, the destinations in order, and the sites. A *destination* is an address that has been jumped to, with the
/// address of the followed code that it leads to, or 0 if that cannot be followed. A return address with the
/// [`RETURN_MARK`] is one too, and has 0 if its call can have no steps beside it.
#[derive(Clone, Copy)]
pub struct Tables<'a>(pub &'a [u64]);

type Rows<'a, const WORDS: usize> = &'a [[u64; WORDS]];

impl<'a> Tables<'a> {
    #[inline(always)]
    fn parts(self) -> Option<(Rows<'a, STEP_WORDS>, Rows<'a, 2>, &'a [u64])> {
        let (&[steps, destinations], rest) = self.0.split_first_chunk()?;
        let (steps, rest) = rest.split_at_checked((steps as usize).wrapping_mul(STEP_WORDS))?;
        let (destinations, sites) = rest.split_at_checked((destinations as usize).wrapping_mul(2))?;
        Some((steps.as_chunks().0, destinations.as_chunks().0, sites))
    }

    #[inline(always)]
    fn row<const N: usize>(rows: Rows<'a, N>, key: u64) -> Option<&'a [u64; N]> {
        rows.get(rows.binary_search_by_key(&key, |row| row[0]).ok()?)
    }

    #[inline(always)]
    pub fn step(self, key: u64) -> Option<Step<'a>> {
        Tables::row(self.parts()?.0, key).map(Step)
    }

    /// The first step at or after `address`.
    fn step_from(self, address: u64) -> Option<Step<'a>> {
        let steps = self.parts()?.0;
        steps.get(steps.partition_point(|row| row[0] < Step::key(address, true))).map(Step)
    }

    fn destination(self, address: u64) -> Option<u64> {
        Tables::row(self.parts()?.1, address).map(|row| row[1])
    }

    /// What must be followed before a thread with the frame at `sp` jumps to `address`.
    fn unfollowed(self, address: u64, sp: u64, thread: &mut impl Stepping) -> Option<Outlook> {
        match self.destination(address) {
            None => Some(Outlook::Unfollowed(address)),
            Some(0) => {
                thread.word(sp).filter(|it| self.destination(it | RETURN_MARK).is_none()).map(Outlook::Unawaited)
            }
            Some(_) => None,
        }
    }

    /// The holder of the chain under `sp` once a computed jump has taken it to `address`, unless it is lost there.
    fn holder_at(self, address: u64, sp: u64, thread: &mut impl Stepping) -> Option<u64> {
        let followed = |address| self.destination(address).filter(|&it| it != 0);
        followed(address).or_else(|| followed(thread.word(sp)? | RETURN_MARK).map(|_| ABROAD))
    }

    #[inline(always)]
    fn sites(self, step: Step) -> &'a [u64] {
        let [first, count] = step.sites();
        self.parts().and_then(|(.., sites)| sites.get(first..)?.get(..count)).unwrap_or_default()
    }
}

/// The thread that takes a step.
pub trait Stepping {
    fn register(&mut self, number: u8) -> u64;

    fn word(&mut self, address: u64) -> Option<u64>;

    /// Writes the word just below the stack pointer, as the call that the thread is about to make will.
    fn put_return_address(&mut self, address: u64);

    /// Fires the site at this offset of the image, as if the thread stood at `step` with the stack pointer `sp`.
    fn fire(&mut self, step: Step, sp: u64, site: u32);

    /// Counts firings that will not happen.
    fn lose(&mut self, count: u64);
}

/// The notes under one stack pointer are a *chain*. Only its last has a holder that is up to date.
type Note = [AtomicU64; NOTE_WORDS];
pub(super) const NOTE_WORDS: usize = 5;
const NOTE_SP: usize = 0;
/// The address of the jump whose `return` is due, and how many times.
const NOTE_PC: usize = 1;
const TIMES: usize = 2;
const RETURN_ADDRESS: usize = 3;
/// Where the latest jump has led, with [`LODGES`], [`HANDS_OVER`] and [`IN_FLIGHT`] in the top byte.
const HOLDER: usize = 4;

fn copy(to: &Note, from: &Note) {
    to.iter().zip(from).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
}

fn holder(note: &Note) -> (u64, u8) {
    let word = note[HOLDER].load(Relaxed);
    (word << 8 >> 8, (word >> 56) as u8)
}

fn set_holder(note: &Note, address: u64, flags: u8) {
    note[HOLDER].store(address | u64::from(flags) << 56, Relaxed);
}

/// One thread's notes, from the highest stack pointer down. Those below the thread's own are kept, since they may belong
/// to a coroutine that is suspended.
#[derive(Clone, Copy)]
pub struct Notes<'a> {
    /// `None` until the thread has been given room for any.
    count: Option<&'a AtomicU64>,
    all: &'a [Note],
}

/// What a step needs before it can be taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    /// It has nothing to do.
    Idle,
    Ready,
    /// The helper must first make room for more notes.
    Full,
    /// The helper must first follow the code at this address.
    Unfollowed(u64),
    /// The helper must first put steps beside the call that returns to this address.
    Unawaited(u64),
}

impl<'a> Notes<'a> {
    /// The first of the `words` is the count.
    #[inline(always)]
    pub fn new(words: &'a [AtomicU64]) -> Notes<'a> {
        Notes { count: words.first(), all: words.get(1..).unwrap_or_default().as_chunks().0 }
    }

    #[inline(always)]
    fn live(&self) -> &[Note] {
        self.all.get(..self.count.map_or(0, |count| count.load(Relaxed)) as usize).unwrap_or_default()
    }

    #[inline(always)]
    pub fn are_none(&self) -> bool {
        self.live().is_empty()
    }

    /// Puts them all under `sp`, to which their one frame has moved.
    #[inline(always)]
    pub(super) fn move_to(&self, sp: u64) {
        self.live().iter().for_each(|note| note[NOTE_SP].store(sp, Relaxed));
    }

    fn set_count(&self, notes: usize) {
        self.count.inspect(|count| count.store(notes as u64, Relaxed));
    }

    /// Whether they need more room, and may have it.
    #[inline(always)]
    pub fn are_cramped(&self) -> bool {
        self.live().len() == self.all.len() && self.all.len() < MOST_NOTES
    }

    fn part(&self, range: &Range<usize>) -> &[Note] {
        self.all.get(range.start..range.end).unwrap_or_default()
    }

    /// The positions of the chain under `sp`. If it is empty, it is where one would go.
    #[inline(always)]
    fn chain(&self, sp: u64) -> Range<usize> {
        let live = self.live();
        let is_above = |note: &Note| note[NOTE_SP].load(Relaxed) > sp;
        match live.split_last() {
            Some((last, earlier)) if last[NOTE_SP].load(Relaxed) == sp && earlier.last().is_none_or(is_above) => {
                earlier.len()..live.len()
            }
            Some((last, _)) if !is_above(last) => {
                live.partition_point(is_above)..live.partition_point(|note| note[NOTE_SP].load(Relaxed) >= sp)
            }
            _ => live.len()..live.len(),
        }
    }

    #[inline(always)]
    fn remove(&self, range: &Range<usize>) {
        let later = self.live().get(range.end..).unwrap_or_default();
        self.all.iter().skip(range.start).zip(later).for_each(|(to, from)| copy(to, from));
        self.set_count(range.start.wrapping_add(later.len()));
    }

    /// Drops the notes from position `from` on whose frames have been written over. Returns whether there is room.
    #[cold]
    #[inline(never)]
    fn sweep(&self, from: usize, thread: &mut impl Stepping) -> bool {
        let mut kept = from;
        for note in self.live().iter().skip(from) {
            if thread.word(note[NOTE_SP].load(Relaxed)) == Some(note[RETURN_ADDRESS].load(Relaxed)) {
                self.all.get(kept).inspect(|to| copy(to, note));
                kept += 1;
            }
        }
        self.set_count(kept);
        kept < self.all.len()
    }

    /// Adds a note to the end of a chain, and gives the chain's last.
    #[inline(always)]
    fn add(&self, chain: Range<usize>, [sp, pc, times]: [u64; 3], thread: &mut impl Stepping) -> Option<&Note> {
        let notes = self.part(&chain);
        if let Some(same) = notes.iter().skip(LONGEST_CHAIN).find(|note| note[NOTE_PC].load(Relaxed) == pc) {
            same[TIMES].store(same[TIMES].load(Relaxed).wrapping_add(times), Relaxed);
            return notes.last();
        }
        if self.live().len() == self.all.len() && !self.sweep(chain.end, thread) {
            thread.lose(times);
            return notes.last();
        }
        let (count, return_address) = (self.live().len(), thread.word(sp)?);
        let moved = self.all.get(chain.end..count + 1)?;
        moved.iter().skip(1).zip(moved).rev().for_each(|(to, from)| copy(to, from));
        self.set_count(count + 1);
        let note = moved.first()?;
        note.iter().zip([sp, pc, times, return_address]).for_each(|(to, word)| to.store(word, Relaxed));
        Some(note)
    }

    /// Changes nothing.
    #[inline(always)]
    pub fn outlook(&self, tables: Tables, step: Step, thread: &mut impl Stepping) -> Outlook {
        let (starts_one, sp) = (step.starts_chain(), step.frame(thread));
        if !starts_one && self.chain(sp).is_empty() {
            return Outlook::Idle;
        }
        let is_computed = step.has(JUMPS) && !step.target().is_fixed();
        let target = is_computed.then(|| step.target().find(thread)).flatten();
        let unfollowed = target.filter(|&to| step.leaves_for(to)).and_then(|to| tables.unfollowed(to, sp, thread));
        let is_full = starts_one && step.has(JUMPS) && self.are_cramped();
        unfollowed.unwrap_or(if is_full { Outlook::Full } else { Outlook::Ready })
    }

    /// Takes a step, after the other sites of its hook have fired.
    #[inline(always)]
    pub fn take(&self, tables: Tables, step: Step, thread: &mut impl Stepping) {
        let sp = step.frame(thread);
        let mut chain = self.chain(sp);
        if step.has(BESIDE_CALL) {
            return self.pass_call(tables, step, (sp, chain), thread);
        } else if step.has(ENTERS) {
            return self.enter(tables, step, (sp, chain), thread);
        }
        // Code that is not followed may have jumped here.
        let is_current = |last: &Note| {
            (step.holds(holder(last).0) || holder(last).0 == ABROAD)
                && thread.word(sp) == Some(last[RETURN_ADDRESS].load(Relaxed))
        };
        if !self.part(&chain).last().is_none_or(is_current) {
            self.remove(&chain);
            chain.end = chain.start;
        }
        let flags = self.part(&chain).last().map_or(0, |last| holder(last).1);
        if step.has(JUMPS) {
            return self.jump(tables, step, (sp, chain, flags), thread);
        }
        if flags & LODGES == 0 {
            tables.sites(step).iter().for_each(|&site| thread.fire(step, sp, site as u32));
        }
        if !chain.is_empty() {
            self.fire(tables, (sp, chain), thread);
        }
    }

    /// Takes a step at an entry. Hand-written code can run into one, so another function's chain is left alone.
    #[inline(always)]
    fn enter(&self, tables: Tables, step: Step, (sp, chain): (u64, Range<usize>), thread: &mut impl Stepping) {
        let mut is_due = true;
        if let Some(last) = self.part(&chain).last().filter(|last| step.holds(holder(last).0)) {
            match holder(last) {
                (at, flags) if flags & IN_FLIGHT != 0 && at <= step.pc() => {
                    set_holder(last, at, flags & LODGES);
                    is_due = flags & HANDS_OVER == 0;
                }
                _ => self.remove(&chain),
            }
        }
        if is_due && step.has_sites() {
            tables.sites(step).iter().for_each(|&site| thread.fire(step, sp, site as u32));
        }
    }

    #[inline(never)]
    fn pass_call(&self, tables: Tables, step: Step, (sp, chain): (u64, Range<usize>), thread: &mut impl Stepping) {
        let returns_here =
            |last: &Note| holder(last).0 == ABROAD && last[RETURN_ADDRESS].load(Relaxed) == step.function().end;
        if step.has(ENTERS) && self.part(&chain).last().is_some_and(returns_here) {
            return self.fire(tables, (sp, chain), thread);
        }
        self.remove(&chain);
        // The sites fire as if the call had been made, so that a stack begins in the function that is called.
        if let Some(inside) = tables.step_from(step.target().displacement).filter(|_| step.has_sites()) {
            thread.put_return_address(step.function().end);
            tables.sites(step).iter().for_each(|&site| thread.fire(inside, sp, site as u32));
        }
    }

    /// Fires the returns of a chain, the innermost first.
    #[inline(always)]
    fn fire(&self, tables: Tables, (sp, chain): (u64, Range<usize>), thread: &mut impl Stepping) {
        let mut allowed = MOST_FIRINGS;
        for note in self.part(&chain).iter().rev() {
            // The probe may have been disabled since.
            let Some(jump) = tables.step(Step::key(note[NOTE_PC].load(Relaxed), false)) else { continue };
            let due = note[TIMES].load(Relaxed);
            for _ in 0..due.min(allowed) {
                tables.sites(jump).iter().for_each(|&site| thread.fire(jump, sp, site as u32));
            }
            if due > allowed {
                thread.lose(due - allowed);
            }
            allowed = allowed.saturating_sub(due);
        }
        self.remove(&chain);
    }

    #[inline(always)]
    fn jump(
        &self,
        tables: Tables,
        step: Step,
        (sp, chain, flags): (u64, Range<usize>, u8),
        thread: &mut impl Stepping,
    ) {
        // A jump through a bad pointer faults.
        let Some(to) = step.target().find(thread).filter(|&to| step.leaves_for(to)) else { return };
        let is_due = step.has_sites() && flags & LODGES == 0;
        let flags = step.flags() & (LODGES | HANDS_OVER) | if step.has_sites() { 0 } else { flags & LODGES };
        let holder = if step.target().is_fixed() { to } else { tables.holder_at(to, sp, thread).unwrap_or(0) };
        if holder == 0 {
            let waiting = self.part(&chain).iter().map(|note| note[TIMES].load(Relaxed));
            thread.lose(waiting.fold(is_due.into(), u64::wrapping_add));
            return self.remove(&chain);
        }
        let last = match self.part(&chain).last() {
            last if !is_due && (last.is_some() || flags == 0) => last,
            _ => self.add(chain, [sp, step.pc(), is_due.into()], thread),
        };
        last.inspect(|last| set_holder(last, holder, flags | IN_FLIGHT));
    }
}
