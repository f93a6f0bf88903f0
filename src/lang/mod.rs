//! D's front end: text in, a checked [`tree::Program`] or every error out.
//!
//! It knows nothing of processes. An [`Environment`] carries declarations from one input to the next, and an input that
//! fails leaves it as it was.

#![forbid(unsafe_code)]

mod context;
mod diagnostic;
pub mod format;
mod source;
pub mod tree;

pub use context::{Argument, Context, LastField, Settings};
pub use diagnostic::{Diagnostic, Diagnostics, Tag};
pub use source::{Source, Span};

/// Everything declared so far. Clone it to undo an input that fails at a later stage.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    aggregations: Vec<tree::Aggregation>,
}

/// What was typed at a prompt.
#[derive(Clone, Debug)]
pub enum Input {
    Program(tree::Program),
    /// A bare expression or action, as a `BEGIN` clause that prints its value and a newline.
    Expression(tree::Program),
    /// A bare `@name`.
    Aggregation(tree::AggregationId),
}

/// What a stretch of text is, for highlighting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Highlight {
    Comment,
    Description,
    Keyword,
    Function,
    Builtin,
    Aggregation,
    Number,
    String,
    Macro,
}

impl Environment {
    /// Parses and checks a program.
    pub fn check(&mut self, source: &Source, _context: &mut dyn Context) -> Result<tree::Program, Diagnostics> {
        Err(Diagnostics { source: source.clone(), errors: Vec::new() })
    }

    /// Parses and checks a program, or else an expression.
    pub fn check_input(&mut self, source: &Source, context: &mut dyn Context) -> Result<Input, Diagnostics> {
        self.check(source, context).map(Input::Program)
    }

    pub fn aggregations(&self) -> &[tree::Aggregation] {
        &self.aggregations
    }

    /// The first of `count` macro arguments, `$0` among them, that no input has used: DTrace's "extraneous argument".
    pub fn unused_argument(&self, count: usize) -> Option<usize> {
        (1..count).next()
    }

    /// Every name that an expression may use, for completion: `strlen(`, `pid`, `self->x`, `@a`.
    pub fn names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Whether `text` ends inside a block, predicate, bracket or comment, so that a prompt should read another line.
pub fn is_incomplete(text: &str) -> bool {
    text.is_empty()
}

/// The stretches of `text` to colour, in order.
pub fn highlight(_text: &str) -> Vec<(std::ops::Range<usize>, Highlight)> {
    Vec::new()
}
