//! Following a process into its new program, or letting it go there if tracing would change that program.

use std::fmt::Display;
use std::os::unix::fs::MetadataExt;

use nix::sys::statvfs::{FsFlags, statvfs};

use super::owners::Owners;
use super::{family, proc_probes, syscalls};
use crate::arch::{inject, shadow_stack};
use crate::elf;
use crate::os::has_file_capabilities;
use crate::os::memory::CodeMemory;
use crate::os::ptrace::{self, Cause, Report, Stopped};
use crate::probe::{Proc, Trigger};
use crate::procfs::{self, Fields};
use crate::tracer::firing::Context;
use crate::tracer::ids::ThreadId;
use crate::tracer::outbox::Outbox;
use crate::tracer::slot::SlotRef;
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;
use crate::tracer::tracees::{Stop, Tracee};

/// Whether the program that a process has just started would have had privileges, had it not been traced.
fn has_lost_privileges(pid: i32) -> bool {
    let path = format!("/proc/{pid}/exe");
    let (Ok(file), Ok(status)) = (std::fs::metadata(&path), Fields::status(pid)) else { return false };
    let honoured = || {
        status.get("NoNewPrivs") == Some(0)
            && statvfs(path.as_str()).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOSUID))
    };
    let lost = |bit, field, id: u32| file.mode() & bit != 0 && status.nth(field, 1) != Some(id);
    let capabilities = || status.mask("CapPrm") == 0 && has_file_capabilities(&path);
    (lost(libc::S_ISUID, "Uid", file.uid()) || lost(libc::S_ISGID, "Gid", file.gid()) || capabilities()) && honoured()
}

/// The address space of the program that a process has just started, or why that cannot be traced.
fn open_program(owners: &Owners, stop: &Stop) -> Result<Space, &'static str> {
    match Space::new(stop.tid, stop.tid, &owners.tracees.files()) {
        _ if !stop.registers.is_64_bit() => Err("it is a 32-bit program"),
        Err(_) => Err("its program file is not readable"),
        _ if has_lost_privileges(stop.tid) => Err("it is a set-id program, and would lose its privileges"),
        _ if shadow_stack::is_asked_for(stop.tid) => Err(shadow_stack::OBJECTION),
        Ok(space) => Ok(space),
    }
}

pub fn on_exec(owners: &mut Owners, stop: Stop) {
    // The thread has taken the id of the process's first, and the others have gone.
    let (pid, former) = (stop.tid, stop.thread.message().unwrap_or(stop.tid));
    let Some(old) = owners.tracees.get(former) else { return stop.thread.detach(0) };
    log::debug!("process {pid} has done an exec");
    let at_site = syscalls::exec_at_site(&old);
    let (old_space, stops_at_syscalls) = (old.thread.id.space, old.space.stops_at_syscalls);
    let slot = old.thread.slot.as_ref().map(|old| {
        let new = SlotRef::private();
        old.state.copy_variables_to(&new.state);
        new
    });
    let purpose = owners.tracees.purpose_for_successor(old_space);
    let others = owners.tracees.threads_of(old_space).map(|thread| thread.id);
    for other in Vec::from_iter(others.filter(|other| other.tid != former && other.pid == pid)) {
        family::remove_thread(owners, other.tid);
    }
    let call = family::remove_thread(owners, former).map(|thread| thread.call).unwrap_or_default();

    let mut space = match open_program(owners, &stop) {
        Ok(space) => space,
        Err(why) => return give_up(owners, stop.thread, why),
    };
    (space.has_run, space.stops_at_syscalls) = (false, stops_at_syscalls);
    let space = owners.tracees.add_space(space);
    owners.tracees.halt(space, purpose);
    // `exec` still has the old program's name, but its argument can only be the new one's copy of the path.
    slot.iter().zip(owners.tracees.process(pid)).for_each(|(slot, process)| slot.assign(&process.identity, pid));
    let is_unpacking = elf::is_packed(pid);
    owners.tracees.add_thread(Thread { slot, call, is_unpacking, ..Thread::new(ThreadId { tid: pid, pid, space }) });
    if owners.script.has(Trigger::Proc(Proc::Exec)) {
        let path = procfs::auxiliary(pid, libc::AT_EXECFN).unwrap_or(0);
        proc_probes::fire(owners, &stop, Proc::Exec, Context::given(&[path]));
    }
    owners.tracees.rename(pid);
    proc_probes::fire(owners, &stop, Proc::ExecSuccess, Context::given(&[]));
    at_site.into_iter().for_each(|number| syscalls::fire(owners, &stop, number, Some(0)));
    owners.tracees.resume(stop.thread, 0);
}

/// Enables the probes of a packed program once it has unpacked itself. It then unmaps the code that did so, by which time
/// it has also mapped the dynamic linker.
pub fn follow_unpacking(owners: &mut Owners, stop: &Stop) {
    let has_unmapped = stop.registers.syscall() == Some(libc::SYS_munmap);
    let Some(Tracee { thread, .. }) = owners.tracees.get(stop.tid).filter(|it| has_unmapped && it.thread.is_unpacking)
    else {
        return;
    };
    let program = std::fs::read_link(format!("/proc/{}/exe", stop.tid)).unwrap_or_default();
    thread.is_unpacking =
        procfs::mappings(stop.tid).unwrap_or_default().iter().any(|it| it.executable && it.path == program);
    if let (false, space) = (thread.is_unpacking, thread.id.space) {
        owners.enabler().reconcile(space);
    }
}

/// Lets a process go as it starts a program that cannot be traced.
fn give_up(Owners { tracees, commands, outbox, .. }: &mut Owners, thread: Stopped, why: &str) {
    let pid = thread.tid();
    tracees.remove_process(pid);
    // Only a command's end is reported without ptrace.
    if !commands.has(pid) {
        tracees.unname(pid);
    }
    let notice = || format!("{} is not traced: {why}", procfs::describe(pid));
    outbox.notice_once(format!("{why} {}", procfs::name(pid)), notice);
    let warn = |outbox: &mut Outbox, why: &dyn Display| {
        outbox.notice(format!("{} runs without any set-id privileges that it has: {why}", procfs::describe(pid)));
    };
    // The kernel hides which file such a program is, so any of them may be set-id.
    if procfs::is_closed(pid) {
        let Ok((thread, starts_again)) = inject::repeat_unreadable_exec(thread) else { return };
        if !starts_again {
            warn(outbox, &"it cannot be started again");
        }
        return thread.detach(0);
    } else if !has_lost_privileges(pid) {
        return thread.detach(0);
    }
    // The exec's result would overwrite the registers, so the thread is first brought to a trap.
    ptrace::interrupt(pid);
    thread.resume(0, false);
    if let Some(Report::Stopped(thread, Cause::Trap { .. })) = ptrace::await_thread(pid) {
        if let Err(error) = CodeMemory::open(pid).and_then(|text| inject::repeat_exec(&thread, &text)) {
            warn(outbox, &error);
        }
        thread.detach(0);
    }
}
