//! The VM's host inside a target. The library holds only the layout that it shares with the tracer: `build.rs`
//! compiles the rest, from `image.rs`, into a position-independent image that the tracer embeds.

#[allow(dead_code, reason = "some of it is for the agent alone")]
pub mod layout;
