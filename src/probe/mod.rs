//! Finds probes: in the ELF files that a process has mapped, and among those that belong to no process.
//!
//! Nothing here stops a process or reads its memory. A process is known by `/proc/PID/maps` and by files that are
//! proved to be the mapped ones, so an address is never taken from another build.

mod address;
mod builtin;
pub mod catalogue;
mod description;
mod elf;
mod error;
mod files;
mod hint;
mod hooks;
mod ifunc;
mod maps;
mod module;
mod pid;
pub mod procfs;
mod program;
mod provider;
mod survey;
mod usdt;
pub mod x86;

pub use address::{Address, FileAddress, Point, When};
pub use builtin::{Kind, Proc, builtins};
pub use description::{Description, Name};
pub use elf::{Elf, Segment, Symbol, SymbolKind, demangle};
pub use error::Error;
pub use files::Files;
pub(crate) use files::open_regular;
pub use hint::explain;
#[cfg(test)]
pub use maps::Inode;
pub use maps::{Mapping, mappings};
pub use module::{Module, Modules};
pub use program::find_program;
pub use provider::{Caveat, Probe, Process, Site, find};
pub use survey::{Listed, Survey};
pub(crate) use usdt::STUB;
