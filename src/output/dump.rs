//! Memory as text: the hexadecimal dump of `tracemem`, and the typed one of `print`.

use std::io::Write;

use bstr::ByteSlice;

use super::number::Spec;
use super::printf::before_nul;
use crate::lang::format::Conversion;
use crate::lang::tree::{Shape, ShapeKind};

pub(super) fn hexadecimal(out: &mut Vec<u8>, bytes: &[u8]) {
    if bytes.is_empty() {
        return;
    }
    out.extend(b"\n             0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef\n");
    for (row, bytes) in bytes.chunks(16).enumerate() {
        let _ = write!(out, "     {:5x}:", row * 16);
        bytes.iter().for_each(|byte| _ = write!(out, " {byte:02x}"));
        let _ = write!(out, "{:1$}", "", 3 * (16 - bytes.len()) + 2);
        out.extend(bytes.iter().map(|&byte| if matches!(byte, b' '..=b'~') { byte } else { b'.' }));
        out.push(b'\n');
    }
}

/// The argument of `print`: a value with its C type.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    pub(crate) described: Described<'a>,
    /// The value as it lies in memory. A replay has only the text, and leaves this empty.
    pub bytes: &'a [u8],
}

/// How an [`Object`] becomes text.
#[derive(Clone, Copy)]
pub(crate) enum Described<'a> {
    ByShape(&'a Shape),
    /// The finished text, from a saved file.
    Saved(&'a str),
}

impl Object<'_> {
    /// The type's name and then the value, member by member, as illumos prints it.
    pub fn to_text(&self) -> String {
        let shape = match self.described {
            Described::ByShape(shape) => shape,
            Described::Saved(text) => return super::escape::printable(text),
        };
        let mut out = format!("{} ", shape.name).into_bytes();
        write_value(&mut out, shape, self.bytes, None, 0, false);
        String::from_utf8_lossy(&out).into_owned()
    }
}

fn write_value(
    out: &mut Vec<u8>,
    shape: &Shape,
    bytes: &[u8],
    bit_field: Option<(u8, u8)>,
    depth: usize,
    is_member: bool,
) {
    let bytes = &bytes[..bytes.len().min(shape.size as usize)];
    let after = |offset: u32| bytes.get(offset as usize..).unwrap_or_default();
    let mut bits = bytes.iter().take(8).rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    if let Some((first, width)) = bit_field {
        bits = bits >> first & u64::MAX.checked_shr(64 - u32::from(width)).unwrap_or(0);
    }
    let indent = |out: &mut Vec<u8>, depth: usize| _ = write!(out, "\n{:1$}", "", 4 * depth);
    let text = before_nul(bytes);
    match &shape.kind {
        ShapeKind::Int | ShapeKind::Pointer if bits == 0 => out.push(b'0'),
        ShapeKind::Int | ShapeKind::Pointer => _ = write!(out, "{bits:#x}"),
        ShapeKind::Char => character(out, bits as u8),
        ShapeKind::Text if text.len() < bytes.len() && text.iter().all(|byte| matches!(byte, b' '..=b'~')) => {
            let (open, close) = if is_member { ("[ ", " ]") } else { ("", "") };
            _ = write!(out, "{open}\"{}\"{close}", text.as_bstr());
        }
        ShapeKind::Text => list(out, bytes, |out, &byte| character(out, byte)),
        ShapeKind::Float => match shape.size {
            4 => scientific(out, f32::from_bits(bits as u32).into()),
            8 => scientific(out, f64::from_bits(bits)),
            _ => {
                out.extend(b"0x");
                bytes.iter().take(10).rev().for_each(|byte| _ = write!(out, "{byte:02x}"));
            }
        },
        ShapeKind::Enum(names) => {
            let unused = 64 - bit_field.map_or(8 * shape.size.clamp(1, 8), |(_, width)| width.into());
            let signed = (bits << unused) as i64 >> unused;
            match names.iter().find(|(_, number)| [signed, bits as i64].contains(number)) {
                Some((name, _)) => out.extend(name.bytes()),
                None => _ = write!(out, "{}", if names.iter().any(|it| it.1 < 0) { signed } else { bits as i64 }),
            }
        }
        ShapeKind::Array { element, length } if matches!(element.kind, ShapeKind::Record(_)) => {
            out.extend(b"[ ");
            for index in 0..*length {
                out.extend(if index > 0 { &b", "[..] } else { b"" });
                indent(out, depth + 1);
                let _ = write!(out, "{} ", element.name);
                write_value(out, element, after(index * element.size), None, depth + 1, false);
            }
            indent(out, depth);
            out.push(b']');
        }
        ShapeKind::Array { element, length } => list(out, 0..*length, |out, index| {
            write_value(out, element, after(index * element.size), None, depth + 1, false);
        }),
        ShapeKind::Record(fields) => {
            out.push(b'{');
            for field in fields {
                indent(out, depth + 1);
                let width = field.bits.map(|(_, width)| format!(" :{width}")).unwrap_or_default();
                let gap = if field.shape.name.ends_with('*') { "" } else { " " };
                let _ = write!(out, "{}{gap}{}{width} = ", field.shape.name, field.name);
                write_value(out, &field.shape, after(field.offset), field.bits, depth + 1, true);
            }
            indent(out, depth);
            out.push(b'}');
        }
    }
}

fn list<T>(out: &mut Vec<u8>, items: impl IntoIterator<Item = T>, write: impl Fn(&mut Vec<u8>, T)) {
    out.extend(b"[ ");
    for (index, item) in items.into_iter().enumerate() {
        out.extend(if index > 0 { &b", "[..] } else { b"" });
        write(out, item);
    }
    out.extend(b" ]");
}

fn character(out: &mut Vec<u8>, byte: u8) {
    let _ = match byte {
        0 => write!(out, "'\\0'"),
        b' '..=b'~' => write!(out, "'{}'", char::from(byte)),
        _ => write!(out, "'\\{byte:03o}'"),
    };
}

/// `%+.7e`
fn scientific(out: &mut Vec<u8>, value: f64) {
    let conversion = &Conversion { letter: b'e', plus: true, ..Conversion::default() };
    Spec { conversion, width: 0, left: false, precision: Some(7) }.float(out, value);
}
