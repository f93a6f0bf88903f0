//! The free ranges of a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges that touch are kept as one.
#[derive(Default)]
pub struct FreeRanges {
    /// The end of each by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    lengths: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.ends.remove(&start).inspect(|end| _ = self.lengths.remove(&(end - start, start)))
    }

    pub fn add(&mut self, Range { mut start, end }: Range<usize>) {
        if let Some((&before, _)) = self.ends.range(..start).next_back().filter(|(_, end)| **end == start) {
            self.remove(before);
            start = before;
        }
        let end = self.remove(end).unwrap_or(end);
        if start < end {
            self.ends.insert(start, end);
            self.lengths.insert((end - start, start));
        }
    }

    pub fn longest(&self) -> usize {
        self.lengths.last().map_or(0, |&(length, _)| length)
    }

    /// Takes the start of the shortest range that is long enough.
    pub fn take(&mut self, length: usize) -> Option<Range<usize>> {
        let &(_, start) = self.lengths.range((length, 0)..).next()?;
        let end = self.remove(start)?;
        self.add(start + length..end);
        Some(start..start + length)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_taken_never_overlaps_and_comes_back_as_one_range() {
        let (mut free, mut taken, mut random) = (FreeRanges::default(), Vec::new(), fastrand::Rng::with_seed(1));
        free.add(0..10_000);
        for _ in 0..5000 {
            let length = random.usize(1..300);
            assert_eq!(free.longest() >= length, free.iter().any(|range| range.len() >= length));
            match free.take(length) {
                Some(new) => {
                    assert!(taken.iter().all(|old: &Range<usize>| old.end <= new.start || new.end <= old.start));
                    taken.push(new);
                }
                None => (0..9).for_each(|_| free.add(taken.swap_remove(random.usize(..taken.len())))),
            }
        }
        taken.into_iter().for_each(|range| free.add(range));
        assert_eq!(Vec::from_iter(free.iter().map(|range| (range.start, range.end))), [(0, 10_000)]);
    }
}
