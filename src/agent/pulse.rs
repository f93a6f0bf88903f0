//! A thread's *pulse*: the instants of its CPU time at which it is sampled, kept in its slot.
//!
//! The scheduler's ticks are no fair sample of a thread that works in bursts, and a signal at any other instant could cut
//! a system call short. So the hooks around every call share the work between two series of instants:
//!
//! - One is for the time in calls. The hook after a call counts the instants that have come since the hook before it.
//! - One is for the thread's own code and its page faults. A timer signals the thread at each, and the signal is blocked
//!   during calls. The timer runs by the wall clock, so it is early if the thread has been off its CPU, and is then set
//!   again for the rest. It expires once, and so leaves nothing running if the helper is killed.
//!
//! In a virtual machine, setting a timer takes microseconds, and a timer that is about to expire changes what a sleep costs.
//! Time that so depends on where the next instant lies would leave some code with too few samples. The second series
//! therefore stands still while its timer is being set, and during a call that sleeps.
//!
//! Blocking the signal adds two system calls to each of the program's. A thread that makes calls densely is therefore
//! *lazy*: its timer is set only when an instant is near. An instant that comes first is missed, and the thread then stays
//! eager for long enough to keep such losses under one in a hundred.

use core::num::NonZeroU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

/// A timer that is early by no more than so many nanoseconds is on time.
const TOLERANCE: u64 = 10_000;
/// In a thread that makes no calls it may be early by this part of a period, which a virtual machine's host often takes.
const TOLERATED_PARTS: u64 = 64;
/// An interrupt can take this long to arrive. Looking for it sooner would slow the very calls among which it lands.
const LATENCY: u64 = 20_000;
/// A timer that is set is compared with the CPU clock at most this often.
const CHECK_GAP: u64 = 50_000;
/// An instant is near within this time, or within this part of a long period.
const NEAR: u64 = 50_000;
const NEAR_PARTS: u64 = 16;
/// Calls are dense if they are no further apart than this on average.
const DENSE_GAP: u64 = 25_000;
/// Each instant that is kept earns one credit, and each that is missed costs many. Laziness needs some.
const MISS_COST: u64 = 128;
const LAZY_CREDIT: i32 = 8;
const MOST_CREDIT: i32 = 256;
/// Blocking a signal takes less than this, unless the thread loses its CPU meanwhile.
const LONGEST_COVER: u64 = 2_000;
/// The same holds for setting a timer.
const LONGEST_SETTING: u64 = 30_000;

/// The due time of a series that begins at the first reading of the CPU clock.
const UNBEGUN: u64 = u64::MAX;

/// A reading of both clocks. The wall clock is read first.
#[derive(Clone, Copy)]
pub struct Reading {
    pub now: u64,
    pub used: u64,
}

/// Instants of CPU time, one at a random point of each period. Evenly spaced ones could fall in step with a program's work.
#[repr(C)]
#[derive(Default)]
pub struct Series {
    seed: AtomicU64,
    /// The CPU time for which it has stood still. Its instants are counted without that.
    skipped: AtomicU64,
    due: AtomicU64,
    /// The wall time before which the next cannot come. It spares most readings of the CPU clock, which is slow.
    soonest: AtomicU64,
}

