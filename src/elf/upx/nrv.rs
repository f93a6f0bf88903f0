//! The NRV compression formats, which UPX uses unless it is asked for LZMA.
//!
//! A stream is a series of literal bytes and of copies from earlier output. The bits that tell them apart, and that spell
//! distances and lengths, are taken from 32-bit words which lie among the bytes.

/// The three formats differ in how they spell a copy's distance and length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    B,
    D,
    E,
}

/// No distance or length can be larger.
const LARGEST: usize = 1 << 32;

struct Stream<'a> {
    rest: &'a [u8],
    word: u32,
    bits_left: u32,
}

impl Stream<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn bit(&mut self) -> Option<usize> {
        if self.bits_left == 0 {
            (self.word, self.bits_left) = (u32::from_le_bytes(self.rest.split_off(..4)?.try_into().ok()?), 32);
        }
        self.bits_left -= 1;
        Some((self.word >> self.bits_left & 1) as usize)
    }

    /// A number of 2 or more, in which a bit after each digit says whether it is the last. With `in_pairs`, every digit
    /// but the last is followed by one more.
    fn number(&mut self, in_pairs: bool) -> Option<usize> {
        let mut number = 1;
        while number < LARGEST {
            number = 2 * number + self.bit()?;
            if self.bit()? == 1 {
                return Some(number);
            } else if in_pairs {
                number = 2 * (number - 1) + self.bit()?;
            }
        }
        None
    }
}

/// The `size` bytes that `packed` holds.
pub fn decompress(variant: Variant, packed: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut stream = Stream { rest: packed, word: 0, bits_left: 0 };
    let (mut out, mut distance) = (Vec::new(), 1);
    while out.len() < size {
        if stream.bit()? == 1 {
            out.push(stream.byte()?);
            continue;
        }
        // The number 2 repeats the last distance. In D and E, a new distance carries the first bit of the length.
        let first_bit = match stream.number(variant != Variant::B)? {
            2 => stream.bit()?,
            high => {
                let code = (high - 3) * 256 + usize::from(stream.byte()?);
                distance = if variant == Variant::B { code } else { code / 2 } + 1;
                if variant == Variant::B { stream.bit()? } else { !code & 1 }
            }
        };
        let length = match (variant, first_bit, stream.bit()?) {
            (Variant::E, 1, second) => 2 + second,
            (Variant::E, _, 1) => 4 + stream.bit()?,
            (Variant::E, ..) => stream.number(false)? + 4,
            (_, 0, 0) => stream.number(false)? + 3,
            (_, first, second) => 2 * first + second + 1,
        };
        let length = length + usize::from(distance > if variant == Variant::B { 0xd00 } else { 0x500 });
        let from = out.len().checked_sub(distance).filter(|_| out.len() + length <= size)?;
        // The copy may overlap what it adds.
        (from..from + length).for_each(|at| out.push(out[at]));
    }
    Some(out)
}
