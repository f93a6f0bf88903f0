//! Signals whose handlers look at where the thread was, when that is an instruction which has been moved.
//!
//! Handlers recognise faults by their address, as HotSpot does for `SafeFetch`, and `pthread_cancel` unwinds from it, so
//! they are shown the original one. A handler that returns there is sent on to the copy, since the probe has fired
//! already. If the helper is gone by then, the jump leads there too. So an instruction in the middle of a jump's bytes
//! keeps the address of its copy.

use super::{Stop, Tracee};
use crate::procfs;
use crate::tracer::thread::Retry;

/// How many system-call stops a handler is followed for. It may have jumped out, and will then never return.
const PATIENCE: u32 = 256;

/// The C library's signal for `pthread_cancel`.
pub const CANCEL: i32 = 32;

/// Takes a thread that is cancelled in a moved system call back to just before the program's own.
pub fn show_own_call(tracee: Tracee, stop: &mut Stop) {
    let before = stop.registers;
    stop.registers = before.on_return();
    let copy = stop.registers.pc();
    show_own_address(tracee, stop, CANCEL);
    if stop.registers.pc() == copy {
        stop.registers = before;
    }
}

/// Moves a thread that is about to get `signal` back to the program's code, if it can go on from there.
pub fn show_own_address(Tracee { thread, space }: Tracee, stop: &mut Stop, signal: i32) {
    let copy = stop.registers.pc();
    let Some(original) = space.original(copy) else { return };
    let is_fatal = || procfs::has_handler(stop.tid, signal).is_ok_and(|has| !has);
    if space.catch_up(original) == original {
        thread.retry = Some(Retry { original, copy, sp: stop.registers.sp(), stops_left: PATIENCE });
    } else if !space.never_retries_faults() && !is_fatal() {
        return;
    }
    stop.registers.set_pc(original);
}

/// At a system-call stop, sends a thread whose handler has just returned on to the copy.
pub fn follow_handler(Tracee { thread, space }: Tracee, stop: &mut Stop) {
    let Some(retry) = thread.retry.take() else { return };
    // Only `sigreturn` ends outside any system call.
    let has_returned = stop.registers.syscall().is_none() && stop.registers.sp() == retry.sp;
    if !has_returned {
        thread.retry = retry.stops_left.checked_sub(1).map(|stops_left| Retry { stops_left, ..retry });
    } else if stop.registers.pc() == retry.original && space.original(retry.copy) == Some(retry.original) {
        stop.registers.set_pc(retry.copy);
    }
}
