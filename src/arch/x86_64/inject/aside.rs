//! Sending a stopped thread *aside*, to set two timers in the agent's code and come back by itself.
//!
//! This happens at any instruction, many times a second. Go, Erlang and OCaml keep live data just below their stack pointers,
//! so the registers are saved in the thread's slot and the stack is not touched.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::rseq;
use crate::agent::layout::{Aside, Slot};
use crate::arch::registers::Registers;
use crate::os::ptrace::Stopped;

/// The registers that an [`Aside`] holds, in its order.
fn saved(registers: &mut Registers) -> [&mut u64; 8] {
    let Registers { rax, rcx, rdx, rsi, rdi, r10, r11, rip, .. } = registers;
    [rax, rcx, rdx, rsi, rdi, r10, r11, rip]
}

/// A timer, and the `struct itimerspec` that it is to be set to.
pub type Setting = (i32, [u64; 4]);

/// Changes `registers` so that the thread makes these `settings`. Its slot lies at `address`, and the agent's code for this
/// at `entry`.
pub fn set_timers(
    thread: &Stopped,
    registers: &mut Registers,
    (slot, address): (&Slot, u64),
    entry: u64,
    settings @ [(timer, _), (second_timer, _)]: [Setting; 2],
) {
    registers.rip = rseq::abort_address(thread, registers).unwrap_or(registers.rip);
    slot.aside.registers.iter().zip(saved(registers)).for_each(|(cell, register)| cell.store(*register, Relaxed));
    let words = settings.into_iter().flat_map(|(_, words)| words);
    slot.aside.settings.as_flattened().iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    slot.aside.second_timer.store(second_timer as u64, Relaxed);
    let (rax, rdx) =
        (libc::SYS_timer_settime as u64, address + (offset_of!(Slot, aside) + offset_of!(Aside, settings)) as u64);
    *registers =
        Registers { rip: entry, rax, rdi: timer as u64, rsi: 0, rdx, r10: 0, orig_rax: u64::MAX, ..*registers };
}

/// Takes a thread that has set its timers the rest of the way back.
pub fn come_back(registers: &mut Registers, slot: &Slot) {
    slot.deferred.store(0, Relaxed);
    saved(registers).into_iter().zip(&slot.aside.registers).for_each(|(register, cell)| *register = cell.load(Relaxed));
    registers.leave_syscall();
}
