//! Taking on running processes, with all their threads and descendants.
//!
//! This takes two steps. A process is *enrolled* without being touched, so that its probes can be matched and planned. It
//! is *seized* only when that is done, and halted in the same instant. A thread that ran under ptrace before its waits were
//! hooked could have one cut short by an ignored signal, and one that stopped would have to wait for the planning.

use hashbrown::HashSet;

use super::{Process, Tracees, refusal};
use crate::arch::{inject, shadow_stack};
use crate::elf;
use crate::os::memory::CodeMemory;
use crate::os::{MILLISECOND, kernel, now, pause, ptrace};
use crate::procfs::{self, Fields, Stat};
use crate::tracer::Error;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::slot::Identity;
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;

/// How long an earlier rdtrace is given to let go.
const HANDOVER: u64 = 2000 * MILLISECOND;

/// A `-p` process whose descendants may not all be known yet.
pub(super) struct Family {
    root: i32,
    seen: HashSet<i32>,
}

/// A process that could be enrolled, and then not be seized.
pub struct Refused {
    pub pid: i32,
    pub is_named: bool,
    pub why: Error,
}

fn is_traced_by_us(tid: i32) -> bool {
    procfs::tracer(tid) == Some(std::process::id() as i32)
}

fn is_an_rdtrace(pid: i32) -> bool {
    procfs::name(pid) == procfs::name(std::process::id() as i32)
}

/// Whether a process has refused only because it is exiting, or has turned out to be the child of one that is traced.
fn is_excused(pid: i32) -> bool {
    let has_no_memory = |status: Fields| status.get::<u64>("VmSize").is_none();
    Fields::status(pid).map_or_else(|error| procfs::is_gone(&error), has_no_memory) || is_traced_by_us(pid)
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
        // A tracer may have let go between the attempt and the look.
        let worth_retrying = procfs::tracer(tid).map_or_else(|| !std::mem::replace(&mut was_free, true), is_an_rdtrace);
        if !worth_retrying || now() > deadline {
            return Err(());
        }
        round += 1;
        pause(round);
    }
}

/// Seizes every thread of a process, starting with those `known`. Gives the threads, and whether none has refused.
fn seize_threads(pid: i32, mut known: Vec<i32>) -> (Vec<i32>, bool) {
    let (mut seen, mut seized, deadline) = (HashSet::new(), Vec::new(), now() + HANDOVER);
    loop {
        // The first thread comes last, since the kernel drops an ignored signal for as long as that one is not traced.
        for tid in known.into_iter().rev().filter(|&tid| seen.insert(tid)) {
            let Ok(is_new) = seize_thread(tid, deadline) else { return (seized, false) };
            seized.extend(is_new.then_some(tid));
        }
        // A thread that was not seized yet may have started another.
        known = procfs::threads(pid);
        if known.iter().all(|tid| seen.contains(tid)) {
            return (seized, true);
        }
    }
}

impl Tracees {
    /// The kernel asks the same of whoever opens a process's memory as of its tracer, so most refusals come here.
    fn open_space(&mut self, pid: i32, tids: &[i32]) -> Option<SpaceId> {
        tids.iter().find_map(|&tid| Space::new(pid, tid, &self.files).ok()).map(|space| self.add_space(space))
    }

    /// Adds a process and its threads. One that shares its parent's memory joins that space.
    fn enrol(&mut self, pid: i32, named: Option<i32>, root: i32) -> Result<SpaceId, Error> {
        if let Some(why) = kernel::objection().or_else(|| shadow_stack::is_on(pid).then_some(shadow_stack::OBJECTION)) {
            return Err(Error(format!("cannot attach to {}: {why}", procfs::describe(pid))));
        } else if procfs::tracer(pid).is_some_and(|tracer| !is_an_rdtrace(tracer)) || is_traced_by_us(pid) {
            return Err(refusal::explain(pid));
        }
        let mut tids = procfs::threads(pid);
        tids.retain(|&tid| tid != pid || !procfs::has_ended(pid));
        let parent = Stat::of(pid).map_or(0, |stat| stat.parent);
        let shared = self.thread(parent).filter(|_| inject::share_memory(parent, pid)).map(|parent| parent.id.space);
        let space = shared.filter(|_| !tids.is_empty()).or_else(|| self.open_space(pid, &tids));
        let space = space.ok_or_else(|| refusal::explain(pid))?;
        self.processes
            .insert(pid, Process { identity: Identity::of(pid), named, root, parent, threads: 0, started: true });
        tids.into_iter().for_each(|tid| self.add_thread(Thread::new(ThreadId { tid, pid, space })));
        self.unseized.push(ThreadId { tid: pid, pid, space });
        Ok(space)
    }

