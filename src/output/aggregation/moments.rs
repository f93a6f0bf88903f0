//! The mean and the deviation of what `avg` and `stddev` have gathered, right for any 64-bit values.
//!
//! The words come from a target's memory, so the arithmetic must not panic on any.

use crate::vm::Data;

#[derive(Clone, Copy)]
pub(crate) struct Moments(pub Data);

impl Moments {
    /// `squares` is the sum of the values' squares, in three words with the lowest first.
    pub fn new(count: u64, sum: i128, [low, middle, high]: [u64; 3]) -> Moments {
        Moments([count, sum as u64, (sum >> 64) as u64, low, middle, high])
    }

    pub fn squares(self) -> [u64; 3] {
        [self.0[3], self.0[4], self.0[5]]
    }

    /// The moments of the same values, each divided by `normal`.
    pub(super) fn divided(self, normal: i64) -> Moments {
        let squares = (0..2).fold(self.squares(), |squares, _| divide(squares, normal.unsigned_abs()).0);
        Moments::new(self.count(), self.sum().wrapping_div(normal.into()), squares)
    }

    pub fn count(self) -> u64 {
        self.0[0]
    }

    pub fn sum(self) -> i128 {
        i128::from(self.0[2] as i64) << 64 | i128::from(self.0[1])
    }

    /// Rounded towards zero.
    pub fn mean(self) -> i64 {
        self.sum().checked_div(self.count().into()).unwrap_or(0) as i64
    }

    /// The population's standard deviation, divided by `normal`, and at most 1 from the true one.
    ///
    /// DTrace rounds the mean before it squares it, which makes a deviation of 31,622 of 1,000,000,000 and
    /// 1,000,000,001. Its figure is given where it is right to the nearest integer on either side.
    pub fn deviation(self, normal: i64) -> i64 {
        if self.count() == 0 {
            return 0;
        }
        let (mean, normal) = (u128::from(self.mean().unsigned_abs()), u128::from(normal.unsigned_abs()));
        let dtraces = (self.mean_square().0 / normal.pow(2)).saturating_sub((mean / normal).pow(2)).isqrt();
        dtraces.min(self.variance().isqrt() / normal + 1).try_into().unwrap_or(i64::MAX)
    }

    /// The quotient and the remainder.
    fn mean_square(self) -> (u128, u128) {
        let ([low, middle, _], remainder) = divide(self.squares(), self.count());
        (u128::from(middle) << 64 | u128::from(low), remainder)
    }

    /// Rounded down. It is the mean square less the square of the mean, each split into a whole part and a remainder.
    fn variance(self) -> u128 {
        let (count, size) = (u128::from(self.count()), self.sum().unsigned_abs());
        let ((squares, squares_over), (mean, over)) = (self.mean_square(), (size / count, size % count));
        let excess = mean.saturating_mul(2 * over).saturating_add(over.pow(2).div_ceil(count));
        let owed = excess.saturating_sub(squares_over).div_ceil(count);
        squares.saturating_sub(mean.saturating_pow(2)).saturating_sub(owed)
    }
}

/// Divides a number of three words, and gives the quotient and the remainder.
fn divide(mut words: [u64; 3], divisor: u64) -> ([u64; 3], u128) {
    let mut remainder = 0;
    for word in words.iter_mut().rev() {
        let part = remainder << 64 | u128::from(*word);
        (*word, remainder) = ((part / u128::from(divisor)) as u64, part % u128::from(divisor));
    }
    (words, remainder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variance_does_not_depend_on_where_the_values_lie() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (base, spread) = (random.i64(..) >> random.u8(1..64), 1 << random.u8(..40));
            let offsets: Vec<i128> = (0..random.u8(1..)).map(|_| random.i128(0..spread)).collect();
            let (mut sum, mut squares, mut top) = (0i128, 0u128, 0);
            for value in offsets.iter().map(|offset| offset + i128::from(base)) {
                let (low, carry) = squares.overflowing_add(value.unsigned_abs().pow(2));
                (sum, squares, top) = (sum + value, low, top + u64::from(carry));
            }
            let count = offsets.len() as i128;
            let words = [count as u64, sum as u64, (sum >> 64) as u64, squares as u64, (squares >> 64) as u64, top];
            let scaled = count * offsets.iter().map(|it| it * it).sum::<i128>() - offsets.iter().sum::<i128>().pow(2);
            assert_eq!(Moments(words).variance(), (scaled / count.pow(2)) as u128, "{base} {offsets:?}");
            Moments(words.map(|_| random.u64(..) >> random.u8(..64))).deviation(base | 1);
        }
    }
}
