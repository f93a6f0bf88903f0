//! Firing the `profile` probes in a thread that the kernel has stopped for them.

use std::time::Duration;

use super::owners::Owners;
use super::sampler::{Origin, is_sample};
use crate::arch::abi::{General, PC};
use crate::arch::agent::AGENT;
use crate::arch::cpu_timer::SIGNAL;
use crate::arch::registers::Registers;
use crate::os::memory::Memory;
use crate::os::ptrace;
use crate::probe::Trigger;
use crate::procfs;
use crate::tracer::firing::{Context, Glimpse};
use crate::tracer::ids::ThreadId;
use crate::tracer::space::Space;
use crate::tracer::tracees::{Purpose, Stop};

/// The registers as the program's own code has them, and where it had been. There are none while a hook saves or
/// restores them.
pub fn program_registers(space: &Space, tid: i32, registers: &Registers) -> Option<(General, Origin)> {
    let mut general = registers.general();
    if space.is_ours(general[PC]) {
        match AGENT.interrupted_hook(space.span.as_ref()?.base, registers, Memory(tid)) {
            Some((saved, hook)) => {
                (general, general[PC]) = (saved, space.hooks.get(&hook)?.0);
                return Some((general, Origin::OwnCode));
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
    if signal == libc::SIGIO && owners.sampler.has_counter(stop.tid) {
        // A program that has no handler expects none, and would die of it.
        let is_from_kernel = stop.thread.signal().is_ok_and(|info| info.code == libc::SI_KERNEL);
        return is_from_kernel && procfs::has_handler(stop.tid, signal).is_ok_and(|has| !has);
    }
    let info = (signal == SIGNAL).then(|| stop.thread.signal().ok()).flatten().filter(is_sample);
    let (Some(info), Some(tracee)) = (info, owners.tracees.get(stop.tid)) else { return false };
    let (id, place) = (tracee.thread.id, program_registers(tracee.space, stop.tid, &stop.registers));
    let origin = place.map_or(Origin::OwnCode, |(_, origin)| origin);
    let due = owners.sampler.take(&mut owners.tracees, id, &info, Some(origin).filter(|_| !owners.looks.has(id.tid)));
    if owners.sampler.is_in_step(id.tid) && owners.sampler.pacing.note_in_step(id.tid) {
        owners.outbox.notice_once(format!("in step {}", id.pid), || {
            format!(
                "a thread of {} works in step with the scheduler's ticks, at which it is sampled, so its functions may \
                 get each other's share; for exact samples, allow `perf_event_open`",
                procfs::describe(id.pid)
            )
        });
    }
    if let Some((general, _)) = place {
        fire(owners, id, &general, due);
    }
    true
}

/// Fires the probes of each period that is `due` so many times, in a thread that is held with these registers.
pub fn fire(owners: &mut Owners, id: ThreadId, general: &General, due: Vec<(u64, u64)>) {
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
