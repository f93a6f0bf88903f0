//! The jump engine's holdings in one process: the agent's span, the pool of shared memory and the trampolines.
//!
//! Code once written is not changed or unmapped while its module stays loaded, because a signal handler may return into
//! it long after tracing has ended. The next attach finds it through the journal and uses it again.

#[allow(unsafe_code)]
pub mod bell;
mod journal;
mod leftovers;
mod mapping;
mod placement;
mod pool;
mod ranges;
mod registrar;
mod shelves;
mod span;
mod tables;
mod trampolines;

pub use journal::{Area, Change, Journal, Undo};
pub use leftovers::{Inherited, Leftovers};
pub use mapping::map_code;
pub use pool::{Errand, Pool, Pressure};
pub use registrar::Registrar;
pub use span::Span;
pub use trampolines::{Batch, NO_MEMORY_NEARBY};
