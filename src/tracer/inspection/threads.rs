//! Asking the runtimes of a process about its threads, and following waits from holder to holder.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;

use crate::elf::Module;
use crate::os::{MILLISECOND, now};
use crate::procfs::{self, sleep::Sleep};
use crate::runtime::{Detected, Futex, Holder, Lock, Roster, Subject, Threads};
use crate::unwind::{Evidence, Reader};

/// A thread that a runtime has no name for may just be starting. It is taken to stay so only once it has asked this
/// often, and for this long.
const EAGER_QUESTIONS: u32 = 16;
const EAGER_TIME: u64 = 100 * MILLISECOND;
/// A thread whose name has been unreadable for this long is taken to have left its runtime.
const LONGEST_LAPSE: u64 = 2000 * MILLISECOND;
/// No line of holders is followed further than this.
const MOST_HOLDERS: usize = 256;

/// The words for a state's letter.
pub fn status(state: char) -> &'static str {
    match state {
        'S' => "sleeping",
        'D' => "in an uninterruptible sleep",
        'T' => "stopped",
        _ => "running",
    }
}

/// The wait on a futex that a thread is in. One with a timeout goes on as another call once it has been interrupted.
fn futex(tid: i32) -> Option<Futex> {
    const LOCK_PI2: i32 = 13;
    let (libc::SYS_futex | libc::SYS_restart_syscall, [address, operation, value, ..]) = Sleep::of(tid)?.call? else {
        return None;
    };
    match operation as i32 & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME) {
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => Some(Futex { address, value: Some(value as u32) }),
        libc::FUTEX_LOCK_PI | LOCK_PI2 => Some(Futex { address, value: None }),
        _ => None,
    }
}

/// The ids by which the threads of a process know themselves, which in a container are not the helper's.
#[derive(Default)]
struct OwnIds(RefCell<HashMap<i32, i32>>);

impl OwnIds {
    fn of(&self, tid: i32) -> i32 {
        *self.0.borrow_mut().entry(tid).or_insert_with(|| procfs::own_id(tid).unwrap_or(tid))
    }

    /// The one of `tids` that knows itself as `id`.
    fn find(&self, id: i32, tids: &[i32]) -> Option<i32> {
        tids.iter().filter(|&&tid| tid == id).chain(tids).copied().find(|&tid| self.of(tid) == id)
    }
}

/// What is kept of the threads of one process.
pub struct Roll {
    runtimes: Detected<dyn Threads>,
    ids: OwnIds,
    /// When each thread first asked for its name, and how often it has.
    questions: HashMap<i32, (u64, u32)>,
    /// The threads that a runtime has named, each with the time since which it has had no answer, if it has none now.
    lapses: HashMap<i32, Option<u64>>,
}

impl Default for Roll {
    fn default() -> Roll {
        let (ids, questions, lapses) = Default::default();
        Roll { runtimes: Detected::new(|runtime| runtime.threads), ids, questions, lapses }
    }
}

/// The [`Roll`] at work on one question.
pub struct RollCall<'a> {
    roll: &'a mut Roll,
    pid: i32,
    tids: &'a [i32],
    reader: &'a Reader<'a>,
}

impl Roll {
    pub fn call<'a>(
        &'a mut self,
        modules: &Rc<[Module]>,
        process: (i32, &'a [i32]),
        reader: &'a Reader,
    ) -> RollCall<'a> {
        self.runtimes.refresh(modules, reader);
        RollCall { roll: self, pid: process.0, tids: process.1, reader }
    }

    /// Returns whether the thread has ever asked for its name.
    pub fn forget(&mut self, tid: i32) -> bool {
        self.ids.0.get_mut().remove(&tid);
        self.lapses.remove(&tid);
        self.questions.remove(&tid).is_some()
    }
}

impl RollCall<'_> {
    /// The first answer that a runtime has about a thread.
    fn ask<T>(&mut self, tid: i32, question: fn(&mut dyn Threads, &Subject, &Reader) -> Option<T>) -> Option<T> {
        let Roll { runtimes, ids, .. } = &mut *self.roll;
        let roster = Roster { first: ids.of(self.pid), has: &|id| ids.find(id, self.tids).is_some() };
        let subject = Subject { id: ids.of(tid), roster, futex: &|| futex(tid) };
        runtimes.found().find_map(|runtime| question(runtime, &subject, self.reader))
    }

    /// The name that a runtime has for the thread, and whether that answer may be kept.
    pub fn name(&mut self, tid: i32) -> (Option<(String, Evidence)>, bool) {
        let name = self.ask(tid, |runtime, thread, reader| runtime.name(thread, reader));
        if name.is_some() {
            self.roll.lapses.insert(tid, None);
        } else if let Some(lapse) = self.roll.lapses.get_mut(&tid) {
            lapse.get_or_insert_with(now);
        }
        let (since, count) = self.roll.questions.entry(tid).or_insert_with(|| (now(), 0));
        *count = count.saturating_add(1);
        let has_waited = *count > EAGER_QUESTIONS && now() - *since > EAGER_TIME;
        let is_settled = name.is_some() || has_waited || !self.may_give_names();
        (name, is_settled)
    }

    /// Whether a runtime has had a name for the thread, and has only lately failed to give it.
    pub fn has_just_lost_name(&self, tid: i32) -> bool {
        self.roll.lapses.get(&tid).copied().flatten().is_some_and(|since| now() - since < LONGEST_LAPSE)
    }

    /// Whether the process has a runtime that names its threads, or may be about to.
    pub fn may_give_names(&mut self) -> bool {
        let runtimes = &mut self.roll.runtimes;
        runtimes.is_any_starting() || runtimes.found().any(|runtime| runtime.gives_names())
    }

    pub fn status(&mut self, tid: i32) -> Option<&'static str> {
        self.ask(tid, |runtime, thread, reader| runtime.status(thread, reader))
    }

    pub fn lock(&mut self, tid: i32) -> Option<Lock> {
        self.ask(tid, |runtime, thread, reader| runtime.lock(thread, reader))
    }

    /// The thread that `tid` waits for.
    pub fn holder(&mut self, tid: i32) -> Option<i32> {
        let Holder::Thread(id) = self.lock(tid)?.holder else { return None };
        self.roll.ids.find(id, self.tids)
    }

    pub fn holder_name(&mut self, tid: i32) -> Option<String> {
        if let Holder::Other(words) = self.lock(tid)?.holder {
            return Some(words);
        }
        let holder = self.holder(tid)?;
        Some(self.name(holder).0.map_or_else(|| procfs::name(holder), |(name, _)| name))
    }

    /// The threads that `tid` waits for in turn, if they lead back to it.
    fn cycle(&mut self, tid: i32) -> Option<Vec<i32>> {
        let mut line = vec![tid];
        while line.len() <= MOST_HOLDERS {
            match self.holder(*line.last()?)? {
                next if next == tid => return Some(line),
                next if line.contains(&next) => return None,
                next => line.push(next),
            }
        }
        None
    }

    /// Threads that run on can seem to form a cycle for a moment, so it must be there in a second reading too.
    pub fn is_deadlocked(&mut self, tid: i32) -> bool {
        self.cycle(tid).is_some_and(|cycle| {
            let memory = crate::os::memory::Memory(tid);
            let mut again = RollCall { roll: self.roll, pid: self.pid, tids: self.tids, reader: &Reader::new(&memory) };
            again.cycle(tid) == Some(cycle)
        })
    }
}
