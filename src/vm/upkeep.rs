//! What the tracer does to the states: drain, flip, compact, copy and reset.
//!
//! A target may have written anything there, so each word is read once, and checked before it is used as an offset or
//! a length. Garbage can lose that target's own data, but no more.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use memmap2::{MmapMut, MmapOptions};

use super::arrays::Blob;
use super::bytes::Word;
use super::code::TextHandle;
use super::deltas::Deltas;
use super::record::HEADER_WORDS;
use super::state::{AggregationTable, GlobalState, Loss, RING_WORDS, ThreadState};
use super::table::{CELLS, Header, INITIAL_WORDS, Kind, SMALLEST_ENTRY, Table, hash};

/// The most that the global arrays take, and each thread's, unless `dynvarsize` says less.
pub const DEFAULT_DYNVARSIZE: u64 = 128 << 20;

/// What firings have had to leave out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops {
    pub records: u64,
    pub dynamic_variables: u64,
    /// Only when the host would not make room.
    pub aggregations: u64,
    /// Strings that were longer than `strsize`.
    pub cut_strings: u64,
    /// Calls of `speculation` that found none free.
    pub speculations: u64,
}

/// A state in memory of this process alone, which is given pages only as they are touched.
pub struct Private<T>(MmapMut, std::marker::PhantomData<T>);

