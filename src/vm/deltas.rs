//! Changes to aggregations, merged by key on their way from threads to the front.
//!
//! Entries keep the form that they have in a thread's table, less the padding, so draining and sending copy no more
//! than they must.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::aggregate::Data;
use super::table::{Header, Kind};

/// What one key of one aggregation has gathered; for a histogram, in one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delta<'a> {
    pub aggregation: u32,
    /// Equal keys have equal bytes.
    pub key: &'a [u8],
    /// A histogram's buckets come as both `Count` and `Sum`, which merge alike.
    pub kind: Kind,
    /// As `Histogram::buckets` numbers them; 0 for other functions.
    pub bucket: i32,
    pub data: Data,
}

/// Past this size, a change to a key that is not there yet is dropped. Only a front that takes nothing lets it come to that.
const MOST_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Deltas {
    entries: Vec<u8>,
    /// The hash and the offset of each entry. Keeping the hash saves a cache miss per entry when the table grows.
    index: HashTable<(u64, usize)>,
    hasher: DefaultHashBuilder,
    /// How many entries have been left out since the last `take_dropped`.
    dropped: u64,
}

fn read_data(bytes: &[u8]) -> Data {
    let mut data = Data::default();
    data.iter_mut().zip(bytes.as_chunks().0).for_each(|(word, bytes)| *word = u64::from_le_bytes(*bytes));
    data
}

impl Deltas {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many bytes `take` would give.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// Gives all that has been gathered, for [`Deltas::parse`], and starts again.
    pub fn take(&mut self) -> Vec<u8> {
        self.index.clear();
        std::mem::take(&mut self.entries)
    }

    /// How many changes have been left out for want of room since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Reads what `take` gave.
    pub fn parse(mut bytes: &[u8]) -> impl Iterator<Item = Delta<'_>> {
        std::iter::from_fn(move || {
            let header = Header(read_data(bytes.split_off(..8)?)[0]);
            let key = bytes.split_off(..header.key_words() * 8)?;
            let data = read_data(bytes.split_off(..header.kind().words() * 8)?);
            Some(Delta { aggregation: header.id(), key, kind: header.kind(), bucket: header.detail(), data })
        })
    }

    /// Merges one entry, given as its header and then the words of its key and data.
    pub(super) fn add(&mut self, header: Header, words: impl Iterator<Item = u64>) {
        let start = self.entries.len();
        self.entries.extend_from_slice(&header.0.to_le_bytes());
        words.for_each(|word| self.entries.extend_from_slice(&word.to_le_bytes()));
        let (known, entry) = self.entries.split_at_mut(start);
        let (key, data) = entry.split_at(8 + header.key_words() * 8);
        let hash = self.hasher.hash_one(key);
        match self.index.find(hash, |&(other, offset)| other == hash && known[offset..].starts_with(key)) {
            Some(&(_, offset)) => {
                let old = &mut known[offset + key.len()..][..data.len()];
                let merged = header.kind().merge(read_data(old), read_data(data));
                old.as_chunks_mut().0.iter_mut().zip(merged).for_each(|(to, word)| *to = word.to_le_bytes());
                self.entries.truncate(start);
            }
            None if start > MOST_BYTES => {
                self.dropped += 1;
                self.entries.truncate(start);
            }
            None => _ = self.index.insert_unique(hash, (hash, start), |entry| entry.0),
        }
    }
}
