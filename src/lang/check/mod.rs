//! The checker: from syntax to the checked tree, in one pass that types, folds and lowers.
//!
//! A statement or declaration stops at its first error, and checking goes on with the next.

mod access;
mod action;
mod aggregate;
mod arguments;
mod assign;
mod attributes;
mod call;
mod clause;
mod declare;
mod description;
mod enumeration;
mod expand;
mod expression;
mod facts;
mod fetched;
mod fold;
mod import;
mod operator;
mod printf;
mod program_contents;
mod program_types;
mod program_values;
mod provider;
mod record;
mod specify;
mod value;
mod widening;

use std::collections::HashSet;

use self::clause::Ordering;
use self::fetched::Fetches;
use self::value::Value;
use self::widening::Widths;
use super::ast::Name;
use super::context::{Context, Settings};
use super::diagnostic::{Diagnostic, Tag};
use super::environment::Environment;
use super::parse::Grammar;
use super::source::{Source, Span};
use super::tree::{AggregationId, Description};
use super::types::Types;

type Checked<T> = Result<T, Diagnostic>;

/// The tag of an error that only follows from one already reported.
const CONSEQUENCE: Tag = "";

pub struct Checker<'a> {
    pub env: &'a mut Environment,
    pub errors: Vec<Diagnostic>,
    /// The `#pragma pack` in force.
    pub pack: Option<u32>,
    source: &'a Source,
    grammar: &'a Grammar,
    context: &'a mut dyn Context,
    settings: Settings,
    /// The first aggregation that this input defines.
    first_aggregation: AggregationId,
    /// The names, as written, whose defining statement failed. Later uses of them are not reported.
    lost: HashSet<String>,
    /// The probe descriptions of the clause that is being checked. The list is empty in a declaration.
    descriptions: Vec<Description>,
    ordering: Ordering,
    /// One bit for each `argN` that this clause prints as a floating-point number.
    floats: u16,
    fetches: Fetches,
    widths: Widths,
    /// The number of temporaries that this statement has taken, and the most that any statement of this clause took.
    temporaries: (u32, u32),
    /// The parameters of the inline or translator being expanded.
    bindings: Vec<(Name, Value)>,
    /// How deep the expression being checked is, counting through expansions.
    depth: u32,
    /// How many structures are being defined.
    open_records: u32,
    expanding: bool,
    /// Set while an expression is checked that will be tried again if a name is unknown. No suggestion is searched for
    /// then.
    tentative: bool,
    /// Nodes that expansions have added.
    expanded: u32,
}

impl<'a> Checker<'a> {
    pub fn new(
        env: &'a mut Environment,
        source: &'a Source,
        grammar: &'a Grammar,
        context: &'a mut dyn Context,
    ) -> Checker<'a> {
        Checker {
            first_aggregation: env.aggregations.len() as AggregationId,
            settings: context.settings(),
            env,
            errors: Vec::new(),
            pack: None,
            source,
            grammar,
            context,
            lost: HashSet::new(),
            descriptions: Vec::new(),
            ordering: Ordering::default(),
            floats: 0,
            fetches: Fetches::default(),
            widths: Widths::default(),
            temporaries: (0, 0),
            bindings: Vec::new(),
            depth: 0,
            open_records: 0,
            expanding: false,
            tentative: false,
            expanded: 0,
        }
    }

    /// Does `work`, and reports its error.
    pub fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Checked<()>) {
        let result = work(self);
        self.report(result);
    }

    fn report<T>(&mut self, result: Checked<T>) -> Option<T> {
        result.map_err(|error| self.errors.extend((error.tag != CONSEQUENCE).then_some(error))).ok()
    }

    fn types(&self) -> &Types {
        &self.env.types
    }

    fn type_name(&self, value: &Value) -> String {
        self.types().name(value.ty)
    }

    /// Runs a step of a recursion whose depth the script decides.
    fn deeper<T>(&mut self, step: impl FnOnce(&mut Self) -> T) -> T {
        self.depth += 1;
        let result = stacker::maybe_grow(128 << 10, 1 << 20, || step(self));
        self.depth -= 1;
        result
    }
}

fn fail<T>(tag: Tag, span: Span, message: impl Into<String>) -> Checked<T> {
    Err(Diagnostic::new(tag, span, message))
}

fn refuse<T>(tag: Tag, span: Span, message: impl Into<String>, remedy: impl Into<String>) -> Checked<T> {
    Err(Diagnostic::new(tag, span, message).remedy(remedy))
}

/// `1 key`, `2 keys`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
