//! Signals that come between the jump of a tail call and the entry of the function that it leads to.
//!
//! If the handler jumps out, that entry would take the next call from the same instruction for the jump. A step before the
//! instruction prevents that, so the helper asks for one. Unless it is in place before the handler runs, the call's notes
//! are withheld, as [`crate::agent::tails`] describes, and the handler is followed to its `rt_sigreturn`.

use super::owners::Owners;
use crate::arch::registers::Registers;
use crate::tracer::ids::SpaceId;
use crate::tracer::space::Space;
use crate::tracer::thread::{Flight, Thread, Withheld};
use crate::tracer::tracees::{Stop, Tracee};

/// Withholds the tail calls of a thread that is about to get a signal, if that `is_handled`.
pub fn note_signal(owners: &mut Owners, stop: &Stop, is_handled: impl FnOnce() -> bool) -> Option<()> {
    let Tracee { thread, space } = owners.tracees.get(stop.tid)?;
    let slot = thread.slot.as_ref().filter(|slot| space.may_have_notes(slot) && is_handled())?;
    let (id, pc, sp) = (thread.id, stop.registers.pc(), stop.registers.sp());
    let flights = space.unguarded_flights(slot, sp);
    // While one handler is followed all must be, or the return of another would be taken for its own.
    if !flights.is_empty() || !thread.handlers.is_empty() {
        thread.handlers.withhold(space.original(pc).unwrap_or(pc), sp, &flights);
    }
    let mut needs_change = false;
    for &flight in &flights {
        space.with_chain(slot, flight.frame, |notes| notes.withhold(flight.frame));
        needs_change |= space.guard(flight);
    }
    if needs_change {
        owners.enabler().reconcile(id.space);
    }
    let waits = !flights.is_empty() && owners.tracees.is_halting(id.space);
    owners.tracees.space_mut(id.space).map(|space| space.flights.waiting.extend(waits.then_some(id.tid)))
}

fn release_one(thread: &Thread, space: &Space, Flight { frame, .. }: Flight, is_safe: bool) {
    thread.slot.as_ref().and_then(|slot| space.with_chain(slot, frame, |notes| notes.release(frame, is_safe)));
}

/// Releases the flights of handlers that are no longer followed. If one has `returned`, those are the thread's registers.
pub fn release(thread: &Thread, space: &Space, withheld: Vec<Withheld>, returned: Option<&Registers>) {
    for Withheld { flight, pc, sp } in withheld {
        // A handler can send its thread elsewhere. Only the helper sends it to a trampoline.
        let goes_on = returned.is_some_and(|at| at.sp() == sp && (at.pc() == pc || space.is_ours(at.pc())));
        release_one(thread, space, flight, goes_on);
    }
}

/// Notes that a change must wait while its `blockers` run on, with any handlers that they have.
pub fn note_blockers(owners: &mut Owners, id: SpaceId, blockers: &[i32]) {
    let Some(space) = owners.tracees.space_mut(id) else { return };
    space.flights.waiting.retain(|tid| !blockers.contains(tid));
}

/// Releases the flights whose call instructions a change has hooked before their handlers began.
pub fn note_change(owners: &mut Owners, id: SpaceId) {
    let Some(space) = owners.tracees.space_mut(id) else { return };
    space.find_hooked_calls();
    for tid in std::mem::take(&mut space.flights.waiting) {
        let Some(Tracee { thread, space }) = owners.tracees.get(tid) else { continue };
        for flight in thread.handlers.take_flights(|flight| space.flights.is_guarded(flight)) {
            release_one(thread, space, flight, true);
        }
    }
}
