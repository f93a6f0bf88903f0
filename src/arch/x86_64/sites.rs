//! The sites of a library that rdtrace puts into a runtime: a table of empty functions, each long enough to become a jump.

use crate::protocol::SITE_COUNT;

core::arch::global_asm!(
    ".text",
    ".p2align 6",
    ".globl rdtrace_sites",
    ".hidden rdtrace_sites",
    ".type rdtrace_sites, @function",
    "rdtrace_sites:",
    ".cfi_startproc",
    ".rept {count}",
    // A `nop` of five bytes, a `ret` and padding.
    ".byte 0x0f, 0x1f, 0x44, 0x00, 0x00, 0xc3, 0xcc, 0xcc",
    ".endr",
    ".cfi_endproc",
    ".size rdtrace_sites, . - rdtrace_sites",
    count = const SITE_COUNT,
);

unsafe extern "C" {
    safe static rdtrace_sites: [u64; SITE_COUNT];
}

/// Calls a site with one word, or with twelve.
#[inline(always)]
pub fn call<const COUNT: usize>(site: u16, words: [u64; COUNT]) {
    // SAFETY: a site ignores its arguments.
    let site: extern "C" fn(u64, ...) = unsafe { core::mem::transmute(&rdtrace_sites[usize::from(site) % SITE_COUNT]) };
    match words[..] {
        [a, b, c, d, e, f, g, h, i, j, k, l] => site(a, b, c, d, e, f, g, h, i, j, k, l),
        [first, ..] => site(first),
        [] => site(0),
    }
}
