//! The `tracer/arch` layer.

pub mod patch;
