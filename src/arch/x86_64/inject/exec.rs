//! Starting a program again once its thread is detached, since a traced exec ignores set-id bits.

use std::io;

use nix::errno::Errno;

use crate::arch::abi::PAGE;
use crate::arch::registers::{Registers, SYSCALL};
use crate::os::memory::{CodeMemory, Memory};
use crate::os::ptrace::{self, Cause, Report, Stopped};
use crate::procfs;

const ARCH_GET_GS: u64 = 0x1004;
/// How many bytes of text fit in a gs base, which must be an address.
const TEXT_IN_BASE: usize = 5;

/// The arguments of an `execve` that repeats the last, for a program that began with `count` arguments on its `stack`.
fn exec_arguments(path: u64, stack: u64, count: u64) -> [u64; 3] {
    [path, stack + 8, stack + 8 * (count + 2)]
}

/// Makes a thread that has just done an exec do it again, once it is detached.
pub fn repeat_exec(thread: &Stopped, text: &CodeMemory) -> io::Result<()> {
    let mut registers = thread.registers()?;
    let path = procfs::auxiliary(thread.tid(), libc::AT_EXECFN).ok_or(Errno::ENOENT)?;
    let count = Memory(thread.tid()).word(registers.rsp).ok_or(Errno::EFAULT)?;
    // syscall; then, should it fail: mov eax, SYS_exit_group; mov edi, 126; syscall.
    text.write(registers.rip, &[0x0f, 0x05, 0xb8, 231, 0, 0, 0, 0xbf, 126, 0, 0, 0, 0x0f, 0x05])?;
    [registers.rdi, registers.rsi, registers.rdx] = exec_arguments(path, registers.rsp, count);
    (registers.rax, registers.orig_rax) = (libc::SYS_execve as u64, u64::MAX);
    Ok(thread.set_registers(&registers)?)
}

/// Runs a thread through so many stops at system calls. No handler can run meanwhile, as it has none yet.
fn pass_stops(mut thread: Stopped, mut left: u32) -> io::Result<Stopped> {
    let (tid, mut signal) = (thread.tid(), 0);
    while left > 0 {
        thread.resume(std::mem::take(&mut signal), true);
        let Some(Report::Stopped(stopped, cause)) = ptrace::await_thread(tid) else { Err(Errno::ESRCH)? };
        match cause {
            Cause::Syscall => left -= 1,
            Cause::Signal(number) => signal = number,
            _ => {}
        }
        thread = stopped;
    }
    Ok(thread)
}

/// Does the same, from the stop at its exec, for a program that the user may run but not read. Its memory stays closed to
/// the helper, so the thread is made to find its own path, with the first `syscall` instruction that it comes to. Gives
/// the thread, and whether it is going to start again.
pub fn repeat_unreadable_exec(thread: Stopped) -> io::Result<(Stopped, bool)> {
    let start = thread.registers()?;
    let (stack, Ok(count), true) = (start.rsp, procfs::argument_count(thread.tid()), start.is_64_bit()) else {
        return Ok((thread, false));
    };
    // It leaves the exec, and enters its first call.
    let mut thread = pass_stops(thread, 2)?;
    let own = thread.registers()?;
    let at_call = Registers { rip: own.rip - SYSCALL.len() as u64, rax: own.orig_rax, orig_rax: u64::MAX, ..own };
    let calling = |number: i64, [rdi, rsi, rdx]: [u64; 3]| Registers { rax: number as u64, rdi, rsi, rdx, ..at_call };

    // This far down, the stack holds nothing but zeroes.
    let (link, path) = (own.rsp - 4 * PAGE, own.rsp - 3 * PAGE);
    let pieces = b"/proc/self/exe".chunks(TEXT_IN_BASE).zip((link..).step_by(TEXT_IN_BASE)).map(|(text, at)| {
        let gs_base = text.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        Registers { gs_base, ..calling(libc::SYS_arch_prctl, [ARCH_GET_GS, at, 0]) }
    });
    let finding =
        [calling(libc::SYS_readlink, [link, path, PAGE]), calling(libc::SYS_access, [path, libc::X_OK as u64, 0])];
    for (index, call) in pieces.chain(finding).enumerate() {
        // The thread has entered its own call already, so the first of these takes the place of that.
        let entered = Registers { orig_rax: call.rax, rip: own.rip, ..call };
        thread.set_registers(if index == 0 { &entered } else { &call })?;
        thread = pass_stops(thread, if index == 0 { 1 } else { 2 })?;
    }
    let is_found = thread.registers()?.syscall_result() == 0;
    thread.set_registers(&if is_found {
        calling(libc::SYS_execve, exec_arguments(path, stack, count))
    } else {
        at_call
    })?;
    Ok((thread, is_found))
}
