//! The code cache: which blob of generated code holds an address.
//!
//! Blobs are freed and their memory is reused, so a remembered one is checked against its header at each use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::nmethod::{Nmethod, NmethodOffsets};
use super::tables::{Field, Tables};
use crate::unwind::{Evidence, Reader};

const FREE_SEGMENT: u64 = 0xff;
const MAX_HOPS: usize = 1 << 16;
const MAX_HEAPS: u64 = 16;

pub struct CodeCache {
    heaps: Vec<Heap>,
    block_header: u64,
    used: Field,
    name: Field,
    size: Field,
    frame_words: Field,
    compile_id: Field,
    nmethods: NmethodOffsets,
    known: BTreeMap<u64, Rc<Blob>>,
}

struct Heap {
    range: Range<u64>,
    /// For each segment, a byte that says how far back to look for the start of its block.
    segment_map: u64,
    segment_shift: u32,
}

/// A piece of generated code with its header.
pub struct Blob {
    pub range: Range<u64>,
    pub name: String,
    /// The size in bytes, including the return address. It is zero if the code has no frame of a fixed size.
    pub frame_size: u64,
    pub nmethod: Option<Nmethod>,
    /// The address of the name, the size and, of an nmethod, the number of its compilation.
    identity: [u64; 3],
}

impl CodeCache {
    pub fn new(tables: &Tables, reader: &Reader) -> Option<CodeCache> {
        let list = tables.value("CodeCache::_heaps", reader)?;
        let count = tables.field("GrowableArrayBase::_len")?.of(list, reader)?;
        let items = tables.field("GrowableArray<int>::_data")?.of(list, reader)?;
        let heap = |index: u64| {
            let heap = reader.pointer(items, index * 8)?;
            let bound = |space, end| tables.field(end)?.within(tables.offset(space)?).of(heap, reader);
            let (low, high) = ("VirtualSpace::_low_boundary", "VirtualSpace::_high_boundary");
            Some(Heap {
                range: bound("CodeHeap::_memory", low)?..bound("CodeHeap::_memory", high)?,
                segment_map: bound("CodeHeap::_segmap", low)?,
                segment_shift: (tables.field("CodeHeap::_log2_segment_size")?.of(heap, reader)? % 64) as u32,
            })
        };
        Some(CodeCache {
            heaps: (0..count.min(MAX_HEAPS)).map(heap).collect::<Option<_>>()?,
            block_header: tables.size("HeapBlock")?,
            used: tables.field("HeapBlock::Header::_used")?,
            name: tables.field("CodeBlob::_name")?,
            size: tables.field("CodeBlob::_size")?,
            frame_words: tables.field("CodeBlob::_frame_size")?,
            compile_id: tables.field("nmethod::_compile_id")?,
            nmethods: NmethodOffsets::new(tables, reader)?,
            known: BTreeMap::new(),
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    pub fn blob_at(&mut self, address: u64, reader: &Reader) -> Option<Rc<Blob>> {
        while let Some((&start, blob)) = self.known.range(..=address).next_back() {
            if !blob.range.contains(&address) {
                break;
            }
            if self.identity(start, blob.nmethod.is_some(), reader) == Some(blob.identity) {
                return Some(blob.clone());
            }
            self.known.remove(&start);
        }
        let blob = Rc::new(self.read(self.find(address, reader)?, reader)?);
        self.known.extract_if(blob.range.clone(), |_, _| true).for_each(drop);
        self.known.insert(blob.range.start, blob.clone());
        blob.range.contains(&address).then_some(blob)
    }

    /// The parts of the blob's header that tell it from any other that takes its place.
    pub fn evidence(&self, blob: &Blob, reader: &Reader) -> Option<Evidence> {
        Some(reader.witness(|| self.identity(blob.range.start, blob.nmethod.is_some(), reader))?.1)
    }

    fn find(&self, address: u64, reader: &Reader) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&address))?;
        let mut segment = (address - heap.range.start) >> heap.segment_shift;
        for _ in 0..MAX_HOPS {
            match reader.unsigned(heap.segment_map.wrapping_add(segment), 1)? {
                0 => return (heap.range.start + (segment << heap.segment_shift)).checked_add(self.block_header),
                FREE_SEGMENT => return None,
                back => segment = segment.checked_sub(back)?,
            }
        }
        None
    }

    fn identity(&self, start: u64, is_nmethod: bool, reader: &Reader) -> Option<[u64; 3]> {
        self.used.of(start.wrapping_sub(self.block_header), reader).filter(|&used| used != 0)?;
        let compilation = if is_nmethod { self.compile_id.of(start, reader)? } else { 0 };
        Some([self.name.of(start, reader)?, self.size.of(start, reader)?, compilation])
    }

    fn read(&self, start: u64, reader: &Reader) -> Option<Blob> {
        let name = reader.name(self.name.of(start, reader)?)?;
        let nmethod = match name.as_str() {
            "nmethod" | "native nmethod" => Some(self.nmethods.read(start, name != "nmethod", reader)?),
            _ => None,
        };
        Some(Blob {
            range: start..start.checked_add(self.size.of(start, reader)?)?,
            name,
            frame_size: u32::try_from(self.frame_words.of(start, reader)?).map_or(0, |words| u64::from(words) * 8),
            identity: self.identity(start, nmethod.is_some(), reader)?,
            nmethod,
        })
    }
}
