//! What a process remembers of its descriptors and of its threads' names, so that a firing need not ask for them.
//!
//! The helper fills a [`Cell`] when it answers, and the agent uses the cell for as long as nothing can have changed.
//!
//! - The hooks around a system call that changes a descriptor count the change as it begins and as it ends. A cell is
//!   good while its counts are those from before it was filled, and none was under way then. If the second hook never
//!   runs, the helper is asked each time, which is slow but right.
//! - A name that a runtime has given is good while its *guard*, a copy of the memory that it was read from, holds.

use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use crate::arch::calls::DescriptorChange;
use crate::vm::Fact;

/// The low bits of a count of changes are those under way.
const UNDER_WAY: u64 = 0xffff;
/// This one of them stands for a change that never ends.
const ENDLESS: u64 = 0x8000;
/// How many epochs a thread goes by its name in the kernel, before it asks whether a runtime has given it another.
const EPOCHS_TRUSTED: u64 = 8;

/// All zeroes is an empty table.
#[repr(C, align(4096))]
pub struct Table {
    /// Counts the changes that may concern any descriptor.
    changes: AtomicU64,
    /// Not zero if no seccomp filter keeps a thread from asking the kernel for its name.
    pub may_ask_kernel: AtomicU32,
    descriptors: [Cell; 4096],
    threads: [Cell; 1024],
}

#[repr(C, align(512))]
pub struct Cell {
    changes: AtomicU64,
    /// Odd while the helper writes.
    version: AtomicU64,
    /// See [`key`].
    key: AtomicU64,
    /// For a descriptor, the counts of changes. For a thread, [`GUARDED`] or a [`period`].
    stamp: AtomicU64,
    /// For each fact, one more than the index of its first word, times `LENGTHS`, plus its length. Zero if it is missing.
    parts: [AtomicU16; 12],
    /// A guard, if there is one, and then the texts.
    pub words: [AtomicU64; 57],
}

const LENGTHS: usize = 512;
/// The stamp of a name that has a guard.
pub const GUARDED: u64 = 0;

/// Whose a descriptor or a thread is matters, as the child of a `vfork` shares the table and not the descriptors.
#[inline(always)]
pub fn key(pid: u32, number: u32) -> u64 {
    u64::from(pid) << 32 | u64::from(number)
}

/// The stamp of a thread that has only its name in the kernel.
#[inline(always)]
pub fn period(epoch: u64) -> u64 {
    epoch / EPOCHS_TRUSTED + 1
}

impl Table {
    #[inline(always)]
    pub fn descriptor(&self, number: u32) -> &Cell {
        &self.descriptors[number as usize % self.descriptors.len()]
    }

    #[inline(always)]
    pub fn thread(&self, tid: u32) -> &Cell {
        &self.threads[tid as usize % self.threads.len()]
    }

    /// The stamp for what is known of a descriptor now, unless it may be changing.
    #[inline(always)]
    pub fn stamp(&self, number: u32) -> Option<u64> {
        let changes = self.descriptor(number).changes.load(SeqCst).wrapping_add(self.changes.load(SeqCst));
        (changes & UNDER_WAY == 0).then_some(changes)
    }

    #[inline(always)]
    fn counter(&self, descriptor: Option<u32>) -> &AtomicU64 {
        descriptor.map_or(&self.changes, |number| &self.descriptor(number).changes)
    }

    /// Makes every descriptor's cell stale for good.
    #[inline(always)]
    pub fn give_up_descriptors(&self) {
        self.changes.fetch_or(ENDLESS, SeqCst);
    }

    /// Makes every descriptor's cell stale.
    pub fn forget_descriptors(&self) {
        self.changes.fetch_add(UNDER_WAY + 1, SeqCst);
    }
}

/// The change that one thread has begun. A signal handler's takes its place, so the first is never counted as ended.
#[repr(C)]
pub struct Changing {
    /// The stack pointer at the call, or 0.
    sp: AtomicU64,
    /// The descriptor, or a larger number for all of them.
    descriptor: AtomicU64,
}

