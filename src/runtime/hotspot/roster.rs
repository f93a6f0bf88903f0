//! The name and the state of each Java thread, and the lock that it waits for. Nothing here needs a safepoint.

use hashbrown::HashMap;

use super::heap::{Heap, Object};
use super::tables::Tables;
use super::threads::Threads;
use crate::elf::Module;
use crate::runtime::Unloadable;
use crate::runtime::threads::{self, Holder, Lock, Subject};
use crate::unwind::{Evidence, Reader};

const THREAD: &str = "java/lang/Thread";
const SYNCHRONIZER: &str = "java/util/concurrent/locks/AbstractOwnableSynchronizer";
/// The bits of a thread's status, as JVMTI defines them, in the order in which `Thread.getState` tests them.
const STATES: [(u64, &str); 4] = [(4, "RUNNABLE"), (0x400, BLOCKED), (0x10, "WAITING"), (0x20, "TIMED_WAITING")];
const BLOCKED: &str = "BLOCKED";
/// What a monitor has for its owner while that thread has yet to learn that its lock was inflated.
const ANONYMOUS: u64 = 1;
/// What it has while it is being deflated.
const DEFLATING: [u64; 2] = [2, u64::MAX];
const MAX_LOCK_STACK: u64 = 64;

pub struct JavaThreads {
    heap: Heap,
    threads: Threads,
    /// The JVM's list of its `JavaThread`s when `by_id` was made from it.
    listed: Vec<u64>,
    by_id: HashMap<i32, u64>,
    /// The thread that was last found to own a monitor. Many are likely to wait for one.
    last_owner: Option<u64>,
}

