//! The threads, processes and address spaces that are traced, and whether each thread runs.
//!
//! Nothing here fires a probe or knows of the script. A thread can be killed at any instant, so every look-up may find
//! nothing, and none panics.

mod attach;
pub mod faults;
mod grace;
mod halts;
pub mod moved;
pub mod refusal;
mod requeued;
mod resuming;
mod stop;
pub mod tasks;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use nix::sys::eventfd::EventFd;

pub use self::attach::Refused;
pub use self::grace::{Awaited, FIRING_PATIENCE};
pub use self::halts::Purpose;
use self::requeued::Requeued;
pub use self::stop::Stop;
use super::ids::{SpaceId, ThreadId};
use super::slot::{Identity, SlotRef};
use super::space::{Access, Drivers, Scene, Space};
use super::thread::{Overlong, Thread};
use crate::elf::Files;
use crate::os::ptrace::{Contents, Stopped};
use crate::probe;

/// Which probes may fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Sites may be enabled, but nothing fires before `BEGIN`.
    Starting,
    Running,
    /// Nothing fires but `END`.
    Ending,
}

pub struct Process {
    pub identity: Identity,
    /// The process named by `-c` or `-p` that it is or descends from.
    pub named: Option<i32>,
    /// The first of its ancestors to be traced, or itself.
    pub root: i32,
    pub parent: i32,
    pub threads: usize,
    /// False while a command still runs the helper's code, before its exec.
    pub started: bool,
}

/// One thread together with its address space.
pub struct Tracee<'a> {
    pub thread: &'a mut Thread,
    pub space: &'a mut Space,
}

pub struct Tracees {
    phase: Phase,
    /// The pid of rdtrace's other process.
    front: i32,
    threads: HashMap<i32, Thread>,
    processes: HashMap<i32, Process>,
    spaces: HashMap<SpaceId, Space>,
    last_space: SpaceId,
    /// The processes that are enrolled and not yet seized, each as its first thread.
    unseized: Vec<ThreadId>,
    families: Vec<attach::Family>,
    /// The spaces whose threads are being parked.
    halts: BTreeMap<SpaceId, halts::Halt>,
    /// Threads that stopped before their parent reported them, each with whether job control has stopped it.
    unclaimed: HashMap<i32, (Stopped, bool)>,
    /// Such threads that have been added since, and whose stops are yet to be served.
    claimed: Vec<(Stopped, bool)>,
    /// Threads that were given up before they stopped, and are detached when they do. Each comes with whether it must
    /// first be made to forget its slot.
    abandoned: HashMap<i32, bool>,
    /// Children that could not be taken on, each with the space of its parent.
    unfollowed: Vec<(i32, SpaceId)>,
    /// The waits of detached threads that need a warden.
    overlong: Vec<Overlong>,
    /// Threads to resume once the others have had their turn.
    served: Vec<Stopped>,
    requeued: Requeued<Contents>,
    /// The live processes named by `-c` and `-p`.
    named: Vec<i32>,
    first_named: Option<i32>,
    files: Rc<RefCell<Files>>,
    /// Becomes readable when an agent calls the helper.
    doorbell: Arc<EventFd>,
}

impl Tracees {
    pub fn new(front: i32, doorbell: Arc<EventFd>) -> Tracees {
        let (threads, processes, spaces, halts, unclaimed, claimed, abandoned, served, requeued, named, files) =
            Default::default();
        let (phase, last_space, first_named) = (Phase::Starting, 0, None);
        let (unseized, families, unfollowed, overlong) = Default::default();
        Tracees {
            phase,
            front,
            threads,
            processes,
            spaces,
            last_space,
            unseized,
            families,
            halts,
            unclaimed,
            claimed,
            abandoned,
            unfollowed,
            overlong,
            served,
            requeued,
            named,
            first_named,
            files,
            doorbell,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn set_phase(&mut self, phase: Phase) {
        log::debug!("the phase is now {phase:?}");
        self.phase = phase;
        self.spaces.values_mut().for_each(|space| space.set_open(phase == Phase::Running));
    }

    pub fn files(&self) -> Rc<RefCell<Files>> {
        self.files.clone()
    }

    pub fn is_rdtrace(&self, pid: i32) -> bool {
        pid == self.front || pid == std::process::id() as i32
    }

    pub fn get(&mut self, tid: i32) -> Option<Tracee<'_>> {
        let thread = self.threads.get_mut(&tid)?;
        Some(Tracee { space: self.spaces.get_mut(&thread.id.space)?, thread })
    }

    pub fn thread(&self, tid: i32) -> Option<&Thread> {
        self.threads.get(&tid)
    }

    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.values()
    }

