//! `wall-once`, which fires in each thread of a process while all of them are parked, and so sees one instant.

use super::sleeper::{Look, Visit};
use crate::os::pause;
use crate::probe::Trigger;
use crate::procfs;
use crate::tracer::firing::{Context, Glimpse};
use crate::tracer::helper::owners::Owners;
use crate::tracer::helper::sampling::program_registers;
use crate::tracer::ids::SpaceId;

const ATTEMPTS: u64 = 1000;

/// Fires the probe in a space, if it is still to fire there.
pub fn fire(owners: &mut Owners, id: SpaceId) {
    if owners.awaiting_once.take_if(|awaiting| *awaiting == id).is_none() {
        return;
    }
    for tid in owners.tracees.space(id).map(|space| space.threads.clone()).unwrap_or_default() {
        let Some(tracee) = owners.tracees.get(tid) else { continue };
        let Some((parked, registers)) = tracee.thread.hold.parked().zip(tracee.thread.registers()) else {
            fire_for_sleeper(owners, id, tid);
            continue;
        };
        let state = if parked.group_stop {
            'T'
        } else if registers.will_restart() || registers.is_rewound() {
            'S'
        } else {
            'R'
        };
        // A thread may not have got back into its wait since the last halt.
        let registers = if registers.is_rewound() { registers.past_syscall() } else { registers };
        let general = program_registers(tracee.space, tid, &registers).map_or(registers.general(), |(it, _)| it);
        owners.services().fire_event(
            tid,
            Trigger::WallOnce,
            &general,
            Context::Sample(&Glimpse::new(state, Vec::new())),
        );
        owners.gatherer().send_surplus();
    }
}

/// A thread in an uninterruptible sleep cannot be parked.
fn fire_for_sleeper(owners: &mut Owners, id: SpaceId, tid: i32) {
    let Some(mut visit) = Visit::new(owners, id, Trigger::WallOnce) else { return };
    // If it has just woken, it is about to stop.
    let look = |round| {
        pause(round);
        if let Look::Asleep(sight) = visit.look(owners, tid, None) { Some(sight) } else { None }
    };
    let Some(sight) = (0..ATTEMPTS).find_map(look) else {
        if !procfs::has_ended(tid) {
            owners.outbox.notice(format!("`wall-once` has left out thread {tid}, which could not be stopped or read"));
        }
        return;
    };
    visit.borrow_slots(owners, [tid].into_iter());
    visit.fire(owners, tid, &sight, || 1);
    visit.end();
}