impl JavaThreads {
    pub fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn threads::Threads>), Unloadable> {
        let threads = JavaThreads::new(modules, reader)?;
        Ok((threads.heap.tables.library.clone(), Box::new(threads)))
    }

    pub fn new(modules: &[Module], reader: &Reader) -> Result<JavaThreads, Unloadable> {
        let tables = Tables::load(modules, reader)?;
        let threads = Threads::new(&tables).ok_or(Unloadable::Unknown)?;
        // Classes get their compressed addresses after the heap is made, and before the first thread is listed.
        threads.list.readings(reader).next().ok_or(Unloadable::Starting)?;
        let heap = Heap::new(tables, reader).ok_or(Unloadable::Unknown)?;
        let (listed, by_id, last_owner) = Default::default();
        Ok(JavaThreads { heap, threads, listed, by_id, last_owner })
    }

    fn member(&self, structure: u64, name: &str) -> Option<u64> {
        Some(structure.wrapping_add(self.heap.tables.offset(name)?))
    }

    fn id_of(&self, thread: u64, reader: &Reader) -> Option<i32> {
        let native = self.heap.tables.any_field(&["JavaThread::_osthread", "Thread::_osthread"])?.of(thread, reader)?;
        Some(reader.unsigned(self.member(native, "OSThread::_thread_id")?, 4)? as i32)
    }

    /// The `JavaThread` that has this id.
    fn find(&mut self, id: i32, reader: &Reader) -> Option<u64> {
        self.threads.list.readings(reader).find_map(|listed| self.find_among(listed, id, reader))
    }

    fn find_among(&mut self, listed: Vec<u64>, id: i32, reader: &Reader) -> Option<u64> {
        let is_it = |thread: &u64| listed.contains(thread) && self.id_of(*thread, reader) == Some(id);
        if let known @ Some(_) = self.by_id.get(&id).into_iter().chain(listed.last()).copied().find(is_it) {
            return known;
        } else if listed != self.listed {
            self.by_id = listed.iter().filter_map(|&thread| Some((self.id_of(thread, reader)?, thread))).collect();
            self.listed = listed;
        }
        self.by_id.get(&id).copied().filter(|&thread| self.id_of(thread, reader) == Some(id))
    }

    /// The `JavaThread` of a `Thread` that is running on one.
    fn native_of(&mut self, object: Object, reader: &Reader) -> Option<u64> {
        self.heap.number(object, (THREAD, "eetop"), 8, reader).filter(|&thread| thread != 0)
    }

    /// The `Thread` of a `JavaThread`.
    fn object(&mut self, thread: u64, reader: &Reader) -> Option<Object> {
        let object = self.heap.held_at(self.member(thread, "JavaThread::_threadObj")?, reader)?;
        (self.native_of(object, reader)? == thread).then_some(object)
    }

    fn name_of(&mut self, thread: u64, reader: &Reader) -> Option<String> {
        let object = self.object(thread, reader)?;
        let name = self.heap.reference(object, (THREAD, "name"), reader)?;
        self.heap.string(name, reader)
    }

    /// A field that virtual threads lack, and that JDKs with those keep in an object of its own.
    fn platform_field(&mut self, object: Object, name: &'static str, size: usize, reader: &Reader) -> Option<u64> {
        match self.heap.tables.offset("JavaThread::_vthread") {
            None => self.heap.number(object, (THREAD, name), size, reader),
            Some(_) => {
                let holder = self.heap.reference(object, (THREAD, "holder"), reader)?;
                self.heap.number(holder, ("java/lang/Thread$FieldHolder", name), size, reader)
            }
        }
    }

    /// The name of a `JavaThread`, with its id in Java, its id in the kernel, and whether it is a daemon.
    pub fn identity(&mut self, thread: u64, reader: &Reader) -> Option<(String, [u64; 3])> {
        let object = self.object(thread, reader)?;
        let (id, is_daemon) =
            (self.heap.number(object, (THREAD, "tid"), 8, reader)?, self.platform_field(object, "daemon", 1, reader)?);
        Some((self.name_of(thread, reader)?, [id, self.id_of(thread, reader)? as u64, is_daemon]))
    }

    fn state_of(&mut self, thread: u64, reader: &Reader) -> Option<&'static str> {
        let object = self.object(thread, reader)?;
        let status = self.platform_field(object, "threadStatus", 4, reader)?;
        STATES.iter().find(|(bit, _)| status & bit != 0).map(|(_, name)| *name)
    }

    fn has_on_lock_stack(&self, thread: u64, object: Object, reader: &Reader) -> Option<bool> {
        let stack = self.member(thread, "JavaThread::_lock_stack")?;
        let top = thread.wrapping_add(reader.unsigned(self.member(stack, "LockStack::_top")?, 4)?);
        let mut entries = (self.member(stack, "LockStack::_base[0]")?..top).step_by(8).take(MAX_LOCK_STACK as usize);
        Some(entries.any(|entry| self.heap.is_root(entry, object, reader)))
    }

    /// From JDK 24 on, an owner is the id of a Java thread. Before, it is a `JavaThread` or an address on its stack.
    fn owner(&mut self, monitor: u64, object: Object, reader: &Reader) -> Option<Holder> {
        let word = |name| reader.pointer(self.member(monitor, name)?, 0);
        let owner = word("ObjectMonitor::_owner").filter(|owner| !DEFLATING.contains(owner))?;
        let id_at = self.heap.tables.offset("JavaThread::_monitor_owner_id");
        let on_stack = if id_at.is_some() { word("ObjectMonitor::_stack_locker") } else { Some(owner) };
        let owns = |&thread: &u64| match id_at {
            _ if owner == ANONYMOUS => self.has_on_lock_stack(thread, object, reader) == Some(true),
            Some(offset) => reader.pointer(thread, offset) == Some(owner),
            None => thread == owner,
        };
        let among = |listed: Vec<u64>| {
            self.last_owner.iter().filter(|it| listed.contains(it)).chain(&listed).copied().find(owns)
        };
        let found = self.threads.list.readings(reader).find_map(among);
        self.last_owner = found.or_else(|| self.threads.owner(on_stack?, reader));
        match self.last_owner {
            Some(thread) => self.id_of(thread, reader).map(Holder::Thread),
            None => id_at.filter(|_| owner != ANONYMOUS).map(|_| Holder::Other(format!("Java thread #{owner}"))),
        }
    }

    fn monitor(&mut self, thread: u64, reader: &Reader) -> Option<Lock> {
        let [entering, waiting] = ["JavaThread::_current_pending_monitor", "JavaThread::_current_waiting_monitor"]
            .map(|name| reader.pointer(self.member(thread, name)?, 0));
        let monitor = entering.or(waiting)?;
        let object = self.heap.held_at(self.member(monitor, "ObjectMonitor::_object")?, reader)?;
        let name = self.heap.describe(object, reader)?;
        // A thread that has been notified must get the monitor back.
        Some(match entering.is_some() || self.state_of(thread, reader) == Some(BLOCKED) {
            true => Lock { name, holder: self.owner(monitor, object, reader).unwrap_or(Holder::Unknown) },
            false => Lock { name: format!("a notification on {name}"), holder: Holder::Unknown },
        })
    }

    /// What the thread has given `LockSupport.park`, as the locks of `java.util.concurrent` do.
    fn blocker(&mut self, thread: u64, reader: &Reader) -> Option<Lock> {
        let object = self.object(thread, reader)?;
        let blocker = self.heap.reference(object, (THREAD, "parkBlocker"), reader)?;
        let owner = self.heap.reference(blocker, (SYNCHRONIZER, "exclusiveOwnerThread"), reader);
        let holder = owner.and_then(|owner| match self.native_of(owner, reader) {
            // A thread is still in `park` for a moment after it has got the lock.
            Some(native) if native == thread && self.state_of(thread, reader) == Some(STATES[0].1) => None,
            Some(native) => self.id_of(native, reader).map(Holder::Thread),
            None => {
                Some(Holder::Other(format!("Java thread #{}", self.heap.number(owner, (THREAD, "tid"), 8, reader)?)))
            }
        });
        Some(Lock { name: self.heap.describe(blocker, reader)?, holder: holder.unwrap_or(Holder::Unknown) })
    }
}

impl threads::Threads for JavaThreads {
    fn name(&mut self, thread: &Subject, reader: &Reader) -> Option<(String, Evidence)> {
        let thread = self.find(thread.id, reader)?;
        // The first reading finds the offsets of fields, which are no part of the evidence.
        self.name_of(thread, reader)?;
        reader.witness(|| self.name_of(thread, reader))
    }

    fn status(&mut self, thread: &Subject, reader: &Reader) -> Option<&'static str> {
        self.find(thread.id, reader).and_then(|thread| self.state_of(thread, reader))
    }

    fn lock(&mut self, thread: &Subject, reader: &Reader) -> Option<Lock> {
        let thread = self.find(thread.id, reader)?;
        self.monitor(thread, reader).or_else(|| self.blocker(thread, reader))
    }
}
