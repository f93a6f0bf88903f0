//! The helper's mappings of memory that it shares with a target.

use std::fs::{File, OpenOptions};
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::mman::{MRemapFlags, MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mremap, munmap};

use crate::arch::abi::PAGE;
use crate::unwind::cache::Cache;
use crate::vm::Block;

/// A type that may stand in memory which another process writes at will.
///
/// # Safety
///
/// Every bit pattern must be a valid value, and every field must allow changes through a shared reference.
pub unsafe trait Untrusted {}

// SAFETY: made of atomic integers.
unsafe impl Untrusted for crate::agent::layout::Header {}
// SAFETY: made of atomic integers. The addresses among them are the target's, and the helper never follows them.
unsafe impl Untrusted for crate::agent::layout::Slot {}
// SAFETY: made of atomic integers.
unsafe impl Untrusted for Cache {}
// SAFETY: it is made of atomics.
unsafe impl Untrusted for crate::agent::facts::Table {}

/// Views the start of a block as a `T`.
pub fn view<T: Untrusted>(block: &Block) -> &T {
    assert!(size_of::<T>() <= block.bytes() && block.start().is_multiple_of(align_of::<T>()));
    // SAFETY: in bounds and aligned, as asserted; `Untrusted` allows any contents and any change to them.
    unsafe { &*(block.start() as *const T) }
}

pub fn words(block: &Block) -> &[AtomicU64] {
    // SAFETY: a block is aligned, and any bits make an atomic integer.
    unsafe { std::slice::from_raw_parts(block.start() as *const AtomicU64, block.bytes() / 8) }
}

/// Part of a memfd. Its pages start as zeroes, and take memory only once they are touched.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the pages are only ever seen as atomic integers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Gives the empty memfd that a target has just made the length `file_size`, seals it, and maps its first `len` bytes.
    ///
    /// Without the seal the target could shrink the file, and the helper would die of SIGBUS.
    pub fn adopt(tid: i32, descriptor: u64, file_size: u64, len: usize) -> io::Result<Pages> {
        let path = format!("/proc/{tid}/fd/{descriptor}");
        // A path descriptor opens nothing, so a device or a pipe swapped in by the target is found out first.
        let handle = nix::fcntl::open(path.as_str(), nix::fcntl::OFlag::O_PATH, nix::sys::stat::Mode::empty())?;
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        if !std::fs::read_link(&path)?.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let file: File = OpenOptions::new().read(true).write(true).open(path)?;
        file.set_len(file_size)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        let is_sound = file.metadata()?.len() == file_size && len as u64 <= file_size;
        let length = NonZeroUsize::new(len).filter(|_| is_sound).ok_or(io::ErrorKind::InvalidData)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        Ok(Pages { start: unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, &file, 0) }?.cast(), len })
    }

    /// Maps `len` bytes of the same file, starting with the last page of these. The file must be that long.
    pub fn following(&self, len: usize) -> io::Result<Pages> {
        let last = self.at(self.len - PAGE as usize);
        // SAFETY: with an old size of zero, `mremap` makes a second mapping and leaves the first as it is.
        Ok(Pages { start: unsafe { mremap(last.cast(), 0, len, MRemapFlags::MREMAP_MAYMOVE, None) }?.cast(), len })
    }

    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset <= self.len);
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.add(offset) }
    }

    pub fn get<T: Untrusted>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.len && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: in bounds and aligned, as asserted; `Untrusted` allows any contents and any change to them.
        unsafe { self.at(offset).cast().as_ref() }
    }

    /// The bytes in `range` as a block, which the target has at `address`. The block keeps `lease` until it is dropped.
    pub fn block(self: &Arc<Self>, range: Range<usize>, address: u64, lease: impl Send + Sync + 'static) -> Block {
        assert!(range.end <= self.len && range.start.is_multiple_of(crate::vm::BLOCK_ALIGNMENT));
        // SAFETY: the range is in bounds and aligned, and the owner keeps the mapping.
        unsafe {
            Block::new(self.at(range.start).as_ptr(), range.len(), Some(address), Arc::new((self.clone(), lease)))
        }
    }

    /// Writes zeroes over bytes that nothing uses.
    pub fn zero(&self, range: Range<usize>) {
        assert!(range.end <= self.len);
        // SAFETY: the range is in bounds, and the contents of these pages may change at any time.
        unsafe { self.at(range.start).write_bytes(0, range.len()) }
    }

    /// Gives back the memory of the whole pages in `range`, which then read as zero. Returns those that it has cleared.
    pub fn clear(&self, range: Range<usize>) -> Option<Range<usize>> {
        let page = PAGE as usize;
        let whole = range.start.next_multiple_of(page)..range.end.min(self.len) / page * page;
        // SAFETY: the range is in bounds, and the contents of these pages may change at any time.
        let remove = || unsafe { madvise(self.at(whole.start).cast(), whole.len(), MmapAdvise::MADV_REMOVE) }.is_ok();
        (!whole.is_empty() && remove()).then_some(whole)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: every view of the pages borrows from this, or keeps it alive.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

impl AsRef<Cache> for Pages {
    fn as_ref(&self) -> &Cache {
        self.get(0)
    }
}
