//! Values whose place differs from site to site, such as a variable of the traced program.
//!
//! The compiler leaves an [`Op::Hole`] for each. Before a clause is linked for a site, each hole is filled with the
//! instructions of a [`Formula`], so a firing does no more than if the script had spelt them out. A hole that is left open
//! is a fault when it is reached.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::bytecode::Bytecode;
use super::code::{Field, Instruction, NARROW, Op};
use super::formula::Formula;
use crate::arch::abi::GENERAL_REGISTERS;

/// The registers in which formulas are worked out. A clause that needs them itself keeps its holes.
const SPARE: std::ops::Range<u8> = 224..252;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hole {
    Variable {
        selector: Selector,
        /// A digest of the type that the clause was checked with.
        digest: u64,
        part: Part,
    },
    /// The address of a global.
    Global(Global),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Selector {
    /// `args[N]`
    Position(u32),
    /// `args->name`
    Name(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// An integer within it.
    Word { offset: u32, size: u8 },
    /// An address at which it can be read. That may be a copy's.
    Bytes,
    /// The address at which the program has it.
    Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Global {
    /// The identity of its file.
    pub file: u64,
    /// Its address in the file, or its distance from the thread pointer.
    pub place: u64,
    pub is_thread_local: bool,
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Selector::Position(position) => write!(f, "args[{position}]"),
            Selector::Name(name) => write!(f, "args->{name}"),
        }
    }
}

fn instruction(op: Op, a: u8, b: u8, (c, imm): (u8, u64), x: u32) -> Instruction {
    Instruction { op, a, b, c, x, imm }
}

/// Appends the code of `formula`, which may use the registers from `free` on. Gives a register and a constant whose sum
/// is its value.
fn emit(code: &mut Vec<Instruction>, formula: &Formula, free: u8) -> Option<(u8, u64)> {
    let next = Some(free + 1).filter(|next| SPARE.contains(next))?;
    let settled = |code: &mut Vec<Instruction>, formula, free| {
        let value = emit(code, formula, free)?;
        code.extend((value != (free, 0)).then(|| instruction(Op::Move, free, 0, value, 0)));
        Some(free)
    };
    let last = match formula {
        Formula::Constant(value) => return Some((0, *value)),
        Formula::Binary(Op::Add, left, right) if let Formula::Constant(addend) = **right => {
            return emit(code, left, free).map(|(register, constant)| (register, constant.wrapping_add(addend)));
        }
        Formula::Register(number @ ..GENERAL_REGISTERS) => {
            instruction(Op::ArgumentRegister, free, 0, (0, u64::MAX), (*number).into())
        }
        Formula::Register(number) => instruction(Op::Register, free, 0, (0, 0), (*number).into()),
        Formula::Load(address, size) => instruction(Op::Load, free, 0, emit(code, address, free)?, (*size).into()),
        Formula::Binary(op, left, right) => {
            instruction(*op, free, settled(code, left, free)?, emit(code, right, next)?, 0)
        }
        Formula::Gathered(size, pieces) => {
            code.push(instruction(Op::Alloca, free, 0, (0, (*size).into()), 0));
            for piece in pieces {
                let value = settled(code, &piece.value, next)?;
                code.push(instruction(Op::Store, 0, value, (free, piece.offset.into()), piece.size.into()));
            }
            return Some((free, 0));
        }
        Formula::Asked([kind, first, second]) => {
            code.push(instruction(Op::Move, free, 0, (0, *first), 0));
            instruction(Op::Ask, free, free, (0, *second), *kind as u32)
        }
    };
    code.push(last);
    Some((free, 0))
}

/// The code that leaves `formula` where `hole` leaves its value, and at its width.
fn filling(hole: Instruction, formula: &Formula) -> Option<Vec<Instruction>> {
    let mut code = Vec::new();
    let value = emit(&mut code, formula, SPARE.start)?;
    let is_unsigned = hole.imm != u64::MAX;
    match code.last_mut().filter(|last| value == (last.a, 0)) {
        Some(last) if last.op == Op::ArgumentRegister => {
            *last = Instruction { op: last.op, x: last.x + if hole.c == 0 { 0 } else { NARROW }, ..hole };
        }
        Some(last) if hole.c == 0 || is_unsigned && last.op == Op::Load && 8 * last.x + u32::from(hole.c) <= 64 => {
            last.a = hole.a;
        }
        _ => {
            code.push(instruction(Op::Move, hole.a, 0, value, 0));
            code.extend((hole.c != 0).then_some(Instruction { op: Op::Extend, b: hole.a, x: 0, ..hole }));
        }
    }
    Some(code)
}

/// What takes the place of an instruction that reads `argN`, given the `formula` of that.
fn with_argument(reader: Instruction, formula: Option<Formula>) -> Vec<Instruction> {
    let spare = SPARE.start;
    let hole = instruction(Op::Hole, if reader.op == Op::Argument { reader.a } else { spare }, 0, (0, u64::MAX), 0);
    let mut code = formula.and_then(|formula| filling(hole, &formula)).unwrap_or(vec![hole]);
    match reader.op {
        Op::Argument => {}
        Op::ArgumentString => code.push(Instruction { op: Op::ReadString, b: spare, x: 0, ..reader }),
        _ => code.extend([
            instruction(Op::ReadString, spare, spare, (0, i64::MAX as u64), 0),
            Instruction { op: Op::AggregateByText, b: spare, x: 1, ..reader },
        ]),
    }
    code
}

impl Bytecode {
    /// Its copy for one site. `fill` gives what it can for each hole. `argument`, if there is one, does the same for each
    /// `argN`, which is otherwise left to the site's operands.
    pub fn filled(
        &self,
        fill: impl Fn(&Hole) -> Option<Formula>,
        argument: Option<&dyn Fn(u8) -> Option<Formula>>,
    ) -> Bytecode {
        let has_room = self.code.iter().all(|instruction| !SPARE.contains(&instruction.a));
        let replacement = |&at: &Instruction| match argument {
            _ if at.op == Op::Hole => {
                let formula = self.holes.get(at.x as usize).filter(|_| has_room).and_then(&fill);
                formula.and_then(|formula| filling(at, &formula)).unwrap_or(vec![at])
            }
            Some(argument) if at.op.operands().contains(&Field::Argument) => {
                with_argument(at, argument(at.x as u8).filter(|_| has_room))
            }
            _ => vec![at],
        };
        let mut runs = Vec::from_iter(self.code.iter().map(replacement));
        let starts = runs.iter().scan(0, |end, run| Some(std::mem::replace(end, *end + run.len() as u32)));
        let starts = Vec::from_iter(starts);
        for (index, jump) in self.code.iter().enumerate().filter(|(_, at)| at.op.operands().contains(&Field::Target)) {
            runs[index][0].x = starts.get(index + jump.x as usize).map_or(0, |target| target - starts[index]);
        }
        let statements = runs.iter().zip(&self.statements).flat_map(|(run, &number)| run.iter().map(move |_| number));
        let (statements, code, mut hasher) = (statements.collect(), runs.concat(), DefaultHasher::new());
        code.iter().for_each(|at| (at.op as u8, at.a, at.b, at.c, at.x, at.imm).hash(&mut hasher));
        Bytecode { code, statements, filling: hasher.finish(), for_tasks: None, ..self.clone() }
    }
}
