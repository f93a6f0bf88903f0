//! Recovers the original of an executable that UPX has packed, so that its symbols, notes and code can be read.
//!
//! A packed file holds the whole original as a series of compressed blocks. The blocks of the loadable segments come
//! first, in order. Then comes the code that unpacks them at run time, and then the blocks of everything that lies
//! between and after the segments, which includes the symbols.

mod nrv;

use std::io::Read;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::PT_LOAD;
use object::read::elf::{FileHeader, ProgramHeader};

use super::Header;
use super::contents::Contents;

const MAGIC: &[u8] = b"UPX!";
/// What follows the last block: a block of no size whose other size is the magic number.
const END: &[u8] = b"\0\0\0\0UPX!";
const BLOCK_HEADER: usize = 12;
/// The unpacking code takes a few kilobytes.
const LONGEST_STUB: usize = 64 << 10;
const LARGEST_ORIGINAL: usize = 512 << 20;

/// Whether UPX has packed the program of a process.
pub fn is_packed(pid: i32) -> bool {
    let contents = super::open_regular(format!("/proc/{pid}/exe").as_ref()).and_then(Contents::new);
    contents.is_ok_and(|contents| Header::parse(&contents).is_ok_and(|header| own_header(header, &contents).is_some()))
}

/// Where UPX's own header is, if the file has one. It follows the program headers, and holds a checksum, the magic number,
/// two more words and the size of the original.
fn own_header(header: &Header, contents: &Contents) -> Option<usize> {
    let start = size_of::<Header>() + usize::from(header.e_phnum(LE)) * usize::from(header.e_phentsize(LE));
    (header.e_shnum(LE) == 0 && contents.get(start as u64 + 4, 4)? == MAGIC).then_some(start)
}

/// The original file, if `contents` is one that UPX has packed in a way that is known here.
pub(super) fn unpack(header: &Header, contents: &Contents) -> Option<Vec<u8>> {
    let start = own_header(header, contents)?;
    let file = contents.get(0, contents.length())?;
    let size = word(file, start + 16).filter(|&size| size <= LARGEST_ORIGINAL)?;
    let mut rest = file.get(start + 24..)?;

    let mut loaded = Vec::new();
    read_blocks(&mut rest, &mut loaded, 1, size)?;
    let segments = segments(&loaded, size)?;
    read_blocks(&mut rest, &mut loaded, segments.iter().map(Range::len).sum(), size)?;

    let ends = segments.iter().map(|segment| segment.end);
    let next_starts = segments.iter().skip(1).map(|segment| segment.start).chain([size]);
    let gaps: Vec<_> = ends.zip(next_starts).map(|(start, end)| start..end.max(start)).collect();
    let (mut others, wanted) = (Vec::new(), gaps.iter().map(Range::len).sum());
    rest = (0..LONGEST_STUB).filter_map(|skip| rest.get(skip..)).find(|rest| are_last_blocks(rest, wanted))?;
    read_blocks(&mut rest, &mut others, wanted, size)?;

    let mut original = vec![0; size];
    for (places, bytes) in [(segments, loaded), (gaps, others)] {
        let mut bytes = &bytes[..];
        places.into_iter().try_for_each(|place| bytes.read_exact(&mut original[place])).ok()?;
    }
    Some(original)
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Where the loadable segments lie in an original of `size` bytes that starts with `headers`.
fn segments(headers: &[u8], size: usize) -> Option<Vec<Range<usize>>> {
    let all = Header::parse(headers).ok()?.program_headers(LE, headers).ok()?;
    let range = |(offset, length): (u64, u64)| {
        Some(offset as usize..offset.checked_add(length).filter(|&end| end <= size as u64)? as usize)
    };
    all.iter().filter(|header| header.p_type(LE) == PT_LOAD).map(|header| range(header.file_range(LE))).collect()
}

struct Block<'a> {
    size: usize,
    method: u8,
    filter: u8,
    /// The byte with which the filter has marked the instructions that it changed.
    mark: u8,
    packed: &'a [u8],
}

impl<'a> Block<'a> {
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let header = rest.split_off(..BLOCK_HEADER)?;
        let (size, packed) = (word(header, 0)?, rest.split_off(..word(header, 4)?)?);
        let block = Block { size, method: header[8], filter: header[9], mark: header[10], packed };
        (1..=size).contains(&packed.len()).then_some(block)
    }

    fn unpack(&self) -> Option<Vec<u8>> {
        if self.packed.len() == self.size {
            return Some(self.packed.into());
        }
        let mut bytes = match self.method {
            2 => nrv::decompress(nrv::Variant::B, self.packed, self.size),
            5 => nrv::decompress(nrv::Variant::D, self.packed, self.size),
            8 => nrv::decompress(nrv::Variant::E, self.packed, self.size),
            14 => lzma(self.packed, self.size),
            _ => None,
        }?;
        match self.filter {
            0 => {}
            0x46 | 0x49 => restore_branches(&mut bytes, self.mark, self.filter == 0x49),
            _ => return None,
        }
        Some(bytes)
    }
}

/// Unpacks blocks onto `out` until it has `wanted` bytes. It may never have more than `most`.
fn read_blocks(rest: &mut &[u8], out: &mut Vec<u8>, wanted: usize, most: usize) -> Option<()> {
    while out.len() < wanted {
        out.append(&mut Block::take(rest).filter(|block| out.len() + block.size <= most)?.unpack()?);
    }
    Some(())
}

/// Whether `rest` starts with blocks of `size` bytes in all that are the last in the file.
fn are_last_blocks(mut rest: &[u8], size: usize) -> bool {
    const MOST_BLOCKS: usize = 4096;
    let mut total = 0;
    for _ in 0..MOST_BLOCKS {
        if total >= size {
            break;
        }
        let Some(block) = Block::take(&mut rest) else { return false };
        total += block.size;
    }
    total == size && rest.starts_with(END)
}

/// UPX puts LZMA's three parameters in two bytes of its own.
fn lzma(packed: &[u8], size: usize) -> Option<Vec<u8>> {
    let (&[first, second], stream) = packed.split_first_chunk()?;
    let [lc, lp, pb] = [second & 15, second >> 4, first & 7].map(u32::from);
    let mut reader = lzma_rust2::LzmaReader::new(stream, size as u64, lc, lp, pb, size.max(4096) as u32, None).ok()?;
    let mut bytes = vec![0; size];
    reader.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// To make code compress better, UPX replaces the distance in each call and jump with its target's offset in the block.
/// That is stored with its highest byte first, and the byte is set to `mark`.
fn restore_branches(code: &mut [u8], mark: u8, conditional_too: bool) {
    let (mut at, mut after_last) = (0, 0);
    while at + 5 < code.len() {
        let is_conditional = conditional_too && at != after_last && code[at - 1] == 0x0f && code[at] & 0xf0 == 0x80;
        let is_branch = is_conditional || matches!(code[at], 0xe8 | 0xe9);
        at += 1;
        if is_branch && code[at] == mark {
            let target = u32::from_be_bytes([0, code[at + 1], code[at + 2], code[at + 3]]);
            code[at..at + 4].copy_from_slice(&target.wrapping_sub(at as u32).to_le_bytes());
            at += 4;
            after_last = at;
        }
    }
}
