//! The record, kept in the target, of what has been done to it.
//!
//! It is written before the changes that it lists, so whatever instant the helper is killed at, the next run can undo
//! them. A later run reads it as untrusted input, which can direct writes only at the process that supplied it.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::shelves::{Mapper, Shelf, Shelves};
use crate::agent::layout::JOURNAL;
use crate::os::memory::CodeMemory;

/// Changes whenever the encoding does.
const FORMAT: u64 = 3;
/// The format, the agent's version, and the address and the length of the current copy.
type Head = [u64; 4];
const MOST_BYTES: u64 = 64 << 20;
const MOST_HOOKS: usize = 1 << 19;

/// Bytes of code or a semaphore, before and after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub address: u64,
    pub original: Vec<u8>,
    pub patched: Vec<u8>,
}

/// The changes to one module, in the order made. They mean nothing once it is unloaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undo {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub bias: u64,
    pub changes: Vec<Change>,
}

mod path_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

/// A mapping that holds trampolines, after the address of the agent's entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Area {
    pub start: u64,
    pub size: u64,
    pub used: u64,
}

/// A trampoline that has been written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Written {
    pub at: u64,
    pub size: u32,
    pub digest: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    pub undo: Vec<Undo>,
    pub areas: Vec<Area>,
    /// By the address that each serves first.
    pub written: std::collections::BTreeMap<u64, Vec<Written>>,
    /// The index of each hook, by its address and kind. Trampolines have them built in, so they never change.
    indexes: std::collections::BTreeMap<(u64, u8), u32>,
    /// The indexes that the hooks of unloaded modules had.
    free_indexes: Vec<u32>,
    pub shelves: Shelves,
    /// The addresses whose hooks have been asked for since it was last written. `None` if it has also lost some.
    #[serde(skip)]
    touched: Option<Vec<u64>>,
}

fn read_head(text: &CodeMemory, base: u64) -> Option<Head> {
    let bytes = text.read(base + JOURNAL as u64, size_of::<Head>()).ok()?;
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect::<Vec<_>>().try_into().ok()
}

impl Journal {
    pub fn has_trampoline_at(&self, pc: u64) -> bool {
        self.areas.iter().any(|area| pc.wrapping_sub(area.start) < area.size)
    }

    /// One more than the highest index of a hook.
    pub fn hook_count(&self) -> usize {
        self.indexes.len() + self.free_indexes.len()
    }

    /// The index of the hook with this address and kind.
    pub fn index(&mut self, key: (u64, u8)) -> io::Result<u32> {
        let count = self.hook_count() as u32;
        self.touched.iter_mut().for_each(|touched| touched.push(key.0));
        let index = *self.indexes.entry(key).or_insert_with(|| self.free_indexes.pop().unwrap_or(count));
        let is_valid = (index as usize) < self.hook_count().min(MOST_HOOKS);
        if is_valid { Ok(index) } else { Err(io::Error::other(format!("a process can have {MOST_HOOKS} jumps"))) }
    }

    /// Frees the indexes and the trampolines of a module that has been unloaded from `extent`. Each area must keep its
    /// first `head` bytes.
    pub fn forget(&mut self, extent: Range<u64>, head: u64) {
        self.touched = None;
        let gone = self.indexes.extract_if((extent.start, 0)..(extent.end, 0), |_, _| true);
        self.free_indexes.extend(gone.map(|(_, index)| index));
        // The lowest go first, so that a module which is loaded again gets the same trampolines.
        self.free_indexes.sort_unstable_by(|a, b| b.cmp(a));
        if self.written.extract_if(extent, |_, _| true).count() != 0 {
            self.areas.iter_mut().for_each(|area| area.used = head);
            for written in self.written.values().flatten() {
                let area = self.areas.iter_mut().find(|area| written.at.wrapping_sub(area.start) < area.size);
                area.into_iter()
                    .for_each(|area| area.used = area.used.max(written.at - area.start + u64::from(written.size)));
            }
        }
    }

    /// The journal in the span at `base`, with the version of the agent there. None has been written in a span whose
    /// maker was killed early.
    pub fn read(text: &CodeMemory, base: u64) -> Option<(u64, Journal)> {
        let [FORMAT, version, address, length @ ..=MOST_BYTES] = read_head(text, base)? else { return None };
        let mut journal = Journal::decode(&text.read(address, length as usize).ok()?)?;
        journal.shelves.forget_unmapped(text);
        Some((version, journal))
    }

