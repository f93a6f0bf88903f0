//! Seizing running processes, with all their threads and descendants. No thread is stopped by it.

use hashbrown::HashSet;

use super::{Process, Tracees, refusal};
use crate::arch::{inject, shadow_stack};
use crate::elf;
use crate::os::{MILLISECOND, kernel, now, pause, ptrace};
use crate::procfs::{self, Fields, Stat};
use crate::tracer::Error;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::slot::Identity;
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;

/// How long an earlier rdtrace is given to let go.
const HANDOVER: u64 = 2000 * MILLISECOND;

fn is_traced_by_us(tid: i32) -> bool {
    procfs::tracer(tid) == Some(std::process::id() as i32)
}

/// Whether the thread is newly seized. It is not if it has ended, or if its birth is about to be reported.
fn seize_thread(tid: i32, deadline: u64) -> Result<bool, ()> {
    let (mut round, mut was_free) = (0, false);
    loop {
        match ptrace::seize(tid) {
            Ok(()) => return Ok(true),
            Err(_) if procfs::has_ended(tid) || is_traced_by_us(tid) => return Ok(false),
            Err(_) => {}
        }
        let tracer = procfs::tracer(tid);
        let is_rdtrace = tracer.is_some_and(|tracer| procfs::name(tracer) == procfs::name(std::process::id() as i32));
        // A tracer may have let go between the attempt and the look.
        let worth_retrying = if tracer.is_none() { !std::mem::replace(&mut was_free, true) } else { is_rdtrace };
        if !worth_retrying || now() > deadline {
            return Err(());
        }
        round += 1;
        pause(round);
    }
}

impl Tracees {
    /// Seizes every thread of one process.
    fn seize(&mut self, pid: i32, named: Option<i32>, root: i32) -> Result<SpaceId, Error> {
        if let Some(why) = kernel::objection().or_else(|| shadow_stack::is_on(pid).then_some(shadow_stack::OBJECTION)) {
            return Err(Error(format!("cannot attach to {}: {why}", procfs::describe(pid))));
        }
        let (mut seen, mut seized, mut refused) = (HashSet::new(), Vec::new(), false);
        let deadline = now() + HANDOVER;
        // A thread that is not seized yet may start another, so the list is read until it holds no new one.
        while !refused {
            let new: Vec<_> = procfs::threads(pid).into_iter().filter(|&tid| seen.insert(tid)).collect();
            if new.is_empty() {
                break;
            }
            refused = new
                .into_iter()
                .any(|tid| seize_thread(tid, deadline).map(|new| seized.extend(new.then_some(tid))).is_err());
        }
        let parent = Stat::of(pid).map_or(0, |stat| stat.parent);
        let shared = self.thread(parent).filter(|_| inject::share_memory(parent, pid)).map(|parent| parent.id.space);
        let own = || seized.iter().find_map(|&tid| Space::new(pid, tid, &self.files).ok());
        let space = match (refused, shared) {
            (false, Some(shared)) if !seized.is_empty() => Some(shared),
            (false, _) => own().map(|space| self.add_space(space)),
            (true, _) => None,
        };
        let Some(space) = space else {
            let error = refusal::explain(pid);
            seized.iter().for_each(|&tid| ptrace::interrupt(tid));
            self.abandoned.extend(seized.into_iter().map(|tid| (tid, false)));
            return Err(error);
        };
        log::debug!("seized {} threads of process {pid}, in space {space}", seized.len());
        self.processes
            .insert(pid, Process { identity: Identity::of(pid), named, root, parent, threads: 0, started: true });
        seized.into_iter().for_each(|tid| self.add_thread(Thread::new(ThreadId { tid, pid, space })));
        Ok(space)
    }

    fn name(&mut self, pid: i32) {
        self.named.push(pid);
        self.first_named.get_or_insert(pid);
    }

    /// Seizes a `-c` command that is held before its exec.
    pub fn attach_command(&mut self, pid: i32) -> Result<(), Error> {
        self.seize(pid, Some(pid), pid)?;
        self.processes.entry(pid).and_modify(|process| process.started = false);
        self.name(pid);
        Ok(())
    }

    /// Seizes a process that the user has not named. Gives no space if it has gone, or has turned out to be the child
    /// of one that is traced.
    pub fn attach_found(&mut self, pid: i32) -> Result<Option<SpaceId>, Error> {
        match self.seize(pid, None, pid) {
            Err(_) if procfs::has_ended(pid) || is_traced_by_us(pid) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Seizes a `-p` process and its descendants. Gives the reason for each descendant that refuses.
    pub fn attach_named(&mut self, id: i32) -> Result<Vec<Error>, Error> {
        let pid = Fields::status(id).ok().and_then(|status| status.get("Tgid")).ok_or_else(|| refusal::explain(id))?;
        if pid != id {
            return Err(Error(format!("{id} is a thread of {}; name that process", procfs::describe(pid))));
        } else if self.is_rdtrace(pid) {
            return Err(Error(format!("process {pid} is rdtrace itself; name another")));
        } else if let Err(error @ elf::Error::Is32Bit { .. }) = self.files.borrow_mut().modules(pid) {
            return Err(Error(format!("cannot attach to {}: {error}", procfs::describe(pid))));
        } else if self.is_named(pid) {
            return Ok(Vec::new());
        }
        if !self.processes.contains_key(&pid) {
            self.seize(pid, Some(pid), pid)?;
        }
        self.processes.entry(pid).and_modify(|process| _ = process.named.get_or_insert(pid));
        self.name(pid);

        // Children that are born from here on are seized by the kernel.
        let (mut seen, mut refusals) = (HashSet::new(), Vec::new());
        loop {
            let wanted = |child| seen.contains(&child) || !(self.is_rdtrace(child) || is_traced_by_us(child));
            let mut family = procfs::descendants(pid, wanted);
            family.retain(|&child| seen.insert(child));
            if family.is_empty() {
                return Ok(refusals);
            }
            for child in family {
                // One that is exiting has no memory left.
                let is_exiting = || match Fields::status(child) {
                    Ok(status) => status.get::<u64>("VmSize").is_none(),
                    Err(error) => procfs::is_gone(&error),
                };
                let refusal = self.seize(child, Some(pid), pid).err();
                refusals.extend(refusal.filter(|_| !is_exiting() && !is_traced_by_us(child)));
            }
        }
    }
}
