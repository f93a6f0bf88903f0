//! Following threads and processes as they are made and as they end.

use super::firing::{Extra, STRUCTURE};
use super::stops::Stop;
use super::{Helper, Phase, Process};
use crate::arch::registers;
use crate::events::Event;
use crate::os::memory::Memory;
use crate::os::ptrace;
use crate::probe::Proc;
use crate::procfs::{self, Stat};
use crate::tracer::slot::SlotRef;
use crate::tracer::space::{Purpose, SpaceId};
use crate::tracer::thread::Thread;

/// Of a parent's threads, how many are looked at before a child's SIGCHLD can wake one.
const OBSERVED_THREADS: usize = 16;

impl Helper {
    pub(super) fn purpose_for_successor(&self, of: SpaceId) -> Purpose {
        let leaving = self
            .spaces
            .get(&of)
            .and_then(|space| space.halt.as_ref())
            .is_some_and(|halt| halt.purpose == Purpose::Release);
        if leaving || self.phase == Phase::Ending { Purpose::Release } else { Purpose::Change }
    }

    /// Takes on the child that a thread of `pid` in `space` has made with `flags`.
    fn claim(&mut self, child: i32, pid: i32, space: SpaceId, flags: i32) {
        let mut thread = Thread { newborn: true, ..Thread::new(child, pid, space) };
        if flags & libc::CLONE_VM == 0 {
            // The memory of a process that is not dumpable cannot be opened anew.
            let Ok(copy) = self.spaces[&space].forked(child, &self.files) else { return self.lose_child(child) };
            thread.space = self.add_space(copy);
        }
        if let Some(parent) = self.processes.get(&pid).filter(|_| flags & libc::CLONE_THREAD == 0) {
            let identity = parent.identity.forked(child);
            self.processes.insert(child, Process { identity, parent: pid, threads: 0, ..*parent });
            thread.pid = child;
        }
        if thread.space != space {
            self.halt(thread.space, self.purpose_for_successor(space));
        }
        self.add_thread(thread);
        if let Some((stop, group_stop)) =
            self.unclaimed.remove(&child).and_then(|(thread, group_stop)| Some((Stop::new(thread)?, group_stop)))
        {
            self.on_trap(stop, group_stop);
        }
    }

    fn lose_child(&mut self, child: i32) {
        if Stat::of(child).is_some_and(|stat| !stat.is_dead()) {
            self.fail(format!("cannot follow a fork: {}", crate::tracer::refusal::explain(child)));
        }
        // It has its parent's patches, which are harmless only once tracing has ended. It is detached then.
    }

    pub(super) fn on_birth(&mut self, stop: Stop) {
        let Thread { pid, space, .. } = self.threads[&stop.tid];
        let flags = registers::clone_flags(&stop.registers, Memory(stop.tid)).unwrap_or(0);
        let is_still_there = |_: &i32| stop.thread.signal().is_ok_and(|info| info.code >> 8 != libc::PTRACE_EVENT_EXIT);
        // If it has been killed since, it is reported again as exiting.
        let Some(child) = stop.thread.message().ok().filter(is_still_there) else { return };

        if let Some(parent) = self.processes.get(&pid).filter(|_| flags & libc::CLONE_THREAD == 0) {
            let child = parent.identity.forked(child).psinfo(child);
            self.fire_proc(&stop, Proc::Create, Extra::Structure(&[STRUCTURE], &child));
        }
        // A child that was killed at birth has been reported and reaped already.
        if self.unclaimed.contains_key(&child) || ptrace::is_traced(child) {
            self.claim(child, pid, space, flags);
        }
        self.advise(space);
        self.resume(stop.thread, 0);
    }

