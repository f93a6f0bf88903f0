//! How much CPU time a sample stands for, and how many firings that makes.

/// How many of a thread's latest ticks its scale rests on, roughly.
const MEMORY: u32 = 64;
/// After so many samples, chance can hardly make the time charged differ from the real time by this much of it.
const ENOUGH_SAMPLES: u64 = 256;
const TELLING_ERROR: f64 = 0.15;

/// Turns the time that scheduler ticks have charged to a thread into time that it has really used.
///
/// A thread that wakes in step with the tick is charged far too much or too little. All its ticks are scaled alike,
/// because the time since the last sample says nothing of how long the thread has been where it is now.
#[derive(Default)]
pub struct Scale {
    /// The real time that was last reported.
    seen: Option<u64>,
    real: f64,
    charged: f64,
    ticks: u32,
    /// The number of samples, the real time and the time charged, none of which is ever forgotten.
    in_all: (u64, u64, u64),
}

impl Scale {
    /// The weight of a sample that has been `charged` so much, when `total` has really been used in all.
    pub fn weigh(&mut self, charged: u64, total: u64) -> u64 {
        // The first expiry comes after a random part of the interval, so it tells nothing of the scale.
        let Some(seen) = self.seen.replace(total.max(self.seen.unwrap_or(0))) else { return charged };
        if self.ticks == MEMORY {
            (self.real, self.charged, self.ticks) = (self.real / 2.0, self.charged / 2.0, MEMORY / 2);
        }
        let (samples, real, all_charged) = self.in_all;
        self.in_all = (samples + 1, real + total.saturating_sub(seen), all_charged.saturating_add(charged));
        self.real += total.saturating_sub(seen) as f64;
        self.charged += charged as f64;
        self.ticks += 1;
        (charged as f64 * self.real / self.charged) as u64
    }

    /// Whether the ticks have found the thread running much more or less often than they would by chance.
    pub fn is_in_step(&self) -> bool {
        let (samples, real, charged) = self.in_all;
        samples >= ENOUGH_SAMPLES && real.abs_diff(charged) as f64 > TELLING_ERROR * real as f64
    }
}

/// The CPU time of one thread for which one probe has yet to fire.
pub struct Credit {
    pub period: u64,
    time: u64,
}

impl Credit {
    /// It begins at a `random` point of the period, so that threads which live for less get their share on average.
    pub fn new(period: u64, random: u64) -> Credit {
        Credit { period, time: random % period }
    }

    /// Adds a sample's weight, and gives the number of firings that are due.
    pub fn add(&mut self, weight: u64) -> u64 {
        let time = self.time.saturating_add(weight);
        self.time = time % self.period;
        time / self.period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_weigh_alike_and_add_up_to_the_real_time() {
        let (mut scale, mut total, mut sums) = (Scale::default(), 0, [0, 0]);
        for tick in 0..2000 {
            total += [500, 3500][tick % 2];
            sums[tick % 2] += scale.weigh(4000, total);
        }
        assert!(sums.iter().all(|sum| sum.abs_diff(total / 2) < total / 50), "{sums:?} of {total}");
    }

    #[test]
    fn a_thread_is_in_step_once_enough_ticks_have_charged_it_wrongly() {
        let is_in_step = |samples: u64, real: u64| {
            let mut scale = Scale::default();
            (0..samples).for_each(|sample| _ = scale.weigh(4000, sample * real));
            scale.is_in_step()
        };
        assert_eq!([2000, 3800, 4200, 6000].map(|real| is_in_step(300, real)), [true, false, false, true]);
        assert!(!is_in_step(100, 2000));
    }

    #[test]
    fn short_threads_fire_in_proportion_to_their_time() {
        assert_eq!((0..1000).map(|random| Credit::new(100, random).add(7)).sum::<u64>(), 70);
        let mut credit = Credit::new(100, 0);
        assert_eq!([250, 40, 10].map(|weight| credit.add(weight)), [2, 0, 1]);
    }
}
