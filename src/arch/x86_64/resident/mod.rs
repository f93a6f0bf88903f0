//! The parts of the agent that are particular to x86-64: its saved registers, its system calls and its loads that may
//! fault. All of this runs inside a target.

use core::arch::asm;

use super::abi::{GENERAL_REGISTERS, GUARDED_LOAD};
use super::calls::signals;

#[cfg(rdtrace_agent)]
mod builtins;
mod entry;

pub use entry::slot;
#[cfg(not(test))]
pub use entry::span;

pub const SYS_RT_SIGACTION: u64 = signals::RT_SIGACTION as u64;
pub const SYS_RT_SIGPROCMASK: u64 = signals::RT_SIGPROCMASK as u64;
pub const SYS_MREMAP: u64 = 25;
pub const SYS_RT_SIGTIMEDWAIT: u64 = signals::RT_SIGTIMEDWAIT as u64;
pub const SYS_MUNLOCK: u64 = 150;
pub const SYS_FUTEX: u64 = 202;
pub const SYS_TIMER_SETTIME: u64 = 223;
pub const SYS_CLOCK_GETTIME: u64 = 228;

/// The program's registers, as the entry saves them on the stack. The word below the frame holds the flags.
#[repr(C)]
pub struct Frame {
    /// Indexed by DWARF number. Unless the hook has the trait `WHOLE_FRAME`, only those in `ALWAYS_SAVED` are filled in.
    pub registers: [u64; GENERAL_REGISTERS as usize],
    return_address: u64,
    /// The index of the hook, which its trampoline has pushed.
    pub hook: u32,
}

/// Makes a system call with up to four arguments.
///
/// # Safety
/// The arguments must be valid for that call.
#[inline(always)]
pub unsafe fn syscall(number: u64, [a, b, c, d]: [u64; 4]) -> i64 {
    let result;
    // SAFETY: the caller has promised that the arguments are valid.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    result
}

/// Loads the word at `index` of an array of the target's. If that faults, the tracer makes it zero and sets the slot's
/// `faulted`.
#[inline(always)]
pub fn guarded_word(array: u64, index: usize) -> u64 {
    let word;
    // SAFETY: reads only, and the tracer recovers from a fault.
    unsafe {
        asm!(".byte {}", "mov rax, [{} + 8 * {}]", const GUARDED_LOAD, in(reg) array, in(reg) index, lateout("rax") word, options(nostack, preserves_flags));
    }
    word
}

#[inline(always)]
pub fn guarded_load(address: u64) -> u64 {
    guarded_word(address, 0)
}

/// Reads the time-stamp counter. A thread can forbid itself this instruction; the tracer then reads the counter for it.
#[inline(always)]
pub fn counter() -> u64 {
    // SAFETY: changes nothing, and the tracer recovers from a fault.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// Sets a flag of the processor's that no program uses and no system call changes, and gives what it was.
#[inline(always)]
pub fn swap_spare_flag(is_set: bool) -> bool {
    /// It once told whether a processor had `cpuid`.
    const ID: u64 = 1 << 21;
    let flags: u64;
    // SAFETY: no other flag changes.
    unsafe {
        asm!("pushfq; pop {}", out(reg) flags, options(preserves_flags));
        if (flags & ID != 0) != is_set {
            asm!("push {}; popfq", in(reg) flags ^ ID);
        }
    }
    flags & ID != 0
}

/// The low half of `xmm<index>`, which is still the program's, since the agent uses no vector register.
#[inline(never)]
pub fn vector_register(index: u8) -> u64 {
    macro_rules! read {
        ($($number:literal)*) => {
            match index {
                $($number => {
                    let value;
                    // SAFETY: reads a register.
                    unsafe { asm!(concat!("movq {}, xmm", $number), out(reg) value, options(nomem, nostack)) };
                    value
                })*
                _ => 0,
            }
        };
    }
    read!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
}

/// Computes `ilog2` of a word that is not zero. The compiler would use `bsr`, which takes AMD's processors four times as long as `lzcnt`.
#[inline(always)]
pub fn logarithm(word: u64) -> u32 {
    let count = |word: u64| {
        let count: u32;
        // SAFETY: computes a number and nothing else.
        unsafe { asm!("lzcnt {:r}, {}", lateout(reg) count, in(reg) word, options(pure, nomem, nostack)) };
        count
    };
    // A processor without `lzcnt` takes it for `bsr`, and this is right for both.
    count(word) ^ count(1)
}

/// The CPU's number, which Linux keeps in the limit of a segment for the vDSO's `getcpu`.
#[inline(always)]
pub fn cpu() -> u64 {
    let mut limit = 0u32;
    // SAFETY: `lsl` cannot fault.
    unsafe { asm!("lsl {:e}, {:e}", inout(reg) limit, in(reg) 0x7bu32, options(nomem, nostack)) };
    u64::from(limit & 0xfff)
}

/// The thread pointer.
///
/// # Safety
///
/// The kernel must allow it to be read, as `arch::agent::thread_pointer_is_readable` tells.
#[inline(always)]
pub unsafe fn thread_pointer() -> u64 {
    let value;
    // SAFETY: reads a register.
    unsafe { asm!("rdfsbase {}", out(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}
