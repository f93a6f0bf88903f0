//! The processor's sizes and register numbers. This file uses nothing else, so that the agent can be built with it.
//!
//! Registers go by their DWARF numbers: the general ones first, then the program counter, then the vector ones.

#![allow(dead_code, reason = "some of it is for the agent alone")]

/// The size of a page of memory.
pub const PAGE: u64 = 4096;
/// The size of an `endbr64`, which may come before the point at which a function's entry is hooked.
pub const LANDING_BYTES: u64 = 4;

/// How many general registers there are, not counting the program counter.
pub const GENERAL_REGISTERS: u8 = 16;
/// The number of the frame pointer.
pub const FP: usize = 6;
/// The number of the stack pointer.
pub const SP: usize = 7;
/// The number of the program counter.
pub const PC: usize = 16;
/// The number of the first vector register.
pub const FIRST_VECTOR: u8 = 17;
/// The number of the thread pointer, from which thread-local variables are found. DWARF gives it another.
pub const THREAD_POINTER: u8 = 33;
/// How many registers have numbers.
pub const REGISTERS: u8 = 34;

/// The general registers by number, with the program counter last.
pub type General = [u64; PC + 1];

/// A set of general registers, with one bit for each.
pub type RegisterSet = u32;
/// The set of all general registers.
pub const ALL_GENERAL: RegisterSet = (1 << GENERAL_REGISTERS) - 1;
/// The registers that the agent's entry saves in every firing: those that a call may change, and `rbp`.
pub const ALWAYS_SAVED: RegisterSet = 0b1111_0111_0111;

/// Returns the number of a general register unchanged, in a way that shows the compiler that it is in range.
#[inline(always)]
pub const fn general(number: u8) -> u8 {
    number % GENERAL_REGISTERS
}

/// The instruction prefix that marks those of the agent's loads which may fault. It has no other effect. Each such
/// instruction loads into `rax`.
pub const GUARDED_LOAD: u8 = 0x3e;
