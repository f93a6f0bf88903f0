//! Polling the providers' drivers, bringing them their threads' questions, and waiting for them.

use super::owners::Owners;
use crate::address::Address;
use crate::os::{MILLISECOND, now};
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::space::ParkedSpace;
use crate::tracer::tracees::Tracees;

/// The longest that the front is kept waiting for drivers to switch probes on.
pub const ENABLING_PATIENCE: u64 = 10_000 * MILLISECOND;
/// The longest that a release waits for them to take everything out.
pub const RELEASE_PATIENCE: u64 = 3000 * MILLISECOND;

/// When a driver is next to be polled.
pub fn due(tracees: &Tracees) -> u64 {
    tracees.spaces().filter_map(|(_, space)| space.drivers.due()).min().unwrap_or(u64::MAX)
}

/// Polls those whose time has come. Returns whether that has started a change.
pub fn serve(owners: &mut Owners) -> bool {
    let is_due = |due| due <= now();
    let spaces = owners.tracees.spaces().filter(|(_, space)| space.drivers.due().is_some_and(is_due));
    Vec::from_iter(spaces.map(|(id, _)| id)).into_iter().filter(|&id| catch_up(owners, id)).count() > 0
}

fn catch_up(owners: &mut Owners, id: SpaceId) -> bool {
    let needs_change = owners.enabler().poll_drivers(id);
    if needs_change {
        owners.enabler().reconcile(id);
    }
    if !owners.tracees.is_halting(id) && owners.tracees.space(id).is_some_and(|it| it.drivers.awaits_patches()) {
        // Its sites were in place already.
        owners.tracees.with_drivers(id, |drivers, scene| drivers.note_installed(scene));
    }
    needs_change
}

/// Serves a thread that waits at a driver's question.
pub fn answer(owners: &mut Owners, thread: ThreadId, at: u64) {
    owners.tracees.with_drivers(thread.space, |drivers, scene| drivers.answer(thread.tid, Address(at), scene));
    catch_up(owners, thread.space);
}

/// Gives the drivers of a space that has just been changed their turn, while its threads are still parked.
pub fn after_change(tracees: &mut Tracees, id: SpaceId, tids: &[i32]) {
    let Some(scene) = tracees.scene(id).filter(|_| has_any(tracees, id)) else { return };
    tracees.with_threads(id, tids, |space, threads, _| {
        let mut drivers = std::mem::take(&mut space.drivers);
        drivers.note_installed(&scene);
        drivers.while_parked(&mut ParkedSpace { space, threads }, &scene);
        space.drivers = drivers;
    });
}

fn has_any(tracees: &Tracees, id: SpaceId) -> bool {
    tracees.space(id).is_some_and(|space| space.drivers.due().is_some())
}

/// Asks the drivers of these spaces to take everything out.
pub fn retire(owners: &mut Owners, spaces: &[SpaceId]) {
    for &id in spaces {
        owners.tracees.space_mut(id).into_iter().for_each(|space| space.drivers.retire());
        if has_any(&owners.tracees, id) {
            owners.enabler().instruct_drivers(id);
            owners.enabler().reconcile(id);
        }
    }
}

/// Whether a driver in one of these spaces has yet to do what was last asked of it.
pub fn are_busy(tracees: &Tracees, spaces: &[SpaceId]) -> bool {
    spaces.iter().filter_map(|&id| tracees.space(id)).any(|space| space.drivers.is_busy())
}
