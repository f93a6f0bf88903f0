//! What a firing works on: a thread's state and the global state.
//!
//! Each is small and of fixed size. Whatever depends on the script lies in blocks elsewhere, and the state only points
//! to them. The tracer makes, grows and frees the blocks (see `store`), and keeps these pointers valid. It moves a block
//! only between firings, or when a firing has asked for room in that very block.
//!
//! A target has its own copy of each state, with addresses that hold in the target. The tracer writes that copy's
//! pointers and never reads them.

use core::sync::atomic::AtomicU32;

use super::bytes::{Buffer, Word};
use super::table::Table;

const KIB: usize = 1 << 10;

/// The most room for `self->` and `this->` variables.
pub const VARIABLE_BYTES: usize = 512 * KIB;
/// The most room for global variables other than associative arrays.
pub const GLOBAL_BYTES: usize = 4096 * KIB;
/// The most that `scratchsize` may ask for.
pub const ALLOCA_BYTES: usize = 128 * KIB;
/// The most that `nspec` may ask for.
pub const SPECULATIONS: usize = 1 << 16;

/// How many words of counters lie before the start of a ring or of a table's heap.
pub const COUNTER_WORDS: usize = 16;

/// Zeroes that a state points to in place of each block that it lacks: the counters, and one word after them.
pub type Nothing = [Word; COUNTER_WORDS + 1];

/// A block of plain words.
#[repr(C)]
pub struct Area {
    pub start: Word,
    /// Its size, not counting one more word that always follows.
    pub bytes: Word,
}

impl Area {
    #[inline(always)]
    pub fn words(&self) -> &[Word] {
        // SAFETY: the tracer keeps the pointer valid.
        unsafe { core::slice::from_raw_parts(self.start.pointer(), self.bytes.fixed() / 8) }
    }

    #[inline(always)]
    pub fn buffer(&self) -> Buffer<'_> {
        // SAFETY: the tracer keeps the pointer valid, and a word follows the bytes.
        unsafe { Buffer::from_raw(self.start.pointer(), self.bytes.fixed()) }
    }

    /// The variable that an instruction names by its offset.
    #[inline(always)]
    fn variable(&self, offset: u32) -> &Word {
        #[cfg(not(rdtrace_agent))]
        assert!(u64::from(offset) + 8 <= self.bytes.get(), "a firing has begun without room for its variables");
        // SAFETY: the verifier has checked the offset against the clause's sizes, and the tracer lets no firing begin
        // until the state fits those.
        unsafe { &*self.start.pointer::<Word>().byte_add(offset as usize) }
    }
}

/// The records that wait for the tracer.
#[repr(C)]
pub struct Ring {
    pub start: Word,
    /// Zero or a power of two.
    pub words: Word,
}

impl Ring {
    #[inline(always)]
    fn counter(&self, index: usize) -> &Word {
        // SAFETY: the tracer keeps the pointer valid, and the counters lie before it.
        unsafe { &*self.start.pointer::<Word>().sub(COUNTER_WORDS - index) }
    }

    /// How many words the VM has put in the ring.
    #[inline(always)]
    pub fn head(&self) -> &Word {
        self.counter(0)
    }

    /// How many words the tracer has taken from the ring. It has a cache line of its own.
    #[inline(always)]
    pub fn tail(&self) -> &Word {
        self.counter(8)
    }

    #[inline(always)]
    pub fn cells(&self) -> &[Word] {
        // SAFETY: the tracer keeps the pointer valid.
        unsafe { core::slice::from_raw_parts(self.start.pointer(), self.words.fixed()) }
    }
}

/// Where a string's entry in an aggregation was last found, or 0. See the module `hints`.
pub type Hint = AtomicU32;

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
    /// The firing's `timestamp`, or 0 until it is first read.
    pub(super) time: Word,
    /// The address of the one of `aggregations` that is in use.
    pub(super) active: Word,
    /// Variables, then temporaries.
    pub(super) memory: Area,
    /// Where the temporaries start in `memory`. It is never 0, since a handle of 0 is the null string.
    pub(super) variable_bytes: Word,
    pub(super) arrays: Table,
    /// The one that is not in use has no block, except while it waits to be drained.
    pub(super) aggregations: [Table; 2],
    pub(super) registers: [Word; 256],
    pub(super) ring: Ring,
    pub(super) key: Area,
    pub(super) copyin: Area,
    pub(super) alloca: Area,
    /// The record being made, which reaches the ring only if its clause ends without a fault.
    pub(super) record: Area,
    /// Indexed by [`Loss`].
    pub(super) losses: [Word; 5],
    /// The arguments of the `ERROR` probe.
    pub(super) error: [Word; 6],
    /// The `Need` that an instruction has just failed for, plus one, and the bytes that it needs. Otherwise zero.
    pub(super) shortage: [Word; 2],
    /// The `TextHandle` in which `strtok` goes on.
    pub(super) strtok: Word,
    pub(super) random: Word,
    pub(super) nothing: Nothing,
}

impl ThreadState {
    #[inline(always)]
    pub(super) fn memory(&self) -> Buffer<'_> {
        self.memory.buffer()
    }

    #[inline(always)]
    pub(super) fn register(&self, number: u8) -> &Word {
        &self.registers[usize::from(number)]
    }

    #[inline(always)]
    pub(super) fn variable(&self, offset: u32) -> &Word {
        self.memory.variable(offset)
    }

    /// The table that aggregations go to. The tracer may switch tables at any time, so an operation asks only once.
    #[inline(always)]
    pub(super) fn table(&self) -> &Table {
        // SAFETY: the tracer points it at one of `aggregations`.
        unsafe { &*(self.active.0.load(core::sync::atomic::Ordering::Acquire) as *const Table) }
    }

    #[cold]
    pub(super) fn count(&self, loss: Loss) {
        self.losses[loss as usize].fetch_add(1);
    }
}

/// The part that all threads use at once, without a lock.
#[repr(C, align(64))]
pub struct GlobalState {
    pub(super) memory: Area,
    pub(super) arrays: Table,
    /// Each counts up as it is taken and freed, so it is odd while in use.
    pub(super) speculations: Area,
    pub(super) nothing: Nothing,
}

impl GlobalState {
    #[inline(always)]
    pub(super) fn memory(&self) -> Buffer<'_> {
        self.memory.buffer()
    }

    #[inline(always)]
    pub(super) fn variable(&self, offset: u32) -> &Word {
        self.memory.variable(offset)
    }
}
