//! Where the agent's tables and the journal lie.
//!
//! Each has a *shelf*: private memory that the target can only read. The first shelves are small and lie in the span. A
//! table that outgrows its shelf moves to a mapping of its own.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::agent::layout::{HEADER, SHELVES};
use crate::arch::abi::PAGE;

/// Maps private memory of a given size in the target.
pub type Mapper<'a> = &'a mut dyn FnMut(u64) -> io::Result<u64>;

#[derive(Clone, Copy)]
pub enum Shelf {
    /// Two copies of the journal, so that one is always whole.
    Journal,
    Hooks,
    Lists,
    Steps,
    Image,
}

/// The bounds of the shelves in the span, in the order of [`Shelf`].
const BOUNDS: [usize; 6] =
    [SHELVES, SHELVES + (80 << 10), SHELVES + (112 << 10), SHELVES + (136 << 10), SHELVES + (144 << 10), HEADER];

/// The shelves that have been mapped outside the span.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shelves {
    /// Indexed by [`Shelf`].
    mapped: [Option<Range<u64>>; 5],
    /// These stay until release, because a thread that could not be stopped may still be reading one.
    outgrown: Vec<Range<u64>>,
}

impl Shelves {
    /// Where a shelf lies, in the process whose span is at `base`.
    pub fn get(&self, base: u64, shelf: Shelf) -> Range<u64> {
        let bound = |index: usize| base + BOUNDS[index] as u64;
        self.mapped[shelf as usize].clone().unwrap_or_else(|| bound(shelf as usize)..bound(shelf as usize + 1))
    }

    /// Makes a shelf hold `bytes`. Returns whether it has moved, and so is empty.
    pub fn reserve(&mut self, base: u64, shelf: Shelf, bytes: usize, map: Mapper) -> io::Result<bool> {
        let Range { start, end } = self.get(base, shelf);
        if end.saturating_sub(start) >= bytes as u64 {
            return Ok(false);
        }
        let size = (bytes as u64 / 2 * 3).next_multiple_of(PAGE);
        let start = map(size)?;
        self.outgrown.extend(self.mapped[shelf as usize].replace(start..start + size));
        Ok(true)
    }

    /// Forgets every mapping but the journal's, and returns them to be unmapped.
    pub fn abandon(&mut self) -> Vec<Range<u64>> {
        let tables = self.mapped[Shelf::Hooks as usize..].iter_mut().filter_map(Option::take);
        tables.chain(self.outgrown.drain(..)).collect()
    }
}
