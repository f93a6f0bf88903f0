//! The hash table behind aggregations and associative arrays.
//!
//! Entries are appended to a heap and found through an open-addressed index of their offsets. An entry is a
//! [`Header`], the key's words and the data's. Firings only add entries, and publish each with one store, so a thread
//! that dies or stops halfway blocks no other. Only the tracer removes them.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::bytes::{Buffer, Bytes, Word};
use super::host::numbered;

/// How often a firing asks for room for one entry. Other threads may take the room first, but not for ever.
pub const ATTEMPTS: usize = 64;
/// How far a search goes. The index is at most half full, so only garbage makes a run this long.
pub const PROBES: usize = 512;
/// No entry takes fewer words than this. The index has a slot for every two words, so it stays at least half empty.
pub const SMALLEST_ENTRY: usize = 4;
/// The most words that an entry's data takes.
pub const CELLS: usize = 6;

numbered! {
    /// What an entry's data is.
    Kind {
        /// One word that says where an array's string lies. No aggregation has this kind, so a header of zero
        /// marks one that is unfinished.
        String = 0,
        /// One word that says where an array's structure lies.
        Structure = 1,
        Min = 2,
        Max = 3,
        /// The count, and the sum in two words, low first. No 2^64 values can overflow it.
        Avg = 4,
        /// The words of `Avg`, and then the sum of squares in three words.
        Stddev = 5,
        /// One word: how many values there were.
        Count = 6,
        /// One word, which for an array is the element.
        Sum = 7,
    }
}

impl Kind {
    #[inline(always)]
    pub(super) fn words(self) -> usize {
        match self {
            Kind::Avg => 3,
            Kind::Stddev => CELLS,
            _ => 1,
        }
    }
}

/// The first word of an entry. From the low end: 16 bits of key length in words, 3 of [`Kind`], 21 of the aggregation's
/// or array's id, and 24 of detail: a histogram's bucket, or the size of an array's strings or structures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    /// Ids and details are below these.
    #[cfg(not(rdtrace_agent))]
    pub const LIMITS: (u32, u32) = (1 << 21, 1 << 23);

    #[cfg(not(rdtrace_agent))]
    pub fn new(id: u32, kind: Kind, keys: usize, detail: u32) -> Header {
        Header(u64::from(id) << 19 | (kind as u64) << 16).with_key_words(keys).with_detail(detail.into())
    }

    #[cfg(not(rdtrace_agent))]
    pub(super) fn id(self) -> u32 {
        (self.0 >> 19) as u32 % Header::LIMITS.0
    }

    #[inline(always)]
    pub(super) fn key_words(self) -> usize {
        usize::from(self.0 as u16)
    }

    #[inline(always)]
    pub(super) fn kind(self) -> Kind {
        Kind::from_number(self.0 >> 16 & 7).unwrap_or(Kind::Count)
    }

    /// Whether it has this kind and this many words of key.
    #[inline(always)]
    pub(super) fn is(self, kind: Kind, key_words: u16) -> bool {
        self.0 % (1 << 19) == (kind as u64) << 16 | u64::from(key_words)
    }

    #[inline(always)]
    pub(super) fn detail(self) -> i32 {
        (self.0 as i64 >> 40) as i32
    }

    #[inline(always)]
    pub(super) fn with_key_words(self, words: usize) -> Header {
        Header(self.0 & !0xffff | words as u64)
    }

    /// Fills in a detail that was zero.
    #[inline(always)]
    pub(super) fn with_detail(self, detail: u64) -> Header {
        Header(self.0 | detail << 40)
    }

    /// The heap words that the entry takes.
    #[inline(always)]
    pub(super) fn entry_words(self) -> usize {
        (1 + self.key_words() + self.kind().words()).max(SMALLEST_ENTRY)
    }
}

/// The hash of a key, taken in word by word. It leaves out the length, which is not known until the end.
#[derive(Clone, Copy)]
pub struct Hasher(u64);

impl Hasher {
    pub(super) const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

    #[inline(always)]
    pub fn new(header: Header) -> Hasher {
        Hasher(header.0 | 0xffff)
    }

    #[inline(always)]
    pub fn add(&mut self, word: u64) {
        // The high bits of a product are the best mixed, and the next one spreads the low bits.
        self.0 = (self.0 ^ word).wrapping_mul(Hasher::MIX).rotate_left(26);
    }

    /// 24 bits, which is enough for the largest index.
    #[inline(always)]
    pub fn finish(self) -> usize {
        (self.0.wrapping_mul(Hasher::MIX) >> 40) as usize
    }
}

#[inline(always)]
pub fn hash(header: Header, key: impl Iterator<Item = u64>) -> usize {
    let mut hasher = Hasher::new(header);
    key.for_each(|word| hasher.add(word));
    hasher.finish()
}

