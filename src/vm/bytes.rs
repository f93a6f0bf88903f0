//! Words and byte strings in memory that another thread or process may change at any time.
//!
//! A view's bounds live in the view, never in that memory, and every access is checked against them. Eight readable
//! bytes follow each view, so that strings are scanned, compared and copied a word at a time.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A shared word, with no ordering of its own.
#[repr(transparent)]
pub struct Word(pub AtomicU64);

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Reads a word that nothing changes while the caller runs, such as the size of a block. Unlike an atomic load, the
    /// compiler can fold this one into the instruction that uses it.
    #[inline(always)]
    pub fn fixed(&self) -> usize {
        // SAFETY: the word is valid, and the tracer changes these only while the firing waits for it.
        unsafe { *self.0.as_ptr() as usize }
    }

    /// Reads such a word as an address.
    #[inline(always)]
    pub fn pointer<T>(&self) -> *const T {
        self.fixed() as *const T
    }

    /// Adds atomically, and gives the old value.
    #[inline(always)]
    pub fn fetch_add(&self, value: u64) -> u64 {
        self.0.fetch_add(value, Relaxed)
    }
}

#[repr(C, packed)]
struct Unaligned(u64);

/// The low `count` bytes of `word`, for a `count` below 8.
#[inline(always)]
fn low_bytes(word: u64, count: usize) -> u64 {
    word & !(u64::MAX << (count % 8 * 8))
}

/// Bytes to read.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [Word]>,
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// `len + 8` bytes at `start` are readable for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Bytes { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, if they are all there.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Bytes { start: self.start.wrapping_add(offset), len, ..self })
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub fn take(self, len: usize) -> Self {
        Bytes { len: len.min(self.len), ..self }
    }

    /// What follows the first `count` bytes.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Bytes { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// The byte at `index`; past the end, NUL.
    #[inline(always)]
    pub fn at(self, index: usize) -> u8 {
        if index < self.len { self.word(index) as u8 } else { 0 }
    }

    /// The eight bytes at `offset`, of which those past the end mean nothing.
    #[inline(always)]
    pub fn word(self, offset: usize) -> u64 {
        // SAFETY: the offset is at most the length.
        unsafe { self.word_unchecked(offset.min(self.len)) }
    }

    /// # Safety
    /// `offset` is at most the length.
    #[inline(always)]
    unsafe fn word_unchecked(self, offset: usize) -> u64 {
        // SAFETY: eight readable bytes follow the view.
        unsafe { self.start.add(offset).cast::<Unaligned>().read_volatile().0 }
    }

    /// Visits each whole word with its index, then the remaining bytes padded with at least one NUL.
    #[inline(always)]
    pub fn each_word(self, mut visit: impl FnMut(usize, u64)) {
        let whole = self.len / 8;
        // SAFETY: neither offset is past the length.
        unsafe {
            (0..whole).for_each(|index| visit(index, self.word_unchecked(index * 8)));
            visit(whole, low_bytes(self.word_unchecked(whole * 8), self.len));
        }
    }

    /// Stores the bytes at the start of `space`, padded with one to eight NULs, and shows each word to `see`. Gives the
    /// space that is left.
    #[inline(always)]
    pub fn pack(self, space: &[Word], mut see: impl FnMut(u64)) -> Option<&[Word]> {
        let (words, rest) = space.split_at_checked(self.len / 8 + 1)?;
        self.each_word(|index, word| {
            // SAFETY: the last index is `len / 8`.
            unsafe { words.get_unchecked(index) }.set(word);
            see(word);
        });
        Some(rest)
    }

    /// Returns zero if `words` start with what `pack` would store.
    #[inline(always)]
    pub fn difference(self, words: &[Word]) -> u64 {
        let Some(words) = words.get(..self.len / 8 + 1) else { return 1 };
        let mut difference = 0;
        // SAFETY: the last index is `len / 8`.
        self.each_word(|index, word| difference |= word ^ unsafe { words.get_unchecked(index) }.get());
        difference
    }

    /// The bytes before the first NUL.
    #[inline(always)]
    pub fn until_nul(self) -> Self {
        let mut offset = 0;
        while offset < self.len {
            let word = self.word(offset);
            let zeroes = word.wrapping_sub(0x0101_0101_0101_0101) & !word & 0x8080_8080_8080_8080;
            if zeroes != 0 {
                return self.take(offset + zeroes.trailing_zeros() as usize / 8);
            }
            offset += 8;
        }
        self
    }

    /// Orders as `strcmp` does.
    #[inline]
    pub fn compare(self, other: Bytes) -> core::cmp::Ordering {
        let common = self.len.min(other.len);
        let mut offset = 0;
        while offset + 8 <= common {
            let (left, right) = (self.word(offset), other.word(offset));
            if left != right {
                return left.swap_bytes().cmp(&right.swap_bytes());
            }
            offset += 8;
        }
        let tail = |bytes: Bytes| low_bytes(bytes.word(offset), common).swap_bytes();
        tail(self).cmp(&tail(other)).then(self.len.cmp(&other.len))
    }

    pub fn starts_with(self, prefix: Bytes) -> bool {
        self.take(prefix.len).compare(prefix).is_eq()
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = u8> + ExactSizeIterator + use<'a> {
        (0..self.len).map(move |index| self.at(index))
    }
}

