//! Parking every thread of an address space, to change its code or to let it go.
//!
//! The helper does not wait for this: it asks each thread to trap, serves the others meanwhile, and acts when the last
//! one is parked.

use std::time::Duration;

use super::Helper;
use crate::os::{MILLISECOND, now, ptrace};
use crate::procfs::{self, Stat};
use crate::tracer::Engine;
use crate::tracer::space::{Halt, Outcome, Outfit, Purpose, Space, SpaceId};
use crate::tracer::thread::Thread;

/// After this long, a thread in an uninterruptible sleep is not waited for: it traps before it runs again.
const SLEEPER_PATIENCE: u64 = 5 * MILLISECOND;
/// After this long, no thread is.
const PATIENCE: u64 = 3000 * MILLISECOND;
/// How often threads that stand in the way are let run before the change goes ahead.
const RETRIES: u32 = 2000;

impl Helper {
    /// Has a thread stop outside any firing, soon.
    pub(super) fn request_trap(&mut self, tid: i32) {
        if let Some(thread) = self.threads.get_mut(&tid).filter(|thread| thread.parked.is_none()) {
            thread.wants_trap = true;
            ptrace::interrupt(tid);
        }
    }

    pub(super) fn halt(&mut self, id: SpaceId, purpose: Purpose) {
        let Some(space) = self.spaces.get_mut(&id) else { return };
        if let Some(halt) = &mut space.halt {
            halt.purpose = if purpose == Purpose::Release { purpose } else { halt.purpose };
            return;
        }
        let tids =
            Vec::from_iter(space.threads.iter().copied().filter(|tid| !space.is_borrowed_by(&self.threads[tid])));
        for tid in &tids {
            self.threads.entry(*tid).and_modify(|thread| thread.waiting.observe(thread.tid));
        }
        space.halt = Some(Halt { purpose, since: now(), checked: now(), retries: 0 });
        self.halting.push(id);
        tids.into_iter().for_each(|tid| self.request_trap(tid));
    }

    pub(super) fn release(&mut self, id: SpaceId) {
        self.halt(id, Purpose::Release);
    }

    pub(super) fn is_started(&self, space: &Space) -> bool {
        self.processes.get(&space.pid).is_none_or(|process| process.started)
    }

    pub(super) fn rescan(&mut self, id: SpaceId) {
        if !self.spaces.get(&id).is_some_and(|space| self.is_started(space)) {
            return;
        }
        let Some(space) = self.spaces.get_mut(&id) else { return };
        match space.rescan(&self.files) {
            Ok(unreadable) => unreadable.into_iter().for_each(|error| self.outbox.notice(error.to_string())),
            Err(crate::elf::Error::NoProcess { .. }) => {}
            Err(error) => self.outbox.notice(format!("{} is not traced: {error}", procfs::describe(space.pid))),
        }
    }

    /// Works out what the script wants of a space as it is now.
    fn prepare(&mut self, id: SpaceId) {
        if self.script.descriptions.is_empty()
            && !self.script.anywhere.mixed_stacks
            && self.spaces.get(&id).is_some_and(|space| space.modules().next().is_none())
        {
            return;
        }
        self.rescan(id);
        let Some(process) = self.spaces.get(&id).map(|space| self.matched_as(space.pid)) else { return };
        let Some(space) = self.spaces.get_mut(&id) else { return };
        let plans = (self.config.engine != Engine::Breakpoint).then_some(&mut self.plans);
        let caveats = space.prepare(&self.script, process, plans);
        self.pending.retain(|(description, _)| space.count(description, process).is_ok_and(|count| count == 0));
        for caveat in caveats {
            if caveat.fatal { self.fail(caveat.text.into()) } else { self.outbox.notice(caveat.text.into()) }
        }
    }

    /// Starts to bring a space into line with the script, if it is not.
    pub(super) fn reconcile(&mut self, id: SpaceId) {
        if self.spaces.get(&id).is_none_or(|space| space.halt.is_some()) {
            return;
        }
        self.prepare(id);
        if self
            .spaces
            .get(&id)
            .is_some_and(|space| space.is_behind() || (self.traces_syscalls && !space.traces_syscalls))
        {
            self.halt(id, Purpose::Change);
        } else {
            self.advise(id);
        }
    }

    /// Lends `action` a space with some of its threads.
    pub(super) fn with_threads<T>(
        &mut self,
        id: SpaceId,
        tids: &[i32],
        action: impl FnOnce(&mut Space, &mut [&mut Thread], &Outfit) -> T,
    ) -> Option<T> {
        let space = self.spaces.get_mut(&id)?;
        let mut lent: Vec<_> = tids.iter().filter_map(|tid| self.threads.remove(tid)).collect();
        let identity = |pid| self.processes.get(&pid).map(|process| process.identity.clone()).unwrap_or_default();
        let outfit = Outfit { identity: &identity, variable_bytes: self.script.variable_bytes, ring: &self.ring };
        let result = action(space, &mut lent.iter_mut().collect::<Vec<_>>(), &outfit);
        self.threads.extend(lent.into_iter().map(|thread| (thread.tid, thread)));
        Some(result)
    }

