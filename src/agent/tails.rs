//! Firing `return` for a call that has ended in a jump to another function.
//!
//! No return address is changed. Instead the jump leaves a *note* under the stack pointer, and the function that it
//! leads to is *followed*: each of its exits has a hook. One that is another jump passes the notes on, and a `ret` with
//! the same stack pointer fires them. What such a hook does is called its *step*.
//!
//! A `longjmp` or an exception leaves notes behind. So a note also says which function now has the frame and where that
//! will return to, and is thrown away when a step finds otherwise. The same call instruction may next call that very
//! function, so its entry has a step too, which throws away the notes that no jump has just brought there. A jump
//! by which a function loops back to its entry therefore has a step as well. If the function's `entry` is enabled,
//! that jump hands the call over to itself, so that the probe does not fire again.
//!
//! Generated code cannot be followed. A chain that leads there is fired by a step after the call instruction that began
//! it, and a step before that instruction throws away what an earlier call has left. A call instruction also gets
//! those steps when a signal comes between its jump and the entry, since the handler may never return. Until it has them,
//! the helper *withholds* that chain: no step takes it for its own, unless the helper has seen the handler return.
//!
//! A step before a call also fires the `entry` of a function that is called in its middle, and so has no one place for it.
//!
//! The agent and the helper both run this, on the same notes. The tables are the helper's and can be trusted. The notes
//! are the target's to forge.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::step_tables::*;

/// A chain has this flag from a jump until the entry of the function that the jump leads to.
const IN_FLIGHT: u8 = 128;

/// The return address of a chain that is withheld has this bit, so that it matches none on the stack.
const WITHHELD: u64 = 1 << 63;
/// It has this one instead if the helper cannot tell whether the handler returns. The step that would have taken the chain
/// for its own counts its firings as lost.
const DOUBTED: u64 = 1 << 62;

/// The holder of a chain that has gone to code which cannot be followed.
const ABROAD: u64 = 1;

/// The most calls of one thread that can be waiting for their `return`.
const MOST_NOTES: usize = 1 << 17;
/// A slot has this in place of the address of its notes while only the helper can reach them.
pub const ELSEWHERE: u64 = 1;
/// In a longer chain of jumps, those from one place share a note, so that a loop of tail calls takes no more room.
const LONGEST_CHAIN: usize = 64;
/// A step moves all the notes below its frame. With more than this many there, the table of frames that roam is quicker.
const MOST_BELOW: usize = 128;
/// The most firings at one `ret`.
const MOST_FIRINGS: u64 = 1 << 22;

impl Tables<'_> {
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
    (0..NOTE_WORDS).for_each(|index| to[index].store(from[index].load(Relaxed), Relaxed));
}

fn holder(note: &Note) -> (u64, u8) {
    let word = note[HOLDER].load(Relaxed);
    (word << 8 >> 8, (word >> 56) as u8)
}

fn set_holder(note: &Note, address: u64, flags: u8) {
    note[HOLDER].store(address | u64::from(flags) << 56, Relaxed);
}

fn return_address(note: &Note) -> u64 {
    note[RETURN_ADDRESS].load(Relaxed) & !(WITHHELD | DOUBTED)
}

/// Whether the frame at `sp` would pass for that of the chain which ends in `last`, if that were not [`DOUBTED`].
#[cold]
#[inline(never)]
fn is_in_doubt(last: &Note, sp: u64, thread: &mut impl Stepping) -> bool {
    last[RETURN_ADDRESS].load(Relaxed) & DOUBTED != 0 && thread.word(sp) == Some(return_address(last))
}

