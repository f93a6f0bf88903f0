//! Sampling at random instants the threads that ticks cannot sample fairly.
//!
//! A thread that a timer wakes can stay in step with the scheduler's ticks for good. For such a thread the helper chooses
//! the instants itself, from another CPU. A look counts only if the helper is on time for it, and the thread has its CPU
//! just then. A thread that was stopped in a system call could return from it early, so every call is bracketed by hooks
//! that keep the slot's [`transit`] word:
//!
//! - A thread in its own code is brought to a trap. If it comes to a call first, the hook there holds it back.
//! - A thread in a call is sampled at the hook after it.
//!
//! A trap takes some microseconds to arrive. A thread that is held back was in its own code and not at the call, so its
//! sample is *owed*, and is taken a moment later. On a busy machine that moment can be long, so a thread whose calls are
//! *dense* goes back to the ticks there, unless it is certain to sleep by the clock.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::{HashMap, HashSet};
use nix::sched::sched_getcpu;

use super::owners::Owners;
use super::weights::Scale;
use super::{guards, sampling};
use crate::agent::layout::transit::{OUTSIDE, SOUGHT};
use crate::arch::abi::General;
use crate::os::parallel::CORES;
use crate::os::{MILLISECOND, affinity, now, random};
use crate::procfs::sleep::Turns;
use crate::procfs::{self, Stat};
use crate::tracer::ids::ThreadId;
use crate::tracer::tracees::{Phase, Stop, Tracee, Tracees};

const MOST_THREADS: usize = 8;
/// The mean time between two looks, at whichever threads, is at least this.
const SHORTEST_GAP: u64 = MILLISECOND;

/// An owed sample is tried for this often, after so many nanoseconds each time. Then it goes with the next one.
const RETRIES: u32 = 8;
const RETRY_DELAY: Range<u64> = 20_000..60_000;

/// A look that is later than this has had its instant chosen by the scheduler.
const LATE: u64 = 200_000;

/// About how long a thread takes to run again once it is let go.
const WAKING: u64 = 50_000;

#[derive(Default)]
struct Looked {
    next: u64,
    /// The CPU on which it was last seen.
    cpu: Option<usize>,
    turns: Turns,
    /// How many looks have found it in its present system call.
    in_call: u64,
    /// How many have found it in its own code, and have yet to give a sample.
    owed: u64,
    /// Whether a trap has been asked for, to give that sample.
    is_sought: bool,
    /// When that is next tried for, and how many more times.
    retry: Option<(u64, u32)>,
    scale: Scale,
}

#[derive(Default)]
pub struct Looks {
    threads: HashMap<i32, Looked>,
    /// The kernel has taken these back to a call after a signal handler, past the hook before it.
    barred: HashSet<i32>,
    /// The mean time between two looks at one thread.
    gap: u64,
}

/// Whether the thread's slot tells for certain when it is in a system call.
fn is_bracketed(tracees: &Tracees, tid: i32) -> bool {
    tracees.thread(tid).is_some_and(|thread| {
        tracees.space(thread.id.space).is_some_and(|space| space.syscalls.are_bracketed() && space.gives_slots())
            && thread.shared_slot().is_some_and(|slot| slot.transit.load(SeqCst) != 0)
    })
}

/// With exponential gaps no instant is likelier than another, even if a gap is thrown away for a new one.
fn after_random_gap(mean: u64) -> u64 {
    let chance = (random() as f64 + 1.0) / u64::MAX as f64;
    now() + (-chance.ln() * mean as f64) as u64
}

impl Looks {
    /// Notes that the helper is letting a thread go on. A look that has come due meanwhile would find it where it was held.
    pub fn note_hold(&mut self, tid: i32) {
        self.threads.entry(tid).and_modify(|thread| thread.next = after_random_gap(self.gap) + WAKING);
    }

    /// Whether the thread's samples come from here, so that those of ticks do not count.
    pub fn has(&self, tid: i32) -> bool {
        self.threads.contains_key(&tid)
    }

    /// When the next look is due.
    pub fn due(&self) -> u64 {
        self.threads.values().map(Looked::due).min().unwrap_or(u64::MAX)
    }

    pub fn bar(&mut self, tid: i32) {
        self.threads.remove(&tid);
        self.barred.insert(tid);
    }

    pub fn forget(&mut self, tid: i32) {
        self.threads.remove(&tid);
        self.barred.remove(&tid);
    }
}

/// Chooses the threads to look at.
pub fn choose(owners: &mut Owners) {
    let mut wanted = owners.sampler.pacing.out_of_reach();
    wanted.retain(|&tid| !owners.looks.barred.contains(&tid) && is_bracketed(&owners.tracees, tid));
    // The helper needs a CPU on which none of them runs.
    wanted.truncate(MOST_THREADS.min(*CORES - 1));
    let looks = &mut owners.looks;
    if looks.threads.extract_if(|tid, _| !wanted.contains(tid)).count() > 0 {
        affinity::restore();
    }
    wanted.into_iter().for_each(|tid| _ = looks.threads.entry(tid).or_default().turns.is_on_cpu(tid));
    looks.gap = owners.sampler.interval().unwrap_or(0).max(SHORTEST_GAP * looks.threads.len() as u64);
}

