//! Applies the format of a `printf`, `printa`, `system` or `freopen` to typed values.

use std::io::Write;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::number::{Spec, append, pad, repeat};
use super::value::{Integer, Symbols, Value};
use super::{Measure, Row, Table, escape, histogram};
use crate::events::RawValue;
use crate::lang::format::{Conversion, Count, Format, Length, Piece};

/// The largest width or precision that a traced value can ask for.
const MAX_COUNT: u64 = 1 << 20;

/// A format and its values.
#[derive(Clone, Copy)]
pub struct Printf<'a> {
    pub(crate) wording: Wording<'a>,
    pub(crate) values: &'a [RawValue<'a>],
    pub(crate) symbols: &'a Symbols,
}

/// Where the text of a [`Printf`] comes from.
#[derive(Clone, Copy)]
pub(crate) enum Wording<'a> {
    Format(&'a Format),
    /// The finished text, from a saved file. None of it is trusted.
    Saved(&'a [u8]),
}

/// A stretch of formatted text.
pub(super) enum Part<'a> {
    /// The script's own text, or a number.
    Trusted(&'a [u8]),
    Traced(&'a [u8]),
}

impl<'a> Printf<'a> {
    /// The arguments after the format.
    pub fn values(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let symbols = self.symbols;
        self.values.iter().map(
            #[inline(always)]
            |&value| symbols.resolve(value),
        )
    }

    /// The formatted text, with a target's bytes as they are.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(&mut out, false);
        out
    }

    pub(super) fn write(&self, out: &mut Vec<u8>, for_terminal: bool) {
        let format = match self.wording {
            Wording::Format(format) => format,
            Wording::Saved(text) if for_terminal => return escape::for_terminal(out, text),
            Wording::Saved(text) => return out.extend_from_slice(text),
        };
        let mut values = self.values();
        let writer = Writer { symbols: self.symbols, for_terminal };
        for piece in &format.pieces {
            match piece {
                Piece::Text(text) => append(out, text),
                Piece::Conversion(conversion) => writer.next(out, conversion, &mut values),
            }
        }
    }

    pub(super) fn parts(&self, mut each: impl FnMut(Part)) {
        let format = match self.wording {
            Wording::Format(format) => format,
            Wording::Saved(text) => return each(Part::Traced(text)),
        };
        let mut values = self.values();
        let writer = Writer { symbols: self.symbols, for_terminal: false };
        for piece in &format.pieces {
            match piece {
                Piece::Text(text) => each(Part::Trusted(text)),
                Piece::Conversion(conversion) => {
                    let mut text = Vec::new();
                    writer.next(&mut text, conversion, &mut values);
                    let is_traced = b"aAcCksS".contains(&conversion.letter);
                    each(if is_traced { Part::Traced(&text) } else { Part::Trusted(&text) });
                }
            }
        }
    }
}

/// Appends one row of a `printa`. Each `%@` takes the next aggregation, or else the last.
pub(super) fn write_row(out: &mut Vec<u8>, format: &Format, table: &Table, row: Row, for_terminal: bool) {
    let (mut keys, mut column) = (row.keys(), 0);
    let writer = Writer { symbols: table.symbols(), for_terminal };
    for piece in &format.pieces {
        match piece {
            Piece::Text(text) => out.extend_from_slice(text),
            Piece::Conversion(conversion) if conversion.aggregation => {
                let spec = spec(conversion, &mut keys);
                match row.measure(column) {
                    Measure::Number(number) if b"eEfgG".contains(&conversion.letter) => spec.float(out, number as f64),
                    Measure::Number(number) => writer.convert(out, spec, Value::Integer(number.into())),
                    Measure::Distribution(distribution) => histogram::write(out, &distribution, table.style()),
                }
                column = (column + 1).min(table.aggregations().len() - 1);
            }
            Piece::Conversion(conversion) => writer.next(out, conversion, &mut keys),
        }
    }
}

#[inline(always)]
fn spec<'a, 'v>(conversion: &'a Conversion, values: &mut impl Iterator<Item = Value<'v>>) -> Spec<'a> {
    let mut count = |count| match count {
        Count::Fixed(count) => i64::from(count),
        Count::Argument => values.next().and_then(|value| value.as_i64()).unwrap_or(0),
    };
    let width = conversion.width.map_or(0, &mut count);
    let precision = conversion.precision.map(count).and_then(|precision| u64::try_from(precision).ok());
    Spec {
        conversion,
        width: width.unsigned_abs().min(MAX_COUNT) as usize,
        left: conversion.left || width < 0,
        precision: precision.map(|precision| precision.min(MAX_COUNT) as usize),
    }
}

