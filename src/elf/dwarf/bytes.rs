//! Sections of debug information that are read only as far as they are used, in the form that gimli parses.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};

use super::inflater::Inflater;
use crate::elf::debug_file::Stored;

const CHUNK: usize = 8 << 10;
/// How much of a section one step of a scan sees, and one step of inflating gives.
const BLOCK: usize = 128 << 10;

type Chunks = Vec<OnceLock<Option<Box<[u8]>>>>;

enum Section {
    Plain {
        file: Arc<File>,
        offset: u64,
        size: usize,
        chunks: Chunks,
    },
    Zlib {
        file: Arc<File>,
        stored: Stored,
        blocks: Chunks,
        inflater: Mutex<Option<Inflater>>,
    },
    /// It is decompressed all at once.
    Packed {
        file: Arc<File>,
        stored: Stored,
        whole: OnceLock<Option<Vec<u8>>>,
    },
    Read(Vec<u8>),
}

fn read(file: &File, offset: u64, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// Inflates the blocks up to the one at `wanted`. Most scripts need one unit, so the first time those before it are not
/// kept. If one of them is wanted later, the section is inflated again, and then all is kept.
#[cold]
fn inflate(file: &File, stored: &Stored, blocks: &Chunks, inflater: &mut Option<Inflater>, wanted: usize) {
    let keeps = inflater.is_some();
    let again = || Inflater::new(stored.offset..stored.offset + stored.size);
    inflater.take_if(|inflater| inflater.position() > wanted * BLOCK);
    let inflater = inflater.get_or_insert_with(again);
    let mut block = Vec::new();
    for index in inflater.position() / BLOCK..=wanted {
        block.resize(BLOCK.min(stored.full_size() as usize - index * BLOCK), 0);
        if inflater.fill(file, &mut block).is_none() {
            return blocks[index..].iter().for_each(|rest| _ = rest.set(None));
        } else if keeps || index == wanted {
            _ = blocks[index].set(Some(std::mem::take(&mut block).into()));
        }
    }
}

impl Section {
    /// The bytes from `at` on, as far as they lie together.
    #[inline]
    fn from(&self, at: usize) -> Option<&[u8]> {
        match self {
            Section::Plain { file, offset, size, chunks } => {
                let start = at / CHUNK * CHUNK;
                let load = || read(file, offset + start as u64, CHUNK.min(size - start)).map(Box::from);
                chunks.get(at / CHUNK)?.get_or_init(load).as_ref()?.get(at - start..)
            }
            Section::Zlib { file, stored, blocks, inflater } => {
                let block = blocks.get(at / BLOCK)?;
                if block.get().is_none() {
                    inflate(file, stored, blocks, &mut super::lock(inflater), at / BLOCK);
                }
                block.get()?.as_ref()?.get(at % BLOCK..)
            }
            Section::Packed { file, stored, whole } => {
                let load = || stored.decompress(&read(file, stored.offset, stored.size as usize)?);
                whole.get_or_init(load).as_ref()?.get(at..)
            }
            Section::Read(bytes) => bytes.get(at..),
        }
    }
}

/// A stretch of a section.
#[derive(Clone)]
pub struct Bytes {
    section: Arc<Section>,
    start: usize,
    end: usize,
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (self.start..self.end).fmt(f)
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes { start: 0, end: bytes.len(), section: Arc::new(Section::Read(bytes)) }
    }
}

impl Bytes {
    /// A whole section of `file`, of which nothing is read yet.
    pub(super) fn new(file: &Arc<File>, stored: Stored) -> Bytes {
        let (file, size) = (file.clone(), stored.full_size() as usize);
        let section = if stored.is_zlib() {
            Section::Zlib {
                file,
                stored,
                blocks: vec![OnceLock::new(); size.div_ceil(BLOCK)],
                inflater: Mutex::default(),
            }
        } else if stored.is_compressed() {
            Section::Packed { file, stored, whole: OnceLock::new() }
        } else {
            Section::Plain { file, offset: stored.offset, size, chunks: vec![OnceLock::new(); size.div_ceil(CHUNK)] }
        };
        Bytes { section: Arc::new(section), start: 0, end: size }
    }

    /// Shows `visit` all the bytes in blocks, each with its position and ending with the first `overlap` of the next.
    /// They are kept only if they are compressed.
    pub(super) fn scan(&self, overlap: usize, mut visit: impl FnMut(usize, &[u8])) -> Result<()> {
        let mut buffer = Vec::new();
        for at in (self.start..self.end).step_by(BLOCK) {
            let size = (BLOCK + overlap).min(self.end - at);
            buffer.resize(size, 0);
            match &*self.section {
                Section::Plain { file, offset, .. } => {
                    file.read_exact_at(&mut buffer, offset + at as u64).or(Err(Error::Io))?
                }
                _ => Bytes { start: at, ..self.clone() }.read_slice(&mut buffer)?,
            }
            visit(at - self.start, &buffer);
        }
        Ok(())
    }

    /// Whether `other` is the same stretch of the same section.
    pub(super) fn is(&self, other: &Bytes) -> bool {
        Arc::ptr_eq(&self.section, &other.section) && (self.start, self.end) == (other.start, other.end)
    }

    /// The first bytes, of which there is at least one.
    #[inline]
    fn head(&self) -> Result<&[u8]> {
        self.must_have(1)?;
        let bytes = self.section.from(self.start).filter(|bytes| !bytes.is_empty()).ok_or(Error::Io)?;
        Ok(&bytes[..bytes.len().min(self.len())])
    }

    #[inline]
    fn must_have(&self, size: usize) -> Result<()> {
        if size <= self.len() { Ok(()) } else { Err(Error::UnexpectedEof(self.offset_id())) }
    }
}

impl Reader for Bytes {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, size: usize) -> Result<()> {
        self.must_have(size).map(|()| self.end = self.start + size)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut rest = self.clone();
        loop {
            let head = rest.head()?;
            match memchr::memchr(byte, head) {
                Some(at) => return Ok(rest.start + at - self.start),
                None => rest.start += head.len(),
            }
        }
    }

    #[inline]
    fn skip(&mut self, size: usize) -> Result<()> {
        self.must_have(size).map(|()| self.start += size)
    }

    fn split(&mut self, size: usize) -> Result<Self> {
        self.skip(size)?;
        Ok(Bytes { section: self.section.clone(), start: self.start - size, end: self.start })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        if let Some(whole) = self.head().ok().filter(|head| head.len() == self.len()) {
            return Ok(whole.into());
        }
        let mut bytes = vec![0; self.len()];
        self.clone().read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        self.to_string_lossy()
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(match self.to_slice()? {
            Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
        })
    }

    #[inline]
    fn read_slice(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let head = self.head()?;
            let count = head.len().min(into.len());
            into[..count].copy_from_slice(&head[..count]);
            (self.start, into) = (self.start + count, &mut into[count..]);
        }
        Ok(())
    }

    #[inline]
    fn read_u8(&mut self) -> Result<u8> {
        let byte = self.head()?[0];
        self.start += 1;
        Ok(byte)
    }
}
