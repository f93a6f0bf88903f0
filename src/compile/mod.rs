//! Code generation: a checked clause in, its bytecode and the layout of its records out.

#![forbid(unsafe_code)]

mod layout;

pub use layout::{Layout, Recorded, Value, histogram};
