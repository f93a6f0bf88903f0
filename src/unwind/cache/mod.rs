//! What has been learnt of one process's stacks, and the walk that uses it. Both the agent and the helper run this code.
//!
//! A *place* is an address at which a frame can stand. For each place that it has seen, the helper stores a [`Rule`]
//! that finds the caller, and a number that stands for the frame's names. A walk looks each place up, and writes those
//! numbers to a *trail*. It then looks the trail up, which gives the id of the stack. Whatever is missing is a
//! [`Miss`]: the agent hands the question to the helper, which answers it and fills the gap.
//!
//! Code can be freed, and other code can take its address. So a place may have a *guard*, a copy of the memory from
//! which its names were worked out. The place counts only while that memory is unchanged.
//!
//! This folder uses only `core` and `arch::abi`, cannot panic, and stays in bounds whatever the cache holds.

mod list;
mod rule;
mod table;
mod walk;

pub use list::{FrameList, Marks};
pub use rule::{Base, Position, Rule, Source};
pub use table::{Cache, Detail, Fingerprint, Key, Place, Trail, flags};
#[cfg(any(rdtrace_agent, test))]
pub use walk::guard_holds;
pub use walk::{MAX_DEPTH, MAX_SWITCHES, Miss, Question, Words};
