//! The agent's entry, which saves the program's registers, finds the thread's slot and runs the hook.
//!
//! A signal handler must never return to code that is about to use the gs base, since the tracer may have taken the
//! slot away in the meantime. So the tracer knows the labels here (see `arch::agent`). It moves a thread that is between
//! `gate` and `entered` back to `gate`. It moves one that is between `check` and `taken` on to `leave`, provided that no
//! signal has been deferred. It takes one that is between `back` and `beyond` the rest of its way.

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use super::{Frame, SYS_RT_SIGPROCMASK, SYS_TIMER_SETTIME};
use crate::agent::layout::*;
use crate::vm::threaded::{self, Handler};

const SYS_EXIT: u64 = 60;
const SYS_MEMBARRIER: u64 = 324;
const MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED: u64 = 4;

const _: () = assert!(size_of::<HookHead>().is_power_of_two());
const _: () = assert!(offset_of!(HookHead, list) == offset_of!(HookHead, traits) + 4);

#[unsafe(export_name = "rdtrace_handlers")]
static HANDLERS: [Handler<Frame>; threaded::HANDLER_COUNT] = threaded::first_handlers();

// A trampoline has stepped over the red zone, pushed its hook's index and called here.
global_asm!(
    // Rust code preserves these, so they are put in the frame only if they may be read there.
    ".macro complete_frame",
    "   mov [rbp + 32], rbx; mov [rbp + 104], r12; mov [rbp + 112], r13; mov [rbp + 120], r14; mov [rbp + 128], r15",
    "   lea r8, [rbp + 136 + 16 + 128]",
    "   mov [rbp + 64], r8",
    ".endm",
    ".hidden rdtrace_handlers",
    ".p2align 6",
    ".globl rdtrace_enter",
    "rdtrace_enter:",
    "   lea rsp, [rsp - 136]",
    "   mov [rsp + 8], rax; mov [rsp + 16], rdx; mov [rsp + 24], rcx; mov [rsp + 40], rsi; mov [rsp + 48], rdi",
    "   mov [rsp + 56], rbp; mov [rsp + 72], r8; mov [rsp + 80], r9; mov [rsp + 88], r10; mov [rsp + 96], r11",
    // Saved with lahf and seto: pushfq and popfq cost 3 ns more per firing.
    "   lahf",
    "   seto al",
    "   mov [rsp], eax",
    "   mov rbp, rsp",
    "rdtrace_gate:",
    "   test dword ptr [rip + __ehdr_start + {owner}], {owner_mask}",
    "   jz 8f",
    "   cmp dword ptr gs:[{magic}], {magic_value}",
    "   jne rdtrace_stray",
    "   or dword ptr gs:[{sequence}], 1",
    "rdtrace_entered:",
    "   lea rdi, [rbp + 8]",
    "   mov rsi, qword ptr gs:[{address}]",
    "   mov edx, [rbp + 8 + {hook}]",
    "   shl edx, {head_shift}",
    "   add rdx, [rip + __ehdr_start + {hooks}]",
    "   mov eax, [rip + __ehdr_start + {divert}]",
    // One load gives both the traits and the handler.
    "   mov r9, [rdx + {traits}]",
    "   and eax, r9d",
    "   and rsp, -16",
    "   cmp eax, [rsi + {readiness}]",
    "   jne 5f",
    // This is `host::fire`, written out to spare every firing a jump.
    "2: mov rcx, [rdx + {site}]",
    "   mov rdx, [rdx + {first}]",
    "   add rsi, {state}",
    "   mov qword ptr [rsi + {time}], 0",
    "   sar r9, 32",
    "   lea r8, [rip + {handlers}]",
    "   add r8, r9",
    "   call r8",
    "3: mov rsp, rbp",
    "   inc dword ptr gs:[{sequence}]",
    "rdtrace_check:",
    "   cmp qword ptr gs:[{deferred}], 0",
    "   jne 4f",
    "rdtrace_leave:",
    "   mov eax, [rsp]",
    "   add al, 127",
    "   sahf",
    "   mov rax, [rsp + 8]; mov rdx, [rsp + 16]; mov rcx, [rsp + 24]; mov rsi, [rsp + 40]; mov rdi, [rsp + 48]",
    "   mov rbp, [rsp + 56]; mov r8, [rsp + 72]; mov r9, [rsp + 80]; mov r10, [rsp + 88]; mov r11, [rsp + 96]",
    "   lea rsp, [rsp + 136]",
    "   ret",
    "rdtrace_stray:",
    "   lock inc qword ptr [rip + __ehdr_start + {strays}]",
    "   jmp rdtrace_leave",
    "8: cmp qword ptr [rip + __ehdr_start + {pulse_signal}], 0",
    "   je rdtrace_leave",
    "   and rsp, -16",
    "   call {abandon}",
    "   mov rsp, rbp",
    "   jmp rdtrace_leave",
    "rdtrace_take:",
    "4: xor eax, eax",
    "   xchg qword ptr gs:[{deferred}], rax",
    "rdtrace_taken:",
    // The tracer may take a sample at the system call.
    "   complete_frame",
    "   push rax",
    "   mov eax, {sigprocmask}",
    "   mov edi, 1", // SIG_UNBLOCK
    "   mov rsi, rsp",
    "   xor edx, edx",
    "   mov r10d, 8",
    "   syscall",
    "rdtrace_unblocked:",
    "   pop rax",
    "   jmp rdtrace_leave",
    // The tracer makes a thread call `clone` here and then go on at r9. The new thread registers the process with
    // `membarrier`, which is slow, so that no thread of the program has to wait for it.
    "rdtrace_enlist:",
    "   syscall",
    "   test rax, rax",
    "   jz 6f",
    "   jmp r9",
    "6: mov eax, {membarrier}",
    "   mov edi, {register}",
    "   xor esi, esi",
    "   syscall",
    "   test rax, rax",
    "   jnz 7f",
    "   lock and dword ptr [rip + __ehdr_start + {divert}], ~{fenced}",
    "7: mov eax, {exit}",
    "   xor edi, edi",
    "   syscall",
    "rdtrace_end:",
    "5: complete_frame",
    "   mov r8, [rsi + {stack_top}]",
    "   test r8, r8",
    "   cmovnz rsp, r8",
    "   xor eax, {whole_frame}",
    "   cmp eax, [rsi + {readiness}]",
    "   je 2b",
    "   call {fire_with_care}",
    "   jmp 3b",
    // The tracer sends a thread here from any instruction (see `inject::aside`), so nothing may touch the flags or the stack.
    // As far as `back` this counts as a firing, and signals are deferred.
    "rdtrace_aside:",
    "   syscall",
    "   mov eax, {timer_settime}",
    "   mov rdi, qword ptr gs:[{second_timer}]",
    "   lea rdx, [rdx + {setting_size}]",
    "   syscall",
    "   mov eax, {sigprocmask}",
    "   mov edi, 1", // SIG_UNBLOCK
    "   mov rsi, qword ptr gs:[{address}]",
    "   lea rsi, [rsi + {deferred}]",
    "   mov edx, 0",
    "   mov r10d, 8",
    "   syscall",
    "rdtrace_back:",
    "   mov qword ptr gs:[{deferred}], 0",
    "   mov rax, gs:[{aside}]; mov rcx, gs:[{aside} + 8]; mov rdx, gs:[{aside} + 16]; mov rsi, gs:[{aside} + 24]",
    "   mov rdi, gs:[{aside} + 32]; mov r10, gs:[{aside} + 40]; mov r11, gs:[{aside} + 48]",
    "   jmp qword ptr gs:[{aside} + 56]",
    "rdtrace_beyond:",
    owner = const HEADER + offset_of!(Header, owner),
    divert = const HEADER + offset_of!(Header, divert),
    strays = const HEADER + offset_of!(Header, strays),
    pulse_signal = const HEADER + offset_of!(Header, pulse_signal),
    abandon = sym crate::agent::pulsing::abandon,
    owner_mask = const OWNER_MASK,
    hooks = const CONSTANTS + offset_of!(Constants, hooks),
    hook = const offset_of!(Frame, hook),
    head_shift = const size_of::<HookHead>().ilog2(),
    site = const offset_of!(HookHead, site),
    first = const offset_of!(HookHead, first),
    state = const offset_of!(Slot, state),
    time = const threaded::TIME_OFFSET,
    handlers = sym HANDLERS,
    traits = const offset_of!(HookHead, traits),
    readiness = const offset_of!(Slot, readiness),
    whole_frame = const WHOLE_FRAME,
    magic = const offset_of!(Slot, magic),
    magic_value = const SLOT_MAGIC,
    sequence = const offset_of!(Slot, sequence),
    address = const offset_of!(Slot, address),
    stack_top = const offset_of!(Slot, stack_top),
    deferred = const offset_of!(Slot, deferred),
    sigprocmask = const SYS_RT_SIGPROCMASK,
    membarrier = const SYS_MEMBARRIER,
    register = const MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED,
    fenced = const FENCED,
    exit = const SYS_EXIT,
    aside = const offset_of!(Slot, aside) + offset_of!(Aside, registers),
    timer_settime = const SYS_TIMER_SETTIME,
    second_timer = const offset_of!(Slot, aside) + offset_of!(Aside, second_timer),
    setting_size = const size_of::<[u64; 4]>(),
    fire_with_care = sym crate::agent::host::fire_with_care,
);

/// The address `offset` bytes into the span.
#[cfg(not(test))]
#[inline(always)]
pub fn span(offset: usize) -> *const u8 {
    let base: *const u8;
    // SAFETY: computes an address and nothing else.
    unsafe { asm!("lea {}, [rip + __ehdr_start]", out(reg) base, options(pure, nomem, nostack, preserves_flags)) };
    base.wrapping_add(offset)
}

/// The slot of the running thread.
#[inline(always)]
pub fn slot() -> &'static Slot {
    let address: *const Slot;
    // SAFETY: the entry has checked that the gs base names a slot, which stays mapped through the firing.
    unsafe {
        asm!("mov {}, gs:[{}]", out(reg) address, const offset_of!(Slot, address), options(pure, nomem, nostack, preserves_flags));
        &*address
    }
}
