//! How much memory clauses need, as far as their code shows it.

use super::bytecode::Bytecode;
use super::code::Op;
use super::state::SPECULATIONS;

/// What a state is given before it fires some clauses. All else grows when a firing asks for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub(super) variable_bytes: usize,
    pub(super) global_bytes: usize,
    pub(super) speculations: usize,
    /// Enough temporaries for one string of `strsize` and a few short ones, if the clauses make any.
    pub(super) string_bytes: usize,
    pub(super) aggregates: bool,
    pub(super) records: bool,
    /// Whether the clauses take stacks or name addresses.
    pub walks: bool,
}

impl Sizes {
    /// Grows to what `clause` needs as well.
    pub fn add(&mut self, clause: &Bytecode) {
        self.variable_bytes = self.variable_bytes.max(clause.variable_bytes as usize);
        self.global_bytes = self.global_bytes.max(clause.global_bytes as usize);
        let facts = clause.facts();
        (self.records, self.walks) = (self.records || facts.records, self.walks || facts.stacks || facts.symbols);
        for instruction in &clause.code {
            let op = instruction.op;
            if op == Op::Speculation {
                self.speculations = self.speculations.max(SPECULATIONS.min(instruction.imm as usize));
            }
            if matches!(
                op,
                Op::ReadString | Op::ArgumentString | Op::AggregateByArgument | Op::Name | Op::Fact | Op::Strjoin
            ) {
                self.string_bytes = self.string_bytes.max(clause.strsize as usize + 512);
            }
            self.aggregates |= matches!(
                op,
                Op::Aggregate
                    | Op::AggregateUnkeyed
                    | Op::AggregateByInteger
                    | Op::AggregateByText
                    | Op::AggregateByArgument
            );
        }
    }
}
