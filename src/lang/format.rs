//! The format strings of `printf`, `printa`, `system` and `freopen`.
//!
//! A [`Format`] is well formed; whether it fits its arguments is the checker's question.

use super::diagnostic::Tag;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Format {
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// Literal text; `%%` is already `%`.
    Text(Vec<u8>),
    Conversion(Conversion),
}

/// One `%...`. It takes a value for a `*` width, then one for a `*` precision, then its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conversion {
    /// One of `aAcCdeEfgGikopsSTuxXY`.
    pub letter: u8,
    /// `#`
    pub alternate: bool,
    /// `0`
    pub zero: bool,
    /// `-`
    pub left: bool,
    /// `+`
    pub plus: bool,
    /// A space.
    pub space: bool,
    /// `@`: the value of an aggregation, not a key.
    pub aggregation: bool,
    /// The `?` width is `Fixed(16)`.
    pub width: Option<Count>,
    pub precision: Option<Count>,
    pub length: Length,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Fixed(u32),
    /// `*`
    Argument,
}

/// The size prefix. Without one, an integer is printed at its own size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Length {
    #[default]
    Natural,
    /// `hh`
    Char,
    /// `h`
    Short,
    /// `l`, `z`, `j` or `t`
    Long,
    /// `ll` or `L`
    LongLong,
    /// `w`, before `c` or `s`.
    Wide,
}

/// The largest width or precision that a format may spell out.
const MAX_COUNT: u32 = 1 << 20;

impl Format {
    pub fn conversions(&self) -> impl Iterator<Item = &Conversion> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Conversion(conversion) => Some(conversion),
            Piece::Text(_) => None,
        })
    }

    /// Parses `text`. A failure gives the tag and the message of the first error.
    pub fn parse(mut text: &[u8]) -> Result<Format, (Tag, String)> {
        let mut pieces = Vec::new();
        let mut literal = Vec::new();
        let mut number = 0;
        while let Some(&byte) = text.split_off_first() {
            if byte != b'%' {
                literal.push(byte);
            } else if let Some(rest) = text.strip_prefix(b"%") {
                literal.push(b'%');
                text = rest;
            } else {
                number += 1;
                let conversion = Conversion::parse(&mut text)
                    .map_err(|cause| ("D_SYNTAX", format!("conversion {number} of the format {cause}")))?;
                if !literal.is_empty() {
                    pieces.push(Piece::Text(std::mem::take(&mut literal)));
                }
                pieces.push(Piece::Conversion(conversion));
            }
        }
        if !literal.is_empty() {
            pieces.push(Piece::Text(literal));
        }
        Ok(Format { pieces })
    }
}

impl Conversion {
    /// How many values its width and precision take.
    pub fn stars(&self) -> usize {
        [self.width, self.precision].into_iter().filter(|&count| count == Some(Count::Argument)).count()
    }

    /// Parses what follows a `%`. As in DTrace, flags may come after the width too: `%8@d`.
    fn parse(text: &mut &[u8]) -> Result<Conversion, String> {
        let mut it = Conversion::default();
        let mut after_dot = false;
        loop {
            let count = if after_dot { &mut it.precision } else { &mut it.width };
            match *text.first().ok_or("has no letter; write `%%` for a percent sign")? {
                b'#' => it.alternate = true,
                b'0' if !after_dot => it.zero = true,
                b'-' => it.left = true,
                b'+' => it.plus = true,
                b' ' => it.space = true,
                // The C locale groups no digits.
                b'\'' => {}
                b'@' => it.aggregation = true,
                b'?' => *count = Some(Count::Fixed(16)),
                b'*' if *count == Some(Count::Argument) => return Err("has more than one `*`".into()),
                b'*' => *count = Some(Count::Argument),
                b'.' if after_dot => return Err("has more than one `.`".into()),
                b'.' => (after_dot, it.precision) = (true, Some(Count::Fixed(0))),
                b'$' => return Err("uses `%n$`, which D does not have; put the arguments in order".into()),
                b'0'..=b'9' => {
                    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
                    let value =
                        text[..digits].iter().fold(0, |n, digit| (n * 10 + u32::from(digit - b'0')).min(1 << 24));
                    if value > MAX_COUNT {
                        return Err(format!("has a width or precision over {MAX_COUNT}"));
                    }
                    *count = Some(Count::Fixed(value));
                    *text = &text[digits..];
                    continue;
                }
                _ => break,
            }
            *text = &text[1..];
        }
        let (length, rest) = match *text {
            [b'h', b'h', rest @ ..] => (Length::Char, rest),
            [b'l', b'l', rest @ ..] | [b'L', rest @ ..] => (Length::LongLong, rest),
            [b'h', rest @ ..] => (Length::Short, rest),
            [b'l' | b'z' | b'j' | b't', rest @ ..] => (Length::Long, rest),
            [b'w', rest @ ..] => (Length::Wide, rest),
            rest => (Length::Natural, rest),
        };
        let letters: &[u8] = match length {
            Length::Natural => b"aAcCdeEfgGikopsSTuxXY",
            Length::Char | Length::Short => b"diouxX",
            Length::Long => b"cdeEfgGiosuxX",
            Length::LongLong => b"deEfgGiouxX",
            Length::Wide => b"cs",
        };
        match rest.first() {
            Some(letter) if letters.contains(letter) => (it.letter, it.length, *text) = (*letter, length, &rest[1..]),
            Some(b'%') => return Err("puts flags on `%%`, which takes none".into()),
            _ => {
                let name = &text[..text.len().min(text.len() - rest.len() + 1)];
                return Err(format!("is `%{}`, which D does not have", name.escape_ascii()));
            }
        }
        Ok(it)
    }
}
