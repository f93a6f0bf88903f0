//! What the helper does when a thread stops outside a firing.

use std::cell::LazyCell;

use super::owners::Owners;
use super::steps::{self, AtHook};
use super::{changes, drivers, exec, family, flights, proc_probes, sampling, syscalls};
use crate::arch::agent::Zone;
use crate::arch::inject::Parked;
use crate::os::ptrace::{self, Cause, Report, signal_bit};
use crate::procfs::{self, Fields};
use crate::tracer::firing::Context;
use crate::tracer::tracees::{Purpose, Stop, Tracee, faults, moved};

/// The most stops served before the helper's other work gets a turn.
const STOPS_AT_ONCE: usize = 256;

/// Serves the threads that have stopped or ended. Returns whether there was any.
pub fn serve(owners: &mut Owners, may_have_reports: bool) -> bool {
    let mut count = 0;
    // With one thread, none can be kept waiting by another.
    let most = if owners.tracees.has_one_thread() { 1 } else { STOPS_AT_ONCE };
    // The kernel finds one thread's report at once, but looks through every thread to find any. So a halt of many threads
    // would take quadratic time if they were not asked for by name.
    for tid in owners.tracees.take_interrupted() {
        ptrace::peek_thread(tid).into_iter().for_each(|report| on_report(owners, report));
        count += 1;
    }
    while let Some(report) = (may_have_reports && count < most).then(ptrace::peek).flatten() {
        count += 1;
        on_report(owners, report);
    }
    owners.tracees.resume_served();
    count > 0
}

fn on_report(owners: &mut Owners, report: Report) {
    let (thread, cause) = match report {
        Report::Ended { tid, status } => return family::on_end(owners, tid, status),
        Report::Stopped(thread, cause) => (thread, cause),
    };
    let Some(stop) = owners.tracees.sift(thread, cause) else { return };
    log::debug!("thread {} has stopped at {:#x}: {cause:?}", stop.tid, stop.registers.pc());
    match cause {
        Cause::Exec => exec::on_exec(owners, stop),
        Cause::Trap { group_stop } => on_trap(owners, stop, group_stop),
        Cause::Signal(signal) => on_signal(owners, stop, signal),
        Cause::Syscall => syscalls::on_stop(owners, stop),
        Cause::Birth => family::on_birth(owners, stop),
        Cause::Exiting => family::on_exiting(owners, stop),
    }
    // A child may have reported its first stop before its parent reported the child.
    while let Some((stop, group_stop)) = owners.tracees.next_claimed() {
        on_trap(owners, stop, group_stop);
    }
}

/// The address of the breakpoint that the thread has just run, if it stands where that would leave it.
fn breakpoint_behind(tracee: &Tracee, stop: &Stop) -> Option<u64> {
    Some(stop.registers.breakpoint_address()).filter(|address| tracee.space.breakpoints.contains_key(address))
}

/// Parks a thread that has trapped, and lets it go on unless its space is being halted.
fn on_trap(owners: &mut Owners, mut stop: Stop, group_stop: bool) {
    let (tid, zone) = (stop.tid, owners.tracees.zone(&stop));
    let Some(tracee) = owners.tracees.get(tid) else { return };
    if group_stop {
        tracee.thread.hold.want();
    }
    tracee.thread.hold.seen(false);
    // A trap is reported before a signal, so the thread may have hit a breakpoint that it has yet to tell of.
    let has_pending_trap = |status: Fields| status.mask("SigPnd") & signal_bit(libc::SIGTRAP) != 0;
    if breakpoint_behind(&tracee, &stop).is_some() && Fields::status(tid).is_ok_and(has_pending_trap) {
        return stop.thread.resume(0, false);
    }
    let Tracee { thread, space } = tracee;
    if let Zone::Threshold(pc) = zone {
        stop.registers.set_pc(pc);
    }
    thread.waiting.run_again(&mut stop.registers);
    moved::end_postponement(thread, &stop);
    if std::mem::take(&mut thread.is_behind) {
        stop.registers.set_pc(space.catch_up(stop.registers.pc()));
    }
    if group_stop {
        thread.waiting.break_wait(&mut stop.registers);
    }
    let (id, may_run_on) = (thread.id.space, !thread.hold.is_wanted() && space.is_borrowed_by(thread));
    let lacks_slot = space.gives_slots() && thread.shared_slot().is_none();
    let needs_halt = lacks_slot && space.is_own_slot_base(stop.registers.slot_base());
    syscalls::settle(owners, &mut stop);
    steps::finish_jump(owners, &mut stop);

    let stopped = stop.commit();
    if owners.tracees.is_halting(id) || lacks_slot || group_stop {
        stopped.acknowledge();
    }
    let Some(tracee) = owners.tracees.get(tid) else { return };
    tracee.thread.hold.park(Parked { thread: stopped, group_stop });
    if needs_halt {
        return owners.tracees.halt(id, Purpose::Change);
    } else if lacks_slot {
        owners.gatherer().empty_private_slot(tid);
        let equipped = owners.tracees.with_threads(id, &[tid], |space, threads, setup| space.equip(threads, setup));
        if equipped.is_some_and(|result| result.is_err()) {
            // Another thread may be able to map the memory. If none is, the jumps must go.
            return owners.tracees.halt(id, Purpose::Change);
        }
    }
    if !owners.tracees.is_halting(id) || may_run_on {
        changes::unpark(owners, tid);
    }
}

