//! Giving threads the timers that sample them, and taking those away.

use std::io;

use hashbrown::{HashMap, HashSet};

use super::account::{Account, LONGEST_INTERVAL, Origin};
use super::pulses::{self, Pulses};
use crate::arch::cpu_timer::{self, MARK, SIGNAL, is_sample};
use crate::arch::inject::{Injector, inject};
use crate::arch::seccomp;
use crate::os::ptrace::{SignalInfo, signal_bit};
use crate::procfs::{self, Fields};
use crate::tracer::ids::ThreadId;
use crate::tracer::slot::SlotRef;
use crate::tracer::thread::Thread;
use crate::tracer::tracees::{Purpose, Tracee, Tracees};

/// How many threads are checked at a time for having blocked the signal.
const CHECKED_AT_ONCE: usize = 32;

/// What has been done to one process.
#[derive(Default)]
struct Changes {
    /// Timers that are yet to be deleted. Those of a thread outlive it.
    unused: Vec<i32>,
    /// Whether one of them is still running.
    is_urgent: bool,
    pulses: Pulses,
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
}

/// Sees to it that these signals cannot kill the process once the helper has gone.
fn disarm_signals(injector: &mut Injector, signals: impl Iterator<Item = i32>) -> io::Result<()> {
    let status = Fields::status(injector.tid())?;
    let harmless = status.mask("SigCgt") | status.mask("SigIgn");
    signals
        .filter(|&signal| harmless & signal_bit(signal) == 0)
        .try_for_each(|signal| cpu_timer::ignore(injector, signal))
}

