//! Getting from one frame to its caller: registers, a target's memory, and the means that native code offers.
//!
//! Everything is given one waiting thread's registers and a way to read memory, while the other threads run on. That
//! memory is untrusted: every loop is bounded, and a caller that cannot be found with certainty is not found.

#![forbid(unsafe_code)]

pub mod cfi;
pub mod cursor;
pub mod emulate;
pub mod go;
mod reader;

pub use crate::events::Detail;
pub use cursor::{Cursor, Step};
pub use emulate::{Exits, follows_call};
#[cfg(test)]
pub use reader::Regions;
pub use reader::{Memory, Reader};
