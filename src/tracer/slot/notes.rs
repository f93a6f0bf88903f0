//! The memory for a thread's notes of tail calls.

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
    new.inspect(|new| copy(new, &old)).unwrap_or(old)
}

fn copy(to: &Block, from: &Block) {
    pages::words(to).iter().zip(pages::words(from)).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
}

impl SlotRef {
    /// Gives the block of its notes, with room for one more. The block is moved to the target if there is memory for it
    /// there. The thread must be stopped, or waiting for the helper.
    pub fn place_notes(&self) -> Block {
        let old = self.notes_block.take().unwrap_or_else(|| Block::private(FIRST_BYTES));
        let bytes = old.bytes() * if Notes::new(pages::words(&old)).are_cramped() { 4 } else { 1 };
        let block = placed(old, bytes, self.pool());
        self.show_notes(block.clone());
        block
    }

    /// Takes over the notes of the slot that the thread has had so far.
    pub fn inherit_notes(&self, earlier: &SlotRef) {
        earlier.notes_block.take().into_iter().for_each(|block| self.show_notes(block));
    }

    /// A copy of its notes, if it has any. The thread must be stopped.
    pub fn copy_notes(&self) -> Option<Block> {
        let own = self.notes_block.take()?;
        self.notes_block.set(Some(own.clone()));
        (!Notes::new(pages::words(&own)).are_none()).then(|| Block::private(own.bytes())).inspect(|new| copy(new, &own))
    }

    pub fn show_notes(&self, block: Block) {
        self.notes.store(block.address.unwrap_or(ELSEWHERE), Relaxed);
        self.note_words.store(block.bytes() as u64 / 8, Relaxed);
        self.notes_block.set(Some(block));
    }
}
