//! Enables probes in processes and gathers what their firings give.
//!
//! All of it runs in a helper process, outside job control, that never writes to the terminal: whatever happens to
//! the front, the helper releases the targets. If the helper itself is killed, every step that it takes on a target
//! is one that the target can be left in. [`Tracer`] is the front's handle on it.

#![deny(unsafe_code)]

mod channel;
mod client;
mod helper;
mod jump;
mod launch;
mod outbox;
#[allow(unsafe_code)]
mod pages;
mod protocol;
mod refusal;
mod script;
mod slot;
mod space;
mod thread;
mod waits;

pub use client::{Stopper, Tracer};
pub(crate) use protocol::Error;
pub use protocol::{Clause, Config, Engine, Match};
