//! What finding probes needs to know of x86-64: operands, system calls, and the shape of compiled functions.

mod abi0;
mod callers;
mod calls;
mod convention;
mod decoding;
mod fixed;
mod frames;
mod go;
mod indirect;
mod jumps;
mod loops;
mod operand;
mod passing;
mod paths;
mod prologue;
mod resolver;
mod syscalls;
mod thread_local;

pub use callers::Call;
pub use calls::{after_endbr, cold_owner, is_within, passing};
pub use convention::{Convention, before_call};
pub use decoding::{Code, Function, build_decoder, direct_target, ends_flow};
pub use fixed::Fixed;
pub use go::ThreadOffset;
pub use jumps::Callee;
pub use operand::parse_operands;
pub use passing::{Class, Leaf, Passed};
pub use paths::Fate;
pub use prologue::{ALIGNED_STACK, Prologue};
pub use syscalls::SyscallSite;
pub use thread_local::thread_block_offset;

/// The number and name of each system call.
pub fn syscalls() -> impl Iterator<Item = (u32, &'static str)> {
    let rows = include_str!("syscalls.txt").lines().filter_map(|line| line.split_once(' '));
    rows.filter_map(|(number, name)| Some((number.parse().ok()?, name)))
}
