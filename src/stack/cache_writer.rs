//! Adding to the cache that a process shares with the helper, while its threads read it.
//!
//! The target can write to the cache too, so all that is needed to stay in bounds is kept here. When any part is full,
//! the whole cache is emptied, and the stacks that are still in use are soon learnt again.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;

use hashbrown::HashMap;

use crate::arch::abi::PAGE;
use crate::events::Frame;
use crate::unwind::cache::{Cache, Fingerprint, Key, Place, Rule, Trail, flags};
use crate::unwind::{Evidence, Reader};

/// A hash table starts with as many entries as fill one page of places.
const FIRST_SIZE: usize = 128;
/// The longest guard, in words. Checking a longer one would cost as much as asking the helper.
const MAX_GUARD: usize = 16 << 10;

/// Keeps a process's cache mapped in the helper.
pub type SharedCache = Rc<dyn AsRef<Cache>>;

/// What is to be stored under a key. The fields are those of [`Place`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Entry {
    sources: [u32; 3],
    pub count: u32,
    pub names: u32,
    guard: u32,
}

impl Entry {
    pub fn with_rule(self, rule: Rule) -> Entry {
        let count = self.count | if rule.interrupts { flags::INTERRUPTS } else { 0 };
        Entry { sources: [rule.sp.0, rule.pc.0, rule.fp.0], count, ..self }
    }

    pub fn with_value(self, value: u64) -> Entry {
        Entry { sources: [value as u32, (value >> 32) as u32, 0], ..self }
    }

    pub fn with_guard(self, guard: u32) -> Entry {
        Entry { guard, ..self }
    }

    fn store(self, key: Key, place: &Place) {
        let [sp, pc, fp] = self.sources;
        let cells = [&place.sp, &place.pc, &place.fp, &place.count, &place.names, &place.guard];
        for (cell, value) in cells.into_iter().zip([sp, pc, fp, self.count, self.names, self.guard]) {
            cell.store(value, Relaxed);
        }
        place.key.store(key.0, Release);
    }
}

pub struct CacheWriter {
    memory: SharedCache,
    version: u32,
    contents: Contents,
}

/// The helper's own record of what the cache holds.
#[derive(Default)]
struct Contents {
    places: HashMap<Key, Entry>,
    stacks: Vec<u64>,
    /// How many entries each hash table has room for.
    place_size: usize,
    stack_size: usize,
    /// How much of `trails` and of `words` is in use.
    trails: usize,
    words: usize,
    word_indexes: HashMap<Vec<u64>, u32>,
    names: Vec<Rc<[Frame]>>,
    name_numbers: HashMap<Rc<[Frame]>, u32>,
}

impl CacheWriter {
    /// `cache` must be empty.
    pub fn new(cache: SharedCache) -> CacheWriter {
        CacheWriter { memory: cache, version: 0, contents: Contents::default() }
    }

    pub fn cache(&self) -> &Cache {
        (*self.memory).as_ref()
    }

    pub fn clear(&mut self) {
        self.change(|writer| {
            writer.contents = Contents::default();
            writer.rebuild_places();
            writer.rebuild_stacks();
        });
    }

    /// Empties the cache unless it has room for one more entry of any kind, with all that the entry refers to.
    pub fn make_room(&mut self) {
        let Contents { places, stacks, trails, words, names, .. } = &self.contents;
        if places.len().max(stacks.len()) >= Cache::ENTRIES / 2
            || names.len() >= 4 * Cache::ENTRIES
            || trails + 2 * size_of::<Trail>() > self.cache().trails.len()
            || words + 2 * MAX_GUARD > self.cache().words.len()
        {
            self.clear();
        }
    }

    /// An entry for a frame that is shown as `names`.
    pub fn named(&mut self, names: Rc<[Frame]>) -> Entry {
        let Contents { names: all, name_numbers, .. } = &mut self.contents;
        let count = names.len() as u32 & flags::COUNT;
        let number = name_numbers.entry(names).or_insert_with_key(|names| {
            all.push(names.clone());
            all.len() as u32
        });
        Entry { count, names: *number, ..Entry::default() }
    }

    /// The frames that a trail stands for.
    pub fn frames<'a>(&'a self, print: Fingerprint, trail: &'a Trail) -> impl Iterator<Item = &'a Frame> {
        let names = |number: u32| self.contents.names.get((number as usize).wrapping_sub(1));
        let numbers = trail.iter().take(print.length as usize).map(|number| number.load(Relaxed));
        numbers.map_while(names).flat_map(|names| names.iter()).take(print.frames as usize)
    }

    /// Stores a guard that holds while `evidence` is as `reader` has it, and gives its index.
    pub fn guard(&mut self, evidence: &Evidence, reader: &Reader) -> Option<u32> {
        if evidence.is_empty() {
            return Some(0);
        }
        self.words(guard_words(evidence, reader)?)
    }

    /// Stores `words`, unless they are there already, and gives their index.
    pub fn words(&mut self, words: Vec<u64>) -> Option<u32> {
        if let Some(&index) = self.contents.word_indexes.get(&words) {
            return Some(index);
        }
        let start = self.contents.words.max(1);
        let cells = self.cache().words.get(start..start + words.len()).filter(|cells| cells.len() < MAX_GUARD)?;
        cells.iter().zip(&words).for_each(|(cell, &word)| cell.store(word, Relaxed));
        self.contents.words = start + words.len();
        self.contents.word_indexes.insert(words, start as u32);
        Some(start as u32)
    }

