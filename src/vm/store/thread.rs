//! The store of one thread: its variables, its scratch memory, its aggregation tables and its ring of records.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{Block, Pointer, Private, Purpose, Shortage, State, Store, Supply};
use crate::vm::bytes::Word;
use crate::vm::code::TextHandle;
use crate::vm::deltas::Deltas;
use crate::vm::host::Need;
use crate::vm::record::HEADER_WORDS;
use crate::vm::sizes::Sizes;
use crate::vm::state::{ALLOCA_BYTES, Loss, Nothing, ThreadState};
use crate::vm::table::{CELLS, Header};

pub type ThreadStore = Store<ThreadState>;

// The parts. The first two are the aggregation tables.
const MEMORY: usize = 2;
const ARRAYS: usize = 3;
const RING: usize = 4;
const KEY: usize = 5;
const COPYIN: usize = 6;
const ALLOCA: usize = 7;
const RECORD: usize = 8;

const KIB: usize = 1 << 10;
/// What each limit below allows on top of its round number, for headers and padding.
const MARGIN: usize = 320;
/// The most bytes of strings that one clause makes.
const MOST_TEMPORARY_BYTES: usize = 512 * KIB + MARGIN;
/// The most bytes of one tuple, of one record, and of what one firing copies in.
const MOST_SCRATCH_BYTES: usize = 256 * KIB + MARGIN;
const MOST_RING_WORDS: usize = 512 * KIB / 8;
const MOST_TABLE_WORDS: usize = 1024 * KIB / 8;
const MOST_ARRAY_BYTES: u64 = 16 << 20;
/// The size that scratch memory starts with. It holds the record of a fault, which any clause may have.
const FIRST_SCRATCH_BYTES: usize = 248;
const FEWEST_WORDS: usize = 64;
/// Testing each slot by itself would cost a mispredicted branch.
const CLEARED_AT_ONCE: usize = 64;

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

// SAFETY: it is made of words, and aligned to 64.
unsafe impl State for ThreadState {
    const PARTS: usize = 9;

    fn pointer(&self, part: usize) -> Pointer<'_> {
        match part {
            MEMORY => Pointer::Area(&self.memory),
            ARRAYS => Pointer::Arrays(&self.arrays),
            RING => Pointer::Ring(&self.ring),
            KEY => Pointer::Area(&self.key),
            COPYIN => Pointer::Area(&self.copyin),
            ALLOCA => Pointer::Area(&self.alloca),
            RECORD => Pointer::Area(&self.record),
            table => Pointer::Aggregations(&self.aggregations[table]),
        }
    }

    fn nothing(&self) -> &Nothing {
        &self.nothing
    }
}

impl Default for ThreadStore {
    fn default() -> ThreadStore {
        ThreadStore::new(None)
    }
}

impl ThreadStore {
    /// `mirror` is where the target keeps the thread's `ThreadState`, if it fires there.
    pub fn new(mirror: Option<Block>) -> ThreadStore {
        let store = Store::empty(mirror);
        store.activate(0);
        store
    }

    fn activate(&self, table: usize) {
        for placed in self.placed_states() {
            placed.state().active.0.store(placed.address_of(&placed.state().aggregations[table]), SeqCst);
        }
    }

    /// The aggregation table in use: 0 or 1.
    fn active(&self) -> usize {
        usize::from(std::ptr::eq(self.state().table(), &self.state().aggregations[1]))
    }

    fn variable_bytes(&self) -> usize {
        self.state().variable_bytes.get() as usize
    }

    fn set_variable_bytes(&self, bytes: usize) {
        self.placed_states().for_each(|placed| placed.state().variable_bytes.set(bytes as u64));
    }

    /// Gives it the room without which clauses of these sizes may not begin to fire. No firing may be using it.
    pub fn fit(&self, sizes: &Sizes, supply: &dyn Supply) -> Result<(), Shortage> {
        let (old, new) = (self.variable_bytes(), sizes.variable_bytes.next_multiple_of(8).max(8));
        self.reserve(MEMORY, old.max(new), supply)?;
        if new > old {
            // The new variables lie where temporaries have been.
            self.state().memory.words()[old / 8..new / 8].iter().for_each(|word| word.set(0));
            self.set_variable_bytes(new);
        }
        self.reserve(RECORD, FIRST_SCRATCH_BYTES, supply)
    }

