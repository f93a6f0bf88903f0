//! Following threads and processes as they are made and as they end.

use std::io::ErrorKind;

use super::owners::Owners;
use super::{guards, proc_probes, syscalls};
use crate::arch::agent::Zone;
use crate::events::Event;
use crate::os::memory::Memory;
use crate::os::ptrace;
use crate::probe::Proc;
use crate::procfs::{self, Stat};
use crate::tracer::firing::Context;
use crate::tracer::ids::ThreadId;
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;
use crate::tracer::tracees::{Phase, Stop, refusal};

/// Of a parent's threads, how many are looked at before a child's SIGCHLD can wake one.
const OBSERVED_THREADS: usize = 16;

/// Takes on the child that the thread `parent` has made with `flags`.
fn claim(owners: &mut Owners, child: i32, parent: ThreadId, flags: i32) {
    log::debug!("thread {} has made {child}, with the flags {flags:#x}", parent.tid);
    owners.services().note_birth(parent.space, flags);
    if let Err(error) = owners.tracees.add_child(child, parent, flags)
        && !procfs::has_ended(child)
    {
        // It has its parent's patches, which are harmless only once the parent has been let go.
        owners.tracees.detach_after(child, parent.space);
        if error.kind() == ErrorKind::PermissionDenied {
            guards::let_go(
                owners,
                parent.space,
                "it is not dumpable, so following its forks needs sudo or CAP_SYS_PTRACE",
            );
        } else {
            owners.outbox.fail(format!("cannot follow a fork: {}", refusal::explain_error(child, &error)));
        }
    } else if flags & libc::CLONE_THREAD == 0 {
        super::steps::hand_down(owners, parent.tid, child);
    }
}

pub fn on_birth(owners: &mut Owners, stop: Stop) {
    let Some(id) = owners.tracees.thread(stop.tid).map(|thread| thread.id) else { return };
    let flags = stop.registers.clone_flags(Memory(stop.tid)).unwrap_or(0);
    let is_still_there = |_: &i32| stop.thread.signal().is_ok_and(|info| info.code >> 8 != libc::PTRACE_EVENT_EXIT);
    // If it has been killed since, it is reported again as exiting.
    let Some(child) = stop.thread.message().ok().filter(is_still_there) else { return };

    let is_thread = flags & libc::CLONE_THREAD != 0;
    if let Some(parent) = owners.tracees.process(id.pid) {
        let structure = &parent.identity.forked(if is_thread { id.pid } else { child }).psinfo(child);
        for event in [Proc::LwpCreate].into_iter().chain((!is_thread).then_some(Proc::Create)) {
            proc_probes::fire(owners, &stop, event, Context::Event { values: &[], structure });
        }
    }
    // A child that was killed at birth has been reported and reaped already.
    if owners.tracees.is_unclaimed(child) || ptrace::is_traced(child) {
        claim(owners, child, id, flags);
    }
    if is_thread && owners.tracees.space(id.space).is_some_and(Space::has_just_become_threaded) {
        owners.enabler().reconcile(id.space);
    }
    if is_thread {
        owners.enabler().expect_tasks(id.space);
    }
    owners.enabler().advise(id.space);
    owners.tracees.resume(stop.thread, 0);
}

/// The arguments of `proc:::exit` for a status as `waitpid` gives it.
fn exit_arguments(status: i32) -> [u64; 2] {
    match status {
        _ if libc::WIFEXITED(status) => [libc::CLD_EXITED, libc::WEXITSTATUS(status)],
        _ if libc::WCOREDUMP(status) => [libc::CLD_DUMPED, libc::WTERMSIG(status)],
        _ => [libc::CLD_KILLED, libc::WTERMSIG(status)],
    }
    .map(|value| value as u64)
}

