//! What is done to an address space once all its threads are parked: changing its probes, or letting it go.

use super::owners::Owners;
use super::{drivers, family, flights, proc_probes, sampling, syscalls};
use crate::arch::registers;
use crate::os::ptrace;
use crate::procfs;
use crate::tracer::ids::SpaceId;
use crate::tracer::jump::Registrar;
use crate::tracer::space::{Outcome, Space};
use crate::tracer::tracees::Purpose;
use crate::tracer::{Engine, warden};

/// Acts on each space whose threads are all parked. Returns whether there was one.
pub fn advance(owners: &mut Owners) -> bool {
    let halted = owners.tracees.halted();
    for &(id, purpose) in &halted {
        let Some((pid, tids)) = owners.tracees.space(id).map(|space| (space.pid, space.threads.clone())) else {
            continue;
        };
        match purpose {
            Purpose::Change => change(owners, id, pid, &tids),
            Purpose::Release => let_go(owners, id, pid, &tids),
        }
    }
    owners.tracees.detach_unfollowed();
    warden::leave(owners.tracees.take_overlong_waits());
    !halted.is_empty()
}

/// Lets a parked thread go on, once the probes of its start have fired if it is new.
pub fn unpark(owners: &mut Owners, tid: i32) {
    proc_probes::fire_start(owners, tid);
    sampling::equip(owners, tid);
    owners.tracees.unpark(tid, false);
}

/// A failure is nobody's concern if every thread is being killed.
fn is_any_alive(tids: &[i32]) -> bool {
    tids.iter().any(|&tid| ptrace::is_alive(tid))
}

fn change(owners: &mut Owners, id: SpaceId, pid: i32, tids: &[i32]) {
    owners.enabler().prepare(id);
    if owners.tracees.space(id).is_some_and(|space| space.probes.for_tasks) {
        // The variables of its tasks are among the globals, so a copy that may only be read no longer serves.
        owners.globals.recall_replicas(&mut owners.tracees);
    }
    // Threads may be about to trade their private slots for shared ones.
    tids.iter().for_each(|&tid| owners.gatherer().empty_private_slot(tid));
    owners.services().recall_outgrown_globals(id);
    // A breakpoint is fatal once the helper is gone, so a process that was running before gets one only on request.
    let breakpoints = match owners.config.engine {
        Engine::Auto => owners.tracees.process(pid).is_some_and(|process| owners.commands.has(process.root)),
        engine => engine == Engine::Breakpoint,
    };
    let patient = owners.tracees.is_patient(id);
    let outcome = owners.tracees.with_threads(id, tids, |space, threads, setup| {
        threads.iter_mut().for_each(|thread| thread.is_behind |= !thread.is_parked());
        space.install(threads, breakpoints, setup, patient).or_else(|error| {
            log::warn!("no more jumps in process {pid}: {error}");
            space.bar(&error);
            space.install(threads, breakpoints, setup, false)
        })
    });
    match outcome {
        Some(Ok(Outcome::Done(shortfalls))) => {
            flights::note_change(owners, id);
            owners.enabler().report(pid, shortfalls)
        }
        Some(Ok(Outcome::Blocked(blockers))) => {
            flights::note_blockers(owners, id, &blockers);
            return owners.tracees.nudge(id, &blockers);
        }
        Some(Err(error)) if is_any_alive(tids) => {
            owners.outbox.fail(format!("cannot enable probes in {}: {error}", procfs::describe(pid)))
        }
        _ => {}
    }
    owners.tracees.space(id).into_iter().for_each(Space::publish_gates);
    owners.enabler().choose_syscall_stops(id);
    if owners.tracees.space(id).is_some_and(|space| space.syscalls.are_sites()) {
        tids.iter().for_each(|&tid| syscalls::note_call_under_way(owners, tid));
    }
    drivers::after_change(&mut owners.tracees, id, tids);
    log::debug!("process {pid} has been changed");
    super::wall::once::fire(owners, id);
    owners.tracees.end_halt(id);
    tids.iter().for_each(|&tid| unpark(owners, tid));
    owners.enabler().advise(id);
}

/// Takes everything out of a parked space and detaches its threads.
fn let_go(owners: &mut Owners, id: SpaceId, pid: i32, tids: &[i32]) {
    let owed = owners.tracees.owed_signals(id);
    if !owed.is_empty() && owners.tracees.is_patient(id) {
        return owners.tracees.nudge(id, &owed);
    }
    let is_open = tids.first().is_some_and(|&tid| !procfs::is_closed(tid));
    if is_open && owners.tracees.space(id).is_some_and(|space| space.modules().next().is_some()) {
        // A library may have gone since its linker last said so.
        owners.enabler().rescan(id);
    }
    owners.sampler.release(&mut owners.tracees, pid, tids);
    owners.services().recall_globals(id);
    let restored = owners.tracees.with_threads(id, tids, |space, threads, setup| {
        space.want_nothing();
        space.install(threads, false, setup, false)
    });
    if let Some(Err(error)) = restored
        && is_any_alive(tids)
    {
        let process = procfs::describe(pid);
        owners.outbox.fail(format!("cannot take every probe out of {process}: {error}; trace it again to retry"));
    }
    tids.iter().for_each(|&tid| owners.gatherer().empty_slot(tid));
    owners.gatherer().collect_strays(id);
    let span = owners.tracees.space(id).and_then(|space| space.span.as_ref());
    let had_agent = span.is_some();
    owners.registrars.extend(span.and_then(|span| span.registrar).filter(Registrar::may_be_alive));
    let unparked = owners.tracees.threads_of(id).filter(|thread| !thread.is_parked()).map(|thread| thread.id.tid);
    let in_vfork = Vec::from_iter(unparked.filter(|&tid| registers::awaits_child(tid)));
    owners.tracees.with_threads(id, tids, |space, threads, _| space.dismiss_agent(threads));
    for &tid in tids {
        let thread = family::remove_thread(owners, tid);
        thread.into_iter().for_each(|thread| owners.tracees.detach(thread, had_agent && in_vfork.contains(&tid)));
    }
    log::debug!("process {pid} has been released");
}