    /// Makes it ready for firings in the target, with all that they are likely to need. This spares them the calls for
    /// room, whose time would show in what a script measures. The tables and the ring must have been drained.
    pub fn prepare(&self, sizes: &Sizes, supply: &dyn Supply) -> Result<(), Shortage> {
        for part in [0, 1, RING, KEY, COPYIN, ALLOCA] {
            if self.blocks()[part].as_ref().is_some_and(|block| block.address.is_none()) {
                self.put(part, None, 0);
            }
        }
        self.reserve(MEMORY, self.variable_bytes().max(sizes.variable_bytes) + 8 + sizes.string_bytes, supply)?;
        self.fit(sizes, supply)?;
        self.share(supply)?;
        for (part, is_used) in [(self.active(), sizes.aggregates), (RING, sizes.records)] {
            if is_used && self.words(part) == 0 {
                self.enlarge(part, 0, supply)?;
            }
        }
        self.reserve(KEY, if sizes.aggregates { FIRST_SCRATCH_BYTES } else { 0 }, supply)
    }

    /// Gives back all the memory that the next `prepare` can replace, and moves the variables to the tracer's. No firing
    /// may be using the store, and the tables and the ring must have been drained.
    pub fn shrink(&self) {
        [0, 1, RING, KEY, COPYIN, ALLOCA, RECORD].into_iter().for_each(|part| _ = self.put(part, None, 0));
        if self.words(MEMORY) != 0 {
            let _ = self.resize(MEMORY, self.variable_bytes() / 8, &Private);
        }
    }

    /// Replaces a table or a ring that has been drained by one with room for `words`, and by a larger one than before if
    /// that is worth its memory.
    fn enlarge(&self, part: usize, words: usize, supply: &dyn Supply) -> Result<(), Shortage> {
        let (old, most) = (self.words(part), if part == RING { MOST_RING_WORDS } else { MOST_TABLE_WORDS });
        let least = words.max(FEWEST_WORDS).checked_next_power_of_two().filter(|&least| least <= most);
        let least = least.ok_or(Shortage::Refused)?;
        let mut better = if old == 0 { supply.first_bytes() / 16 } else { most.min(4 * old) };
        while better > old.max(least) {
            match self.renew(part, better, supply, Purpose::Speed) {
                Err(Shortage::Refused) => better /= 2,
                result => return result.map(drop),
            }
        }
        if least > old { self.renew(part, least, supply, Purpose::Firing).map(drop) } else { Ok(()) }
    }

    /// Moves the ring, with the records in it, to a larger block that has room for `bytes` more.
    pub fn widen_ring(&self, bytes: usize, supply: &dyn Supply) -> Result<(), Shortage> {
        let (ring, old) = (&self.state().ring, self.words(RING));
        let words = (old + bytes / 8).next_power_of_two().max(4 * old).clamp(FEWEST_WORDS, MOST_RING_WORDS);
        let (tail, head) = (ring.tail().get(), ring.head().get());
        let waiting = (head.wrapping_sub(tail) as usize).min(old);
        if words == old || waiting + bytes / 8 > words {
            return Err(Shortage::Refused);
        }
        let cells =
            Vec::from_iter(ring.cells().iter().cycle().skip(tail as usize % old.max(1)).take(waiting).map(Word::get));
        self.renew(RING, words, supply, if old == 0 { Purpose::Firing } else { Purpose::Speed })?;
        ring.cells().iter().zip(cells).for_each(|(cell, word)| cell.set(word));
        ring.head().0.store(waiting as u64, Release);
        Ok(())
    }

    /// Serves a thread that waits for `bytes` of room. If it needs room for records or aggregations, they must have been
    /// drained first.
    pub fn make_room(&self, need: Need, bytes: usize, dynvarsize: u64, supply: &dyn Supply) -> Result<(), Shortage> {
        let (part, limit) = match need {
            Need::Records => return self.enlarge(RING, bytes / 8, supply),
            Need::Aggregations => return self.enlarge(self.active(), bytes / 8 + CELLS, supply),
            Need::ThreadArrays => return self.sweep(ARRAYS, bytes, dynvarsize.min(MOST_ARRAY_BYTES), supply),
            Need::GlobalArrays => return Err(Shortage::Refused),
            Need::Temporaries => (MEMORY, self.variable_bytes() + MOST_TEMPORARY_BYTES),
            Need::Key => (KEY, MOST_SCRATCH_BYTES),
            Need::Record => (RECORD, MOST_SCRATCH_BYTES),
            Need::Copyin => (COPYIN, MOST_SCRATCH_BYTES),
            Need::Alloca => (ALLOCA, ALLOCA_BYTES + MARGIN),
        };
        if bytes > limit {
            return Err(Shortage::Refused);
        }
        let ample = bytes.max(2 * 8 * self.words(part)).clamp(FIRST_SCRATCH_BYTES, limit);
        if self.words(part) * 8 < bytes { self.reserve(part, ample, supply) } else { Ok(()) }
    }

