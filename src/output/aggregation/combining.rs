//! Builds an aggregation from saved rows, and adds up the aggregations of several runs.

use super::{Aggregation, State};
use crate::lang::tree::{self, Aggregator};
use crate::output::Distribution;

impl Aggregation {
    /// Adds a state under a key, which must fit the key types. Gives `None` if the two states cannot be added.
    pub fn add(&mut self, key: &[u8], state: State) -> Option<()> {
        self.revision += 1;
        match self.find(key) {
            Some(entry) => self.entries[entry as usize].state.add(state, self.description.function),
            None => Some(_ = self.insert(key, state)),
        }
    }

    /// Adds all of `other`, which has the same function. Gives `None` if some key's states cannot be added.
    pub fn absorb(&mut self, mut other: Aggregation) -> Option<()> {
        (other.printed, other.is_truncated) = (self.printed || other.printed, self.is_truncated || other.is_truncated);
        if self.len() == 0 {
            *self = other;
            return Some(());
        }
        (self.printed, self.is_truncated) = (other.printed, other.is_truncated);
        if other.len() == 0 {
            return Some(());
        }
        self.has_sums &= other.has_sums;
        // Runs that were normalized by different factors, such as their lengths, add up as the values that they show.
        if self.normal != other.normal {
            for each in [&mut *self, &mut other] {
                let normal = std::mem::replace(&mut each.normal, 1);
                each.entries.iter_mut().for_each(|entry| entry.state.divide(normal));
            }
        }
        (0..other.len()).try_for_each(|entry| {
            let state = std::mem::replace(&mut other.entries[entry as usize].state, State::Empty);
            self.add(other.key(entry), state)
        })
    }

    /// Takes from `earlier` the keys that this aggregation lacks.
    pub fn fill_from(&mut self, earlier: &Aggregation) {
        for entry in 0..earlier.len() {
            if self.find(earlier.key(entry)).is_none() {
                self.insert(earlier.key(entry), earlier.state(entry).clone());
            }
        }
    }

    fn scale(&self) -> Distribution<'_> {
        Distribution { function: self.description.function, buckets: &self.buckets, counts: &[], sum: None, normal: 1 }
    }

    /// The position of the bucket that has exactly these bounds.
    pub fn position(&self, low: i64, high: i64) -> Option<u32> {
        let above = self.buckets.partition_point(|bucket| bucket.1 < low);
        let near = above.saturating_sub(1)..self.buckets.len().min(above + 2);
        near.into_iter().find(|&at| self.scale().bounds(at) == (low, high)).map(|at| at as u32)
    }

    /// The bounds of the buckets that each key uses.
    pub fn used_bounds(&self) -> impl Iterator<Item = (i64, i64)> {
        let used = self.entries.iter().flat_map(|entry| entry.state.counts_and_sum().0);
        used.map(|&(position, _)| self.scale().bounds(position as usize))
    }

    /// Moves the counts to the buckets of another function. Gives `None` if that lacks a bucket that is in use.
    pub fn rebucket(&mut self, function: Aggregator) -> Option<()> {
        if function == self.description.function {
            return Some(());
        }
        let new = Aggregation::new(tree::Aggregation { function, ..self.description.clone() });
        let mut entries = self.entries.clone();
        for entry in &mut entries {
            let State::Buckets(counts) = &mut entry.state else { continue };
            for (position, _) in counts.iter_mut().filter(|used| used.0 != State::SUM) {
                let (low, high) = self.scale().bounds(*position as usize);
                *position = new.position(low, high)?;
            }
        }
        (self.description, self.buckets, self.entries) = (new.description, new.buckets, entries);
        Some(())
    }
}
