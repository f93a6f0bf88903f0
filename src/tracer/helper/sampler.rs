//! The kernel's timers behind the `profile` probes.
//!
//! The helper runs when the target sleeps, so it cannot choose a fair instant for a sample. The kernel does, and stops
//! the thread there with a signal that the program never gets. Each thread has up to two sources of that signal:
//!
//! - A *timer* in the target, on the thread's CPU clock. It needs no privilege, but expires only at scheduler ticks.
//!   The kernel sends its signal as the thread returns to its own code, so it breaks no system call, and a tick in the
//!   kernel is seen at the call that spent it. [`Pacing`] keeps the ticks fair.
//! - A [`Counter`], where `perf_event_open` is allowed. It is exact, but covers only the thread's own code. The timer
//!   then serves only to say where the rest of the time went.
//!
//! A killed helper leaves the timers behind. Their signal is ignored or has a handler that does nothing, and the next
//! run deletes them: when it hears from one, or else as it lets the process go.

use std::io;

use hashbrown::{HashMap, HashSet};

use super::pacing::Pacing;
use super::weights::{Credit, Scale};
use crate::arch::cpu_timer::{self, DEFAULT, IGNORE, MARK, SIGNAL};
use crate::arch::inject::{Injector, inject};
use crate::arch::seccomp;
use crate::os::counter::{self, Counter};
use crate::os::ptrace::{SignalInfo, signal_bit};
use crate::os::{MILLISECOND, random};
use crate::procfs::{self, Fields, Stat};
use crate::tracer::ids::ThreadId;
use crate::tracer::tracees::{Tracee, Tracees};

/// Threads are sampled at least this often, however slow the probes, so that a scale soon has something to rest on.
const LONGEST_INTERVAL: u64 = 50 * MILLISECOND;
/// A thread with a counter is taken to stay out of the kernel after so much time in its own code.
const QUIET: u64 = 150 * MILLISECOND;
/// How many threads are checked at a time for having blocked the signal.
const CHECKED_AT_ONCE: usize = 32;

/// Where a thread had been when its signal came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    OwnCode,
    SystemCall,
    /// In a page fault, or else in the middle of a long instruction.
    Unfinished,
}

/// Whether a signal is a sample's, from this run or from one that was killed.
pub fn is_sample(info: &SignalInfo) -> bool {
    info.signal == SIGNAL && (info.code == counter::SIGNAL_CODE || info.timer.is_some_and(|timer| timer.value == MARK))
}

/// A thread's [`Counter`], with the part of its count that has not been spent in the kernel.
struct Counting {
    counter: Counter,
    sampled: u64,
    /// It begins with a period of random length, so that short threads get their share on average.
    first: Option<u64>,
    /// Its time in the kernel at the timer's last sample, and its `sampled` time when that last grew.
    in_kernel: (u64, u64),
}

impl Counting {
    /// Each period that has ended without a signal has ended in the kernel.
    fn time_in_kernel(&self, interval: u64) -> Option<u64> {
        Some(self.counter.elapsed()?.saturating_sub(self.sampled) / interval * interval)
    }

    /// Notes a sample of the timer's, and gives the gap until the next. While there is no time in the kernel to place,
    /// the timer's samples only cost the thread a stop each.
    fn next_gap(&mut self, interval: u64) -> u64 {
        if let Some(time) = self.time_in_kernel(interval).filter(|&time| time > self.in_kernel.0) {
            self.in_kernel = (time, self.sampled);
        }
        if self.sampled - self.in_kernel.1 < QUIET { interval } else { LONGEST_INTERVAL }
    }
}

/// One thread's account with the `profile` probes.
#[derive(Default)]
struct Account {
    pid: i32,
    timer: Option<i32>,
    /// The CPU time between two expiries of the timer, and what that is to become.
    gap: u64,
    next_gap: Option<u64>,
    counting: Option<Counting>,
    scale: Scale,
    credits: Vec<Credit>,
    faults: u64,
    /// Whether it has had a sample since it was last checked.
    is_heard: bool,
    /// Whether the signals that are queued for it were held up by its mask, and so say nothing of where it is.
    has_backlog: bool,
}

