//! The store of the global variables.

use super::{Block, Pointer, Shortage, State, Store, Supply};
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
        [ARRAYS, MEMORY, SPECULATIONS].into_iter().try_for_each(|part| self.copy_part(part, other, supply))
    }
}
