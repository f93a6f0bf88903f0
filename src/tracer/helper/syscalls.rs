//! System-call stops: the `syscall` provider, and calls that a stop has interrupted.
//!
//! A call that is restarted without a handler having run is one call to the program, so it fires once.

use std::sync::atomic::Ordering::Relaxed;

use super::Helper;
use super::firing::Extra;
use super::stops::Stop;
use crate::arch::agent::Zone;
use crate::arch::registers;
use crate::os::ptrace::signal_bit;
use crate::probe::Kind;
use crate::procfs::Fields;

impl Helper {
    pub(super) fn on_syscall(&mut self, mut stop: Stop) {
        self.follow_handler(&mut stop);
        let zone = self.zone(&stop);
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        if zone != Zone::Outside {
            thread.leaving &= zone == Zone::Firing;
            return self.resume(stop.thread, 0);
        }
        thread.leaving = false;
        // Every call is entered with this result, and few leave with it.
        let may_be_entering = stop.registers.rax as i64 == -i64::from(libc::ENOSYS);
        if may_be_entering && (thread.in_syscall.is_none() || stop.thread.is_entering() == Ok(true)) {
            thread.in_syscall = thread.restarting.take();
            if thread.in_syscall.is_none() {
                let number = stop.registers.orig_rax as i64;
                (thread.in_syscall, thread.waiting.deadline) = (Some(number), None);
                self.fire_syscall(&stop, number, None);
            }
        } else {
            thread.restarting = thread.in_syscall.take();
            // The kernel restarts a call only on its way to a signal or a trap, and the signal that broke this one may
            // have gone to another thread. Without the trap, the program would see the restart code as its errno.
            thread.wants_trap |= stop.registers.rax as i64 == -i64::from(libc::EINTR);
            self.settle_syscall(&mut stop);
        }
        self.resume_in_turn(stop.commit());
    }

    /// Decides whether the call that a thread is leaving has returned, or is to run again.
    pub(super) fn settle_syscall(&mut self, stop: &mut Stop) {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        thread.waiting.resume_wait(&mut stop.registers, thread.pid, thread.tid);
        if registers::will_restart(&stop.registers) {
            thread.restarting = thread.restarting.or(registers::syscall(&stop.registers));
        } else if let Some(number) = thread.restarting.take() {
            self.fire_syscall(stop, number, Some(stop.registers.rax as i64));
        }
    }

    /// Ends the interrupted call of a thread that is about to run a handler for `signal`.
    pub(super) fn note_signal(&mut self, stop: &Stop, signal: i32) {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        let matters = thread.restarting.is_some() && (self.traces_syscalls || thread.waiting.deadline.is_some());
        if matters && Fields::status(stop.tid).mask("SigCgt") & signal_bit(signal) != 0 {
            thread.waiting.deadline = None;
            let number = thread.restarting.take().unwrap_or(-1);
            self.fire_syscall(stop, number, Some(-i64::from(libc::EINTR)));
        }
    }

    /// Fires the call's `return` probe if there is a `result`, and otherwise its `entry`.
    fn fire_syscall(&mut self, stop: &Stop, number: i64, result: Option<i64>) {
        let kind = Kind::Syscall { number: number as u32, entry: result.is_none() };
        let started = self.processes.get(&self.threads[&stop.tid].pid).is_some_and(|process| process.started);
        if !self.builtins.contains_key(&kind) || !(started || number == libc::SYS_execve) {
            return;
        }
        let error = result.filter(|result| (-4095..0).contains(result));
        if let Some(slot) = result.and_then(|_| self.slot(stop.tid)) {
            slot.errno.store(error.map_or(0, |error| -error as u32), Relaxed);
        }
        let value = if error.is_some() { -1 } else { result.unwrap_or(0) } as u64;
        self.fire_builtin(stop.tid, kind, &registers::general(&stop.registers), Extra::Given(&[value, value]));
    }
}
