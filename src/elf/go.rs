//! The function table that the Go runtime keeps for its own tracebacks, which `strip` leaves in place.
//!
//! The layout is that of `runtime.pcHeader` since Go 1.18.

use object::LittleEndian as LE;
use object::read::elf::SectionHeader;

use super::Elf;
use crate::address::FileAddress;

const MAGICS: [u64; 2] = [0xffff_fff0, 0xffff_fff1];

/// A function's address and size, and the offset of its name in the file.
pub(super) type Function = (FileAddress, u64, u64);

/// What the table says of the frame at one instruction.
pub struct GoFrame {
    /// The bytes between the stack pointer and the return address.
    pub size: u64,
    pub outermost: bool,
    /// The function sets the stack pointer in a way that `size` does not follow.
    pub switches_stack: bool,
}

struct Table<'a> {
    data: &'a [u8],
    /// Where `data` is in the file.
    offset: u64,
    text: FileAddress,
    /// Pairs of a function's offset in the text and its record's offset from here, and then the end of the text.
    rows: u64,
}

impl Table<'_> {
    fn at(&self, offset: u64) -> Option<&[u8]> {
        self.data.get(offset as usize..)
    }

    fn half(&self, offset: u64) -> Option<u64> {
        Some(u32::from_le_bytes(*self.at(offset)?.first_chunk()?).into())
    }

    /// A count or an offset in the header. Neither can exceed the table's size.
    fn word(&self, offset: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.at(offset)?.first_chunk()?)).filter(|&word| word <= self.data.len() as u64)
    }
}

impl Elf {
    fn go_table(&self) -> Option<Table<'_>> {
        let header = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|name| self.section_header(name))?;
        let text = self.pointer_at(FileAddress(header.sh_addr(LE)) + 24).filter(|&text| self.is_code(text));
        let text = text.or_else(|| Some(self.section_range(".text")?.start))?;
        let table = Table { data: header.data(LE, &self.contents).ok()?, offset: header.sh_offset(LE), text, rows: 0 };
        MAGICS.contains(&table.half(0)?).then_some(Table { rows: table.word(64)?, ..table })
    }

    pub(super) fn go_functions(&self) -> Option<Vec<Function>> {
        let table = self.go_table()?;
        let names = table.offset + table.word(32)?;
        let function = |index: u64| {
            let row = table.rows + index * 8;
            let (start, record, end) = (table.half(row)?, table.half(row + 4)?, table.half(row + 8)?);
            Some((table.text + start, end.checked_sub(start)?, names + table.half(table.rows + record + 4)?))
        };
        (0..table.word(8)?).map(function).collect()
    }

    /// The frame of the Go function that holds `address`.
    pub fn go_frame(&self, address: FileAddress) -> Option<GoFrame> {
        let table = self.go_table()?;
        let (rows, wanted) =
            (table.at(table.rows)?.as_chunks::<8>().0.get(..table.word(8)? as usize)?, address - table.text);
        let index = rows.partition_point(|row| u64::from_le_bytes(*row) & 0xffff_ffff <= wanted).checked_sub(1)?;
        let row = table.rows + index as u64 * 8;
        let (mut pc, record) = (table.half(row)?, table.rows + table.half(row + 4)?);
        // Go 1.20 added a field before the flags.
        let flags = *table.at(record + if table.half(0)? == MAGICS[0] { 37 } else { 41 })?.first()?;
        // Pairs of a change in size, with its sign in the lowest bit, and the length of code that has that size.
        let sizes = table.at(table.word(56)? + table.half(record + 16).filter(|&offset| offset != 0)?)?;
        let mut sizes = gimli::EndianSlice::new(sizes, gimli::LittleEndian);
        let mut next = || gimli::leb128::read::unsigned(&mut sizes).ok();
        let mut size = u64::MAX;
        while pc <= wanted {
            let change = next().filter(|&change| change != 0)?;
            size = size.wrapping_add((change >> 1) ^ (change & 1).wrapping_neg());
            pc = pc.checked_add(next()?)?;
        }
        (size < 1 << 32).then_some(GoFrame { size, outermost: flags & 1 != 0, switches_stack: flags & 2 != 0 })
    }
}
