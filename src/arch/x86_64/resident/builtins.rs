//! The `memcpy` family, which compiled Rust code may call and which the agent cannot take from a C library.
//!
//! These are byte loops, because string instructions depend on the direction flag, which still has the program's value.
//! The VM does not call them on its fast paths.

use core::arch::global_asm;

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
