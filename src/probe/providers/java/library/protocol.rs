//! What the helper and the JVMTI library agree on. Both compile this file.
//!
//! The library makes two connections to the helper's socket. On the first it takes commands, and answers each with a
//! message of the same kind. On the second it offers classes as they are loaded or retransformed. A message is its kind
//! and its length, as two 32-bit words, and then its bytes. A list of names has a NUL after each.

use core::ffi::CStr;

/// The name of the native methods. The first parameter of each is a token, which selects a [`Plan`].
pub const METHOD: &CStr = c"fire";

/// The descriptor of a native method, and how many numbers and then objects it takes after the token.
pub type Shape = (&'static CStr, usize, usize);

/// For the text of a single string. This one is bytecode, which calls one of the next two.
pub const STRING_SHAPE: Shape = (c"(ILjava/lang/String;)V", 0, 1);
/// The name and the descriptor of the method for the length of a string of one-byte characters, the offset of the first
/// in the words that follow, and those words. They have room for a NUL.
pub const SHORT_STRING: (&CStr, &CStr) = (c"fireShort", c"(IIIJJJJJJJJ)V");
pub const STRING_WORDS: usize = 8;
/// Those of the method for any other string.
pub const LONG_STRING: (&CStr, &CStr) = (c"fireLong", STRING_SHAPE.0);
/// From the cheapest to call.
pub const SHAPES: [Shape; 4] = [
    (c"(I)V", 0, 0),
    (c"(IJJJ)V", 3, 0),
    (c"(IJJLjava/lang/Object;Ljava/lang/Object;)V", 2, 2),
    (
        c"(IJJJJJJJJJJJJ\
          Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;\
          Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;Ljava/lang/Object;)V",
        VALUES,
        VALUES,
    ),
];

/// The command to name the class of the native methods. Each copy of the library in a JVM has its own.
pub const NAME: u32 = 0;
/// The command to define that class from these bytes, and to get ready. The answer is empty, or says what went wrong.
pub const OPEN: u32 = 1;
/// The command to offer, from now on, each class whose name starts with one of these.
pub const WATCH: u32 = 2;
/// The command to retransform the loaded classes of these names. The answer has the name and the error of each failure.
pub const RETRANSFORM: u32 = 3;
/// The command to fire this token for samples of allocations, or with 0 to stop. The answer is as for [`OPEN`].
pub const SAMPLE: u32 = 4;
/// The command to let a JVM that is starting go on.
pub const GO: u32 = 5;
/// Plans to keep. It may come on either connection, and gets no answer.
pub const PLANS: u32 = 6;
/// From the library, the bytes of a class. The answer is empty, or has the class's name, a NUL and its new bytes.
pub const OFFER: u32 = 7;
/// From the library, the name of a class that stays as it was, since its loader cannot see the native methods.
pub const BLIND: u32 = 8;

/// The most values that a site passes.
pub const VALUES: usize = 12;
/// How many plans and sites there are. A token's low bits are its plan's index, and the rest tell one run from another.
pub const PLAN_COUNT: usize = 1 << 14;
pub const SITE_COUNT: usize = PLAN_COUNT;
/// The size of each site in the table of them.
pub const SITE_BYTES: u64 = 8;
/// The mean number of bytes between two samples of allocations, which is also the JVM's default.
pub const SAMPLE_INTERVAL: u64 = 512 << 10;
pub const PATH_BYTES: usize = 428;

/// What to do when a token is fired.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plan {
    pub token: u32,
    /// The most bytes of one text that a script can use.
    pub text_limit: u32,
    pub site: u16,
    pub count: u8,
    /// If this is 1, the site is reached only if the first object is a lock of `java.util.concurrent`.
    pub needs_lock: u8,
    pub values: [Value; VALUES],
    /// The paths of the values. Each is a list of the names of fields, and ends with an empty one.
    pub paths: [u8; PATH_BYTES],
}

/// How to get one of the values that a site passes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Value {
    /// [`INTEGER`], [`FLOAT`] or [`DOUBLE`] for one of the numbers of the call, [`OBJECT`], [`LIST`] or [`MISSING`].
    pub source: u8,
    /// Which number or object. For a list, the first of its values, which are not among those that the site passes.
    pub index: u8,
    /// [`DOUBLE`] or [`TEXT`], or for an integer one of the ways in `fetched::fraction`.
    pub reading: u8,
    /// How many values a list has.
    pub length: u8,
    /// Where its path starts.
    pub path: u16,
}

pub const MISSING: u8 = 0;
pub const INTEGER: u8 = 1;
/// A `float`, which has been widened to a `double`.
pub const FLOAT: u8 = 2;
pub const DOUBLE: u8 = 3;
pub const OBJECT: u8 = 4;
pub const TEXT: u8 = 5;
/// The texts of several values, with commas between them.
pub const LIST: u8 = 6;

const _: () = assert!(size_of::<Plan>() == 512);
