//! One aggregation, merged from every thread's deltas.
//!
//! Keys lie end to end in one buffer, in the bytes that the VM gave them, and every key in it fits the aggregation's
//! key types.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::moments::Moments;
use super::{Distribution, Measure};
use crate::events::{RawValue, histogram};
use crate::lang::tree::{self, Aggregator};
use crate::vm::Delta;

enum State {
    /// Cleared. It reads as zero, but a later `min` must not see that zero.
    Empty,
    Number(u64),
    /// Boxed, so that the other functions' keys do not pay for its size.
    Moments(Box<Moments>),
    /// The position of each used bucket in `Aggregation::buckets`, rising, with its count.
    Buckets(Vec<(u32, i64)>),
}

struct Entry {
    /// Where its key ends, and the next starts.
    key_end: usize,
    state: State,
}

pub(crate) struct Aggregation {
    pub description: tree::Aggregation,
    /// The divisor set by `normalize`; never zero.
    pub normal: i64,
    /// Whether a `printa` has shown it, so that it is not shown again at the end.
    pub printed: bool,
    /// How many times it has been cleared or truncated. Between those, entries keep their numbers and only gather.
    pub resets: u64,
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
            keys: Vec::new(),
            entries: Vec::new(),
            index: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    pub fn len(&self) -> u32 {
        self.entries.len() as u32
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
        self.entries.push(Entry { key_end: self.keys.len(), state });
        self.index.insert_unique(widen(hash), (hash, entry), |&(hash, _)| widen(hash));
        entry
    }

    /// Adds a delta. Gives `None` if its key or bucket cannot belong to this aggregation.
    pub fn merge(&mut self, delta: Delta) -> Option<()> {
        let position = match self.buckets.first() {
            Some(&(lowest, _)) => {
                let position = u32::try_from(delta.bucket.checked_sub(lowest)?).ok();
                Some(position.filter(|&position| (position as usize) < self.buckets.len())?)
            }
            None => None,
        };
        let entry = match self.find(delta.key) {
            Some(entry) => entry,
            None if self.decode(delta.key).count() < self.description.keys.len() => return None,
            None => self.insert(delta.key, State::Empty),
        };
        let count = delta.data[0] as i64;
        match (&mut self.entries[entry as usize].state, position) {
            (State::Number(number), _) => *number = delta.kind.merge([*number, 0, 0, 0, 0, 0], delta.data)[0],
            (State::Moments(moments), _) => moments.0 = delta.kind.merge(moments.0, delta.data),
            (State::Buckets(counts), Some(position)) => match counts.binary_search_by_key(&position, |used| used.0) {
                Ok(at) => counts[at].1 = counts[at].1.wrapping_add(count),
                Err(at) => counts.insert(at, (position, count)),
            },
            (state, Some(position)) => *state = State::Buckets(vec![(position, count)]),
            (state, None) if matches!(self.description.function, Aggregator::Avg | Aggregator::Stddev) => {
                *state = State::Moments(Box::new(Moments(delta.data)));
            }
            (state, None) => *state = State::Number(delta.data[0]),
        }
        Some(())
    }

    /// Zeroes the values and keeps the keys.
    pub fn clear(&mut self) {
        self.resets += 1;
        self.entries.iter_mut().for_each(|entry| entry.state = State::Empty);
    }

    /// Forgets every entry but these.
    pub fn retain(&mut self, kept: &[u32]) {
        let fresh = Aggregation { normal: self.normal, printed: self.printed, ..Self::new(self.description.clone()) };
        let mut old = std::mem::replace(self, fresh);
        self.resets = old.resets + 1;
        for &entry in kept {
            let state = std::mem::replace(&mut old.entries[entry as usize].state, State::Empty);
            self.insert(old.key(entry), state);
        }
    }

    /// What an entry of `avg` is made of. The sum is divided by `normal`.
    pub(super) fn count_and_sum(&self, entry: u32) -> (u64, i128) {
        let State::Moments(moments) = &self.entries[entry as usize].state else { return (0, 0) };
        (moments.count(), moments.sum().wrapping_div(self.normal.into()))
    }

    /// The value of an entry, divided by `normal`. A missing entry reads as zero.
    pub(super) fn measure(&self, entry: Option<u32>, normal: i64) -> Measure<'_> {
        let state = entry.map(|entry| &self.entries[entry as usize].state);
        let function = self.description.function;
        if !self.buckets.is_empty() {
            let counts = if let Some(State::Buckets(counts)) = state { &counts[..] } else { &[] };
            return Measure::Distribution(Distribution { function, buckets: &self.buckets, counts, normal });
        }
        Measure::Number(match state {
            Some(State::Number(number)) => (*number as i64).wrapping_div(normal),
            Some(State::Moments(moments)) if function == Aggregator::Avg => moments.mean().wrapping_div(normal),
            Some(State::Moments(moments)) => moments.deviation(normal),
            _ => 0,
        })
    }
}
