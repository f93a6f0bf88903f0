//! The agent's machine code: its entry, its system calls, its loads that may fault, and the `memcpy` family.
//!
//! The tracer knows the labels of the entry. From `gate` to `entered` the code can be restarted, and from `check` to
//! `taken` it can be skipped while nothing is deferred, so no signal handler ever returns to a use of the gs base.

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use crate::layout::*;

pub const SYS_RT_SIGACTION: u64 = 13;
pub const SYS_RT_SIGPROCMASK: u64 = 14;
const SYS_EXIT: u64 = 60;
pub const SYS_FUTEX: u64 = 202;
pub const SYS_CLOCK_GETTIME: u64 = 228;
const SYS_MEMBARRIER: u64 = 324;
const MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED: u64 = 4;

/// What the entry leaves on the stack, above a word for the flags.
#[repr(C)]
pub struct Frame {
    /// By DWARF number. Without `WHOLE_FRAME`, only those of `ALWAYS_SAVED` mean anything.
    pub registers: [u64; 16],
    return_address: u64,
    pub hook: u32,
}

// A trampoline has stepped over the red zone, pushed its hook's index and called here.
global_asm!(
    // Rust code preserves these, so they are put in the frame only if they may be read there.
    ".macro complete_frame",
    "   mov [rbp + 32], rbx; mov [rbp + 104], r12; mov [rbp + 112], r13; mov [rbp + 120], r14; mov [rbp + 128], r15",
    "   lea r8, [rbp + 136 + 16 + 128]",
    "   mov [rbp + 64], r8",
    ".endm",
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
    "   jz rdtrace_leave",
    "   cmp dword ptr gs:[{magic}], {magic_value}",
    "   jne rdtrace_stray",
    "   or dword ptr gs:[{sequence}], 1",
    "rdtrace_entered:",
    "   lea rdi, [rbp + 8]",
    "   mov rsi, qword ptr gs:[{address}]",
    "   imul eax, [rbp + 8 + {hook}], {head_size}",
    "   lea rdx, [rip + __ehdr_start + {hooks}]",
    "   add rdx, rax",
    "   mov eax, [rip + __ehdr_start + {divert}]",
    "   and eax, [rdx + {traits}]",
    "   and rsp, -16",
    "   cmp eax, {one_site}",
    "   jne 5f",
    "2: call {fire}",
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
    // The tracer has a thread call `clone` here, and go on at r9. The new one spares it the wait for the kernel.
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
    "   cmp eax, {one_site} | {whole_frame}",
    "   je 2b",
    "   call {fire_with_care}",
    "   jmp 3b",
    owner = const HEADER + offset_of!(Header, owner),
    divert = const HEADER + offset_of!(Header, divert),
    strays = const HEADER + offset_of!(Header, strays),
    owner_mask = const OWNER_MASK,
    hooks = const HOOKS,
    hook = const offset_of!(Frame, hook),
    head_size = const size_of::<HookHead>(),
    traits = const offset_of!(HookHead, traits),
    one_site = const ONE_SITE,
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
    fire = sym crate::host::fire,
    fire_with_care = sym crate::host::fire_with_care,
);

// Byte loops, as the direction flag is the target's. The VM keeps them off its hot paths.
global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp",
    ".hidden memcpy, memmove, memset, memcmp, bcmp",
    "memmove:",
    "   mov rax, rdi",
    "   sub rax, rsi",
    "   cmp rax, rdx",
    "   jae memcpy",
    "2: mov cl, [rsi + rdx - 1]",
    "   mov [rdi + rdx - 1], cl",
    "   dec rdx",
    "   jnz 2b",
    "memcpy:",
    "   xor eax, eax",
    "   jmp 3f",
    "2: mov cl, [rsi + rax]",
    "   mov [rdi + rax], cl",
    "   inc rax",
    "3: cmp rax, rdx",
    "   jb 2b",
    "   mov rax, rdi",
    "   ret",
    "2: mov [rdi + rdx], sil",
    "memset:",
    "   sub rdx, 1",
    "   jae 2b",
    "   mov rax, rdi",
    "   ret",
    "memcmp:",
    "bcmp:",
    "   xor eax, eax",
    "2: sub rdx, 1",
    "   jb 3f",
    "   movzx eax, byte ptr [rdi]",
    "   movzx ecx, byte ptr [rsi]",
    "   inc rdi",
    "   inc rsi",
    "   sub eax, ecx",
    "   jz 2b",
    "3: ret",
);

/// The address `offset` bytes into the span.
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

/// # Safety
/// As for the system call.
#[inline(always)]
pub unsafe fn syscall(number: u64, [a, b, c, d]: [u64; 4]) -> i64 {
    let result;
    // SAFETY: the caller's.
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

/// The time-stamp counter. In a thread that has forbidden itself this, the tracer reads it instead.
#[inline(always)]
pub fn counter() -> u64 {
    // SAFETY: changes nothing, and the tracer recovers from a fault.
    unsafe { core::arch::x86_64::_rdtsc() }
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

/// `ilog2` of a word that is not zero. `bsr` takes AMD's processors four times as long as `lzcnt`.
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