    /// Has firings use the other aggregation table, which must have been drained. Returns the table that was in use. It
    /// is to be drained once the firing under way, if any, has ended or is waiting for the tracer.
    pub fn flip(&self, supply: &dyn Supply) -> usize {
        let old = self.active();
        // Without a new table, the thread's next firing asks for one.
        if self.words(old) != 0 && self.renew(1 - old, self.words(old), supply, Purpose::Data { replacing: 0 }).is_err()
        {
            self.put(1 - old, None, 0);
        }
        self.activate(1 - old);
        old
    }

    /// Whether either aggregation table holds anything.
    pub fn has_aggregations(&self) -> bool {
        self.state().aggregations.iter().any(|table| table.used().get() != 0)
    }

    /// Empties aggregation table 0 or 1, which no firing may be using. Unless it is the one in use, it is freed.
    pub fn drain_aggregations(&self, number: usize, into: &mut Deltas) {
        let table = &self.state().aggregations[number];
        let heap = &table.heap()[..(table.used().0.load(Acquire) as usize).min(table.heap().len())];
        let mut start = 0;
        // A thread that died while adding an entry has left it without a header.
        while let Some(header) = heap.get(start).map(|word| Header(word.get())).filter(|header| header.0 != 0) {
            let Some(words) = heap.get(start + 1..start + 1 + header.key_words() + header.kind().words()) else {
                break;
            };
            into.add(header, words.iter().map(Word::get));
            start += header.entry_words();
        }
        if number != self.active() {
            self.put(number, None, 0);
        } else if !heap.is_empty() {
            // A page that is all zeroes may never have been given memory.
            let runs = [table.slots(), table.all_hints()].into_iter().flat_map(|slots| slots.chunks(CLEARED_AT_ONCE));
            for run in runs.filter(|run| run.iter().any(|slot| slot.load(Relaxed) != 0)) {
                run.iter().for_each(|slot| slot.store(0, Relaxed));
            }
            heap.iter().for_each(|word| word.set(0));
            table.used().0.store(0, Release);
        }
    }

    pub fn has_records(&self) -> bool {
        self.state().ring.head().get() != self.state().ring.tail().get()
    }

    /// Gives the bytes of each record in the ring, oldest first, for `Record::parse`. The thread may be firing.
    pub fn drain_records(&self, mut each: impl FnMut(&[u8])) {
        let ring = &self.state().ring;
        let (head, mut tail, cells) = (ring.head().0.load(Acquire), ring.tail().get(), ring.cells());
        let word = |position: u64| cells.get(position as usize & cells.len().wrapping_sub(1)).map_or(0, Word::get);
        let mut record = Vec::new();
        while tail != head {
            let (waiting, words) = (head.wrapping_sub(tail), u64::from(word(tail) as u32));
            if waiting > cells.len() as u64 || words > waiting || words < HEADER_WORDS as u64 {
                self.state().count(Loss::Record);
                break;
            }
            record.clear();
            record.extend((0..words).map(|offset| word(tail.wrapping_add(offset)).to_le_bytes()));
            each(record.as_flattened());
            tail = tail.wrapping_add(words);
        }
        ring.tail().0.store(head, Release);
    }

    /// What has been left out since the last call.
    pub fn take_drops(&self) -> Drops {
        let take = |loss: usize| {
            let counts = self.placed_states().map(|placed| &placed.state().losses[loss]);
            counts
                .filter(|count| count.get() != 0)
                .fold(0u64, |sum, count| sum.saturating_add(count.0.swap(0, Relaxed)))
        };
        let [records, dynamic_variables, aggregations, cut_strings, speculations] = std::array::from_fn(take);
        Drops { records, dynamic_variables, aggregations, cut_strings, speculations }
    }

    /// The data of a `Request::CopyOut`.
    pub fn bytes(&self, data: u64) -> Option<Vec<u8>> {
        Some(self.state().memory().bytes().part(TextHandle(data).offset(), TextHandle(data).size())?.iter().collect())
    }

    /// Replaces the `self->` variables and arrays of `other` by copies in the tracer's memory. Neither store may be in a
    /// firing.
    pub fn copy_variables_to(&self, other: &ThreadStore) {
        [MEMORY, ARRAYS].into_iter().for_each(|part| _ = self.copy_part(part, other, &Private));
        other.set_variable_bytes(self.variable_bytes());
    }
}
