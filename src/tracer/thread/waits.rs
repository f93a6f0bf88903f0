//! Hiding the helper's stops from a thread that waits in the kernel.
//!
//! A few system calls fail with EINTR whenever their thread stops, even for a signal that it ignores. Such a call is
//! restarted, and made to time out when it first would have. The kernel does not say when a wait began, so that is
//! read from the scheduler's clock while the thread still sleeps: before every stop of the helper's own making, before
//! a child's SIGCHLD, and for the sake of other signals, a few threads at a time in turn.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};

use crate::arch::inject::{Parked, inject};
use crate::arch::registers::{RESTART_UNLESS_HANDLED, Registers};
use crate::arch::seccomp;
use crate::arch::waits::{Limit, SocketOption, Wait};
use crate::os::memory::{CodeMemory, Memory};
use crate::os::now;
use crate::procfs::{self, Fields, Stat};
use crate::tracer::ids::ThreadId;

/// The scheduler's clock, in nanoseconds, when the thread last ran.
fn last_ran(scheduler: &Fields) -> Option<u64> {
    scheduler.nanoseconds("se.exec_start")
}

fn switches(scheduler: &Fields) -> Option<u64> {
    scheduler.get("nr_voluntary_switches")
}

/// The scheduler's clock on `cpu`. Each CPU's leaves out the time stolen from it, so they drift apart.
fn scheduler_clock(cpu: usize) -> Option<u64> {
    let own = Pid::from_raw(0);
    let (before, mut only) = (sched_getaffinity(own).ok()?, CpuSet::new());
    only.set(cpu).ok()?;
    sched_setaffinity(own, &only).ok()?;
    std::thread::yield_now();
    let clock = Fields::scheduler(gettid().as_raw()).ok().as_ref().and_then(last_ran);
    sched_setaffinity(own, &before).ok()?;
    clock
}

/// How many true EINTRs are kept in mind at once. Each is that of a handler which has yet to return.
const MOST_EXPLAINED: usize = 16;

/// A thread seen asleep in a wait.
#[derive(Clone, Copy)]
struct Sleep {
    switches: u64,
    last_ran: u64,
    cpu: usize,
}

/// A wait that has been cut short.
#[derive(Clone, Copy)]
struct Interruption {
    noticed: u64,
    /// If the thread was observed asleep, how long before that it fell asleep, and for how long it slept.
    sleep: Option<(u64, u64)>,
}

impl Interruption {
    fn deadline(self, timeout: Option<Duration>) -> Option<u64> {
        let timeout = u64::try_from(timeout?.as_nanos()).ok()?;
        // A sleep that long has timed out, and the thread was stopped in its next wait before it could sleep again.
        let waited = self.sleep.filter(|&(_, length)| length < timeout).map_or(0, |(ago, _)| ago);
        Some(self.noticed.saturating_add(timeout.saturating_sub(waited)))
    }
}

/// What is known of one thread's wait.
#[derive(Default)]
pub struct Waiting {
    sleep: Option<Sleep>,
    /// When the call that is being restarted must time out.
    pub deadline: Option<u64>,
    /// What that is to be worked out from, once the thread has been asked for its socket's timeout.
    unasked: Option<(SocketOption, Interruption)>,
    /// The addresses at which the thread may come out of a call with an EINTR that has a true cause.
    explained: Vec<u64>,
    /// The registers just after a wait that is to run again, while the thread is still in the hook there.
    again: Option<Registers>,
}

impl Waiting {
    pub fn observe(&mut self, tid: i32) {
        if self.deadline.is_some() {
            return;
        }
        let Ok(scheduler) = Fields::scheduler(tid) else { return };
        let (Some(switches), Some(last_ran)) = (switches(&scheduler), last_ran(&scheduler)) else { return };
        if self.sleep.is_none_or(|sleep| sleep.switches != switches) {
            let may_wait = procfs::sleeps_in(tid).is_none_or(|number| Wait::of_call(number).is_some());
            let asleep = may_wait.then(|| Stat::of(tid).ok()).flatten().filter(|stat| stat.state == 'S');
            self.sleep = asleep.map(|stat| Sleep { switches, last_ran, cpu: stat.cpu });
        }
    }

    /// Whether the thread was in a wait when it was last observed.
    pub fn is_known(&self) -> bool {
        self.sleep.is_some() || self.deadline.is_some()
    }

    /// How long ago the thread fell asleep and for how long, if it was observed in its wait. It has gone to sleep
    /// `sleeps` times since it left the wait, as it does at a stop.
    fn slept(&mut self, tid: i32, sleeps: u64) -> Option<(u64, u64)> {
        let (sleep, scheduler) = (self.sleep.take()?, Fields::scheduler(tid).ok()?);
        switches(&scheduler).filter(|&switches| switches == sleep.switches + sleeps)?;
        let stopped_ago = scheduler_clock(Stat::of(tid).ok()?.cpu)?.saturating_sub(last_ran(&scheduler)?);
        let slept_ago = scheduler_clock(sleep.cpu)?.checked_sub(sleep.last_ran)?;
        Some((slept_ago, slept_ago.saturating_sub(stopped_ago)))
    }

