//! The aggregating functions.
//!
//! A thread gathers deltas, which the tracer drains and merges. Each bucket of a histogram is an entry of its own, so a
//! key costs only the buckets that it has used.

use super::bytes::Word;
#[cfg(not(rdtrace_agent))]
use super::code::Op;
use super::host::{Host, Need};
use super::machine::Machine;
use super::state::{Loss, ThreadState};
use super::table::{ATTEMPTS, CELLS, Cells, Header, Key, Kind, Sought};

/// What has been gathered under one key, laid out as its [`Kind`] says. Unused words are zero.
pub type Data = [u64; CELLS];

impl Kind {
    /// The data of a single value.
    #[inline(always)]
    fn sample(self, value: u64) -> Data {
        let sign = (value as i64 >> 63) as u64;
        match self {
            Kind::Count => [1, 0, 0, 0, 0, 0],
            Kind::Avg => [1, value, sign, 0, 0, 0],
            Kind::Stddev => {
                let square = u128::from((value as i64).unsigned_abs()).pow(2);
                [1, value, sign, square as u64, (square >> 64) as u64, 0]
            }
            _ => [value, 0, 0, 0, 0, 0],
        }
    }

    /// Combines the data of two sets of values.
    #[inline(always)]
    pub fn merge(self, left: Data, right: Data) -> Data {
        match self {
            Kind::Min => [(left[0] as i64).min(right[0] as i64) as u64, 0, 0, 0, 0, 0],
            Kind::Max => [(left[0] as i64).max(right[0] as i64) as u64, 0, 0, 0, 0, 0],
            _ => {
                let add = |at: usize, carry| left[at].carrying_add(right[at], carry);
                let (sum, carry) = add(1, false);
                let sum_high = add(2, carry).0;
                let (squares, carry) = add(3, false);
                let (squares_middle, carry) = add(4, carry);
                [add(0, false).0, sum, sum_high, squares, squares_middle, add(5, carry).0]
            }
        }
    }

    /// Whether it is `Count` or `Sum`, the two kinds that most firings use.
    #[inline(always)]
    pub(super) fn is_added(self) -> bool {
        self as u8 >= Kind::Count as u8
    }

    /// Adds a value to data of those kinds. For others it returns `false`.
    #[inline(always)]
    pub(super) fn add(self, cells: &Cells, value: impl Fn() -> u64) -> bool {
        let adds = self.is_added();
        if adds {
            let sample = if self == Kind::Count { Kind::Count.sample(0)[0] } else { value() };
            cells[0].set(cells[0].get().wrapping_add(sample));
        }
        adds
    }
}

/// Adds a value to data of any kind. It takes the header because, given the kind, the compiler would make each caller
/// dispatch on it through a table.
#[inline(never)]
pub(super) fn update(header: Header, cells: &Cells, value: u64) {
    let kind = header.kind();
    let merged = kind.merge(cells.each_ref().map(Word::get), kind.sample(value));
    cells.iter().zip(merged).take(kind.words()).for_each(|(cell, word)| cell.set(word));
}

impl ThreadState {
    /// This is not inlined, so that its frame is gone while the thread waits for room.
    #[inline(never)]
    fn insert(&self, header: Header, words: &[Word], value: u64) -> bool {
        let sample = header.kind().sample(value);
        self.table().insert(Key::new(header, words), &sample, false).is_some()
    }

    /// The data of an aggregation's key, as `Table::look_up` finds it.
    #[inline(always)]
    pub(super) fn gathered<const THOROUGH: bool>(&self, key: impl Sought) -> Option<&Cells> {
        self.table().look_up::<THOROUGH>(key)
    }
}

impl<H: Host> Machine<'_, H> {
    #[inline(always)]
    pub(super) fn aggregate(&mut self, key: Key, value: u64) {
        match self.thread.table().look_up::<true>(key) {
            Some(cells) if key.header.kind().add(cells, || value) => {}
            Some(cells) => update(key.header, cells, value),
            None => self.aggregate_new(key.header, key.words, value),
        }
    }

    #[cold]
    #[inline(never)]
    fn aggregate_new(&mut self, header: Header, words: &[Word], value: u64) {
        for _ in 0..ATTEMPTS {
            if self.thread.insert(header, words, value) {
                return;
            }
            if !self.host.make_room(Need::Aggregations, 8 * header.entry_words()) {
                break;
            }
        }
        self.thread.count(Loss::Aggregation);
    }
}

/// The bucket of `quantize`: 0 for zero, and otherwise the value's length in bits, with its sign.
#[inline(always)]
pub fn quantize<H: Host>(value: i64) -> i32 {
    let bits = |size: i64| H::logarithm((size as u64) << 1 | 1) as i32;
    if value >= 0 {
        return bits(value);
    }
    core::hint::cold_path();
    -bits(value.saturating_neg())
}

