//! Finds probes: in the ELF files that a process has mapped, and among those that belong to no process.
//!
//! Nothing here stops a process. A process is known by `/proc/PID/maps` and by files that are proved to be the mapped
//! ones, so an address is never taken from another build. Only the probes of a runtime are found in its memory.

pub mod catalogue;
mod description;
mod driver;
mod errno;
mod hooks;
mod providers;
mod site;
pub mod source;
mod survey;
mod trigger;
mod wording;

pub use description::{Description, Name};
pub use driver::{Demand, Driver, Parked, Progress, Request, Revision, Standing, Target};
pub use errno::errno_offset;
pub(crate) use providers::STUB;
pub use providers::{driver, driving, environment, explain, find, foresees, in_process, late_signature, standing};
use site::Matcher;
pub use site::{Caveat, Derivation, Derived, Passage, Place, Probe, Process, Site};
pub use survey::{Listed, Survey};
pub use trigger::{Proc, Trigger};
