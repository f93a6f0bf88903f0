//! System calls as the helper sees them: at stops, and where a site cannot see the whole of one.
//!
//! On the breakpoint engine every call stops its thread twice. On the jump engine the agent fires the probes, and the
//! helper adds only what never passes a site: the return of a call that a handler interrupts or of an exec that
//! succeeds, a restart after a handler, `rt_sigreturn`, and the calls that end a thread. The two give the same firings
//! in the same order.

use std::sync::atomic::Ordering::Relaxed;

use super::flights;
use super::owners::Owners;
use crate::agent::calls::{self, Note};
use crate::arch::agent::Zone;
use crate::arch::registers::Registers;
use crate::os::memory::Memory;
use crate::probe::{Proc, Trigger};
use crate::tracer::firing::Context;
use crate::tracer::thread::{Call, Restart, Thread};
use crate::tracer::tracees::{Stop, Tracee, moved};

const INTERRUPTED: i64 = -(libc::EINTR as i64);
/// Stands for the number of a call made through the processor's 32-bit interface, which has no probes.
const FOREIGN: i64 = i64::MIN;

pub fn on_stop(owners: &mut Owners, mut stop: Stop) {
    owners.tracees.get(stop.tid).into_iter().for_each(|tracee| moved::follow_handler(tracee, &mut stop));
    let zone = owners.tracees.zone(&stop);
    let Some(Tracee { thread, space }) = owners.tracees.get(stop.tid) else { return };
    thread.hold.seen(false);
    // A handler can return into the agent. Any other call there is the agent's own.
    let ends_handler = thread.call == Call::Inside(libc::SYS_rt_sigreturn);
    if zone != Zone::Outside && !ends_handler {
        return owners.tracees.resume(stop.thread, 0);
    }
    moved::end_postponement(thread, &stop);
    let (is_inside, fires) = (matches!(thread.call, Call::Inside(_)), space.stops_at_syscalls);
    if stop.registers.may_be_entering_syscall() && (!is_inside || stop.thread.is_entering() == Ok(true)) {
        let is_native = stop.registers.is_native_syscall(Memory(stop.tid));
        let number = if is_native { stop.registers.syscall().unwrap_or(-1) } else { FOREIGN };
        if thread.call.enter(number) {
            thread.waiting.deadline = None;
            if fires || number == libc::SYS_rt_sigreturn {
                fire(owners, &stop, number, None);
            }
        }
    } else if ends_handler {
        thread.call = Call::Outside;
        let (restarted, withheld) = thread.handlers.leave(stop.registers.pc(), stop.registers.sp());
        flights::release(thread, space, withheld, Some(&stop.registers));
        fire(owners, &stop, libc::SYS_rt_sigreturn, Some(stop.registers.syscall_result()));
        if let Some(number) = restarted.filter(|_| !fires) {
            // The kernel has taken the thread back to the instruction itself, which comes after its hook.
            fire_with(owners, stop.tid, &stop.registers.past_syscall(), number, None);
            note_return(owners, stop.tid, &stop.registers.past_syscall(), number);
        }
    } else {
        let withheld = thread.handlers.pass(stop.registers.sp());
        flights::release(thread, space, withheld, None);
        thread.call.exit();
        // The kernel restarts a call only on its way to a signal or a trap, and the signal that broke this one may
        // have gone to another thread. Without the trap, the program would see the restart code as its errno.
        if stop.registers.syscall_result() == INTERRUPTED {
            thread.hold.want();
        }
        settle(owners, &mut stop);
        super::exec::follow_unpacking(owners, &stop);
    }
    owners.tracees.resume_in_turn(stop.commit());
}

/// Decides whether the call that a thread is leaving has returned, or is to run again.
pub fn settle(owners: &mut Owners, stop: &mut Stop) {
    let Some(Tracee { thread, space }) = owners.tracees.get(stop.tid) else { return };
    thread.waiting.resume_wait(&mut stop.registers, thread.id.pid, thread.id.tid);
    if let Some(number) = stop.registers.syscall().filter(|_| stop.registers.will_restart()) {
        thread.call.restart(number);
    } else if let Some(number) = thread.call.finish() {
        let followed = thread.followed_call.take_if(|sp| *sp == stop.registers.sp());
        let returning =
            if space.stops_at_syscalls { Some(number) } else { followed.and_then(|sp| take_note(thread, sp)) };
        returning.into_iter().for_each(|number| fire(owners, stop, number, Some(stop.registers.syscall_result())));
    }
}

/// Takes from the thread's slot the number of the call that it is in, if that call's return is to fire.
fn take_note(thread: &Thread, sp: u64) -> Option<i64> {
    thread.shared_slot()?.calls.take(sp).filter(|note| note.fires_return).map(|note| note.number.into())
}

