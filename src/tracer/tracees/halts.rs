//! Parking every thread of an address space, to change its code or to let it go.
//!
//! The helper does not wait for this: it asks each thread to trap, serves the others meanwhile, and acts when the last
//! one is parked.

use std::time::Duration;

use super::{Phase, Tracees};
use crate::arch::registers::awaits_child;
use crate::os::{MILLISECOND, now, ptrace};
use crate::procfs::{self, Stat};
use crate::tracer::ids::SpaceId;
use crate::tracer::space::{SlotSetup, Space};
use crate::tracer::thread::Thread;

/// After this long, a thread in an uninterruptible sleep is not waited for: it traps before it runs again.
const SLEEPER_PATIENCE: u64 = 5 * MILLISECOND;
/// A sleeper that is let go keeps what it was left with, so it is given longer.
const RELEASE_PATIENCE: u64 = 10 * SLEEPER_PATIENCE;
/// After this long, no thread is waited for.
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
    /// When a `vfork` child was last let run.
    lent: u64,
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

    /// Does the same for each thread of a space.
    pub(super) fn observe_space(&mut self, id: SpaceId) {
        self.space(id).map(|space| space.threads.clone()).into_iter().flatten().for_each(|tid| self.observe(tid));
    }

    /// Starts to park the threads of a space. A release takes the place of a change that is under way.
    pub fn halt(&mut self, id: SpaceId, purpose: Purpose) {
        if !self.is_halting(id) {
            self.observe_space(id);
        }
        self.halt_observed(id, purpose);
    }

    pub(super) fn halt_observed(&mut self, id: SpaceId, purpose: Purpose) {
        let is_new = |halt: &Halt| purpose == Purpose::Release && halt.purpose == Purpose::Change;
        let Some(space) = self.spaces.get(&id).filter(|_| self.halts.get(&id).is_none_or(is_new)) else { return };
        let (pid, own) = (space.pid, self.threads_of(id).filter(|thread| !space.is_borrowed_by(thread)));
        // A signal wakes only the thread that it is for, a child's parent or else the first, until that one has stopped.
        // So threads that wait come first, in case they have no hooks, and the first thread comes after its like.
        let mut own = Vec::from_iter(own);
        own.sort_by_key(|thread| (!thread.waiting.is_known(), thread.id.tid == pid));
        let tids = Vec::from_iter(own.into_iter().map(|thread| thread.id.tid));
        for &tid in &tids {
            self.request_trap(tid);
            // One that has missed an earlier halt may be about to stop.
            self.threads.entry(tid).and_modify(|thread| thread.hold.want_again(false));
        }
        log::debug!("halting process {pid} for a {purpose:?}");
        let time = now();
        self.halts.insert(id, Halt { purpose, since: time, lent: time, checked: time, retries: 0, interrupted: tids });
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

    /// Lets the `vfork` children of a space that is being released run on to their exec, unless they sleep or take too
    /// long. Returns whether there is such a child.
    ///
    /// Its parent cannot stop until then. Were the other threads let go before the parent, the child's SIGCHLD would be
    /// queued for that traced thread's sake, and would cut short the wait of one that no tracer can help.
    fn lets_borrowers_run(&mut self, id: SpaceId, waited: u64) -> bool {
        let Some(space) = self.space(id) else { return false };
        let (borrowers, own): (Vec<_>, Vec<_>) = self.threads_of(id).partition(|thread| space.is_borrowed_by(thread));
        let is_busy = |thread: &Thread| {
            let is_free = !thread.is_parked() && !thread.hold.is_wanted();
            is_free && Stat::of(thread.id.tid).is_ok_and(|stat| stat.state != 'S' && !stat.cannot_run())
        };
        let may_run = |thread: &&Thread| waited <= RELEASE_PATIENCE || waited <= PATIENCE && is_busy(thread);
        let running = Vec::from_iter(borrowers.into_iter().filter(may_run).map(|thread| thread.id.tid));
        if own.into_iter().all(Thread::is_parked) {
            return false;
        }
        running.iter().for_each(|&tid| self.unpark(tid, false));
        !running.is_empty()
    }

    /// Asks again for the threads that have not stopped, and gives up on those that have had their time.
    fn chase(&mut self, id: SpaceId) {
        let (Some(&Halt { purpose, since, checked, .. }), time) = (self.halts.get(&id), now()) else { return };
        if time <= checked + SLEEPER_PATIENCE {
            return;
        }
        let running = self.threads_of(id).filter(|thread| !thread.is_parked()).map(|thread| thread.id);
        for parent in Vec::from_iter(running.filter(|thread| awaits_child(thread.tid))) {
            self.seize_borrowers(parent);
        }
        let is_lent = purpose == Purpose::Release && self.lets_borrowers_run(id, time - since);
        let (Some(halt), Some(space)) = (self.halts.get_mut(&id), self.spaces.get(&id)) else { return };
        (halt.checked, halt.lent) = (time, if is_lent { time } else { halt.lent });
        for &tid in &space.threads {
            let is_chased = |thread: &&mut Thread| !(thread.is_parked() || is_lent && space.is_borrowed_by(thread));
            let Some(thread) = self.threads.get_mut(&tid).filter(is_chased) else { continue };
            let cannot_run = || Stat::of(tid).map_or_else(|error| procfs::is_gone(&error), |stat| stat.cannot_run());
            thread.hold.want_again(match purpose {
                _ if thread.hold.is_leaving() || !cannot_run() => time - since > PATIENCE,
                Purpose::Change => true,
                Purpose::Release => time - halt.lent > RELEASE_PATIENCE,
            });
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
