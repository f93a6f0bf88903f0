//! Following a reference under ZGC, which moves an object and mends each reference to it only when that is next used.
//!
//! A reference has a *colour*, which tells whether it has been mended since the last move. If not, the table of
//! *forwardings* for its page says where the object is now.

use super::tables::Tables;
use crate::unwind::Reader;

const GRANULE_SHIFT: u32 = 21;
/// How far into the heap's structure its generations are looked for.
const MOST_HEAP_BYTES: u64 = 64 << 10;
const MOST_PROBES: u64 = 4096;

pub struct Zgc {
    /// The bits of an address that are its offset in the heap.
    offset_mask: u64,
    /// The address of the mask of the colours that are good if there are generations, and otherwise of those that are bad.
    colours: u64,
    /// The arrays of forwardings: the only one, or those of the young generation and the old.
    maps: Vec<u64>,
    /// In a forwarding: where its page starts, the shift of its objects' alignment, and its number of entries.
    start: u64,
    shift: u64,
    length: u64,
    entries: u64,
}

/// ZGC's own hash of an object's index in its page.
fn hash(mut key: u32) -> u32 {
    key = (!key).wrapping_add(key << 15);
    key = (key ^ key >> 12).wrapping_mul(5);
    key = (key ^ key >> 4).wrapping_mul(2057);
    key ^ key >> 16
}

/// The tables do not list the generations. Each has its id, points to the heap's allocator and its table of pages, and
/// has its table of forwardings next.
fn generations(heap: u64, map: u64, tables: &Tables, reader: &Reader) -> Option<Vec<u64>> {
    let member = |name| Some(heap.wrapping_add(tables.offset(name)?));
    let (allocator, pages) = (member("ZHeap::_page_allocator")?, member("ZHeap::_page_table")?);
    let is_generation = |id, at: u64| {
        [8, 16].map(|offset| reader.word(at + offset)) == [Some(allocator), Some(pages)]
            && reader.unsigned(at, 1) == Some(id)
    };
    let find = |id| (heap..heap.checked_add(MOST_HEAP_BYTES + 64)? - 64).step_by(8).find(|&at| is_generation(id, at));
    [0, 1].into_iter().map(|id| reader.pointer(find(id)?, 24 + map)).collect()
}

impl Zgc {
    /// `None` if its structures are not as expected.
    pub fn new(tables: &Tables, reader: &Reader) -> Option<Zgc> {
        // JDK 21 to 23 have both designs, and name the older with an X.
        let z = if tables.flag("ZGenerational", reader) == Some(false) { 'X' } else { 'Z' };
        let offset = |class: &str, name: &str| tables.offset(&format!("{z}{class}::{name}"));
        let globals = tables.value(&format!("{z}GlobalsForVMStructs::_instance_p"), reader)?;
        let global = |name| reader.pointer(globals, offset("GlobalsForVMStructs", &format!("_{z}{name}"))?);
        let heap = tables.value("Universe::_collectedHeap", reader)?.wrapping_add(offset("CollectedHeap", "_heap")?);
        let map = offset("ForwardingTable", "_map")? + offset("GranuleMapForForwarding", "_map")?;
        let (colours, maps) = match offset("Heap", "_forwarding_table") {
            Some(table) => (global("AddressWeakBadMask")?, vec![reader.pointer(heap, table + map)?]),
            None => (global("PointerLoadGoodMask")?, generations(heap, map, tables, reader)?),
        };
        Some(Zgc {
            offset_mask: reader.word(global("AddressOffsetMask")?)?,
            colours,
            maps,
            start: offset("Forwarding", "_virtual")? + offset("VirtualMemory", "_start")?,
            shift: offset("Forwarding", "_object_alignment_shift")?,
            length: offset("Forwarding", "_entries")? + offset("AttachedArrayForForwarding", "_length")?,
            entries: tables.size(&format!("{z}Forwarding"))?.next_multiple_of(8),
        })
    }

    /// Where the object that was at `address` has gone, if `map` knows. An entry has a bit that says it is in use, then
    /// 45 of the new offset, and then the object's old index.
    fn forwarded(&self, map: u64, address: u64, reader: &Reader) -> Option<u64> {
        let offset = address & self.offset_mask;
        let forwarding = reader.pointer(map, (offset >> GRANULE_SHIFT) * 8)?;
        let member = |offset| reader.word(forwarding.wrapping_add(offset));
        let index = offset.wrapping_sub(member(self.start)?).checked_shr(member(self.shift)? as u32)?;
        let (first, mask) = (u64::from(hash(index as u32)), member(self.length)?.wrapping_sub(1));
        let entries = (first..first + MOST_PROBES).map_while(|at| member(self.entries + 8 * (at & mask)));
        let entry = entries.take_while(|entry| entry & 1 == 1).find(|entry| entry >> 46 == index)?;
        Some(address - offset + (entry << 18 >> 19))
    }

    /// Whether an object has moved from `old` to `new` in the latest move of some generation.
    pub fn has_moved(&self, old: u64, new: u64, reader: &Reader) -> bool {
        self.maps.iter().any(|&map| self.forwarded(map, old, reader) == Some(new))
    }

    /// The address of the object that a reference which is not zero stands for.
    pub fn follow(&self, reference: u64, reader: &Reader) -> Option<u64> {
        let colours = reader.word(self.colours)?;
        let (address, maps) = match self.maps[..] {
            [_] => (reference, &self.maps[..usize::from(reference & colours != 0)]),
            _ => {
                // One of four bits is set, and the address begins just above it. The bit's index changes by 1 with
                // each young move and by 2 with each old one. Only a reference from the old generation to the old
                // generation has both of its remembered bits set.
                let index = |word: u64| (word >> 12 | 8).trailing_zeros();
                let maps = match index(reference) ^ index(colours) {
                    0 => 0..0,
                    1 => 0..1,
                    3 if reference & 0x30 != 0x30 => 0..2,
                    _ => 1..2,
                };
                (reference >> (13 + index(reference)), self.maps.get(maps)?)
            }
        };
        (address != 0).then(|| maps.iter().find_map(|&map| self.forwarded(map, address, reader)).unwrap_or(address))
    }
}
