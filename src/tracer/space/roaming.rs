//! The memory for the notes of a process's frames that roam, as [`crate::agent::roaming`] describes it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::agent::roaming::{Entry, MOST_SEGMENTS, Roamer, Seat, seats_by_address, segment_words};
use crate::agent::tails::{ELSEWHERE, LooseNote, Notes};
use crate::tracer::pages;
use crate::tracer::slot::{SlotRef, notes};
use crate::vm::Block;

#[derive(Default)]
pub struct Table {
    segments: Vec<Block>,
    annexes: Vec<Block>,
}

/// Keeps the memory of one frame's seat while its step is taken.
pub struct Booking {
    sp: u64,
    segment: Block,
    /// The position of the seat in that.
    seat: usize,
    annex: Option<Block>,
}

fn words(segments: &[Block]) -> impl Iterator<Item = &[AtomicU64]> {
    segments.iter().enumerate().map(|(position, block)| &pages::words(block)[..segment_words(position)])
}

/// The first seat that `pick` gives, with the position of its segment.
fn search<'a>(segments: &'a [Block], pick: impl Fn(&'a [AtomicU64]) -> Option<Seat<'a>>) -> Option<(usize, Seat<'a>)> {
    words(segments).enumerate().find_map(|(position, segment)| Some((position, pick(segment)?)))
}

fn note_words<'a>(seat: Seat<'a>, annex: Option<&'a Block>) -> &'a [AtomicU64] {
    annex.map_or(seat.own_words(), pages::words)
}

/// The position of a seat's annex among the table's. A seat that has none gives one that is out of bounds.
fn annex_position(seat: Seat) -> usize {
    (seat.annex()[2].load(Relaxed) as usize).wrapping_sub(1)
}

impl Booking {
    pub fn entry(&self) -> Option<Entry<'_>> {
        let seat = Seat::at(pages::words(&self.segment), self.seat)?;
        Some(seat.enter(note_words(seat, self.annex.as_ref()), self.sp))
    }
}

impl Table {
    pub fn is_in_use(&self) -> bool {
        !self.segments.is_empty()
    }

    /// Adds a segment, if there may be one more.
    fn grow(&mut self) {
        let position = self.segments.len();
        self.segments.extend((position < MOST_SEGMENTS).then(|| Block::private(8 * segment_words(position))));
    }

    /// Shows the segments to the thread that has this `slot`. Those that only the helper has are first moved to the target,
    /// if there is memory for them there.
    fn place(&mut self, slot: &SlotRef) {
        if self.segments.is_empty() {
            self.grow();
        }
        let mut next = 0;
        for block in self.segments.iter_mut().rev() {
            pages::words(block)[0].store(next, Release);
            *block = notes::placed(block.clone(), block.bytes(), slot.pool());
            next = block.address.unwrap_or(ELSEWHERE);
        }
        slot.roaming_notes.store(next, Relaxed);
    }

    /// Finds the seat of a frame of the thread that has this `slot`, and gives it room for one more note. A frame that has
    /// no seat gets one if it `needs_one`, unless the table is full.
    pub fn book(&mut self, roamer: Roamer, needs_one: bool, slot: &SlotRef) -> Option<Booking> {
        self.place(slot);
        let (position, seat) = match search(&self.segments, |segment| roamer.find(segment)) {
            Some(found) => found,
            None if !needs_one => return None,
            None if let Some(claimed) = search(&self.segments, |segment| roamer.claim(segment)) => claimed,
            None => {
                self.grow();
                self.place(slot);
                search(&self.segments, |segment| roamer.claim(segment))?
            }
        };
        let [address, count, number] = seat.annex();
        if annex_position(seat) >= self.annexes.len() && Notes::new(seat.own_words()).are_cramped() {
            self.annexes.push(notes::first_block(seat.own_words()));
            number.store(self.annexes.len() as u64, Relaxed);
        }
        let annex = self.annexes.get_mut(annex_position(seat)).map(|annex| {
            *annex = notes::with_room(annex.clone(), slot.pool());
            notes::show(annex, address, count);
            annex.clone()
        });
        let segment = &self.segments[position];
        Some(Booking { sp: roamer.sp, segment: segment.clone(), seat: seat.position(pages::words(segment)), annex })
    }

    fn notes_of<'a>(&'a self, seat: Seat<'a>) -> Notes<'a> {
        Notes::new(note_words(seat, self.annexes.get(annex_position(seat))))
    }

    /// The notes of the frame at `sp`, to which none may be added.
    pub fn notes_at(&self, sp: u64) -> Option<Notes<'_>> {
        search(&self.segments, |segment| Roamer::at(sp).find(segment)).map(|(_, seat)| self.notes_of(seat))
    }

    /// Copies of the notes of all the frames that are known by their addresses.
    pub fn copies(&self) -> impl Iterator<Item = LooseNote> {
        let seats = words(&self.segments).flat_map(seats_by_address);
        seats.flat_map(|seat| self.notes_of(seat).copies())
    }

    /// Adds a note for the thread that has this `slot`. Returns whether there was room.
    pub fn put(&mut self, note: &LooseNote, slot: &SlotRef) -> bool {
        let booking = self.book(Roamer::at(note.sp()), true, slot);
        booking.as_ref().and_then(Booking::entry).is_some_and(|entry| entry.notes.put(note))
    }
}