/// What has been done to one process.
#[derive(Default)]
struct Changes {
    /// Timers that are yet to be deleted. Those of a thread outlive it.
    unused: Vec<i32>,
    /// Whether one of them is still running.
    is_urgent: bool,
    ignores_signal: bool,
}

#[derive(Default)]
pub struct Sampler {
    periods: Vec<u64>,
    accounts: HashMap<i32, Account>,
    processes: HashMap<i32, Changes>,
    /// The threads in which the signal is to be unblocked.
    blocking: Vec<i32>,
    /// Those in which it has been, each with the mask that it was left with.
    unblocked: HashMap<i32, u64>,
    unchecked: Vec<i32>,
    pub pacing: Pacing,
}

/// Runs `body` in the parked thread `tid`.
fn in_thread(tracees: &mut Tracees, tid: i32, body: impl FnOnce(&mut Injector) -> io::Result<()>) -> io::Result<()> {
    let Some(Tracee { thread, space }) = tracees.get(tid) else { return Ok(()) };
    if !thread.hold.parked().is_some_and(|parked| seccomp::allows_timers(&parked.thread)) {
        return Err(io::Error::other(
            "its seccomp filter may forbid `timer_create`; as root, rdtrace can read the filter",
        ));
    }
    thread.hold.lend(|parked| inject(parked, &space.text, body))
}

/// Runs `body` in the first of the parked threads `tids` that can run it.
fn in_any_thread(tracees: &mut Tracees, tids: &[i32], mut body: impl FnMut(&mut Injector) -> io::Result<()>) {
    let _ = tids.iter().any(|&tid| can_run_calls(tracees, tid) && in_thread(tracees, tid, &mut body).is_ok());
}

fn can_run_calls(tracees: &Tracees, tid: i32) -> bool {
    tracees.thread(tid).and_then(|thread| thread.registers()).is_some_and(|registers| !registers.is_kernel_worker())
}

/// Takes away the samples that are pending in a thread, as a handler that ran for one would break its wait. Returns
/// whether none can be left.
fn discard_samples(tracees: &mut Tracees, tid: i32) -> bool {
    let Some(parked) = tracees.thread(tid).and_then(|thread| thread.hold.parked()) else { return false };
    let pending = Vec::from_iter(parked.thread.pending().into_iter().filter(|info| info.signal == SIGNAL));
    // The C library's own signal must not be lost.
    let discard = |injector: &mut Injector| pending.iter().try_for_each(|_| cpu_timer::discard_signal(injector));
    pending.is_empty() || pending.iter().all(is_sample) && in_thread(tracees, tid, discard).is_ok()
}

impl Changes {
    fn delete_unused(&mut self, injector: &mut Injector) {
        self.unused.drain(..).for_each(|timer| _ = cpu_timer::delete(injector, timer));
    }

    /// Sees to it that the signal cannot kill the process once the helper has gone.
    fn disarm_signal(&mut self, injector: &mut Injector) -> io::Result<()> {
        let status = Fields::status(injector.tid())?;
        if (status.mask("SigCgt") | status.mask("SigIgn")) & signal_bit(SIGNAL) == 0 {
            let before = cpu_timer::swap_action(injector, Some(IGNORE))?;
            self.ignores_signal = before[0] == DEFAULT[0];
            if !self.ignores_signal {
                // Another thread has just installed a handler.
                cpu_timer::swap_action(injector, Some(before))?;
            }
        }
        Ok(())
    }
}

