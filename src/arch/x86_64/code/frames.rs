//! What `.eh_frame` says of a file's code: where functions begin and end, their frames and their landing pads.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry, LittleEndian,
    Pointer, Reader, UnwindContext, UnwindSection, X86_64,
};

use crate::address::FileAddress;
use crate::elf::Elf;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = FrameDescriptionEntry<Slice<'a>>;

/// The first address of an entry's code, and the address of the entry. Both count from `Frames::origin`.
type Row = [[u8; 4]; 2];

pub(super) struct Frames<'a> {
    elf: &'a Elf,
    section: Range<FileAddress>,
    /// In the order of the code.
    index: Cow<'a, [Row]>,
    origin: FileAddress,
    /// The bytes of the entry that was last read.
    excerpt: RefCell<Vec<u8>>,
}

/// An entry, in a section that holds only it and the common part that it refers to.
struct Entry<'a> {
    fde: Fde<'a>,
    section: EhFrame<Slice<'a>>,
    bases: BaseAddresses,
}

impl<'a> Frames<'a> {
    pub fn new(elf: &'a Elf) -> Self {
        let section = elf.section_range(".eh_frame").unwrap_or_default();
        let linked = linked_index(elf).map(|(origin, rows)| (origin, rows.into()));
        let (origin, index) = linked.unwrap_or_else(|| (section.start, own_index(elf).into()));
        Self { elf, section, index, origin, excerpt: RefCell::default() }
    }

    /// The code of the last entry that starts at or before `address`, and the start of the first one after it.
    pub fn around(&self, address: FileAddress) -> (Option<Range<FileAddress>>, Option<FileAddress>) {
        // A signal trampoline's entry starts a byte early, because unwinders look up the byte before a return address.
        let code = |Entry { fde, .. }: Entry| {
            let start = FileAddress(fde.initial_address()) + u64::from(fde.is_signal_trampoline());
            Some(start..FileAddress(fde.end_address()))
        };
        let next = self.first_after(address);
        (next.checked_sub(1).and_then(|index| self.read(index, code)), self.read(next, code).map(|code| code.start))
    }

