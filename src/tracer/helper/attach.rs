//! Seizing running processes, with all their threads and descendants. No thread is stopped by it.

use hashbrown::HashSet;

use super::{Helper, Process};
use crate::arch::shadow_stack;
use crate::os::{MILLISECOND, now, pause, ptrace};
use crate::probe;
use crate::procfs::{self, Fields, Stat};
use crate::tracer::slot::Identity;
use crate::tracer::space::{Space, SpaceId};
use crate::tracer::thread::Thread;
use crate::tracer::{Error, refusal};

/// How long an earlier rdtrace is given to let go.
const HANDOVER: u64 = 2000 * MILLISECOND;

fn tracer_of(tid: i32) -> i32 {
    Fields::status(tid).get("TracerPid").unwrap_or(0)
}

fn is_traced_by_us(tid: i32) -> bool {
    tracer_of(tid) == std::process::id() as i32
}

/// Whether the thread is newly seized. It is not if it has ended, or if its birth is about to be reported.
fn seize_thread(tid: i32, deadline: u64) -> Result<bool, ()> {
    let (mut round, mut was_free) = (0, false);
    loop {
        match ptrace::seize(tid) {
            Ok(()) => return Ok(true),
            Err(_) if Stat::of(tid).is_none_or(|stat| stat.is_dead()) || is_traced_by_us(tid) => return Ok(false),
            Err(_) => {}
        }
        let tracer = tracer_of(tid);
        let is_rdtrace = tracer != 0 && procfs::name(tracer) == procfs::name(std::process::id() as i32);
        // A tracer may have let go between the attempt and the look.
        let worth_retrying = if tracer == 0 { !std::mem::replace(&mut was_free, true) } else { is_rdtrace };
        if !worth_retrying || now() > deadline {
            return Err(());
        }
        round += 1;
        pause(round);
    }
}

impl Helper {
    /// How descriptions see a process.
    pub(super) fn matched_as(&self, pid: i32) -> probe::Process {
        probe::Process { pid, named: self.processes.get(&pid).and_then(|process| process.named) }
    }

    pub(super) fn is_rdtrace(&self, pid: i32) -> bool {
        pid == self.front.pid || pid == std::process::id() as i32
    }

    pub(super) fn name(&mut self, pid: i32) {
        self.named.push(pid);
        self.first_named.get_or_insert(pid);
    }

    pub(super) fn add_space(&mut self, space: Space) -> SpaceId {
        self.last_space += 1;
        self.spaces.insert(self.last_space, space);
        self.last_space
    }

    pub(super) fn add_thread(&mut self, mut thread: Thread) {
        self.processes.entry(thread.pid).and_modify(|process| process.threads += 1);
        if let Some(space) = self.spaces.get_mut(&thread.space) {
            space.threads.push(thread.tid);
            thread.wants_trap = space.halt.is_some() && !space.is_borrowed_by(&thread);
        }
        self.threads.insert(thread.tid, thread);
    }

    /// Seizes every thread of one process.
    pub(super) fn seize(&mut self, pid: i32, named: Option<i32>, root: i32) -> Result<(), Error> {
        if shadow_stack::is_on(pid) {
            return Err(Error(format!("cannot attach to {}: {}", procfs::describe(pid), shadow_stack::OBJECTION)));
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
        let shared = self.threads.get(&parent).filter(|_| ptrace::share_memory(parent, pid)).map(|parent| parent.space);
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
        self.processes
            .insert(pid, Process { identity: Identity::of(pid), named, root, parent, threads: 0, started: true });
        seized.into_iter().for_each(|tid| self.add_thread(Thread::new(tid, pid, space)));
        Ok(())
    }

    /// `-p`.
    pub(super) fn attach_named(&mut self, id: i32) -> Result<(), Error> {
        let pid = Fields::status(id).get("Tgid").ok_or_else(|| refusal::explain(id))?;
        if pid != id {
            return Err(Error(format!("{id} is a thread of {}; name that process", procfs::describe(pid))));
        } else if self.is_rdtrace(pid) {
            return Err(Error(format!("process {pid} is rdtrace itself; name another")));
        } else if let Err(error @ crate::elf::Error::Is32Bit { .. }) = self.files.borrow_mut().modules(pid) {
            return Err(Error(format!("cannot attach to {}: {error}", procfs::describe(pid))));
        } else if self.named.contains(&pid) {
            return Ok(());
        }
        if !self.processes.contains_key(&pid) {
            self.seize(pid, Some(pid), pid)?;
        }
        self.processes.entry(pid).and_modify(|process| _ = process.named.get_or_insert(pid));
        self.name(pid);

        // Children that are born from here on are seized by the kernel.
        let mut seen = HashSet::new();
        loop {
            let wanted = |child| seen.contains(&child) || !(self.is_rdtrace(child) || is_traced_by_us(child));
            let mut family = procfs::descendants(pid, wanted);
            family.retain(|&child| seen.insert(child));
            if family.is_empty() {
                return Ok(());
            }
            for child in family {
                match self.seize(child, Some(pid), pid) {
                    // One that is exiting has no memory left.
                    Err(error) if Fields::status(child).get::<u64>("VmSize").is_some() && !is_traced_by_us(child) => {
                        self.outbox.notice(error.0)
                    }
                    _ => {}
                }
            }
        }
    }
}
