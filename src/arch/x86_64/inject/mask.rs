//! Learning a thread's own signal mask on a kernel that hides it.
//!
//! `ppoll` and its like wait under a mask of their own, and the kernel puts the thread's back only on the way to user
//! space. Before Linux 5.1, and in RHEL 8, ptrace reads and writes the temporary one until then. Restoring what it has
//! read would leave the thread with that mask for good. So the thread first makes a call that does nothing.

use std::io;

use nix::errno::Errno;

use super::{Injector, MASKING};
use crate::arch::registers::Registers;
use crate::os::kernel;
use crate::os::ptrace::{Cause, signal_bit};

/// One signal can come under each of the two masks, and one more is left unblocked. Any further one is a fault.
const MOST_SIGNALS: usize = 3;

/// Whether ptrace may show another mask than the thread's own.
pub(super) fn may_be_hidden(registers: &Registers) -> bool {
    use libc::*;
    const IO_PGETEVENTS: i64 = 333;
    const CALLS: [i64; 5] = [SYS_rt_sigsuspend, SYS_pselect6, SYS_ppoll, SYS_epoll_pwait, IO_PGETEVENTS];
    registers.syscall().is_some_and(|number| CALLS.contains(&number)) && kernel::is_older_than((5, 1))
}

impl Injector<'_> {
    /// Corrects `own`, the mask that ptrace has shown. It leaves the thread at the end of a system call.
    pub(super) fn learn_mask(&mut self, own: &mut u64) -> io::Result<()> {
        // The rest of the stub sets no mask, so a thread that is left to itself from here keeps its own.
        let (rip, rsp, rax) = (self.stub + MASKING, self.registers.rsp + 8, libc::SYS_rt_sigprocmask as u64);
        self.thread()?.set_registers(&Registers { rip, rsp, rax, rsi: 0, rdx: 0, r10: 8, ..self.registers })?;
        let mut written = None;
        for _ in 0..=MOST_SIGNALS {
            let cause = self.run_until(false, |cause| matches!(cause, Cause::Syscall | Cause::Signal(_)))?;
            // A mask that the helper has not written is the one that the kernel has put back.
            *own = Some(self.thread()?.signal_mask()?).filter(|&mask| Some(mask) != written).unwrap_or(*own);
            let Cause::Signal(signal) = cause else {
                return self.run_until(false, |cause| cause == Cause::Syscall).map(drop);
            };
            // The kernel queues the signal again if it is blocked by the time that it is passed on. SIGSTKFLT, which
            // nothing sends, is left out so that no program's own mask is the same as this one.
            let unblocked = signal_bit(libc::SIGKILL) | signal_bit(libc::SIGSTOP) | signal_bit(libc::SIGSTKFLT);
            let blocked = *written.insert(!unblocked | signal_bit(signal));
            self.block_signals(blocked, *own)?;
            self.signal = signal;
        }
        self.signal = 0;
        Err(Errno::EFAULT.into())
    }
}
