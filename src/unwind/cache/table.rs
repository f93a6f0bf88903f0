//! The layout of the cache, and looking things up in it.
//!
//! Only the helper writes it, while the threads of the target go on reading. A new entry is complete before its key is
//! stored. Any other change makes `version` odd while it lasts, and a walk that spans a change of version is void.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicU32, AtomicU64};

/// All zeroes is an empty cache. Both hash tables start small and grow, so a short run touches few pages.
#[repr(C, align(4096))]
pub struct Cache {
    pub version: AtomicU32,
    /// One less than the number of entries that are in use in `places`, and in `stacks`.
    pub place_mask: AtomicU32,
    pub stack_mask: AtomicU32,
    pub places: [Place; Cache::ENTRIES],
    /// Each entry has a trail's hash in its high half, and the index of its record in `trails` in its low half.
    pub stacks: [AtomicU64; Cache::ENTRIES],
    /// Records made of a trail's length, its number of frames, the two halves of the stack's id, and the trail.
    pub trails: [AtomicU32; 7 << 17],
    /// Guards, and the offsets of frame lists. A guard is a series of checks that ends with a zero. A check is an
    /// address, a mask, the value of the masked word there, and the values of as many further words as the top bits of
    /// the address say.
    pub words: [AtomicU64; 255 << 10],
}

/// The numbers of the names that a walk has passed. Each thread has one, and a longer stack is left to the helper.
pub type Trail = [AtomicU32; 1024];

/// What is known of one key.
#[repr(C, align(32))]
pub struct Place {
    pub key: AtomicU64,
    /// The sources of a frame's rule. For a key that is no frame's, the first two hold [`Place::value`].
    pub sp: AtomicU32,
    pub pc: AtomicU32,
    pub fp: AtomicU32,
    /// How many frames the names make, and the [`flags`].
    pub count: AtomicU32,
    pub names: AtomicU32,
    /// An index in `words`, or 0 for none.
    pub guard: AtomicU32,
}

/// The high bits of [`Place::count`].
pub mod flags {
    /// These bits are the count itself.
    pub const COUNT: u32 = 0xffff;
    /// The caller was interrupted by a signal.
    pub const INTERRUPTS: u32 = 1 << 16;
    /// A return address of zero marks this frame as the outermost.
    pub const MAY_END: u32 = 1 << 17;
    /// `names` is a source, and the frame has the names of the word that it gives.
    pub const NAMED_BY_WORD: u32 = 1 << 18;
    /// `names` is the index in `words` of a frame list, and the frame stands for one call's frames in that list.
    pub const RUNS_LIST: u32 = 1 << 19;
    /// Nothing but a frame pointer could lead to the caller. The place's value is a frame pointer that does not.
    pub const DEAD_END: u32 = 1 << 20;
}

/// How much of an address's symbol is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    /// `umod`
    Module,
    /// `ufunc` and `usym`
    Function,
    /// `uaddr` and `%A`
    Address,
}

/// An address and what is asked about it. No key is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64);

impl Key {
    /// Addresses with these bits set are not a process's own, and are never stored.
    const KIND: u64 = 0xff << 56;

    #[inline(always)]
    fn new(kind: u8, address: u64) -> Key {
        Key(if address & Key::KIND == 0 { u64::from(kind) << 56 | address } else { u64::MAX })
    }

    pub fn can_be_stored(self) -> bool {
        self.0 != u64::MAX
    }

    /// A frame of `ustack()`, or of `jstack()` if it is `mixed`.
    #[inline(always)]
    pub fn frame(pc: u64, interrupted: bool, mixed: bool) -> Key {
        Key::new(4 | u8::from(interrupted) << 1 | u8::from(mixed), pc)
    }

    /// The word that names a frame which is [`flags::NAMED_BY_WORD`].
    #[inline(always)]
    pub fn word(word: u64, mixed: bool) -> Key {
        Key::new(8 | u8::from(mixed), word)
    }

