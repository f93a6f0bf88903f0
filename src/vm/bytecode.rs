//! A compiled clause, its verifier, and what can be told from its code.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::code::{Field, Instruction, MAX_KEYS, MAX_STRSIZE, Op, TextHandle};
use super::fact::Fact;
use super::holes::Hole;
use super::host::Request;
use super::owned::{Indexing, Reach};
use super::state::{ALLOCA_BYTES, GLOBAL_BYTES, VARIABLE_BYTES};
use super::table::Header;
use crate::arch::abi::{GENERAL_REGISTERS, REGISTERS, RegisterSet};

/// How many arguments a probe can have.
pub const ARGUMENTS: u32 = 12;

type Numbering = [u8; ARGUMENTS as usize];
/// What tells a clause from all others that a linker is given.
pub(super) type Key = (u32, bool, Option<Numbering>, u64);

/// The predicate and the body of one clause.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bytecode {
    /// Unique among the clauses given to one linker.
    pub id: u32,
    pub code: Vec<Instruction>,
    /// For each instruction, the number of its statement, from 1; 0 is the predicate.
    pub statements: Vec<u32>,
    /// The bytes of its string constants.
    pub constants: Vec<u8>,
    /// The bytes of `this->` variables that it may read before it writes them. Each firing starts with these zeroed.
    pub locals: Vec<Range<u32>>,
    /// The most characters in a string.
    pub strsize: u32,
    pub scratchsize: u32,
    /// How many bytes of `self->` and `this->` variables, and of globals, had been laid out when it was compiled.
    pub variable_bytes: u32,
    pub global_bytes: u32,
    /// Whether it takes the address of a global, and so may read or change any.
    pub addresses_globals: bool,
    /// Whether it has `self->` variables.
    pub uses_self: bool,
    pub indexings: Vec<Indexing>,
    /// What runs in its place in a process that has goroutines or virtual threads, if that differs.
    pub for_tasks: Option<Box<Bytecode>>,
    /// Whether it is such a form. It has the id of the usual one.
    pub is_for_tasks: bool,
    /// In the copy for a site that passes fetched values, the number there of each of the clause's own arguments.
    pub numbering: Option<Numbering>,
    pub holes: Vec<Hole>,
    /// In a copy whose holes have been filled, a digest of its code.
    pub filling: u64,
}

/// What a tracer may need to know before it runs a clause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub reads_globals: bool,
    /// Taking or freeing a speculation counts.
    pub writes_globals: bool,
    /// Which parts of the globals. It depends on the other clauses, so [`Bytecode::facts`] leaves it empty.
    pub reach: Reach,
    /// A bit for each argument that it reads.
    pub arguments: u16,
    /// Whether it reads a string at an address.
    pub reads_strings: bool,
    /// Whether it may take a number from the target, which could be the program's own reading of the clock.
    pub reads_numbers: bool,
    /// Whether it reads `uregs[]`.
    pub registers: bool,
    /// The general registers that the fillings of its holes read.
    pub general: RegisterSet,
    pub records: bool,
    /// Whether its record has a `printa`, `clear`, `trunc`, `normalize` or `denormalize`.
    pub acts_on_aggregations: bool,
    /// Whether it unwinds the stack, for `ustack`, `jstack`, `ucaller` or `ustackdepth`.
    pub stacks: bool,
    pub mixed_stacks: bool,
    /// It names an address, as `ufunc` does.
    pub symbols: bool,
    /// Whether it asks for a [`Fact`], and whether one of those is about a descriptor.
    pub inspects: bool,
    pub descriptors: bool,
    /// Whether it has `self->` variables.
    pub uses_self: bool,
    pub exits: bool,
    /// Whether it asks for `raise`, `stop` or `copyout`. A target can forge a request, so none is served without this.
    pub destructive: bool,
}

/// Why a clause may not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytecode of clause {clause} is invalid at instruction {offset}: {reason}; this is a bug in rdtrace")]
pub struct VerifyError {
    pub clause: u32,
    pub offset: usize,
    pub reason: &'static str,
}

impl Bytecode {
    pub(super) fn key(&self) -> Key {
        (self.id, self.is_for_tasks, self.numbering, self.filling)
    }

