//! The jump engine's holdings in one process: the agent's span, the threads' slots and the trampolines.
//!
//! Code once written is never changed or unmapped, because a signal handler may return into it long after tracing has
//! ended. The next attach finds it through the journal and uses it again.

#[allow(unsafe_code)]
pub mod bell;
mod journal;
mod placement;
mod span;
mod trampolines;

pub use journal::{Area, Change, Journal, Undo};
pub use span::{Inherited, Leftovers, Span};
pub use trampolines::Batch;
