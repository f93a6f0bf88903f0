//! The store of the global variables.

use super::sweeping::{Kept, most_words};
use super::{Block, Pointer, Private, Shortage, State, Store, Supply};
use crate::vm::sizes::Sizes;
use crate::vm::state::{GlobalState, Nothing};

pub type GlobalStore = Store<GlobalState>;

const MEMORY: usize = 0;
const SPECULATIONS: usize = 1;
const ARRAYS: usize = 2;

/// The most bytes in the heap of the global arrays.
const MOST_ARRAY_BYTES: u64 = 128 << 20;

// SAFETY: it is made of words, and aligned to 64.
unsafe impl State for GlobalState {
    const PARTS: usize = 3;

    fn pointer(&self, part: usize) -> Pointer<'_> {
        [Pointer::Area(&self.memory), Pointer::Area(&self.speculations), Pointer::Arrays(&self.arrays)][part]
    }

    fn nothing(&self) -> &Nothing {
        &self.nothing
    }
}

impl Default for GlobalStore {
    fn default() -> GlobalStore {
        Store::empty(None)
    }
}

impl GlobalStore {
    /// A store for a target that keeps its `GlobalState` in `mirror`.
    pub fn mirrored(mirror: Block) -> GlobalStore {
        Store::empty(Some(mirror))
    }

    /// Whether clauses of these sizes can fire on it.
    pub fn fits(&self, sizes: &Sizes) -> bool {
        self.words(MEMORY) * 8 >= sizes.global_bytes && self.words(SPECULATIONS) >= sizes.speculations
    }

    /// Makes it fit clauses of these sizes. No firing may be using it.
    pub fn fit(&self, sizes: &Sizes, supply: &dyn Supply) -> Result<(), Shortage> {
        self.reserve(MEMORY, sizes.global_bytes, supply)?;
        self.reserve(SPECULATIONS, 8 * sizes.speculations, supply)
    }

    /// Makes room for `bytes` more in the arrays. Every firing that uses them must have ended, or be waiting for the
    /// tracer.
    pub fn compact(&self, bytes: usize, dynvarsize: u64, supply: &dyn Supply) -> Result<(), Shortage> {
        self.sweep(ARRAYS, bytes, dynvarsize.min(MOST_ARRAY_BYTES), supply)
    }

    /// Replaces all of `other`, which no firing may be using.
    pub fn copy_to(&self, other: &GlobalStore, supply: &dyn Supply) -> Result<(), Shortage> {
        self.copy_part(ARRAYS, other, supply)?;
        self.copy_variables_to(other, supply)
    }

    /// The same for all but the arrays.
    pub fn copy_variables_to(&self, other: &GlobalStore, supply: &dyn Supply) -> Result<(), Shortage> {
        [MEMORY, SPECULATIONS].into_iter().try_for_each(|part| self.copy_part(part, other, supply))
    }

    /// How many words the elements take, with those that have been freed since the last sweep.
    pub fn array_words(&self) -> u64 {
        self.state().arrays.used().get()
    }

    /// Adds the `wanted` elements of `other` to a store of the tracer's own, which has none of their keys. Gives the
    /// number that `dynvarsize` has no room for. `wanted` is shown an element's header and its key.
    pub fn add_elements(&self, other: &GlobalStore, dynvarsize: u64, wanted: impl Fn(&[u64]) -> bool) -> u64 {
        let (mut kept, limit) = (Kept::of(&self.state().arrays, |_| true), dynvarsize.min(MOST_ARRAY_BYTES));
        let dropped = kept.extend(&other.state().arrays, most_words(limit), wanted);
        self.replace_elements(&kept, limit);
        dropped
    }

    /// Removes the elements that are not `wanted` from a store of the tracer's own.
    pub fn retain_elements(&self, wanted: impl Fn(&[u64]) -> bool) {
        let arrays = &self.state().arrays;
        self.replace_elements(&Kept::of(arrays, wanted), 8 * arrays.heap().len() as u64);
    }

    fn replace_elements(&self, kept: &Kept, limit: u64) {
        // The tracer's memory always holds them, so an error says only that no room is left for more.
        let _ = self.refill(ARRAYS, kept, (0, limit), &Private);
    }
}