/// Bytes to write, followed by eight more that may be written too.
#[derive(Clone, Copy)]
pub struct Buffer<'a>(Bytes<'a>);

impl<'a> Buffer<'a> {
    /// # Safety
    /// `len + 8` bytes at `start` are words that can be read and written for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(start: *const Word, len: usize) -> Self {
        // SAFETY: the caller has promised that they can be read.
        Buffer(unsafe { Bytes::from_raw(start.cast(), len) })
    }

    #[inline(always)]
    pub fn bytes(self) -> Bytes<'a> {
        self.0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        self.0.part(offset, len).map(Buffer)
    }

    #[inline(always)]
    pub fn take(self, len: usize) -> Self {
        Buffer(self.0.take(len))
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Buffer(self.0.skip(count))
    }

    /// Sets one byte, if it is within the view.
    #[inline(always)]
    pub fn set(self, index: usize, byte: u8) {
        if index < self.0.len {
            // SAFETY: the byte is within the view, which was made from atomics and so may be written.
            unsafe { self.0.start.add(index).cast_mut().write_volatile(byte) }
        }
    }

    /// Sets eight bytes, which may reach into those that follow the view.
    #[inline(always)]
    pub fn set_word(self, offset: usize, word: u64) {
        // SAFETY: the view was made from atomics, which may be written, and eight more bytes of them follow it.
        unsafe {
            self.0.start.add(offset.min(self.0.len)).cast::<u64>().cast_mut().write_unaligned(word);
        }
    }

    /// Stores as much of `text` as fits, and NULs up to the next multiple of eight. `text` may lie later in this view.
    #[inline(always)]
    pub fn put(self, text: Bytes) {
        let words = self.0.start.cast::<u64>().cast_mut();
        // SAFETY: no word starts past the end of the view, and the eight bytes that follow it may be written.
        text.take(self.0.len).each_word(|index, word| unsafe { words.add(index).write_unaligned(word) });
    }

    /// Copies as `memmove` does, touching no byte outside the view.
    pub fn copy(self, from: Bytes) {
        let len = self.0.len.min(from.len);
        if self.0.start.addr().wrapping_sub(from.start.addr()) < len {
            return (0..len).rev().for_each(|index| self.set(index, from.at(index)));
        }
        (0..len / 8).for_each(|index| self.set_word(index * 8, from.word(index * 8)));
        (len & !7..len).for_each(|index| self.set(index, from.at(index)));
    }

    /// Zeroes the view, and no byte outside it.
    pub fn clear(self) {
        let len = self.0.len;
        (0..len / 8).for_each(|index| self.set_word(index * 8, 0));
        (len & !7..len).for_each(|index| self.set(index, 0));
    }

    /// Lends the bytes for a host to fill.
    ///
    /// # Safety
    /// Nothing else may use these bytes until `fill` returns. That holds for the scratch memory of the firing thread,
    /// which a host never touches while it reads for the VM, and which no other thread uses.
    #[inline(always)]
    pub unsafe fn lend<T>(self, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: the bytes are in bounds, and the caller has promised that this is the only reference in use.
        fill(unsafe { core::slice::from_raw_parts_mut(self.0.start.cast_mut(), self.0.len) })
    }
}

/// A string being built, which is cut at the end of its buffer.
pub struct Writer<'a> {
    buffer: Buffer<'a>,
    /// The length that it would have without the cut.
    pub wanted: usize,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    pub fn new(buffer: Buffer<'a>) -> Self {
        Writer { buffer, wanted: 0 }
    }

    #[inline(always)]
    pub fn written(&self) -> Bytes<'a> {
        self.buffer.0.take(self.wanted)
    }

    pub fn push(&mut self, byte: u8) {
        self.buffer.set(self.wanted, byte);
        self.wanted += 1;
    }

    #[inline(always)]
    pub fn append(&mut self, text: Bytes) {
        self.buffer.skip(self.wanted).put(text);
        self.wanted += text.len;
    }

    /// Appends `value` in `base`, with at least `width` digits.
    pub fn number(&mut self, mut value: u64, base: u64, width: usize) {
        let base = base.max(2);
        let digits = (value.checked_ilog(base).unwrap_or(0) as usize + 1).max(width);
        for place in (0..digits).rev() {
            let digit = (value % base) as u8;
            self.buffer.set(self.wanted + place, digit.wrapping_add(if digit < 10 { b'0' } else { b'a' - 10 }));
            value /= base;
        }
        self.wanted += digits;
    }
}
