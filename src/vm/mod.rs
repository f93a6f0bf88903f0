//! The virtual machine: bytecode, its one interpreter, and the variables, tables and buffers that a firing touches.
//!
//! This folder is compiled twice: into the tracer, and with `--cfg rdtrace_agent` into the `no_std` agent that runs
//! inside the target. What the agent includes never allocates, never panics and uses no floating point. Tests and fuzz
//! targets compile the agent's way of dispatching, `threaded`, as well.
//!
//! Code is trusted, because only the [`Linker`] makes images and it verifies them. The blocks that hold variables,
//! tables and records are not: the target can write them, so every offset read from them is checked or masked, and every
//! loop over them is bounded.

mod aggregate;
mod arguments;
mod arrays;
mod bytes;
mod code;
mod execute;
mod fact;
pub mod fetched;
mod hints;
mod host;
mod image;
mod json;
mod machine;
mod memory;
mod network;
mod quick;
mod record;
mod region;
mod sequences;
mod state;
mod strerror;
mod strings;
mod subroutines;
mod table;
#[cfg(any(rdtrace_agent, test, fuzzing))]
pub mod threaded;

#[cfg(not(rdtrace_agent))]
pub use execute::fire;
pub use fact::Fact;
pub use host::{Builtin, Fault, FaultKind, Host, Name, Need, Request, STRUCTURE_BYTES};
#[cfg(any(rdtrace_agent, test))]
pub use image::{Site, Start};
pub use state::{GlobalState, ThreadState};

#[cfg(not(rdtrace_agent))]
mod bytecode;
#[cfg(not(rdtrace_agent))]
mod deltas;
#[cfg(not(rdtrace_agent))]
mod disassemble;
#[cfg(not(rdtrace_agent))]
mod formula;
#[cfg(not(rdtrace_agent))]
mod holes;
#[cfg(not(rdtrace_agent))]
mod link;
#[cfg(not(rdtrace_agent))]
mod owned;
#[cfg(not(rdtrace_agent))]
mod sizes;
#[cfg(not(rdtrace_agent))]
mod store;

#[cfg(not(rdtrace_agent))]
pub use {
    aggregate::{Data, Histogram},
    bytecode::{ARGUMENTS, Bytecode, Facts, VerifyError},
    code::{Instruction, MAX_KEYS, MAX_STRSIZE, Op, TextHandle},
    deltas::{Delta, Deltas},
    formula::{Formula, Piece, Storage},
    holes::{Global, Hole, Part, Selector},
    link::{Linker, Location, Operand, SiteSpec},
    network::socket_address_text,
    owned::{Indexing, OwnId, OwnKey, Reach, Splits},
    record::{FaultRecord, Record},
    region::Region,
    sizes::Sizes,
    state::{ALLOCA_BYTES, GLOBAL_BYTES, SPECULATIONS, VARIABLE_BYTES},
    store::{BLOCK_ALIGNMENT, Block, DEFAULT_DYNVARSIZE, GlobalStore, Private, Purpose, Shortage, Supply, ThreadStore},
    table::{Header, Kind},
};

#[cfg(any(test, fuzzing))]
pub(crate) mod agreement;
#[cfg(any(test, fuzzing))]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub use sequences::EACH_CLAUSE;
