//! Signals whose handlers look at where the thread was, when that is an instruction which has been moved.
//!
//! Handlers recognise faults by their address, as HotSpot does for `SafeFetch`, and `pthread_cancel` unwinds from it, so
//! they are shown the original one. A handler that returns there is sent on to the copy, since the probe has fired
//! already. If the helper is gone by then, the jump leads there too. So an instruction in the middle of a jump's bytes
//! keeps the address of its copy.

use super::{Stop, Tracee};
use crate::arch::agent::Zone;
use crate::os::ptrace::signal_bit;
use crate::os::{MILLISECOND, now};
use crate::procfs;
use crate::tracer::thread::{Postponed, Retry, Thread};

/// How many system-call stops a handler is followed for. It may have jumped out, and will then never return.
const PATIENCE: u32 = 256;

/// The signals of glibc and of musl for `pthread_cancel`.
pub const CANCELS: [i32; 2] = [32, 33];
/// How long a thread is given to leave a hook before a signal that cancels it is let through.
const POSTPONEMENT: u64 = MILLISECOND;

/// Keeps a thread that is being cancelled from getting `signal` in the helper's code, where the handler could neither
/// unwind nor tell that a system call is about to begin. Returns whether the signal has been postponed.
pub fn postpone(Tracee { thread, space }: &mut Tracee, stop: &Stop, signal: i32) -> bool {
    // In a trampoline, a system call is one of the program's that has been moved, and it may wait for ever.
    let is_in_moved_call =
        stop.registers.syscall().is_some() && space.zone(thread, stop.registers.pc()) == Zone::Outside;
    // The kernel queues the signal again if it is blocked by the time that it is passed on.
    let block = || stop.thread.signal_mask().and_then(|mask| stop.thread.set_signal_mask(mask | signal_bit(signal)));
    let postpones =
        space.is_ours(stop.registers.pc()) && !is_in_moved_call && thread.postponed.is_none() && block().is_ok();
    if postpones {
        thread.postponed = Some(Postponed { signal, until: now() + POSTPONEMENT });
    }
    postpones
}

/// Lets a postponed signal through, at a trap or at a system call of the program's own.
pub fn end_postponement(thread: &mut Thread, stop: &Stop) {
    let Some(Postponed { signal, .. }) = thread.postponed.take() else { return };
    let _ = stop.thread.signal_mask().and_then(|mask| stop.thread.set_signal_mask(mask & !signal_bit(signal)));
}

/// Takes a thread that is cancelled in a moved system call back to just before the program's own.
pub fn show_own_call(tracee: Tracee, stop: &mut Stop, signal: i32) {
    let before = stop.registers;
    stop.registers = before.on_return();
    let copy = stop.registers.pc();
    show_own_address(tracee, stop, signal);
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
    } else if !space.has_go() && !is_fatal() {
        // Go turns a fault into a panic, and so never retries it.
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
