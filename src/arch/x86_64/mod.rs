//! x86-64 Linux.

#![deny(unsafe_code)]

pub mod abi;
pub mod agent;
mod bpf;
pub mod calls;
pub mod code;
pub mod cpu_timer;
pub mod detour_frame;
pub mod elf;
pub mod hotspot;
#[allow(unsafe_code)]
pub mod inject;
pub mod patch;
#[allow(unsafe_code)]
pub mod registers;
#[cfg(test)]
#[allow(unsafe_code)]
pub mod resident;
pub mod sdt;
pub mod seccomp;
pub mod shadow_stack;
pub mod signal_frames;
pub mod unwind;
pub mod waits;
