//! Aggregations: their names, keys and functions.

use super::Repr;

/// An index into `Environment::aggregations`, in order of first appearance. It never changes.
pub type AggregationId = u32;

/// What a script says of an aggregation.
#[derive(Clone, Debug, PartialEq)]
pub struct Aggregation {
    /// Its place in the order of first appearance.
    pub id: AggregationId,
    /// Without the `@`; empty for the anonymous one.
    pub name: String,
    /// What is kept for each tuple of keys.
    pub function: Aggregator,
    /// In the order in which they are written.
    pub keys: Vec<Key>,
    /// The source text of the first value aggregated; empty for `count`.
    pub value_text: String,
}

/// One of an aggregation's keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    /// How the key's values are held.
    pub repr: Repr,
    /// The source text of the key where the aggregation first appears.
    pub text: String,
}

/// An aggregating function, with its constant arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregator {
    /// `count()`.
    Count,
    /// `sum(x)`.
    Sum,
    /// `min(x)`.
    Min,
    /// `max(x)`.
    Max,
    /// `avg(x)`.
    Avg,
    /// `stddev(x)`.
    Stddev,
    /// A bucket for each power of two.
    Quantize,
    /// `levels` buckets of width `step` from `base`, with one more below and one above.
    Lquantize {
        /// Where the first bounded bucket starts.
        base: i32,
        /// The width of a bucket.
        step: u16,
        /// The number of bounded buckets.
        levels: u16,
    },
    /// Buckets of equal width within each power of a factor.
    Llquantize {
        /// The ratio of one magnitude to the last.
        factor: u16,
        /// The lowest exponent.
        low: u16,
        /// The highest exponent.
        high: u16,
        /// The buckets in a magnitude.
        steps: u16,
    },
}
