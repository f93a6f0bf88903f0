//! The CPU time that a thread is charged for being woken.
//!
//! Its CPU clock starts when it is woken, and so counts the rest of an interrupt and the CPU's return from idleness. That is
//! some 10 µs each time in a virtual machine, in which the thread has run nothing. Neither a `perf` counter nor a tick sees
//! this time, so the difference from either is taken off the calls in which the thread has slept.

use std::cell::OnceCell;

use crate::arch::cpu_timer::SIGNAL;
use crate::os::counter::Counter;
use crate::procfs::sleep::Usage;

/// Ticks can be far off, so no more is believed than this time for each wake, and this share of the calls' time.
const LONGEST_WAKE: u64 = 15_000;
const LARGEST_SHARE: f64 = 0.75;

#[derive(Default)]
pub struct Wakes {
    /// It only counts, and is opened once the thread has been sampled in such a call.
    counter: OnceCell<Option<Counter>>,
    ticked: u64,
    /// The thread's usage at the first comparison, and the time that had been seen of it then.
    first: Option<(Usage, u64)>,
    /// The share of its CPU time since then that has gone unseen.
    unseen: f64,
    /// Its CPU time at the first sample in such a call, and the time that all those samples stand for.
    slept: Option<(u64, u64)>,
}

impl Wakes {
    fn compare(&mut self, usage: Usage, seen: u64) {
        let (first, first_seen) = *self.first.get_or_insert((usage, seen));
        let (time, wakes) = (usage.cpu.saturating_sub(first.cpu), usage.turns.saturating_sub(first.turns));
        let unseen = time.saturating_sub(seen.saturating_sub(first_seen)).min(wakes * LONGEST_WAKE);
        self.unseen = unseen as f64 / time.max(1) as f64;
    }

    /// Notes that ticks have charged the thread so much more.
    pub fn note_ticks(&mut self, tid: i32, charged: u64) {
        self.ticked += charged;
        if let (Some(None), Ok(usage)) = (self.counter.get(), Usage::of(tid)) {
            self.compare(usage, self.ticked);
        }
    }

    /// What is left of the `weight` of a sample in a call in which the thread has slept.
    pub fn discount(&mut self, tid: i32, weight: u64) -> u64 {
        let Ok(usage) = Usage::of(tid) else { return weight };
        let counter = self.counter.get_or_init(|| Counter::start(tid, 0, SIGNAL).ok());
        counter.as_ref().and_then(Counter::elapsed).into_iter().for_each(|seen| self.compare(usage, seen));
        let (since, slept) = self.slept.get_or_insert((usage.cpu, 0));
        *slept += weight;
        let share = *slept as f64 / (usage.cpu.saturating_sub(*since) + weight) as f64;
        (weight as f64 * (1.0 - (self.unseen / share).min(LARGEST_SHARE))) as u64
    }
}