impl Series {
    fn start(&self, seed: u64) {
        self.seed.store(seed, Relaxed);
        self.skipped.store(0, Relaxed);
        self.due.store(UNBEGUN, Relaxed);
        self.soonest.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn may_be_due(&self, now: u64) -> bool {
        now >= self.soonest.load(Relaxed)
    }

    #[inline(always)]
    fn skip(&self, time: u64) {
        for cell in [&self.skipped, &self.soonest] {
            cell.store(cell.load(Relaxed).saturating_add(time), Relaxed);
        }
    }

    /// Keeps the next instant out of the `time` that a reading has taken. Readings crowd before an instant.
    #[inline(always)]
    pub fn skip_reading(&self, time: u64) {
        self.skip(time.min(LONGEST_COVER));
    }

    #[inline(always)]
    pub fn skip_setting(&self, time: u64) {
        self.skip(time.min(LONGEST_SETTING));
    }

    fn time(&self, at: Reading) -> u64 {
        at.used.saturating_sub(self.skipped.load(Relaxed))
    }

    fn remaining(&self, at: Reading) -> u64 {
        self.due.load(Relaxed).saturating_sub(self.time(at))
    }

    /// How long the thread has been off its CPU since the series was last passed.
    fn lag(&self, at: Reading) -> i64 {
        let used = self.time(at).wrapping_sub(self.due.load(Relaxed));
        at.now.wrapping_sub(self.soonest.load(Relaxed)).wrapping_sub(used) as i64
    }

    /// The instant in the period with this `index`.
    fn instant(&self, index: u64, period: NonZeroU64) -> u64 {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let random = mix(mix(index.wrapping_add(self.seed.load(Relaxed)))) >> 32;
        index.wrapping_mul(period.get()).wrapping_add(random % period)
    }

    /// Passes the instants that have come, or will within `slack`, and gives their number.
    fn pass(&self, at: Reading, period: u64, slack: u64) -> u64 {
        let Some(period) = NonZeroU64::new(period) else { return 0 };
        let time = self.time(at).saturating_add(slack);
        let next = (time / period).wrapping_add((self.instant(time / period, period) <= time).into());
        let due = self.due.load(Relaxed);
        let count = if time < due { 0 } else { next.saturating_sub(due / period).max(1) };
        if count > 0 || due == UNBEGUN {
            self.due.store(self.instant(next, period), Relaxed);
        }
        self.soonest.store(at.now.saturating_add(self.remaining(at)), Relaxed);
        count
    }
}

/// What has brought the instants in a thread's own code to notice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// The timer's signal has stopped it.
    Signal,
    /// It is leaving a call.
    Return,
    /// It has run its own code with no timer set.
    Miss,
}

/// Where a thread is, by the last hook that it has passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    OwnCode,
    /// In a call for which the timer's signal has been blocked.
    CoveredCall,
    /// In one for which that would have been done if the timer had been set.
    OpenCall,
    /// In one for which it must not be done.
    BareCall,
}

#[repr(C)]
#[derive(Default)]
pub struct Pulse {
    /// The CPU time between two instants of a series, or 0 if the thread has no pulse.
    period: AtomicU64,
    pub in_calls: Series,
    pub in_own_code: Series,
    /// The wall time for which the timer is set, or 0 if it is not. The helper can give only the soonest.
    expiry: AtomicU64,
    checked: AtomicU64,
    /// The time that has gone into blocking and unblocking since some wall time, of late.
    covering: AtomicU64,
    since: AtomicU64,
    /// The bit of the timer's signal in a set.
    pub signal: AtomicU64,
    pub timer: AtomicI32,
    /// The calls since an instant in its own code was last passed, and the CPU time then.
    calls: AtomicU32,
    passed: AtomicU64,
    /// The wall time at which the last call began.
    called: AtomicU64,
    credit: AtomicI32,
    is_lazy: AtomicBool,
    place: AtomicU8,
}

impl Pulse {
    pub fn start(&self, period: u64, timer: i32, signal: u64, seed: u64) {
        self.in_calls.start(seed);
        self.in_own_code.start(!seed);
        self.timer.store(timer, Relaxed);
        self.signal.store(signal, Relaxed);
        self.move_to(Place::OwnCode);
        self.note_timer(0, None);
        self.period.store(period, Release);
    }

    pub fn end(&self) {
        self.period.store(0, Release);
        self.move_to(Place::OwnCode);
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.period.load(Acquire) != 0
    }

