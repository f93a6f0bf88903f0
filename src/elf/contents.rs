//! The bytes of a file, read on demand and then never changed.
//!
//! The file is not mapped: its owner could truncate it, and the next access would kill the tracer with SIGBUS. Pages
//! are copied into anonymous memory the first time they are asked for, and those that have gone read as zeroes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

use memmap2::{Advice, MmapOptions, MmapRaw};

const PAGE: usize = crate::arch::abi::PAGE as usize;
const MANY_PAGES: usize = 4;
/// A sparse file can claim any size at no cost to its owner.
const MAX_FILE: u64 = 64 << 30;
pub const MAX_READ: u64 = 1 << 30;

pub(super) enum Contents {
    File { file: File, copy: MmapRaw, loaded: Box<[AtomicBool]>, loading: Mutex<()> },
    Memory(Vec<u8>),
}

impl Contents {
    pub fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        if length > MAX_FILE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let copy = MmapOptions::new().len(length as usize).no_reserve_swap().map_anon()?.into();
        let loaded = (0..(length as usize).div_ceil(PAGE)).map(|_| AtomicBool::new(false)).collect();
        Ok(Self::File { file, copy, loaded, loading: Mutex::default() })
    }

    pub fn length(&self) -> u64 {
        match self {
            Self::File { copy, .. } => copy.len() as u64,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub fn file(&self) -> Option<&File> {
        if let Self::File { file, .. } = self { Some(file) } else { None }
    }

    /// Whether the file has `size` bytes at `offset`.
    pub fn has(&self, offset: u64, size: u64) -> bool {
        offset.checked_add(size).is_some_and(|end| end <= self.length())
    }

    /// `size` bytes at `offset`, if the file is that long.
    pub fn get(&self, offset: u64, size: u64) -> Option<&[u8]> {
        if !self.has(offset, size) || size > MAX_READ {
            return None;
        }
        let (start, end) = (offset as usize, (offset + size) as usize);
        let (copy, loaded) = match self {
            Self::File { copy, loaded, .. } => (copy, loaded),
            Self::Memory(bytes) => return Some(&bytes[start..end]),
        };
        let pages = start / PAGE..end.div_ceil(PAGE);
        if !loaded[pages.clone()].iter().all(|page| page.load(Acquire)) {
            self.load(pages);
        }
        // SAFETY: the range is inside the mapping, which lives as long as `self`; loaded pages are never written.
        Some(unsafe { std::slice::from_raw_parts(copy.as_ptr().add(start), end - start) })
    }

    #[cold]
    fn load(&self, pages: Range<usize>) {
        let Self::File { file, copy, loaded, loading } = self else { return };
        let (_alone, mut at) = (loading.lock().unwrap_or_else(PoisonError::into_inner), pages.start * PAGE);
        for run in loaded[pages].chunk_by(|a, b| a.load(Acquire) == b.load(Acquire)) {
            let length = (run.len() * PAGE).min(copy.len() - at);
            if !run[0].load(Acquire) {
                if run.len() >= MANY_PAGES {
                    // One call costs less than a fault for each page. Kernels before 5.14 refuse it.
                    let _ = copy.advise_range(Advice::PopulateWrite, at, length);
                }
                // SAFETY: the range is inside the mapping, no slice of a page that is not yet loaded has been handed
                // out, and the lock keeps other loaders away.
                fill(file, at as u64, unsafe { std::slice::from_raw_parts_mut(copy.as_mut_ptr().add(at), length) });
                run.iter().for_each(|page| page.store(true, Release));
            }
            at += length;
        }
    }

    /// Fills `buffer` from `offset` without keeping a copy, for one pass over something large.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) {
        match self {
            Self::File { file, .. } => fill(file, offset, buffer),
            Self::Memory(_) => match self.get(offset, buffer.len() as u64) {
                Some(bytes) => buffer.copy_from_slice(bytes),
                None => buffer.fill(0),
            },
        }
    }

    /// The bytes from the start of `range` up to the first `delimiter` in it.
    pub fn until(&self, range: Range<u64>, delimiter: u8) -> Option<&[u8]> {
        let available = range.end.min(self.length()).checked_sub(range.start)?;
        let mut size = 256;
        loop {
            let bytes = self.get(range.start, available.min(size))?;
            match memchr::memchr(delimiter, bytes) {
                Some(length) => return Some(&bytes[..length]),
                None if size >= available => return None,
                None => size *= 8,
            }
        }
    }
}

fn fill(file: &File, mut offset: u64, mut buffer: &mut [u8]) {
    while !buffer.is_empty() {
        match file.read_at(buffer, offset) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => return buffer.fill(0),
            Ok(count) => {
                buffer = &mut buffer[count..];
                offset += count as u64;
            }
        }
    }
}

impl<'a> object::ReadRef<'a> for &'a Contents {
    fn len(self) -> Result<u64, ()> {
        Ok(self.length())
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.get(offset, size).ok_or(())
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.until(range, delimiter).ok_or(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_truncated_file_keeps_what_was_read_and_gives_zeroes_for_the_rest() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 3 * PAGE + 10]).unwrap();
        let contents = Contents::new(file.try_clone().unwrap()).unwrap();
        assert_eq!(contents.get(PAGE as u64, 2), Some(&[7, 7][..]));
        file.set_len(0).unwrap();
        assert_eq!(contents.get(2 * PAGE as u64 - 1, 2), Some(&[7, 0][..]));
        assert_eq!(contents.get(0, 3 * PAGE as u64 + 10).map(<[u8]>::len), Some(3 * PAGE + 10));
        assert_eq!(contents.get(3 * PAGE as u64, 11), None);
    }
}
