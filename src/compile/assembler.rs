//! Instructions, labels and registers.
//!
//! Registers are taken and given back like a stack: an expression notes the top, evaluates its operands above it, and
//! leaves its result at that mark.

use crate::lang::tree::Int;
use crate::vm::{self, Instruction, Op, TextHandle};

use super::{Result, TooLarge};

/// Registers that hold a call of `exit` until the clause ends.
const EXIT_STATUS: u8 = 255;
const EXIT_WANTED: u8 = 254;
/// The register that holds the id of the task, in the form of a clause for tasks.
pub const TASK: u8 = 253;
const FIRST_RESERVED: u8 = 253;

/// A register plus a constant, which is what most instructions take last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub register: u8,
    pub constant: u64,
}

impl Operand {
    pub const ZERO: Operand = Operand::constant(0);

    pub const fn constant(constant: u64) -> Operand {
        Operand { register: 0, constant }
    }

    pub const fn register(register: u8) -> Operand {
        Operand { register, constant: 0 }
    }

    pub fn as_constant(self) -> Option<u64> {
        (self.register == 0).then_some(self.constant)
    }

    pub fn plus(self, addend: u64) -> Operand {
        Operand { constant: self.constant.wrapping_add(addend), ..self }
    }

    /// The fields that make a load or an `Extend` give an `int`.
    pub fn width(int: Int) -> Operand {
        let shift = 64 - 8 * int.bytes;
        Operand { register: shift, constant: if int.signed { u64::MAX } else { u64::MAX >> shift } }
    }
}

/// The jumps that wait for a place further on.
#[derive(Default)]
#[must_use]
pub struct Label(Vec<usize>);

#[derive(Default)]
pub struct Assembler {
    clause: vm::Bytecode,
    /// The highest register in use.
    pub top: u8,
    /// The statement being compiled.
    pub statement: u32,
    exits: bool,
}

impl Assembler {
    pub fn emit(&mut self, op: Op, a: u8, b: u8, last: Operand, x: u32) {
        self.clause.code.push(Instruction { op, a, b, c: last.register, x, imm: last.constant });
        self.clause.statements.push(self.statement);
    }

    /// Frees the registers above `mark`, and takes the first of them.
    pub fn take(&mut self, mark: u8) -> Result<u8> {
        self.top = mark + 1;
        if self.top >= FIRST_RESERVED {
            let cause = format!("an expression in this clause holds more than {} values at once", FIRST_RESERVED - 1);
            return Err(TooLarge { cause, remedy: "keep part of it in a `this->` variable" });
        }
        Ok(self.top)
    }

    /// Emits an instruction whose result replaces everything above `mark`.
    pub fn result(&mut self, mark: u8, op: Op, b: u8, last: Operand, x: u32) -> Result<Operand> {
        let a = self.take(mark)?;
        self.emit(op, a, b, last, x);
        Ok(Operand::register(a))
    }

    /// A register that holds `operand`.
    pub fn register(&mut self, operand: Operand) -> Result<u8> {
        if operand.constant == 0 { Ok(operand.register) } else { self.settle(self.top, operand) }
    }

    /// Puts `operand` in the first register above `mark`.
    pub fn settle(&mut self, mark: u8, operand: Operand) -> Result<u8> {
        let register = self.take(mark)?;
        if operand != Operand::register(register) {
            self.emit(Op::Move, register, 0, operand, 0);
        }
        Ok(register)
    }

    /// Cuts `operand` to the width of `int`.
    pub fn wrap(&mut self, mark: u8, operand: Operand, int: Int) -> Result<Operand> {
        match operand.as_constant() {
            _ if int.bytes == 8 => Ok(operand),
            Some(constant) => Ok(Operand::constant(int.wrap(constant))),
            None => {
                let register = self.register(operand)?;
                self.result(mark, Op::Extend, register, Operand::width(int), 0)
            }
        }
    }

    pub fn string(&mut self, mark: u8, bytes: &[u8]) -> Result<Operand> {
        let text = TextHandle::constant(self.clause.constants.len(), bytes.len());
        self.clause.constants.extend_from_slice(bytes);
        self.result(mark, Op::String, 0, Operand::constant(text.0), 0)
    }

    /// Leaves a hole, whose value is cut to the width of `int`.
    pub fn hole(&mut self, mark: u8, hole: vm::Hole, int: Int) -> Result<Operand> {
        let holes = &mut self.clause.holes;
        let index = holes.iter().position(|known| *known == hole).unwrap_or(holes.len());
        holes.extend((index == holes.len()).then_some(hole));
        self.result(mark, Op::Hole, 0, Operand::width(int), index as u32)
    }

    pub fn note_indexing(&mut self, indexing: vm::Indexing) {
        self.clause.indexings.push(indexing);
    }

    pub fn jump(&mut self, op: Op, left: u8, right: Operand, to: &mut Label) {
        to.0.push(self.clause.code.len());
        self.emit(op, 0, left, right, 0);
    }

    /// Lands the jumps to `label` on the next instruction.
    pub fn place(&mut self, label: Label) {
        let code = &mut self.clause.code;
        label.0.into_iter().for_each(|jump| code[jump].x = (code.len() - jump) as u32);
    }

    /// Has the clause end tracing, once its record is safe in the ring.
    pub fn exit(&mut self, status: Operand) {
        self.emit(Op::Move, EXIT_STATUS, 0, status, 0);
        self.emit(Op::Move, EXIT_WANTED, 0, Operand::constant(1), 0);
        self.exits = true;
    }

    /// Ends the clause. A false predicate jumps to `end`.
    pub fn finish(&mut self, mut end: Label) -> vm::Bytecode {
        if self.exits {
            self.jump(Op::JumpEqual, EXIT_WANTED, Operand::ZERO, &mut end);
            self.emit(Op::Exit, 0, EXIT_STATUS, Operand::ZERO, 0);
        }
        self.place(end);
        self.emit(Op::End, 0, 0, Operand::ZERO, 0);
        if self.exits {
            self.clause.code.insert(0, Instruction { op: Op::Move, a: EXIT_WANTED, b: 0, c: 0, x: 0, imm: 0 });
            self.clause.statements.insert(0, 0);
        }
        std::mem::take(&mut self.clause)
    }
}