impl Account {
    fn start(&mut self, injector: &mut Injector, tid: i32, interval: u64) -> io::Result<()> {
        let timer = cpu_timer::create(injector, procfs::own_id(tid).unwrap_or(tid))?;
        (self.timer, self.gap) = (Some(timer), interval);
        cpu_timer::start(injector, timer, 1 + random() % interval, interval)?;
        // The first period repeats for as long as it ends in the kernel, so it must not be very short.
        let first = (random() % interval).max(interval / 16);
        let counter = Counter::start(tid, first, SIGNAL).inspect_err(|why| log::debug!("no counter for {tid}: {why}"));
        self.counting =
            counter.ok().map(|counter| Counting { counter, sampled: 0, first: Some(first), in_kernel: (0, 0) });
        Ok(())
    }

    fn was_in_kernel(&mut self, tid: i32, origin: Origin) -> bool {
        let mut has_faulted = |stat: Stat| std::mem::replace(&mut self.faults, stat.faults) != stat.faults;
        origin == Origin::SystemCall || origin == Origin::Unfinished && Stat::of(tid).is_ok_and(&mut has_faulted)
    }

    /// The CPU time that a sample stands for. One from the timer comes with its number of `expiries`.
    fn weigh(&mut self, tid: i32, interval: u64, expiries: Option<u64>, origin: Origin) -> Option<u64> {
        let Some(charged) = expiries.map(|expiries| expiries * self.gap) else {
            let counting = self.counting.as_mut()?;
            counting.sampled +=
                counting.first.take().inspect(|_| counting.counter.set_period(interval)).unwrap_or(interval);
            return Some(interval);
        };
        if self.counting.is_none() {
            // A kernel that does not tell the real time leaves the ticks as they are.
            let used = procfs::cpu_time(tid).ok().filter(|&used| used > 0);
            return Some(used.map_or(charged, |used| self.scale.weigh(charged, used)));
        }
        self.was_in_kernel(tid, origin).then_some(())?;
        Some(self.scale.weigh(charged, self.counting.as_ref()?.time_in_kernel(interval)?))
    }
}

impl Sampler {
    pub fn is_on(&self) -> bool {
        !self.periods.is_empty()
    }

    /// The CPU time between two samples of a thread.
    pub fn interval(&self) -> Option<u64> {
        self.periods.first().map(|&shortest| shortest.min(LONGEST_INTERVAL))
    }

    /// Sets the periods of the probes, the shortest first. Returns whether they are new, in which case a thread of each
    /// process must be parked for [`Self::equip`].
    pub fn set_periods(&mut self, periods: &[u64]) -> bool {
        let are_new = self.periods != periods;
        if are_new {
            (self.periods, self.pacing) = (periods.into(), Pacing::default());
            for Account { pid, timer, .. } in std::mem::take(&mut self.accounts).into_values() {
                let changes = self.processes.entry(pid).or_default();
                changes.unused.extend(timer);
                changes.is_urgent = true;
            }
        }
        are_new
    }

    /// Uses the parked thread `tid` to bring the timers of its process into line with the probes.
    pub fn equip(&mut self, tracees: &mut Tracees, tid: i32) -> io::Result<()> {
        let Some(Tracee { thread, space }) = tracees.get(tid) else { return Ok(()) };
        let (ThreadId { pid, space: id, .. }, interval) = (thread.id, self.interval());
        let lacks = interval.is_some() && !self.accounts.contains_key(&tid);
        let is_due = lacks || self.processes.get(&pid).is_some_and(|changes| changes.is_urgent);
        if !is_due || space.is_borrowed_by(thread) || !tracees.is_started(pid) || !can_run_calls(tracees, tid) {
            return Ok(());
        }
        let own = tracees.threads_of(id).filter(|thread| interval.is_some() && thread.id.pid == pid);
        let new = Vec::from_iter(own.map(|thread| thread.id.tid).filter(|tid| !self.accounts.contains_key(tid)));
        for &tid in &new {
            let credits = self.periods.iter().map(|&period| Credit::new(period, random())).collect();
            self.accounts.insert(tid, Account { pid, credits, ..Account::default() });
            self.pacing.add(tid);
        }
        let changes = self.processes.entry(pid).or_default();
        changes.is_urgent = false;
        in_thread(tracees, tid, |injector| {
            changes.delete_unused(injector);
            let Some(interval) = interval else { return Ok(()) };
            changes.disarm_signal(injector)?;
            new.iter().try_for_each(|&tid| {
                let started = self.accounts.get_mut(&tid).map_or(Ok(()), |it| it.start(injector, tid, interval));
                started.or_else(|error| if procfs::has_ended(tid) { Ok(()) } else { Err(error) })
            })
        })
    }

