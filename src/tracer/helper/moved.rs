//! Signals whose handlers look at where the thread was, when that is an instruction which has been moved.
//!
//! Handlers recognise faults by their address, as HotSpot does for `SafeFetch`, and `pthread_cancel` unwinds from it, so
//! they are shown the original one. A handler that returns there is sent on to the copy, since the probe has fired
//! already. If the helper is gone by then, the jump leads there too. So an instruction in the middle of a jump's bytes
//! keeps the address of its copy.

use super::Helper;
use super::stops::Stop;
use crate::arch::registers;
use crate::os::ptrace::signal_bit;
use crate::procfs::Fields;
use crate::tracer::thread::Retry;

/// How many system-call stops a handler is followed for. It may have jumped out, and will then never return.
const PATIENCE: u32 = 256;

/// The C library's signal for `pthread_cancel`.
pub const CANCEL: i32 = 32;

impl Helper {
    /// Takes a thread that is cancelled in a moved system call back to just before the program's own.
    pub(super) fn show_own_call(&mut self, stop: &mut Stop) {
        let before = stop.registers;
        stop.registers = registers::on_return(before);
        let copy = stop.registers.rip;
        self.show_own_address(stop, CANCEL);
        if stop.registers.rip == copy {
            stop.registers = before;
        }
    }

    /// Moves a thread that is about to get `signal` back to the program's code, if it can go on from there.
    pub(super) fn show_own_address(&mut self, stop: &mut Stop, signal: i32) {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        let (space, copy) = (&self.spaces[&thread.space], stop.registers.rip);
        let Some(original) = space.original(copy) else { return };
        let is_fatal = || Fields::status(stop.tid).mask("SigCgt") & signal_bit(signal) == 0;
        if space.catch_up(original) == original {
            thread.retry = Some(Retry { original, copy, sp: stop.registers.rsp, stops_left: PATIENCE });
        } else if !space.never_retries_faults() && !is_fatal() {
            return;
        }
        stop.registers.rip = original;
    }

    /// At a system-call stop, sends a thread whose handler has just returned on to the copy.
    pub(super) fn follow_handler(&mut self, stop: &mut Stop) {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        let Some(retry) = thread.retry.take() else { return };
        // Only `sigreturn` ends outside any system call.
        let has_returned = stop.registers.orig_rax == u64::MAX && stop.registers.rsp == retry.sp;
        if !has_returned {
            thread.retry = retry.stops_left.checked_sub(1).map(|stops_left| Retry { stops_left, ..retry });
        } else if stop.registers.rip == retry.original
            && self.spaces[&thread.space].original(retry.copy) == Some(retry.original)
        {
            stop.registers.rip = retry.copy;
        }
    }
}