    /// Writes it to the half of its shelf that the current copy is not in, and then makes that the current copy.
    pub fn write(&mut self, text: &CodeMemory, base: u64, version: u64, map: Mapper) -> io::Result<()> {
        let bytes = loop {
            let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
            if bytes.len() as u64 > MOST_BYTES {
                return Err(io::Error::other("too many sites are enabled"));
            }
            // The journal lists its own shelf, so moving that changes it.
            if !self.shelves.reserve(base, Shelf::Journal, 2 * bytes.len(), (text, map))? {
                break bytes;
            }
        };
        let Range { start, end } = self.shelves.get(base, Shelf::Journal);
        let is_first_taken = read_head(text, base).is_some_and(|head| head[2] == start);
        let address = if is_first_taken { start.midpoint(end) } else { start };
        text.write(address, &bytes)?;
        let head: Head = [FORMAT, version, address, bytes.len() as u64];
        self.commit(text, base, head)
    }

    fn commit(&mut self, text: &CodeMemory, base: u64, head: Head) -> io::Result<()> {
        text.write(base + JOURNAL as u64, object::pod::bytes_of_slice(&head))?;
        self.touched = Some(Vec::new());
        Ok(())
    }

    /// Adds `undo`, and writes a supplement after the current copy, which has that and the new hooks and trampolines.
    /// Returns false if the whole must be written instead.
    pub fn append(&mut self, text: &CodeMemory, base: u64, undo: Vec<Undo>) -> io::Result<bool> {
        self.undo.extend_from_slice(&undo);
        let Some((touched, [_, version, address, length])) = self.touched.take().zip(read_head(text, base)) else {
            return Ok(false);
        };
        let indexes = touched.iter().flat_map(|&at| self.indexes.range((at, 0)..=(at, u8::MAX)));
        let supplement = Journal {
            undo,
            areas: self.areas.clone(),
            written: touched.iter().filter_map(|at| Some((*at, self.written.get(at)?.clone()))).collect(),
            indexes: indexes.map(|(&key, &index)| (key, index)).collect(),
            free_indexes: self.free_indexes.clone(),
            shelves: self.shelves.clone(),
            touched: None,
        };
        let bytes = postcard::to_stdvec(&supplement).map_err(io::Error::other)?;
        let Range { start, end } = self.shelves.get(base, Shelf::Journal);
        let (total, room) = (length.saturating_add(bytes.len() as u64), end.saturating_sub(start) / 2);
        if ![start, start.midpoint(end)].contains(&address) || total > room.min(MOST_BYTES) {
            return Ok(false);
        }
        text.write(address.wrapping_add(length), &bytes)?;
        self.commit(text, base, [FORMAT, version, address, total]).map(|()| true)
    }

    /// A copy, with its supplements.
    fn decode(bytes: &[u8]) -> Option<Journal> {
        let (mut journal, mut rest) = postcard::take_from_bytes::<Journal>(bytes).ok()?;
        while !rest.is_empty() {
            let more: Journal;
            (more, rest) = postcard::take_from_bytes(rest).ok()?;
            journal.undo.extend(more.undo);
            journal.written.extend(more.written);
            journal.indexes.extend(more.indexes);
            (journal.areas, journal.free_indexes, journal.shelves) = (more.areas, more.free_indexes, more.shelves);
        }
        Some(journal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::layout::HEADER;

    #[test]
    fn a_journal_with_supplements_is_read_back_as_it_stands() {
        let (mut span, text) = (vec![0u8; HEADER], CodeMemory::open(std::process::id() as i32).unwrap());
        let (base, mut journal, mut appended) = (span.as_mut_ptr().expose_provenance() as u64, Journal::default(), 0);
        journal.areas.push(Area { start: 1 << 40, size: 1 << 20, used: 0 });
        for round in 0..400 {
            let (address, area) = (0x1000 + 8 * round, &mut journal.areas[0]);
            journal.written.insert(address, vec![Written { at: area.start + area.used, size: 16, digest: round }]);
            area.used += 16;
            journal.index((address, 0)).unwrap();
            if round == 390 {
                journal.forget(0x1000..0x1020, 0);
            }
            let changes = vec![Change { address, original: vec![1; 5], patched: vec![2; 5] }];
            match journal.append(&text, base, vec![Undo { path: "a".into(), bias: 0, changes }]).unwrap() {
                true => appended += 1,
                false => {
                    journal.write(&text, base, 7, &mut |_| unreachable!("the first shelf is large enough")).unwrap()
                }
            }
            let (version, read) = Journal::read(&text, base).unwrap();
            assert_eq!((version, postcard::to_stdvec(&read)), (7, postcard::to_stdvec(&journal)), "in round {round}");
        }
        assert!((390..=398).contains(&appended), "{appended}");
    }
}
