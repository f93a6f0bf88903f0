//! Parking every thread of an address space, to change its code or to let it go.
//!
//! The helper does not wait for this: it asks each thread to trap, serves the others meanwhile, and acts when the last
//! one is parked.

use std::time::Duration;

use super::{Phase, Tracees};
use crate::os::{MILLISECOND, now, ptrace};
use crate::procfs::{self, Stat};
use crate::tracer::ids::SpaceId;
use crate::tracer::space::{SlotSetup, Space};
use crate::tracer::thread::Thread;

/// After this long, a thread in an uninterruptible sleep is not waited for: it traps before it runs again.
const SLEEPER_PATIENCE: u64 = 5 * MILLISECOND;
/// After this long, no thread is.
const PATIENCE: u64 = 3000 * MILLISECOND;
/// How often threads that stand in the way are let run before the change goes ahead.
const RETRIES: u32 = 2000;

/// Why a space's threads are being parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Change,
    Release,
}

pub(super) struct Halt {
    purpose: Purpose,
    since: u64,
    /// When the threads that have not stopped were last looked at.
    checked: u64,
    retries: u32,
    /// The threads that have been asked to stop, and not yet looked at.
    interrupted: Vec<i32>,
}

impl Tracees {
    /// Has a thread stop outside any firing, soon.
    pub fn request_trap(&mut self, tid: i32) {
        if self.threads.get_mut(&tid).is_some_and(|thread| thread.hold.want()) {
            ptrace::interrupt(tid);
        }
    }

    /// Notes when a thread's wait began, if it is in one, so that a later stop does not lengthen it.
    pub fn observe(&mut self, tid: i32) {
        self.threads.entry(tid).and_modify(|thread| thread.waiting.observe(tid));
    }

    /// Starts to park the threads of a space. A release takes the place of a change that is under way.
    pub fn halt(&mut self, id: SpaceId, purpose: Purpose) {
        let Some(space) = self.spaces.get(&id) else { return };
        if let Some(halt) = self.halts.get_mut(&id) {
            halt.purpose = if purpose == Purpose::Release { purpose } else { halt.purpose };
            return;
        }
        log::debug!("halting process {} for a {purpose:?}", space.pid);
        let own = self.threads_of(id).filter(|thread| !space.is_borrowed_by(thread));
        let tids = Vec::from_iter(own.map(|thread| thread.id.tid));
        tids.iter().for_each(|&tid| self.observe(tid));
        self.halts.insert(id, Halt { purpose, since: now(), checked: now(), retries: 0, interrupted: tids.clone() });
        tids.into_iter().for_each(|tid| self.request_trap(tid));
    }

    /// The threads that halts have asked to stop since the last call.
    pub fn take_interrupted(&mut self) -> Vec<i32> {
        self.halts.values_mut().flat_map(|halt| std::mem::take(&mut halt.interrupted)).collect()
    }

    pub fn is_halting(&self, id: SpaceId) -> bool {
        self.halts.contains_key(&id)
    }

    pub fn is_any_halting(&self) -> bool {
        !self.halts.is_empty()
    }

    /// What is to become of the space that a fork or an exec makes from the space `of`.
    pub fn purpose_for_successor(&self, of: SpaceId) -> Purpose {
        let leaving = self.halts.get(&of).is_some_and(|halt| halt.purpose == Purpose::Release);
        if leaving || self.phase == Phase::Ending { Purpose::Release } else { Purpose::Change }
    }

