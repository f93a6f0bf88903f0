//! The Python objects that name a frame: code, strings and line tables.
//!
//! A freed code object's address soon goes to another. So a name is good only while the memory that was read for it is
//! unchanged, and no more is read than the name depends on.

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
const MAX_TABLE: u64 = 4 << 20;

/// Names a frame that is running `instruction` of the code object `code`. `code_type` is the address of `PyCode_Type`.
pub fn frame(code: u64, instruction: u64, offsets: &Offsets, code_type: u64, reader: &Reader) -> Option<Frame> {
    reader.pointer(code, TYPE).filter(|&kind| kind == code_type)?;
    let first_line = reader.unsigned(code.wrapping_add(offsets.first_line), 4)? as u32;
    let [file, function, table] =
        [offsets.file, offsets.name, offsets.lines].map(|member| reader.pointer(code, member));
    // Before a frame has begun, its instruction is just short of the first.
    let line = match instruction.checked_sub(code.wrapping_add(offsets.instructions)) {
        Some(offset) => line(bytes(table?, reader)?, first_line, offset / 2),
        None => first_line,
    };
    Some(Frame::Python { function: string(function?, offsets, reader)?, file: string(file?, offsets, reader)?, line })
}

/// The contents of a `bytes` object, which are read only as far as they are used.
fn bytes(object: u64, reader: &Reader) -> Option<impl Iterator<Item = u8>> {
    let length = reader.word(object.wrapping_add(LENGTH))?.min(MAX_TABLE);
    let word = move |offset: u64| {
        let (mut word, size) = ([0; 8], (length - offset).min(8) as usize);
        let read = reader.fill(object.wrapping_add(BYTES_DATA + offset), &mut word[..size]);
        (read == size).then(|| word.into_iter().take(size))
    };
    Some((0..length).step_by(8).map_while(word).flatten())
}

/// Whether `frame` is the one that 3.13 and later put under a constructor, to check its result. It has no source.
pub fn is_constructor_shim(frame: &Frame) -> bool {
    matches!(frame, Frame::Python { file, line: 0, .. } if &**file == "__init__")
}

pub fn string(object: u64, offsets: &Offsets, reader: &Reader) -> Option<Arc<str>> {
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
fn line(mut table: impl Iterator<Item = u8>, first_line: u32, index: u64) -> u32 {
    let (mut line, mut covered) = (first_line, 0);
    while let Some(head) = table.find(|byte| byte & 0x80 != 0) {
        let change = match head >> 3 & 15 {
            form @ 10..=12 => i32::from(form - 10),
            13 | 14 => signed_varint(&mut table),
            _ => 0,
        };
        line = line.wrapping_add_signed(change);
        covered += u64::from(head & 7) + 1;
        if index < covered {
            break;
        }
    }
    line
}

/// Six bits to a byte, lowest first, with bit 6 set on all but the last; the number's lowest bit is its sign.
fn signed_varint(bytes: impl Iterator<Item = u8>) -> i32 {
    let mut value = 0;
    for (shift, byte) in (0..32).step_by(6).zip(bytes) {
        value |= u32::from(byte & 0x3f) << shift;
        if byte & 0x40 == 0 {
            break;
        }
    }
    if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) }
}
