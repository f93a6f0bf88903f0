//! What samples one thread, and how much CPU time each of its samples stands for.

use std::io;

use super::weights::{Credit, Scale};
use crate::agent::pulse::{Occasion, Place, Pulse, Reading};
use crate::arch::calls::signals::timer_setting;
use crate::arch::cpu_timer::{self, SIGNAL};
use crate::arch::inject::Injector;
use crate::arch::inject::aside::Setting;
use crate::os::counter::Counter;
use crate::os::ptrace::{SignalInfo, signal_bit};
use crate::os::{MILLISECOND, now, random};
use crate::procfs::{self, Stat};

/// Threads are sampled at least this often, however slow the probes, so that a scale soon has something to rest on.
pub const LONGEST_INTERVAL: u64 = 50 * MILLISECOND;
/// A thread with a counter is taken to stay out of the kernel after so much time in its own code.
const QUIET: u64 = 150 * MILLISECOND;

/// Where a thread had been when its signal came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    OwnCode,
    SystemCall,
    /// In a hook beside a system call, or in the call itself with the signal blocked.
    Bracket,
    /// In a page fault, or else in the middle of a long instruction.
    Unfinished,
}

/// A thread's [`Counter`], with the part of its count that has not been spent in the kernel.
struct Counting {
    counter: Counter,
    sampled: u64,
    /// It begins with a period of random length, so that short threads get their share on average.
    first: Option<u64>,
    /// Its time in the kernel at the last tick, and its `sampled` time when that last grew.
    in_kernel: (u64, u64),
}

impl Counting {
    fn start(tid: i32, interval: u64) -> Option<Counting> {
        // The first period repeats for as long as it ends in the kernel, so it must not be very short.
        let first = (random() % interval).max(interval / 16);
        let counter = Counter::start(tid, first, SIGNAL).inspect_err(|why| log::debug!("no counter for {tid}: {why}"));
        Some(Counting { counter: counter.ok()?, sampled: 0, first: Some(first), in_kernel: (0, 0) })
    }

    /// Each period that has ended without a signal has ended in the kernel.
    fn time_in_kernel(&self, interval: u64) -> Option<u64> {
        Some(self.counter.elapsed()?.saturating_sub(self.sampled) / interval * interval)
    }

    /// Notes a tick, and gives the gap until the next. While there is no time in the kernel to place, ticks only cost
    /// the thread a stop each.
    fn next_gap(&mut self, interval: u64) -> u64 {
        if let Some(time) = self.time_in_kernel(interval).filter(|&time| time > self.in_kernel.0) {
            self.in_kernel = (time, self.sampled);
        }
        if self.sampled - self.in_kernel.1 < QUIET { interval } else { LONGEST_INTERVAL }
    }
}

/// What a thread has besides its ticks.
#[derive(Default)]
enum Source {
    #[default]
    Ticks,
    Counter(Counting),
    /// The timer of its pulse, and the delay that this is to be given as the thread goes on.
    Pulse {
        timer: i32,
        delay: Option<u64>,
    },
}

/// One thread's account with the `profile` probes.
#[derive(Default)]
pub struct Account {
    pub pid: i32,
    /// The timer on its CPU clock, the CPU time between two expiries of that, and what this is to become.
    ticks: Option<i32>,
    gap: u64,
    next_gap: Option<u64>,
    source: Source,
    scale: Scale,
    credits: Vec<Credit>,
    faults: u64,
    /// Whether it has had a sample since it was last checked.
    pub is_heard: bool,
    /// Whether the signals that are queued for it were held up by its mask, and so say nothing of where it is.
    pub has_backlog: bool,
}

impl Account {
    pub fn new(pid: i32, periods: &[u64]) -> Account {
        Account {
            pid,
            credits: periods.iter().map(|&period| Credit::new(period, random())).collect(),
            ..Account::default()
        }
    }

    /// Makes the timers of the thread `tid`. It gets a `pulse` with that signal if it can have one.
    pub fn start(
        &mut self,
        injector: &mut Injector,
        tid: i32,
        interval: u64,
        pulse: Option<(&Pulse, i32)>,
    ) -> io::Result<()> {
        let own_tid = procfs::own_id(tid).unwrap_or(tid);
        let ticks = *self.ticks.insert(cpu_timer::create(injector, own_tid, cpu_timer::thread_clock(own_tid), SIGNAL)?);
        self.gap = if pulse.is_some() { LONGEST_INTERVAL } else { interval };
        cpu_timer::start(injector, ticks, if pulse.is_some() { 1 } else { 1 + random() % interval }, self.gap)?;
        self.source = match pulse {
            Some((pulse, signal)) => {
                let timer = cpu_timer::create(injector, own_tid, libc::CLOCK_MONOTONIC as u64, signal)?;
                pulse.start(interval, timer, signal_bit(signal), random());
                Source::Pulse { timer, delay: None }
            }
            None => Counting::start(tid, interval).map_or(Source::Ticks, Source::Counter),
        };
        Ok(())
    }

