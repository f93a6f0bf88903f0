//! What an aggregation has gathered under one key.

use super::moments::Moments;
use crate::lang::tree::Aggregator;
use crate::vm::Kind;

#[derive(Clone)]
pub(crate) enum State {
    /// The key has been cleared. It reads as zero, but a later `min` must not see that zero.
    Empty,
    /// For `avg` and `stddev`, this is a result whose parts are not known, as in the JSON of release 0.1.0.
    Number(u64),
    /// Boxed, so that the other functions' keys do not pay for its size.
    Moments(Box<Moments>),
    /// The position of each used bucket in `Aggregation::buckets`, rising, with its count.
    Buckets(Vec<(u32, i64)>),
}

impl State {
    /// The position of the false bucket whose count is the sum of a histogram's values.
    pub const SUM: u32 = u32::MAX;

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            State::Empty | State::Number(_) => 0,
            State::Moments(_) => size_of::<Moments>(),
            State::Buckets(counts) => counts.capacity() * size_of::<(u32, i64)>(),
        }
    }

    #[inline]
    pub fn add_to_bucket(&mut self, position: u32, count: i64) {
        let State::Buckets(counts) = self else { return *self = State::Buckets(vec![(position, count)]) };
        match counts.binary_search_by_key(&position, |used| used.0) {
            Ok(at) => counts[at].1 = counts[at].1.wrapping_add(count),
            Err(at) => counts.insert(at, (position, count)),
        }
    }

    /// A histogram's real buckets, and the sum of its values.
    pub fn counts_and_sum(&self) -> (&[(u32, i64)], i64) {
        match self {
            State::Buckets(all) => match &all[..] {
                [counts @ .., (State::SUM, sum)] => (counts, *sum),
                counts => (counts, 0),
            },
            _ => (&[], 0),
        }
    }

    /// Adds what another run has gathered under the same key. Gives `None` if the parts of a mean are not known.
    pub(super) fn add(&mut self, other: State, function: Aggregator) -> Option<()> {
        match (&mut *self, other) {
            (_, State::Empty) => {}
            (State::Empty, other) => *self = other,
            (State::Moments(ours), State::Moments(theirs)) => ours.0 = Kind::Stddev.merge(ours.0, theirs.0),
            (State::Number(ours), State::Number(theirs)) => {
                *ours = match function {
                    Aggregator::Count | Aggregator::Sum => ours.wrapping_add(theirs),
                    Aggregator::Min => (*ours as i64).min(theirs as i64) as u64,
                    Aggregator::Max => (*ours as i64).max(theirs as i64) as u64,
                    _ => return None,
                }
            }
            (_, State::Buckets(counts)) => counts.into_iter().for_each(|(at, count)| self.add_to_bucket(at, count)),
            _ => return None,
        }
        Some(())
    }

    /// Applies the factor of a `normalize` for good.
    pub(super) fn divide(&mut self, normal: i64) {
        match self {
            State::Empty => {}
            State::Number(number) => *number = (*number as i64).wrapping_div(normal) as u64,
            State::Moments(moments) => **moments = moments.divided(normal),
            State::Buckets(counts) => counts.iter_mut().for_each(|used| used.1 = used.1.wrapping_div(normal)),
        }
    }
}