impl Changing {
    #[inline(always)]
    pub fn begin(&self, table: &Table, change: DescriptorChange, sp: u64) {
        let descriptor = match change {
            DescriptorChange::One(number) => Some(number),
            DescriptorChange::Any => None,
            DescriptorChange::Unseen => return table.give_up_descriptors(),
        };
        table.counter(descriptor).fetch_add(1, SeqCst);
        self.descriptor.store(descriptor.map_or(u64::MAX, u64::from), Relaxed);
        self.sp.store(sp, Relaxed);
    }

    #[inline(always)]
    pub fn is_at(&self, sp: u64) -> bool {
        self.sp.load(Relaxed) == sp
    }

    #[inline(always)]
    pub fn end(&self, table: &Table) {
        self.sp.store(0, Relaxed);
        table.counter(self.descriptor.load(Relaxed).try_into().ok()).fetch_add(UNDER_WAY, SeqCst);
    }
}

/// Fills `into` from `words`, as far as either reaches.
#[inline(always)]
pub fn unpack(words: &[AtomicU64], into: &mut [u8]) {
    let (mut words, (whole, rest)) = (words.iter().map(|word| word.load(Relaxed)), into.as_chunks_mut());
    whole.iter_mut().zip(&mut words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    let last = words.next().unwrap_or(0);
    rest.iter_mut().enumerate().for_each(|(index, byte)| *byte = (last >> (index % 8 * 8)) as u8);
}

/// The words that [`unpack`] makes `text` from.
#[cfg(not(rdtrace_agent))]
pub fn pack(text: &[u8]) -> impl Iterator<Item = u64> {
    text.chunks(8).map(|bytes| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
}

impl Cell {
    /// Gives what `look` finds from the stamp, if the cell is that of `key` and stays as it is meanwhile.
    #[inline(always)]
    pub fn read<T>(&self, key: u64, look: impl FnOnce(u64) -> Option<T>) -> Option<T> {
        let version = self.version.load(Acquire);
        if version % 2 == 1 || self.key.load(Relaxed) != key {
            return None;
        }
        let found = look(self.stamp.load(Relaxed));
        fence(Acquire);
        found.filter(|_| self.version.load(Relaxed) == version)
    }

    /// Copies as much of a fact as fits, and gives the length copied. What follows it in `into` may change.
    #[inline(always)]
    pub fn copy(&self, fact: Fact, into: &mut [u8]) -> Option<usize> {
        let part = usize::from(self.parts.get(fact as usize)?.load(Relaxed));
        let (words, length) = (self.words.get((part / LENGTHS).checked_sub(1)?..)?, part % LENGTHS);
        let room = into.len();
        unpack(words, into.get_mut(..room.min((length + 7) & !7))?);
        Some(length.min(room))
    }

    /// Stores the guard and as many of the facts as fit. Equal texts are stored once.
    #[cfg(not(rdtrace_agent))]
    pub fn fill(&self, key: u64, stamp: u64, guard: &[u64], facts: &[(Fact, Vec<u8>)]) {
        let version = self.version.load(Relaxed) | 1;
        self.version.store(version, Relaxed);
        fence(SeqCst);
        let (mut words, mut parts) = (guard.to_vec(), [0; 12]);
        for (fact, text) in facts {
            let twin = facts.iter().find(|(_, other)| other == text).map_or(0, |(twin, _)| parts[*twin as usize]);
            if twin != 0 {
                parts[*fact as usize] = twin;
            } else if words.len() + text.len().div_ceil(8) <= self.words.len() {
                parts[*fact as usize] = ((words.len() + 1) * LENGTHS + text.len()) as u16;
                words.extend(pack(text));
            }
        }
        self.words.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        self.parts.iter().zip(parts).for_each(|(cell, part)| cell.store(part, Relaxed));
        self.key.store(key, Relaxed);
        self.stamp.store(stamp, Relaxed);
        self.version.store(version.wrapping_add(1), SeqCst);
    }

    /// Empties the cell, if it is that of `key`.
    #[cfg(not(rdtrace_agent))]
    pub fn forget(&self, key: u64) {
        if self.key.load(Relaxed) == key {
            self.fill(0, 0, &[], &[]);
        }
    }
}
