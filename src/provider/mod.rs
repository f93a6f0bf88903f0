//! What ships with the binary for its users: the ready-made tools.

pub mod tools;
