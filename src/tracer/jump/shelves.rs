//! Where the agent's tables and the journal lie.
//!
//! Each has a *shelf*: private memory that the target can only read. The first shelves are small and lie in the span. A
//! table that outgrows its shelf moves to a mapping of its own. That begins with a seal, so the journal can list it for as
//! long as it may exist, and a later run can still tell it from whatever the program has since mapped there.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::agent::layout::{HEADER, SHELVES};
use crate::arch::abi::PAGE;
use crate::os::memory::CodeMemory;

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

/// The room for a seal, which leaves the table aligned.
const SEAL_BYTES: u64 = 64;

fn seal(mapping: &Range<u64>) -> Vec<u8> {
    [*b"rdtrace\0", mapping.start.to_ne_bytes(), mapping.end.to_ne_bytes()].concat()
}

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
        match &self.mapped[shelf as usize] {
            Some(mapping) => mapping.start.wrapping_add(SEAL_BYTES)..mapping.end,
            None => bound(shelf as usize)..bound(shelf as usize + 1),
        }
    }

    /// Makes a shelf hold `bytes`. Returns whether it has moved, and so is empty.
    pub fn reserve(
        &mut self,
        base: u64,
        shelf: Shelf,
        bytes: usize,
        (text, map): (&CodeMemory, Mapper),
    ) -> io::Result<bool> {
        let Range { start, end } = self.get(base, shelf);
        if end.saturating_sub(start) >= bytes as u64 {
            return Ok(false);
        }
        let size = (SEAL_BYTES + bytes as u64 / 2 * 3).next_multiple_of(PAGE);
        let start = map(size)?;
        let mapping = start..start + size;
        text.write(start, &seal(&mapping))?;
        self.outgrown.extend(self.mapped[shelf as usize].replace(mapping));
        Ok(true)
    }

    /// Forgets the mappings that an earlier run has unmapped.
    pub fn forget_unmapped(&mut self, text: &CodeMemory) {
        let is_there = |mapping: &Range<u64>| text.holds(mapping.start, &seal(mapping));
        self.mapped.iter_mut().for_each(|shelf| *shelf = shelf.take().filter(is_there));
        self.outgrown.retain(is_there);
    }

    /// Forgets every mapping but the journal's, and returns them to be unmapped.
    pub fn abandon(&mut self) -> Vec<Range<u64>> {
        let tables = self.mapped[Shelf::Hooks as usize..].iter_mut().filter_map(Option::take);
        tables.chain(self.outgrown.drain(..)).collect()
    }
}
