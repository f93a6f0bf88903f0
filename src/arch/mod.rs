//! All that rdtrace knows of a processor. A port adds a folder beside `x86_64` that exports the same names.
//!
//! Code outside this folder never names a register, an instruction or a register's number. It asks for `pc()`, `sp()`
//! or `syscall_result()`, and takes sizes and limits from [`abi`].

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
