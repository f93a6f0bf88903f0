//! The agent's machine code: its entry, its system calls, its loads that may fault, and the `memcpy` family.
//!
//! The tracer knows the labels of the entry. From `gate` to `entered` the code can be restarted, and from `check` to
//! `taken` it can be skipped while nothing is deferred, so no signal handler ever returns to a use of the gs base.

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use crate::layout::{GUARDED_LOAD, HEADER, Header, OWNER_MASK, SLOT_MAGIC, Slot};

pub const SYS_RT_SIGACTION: u64 = 13;
pub const SYS_RT_SIGPROCMASK: u64 = 14;
pub const SYS_FUTEX: u64 = 202;
pub const SYS_CLOCK_GETTIME: u64 = 228;

/// What the entry leaves on the stack.
#[repr(C)]
pub struct Frame {
    /// By DWARF number.
    pub registers: [u64; 16],
    return_address: u64,
    pub hook: u32,
}

// A trampoline has stepped over the red zone, pushed its hook's index and called here.
global_asm!(
    ".globl rdtrace_enter",
    "rdtrace_enter:",
    "   push r15; push r14; push r13; push r12; push r11; push r10; push r9; push r8",
    "   lea r8, [rsp + 64 + 16 + 128]",
    "   push r8; push rbp; push rdi; push rsi; push rbx; push rcx; push rdx; push rax",
    // Saved with lahf and seto: pushfq and popfq cost 3 ns more per firing.
    "   lahf",
    "   seto al",
    "   mov ebx, eax",
    "rdtrace_gate:",
    "   test dword ptr [rip + __ehdr_start + {owner}], {owner_mask}",
    "   jz rdtrace_leave",
    "   cmp dword ptr gs:[{magic}], {magic_value}",
    "   jne rdtrace_stray",
    "   mov r12d, dword ptr gs:[{sequence}]",
    "   or r12d, 1",
    "   mov dword ptr gs:[{sequence}], r12d",
    "rdtrace_entered:",
    "   cmp dword ptr [rip + __ehdr_start + {unfenced}], 0",
    "   je 6f",
    "5: mov rsi, qword ptr gs:[{address}]",
    "   mov rdi, rsp",
    "   mov rbp, rsp",
    "   cmp qword ptr [rsi + {stack_top}], 0",
    "   jne 3f",
    "2: and rsp, -16",
    "   call {fire}",
    "   mov rsp, rbp",
    "   inc r12d",
    "   mov dword ptr gs:[{sequence}], r12d",
    "rdtrace_check:",
    "   cmp qword ptr gs:[{deferred}], 0",
    "   jne 4f",
    "rdtrace_leave:",
    "   mov eax, ebx",
    "   add al, 127",
    "   sahf",
    "   pop rax; pop rdx; pop rcx; pop rbx; pop rsi; pop rdi; pop rbp",
    "   mov r8, [rsp + 8]; mov r9, [rsp + 16]; mov r10, [rsp + 24]; mov r11, [rsp + 32]; mov r12, [rsp + 40]",
    "   lea rsp, [rsp + 72]",
    "   ret",
    "rdtrace_stray:",
    "   lock inc qword ptr [rip + __ehdr_start + {strays}]",
    "   jmp rdtrace_leave",
    "rdtrace_take:",
    "4: xor eax, eax",
    "   xchg qword ptr gs:[{deferred}], rax",
    "rdtrace_taken:",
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
    "rdtrace_end:",
    "3: mov rsp, qword ptr gs:[{stack_top}]",
    "   jmp 2b",
    // Orders the store of the sequence before the loads of what the tracer may change once it has seen the thread idle.
    "6: lock or dword ptr [rsp - 8], 0",
    "   jmp 5b",
    unfenced = const HEADER + offset_of!(Header, unfenced),
    owner = const HEADER + offset_of!(Header, owner),
    strays = const HEADER + offset_of!(Header, strays),
    owner_mask = const OWNER_MASK,
    magic = const offset_of!(Slot, magic),
    magic_value = const SLOT_MAGIC,
    sequence = const offset_of!(Slot, sequence),
    address = const offset_of!(Slot, address),
    stack_top = const offset_of!(Slot, stack_top),
    deferred = const offset_of!(Slot, deferred),
    sigprocmask = const SYS_RT_SIGPROCMASK,
    fire = sym crate::host::fire,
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

/// The address `OFFSET` bytes into the span.
#[inline(always)]
pub fn span<const OFFSET: usize>() -> *const u8 {
    let address;
    // SAFETY: computes an address and nothing else.
    unsafe {
        asm!("lea {}, [rip + __ehdr_start + {}]", out(reg) address, const OFFSET, options(pure, nomem, nostack, preserves_flags));
    }
    address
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

/// Loads a word of the target's. If that faults, the tracer makes it zero and sets the slot's `faulted`.
#[inline(always)]
pub fn guarded_load(address: u64) -> u64 {
    let word;
    // SAFETY: reads only, and the tracer recovers from a fault.
    unsafe {
        asm!(".byte {}", "mov rax, [{}]", const GUARDED_LOAD, in(reg) address, lateout("rax") word, options(nostack, preserves_flags));
    }
    word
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

/// The CPU's number, which Linux keeps in the limit of a segment for the vDSO's `getcpu`.
#[inline(always)]
pub fn cpu() -> u64 {
    let mut limit = 0u32;
    // SAFETY: `lsl` cannot fault.
    unsafe { asm!("lsl {:e}, {:e}", inout(reg) limit, in(reg) 0x7bu32, options(nomem, nostack)) };
    u64::from(limit & 0xfff)
}
