//! Sending a parked thread to call a function, from which it comes back by itself.
//!
//! Unlike an injected system call, the function runs while the helper serves the process as usual, so it may take
//! locks, start a thread and fire probes. A signal frame would not do for the way back: `sigreturn` makes the kernel
//! forget how much of a timeout is left.

use std::io;
use std::mem::offset_of;

use object::pod;

use super::{mask, rseq};
use crate::arch::cpu_timer;
use crate::arch::detour_frame::*;
use crate::arch::registers::{RED_ZONE, Registers};
use crate::os::memory::Memory;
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

/// Writes the frame by which a thread comes back to the registers `original`, with `below` under it. `head` holds the
/// fields before `rax`. Gives the registers with which it is to set out for `entry`.
fn set_out(thread: &Stopped, original: &Registers, entry: u64, head: [u64; 3], below: &[u64]) -> io::Result<Registers> {
    let r = Registers { rip: rseq::abort_address(thread, original).unwrap_or(original.rip), ..*original }.on_return();
    let rsp = r.rsp.wrapping_sub(RED_ZONE + size_of::<DetourFrame>() as u64);
    let mark = MARK.wrapping_add(rsp.wrapping_add(offset_of!(DetourFrame, mark) as u64));
    let saved = [r.rax, r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.eflags, r.rip, mark];
    let words = [below, &head, &saved].concat();
    match Memory(thread.tid()).write(rsp.wrapping_sub(size_of_val(below) as u64), pod::bytes_of_slice(&words)) {
        true => Ok(Registers { rsp, rip: entry, orig_rax: u64::MAX, ..*original }),
        false => Err(io::Error::other("its stack has no room")),
    }
}

/// Changes `registers` so that the thread sets a timer to expire once, at the agent's `entry`, and then comes back.
pub fn set_timer_aside(
    thread: &Stopped,
    registers: &mut Registers,
    entry: u64,
    timer: i32,
    delay: u64,
) -> io::Result<()> {
    let setting = cpu_timer::setting(delay, 0);
    let away = set_out(thread, registers, entry, [0; 3], &setting)?;
    let (rax, rdx) = (libc::SYS_timer_settime as u64, away.rsp - size_of_val(&setting) as u64);
    *registers = Registers { rax, rdi: timer as u64, rsi: 0, rdx, r10: 0, ..away };
    Ok(())
}

/// Whether a goroutine's stack may be too full for that. Go keeps the goroutine in `r14`, and its stack's end first in that.
pub fn is_goroutine_cramped(registers: &Registers, memory: Memory) -> bool {
    const ROOM: u64 = 512;
    memory.word(registers.r14).is_some_and(|end| registers.rsp.wrapping_sub(end) < ROOM)
}

/// Has `thread` go on at `entry`, with a frame that says what to call and where to go back to.
pub fn detour(thread: &Stopped, entry: u64, function: u64) -> io::Result<()> {
    let (original, mask) = (thread.registers()?, thread.signal_mask()?);
    let on_signal = match original.will_restart() {
        true if original.may_restart_after_handler() => INTERRUPTS_WITHOUT_SA_RESTART,
        true => INTERRUPTS,
        false => NO_CALL,
    };
    let away = set_out(thread, &original, entry, [function, mask, on_signal], &[])?;
    // The registers come first, since the way back restores the mask whether or not it has been changed.
    thread.set_registers(&away)?;
    let faults = [libc::SIGTRAP, libc::SIGSEGV, libc::SIGBUS].map(signal_bit);
    Ok(thread.set_signal_mask(mask | !faults.iter().sum::<u64>())?)
}
