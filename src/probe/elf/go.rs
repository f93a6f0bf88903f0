//! The function table that the Go runtime keeps for its own tracebacks, which `strip` leaves in place.
//!
//! The layout is that of `runtime.pcHeader` since Go 1.18.

use object::LittleEndian as LE;
use object::read::elf::SectionHeader;

use super::Elf;
use crate::probe::FileAddress;

const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];

/// A function's address and size, and the offset of its name in the file.
pub(super) type Function = (FileAddress, u64, u64);

impl Elf {
    pub(super) fn go_functions(&self) -> Option<Vec<Function>> {
        let header = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|name| self.section_header(name))?;
        let data = header.data(LE, &self.contents).ok()?;
        let at = |offset: u64| data.get(offset as usize..);
        let half = |offset: u64| Some(u32::from_le_bytes(*at(offset)?.first_chunk()?));
        let word = |offset: u64| Some(u64::from_le_bytes(*at(offset)?.first_chunk()?));
        if !MAGICS.contains(&half(0)?) {
            return None;
        }
        let (count, names, table) = (word(8)?, word(32)?, word(64)?);
        at(names).and(at(table))?;
        let text = self.pointer_at(FileAddress(header.sh_addr(LE)) + 24).filter(|&text| self.is_code(text));
        let text = text.or_else(|| Some(self.section_range(".text")?.start))?;
        let function = |index: u64| {
            let row = table + index * 8;
            let (start, record, end) = (half(row)?, half(row + 4)?, half(row + 8)?);
            let name = names + u64::from(half(table + u64::from(record) + 4)?);
            Some((text + u64::from(start), u64::from(end.checked_sub(start)?), header.sh_offset(LE) + name))
        };
        (0..count).map(function).collect()
    }
}
