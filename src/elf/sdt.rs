//! SystemTap's SDT notes, one for each site of a USDT probe.
//!
//! A note holds three addresses (the site, `.stapsdt.base` as the linker saw it, the semaphore or 0) and three strings
//! (provider, name, operands). Only a note whose site is a `nop` in an executable segment is kept.

use std::sync::OnceLock;

use object::LittleEndian as LE;
use object::elf::NoteType;

use super::{Elf, demangle};
use crate::address::FileAddress;
use crate::arch::sdt::{LONGEST_NOP_PREFIX, begins_with_nop};

const NT_STAPSDT: NoteType = NoteType(3);
const CLONES: [&str; 7] = ["cold", "part", "isra", "constprop", "lto_priv", "llvm", "localalias"];

/// One site of a USDT probe.
#[derive(Debug, PartialEq)]
pub struct SdtNote {
    pub provider: String,
    /// With each `__` turned into `-`.
    pub name: String,
    pub site: FileAddress,
    pub semaphore: Option<FileAddress>,
    pub operands: String,
    function: OnceLock<SourceFunction>,
}

/// The function whose source a piece of code comes from. Its names are empty if no symbol covers the code.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceFunction {
    /// Where the symbol starts.
    pub start: FileAddress,
    pub linked: String,
    pub demangled: String,
}

impl SourceFunction {
    pub fn at(elf: &Elf, address: FileAddress) -> Self {
        let Some(symbol) = elf.symbol_at(address) else { return Self::default() };
        let name = without_clone_suffix(symbol.name);
        let demangled = elf.folded_name(&symbol).unwrap_or_else(|| demangle(name).into());
        Self { start: symbol.address, linked: name.into(), demangled }
    }
}

/// The name of the function of which this is a clone or a part, such as `f` for `f.part.0`.
pub fn without_clone_suffix(name: &str) -> &str {
    let is_clone = |(at, _): &(usize, &str)| CLONES.iter().any(|kind| name[at + 1..].split('.').next() == Some(kind));
    &name[..name.match_indices('.').find(is_clone).map_or(name.len(), |(at, _)| at)]
}

impl SdtNote {
    /// The function that holds the site.
    pub fn function(&self, elf: &Elf) -> &SourceFunction {
        self.function.get_or_init(|| SourceFunction::at(elf, self.site))
    }
}

impl Elf {
    /// The notes, in the order of their sites.
    pub fn sdt_notes(&self) -> &[SdtNote] {
        self.sdt_notes.get_or_init(|| {
            let base = self.section_range(".stapsdt.base").map_or(0, |range| range.start.0);
            let mut notes: Vec<_> = (self.notes(".note.stapsdt"))
                .filter(|note| note.name() == b"stapsdt" && note.n_type(LE) == NT_STAPSDT)
                .filter_map(|note| parse(note.desc(), base))
                .filter(|note| self.is_nop(note.site))
                .collect();
            for note in &mut notes {
                note.semaphore.take_if(|&mut address| !self.segment_at(address).is_some_and(|at| at.writable));
            }
            // Identical code folding leaves several copies of one note.
            notes.sort_by(|a, b| (a.site, &a.provider, &a.name).cmp(&(b.site, &b.provider, &b.name)));
            notes.dedup();
            notes
        })
    }

    /// A linker that discards a site leaves its note pointing at 0, or at the site's offset in its section.
    fn is_nop(&self, site: FileAddress) -> bool {
        begins_with_nop(self.bytes(site, LONGEST_NOP_PREFIX)) && self.is_code(site)
    }
}

fn parse(mut note: &[u8], actual_base: u64) -> Option<SdtNote> {
    let mut word = || Some(u64::from_le_bytes(note.split_off(..8)?.try_into().ok()?));
    let (site, linked_base, semaphore) = (word()?, word()?, word()?);
    // prelink moves sections without rewriting notes. A zero on either side means that there is no base to compare.
    let shift = if linked_base != 0 && actual_base != 0 { actual_base.wrapping_sub(linked_base) } else { 0 };
    let moved = |address: u64| (address != 0).then(|| FileAddress(address) + shift);
    let mut strings = note.split(|&byte| byte == 0).map(String::from_utf8_lossy);
    Some(SdtNote {
        provider: strings.next()?.into_owned(),
        name: strings.next()?.replace("__", "-"),
        site: moved(site)?,
        semaphore: moved(semaphore),
        operands: strings.next().unwrap_or_default().into_owned(),
        function: OnceLock::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(words: [u64; 3], actual_base: u64) -> Option<(u64, Option<u64>)> {
        let note = [words.map(u64::to_le_bytes).as_flattened(), b"app\0a__b\08@%rax\0"].concat();
        parse(&note, actual_base).map(|note| (note.site.0, note.semaphore.map(|address| address.0)))
    }

    #[test]
    fn addresses_move_only_when_both_bases_are_known() {
        assert_eq!(addresses([0x100, 0x200, 0x300], 0x1200), Some((0x1100, Some(0x1300))));
        assert_eq!(addresses([0x100, 0x200, 0], 0x1200), Some((0x1100, None)));
        assert_eq!(addresses([0x100, 0, 0x300], 0x1200), Some((0x100, Some(0x300))));
        assert_eq!(addresses([0x100, 0x200, 0x300], 0), Some((0x100, Some(0x300))));
        assert_eq!(addresses([0, 0x200, 0x300], 0x1200), None);
    }
}
