//! The `repl` layer.
