//! The `stack` layer.