impl Looked {
    fn due(&self) -> u64 {
        self.retry.map_or(self.next, |(time, _)| time.min(self.next))
    }

    fn plan_retry(&mut self, left: u32) {
        let delay = RETRY_DELAY.start + random() % (RETRY_DELAY.end - RETRY_DELAY.start);
        self.retry = Some((now() + delay, left)).filter(|_| left > 0 && self.owed > 0);
    }
}

/// Asks for a sample of a thread that is at work. Gives whether it is in its own code. A look that `is_retry` seeks only that.
fn seek(tracees: &mut Tracees, tid: i32, is_retry: bool) -> Option<bool> {
    let thread = tracees.thread(tid).filter(|it| !it.hold.is_wanted() && !tracees.is_halting(it.id.space))?;
    let slot = thread.shared_slot().filter(|_| tracees.phase() == Phase::Running && is_bracketed(tracees, tid))?;
    let is_outside = match is_retry {
        true => slot.transit.compare_exchange(OUTSIDE, OUTSIDE | SOUGHT, SeqCst, SeqCst).is_ok(),
        false => slot.transit.fetch_or(SOUGHT, SeqCst) & OUTSIDE != 0,
    };
    if is_outside {
        tracees.request_trap(tid);
    }
    Some(is_outside)
}

/// Looks at the threads whose time has come.
pub fn run(Owners { looks, tracees, .. }: &mut Owners, time: u64) {
    let mut is_in_the_way = false;
    for (&tid, thread) in looks.threads.iter_mut().filter(|(_, thread)| thread.due() <= time) {
        let lateness = time.checked_sub(thread.next);
        if lateness.is_some() {
            thread.next = after_random_gap(looks.gap);
        }
        let counts = lateness.is_some_and(|lateness| lateness <= LATE);
        let retries = thread.retry.filter(|&(due, _)| due <= time).map(|(_, left)| left - 1);
        if !counts && retries.is_none() {
            continue;
        }
        let stat = Stat::of(tid).ok();
        thread.cpu = stat.as_ref().map(|stat| stat.cpu);
        // On the thread's own CPU, the helper runs only when the thread lets it.
        let is_apart = thread.cpu != sched_getcpu().ok();
        is_in_the_way |= !is_apart;
        let is_at_work = is_apart && stat.is_some_and(|stat| stat.state == 'R') && thread.turns.is_on_cpu(tid);
        let is_in_own_code = is_at_work.then(|| seek(tracees, tid, !counts)).flatten();
        thread.is_sought |= is_in_own_code == Some(true);
        retries.into_iter().for_each(|left| thread.plan_retry(left));
        match is_in_own_code.filter(|_| counts) {
            Some(true) => {
                thread.owed += 1;
                thread.plan_retry(RETRIES);
            }
            Some(false) => thread.in_call += 1,
            None => {}
        }
    }
    if is_in_the_way {
        let _ = affinity::avoid(looks.threads.values().filter_map(|thread| thread.cpu));
    }
}

/// Fires the probes for so many looks.
fn sample(owners: &mut Owners, id: ThreadId, general: &General, count: u64) {
    let (gap, used) = (owners.looks.gap, procfs::cpu_time(id.tid));
    if let (Some(thread), Ok(used)) = (owners.looks.threads.get_mut(&id.tid), used) {
        let due = owners.sampler.credit(id.tid, thread.scale.weigh(count * gap, used));
        sampling::fire(owners, id, general, due);
    }
}

/// Samples a thread that has trapped, if a look has asked for that.
pub fn on_trap(owners: &mut Owners, stop: &Stop) -> Option<()> {
    let Tracee { thread, space } = owners.tracees.get(stop.tid)?;
    let (id, transit) = (thread.id, &thread.shared_slot()?.transit);
    // The vDSO's calls have no hooks, and need none, since a stop cuts none of them short.
    let is_in_own_code = transit.compare_exchange(OUTSIDE | SOUGHT, OUTSIDE, SeqCst, SeqCst).is_ok()
        && stop.registers.syscall().is_none();
    let looked = owners.looks.threads.get_mut(&id.tid)?;
    std::mem::take(&mut looked.is_sought).then_some(())?;
    owners.sampler.pacing.note_trap(id.tid, is_in_own_code);
    let Some((general, _)) = sampling::program_registers(space, id.tid, &stop.registers).filter(|_| is_in_own_code)
    else {
        looked.plan_retry(looked.retry.map_or(0, |(_, left)| left));
        return None;
    };
    looked.retry = None;
    let count = std::mem::take(&mut looked.owed);
    sample(owners, id, &general, count);
    Some(())
}

/// Serves a thread that has come to a hook beside a system call since it was sought. Gives `None` while it must wait on.
pub fn on_bracket(owners: &mut Owners, id: ThreadId, general: &General) -> Option<u64> {
    if let Some(count @ 1..) = owners.looks.threads.get_mut(&id.tid).map(|thread| std::mem::take(&mut thread.in_call)) {
        sample(owners, id, general, count);
    }
    owners.looks.note_hold(id.tid);
    // A trap that is on its way must not find the thread in its call.
    let is_wanted = owners.tracees.thread(id.tid).is_some_and(|thread| thread.hold.is_wanted());
    (!is_wanted || guards::will_stop(&mut owners.tracees, id.tid)).then_some(0)
}
