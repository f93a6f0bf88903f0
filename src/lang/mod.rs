//! The `lang` layer.