/// The notes of one thread or of one frame that roams, from the highest stack pointer down. Those below the thread's own are kept, since they may belong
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
    /// The helper must first move the notes to the table of frames that roam.
    Crowded,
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

    /// Whether too many lie below a `chain`, as they come to when many coroutines are suspended.
    #[inline(always)]
    pub fn crowd(&self, chain: &Range<usize>) -> bool {
        self.live().len() > chain.end.wrapping_add(MOST_BELOW)
    }

    fn part(&self, range: &Range<usize>) -> &[Note] {
        self.all.get(range.start..range.end).unwrap_or_default()
    }

    /// The positions of the chain under `sp`. If it is empty, it is where one would go.
    #[inline(always)]
    pub fn chain(&self, sp: u64) -> Range<usize> {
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
        if !later.is_empty() {
            self.all.iter().skip(range.start).zip(later).for_each(|(to, from)| copy(to, from));
        }
        self.set_count(range.start.wrapping_add(later.len()));
    }

    /// How many returns a chain has yet to fire.
    fn waiting(&self, chain: &Range<usize>) -> u64 {
        self.part(chain).iter().map(|note| note[TIMES].load(Relaxed)).fold(0, u64::wrapping_add)
    }

    /// Drops the notes from position `from` on whose frames have been written over. Returns whether there is room.
    #[cold]
    #[inline(never)]
    fn sweep(&self, from: usize, thread: &mut impl Stepping) -> bool {
        let mut kept = from;
        for note in self.live().iter().skip(from) {
            if thread.word(note[NOTE_SP].load(Relaxed)) == Some(return_address(note)) {
                self.all.get(kept).inspect(|to| copy(to, note));
                kept += 1;
            }
        }
        self.set_count(kept);
        kept < self.all.len()
    }

    /// Gives a new note at this position, if there is room.
    #[inline(always)]
    fn insert(&self, position: usize) -> Option<&Note> {
        let count = self.live().len() + 1;
        let moved = self.all.get(position..count)?;
        moved.array_windows().rev().for_each(|[from, to]| copy(to, from));
        self.set_count(count);
        moved.first()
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
        let (return_address, note) = (thread.word(sp)?, self.insert(chain.end)?);
        for (index, word) in [(NOTE_SP, sp), (NOTE_PC, pc), (TIMES, times), (RETURN_ADDRESS, return_address)] {
            note.get(index)?.store(word, Relaxed);
        }
        Some(note)
    }

    /// Changes nothing. `sp` is the step's frame, and `chain` is the one under it.
    #[inline(always)]
    pub fn outlook(
        &self,
        tables: Tables,
        step: Step,
        (sp, chain): (u64, Range<usize>),
        thread: &mut impl Stepping,
    ) -> Outlook {
        let starts_one = step.starts_chain();
        if !starts_one && chain.is_empty() {
            return Outlook::Idle;
        } else if self.crowd(&chain) {
            return Outlook::Crowded;
        }
        let target = step.is_computed().then(|| step.target().find(thread)).flatten();
        let unfollowed = target.filter(|&to| step.leaves_for(to)).and_then(|to| tables.unfollowed(to, sp, thread));
        let is_full = starts_one && step.has(JUMPS) && self.are_cramped();
        unfollowed.unwrap_or(if is_full { Outlook::Full } else { Outlook::Ready })
    }

    /// Takes a step, after the other sites of its hook have fired.
    #[inline(always)]
    pub fn take(&self, tables: Tables, step: Step, (sp, mut chain): (u64, Range<usize>), thread: &mut impl Stepping) {
        if step.has(BESIDE_CALL) {
            return self.pass_call(tables, step, (sp, chain), thread);
        } else if step.has(ENTERS) {
            return self.enter(tables, step, (sp, chain), thread);
        }
        let mut flags = 0;
        if let Some(last) = self.part(&chain).last() {
            let (at, own) = holder(last);
            // Code that is not followed may have jumped here.
            if (step.holds(at) || at == ABROAD) && thread.word(sp) == Some(last[RETURN_ADDRESS].load(Relaxed)) {
                flags = own;
            } else {
                if step.holds(at) && is_in_doubt(last, sp, thread) {
                    thread.lose(self.waiting(&chain));
                }
                self.remove(&chain);
                chain.end = chain.start;
            }
        }
        if step.has(JUMPS) {
            return self.jump(tables, step, (sp, chain, flags), thread);
        }
        if step.has_sites() && flags & LODGES == 0 {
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
                    if flags & HANDS_OVER != 0 {
                        is_due = thread.word(sp) != Some(last[RETURN_ADDRESS].load(Relaxed));
                        if is_due && is_in_doubt(last, sp, thread) {
                            thread.lose(step.has_sites().into());
                            is_due = false;
                        }
                    }
                    // A note that has only brought the flag must go now, since the exits may have no steps.
                    if chain.len() == 1 && flags & LODGES == 0 && last[TIMES].load(Relaxed) == 0 {
                        self.remove(&chain);
                    }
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
        let holder = if step.is_computed() { tables.holder_at(to, sp, thread).unwrap_or(0) } else { to };
        if holder == 0 {
            thread.lose(self.waiting(&chain).wrapping_add(is_due.into()));
            return self.remove(&chain);
        }
        let last = match self.part(&chain).last() {
            last if !is_due && (last.is_some() || flags == 0) => last,
            _ => self.add(chain, [sp, step.pc(), is_due.into()], thread),
        };
        last.inspect(|last| set_holder(last, holder, flags | IN_FLIGHT));
    }
}

