//! C's numeric conversions, and padding. Integers are written without allocating.

use super::value::Integer;
use crate::lang::format::{Conversion, Length};

/// A conversion with its `*` counts filled in.
#[derive(Clone, Copy)]
pub(super) struct Spec<'a> {
    pub conversion: &'a Conversion,
    pub width: usize,
    pub left: bool,
    pub precision: Option<usize>,
}

#[inline(always)]
pub(super) fn repeat(out: &mut Vec<u8>, byte: u8, count: usize) {
    if count > 0 {
        out.resize(out.len() + count, byte);
    }
}

/// Appends text that is usually one byte or empty, and so is not worth a call of `memcpy`.
#[inline(always)]
pub(super) fn append(out: &mut Vec<u8>, text: &[u8]) {
    match *text {
        [] => {}
        [byte] => out.push(byte),
        _ => out.extend_from_slice(text),
    }
}

/// Pads what was written since `start` to `width` bytes.
#[inline(always)]
pub(super) fn pad(out: &mut Vec<u8>, start: usize, width: usize, left: bool) {
    let missing = width.saturating_sub(out.len() - start);
    repeat(out, b' ', missing);
    if !left && missing > 0 {
        out[start..].rotate_right(missing);
    }
}

/// `%*d`
pub(super) fn decimal(out: &mut Vec<u8>, value: impl itoa::Integer, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value);
    repeat(out, b' ', width.saturating_sub(digits.len()));
    out.extend_from_slice(digits.as_bytes());
}

impl Spec<'_> {
    fn sign(&self, negative: bool) -> &'static str {
        match self.conversion {
            _ if negative => "-",
            Conversion { plus: true, .. } => "+",
            Conversion { space: true, .. } => " ",
            _ => "",
        }
    }

    #[inline(always)]
    fn assemble(&self, out: &mut Vec<u8>, prefix: &str, zeros: usize, digits: &[u8], may_fill: bool) {
        let missing = self.width.saturating_sub(prefix.len() + zeros + digits.len());
        let fill = self.conversion.zero && may_fill && !self.left;
        repeat(out, b' ', if self.left || fill { 0 } else { missing });
        append(out, prefix.as_bytes());
        repeat(out, b'0', zeros + if fill { missing } else { 0 });
        out.extend_from_slice(digits);
        repeat(out, b' ', if self.left { missing } else { 0 });
    }

    /// `diuoxXp`. As in DTrace, a bare `%d` follows the sign of the value's type, and a precision of 0 is none.
    #[inline(always)]
    pub fn integer(&self, out: &mut Vec<u8>, mut value: Integer) {
        let Conversion { letter, length, alternate, .. } = *self.conversion;
        match length {
            Length::Char => value.size = 1,
            Length::Short => value.size = 2,
            Length::Long | Length::LongLong => value.size = 8,
            Length::Natural | Length::Wide => {}
        }
        let signed = matches!(letter, b'd' | b'i') && (value.signed || length != Length::Natural);
        let magnitude = if signed { value.as_signed().unsigned_abs() } else { value.as_unsigned() };

        let (mut decimal, mut other) = (itoa::Buffer::new(), [0; 22]);
        let digits = match letter {
            b'o' => in_radix(&mut other, magnitude, 3, b"0123456789abcdef"),
            b'x' | b'p' => in_radix(&mut other, magnitude, 4, b"0123456789abcdef"),
            b'X' => in_radix(&mut other, magnitude, 4, b"0123456789ABCDEF"),
            _ => decimal.format(magnitude).as_bytes(),
        };
        let precision = self.precision.unwrap_or(0);
        let zeros = precision.saturating_sub(digits.len());
        let prefix = match letter {
            _ if signed => self.sign(value.as_signed() < 0),
            _ if !alternate || magnitude == 0 => "",
            b'x' | b'p' => "0x",
            b'X' => "0X",
            b'o' if zeros == 0 => "0",
            _ => "",
        };
        self.assemble(out, prefix, zeros, digits, precision == 0);
    }

    /// `eEfgG`
    pub fn float(&self, out: &mut Vec<u8>, value: f64) {
        let Conversion { letter, alternate, .. } = *self.conversion;
        let (magnitude, precision) = (value.abs(), self.precision.unwrap_or(6));
        // No double has more digits, and Rust refuses a precision over 65,535.
        let precision = precision.min(1100);
        let scientific = |precision: usize| {
            let text = format!("{magnitude:.precision$e}");
            let (digits, exponent) = text.split_once('e').expect("the format has an exponent");
            (digits.to_owned(), Some(exponent.parse::<i32>().expect("an exponent is a number")))
        };
        let fixed = |precision: usize| (format!("{magnitude:.precision$}"), None);
        let (mut text, exponent) = match letter.to_ascii_lowercase() {
            _ if !value.is_finite() => (if value.is_nan() { "nan" } else { "inf" }.to_owned(), None),
            b'f' => fixed(precision),
            b'e' => scientific(precision),
            _ => {
                let decimals = precision.saturating_sub(1);
                let (mut text, exponent) = match scientific(decimals) {
                    (_, Some(exponent @ -4..)) if exponent <= decimals as i32 => {
                        fixed((decimals as i32 - exponent) as usize)
                    }
                    other => other,
                };
                if !alternate && text.contains('.') {
                    text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
                }
                (text, exponent)
            }
        };
        if alternate && value.is_finite() && !text.contains('.') {
            text.push('.');
        }
        if let Some(exponent) = exponent {
            text += &format!("e{exponent:+03}");
        }
        if letter.is_ascii_uppercase() {
            text.make_ascii_uppercase();
        }
        self.assemble(out, self.sign(value.is_sign_negative()), 0, text.as_bytes(), value.is_finite());
    }
}