    /// Stores `entry` under `key`. Fails if that would change nothing.
    pub fn insert(&mut self, key: Key, entry: Entry) -> Option<()> {
        key.can_be_stored().then_some(())?;
        match self.contents.places.insert(key, entry) {
            Some(old) if old == entry => return None,
            Some(_) => self.change(|writer| writer.store_place(key, entry)),
            None if self.contents.places.len() > capacity(self.contents.place_size) => {
                self.change(Self::rebuild_places)
            }
            None => self.store_place(key, entry),
        }
        Some(())
    }

    /// Stores the id of the stack that has this trail.
    pub fn insert_stack(&mut self, print: Fingerprint, trail: &Trail, id: u64) -> Option<()> {
        let trail = trail.get(..print.length as usize)?;
        let head = [print.length, print.frames, id as u32, (id >> 32) as u32];
        let start = self.contents.trails.max(1);
        let cells = self.cache().trails.get(start..start + head.len() + trail.len())?;
        let record = head.into_iter().chain(trail.iter().map(|number| number.load(Relaxed)));
        cells.iter().zip(record).for_each(|(cell, value)| cell.store(value, Relaxed));
        self.contents.trails = start + head.len() + trail.len();
        let entry = u64::from(print.hash()) << 32 | start as u64;
        self.contents.stacks.push(entry);
        if self.contents.stacks.len() > capacity(self.contents.stack_size) {
            self.change(Self::rebuild_stacks);
        } else {
            self.store_stack(entry);
        }
        Some(())
    }

    /// Does `work`, and voids every walk that sees any of it.
    fn change(&mut self, work: impl FnOnce(&mut Self)) {
        self.cache().version.store(self.version.wrapping_add(1), Relaxed);
        fence(Release);
        work(self);
        self.version = self.version.wrapping_add(2);
        self.cache().version.store(self.version, Release);
    }

    fn rebuild_places(&mut self) {
        let size = size_for(self.contents.places.len());
        self.contents.place_size = size;
        self.cache().place_mask.store(size as u32 - 1, Relaxed);
        self.cache().places[..size].iter().for_each(|place| place.key.store(0, Relaxed));
        self.contents.places.iter().for_each(|(&key, &entry)| self.store_place(key, entry));
    }

    fn rebuild_stacks(&mut self) {
        let size = size_for(self.contents.stacks.len());
        self.contents.stack_size = size;
        self.cache().stack_mask.store(size as u32 - 1, Relaxed);
        self.cache().stacks[..size].iter().for_each(|entry| entry.store(0, Relaxed));
        self.contents.stacks.iter().for_each(|&entry| self.store_stack(entry));
    }

    fn store_place(&self, key: Key, entry: Entry) {
        let mut places = probes(key.hash(), self.contents.place_size).map(|index| &self.cache().places[index]);
        if let Some(place) = places.find(|place| [0, key.0].contains(&place.key.load(Relaxed))) {
            entry.store(key, place);
        }
    }

    fn store_stack(&self, entry: u64) {
        let mut cells = probes((entry >> 32) as u32, self.contents.stack_size).map(|index| &self.cache().stacks[index]);
        if let Some(cell) = cells.find(|cell| cell.load(Relaxed) == 0) {
            cell.store(entry, Release);
        }
    }
}

/// Most keys are found at the first probe in a table that is no more than a quarter full. The largest takes twice that.
fn capacity(size: usize) -> usize {
    if size < Cache::ENTRIES { size / 4 } else { size / 2 }
}

fn size_for(entries: usize) -> usize {
    (4 * entries).next_power_of_two().clamp(FIRST_SIZE, Cache::ENTRIES)
}

fn probes(hash: u32, size: usize) -> impl Iterator<Item = usize> {
    (0..Cache::MAX_PROBES).map(move |probes| Cache::index(hash, probes, size as u32 - 1))
}

/// A guard that holds while `evidence` is as `reader` has it.
pub fn guard_words(evidence: &Evidence, reader: &Reader) -> Option<Vec<u64>> {
    let (mut words, mut head, mut last) = (Vec::<u64>::new(), 0, 0);
    for (address, mask) in masked_words(evidence) {
        let value = reader.word(address).filter(|_| address >> Cache::RUN_SHIFT == 0)? & mask;
        let continues = mask == u64::MAX && address == last + 8 && !address.is_multiple_of(PAGE);
        match words.get(head).and_then(|first| first.checked_add(1 << Cache::RUN_SHIFT)).filter(|_| continues) {
            Some(longer) => {
                words[head] = longer;
                words.push(value);
            }
            None => {
                head = words.len();
                words.extend([address, mask, value]);
            }
        }
        last = address;
    }
    words.push(0);
    Some(words)
}

/// The aligned words that hold `evidence`, in the order in which they were first read, each with a mask of its bytes.
fn masked_words(evidence: &Evidence) -> Vec<(u64, u64)> {
    let (mut words, mut indexes) = (Vec::new(), HashMap::new());
    for byte in evidence.iter().cloned().flatten() {
        let index = *indexes.entry(byte & !7).or_insert(words.len());
        words.extend((index == words.len()).then_some((byte & !7, 0)));
        words[index].1 |= 0xff << (byte % 8 * 8);
    }
    words
}