pub fn on_exiting(owners: &mut Owners, stop: Stop) {
    let Some(id @ ThreadId { tid, pid, .. }) = owners.tracees.thread(stop.tid).map(|thread| thread.id) else { return };
    let is_last = owners.tracees.process(pid).is_some_and(|process| process.threads == 1);
    let status = stop.thread.message().unwrap_or(0);
    if owners.tracees.zone(&stop) == Zone::Firing {
        // It was killed in a firing, which may have left half an entry; nothing can be added after that.
        owners.gatherer().empty_slot(tid);
        owners.tracees.give_up_firing(tid);
    }
    syscalls::on_exiting(owners, &stop);
    proc_probes::fire(owners, &stop, Proc::LwpExit, Context::given(&[]));
    if is_last {
        proc_probes::fire(owners, &stop, Proc::Exit, Context::given(&exit_arguments(status)));
    }
    if let Some(flags) = stop.registers.clone_flags(Memory(tid)).filter(|flags| flags & libc::CLONE_THREAD == 0) {
        // A thread killed just after a fork never reports the child.
        for child in procfs::children(tid).into_iter().chain([stop.registers.syscall_result() as i32]) {
            let is_its_own = Stat::of(child).is_ok_and(|stat| stat.parent == pid && !stat.is_dead());
            if is_its_own && owners.tracees.process(child).is_none() && ptrace::is_traced(child) {
                claim(owners, child, id, flags);
            }
        }
    }
    remove_thread(owners, tid);
    stop.thread.resume(0, false);
    if is_last && !ptrace::is_traced(pid) {
        // Its first thread had exited before it was seized, so its end will not be reported.
        on_end(owners, pid, status);
    }
}

pub fn on_end(owners: &mut Owners, tid: i32, status: i32) {
    log::debug!("thread {tid} has ended, with the status {status:#x}");
    remove_thread(owners, tid);
    let tracees = &mut owners.tracees;
    if let Some(process) = tracees.remove_process(tid) {
        let space = tracees.thread(process.parent).and_then(|parent| tracees.space(parent.id.space));
        // The SIGCHLD can wake one thread and be taken by another. Where nothing else would show the helper that
        // thread's EINTR, a trap does.
        let is_unseen = |it: &Space| it.threads.len() > 1 && !it.stops_at_syscalls && !it.syscalls.needs().waits;
        let must_trap = space.is_some_and(is_unseen);
        let most = if must_trap { usize::MAX } else { OBSERVED_THREADS };
        for tid in Vec::from_iter(space.into_iter().flat_map(|space| &space.threads).copied().take(most)) {
            tracees.observe(tid);
            if must_trap {
                tracees.request_trap(tid);
            }
        }
        owners.departures.remember(process, &owners.script);
    }
    ptrace::reap(tid);
    if let Some(ending) = owners.commands.remove(tid) {
        if !ending.had_started {
            owners.enabling.clear_pending();
        }
        ending.failure.into_iter().for_each(|why| owners.outbox.fail(why));
    }
    if owners.tracees.is_named(tid) && owners.tracees.phase() != Phase::Ending {
        owners.tracees.unname(tid);
        owners.gatherer().collect_records(true);
        owners.outbox.event(Event::ProcessExited { pid: tid, status });
    }
}

/// Forgets a thread, and its space if it was the last there, but keeps what they have gathered.
pub fn remove_thread(owners: &mut Owners, tid: i32) -> Option<Thread> {
    let ids @ ThreadId { pid, space: id, .. } = owners.tracees.thread(tid)?.id;
    owners.gatherer().shed_records(tid);
    owners.gatherer().empty_slot(tid);
    owners.sampler.forget(ids, owners.tracees.process(pid).is_none_or(|process| process.threads == 1));
    if owners.tracees.space(id).is_some_and(|space| space.threads.len() == 1) {
        owners.tracees.give_up_firing(tid);
        owners.services().recall_globals(id);
        owners.gatherer().collect_strays(id);
        owners.enabler().explain_pending(id);
        owners.enabler().report_unraised(id);
    }
    let (thread, space) = owners.tracees.remove_thread(tid)?;
    space.into_iter().for_each(|space| owners.symbols.inherit(&owners.tracees, space));
    Some(thread)
}
