//! Registers, in ptrace's form and in the VM's, and what they mean at a system call.

pub use pete::Registers;

pub use super::abi::{General, PC};
use crate::os::memory::Memory;

/// The DWARF numbers of a system call's arguments.
pub const SYSCALL_ARGUMENTS: [u8; 6] = [5, 4, 1, 10, 8, 9];
/// Those of a function's first arguments.
pub const CALL_ARGUMENTS: [usize; 4] = [5, 4, 1, 2];
/// The one-byte `int3`; the trap leaves the instruction pointer after it.
pub const BREAKPOINT: [u8; 1] = [0xcc];
/// Memory below the stack pointer that leaf functions use.
pub const RED_ZONE: u64 = 128;
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Results with which the kernel asks for a system call to be run again. They never reach the program.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_FROM_BLOCK: i64 = -516;
const RESTARTS: [i64; 4] = [-512, -513, RESTART_UNLESS_HANDLED, RESTART_FROM_BLOCK];

pub fn general(r: &Registers) -> General {
    [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
        r.rip,
    ]
}

/// The low half of `xmm<index>`.
pub fn vector(registers: &libc::user_fpregs_struct, index: usize) -> u64 {
    u64::from(registers.xmm_space[index * 4]) | u64::from(registers.xmm_space[index * 4 + 1]) << 32
}

pub fn is_64_bit(registers: &Registers) -> bool {
    registers.cs == USER_CODE_SEGMENT
}

pub const USER_CODE_SEGMENT: u64 = 0x33;

/// The system call that the thread is in or is just leaving.
pub fn syscall(registers: &Registers) -> Option<i64> {
    Some(registers.orig_rax as i64).filter(|&number| number >= 0)
}

pub fn syscall_argument(registers: &mut Registers, index: usize) -> &mut u64 {
    let Registers { rdi, rsi, rdx, r10, r8, r9, .. } = registers;
    [rdi, rsi, rdx, r10, r8, r9].into_iter().nth(index).expect("a system call has six arguments")
}

/// Whether the kernel will run the thread's system call again, unless a signal handler comes first.
pub fn will_restart(registers: &Registers) -> bool {
    syscall(registers).is_some() && RESTARTS.contains(&(registers.rax as i64))
}

/// The registers with which the thread next runs its own code, if no signal comes.
pub fn on_return(mut registers: Registers) -> Registers {
    if will_restart(&registers) {
        let from_block = registers.rax as i64 == RESTART_FROM_BLOCK;
        registers.rax = if from_block { libc::SYS_restart_syscall as u64 } else { registers.orig_rax };
        registers.rip -= SYSCALL.len() as u64;
        registers.orig_rax = u64::MAX;
    }
    registers
}

/// The `CLONE_*` flags of the thread's system call, if that is one which makes a child.
pub fn clone_flags(registers: &Registers, memory: Memory) -> Option<i32> {
    match syscall(registers)? {
        libc::SYS_fork => Some(0),
        libc::SYS_vfork => Some(libc::CLONE_VM | libc::CLONE_VFORK),
        libc::SYS_clone => Some(registers.rdi as i32),
        libc::SYS_clone3 => memory.word(registers.rdi).map(|flags| flags as i32),
        _ => None,
    }
}

/// Where a thread inside a restartable sequence must go before it runs anywhere else; the kernel would send it there.
pub fn rseq_abort(rseq: u64, pc: u64, memory: Memory) -> Option<u64> {
    let [_, start, length, abort] = memory.words(memory.word(rseq + 8)?, 4)[..] else { return None };
    (pc.wrapping_sub(start) < length).then_some(abort)
}

/// Does an `rdtsc` or `rdtscp` for a thread that has forbidden itself those. Returns whether it stood at one.
pub fn read_counter(registers: &mut Registers, memory: Memory) -> bool {
    match memory.bytes(registers.rip) {
        Some([0x0f, 0x31, _]) => registers.rip += 2,
        Some([0x0f, 0x01, 0xf9]) => (registers.rip, registers.rcx) = (registers.rip + 3, 0),
        _ => return false,
    }
    // SAFETY: reads a counter.
    let counter = unsafe { std::arch::x86_64::_rdtsc() };
    (registers.rdx, registers.rax) = (counter >> 32, counter & u64::from(u32::MAX));
    true
}

/// Whether the thread is one of the kernel's `io_uring` workers, which never run in user space.
pub fn is_kernel_worker(registers: &Registers) -> bool {
    registers.rip == 0 && registers.rsp == 0
}

pub fn zeroed() -> Registers {
    // SAFETY: the structure is made of integers.
    unsafe { std::mem::zeroed() }
}
