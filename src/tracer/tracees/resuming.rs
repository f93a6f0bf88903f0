//! Letting stopped threads go on, and the stops that need nothing more than that.

use std::sync::atomic::Ordering::SeqCst;

use super::{Stop, Tracee, Tracees, faults};
use crate::arch::agent::{AGENT, Zone};
use crate::arch::cpu_timer::is_sample;
use crate::arch::inject::{Parked, aside};
use crate::os::ptrace::{self, Cause, FIRST_REAL_TIME, Stopped, signal_bit};
use crate::procfs;
use crate::tracer::ids::SpaceId;
use crate::tracer::thread::{Call, Overlong, Thread};

/// Whether a signal stops or continues the process, and runs no handler. Queued again, it would cancel its opposite.
fn is_plain_job_control(tid: i32, signal: i32) -> bool {
    [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT].contains(&signal)
        && procfs::has_handler(tid, signal).is_ok_and(|has| !has)
}

impl Tracees {
    /// Where a stopped thread stands in relation to the agent.
    pub fn zone(&self, stop: &Stop) -> Zone {
        let zone = |thread: &Thread| Some(self.space(thread.id.space)?.zone(thread, stop.registers.pc()));
        self.thread(stop.tid).and_then(zone).unwrap_or(Zone::Outside)
    }

    /// Deals with a stop that concerns no probe: that of a thread which is not traced yet or no longer, or of one in
    /// the middle of a firing. Any other is given back.
    pub fn sift(&mut self, thread: Stopped, cause: Cause) -> Option<Stop> {
        let tid = thread.tid();
        if cause == Cause::Exec {
            // If the exec has changed the thread's id, the kernel refuses every request until this is acknowledged.
            thread.acknowledge();
        }
        if let Some(had_slot) = self.abandoned.remove(&tid) {
            self.detach_abandoned(thread, cause, had_slot);
            return None;
        }
        let stop = Stop::new(thread)?;
        match (cause, self.threads.contains_key(&tid)) {
            (Cause::Exec, _) => return Some(stop),
            (_, true) => return self.serve_if_firing(stop, cause),
            (Cause::Trap { group_stop }, false) => {
                stop.thread.acknowledge();
                self.unclaimed.insert(tid, (stop.thread, group_stop));
            }
            (Cause::Signal(signal), false) => stop.thread.resume(signal, false),
            (_, false) => stop.thread.resume(0, false),
        }
        None
    }

    fn detach_abandoned(&mut self, thread: Stopped, cause: Cause, had_slot: bool) {
        self.abandoned.extend(thread.message().ok().filter(|_| cause == Cause::Birth).map(|child| (child, had_slot)));
        if let (true, Ok(mut registers)) = (had_slot, thread.registers()) {
            registers.set_slot_base(0);
            let _ = thread.set_registers(&registers);
        }
        thread.detach(if let Cause::Signal(signal) = cause { signal } else { 0 });
    }

    /// Lets a thread that has stopped in a firing get on with it. No such stop fires a probe, so one can be served
    /// while the helper waits for that firing to end. Any other stop is given back.
    pub(super) fn serve_if_firing(&mut self, mut stop: Stop, cause: Cause) -> Option<Stop> {
        if let (Cause::Trap { .. } | Cause::Signal(_), Some(Tracee { thread, space })) = (cause, self.get(stop.tid))
            && let Some((span, slot)) = space.span.as_ref().zip(thread.shared_slot())
            && AGENT.is_coming_back(span.base, stop.registers.pc())
        {
            aside::come_back(&mut stop.registers, slot);
        }
        let in_firing = self.zone(&stop) == Zone::Firing;
        let Some(tracee) = self.get(stop.tid).filter(|_| in_firing) else { return Some(stop) };
        let (id, hold, slot) = (tracee.thread.id, &mut tracee.thread.hold, tracee.thread.slot.as_ref());
        let defer = |signal| slot.inspect(|slot| _ = slot.deferred.fetch_or(signal_bit(signal), SeqCst));
        match cause {
            Cause::Trap { group_stop } => {
                if group_stop {
                    hold.want();
                }
                hold.seen(true);
                if hold.is_leaving() {
                    // Unblocking SIGKILL does nothing, but the call stops the thread as soon as its firing is over.
                    defer(libc::SIGKILL);
                }
                self.resume(stop.thread, 0);
            }
            Cause::Signal(signal) if stop.is_fault(signal) => self.on_agent_fault(stop, signal),
            Cause::Signal(signal) => {
                // No handler runs during a firing, so firings never nest and none is jumped out of. The kernel queues
                // a signal again if it is blocked by the time that it is passed on.
                if let (Ok(mask), false) = (stop.thread.signal_mask(), is_plain_job_control(stop.tid, signal)) {
                    defer(signal);
                    let _ = stop.thread.set_signal_mask(mask | signal_bit(signal));
                    // A sample may be taken away before it comes round again.
                    let has_order = signal >= FIRST_REAL_TIME && !stop.thread.signal().is_ok_and(|it| is_sample(&it));
                    if let Some(Ok(contents)) = has_order.then(|| stop.thread.signal_contents()) {
                        self.requeued.hand_back(id, signal, contents);
                    }
                }
                self.resume(stop.thread, signal);
            }
            Cause::Syscall => self.resume(stop.thread, 0),
            Cause::Birth | Cause::Exec | Cause::Exiting => return Some(stop),
        }
        None
    }