/// A note on its way from one place to another.
#[cfg(not(rdtrace_agent))]
#[derive(Clone)]
pub struct LooseNote([u64; NOTE_WORDS]);

#[cfg(not(rdtrace_agent))]
impl LooseNote {
    pub fn sp(&self) -> u64 {
        self.0[NOTE_SP]
    }
}

#[cfg(not(rdtrace_agent))]
impl Notes<'_> {
    pub fn copies(&self) -> Vec<LooseNote> {
        self.live().iter().map(|note| LooseNote(note.each_ref().map(|word| word.load(Relaxed)))).collect()
    }

    /// The last note of the chain under `sp`, if that has jumped and passed no entry since.
    fn last_in_flight(&self, sp: u64) -> Option<&Note> {
        self.part(&self.chain(sp)).last().filter(|last| holder(last).1 & IN_FLIGHT != 0)
    }

    /// The return address of the chain under `sp`, if that has jumped and has yet to pass the first step where it leads.
    /// One that is withheld belongs to an earlier signal, and does not count.
    pub fn in_flight(&self, tables: Tables, sp: u64) -> Option<u64> {
        let last = self.last_in_flight(sp).filter(|last| last[RETURN_ADDRESS].load(Relaxed) == return_address(last))?;
        let at = holder(last).0;
        // A jump into the middle of a function passes no entry, and so keeps the flag.
        let next = tables.step_from(at).filter(|next| next.holds(at))?;
        (next.has(ENTERS) || next.function().start == at).then(|| return_address(last))
    }

    /// Withholds the chain under `sp`, which is in flight.
    pub fn withhold(&self, sp: u64) {
        self.last_in_flight(sp).inspect(|last| _ = last[RETURN_ADDRESS].fetch_or(WITHHELD, Relaxed));
    }

    /// Stops withholding the chain under `sp`, unless a new call has come there. It goes on if that `is_safe`, and is
    /// otherwise in doubt.
    pub fn release(&self, sp: u64, is_safe: bool) {
        if let Some(last) = self.last_in_flight(sp).filter(|last| last[RETURN_ADDRESS].load(Relaxed) & WITHHELD != 0) {
            last[RETURN_ADDRESS].store(return_address(last) | if is_safe { 0 } else { DOUBTED }, Relaxed);
        }
    }

    pub fn take_all(&self) -> Vec<LooseNote> {
        let copies = self.copies();
        self.set_count(0);
        copies
    }

    /// Adds a note to the end of its chain. Returns whether there was room.
    pub fn put(&self, loose: &LooseNote) -> bool {
        let fill = |note: &Note| note.iter().zip(loose.0).for_each(|(cell, word)| cell.store(word, Relaxed));
        self.insert(self.chain(loose.sp()).end).map(fill).is_some()
    }
}
