//! The `profile` probes.
//!
//! The helper runs when the target sleeps, so it cannot choose a fair instant for a sample. The kernel does, and stops
//! the thread there with a signal that the program never gets. A thread has up to two of these sources:
//!
//! - A [pulse](crate::agent::pulse), which is exact and needs no privilege. It does need hooks around every system call.
//! - Without that, a [`Counter`](crate::os::counter::Counter) if `perf_event_open` is allowed. It is exact too, but covers
//!   only the thread's own code.
//! - *Ticks*, from a timer on its CPU clock, which expires only at the scheduler's ticks. The kernel sends its signal as
//!   the thread returns to its own code, so it breaks no system call. Ticks start a pulse that no hook has started, say
//!   where the time went that a counter has not covered, or else are the samples themselves.
//!
//! A killed helper leaves the timers behind. Their signals are ignored or have a handler that does nothing, and the next
//! run deletes them: when it hears from one, or else as it lets the process go.

mod account;
mod pulses;
mod sampler;
mod weights;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub use self::account::Origin;
pub use self::sampler::Sampler;
use super::owners::Owners;
use crate::agent::pulse::Place;
use crate::arch::abi::{General, PC};
use crate::arch::agent::AGENT;
use crate::arch::cpu_timer::{SIGNAL, SIGNALS, is_sample};
use crate::arch::inject::aside;
use crate::arch::registers::Registers;
use crate::os::memory::Memory;
use crate::os::now;
use crate::os::ptrace::{self, signal_bit};
use crate::probe::Trigger;
use crate::procfs;
use crate::tracer::firing::{Context, Glimpse};
use crate::tracer::ids::ThreadId;
use crate::tracer::space::Space;
use crate::tracer::tracees::{Purpose, Stop, Tracee};

/// The registers as the program's own code has them, and where it had been. There are none while a hook saves or
/// restores them.
pub fn program_registers(space: &Space, tid: i32, registers: &Registers) -> Option<(General, Origin)> {
    let mut general = registers.general();
    if space.is_ours(general[PC]) {
        match AGENT.interrupted_hook(space.span.as_ref()?.base, registers, Memory(tid)) {
            Some((saved, hook)) => {
                let (pc, hook) = space.hooks.get(&hook)?;
                (general, general[PC]) = (saved, *pc);
                return Some((general, if hook.syscall.is_some() { Origin::Bracket } else { Origin::OwnCode }));
            }
            None => general[PC] = space.original(general[PC])?,
        }
    }
    let origin = match registers.syscall() {
        Some(_) => Origin::SystemCall,
        None if registers.is_resuming() => Origin::Unfinished,
        None => Origin::OwnCode,
    };
    Some((general, origin))
}

/// Fires the probes that are due, if the `signal` that a thread has stopped for is a sample's. Returns whether it is,
/// in which case the program must not get it.
pub fn take_sample(owners: &mut Owners, stop: &Stop, signal: i32) -> bool {
    if signal == libc::SIGIO && owners.sampler.account(stop.tid).is_some_and(|account| account.has_counter()) {
        // The kernel sends this if it has no room to queue a counter's signal.
        // A program that has no handler expects none, and would die of it.
        let is_from_kernel = stop.thread.signal().is_ok_and(|info| info.code == libc::SI_KERNEL);
        return is_from_kernel && procfs::has_handler(stop.tid, signal).is_ok_and(|has| !has);
    }
    let info = SIGNALS.contains(&signal).then(|| stop.thread.signal().ok()).flatten().filter(is_sample);
    let (Some(info), Some(tracee)) = (info, owners.tracees.get(stop.tid)) else { return false };
    let (id, place) = (tracee.thread.id, program_registers(tracee.space, stop.tid, &stop.registers));
    if signal != SIGNAL && tracee.thread.shared_slot().is_some_and(|slot| slot.pulse.place() == Place::BareCall) {
        // The signal came during the hook, which has therefore unblocked it for a call that must not see that.
        pulses::restore_mask(&stop.thread, signal);
    }
    let origin = place.map_or(Origin::OwnCode, |(_, origin)| origin);
    let weight = owners.sampler.weigh(&mut owners.tracees, id, &info, origin);
    if owners.sampler.account(id.tid).is_some_and(|account| account.is_in_step()) {
        owners.outbox.notice_once(format!("in step {}", id.pid), || {
            format!(
                "a thread of {} works in step with the scheduler's ticks, at which it is sampled, so its functions may \
                 get each other's share; for exact samples, use the jump engine or allow `perf_event_open`",
                procfs::describe(id.pid)
            )
        });
    }
    if let Some(((general, _), weight)) = place.zip(weight) {
        fire(owners, id, &general, weight);
    }
    true
}

