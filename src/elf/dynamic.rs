//! What a file asks of the dynamic linker: an interpreter, libraries and relocations.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf;
use object::read::elf::{ProgramHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex};

use super::Elf;
use crate::address::FileAddress;
use crate::arch::elf::{ABSOLUTE, GLOBAL_DATA, RELATIVE};

impl Elf {
    /// The dynamic linker that an executable names.
    pub fn interpreter(&self) -> Option<&Path> {
        let path = self.program_headers().iter().find_map(|header| header.interpreter(LE, &self.contents).ok()?)?;
        Some(Path::new(OsStr::from_bytes(path)))
    }

    /// Whether this is a dynamic linker, which can be run as a command with a program as its argument.
    pub fn is_dynamic_linker(&self) -> bool {
        self.interpreter().is_none() && self.exported("_dl_debug_state").is_some() && self.exported("main").is_none()
    }

    /// The strings of the dynamic entries with this tag, such as `DT_NEEDED`.
    pub fn dynamic_strings(&self, tag: elf::DynamicTag) -> Vec<&OsStr> {
        let Ok(table) = self.sections().dynamic_table(LE, &self.contents) else { return Vec::new() };
        let entries = table.iter().filter(|entry| entry.tag == tag);
        entries.filter_map(|entry| table.string(entry).ok()).map(OsStr::from_bytes).collect()
    }

    /// The pointer that stands at `address` once the file is relocated, where the file alone decides that.
    pub fn pointer_at(&self, address: FileAddress) -> Option<FileAddress> {
        let pointers = self.code_pointers();
        match pointers.binary_search_by_key(&address, |&(place, _)| place) {
            Ok(index) => Some(pointers[index].1),
            Err(_) => self.stored_at(address),
        }
    }

    fn stored_at(&self, address: FileAddress) -> Option<FileAddress> {
        Some(FileAddress(u64::from_le_bytes(self.bytes(address, 8).try_into().ok()?)))
    }

    /// Each place that relocation fills with an address in this file's code, and that address, ordered by place.
    pub fn code_pointers(&self) -> &[(FileAddress, FileAddress)] {
        self.pointers.get_or_init(|| {
            let relocations =
                self.section_header(".rela.dyn").and_then(|header| header.rela(LE, &self.contents).ok()?);
            let symbols = self.sections().symbols(LE, &self.contents, elf::SHT_DYNSYM).unwrap_or_default();
            let resolve = |relocation: &elf::Rela64<LE>| {
                let base = match relocation.r_type(LE, false) {
                    RELATIVE => 0,
                    ABSOLUTE | GLOBAL_DATA => {
                        let symbol = symbols.symbol(SymbolIndex(relocation.r_sym(LE, false) as usize)).ok()?;
                        (!symbol.is_undefined(LE)).then(|| symbol.st_value(LE))?
                    }
                    _ => return None,
                };
                let target = FileAddress(base.wrapping_add_signed(relocation.r_addend(LE)));
                Some((FileAddress(relocation.r_offset(LE)), target))
            };
            // With `-z pack-relative-relocs`, only the places are listed, and each holds its own addend.
            let packed = self.section_header(".relr.dyn").and_then(|header| header.relr(LE, &self.contents).ok()?);
            let packed = packed.into_iter().flatten().map(FileAddress);
            let mut pointers: Vec<_> = (relocations.iter().flat_map(|(all, _)| *all).filter_map(resolve))
                .chain(packed.filter_map(|place| Some((place, self.stored_at(place)?))))
                .filter(|&(_, target)| self.is_code(target))
                .collect();
            pointers.sort();
            pointers
        })
    }
}
