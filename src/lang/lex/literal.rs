//! The values of integer, character and string constants.

use crate::lang::diagnostic::{Diagnostic, Tag};
use crate::lang::source::Span;
use crate::lang::tree::Int;

/// An integer constant, with the first type of C's list for its base and suffix that holds it.
pub fn integer(text: &str, span: Span) -> Result<(u64, Int), Diagnostic> {
    let error = |tag: Tag, why: &str| Diagnostic::new(tag, span, format!("`{text}` {why}"));
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches(['u', 'l']);
    let suffix = &lower[number.len()..];
    let (digits, radix) = match number.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (number, if number.starts_with('0') { 8 } else { 10 }),
    };
    if text.contains('.') {
        let remedy = "scale the value and use integers";
        return Err(error("D_SYNTAX", "is a floating-point constant, which D does not have").remedy(remedy));
    }
    let is_number = !digits.is_empty() && digits.chars().all(|digit| digit.is_digit(radix.max(10)));
    if !is_number || !["", "u", "l", "ul", "lu", "ll", "ull", "llu"].contains(&suffix) {
        return Err(error("D_SYNTAX", "is not a number, and a name cannot start with a digit"));
    }
    if radix == 8 && digits.contains(['8', '9']) {
        return Err(error("D_INT_DIGIT", "has a digit that octal lacks").remedy("drop the leading 0 for decimal"));
    }
    let value = u64::from_str_radix(digits, radix).map_err(|_| error("D_INT_OFLOW", "does not fit in 64 bits"))?;
    let (unsigned, long) = (suffix.contains('u'), suffix.contains('l'));
    let int = match value {
        ..=0x7fff_ffff if !long => Int { bytes: 4, signed: !unsigned },
        ..=0xffff_ffff if !long && (unsigned || radix != 10) => Int { bytes: 4, signed: false },
        _ => Int { bytes: 8, signed: !unsigned && i64::try_from(value).is_ok() },
    };
    Ok((value, int))
}

/// A character constant, given what lies between its quotes. It may hold up to eight characters.
pub fn character(inside: &[u8], span: Span) -> Result<(u64, Int), Diagnostic> {
    let bytes = unescape(inside, b'\'');
    let remedy = "a string goes in double quotes";
    match bytes.len() {
        0 => Err(Diagnostic::new("D_CHR_NULL", span, "the character constant is empty").remedy(remedy)),
        9.. => Err(Diagnostic::new("D_CHR_OFLOW", span, "the character constant is too long").remedy(remedy)),
        1 => Ok((bytes[0] as i8 as u64, Int::I32)),
        length => {
            let int = if length <= 4 { Int::I32 } else { Int::I64 };
            Ok((int.wrap(bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))), int))
        }
    }
}

/// Replaces C's escapes. As in DTrace, an unknown one keeps its backslash.
pub fn unescape(mut text: &[u8], quote: u8) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(&byte) = text.split_off_first() {
        let (escaped, length) = match (byte, text) {
            (b'\\', [b'\n', ..]) => (None, 1),
            (b'\\', [b'\r', b'\n', ..]) => (None, 2),
            (b'\\', [b'0'..=b'7', ..]) => number(text, 8, 3),
            (b'\\', [b'x', digits @ ..]) if digits.first().is_some_and(u8::is_ascii_hexdigit) => {
                let (value, length) = number(digits, 16, usize::MAX);
                (value, length + 1)
            }
            (b'\\', [next, ..]) if [quote, b'"', b'\\'].contains(next) => (Some(*next), 1),
            (b'\\', [next, ..]) if let Some(index) = b"abtnvfr".iter().position(|letter| letter == next) => {
                (Some(7 + index as u8), 1)
            }
            _ => (Some(byte), 0),
        };
        bytes.extend(escaped);
        text = &text[length..];
    }
    bytes
}

/// The low byte of the number that `text` starts with, and its length.
fn number(text: &[u8], radix: u32, longest: usize) -> (Option<u8>, usize) {
    let digits = text.iter().take(longest).map_while(|byte| char::from(*byte).to_digit(radix));
    let (value, length) = digits.fold((0u32, 0), |(value, length), digit| ((value * radix + digit) & 0xff, length + 1));
    (Some(value as u8), length)
}
