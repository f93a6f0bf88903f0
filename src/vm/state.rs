//! What persists between firings. All zeroes is the initial state, there are no pointers, and a page is touched only
//! when it is needed.

use core::sync::atomic::AtomicU32;

use super::bytes::{Buffer, Word};
use super::table::Table;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Room for `self->` and `this->` variables.
pub const VARIABLE_BYTES: usize = 512 * KIB;
/// Room for global variables other than associative arrays.
pub const GLOBAL_BYTES: usize = 4 * MIB;
/// The most that `scratchsize` may ask for.
pub const ALLOCA_BYTES: usize = 128 * KIB;
/// The most that `nspec` may ask for.
pub const SPECULATIONS: usize = 1 << 16;
/// Room for the strings that one clause makes.
const TEMPORARY_BYTES: usize = 512 * KIB;
const COPYIN_BYTES: usize = 256 * KIB;
const KEY_BYTES: usize = 256 * KIB;
const RECORD_BYTES: usize = 256 * KIB;
pub(super) const RING_WORDS: usize = 512 * KIB / 8;

/// The words that hold `bytes`, and a few cache lines more: the busy starts of buffers must not share a cache set.
const fn padded(bytes: usize) -> usize {
    bytes / 8 + 40
}

pub(super) type AggregationTable = Table<{ MIB / 8 }, { MIB / 16 }>;
pub(super) type ThreadArrays = Table<{ 16 * MIB / 8 }, { 16 * MIB / 16 }>;
pub(super) type GlobalArrays = Table<{ 128 * MIB / 8 }, { 128 * MIB / 16 }>;

/// Where a string's entry in an aggregation was last found. See the module `hints`.
#[repr(C)]
pub struct Hint {
    /// The complement of the thread's selector, which changes whenever an entry may have gone.
    pub tag: AtomicU32,
    /// The entry's offset in the heap times `hints::LENGTHS`, plus the string's length.
    pub place: AtomicU32,
}

pub type Hints = [Hint; 4096];

/// What a firing has had to leave out.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    Record,
    DynamicVariable,
    Aggregation,
    CutString,
    Speculation,
}

/// One thread's part. Firings never nest on it.
#[repr(C, align(64))]
pub struct ThreadState {
    /// The low bit selects the aggregation table in use, and the others count drains. Only the tracer changes it.
    pub(super) selector: Word,
    /// How many words the VM has put in the ring.
    pub(super) head: Word,
    /// The firing's `timestamp`, or 0 until it is first read.
    pub(super) time: Word,
    /// Indexed by [`Loss`].
    pub(super) losses: [Word; 5],
    pub(super) registers: [Word; 256],
    /// How many words the tracer has taken from the ring.
    pub(super) tail: Word,
    /// The arguments of the `ERROR` probe.
    pub(super) error: [Word; 6],
    /// The `TextHandle` in which `strtok` goes on.
    pub(super) strtok: Word,
    pub(super) random: Word,
    pub(super) hints: Hints,
    pub(super) key: [Word; padded(KEY_BYTES)],
    /// Variables, then temporaries.
    pub(super) memory: [Word; padded(VARIABLE_BYTES + TEMPORARY_BYTES)],
    pub(super) copyin: [Word; padded(COPYIN_BYTES)],
    pub(super) alloca: [Word; padded(ALLOCA_BYTES)],
    /// The record being made, which reaches the ring only if its clause ends without a fault.
    pub(super) record: [Word; padded(RECORD_BYTES)],
    pub(super) ring: [Word; RING_WORDS],
    pub(super) aggregations: [AggregationTable; 2],
    pub(super) arrays: ThreadArrays,
}

impl ThreadState {
    #[inline(always)]
    pub(super) fn memory(&self) -> Buffer<'_> {
        Buffer::new(&self.memory)
    }

    #[inline(always)]
    pub(super) fn register(&self, number: u8) -> &Word {
        &self.registers[usize::from(number)]
    }

    #[inline(always)]
    pub(super) fn variable(&self, offset: u32) -> &Word {
        &self.memory[offset as usize % VARIABLE_BYTES / 8]
    }

    #[cold]
    pub(super) fn count(&self, loss: Loss) {
        self.losses[loss as usize].fetch_add(1);
    }
}

/// The part that all threads use at once, without a lock.
#[repr(C, align(64))]
pub struct GlobalState {
    /// The highest speculation id ever given out.
    pub(super) highest_speculation: Word,
    pub(super) memory: [Word; padded(GLOBAL_BYTES)],
    /// Each counts up as it is taken and freed, so it is odd while in use.
    pub(super) speculations: [Word; SPECULATIONS],
    pub(super) arrays: GlobalArrays,
}

impl GlobalState {
    #[inline(always)]
    pub(super) fn memory(&self) -> Buffer<'_> {
        Buffer::new(&self.memory)
    }

    #[inline(always)]
    pub(super) fn variable(&self, offset: u32) -> &Word {
        &self.memory[offset as usize % GLOBAL_BYTES / 8]
    }
}