fn in_radix<'a>(buffer: &'a mut [u8; 22], mut value: u64, bits: u32, digits: &[u8; 16]) -> &'a [u8] {
    let mut start = buffer.len();
    loop {
        start -= 1;
        buffer[start] = digits[(value & ((1 << bits) - 1)) as usize];
        value >>= bits;
        if value == 0 {
            return &buffer[start..];
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::lang::format::{Count, Format};

    #[test]
    fn conversions_agree_with_the_printf_program() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut formats, mut arguments, mut ours) = (String::new(), Vec::new(), Vec::new());
        for _ in 0..2000 {
            let letter = char::from(*random.choice(b"diuoxXeEfgG").unwrap());
            let flags = if "diu".contains(letter) { "0-+ " } else { "#0-+ " };
            let flags: String = flags.chars().filter(|_| random.u8(..3) == 0).collect();
            let precision = if random.bool() { format!(".{}", random.u8(1..12)) } else { String::new() };
            let text = format!("%{flags}{}{precision}{letter}", random.u8(1..24));
            let format = Format::parse(text.as_bytes()).unwrap();
            let conversion = format.conversions().next().unwrap();
            let count = |count| if let Some(Count::Fixed(count)) = count { Some(count as usize) } else { None };
            let (width, precision) = (count(conversion.width).unwrap(), count(conversion.precision));
            let spec = Spec { conversion, width, left: conversion.left, precision };
            let value = random.i64(..) >> random.u8(..64);
            if "eEfgG".contains(letter) {
                // Exact in binary, as the program reads a long double.
                let value = (value >> 12) as f64 / f64::from(1 << random.u8(..20));
                spec.float(&mut ours, value);
                arguments.push(format!("{value:.30}"));
            } else {
                spec.integer(&mut ours, Integer::from(value));
                arguments.push(value.to_string());
            }
            ours.push(b'\n');
            formats += &format!("{text}\n");
        }
        let theirs = Command::new("printf").env("LC_ALL", "C").arg(&formats).args(arguments).output().unwrap().stdout;
        let (ours, theirs) = (String::from_utf8(ours).unwrap(), String::from_utf8(theirs).unwrap());
        assert_eq!(theirs.lines().count(), 2000);
        for ((ours, theirs), format) in ours.lines().zip(theirs.lines()).zip(formats.lines()) {
            assert_eq!(ours, theirs, "{format}");
        }
    }
}