/// Has the return fire of a call that a thread is in, or is about to make again, without having passed its hook.
fn note_return(owners: &mut Owners, tid: i32, registers: &Registers, number: i64) {
    let Some(Tracee { thread, space }) = owners.tracees.get(tid) else { return };
    let Some(slot) = thread.shared_slot() else { return };
    // After a restart the thread's own note has the better number.
    let number = slot.calls.take(registers.sp()).map_or(number as u32, |note| note.number);
    slot.calls.put(registers.sp(), Note { number, fires_return: true });
    if space.lacks_return_at(registers.pc()) && owners.script.has(Trigger::syscall(number.into(), false)) {
        thread.followed_call = Some(registers.sp());
    }
}

/// Has a call that was under way in a parked thread, before it was hooked, fire its return.
pub fn note_call_under_way(owners: &mut Owners, tid: i32) {
    if let Some(thread @ &Thread { call: Call::Unsettled(number), .. }) = owners.tracees.thread(tid)
        && let Some(registers) = thread.registers()
    {
        note_return(owners, tid, &registers, number);
    }
}

/// Ends the call of a thread that is about to get a signal, if that `is_handled`.
pub fn note_signal(owners: &mut Owners, stop: &Stop, is_handled: impl FnOnce() -> bool) {
    let Some(Tracee { thread, space }) = owners.tracees.get(stop.tid) else { return };
    let (registers, at_sites) = (&stop.registers, space.syscalls.are_sites());
    let is_unsettled = matches!(thread.call, Call::Unsettled(_));
    if !(is_unsettled || at_sites) || !is_handled() {
        return;
    }
    thread.waiting.deadline = None;
    let stopped_in = thread.call.finish();
    thread.followed_call.take_if(|sp| *sp == registers.sp() && is_unsettled);
    if is_unsettled {
        thread.waiting.explain_eintr(registers.pc());
    }
    let noted = registers.syscall().filter(|_| at_sites).and_then(|_| take_note(thread, registers.sp()));
    let returning = if space.stops_at_syscalls { stopped_in } else { noted };
    if at_sites {
        let has = |number| [true, false].iter().any(|&entry| owners.script.has(Trigger::syscall(number, entry)));
        let restart = noted.or(stopped_in).filter(|&number| registers.may_restart_after_handler() && has(number));
        if restart.is_some() || has(libc::SYS_rt_sigreturn) {
            thread
                .handlers
                .enter(registers.sp(), restart.map(|number| Restart { pc: registers.on_return().pc(), number }));
        }
    }
    let result = if is_unsettled { INTERRUPTED } else { registers.syscall_result() };
    returning.into_iter().for_each(|number| fire(owners, stop, number, Some(result)));
}

/// Fires the entry of the call with which a thread is ending, if it is one that has no site.
pub fn on_exiting(owners: &mut Owners, stop: &Stop) {
    let at_sites = owners.tracees.get(stop.tid).is_some_and(|tracee| tracee.space.syscalls.are_sites());
    let Some(number @ (libc::SYS_exit | libc::SYS_exit_group)) = stop.registers.syscall() else { return };
    if at_sites && stop.registers.is_native_syscall(Memory(stop.tid)) {
        fire(owners, stop, number, None);
    }
}

/// The number of the exec that a thread has just done, if it was made at a site and its return is to fire.
pub fn exec_at_site(Tracee { thread, space }: &Tracee) -> Option<i64> {
    let note = thread.shared_slot().filter(|_| space.syscalls.are_sites())?.calls.latest()?;
    let is_exec = |number: &i64| [libc::SYS_execve, libc::SYS_execveat].contains(number);
    Some(note.number.into()).filter(is_exec).filter(|_| note.fires_return)
}

/// Fires the call's `return` probe if there is a `result`, and otherwise its `entry`.
pub fn fire(owners: &mut Owners, stop: &Stop, number: i64, result: Option<i64>) {
    fire_with(owners, stop.tid, &stop.registers, number, result);
}

fn fire_with(owners: &mut Owners, tid: i32, registers: &Registers, number: i64, result: Option<i64>) {
    let is_started = owners.tracees.thread(tid).is_some_and(|thread| owners.tracees.is_started(thread.id.pid));
    if number == FOREIGN || !(is_started || number == libc::SYS_execve) {
        return;
    }
    let values @ [.., error] = calls::given(number as u32, result.unwrap_or(0));
    let is_failed_exec = error != 0 && [libc::SYS_execve, libc::SYS_execveat].contains(&number);
    let failure = is_failed_exec.then_some(Trigger::Proc(Proc::ExecFailure));
    for trigger in [Trigger::syscall(number, result.is_none())].into_iter().chain(failure) {
        if let Some(slot) = result.filter(|_| owners.script.has(trigger)).and_then(|_| owners.tracees.slot(tid)) {
            slot.errno.store(error as u32, Relaxed);
        }
        owners.services().fire_event(tid, trigger, &registers.general(), Context::given(&values));
    }
}
