//! The texts of one firing, as UTF-8 with a NUL.

use core::mem::MaybeUninit;

use crate::jvm::{Jni, Object};
use crate::libc;
use crate::protocol::{STRING_WORDS, VALUES};

const STACK_BYTES: usize = 2048;
/// How many units of a string are fetched at a time.
const UNITS: usize = 256;

/// Fills a stretch of memory, and drops what does not fit before the NUL.
pub struct Writer {
    start: *mut u8,
    length: usize,
    room: usize,
}

impl Writer {
    /// # Safety
    /// There are `size` bytes at `start`, at least one, for as long as the writer lives.
    pub unsafe fn new(start: *mut u8, size: usize) -> Writer {
        Writer { start, length: 0, room: size - 1 }
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        let count = bytes.len().min(self.room - self.length);
        // SAFETY: this many fit.
        unsafe { self.start.add(self.length).copy_from_nonoverlapping(bytes.as_ptr(), count) };
        self.length += count;
    }

    /// Ends the text, and gives its address.
    pub fn finish(self) -> u64 {
        // SAFETY: a byte was kept for this.
        unsafe { self.start.add(self.length).write(0) };
        self.start as u64
    }

    /// Half of a surrogate pair by itself becomes U+FFFD. So does a NUL, which would end the text for D.
    #[inline(always)]
    fn put_units(&mut self, units: &[u16]) {
        if units.len() <= self.room - self.length {
            let mut seen = 0;
            for (index, &unit) in units.iter().enumerate() {
                // SAFETY: this many fit.
                unsafe { self.start.add(self.length + index).write(unit as u8) };
                seen |= unit | unit.wrapping_sub(1);
            }
            if seen < 0x80 {
                self.length += units.len();
                return;
            }
        }
        self.encode(units.iter().copied());
    }

