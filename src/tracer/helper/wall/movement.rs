//! Finding which threads of a process have run, without looking at each.
//!
//! The kernel adds up the CPU time of all of a process's threads in one call. If the threads that have run lately account
//! for that sum, no other has moved. Otherwise the others are read, the latest to have run first, until it is explained.

use hashbrown::HashSet;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::Debt;
use super::names::Checked;
use super::sleeper::Sight;
use crate::os::nanoseconds;
use crate::procfs::names::NameFile;
use crate::procfs::sleep::Usage;
use crate::tracer::ids::SpaceId;
use crate::tracer::tracees::Tracees;

/// For how many rounds after it has run a thread is looked at in each. The kernel counts a thread's time only at a
/// switch or a tick, so nothing else shows that it has just woken.
const ACTIVE_ROUNDS: u64 = 4;
/// The sum costs the kernel some time for each thread, so it is not asked for again before this long for each idle one.
const PAUSE_PER_THREAD: u64 = 80_000;

#[derive(Default)]
pub(super) struct Watched {
    pub tid: i32,
    usage: Option<Usage>,
    /// How many rounds ago it last ran.
    rest: u64,
    /// Where it sleeps, if that is known.
    pub sight: Option<Sight>,
    /// By how much its time awake is ahead of the firings that it has earned so.
    pub lead: i64,
    pub awake: Debt,
    pub asleep: Debt,
    pub name_file: Option<NameFile>,
}

impl Watched {
    pub fn is_idle(&self) -> bool {
        self.rest > ACTIVE_ROUNDS && self.sight.is_some()
    }

    fn cpu(&self) -> u64 {
        self.usage.map_or(0, |usage| usage.cpu)
    }

    /// Gives the CPU time that it has used since the last reading.
    fn read(&mut self) -> i64 {
        let (before, Ok(usage)) = (self.cpu(), Usage::of(self.tid)) else { return 0 };
        if let Some(earlier) = self.usage.replace(usage).filter(|&earlier| earlier != usage) {
            self.lead += (usage.cpu + usage.delay).saturating_sub(earlier.cpu + earlier.delay) as i64;
            self.rest = 0;
        }
        usage.cpu.saturating_sub(before) as i64
    }
}

/// The threads of one process.
#[derive(Default)]
pub(super) struct Watch {
    /// The space's threads when `threads` was last brought into line with them.
    members: Vec<i32>,
    /// The latest to have run come first.
    pub threads: Vec<Watched>,
    /// The CPU time of the whole process.
    pub clock: u64,
    /// The most of that which can be the time of threads that have ended.
    ended: i64,
    /// When the clock was last read.
    summed: u64,
    pub names: Checked,
}

impl Watch {
    fn follow_members(&mut self, tracees: &Tracees, id: SpaceId) {
        let Some(space) = tracees.space(id).filter(|space| space.threads != self.members) else { return };
        self.members.clone_from(&space.threads);
        let own = tracees.threads_of(id).filter(|thread| !space.is_borrowed_by(thread));
        let mut new = HashSet::<i32>::from_iter(own.map(|thread| thread.id.tid));
        let gone = self.threads.extract_if(.., |thread| !new.remove(&thread.tid));
        self.ended += gone.map(|thread| thread.cpu() as i64).sum::<i64>();
        let born = self.members.iter().filter(|tid| new.contains(*tid));
        self.threads.splice(..0, born.map(|&tid| Watched { tid, ..Watched::default() }));
    }

    /// Begins a round. A thread that is idle afterwards is taken not to have run since the last.
    pub fn update(&mut self, tracees: &Tracees, id: SpaceId, time: u64) {
        self.follow_members(tracees, id);
        let (mut known, mut active, mut idle) = (0, Vec::new(), Vec::with_capacity(self.threads.len()));
        for thread in &mut self.threads {
            thread.rest += 1;
            known += thread.cpu() as i64;
            if thread.is_idle() { idle.push(thread) } else { active.push(thread) }
        }
        known += active.iter_mut().map(|thread| thread.read()).sum::<i64>();
        if time < self.summed + PAUSE_PER_THREAD * idle.len() as u64 {
            return;
        }
        self.summed = time;
        let clock = tracees.space(id).and_then(|space| clock_getcpuclockid(Pid::from_raw(space.pid)).ok());
        self.clock = clock.map_or(0, nanoseconds);
        // Threads run on while they are read, so the time that they do not account for is known only within bounds.
        let most = self.clock as i64 - known;
        let mut least = most;
        for thread in active.into_iter().chain(idle) {
            if least <= self.ended && self.clock != 0 {
                break;
            }
            least -= thread.read();
        }
        // If every thread has been read, what is left over is the time of some that have ended. The next round narrows it.
        self.ended = if least > self.ended { most } else { self.ended.min(most) };
        self.threads.sort_by_key(|thread| thread.rest);
    }
}
