//! Sweeping the elements that are zero out of a table of arrays, and sizing the table to what is left.

use std::sync::atomic::Ordering::Relaxed;

use super::{Pointer, Purpose, Shortage, State, Store, Supply};
use crate::vm::arrays::Blob;
use crate::vm::bytes::Word;
use crate::vm::table::{CELLS, Header, Kind, PROBES, SMALLEST_ENTRY, Table, hash};

/// The most that the global arrays take, and each thread's, unless `dynvarsize` says less.
pub const DEFAULT_DYNVARSIZE: u64 = 128 << 20;

const FEWEST_WORDS: usize = 128;
/// A table that keeps filling up grows to this size even if little is left in it, so that it is seldom swept.
const ROOMY_WORDS: usize = 16 << 10;

/// The elements that are not zero, laid out as a heap.
#[derive(Default)]
pub(super) struct Kept {
    words: Vec<u64>,
    /// Where each entry starts.
    starts: Vec<u32>,
}

impl Kept {
    /// Those of `table` that are `wanted`, which is shown a copy of each that starts with its header and its key.
    pub(super) fn of(table: &Table, wanted: impl Fn(&[u64]) -> bool) -> Kept {
        let mut kept = Kept::default();
        kept.extend(table, usize::MAX, wanted);
        kept
    }

    /// Adds more of them, up to `most` words in all. Gives the number that did not fit.
    pub(super) fn extend(&mut self, table: &Table, most: usize, wanted: impl Fn(&[u64]) -> bool) -> u64 {
        let (mut read, mut dropped) = (0, 0);
        for slot in table.slots() {
            let start = self.words.len();
            self.add(table.heap(), slot.load(Relaxed));
            read += self.words.len() - start;
            // Only garbage can make the entries larger than the heap that they came from.
            if read > table.heap().len() {
                self.words.truncate(start);
                break;
            }
            let is_wanted = self.words.len() > start && wanted(&self.words[start..]);
            if is_wanted && self.words.len() <= most {
                self.starts.push(start as u32);
            } else {
                dropped += u64::from(is_wanted);
                self.words.truncate(start);
            }
        }
        dropped
    }

    /// Appends the entry that a slot names, and then its string or structure, unless it reads as zero.
    fn add(&mut self, heap: &[Word], slot: u32) -> Option<()> {
        let (start, kept) = (slot.checked_sub(1)? as usize, &mut self.words);
        let header = Header(heap.get(start)?.get());
        let (value, key) = heap.get(start + 1..start + 2 + header.key_words())?.split_last()?;
        let (mut value, mut contents) = (value.get(), &[][..]);
        if matches!(header.kind(), Kind::String | Kind::Structure) {
            let blob = Blob(value);
            contents = heap.get(blob.offset()..blob.offset() + blob.words())?;
            let zero = header.kind() == Kind::Structure && contents.iter().all(|word| word.get() == 0);
            let moved = Blob::new(kept.len() + header.entry_words(), contents.len());
            value = if blob.is_present() && !zero { moved.0 } else { 0 };
        }
        if value != 0 {
            let end = kept.len() + header.entry_words();
            kept.extend([header.0].into_iter().chain(key.iter().map(Word::get)).chain([value]));
            kept.resize(end, 0);
            kept.extend(contents.iter().map(Word::get));
        }
        Some(())
    }

    /// Fills a table whose index is empty.
    fn write(&self, table: &Table) {
        table.heap().iter().zip(&self.words).for_each(|(to, &word)| to.set(word));
        for &start in &self.starts {
            let header = Header(self.words[start as usize]);
            let home = hash(header, self.words[start as usize + 1..][..header.key_words()].iter().copied());
            if let Some(slot) = (home..home + PROBES).map(|slot| table.slot(slot)).find(|slot| slot.load(Relaxed) == 0)
            {
                slot.store(start + 1, Relaxed);
            }
        }
        table.used().set(self.words.len() as u64);
    }
}

/// The size of the largest heap under a limit in bytes.
pub(super) fn most_words(limit: u64) -> usize {
    (limit as usize / 8).max(ROOMY_WORDS).next_power_of_two()
}

impl<S: State> Store<S> {
    /// Makes room for `bytes` more in the arrays at `part`, whose heap may grow to about `limit` bytes.
    pub(super) fn sweep(&self, part: usize, bytes: usize, limit: u64, supply: &dyn Supply) -> Result<(), Shortage> {
        let Pointer::Arrays(table) = self.state().pointer(part) else { return Err(Shortage::Refused) };
        self.refill(part, &Kept::of(table, |_| true), (bytes, limit), supply)
    }

    /// As [`Self::sweep`], but the arrays then hold `kept`.
    pub(super) fn refill(
        &self,
        part: usize,
        kept: &Kept,
        (bytes, limit): (usize, u64),
        supply: &dyn Supply,
    ) -> Result<(), Shortage> {
        let pointer @ Pointer::Arrays(table) = self.state().pointer(part) else { return Err(Shortage::Refused) };
        let (old, limit) = (pointer.words(), most_words(limit));
        let (used, wanted) = (kept.words.len(), (bytes / 8).min(limit) + SMALLEST_ENTRY + CELLS);
        let sized = |words: usize| words.next_power_of_two().clamp(FEWEST_WORDS, limit).max(used.next_power_of_two());
        let (least, twice) = (sized(used + wanted), sized(2 * used + wanted));
        let roomy = sized((4 * old).max(supply.first_bytes() / 16).min(ROOMY_WORDS));
        let elements = Purpose::Data { replacing: pointer.bytes(old) };
        let choices = [(roomy, Purpose::Speed), (twice, elements), (least, elements)];
        let mut is_new = false;
        for (words, purpose) in choices.into_iter().skip(usize::from(roomy <= twice)) {
            match (words != old).then(|| self.renew(part, words, supply, purpose)) {
                Some(Err(Shortage::Refused)) => continue,
                Some(Err(Shortage::Unmapped)) => return Err(Shortage::Unmapped),
                Some(Ok(_)) => is_new = true,
                None => {}
            }
            break;
        }
        let capacity = pointer.words();
        if capacity == 0 {
            return Err(Shortage::Refused);
        }
        if !is_new {
            table.slots().iter().for_each(|slot| slot.store(0, Relaxed));
        }
        kept.write(table);
        // A table that stays nearly full would otherwise be swept for every store.
        let free = capacity - used;
        table.refusals().set(if free < capacity / 16 { kept.starts.len() as u64 / 4 } else { 0 });
        if free >= wanted { Ok(()) } else { Err(Shortage::Refused) }
    }
}
