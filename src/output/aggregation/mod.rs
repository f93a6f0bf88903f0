//! One aggregation, merged from every thread's deltas.
//!
//! Keys lie end to end in one buffer, in the bytes that the VM gave them, and every key in it fits the aggregation's
//! key types.

mod combining;
mod moments;
mod state;

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

pub(crate) use self::moments::Moments;
pub(crate) use self::state::State;
use super::{Distribution, Measure};
use crate::events::{RawValue, SUM_BUCKET, histogram};
use crate::lang::tree::{self, Aggregator};
use crate::vm::Delta;

/// What `aggsize` charges for a key besides its bytes: its entry, its place in the index, and its share of a sort.
const KEY_OVERHEAD: usize = 96;

/// What became of a delta.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Admission {
    Merged,
    /// Its key is new, and there is no room for it.
    Refused,
    /// Its key or bucket cannot belong to the aggregation.
    Malformed,
}

#[derive(Clone)]
struct Entry {
    /// Where its key ends, and the next starts.
    key_end: usize,
    state: State,
}

#[derive(Clone)]
pub(crate) struct Aggregation {
    pub description: tree::Aggregation,
    /// The divisor set by `normalize`; never zero.
    pub normal: i64,
    /// Whether a `printa` has shown it, so that it is not shown again at the end.
    pub printed: bool,
    /// How many times it has been cleared or truncated. Between those, entries keep their numbers and only gather.
    pub resets: u64,
    /// How many of those times left it with no value at all.
    pub emptied: u64,
    /// Whether a `trunc` has removed some of its keys and kept others, since it was last emptied.
    pub is_truncated: bool,
    /// Whether it is the sum of a whole replay, and so includes the intervals that a script printed and then emptied.
    pub is_total: bool,
    /// Whether a histogram knows the sum of all its values.
    pub has_sums: bool,
    /// Counts the changes to its values, so that a format can tell whether it has shown them already.
    pub revision: u64,
    /// Whether it has refused a key. It then takes no new key until it is truncated, since a key that was refused once
    /// and taken later would have too small a value.
    pub is_closed: bool,
    /// The bytes that its entries' states hold on the heap.
    heap_bytes: usize,
    /// The number and the value of every bucket. The numbers are consecutive.
    buckets: Vec<(i32, i64)>,
    keys: Vec<u8>,
    entries: Vec<Entry>,
    /// For each key, half of its hash and the number of its entry. The hash spares a cache miss when the table grows.
    index: HashTable<(u32, u32)>,
    hasher: DefaultHashBuilder,
}