    pub(super) fn on_exiting(&mut self, stop: Stop) {
        let (tid, zone) = (stop.tid, self.zone(&stop));
        let Thread { pid, space, .. } = self.threads[&tid];
        let is_last = self.processes.get(&pid).is_some_and(|process| process.threads == 1);
        if zone == crate::arch::agent::Zone::Firing {
            // It was killed in a firing, which may have left half an entry; nothing can be added after that.
            self.empty_slot(tid);
        }
        self.fire_proc(&stop, Proc::LwpExit, Extra::Given(&[]));
        if is_last {
            let status = stop.thread.message().unwrap_or(0);
            let (reason, value) = match status {
                _ if libc::WIFEXITED(status) => (libc::CLD_EXITED, libc::WEXITSTATUS(status)),
                _ if libc::WCOREDUMP(status) => (libc::CLD_DUMPED, libc::WTERMSIG(status)),
                _ => (libc::CLD_KILLED, libc::WTERMSIG(status)),
            };
            self.fire_proc(&stop, Proc::Exit, Extra::Given(&[reason as u64, value as u64]));
        }
        if let Some(flags) =
            registers::clone_flags(&stop.registers, Memory(tid)).filter(|flags| flags & libc::CLONE_THREAD == 0)
        {
            // A thread killed just after a fork never reports the child.
            for child in procfs::children(tid).into_iter().chain([stop.registers.rax as i32]) {
                let is_its_own = Stat::of(child).is_some_and(|stat| stat.parent == pid && !stat.is_dead());
                if is_its_own && !self.processes.contains_key(&child) && ptrace::is_traced(child) {
                    self.claim(child, pid, space, flags);
                }
            }
        }
        let status = stop.thread.message().unwrap_or(0);
        self.remove_thread(tid);
        stop.thread.resume(0, false);
        if is_last && !ptrace::is_traced(pid) {
            // Its first thread had exited before it was seized, so its end will not be reported.
            self.on_end(pid, status);
        }
    }

    pub(super) fn on_end(&mut self, tid: i32, status: i32) {
        self.remove_thread(tid);
        self.unclaimed.remove(&tid);
        self.abandoned.remove(&tid);
        let process = self.processes.remove(&tid);
        if let Some(parent) = process.as_ref().and_then(|process| self.threads.get(&process.parent)) {
            for tid in self.spaces[&parent.space].threads.iter().take(OBSERVED_THREADS) {
                self.threads.entry(*tid).and_modify(|thread| thread.waiting.observe(thread.tid));
            }
        }
        process.into_iter().for_each(|process| self.remember(process));
        ptrace::reap(tid);
        if let Some(index) = self.launches.iter().position(|launch| launch.pid == tid) {
            let launch = self.launches.swap_remove(index);
            if !launch.is_released() {
                self.pending.clear();
            }
            launch.failure().into_iter().for_each(|why| self.fail(why));
        }
        if self.named.contains(&tid) && self.phase != Phase::Ending {
            self.named.retain(|&named| named != tid);
            self.collect_records(true);
            self.outbox.event(Event::ProcessExited { pid: tid, status });
        }
    }

    /// Forgets a thread, keeping what it has gathered, and its space if it was the last there.
    pub(super) fn remove_thread(&mut self, tid: i32) -> Option<Thread> {
        self.shed_records(tid);
        self.empty_slot(tid);
        let id = self.threads.get(&tid)?.space;
        let is_last = self.spaces[&id].threads.len() == 1;
        if is_last {
            self.threads
                .entry(tid)
                .and_modify(|thread| thread.stuck_in = thread.slot.as_ref().and_then(SlotRef::firing));
            self.recall_globals(id);
            self.collect_strays(id);
            self.explain_pending(id);
            self.report_unraised(id);
        }
        let thread = self.threads.remove(&tid)?;
        self.processes.entry(thread.pid).and_modify(|process| process.threads -= 1);
        let space = self.spaces.get_mut(&id)?;
        space.threads.retain(|&other| other != tid);
        if let (Some(span), Some(slot)) = (&mut space.span, thread.shared_slot()) {
            slot.state.reset(self.script.variable_bytes);
            span.free_slots.push(slot.clone());
        }
        if let Some(space) = is_last.then(|| self.spaces.remove(&id)).flatten() {
            self.halting.retain(|&other| other != id);
            if Some(space.pid) == self.first_named {
                self.last_walker = Some(space.walker);
            }
        }
        Some(thread)
    }
}