    #[inline(always)]
    pub fn is_timer_set(&self) -> bool {
        self.expiry.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn may_have_expired(&self, now: u64) -> bool {
        self.is_timer_set() && now >= self.expiry.load(Relaxed).saturating_add(LATENCY)
    }

    /// Notes that the timer has been set to expire after `delay`, or is not running.
    pub fn note_timer(&self, now: u64, delay: Option<u64>) {
        if !self.is_timer_set() {
            self.covering.store(0, Relaxed);
            self.since.store(now, Relaxed);
        }
        self.expiry.store(delay.map_or(0, |delay| now.saturating_add(delay)), Relaxed);
    }

    #[inline(always)]
    pub fn place(&self) -> Place {
        let places = [Place::OwnCode, Place::CoveredCall, Place::OpenCall, Place::BareCall];
        places[usize::from(self.place.load(Relaxed)) % places.len()]
    }

    #[inline(always)]
    pub fn move_to(&self, place: Place) {
        self.place.store(place as u8, Relaxed);
    }

    #[inline(always)]
    pub fn note_call(&self, now: u64) {
        self.called.store(now, Relaxed);
        self.calls.store(self.calls.load(Relaxed).saturating_add(1), Relaxed);
    }

    /// The wall time since the last call began.
    #[inline(always)]
    fn length_of_call(&self, now: u64) -> i64 {
        now.wrapping_sub(self.called.load(Relaxed)) as i64
    }

    /// Takes the CPU time of the last call out of the series for its own code, if that call has slept.
    pub fn skip_sleep(&self, at: Reading) {
        let (series, length) = (&self.in_own_code, self.length_of_call(at.now));
        let lag = series.lag(at);
        if series.due.load(Relaxed) != UNBEGUN && lag.min(length) >= TOLERANCE as i64 {
            series.skip(length.saturating_sub(lag).max(0) as u64);
        }
    }

    /// Notes how long it took to block the signal. Unblocking it takes as long again.
    #[inline(always)]
    pub fn note_cover(&self, time: u64) {
        self.covering.store(self.covering.load(Relaxed).wrapping_add(2 * time.min(LONGEST_COVER)), Relaxed);
    }

    /// The timer is set once an instant is this near.
    #[inline(always)]
    fn horizon(&self) -> u64 {
        if self.is_lazy.load(Relaxed) { NEAR.max(self.period.load(Relaxed) / NEAR_PARTS) } else { u64::MAX }
    }

    /// Whether the timer may have to be set, at the end of a call.
    #[inline(always)]
    pub fn needs_check(&self, now: u64) -> bool {
        match self.is_timer_set() {
            _ if self.length_of_call(now) >= TOLERANCE as i64 => true,
            true => self.may_have_expired(now) || now.wrapping_sub(self.checked.load(Relaxed)) >= CHECK_GAP,
            false => self.in_own_code.may_be_due(now.saturating_add(self.horizon())),
        }
    }

    /// Whether a timer that has yet to signal will do so at the next instant.
    pub fn is_timer_right(&self, at: Reading) -> bool {
        self.checked.store(at.now, Relaxed);
        self.covering.store(self.covering.load(Relaxed) / 2, Relaxed);
        self.since.store(self.since.load(Relaxed).midpoint(at.now), Relaxed);
        let expiry = self.expiry.load(Relaxed);
        !self.may_have_expired(at.now)
            && self.in_own_code.remaining(at) <= expiry.saturating_sub(at.now).saturating_add(TOLERANCE)
    }

    /// Passes the instants for time in calls, and gives their number.
    pub fn pass_in_calls(&self, at: Reading) -> u64 {
        self.in_calls.pass(at, self.period.load(Relaxed), 0)
    }

    /// Passes those for its own code, and gives their number.
    pub fn pass_in_own_code(&self, at: Reading, occasion: Occasion) -> u64 {
        let period = self.period.load(Relaxed);
        let slack = match occasion {
            Occasion::Signal if self.calls.load(Relaxed) == 0 => TOLERANCE.max(period / TOLERATED_PARTS),
            Occasion::Signal => TOLERANCE,
            Occasion::Return | Occasion::Miss => 0,
        };
        let count = self.in_own_code.pass(at, period, slack);
        if count > 0 {
            let cost = count.saturating_mul(MISS_COST).min(i32::MAX as u64) as i32;
            let is_to_blame = occasion == Occasion::Miss && self.is_lazy.load(Relaxed);
            let credit = self.credit.load(Relaxed).saturating_add(if is_to_blame { cost.wrapping_neg() } else { 1 });
            let time = at.used.wrapping_sub(self.passed.swap(at.used, Relaxed));
            let is_dense = u64::from(self.calls.swap(0, Relaxed)) * DENSE_GAP >= time;
            self.credit.store(credit.min(MOST_CREDIT), Relaxed);
            self.is_lazy.store(is_dense && credit >= LAZY_CREDIT, Relaxed);
        }
        count
    }

    /// Whether the thread has run its own code for a whole period past an instant, or has yet to begin.
    pub fn has_stalled(&self, at: Reading) -> bool {
        let due = self.in_own_code.due.load(Relaxed);
        due == UNBEGUN || self.in_own_code.time(at) >= due.saturating_add(self.period.load(Relaxed))
    }

    /// What the timer is to be set to, if it is to run.
    pub fn delay(&self, at: Reading) -> Option<u64> {
        Some(self.in_own_code.remaining(at)).filter(|&delay| delay <= self.horizon().saturating_add(TOLERANCE))
    }

    /// How much more than a period the timer's signal stands for. A lazy thread blocks the signal only near an instant,
    /// so the time that this takes would otherwise be taken from its own code's share.
    #[cfg(not(rdtrace_agent))]
    pub fn excess(&self) -> f64 {
        let time = self.called.load(Relaxed).saturating_sub(self.since.load(Relaxed));
        let covering = if self.is_lazy.load(Relaxed) { self.covering.load(Relaxed).min(time / 2) } else { 0 };
        covering as f64 / (time - covering).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 1_000_000;

    /// Runs a thread through own code of these lengths, with a call after each. Gives the numbers of instants that were
    /// sampled and missed, and the share of the calls that had to be covered.
    fn run(lengths: impl Iterator<Item = u64>) -> (u64, u64, f64) {
        let (pulse, mut now) = (Pulse::default(), PERIOD);
        let (at, mut counts) = (|now| Reading { now, used: now }, [0; 4]);
        pulse.start(PERIOD, 0, 0, 0);
        for length in lengths {
            if !pulse.is_timer_set() && pulse.needs_check(now) {
                pulse.pass_in_own_code(at(now), Occasion::Return);
                pulse.note_timer(now, pulse.delay(at(now)));
            }
            now += length;
            while pulse.may_have_expired(now) {
                let expiry = pulse.expiry.load(Relaxed);
                counts[0] += pulse.pass_in_own_code(at(expiry), Occasion::Signal);
                pulse.note_timer(expiry, pulse.delay(at(expiry)));
            }
            if !pulse.is_timer_set() && pulse.in_own_code.may_be_due(now) {
                counts[1] += pulse.pass_in_own_code(at(now), Occasion::Miss);
            }
            pulse.note_call(now);
            counts[2 + usize::from(pulse.is_timer_set())] += 1;
        }
        (counts[0], counts[1], counts[3] as f64 / (counts[2] + counts[3]) as f64)
    }

    #[test]
    fn dense_calls_are_seldom_covered_and_no_instant_is_missed() {
        let (sampled, missed, covered) = run(std::iter::repeat_n(2_000, 500_000));
        assert!(sampled.abs_diff(1000) <= 1 && missed == 0 && covered < 0.1, "{sampled} {missed} {covered}");
    }

    #[test]
    fn a_call_brings_the_next_instant_nearer_only_if_it_has_not_slept() {
        const IN_CALL: u64 = 20_000;
        for (asleep, nearer) in [(0, IN_CALL), (500_000, 0)] {
            let (pulse, start) = (Pulse::default(), Reading { now: 7 * PERIOD, used: PERIOD });
            pulse.start(PERIOD, 0, 0, 0);
            pulse.pass_in_own_code(start, Occasion::Return);
            let before = pulse.delay(start).unwrap();
            pulse.note_call(start.now);
            let end = Reading { now: start.now + IN_CALL + asleep, used: start.used + IN_CALL };
            pulse.skip_sleep(end);
            assert_eq!(pulse.delay(end).unwrap() + nearer, before);
        }
    }

    #[test]
    fn long_stretches_among_dense_calls_lose_under_one_instant_in_a_hundred() {
        for (every, long) in [(100, 300_000), (3_000, 900_000), (20_000, 5_000_000)] {
            let (sampled, missed, _) = run((1..2_000_000).map(|call| if call % every == 0 { long } else { 2_000 }));
            assert!(missed > 0 && missed * 100 < sampled, "{sampled} {missed}");
        }
    }
}