    #[inline(never)]
    fn encode(&mut self, units: impl Iterator<Item = u16>) {
        for character in char::decode_utf16(units) {
            let character = character.ok().filter(|&it| it != '\0').unwrap_or(char::REPLACEMENT_CHARACTER);
            self.put(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }

    /// Writes `java.lang.String[]` for `[Ljava/lang/String;`. A signature is in Java's modified UTF-8.
    pub fn put_class_name(&mut self, signature: &[u8]) {
        let dimensions = signature.iter().take_while(|&&byte| byte == b'[').count();
        let mut rest: &[u8] = match signature.get(dimensions..).unwrap_or_default() {
            [b'L', name @ .., b';'] => name,
            b"Z" => b"boolean",
            b"B" => b"byte",
            b"C" => b"char",
            b"S" => b"short",
            b"I" => b"int",
            b"J" => b"long",
            b"F" => b"float",
            _ => b"double",
        };
        self.encode(core::iter::from_fn(|| {
            let (bits, more) = match *rest.split_off_first()? {
                b'/' => (b'.', 0),
                // Only a hidden class has a dot here, and its name has a slash for it.
                b'.' => (b'/', 0),
                first @ ..0x80 => (first, 0),
                first @ ..0xe0 => (first & 0x1f, 1),
                first => (first & 0x0f, 2),
            };
            Some(rest.split_off(..more)?.iter().fold(bits.into(), |unit: u16, byte| unit << 6 | u16::from(byte & 0x3f)))
        }));
        (0..dimensions).for_each(|_| self.put(b"[]"));
    }
}

/// Lends `fire` the address of a text whose `length` Latin-1 characters lie in `words` from the offset `skip` on.
#[inline(always)]
pub fn with_short(words: [u64; STRING_WORDS], skip: usize, length: usize, fire: impl FnOnce(u64)) {
    const ONES: u64 = u64::MAX / 0xff;
    const PLACES: usize = 2048;
    let (skip, end) = (skip % 8, (skip + length) % (8 * STRING_WORDS));
    let (first, last) = (u64::MAX << (8 * skip), !(u64::MAX << (8 * (end % 8))));
    // Each word is read and written singly. The processor stalls if a wide load follows narrow stores.
    // SAFETY: it is a reference.
    let word = |index: usize| unsafe { core::ptr::read_volatile(&words[index % STRING_WORDS]) };
    let tail = word(end / 8) & last;
    // The agent finds a key fastest at the address where it last was, so a text's place depends on what it says.
    let hash = (0..end / 8).fold(tail, |hash, index| hash.rotate_left(7) ^ word(index));
    let place = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % PLACES;
    let mut room = [const { MaybeUninit::<u8>::uninit() }; PLACES + 32 * STRING_WORDS];
    // SAFETY: after any place, there is room for the words, and for three bytes for each character.
    unsafe {
        let start = room.as_mut_ptr().cast::<u8>().add(place);
        // A byte is odd if it is NUL or not ASCII. What is not text counts as 0x7f.
        let odd_in = |word: u64, text: u64| (word | (word & text | !text & !(ONES << 7)).wrapping_sub(ONES)) & text;
        let (mut odd, mut text) = (0, first);
        for index in 0..end / 8 {
            start.cast::<u64>().add(index).write_unaligned(word(index));
            (odd, text) = (odd | odd_in(word(index), text), u64::MAX);
        }
        start.cast::<u64>().add(end / 8).write_unaligned(tail);
        if (odd | odd_in(tail, text & last)) & (ONES << 7) == 0 {
            return fire(start.add(skip) as u64);
        }
        let mut writer = Writer::new(start, 32 * STRING_WORDS);
        writer.encode((skip..end).map(|at| (word(at / 8) >> (8 * (at % 8))) as u16 & 0xff));
        fire(writer.finish());
    }
}

/// Short texts lie on the stack, and the others on the heap until this is dropped.
pub struct Texts {
    stack: [MaybeUninit<u8>; STACK_BYTES],
    used: usize,
    heap: [MaybeUninit<*mut u8>; VALUES],
    allocated: usize,
}

impl Texts {
    #[inline(always)]
    pub fn new() -> Texts {
        Texts {
            stack: [const { MaybeUninit::uninit() }; _],
            used: 0,
            heap: [const { MaybeUninit::uninit() }; _],
            allocated: 0,
        }
    }

    /// Room for a text of `length` bytes.
    #[inline(always)]
    fn writer(&mut self, length: usize) -> Option<Writer> {
        let size = (length + 1).next_multiple_of(8);
        let start = match self.stack.get_mut(self.used..self.used + size) {
            Some(room) => {
                self.used += size;
                room.as_mut_ptr().cast()
            }
            None => {
                let start = *self.heap.get_mut(self.allocated)?.write(libc::malloc(size));
                self.allocated += 1;
                start
            }
        };
        // SAFETY: the memory is this firing's, and a writer does not outlive the call that asked for it.
        (!start.is_null()).then(|| unsafe { Writer::new(start, length + 1) })
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Option<u64> {
        let mut writer = self.writer(bytes.len())?;
        writer.put(bytes);
        Some(writer.finish())
    }

    pub fn joined(&mut self, parts: &[&[u8]]) -> Option<u64> {
        let mut writer = self.writer(parts.iter().map(|part| part.len() + 2).sum())?;
        for (index, part) in parts.iter().enumerate() {
            writer.put(if index == 0 { b"" } else { b", " });
            writer.put(part);
        }
        Some(writer.finish())
    }

    /// At least the first `limit` bytes of a string.
    #[inline(always)]
    pub fn string(&mut self, jni: Jni, string: Object, limit: usize) -> Option<u64> {
        let length = jni.string_length(string).min(limit + 1);
        let mut writer = self.writer((3 * length).min(limit))?;
        let (mut buffer, mut done) = ([const { MaybeUninit::uninit() }; UNITS], 0);
        while done < length {
            let mut units = jni.string_units(string, done, &mut buffer[..(length - done).min(UNITS)]);
            // A pair of surrogates is kept together.
            if let ([whole @ .., 0xd800..0xdc00], true) = (units, done + UNITS < length) {
                units = whole;
            }
            writer.put_units(units);
            done += units.len();
        }
        Some(writer.finish())
    }

    pub fn integer(&mut self, value: i64) -> Option<u64> {
        let (mut digits, mut rest, mut count) = ([b'-'; 20], value.unsigned_abs(), 0);
        for digit in digits.iter_mut().rev() {
            (*digit, rest, count) = (b'0' + (rest % 10) as u8, rest / 10, count + 1);
            if rest == 0 {
                break;
            }
        }
        self.bytes(digits.get(20 - count - usize::from(value < 0)..)?)
    }

    /// With the fewest digits that give the same value again, as a `float` if it `is_single`.
    pub fn float(&mut self, value: f64, is_single: bool) -> Option<u64> {
        let (mut text, mut length) = ([0; 40], 0);
        for digits in if is_single { 6..=9 } else { 15..=17 } {
            // SAFETY: the text has the size that the call is told, and ends in a NUL.
            let read = unsafe {
                length = libc::snprintf(text.as_mut_ptr(), text.len(), c"%.*g".as_ptr(), digits, value) as usize;
                libc::strtod(text.as_ptr(), core::ptr::null_mut())
            };
            if read == value || is_single && f64::from(read as f32) == value {
                break;
            }
        }
        // The JVM has set the locale.
        self.bytes(text.map(|byte| if byte == b',' { b'.' } else { byte }).get(..length)?)
    }
}

impl Drop for Texts {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this many have come from `malloc`.
        self.heap.iter().take(self.allocated).for_each(|text| unsafe { libc::free(text.assume_init()) });
    }
}
