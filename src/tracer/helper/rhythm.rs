//! Telling a thread that sleeps by the clock from one that waits for work, by whether its number of sleeps can be foretold.

use crate::os::MILLISECOND;

/// A stretch of time is judged once it has this many sleeps.
const FEWEST_SLEEPS: u64 = 4;
/// The count of a regular thread is off by no more than this, which is where the stretches happen to end.
const TOLERANCE: f64 = 1.25;
/// So many stretches in a row must be foretold. Each failure adds one, or chance would make any thread regular in time.
const FIRST_PROOF: u32 = 2;
/// A thread that paces itself can pass that proof on a busy CPU, but hardly one that is this much harder.
const FURTHER_PROOF: u32 = 4;
const HARDEST_PROOF: u32 = 12;
/// A thread matters while it uses this share of a CPU, and has been seen at work this lately.
const LEAST_SHARE: f64 = 0.01;
const LONGEST_REST: u64 = 2000 * MILLISECOND;

/// How sure it is that a thread sleeps by the clock.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Regularity {
    #[default]
    Unseen,
    Likely,
    Certain,
}

#[derive(Default)]
pub struct Rhythm {
    /// When the present stretch began, and its sleeps and its CPU time so far.
    stretch: Option<(u64, u64, u64)>,
    /// The sleeps in a nanosecond, and the share of a CPU, in the last stretch.
    last: Option<(f64, f64)>,
    foretold: u32,
    failures: u32,
    /// This is never taken back, since the samples that it leads to put the thread to sleep too.
    regularity: Regularity,
}

impl Rhythm {
    /// Adds what the thread has done since the last call, up to `time`.
    pub fn add(&mut self, time: u64, sleeps: u64, run: u64) {
        let Some((start, all_sleeps, all_run)) = self.stretch.as_mut() else {
            return self.stretch = Some((time, 0, 0));
        };
        (*all_sleeps, *all_run) = (*all_sleeps + sleeps, *all_run + run);
        if *all_sleeps < FEWEST_SLEEPS {
            return;
        }
        let (length, sleeps) = ((time - *start) as f64, *all_sleeps as f64);
        match self.last.replace((sleeps / length, *all_run as f64 / length)) {
            Some((rate, _)) if (sleeps - rate * length).abs() <= TOLERANCE => self.foretold += 1,
            Some(_) => (self.foretold, self.failures) = (0, self.failures + 1),
            None => {}
        }
        match self.foretold.checked_sub(HARDEST_PROOF.min(FIRST_PROOF + self.failures)) {
            Some(FURTHER_PROOF..) => self.regularity = Regularity::Certain,
            Some(_) => self.presume(),
            None => {}
        }
        self.stretch = Some((time, 0, 0));
    }

    pub fn presume(&mut self) {
        self.regularity = self.regularity.max(Regularity::Likely);
    }

    pub fn regularity(&self) -> Regularity {
        self.regularity
    }

    /// The share of a CPU that the thread uses, if it matters at `time`.
    pub fn share(&self, time: u64) -> Option<f64> {
        let ((start, ..), (_, share)) = self.stretch.zip(self.last)?;
        (share >= LEAST_SHARE && time < start + LONGEST_REST).then_some(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a thread is taken for regular after so many `looks`, given when it sleeps, in milliseconds.
    fn is_regular(looks: u64, mut next_gap: impl FnMut() -> f64) -> bool {
        let (mut rhythm, mut sleep) = (Rhythm::default(), next_gap());
        for time in (1..=looks).map(|look| look * 100) {
            let sleeps = std::iter::from_fn(|| (sleep < time as f64).then(|| sleep += next_gap())).count();
            rhythm.add(time * MILLISECOND, sleeps as u64, 20 * MILLISECOND);
        }
        rhythm.regularity() != Regularity::Unseen && rhythm.share(looks * 100 * MILLISECOND).is_some()
    }

    #[test]
    fn a_timer_is_soon_recognised_and_random_arrivals_seldom_are() {
        assert!([1.0, 4.0, 3.7, 20.0].into_iter().all(|period| is_regular(4, || period)));
        let mut random = fastrand::Rng::with_seed(1);
        let mistaken = (0..200).filter(|_| is_regular(300, || -3.0 * (1.0 - random.f64()).ln())).count();
        assert!(mistaken <= 10, "{mistaken}");
    }
}
