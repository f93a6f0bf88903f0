//! Following threads and processes as they are made, exec and end, and the `proc` probes that tell of it.

use std::os::unix::fs::MetadataExt;

use super::firing::{Extra, STRUCTURE};
use super::stops::Stop;
use super::{Helper, Phase, Process};
use crate::probe::{Kind, Proc};
use crate::tracer::Event;
use crate::tracer::arch::{inject, registers};
use crate::tracer::os::memory::Memory;
use crate::tracer::os::procfs::{self, Fields, Stat};
use crate::tracer::os::ptrace::{self, Cause, Report, Stopped};
use crate::tracer::slot::{Identity, SlotRef};
use crate::tracer::space::{Purpose, Space, SpaceId};
use crate::tracer::thread::Thread;

/// Of a parent's threads, how many are looked at before a child's SIGCHLD can wake one.
const OBSERVED_THREADS: usize = 16;
/// How many processes keep their names after they have gone.
const REMEMBERED: usize = 64;

/// Whether the program that a process has just started would have had privileges, had it not been traced.
fn has_lost_privileges(pid: i32) -> bool {
    let path = format!("/proc/{pid}/exe");
    let (Ok(file), status) = (std::fs::metadata(&path), Fields::status(pid)) else { return false };
    let honoured = || {
        let mount = nix::sys::statvfs::statvfs(path.as_str());
        status.get("NoNewPrivs") == Some(0)
            && mount.is_ok_and(|mount| !mount.flags().contains(nix::sys::statvfs::FsFlags::ST_NOSUID))
    };
    let lost = |bit, field, id: u32| file.mode() & bit != 0 && status.nth(field, 1) != Some(id);
    let capabilities = || status.mask("CapPrm") == 0 && crate::tracer::os::has_file_capabilities(&path);
    (lost(libc::S_ISUID, "Uid", file.uid()) || lost(libc::S_ISGID, "Gid", file.gid()) || capabilities()) && honoured()
}

impl Helper {
    fn fire_proc(&mut self, stop: &Stop, event: Proc, arguments: Extra) {
        self.fire_builtin(stop.tid, Kind::Proc(event), &registers::general(&stop.registers), arguments);
    }

    /// Fires the probes of a new thread, as it is about to run for the first time.
    pub(super) fn greet(&mut self, stopped: &Stopped) {
        let Some(thread) = self.threads.get_mut(&stopped.tid()).filter(|thread| thread.newborn) else { return };
        thread.newborn = false;
        let (tid, first) = (thread.tid, thread.tid == thread.pid);
        for event in [Proc::Start, Proc::LwpStart].into_iter().filter(|&event| first || event == Proc::LwpStart) {
            if let Some(Ok(registers)) = self.builtins.contains_key(&Kind::Proc(event)).then(|| stopped.registers()) {
                self.fire_builtin(tid, Kind::Proc(event), &registers::general(&registers), Extra::Given(&[]));
            }
        }
    }

    /// ptrace sees a signal as it arrives, but the probe belongs to its sender: `pid` and `execname` are theirs.
    pub(super) fn fire_signal_send(&mut self, stop: &Stop, signal: i32) {
        let pid = self.threads[&stop.tid].pid;
        let sender = stop
            .thread
            .signal()
            .ok()
            .filter(|info| !info.is_from_kernel() || signal == libc::SIGCHLD)
            .map(|info| info.sender);
        let receiver = self.processes.get(&pid).map(|process| process.identity.psinfo(stop.tid)).unwrap_or_default();
        let arguments = Extra::Structure(&[STRUCTURE, STRUCTURE, signal as u64], &receiver);
        match (sender.filter(|&sender| sender > 0 && sender != pid), SlotRef::private()) {
            (Some(sender), Ok(slot)) => {
                let known = self.processes.values().map(|process| &process.identity).chain(&self.departed);
                let known = known.into_iter().find(|identity| identity.pid == sender).cloned();
                slot.assign(&known.unwrap_or_else(|| Identity::of(sender)), sender);
                let own = self.threads.get_mut(&stop.tid).and_then(|thread| thread.slot.replace(slot));
                let flipped = self.threads.get_mut(&stop.tid).and_then(|thread| thread.flipped.take());
                self.fire_proc(stop, Proc::SignalSend, arguments);
                self.empty_slot(stop.tid);
                self.threads.entry(stop.tid).and_modify(|thread| (thread.slot, thread.flipped) = (own, flipped));
            }
            _ => self.fire_proc(stop, Proc::SignalSend, arguments),
        }
    }

