//! The memory for the notes of a process's frames that roam, as [`crate::agent::roaming`] describes it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::agent::roaming::{Entry, MOST_SEGMENTS, Roamer, Seat, seats, segment_words};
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
    roamer: Roamer,
    segments: Vec<Block>,
    annex: Option<Block>,
}

fn words(segments: &[Block]) -> impl Iterator<Item = &[AtomicU64]> {
    segments.iter().enumerate().map(|(position, block)| &pages::words(block)[..segment_words(position)])
}

fn find(segments: &[Block], roamer: Roamer) -> Option<Seat<'_>> {
    words(segments).find_map(|segment| roamer.find(segment))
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
        let seat = find(&self.segments, self.roamer)?;
        Some(seat.enter(note_words(seat, self.annex.as_ref()), self.roamer.sp))
    }
}

impl Table {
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
        let claim = |segments: &[Block]| words(segments).any(|segment| roamer.claim(segment).is_some());
        if needs_one && find(&self.segments, roamer).is_none() && !claim(&self.segments) {
            self.grow();
            claim(&self.segments);
            self.place(slot);
        }
        let seat = find(&self.segments, roamer)?;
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
        Some(Booking { roamer, segments: self.segments.clone(), annex })
    }

    fn words_of<'a>(&'a self, seat: Seat<'a>) -> &'a [AtomicU64] {
        note_words(seat, self.annexes.get(annex_position(seat)))
    }

    /// The notes of the frame at `sp`, for reading.
    pub fn notes_at(&self, sp: u64) -> Option<Notes<'_>> {
        find(&self.segments, Roamer::at(sp)).map(|seat| Notes::new(self.words_of(seat)))
    }

    fn seats_within(&self, range: Range<u64>) -> impl Iterator<Item = (Seat<'_>, u64)> {
        let all = words(&self.segments).flat_map(seats);
        all.filter_map(move |seat| Some((seat, seat.address().filter(|sp| range.contains(sp))?)))
    }

    /// Copies of the notes of all the frames that are known by their addresses.
    pub fn copies(&self) -> impl Iterator<Item = LooseNote> {
        self.seats_within(0..u64::MAX).flat_map(|(seat, _)| Notes::new(self.words_of(seat)).copies())
    }

    /// Takes out the notes of the frames in `range`, which no thread may be using.
    pub fn take_within(&self, range: Range<u64>) -> impl Iterator<Item = LooseNote> {
        self.seats_within(range).flat_map(|(seat, sp)| seat.enter(self.words_of(seat), sp).notes.take_all())
    }

    /// Takes in the own notes of the thread that has this `slot`. Gives the count of those that there is no room for.
    pub fn take_from(&mut self, slot: &SlotRef) -> u64 {
        let mut put = |note: &LooseNote| {
            let booking = self.book(Roamer::at(note.sp()), true, slot);
            booking.as_ref().and_then(Booking::entry).is_some_and(|entry| entry.notes.put(note))
        };
        notes::within(slot.notes_block().as_ref()).take_all().iter().filter(|note| !put(note)).count() as u64
    }
}
