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

/// What the table says of a function's arguments, which it describes as they lie on the stack.
#[derive(Default)]
pub struct GoArguments {
    /// The bytes that its parameters and its results take, unless its assembly does not say.
    pub size: Option<u64>,
    /// The offset and the size of each of the first ten scalars in its parameters. Assembly may have none listed.
    pub parts: Vec<(u64, u8)>,
    /// Whether those are all.
    pub is_complete: bool,
}

struct Table<'a> {
    data: &'a [u8],
    /// Where `data` is in the file, and in memory.
    offset: u64,
    address: FileAddress,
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

    /// The offset in the text of the function that holds `address`, and the offset of its record.
    fn record(&self, address: FileAddress) -> Option<(u64, u64)> {
        let (rows, wanted) =
            (self.at(self.rows)?.as_chunks::<8>().0.get(..self.word(8)? as usize)?, address - self.text);
        let index = rows.partition_point(|row| u64::from_le_bytes(*row) & 0xffff_ffff <= wanted).checked_sub(1)?;
        let row = self.rows + index as u64 * 8;
        Some((self.half(row)?, self.rows + self.half(row + 4)?))
    }

    /// Go 1.20 added fields to a function's record and to `runtime.moduledata`.
    fn is_old(&self) -> bool {
        self.half(0) == Some(MAGICS[0])
    }

    /// The size of a record without its lists. It ends with its flags, a spare byte and the length of its second list.
    fn record_size(&self) -> u64 {
        if self.is_old() { 40 } else { 44 }
    }

    fn flags(&self, record: u64) -> Option<u8> {
        self.at(record + self.record_size() - 3)?.first().copied()
    }
}

impl Elf {
    fn go_table(&self) -> Option<Table<'_>> {
        let header = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|name| self.section_header(name))?;
        let address = FileAddress(header.sh_addr(LE));
        let text = self.pointer_at(address + 24).filter(|&text| self.is_code(text));
        let text = text.or_else(|| Some(self.section_range(".text")?.start))?;
        let table =
            Table { data: header.data(LE, &self.contents).ok()?, offset: header.sh_offset(LE), address, text, rows: 0 };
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
        let ((mut pc, record), wanted) = (table.record(address)?, address - table.text);
        let flags = table.flags(record)?;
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

    /// Whether the Go function that holds `address` is written in assembly.
    pub fn is_go_assembly(&self, address: FileAddress) -> bool {
        self.go_table().and_then(|table| table.flags(table.record(address)?.1)).is_some_and(|flags| flags & 4 != 0)
    }

    /// The arguments of the Go function that holds `address`.
    pub fn go_arguments(&self, address: FileAddress) -> Option<GoArguments> {
        const END: u8 = 0xff;
        const BRACES: [u8; 2] = [0xfe, 0xfd];
        const FIRST_MARK: u8 = 0xf0;
        let table = self.go_table()?;
        let (_, record) = table.record(address)?;
        let (mut list, mut parts) = (self.go_argument_list(&table, record).unwrap_or_default(), Vec::new());
        let is_complete = loop {
            list = match *list {
                [brace, ref rest @ ..] if BRACES.contains(&brace) => rest,
                [offset @ ..FIRST_MARK, size, ref rest @ ..] => {
                    parts.push((offset.into(), size));
                    rest
                }
                _ => break list.first() == Some(&END),
            };
        };
        Some(GoArguments { size: table.half(record + 8).filter(|&size| size < 1 << 31), parts, is_complete })
    }

    /// The list by which a traceback prints a function's arguments. Its offset counts from `gofunc` in `runtime.moduledata`,
    /// which is known by its first two words: pointers to the table and to the names there.
    fn go_argument_list(&self, table: &Table<'_>, record: u64) -> Option<&[u8]> {
        const ARG_INFO: u64 = 5;
        const LONGEST_LIST: u64 = 256;
        let lists = record + table.record_size();
        (u64::from(*table.at(lists - 1)?.first()?) > ARG_INFO).then_some(())?;
        let offset =
            table.half(lists + 4 * (table.half(record + 28)? + ARG_INFO)).filter(|&it| it != u64::from(u32::MAX))?;
        let head = [table.address, table.address + table.word(32)?].map(|pointer| pointer.0.to_le_bytes());
        let module = [".go.module", ".noptrdata"].iter().filter_map(|name| self.section(name)).find_map(|section| {
            Some(section.address + memchr::memmem::find(section.data, head.as_flattened())? as u64)
        })?;
        Some(self.bytes(self.pointer_at(module + 8 * if table.is_old() { 38 } else { 40 })? + offset, LONGEST_LIST))
    }
}