impl<T> Private<T> {
    /// Only for the two states, which are valid as zeroes.
    fn zeroed() -> Self {
        let map = MmapOptions::new().len(size_of::<T>()).no_reserve_swap().map_anon();
        Private(map.unwrap_or_else(|_| handle_alloc_error(Layout::new::<T>())), std::marker::PhantomData)
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is writable, page-aligned and of `T`'s size, and `T` is made of atomic integers.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

fn copy_words(from: &[Word], to: &[Word], count: usize) {
    // Skipping equal words leaves pages of zeroes untouched in a private copy.
    let pairs = from.iter().map(Word::get).zip(to).take(count);
    pairs.filter(|(word, to)| *word != to.get()).for_each(|(word, to)| to.set(word));
}

impl ThreadState {
    #[cfg(any(test, fuzzing))]
    pub fn private() -> Private<ThreadState> {
        Private::zeroed()
    }

    /// Has firings use the other aggregation table, which must have been drained. Gives the table that was in use, to
    /// be drained once the firing under way, if any, has ended or is waiting for the tracer.
    pub fn flip(&self) -> usize {
        self.selector.0.fetch_xor(1, SeqCst) as usize % 2
    }

    /// Whether either aggregation table holds anything.
    pub fn has_aggregations(&self) -> bool {
        self.aggregations.iter().any(|table| table.used.get() != 0)
    }

    /// Empties aggregation table 0 or 1, which no firing may be using.
    pub fn drain_aggregations(&self, table: usize, into: &mut Deltas) {
        let table = &self.aggregations[table % 2];
        let used = (table.used.0.load(Acquire) as usize).min(AggregationTable::WHOLE);
        // A few entries are cheaper to unhook one by one, and that keeps the index's untouched pages so.
        let few = used < 4096;
        let mut start = 0;
        while start < used {
            let header = Header(table.heap[start].get());
            let size = 1 + header.key_words() + header.kind().words();
            // A thread that died while adding an entry has left it without a header.
            let Some([_, words @ ..]) = table.heap[..used].get(start..start + size) else { break };
            if header.0 == 0 {
                break;
            }
            into.add(header, words.iter().map(Word::get));
            if few {
                let home = hash(header, words[..header.key_words()].iter().map(Word::get));
                let run = (home..home + used).map(|slot| table.slot(AggregationTable::WHOLE, slot));
                run.take_while(|slot| slot.load(Relaxed) != 0).for_each(|slot| slot.store(0, Relaxed));
            }
            start += header.entry_words();
        }
        if !few || start != used {
            table.index.iter().for_each(|slot| slot.store(0, Relaxed));
        }
        table.heap[..used].iter().for_each(|word| word.set(0));
        table.used.0.store(0, Release);
        self.selector.0.fetch_add(2, SeqCst);
    }

    pub fn has_records(&self) -> bool {
        self.head.get() != self.tail.get()
    }

    /// Gives the bytes of each record in the ring, oldest first, for `Record::parse`. The thread may be firing.
    pub fn drain_records(&self, mut each: impl FnMut(&[u8])) {
        let (head, mut tail) = (self.head.0.load(Acquire), self.tail.get());
        let word = |position: u64| self.ring[position as usize % RING_WORDS].get();
        let mut record = Vec::new();
        while tail != head {
            let (waiting, words) = (head.wrapping_sub(tail), u64::from(word(tail) as u32));
            if waiting > RING_WORDS as u64 || words > waiting || words < HEADER_WORDS as u64 {
                self.count(Loss::Record);
                break;
            }
            record.clear();
            record.extend((0..words).map(|offset| word(tail.wrapping_add(offset)).to_le_bytes()));
            each(record.as_flattened());
            tail = tail.wrapping_add(words);
        }
        self.tail.0.store(head, Release);
    }

    /// What has been left out since the last call.
    pub fn take_drops(&self) -> Drops {
        let [records, dynamic_variables, aggregations, cut_strings, speculations] =
            self.losses.each_ref().map(|count| if count.get() == 0 { 0 } else { count.0.swap(0, Relaxed) });
        Drops { records, dynamic_variables, aggregations, cut_strings, speculations }
    }

    /// Makes room in the `self->` arrays while the thread waits, and says whether there is enough now.
    pub fn compact(&self, dynvarsize: u64) -> bool {
        self.arrays.compact(dynvarsize)
    }

    /// The data of a `Request::CopyOut`.
    pub fn bytes(&self, data: u64) -> Option<Vec<u8>> {
        Some(self.memory().bytes().part(TextHandle(data).offset(), TextHandle(data).size())?.iter().collect())
    }

    /// Readies a drained state for another thread. `variable_bytes` is the most that any clause uses.
    pub fn reset(&self, variable_bytes: usize) {
        self.memory.iter().take(variable_bytes.div_ceil(8)).for_each(|word| word.set(0));
        self.random.set(0);
        self.arrays.clear();
    }

    /// Replaces the `self->` variables and arrays of `other`. Neither may be in a firing.
    pub fn copy_variables_to(&self, other: &ThreadState, variable_bytes: usize) {
        copy_words(&self.memory, &other.memory, variable_bytes.div_ceil(8));
        self.arrays.copy_to(&other.arrays);
    }
}

impl GlobalState {
    pub fn private() -> Private<GlobalState> {
        Private::zeroed()
    }

    /// Makes room in the arrays, and says whether there is enough now. Every firing that uses them must have ended, or
    /// be waiting for the tracer.
    pub fn compact(&self, dynvarsize: u64) -> bool {
        self.arrays.compact(dynvarsize)
    }

    /// Replaces all of `other`, at a cost in proportion to what is in use. `global_bytes` is the most that any clause uses.
    pub fn copy_to(&self, other: &GlobalState, global_bytes: usize) {
        copy_words(&self.memory, &other.memory, global_bytes.div_ceil(8));
        let highest = self.highest_speculation.get();
        copy_words(&self.speculations, &other.speculations, highest.max(other.highest_speculation.get()) as usize);
        other.highest_speculation.set(highest);
        self.arrays.copy_to(&other.arrays);
    }
}

impl<const WORDS: usize, const SLOTS: usize> Table<WORDS, SLOTS> {
    fn clear(&self) {
        if self.used.get() != 0 {
            self.index[..self.capacity() / 2].iter().for_each(|slot| slot.store(0, Relaxed));
            [&self.last, &self.used, &self.wanted, &self.refusals].iter().for_each(|word| word.set(0));
        }
    }

    fn copy_to(&self, other: &Self) {
        other.clear();
        let (used, capacity) = (self.used.get(), self.capacity());
        if used != 0 {
            copy_words(&self.heap, &other.heap, capacity.min(used as usize));
            let slots = self.index.iter().zip(&other.index).take(capacity / 2);
            slots.for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
            other.last.set(capacity as u64 - 1);
            other.used.set(used);
        }
    }

    /// Appends the entry that a slot names, and then its string or structure, unless it reads as zero.
    fn keep(&self, slot: u32, kept: &mut Vec<u64>) -> Option<()> {
        let start = slot.checked_sub(1)? as usize;
        let header = Header(self.heap.get(start)?.get());
        let (value, key) = self.heap.get(start + 1..start + 2 + header.key_words())?.split_last()?;
        let (mut value, mut contents) = (value.get(), &[][..]);
        if matches!(header.kind(), Kind::String | Kind::Structure) {
            let blob = Blob(value);
            contents = self.heap.get(blob.offset()..blob.offset() + blob.words())?;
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

    /// Sweeps out the elements that are zero, and resizes the table to twice what is left.
    fn compact(&self, dynvarsize: u64) -> bool {
        let (old_capacity, wanted) =
            (self.capacity(), (self.wanted.get() as usize).min(WORDS) + SMALLEST_ENTRY + CELLS);
        let (mut kept, mut starts) = (Vec::new(), Vec::new());
        for slot in &self.index[..old_capacity / 2] {
            let (start, entry) = (kept.len(), slot.load(Relaxed));
            if entry != 0 {
                slot.store(0, Relaxed);
                self.keep(entry, &mut kept);
            }
            if kept.len() > old_capacity {
                kept.truncate(start);
                break;
            }
            starts.extend((kept.len() > start).then_some(start));
        }
        let limit = (dynvarsize as usize / 8).clamp(INITIAL_WORDS, WORDS).next_power_of_two();
        let capacity = (2 * kept.len() + wanted).next_power_of_two().clamp(INITIAL_WORDS, limit);
        let capacity = capacity.max(kept.len().next_power_of_two());
        self.heap.iter().zip(&kept).for_each(|(to, &word)| to.set(word));
        for &start in &starts {
            let header = Header(kept[start]);
            let home = hash(header, kept[start + 1..][..header.key_words()].iter().copied());
            let mut run = (home..home + super::table::PROBES).map(|slot| self.slot(capacity, slot));
            if let Some(slot) = run.find(|slot| slot.load(Relaxed) == 0) {
                slot.store(start as u32 + 1, Relaxed);
            }
        }
        self.last.set(capacity as u64 - 1);
        self.used.set(kept.len() as u64);
        // A table that stays nearly full would otherwise be swept for every store.
        let free = capacity - kept.len();
        self.refusals.set(if free < capacity / 16 { starts.len() as u64 / 4 } else { 0 });
        free >= wanted
    }
}
