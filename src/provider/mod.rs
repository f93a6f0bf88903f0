//! The `provider` layer.