    fn purpose_for_successor(&self, of: SpaceId) -> Purpose {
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

    pub(super) fn on_exec(&mut self, stop: Stop) {
        // The thread has taken the id of the process's first, and the others have gone.
        let (pid, former) = (stop.tid, stop.thread.message().unwrap_or(stop.tid));
        let Some(old_space) = self.threads.get(&former).map(|thread| thread.space) else {
            return stop.thread.detach(0);
        };
        let purpose = self.purpose_for_successor(old_space);
        let others =
            self.spaces[&old_space].threads.iter().filter(|tid| **tid != former && self.threads[*tid].pid == pid);
        others.copied().collect::<Vec<_>>().into_iter().for_each(|tid| _ = self.remove_thread(tid));
        let variables = self.threads[&former].slot.as_ref().and_then(|old| {
            SlotRef::private().ok().inspect(|new| old.state.copy_variables_to(&new.state, self.script.variable_bytes))
        });
        let in_syscall = self.remove_thread(former).and_then(|thread| thread.in_syscall);

        let space = Space::new(pid, pid, &self.files);
        let obstacle = match &space {
            _ if !registers::is_64_bit(&stop.registers) => Some("it is a 32-bit program"),
            Err(_) => Some("its program file is not readable; if it is set-id, it now runs without its privileges"),
            _ if has_lost_privileges(pid) => Some("it is a set-id program, and would lose its privileges"),
            _ => None,
        };
        let (Ok(mut space), None) = (space, obstacle) else {
            return self.give_up_at_exec(stop.thread, obstacle.unwrap_or_default());
        };
        space.has_run = false;
        let id = self.add_space(space);
        self.halt(id, purpose);
        self.add_thread(Thread { slot: variables, in_syscall, ..Thread::new(pid, pid, id) });

        // `exec` still has the old program's name, but its argument can only be the new one's copy of the path.
        let rename = |helper: &mut Helper| {
            helper.threads[&pid]
                .slot
                .iter()
                .zip(helper.processes.get(&pid))
                .for_each(|(slot, process)| slot.assign(&process.identity, pid));
        };
        rename(self);
        if self.builtins.contains_key(&Kind::Proc(Proc::Exec)) {
            self.fire_proc(&stop, Proc::Exec, Extra::Given(&[procfs::auxiliary(pid, libc::AT_EXECFN).unwrap_or(0)]));
        }
        self.processes.entry(pid).and_modify(|process| (process.identity, process.started) = (Identity::of(pid), true));
        rename(self);
        self.fire_proc(&stop, Proc::ExecSuccess, Extra::Given(&[]));
        self.resume(stop.thread, 0);
    }

    /// Lets a process go as it starts a program that cannot be traced.
    fn give_up_at_exec(&mut self, thread: Stopped, why: &str) {
        let pid = thread.tid();
        self.processes.remove(&pid);
        // Only a command's end is reported without ptrace.
        self.named.retain(|&named| named != pid || self.launches.iter().any(|launch| launch.pid == pid));
        self.outbox.notice_once(format!("{why} {}", procfs::name(pid)), || {
            format!("{} is not traced: {why}", procfs::describe(pid))
        });
        if !has_lost_privileges(pid) {
            return thread.detach(0);
        }
        // The exec's result would overwrite the registers, so the thread is first brought to a trap.
        ptrace::interrupt(pid);
        thread.resume(0, false);
        if let Some(Report::Stopped(thread, Cause::Trap { .. })) = ptrace::await_thread(pid) {
            let repeated =
                crate::tracer::os::memory::Text::open(pid).and_then(|text| inject::repeat_exec(&thread, &text));
            if let Err(error) = repeated {
                self.outbox.notice(format!("{} runs without its set-id privileges: {error}", procfs::describe(pid)));
            }
            thread.detach(0);
        }
    }

    pub(super) fn on_exiting(&mut self, stop: Stop) {
        let (tid, zone) = (stop.tid, self.zone(&stop));
        let Thread { pid, space, .. } = self.threads[&tid];
        let is_last = self.processes.get(&pid).is_some_and(|process| process.threads == 1);
        if zone == crate::tracer::arch::agent::Zone::Firing {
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
        ptrace::reap(tid);
        process.into_iter().for_each(|process| self.departed.push_front(process.identity));
        self.departed.truncate(REMEMBERED);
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
