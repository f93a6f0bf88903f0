//! Answering the calls that agents leave in their mailboxes.

use std::sync::atomic::Ordering::SeqCst;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::owners::Owners;
use crate::agent::layout::CALL_FIRE;
use crate::arch::seccomp;
use crate::os::memory::Memory;
use crate::os::now;
use crate::tracer::firing::Context;
use crate::tracer::gathering::Source;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::tracees::Tracees;

pub struct Calls {
    /// The spaces with a call that has not been answered yet.
    postponed: Vec<SpaceId>,
    /// Whether an agent and the helper can run at once, so that either gains by spinning.
    polls: bool,
}

impl Calls {
    pub fn new() -> Calls {
        let cpus = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let usable = (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true)).count();
        Calls { postponed: Vec::new(), polls: usable > 1 }
    }

    pub fn are_waiting(&self) -> bool {
        !self.postponed.is_empty()
    }

    /// Answers the threads that wait on a call. Returns whether a bell had rung. The machine is too busy for spinning
    /// until the time `crowded_until`.
    pub fn serve(&mut self, owners: &mut Owners, crowded_until: u64) -> bool {
        let mut rung = Vec::new();
        for (id, space) in owners.tracees.spaces_mut() {
            let Some(header) = space.span.as_ref().map(|span| span.header()) else { continue };
            let bell = header.bell.load(SeqCst);
            if std::mem::replace(&mut space.heard, bell) != bell {
                header.polling.store((self.polls && now() >= crowded_until).into(), SeqCst);
                rung.push(id);
            }
        }
        let any = !rung.is_empty();
        rung.append(&mut self.postponed);
        rung.sort_unstable();
        rung.dedup();
        for id in rung {
            let threads = owners.tracees.threads_of(id);
            let calling = threads.filter(|thread| thread.shared_slot().is_some_and(|slot| slot.call().is_some()));
            for thread in Vec::from_iter(calling.map(|thread| thread.id)) {
                self.postponed.extend((!answer(owners, thread)).then_some(id));
            }
        }
        any
    }
}

/// Has the agents wake the helper again. Returns whether one has called without doing so.
pub fn stop_polling(tracees: &Tracees) -> bool {
    let headers = tracees.spaces().filter_map(|(_, space)| Some((space.heard, space.span.as_ref()?.header())));
    let unheard =
        headers.filter(|(heard, header)| header.polling.swap(0, SeqCst) != 0 && header.bell.load(SeqCst) != *heard);
    unheard.count() > 0
}

/// Returns false if the thread has to wait on for its answer.
fn answer(owners: &mut Owners, thread: ThreadId) -> bool {
    let Some(source) = owners.tracees.thread(thread.tid).and_then(Source::of) else { return true };
    match source.slot.call() {
        Some((CALL_FIRE, words)) => fire(owners, thread, &source, words),
        Some((call, words)) => owners.services().answer(&source, call, words),
        None => true,
    }
}

/// Runs a firing that a thread has handed over.
fn fire(owners: &mut Owners, id: ThreadId, source: &Source, [index, vtimestamp, cpu]: [u64; 3]) -> bool {
    let Some(space) = owners.tracees.space_mut(id.space) else { return true };
    let hook = space.hooks.get(&(index as u32)).map(|(_, hook)| hook.clone()).unwrap_or_default();
    let general = source.slot.general_registers();
    if hook.loader {
        owners.enabler().reconcile(id.space);
    } else if hook.sandbox && seccomp::is_installing_obstacle(&general, Memory(id.tid)) {
        space.bar(&std::io::Error::other(seccomp::OBJECTION));
        owners.enabler().reconcile(id.space);
    }
    let is_leaving = owners.tracees.thread(id.tid).is_some_and(|thread| thread.hold.is_leaving());
    if (hook.loader || hook.sandbox) && owners.tracees.is_halting(id.space) && !is_leaving {
        // The thread must not run on before the change is made, so the answer waits for its trap.
        return false;
    }
    let mut services = owners.services();
    services.fire_site(id.tid, &hook, &general, Context::HandedOver { vtimestamp, cpu });
    if hook.uses_globals() {
        services.lend_globals(id);
    }
    source.slot.answer(Ok(0));
    services.gatherer.send_surplus();
    true
}