    /// Its copy for a site that passes fetched values. `number` says where the site has each argument that it reads.
    pub fn renumbered(&self, mut number: impl FnMut(u8) -> u8) -> Bytecode {
        let read = self.facts().arguments;
        let numbering = std::array::from_fn(|own| if read >> own & 1 != 0 { number(own as u8) } else { 0 });
        let mut copy = Bytecode { numbering: Some(numbering), for_tasks: None, ..self.clone() };
        for instruction in copy.code.iter_mut().filter(|it| it.op.operands().contains(&Field::Argument)) {
            instruction.x = numbering.get(instruction.x as usize).map_or(instruction.x, |&number| number.into());
        }
        copy
    }

    /// Proves what the interpreter takes for granted: control stays within the clause and moves forward, and every
    /// argument, variable and constant that an instruction names exists.
    pub fn verify(&self) -> Result<(), VerifyError> {
        let refuse = |offset, reason| Err(VerifyError { clause: self.id, offset, reason });
        if self.code.last().is_none_or(|last| last.op != Op::End) {
            return refuse(self.code.len(), "the code runs past its end");
        }
        if self.statements.len() != self.code.len() {
            return refuse(0, "the statement numbers do not match the code");
        }
        let locals = self.locals.iter().all(|local| local.start <= local.end && local.end <= self.variable_bytes);
        let sizes = self.strsize <= MAX_STRSIZE
            && self.scratchsize as usize <= ALLOCA_BYTES
            && self.variable_bytes as usize <= VARIABLE_BYTES
            && self.global_bytes as usize <= GLOBAL_BYTES;
        if !(locals && sizes) {
            return refuse(0, "it needs more room than there is");
        }
        for (offset, instruction) in self.code.iter().enumerate() {
            for &field in instruction.op.operands() {
                if let Some(reason) = self.objection(offset, instruction, field) {
                    return refuse(offset, reason);
                }
            }
        }
        Ok(())
    }

