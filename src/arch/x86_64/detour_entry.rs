//! The target's half of a detour: it saves what a call may change, makes the call, and goes back.
//!
//! This file is compiled only into the libraries that rdtrace puts into runtimes.

use core::arch::{asm, global_asm};

use super::detour_frame::*;

/// The x87, SSE, AVX and AVX-512 registers, and more than the bytes that `xsave` needs for them.
const COMPONENTS: u32 = 0xe7;
const SAVE_AREA: usize = 3072;

global_asm!(
    ".text",
    ".globl rdtrace_detour",
    ".type rdtrace_detour, @function",
    "rdtrace_detour:",
    "   push rbp",
    "   mov rbp, rsp",
    "   push rbx",
    "   cld",
    "   sub rsp, {area}",
    "   and rsp, -64",
    "   lea rdi, [rsp + 512]",
    "   mov ecx, 8",
    "   xor eax, eax",
    "   rep stosq",
    "   mov eax, 1",
    "   cpuid",
    "   mov ebx, ecx",
    "   fxsave64 [rsp]",
    "   bt ebx, {osxsave}",
    "   jnc 2f",
    "   mov eax, {components}",
    "   xor edx, edx",
    "   xsave64 [rsp]",
    "2: call [rbp + 8]",
    "   lea rdi, [rbp + 8]",
    "   call {finish}",
    "   fxrstor64 [rsp]",
    "   bt ebx, {osxsave}",
    "   jnc 3f",
    "   mov eax, {components}",
    "   xor edx, edx",
    "   xrstor64 [rsp]",
    "3: mov rbx, [rbp - 8]",
    "   leave",
    "   mov eax, {sigprocmask}",
    "   mov edi, {set_mask}",
    "   lea rsi, [rsp + 8]",
    "   xor edx, edx",
    "   mov r10d, 8",
    "   syscall",
    "   inc qword ptr [rsp + {mark}]",
    "   add rsp, 24",
    "   pop rax; pop rcx; pop rdx; pop rsi; pop rdi; pop r8; pop r9; pop r10; pop r11",
    "   popfq",
    "   ret {above}",
    ".size rdtrace_detour, . - rdtrace_detour",
    area = const SAVE_AREA,
    osxsave = const 27,
    components = const COMPONENTS,
    finish = sym finish,
    sigprocmask = const 14,
    set_mask = const 2,
    mark = const core::mem::offset_of!(DetourFrame, mark),
    above = const 8 + RED_ZONE,
);

/// # Safety
/// The arguments must be valid for the call.
unsafe fn syscall(number: u64, [a, b, c, d]: [u64; 4]) {
    // SAFETY: the caller has promised that.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => _, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
}

/// Whether a handler that is about to run would have ended the system call that the thread was in.
fn is_interrupted(frame: &DetourFrame) -> bool {
    const SIGACTION: u64 = 13;
    const SIGPENDING: u64 = 127;
    const SIG_IGN: u64 = 1;
    const SA_RESTART: u64 = 0x1000_0000;
    let mut pending = 0u64;
    // SAFETY: it writes one word.
    unsafe { syscall(SIGPENDING, [&raw mut pending as u64, 8, 0, 0]) };
    (0..64).filter(|bit| (pending & !frame.mask) >> bit & 1 != 0).any(|bit| {
        let mut action = [0u64; 4];
        // SAFETY: the kernel's `sigaction` is four words.
        unsafe { syscall(SIGACTION, [bit + 1, 0, &raw mut action as u64, 8]) };
        action[0] > SIG_IGN && (frame.on_signal == INTERRUPTS || action[1] & SA_RESTART == 0)
    })
}

/// A signal that came during the detour must end the thread's wait, as it would have. Otherwise a program that only
/// notes the signal in its handler, as CPython does, would wait on.
extern "C" fn finish(frame: &mut DetourFrame) {
    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    const EINTR: u64 = 4;
    // SAFETY: the thread is about to run the instruction there.
    if frame.on_signal != NO_CALL && is_interrupted(frame) && unsafe { *(frame.pc as *const [u8; 2]) } == SYSCALL {
        (frame.rax, frame.pc) = (EINTR.wrapping_neg(), frame.pc + 2);
    }
}

/// Gives way to other threads until `is_done`, or for about `nanoseconds`. It must not sleep with a timeout, which could
/// take the place of the one that the kernel keeps for the interrupted call.
pub fn yield_until(is_done: impl Fn() -> bool, nanoseconds: u64) {
    const SCHED_YIELD: u64 = 24;
    const CLOCK_GETTIME: u64 = 228;
    const MONOTONIC: u64 = 1;
    let now = || {
        let mut time = [0u64; 2];
        // SAFETY: it writes a `timespec`.
        unsafe { syscall(CLOCK_GETTIME, [MONOTONIC, &raw mut time as u64, 0, 0]) };
        time[0] * 1_000_000_000 + time[1]
    };
    let start = now();
    while !is_done() && now() - start < nanoseconds {
        // SAFETY: it has no arguments.
        unsafe { syscall(SCHED_YIELD, [0; 4]) };
    }
}
