//! Arguments that a runtime fetches on request.
//!
//! A script cannot follow a pointer into a managed heap, where objects move. So for the probes of such a runtime the
//! checker turns all of `args->order->item` into one [`Fetch`]. The provider learns the fetches of a probe's clauses,
//! and its site passes those values and no others.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::limits::MAX_ARGUMENTS;
use super::tree::Int;

/// One step of the way from a probe to a value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Step {
    /// `args[N]`. Only the first step can be one of these.
    Position(u32),
    /// `->name`
    Name(String),
}

/// What a site must make of a value. `vm::fetched` says how each is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reading {
    /// It holds one of the ways in [`crate::vm::fetched::fraction`].
    Integer(u8),
    Float,
    Text,
}

/// A value that a clause reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fetch {
    /// Never empty.
    pub path: Vec<Step>,
    pub reading: Reading,
}

/// What a provider knows of the value at the end of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Held {
    Integer(Int),
    Float,
    Text,
    /// Only a firing can tell. It is read as text, except where only a number can stand.
    Unknown,
}

impl Fetch {
    /// The number of the argument by which a clause reads the one of its fetches at `index`. These count down from the
    /// last, which leaves the first ones to `arg0` and its kind.
    pub(super) fn number(index: usize) -> u8 {
        MAX_ARGUMENTS - 1 - index as u8
    }

    /// What a clause with these `fetches` means by the argument of this `number`.
    pub fn of_argument(fetches: &[Fetch], number: u8) -> Fetch {
        let untyped = || Fetch {
            path: vec![Step::Position(number.into())],
            reading: Reading::Integer(crate::vm::fetched::fraction::REFUSE),
        };
        fetches.get(Fetch::number(number.into()) as usize).cloned().unwrap_or_else(untyped)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Position(position) => write!(f, "[{position}]"),
            Step::Name(name) => write!(f, "->{name}"),
        }
    }
}