    /// Whether the stack holds nothing but the return address at `address`, if that is known.
    pub fn is_frameless_at(&self, address: FileAddress) -> Option<bool> {
        self.read_at(address, |Entry { fde, section, bases }| {
            let mut context = UnwindContext::new();
            let row = fde.unwind_info_for_address(&section, &bases, &mut context, address.0).ok()?;
            Some(*row.cfa() == CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 })
        })
    }

    /// Where exceptions land in the function at `address`. `None` if it has a table that cannot be read.
    pub fn landing_pads(&self, address: FileAddress) -> Option<Vec<FileAddress>> {
        const LONGEST_HEADER: u64 = 32;
        let found = self.read_at(address, |Entry { fde, .. }| Some((FileAddress(fde.initial_address()), fde.lsda())));
        let Some((start, table)) = found else { return Some(Vec::new()) };
        let table = match table {
            Some(Pointer::Direct(table)) if self.elf.segment_at(FileAddress(table)).is_some() => FileAddress(table),
            Some(Pointer::Indirect(_)) => return None,
            _ => return Some(Vec::new()),
        };
        let bytes = self.elf.bytes(table, LONGEST_HEADER);
        let mut header = Slice::new(bytes, LittleEndian);
        let base = match DwEhPe(header.read_u8().ok()?) {
            gimli::DW_EH_PE_omit => start,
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

    fn address(&self, offset: [u8; 4]) -> FileAddress {
        self.origin + i32::from_le_bytes(offset) as u64
    }

    fn first_after(&self, address: FileAddress) -> usize {
        self.index.partition_point(|&[start, _]| self.address(start) <= address)
    }

    /// The bytes of the entry or the common part at `address`, which begin with their length.
    fn record(&self, address: FileAddress) -> Option<&'a [u8]> {
        let size = 4 + u64::from(u32::from_le_bytes(self.elf.bytes(address, 4).try_into().ok()?));
        (self.section.contains(&address) && size <= self.section.end - address).then(|| self.elf.bytes(address, size))
    }

    /// What `visit` makes of an entry. It is copied out, so that the rest of a large section need not be read.
    fn read<T>(&self, index: usize, visit: impl FnOnce(Entry) -> Option<T>) -> Option<T> {
        let address = self.address(self.index.get(index)?[1]);
        let (length, rest) = self.record(address)?.split_first_chunk::<4>()?;
        let (way_back, rest) = rest.split_first_chunk()?;
        let common = self.record(FileAddress((address + 4).0.checked_sub(u32::from_le_bytes(*way_back).into())?))?;
        let (mut bytes, way_back) = (self.excerpt.borrow_mut(), (common.len() as u32).checked_add(4)?.to_le_bytes());
        bytes.clear();
        [common, length, &way_back, rest].into_iter().for_each(|part| bytes.extend_from_slice(part));
        let section = EhFrame::new(&bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(address.0.wrapping_sub(common.len() as u64));
        let fde = section.fde_from_offset(&bases, EhFrameOffset(common.len()), EhFrame::cie_from_offset).ok()?;
        visit(Entry { fde, section, bases })
    }

    fn read_at<T>(&self, address: FileAddress, visit: impl FnOnce(Entry) -> Option<T>) -> Option<T> {
        let index = self.first_after(address).checked_sub(1)?;
        self.read(index, |entry| Some(entry).filter(|entry| entry.fde.contains(address.0)).and_then(visit))
    }
}

/// The index that the linker left in `.eh_frame_hdr` and its origin, if it is in the encoding that every linker uses.
fn linked_index(elf: &Elf) -> Option<(FileAddress, &[Row])> {
    let header = elf.section(".eh_frame_hdr")?;
    let (count, rows) = header.data.strip_prefix(&[1, 0x1b, 0x03, 0x3b])?.get(4..)?.split_first_chunk()?;
    Some((header.address, rows.as_chunks().0.as_chunks().0.get(..u32::from_le_bytes(*count) as usize)?))
}

/// An index made by reading all of `.eh_frame`, whose start is its origin.
fn own_index(elf: &Elf) -> Vec<Row> {
    let (origin, data) = elf.section(".eh_frame").map(|section| (section.address, section.data)).unwrap_or_default();
    let (section, bases) = (EhFrame::new(data, LittleEndian), BaseAddresses::default().set_eh_frame(origin.0));
    let row = |entry: CieOrFde<_, _>| {
        let CieOrFde::Fde(partial) = entry else { return None };
        let fde: Fde = partial.parse(EhFrame::cie_from_offset).ok()?;
        Some([i32::try_from(fde.initial_address().wrapping_sub(origin.0) as i64).ok()?, fde.offset().try_into().ok()?])
    };
    let mut entries = section.entries(&bases);
    let mut index = Vec::from_iter(std::iter::from_fn(|| entries.next().ok()?).filter_map(row));
    index.sort_unstable();
    index.into_iter().map(|row| row.map(i32::to_le_bytes)).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_is_copied_out_says_what_it_says_in_place() {
        let elf = Elf::open("/proc/self/exe".as_ref()).unwrap();
        let (linked, whole) = (Frames::new(&elf), elf.section(".eh_frame").unwrap());
        let own = Frames { origin: whole.address, index: own_index(&elf).into(), ..Frames::new(&elf) };
        let (section, bases) =
            (EhFrame::new(whole.data, LittleEndian), BaseAddresses::default().set_eh_frame(whole.address.0));
        let (mut entries, mut count) = (section.entries(&bases), 0);
        while let Some(entry) = entries.next().unwrap() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let fde = partial.parse(EhFrame::cie_from_offset).unwrap();
            let facts = |fde: &Fde| Some((fde.initial_address(), fde.end_address(), fde.lsda()));
            for frames in [&linked, &own].into_iter().filter(|_| fde.len() > 0) {
                assert_eq!(frames.read_at(FileAddress(fde.initial_address()), |it| facts(&it.fde)), facts(&fde));
                count += 1;
            }
        }
        assert!(count > 1000);
    }
}