/// What identifies an entry. The header counts the words.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub header: Header,
    pub words: &'a [Word],
    pub hash: usize,
}

impl<'a> Key<'a> {
    #[inline(always)]
    pub fn new(header: Header, words: &'a [Word]) -> Self {
        Key { header, words, hash: hash(header, words.iter().map(Word::get)) }
    }

    /// The key of an aggregation that has none. The linker has computed `home`, the hash of `header` without a bucket, so
    /// only the hash of the bucket remains to be added.
    #[inline(always)]
    pub fn none(header: Header, home: u16, bucket: u64) -> Self {
        let hash = Hasher(Header(0).with_detail(bucket).0).finish() + usize::from(home);
        Key { header: header.with_detail(bucket), words: &[], hash }
    }
}

/// A key that is one integer.
#[derive(Clone, Copy)]
pub struct IntegerKey(pub Header, pub u64);

/// A key that is one string, read where it lies and not laid out by `put_text` first.
#[derive(Clone, Copy)]
pub struct TextKey<'a>(pub Header, pub Bytes<'a>);

/// A key, in any form that can be looked for.
pub trait Sought: Copy {
    fn header(self) -> Header;

    fn len(self) -> usize;

    fn hash(self) -> usize;

    /// Returns zero if `words`, which holds `len` words, equals the key.
    fn difference(self, words: &[Word]) -> u64;
}

impl Sought for Key<'_> {
    #[inline(always)]
    fn header(self) -> Header {
        self.header
    }

    #[inline(always)]
    fn len(self) -> usize {
        self.words.len()
    }

    #[inline(always)]
    fn hash(self) -> usize {
        self.hash
    }

    #[inline(always)]
    fn difference(self, words: &[Word]) -> u64 {
        words.iter().zip(self.words).fold(0, |so_far, (a, b)| so_far | a.get() ^ b.get())
    }
}

impl Sought for IntegerKey {
    #[inline(always)]
    fn header(self) -> Header {
        self.0
    }

    #[inline(always)]
    fn len(self) -> usize {
        1
    }

    #[inline(always)]
    fn hash(self) -> usize {
        hash(self.0, [self.1].into_iter())
    }

    #[inline(always)]
    fn difference(self, words: &[Word]) -> u64 {
        words.first().map_or(1, |word| word.get() ^ self.1)
    }
}

impl Sought for TextKey<'_> {
    #[inline(always)]
    fn header(self) -> Header {
        self.0.with_key_words(self.len())
    }

    #[inline(always)]
    fn len(self) -> usize {
        self.1.len() / 8 + 2
    }

    #[inline(always)]
    fn hash(self) -> usize {
        let mut hasher = Hasher::new(self.0);
        hasher.add(self.1.len() as u64);
        self.1.each_word(|_, word| hasher.add(word));
        hasher.finish()
    }

    #[inline(always)]
    fn difference(self, words: &[Word]) -> u64 {
        let Some((len, words)) = words.split_first() else { return 1 };
        len.get() ^ self.1.len() as u64 | self.1.difference(words)
    }
}

/// An entry's data, and whatever follows it if its kind has fewer words.
pub type Cells = [Word; CELLS];

/// Points to a table's block, which holds the index, the hints, the counters and the heap, in that order.
#[repr(C)]
pub struct Table {
    /// The address of the heap.
    pub start: Word,
    /// The size of the heap, which is zero or a power of two. One more word follows it.
    pub words: Word,
    /// The address of the index. Each slot is 0, or an entry's offset plus 1.
    pub index: Word,
    /// One less than the number of slots, which is a power of two.
    pub mask: Word,
    /// The address of as many hints as there are slots. Only a table of aggregations has them.
    pub hints: Word,
}

impl Table {
    #[inline(always)]
    pub fn heap(&self) -> &[Word] {
        // SAFETY: the tracer keeps the pointer valid.
        unsafe { core::slice::from_raw_parts(self.start.pointer(), self.words.fixed()) }
    }