    /// An instruction of an interpreter. Its value is the address of the code that holds it.
    #[inline(always)]
    pub fn instruction(address: u64) -> Key {
        Key::new(10, address)
    }

    /// A page of some thread's stack. Its value is the address of the interpreter's state for that thread.
    #[inline(always)]
    pub fn thread(sp: u64) -> Key {
        Key::new(11, sp / crate::arch::abi::PAGE)
    }

    /// An address that is to be named. Its value is the id of the name.
    #[inline(always)]
    pub fn symbol(address: u64, detail: Detail) -> Key {
        Key::new(12 | detail as u8, address)
    }

    #[inline(always)]
    pub fn hash(self) -> u32 {
        (self.0.wrapping_mul(MULTIPLIER) >> 40) as u32
    }
}

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// What is known of a trail without reading it again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    pub length: u32,
    /// How many frames the stack has. A limit may fall among the names of the trail's last place.
    pub frames: u32,
    mixture: u64,
}

impl Fingerprint {
    #[inline(always)]
    pub(super) fn push(&mut self, names: u32, count: u32, trail: &Trail) {
        if let Some(cell) = trail.get(self.length as usize) {
            cell.store(names, Relaxed);
        }
        (self.length, self.frames) = (self.length.wrapping_add(1), self.frames.wrapping_add(count));
        self.mixture = (self.mixture.rotate_left(23) ^ u64::from(names)).wrapping_mul(MULTIPLIER);
    }

    #[inline(always)]
    pub fn hash(self) -> u32 {
        (self.mixture >> 32) as u32 ^ self.frames
    }
}

impl Place {
    #[inline(always)]
    pub fn value(&self) -> u64 {
        u64::from(self.sp.load(Relaxed)) | u64::from(self.pc.load(Relaxed)) << 32
    }
}

impl Cache {
    pub const ENTRIES: usize = 1 << 16;
    /// Where in a check's first word the number of further words begins.
    pub const RUN_SHIFT: u32 = 56;
    /// How many entries are looked at for one key. The tables are never more than half full.
    pub const MAX_PROBES: u32 = 128;

    /// The index of the entry at which the search for `hash` stands after so many `probes`.
    #[inline(always)]
    pub fn index(hash: u32, probes: u32, mask: u32) -> usize {
        (hash.wrapping_add(probes) & mask) as usize % Cache::ENTRIES
    }

    #[inline(always)]
    pub fn place(&self, key: Key) -> Option<&Place> {
        let mask = self.place_mask.load(Relaxed);
        for probes in 0..Cache::MAX_PROBES {
            let place = &self.places[Cache::index(key.hash(), probes, mask)];
            match place.key.load(Acquire) {
                found if found == key.0 => return Some(place),
                0 => break,
                _ => {}
            }
        }
        None
    }

    /// The id of the stack that has exactly this trail.
    #[inline(always)]
    pub(super) fn stack(&self, print: Fingerprint, trail: &Trail) -> Option<u64> {
        let (mask, trail) = (self.stack_mask.load(Relaxed), trail.get(..print.length as usize)?);
        for probes in 0..Cache::MAX_PROBES {
            let entry = self.stacks[Cache::index(print.hash(), probes, mask)].load(Acquire);
            if entry == 0 {
                break;
            }
            if (entry >> 32) as u32 != print.hash() {
                continue;
            }
            let ([length, frames, low, high], rest) = self.trails.get(entry as u32 as usize..)?.split_first_chunk()?;
            if (length.load(Relaxed), frames.load(Relaxed)) == (print.length, print.frames)
                && rest.get(..trail.len())?.iter().zip(trail).all(|(a, b)| a.load(Relaxed) == b.load(Relaxed))
            {
                return Some(u64::from(low.load(Relaxed)) | u64::from(high.load(Relaxed)) << 32);
            }
        }
        None
    }
}
