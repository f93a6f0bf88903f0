//! What the helper does when a thread stops, and how it lets the thread go on.

use std::sync::atomic::Ordering::SeqCst;

use super::Helper;
use crate::arch::agent::Zone;
use crate::arch::inject::Parked;
use crate::arch::registers::{self, BREAKPOINT, Registers};
use crate::os::ptrace::{self, Cause, Report, Stopped, signal_bit};
use crate::probe::{Kind, Proc};
use crate::procfs::Fields;
use crate::tracer::space::Purpose;

/// The most stops served before the helper's other work gets a turn.
const STOPS_AT_ONCE: usize = 256;
/// The signals with which the kernel answers an instruction.
const FAULTS: [i32; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Whether a signal stops or continues the process, and runs no handler. Queued again, it would cancel its opposite.
fn is_plain_job_control(tid: i32, signal: i32) -> bool {
    [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT].contains(&signal)
        && Fields::status(tid).mask("SigCgt") & signal_bit(signal) == 0
}

/// A stopped thread's registers, written back only if they have changed.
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

    pub fn commit(self) -> Stopped {
        if self.registers != self.before {
            let _ = self.thread.set_registers(&self.registers);
        }
        self.thread
    }
}

impl Helper {
    /// Returns whether there was any.
    pub(super) fn serve_stops(&mut self) -> bool {
        let mut count = 0;
        // With one thread, none can be kept waiting by another.
        let most = if self.threads.len() == 1 { 1 } else { STOPS_AT_ONCE };
        while let Some(report) = (count < most).then(ptrace::peek).flatten() {
            count += 1;
            self.on_report(report);
        }
        std::mem::take(&mut self.served).into_iter().for_each(|thread| self.resume(thread, 0));
        count > 0
    }

    pub(super) fn on_report(&mut self, report: Report) {
        let (thread, cause) = match report {
            Report::Ended { tid, status } => return self.on_end(tid, status),
            Report::Stopped(thread, cause) => (thread, cause),
        };
        let tid = thread.tid();
        if cause == Cause::Exec {
            // If the exec has changed the thread's id, the kernel refuses every request until this is acknowledged.
            thread.acknowledge();
        }
        if let Some(had_slot) = self.abandoned.remove(&tid) {
            self.abandoned
                .extend(thread.message().ok().filter(|_| cause == Cause::Birth).map(|child| (child, had_slot)));
            if let (true, Ok(registers)) = (had_slot, thread.registers()) {
                let _ = thread.set_registers(&Registers { gs_base: 0, ..registers });
            }
            return thread.detach(if let Cause::Signal(signal) = cause { signal } else { 0 });
        }
        let Some(stop) = Stop::new(thread) else { return };
        match (cause, self.threads.get(&tid)) {
            (Cause::Exec, _) => self.on_exec(stop),
            (Cause::Trap { group_stop }, None) => {
                stop.thread.acknowledge();
                self.unclaimed.insert(tid, (stop.thread, group_stop));
            }
            (Cause::Signal(signal), None) => stop.thread.resume(signal, false),
            (_, None) => stop.thread.resume(0, false),
            (Cause::Trap { group_stop }, _) => self.on_trap(stop, group_stop),
            (Cause::Signal(signal), _) => self.on_signal(stop, signal),
            (Cause::Syscall, _) => self.on_syscall(stop),
            (Cause::Birth, _) => self.on_birth(stop),
            (Cause::Exiting, _) => self.on_exiting(stop),
        }
    }

    pub(super) fn resume(&mut self, stopped: Stopped, signal: i32) {
        let Some(thread) = self.threads.get_mut(&stopped.tid()) else { return stopped.resume(signal, false) };
        // Any stop uses up an interrupt. A thread that is leaving a firing needs none: it has to run first.
        if thread.wants_trap && !thread.leaving {
            ptrace::interrupt(thread.tid);
        }
        let syscalls = self.traces_syscalls || thread.needs_syscall_stops();
        if !syscalls {
            (thread.restarting, thread.in_syscall) = (None, None);
        }
        stopped.resume(signal, syscalls);
    }

    /// Resumes a thread after the others that have stopped, since the kernel always reports the same ones first.
    pub(super) fn resume_in_turn(&mut self, stopped: Stopped) {
        if self.threads.len() == 1 {
            return self.resume(stopped, 0);
        }
        stopped.acknowledge();
        self.served.push(stopped);
    }

    /// Lets a parked thread go on. It stays stopped if job control has stopped it, unless it `must_run`.
    pub(super) fn unpark(&mut self, tid: i32, must_run: bool) {
        let Some(Parked { thread, group_stop }) = self.threads.get_mut(&tid).and_then(|thread| thread.parked.take())
        else {
            return;
        };
        if !must_run {
            self.greet(&thread);
        }
        if group_stop && !must_run { thread.listen() } else { self.resume(thread, 0) }
    }

    pub(super) fn zone(&self, stop: &Stop) -> Zone {
        let thread = &self.threads[&stop.tid];
        self.spaces[&thread.space].zone(thread, stop.registers.rip)
    }

    /// The address of the breakpoint that the thread stands just after.
    fn breakpoint_behind(&self, stop: &Stop) -> Option<u64> {
        let address = stop.registers.rip.wrapping_sub(BREAKPOINT.len() as u64);
        self.spaces[&self.threads[&stop.tid].space].breakpoints.contains_key(&address).then_some(address)
    }