    /// The threads of one space, in the order that they came.
    pub fn threads_of(&self, id: SpaceId) -> impl Iterator<Item = &Thread> {
        self.space(id).into_iter().flat_map(|space| &space.threads).filter_map(|tid| self.threads.get(tid))
    }

    pub fn process(&self, pid: i32) -> Option<&Process> {
        self.processes.get(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = (i32, &Process)> {
        self.processes.iter().map(|(&pid, process)| (pid, process))
    }

    /// Whether the process runs its own program, and not the helper's code that comes before a command's exec.
    pub fn is_started(&self, pid: i32) -> bool {
        self.process(pid).is_none_or(|process| process.started)
    }

    /// How descriptions see a process.
    pub fn matched_as(&self, pid: i32) -> probe::Process {
        probe::Process { pid, named: self.process(pid).and_then(|process| process.named) }
    }

    pub fn space(&self, id: SpaceId) -> Option<&Space> {
        self.spaces.get(&id)
    }

    pub fn space_mut(&mut self, id: SpaceId) -> Option<&mut Space> {
        self.spaces.get_mut(&id)
    }

    /// What the drivers of a space are shown of it.
    pub fn scene(&self, id: SpaceId) -> Option<Scene> {
        let space = self.space(id)?;
        let (process, modules) = (self.matched_as(space.pid), space.modules().cloned().collect());
        Some(Scene { process, tid: *space.threads.first()?, modules, doorbell: self.doorbell.clone() })
    }

    pub fn with_drivers<T>(&mut self, id: SpaceId, action: impl FnOnce(&mut Drivers, &Scene) -> T) -> Option<T> {
        let scene = self.scene(id)?;
        Some(action(&mut self.space_mut(id)?.drivers, &scene))
    }

    pub fn span(&self, id: SpaceId) -> Option<&super::jump::Span> {
        self.space(id)?.span.as_ref()
    }

    /// As [`Space::allow_globals`], if the space is still there.
    pub fn allow_globals(&mut self, id: SpaceId, allowed: Access) -> Access {
        self.space_mut(id).map_or(Access::None, |space| space.allow_globals(allowed))
    }

    pub fn spaces(&self) -> impl Iterator<Item = (SpaceId, &Space)> {
        self.spaces.iter().map(|(&id, space)| (id, space))
    }

    pub fn spaces_mut(&mut self) -> impl Iterator<Item = (SpaceId, &mut Space)> {
        self.spaces.iter_mut().map(|(&id, space)| (id, space))
    }

    pub fn space_ids(&self) -> Vec<SpaceId> {
        self.spaces.keys().copied().collect()
    }

    /// The first process that `-c` or `-p` named, which is D's `$target`.
    pub fn first_named(&self) -> Option<i32> {
        self.first_named
    }

    /// A thread through which the memory of `$target` can be read, if that is running its own program.
    pub fn thread_of_target(&self) -> Option<i32> {
        let pid = self.first_named.filter(|&pid| self.is_named(pid) && self.is_started(pid))?;
        // The first thread may have ended. Once the process is released, no other is known.
        let traced = self.spaces().find(|(_, space)| space.pid == pid).and_then(|(_, space)| space.threads.first());
        Some(traced.copied().unwrap_or(pid))
    }

    pub fn is_named(&self, pid: i32) -> bool {
        self.named.contains(&pid)
    }

    /// Whether processes were named and all of them have gone.
    pub fn is_deserted(&self) -> bool {
        self.first_named.is_some() && self.named.is_empty()
    }

    pub fn unname(&mut self, pid: i32) {
        self.named.retain(|&named| named != pid);
    }

    /// A thread's slot. The helper makes one in its own memory for a thread that has none yet.
    pub fn slot(&mut self, tid: i32) -> Option<SlotRef> {
        let thread = self.threads.get_mut(&tid)?;
        if thread.slot.is_none() {
            let identity = &self.processes.get(&thread.id.pid)?.identity;
            thread.slot = Some(SlotRef::private()).inspect(|slot| slot.assign(identity, tid));
        }
        thread.slot.clone()
    }

    pub fn add_space(&mut self, mut space: Space) -> SpaceId {
        space.set_open(self.phase == Phase::Running);
        self.last_space += 1;
        self.spaces.insert(self.last_space, space);
        self.last_space
    }

    pub fn add_thread(&mut self, mut thread: Thread) {
        let ThreadId { tid, pid, space: id } = thread.id;
        self.processes.entry(pid).and_modify(|process| process.threads += 1);
        if let Some(space) = self.spaces.get_mut(&id) {
            space.threads.push(tid);
            if self.halts.contains_key(&id) && !space.is_borrowed_by(&thread) {
                thread.hold.want();
            }
        }
        self.threads.insert(tid, thread);
    }

    /// Takes on the `child` that the thread `parent` has made with the `CLONE_*` `flags`.
    pub fn add_child(&mut self, child: i32, parent: ThreadId, flags: i32) -> io::Result<()> {
        let mut id = ThreadId { tid: child, ..parent };
        if flags & libc::CLONE_VM == 0 {
            // The memory of a process that is not dumpable cannot be opened anew.
            let copy = self.spaces.get(&parent.space).ok_or(io::ErrorKind::NotFound)?.forked(child, &self.files)?;
            id.space = self.add_space(copy);
            self.halt(id.space, self.purpose_for_successor(parent.space));
        }
        if let Some(process) = self.processes.get(&parent.pid).filter(|_| flags & libc::CLONE_THREAD == 0) {
            let identity = process.identity.forked(child);
            self.processes.insert(child, Process { identity, parent: parent.pid, threads: 0, ..*process });
            id.pid = child;
        }
        self.add_thread(Thread { newborn: true, ..Thread::new(id) });
        self.claimed.extend(self.unclaimed.remove(&child));
        Ok(())
    }

    /// The first stop of a child that reported it before it was added, with whether job control has stopped it.
    pub fn next_claimed(&mut self) -> Option<(Stop, bool)> {
        std::iter::from_fn(|| self.claimed.pop())
            .find_map(|(thread, group_stop)| Some((Stop::new(thread)?, group_stop)))
    }

    /// Gives a process that has done an exec, and its one thread's slot, the name of the new program.
    pub fn rename(&mut self, pid: i32) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        (process.identity, process.started) = (Identity::of(pid), true);
        let slot = self.threads.get(&pid).and_then(|thread| thread.slot.as_ref());
        slot.into_iter().for_each(|slot| slot.assign(&process.identity, pid));
    }

    /// Forgets a thread whose slot has been emptied, and gives it back, with its space if it was the last there.
    pub fn remove_thread(&mut self, tid: i32) -> Option<(Thread, Option<Space>)> {
        let thread = self.threads.remove(&tid)?;
        self.requeued.forget(tid);
        self.processes.entry(thread.id.pid).and_modify(|process| process.threads -= 1);
        let space = self.spaces.get_mut(&thread.id.space)?;
        space.remove_thread(&thread);
        if !space.threads.is_empty() {
            return Some((thread, None));
        }
        self.halts.remove(&thread.id.space);
        let space = self.spaces.remove(&thread.id.space);
        Some((thread, space))
    }

    /// Forgets all else that is known under this id, and gives the process if it was one's.
    pub fn remove_process(&mut self, id: i32) -> Option<Process> {
        self.unclaimed.remove(&id);
        self.abandoned.remove(&id);
        self.processes.remove(&id)
    }
}