/// Spreads half a hash over 64 bits, because hashbrown uses both the lowest and the highest bits.
fn widen(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Aggregation {
    pub fn new(description: tree::Aggregation) -> Aggregation {
        Aggregation {
            buckets: histogram(description.function).map(|kind| kind.buckets()).unwrap_or_default(),
            description,
            normal: 1,
            printed: false,
            resets: 0,
            emptied: 0,
            is_truncated: false,
            is_total: false,
            has_sums: false,
            revision: 0,
            is_closed: false,
            heap_bytes: 0,
            keys: Vec::new(),
            entries: Vec::new(),
            index: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    pub fn len(&self) -> u32 {
        self.entries.len() as u32
    }

    /// The memory that it takes, and that printing it will take. A sort holds a second copy of each key.
    pub fn size(&self) -> usize {
        2 * self.keys.len() + KEY_OVERHEAD * self.entries.len() + self.heap_bytes
    }

    pub fn state(&self, entry: u32) -> &State {
        &self.entries[entry as usize].state
    }

    #[inline]
    pub(super) fn key(&self, entry: u32) -> &[u8] {
        let start = entry.checked_sub(1).map_or(0, |previous| self.entries[previous as usize].key_end);
        &self.keys[start..self.entries[entry as usize].key_end]
    }

    /// The values in a key. It stops at the first one that does not fit its type.
    pub(super) fn decode<'a>(&'a self, mut key: &'a [u8]) -> impl Iterator<Item = RawValue<'a>> {
        self.description.keys.iter().map_while(move |column| RawValue::read(column.repr, &mut key))
    }

    /// The values in each key.
    pub fn keys(&self) -> impl Iterator<Item = impl Iterator<Item = RawValue<'_>>> {
        (0..self.len()).map(|entry| self.decode(self.key(entry)))
    }

    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    pub(super) fn find(&self, key: &[u8]) -> Option<u32> {
        let hash = self.hash(key);
        self.index.find(widen(hash), |&(other, entry)| other == hash && self.key(entry) == key).map(|found| found.1)
    }

    fn insert(&mut self, key: &[u8], state: State) -> u32 {
        let (hash, entry) = (self.hash(key), self.len());
        self.keys.extend_from_slice(key);
        self.heap_bytes += state.heap_bytes();
        self.entries.push(Entry { key_end: self.keys.len(), state });
        self.index.insert_unique(widen(hash), (hash, entry), |&(hash, _)| widen(hash));
        entry
    }

    /// Adds a delta. A new key is taken only if `has_room`, but a key that is there always gathers.
    pub fn merge(&mut self, delta: Delta, has_room: bool) -> Admission {
        let position = match self.buckets.first() {
            None => None,
            Some(_) if delta.bucket == SUM_BUCKET => Some(State::SUM),
            Some(&(lowest, _)) => match u32::try_from(delta.bucket - lowest) {
                Ok(position) if (position as usize) < self.buckets.len() => Some(position),
                _ => return Admission::Malformed,
            },
        };
        let entry = match self.find(delta.key) {
            Some(entry) => entry,
            None if self.decode(delta.key).count() < self.description.keys.len() => return Admission::Malformed,
            None if !has_room || self.is_closed => {
                self.is_closed = true;
                return Admission::Refused;
            }
            None => self.insert(delta.key, State::Empty),
        };
        self.revision += 1;
        let state = &mut self.entries[entry as usize].state;
        let before = state.heap_bytes();
        match (&mut *state, position) {
            (State::Number(number), _) => *number = delta.kind.merge([*number, 0, 0, 0, 0, 0], delta.data)[0],
            (State::Moments(moments), _) => moments.0 = delta.kind.merge(moments.0, delta.data),
            (state, Some(position)) => state.add_to_bucket(position, delta.data[0] as i64),
            (state, None) if matches!(self.description.function, Aggregator::Avg | Aggregator::Stddev) => {
                *state = State::Moments(Box::new(Moments(delta.data)));
            }
            (state, None) => *state = State::Number(delta.data[0]),
        }
        self.heap_bytes += state.heap_bytes() - before;
        Admission::Merged
    }

    /// Sets the divisor, which must not be zero.
    pub fn normalize(&mut self, normal: i64) {
        (self.normal, self.revision) = (normal, self.revision + 1);
    }

    /// Zeroes the values and keeps the keys.
    pub fn clear(&mut self) {
        self.note_reset(true);
        self.entries.iter_mut().for_each(|entry| entry.state = State::Empty);
    }

    fn note_reset(&mut self, leaves_nothing: bool) {
        (self.resets, self.revision, self.heap_bytes) = (self.resets + 1, self.revision + 1, 0);
        self.emptied += u64::from(leaves_nothing);
        self.is_truncated &= !leaves_nothing;
    }

    /// Forgets every entry but these.
    pub fn retain(&mut self, kept: &[u32]) {
        let removes = kept.len() < self.entries.len();
        self.is_truncated |= removes;
        self.is_closed &= !removes;
        self.note_reset(kept.is_empty());
        let (keys, mut entries) = (std::mem::take(&mut self.keys), std::mem::take(&mut self.entries));
        self.index = HashTable::new();
        for entry in kept.iter().map(|&entry| entry as usize) {
            let start = entry.checked_sub(1).map_or(0, |previous| entries[previous].key_end);
            let state = std::mem::replace(&mut entries[entry].state, State::Empty);
            self.insert(&keys[start..entries[entry].key_end], state);
        }
    }

    /// What an entry of `avg` is made of, if that is known. The sum is divided by `normal`.
    pub(super) fn count_and_sum(&self, entry: u32) -> Option<(u64, i128)> {
        match self.state(entry) {
            State::Moments(moments) => Some((moments.count(), moments.sum().wrapping_div(self.normal.into()))),
            State::Empty => Some((0, 0)),
            _ => None,
        }
    }

    /// The value of an entry, divided by `normal`. A missing entry reads as zero.
    pub(super) fn measure(&self, entry: Option<u32>, normal: i64) -> Measure<'_> {
        let state = entry.map_or(&State::Empty, |entry| self.state(entry));
        let function = self.description.function;
        if !self.buckets.is_empty() {
            let (counts, sum) = state.counts_and_sum();
            let sum = self.has_sums.then_some(sum);
            return Measure::Distribution(Distribution { function, buckets: &self.buckets, counts, sum, normal });
        }
        Measure::Number(match state {
            State::Number(number) => (*number as i64).wrapping_div(normal),
            State::Moments(moments) if function == Aggregator::Avg => moments.mean().wrapping_div(normal),
            State::Moments(moments) => moments.deviation(normal),
            _ => 0,
        })
    }
}
