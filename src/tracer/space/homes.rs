//! Deciding where the notes of a frame's tail calls are kept, unless it is a goroutine's.
//!
//! A thread's own notes are the cheapest, but no other thread sees them. So each thread has a [`Home`], which grows to take
//! in every frame at which the thread takes a step. A coroutine that comes from another thread makes two homes meet. All
//! the threads then lose theirs, and every frame roams from there on.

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
    are_lost: bool,
    /// How many notes have been dropped for want of room, as they moved.
    pub dropped: u64,
}

impl Homes {
    /// Gives the threads that had one. Their notes must be moved to the table before any thread is shown [`Home::LOST`].
    pub fn lose(&mut self) -> Vec<i32> {
        self.are_lost = true;
        self.ranges.drain().map(|(tid, _)| tid).collect()
    }

    /// Gives the thread's home once it holds `sp`, and whether it had to grow for that.
    fn stretch(&mut self, tid: i32, sp: u64) -> Option<(Range<u64>, bool)> {
        let part = sp / PART * PART..(sp / PART * PART).saturating_add(PART);
        let home = match self.ranges.get(&tid) {
            Some(home) if home.contains(&sp) => return Some((home.clone(), false)),
            Some(home) => home.start.min(part.start)..home.end.max(part.end),
            None => part,
        };
        let meets = |(&other, its): (&i32, &Range<u64>)| other != tid && its.start < home.end && home.start < its.end;
        if self.are_lost || self.ranges.iter().any(meets) {
            return None;
        }
        self.ranges.insert(tid, home.clone());
        Some((home, true))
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
        let stretched = if id.pid == self.pid { self.homes.stretch(id.tid, sp) } else { Some((0..u64::MAX, false)) };
        let Some((home, has_grown)) = stretched else { return false };
        if has_grown {
            self.homes.give(slot, self.roaming_notes.take_within(home.clone()).collect());
        }
        slot.show_home(home);
        true
    }

    /// Moves a thread's own notes to the table. It must not be using them.
    pub fn evict(&mut self, slot: &SlotRef) {
        self.homes.dropped += self.roaming_notes.take_from(slot);
    }

    /// Has a thread use the table by itself, once the homes are lost.
    pub fn let_roam(&mut self, slot: &SlotRef) {
        // A firing that took too long to be waited for may have left a note.
        self.evict(slot);
        slot.show_home(Home::LOST..Home::LOST);
    }

    /// Keeps the notes of a thread that has ended, for the coroutines that have outlived it.
    pub(super) fn vacate(&mut self, thread: &Thread) {
        let had_home = self.homes.ranges.remove(&thread.id.tid).is_some();
        if let Some(slot) = thread.slot.as_ref().filter(|_| had_home && !self.threads.is_empty()) {
            self.evict(slot);
        }
    }

    /// Copies of the notes that the thread with this `slot` may come to, which must be stopped.
    pub fn copy_notes(&self, slot: &SlotRef) -> Vec<LooseNote> {
        notes::within(slot.notes_block().as_ref()).copies().into_iter().chain(self.roaming_notes.copies()).collect()
    }

    /// Gives notes to the one thread of a new process.
    pub fn settle_in(&mut self, id: ThreadId, slot: &SlotRef, loose: Vec<LooseNote>) {
        loose.iter().for_each(|note| _ = self.house(id, slot, note.sp()));
        self.homes.give(slot, loose);
    }
}
