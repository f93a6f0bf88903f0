//! The Python objects that name a frame: code, strings and line tables.
//!
//! Nothing is remembered between walks, as a freed code object's address soon goes to another.

use std::sync::Arc;

use super::offsets::Offsets;
use crate::events::Frame;
use crate::unwind::Reader;

// The same in every release.
const TYPE: u64 = 8;
const LENGTH: u64 = 16;
const BYTES_DATA: u64 = 32;
const STRING_STATE: u64 = 32;

const MAX_NAME: u64 = 4096;

/// Names the interpreter frame at `frame`. `code_type` is the address of `PyCode_Type`.
pub fn frame(frame: u64, offsets: &Offsets, code_type: u64, reader: &Reader) -> Option<Frame> {
    // From 3.14 on, the low bits of a reference say whether it is counted.
    let code = reader.pointer(frame, offsets.code)? & !7;
    reader.pointer(code, TYPE).filter(|&kind| kind == code_type)?;
    let table = reader.pointer(code, offsets.lines)?;
    let table = reader.bytes(table.wrapping_add(BYTES_DATA), reader.word(table.wrapping_add(LENGTH))?)?;
    let first_line = reader.unsigned(code.wrapping_add(offsets.first_line), 4)? as u32;
    // Before a frame has begun, this points just short of its instructions.
    let offset = reader.pointer(frame, offsets.instruction)?.checked_sub(code.wrapping_add(offsets.instructions));
    Some(Frame::Python {
        function: string(reader.pointer(code, offsets.name)?, offsets, reader)?,
        file: string(reader.pointer(code, offsets.file)?, offsets, reader)?,
        line: offset.map_or(first_line, |offset| line(&table, first_line, offset / 2)),
    })
}

/// Whether `frame` is the one that 3.13 and later put under a constructor, to check its result. It has no source.
pub fn is_constructor_shim(frame: &Frame) -> bool {
    matches!(frame, Frame::Python { file, line: 0, .. } if &**file == "__init__")
}

fn string(object: u64, offsets: &Offsets, reader: &Reader) -> Option<Arc<str>> {
    let state = reader.unsigned(object.wrapping_add(STRING_STATE), 1)?;
    let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
    let data = match (is_compact, is_ascii) {
        (true, true) => object.wrapping_add(offsets.ascii_header),
        (true, false) => object.wrapping_add(offsets.unicode_header),
        // An instance of a subclass of `str`.
        (false, _) => reader.pointer(object, offsets.unicode_header)?,
    };
    let length = reader.word(object.wrapping_add(LENGTH))?.min(MAX_NAME);
    let bytes = reader.bytes(data, length * width).filter(|_| matches!(width, 1 | 2 | 4))?;
    let points =
        bytes.chunks(width as usize).map(|unit| unit.iter().rfold(0, |point, &byte| point << 8 | u32::from(byte)));
    Some(points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect::<String>().into())
}

/// The line of the instruction at `index`. Each entry of the table starts with the only byte whose top bit is set,
/// which holds its form and the number of instructions that it covers.
fn line(table: &[u8], first_line: u32, index: u64) -> u32 {
    let (mut line, mut covered) = (first_line, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let change = match entry[0] >> 3 & 15 {
            form @ 10..=12 => i32::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        line = line.wrapping_add_signed(change);
        covered += u64::from(entry[0] & 7) + 1;
        if index < covered {
            break;
        }
    }
    line
}

/// Six bits to a byte, lowest first, with bit 6 set on all but the last; the number's lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let value = bytes[..length].iter().rfold(0u32, |value, byte| value << 6 | u32::from(byte & 0x3f));
    if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) }
}
