//! Finding a string's entry in an aggregation by the string's address.
//!
//! Names seldom move, and comparing one where it lies costs a fraction of copying, hashing and comparing it. A hint
//! only says which entry to compare with, so a string that has changed is never taken for the old one.

use core::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use super::state::{AggregationTable, Hint, ThreadState};
use super::table::{CELLS, Cells, Header, Sought, TextKey};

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

impl ThreadState {
    #[inline(always)]
    fn hint(&self, header: Header, address: u64) -> &Hint {
        &self.hints[((address ^ header.0 >> 16) as u32).wrapping_mul(0x2c92_77b5) as usize >> 20]
    }

    /// The data of a key that was read at `address`. Leaves a hint for `recall`.
    #[inline(always)]
    pub(super) fn gathered_with_hint(&self, address: u64, key: TextKey) -> Option<&Cells> {
        let selector = self.selector.get();
        let (start, cells) = self.table(selector).probe(AggregationTable::WHOLE, key)?;
        if key.1.len() < LENGTHS {
            let hint = self.hint(key.header(), address);
            hint.tag.store(!selector as u32, Relaxed);
            hint.place.store((start * LENGTHS + key.1.len()) as u32, Relaxed);
        }
        Some(cells)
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
        let (selector, hint) = (self.selector.get(), self.hint(header, address));
        let place = hint.place.load(Relaxed) as usize;
        let (start, len) = (place / LENGTHS, place % LENGTHS);
        expect(hint.tag.load(Relaxed) == !selector as u32)?;
        expect(len as u64 <= limit)?;
        expect(len <= strsize as usize)?;
        let entry = self.table(selector).heap.get(start..start + 3 + LENGTHS / 8 + CELLS)?;
        let (whole, words) = (len / 8, &entry[2..]);
        expect(Header(entry[0].get()).with_key_words(1) == header)?;
        let last = host.try_scan(address, whole, |index, word| words[index].get() == word)?;
        // Compare the rest of the string, and the NUL after it unless the limit is what ends the string.
        let mask = MASKS[len % 8 + usize::from((len as u64) < limit)];
        expect((last ^ words[whole].get()) & mask == 0)?;
        words[whole + 1..].first_chunk()
    }
}