/// The bucket of `lquantize`: -1 below the range, and `levels` above it.
#[inline(always)]
pub fn lquantize(value: i64, parameters: u64) -> i32 {
    let (base, step, levels) = (i64::from(parameters as i32), (parameters >> 32) as u16, parameters >> 48);
    if value < base { -1 } else { (value.abs_diff(base) / u64::from(step).max(1)).min(levels) as i32 }
}

/// One order of magnitude of `llquantize`: values from `start` to `end`, split at the multiples of `step`.
struct Magnitude {
    start: u64,
    end: u64,
    step: u64,
}

impl Magnitude {
    #[inline(always)]
    fn all(parameters: u64) -> impl Iterator<Item = Magnitude> {
        let field = |index: u32| parameters >> (16 * index) & 0xffff;
        let (factor, low, high, steps) = (field(0), field(1), field(2), field(3));
        let mut end = factor.saturating_pow(low as u32);
        (low..(high + 1).min(64)).map(move |_| {
            let start = end;
            end = start.saturating_mul(factor);
            Magnitude { start, end, step: end / steps.max(1) }
        })
    }

    /// How many of its buckets start at or below `value`.
    #[inline(always)]
    fn buckets_to(&self, value: u64) -> u64 {
        let step = self.step.max(1);
        (value.min(self.end.wrapping_sub(1)) / step).wrapping_sub(self.start / step).wrapping_add(1)
    }
}

/// The bucket of `llquantize`: 0 below the lowest magnitude, counting outwards from there with the value's sign.
#[inline(never)]
pub fn llquantize(value: i64, parameters: u64) -> i32 {
    let size = value.unsigned_abs();
    let (mut bucket, mut beyond) = (0u64, false);
    for magnitude in Magnitude::all(parameters).take_while(|magnitude| magnitude.start <= size) {
        bucket = bucket.wrapping_add(magnitude.buckets_to(size));
        beyond = size >= magnitude.end;
    }
    let bucket = (bucket as i32).wrapping_add(beyond.into());
    if value < 0 { bucket.wrapping_neg() } else { bucket }
}

/// How a distribution numbers its buckets.
#[cfg(not(rdtrace_agent))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Histogram {
    Quantize,
    Lquantize { base: i32, step: u16, levels: u16 },
    Llquantize { factor: u16, low: u16, high: u16, steps: u16 },
}

#[cfg(not(rdtrace_agent))]
impl Histogram {
    /// The operation that finds a value's bucket, and its immediate.
    pub fn operation(self) -> (Op, u64) {
        let pack = |fields: [u16; 4]| fields.iter().rev().fold(0, |packed, &field| packed << 16 | u64::from(field));
        match self {
            Histogram::Quantize => (Op::Quantize, 0),
            Histogram::Lquantize { base, step, levels } => {
                (Op::Lquantize, pack([base as u16, (base >> 16) as u16, step, levels]))
            }
            Histogram::Llquantize { factor, low, high, steps } => (Op::Llquantize, pack([factor, low, high, steps])),
        }
    }

    /// Every bucket in rising order, as its number and the value in it that is nearest to zero; for `lquantize`, the
    /// lowest. The first and last of `lquantize` and `llquantize` take all that lies beyond, and `lquantize`'s first
    /// has the value `base - 1`.
    pub fn buckets(self) -> Vec<(i32, i64)> {
        let positive: Vec<u64> = match self {
            Histogram::Quantize => (0..63).map(|bit| 1 << bit).collect(),
            Histogram::Lquantize { base, step, levels } => {
                let within = (0..=levels).map(|at| (at.into(), i64::from(base) + i64::from(at) * i64::from(step)));
                return std::iter::once((-1, i64::from(base) - 1)).chain(within).collect();
            }
            Histogram::Llquantize { .. } => {
                let (mut starts, mut end) = (Vec::new(), 0);
                for magnitude in Magnitude::all(self.operation().1) {
                    let (start, step) = (magnitude.start, magnitude.step.max(1));
                    starts
                        .extend((0..magnitude.buckets_to(u64::MAX)).map(|at| ((start / step + at) * step).max(start)));
                    end = magnitude.end;
                }
                starts.into_iter().chain([end]).collect()
            }
        };
        let positive =
            positive.iter().enumerate().map(|(at, &value)| (at as i32 + 1, value.min(i64::MAX as u64) as i64));
        let negative = positive.clone().rev().map(|(bucket, value)| (-bucket, -value));
        negative.chain([(0, 0)]).chain(positive).collect()
    }
}
