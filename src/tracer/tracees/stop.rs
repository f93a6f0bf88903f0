//! A stopped thread with its registers.

use crate::arch::registers::Registers;
use crate::os::ptrace::Stopped;

/// The signals with which the kernel answers an instruction.
const FAULTS: [i32; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// A stopped thread's registers, which are written back only if they have changed.
pub struct Stop {
    pub thread: Stopped,
    pub tid: i32,
    pub registers: Registers,
    before: Registers,
}

impl Stop {
    /// `None` if the thread has been killed since it stopped.
    pub fn new(thread: Stopped) -> Option<Stop> {
        let registers = thread.registers().ok()?;
        Some(Stop { tid: thread.tid(), thread, registers, before: registers })
    }

    /// Whether `signal`, which the thread has stopped to receive, comes from its own last instruction.
    pub fn is_fault(&self, signal: i32) -> bool {
        FAULTS.contains(&signal) && self.thread.signal().is_ok_and(|info| info.is_from_kernel())
    }

    pub fn commit(self) -> Stopped {
        if self.registers != self.before {
            let _ = self.thread.set_registers(&self.registers);
        }
        self.thread
    }
}
