//! Getting from one frame to its caller, by the tables that native code carries.
//!
//! Each function here is given the registers of one waiting thread and a way to read memory, while the other threads
//! run on. That memory is not trusted, so every loop is bounded, and a caller is reported only when it is certain.
//! The layout of frames, and the means for code that has no tables, are in `arch::unwind`.

#![forbid(unsafe_code)]

pub mod cache;
pub mod cfi;
mod cursor;
pub mod go;
mod infer;
mod reader;

pub use cache::Detail;
pub use cursor::{Cursor, Known, Step};
pub use infer::infer;
#[cfg(test)]
pub use reader::Regions;
pub use reader::{Evidence, Memory, Reader};
