//! The `compile` layer.