    /// Gives the timer of the parked thread `tid` the gap that has been asked for.
    pub fn pace(&mut self, tracees: &mut Tracees, tid: i32) {
        let Some(account) = self.accounts.get_mut(&tid) else { return };
        if let Some((timer, gap)) = account.timer.zip(account.next_gap.take())
            && in_thread(tracees, tid, |injector| cpu_timer::start(injector, timer, gap, gap)).is_ok()
        {
            account.gap = gap;
        }
    }

    /// The periods whose probes are to fire for a sample, each with the number of times. A sample with no `origin` does
    /// not count.
    pub fn take(
        &mut self,
        tracees: &mut Tracees,
        id: ThreadId,
        info: &SignalInfo,
        origin: Option<Origin>,
    ) -> Vec<(u64, u64)> {
        let (interval, account) = (self.interval(), self.accounts.get_mut(&id.tid));
        if let Some(timer) = info.timer.filter(|timer| account.as_ref().and_then(|it| it.timer) != Some(timer.id)) {
            let changes = self.processes.entry(id.pid).or_default();
            changes.unused.push(timer.id);
            changes.is_urgent = true;
            tracees.request_trap(id.tid);
            return Vec::new();
        }
        let (Some(interval), Some(account)) = (interval, account) else { return Vec::new() };
        account.is_heard = true;
        self.pacing.note_stop(id.tid);
        let Some(origin) = origin else {
            account.scale = Scale::default();
            return Vec::new();
        };
        let weight = account.weigh(id.tid, interval, info.timer.map(|timer| 1 + u64::from(timer.overruns)), origin);
        if info.timer.is_some() {
            let gap = match &mut account.counting {
                Some(counting) => Some(counting.next_gap(interval)),
                None => self.pacing.next_gap(id.tid),
            };
            account.next_gap = gap.map(|gap| gap.max(interval)).filter(|&gap| gap != account.gap);
            account.next_gap.inspect(|_| tracees.request_trap(id.tid));
        }
        if account.has_backlog {
            account.has_backlog = Fields::status(id.tid).is_ok_and(|it| it.mask("SigPnd") & signal_bit(SIGNAL) != 0);
            return Vec::new();
        }
        self.credit(id.tid, weight.unwrap_or(0))
    }

    /// The same, for a sample that stands for so much CPU time.
    pub fn credit(&mut self, tid: i32, weight: u64) -> Vec<(u64, u64)> {
        let credits = self.accounts.get_mut(&tid).into_iter().flat_map(|account| &mut account.credits);
        credits.map(|credit| (credit.period, credit.add(weight))).collect()
    }

    /// Whether a thread is sampled only by ticks, and has stayed in step with them.
    pub fn is_in_step(&self, tid: i32) -> bool {
        self.accounts.get(&tid).is_some_and(|account| account.counting.is_none() && account.scale.is_in_step())
    }

    /// Whether the kernel may have sent this thread SIGIO because it had no room to queue a counter's signal.
    pub fn has_counter(&self, tid: i32) -> bool {
        self.accounts.get(&tid).is_some_and(|account| account.counting.is_some())
    }

