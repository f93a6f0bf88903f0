//! The `tracer` layer.

pub mod arch;
