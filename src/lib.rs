//! DTrace's D language for Linux programs, with no root, kernel module or eBPF.
//!
//! A [`Session`] spawns or attaches to processes and compiles [`Script`]s. It hands their records to a [`Consumer`], and
//! keeps their aggregations, which a [`Snapshot`] reads as typed values. The `rdtrace` command is built on this crate's
//! public items alone.
//!
//! ```
//! use rdtrace::{Options, Script, Session};
//!
//! let mut session = Session::new(Options::default())?;
//! session.spawn(["true"])?;
//! session.add(&Script::new("calls", "syscall::exit_group:entry { @calls[probefunc] = count(); }"))?;
//!
//! let mut messages = Vec::new();
//! session.run(&mut messages)?;
//!
//! let calls = session.aggregations().get("@calls").unwrap();
//! assert_eq!(calls.rows().next().unwrap().measure(0).total(), 1);
//! # Ok::<(), rdtrace::Error>(())
//! ```

#![warn(missing_docs, unnameable_types)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("rdtrace runs on x86-64 Linux only: it patches x86-64 code through Linux's ptrace");

mod address;
mod agent;
mod arch;
mod compile;
mod elf;
mod events;
mod lang;
mod os;
mod output;
mod probe;
mod procfs;
pub mod provider;
mod replay;
mod runtime;
mod session;
mod stack;
pub mod tools;
mod tracer;
mod unwind;
mod vm;

pub use events::{Frame, Loss, ProbeInfo};
pub use lang::tree::{Aggregation, Aggregator, Int, Key, Repr, SymbolStyle};
pub use lang::{Diagnostics, LastField};
pub use output::{
    Action, Bucket, Consumer, Distribution, Fault, Firing, Integer, Measure, Message, Object, Printa, Printf, Row,
    RunStart, Snapshot, Table, Value,
};
pub use probe::catalogue::{Argument, Signature};
pub use replay::Replay;
pub use session::{Added, Clause, Ended, Entered, Error, Listed, Options, Result, Saved, Script, Session};
pub use tracer::Stopper;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;

/// Ready-made [`Consumer`]s, one for each of the command's output formats, and what they write to.
pub mod format {
    pub use crate::output::escape::printable;
    pub use crate::output::format::{Format, Look, Metrics, Outline, Tables, Top, terminal};
    pub use crate::output::{Output, Text, say};
}

/// What an editor or a prompt needs to know about D that is still being typed.
pub mod editing {
    pub use crate::lang::{Braces, Highlight, highlight, is_incomplete};
}

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
