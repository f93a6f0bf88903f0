//! How much CPU time a sample stands for, and how many firings that makes.

/// How many of a thread's latest ticks its scale rests on, roughly.
const MEMORY: u32 = 64;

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
}

impl Scale {
    /// The weight of a sample that has been `charged` so much, when `total` has really been used in all.
    pub fn weigh(&mut self, charged: u64, total: u64) -> u64 {
        // The first expiry comes after a random part of the interval, so it tells nothing of the scale.
        let Some(seen) = self.seen.replace(total.max(self.seen.unwrap_or(0))) else { return charged };
        if self.ticks == MEMORY {
            (self.real, self.charged, self.ticks) = (self.real / 2.0, self.charged / 2.0, MEMORY / 2);
        }
        self.real += total.saturating_sub(seen) as f64;
        self.charged += charged as f64;
        self.ticks += 1;
        (charged as f64 * self.real / self.charged) as u64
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
    fn short_threads_fire_in_proportion_to_their_time() {
        assert_eq!((0..1000).map(|random| Credit::new(100, random).add(7)).sum::<u64>(), 70);
        let mut credit = Credit::new(100, 0);
        assert_eq!([250, 40, 10].map(|weight| credit.add(weight)), [2, 0, 1]);
    }
}
