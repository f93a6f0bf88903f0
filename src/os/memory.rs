//! The memory of a traced process.

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::arch::abi::PAGE;

/// Memory as the process itself could reach it, through one of its live threads.
#[derive(Clone, Copy)]
pub struct Memory(pub i32);

impl Memory {
    /// Reads as far as the memory is readable, and returns how far that was.
    pub fn read(self, address: u64, buffer: &mut [u8]) -> usize {
        let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
        process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(buffer)], &remote).unwrap_or(0)
    }

    /// Shows `visit` the position of each of `ranges` and as many of its bytes as are readable. A call reads many of them.
    pub fn read_each(self, ranges: &[Range<u64>], mut visit: impl FnMut(usize, &[u8])) {
        let (mut next, mut buffer) = (0, Vec::new());
        let part =
            |range: &Range<u64>| RemoteIoVec { base: range.start as usize, len: (range.end - range.start) as usize };
        while next < ranges.len() {
            let remote = Vec::from_iter(ranges[next..].iter().take(libc::UIO_MAXIOV as usize).map(part));
            buffer.resize(remote.iter().map(|part| part.len).sum(), 0);
            let read = process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(&mut buffer)], &remote);
            let mut rest = &buffer[..read.unwrap_or(0)];
            for RemoteIoVec { len, .. } in remote {
                let (own, later) = rest.split_at(len.min(rest.len()));
                visit(next, own);
                (next, rest) = (next + 1, later);
                // The kernel stops at the first byte that it cannot read.
                if own.len() < len {
                    break;
                }
            }
        }
    }

    pub fn bytes<const N: usize>(self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(address, &mut bytes) == N).then_some(bytes)
    }

    pub fn word(self, address: u64) -> Option<u64> {
        self.bytes(address).map(u64::from_ne_bytes)
    }

    /// Reads up to `count` words, as far as the memory is readable.
    pub fn words(self, address: u64, count: usize) -> Vec<u64> {
        let mut bytes = vec![0; count * 8];
        let read = self.read(address, &mut bytes);
        bytes[..read].as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }

    /// Writes to memory that the process itself may write.
    pub fn write(self, address: u64, bytes: &[u8]) -> bool {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        process_vm_writev(Pid::from_raw(self.0), &[IoSlice::new(bytes)], &remote) == Ok(bytes.len())
    }
}

impl crate::stack::Memory for Memory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        Memory::read(*self, address, buffer)
    }
}

/// Memory as a debugger reaches it: read-only pages can be written, each becoming a private copy.
///
/// It stays bound to the address space that it was opened on, so a write never lands in a later program. That takes a
/// descriptor for each process. Once half of the helper's descriptors are in use, the file is opened for each access
/// instead, so that a large family is still followed.
pub struct CodeMemory {
    tid: i32,
    file: Option<File>,
}

fn open_memory(tid: i32) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(format!("/proc/{tid}/mem"))
}

impl CodeMemory {
    pub fn open(tid: i32) -> io::Result<CodeMemory> {
        let (file, (limit, _)) = (open_memory(tid)?, getrlimit(Resource::RLIMIT_NOFILE)?);
        // The kernel gives out the lowest free number.
        Ok(CodeMemory { tid, file: Some(file).filter(|file| (file.as_raw_fd() as u64) < limit / 2) })
    }

    fn access<T>(&self, action: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        match &self.file {
            Some(file) => action(file),
            None => action(&open_memory(self.tid)?),
        }
    }

    pub fn read(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.access(|file| file.read_exact_at(&mut bytes, address)).map(|()| bytes)
    }

    pub fn holds(&self, address: u64, expected: &[u8]) -> bool {
        self.read(address, expected.len()).is_ok_and(|bytes| bytes == expected)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.access(|file| file.write_all_at(bytes, address))
    }

    /// Makes writes in order, in a process whose threads are parked. A run of them within one page takes one call,
    /// which a signal cannot cut short.
    pub fn write_many<'a>(&self, writes: impl Iterator<Item = (u64, &'a [u8])>) -> io::Result<()> {
        let end = |&(address, bytes): &(u64, &[u8])| address + bytes.len() as u64;
        let page = |write: &(u64, &[u8])| Some(write.0 / PAGE).filter(|page| end(write) <= (page + 1) * PAGE);
        for run in Vec::from_iter(writes).chunk_by(|a, b| page(a).is_some() && page(a) == page(b)) {
            if let [(address, bytes)] = run {
                self.write(*address, bytes)?;
                continue;
            }
            let start = run.iter().map(|write| write.0).fold(u64::MAX, u64::min);
            let mut all = self.read(start, (run.iter().map(end).fold(start, u64::max) - start) as usize)?;
            run.iter().for_each(|(at, bytes)| all[(at - start) as usize..][..bytes.len()].copy_from_slice(bytes));
            self.write(start, &all)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_ranges_are_all_read_though_some_cannot_be() {
        let bytes = Vec::from_iter((0..3000).map(|number| number as u8));
        let is_readable = |position: usize| position % 1500 != 7;
        let start = |position| if is_readable(position) { bytes.as_ptr() as u64 + position as u64 } else { 0 };
        let ranges = Vec::from_iter((0..bytes.len()).map(start).map(|start| start..start + 1));
        let mut seen = Vec::new();
        Memory(std::process::id() as i32)
            .read_each(&ranges, |position, read| seen.push((position, read.first().copied())));
        assert_eq!(seen, Vec::from_iter((0..bytes.len()).map(|at| (at, is_readable(at).then_some(bytes[at])))));
    }
}