    #[inline(always)]
    pub fn buffer(&self) -> Buffer<'_> {
        // SAFETY: the tracer keeps the pointer valid, and a word follows the heap.
        unsafe { Buffer::from_raw(self.start.pointer(), self.words.fixed() * 8) }
    }

    #[inline(always)]
    fn counter<const BACK: usize>(&self) -> &Word {
        // SAFETY: the tracer keeps the pointer valid, and `COUNTER_WORDS` counters lie before the heap.
        unsafe { &*self.start.pointer::<Word>().sub(BACK) }
    }

    /// How many words of the heap are taken.
    #[inline(always)]
    pub fn used(&self) -> &Word {
        self.counter::<1>()
    }

    /// The words of the last allocation that failed.
    #[inline(always)]
    pub fn wanted(&self) -> &Word {
        self.counter::<2>()
    }

    /// How many more allocations are to fail without asking for room, because there was none to make.
    #[inline(always)]
    pub fn refusals(&self) -> &Word {
        self.counter::<3>()
    }

    #[inline(always)]
    pub fn slot(&self, hash: usize) -> &AtomicU32 {
        // SAFETY: the tracer keeps the pointer valid, and the mask keeps the slot within the index.
        unsafe { &*self.index.pointer::<AtomicU32>().add(hash & self.mask.fixed()) }
    }

    #[cfg(not(rdtrace_agent))]
    pub fn slots(&self) -> &[AtomicU32] {
        // SAFETY: the tracer keeps the pointer valid.
        unsafe { core::slice::from_raw_parts(self.index.pointer(), self.mask.fixed() + 1) }
    }

    /// The data of the entry that a slot names, if it has this key.
    #[inline(always)]
    pub(super) fn matching(&self, slot: u32, key: impl Sought) -> Option<&Cells> {
        let start = slot.wrapping_sub(1) as usize;
        // No key is longer than the mask, which spares a check for overflow.
        let (header, rest) = self.heap().get(start..start + 1 + (key.len() & 0xffff) + CELLS)?.split_first()?;
        let (words, data) = rest.split_last_chunk()?;
        (header.get() == key.header().0 && key.difference(words) == 0).then_some(data)
    }

    /// Finds a key's data. Unless it is `THOROUGH`, it looks only in the first slot where the key could be.
    #[inline(always)]
    pub fn look_up<const THOROUGH: bool>(&self, key: impl Sought) -> Option<&Cells> {
        match THOROUGH {
            true => self.probe(key).map(|(_, cells)| cells),
            false => self.matching(self.slot(key.hash()).load(Acquire), key),
        }
    }

    /// Whether a key's first slot is empty, which shows that it has no entry.
    #[inline(always)]
    pub fn lacks(&self, key: impl Sought) -> bool {
        self.slot(key.hash()).load(Acquire) == 0
    }

    /// The offset of a key's entry, and its data.
    #[inline(always)]
    pub fn probe(&self, key: impl Sought) -> Option<(usize, &Cells)> {
        let home = key.hash();
        for slot in home..home + PROBES {
            let entry = Some(self.slot(slot).load(Acquire)).filter(|&entry| entry != 0)?;
            if let Some(cells) = self.matching(entry, key) {
                return Some((entry as usize - 1, cells));
            }
        }
        None
    }

    /// Takes words from the heap, and gives their offset. `shared` says that other threads may be doing the same.
    #[inline(always)]
    pub fn allocate(&self, words: usize, shared: bool) -> Option<usize> {
        // The margin lets any entry's data be viewed as `Cells`.
        let fits = |used: u64| (used as usize).saturating_add(words + CELLS) <= self.heap().len();
        let used = self.used().get();
        if fits(used) {
            if !shared {
                self.used().set(used + words as u64);
                return Some(used as usize);
            }
            let used = self.used().fetch_add(words as u64);
            if fits(used) {
                return Some(used as usize);
            }
        }
        self.wanted().set(words as u64);
        None
    }

    /// Adds an array's element, as zero. The key comes in parts, so that the caller need not put it on its stack.
    #[inline(never)]
    pub fn insert_zero(&self, header: Header, words: &[Word], shared: bool) -> Option<&Cells> {
        self.insert(Key::new(header, words), &[0; CELLS], shared)
    }

    /// Adds an entry that `look_up` did not find. If another thread has added it since, gives that one.
    #[inline(always)]
    pub fn insert(&self, key: Key, data: &[u64; CELLS], shared: bool) -> Option<&Cells> {
        let mut entry = None;
        for probe in 0..PROBES {
            let slot = self.slot(key.hash + probe);
            if slot.load(Acquire) == 0 {
                let own = match entry {
                    Some(own) => own,
                    None => *entry.insert(self.append(key, data, shared)?),
                };
                if shared {
                    // Whoever wins the slot, its entry is compared below.
                    let _ = slot.compare_exchange(0, own, AcqRel, Acquire);
                } else {
                    slot.store(own, Release);
                }
            }
            if let Some(data) = self.matching(slot.load(Acquire), key) {
                return Some(data);
            }
        }
        self.wanted().set(key.header.entry_words() as u64);
        None
    }

    /// Writes an entry, and gives what its slot is to hold.
    #[inline(always)]
    fn append(&self, key: Key, data: &[u64; CELLS], shared: bool) -> Option<u32> {
        let start = self.allocate(key.header.entry_words(), shared)?;
        let (header, rest) = self.heap().get(start..)?.split_first()?;
        let (words, cells) = rest.split_at_checked(key.words.len())?;
        words.iter().zip(key.words).for_each(|(to, from)| to.set(from.get()));
        cells.iter().zip(data).take(key.header.kind().words()).for_each(|(to, from)| to.set(*from));
        header.set(key.header.0);
        Some(start as u32 + 1)
    }
}
