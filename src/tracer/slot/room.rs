//! Giving a slot the memory that its thread's firings need, and taking it back.
//!
//! A slot is *ready* while the target can reach all of that memory. A thread whose slot is not ready calls the helper
//! before it fires. So the helper can take memory back from any thread that is not in a firing, without stopping it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::SlotRef;
use crate::agent::layout::{MOST_PROVED_PAGES, READY, Slot, UNREADY};
use crate::unwind::cache::Trail;
use crate::vm::{Block, Private, Purpose, Shortage, Sizes, Supply};

/// How many pages' proofs fit the first table that a thread is given when its slot's own is too small.
const SOME_PROVED_PAGES: usize = 512;

impl SlotRef {
    pub fn set_ready(&self, is_ready: bool) {
        self.readiness.store(if is_ready { READY } else { UNREADY }, SeqCst);
    }

    /// Makes it ready for clauses of these sizes. Its tables and its ring must have been drained.
    pub fn prepare(&self, sizes: &Sizes) -> Result<(), Shortage> {
        let shared = self.shared.as_ref().ok_or(Shortage::Refused)?;
        shared.seen.set(Some(self.sequence.load(Relaxed)));
        self.state.prepare(sizes, &shared.pool)?;
        if sizes.walks && shared.trail.borrow().is_none() {
            self.set_trail(Some(shared.pool.take(size_of::<Trail>(), Purpose::Firing)?));
        }
        self.set_ready(true);
        Ok(())
    }

    /// Must follow a firing that the helper has run, which takes any more room from the helper's own memory.
    pub fn note_own_firing(&self) {
        if self.shared.is_some() && !self.state.is_shared() {
            self.set_ready(false);
        }
    }

    /// Switches it to its other aggregation table, and returns the one that it was using.
    pub fn flip(&self) -> usize {
        match self.pool().filter(|_| self.state.is_shared()) {
            Some(pool) => self.state.flip(pool),
            None => self.state.flip(&Private),
        }
    }

    fn set_trail(&self, block: Option<Block>) {
        self.trail.store(block.as_ref().and_then(|block| block.address).unwrap_or(0), Relaxed);
        self.shared.iter().zip([block]).for_each(|(shared, block)| _ = shared.trail.replace(block));
    }

    pub(super) fn set_proved(&self, block: Option<Block>) {
        let first = (
            self.address.map(|address| address.wrapping_add(offset_of!(Slot, first_proved) as u64)),
            size_of_val(&self.first_proved),
        );
        let (address, bytes) = block.as_ref().map_or(first, |block| (block.address, block.bytes()));
        self.proved.store(address.unwrap_or(0), Relaxed);
        self.proved_mask.store(bytes as u64 / 8 - 1, Relaxed);
        self.shared.iter().zip([block]).for_each(|(shared, block)| _ = shared.proved.replace(block));
    }

    /// Gives a thread that waits for it a larger table of proved pages.
    pub fn enlarge_proofs(&self) -> Result<(), Shortage> {
        let shared = self.shared.as_ref().ok_or(Shortage::Refused)?;
        let pages = if shared.proved.borrow().is_none() { SOME_PROVED_PAGES } else { MOST_PROVED_PAGES as usize };
        self.set_proved(Some(shared.pool.take(8 * pages, Purpose::Speed)?));
        Ok(())
    }

    /// Whether [`Self::shrink`] is worth it: the slot has memory to give back, and unless that is `urgent`, its thread has
    /// not fired since the last time that this was asked.
    pub fn can_spare(&self, urgent: bool) -> bool {
        let Some(seen) = self.shared.as_ref().map(|shared| &shared.seen).filter(|seen| seen.get().is_some()) else {
            return false;
        };
        let sequence = self.sequence.load(Relaxed);
        (seen.replace(Some(sequence)) == Some(sequence) || urgent) && self.firing().is_none()
    }

    /// Whether it holds memory for a firing that can end without the helper.
    pub fn is_busy(&self) -> bool {
        let holds_memory = self.shared.as_ref().is_some_and(|shared| shared.seen.get().is_some());
        holds_memory && self.firing().is_some() && self.call().is_none()
    }

    /// Gives back all that the next `prepare` can replace. The slot must be empty, not ready, and in no firing.
    pub fn shrink(&self) {
        self.state.shrink();
        self.set_trail(None);
        self.set_proved(None);
        self.shared.iter().for_each(|shared| shared.seen.set(None));
    }
}
