//! Running system calls in a stopped thread, safely even if the helper is killed halfway.
//!
//! The calls run in a stub that, left to itself, closes the descriptor they made, restores the signal mask and the
//! registers from a frame on the thread's stack, and goes back. The thread is moved along by system-call stops, which
//! unlike a single step leave no signal behind. The stub borrows the unused end of a code page. What the frame covers
//! is put back too, since Erlang and OCaml keep live data just below their stack pointers.

pub mod aside;
mod detour;
mod exec;
mod mask;
mod room;
mod rseq;

use std::arch::global_asm;
use std::io;

use nix::errno::Errno;
use object::pod;

pub use self::detour::{can_detour, detour, is_waiting};
pub use self::exec::{repeat_exec, repeat_unreadable_exec};
pub use self::room::share_memory;
use self::room::spare_room;
use super::registers::{RED_ZONE, Registers};
use crate::os::memory::CodeMemory;
use crate::os::ptrace::{self, Cause, Report, Stopped};

/// A thread that traps this often on its way to one system call is getting nowhere.
const MOST_TRAPS: usize = 8;

/// The most that [`Injector::scratch`] holds.
const SCRATCH_SIZE: usize = 64;
const STUB_SIZE: usize = 80;
/// Where a call starts: one whose result does not matter, one that makes the descriptor, the one that closes it.
const PLAIN: u64 = 0;
const OPENING: u64 = 4;
const UNWIND: u64 = 10;
const CLOSING: u64 = 16;
/// Where the call that restores the signal mask is.
const MASKING: u64 = 39;

global_asm!(
    ".pushsection .rodata",
    ".globl rdtrace_stub",
    ".hidden rdtrace_stub",
    "rdtrace_stub:",
    "   syscall",
    "   jmp 2f",
    ".org rdtrace_stub + {opening}",
    "   syscall",
    "   mov [rsp], rax",
    ".org rdtrace_stub + {unwind}",
    "2: pop rdi",
    "   mov eax, {close}",
    ".org rdtrace_stub + {closing}",
    "   syscall",
    "   mov eax, {sigprocmask}",
    "   mov edi, {set_mask}",
    "   mov rsi, rsp",
    "   xor edx, edx",
    "   mov r10d, 8",
    ".org rdtrace_stub + {masking}",
    "   syscall",
    "   pop rax",
    "   pop rax; pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop r9; pop rcx; pop r11",
    "   popfq",
    "   ret {red_zone}",
    ".org rdtrace_stub + {name}",
    "   .asciz \"rdtrace\"",
    ".org rdtrace_stub + {size}",
    ".popsection",
    opening = const OPENING,
    unwind = const UNWIND,
    closing = const CLOSING,
    masking = const MASKING,
    close = const libc::SYS_close,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    red_zone = const RED_ZONE,
    name = const NAME,
    size = const STUB_SIZE,
);

/// Where the stub holds the name of the memfds.
const NAME: u64 = STUB_SIZE as u64 - 8;
/// How those memfds show in `/proc/PID/maps`.
pub const MEMFD_PATH: &str = "/memfd:rdtrace";

// SAFETY: defined just above, with this size, in read-only memory.
unsafe extern "C" {
    safe static rdtrace_stub: [u8; STUB_SIZE];
}

/// A thread lent for system calls.
pub struct Injector<'a> {
    /// `None` once the thread has been killed.
    thread: Option<Stopped>,
    tid: i32,
    text: &'a CodeMemory,
    stub: u64,
    /// The thread's own registers, with the stack pointer at the frame.
    registers: Registers,
    /// The signal that the thread is next resumed with, or 0.
    signal: i32,
}