/// The threads of the process of `id`, which leaves out a `vfork` child.
fn threads_of(tracees: &Tracees, id: ThreadId) -> impl Iterator<Item = &Thread> {
    tracees.threads_of(id.space).filter(move |thread| thread.id.pid == id.pid)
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
            self.periods = periods.into();
            self.close_accounts(|_| true);
            self.processes.values_mut().for_each(|changes| _ = changes.pulses.stop(false));
        }
        are_new
    }

    /// Closes the accounts of some processes' threads, which then lack them.
    fn close_accounts(&mut self, is_of: impl Fn(i32) -> bool) {
        for (_, account) in self.accounts.extract_if(|_, account| is_of(account.pid)) {
            let changes = self.processes.entry(account.pid).or_default();
            changes.unused.extend(account.timers());
            changes.is_urgent = true;
        }
    }

    /// Has the pulses of a thread's process end before any of its threads runs on.
    pub fn suspend_pulses(&mut self, tracees: &mut Tracees, id: ThreadId) {
        if self.processes.get_mut(&id.pid).is_some_and(|changes| changes.pulses.stop(true)) {
            tracees.halt(id.space, Purpose::Change);
        }
    }

    /// The signal of a process's pulses, if it has them.
    pub fn pulse_signal(&self, pid: i32) -> Option<i32> {
        self.processes.get(&pid)?.pulses.signal()
    }

    /// Ends the pulses of a parked thread's process if they must end, and begins them if they can. Gives the signal of
    /// those that have ended.
    fn review_pulses(&mut self, tracees: &Tracees, id: ThreadId) -> Option<i32> {
        let (parked, space) = tracees.thread(id.tid)?.hold.parked().zip(tracees.space(id.space))?;
        let (is_on, state) = (self.is_on(), &mut self.processes.entry(id.pid).or_default().pulses);
        let ended = state.take_ending(space);
        ended.inspect(|&signal| threads_of(tracees, id).for_each(|thread| pulses::end(thread, signal)));
        if is_on && state.take_beginning(&parked.thread, space).is_some() || ended.is_some() {
            self.close_accounts(|pid| pid == id.pid);
        }
        ended
    }

    /// Uses the parked thread `tid` to bring the timers of its process into line with the probes.
    pub fn equip(&mut self, tracees: &mut Tracees, tid: i32) -> io::Result<()> {
        let Some(Tracee { thread, space }) = tracees.get(tid) else { return Ok(()) };
        let (id @ ThreadId { pid, .. }, interval) = (thread.id, self.interval());
        let has_work = interval.is_some() || self.processes.contains_key(&pid);
        if !has_work || space.is_borrowed_by(thread) || !tracees.is_started(pid) || !can_run_calls(tracees, tid) {
            return Ok(());
        }
        let ended = self.review_pulses(tracees, id);
        let changes = self.processes.entry(pid).or_default();
        let lacks = |tid| interval.is_some() && !self.accounts.contains_key(&tid);
        if !std::mem::take(&mut changes.is_urgent) && !lacks(tid) && ended.is_none() {
            return Ok(());
        }
        let signal = changes.pulses.signal();
        // One that has yet to be given its slot is equipped when it is.
        let is_new =
            |it: &&Thread| lacks(it.id.tid) && (it.id.tid == tid || signal.is_none() || it.shared_slot().is_some());
        let new: Vec<(i32, Option<SlotRef>)> =
            threads_of(tracees, id).filter(is_new).map(|it| (it.id.tid, it.shared_slot().cloned())).collect();
        self.accounts.extend(new.iter().map(|&(tid, _)| (tid, Account::new(pid, &self.periods))));
        in_thread(tracees, tid, |injector| {
            changes.delete_unused(injector);
            ended.into_iter().try_for_each(|signal| cpu_timer::stop_ignoring(injector, signal))?;
            let Some(interval) = interval else { return Ok(()) };
            disarm_signals(injector, signal.into_iter().chain([SIGNAL]))?;
            new.iter().try_for_each(|(tid, slot)| {
                let pulse = slot.as_ref().map(|slot| &slot.pulse).zip(signal);
                let started = self.accounts.get_mut(tid).map_or(Ok(()), |it| it.start(injector, *tid, interval, pulse));
                started.or_else(|error| if procfs::has_ended(*tid) { Ok(()) } else { Err(error) })
            })
        })
    }

    /// Gives the ticks of the parked thread `tid` the gap that has been asked for.
    pub fn pace(&mut self, tracees: &mut Tracees, tid: i32) {
        let Some(account) = self.accounts.get_mut(&tid) else { return };
        account.pace(|ticks, gap| in_thread(tracees, tid, |injector| cpu_timer::start(injector, ticks, gap, gap)));
    }

    /// The CPU time that the sample for which a thread has stopped stands for.
    pub fn weigh(&mut self, tracees: &mut Tracees, id: ThreadId, info: &SignalInfo, origin: Origin) -> Option<u64> {
        let (interval, account) = (self.interval(), self.accounts.get_mut(&id.tid));
        let changes = self.processes.entry(id.pid).or_default();
        let is_own = |timer| account.as_ref().is_some_and(|account| account.timers().any(|own| own == timer));
        if let Some(timer) = info.timer.filter(|timer| !is_own(timer.id)) {
            changes.unused.push(timer.id);
            changes.is_urgent = true;
            tracees.request_trap(id.tid);
            return None;
        }
        let (account, Tracee { thread, space }) = account.zip(tracees.get(id.tid))?;
        account.is_heard = true;
        let weight = account.weigh(id.tid, interval?, info, origin, thread.shared_slot().map(|slot| &slot.pulse));
        if account.wants_new_gap() || changes.pulses.may_begin(space) {
            tracees.request_trap(id.tid);
        }
        if account.has_backlog && info.signal == SIGNAL {
            account.has_backlog = Fields::status(id.tid).is_ok_and(|it| it.mask("SigPnd") & signal_bit(SIGNAL) != 0);
            return None;
        }
        weight
    }

    pub fn account(&mut self, tid: i32) -> Option<&mut Account> {
        self.accounts.get_mut(&tid)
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
        let changes = self.processes.remove(&pid);
        let (was_sampled, mut changes) = (changes.is_some(), changes.unwrap_or_default());
        changes.unused.extend(tids.iter().filter_map(|tid| self.accounts.remove(tid)).flat_map(|it| it.timers()));
        // The signal of a killed run's timer would break a wait that this release has cut short.
        changes.unused.extend(procfs::timers(pid, MARK));
        changes.unused.sort_unstable();
        changes.unused.dedup();
        if !was_sampled && changes.unused.is_empty() {
            return;
        }
        let space = tids.first().and_then(|&tid| tracees.space(tracees.thread(tid)?.id.space));
        let ended = changes.pulses.signal().or_else(|| pulses::left_behind(pid, space.filter(|_| !was_sampled)?));
        // They go first, since a thread that discards its samples uses time, and so could get another.
        in_any_thread(tracees, tids, |injector| {
            changes.delete_unused(injector);
            ended.into_iter().try_for_each(|signal| cpu_timer::stop_ignoring(injector, signal))
        });
        let mut is_clear = true;
        for &tid in tids {
            let left_with = self.unblocked.remove(&tid);
            is_clear &= discard_samples(tracees, tid);
            let Some(thread) = tracees.thread(tid) else { continue };
            ended.inspect(|&signal| pulses::end(thread, signal));
            // A pulse may have changed its own signal's bit since.
            let is_as_left =
                |mask: &u64| left_with.is_some_and(|left| (left ^ mask) & !ended.map_or(0, signal_bit) == 0);
            if let Some(parked) = thread.hold.parked().filter(|_| left_with.is_some())
                && let Some(mask) = parked.thread.signal_mask().ok().filter(is_as_left)
            {
                let _ = parked.thread.set_signal_mask(mask | signal_bit(SIGNAL));
            }
        }
        if is_clear {
            in_any_thread(tracees, tids, |injector| cpu_timer::stop_ignoring(injector, SIGNAL));
        }
    }

    /// Forgets a thread, and its process if it `is_last` there: an exec or an exit deletes every timer.
    pub fn forget(&mut self, ThreadId { tid, pid, .. }: ThreadId, is_last: bool) {
        let timers = self.accounts.remove(&tid).into_iter().flat_map(|account| account.timers());
        self.processes.entry(pid).and_modify(|changes| changes.unused.extend(timers));
        self.blocking.retain(|&blocking| blocking != tid);
        self.unblocked.remove(&tid);
        if is_last {
            self.processes.remove(&pid);
        }
    }
}