    pub(super) fn on_trap(&mut self, mut stop: Stop, group_stop: bool) {
        let (tid, zone) = (stop.tid, self.zone(&stop));
        // A trap is reported before a signal, so the thread may have hit a breakpoint that it has yet to tell of.
        let at_breakpoint = self.breakpoint_behind(&stop).is_some()
            && Fields::status(tid).mask("SigPnd") & signal_bit(libc::SIGTRAP) != 0;
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let (id, space) = (thread.space, &self.spaces[&thread.space]);
        thread.wants_trap |= group_stop;
        thread.leaving = zone == Zone::Firing && thread.wants_trap;
        match zone {
            _ if at_breakpoint => return stop.thread.resume(0, false),
            Zone::Firing => {
                // Unblocking SIGKILL does nothing, but the call stops the thread as soon as its firing is over.
                thread
                    .slot
                    .as_ref()
                    .filter(|_| thread.leaving)
                    .inspect(|slot| _ = slot.deferred.fetch_or(signal_bit(libc::SIGKILL), SeqCst));
                return self.resume(stop.thread, 0);
            }
            Zone::Threshold(pc) => stop.registers.rip = pc,
            Zone::Margin | Zone::Outside => {}
        }
        if std::mem::take(&mut thread.missed) {
            stop.registers.rip = space.catch_up(stop.registers.rip);
        }
        let may_run_on = !std::mem::take(&mut thread.wants_trap) && space.is_borrowed_by(thread);
        if group_stop {
            thread.waiting.break_wait(&mut stop.registers);
        }
        let lacks_slot = space.gives_slots() && thread.shared_slot().is_none();
        let inherits_own_gs = lacks_slot && space.is_own_gs_base(stop.registers.gs_base);
        self.settle_syscall(&mut stop);
        self.take_samples(&stop);

        let thread = stop.commit();
        if self.spaces[&id].halt.is_some() || lacks_slot || group_stop {
            thread.acknowledge();
        }
        self.threads.entry(tid).and_modify(|known| known.parked = Some(Parked { thread, group_stop }));
        if inherits_own_gs || (lacks_slot && !self.spaces[&id].has_free_slot()) {
            // Mapping more slots takes a descriptor for a moment, which no running thread may see.
            return self.halt(id, Purpose::Change);
        } else if lacks_slot {
            self.empty_private_slot(tid);
            self.with_threads(id, &[tid], |space, threads, outfit| space.equip(threads, outfit));
        }
        if self.spaces[&id].halt.is_none() || may_run_on {
            self.unpark(tid, false);
        }
    }

    fn on_signal(&mut self, mut stop: Stop, signal: i32) {
        let is_fault = FAULTS.contains(&signal) && stop.thread.signal().is_ok_and(|info| info.is_from_kernel());
        if let Some(address) = self.breakpoint_behind(&stop).filter(|_| is_fault && signal == libc::SIGTRAP) {
            return self.on_breakpoint(stop, address, false);
        }
        match self.zone(&stop) {
            Zone::Firing | Zone::Threshold(_) | Zone::Margin if is_fault => return self.on_agent_fault(stop, signal),
            Zone::Firing => {
                // No handler runs during a firing, so firings never nest and none is jumped out of. The kernel queues
                // a signal again if it is blocked by the time that it is passed on.
                if let (Some(slot), Ok(mask), true) =
                    (&self.threads[&stop.tid].slot, stop.thread.signal_mask(), !is_plain_job_control(stop.tid, signal))
                {
                    slot.deferred.fetch_or(signal_bit(signal), SeqCst);
                    let _ = stop.thread.set_signal_mask(mask | signal_bit(signal));
                }
                return self.resume(stop.thread, signal);
            }
            Zone::Threshold(pc) => stop.registers.rip = pc,
            Zone::Outside if is_fault => self.show_own_address(&mut stop, signal),
            Zone::Margin | Zone::Outside => {}
        }
        self.settle_syscall(&mut stop);
        self.note_signal(&stop, signal);
        if signal == super::moved::CANCEL {
            self.show_own_call(&mut stop);
        }
        if self.builtins.contains_key(&Kind::Proc(Proc::SignalSend)) {
            self.fire_signal_send(&stop, signal);
        }
        self.resume(stop.commit(), signal);
    }

    fn on_breakpoint(&mut self, mut stop: Stop, address: u64, looped: bool) {
        let (tid, id) = (stop.tid, self.threads[&stop.tid].space);
        let breakpoint = self.spaces[&id].breakpoints[&address].clone();
        stop.registers.rip = address;
        self.restore_mask(&stop.thread, libc::SIGTRAP);
        let hooks = breakpoint.hooks(&stop.registers, looped);
        for hook in &hooks {
            self.fire_site(
                tid,
                hook,
                &registers::general(&stop.registers),
                super::firing::Extra::Vectors(&stop.thread),
            );
        }
        if !breakpoint.pass(&mut stop.registers, &self.spaces[&id].text) {
            return self.resume(stop.commit(), libc::SIGSEGV);
        }
        if let Some(entry) = breakpoint.loops_to.filter(|&entry| entry == stop.registers.rip) {
            return self.on_breakpoint(stop, entry, true);
        }
        let thread = stop.commit();
        if hooks.iter().any(|hook| hook.loader) {
            thread.acknowledge();
            self.reconcile(id);
        }
        self.resume_in_turn(thread);
    }
}