    pub fn timers(&self) -> impl Iterator<Item = i32> + use<> {
        let of_pulse = if let Source::Pulse { timer, .. } = self.source { Some(timer) } else { None };
        self.ticks.into_iter().chain(of_pulse)
    }

    pub fn has_counter(&self) -> bool {
        matches!(self.source, Source::Counter(_))
    }

    /// Whether it is sampled only by ticks, and has stayed in step with them.
    pub fn is_in_step(&self) -> bool {
        matches!(self.source, Source::Ticks) && self.scale.is_in_step()
    }

    pub fn wants_new_gap(&self) -> bool {
        self.next_gap.is_some()
    }

    /// Gives its ticks the gap that has been asked for, if `set` can.
    pub fn pace(&mut self, set: impl FnOnce(i32, u64) -> io::Result<()>) {
        if let Some((_, gap)) = self.ticks.zip(self.next_gap.take()).filter(|&(ticks, gap)| set(ticks, gap).is_ok()) {
            self.gap = gap;
        }
    }

    /// The delay that its last sample has left for its pulse's timer, with the settings for that and for its ticks. Those
    /// are put off, since a tick would only stop a thread whose pulse is going.
    pub fn take_delay(&mut self) -> Option<(u64, [Setting; 2])> {
        let Source::Pulse { timer, delay } = &mut self.source else { return None };
        let (delay, ticks) = (delay.take()?, self.ticks?);
        Some((delay, [(ticks, timer_setting(self.gap, self.gap)), (*timer, timer_setting(delay, 0))]))
    }

    /// The CPU time that a sample stands for.
    pub fn weigh(
        &mut self,
        tid: i32,
        interval: u64,
        info: &SignalInfo,
        origin: Origin,
        pulse: Option<&Pulse>,
    ) -> Option<u64> {
        let charged = info.timer.map(|timer| (1 + u64::from(timer.overruns)) * self.gap);
        match (&mut self.source, charged) {
            (Source::Pulse { delay, .. }, _) => {
                weigh_by_pulse(pulse?, tid, interval, info.signal == SIGNAL, origin, delay)
            }
            (Source::Ticks, charged) => {
                // A kernel that does not tell the real time leaves the ticks as they are.
                let used = procfs::cpu_time(tid).ok().filter(|&used| used > 0);
                charged.map(|charged| used.map_or(charged, |used| self.scale.weigh(charged, used)))
            }
            (Source::Counter(counting), None) => {
                counting.sampled +=
                    counting.first.take().inspect(|_| counting.counter.set_period(interval)).unwrap_or(interval);
                Some(interval)
            }
            (Source::Counter(counting), Some(charged)) => {
                self.next_gap = Some(counting.next_gap(interval)).filter(|&gap| gap != self.gap);
                let has_faulted = |stat: Stat| std::mem::replace(&mut self.faults, stat.faults) != stat.faults;
                let was_in_kernel = origin == Origin::SystemCall
                    || origin == Origin::Unfinished && Stat::of(tid).is_ok_and(has_faulted);
                Some(self.scale.weigh(charged, counting.time_in_kernel(interval).filter(|_| was_in_kernel)?))
            }
        }
    }

    /// The periods whose probes are to fire for a sample of this weight, each with the number of times.
    pub fn credit(&mut self, weight: u64) -> Vec<(u64, u64)> {
        self.credits.iter_mut().map(|credit| (credit.period, credit.add(weight))).collect()
    }
}

/// The CPU time that so many instants of a pulse stand for.
pub fn time_of(count: u64, interval: u64) -> u64 {
    // A target can write what it likes in its slot.
    const MOST_INSTANTS: u64 = 100_000;
    count.min(MOST_INSTANTS) * interval
}

/// Passes the instants of a stopped thread's pulse, and says in `delay` what its timer is to be set to.
///
/// A tick only sets going a timer that no hook has set, as in a thread that has made no call since it was lazy or new.
fn weigh_by_pulse(
    pulse: &Pulse,
    tid: i32,
    interval: u64,
    is_tick: bool,
    origin: Origin,
    delay: &mut Option<u64>,
) -> Option<u64> {
    let (at, excess) = (Reading { now: now(), used: procfs::cpu_time(tid).ok()? }, pulse.excess());
    if is_tick && (matches!(origin, Origin::SystemCall | Origin::Bracket) || !pulse.has_stalled(at)) {
        return None;
    }
    let count = pulse.pass_in_own_code(at, if is_tick { Occasion::Miss } else { Occasion::Signal });
    pulse.note_timer(at.now, None);
    // The hook after the call will see to the timer, and the call's time has instants of its own.
    (is_tick || pulse.place() == Place::OwnCode).then_some(())?;
    *delay = pulse.delay(at);
    (origin != Origin::Bracket).then_some(())?;
    Some((time_of(count, interval) as f64 * (1.0 + excess)) as u64)
}
