//! The checked program, which is all that code generation and output need.
//!
//! C types are gone from it. Every conversion is explicit, members and subscripts are address arithmetic, and inlines,
//! translators, `sizeof` and enumerators are expanded. Operands are evaluated left to right, except that a store
//! evaluates its value before its place.

mod aggregation;
mod builtin;
mod expr;
mod provider;
mod repr;
mod shape;

use std::sync::Arc;

pub use self::aggregation::*;
pub use self::builtin::*;
pub use self::expr::*;
pub use self::provider::*;
pub use self::repr::*;
pub use self::shape::*;
use super::fetch::Fetch;
use super::format::Format;
use super::source::Span;

/// What one input added.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub clauses: Vec<CheckedClause>,
    pub providers: Vec<Provider>,
}

/// A probe description, with its macros expanded. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
    /// The probe's id, if the description is a number. The four fields are then empty.
    pub id: Option<u32>,
    /// The description as it was written.
    pub text: String,
    pub span: Span,
}

/// A clause whose types have been checked, ready to be compiled.
#[derive(Clone, Debug)]
pub struct CheckedClause {
    pub descriptions: Vec<Description>,
    /// The predicate, which is an integer.
    pub predicate: Option<Expr>,
    /// An empty or missing block is [`Action::Default`].
    pub body: Vec<Statement>,
    /// How many [`ExprKind::Let`] slots the clause uses.
    pub temporaries: u32,
    /// One bit for each `argN` that is printed as a floating-point number. Only a site can tell whether it is one.
    pub floats: u16,
    /// What it asks a runtime to fetch. [`Fetch::of_argument`] tells which argument stands for each.
    pub fetches: Vec<Fetch>,
    /// Whether `#pragma D optional` allows its descriptions to match nothing.
    pub is_optional: bool,
    /// The name of the tool that `#pragma D tool` makes it a part of.
    pub tool: Option<String>,
    /// The `strsize` that it was checked with.
    pub strsize: u32,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum Statement {
    /// Evaluated for its effects and faults.
    Evaluate(Expr),
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    /// Each key has the repr of the aggregation's. `value` (none for `count`) and `increment` (the optional last
    /// argument of the quantizing functions) are [`Int::I64`].
    Aggregate {
        aggregation: AggregationId,
        keys: Vec<Expr>,
        value: Option<Expr>,
        increment: Option<Expr>,
    },
    Action(Action),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// A record with no data.
    Default,
    /// `trace(x)`, and a stack or symbol function used as a statement, with the source text of the value.
    Trace(Expr, String),
    /// `printf`, `system` and `freopen`: one value for each `*` and each conversion that takes one, in order.
    Printf {
        sink: Sink,
        format: Arc<Format>,
        values: Vec<Expr>,
        /// The source text of each value.
        texts: Vec<String>,
    },
    Printa {
        format: Option<Arc<Format>>,
        aggregations: Vec<AggregationId>,
    },
    /// `value` is laid out as `shape` says: `Bytes` for what a pointer points to or a structure, otherwise a scalar.
    Print {
        value: Expr,
        shape: Arc<Shape>,
    },
    /// Records `size` bytes, of which the first `shown` are printed.
    Tracemem {
        address: Expr,
        size: u32,
        shown: Option<Expr>,
    },
    Clear(AggregationId),
    /// `keep` is [`Int::I64`], 0 if it was left out.
    Trunc {
        aggregation: AggregationId,
        keep: Expr,
    },
    Normalize {
        aggregation: AggregationId,
        factor: Expr,
    },
    Denormalize(AggregationId),
    /// `setopt`. The name and the value are both strings.
    Setopt {
        name: Expr,
        value: Option<Expr>,
    },
    Ftruncate,
    Exit(Expr),
    Raise(Expr),
    Stop,
    /// The rest of the clause's record goes to this speculation. It precedes every action that records.
    Speculate(Expr),
    Commit(Expr),
    Discard(Expr),
}

/// Where formatted text goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Output,
    System,
    Freopen,
}