    /// Looks, a few at a time, for threads that have blocked the signal by a system call of their own.
    /// Those that are `idle` have had no reason to be sampled.
    pub fn check_masks(&mut self, tracees: &mut Tracees, idle: impl FnOnce() -> HashSet<i32>) {
        if self.unchecked.is_empty() {
            let idle = idle();
            let silent =
                self.accounts.iter_mut().filter_map(|(&tid, it)| (!std::mem::take(&mut it.is_heard)).then_some(tid));
            self.unchecked.extend(silent.filter(|tid| !idle.contains(tid)));
        }
        for tid in self.unchecked.split_off(self.unchecked.len().saturating_sub(CHECKED_AT_ONCE)) {
            let holds_it_up = |status: Fields| status.mask("SigPnd") & status.mask("SigBlk") & signal_bit(SIGNAL) != 0;
            if !self.blocking.contains(&tid) && Fields::status(tid).is_ok_and(holds_it_up) {
                self.blocking.push(tid);
                tracees.observe(tid);
                tracees.request_trap(tid);
            }
        }
    }

    /// Unblocks the signal in a parked thread that has been found to block it.
    pub fn unblock(&mut self, tracees: &Tracees, tid: i32) {
        let Some(index) = self.blocking.iter().position(|&blocking| blocking == tid) else { return };
        let Some(parked) = tracees.thread(tid).and_then(|thread| thread.hold.parked()) else { return };
        self.blocking.swap_remove(index);
        if let Some(mask) = parked.thread.signal_mask().ok().filter(|mask| mask & signal_bit(SIGNAL) != 0) {
            let _ = parked.thread.set_signal_mask(mask & !signal_bit(SIGNAL));
            self.unblocked.insert(tid, mask & !signal_bit(SIGNAL));
            self.accounts.entry(tid).and_modify(|account| account.has_backlog = true);
        }
    }

    /// Undoes all that has been done to a halted process, whose threads are `tids`.
    pub fn release(&mut self, tracees: &mut Tracees, pid: i32, tids: &[i32]) {
        let was_sampled = self.processes.contains_key(&pid);
        let mut changes = self.processes.remove(&pid).unwrap_or_default();
        changes.unused.extend(tids.iter().filter_map(|tid| self.accounts.remove(tid)?.timer));
        // The signal of a killed run's timer would break a wait that this release has cut short.
        changes.unused.extend(procfs::timers(pid, SIGNAL, MARK));
        changes.unused.sort_unstable();
        changes.unused.dedup();
        if !was_sampled && changes.unused.is_empty() {
            return;
        }
        // They go first, since a thread that discards its samples uses time, and so could get another.
        in_any_thread(tracees, tids, |injector| {
            changes.delete_unused(injector);
            Ok(())
        });
        let mut is_clear = true;
        for &tid in tids {
            self.pacing.forget(tid);
            let left_with = self.unblocked.remove(&tid);
            is_clear &= discard_samples(tracees, tid);
            let Some(parked) = tracees.thread(tid).and_then(|thread| thread.hold.parked()) else { continue };
            if let Some(mask) = left_with.filter(|&mask| parked.thread.signal_mask() == Ok(mask)) {
                let _ = parked.thread.set_signal_mask(mask | signal_bit(SIGNAL));
            }
        }
        if changes.ignores_signal && is_clear {
            in_any_thread(tracees, tids, |injector| {
                let is_ours = cpu_timer::swap_action(injector, None)?[0] == IGNORE[0];
                if is_ours { cpu_timer::swap_action(injector, Some(DEFAULT)).map(drop) } else { Ok(()) }
            });
        }
    }

    /// Forgets a thread, and its process if it `is_last` there: an exec or an exit deletes every timer.
    pub fn forget(&mut self, ThreadId { tid, pid, .. }: ThreadId, is_last: bool) {
        let timer = self.accounts.remove(&tid).and_then(|account| account.timer);
        self.processes.entry(pid).and_modify(|changes| changes.unused.extend(timer));
        self.blocking.retain(|&blocking| blocking != tid);
        self.unblocked.remove(&tid);
        self.pacing.forget(tid);
        if is_last {
            self.processes.remove(&pid);
        }
    }
}
