//! Answering the calls that agents leave in their mailboxes.

use std::sync::atomic::Ordering::SeqCst;

use super::owners::Owners;
use super::steps::AtHook;
use super::{drivers, guards, sampling};
use crate::agent::layout::{CALL_FIRE, CALL_SAMPLE, CALL_SIGNAL};
use crate::arch::abi::{General, PC};
use crate::os::now;
use crate::os::parallel::has_spare_core;
use crate::tracer::firing::Context;
use crate::tracer::gathering::Source;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::script::{Hook, SyscallHook};
use crate::tracer::tracees::Tracees;

#[derive(Default)]
pub struct Calls {
    /// The spaces with a call that has not been answered yet.
    postponed: Vec<SpaceId>,
}

impl Calls {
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
                header.polling.store((has_spare_core() && now() >= crowded_until).into(), SeqCst);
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
        Some((CALL_FIRE, words)) => hand_over(owners, thread, &source, words),
        Some((CALL_SAMPLE, [count, ..])) => {
            sampling::take_samples_of_call(owners, thread, &source.slot.general_registers(), count);
            source.slot.answer(Ok(0));
            true
        }
        Some((CALL_SIGNAL, _)) => {
            owners.sampler.suspend_pulses(&mut owners.tracees, thread);
            guards::may_go_on(&owners.tracees, thread).then(|| source.slot.answer(Ok(0))).is_some()
        }
        Some((call, words)) => owners.services().answer(&source, call, words),
        None => true,
    }
}

/// Serves a hook that a thread has handed over.
fn hand_over(owners: &mut Owners, id: ThreadId, source: &Source, [index, first, second]: [u64; 3]) -> bool {
    let Some(space) = owners.tracees.space(id.space) else { return true };
    let hook = space.hooks.get(&(index as u32)).map(|(_, hook)| hook.clone()).unwrap_or_default();
    let pool = source.slot.pool().filter(|_| hook.uses_globals() || hook.step.is_some());
    if let Some(errand) = pool.and_then(|pool| pool.errand(id.tid)) {
        // The globals could not be lent the last time, or the notes moved, for want of this memory.
        source.slot.send_on(errand);
        return true;
    }
    let general = source.slot.general_registers();
    let answer = match hook.syscall {
        Some(SyscallHook::Before { .. }) => guards::before_call(owners, id, &general, first != 0),
        Some(SyscallHook::After { number, .. }) => {
            guards::after_eintr(owners, id, &general, number.or(first.try_into().ok())).map(u64::from)
        }
        None => fire(owners, id, &hook, &general, Context::HandedOver { vtimestamp: first, cpu: second }),
    };
    answer.inspect(|&answer| source.slot.answer(Ok(answer)));
    owners.gatherer().send_surplus();
    answer.is_some()
}

/// Gives `None` if the thread has to wait on.
fn fire(owners: &mut Owners, id: ThreadId, hook: &Hook, general: &General, context: Context) -> Option<u64> {
    if hook.loader {
        owners.enabler().reconcile(id.space);
    }
    if hook.asks {
        drivers::answer(owners, id, general[PC]);
    }
    let mut at_hook = AtHook { owners, id, hook, general, context };
    at_hook.look_ahead();
    if hook.holds_thread() || hook.step.is_some() {
        guards::may_go_on(&at_hook.owners.tracees, id).then_some(())?;
    }
    at_hook.run();
    if hook.uses_globals() {
        owners.services().lend_globals(id, hook);
    }
    Some(0)
}
