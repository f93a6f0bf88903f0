//! Memory that the helper maps for the VM's state: shared with a target, or its own.

use std::fs::{File, OpenOptions};
use std::io;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use crate::unwind::cache::Cache;

/// A type that may stand in memory which another process writes at will.
///
/// # Safety
///
/// Every bit pattern must be a valid value, and every field must allow changes through a shared reference.
pub unsafe trait Untrusted {}

// SAFETY: an atomic integer.
unsafe impl Untrusted for AtomicU32 {}
// SAFETY: made of atomic integers and of the VM's states.
unsafe impl Untrusted for crate::agent::layout::Header {}
// SAFETY: as above.
unsafe impl Untrusted for crate::agent::layout::Slot {}
// SAFETY: the VM's states are built for this; see `vm`.
unsafe impl Untrusted for crate::vm::GlobalState {}
// SAFETY: made of atomic integers.
unsafe impl Untrusted for Cache {}

/// Zeroed pages, which take memory only once touched.
pub struct Pages {
    map: MmapRaw,
    shared: bool,
}

impl Pages {
    pub fn private(size: usize) -> io::Result<Pages> {
        Ok(Pages { map: MmapOptions::new().len(size).no_reserve_swap().map_anon()?.into(), shared: false })
    }

    /// Sizes, seals and maps the empty memfd that a target has just made.
    ///
    /// Without the seal the target could shrink the file, and the helper would die of SIGBUS.
    pub fn adopt(tid: i32, descriptor: u64, size: usize) -> io::Result<Pages> {
        let path = format!("/proc/{tid}/fd/{descriptor}");
        // A path descriptor opens nothing, so a device or a pipe swapped in by the target is found out first.
        let handle = nix::fcntl::open(path.as_str(), nix::fcntl::OFlag::O_PATH, nix::sys::stat::Mode::empty())?;
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        if !std::fs::read_link(&path)?.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let file: File = OpenOptions::new().read(true).write(true).open(path)?;
        file.set_len(size as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        if file.metadata()?.len() != size as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Pages { map: MmapOptions::new().len(size).map_raw(&file)?, shared: true })
    }

    pub fn get<T: Untrusted>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.map.len() && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: in bounds and aligned, as asserted; `Untrusted` allows any contents and any change to them.
        unsafe { &*self.map.as_ptr().add(offset).cast() }
    }

    /// Gives the memory of whole pages back; they read as zero afterwards.
    pub fn clear(&self, offset: usize, length: usize) {
        let advice = if self.shared { UncheckedAdvice::Remove } else { UncheckedAdvice::DontNeed };
        // SAFETY: the pages are only ever seen as `Untrusted` types, whose contents may change at any time.
        let _ = unsafe { self.map.unchecked_advise_range(advice, offset, length) };
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }
}

impl AsRef<Cache> for Pages {
    fn as_ref(&self) -> &Cache {
        self.get(0)
    }
}