    /// Whether every thread that can be waited for is parked.
    fn is_halted(&mut self, id: SpaceId) -> bool {
        let Some(Space { halt: Some(halt), threads, .. }) = self.spaces.get_mut(&id) else { return false };
        let time = now();
        if time > halt.checked + SLEEPER_PATIENCE {
            halt.checked = time;
            for tid in threads.iter() {
                let Some(thread) = self.threads.get_mut(tid).filter(|thread| thread.parked.is_none()) else { continue };
                let sleeps = !thread.leaving && Stat::of(*tid).is_none_or(|stat| stat.state == 'D' || stat.is_dead());
                let patience = match halt.purpose {
                    _ if !sleeps => PATIENCE,
                    Purpose::Change => 0,
                    // One that is let go keeps what it was left with, so it is given longer.
                    Purpose::Release => 10 * SLEEPER_PATIENCE,
                };
                thread.missed = time - halt.since > patience;
                thread.wants_trap = true;
                ptrace::interrupt(*tid);
            }
        }
        let threads = || threads.iter().filter_map(|tid| self.threads.get(tid));
        threads().all(|thread| thread.parked.is_some() || thread.missed)
            && (halt.purpose == Purpose::Release || threads().any(|thread| thread.parked.is_some()))
    }

    /// Whether a space is being halted, and not merely asleep in the kernel, as on a dead mount, for any length of time.
    /// Such a one traps and is changed before it runs again.
    pub(super) fn is_worth_awaiting(&self, id: SpaceId) -> bool {
        let is_asleep = |tid| self.threads.get(tid).is_some_and(|thread| thread.missed && thread.parked.is_none());
        self.halting.contains(&id) && !self.spaces[&id].threads.iter().all(is_asleep)
    }

    /// Acts on each space whose threads are all parked. Returns whether there was one.
    pub(super) fn advance_halts(&mut self) -> bool {
        let halted: Vec<_> = self.halting.clone().into_iter().filter(|&id| self.is_halted(id)).collect();
        for &id in &halted {
            match self.spaces.get(&id).and_then(|space| space.halt.as_ref()).map(|halt| (halt.purpose, halt.retries)) {
                Some((Purpose::Change, retries)) => self.change(id, retries < RETRIES),
                Some((Purpose::Release, _)) => self.let_go(id),
                None => {}
            }
        }
        !halted.is_empty()
    }

    fn change(&mut self, id: SpaceId, patient: bool) {
        self.prepare(id);
        let (pid, tids, engine) = (self.spaces[&id].pid, self.spaces[&id].threads.clone(), self.config.engine);
        // Threads may be about to trade their private slots for shared ones.
        tids.iter().for_each(|&tid| self.empty_private_slot(tid));
        let outcome = self.with_threads(id, &tids, |space, threads, outfit| {
            space.install(threads, engine, outfit, patient).or_else(|error| {
                space.bar(&error);
                space.install(threads, engine, outfit, false)
            })
        });
        match outcome {
            Some(Ok(Outcome::Done(shortfalls))) => self.report(pid, shortfalls),
            Some(Ok(Outcome::Blocked(blockers))) => {
                self.spaces
                    .get_mut(&id)
                    .and_then(|space| space.halt.as_mut())
                    .into_iter()
                    .for_each(|halt| halt.retries += 1);
                blockers.iter().for_each(|&tid| self.unpark(tid, true));
                std::thread::sleep(Duration::from_micros(20));
                return blockers.into_iter().for_each(|tid| self.request_trap(tid));
            }
            Some(Err(error)) if tids.iter().any(|&tid| ptrace::is_alive(tid)) => {
                self.fail(format!("cannot enable probes in {}: {error}", procfs::describe(pid)))
            }
            _ => {}
        }
        self.set_gates(id);
        self.halting.retain(|&other| other != id);
        self.spaces.entry(id).and_modify(|space| (space.halt, space.traces_syscalls) = (None, self.traces_syscalls));
        tids.into_iter().for_each(|tid| self.unpark(tid, false));
        self.advise(id);
    }

    /// Takes everything out of a parked space and detaches its threads.
    fn let_go(&mut self, id: SpaceId) {
        let (pid, tids, engine) = (self.spaces[&id].pid, self.spaces[&id].threads.clone(), self.config.engine);
        if self.spaces[&id].modules().next().is_some() {
            // A library may have gone since its linker last said so.
            self.rescan(id);
        }
        self.recall_globals(id);
        let restored = self.with_threads(id, &tids, |space, threads, outfit| {
            space.want_nothing();
            space.install(threads, engine, outfit, false)
        });
        if let Some(Err(error)) = restored.filter(|_| tids.iter().any(|&tid| ptrace::is_alive(tid))) {
            self.fail(format!(
                "cannot take every probe out of {}: {error}; trace it again to retry",
                procfs::describe(pid)
            ));
        }
        tids.iter().for_each(|&tid| self.empty_slot(tid));
        self.collect_strays(id);
        let had_agent = self.spaces[&id].span.is_some();
        let in_vfork = Vec::from_iter(
            tids.iter().filter(|tid| self.threads[*tid].parked.is_none() && procfs::awaits_child(**tid)),
        );
        self.with_threads(id, &tids, |space, threads, _| space.dismiss_agent(threads));
        for &tid in &tids {
            let Some(mut thread) = self.remove_thread(tid) else { continue };
            self.processes.remove(&thread.pid);
            let Some(parked) = thread.parked.take() else {
                self.abandoned.insert(tid, had_agent && in_vfork.contains(&&tid));
                continue;
            };
            if let Some(Ok(mut registers)) = thread.waiting.deadline.map(|_| parked.thread.registers()) {
                thread.waiting.hand_back(&mut registers, tid);
                let _ = parked.thread.set_registers(&registers);
            }
            parked.thread.detach(0);
        }
    }
}