    fn enrolled_threads(&self, process: ThreadId) -> Vec<i32> {
        let ids = self.threads_of(process.space).map(|thread| thread.id);
        ids.filter(|id| id.pid == process.pid).map(|id| id.tid).collect()
    }

    /// Forgets a process that was enrolled, and is not going to be traced.
    fn strike_off(&mut self, process: ThreadId) {
        self.enrolled_threads(process).into_iter().for_each(|tid| _ = self.remove_thread(tid));
        self.processes.remove(&process.pid);
        self.unname(process.pid);
    }

    /// Seizes an enrolled process, which may have changed in any way since. Gives the space that it is now in. If it
    /// refuses, it is forgotten.
    fn seize_process(&mut self, process @ ThreadId { pid, space: id, .. }: ThreadId) -> Result<SpaceId, Error> {
        let enrolled = self.enrolled_threads(process);
        let (seized, is_whole) = seize_threads(pid, enrolled.clone());
        // An exec gives it other memory.
        let home = match self.spaces.get_mut(&id) {
            _ if !is_whole || seized.is_empty() => None,
            Some(space) if space.pid == pid => {
                seized.iter().find_map(|&tid| CodeMemory::open(tid).ok()).map(|text| space.text = text).and(Some(id))
            }
            Some(space) if inject::share_memory(space.pid, pid) => Some(id),
            _ => self.open_space(pid, &seized),
        };
        let Some(space) = home else {
            let error = refusal::explain(pid);
            self.strike_off(process);
            seized.iter().for_each(|&tid| ptrace::interrupt(tid));
            self.abandoned.extend(seized.into_iter().map(|tid| (tid, false)));
            return Err(error);
        };
        if space != id {
            enrolled.iter().for_each(|&tid| _ = self.remove_thread(tid));
        }
        let new = Vec::from_iter(seized.iter().copied().filter(|&tid| self.thread(tid).is_none()));
        new.into_iter().for_each(|tid| self.add_thread(Thread::new(ThreadId { tid, pid, space })));
        let seized = HashSet::<i32>::from_iter(seized);
        enrolled.into_iter().filter(|tid| !seized.contains(tid)).for_each(|tid| _ = self.remove_thread(tid));
        Ok(space)
    }

    /// A space that is enrolled and not yet seized. Children come before their parents, which they send SIGCHLD.
    pub fn next_unseized(&self) -> Option<SpaceId> {
        self.unseized.iter().map(|process| process.space).max()
    }

    pub fn is_seized(&self, id: SpaceId) -> bool {
        self.unseized.iter().all(|process| process.space != id)
    }

    /// Seizes the enrolled processes of a space and starts to halt it. Gives those that refuse.
    pub fn seize(&mut self, id: SpaceId) -> Vec<Refused> {
        let mut refusals = Vec::new();
        self.observe_space(id);
        for process @ ThreadId { pid, .. } in Vec::from_iter(self.unseized.extract_if(.., |it| it.space == id)) {
            let is_named = self.is_named(pid);
            match self.seize_process(process) {
                Ok(space) => {
                    self.halt_observed(space, self.purpose_for_successor(id));
                    log::debug!("seized process {pid}, in space {space}");
                    self.processes.entry(pid).and_modify(|process| process.identity = Identity::of(pid));
                }
                Err(why) => refusals.extend((is_named || !is_excused(pid)).then_some(Refused { pid, is_named, why })),
            }
        }
        refusals
    }