    fn set_deadline(&mut self, tid: i32, limit: Limit, sleeps: u64) {
        // The time is read last, since reading the scheduler's clocks can take a time slice.
        let mut interruption = || Interruption { sleep: self.slept(tid, sleeps), noticed: now() };
        match limit {
            Limit::Known(None) => self.deadline = None,
            Limit::Known(timeout) => self.deadline = interruption().deadline(timeout),
            Limit::Hidden(option) => {
                let interruption = interruption();
                self.unasked.get_or_insert((option, interruption));
                self.deadline = None;
            }
        }
    }

    /// Whether the thread must be parked before its wait goes on, for [`Self::ask_timeout`].
    pub fn has_question(&self) -> bool {
        self.unasked.is_some()
    }

    /// Has a parked thread read its socket's timeout, if the helper could not. Should a seccomp filter forbid that, the
    /// timeout starts again.
    pub fn ask_timeout(&mut self, parked: &mut Option<Parked>, text: &CodeMemory) {
        let Some(Parked { thread, .. }) = parked else { return };
        let Some((option, interruption)) = self.unasked.take() else { return };
        if thread.registers().is_ok_and(|registers| registers.will_restart()) && seccomp::allows_getsockopt(thread) {
            let timeout = inject(parked, text, |injector| option.ask(injector));
            self.deadline = interruption.deadline(timeout.ok().flatten());
        }
    }

    /// Notes that an EINTR with which the thread arrives at `pc` is a true one, as when a handler has run.
    pub fn explain_eintr(&mut self, pc: u64) {
        if self.explained.len() == MOST_EXPLAINED {
            self.explained.remove(0);
        }
        self.explained.push(pc);
    }

    /// Decides about an EINTR that a thread has brought to the hook after its wait, without ever having stopped.
    /// Returns whether the wait is to run again, which [`Self::run_again`] then brings about.
    pub fn take_back_eintr(&mut self, registers: Registers, id: ThreadId, has_slept: bool) -> bool {
        if let Some(index) = self.explained.iter().rposition(|&pc| pc == registers.pc()) {
            self.explained.remove(index);
            return false;
        }
        let Some(timeout) = Wait::of(&registers).and_then(|wait| wait.timeout(registers, id.pid, Memory(id.tid)))
        else {
            return false;
        };
        self.set_deadline(id.tid, timeout, has_slept.into());
        self.again = Some(registers);
        true
    }

    pub fn is_to_run_again(&self) -> bool {
        self.again.is_some()
    }

    /// Takes a thread that has left the hook's firing back to where its wait failed, if that is to run again. It then
    /// stands as any thread does whose wait a stop has cut short.
    pub fn run_again(&mut self, registers: &mut Registers) {
        self.again.take().into_iter().for_each(|earlier| registers.go_back_to(earlier));
    }

    /// Takes back an EINTR; the kernel gives it again if a signal handler runs.
    pub fn resume_wait(&mut self, registers: &mut Registers, pid: i32, tid: i32) {
        let Some(wait) = Wait::of(registers) else { return };
        let result = registers.syscall_result();
        if result == -i64::from(libc::EINTR) && self.deadline.is_none() {
            let Some(timeout) = wait.timeout(*registers, pid, Memory(tid)) else {
                return self.explain_eintr(registers.pc());
            };
            self.set_deadline(tid, timeout, 1);
        } else if result != -i64::from(libc::EINTR) && result != RESTART_UNLESS_HANDLED {
            self.deadline = None;
            return;
        }
        let expired = self.deadline.take_if(|deadline| *deadline <= now()).is_some();
        registers.set_syscall_result(if expired { wait.timed_out } else { RESTART_UNLESS_HANDLED });
    }

    /// Lets the call fail with EINTR, as it does in any process that job control stops.
    pub fn break_wait(&mut self, registers: &mut Registers) {
        let interrupted = [RESTART_UNLESS_HANDLED, -i64::from(libc::EINTR)];
        if Wait::of(registers).is_some() && interrupted.contains(&registers.syscall_result()) {
            // Outside a system call, no later stop takes the EINTR back.
            registers.set_syscall_result(-i64::from(libc::EINTR));
            registers.leave_syscall();
            self.explain_eintr(registers.pc());
            self.deadline = None;
        }
    }

    /// Leaves the deadline to the kernel, for a thread that is about to be detached. Gives the wait if that cannot be done.
    pub fn hand_back(&mut self, registers: &mut Registers, id: ThreadId) -> Option<Overlong> {
        let (deadline, wait) = self.deadline.take().zip(Wait::of(registers))?;
        if wait.shorten(registers, Duration::from_nanos(deadline.saturating_sub(now())), Memory(id.tid)) {
            return None;
        }
        registers.mark();
        Some(Overlong { id, deadline, sleeps: sleeps(id.tid)? })
    }
}

fn sleeps(tid: i32) -> Option<u64> {
    Fields::status(tid).ok()?.get("voluntary_ctxt_switches")
}

/// A wait of a thread that is no longer traced, which has been started again with its whole timeout.
pub struct Overlong {
    pub id: ThreadId,
    pub deadline: u64,
    /// How often the thread had gone to sleep by then.
    sleeps: u64,
}

impl Overlong {
    /// Only the thread's [mark](Registers::mark) tells for certain, since a wait can end without having slept.
    pub fn may_be_under_way(&self) -> bool {
        sleeps(self.id.tid).is_some_and(|sleeps| sleeps <= self.sleeps + 1)
    }
}