impl Injector<'_> {
    /// Runs the thread until `wanted` accepts a stop.
    fn run_until(&mut self, interrupt: bool, wanted: impl Fn(Cause) -> bool) -> io::Result<Cause> {
        let mut traps = 0;
        loop {
            let thread = self.thread.take().ok_or(Errno::ESRCH)?;
            if interrupt {
                ptrace::interrupt(self.tid);
            }
            thread.resume(std::mem::take(&mut self.signal), true);
            // Anything but these stops means that the thread is being killed. That report stays for the main loop.
            let Some(Report::Stopped(thread, cause)) = ptrace::await_thread(self.tid) else { Err(Errno::ESRCH)? };
            match cause {
                Cause::Syscall | Cause::Trap { .. } => {}
                Cause::Signal(libc::SIGSTOP) => self.signal = libc::SIGSTOP,
                Cause::Signal(_) if wanted(cause) => {}
                Cause::Signal(_) => {
                    // With every signal blocked, this is a fault of the stub's own, which the program must not see.
                    self.thread = Some(thread);
                    return Err(Errno::EFAULT.into());
                }
                _ => return Err(Errno::ESRCH.into()),
            }
            self.thread = Some(thread);
            traps += usize::from(cause == Cause::Trap { group_stop: false });
            if self.signal == 0 && wanted(cause) {
                return Ok(cause);
            } else if traps > MOST_TRAPS {
                return Err(io::Error::other("it is frozen, as a paused container is, and so cannot map the agent"));
            }
        }
    }

    pub fn thread(&self) -> io::Result<&Stopped> {
        Ok(self.thread.as_ref().ok_or(Errno::ESRCH)?)
    }

    /// Blocks signals in the thread, having sent it to where the stub would give it its `own` mask back.
    fn block_signals(&self, blocked: u64, own: u64) -> io::Result<()> {
        self.text.write(self.registers.rsp + 8, &own.to_ne_bytes())?;
        self.thread()?.set_registers(&self.registers)?;
        Ok(self.thread()?.set_signal_mask(blocked)?)
    }

    fn call_at(&mut self, rip: u64, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut registers = Registers { rip, rax: number as u64, ..self.registers };
        for (index, &value) in arguments.iter().enumerate() {
            *registers.syscall_argument(index) = value;
        }
        if rip == self.stub + CLOSING {
            registers.rsp += 8;
        }
        self.thread()?.set_registers(&registers)?;
        for _entry_then_exit in 0..2 {
            self.run_until(false, |cause| cause == Cause::Syscall)?;
        }
        match self.thread()?.registers()?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    pub fn call(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        self.call_at(self.stub + PLAIN, number, arguments)
    }

    /// Calls `clone` with the `syscall` at `code`, after which the old thread must jump to the address in `r9`. The new
    /// one has every signal blocked.
    pub fn clone_at(&mut self, code: u64, flags: u64, stack: u64) -> io::Result<u64> {
        self.call_at(code, libc::SYS_clone, &[flags, stack, 0, 0, 0, self.stub + UNWIND])
    }

    /// Makes a memfd in the target, for as long as `body` runs.
    pub fn with_memfd<T>(&mut self, body: impl FnOnce(&mut Self, u64) -> io::Result<T>) -> io::Result<T> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let descriptor =
            self.call_at(self.stub + OPENING, libc::SYS_memfd_create, &[self.stub + NAME, flags.into()])?;
        self.text.write(self.registers.rsp, &descriptor.to_ne_bytes())?;
        let result = body(self, descriptor);
        self.call_at(self.stub + CLOSING, libc::SYS_close, &[descriptor])?;
        // The thread now stands past the point where the stub reads this word.
        self.text.write(self.registers.rsp, &u64::MAX.to_ne_bytes())?;
        result
    }

    /// Puts `bytes` below the frame, for a call to read or overwrite, and gives their address.
    pub fn scratch(&self, bytes: &[u8]) -> io::Result<u64> {
        assert!(bytes.len() <= SCRATCH_SIZE);
        let address = self.registers.rsp - bytes.len() as u64;
        self.text.write(address, bytes).map(|()| address)
    }

    pub fn tid(&self) -> i32 {
        self.tid
    }
}

/// A thread in a [`Cause::Trap`] stop: it has no signal in hand, and the kernel has yet to restart its system call.
#[derive(Debug)]
pub struct Parked {
    pub thread: Stopped,
    /// Job control has stopped its process.
    pub group_stop: bool,
}

/// Lends `parked` to `body`, and parks it again as it was. It is left `None` if the thread is killed meanwhile.
pub fn inject<T>(
    parked: &mut Option<Parked>,
    text: &CodeMemory,
    body: impl FnOnce(&mut Injector) -> io::Result<T>,
) -> io::Result<T> {
    let thread = &parked.as_ref().ok_or(Errno::ESRCH)?.thread;
    let tid = thread.tid();
    let mut original = thread.registers()?;
    original.rip = rseq::abort_address(thread, &original).unwrap_or(original.rip);
    let mut mask = thread.signal_mask()?;
    let stub = spare_room(tid).ok_or_else(|| io::Error::other("its code has no spare room for a stub"))?;
    let covered = text.read(stub, STUB_SIZE)?;

    let r = original.on_return();
    let frame = [u64::MAX, mask, r.rax, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, r.rcx, r.r11, r.eflags, r.rip];
    let rsp = original.rsp.wrapping_sub(RED_ZONE + size_of_val(&frame) as u64);
    let bottom = rsp.wrapping_sub(SCRATCH_SIZE as u64);
    let on_stack = text.read(bottom, SCRATCH_SIZE + size_of_val(&frame)).ok();
    text.write(rsp, pod::bytes_of_slice(&frame))?;
    text.write(stub, &rdtrace_stub)?;
    let registers = Registers { rsp, rip: stub + UNWIND, orig_rax: u64::MAX, ..original };

    let thread = parked.take().map(|parked| parked.thread);
    let mut injector = Injector { thread, tid, text, stub, registers, signal: 0 };
    let learnt = if mask::may_be_hidden(&original) { injector.learn_mask(&mut mask) } else { Ok(()) };
    // A fault of the stub's would reset the handler of a blocked SIGSEGV, but the stub touches nothing while we live.
    let result = injector.block_signals(u64::MAX, mask).and(learnt).and_then(|()| body(&mut injector));

    let trap = injector.run_until(true, |cause| matches!(cause, Cause::Trap { .. }))?;
    let thread = injector.thread.ok_or(Errno::ESRCH)?;
    thread.acknowledge();
    thread.set_signal_mask(mask)?;
    thread.set_registers(&original)?;
    *parked = Some(Parked { thread, group_stop: trap == Cause::Trap { group_stop: true } });
    text.write(stub, &covered)?;
    on_stack.into_iter().try_for_each(|bytes| text.write(bottom, &bytes))?;
    result
}
