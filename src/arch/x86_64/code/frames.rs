//! What `.eh_frame` says of a file's code: where functions begin and end, their frames and their landing pads.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry, LittleEndian,
    Pointer, Reader, UnwindContext, UnwindSection, X86_64,
};

use crate::address::FileAddress;
use crate::elf::Elf;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = FrameDescriptionEntry<Slice<'a>>;

pub(super) struct Frames<'a> {
    elf: &'a Elf,
    section: EhFrame<Slice<'a>>,
    bases: BaseAddresses,
    /// The first address of each entry, in order, and its offset in the section.
    index: Vec<(FileAddress, usize)>,
}

impl<'a> Frames<'a> {
    pub fn new(elf: &'a Elf) -> Self {
        let (address, data) =
            elf.section(".eh_frame").map(|section| (section.address, section.data)).unwrap_or_default();
        let (section, bases) = (EhFrame::new(data, LittleEndian), BaseAddresses::default().set_eh_frame(address.0));
        let index = linked_index(elf, address).unwrap_or_else(|| {
            let mut entries = section.entries(&bases);
            let mut index: Vec<_> = std::iter::from_fn(|| entries.next().ok()?)
                .filter_map(|entry| match entry {
                    CieOrFde::Fde(partial) => partial.parse(EhFrame::cie_from_offset).ok(),
                    CieOrFde::Cie(_) => None,
                })
                .map(|fde| (FileAddress(fde.initial_address()), fde.offset()))
                .collect();
            index.sort_unstable();
            index
        });
        Self { elf, section, bases, index }
    }

    /// The code of the last entry that starts at or before `address`, and the start of the first one after it.
    pub fn around(&self, address: FileAddress) -> (Option<Range<FileAddress>>, Option<FileAddress>) {
        // A signal trampoline's entry starts a byte early, because unwinders look up the byte before a return address.
        let start = |fde: &Fde<'_>| FileAddress(fde.initial_address()) + u64::from(fde.is_signal_trampoline());
        let next = self.index.partition_point(|&(start, _)| start <= address);
        let before = next.checked_sub(1).and_then(|index| self.entry(index));
        (before.map(|fde| start(&fde)..FileAddress(fde.end_address())), self.entry(next).as_ref().map(start))
    }

    /// Whether the stack holds nothing but the return address at `address`, if that is known.
    pub fn is_frameless_at(&self, address: FileAddress) -> Option<bool> {
        let mut context = UnwindContext::new();
        let fde = self.entry_at(address)?;
        let row = fde.unwind_info_for_address(&self.section, &self.bases, &mut context, address.0).ok()?;
        Some(*row.cfa() == CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 })
    }

    /// Where exceptions land in the function at `address`. `None` if it has a table that cannot be read.
    pub fn landing_pads(&self, address: FileAddress) -> Option<Vec<FileAddress>> {
        const LONGEST_HEADER: u64 = 32;
        let Some(fde) = self.entry_at(address) else { return Some(Vec::new()) };
        let table = match fde.lsda() {
            Some(Pointer::Direct(table)) if self.elf.segment_at(FileAddress(table)).is_some() => FileAddress(table),
            Some(Pointer::Indirect(_)) => return None,
            _ => return Some(Vec::new()),
        };
        let bytes = self.elf.bytes(table, LONGEST_HEADER);
        let mut header = Slice::new(bytes, LittleEndian);
        let base = match DwEhPe(header.read_u8().ok()?) {
            gimli::DW_EH_PE_omit => FileAddress(fde.initial_address()),
            encoding if encoding.application() == gimli::DW_EH_PE_pcrel => table + 1 + value(&mut header, encoding)?,
            encoding => FileAddress(value(&mut header, encoding)?),
        };
        if DwEhPe(header.read_u8().ok()?) != gimli::DW_EH_PE_omit {
            header.read_uleb128().ok()?;
        }
        let (encoding, length) = (DwEhPe(header.read_u8().ok()?), header.read_uleb128().ok()?);
        let mut calls = Slice::new(self.elf.bytes(table + (bytes.len() - header.len()) as u64, length), LittleEndian);
        let mut pads = Vec::new();
        while !calls.is_empty() {
            let [_start, _length, pad] = [(); 3].map(|()| value(&mut calls, encoding));
            let _action = calls.read_uleb128().ok()?;
            if pad? != 0 {
                pads.push(base + pad?);
            }
        }
        Some(pads)
    }

    fn entry(&self, index: usize) -> Option<Fde<'a>> {
        self.section
            .fde_from_offset(&self.bases, EhFrameOffset(self.index.get(index)?.1), EhFrame::cie_from_offset)
            .ok()
    }

    fn entry_at(&self, address: FileAddress) -> Option<Fde<'a>> {
        let index = self.index.partition_point(|&(start, _)| start <= address).checked_sub(1)?;
        self.entry(index).filter(|fde| fde.contains(address.0))
    }
}

/// The index that the linker left in `.eh_frame_hdr`, if it is in the encoding that every linker uses.
fn linked_index(elf: &Elf, eh_frame: FileAddress) -> Option<Vec<(FileAddress, usize)>> {
    let header = elf.section(".eh_frame_hdr")?;
    let (count, rows) = header.data.strip_prefix(&[1, 0x1b, 0x03, 0x3b])?.get(4..)?.split_first_chunk()?;
    let address = |offset: [u8; 4]| header.address + i32::from_le_bytes(offset) as u64;
    let rows = rows.as_chunks::<4>().0.as_chunks::<2>().0.get(..u32::from_le_bytes(*count) as usize)?;
    Some(rows.iter().map(|&[start, entry]| (address(start), (address(entry) - eh_frame) as usize)).collect())
}

fn value(reader: &mut Slice<'_>, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        gimli::DW_EH_PE_uleb128 => reader.read_uleb128().ok(),
        gimli::DW_EH_PE_udata4 => reader.read_u32().ok().map(u64::from),
        gimli::DW_EH_PE_sdata4 => reader.read_i32().ok().map(|value| value as u64),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => reader.read_u64().ok(),
        _ => None,
    }
}
