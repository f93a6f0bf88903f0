//! The clocks, and an estimate of `CLOCK_MONOTONIC` that takes less than half the time to read.
//!
//! A thread that reads the time often takes a true reading only now and then. For a short stretch after each, it adds
//! the time that the processor's counter has advanced, at the rate that its last two readings showed. So the estimate
//! follows every change that the kernel makes to the clock's rate. Its error comes from reading the clock and the
//! counter at slightly different moments, and is some tens of nanoseconds.

use core::sync::atomic::Ordering::Relaxed;

use super::layout::Clock;
use super::span::constants;
use crate::arch::resident;

pub const REALTIME: u64 = 0;
const MONOTONIC: u64 = 1;
const THREAD_CPU_TIME: u64 = 3;

/// How far the counter may advance before a true reading is needed again. This takes some 25 µs.
const STRETCH: u64 = 1 << 16;
/// Readings further apart than this give no rate, since the machine may have been suspended between them.
const LONGEST_GAP: u64 = 16 * STRETCH;
/// A reading that took more counts than this was interrupted, and cannot be paired with the counter.
const LONGEST_READING: u64 = 320;

#[inline(never)]
pub fn read(id: u64) -> u64 {
    read_with(constants().clock, id)
}

/// The thread's CPU time. The vDSO would only make a system call for it, which may be hooked.
#[inline(never)]
pub fn used() -> u64 {
    read_with(0, THREAD_CPU_TIME)
}

/// `function` is the address of `clock_gettime`, or 0 for the system call.
#[inline(always)]
fn read_with(function: u64, id: u64) -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: either way this is `clock_gettime`, which writes two words. The vDSO is built without vector registers.
    unsafe {
        match core::mem::transmute::<u64, Option<extern "C" fn(u64, *mut u64)>>(function) {
            Some(clock_gettime) => clock_gettime(id, time.as_mut_ptr()),
            None => _ = resident::syscall(resident::SYS_CLOCK_GETTIME, [id, time.as_mut_ptr() as u64, 0, 0]),
        }
    }
    time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1])
}

impl Clock {
    /// Keeps the thread's time from going back.
    #[inline(always)]
    fn give(&self, time: u64) -> u64 {
        let time = time.max(self.latest.load(Relaxed));
        self.latest.store(time, Relaxed);
        time
    }

    #[inline(always)]
    pub fn exact(&self) -> u64 {
        self.give(read(MONOTONIC))
    }

    /// Estimates the time, or returns `None` if a true reading is due.
    #[inline(always)]
    pub fn try_estimate(&self) -> Option<u64> {
        let rate = Some(self.rate.load(Relaxed)).filter(|&rate| rate != 0)?;
        let counts = resident::counter().wrapping_sub(self.count.load(Relaxed));
        (counts < STRETCH).then(|| self.give(self.time.load(Relaxed).wrapping_add(counts.wrapping_mul(rate) / STRETCH)))
    }

    /// Reads the true time, and starts a new stretch from it if it can.
    #[inline(never)]
    pub fn renew(&self) -> u64 {
        if constants().counter_is_clock == 0 {
            return self.exact();
        }
        let (before, time, count) = (resident::counter(), read(MONOTONIC), resident::counter());
        let (gap, mut rate) = (count.wrapping_sub(self.count.load(Relaxed)), 0);
        if gap >= STRETCH && count.wrapping_sub(before) <= LONGEST_READING {
            if gap <= LONGEST_GAP {
                rate = time.wrapping_sub(self.time.load(Relaxed)).wrapping_mul(STRETCH) / gap;
            }
            self.count.store(count, Relaxed);
            self.time.store(time, Relaxed);
        }
        self.rate.store(rate, Relaxed);
        self.give(time)
    }
}
