//! The memory for the notes of a process's goroutines, as [`crate::agent::roaming`] describes it.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::agent::roaming::{MOST_SEGMENTS, segment_words};
use crate::agent::tails::ELSEWHERE;
use crate::tracer::pages;
use crate::tracer::slot::{SlotRef, notes};
use crate::vm::Block;

#[derive(Default)]
pub struct Segments(Vec<Block>);

impl Segments {
    /// Adds a segment, if there may be one more.
    pub fn grow(&mut self) {
        let position = self.0.len();
        self.0.extend((position < MOST_SEGMENTS).then(|| Block::private(8 * segment_words(position))));
    }

    /// Gives the segments, after showing them to the thread that has this `slot`. Those that only the helper has are first
    /// moved to the target, if there is memory for them there.
    pub fn place(&mut self, slot: &SlotRef) -> Vec<Block> {
        if self.0.is_empty() {
            self.grow();
        }
        let mut next = 0;
        for block in self.0.iter_mut().rev() {
            pages::words(block)[0].store(next, Release);
            *block = notes::placed(block.clone(), block.bytes(), slot.pool());
            next = block.address.unwrap_or(ELSEWHERE);
        }
        slot.roaming_notes.store(next, Relaxed);
        self.0.clone()
    }
}
