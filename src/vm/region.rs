//! The addresses that D pointers have when they point into the VM's own memory.
//!
//! Such an address is an offset tagged with its [`Region`], in a range that no process can map.

use super::host::numbered;

numbered! {
    /// Memory that a D pointer can point into.
    Region {
        /// `self->` and `this->` variables, and temporaries.
        Thread = 0,
        Globals = 1,
        Alloca = 2,
        Copyin = 3,
        ThreadArrays = 4,
        GlobalArrays = 5,
    }
}

const FIRST_TAG: u64 = 0xd7a0;
const OFFSET_BITS: u32 = 48;

impl Region {
    #[inline(always)]
    pub fn address(self, offset: usize) -> u64 {
        (FIRST_TAG + self as u64) << OFFSET_BITS | offset as u64
    }

    #[inline(always)]
    pub(super) fn of(address: u64) -> Option<(Region, usize)> {
        let region = Region::from_number((address >> OFFSET_BITS).wrapping_sub(FIRST_TAG))?;
        Some((region, (address % (1 << OFFSET_BITS)) as usize))
    }
}
