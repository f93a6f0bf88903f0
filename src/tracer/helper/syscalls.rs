//! System-call stops: the `syscall` provider, and calls that a stop has interrupted.

use std::sync::atomic::Ordering::Relaxed;

use super::owners::Owners;
use crate::arch::agent::Zone;
use crate::probe::Trigger;
use crate::procfs;
use crate::tracer::firing::Context;
use crate::tracer::thread::Call;
use crate::tracer::tracees::{Stop, Tracee, moved};

pub fn on_stop(owners: &mut Owners, mut stop: Stop) {
    owners.tracees.get(stop.tid).into_iter().for_each(|tracee| moved::follow_handler(tracee, &mut stop));
    let zone = owners.tracees.zone(&stop);
    let Some(Tracee { thread, .. }) = owners.tracees.get(stop.tid) else { return };
    thread.hold.seen(false);
    if zone != Zone::Outside {
        return owners.tracees.resume(stop.thread, 0);
    }
    let is_inside = matches!(thread.call, Call::Inside(_));
    if stop.registers.may_be_entering_syscall() && (!is_inside || stop.thread.is_entering() == Ok(true)) {
        let number = stop.registers.syscall().unwrap_or(-1);
        if thread.call.enter(number) {
            thread.waiting.deadline = None;
            fire(owners, &stop, number, None);
        }
    } else {
        thread.call.exit();
        // The kernel restarts a call only on its way to a signal or a trap, and the signal that broke this one may
        // have gone to another thread. Without the trap, the program would see the restart code as its errno.
        if stop.registers.syscall_result() == -i64::from(libc::EINTR) {
            thread.hold.want();
        }
        settle(owners, &mut stop);
    }
    owners.tracees.resume_in_turn(stop.commit());
}

/// Decides whether the call that a thread is leaving has returned, or is to run again.
pub fn settle(owners: &mut Owners, stop: &mut Stop) {
    let Some(Tracee { thread, .. }) = owners.tracees.get(stop.tid) else { return };
    thread.waiting.resume_wait(&mut stop.registers, thread.id.pid, thread.id.tid);
    if let Some(number) = stop.registers.syscall().filter(|_| stop.registers.will_restart()) {
        thread.call.restart(number);
    } else if let Some(number) = thread.call.finish() {
        fire(owners, stop, number, Some(stop.registers.syscall_result()));
    }
}

/// Ends the interrupted call of a thread that is about to run a handler for `signal`.
pub fn note_signal(owners: &mut Owners, stop: &Stop, signal: i32) {
    let Some(Tracee { thread, space }) = owners.tracees.get(stop.tid) else { return };
    let is_followed = space.stops_at_syscalls || thread.waiting.deadline.is_some();
    // If that cannot be read, a handler is assumed: the call then ends once too often, but no wait runs over.
    let has_handler = || procfs::has_handler(stop.tid, signal).unwrap_or(true);
    if matches!(thread.call, Call::Unsettled(_)) && is_followed && has_handler() {
        thread.waiting.deadline = None;
        thread.call.finish().into_iter().for_each(|number| fire(owners, stop, number, Some(-i64::from(libc::EINTR))));
    }
}

/// Fires the call's `return` probe if there is a `result`, and otherwise its `entry`.
fn fire(owners: &mut Owners, stop: &Stop, number: i64, result: Option<i64>) {
    let trigger = Trigger::Syscall { number: number as u32, entry: result.is_none() };
    let is_started = owners.tracees.thread(stop.tid).is_some_and(|thread| owners.tracees.is_started(thread.id.pid));
    if !owners.script.has(trigger) || !(is_started || number == libc::SYS_execve) {
        return;
    }
    let error = result.filter(|result| (-4095..0).contains(result));
    if let Some(slot) = result.and_then(|_| owners.tracees.slot(stop.tid)) {
        slot.errno.store(error.map_or(0, |error| -error as u32), Relaxed);
    }
    let value = if error.is_some() { -1 } else { result.unwrap_or(0) } as u64;
    owners.services().fire_event(stop.tid, trigger, &stop.registers.general(), Context::given(&[value]));
}
