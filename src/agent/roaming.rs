//! The notes of tail calls (see [`super::tails`]) for frames that *roam* to other threads.
//!
//! A goroutine's frame also moves as its stack grows, so it is known by its stack and its depth there. Any other is known by
//! its address, and roams only once the threads of its process have lost their [homes](super::layout::Home).
//!
//! A process has one hash table of such frames, in which each *seat* holds the chain of one. Only the thread that runs a
//! frame uses its seat, so only the claim to one needs care. The table grows by *segments*, which never move once the
//! agent has them. The first word of each leads the agent to the next. A seat whose chain outgrows it gets an *annex* from
//! the helper, and keeps its notes there from then on.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::tails::{NOTE_WORDS, Notes};

pub const MOST_SEGMENTS: usize = 16;
const NOTES_IN_SEAT: usize = 4;
/// A seat is the frame's depth, three words for its annex, the count of its notes, and the notes.
const SEAT_WORDS: usize = 5 + NOTES_IN_SEAT * NOTE_WORDS;
/// A bucket is the stacks of its seats, with 0 for a free one, and then the seats.
const WAYS: usize = 8;
const BUCKET_WORDS: usize = WAYS * (1 + SEAT_WORDS);
/// A frame that is known by its address has that, with this bit, in place of a stack.
const BY_ADDRESS: u64 = 1 << 63;

/// The size of the segment at this position. Each is four times the last, up to 3.4 MB.
pub fn segment_words(position: usize) -> usize {
    1 + ((8 * BUCKET_WORDS) << (2 * position.min(4)))
}

#[derive(Clone, Copy)]
pub struct Roamer {
    /// The address of the runtime's description of its stack.
    pub stack: u64,
    pub depth: u64,
    /// Where it is now.
    pub sp: u64,
}

#[derive(Clone, Copy)]
pub struct Seat<'a> {
    stack: &'a AtomicU64,
    words: &'a [AtomicU64; SEAT_WORDS],
}

impl<'a> Seat<'a> {
    /// The address of its annex or 0, the count of the words there, and the helper's number for it.
    #[inline(always)]
    pub fn annex(self) -> [&'a AtomicU64; 3] {
        [&self.words[1], &self.words[2], &self.words[3]]
    }

    /// The words of its notes, while it has no annex.
    #[inline(always)]
    pub fn own_words(self) -> &'a [AtomicU64] {
        &self.words[4..]
    }

    /// Takes it into use, for a frame that is now at `sp` and has its notes in `words`.
    #[inline(always)]
    pub fn enter(self, words: &'a [AtomicU64], sp: u64) -> Entry<'a> {
        let notes = Notes::new(words);
        notes.move_to(sp);
        Entry { stack: self.stack, notes }
    }
}

/// A seat in use. It is given up when this is dropped, if it has no notes by then.
pub struct Entry<'a> {
    stack: &'a AtomicU64,
    pub notes: Notes<'a>,
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.notes.are_none() {
            self.stack.store(0, Release);
        }
    }
}

type Bucket = [AtomicU64; BUCKET_WORDS];

#[inline(always)]
fn buckets(segment: &[AtomicU64]) -> &[Bucket] {
    segment.get(1..).unwrap_or_default().as_chunks().0
}

#[inline(always)]
fn seats_in(bucket: &Bucket) -> impl Iterator<Item = Seat<'_>> {
    let (stacks, seats) = bucket.split_at(WAYS);
    stacks.iter().zip(seats.as_chunks().0).map(|(stack, words)| Seat { stack, words })
}

/// The seats of a segment whose frames are known by their addresses.
#[cfg(not(rdtrace_agent))]
pub fn seats_by_address(segment: &[AtomicU64]) -> impl Iterator<Item = Seat<'_>> {
    buckets(segment).iter().flat_map(seats_in).filter(|seat| seat.stack.load(Relaxed) & BY_ADDRESS != 0)
}

#[cfg(not(rdtrace_agent))]
impl<'a> Seat<'a> {
    /// How many seats come before it in its `segment`.
    pub fn position(self, segment: &[AtomicU64]) -> usize {
        let word = (core::ptr::from_ref(self.stack).addr() - buckets(segment).as_ptr().addr()) / size_of::<u64>();
        word / BUCKET_WORDS * WAYS + word % BUCKET_WORDS
    }

    pub fn at(segment: &'a [AtomicU64], position: usize) -> Option<Seat<'a>> {
        seats_in(buckets(segment).get(position / WAYS)?).nth(position % WAYS)
    }
}

impl Roamer {
    /// The frame at `sp`, on a stack that never moves.
    #[inline(always)]
    pub fn at(sp: u64) -> Roamer {
        Roamer { stack: sp | BY_ADDRESS, depth: 0, sp }
    }

    /// The seats of one segment that this frame may have.
    #[inline(always)]
    fn ways(self, segment: &[AtomicU64]) -> Option<impl Iterator<Item = Seat<'_>>> {
        let buckets = buckets(segment);
        let hash = (self.stack ^ self.depth.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        buckets.get((hash.wrapping_mul(buckets.len() as u64) >> 32) as usize).map(seats_in)
    }

    /// Finds the frame's seat.
    #[inline(always)]
    pub fn find(self, segment: &[AtomicU64]) -> Option<Seat<'_>> {
        (self.ways(segment)?)
            .find(|seat| seat.stack.load(Relaxed) == self.stack && seat.words[0].load(Relaxed) == self.depth)
    }

    /// Takes a free seat for a frame that has none.
    #[inline(always)]
    pub fn claim(self, segment: &[AtomicU64]) -> Option<Seat<'_>> {
        let takes = |Seat { stack, .. }: &Seat| {
            stack.load(Relaxed) == 0 && stack.compare_exchange(0, self.stack, Acquire, Relaxed).is_ok()
        };
        self.ways(segment)?.find(takes).inspect(|seat| seat.words[0].store(self.depth, Relaxed))
    }
}
