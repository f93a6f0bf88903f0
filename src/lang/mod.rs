//! D's front end. It turns text into a checked [`tree::Program`], or gives every error that it finds.
//!
//! It knows nothing of processes, and does no I/O. An [`Environment`] carries declarations from one input to the next.
//! An input that fails leaves the environment as it was.

#![forbid(unsafe_code)]

mod ast;
mod check;
mod context;
mod diagnostic;
mod driver;
mod editing;
mod environment;
mod fetch;
pub mod format;
mod lex;
mod library;
mod limits;
mod namespaces;
mod parse;
mod pragma;
mod probe_type;
mod program;
mod source;
mod standalone;
#[cfg(test)]
mod tests;
pub mod tree;
mod type_reader;
mod types;

pub use context::{Argument, Context, LastField, ProbeArguments, Settings};
pub use diagnostic::{Diagnostic, Diagnostics, suggest};
pub use editing::{Braces, Highlight, highlight, is_incomplete};
pub use environment::Environment;
pub use fetch::{Fetch, Held, Reading, Step};
pub use lex::quoting::quoted_if_needed;
pub use limits::MAX_SCRIPT_BYTES;
pub use probe_type::{ProbeType, RecordMember, RecordType, TypeForm};
pub use program::{Contents, Deferred, Layout, Length, RecordSource, Scoped, Sought, Typed, Untyped};
pub use source::{Source, Span};
pub use type_reader::TypeReader;

/// What was typed at a prompt.
#[derive(Clone, Debug)]
pub enum Input {
    Program(tree::Program),
    /// A bare expression or action, as a `BEGIN` clause that prints its value and a newline.
    Expression(tree::Program),
    /// A bare `@name`.
    Aggregation(tree::AggregationId),
}
