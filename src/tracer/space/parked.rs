//! What a driver may do to a space whose threads are parked.

use std::io;

use super::Space;
use super::slots::borrow;
use crate::address::Address;
use crate::arch::{inject, seccomp, signal_frames};
use crate::elf::{Image, Module};
use crate::os::memory::Memory;
use crate::probe::{Parked, Standing};
use crate::tracer::jump::map_code;
use crate::tracer::thread::{Call, Thread};

pub struct ParkedSpace<'a, 'b> {
    pub space: &'a Space,
    pub threads: &'a mut [&'b mut Thread],
}

impl Parked for ParkedSpace<'_, '_> {
    fn map(&mut self, image: &Image) -> io::Result<Module> {
        let start = borrow(self.threads, &self.space.text, |injector| {
            let (start, data) = (map_code(injector, 0, image.data.end, 0)?, &image.data);
            let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
            injector.call(libc::SYS_mprotect, &[start + data.start, data.end - data.start, writable]).map(|_| start)
        })?;
        // The head comes last, so that a later run finds only a whole copy.
        let bytes = image.flat.relocated(start);
        self.space.text.write(start + 8, &bytes[8..])?;
        self.space.text.write(start, &bytes[..8]).map(|()| image.at(Address(start)))
    }

    fn threads(&self) -> io::Result<Vec<Standing>> {
        let mut standing = Vec::new();
        for thread in self.threads.iter().filter(|thread| !self.space.is_borrowed_by(thread)) {
            let (Some(parked), Some(registers)) = (thread.hold.parked(), thread.registers()) else { continue };
            if !seccomp::allows_membarrier(&parked.thread) {
                return Err(io::Error::other("its seccomp filter may forbid it to start a thread"));
            } else if parked.group_stop || !inject::can_detour(&registers) {
                continue;
            }
            let (tid, pc, is_waiting) = (thread.id.tid, registers.pc(), inject::is_waiting(&registers));
            let is_in_handler = !is_waiting && !signal_frames::saved_pcs(registers.sp(), Memory(tid)).is_empty();
            let pc = Address(self.space.original(pc).unwrap_or(pc));
            standing.push(Standing { tid, pc, is_waiting, is_in_handler });
        }
        Ok(standing)
    }

    fn detour(&mut self, tid: i32, entry: Address, function: Address) -> io::Result<()> {
        let thread = self.threads.iter_mut().find(|thread| thread.id.tid == tid).ok_or(io::ErrorKind::NotFound)?;
        let parked = thread.hold.parked().ok_or(io::ErrorKind::NotFound)?;
        inject::detour(&parked.thread, &self.space.text, entry.0, function.0)?;
        // Its next system call is not the one that it was in.
        thread.call = Call::Outside;
        Ok(())
    }
}
