//! The value of `quantize`, `lquantize` or `llquantize` under one key.

use std::ops::RangeInclusive;

use crate::lang::tree::Aggregator;

/// Counts by bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distribution<'a> {
    pub(super) function: Aggregator,
    /// Every bucket that the function has, as `vm::Histogram::buckets` gives them.
    pub(super) buckets: &'a [(i32, i64)],
    /// Positions in `buckets`, rising, and their counts before normalization.
    pub(super) counts: &'a [(u32, i64)],
    pub(super) sum: Option<i64>,
    pub(super) normal: i64,
}

/// The values from `low` to `high`, both included, and how many were seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// `i64::MIN` for the bucket below the range.
    pub low: i64,
    /// `i64::MAX` for the bucket above the range.
    pub high: i64,
    /// The value that stands for the bucket: the one nearest to zero or, for `lquantize`, the lowest.
    pub value: i64,
    /// Divided by the aggregation's normalization factor. An increment can make it negative.
    pub count: i64,
}

impl<'a> Distribution<'a> {
    /// The buckets that are not empty, in rising order.
    pub fn buckets(&self) -> impl Iterator<Item = Bucket> + use<'a> {
        let this = *self;
        self.used().map(move |(position, _)| this.bucket(position))
    }

    /// Every bucket that the function has, in rising order.
    pub fn all_buckets(&self) -> impl Iterator<Item = Bucket> + use<'a> {
        let this = *self;
        (0..self.buckets.len()).map(move |position| this.bucket(position))
    }

    /// The sum of the counts.
    pub fn count(&self) -> i64 {
        self.used().fold(0, |sum: i64, (_, count)| sum.wrapping_add(count)).wrapping_div(self.normal)
    }

    /// The sum of the values, if it was gathered: see [`Options::histogram_sums`](crate::Options::histogram_sums).
    pub fn sum(&self) -> Option<i64> {
        self.sum.map(|sum| sum.wrapping_div(self.normal))
    }

    fn bucket(&self, position: usize) -> Bucket {
        let (low, high) = self.bounds(position);
        Bucket { low, high, value: self.value(position), count: self.raw_count(position).wrapping_div(self.normal) }
    }

    /// The lowest and the highest value of a bucket.
    pub(super) fn bounds(&self, position: usize) -> (i64, i64) {
        let is_linear = matches!(self.function, Aggregator::Lquantize { .. });
        let value = self.value(position);
        let low = match position.checked_sub(1) {
            None => i64::MIN,
            Some(below) if !is_linear && value <= 0 => self.value(below) + 1,
            Some(_) => value,
        };
        let high = match self.buckets.get(position + 1) {
            None => i64::MAX,
            Some(_) if !is_linear && value < 0 => value,
            Some(&(_, above)) => above - 1,
        };
        (low, high)
    }

    pub(super) fn value(&self, position: usize) -> i64 {
        self.buckets[position].1
    }

    pub(super) fn raw_count(&self, position: usize) -> i64 {
        self.counts.binary_search_by_key(&position, |used| used.0 as usize).map_or(0, |at| self.counts[at].1)
    }

    pub(super) fn used(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + use<'a> {
        self.counts.iter().filter(|used| used.1 != 0).map(|&(position, count)| (position as usize, count))
    }

    /// The positions from the first bucket that is not empty to the last.
    pub(super) fn span(&self) -> Option<RangeInclusive<usize>> {
        Some(self.used().next()?.0..=self.used().next_back()?.0)
    }

    /// What DTrace sorts by: the weighted sum, and then the count of zeroes.
    pub(super) fn rank(&self) -> (i128, i64) {
        let (mut sum, mut zeroes) = (0i128, 0);
        for (position, count) in self.used() {
            let overflows = matches!(self.function, Aggregator::Lquantize { .. }) && position + 1 == self.buckets.len();
            let weight = self.value(position) + i64::from(overflows);
            sum = sum.saturating_add(i128::from(weight) * i128::from(count));
            if weight == 0 {
                zeroes = count;
            }
        }
        (sum, zeroes)
    }
}
