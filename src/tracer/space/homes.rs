//! Deciding where the notes of a frame's tail calls are kept, unless it is a goroutine's.
//!
//! A thread's own notes are the cheapest, but no other thread sees them. So each thread has a [`Home`], which grows to take
//! in every frame at which the thread takes a step. A coroutine that comes from another thread makes two homes meet. All
//! the threads then lose theirs, and every frame roams from there on. The same happens when a thread has many suspended
//! coroutines, since its own notes are in a sorted list that is quick to change only at its end.

use std::cmp::Reverse;
use std::ops::Range;

use hashbrown::HashMap;

use super::Space;
use crate::agent::layout::Home;
use crate::agent::tails::LooseNote;
use crate::tracer::ids::ThreadId;
use crate::tracer::slot::{SlotRef, notes};
use crate::tracer::thread::Thread;

/// A home grows by whole parts of this size. With larger ones, those of threads with small stacks would meet.
const PART: u64 = 16 << 10;

#[derive(Default)]
pub struct Homes {
    /// By the ids of their threads. The child of a `vfork` has none here, since it runs in its parent's frames.
    ranges: HashMap<i32, Range<u64>>,
    /// The homes of threads that have ended with notes, which coroutines may still need. A home that meets one takes it in.
    vacant: Vec<(Range<u64>, Vec<LooseNote>)>,
    are_lost: bool,
    /// How many notes have been dropped for want of room, as they moved.
    pub dropped: u64,
}

fn hull(one: Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

fn take_notes(slot: &SlotRef) -> Vec<LooseNote> {
    notes::within(slot.notes_block().as_ref()).take_all()
}

fn is_crowded(slot: &SlotRef, sp: u64) -> bool {
    let block = slot.notes_block();
    let own = notes::within(block.as_ref());
    own.crowd(&own.chain(sp))
}

impl Homes {
    /// Gives the threads that had one. Their notes must be moved to the table before any thread is shown [`Home::LOST`].
    pub fn lose(&mut self) -> Vec<i32> {
        self.are_lost = true;
        self.ranges.drain().map(|(tid, _)| tid).collect()
    }

    /// Gives the home of the thread with this id and `slot`, once it holds `sp`. Gives `None` if the homes must be lost.
    fn stretch(&mut self, tid: i32, slot: &SlotRef, sp: u64) -> Option<Range<u64>> {
        let own = self.ranges.get(&tid);
        if is_crowded(slot, sp) {
            return None;
        } else if self.are_lost || own.is_some_and(|home| home.contains(&sp)) {
            return own.cloned();
        }
        let part = sp / PART * PART..(sp / PART * PART).saturating_add(PART);
        let needed = own.into_iter().fold(part, hull);
        let meets = |other: &Range<u64>| other.start < needed.end && needed.start < other.end;
        if self.ranges.iter().any(|(&other, its)| other != tid && meets(its)) {
            return None;
        }
        let (ranges, notes): (Vec<_>, Vec<_>) = self.vacant.extract_if(.., |(range, _)| meets(range)).unzip();
        self.give(slot, notes.into_iter().flatten().collect());
        let home = ranges.iter().fold(needed, hull);
        self.ranges.insert(tid, home.clone());
        Some(home)
    }

    /// Keeps the notes of a thread that has ended.
    pub(super) fn vacate(&mut self, thread: &Thread) {
        let left = self.ranges.remove(&thread.id.tid).zip(thread.slot.as_ref().map(take_notes));
        self.vacant.extend(left.filter(|(_, notes)| !notes.is_empty()));
    }

    fn give(&mut self, slot: &SlotRef, mut loose: Vec<LooseNote>) {
        // In this order most are added at the end, and each chain stays as it is.
        loose.sort_by_key(|note| Reverse(note.sp()));
        self.dropped += loose.iter().filter(|note| !notes::within(Some(&slot.place_notes())).put(note)).count() as u64;
    }
}

impl Space {
    /// Makes the frame at `sp` part of a thread's home, if it can be. The thread must not be running.
    pub fn house(&mut self, id: ThreadId, slot: &SlotRef, sp: u64) -> bool {
        let home = if id.pid == self.pid { self.homes.stretch(id.tid, slot, sp) } else { Some(0..u64::MAX) };
        home.map(|home| slot.show_home(home)).is_some()
    }

    /// Moves a thread's own notes to the table, with those of any vacant homes. It must not be using them.
    pub fn evict(&mut self, slot: &SlotRef) {
        let loose = self.homes.vacant.drain(..).flat_map(|(_, notes)| notes).chain(take_notes(slot));
        let dropped = loose.filter(|note| !self.roaming_notes.put(note, slot)).count();
        self.homes.dropped += dropped as u64;
    }

    /// Has a thread use the table by itself, once the homes are lost.
    pub fn let_roam(&mut self, slot: &SlotRef) {
        // A firing that took too long to be waited for may have left a note.
        self.evict(slot);
        slot.show_home(Home::LOST..Home::LOST);
    }

    /// Copies of the notes that the thread with this `slot` may come to, which must be stopped.
    pub fn copy_notes(&self, slot: &SlotRef) -> Vec<LooseNote> {
        let own = notes::within(slot.notes_block().as_ref()).copies();
        let vacant = self.homes.vacant.iter().flat_map(|(_, notes)| notes).cloned();
        own.into_iter().chain(vacant).chain(self.roaming_notes.copies()).collect()
    }

    /// Gives notes to the one thread of a new process.
    pub fn settle_in(&mut self, id: ThreadId, slot: &SlotRef, loose: Vec<LooseNote>) {
        loose.iter().for_each(|note| _ = self.house(id, slot, note.sp()));
        self.homes.give(slot, loose);
    }
}
