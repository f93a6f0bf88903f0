//! The unused end of a code page, which the helper borrows for a moment.

use object::elf::{FileHeader64, PF_X, PT_LOAD, PT_PHDR, ProgramHeader64};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, pod};

use super::STUB_SIZE;
use crate::arch::abi::PAGE;
use crate::os::memory::{CodeMemory, Memory};
use crate::os::ptrace;
use crate::procfs;

/// The end of the last code page of an object that is never unloaded, if the object leaves it unused.
pub(super) fn spare_room(tid: i32) -> Option<u64> {
    let memory = Memory(tid);
    let headers = |address: u64, count: u64| {
        let mut bytes = vec![0; count.min(64) as usize * size_of::<ProgramHeader64<LE>>()];
        memory.read(address, &mut bytes);
        pod::slice_from_all_bytes::<ProgramHeader64<LE>>(&bytes).ok().map(<[_]>::to_vec)
    };
    let room = |headers: Vec<ProgramHeader64<LE>>, bias: u64| {
        let code = headers.iter().filter(|header| header.p_type(LE) == PT_LOAD && header.p_flags(LE).contains(PF_X));
        code.map(|header| bias.wrapping_add(header.p_vaddr(LE)).wrapping_add(header.p_memsz(LE)))
            .find(|end| (1..=PAGE - STUB_SIZE as u64).contains(&(end % PAGE)))
            .map(|end| (end | (PAGE - 1)) - (STUB_SIZE as u64 - 1))
    };
    let shared_object = |key| {
        let base = procfs::auxiliary(tid, key).filter(|&base| base != 0)?;
        let bytes = memory.bytes::<{ size_of::<FileHeader64<LE>>() }>(base)?;
        let (header, _) = pod::from_bytes::<FileHeader64<LE>>(&bytes).ok()?;
        room(headers(base.wrapping_add(header.e_phoff.get(LE)), header.e_phnum.get(LE).into())?, base)
    };
    let program = || {
        let address = procfs::auxiliary(tid, libc::AT_PHDR)?;
        let headers = headers(address, procfs::auxiliary(tid, libc::AT_PHNUM)?)?;
        // A static program has no PT_PHDR; its program headers are on the first page of its first segment.
        let bias = match headers.iter().find(|header| header.p_type(LE) == PT_PHDR) {
            Some(own) => address.wrapping_sub(own.p_vaddr(LE)),
            None => {
                let first = headers.iter().find(|header| header.p_type(LE) == PT_LOAD)?;
                (address & !(PAGE - 1)).wrapping_sub(first.p_vaddr(LE))
            }
        };
        room(headers, bias)
    };
    shared_object(libc::AT_BASE).or_else(program).or_else(|| shared_object(libc::AT_SYSINFO_EHDR))
}

/// Whether two processes have one address space, as after `vfork`.
pub fn share_memory(one: i32, other: i32) -> bool {
    // Without `kcmp`, this changes a byte that nothing uses in the one, and looks for the change in the other.
    let by_marking = || {
        let (address, text) = (spare_room(other)?, CodeMemory::open(other).ok()?);
        let [byte] = Memory(one).bytes(address).filter(|bytes| text.holds(address, bytes))?;
        text.write(address, &[!byte]).ok()?;
        let is_shared = Memory(one).bytes(address) == Some([!byte]);
        text.write(address, &[byte]).ok().map(|()| is_shared)
    };
    ptrace::compare_memory(one, other).ok().or_else(by_marking).unwrap_or(false)
}
