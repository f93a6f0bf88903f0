//! The `tracer/arch` layer.
