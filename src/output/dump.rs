//! Memory as text: the hexadecimal dump of `tracemem`, and the typed one of `print`.

use std::io::Write;

use super::escape;
use super::printf::before_nul;
use super::value::Integer;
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
    pub(crate) shape: &'a Shape,
    /// The value as it lies in memory.
    pub bytes: &'a [u8],
}

impl Object<'_> {
    /// The type's name and then the value, member by member, as illumos prints it.
    pub fn to_text(&self) -> String {
        let mut out = format!("{} ", self.shape.name).into_bytes();
        write_value(&mut out, self.shape, self.bytes, None, 0);
        String::from_utf8_lossy(&out).into_owned()
    }
}

fn write_value(out: &mut Vec<u8>, shape: &Shape, bytes: &[u8], bit_field: Option<(u8, u8)>, depth: usize) {
    let bytes = &bytes[..bytes.len().min(shape.size as usize)];
    let after = |offset: u32| bytes.get(offset as usize..).unwrap_or_default();
    let mut bits = bytes.iter().take(8).rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    if let Some((first, width)) = bit_field {
        bits = bits >> first & u64::MAX.checked_shr(64 - u32::from(width)).unwrap_or(0);
    }
    let indent = |out: &mut Vec<u8>, depth: usize| _ = write!(out, "\n{:1$}", "", 4 * depth);
    let quoted = |out: &mut Vec<u8>, quote: u8, text: &[u8]| {
        out.push(quote);
        escape::for_c(out, text);
        out.push(quote);
    };
    match &shape.kind {
        ShapeKind::Int { .. } | ShapeKind::Pointer if bits == 0 => out.push(b'0'),
        ShapeKind::Int { .. } | ShapeKind::Pointer => _ = write!(out, "{bits:#x}"),
        ShapeKind::Char => quoted(out, b'\'', &[bits as u8]),
        ShapeKind::Text => quoted(out, b'"', before_nul(bytes)),
        ShapeKind::Float => match shape.size {
            4 => _ = write!(out, "{}", f32::from_bits(bits as u32)),
            8 => _ = write!(out, "{}", f64::from_bits(bits)),
            _ => bytes.iter().rev().for_each(|byte| _ = write!(out, "{byte:02x}")),
        },
        ShapeKind::Enum(names) => {
            let value = Integer { bits, size: shape.size.clamp(1, 8) as u8, signed: true }.as_signed();
            match names.iter().find(|(_, number)| *number == value) {
                Some((name, _)) => out.extend(name.bytes()),
                None => _ = write!(out, "{value}"),
            }
        }
        ShapeKind::Array { element, length } => {
            let is_nested = matches!(element.kind, ShapeKind::Record(_) | ShapeKind::Array { .. });
            let gap = |out: &mut Vec<u8>, depth| if is_nested { indent(out, depth) } else { out.push(b' ') };
            out.push(b'[');
            for index in 0..*length {
                out.extend((index > 0).then_some(b','));
                gap(out, depth + 1);
                write_value(out, element, after(index * element.size), None, depth + 1);
            }
            gap(out, depth);
            out.push(b']');
        }
        ShapeKind::Record(fields) => {
            out.push(b'{');
            for field in fields {
                indent(out, depth + 1);
                let width = field.bits.map(|(_, width)| format!(" :{width}")).unwrap_or_default();
                let _ = write!(out, "{} {}{width} = ", field.shape.name, field.name);
                write_value(out, &field.shape, after(field.offset), field.bits, depth + 1);
            }
            indent(out, depth);
            out.push(b'}');
        }
    }
}
