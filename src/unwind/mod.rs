//! Getting from one frame to its caller, by the tables that native code carries.
//!
//! Each function here is given the registers of one waiting thread and a way to read memory, while the other threads
//! run on. That memory is not trusted, so every loop is bounded, and a caller is reported only when it is certain.
//! The layout of frames, and the means for code that has no tables, are in `arch::unwind`.

#![forbid(unsafe_code)]

pub mod cfi;
mod cursor;
pub mod go;
mod reader;

pub use crate::events::Detail;
pub use cursor::{Cursor, Known, Step};
#[cfg(test)]
pub use reader::Regions;
pub use reader::{Memory, Reader};
