//! Blocks of memory, and where they come from.

use std::any::Any;
use std::sync::Arc;

use crate::vm::bytes::Word;

/// Words that the tracer can reach, and perhaps a target too. They go back to their source with the last clone.
#[derive(Clone)]
pub struct Block {
    start: usize,
    bytes: usize,
    /// Where the target has them, if it does.
    pub address: Option<u64>,
    _owner: Arc<dyn Any + Send + Sync>,
}

/// The alignment of every block, which is that of a cache line.
pub const BLOCK_ALIGNMENT: usize = 64;

impl Block {
    /// # Safety
    /// `bytes` at `start` are aligned to [`BLOCK_ALIGNMENT`], and can be read and written for as long as `owner` lives.
    pub unsafe fn new(start: *mut u8, bytes: usize, address: Option<u64>, owner: Arc<dyn Any + Send + Sync>) -> Block {
        Block { start: start.expose_provenance(), bytes, address, _owner: owner }
    }

    /// Zeroes in the memory of this process alone.
    pub fn private(bytes: usize) -> Block {
        // Asking the allocator for the alignment would make it write the zeroes itself, and so touch every page.
        let mut words = vec![0u64; (bytes + BLOCK_ALIGNMENT) / 8];
        let start = words.as_mut_ptr().cast::<u8>().map_addr(|start| start.next_multiple_of(BLOCK_ALIGNMENT));
        // SAFETY: the vector has room for the alignment, and is never used again but to be freed.
        unsafe { Block::new(start, bytes, None, Arc::new(words)) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where this process has them.
    pub fn start(&self) -> usize {
        self.start
    }

    /// The `bytes` at `offset`, which keep the whole block alive.
    pub fn part(&self, offset: usize, bytes: usize) -> Block {
        assert!(offset + bytes <= self.bytes && offset.is_multiple_of(BLOCK_ALIGNMENT));
        let address = self.address.map(|address| address.wrapping_add(offset as u64));
        Block { start: self.start + offset, bytes, address, ..self.clone() }
    }

    pub(super) fn words(&self) -> &[Word] {
        // SAFETY: `new` was promised this, and any bits make a `Word`.
        unsafe { std::slice::from_raw_parts(self.start as *const Word, self.bytes / 8) }
    }
}

/// Why a block is asked for, which decides whether it is worth its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A firing cannot run without it.
    Firing,
    /// It is wanted as long as it fits the budget, in place of a block of `replacing` bytes.
    Data { replacing: usize },
    /// A smaller one would do, at the cost of more calls to the tracer.
    Speed,
}

/// Why there is no block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// There will be one once the target has mapped more memory.
    Unmapped,
    Refused,
}

/// A source of zeroed blocks.
pub trait Supply {
    fn take(&self, bytes: usize, purpose: Purpose) -> Result<Block, Shortage>;

    /// Whether the target can reach its blocks.
    fn is_shared(&self) -> bool;

    /// How large a thread's first table or ring may be.
    fn first_bytes(&self) -> usize;
}

/// The tracer's own memory.
pub struct Private;

impl Supply for Private {
    fn take(&self, bytes: usize, purpose: Purpose) -> Result<Block, Shortage> {
        // Here a drain is only a function call, so a large table saves little.
        if purpose == Purpose::Speed && bytes > 600 << 10 { Err(Shortage::Refused) } else { Ok(Block::private(bytes)) }
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn first_bytes(&self) -> usize {
        1 << 10
    }
}