    /// Asks again for the threads that have not stopped, and gives up on those that have had their time.
    fn chase(&mut self, id: SpaceId) {
        let (Some(halt), Some(space), time) = (self.halts.get_mut(&id), self.spaces.get(&id), now()) else { return };
        if time <= halt.checked + SLEEPER_PATIENCE {
            return;
        }
        halt.checked = time;
        for &tid in &space.threads {
            let Some(thread) = self.threads.get_mut(&tid).filter(|thread| !thread.is_parked()) else { continue };
            let cannot_run = || Stat::of(tid).map_or_else(|error| procfs::is_gone(&error), |stat| stat.cannot_run());
            let patience = match halt.purpose {
                _ if thread.hold.is_leaving() || !cannot_run() => PATIENCE,
                Purpose::Change => 0,
                // One that is let go keeps what it was left with, so it is given longer.
                Purpose::Release => 10 * SLEEPER_PATIENCE,
            };
            thread.hold.want_again(time - halt.since > patience);
            ptrace::interrupt(tid);
        }
    }

    /// The spaces in which every thread that can be waited for is parked.
    pub fn halted(&mut self) -> Vec<(SpaceId, Purpose)> {
        let mut halts = Vec::from_iter(self.halts.iter().map(|(&id, halt)| (id, halt.purpose)));
        halts.retain(|&(id, purpose)| {
            self.chase(id);
            self.threads_of(id).all(|thread| thread.is_parked() || thread.hold.has_missed())
                && match purpose {
                    Purpose::Release => !self.must_outstay_parent(id),
                    Purpose::Change => self.threads_of(id).any(Thread::is_parked),
                }
        });
        halts
    }

    /// Whether the parent of a space's process has several threads, and is yet to be let go. A child that ended while
    /// only some of them were traced would have its SIGCHLD queued, and that could cut another's wait short.
    fn must_outstay_parent(&self, id: SpaceId) -> bool {
        let parent = self.space(id).and_then(|space| self.thread(self.process(space.pid)?.parent));
        parent.map(|parent| parent.id.space).is_some_and(|theirs| {
            theirs != id
                && self.halts.get(&theirs).is_some_and(|halt| halt.purpose == Purpose::Release)
                && self.space(theirs).is_some_and(|space| space.threads.len() > 1)
        })
    }

    /// Whether a space is being halted, and is not merely asleep in the kernel for any length of time, as on a dead
    /// mount. A sleeper traps and is changed before it runs again.
    pub fn is_worth_awaiting(&self, id: SpaceId) -> bool {
        self.is_halting(id) && !self.threads_of(id).all(|thread| thread.hold.has_missed())
    }

    /// Whether threads that stand in the way of a change may be given another chance to move on.
    pub fn is_patient(&self, id: SpaceId) -> bool {
        self.halts.get(&id).is_some_and(|halt| halt.retries < RETRIES)
    }

    /// Lets the threads that stand in the way of a change run for a moment, and asks for them again.
    pub fn nudge(&mut self, id: SpaceId, blockers: &[i32]) {
        self.halts.entry(id).and_modify(|halt| halt.retries += 1);
        blockers.iter().for_each(|&tid| self.unpark(tid, true));
        std::thread::sleep(Duration::from_micros(20));
        blockers.iter().for_each(|&tid| self.request_trap(tid));
    }

    /// Ends a halt. The threads stay parked until each is unparked.
    pub fn end_halt(&mut self, id: SpaceId) {
        self.halts.remove(&id);
    }

    /// Lends `action` a space with some of its threads.
    pub fn with_threads<T>(
        &mut self,
        id: SpaceId,
        tids: &[i32],
        action: impl FnOnce(&mut Space, &mut [&mut Thread], &SlotSetup) -> T,
    ) -> Option<T> {
        let space = self.spaces.get_mut(&id)?;
        let mut lent: Vec<_> = tids.iter().filter_map(|tid| self.threads.remove(tid)).collect();
        let identity = |pid| self.processes.get(&pid).map(|process| process.identity.clone()).unwrap_or_default();
        let setup = SlotSetup { identity: &identity, doorbell: &self.doorbell };
        let result = action(space, &mut lent.iter_mut().collect::<Vec<_>>(), &setup);
        self.threads.extend(lent.into_iter().map(|thread| (thread.id.tid, thread)));
        Some(result)
    }
}
