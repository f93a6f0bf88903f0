//! Code generation: a checked clause in, its bytecode and the layout of its records out.
//!
//! Clauses are compiled one at a time, and a variable never moves once it has been laid out, so a clause can join
//! others that are already running.

#![forbid(unsafe_code)]

mod assembler;
mod calls;
mod expressions;
mod places;
mod statements;
mod storage;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;

use crate::events::RecordLayout;
use crate::lang::Diagnostic;
use crate::lang::tree::{self, Aggregation};
use crate::vm;

use assembler::{Assembler, Operand};
use storage::Storage;

/// The options that bear on code generation.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The bytes that one clause may take with `alloca`.
    pub scratchsize: u32,
    /// How many speculations there are.
    pub nspec: u32,
    /// Whether a histogram also gathers the sum of its values.
    pub histogram_sums: bool,
    /// Whether `jstack` leaves out the runtimes' own frames.
    pub hideruntime: bool,
    /// Whether the frames of stacks have their files and lines.
    pub stacklines: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            scratchsize: vm::ALLOCA_BYTES as u32,
            nspec: 1,
            histogram_sums: false,
            hideruntime: false,
            stacklines: false,
        }
    }
}

/// What the tracer runs, and what the front needs to read its records.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub code: vm::Bytecode,
    pub layout: RecordLayout,
}

/// Where the variables of the clauses compiled so far lie. Clone it, with the environment, to undo an input.
#[derive(Clone, Debug, Default)]
pub struct Compiler {
    storage: Storage,
}

/// A limit that a clause has gone past.
struct TooLarge {
    cause: String,
    remedy: &'static str,
}

type Result<T = ()> = std::result::Result<T, TooLarge>;

/// The state of one clause's compilation.
struct Generator<'a> {
    id: u32,
    /// The most characters in a string.
    strsize: u32,
    options: &'a Options,
    aggregations: &'a [Aggregation],
    storage: &'a mut Storage,
    code: Assembler,
    layout: RecordLayout,
    /// The values of the `Let` slots.
    temporaries: Vec<Operand>,
    /// How many branches surround the code being generated.
    branches: u32,
    /// The `this->` variables that have surely been set by now, and the bytes of those read before that.
    assigned: BTreeSet<u32>,
    locals: Vec<Range<u32>>,
    addresses_globals: bool,
    uses_alloca: bool,
    /// Whether `self->` variables are those of a task, and whether the clause has any.
    for_task: bool,
    uses_self: bool,
}

impl Compiler {
    /// `aggregations` are those of the environment that checked the clause.
    pub fn clause(
        &mut self,
        id: u32,
        clause: &tree::CheckedClause,
        aggregations: &[Aggregation],
        options: &Options,
    ) -> std::result::Result<Compiled, Diagnostic> {
        let mut generate = |for_task| self.generate((id, clause), aggregations, options, for_task);
        let (mut compiled, uses_self) = generate(false)?;
        if uses_self || compiled.code.facts().records {
            let for_task = uses_self.then(|| generate(true)).transpose()?.map(|(compiled, _)| compiled.code);
            compiled.code.for_tasks = Some(Box::new(tasks::join(&compiled.code, for_task)));
        }
        Ok(compiled)
    }

    /// Also says whether the clause has `self->` variables.
    fn generate(
        &mut self,
        (id, clause): (u32, &tree::CheckedClause),
        aggregations: &[Aggregation],
        options: &Options,
        for_task: bool,
    ) -> std::result::Result<(Compiled, bool), Diagnostic> {
        let strsize = clause.strsize.saturating_sub(1);
        let mut generator = Generator {
            id,
            strsize,
            options,
            aggregations,
            storage: &mut self.storage,
            code: Assembler::default(),
            layout: RecordLayout::default(),
            temporaries: vec![Operand::ZERO; clause.temporaries as usize],
            branches: 0,
            assigned: BTreeSet::new(),
            locals: Vec::new(),
            addresses_globals: false,
            uses_alloca: false,
            for_task,
            uses_self: false,
        };
        let refuse =
            |error: TooLarge| Diagnostic::new("D_UNKNOWN", clause.span, error.cause).help(error.remedy.to_owned());
        let code = generator.clause(clause).map_err(refuse)?;
        let Generator { layout, locals, addresses_globals, uses_self, .. } = generator;
        let code = vm::Bytecode {
            id,
            locals,
            addresses_globals,
            uses_self,
            strsize,
            scratchsize: options.scratchsize.min(vm::ALLOCA_BYTES as u32),
            variable_bytes: self.storage.variable_bytes,
            global_bytes: self.storage.global_bytes,
            ..code
        };
        Ok((Compiled { code, layout }, uses_self))
    }
}