struct Writer<'a> {
    symbols: &'a Symbols,
    for_terminal: bool,
}

impl Writer<'_> {
    #[inline(always)]
    fn next<'v>(&self, out: &mut Vec<u8>, conversion: &Conversion, values: &mut impl Iterator<Item = Value<'v>>) {
        let spec = spec(conversion, values);
        if let Some(value) = values.next() {
            self.convert(out, spec, value);
        }
    }

    #[inline(always)]
    fn convert(&self, out: &mut Vec<u8>, spec: Spec, value: Value) {
        match (spec.conversion.letter, value) {
            (b'd' | b'i' | b'u' | b'o' | b'x' | b'X' | b'p', Value::Integer(value)) => spec.integer(out, value),
            (b's', Value::String(text)) => self.text(out, spec, text),
            _ => self.convert_rare(out, spec, value),
        }
    }

    #[inline(never)]
    fn convert_rare(&self, out: &mut Vec<u8>, spec: Spec, value: Value) {
        let is_wide = matches!(spec.conversion.length, Length::Wide | Length::Long);
        let c_escaped = |bytes: &[u8]| {
            let mut escaped = Vec::new();
            escape::for_c(&mut escaped, bytes);
            escaped
        };
        match (spec.conversion.letter, value) {
            (_, Value::Float(value)) => spec.float(out, value),
            // A variable of a floating type is held as its bits.
            (b'e' | b'E' | b'f' | b'g' | b'G', Value::Integer(Integer { bits, size, .. })) => {
                spec.float(out, if size == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) });
            }
            (b'c', Value::Integer(value)) if is_wide => self.text(out, spec, wide([value.bits as u32]).as_bytes()),
            (b'c', Value::Integer(value)) => self.text(out, spec, &[value.bits as u8]),
            (b'C', Value::Integer(value)) => self.text(out, spec, &c_escaped(&[value.bits as u8])),
            (b'Y', Value::Integer(value)) => self.text(out, spec, &time(value.bits, "%Y %b %e %H:%M:%S")),
            (b'T', Value::Integer(value)) => self.text(out, spec, &time(value.bits, "%a, %d %b %Y %H:%M:%S %Z")),
            (_, Value::Integer(address)) => {
                let name = self.symbols.name_of(address.as_unsigned()).filter(|_| spec.conversion.letter == b'A');
                let name = name.map_or_else(|| format!("{:#x}", address.as_unsigned()), ToString::to_string);
                self.text(out, spec, name.as_bytes());
            }
            (b's', Value::Bytes(bytes)) if is_wide => {
                let units = bytes.as_chunks().0.iter().map(|&unit| u32::from_ne_bytes(unit));
                self.text(out, spec, wide(units.take_while(|&unit| unit != 0)).as_bytes());
            }
            (b'S', Value::String(bytes) | Value::Bytes(bytes)) => self.text(out, spec, &c_escaped(before_nul(bytes))),
            (_, Value::String(bytes) | Value::Bytes(bytes)) => self.text(out, spec, before_nul(bytes)),
            (_, Value::Symbol(frame)) => self.text(out, spec, frame.to_string().as_bytes()),
            (_, Value::Stack(frames)) => {
                // A left-aligned width is the indentation.
                let (indent, spec) = if spec.left { (spec.width, Spec { width: 0, ..spec }) } else { (0, spec) };
                out.push(b'\n');
                for frame in frames {
                    repeat(out, b' ', indent);
                    self.text(out, spec, frame.to_string().as_bytes());
                    out.push(b'\n');
                }
            }
        }
    }

    /// As in DTrace, a precision of 0 is none.
    #[inline(always)]
    fn text(&self, out: &mut Vec<u8>, spec: Spec, text: &[u8]) {
        let text = spec.precision.filter(|&length| length > 0).and_then(|length| text.get(..length)).unwrap_or(text);
        let start = out.len();
        if self.for_terminal {
            escape::for_terminal(out, text)
        } else {
            out.extend_from_slice(text)
        }
        pad(out, start, spec.width, spec.left);
    }
}

pub(super) fn before_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

fn wide(units: impl IntoIterator<Item = u32>) -> String {
    units.into_iter().map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

fn time(nanoseconds: u64, format: &str) -> Vec<u8> {
    let instant = Timestamp::from_second(nanoseconds as i64 / 1_000_000_000).expect("64 bits span 584 years");
    let mut text = Vec::new();
    let _ = write!(text, "{}", instant.to_zoned_datetime(TimeZone::system()).strftime(format));
    text
}
