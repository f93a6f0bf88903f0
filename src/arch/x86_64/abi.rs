//! The processor's sizes and register numbers. This file uses nothing else, so that the agent can be built with it.
//!
//! Registers go by their DWARF numbers: the general ones first, then the program counter, then the vector ones.

/// The size of a page of memory.
pub const PAGE: u64 = 4096;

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
/// How many registers have numbers.
pub const REGISTERS: u8 = 33;

/// The general registers by number, with the program counter last.
pub type General = [u64; PC + 1];
