//! The agent, which is the VM's host inside a target.
//!
//! `build.rs` compiles this folder and `vm` from `root.rs` into a position-independent image that the tracer embeds.
//! The library itself needs only [`layout`] and [`calls`]. Test builds compile the rest as well, so that unit tests and clippy see it.

#[allow(dead_code, reason = "some of it is for the agent alone")]
pub mod calls;
#[allow(dead_code, reason = "some of it is for the agent alone")]
pub mod facts;
#[allow(dead_code, reason = "some of it is for the agent alone")]
pub mod layout;
#[allow(dead_code, reason = "some of it is for the agent alone")]
pub mod pulse;
pub mod roaming;
pub mod step_tables;
pub mod tails;
pub mod task;

#[cfg(any(rdtrace_agent, test))]
mod clock;
#[cfg(any(rdtrace_agent, test))]
pub mod host;
#[cfg(any(rdtrace_agent, test))]
mod mailbox;
#[cfg(any(rdtrace_agent, test))]
pub mod pulsing;
#[cfg(any(rdtrace_agent, test))]
mod reader;
#[cfg(any(rdtrace_agent, test))]
mod recall;
#[cfg(any(rdtrace_agent, test))]
mod span;
#[cfg(any(rdtrace_agent, test))]
mod stacks;
#[cfg(any(rdtrace_agent, test))]
mod steps;
#[cfg(any(rdtrace_agent, test))]
mod syscalls;
#[cfg(test)]
mod tests;
