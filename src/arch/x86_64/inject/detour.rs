//! Sending a parked thread to call a function, from which it comes back by itself.
//!
//! Unlike an injected system call, the function runs while the helper serves the process as usual, so it may take
//! locks, start a thread and fire probes. A signal frame would not do for the way back: `sigreturn` makes the kernel
//! forget how much of a timeout is left.

use std::io;
use std::mem::offset_of;

use object::pod;

use super::{mask, rseq};
use crate::arch::detour_frame::*;
use crate::arch::registers::{RED_ZONE, Registers};
use crate::os::memory::CodeMemory;
use crate::os::ptrace::{Stopped, signal_bit};

pub fn can_detour(registers: &Registers) -> bool {
    !registers.is_kernel_worker() && !mask::may_be_hidden(registers)
}

/// Whether the thread is blocked in the kernel, and not on one of glibc's own locks, which wait for the value 2.
pub fn is_waiting(registers: &Registers) -> bool {
    let operation = registers.rsi as i32 & !libc::FUTEX_PRIVATE_FLAG;
    let is_on_lock =
        registers.syscall() == Some(libc::SYS_futex) && operation == libc::FUTEX_WAIT && registers.rdx as u32 == 2;
    registers.will_restart() && !is_on_lock
}

/// Has `thread` go on at `entry`, with a frame that says what to call and where to go back to.
pub fn detour(thread: &Stopped, text: &CodeMemory, entry: u64, function: u64) -> io::Result<()> {
    let mut original = thread.registers()?;
    original.rip = rseq::abort_address(thread, &original).unwrap_or(original.rip);
    let on_signal = match original.will_restart() {
        true if original.may_restart_after_handler() => INTERRUPTS_WITHOUT_SA_RESTART,
        true => INTERRUPTS,
        false => NO_CALL,
    };
    let (r, mask) = (original.on_return(), thread.signal_mask()?);
    let rsp = r.rsp.wrapping_sub(RED_ZONE + size_of::<DetourFrame>() as u64);
    let mark = MARK.wrapping_add(rsp + offset_of!(DetourFrame, mark) as u64);
    let others = [r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.eflags];
    let frame: [u64; size_of::<DetourFrame>() / 8] = [&[function, mask, on_signal, r.rax][..], &others, &[r.rip, mark]]
        .concat()
        .try_into()
        .expect("it has 15 words");
    text.write(rsp, pod::bytes_of_slice(&frame))?;
    // The registers come first, since the way back restores the mask whether or not it has been changed.
    thread.set_registers(&Registers { rsp, rip: entry, orig_rax: u64::MAX, ..original })?;
    let faults = [libc::SIGTRAP, libc::SIGSEGV, libc::SIGBUS].map(signal_bit);
    Ok(thread.set_signal_mask(mask | !faults.iter().sum::<u64>())?)
}
