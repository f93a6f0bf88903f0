//! Values as JSON, for the `json` and `trace` formats.

use std::io::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::ser::Formatter;

use crate::output::escape::{in_hex, is_control};
use crate::output::{Action, Value};

/// JSON lets through some characters that a terminal obeys. This escapes them too.
struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if text.bytes().fold(true, |plain, byte| plain & (byte < 0x7f)) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|character| match is_control(character) || "\u{2028}\u{2029}".contains(character) {
            true => write!(out, "\\u{:04x}", u32::from(character)),
            false => out.write_all(character.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}

pub(super) fn append(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    let written = value.serialize(&mut serde_json::Serializer::with_formatter(out, Inert));
    written.expect("every key is a string, and writing to memory cannot fail");
}

/// Starts an object with its `type`.
#[inline(always)]
pub(super) fn open(out: &mut Vec<u8>, kind: &str) {
    out.extend_from_slice(b"{\"type\":\"");
    out.extend_from_slice(kind.as_bytes());
    out.push(b'"');
}

/// If any of the values is a string that is not UTF-8, appends the member `hex`. That has the exact bytes of each such
/// string, and `null` for each other value.
#[inline(always)]
pub(super) fn hex_member<'a, I: Iterator<Item = Value<'a>>>(out: &mut Vec<u8>, values: impl Fn() -> I) {
    let inexact = |value| match value {
        Value::String(text) if !text.is_ascii() && str::from_utf8(text).is_err() => Some(Value::Bytes(text)),
        _ => None,
    };
    if values().any(|value| inexact(value).is_some()) {
        member(out, "hex", &Array(|| values().map(|value| inexact(value).map(|bytes| bytes.to_string()))));
    }
}

/// Appends `,"name":`.
#[inline(always)]
pub(super) fn label(out: &mut Vec<u8>, name: &str) {
    out.extend_from_slice(b",\"");
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b"\":");
}

/// Appends `,"name":value`.
#[inline(always)]
pub(super) fn member(out: &mut Vec<u8>, name: &str, value: &(impl Serialize + ?Sized)) {
    label(out, name);
    append(out, value);
}

/// A string, exact if it is UTF-8. Other bytes are spelt `\xNN`.
pub(super) struct Lossy<'a>(pub &'a [u8]);

impl Serialize for Lossy<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(self.0) {
            return serializer.serialize_str(text);
        }
        let mut text = String::new();
        for chunk in self.0.utf8_chunks() {
            text.push_str(chunk.valid());
            text.push_str(&in_hex(chunk.invalid()));
        }
        serializer.serialize_str(&text)
    }
}

/// An array of whatever the function iterates over.
pub(super) struct Array<F>(pub F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Array<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

pub(super) struct Typed<'a>(pub Value<'a>);

impl Serialize for Typed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Integer(integer) if integer.signed => serializer.serialize_i64(integer.as_signed()),
            Value::Integer(integer) => serializer.serialize_u64(integer.as_unsigned()),
            Value::Float(float) if float.is_finite() => serializer.serialize_f64(float),
            Value::String(text) => Lossy(text).serialize(serializer),
            Value::Stack(frames) => serializer.collect_seq(frames.iter().map(|frame| Typed(Value::Symbol(frame)))),
            Value::Float(_) | Value::Symbol(_) => serializer.collect_str(&self.0),
            Value::Bytes(_) => {
                let mut object = serializer.serialize_map(Some(1))?;
                object.serialize_entry("bytes", &self.0.to_string())?;
                object.end()
            }
        }
    }
}

/// Appends what an action shows, as one value, and says whether it shows anything.
pub(super) fn shown(out: &mut Vec<u8>, action: &Action, scratch: &mut Vec<u8>) -> bool {
    match *action {
        Action::Trace(value) => append(out, &Typed(value)),
        Action::Tracemem(bytes) => append(out, &Typed(Value::Bytes(bytes))),
        Action::Print(object) => append(out, &object.to_text()),
        Action::Printf(printf) => {
            scratch.clear();
            printf.write(scratch, false);
            append(out, &Lossy(scratch));
        }
        _ => return false,
    }
    true
}
