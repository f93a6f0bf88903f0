//! Faults that are the helper's doing, which the program must not notice.
//!
//! When a thread blocks the signal of a fault, the kernel unblocks it and resets its handler before ptrace hears of it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Stop, Tracee};
use crate::arch::agent::{AGENT, Recovery, Zone};
use crate::arch::inject::{Parked, inject};
use crate::arch::seccomp;
use crate::os::memory::{CodeMemory, Memory};
use crate::os::ptrace::{self, Cause, Report, Stopped, signal_bit};
use crate::procfs::Fields;

/// Blocks `signal` again if the thread blocks the other faults, as one that blocks every signal does.
pub fn restore_mask(thread: &Stopped, signal: i32) {
    let others = signal_bit(libc::SIGILL) | signal_bit(libc::SIGFPE);
    if let Some(mask) = thread.signal_mask().ok().filter(|mask| mask & others == others) {
        let _ = thread.set_signal_mask(mask | signal_bit(signal));
    }
}

/// Deals with a fault in the agent's code. Gives the thread, unless it has been killed, and the signal that it is to
/// receive, which is 0 if the agent was prepared for the fault.
pub(super) fn recover(Tracee { thread, space }: Tracee, mut stop: Stop, signal: i32) -> Option<(Stopped, i32)> {
    let zone = space.zone(thread, stop.registers.pc());
    let (Some(span), Some(slot)) = (&space.span, &thread.slot) else { return Some((stop.thread, signal)) };
    match AGENT.recover(span.base, &mut stop.registers) {
        Some(Recovery::Load) => slot.faulted.store(1, SeqCst),
        Some(Recovery::Stray) => _ = span.header().strays.fetch_add(1, SeqCst),
        None if stop.registers.read_counter(Memory(stop.tid)) => {}
        None => {
            // The thread's stack has run out, as it was about to anyway. Its handler may never come back.
            slot.sequence.fetch_add((zone == Zone::Firing).into(), SeqCst);
            return Some((stop.thread, signal));
        }
    }
    let stopped = stop.commit();
    let handler = slot.handlers[usize::from(signal == libc::SIGBUS)].load(Relaxed);
    let is_default = |status: Fields| (status.mask("SigCgt") | status.mask("SigIgn")) & signal_bit(signal) == 0;
    let was_reset = handler != libc::SIG_DFL as u64 && Fields::status(stopped.tid()).is_ok_and(is_default);
    if !was_reset || !seccomp::allows_agent(&stopped) {
        restore_mask(&stopped, signal);
        return Some((stopped, 0));
    }
    if handler != libc::SIG_IGN as u64 {
        let _ = stopped.signal_mask().and_then(|mask| stopped.set_signal_mask(mask | signal_bit(signal)));
    }
    let parked = put_handler_back(stopped, &space.text, signal, handler)?;
    if parked.group_stop {
        // The next trap reports the group stop again.
        thread.hold.want();
    }
    Some((parked.thread, 0))
}

/// No other thread's fault may be passed on until the handler is back, so this does not go through the main loop.
fn put_handler_back(thread: Stopped, text: &CodeMemory, signal: i32, handler: u64) -> Option<Parked> {
    let tid = thread.tid();
    ptrace::interrupt(tid);
    thread.resume(0, false);
    let Some(Report::Stopped(thread, Cause::Trap { group_stop })) = ptrace::await_thread(tid) else { return None };
    let mut parked = Some(Parked { thread, group_stop });
    let _ = inject(&mut parked, text, |injector| {
        let action = injector.scratch(&[0; 32])?;
        injector.call(libc::SYS_rt_sigaction, &[signal as u64, 0, action, 8])?;
        text.write(action, &handler.to_ne_bytes())?;
        injector.call(libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8])
    });
    parked
}
