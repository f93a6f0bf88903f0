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
struct Kept {
    words: Vec<u64>,
    /// Where each entry starts.
    starts: Vec<u32>,
}

impl Kept {
    fn of(table: &Table) -> Kept {
        let mut kept = Kept::default();
        for slot in table.slots() {
            let start = kept.words.len();
            kept.add(table.heap(), slot.load(Relaxed));
            // Only garbage can make the entries larger than the heap that they came from.
            if kept.words.len() > table.heap().len() {
                kept.words.truncate(start);
                break;
            }
            kept.starts.extend((kept.words.len() > start).then_some(start as u32));
        }
        kept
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

impl<S: State> Store<S> {
    /// Makes room for `bytes` more in the arrays at `part`, whose heap may grow to about `limit` bytes.
    pub(super) fn sweep(&self, part: usize, bytes: usize, limit: u64, supply: &dyn Supply) -> Result<(), Shortage> {
        let pointer @ Pointer::Arrays(table) = self.state().pointer(part) else { return Err(Shortage::Refused) };
        let (kept, old) = (Kept::of(table), pointer.words());
        let limit = (limit as usize / 8).max(ROOMY_WORDS).next_power_of_two();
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