    /// Gives the signal that a thread is about to receive the contents that are next in order.
    pub fn restore_order(&mut self, stop: &Stop, signal: i32) {
        let id = self.thread(stop.tid).map(|thread| thread.id).filter(|id| self.requeued.has(id.pid, signal));
        if let Some((id, Ok(contents))) = id.map(|id| (id, stop.thread.signal_contents())) {
            let _ = stop.thread.set_signal_contents(self.requeued.deliver(id, signal, contents));
        }
    }

    /// The threads of a space that must receive more of their signals before it is let go.
    pub fn owed_signals(&self, id: SpaceId) -> Vec<i32> {
        self.requeued.shifted().filter(|thread| thread.space == id).map(|thread| thread.tid).collect()
    }

    /// Resumes a thread that has faulted in the agent's code, without the signal if the agent is prepared for it.
    pub fn on_agent_fault(&mut self, stop: Stop, signal: i32) {
        let resumption = match self.get(stop.tid) {
            Some(tracee) => faults::recover(tracee, stop, signal),
            None => Some((stop.thread, signal)),
        };
        resumption.into_iter().for_each(|(thread, signal)| self.resume(thread, signal));
    }

    /// Lets a thread run on, and receive `signal` unless that is 0.
    pub fn resume(&mut self, stopped: Stopped, signal: i32) {
        let Some(Tracee { thread, space }) = self.get(stopped.tid()) else { return stopped.resume(signal, false) };
        if thread.waiting.has_question() {
            thread.hold.want();
        }
        // Any stop uses up an interrupt. A thread that is leaving a firing needs none: it has to run first.
        if thread.hold.is_wanted() && !thread.hold.is_leaving() {
            ptrace::interrupt(thread.id.tid);
        }
        let syscalls = space.stops_at_syscalls || thread.needs_syscall_stops();
        if !syscalls {
            thread.call = Call::Outside;
        }
        stopped.resume(signal, syscalls);
    }

    /// Resumes a thread after the others that have stopped, since the kernel always reports the same ones first.
    pub fn resume_in_turn(&mut self, stopped: Stopped) {
        if self.has_one_thread() {
            return self.resume(stopped, 0);
        }
        stopped.acknowledge();
        self.served.push(stopped);
    }

    pub fn resume_served(&mut self) {
        std::mem::take(&mut self.served).into_iter().for_each(|thread| self.resume(thread, 0));
    }

    pub fn has_one_thread(&self) -> bool {
        self.threads.len() == 1
    }

    /// Lets a parked thread go on. It stays stopped if job control has stopped it, unless it `must_run`.
    pub fn unpark(&mut self, tid: i32, must_run: bool) {
        let Some(Tracee { thread, space }) = self.get(tid) else { return };
        thread.hold.lend(|parked| thread.waiting.ask_timeout(parked, &space.text));
        let Some(Parked { thread, group_stop }) = thread.hold.unpark() else { return };
        if group_stop && !must_run { thread.listen() } else { self.resume(thread, 0) }
    }

    /// Detaches a thread that has been removed, or arranges to if it has yet to stop. Such a one is made to forget its
    /// slot if that is `unmapped`.
    pub fn detach(&mut self, mut thread: Thread, unmapped: bool) {
        self.processes.remove(&thread.id.pid);
        let Some(parked) = thread.hold.unpark() else {
            self.abandoned.insert(thread.id.tid, unmapped);
            return;
        };
        if let Some(Ok(mut registers)) = thread.waiting.deadline.map(|_| parked.thread.registers()) {
            self.overlong.extend(thread.waiting.hand_back(&mut registers, thread.id));
            let _ = parked.thread.set_registers(&registers);
        }
        parked.thread.detach(0);
    }

    /// Keeps a `child` that cannot be traced from running until the space `of` its parent has gone.
    pub fn detach_after(&mut self, child: i32, of: SpaceId) {
        self.unfollowed.push((child, of));
    }

    /// Detaches those of such children whose time has come, or arranges to if they have yet to stop.
    pub fn detach_unfollowed(&mut self) {
        for (child, _) in self.unfollowed.extract_if(.., |(_, of)| !self.spaces.contains_key(of)) {
            match self.unclaimed.remove(&child) {
                Some((stopped, _)) => stopped.detach(0),
                None => _ = self.abandoned.insert(child, false),
            }
        }
    }

    /// The waits that detaching has lengthened, once no more spaces are being halted.
    pub fn take_overlong_waits(&mut self) -> Vec<Overlong> {
        if self.is_any_halting() { Vec::new() } else { std::mem::take(&mut self.overlong) }
    }

    /// Whether a thread has stopped that its parent has yet to report.
    pub fn is_unclaimed(&self, tid: i32) -> bool {
        self.unclaimed.contains_key(&tid)
    }

    /// Whether a thread is still to be detached, or a process is still to report its end. A thread that hangs in the kernel
    /// does not count unless it must forget its slot, since the helper's own end detaches it.
    pub fn has_stragglers(&self) -> bool {
        let hangs = |tid| procfs::Stat::of(tid).is_ok_and(|stat| stat.state == 'D');
        self.abandoned.iter().any(|(&tid, &had_slot)| had_slot || !hangs(tid)) || !self.processes.is_empty()
    }

    pub fn detach_unclaimed(&mut self) {
        self.unclaimed.drain().for_each(|(_, (stopped, _))| stopped.detach(0));
    }
}
