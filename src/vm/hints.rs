//! Finding a string's entry in an aggregation by the string's address.
//!
//! Names seldom move, and comparing one where it lies costs a fraction of copying, hashing and comparing it. A hint
//! only says which entry to compare with, so a string that has changed is never taken for the old one.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::host::Host;
use super::state::Hint;
use super::table::{Cells, Hasher, Header, Sought, Table, TextKey};

/// Strings of this length or more get no hint.
const LENGTHS: usize = 1 << 12;
/// The mask at index `n` selects the low `n` bytes of a word.
static MASKS: [u64; 9] = [0, !0 >> 56, !0 >> 48, !0 >> 40, !0 >> 32, !0 >> 24, !0 >> 16, !0 >> 8, !0];

/// Tests a condition with a branch of its own. If the compiler merges several tests, they take twice the instructions.
#[inline(always)]
fn expect(holds: bool) -> Option<()> {
    if !holds {
        core::hint::cold_path();
    }
    holds.then_some(())
}

/// These methods are only for a table of aggregations. A hint is the offset of the word after an entry's header times
/// `LENGTHS`, plus the length of the entry's string. The tracer clears the hints when it drains the table.
impl Table {
    #[inline(always)]
    fn hint(&self, header: Header, address: u64) -> &Hint {
        // The length of the key is left out, and the bucket must reach the low bits of the result.
        let hash = (address ^ header.0 >> 16).wrapping_mul(Hasher::MIX) as usize >> 32;
        // SAFETY: the tracer keeps the pointer valid, and there are as many hints as slots.
        unsafe { &*self.hints.pointer::<Hint>().add(hash & self.mask.fixed()) }
    }

    #[cfg(not(rdtrace_agent))]
    pub(super) fn all_hints(&self) -> &[Hint] {
        // SAFETY: the tracer keeps the pointer valid, and there are as many hints as slots.
        unsafe { core::slice::from_raw_parts(self.hints.pointer(), self.slots().len()) }
    }

    /// The data of a key that was read at `address`. Leaves a hint for `recall`.
    #[inline(always)]
    pub(super) fn look_up_and_hint(&self, address: u64, key: TextKey) -> Option<&Cells> {
        let (start, cells) = self.probe(key)?;
        if key.1.len() < LENGTHS {
            self.hint(key.header(), address).store(((start + 1) * LENGTHS + key.1.len()) as u32, Relaxed);
        }
        Some(cells)
    }

    /// As `look_up`. A string that is a constant, such as a probe's name, has a `handle` that serves as its address.
    #[inline(always)]
    pub(super) fn look_up_text<const THOROUGH: bool>(&self, key: TextKey, handle: Option<u64>) -> Option<&Cells> {
        let slot = match handle {
            Some(handle) if THOROUGH => return self.look_up_and_hint(handle, key),
            None if THOROUGH => return self.look_up::<true>(key),
            Some(handle) => self.hint(key.0, handle).load(Relaxed) / LENGTHS as u32,
            None => self.slot(key.hash()).load(Acquire),
        };
        self.matching(slot, key)
    }

    /// The data of the key that is the string at `address`, if it is the one that was last found there. The string ends
    /// at its NUL or at `limit`, and is not recalled if it is longer than `strsize`.
    #[inline(always)]
    pub(super) fn recall(
        &self,
        host: &mut impl Host,
        header: Header,
        address: u64,
        limit: u64,
        strsize: u32,
    ) -> Option<&Cells> {
        let place = self.hint(header, address).load(Relaxed);
        // A hint of zero gives an offset that is beyond every heap.
        let (start, len) = ((place / LENGTHS as u32).wrapping_sub(1) as usize, place as usize % LENGTHS);
        expect(len as u64 <= limit)?;
        expect(len <= strsize as usize)?;
        let (key, cells) = self.heap().get(start..)?.split_at_checked(len / 8 + 3)?;
        let ([found, _, words @ .., last_word], Some(cells)) = (key, cells.first_chunk()) else { return None };
        expect(Header(found.get()).with_key_words(1) == header)?;
        let is_equal = |index: usize, word| words.get(index).is_some_and(|own| own.get() == word);
        let last = host.try_scan(address, words.len(), is_equal)?;
        // Compare the rest of the string, and the NUL after it unless the limit is what ends the string.
        let mask = MASKS[len % 8 + usize::from((len as u64) < limit)];
        expect((last ^ last_word.get()) & mask == 0)?;
        Some(cells)
    }
}
