//! D's front end: text in, a checked [`tree::Program`] or every error out.
//!
//! It knows nothing of processes, and does no I/O. An [`Environment`] carries declarations from one input to the next, and an input that
//! fails leaves it as it was.

#![forbid(unsafe_code)]

mod ast;
mod check;
mod context;
mod diagnostic;
mod driver;
mod editing;
mod environment;
pub mod format;
mod lex;
mod library;
mod limits;
mod parse;
mod pragma;
mod source;
mod standalone;
#[cfg(test)]
mod tests;
pub mod tree;
mod types;

pub use context::{Argument, Context, LastField, Settings};
pub use diagnostic::{Diagnostic, Diagnostics, suggest};
pub use editing::{Braces, Highlight, highlight, is_incomplete};
pub use environment::Environment;
pub use limits::MAX_SCRIPT_BYTES;
pub use source::{Source, Span};

/// What was typed at a prompt.
#[derive(Clone, Debug)]
pub enum Input {
    Program(tree::Program),
    /// A bare expression or action, as a `BEGIN` clause that prints its value and a newline.
    Expression(tree::Program),
    /// A bare `@name`.
    Aggregation(tree::AggregationId),
}
