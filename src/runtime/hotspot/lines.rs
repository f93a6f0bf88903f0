//! From a place in a method's bytecode to its file and line.

use std::sync::Arc;

use super::methods::Methods;
use super::nmethod::{excluded_bytes, unpack};
use super::tables::{Field, Tables};
use crate::unwind::Reader;

/// The bit in a `ConstMethod`'s flags.
const HAS_LINES: u64 = 1;
/// In a table of lines, a byte holds two small steps unless it is one of these.
const END: u8 = 0;
const TWO_NUMBERS: u8 = 0xff;

/// Where a frame is in its method.
#[derive(Clone, Copy)]
pub enum Position {
    /// The offset of an instruction in the bytecode, or its address.
    Offset(u64),
    Address(u64),
}

pub struct LineTables {
    constant_part: Field,
    /// The bytecode follows a `ConstMethod`, and the table follows that.
    header: u64,
    code_size: Field,
    flags: Field,
    pool: Field,
    file_index: Field,
    excluded_bytes: u64,
}

impl LineTables {
    pub fn new(tables: &Tables, reader: &Reader) -> Option<LineTables> {
        Some(LineTables {
            constant_part: tables.field("Method::_constMethod")?,
            header: tables.size("ConstMethod")?,
            code_size: tables.field("ConstMethod::_code_size")?,
            flags: tables.any_field(&["ConstMethod::_flags._flags", "ConstMethod::_flags"])?,
            pool: tables.field("ConstMethod::_constants")?,
            file_index: tables.field("ConstantPool::_source_file_name_index")?,
            excluded_bytes: excluded_bytes(tables, reader)?,
        })
    }

    /// The offset of a position, if it is in `method`.
    pub fn offset(&self, method: u64, position: Position, reader: &Reader) -> Option<u64> {
        let part = self.constant_part.of(method, reader)?;
        let offset = match position {
            Position::Offset(offset) => offset,
            Position::Address(address) => address.wrapping_sub(part).wrapping_sub(self.header),
        };
        (offset < self.code_size.of(part, reader)?).then_some(offset)
    }

    /// `None` if the position is not in `method`, or its class was compiled without lines.
    pub fn place(
        &self,
        method: u64,
        position: Position,
        symbols: &Methods,
        reader: &Reader,
    ) -> Option<(Arc<str>, u32)> {
        let (part, wanted) = (self.constant_part.of(method, reader)?, self.offset(method, position, reader)?);
        self.flags.of(part, reader).filter(|flags| flags & HAS_LINES != 0)?;
        let table = part.wrapping_add(self.header).wrapping_add(self.code_size.of(part, reader)?);
        let mut bytes = (0..1 << 20).map_while(|index| Some(reader.array::<1>(table.wrapping_add(index))?[0]));
        let (mut offset, mut line, mut best) = (0i64, 0i64, None);
        loop {
            let [further, down] = match bytes.next()? {
                END => break,
                TWO_NUMBERS => [(); 2]
                    .map(|()| unpack(&mut bytes, self.excluded_bytes).map(|it| (it >> 1) as i64 ^ -(it as i64 & 1))),
                both => [both >> 3, both & 7].map(|step| Some(step.into())),
            };
            (offset, line) = (offset + further?, line + down?);
            // The rows need not be in order.
            if offset <= wanted as i64 && best.is_none_or(|(start, _)| offset > start) {
                best = Some((offset, line));
            }
        }
        let pool = self.pool.of(part, reader)?;
        Some((symbols.constant(pool, self.file_index.of(pool, reader)?, reader)?, best?.1.try_into().ok()?))
    }
}