/// Fires the probes for so many instants of a thread's pulse, which have come in the system call that it has just left.
pub fn take_samples_of_call(owners: &mut Owners, id: ThreadId, general: &General, count: u64) {
    let weight = account::time_of(count, owners.sampler.interval().unwrap_or(0));
    fire(owners, id, general, weight);
}

/// Has a thread that has stopped for a sample set its pulse's timer as it goes on.
pub fn set_pulse_timer(Owners { sampler, tracees, .. }: &mut Owners, stop: &mut Stop) -> Option<()> {
    // If a call is to be made again, the hook after it will see to the timer.
    let (delay, settings) = sampler.account(stop.tid)?.take_delay().filter(|_| !stop.registers.will_restart())?;
    let Tracee { thread, space } = tracees.get(stop.tid)?;
    let (slot, signal) = thread.shared_slot().zip(sampler.pulse_signal(thread.id.pid))?;
    let entry = space.span.as_ref()?.base + AGENT.aside;
    aside::set_timers(&stop.thread, &mut stop.registers, (slot, slot.address?), entry, settings);
    slot.deferred.fetch_or(signal_bit(signal), SeqCst);
    slot.pulse.move_to(Place::OwnCode);
    slot.pulse.note_timer(now(), Some(delay));
    Some(())
}

/// Prepares a thread that has a pulse for one of the program's own signals.
pub fn note_signal(Owners { sampler, tracees, .. }: &mut Owners, stop: &Stop, signal: i32) -> Option<()> {
    let Tracee { thread, space } = tracees.get(stop.tid)?;
    let (id, registers) = (thread.id, &stop.registers);
    let (own, pulse) = (sampler.pulse_signal(id.pid)?, &thread.shared_slot()?.pulse);
    let has_call_ahead =
        registers.syscall().is_none() || registers.may_restart_after_handler() || space.is_ours(registers.pc());
    if signal == own {
        // The kernel queues it again if the thread would have had it blocked.
        pulses::restore_mask(&stop.thread, own);
        sampler.suspend_pulses(tracees, id);
    } else if matches!(pulse.place(), Place::OpenCall | Place::CoveredCall) && has_call_ahead {
        // The handler's own calls may set the timer, and it returns to a call that has already passed its hook.
        stop.thread.set_signal_mask(stop.thread.signal_mask().ok()? | signal_bit(own)).ok()?;
        pulse.move_to(Place::CoveredCall);
    }
    Some(())
}

/// Fires the probes for a sample that stands for so much CPU time, in a thread that is held with these registers.
fn fire(owners: &mut Owners, id: ThreadId, general: &General, weight: u64) {
    let due = owners.sampler.account(id.tid).map(|account| account.credit(weight)).unwrap_or_default();
    let glimpse = Glimpse::new('R', Vec::new());
    for (period, times) in due.into_iter().filter(|&(_, times)| times > 0) {
        super::wall::pay(owners, id, period, general);
        let trigger = Trigger::Profile(Duration::from_nanos(period));
        (0..times).for_each(|_| owners.services().fire_event(id.tid, trigger, general, Context::Sample(&glimpse)));
    }
}

/// Has every process sampled for these `periods`, the shortest first.
pub fn follow(owners: &mut Owners, periods: &[u64]) {
    if owners.sampler.set_periods(periods) {
        let started = owners.tracees.spaces().filter(|(_, space)| owners.tracees.is_started(space.pid));
        Vec::from_iter(started.map(|(id, _)| id)).into_iter().for_each(|id| owners.tracees.halt(id, Purpose::Change));
    }
}

/// Readies a parked thread, and the others of its process, to be sampled.
pub fn equip(owners: &mut Owners, tid: i32) {
    let Owners { sampler, tracees, outbox, .. } = owners;
    sampler.unblock(tracees, tid);
    sampler.pace(tracees, tid);
    if let Err(why) = sampler.equip(tracees, tid)
        && let Some(pid) =
            tracees.thread(tid).map(|thread| thread.id.pid).filter(|_| sampler.is_on() && ptrace::is_alive(tid))
    {
        let text = format!("`profile` and `wall` probes cannot sample {}: {why}", procfs::describe(pid));
        // One sandboxed child does not end the profile of a whole family.
        if tracees.is_named(pid) { outbox.fail(text) } else { outbox.notice_once(format!("sample {pid}"), || text) }
    }
}
