//! The memory for a thread's notes of tail calls.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::SlotRef;
use crate::agent::tails::{ELSEWHERE, Notes};
use crate::tracer::jump::Pool;
use crate::tracer::pages;
use crate::vm::{Block, Purpose, Supply};

const FIRST_BYTES: usize = 1 << 10;

/// Gives a block of so many `bytes` with the contents of the `old` one. It is in the `pool` if there is memory for it there.
pub fn placed(old: Block, bytes: usize, pool: Option<&Pool>) -> Block {
    let grows = bytes > old.bytes();
    let pool = pool.filter(|_| grows || old.address.is_none());
    let new =
        pool.and_then(|pool| pool.take(bytes, Purpose::Firing).ok()).or_else(|| grows.then(|| Block::private(bytes)));
    new.inspect(|new| copy(new, pages::words(&old))).unwrap_or(old)
}

fn copy(to: &Block, from: &[AtomicU64]) {
    pages::words(to).iter().zip(from).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
}

/// A block for notes that begins with these words.
pub fn first_block(words: &[AtomicU64]) -> Block {
    let block = Block::private(FIRST_BYTES);
    copy(&block, words);
    block
}

/// Gives a block with the notes of the `old` one and room for one more, as [`placed`] does.
pub fn with_room(old: Block, pool: Option<&Pool>) -> Block {
    let bytes = old.bytes() * if within(Some(&old)).are_cramped() { 4 } else { 1 };
    placed(old, bytes, pool)
}

pub fn within(block: Option<&Block>) -> Notes<'_> {
    Notes::new(block.map_or(&[], pages::words))
}

/// Tells the agent where a block of notes is.
pub fn show(block: &Block, address: &AtomicU64, words: &AtomicU64) {
    address.store(block.address.unwrap_or(ELSEWHERE), Relaxed);
    words.store(block.bytes() as u64 / 8, Relaxed);
}

impl SlotRef {
    /// The block of its notes, if it has ever had any.
    pub fn notes_block(&self) -> Option<Block> {
        self.notes_block.borrow().clone()
    }

    /// Gives the block of its notes, with room for one more. The block is moved to the target if there is memory for it
    /// there. The thread must be stopped, or waiting for the helper.
    pub fn place_notes(&self) -> Block {
        let block = with_room(self.notes_block.take().unwrap_or_else(|| first_block(&[])), self.pool());
        self.show_notes(block.clone());
        block
    }

    /// Takes over the notes of the slot that the thread has had so far.
    pub fn inherit_notes(&self, earlier: &SlotRef) {
        earlier.notes_block.take().into_iter().for_each(|block| self.show_notes(block));
    }

    fn show_notes(&self, block: Block) {
        show(&block, &self.notes, &self.note_words);
        self.notes_block.replace(Some(block));
    }

    pub fn show_home(&self, home: Range<u64>) {
        self.home.end.store(home.end, Relaxed);
        self.home.start.store(home.start, Relaxed);
    }
}