    fn objection(&self, offset: usize, instruction: &Instruction, field: Field) -> Option<&'static str> {
        let &Instruction { op, a, b, c, x, imm } = instruction;
        let variable = |bytes: u32| {
            let size = if op.operands().contains(&Field::Capacity) { imm.saturating_add(16) & !7 } else { 0 };
            let size = size.max(8);
            x.is_multiple_of(8) && u64::from(x).saturating_add(size) <= u64::from(bytes)
        };
        let (valid, reason) = match field {
            Field::Out => (a != 0, "it writes r0"),
            Field::X => (x < 256, "there is no such register"),

            Field::Count => (u64::from(b) + u64::from(x) <= 256, "there is no such register"),
            Field::Width => (c < 64, "the shift is too wide"),
            Field::Target => (x > 0 && offset + (x as usize) < self.code.len(), "the jump leaves the clause"),
            Field::Argument => (x < ARGUMENTS, "there is no such argument"),
            Field::Number => (op != Op::Register || x < REGISTERS.into(), "the thread has no such register"),
            Field::Size => (matches!(x, 1 | 2 | 4 | 8), "no integer has this size"),
            Field::Variable => (variable(self.variable_bytes), "there is no such variable"),
            Field::Global => (variable(self.global_bytes), "there is no such global"),
            Field::Constant => {
                let text = TextHandle(imm);
                (text.is_constant() && text.offset() + text.size() <= self.constants.len(), "there is no such string")
            }
            Field::Keys => {
                let keys = Header(imm).key_words();
                let suits = match op {
                    Op::AggregateUnkeyed => keys == 0,
                    Op::AggregateByInteger => keys == 1 && x == 0,
                    Op::AggregateByText => keys == 1 && x == 1,
                    _ => keys <= MAX_KEYS && u64::from(x) >> keys == 0,
                };
                (suits && usize::from(b) + keys <= 256, "the keys do not suit the operation")
            }
            Field::Scope => (c <= 1, "there is no such scope"),
            Field::Aggregation => (Header(imm).key_words() == 1, "the keys do not suit the operation"),
            Field::A | Field::B | Field::C | Field::V | Field::Immediate | Field::Capacity => return None,
        };
        (!valid).then_some(reason)
    }

    /// Its requests that walk the thread's stack. They have no operand but constants.
    pub fn walks(&self) -> impl Iterator<Item = Request> {
        let asks = self.code.iter().filter(|instruction| instruction.op == Op::Ask);
        asks.filter_map(|ask| Request::from_words([ask.x.into(), 0, ask.imm])).filter(Request::is_walk)
    }

    pub fn facts(&self) -> Facts {
        let mut facts = Facts { uses_self: self.uses_self, ..Facts::default() };
        (facts.reads_globals, facts.writes_globals) = (self.addresses_globals, self.addresses_globals);
        for &Instruction { op, c, x, .. } in &self.code {
            let global_element = op.operands().contains(&Field::Scope) && c == 1;
            facts.reads_strings |= matches!(op, Op::ReadString | Op::ArgumentString | Op::AggregateByArgument);
            facts.reads_numbers |= matches!(op, Op::Argument | Op::Hole | Op::Register | Op::Load | Op::Strtoll);
            if op.operands().contains(&Field::Argument) && x < ARGUMENTS {
                facts.arguments |= 1 << x;
            }
            match op {
                Op::LoadGlobal | Op::LoadGlobalString | Op::Speculate => facts.reads_globals = true,
                Op::StoreGlobal | Op::StoreGlobalString => facts.writes_globals = true,
                Op::LoadElement => facts.reads_globals |= global_element,
                Op::StoreElement => facts.writes_globals |= global_element,
                Op::AddElement | Op::OpenElement if !global_element => {}
                Op::AddGlobal | Op::AddElement | Op::OpenElement | Op::Speculation | Op::EndSpeculation => {
                    (facts.reads_globals, facts.writes_globals) = (true, true);
                }
                Op::ArgumentRegister => facts.general |= 1 << (x % u32::from(GENERAL_REGISTERS)),
                Op::Register => facts.registers = true,
                Op::Emit => (facts.records, facts.acts_on_aggregations) = (true, facts.acts_on_aggregations || x != 0),
                Op::Exit => facts.exits = true,
                Op::Fact => {
                    facts.inspects = true;
                    facts.descriptors |= Fact::from_number(x.into()).is_some_and(Fact::concerns_descriptor);
                }
                _ => {}
            }
        }
        self.code.iter().filter(|instruction| instruction.op == Op::Ask).for_each(|ask| facts.note_request(ask));
        facts
    }
}

impl Facts {
    /// What is true of two clauses taken together.
    #[must_use]
    pub fn merge(self, other: Facts) -> Facts {
        Facts {
            reads_globals: self.reads_globals | other.reads_globals,
            writes_globals: self.writes_globals | other.writes_globals,
            reach: self.reach.merge(other.reach),
            arguments: self.arguments | other.arguments,
            reads_strings: self.reads_strings | other.reads_strings,
            reads_numbers: self.reads_numbers | other.reads_numbers,
            registers: self.registers | other.registers,
            general: self.general | other.general,
            records: self.records | other.records,
            acts_on_aggregations: self.acts_on_aggregations | other.acts_on_aggregations,
            stacks: self.stacks | other.stacks,
            mixed_stacks: self.mixed_stacks | other.mixed_stacks,
            symbols: self.symbols | other.symbols,
            inspects: self.inspects | other.inspects,
            descriptors: self.descriptors | other.descriptors,
            uses_self: self.uses_self | other.uses_self,
            exits: self.exits | other.exits,
            destructive: self.destructive | other.destructive,
        }
    }

    fn note_request(&mut self, ask: &Instruction) {
        match Request::from_words([ask.x.into(), 0, ask.imm]) {
            Some(Request::Stack { mixed, .. }) => (self.stacks, self.mixed_stacks) = (true, self.mixed_stacks || mixed),
            Some(Request::Caller | Request::StackDepth) => self.stacks = true,
            Some(Request::Raise(_) | Request::Stop | Request::CopyOut { .. }) => self.destructive = true,
            Some(Request::Exit(_)) => self.exits = true,
            Some(Request::Address(_) | Request::Function(_) | Request::Module(_)) => self.symbols = true,
            Some(Request::ProgenyOf(_) | Request::Global { .. }) | None => {}
        }
    }
}
