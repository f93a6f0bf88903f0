//! What the front asks of the helper process, and how it is answered.

use serde::{Deserialize, Serialize};

/// A request that failed. The text names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Error(pub String);

impl Error {
    pub(super) fn cannot_start(cause: &std::io::Error) -> Error {
        Error(format!("cannot start the helper process: {cause}; check `ulimit -u`, `-n` and `-v`"))
    }
}

/// How a site delivers its firings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Engine {
    /// A jump wherever one is safe. Elsewhere a `-c` command gets a breakpoint, and any other process nothing.
    #[default]
    Auto,
    /// A jump, or an error.
    Jump,
    /// A breakpoint at every site.
    Breakpoint,
}

/// What a tracer is started with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub engine: Engine,
    /// `-Z`: a description may match nothing yet.
    pub allow_unmatched: bool,
    /// With no process named, match every process that the user may trace, and those that start later.
    pub all_processes: bool,
    /// Stop by itself once every process named by `-c` or `-p` has ended.
    pub end_with_targets: bool,
    /// A firing whose buffer is full waits while the consumer makes progress, rather than drop its record.
    pub waits_for_consumer: bool,
    /// `dynvarsize`, if the user set it.
    pub dynvarsize: Option<u64>,
    /// Run commands in sessions of their own, with no input.
    pub background: bool,
    /// The file that commands write to, in place of the front's standard output and error.
    pub command_output: Option<std::path::PathBuf>,
}

/// A clause as the tracer needs it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedClause {
    /// Clauses on one probe run in the order of their ids.
    pub id: u32,
    pub descriptions: Vec<crate::probe::Description>,
    pub code: crate::vm::Bytecode,
    /// One bit for each `argN` that it prints as a floating-point number.
    pub floats: u16,
    /// What it asks a runtime to fetch.
    pub fetches: Vec<crate::lang::Fetch>,
    /// Whether its descriptions may match nothing.
    pub is_optional: bool,
    /// The tool that it is a part of. A tool is refused if it cannot fire.
    pub tool: Option<String>,
}

/// How one description of a clause fared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Match {
    pub clause: u32,
    /// The index of the description in its clause.
    pub description: usize,
    pub probes: usize,
    /// Nothing matches yet, but a library that the command loads later may.
    pub pending: bool,
    /// Why nothing matched, and what would.
    pub hint: Option<String>,
    /// Why the clause cannot run on the probes that do match, and what to do about it.
    pub objection: Option<String>,
}