    /// Takes on the `vfork` child for which a thread of a halting space has been waiting since before it was seized.
    pub(super) fn seize_borrowers(&mut self, parent: ThreadId) {
        let Some(&Process { named, root, .. }) = self.process(parent.pid) else { return };
        for child in procfs::children(parent.tid) {
            let is_unknown = self.process(child).is_none() && inject::share_memory(parent.tid, child);
            if let Some(Ok(space)) = is_unknown.then(|| self.enrol(child, named, root)) {
                self.seize(space);
            }
        }
    }

    /// Forgets the enrolled processes that `picks` picks.
    pub fn forget_unseized(&mut self, picks: impl Fn(ThreadId, &Process) -> bool) {
        let processes = &self.processes;
        let picked = self.unseized.extract_if(.., |id| processes.get(&id.pid).is_some_and(|it| picks(*id, it)));
        Vec::from_iter(picked).into_iter().for_each(|process| self.strike_off(process));
    }

    fn name(&mut self, pid: i32) {
        self.named.push(pid);
        self.first_named.get_or_insert(pid);
    }

    /// Seizes a `-c` command that is held before its exec.
    pub fn attach_command(&mut self, pid: i32) -> Result<(), Error> {
        self.enrol(pid, Some(pid), pid)?;
        self.unseized.pop().into_iter().try_for_each(|process| self.seize_process(process).map(drop))?;
        self.processes.entry(pid).and_modify(|process| process.started = false);
        self.name(pid);
        Ok(())
    }

    /// Enrols a process that the user has not named. Gives no space if it has gone, or has turned out to be the child
    /// of one that is traced.
    pub fn enrol_found(&mut self, pid: i32) -> Result<Option<SpaceId>, Error> {
        self.enrol(pid, None, pid).map(Some).or_else(|error| if is_excused(pid) { Ok(None) } else { Err(error) })
    }

    /// Enrols a `-p` process. Its descendants are left to [`Self::enrol_descendants`].
    pub fn enrol_named(&mut self, id: i32) -> Result<(), Error> {
        let pid = Fields::status(id).ok().and_then(|status| status.get("Tgid")).ok_or_else(|| refusal::explain(id))?;
        if pid != id {
            return Err(Error(format!("{id} is a thread of {}; name that process", procfs::describe(pid))));
        } else if self.is_rdtrace(pid) {
            return Err(Error(format!("process {pid} is rdtrace itself; name another")));
        } else if let Err(error @ elf::Error::Is32Bit { .. }) = self.files.borrow_mut().modules(pid) {
            return Err(Error(format!("cannot attach to {}: {error}", procfs::describe(pid))));
        } else if self.is_named(pid) {
            return Ok(());
        }
        if !self.processes.contains_key(&pid) {
            self.enrol(pid, Some(pid), pid)?;
        }
        self.processes.entry(pid).and_modify(|process| _ = process.named.get_or_insert(pid));
        self.name(pid);
        self.families.push(Family { root: pid, seen: HashSet::new() });
        Ok(())
    }

    /// Enrols the descendants of `-p` processes that are not known yet, and gives the reason for each that refuses.
    /// Once a whole family is seized, the kernel seizes the children that are born to it.
    pub fn enrol_descendants(&mut self) -> Vec<Error> {
        let mut refusals = Vec::new();
        for Family { root, mut seen } in std::mem::take(&mut self.families) {
            let is_wanted = |child| seen.contains(&child) || !(self.is_rdtrace(child) || is_traced_by_us(child));
            let mut family = if self.is_named(root) { procfs::descendants(root, is_wanted) } else { continue };
            family.retain(|&child| seen.insert(child) && self.process(child).is_none());
            for child in family {
                refusals.extend(self.enrol(child, Some(root), root).err().filter(|_| !is_excused(child)));
            }
            self.families.extend((!self.unseized.is_empty()).then_some(Family { root, seen }));
        }
        refusals
    }
}
