//! Sampling at random instants the threads that ticks cannot sample fairly.
//!
//! A thread that a timer wakes can stay in step with the scheduler's ticks for good. For such a thread the helper chooses
//! the instants itself, which is fair for as long as the two have a CPU each. It must not stop a thread in a system call,
//! which could then return early, so every call is bracketed by hooks that keep the slot's [`transit`] word:
//!
//! - A thread in its own code is brought to a trap. If it comes to a call first, the hook there holds it back.
//! - A thread in a call is sampled at the hook after it, unless it has been asleep since the look.
//!
//! A trap takes some microseconds to arrive. A thread that is held back was in its own code and not at the call, so its
//! sample is *owed*, and is taken a moment later.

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
use crate::procfs::sleep::Usage;
use crate::procfs::{self, Fields, Stat};
use crate::tracer::ids::ThreadId;
use crate::tracer::tracees::{Phase, Stop, Tracee, Tracees};

const MOST_THREADS: usize = 8;
/// The mean time between two looks, at whichever threads, is at least this.
const SHORTEST_GAP: u64 = MILLISECOND;

/// An owed sample is tried for this often, after so many nanoseconds each time. Then it goes with the next one.
const RETRIES: u32 = 8;
const RETRY_DELAY: Range<u64> = 20_000..60_000;

/// About how long a thread takes to run again once it is let go.
const WAKING: u64 = 50_000;

/// Where a look has found a thread that is yet to be sampled.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    InOwnCode,
    /// With its count of [`wakes`].
    InCall(u64),
}

#[derive(Default)]
struct Looked {
    next: u64,
    found: Option<Found>,
    /// The CPU on which it was last seen.
    cpu: Option<usize>,
    /// How many looks have found it in its own code, and have yet to give a sample.
    owed: u64,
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

/// How many times a thread has been given a CPU, other than after losing it to another thread.
fn wakes(tid: i32) -> Option<u64> {
    let turns = Usage::counted(tid).ok()??.turns;
    Some(turns.saturating_sub(Fields::scheduler(tid).ok()?.get("nr_involuntary_switches")?))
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
    let mut regular = owners.sampler.pacing.regular();
    regular.retain(|&tid| !owners.looks.barred.contains(&tid) && is_bracketed(&owners.tracees, tid));
    // The helper needs a CPU on which none of them runs.
    regular.truncate(MOST_THREADS.min(*CORES - 1));
    let looks = &mut owners.looks;
    if looks.threads.extract_if(|tid, _| !regular.contains(tid)).count() > 0 {
        affinity::restore();
    }
    regular.into_iter().for_each(|tid| _ = looks.threads.entry(tid).or_default());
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

/// A look that `is_retry` seeks only the thread's own code.
fn look(tracees: &mut Tracees, tid: i32, is_retry: bool) -> Option<Found> {
    let thread = tracees.thread(tid).filter(|it| !it.hold.is_wanted() && !tracees.is_halting(it.id.space))?;
    let slot =
        thread.shared_slot().filter(|_| tracees.phase() == Phase::Running && is_bracketed(tracees, tid))?.clone();
    let change = |from, to| slot.transit.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
    let wakes = if is_retry { 0 } else { wakes(tid)? };
    let is_outside = match is_retry {
        true => change(OUTSIDE, OUTSIDE | SOUGHT),
        false => slot.transit.fetch_or(SOUGHT, SeqCst) & OUTSIDE != 0,
    };
    if is_outside {
        tracees.request_trap(tid);
        return Some(Found::InOwnCode);
    }
    (!is_retry).then_some(Found::InCall(wakes))
}

/// Looks at the threads whose time has come.
pub fn run(Owners { looks, tracees, .. }: &mut Owners, time: u64) {
    let mut is_in_the_way = false;
    for (&tid, thread) in looks.threads.iter_mut().filter(|(_, thread)| thread.due() <= time) {
        let (is_retry, stat) = (thread.next > time, Stat::of(tid).ok());
        thread.cpu = stat.as_ref().map(|stat| stat.cpu);
        // On the thread's own CPU, the helper runs only when the thread lets it.
        let is_apart = thread.cpu != sched_getcpu().ok();
        is_in_the_way |= !is_apart;
        let found = stat.filter(|stat| is_apart && stat.state == 'R').and_then(|_| look(tracees, tid, is_retry));
        thread.found = found.or(thread.found);
        if let Some((_, left)) = thread.retry.filter(|_| is_retry) {
            thread.plan_retry(left - 1);
            continue;
        }
        thread.owed += u64::from(found == Some(Found::InOwnCode));
        thread.plan_retry(if found == Some(Found::InOwnCode) { RETRIES } else { 0 });
        thread.next = after_random_gap(looks.gap);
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
    looked.found.take_if(|found| *found == Found::InOwnCode)?;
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
    let found = owners.looks.threads.get_mut(&id.tid).map(|thread| &mut thread.found);
    if let Some(Found::InCall(before)) = found.and_then(|found| found.take_if(|it| *it != Found::InOwnCode))
        && wakes(id.tid).is_some_and(|wakes| wakes <= before)
    {
        sample(owners, id, general, 1);
    }
    owners.looks.note_hold(id.tid);
    // A trap that is on its way must not find the thread in its call.
    let is_wanted = owners.tracees.thread(id.tid).is_some_and(|thread| thread.hold.is_wanted());
    (!is_wanted || guards::will_stop(&mut owners.tracees, id.tid)).then_some(0)
}
