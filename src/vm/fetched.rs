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
/// A number was asked for, and the value is not one.
pub const FAILED_KIND: u64 = FAILED_NULL + 2;

#[inline(always)]
pub fn is_failure(word: u64) -> bool {
    word.wrapping_sub(FAILED_NULL) <= FAILED_KIND - FAILED_NULL
}
