//! What the agent and the tracer must both know of system calls. Like `abi`, this file uses nothing else.

#![allow(dead_code, reason = "some of it is for the agent alone")]

pub mod signals;
#[cfg(not(rdtrace_agent))]
pub mod types;

use super::abi::GENERAL_REGISTERS;

type Saved = [u64; GENERAL_REGISTERS as usize];

/// The register that holds a call's number, and then its result.
pub const NUMBER: usize = 0;
/// The registers that hold its arguments.
pub const ARGUMENTS: [u8; 6] = [5, 4, 1, 10, 8, 9];
/// The register in which the processor leaves the address after the `syscall` instruction.
const RETURN_ADDRESS: usize = 2;

pub const CLONE: u32 = 56;
pub const PTRACE: u32 = 101;
pub const MLOCKALL: u32 = 151;
pub const PRCTL: u32 = 157;
pub const ARCH_PRCTL: u32 = 158;
pub const SETRLIMIT: u32 = 160;
pub const PRLIMIT64: u32 = 302;
pub const SECCOMP: u32 = 317;
pub const CLONE3: u32 = 435;
/// The calls with which a program can change what the jump engine relies on.
pub const GUARDED: [u32; 9] = [CLONE, PTRACE, MLOCKALL, PRCTL, ARCH_PRCTL, SETRLIMIT, PRLIMIT64, SECCOMP, CLONE3];

pub const CLONE_UNTRACED: u64 = 0x0080_0000;

/// What a program is about to do that the tracer must see first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleChange {
    /// Install a seccomp filter.
    Filter,
    /// Take the register that points to its slot.
    SlotRegister,
    ShadowStack,
    /// Make a child that no tracer is told of. Its flags lie at this address, or else in the first argument.
    UntracedChild(Option<u64>),
    /// Trace the thread with this id, or with 0 be traced by its parent.
    Trace(i32),
    /// Lock all the memory that it has mapped.
    LockMemory,
    /// Limit its address space to this many bytes.
    LimitAddresses(u64),
}

/// The change that the call with these registers would make. `load` reads a word of the program's memory.
#[inline(always)]
pub fn rule_change(registers: &Saved, mut load: impl FnMut(u64) -> Option<u64>) -> Option<RuleChange> {
    const PR_SET_SECCOMP: u32 = 22;
    const ARCH_SET_GS: u32 = 0x1001;
    const ARCH_SHSTK_ENABLE: u32 = 0x5001;
    const MCL_CURRENT: u64 = 1;
    const RLIMIT_AS: u32 = 9;
    const PTRACE_TRACEME: u32 = 0;
    const PTRACE_ATTACH: u32 = 16;
    const PTRACE_SEIZE: u32 = 0x4206;
    let (first, second) = (registers[ARGUMENTS[0] as usize], registers[ARGUMENTS[1] as usize]);
    Some(match (registers[NUMBER] as u32, first as u32) {
        (PRCTL, PR_SET_SECCOMP) | (SECCOMP, 0 | 1) => RuleChange::Filter,
        (ARCH_PRCTL, ARCH_SET_GS) => RuleChange::SlotRegister,
        (ARCH_PRCTL, ARCH_SHSTK_ENABLE) => RuleChange::ShadowStack,
        (CLONE, _) if first & CLONE_UNTRACED != 0 => RuleChange::UntracedChild(None),
        (CLONE3, _) if load(first)? & CLONE_UNTRACED != 0 => RuleChange::UntracedChild(Some(first)),
        (PTRACE, PTRACE_TRACEME) => RuleChange::Trace(0),
        (PTRACE, PTRACE_ATTACH | PTRACE_SEIZE) => RuleChange::Trace(second as i32),
        (MLOCKALL, _) if first & MCL_CURRENT != 0 => RuleChange::LockMemory,
        (SETRLIMIT, RLIMIT_AS) => RuleChange::LimitAddresses(load(second)?),
        (PRLIMIT64, 0) if second as u32 == RLIMIT_AS && registers[ARGUMENTS[2] as usize] != 0 => {
            RuleChange::LimitAddresses(load(registers[ARGUMENTS[2] as usize])?)
        }
        _ => return None,
    })
}

/// Whether a thread at `pc` has come straight from the system call before it, and not by a branch.
#[inline(always)]
pub fn has_just_returned(registers: &Saved, pc: u64) -> bool {
    registers[RETURN_ADDRESS] == pc
}

pub const PR_GET_NAME: u64 = 16;

const CLOSE: u32 = 3;
const IOCTL: u32 = 16;
const DUP2: u32 = 33;
const CONNECT: u32 = 42;
const BIND: u32 = 49;
const FCNTL: u32 = 72;
const UNSHARE: u32 = 272;
const DUP3: u32 = 292;
const IO_URING_SETUP: u32 = 425;
const IO_URING_ENTER: u32 = 426;
const CLOSE_RANGE: u32 = 436;
/// The calls that can change what is known of a descriptor that is open.
pub const DESCRIPTOR_CALLS: [u32; 11] =
    [CLOSE, IOCTL, DUP2, CONNECT, BIND, FCNTL, UNSHARE, DUP3, IO_URING_SETUP, IO_URING_ENTER, CLOSE_RANGE];

/// What a call may do to the descriptors of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DescriptorChange {
    One(u32),
    Any,
    /// From now on, no hook sees every change: its threads may not have the same ones, or a ring may close one at any time.
    Unseen,
}

/// The change that the call with these registers may make.
#[inline(always)]
pub fn descriptor_change(registers: &Saved) -> Option<DescriptorChange> {
    const F_SETFD: u32 = 2;
    const F_SETFL: u32 = 4;
    const FIONBIO: u32 = 0x5421;
    const FIONCLEX: u32 = 0x5450;
    const FIOASYNC: u32 = 0x5452;
    const CLONE_FILES: u32 = 0x400;
    const CLOSE_RANGE_UNSHARE: u32 = 2;
    let argument = |index: usize| registers[ARGUMENTS[index] as usize] as u32;
    let (first, second) = (argument(0), argument(1));
    Some(match (registers[NUMBER] as u32, second) {
        (CLOSE | CONNECT | BIND, _) | (FCNTL, F_SETFD | F_SETFL) | (IOCTL, FIONBIO | FIONCLEX..=FIOASYNC) => {
            DescriptorChange::One(first)
        }
        (DUP2 | DUP3, _) => DescriptorChange::One(second),
        (IO_URING_SETUP | IO_URING_ENTER, _) => DescriptorChange::Unseen,
        (CLOSE_RANGE, _) if argument(2) & CLOSE_RANGE_UNSHARE == 0 => DescriptorChange::Any,
        (CLOSE_RANGE, _) => DescriptorChange::Unseen,
        (UNSHARE, _) if first & CLONE_FILES != 0 => DescriptorChange::Unseen,
        _ => return None,
    })
}
