//! Faults that are the helper's doing, which the program must not notice.
//!
//! When a thread blocks the signal of a fault, the kernel unblocks it and resets its handler before ptrace hears of it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Helper;
use super::stops::Stop;
use crate::arch::agent::{IMAGE as AGENT, Recovery, Zone};
use crate::arch::inject::{Parked, inject};
use crate::arch::{registers, seccomp};
use crate::os::memory::Memory;
use crate::os::ptrace::{self, Cause, Report, Stopped, signal_bit};
use crate::procfs::Fields;

impl Helper {
    /// Blocks `signal` again if the thread blocks the other faults, as one that blocks every signal does.
    pub(super) fn restore_mask(&self, thread: &Stopped, signal: i32) {
        let others = signal_bit(libc::SIGILL) | signal_bit(libc::SIGFPE);
        if let Some(mask) = thread.signal_mask().ok().filter(|mask| mask & others == others) {
            let _ = thread.set_signal_mask(mask | signal_bit(signal));
        }
    }

    pub(super) fn on_agent_fault(&mut self, mut stop: Stop, signal: i32) {
        let (zone, thread) = (self.zone(&stop), &self.threads[&stop.tid]);
        let (space, slot) = (&self.spaces[&thread.space], thread.slot.clone());
        let (Some(span), Some(slot)) = (&space.span, slot) else { return self.resume(stop.thread, signal) };
        match AGENT.recover(span.base, &mut stop.registers) {
            Some(Recovery::Load) => slot.faulted.store(1, SeqCst),
            Some(Recovery::Stray) => _ = span.header().strays.fetch_add(1, SeqCst),
            None if registers::read_counter(&mut stop.registers, Memory(stop.tid)) => {}
            None => {
                // The thread's stack has run out, as it was about to anyway. Its handler may never come back.
                slot.sequence.fetch_add((zone == Zone::Firing).into(), SeqCst);
                return self.resume(stop.thread, signal);
            }
        }
        let (tid, thread) = (stop.tid, stop.commit());
        let handler = slot.handlers[usize::from(signal == libc::SIGBUS)].load(Relaxed);
        let status = Fields::status(tid);
        let was_reset = handler != libc::SIG_DFL as u64
            && (status.mask("SigCgt") | status.mask("SigIgn")) & signal_bit(signal) == 0;
        if !was_reset || !seccomp::allows_agent(&thread) {
            self.restore_mask(&thread, signal);
            return self.resume(thread, 0);
        }
        if handler != libc::SIG_IGN as u64 {
            let _ = thread.signal_mask().and_then(|mask| thread.set_signal_mask(mask | signal_bit(signal)));
        }
        // No other thread's fault is passed on until the handler is back, so this does not go through the main loop.
        ptrace::interrupt(tid);
        thread.resume(0, false);
        let Some(Report::Stopped(thread, Cause::Trap { group_stop })) = ptrace::await_thread(tid) else { return };
        let mut parked = Some(Parked { thread, group_stop });
        let _ = inject(&mut parked, &space.text, |injector| {
            let action = injector.scratch(&[0; 32])?;
            injector.call(libc::SYS_rt_sigaction, &[signal as u64, 0, action, 8])?;
            space.text.write(action, &handler.to_ne_bytes())?;
            injector.call(libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8])
        });
        if let Some((stop, group_stop)) = parked.and_then(|parked| Some((Stop::new(parked.thread)?, parked.group_stop)))
        {
            self.on_trap(stop, group_stop);
        }
    }
}
