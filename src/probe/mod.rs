//! The `probe` layer.

pub mod catalogue;