fn on_signal(owners: &mut Owners, mut stop: Stop, signal: i32) {
    let (is_fault, zone) = (stop.is_fault(signal), owners.tracees.zone(&stop));
    let Some(tracee) = owners.tracees.get(stop.tid) else { return };
    if let Some(address) = breakpoint_behind(&tracee, &stop).filter(|_| is_fault && signal == libc::SIGTRAP) {
        return on_breakpoint(owners, stop, address, false);
    }
    tracee.thread.handlers.forget_at(stop.registers.sp());
    // If that cannot be read, a handler is assumed: a system call then ends once too often, but no wait runs over.
    let tid = stop.tid;
    let is_handled = LazyCell::new(|| procfs::has_handler(tid, signal).unwrap_or(true));
    match zone {
        Zone::Outside if is_fault => moved::show_own_address(tracee, &mut stop, signal),
        _ if is_fault => {
            flights::note_signal(owners, &stop, || *is_handled);
            return owners.tracees.on_agent_fault(stop, signal);
        }
        Zone::Threshold(pc) => stop.registers.set_pc(pc),
        _ => {}
    }
    owners.tracees.restore_order(&stop, signal);
    let is_sample = sampling::take_sample(owners, &stop, signal);
    let Some(mut tracee) = owners.tracees.get(stop.tid) else { return };
    tracee.thread.waiting.run_again(&mut stop.registers);
    if is_sample {
        syscalls::settle(owners, &mut stop);
        sampling::set_pulse_timer(owners, &mut stop);
        return owners.tracees.resume(stop.commit(), 0);
    }
    let cancels = moved::CANCELS.contains(&signal);
    if cancels && moved::postpone(&mut tracee, &stop, signal) {
        return owners.tracees.resume(stop.commit(), signal);
    }
    syscalls::settle(owners, &mut stop);
    syscalls::note_signal(owners, &stop, || *is_handled);
    sampling::note_signal(owners, &stop, signal);
    if let Some(tracee) = owners.tracees.get(stop.tid).filter(|_| cancels) {
        moved::show_own_call(tracee, &mut stop, signal);
    }
    flights::note_signal(owners, &stop, || *is_handled);
    proc_probes::fire_signal_send(owners, &stop, signal);
    owners.tracees.resume(stop.commit(), signal);
}

/// `looped` says that the thread has come back to its function's entry by a branch, and not by a call.
fn on_breakpoint(owners: &mut Owners, mut stop: Stop, address: u64, looped: bool) {
    let Some(Tracee { thread, space }) = owners.tracees.get(stop.tid) else { return };
    let (id, breakpoint) = (thread.id, space.breakpoints.get(&address).cloned());
    stop.registers.set_pc(address);
    let Some(breakpoint) = breakpoint else { return owners.tracees.resume(stop.commit(), 0) };
    faults::restore_mask(&stop.thread, libc::SIGTRAP);
    let hooks = breakpoint.hooks(&stop.registers, looped);
    for hook in &hooks {
        let (general, context) = (&stop.registers.general(), Context::Breakpoint(&stop.thread));
        let mut at_hook = AtHook { owners, id, hook, general, context };
        at_hook.look_ahead();
        at_hook.run();
    }
    if !owners.tracees.space(id.space).is_some_and(|space| breakpoint.pass(&mut stop.registers, &space.text)) {
        return owners.tracees.resume(stop.commit(), libc::SIGSEGV);
    }
    if let Some(entry) = breakpoint.loops_to.filter(|&entry| entry == stop.registers.pc()) {
        return on_breakpoint(owners, stop, entry, true);
    }
    let thread = stop.commit();
    if hooks.iter().any(|hook| hook.loader) {
        thread.acknowledge();
        owners.enabler().reconcile(id.space);
    }
    if hooks.iter().any(|hook| hook.asks) {
        thread.acknowledge();
        drivers::answer(owners, id, address);
    }
    owners.tracees.resume_in_turn(thread);
}
