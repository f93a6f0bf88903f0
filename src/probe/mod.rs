//! Finds probes: in the ELF files that a process has mapped, and among those that belong to no process.
//!
//! Nothing here stops a process or reads its memory. A process is known by `/proc/PID/maps` and by files that are
//! proved to be the mapped ones, so an address is never taken from another build.

mod builtin;
pub mod catalogue;
mod description;
mod hint;
mod hooks;
mod ifunc;
mod pid;
mod provider;
mod survey;
mod usdt;

pub use builtin::{Kind, Proc, builtins};
pub use description::{Description, Name};
pub use hint::explain;
pub use provider::{Caveat, Probe, Process, Site, find};
pub use survey::{Listed, Survey};
pub(crate) use usdt::STUB;
