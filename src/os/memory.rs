//! The memory of a traced process.

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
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
