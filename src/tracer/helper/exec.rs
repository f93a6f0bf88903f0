//! Following a process into its new program, or letting it go there if tracing would change that program.

use super::Helper;
use super::firing::Extra;
use super::stops::Stop;
use crate::arch::{inject, registers, shadow_stack};
use crate::os::ptrace::{self, Cause, Report, Stopped};
use crate::probe::{Kind, Proc};
use crate::procfs::{self, Fields};
use crate::tracer::slot::{Identity, SlotRef};
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;
use std::os::unix::fs::MetadataExt;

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
    let capabilities = || status.mask("CapPrm") == 0 && crate::os::has_file_capabilities(&path);
    (lost(libc::S_ISUID, "Uid", file.uid()) || lost(libc::S_ISGID, "Gid", file.gid()) || capabilities()) && honoured()
}

impl Helper {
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
            _ if shadow_stack::is_asked_for(pid) => Some(shadow_stack::OBJECTION),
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
            let repeated = crate::os::memory::Text::open(pid).and_then(|text| inject::repeat_exec(&thread, &text));
            if let Err(error) = repeated {
                self.outbox.notice(format!("{} runs without its set-id privileges: {error}", procfs::describe(pid)));
            }
            thread.detach(0);
        }
    }
}
