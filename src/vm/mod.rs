//! The `vm` layer.
