//! The injected calls that map and unmap the jump engine's memory, without crowding the program out.

use std::io;
use std::ops::Range;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};

use super::pool::Errand;
use crate::arch::inject::Injector;
use crate::procfs::{self, Fields};
use crate::tracer::pages::Pages;

/// What a process's own limits leave for new mappings.
pub struct Room {
    /// The most that one mapping may take of a limited address space.
    most: Option<u64>,
    /// Whether it has locked memory. After `mlockall`, the kernel fills in every new mapping that can be read.
    pub locks_memory: bool,
    pub has_seccomp: bool,
}

impl Room {
    pub fn of(tid: i32) -> io::Result<Room> {
        let status = Fields::status(tid)?;
        let bytes = |field| status.get::<u64>(field).unwrap_or(0) * 1024;
        let most = procfs::limit(tid, "Max address space")?.map(|limit| limit.saturating_sub(bytes("VmSize")) / 8);
        Ok(Room { most, locks_memory: bytes("VmLck") != 0, has_seccomp: status.get("Seccomp").unwrap_or(0) != 0 })
    }

    /// Returns `size` if a mapping may be that large.
    pub fn check(&self, size: u64) -> io::Result<u64> {
        let reason = "the jump engine would take too much of its limited address space (`ulimit -v`)";
        if self.most.is_some_and(|most| size > most) { Err(io::Error::other(reason)) } else { Ok(size) }
    }
}

fn map(injector: &mut Injector, mut arguments: [u64; 6]) -> io::Result<u64> {
    let ([_, size, protection, flags, ..], room) = (arguments, Room::of(injector.tid())?);
    if flags & MAP_FIXED as u64 == 0 {
        room.check(size)?;
    }
    if !room.locks_memory {
        return injector.call(libc::SYS_mmap, &arguments);
    }
    arguments[2] = libc::PROT_NONE as u64;
    let address = injector.call(libc::SYS_mmap, &arguments)?;
    injector.call(libc::SYS_munlock, &[address, size])?;
    injector.call(libc::SYS_mprotect, &[address, size, protection]).map(|_| address)
}

/// Maps private memory that the target can read and run, and that only the helper can write.
pub fn map_code(injector: &mut Injector, address: u64, size: u64, placement: i32) -> io::Result<u64> {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement;
    map(injector, [address, size, (PROT_READ | PROT_EXEC) as u64, flags as u64, u64::MAX, 0])
}

/// Makes a memfd of `file_size` bytes. Maps its bytes `part` in the target, at `address` or anywhere, and all up to the
/// end of that part in the helper.
pub fn map_shared(
    injector: &mut Injector,
    address: Option<u64>,
    file_size: u64,
    part: Range<usize>,
) -> io::Result<(u64, Pages)> {
    injector.with_memfd(|injector, descriptor| {
        let pages = Pages::adopt(injector.tid(), descriptor, file_size, part.end)?;
        let (length, flags) = (part.len() as u64, MAP_SHARED | address.map_or(0, |_| MAP_FIXED));
        let protection = (PROT_READ | PROT_WRITE) as u64;
        let arguments = [address.unwrap_or(0), length, protection, flags as u64, descriptor, part.start as u64];
        let address = map(injector, arguments)?;
        // A core dump would otherwise fill in every page.
        injector.call(libc::SYS_madvise, &[address, length, libc::MADV_DONTDUMP as u64])?;
        Ok((address, pages))
    })
}

/// Maps the next chunk of a pool.
pub fn extend(injector: &mut Injector, Errand { anchor, length, unlocks, .. }: Errand) -> io::Result<u64> {
    if unlocks {
        injector.call(libc::SYS_munlock, &[anchor, 1])?;
    }
    injector.call(libc::SYS_mremap, &[anchor, 0, length, libc::MREMAP_MAYMOVE as u64])
}

/// Unmaps `ranges`, with one call for each run of them that has no gap.
pub fn unmap(injector: &mut Injector, mut ranges: Vec<Range<u64>>) -> io::Result<()> {
    ranges.sort_by_key(|range| range.start);
    ranges.chunk_by(|low, high| low.end == high.start).try_for_each(|run| {
        let (start, end) = (run[0].start, run[run.len() - 1].end);
        injector.call(libc::SYS_munmap, &[start, end.wrapping_sub(start)]).map(drop)
    })
}
