//! Looking things up in CPython's dictionaries and instances, from outside.
//!
//! A look-up gives the *place* of a value, which is the address of the word that points to it. The entries are searched
//! in order, since the hash of a string depends on a secret of the process.

use crate::unwind::Reader;

// The same in every release from 3.11 on.
const KEYS: u64 = 32;
const VALUES: u64 = 40;
const INDEX_BYTES: u64 = 9;
const ENTRY_COUNT: u64 = 24;
const INDEXES: u64 = 32;
const TYPE: u64 = 8;
const MAX_ENTRIES: u64 = 1 << 17;

/// What differs between releases.
#[derive(Clone, Copy)]
pub struct Dicts {
    /// The `N` of 3.N.
    pub minor: u64,
}

/// One entry of a table of keys.
pub struct Entry {
    index: u64,
    /// Only a table that has keys other than strings keeps hashes.
    pub hash: Option<u64>,
    pub key: u64,
    value_at: u64,
}

fn find(keys: u64, mut is_it: impl FnMut(&Entry) -> bool, reader: &Reader) -> Option<Entry> {
    let [index_bytes, kind] = reader.array(keys.wrapping_add(INDEX_BYTES))?;
    let first = keys.wrapping_add(INDEXES).wrapping_add(1u64.checked_shl(index_bytes.into())?);
    let size = if kind == 0 { 24 } else { 16 };
    let entry = |index: u64| {
        let end = first.wrapping_add((index + 1) * size);
        let hash = (kind == 0).then(|| reader.word(end.wrapping_sub(24))).flatten();
        Some(Entry { index, hash, key: reader.pointer(end.wrapping_sub(16), 0)?, value_at: end.wrapping_sub(8) })
    };
    (0..reader.word(keys.wrapping_add(ENTRY_COUNT))?.min(MAX_ENTRIES)).filter_map(entry).find(|entry| is_it(entry))
}

/// Where an instance keeps its attributes: a table of keys, and the values if they lie apart from it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Storage {
    keys: u64,
    values: Option<u64>,
}

impl Storage {
    pub fn place(self, is_it: impl FnMut(&Entry) -> bool, reader: &Reader) -> Option<u64> {
        let entry = find(self.keys, is_it, reader)?;
        Some(self.values.map_or(entry.value_at, |values| values.wrapping_add(8 * entry.index)))
    }
}

impl Dicts {
    /// From 3.13 on, values that lie apart begin with their count.
    fn values(self, at: u64) -> u64 {
        at.wrapping_add(if self.minor >= 13 { 8 } else { 0 })
    }

    pub fn of_dict(self, dict: u64, reader: &Reader) -> Option<Storage> {
        let values = reader.pointer(dict, VALUES).map(|values| self.values(values));
        Some(Storage { keys: reader.pointer(dict, KEYS)?, values })
    }

    /// An instance of a class that is written in Python has no dictionary until one is asked for. Its class has the keys.
    pub fn of_instance(self, object: u64, reader: &Reader) -> Option<Storage> {
        const OBJECT_HEADER: u64 = 16;
        let before = |bytes: u64| reader.pointer(object.wrapping_sub(bytes), 0);
        let values = match (self.minor, before(24)) {
            (12, Some(tagged)) if tagged % 2 == 1 => tagged.wrapping_add(1),
            (_, Some(dict)) => return self.of_dict(dict, reader),
            (11, None) => before(32)?,
            (12, None) => return None,
            (_, None) => self.values(object.wrapping_add(OBJECT_HEADER)),
        };
        let cached_keys = if self.minor == 11 { 872 } else { 880 };
        Some(Storage { keys: reader.pointer(reader.pointer(object, TYPE)?, cached_keys)?, values: Some(values) })
    }
}
