//! The notes of tail calls (see [`super::tails`]) for frames that *roam*: a goroutine's, which move with it to other threads,
//! and to other addresses as its stack grows.
//!
//! Such a frame is known by its stack and its depth there. A process has one hash table of them, in which each entry holds
//! the chain of one frame. Only the frame's own goroutine uses an entry, so only the claim to one needs care. The table
//! grows by *segments*, which never move once the agent has them. The first word of each leads the agent to the next.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::tails::{NOTE_WORDS, Notes};

pub const MOST_SEGMENTS: usize = 16;
/// Go's wrappers jump straight to the method, so only assembly makes a chain of more than one.
const LONGEST_CHAIN: usize = 4;
/// An entry is the frame's depth, the count of its notes, and the notes.
const ENTRY_WORDS: usize = 2 + LONGEST_CHAIN * NOTE_WORDS;
/// A bucket is the stacks of its entries, with 0 for a free one, and then the entries.
const WAYS: usize = 8;
const BUCKET_WORDS: usize = WAYS * (1 + ENTRY_WORDS);

/// The size of the segment at this position. Each is four times the last, up to 3 MB.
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

/// An entry in use. It is given up when this is dropped, if it has no notes by then.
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

impl Roamer {
    /// The entries of one segment that this frame may have.
    #[inline(always)]
    fn ways(self, segment: &[AtomicU64]) -> impl Iterator<Item = (&AtomicU64, &[AtomicU64; ENTRY_WORDS])> {
        let buckets = segment.get(1..).unwrap_or_default().as_chunks::<BUCKET_WORDS>().0;
        let hash = (self.stack ^ self.depth.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let bucket = buckets.get((hash.wrapping_mul(buckets.len() as u64) >> 32) as usize);
        let (stacks, entries) = bucket.and_then(|bucket| bucket.split_at_checked(WAYS)).unwrap_or_default();
        stacks.iter().zip(entries.as_chunks().0)
    }

    /// Finds the frame's entry.
    #[inline(always)]
    pub fn find<'a>(self, segment: &'a [AtomicU64]) -> Option<Entry<'a>> {
        let (stack, [_, words @ ..]) = (self.ways(segment))
            .find(|(stack, [depth, ..])| stack.load(Relaxed) == self.stack && depth.load(Relaxed) == self.depth)?;
        let notes = Notes::new(words);
        notes.move_to(self.sp);
        Some(Entry { stack, notes })
    }

    /// Takes a free entry for a frame that has none.
    #[inline(always)]
    pub fn claim<'a>(self, segment: &'a [AtomicU64]) -> Option<Entry<'a>> {
        let takes = |stack: &AtomicU64| {
            stack.load(Relaxed) == 0 && stack.compare_exchange(0, self.stack, Acquire, Relaxed).is_ok()
        };
        let (stack, [depth, words @ ..]) = self.ways(segment).find(|(stack, _)| takes(stack))?;
        depth.store(self.depth, Relaxed);
        Some(Entry { stack, notes: Notes::new(words) })
    }
}
