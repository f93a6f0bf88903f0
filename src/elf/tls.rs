//! Thread-local variables, whose symbols give a place in the file's block of them and not an address.

use object::LittleEndian as LE;
use object::elf::{PT_TLS, SHT_DYNSYM, SHT_SYMTAB, STT_TLS};
use object::read::elf::{ProgramHeader, Sym};

use super::Elf;

impl Elf {
    /// The distinct places, within this file's block, of the thread-local variables called `name`.
    pub fn thread_locals(&self, name: &str) -> Vec<u64> {
        let (mut places, wanted) = (Vec::new(), [name.as_bytes(), b"\0"].concat());
        let debug = self.section_header(".symtab").is_none().then(|| self.debug_file()).flatten();
        for (file, table) in [(debug.unwrap_or(self), SHT_SYMTAB), (self, SHT_DYNSYM)] {
            file.scan_symbols(table, |symbol, strings| {
                let its_name =
                    || file.contents.get(strings.saturating_add(symbol.st_name(LE).into()), wanted.len() as u64);
                if symbol.st_type() == STT_TLS && !symbol.is_undefined(LE) && its_name() == Some(&wanted) {
                    places.push(symbol.st_value(LE));
                }
            });
        }
        places.sort_unstable();
        places.dedup();
        places
    }

    /// Where an executable's block of thread-local variables starts, from the thread pointer.
    pub fn thread_block_offset(&self) -> Option<u64> {
        let block = self.program_headers().iter().find(|header| header.p_type(LE) == PT_TLS)?;
        Some(crate::arch::code::thread_block_offset(block.p_vaddr(LE), block.p_memsz(LE), block.p_align(LE)))
    }
}
