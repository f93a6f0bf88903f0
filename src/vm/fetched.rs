//! How a site passes the values that a runtime has fetched for it. The libraries that rdtrace loads into runtimes
//! include this file.
//!
//! Each value is one word: an integer, the bits of a `double`, or the address of text that ends in a NUL. The address 0
//! is the null string. In place of any of them may stand one of the failures below, which is a fault in a clause that
//! reads it. They are words that no address can be, and that as numbers were chosen at random.

/// There was a null on the way to the value.
pub const FAILED_NULL: u64 = 0xfff6_9d3c_71e5_a2b0;
/// There is no such argument, field or attribute.
pub const FAILED_MISSING: u64 = FAILED_NULL + 1;
/// A number was asked for and the value is not one, or an integer was asked for and the value has a fraction.
pub const FAILED_KIND: u64 = FAILED_NULL + 2;

#[inline(always)]
pub fn is_failure(word: u64) -> bool {
    word.wrapping_sub(FAILED_NULL) <= FAILED_KIND - FAILED_NULL
}

/// What is to become of the fraction of a floating-point number that is read as an integer. These are bytes of the
/// libraries' protocols, in which no other reading has a number this high.
pub mod fraction {
    /// It is a failure.
    pub const REFUSE: u8 = 16;
    pub const CUT: u8 = 17;
    pub const ROUND_DOWN: u8 = 18;
    pub const ROUND_UP: u8 = 19;
    /// It gives a word that was chosen at random, so that the number equals no integer that a script has.
    pub const DIFFER: u8 = 20;

    #[allow(dead_code, reason = "it is for the libraries")]
    pub fn remove(value: f64, way: u8) -> u64 {
        let cut = value as i64;
        match way {
            _ if way == CUT || cut as f64 == value => cut as u64,
            ROUND_DOWN if !value.is_nan() => cut.saturating_sub((value < cut as f64).into()) as u64,
            ROUND_UP if !value.is_nan() => cut.saturating_add((value > cut as f64).into()) as u64,
            DIFFER => super::FAILED_KIND + 1,
            _ => super::FAILED_KIND,
        }
    }
}
