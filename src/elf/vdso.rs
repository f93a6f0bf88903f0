//! The kernel's vDSO, which is a module with no file.

use std::sync::{Arc, LazyLock};

use super::{Elf, Module};
use crate::address::Address;
use crate::arch::elf::VDSO_CLOCK;
use crate::os::memory::Memory;
use crate::procfs;

/// What `/proc/PID/maps` calls it.
pub const NAME: &str = "[vdso]";

/// The file and its size. Every 64-bit process has the same one, and the helper's own copy has no patches in it.
static FILE: LazyLock<Option<(Arc<Elf>, u64)>> = LazyLock::new(|| {
    let pid = std::process::id() as i32;
    let range = procfs::mappings(pid).ok()?.into_iter().find(|mapping| mapping.path.as_os_str() == NAME)?.range;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    Memory(pid).read(range.start.0, &mut bytes);
    Some((Elf::from_bytes(NAME, bytes).ok()?.into(), range.end - range.start))
});

/// Where `clock_gettime` lies within it.
pub fn clock_offset() -> Option<u64> {
    Some(FILE.as_ref()?.0.exported(VDSO_CLOCK)?.address.0)
}

impl Module {
    /// The vDSO of the process that has the thread `tid`.
    pub fn vdso_of(tid: i32) -> Option<Module> {
        Self::vdso_at(Address(procfs::auxiliary(tid, libc::AT_SYSINFO_EHDR).filter(|&start| start != 0)?))
    }

    pub fn vdso_at(start: Address) -> Option<Module> {
        let (elf, size) = FILE.clone()?;
        let bias = start.0.wrapping_sub(elf.segments().first()?.address.0);
        let executable = Vec::from_iter(Some(start..start + size));
        Some(Module { elf, name: NAME.into(), path: NAME.into(), bias, executable, is_main: false })
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == NAME
    }
}
