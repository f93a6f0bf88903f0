//! The clocks, and an estimate of `CLOCK_MONOTONIC` that takes less than half the time to read.
//!
//! A thread that reads the time often goes on from its last true reading by the processor's counter, for a short
//! stretch, at the rate that its last two readings showed. So the estimate follows every change that the kernel makes
//! to the clock's rate, and its error is that of pairing a reading with the counter: some tens of nanoseconds.

use core::sync::atomic::Ordering::Relaxed;

use crate::host::constants;
use crate::layout::Clock;
use crate::x86;

pub const REALTIME: u64 = 0;
const MONOTONIC: u64 = 1;
pub const THREAD_CPU_TIME: u64 = 3;

/// The counts for which an estimate is made, which take some 25 µs.
const STRETCH: u64 = 1 << 16;
/// Readings further apart than this give no rate, since the machine may have been suspended between them.
const LONGEST_GAP: u64 = 16 * STRETCH;
/// A reading that took more counts than this was interrupted, and cannot be paired with the counter.
const LONGEST_READING: u64 = 320;

#[inline(never)]
pub fn read(id: u64) -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: either way this is `clock_gettime`, which writes two words. The vDSO is built without vector registers.
    unsafe {
        match core::mem::transmute::<u64, Option<extern "C" fn(u64, *mut u64)>>(constants().clock) {
            Some(clock_gettime) => clock_gettime(id, time.as_mut_ptr()),
            None => _ = x86::syscall(x86::SYS_CLOCK_GETTIME, [id, time.as_mut_ptr() as u64, 0, 0]),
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

    /// `None` past the end of the stretch.
    #[inline(always)]
    pub fn try_estimate(&self) -> Option<u64> {
        let rate = Some(self.rate.load(Relaxed)).filter(|&rate| rate != 0)?;
        let counts = x86::counter().wrapping_sub(self.count.load(Relaxed));
        (counts < STRETCH).then(|| self.give(self.time.load(Relaxed).wrapping_add(counts.wrapping_mul(rate) / STRETCH)))
    }

    /// Reads the true time, and starts a new stretch from it if it can.
    #[inline(never)]
    pub fn renew(&self) -> u64 {
        if constants().counter_is_clock == 0 {
            return self.exact();
        }
        let (before, time, count) = (x86::counter(), read(MONOTONIC), x86::counter());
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
