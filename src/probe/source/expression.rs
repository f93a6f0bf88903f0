//! Turns a DWARF expression into the storage of a variable, without running it.

use gimli::{Expression, Operation, Reader, UnitOffset, constants::*};

use super::types;
use crate::address::FileAddress;
use crate::arch::abi::THREAD_POINTER;
use crate::elf::Module;
use crate::elf::dwarf::{Bytes, Entry, Result};
use crate::vm::{Formula, Op, Piece, Storage};

/// The most operations in an expression, and in the formula of one piece.
const LONGEST: usize = 512;
const HEAVIEST: usize = 48;
/// The most bytes of a variable that can be in pieces.
const LARGEST: u64 = 4096;

/// What an expression may refer to. Each gives `None` for what cannot be known at the site.
pub trait Frame {
    fn module(&self) -> &Module;

    fn register(&self, number: u8) -> Option<Formula> {
        Some(Formula::Register(number))
    }

    /// A register from which the base of the frame is found.
    fn base_register(&self, number: u8) -> Option<Formula> {
        self.register(number)
    }

    /// The pieces of a value of `size` bytes that is in a register.
    fn in_register(&self, number: u8, size: u32) -> Vec<Piece> {
        vec![Piece { offset: 0, size: size.min(8) as u8, value: Formula::Register(number) }]
    }

    /// The storage of `size` bytes at `address`.
    fn in_memory(&self, address: Formula, _size: u32) -> Storage {
        Storage::Memory(address)
    }

    fn frame_base(&self) -> Option<Formula>;

    /// The stack pointer before the call.
    fn frame_address(&self) -> Option<Formula>;

    /// What a register had when the function was entered.
    fn on_entry(&self, _number: u8) -> Option<Formula> {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// With its size and its sign. The formula has it extended.
    Integer(u8, bool),
    Float,
}

const GENERIC: Kind = Kind::Integer(8, false);

/// What the operations since the last piece have said of the next.
enum Outcome {
    /// It is at the address on the stack, or is lost if there is none.
    Stack,
    Value,
    Register(u8),
    Bytes(Vec<u8>),
    Lost,
}

struct Evaluation<'a> {
    /// An entry of the expression's unit.
    owner: &'a Entry,
    frame: &'a dyn Frame,
    stack: Vec<(Formula, Kind)>,
}

pub fn constant(bytes: &[u8]) -> Vec<Piece> {
    let word = |(chunk, offset): (&[u8], u32)| {
        let value = Formula::Constant(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
        Piece { offset, size: chunk.len() as u8, value }
    };
    bytes.chunks(8).zip((0..LARGEST as u32).step_by(8)).map(word).collect()
}

fn register(register: gimli::Register) -> Option<u8> {
    u8::try_from(register.0).ok().filter(|&number| number < THREAD_POINTER)
}

/// Where `expression`, which `owner` has, puts a variable of `size` bytes.
pub fn evaluate(expression: Expression<Bytes>, owner: &Entry, frame: &dyn Frame, size: u32) -> Result<Storage> {
    let mut evaluation = Evaluation { owner, frame, stack: Vec::new() };
    let (mut outcome, mut pieces, mut bits) = (Outcome::Stack, Vec::new(), 0u64);
    let mut operations = expression.operations(owner.unit.parsed().encoding());
    for _ in 0..LONGEST {
        // What follows an operation that gimli does not know cannot be read either.
        let Some(operation) = operations.next().transpose() else {
            return Ok(if bits == 0 { evaluation.finish(outcome, size) } else { Storage::Pieces(pieces) });
        };
        outcome = match (operation, outcome) {
            (Err(_), _) => break,
            (Ok(Operation::Piece { size_in_bits, bit_offset }), outcome) => {
                let (start, end) = (bits, bits.saturating_add(size_in_bits));
                if start % 8 == 0 && end % 8 == 0 && bit_offset.unwrap_or(0) == 0 && end / 8 <= LARGEST {
                    let size = (size_in_bits / 8) as u32;
                    let new = match evaluation.finish(outcome, size) {
                        Storage::Memory(address) => Piece::in_memory(0, size, &address).collect(),
                        Storage::Pieces(pieces) => pieces,
                    };
                    pieces.extend(new.into_iter().map(|it| Piece { offset: it.offset + (start / 8) as u32, ..it }));
                }
                (bits, evaluation.stack) = (end, Vec::new());
                Outcome::Stack
            }
            (Ok(operation), Outcome::Stack) => evaluation.step(operation)?.unwrap_or(Outcome::Lost),
            _ => Outcome::Lost,
        };
    }
    Ok(Storage::Pieces(pieces))
}

impl Evaluation<'_> {
    fn finish(&mut self, outcome: Outcome, size: u32) -> Storage {
        match (outcome, self.stack.pop()) {
            (Outcome::Stack, Some((address, _))) => self.frame.in_memory(address, size),
            (Outcome::Value, Some((value, _))) => Storage::whole(value, size),
            (Outcome::Register(number), _) => Storage::Pieces(self.frame.in_register(number, size)),
            (Outcome::Bytes(bytes), _) => Storage::Pieces(constant(&bytes[..bytes.len().min(size as usize)])),
            _ => Storage::Pieces(Vec::new()),
        }
    }

    fn kind(&self, base_type: UnitOffset) -> Result<Option<Kind>> {
        if base_type.0 == 0 {
            return Ok(Some(GENERIC));
        }
        let ty = self.owner.beside(base_type)?;
        let size = ty.number(DW_AT_byte_size).filter(|size| (1..=8).contains(size));
        Ok(size.map(|size| match types::encoding(&ty) {
            Some(DW_ATE_float) => Kind::Float,
            encoding => Kind::Integer(size as u8, matches!(encoding, Some(DW_ATE_signed | DW_ATE_signed_char))),
        }))
    }

    fn push(&mut self, value: Formula, kind: Kind) -> Option<Outcome> {
        let value = if let Kind::Integer(size, signed) = kind { value.extended(size, signed) } else { value };
        (value.weight() <= HEAVIEST).then(|| self.stack.push((value, kind))).map(|()| Outcome::Stack)
    }

    fn integer(&mut self) -> Option<(Formula, Kind)> {
        self.stack.pop().filter(|(_, kind)| *kind != Kind::Float)
    }

    fn unary(&mut self, apply: impl FnOnce(Formula) -> Formula) -> Option<Outcome> {
        let (value, kind) = self.integer()?;
        self.push(apply(value), kind)
    }

    fn binary(&mut self, op: Op) -> Option<Outcome> {
        let ((right, _), (left, kind)) = (self.integer()?, self.integer()?);
        // The other operations give the same low bytes whatever the sign is.
        let is_by_sign =
            !matches!(op, Op::Add | Op::Subtract | Op::Multiply | Op::And | Op::Or | Op::Xor | Op::ShiftLeft);
        if is_by_sign && kind != GENERIC {
            return None;
        }
        self.push(left.binary(op, right), kind)
    }

    /// `None` if the value cannot be had.
    fn step(&mut self, operation: Operation<Bytes>) -> Result<Option<Outcome>> {
        let unit = self.owner.unit.parsed();
        let loaded = |address| Formula::Constant(self.frame.module().address(FileAddress(address)).0);
        let (value, kind) = match operation {
            Operation::Address { address } => (Some(address).filter(|&it| it != 0).map(loaded), Some(GENERIC)),
            Operation::AddressIndex { index } => {
                (Some(unit.address(index)?).filter(|&it| it != 0).map(loaded), Some(GENERIC))
            }
            Operation::RegisterOffset { register: number, offset, base_type } => {
                let value = register(number).and_then(|number| self.frame.register(number));
                (value.map(|value| value.plus(offset as u64)), self.kind(base_type)?)
            }
            Operation::Deref { base_type, size: size @ (1 | 2 | 4 | 8), space: false } => {
                let load = |(address, _)| self.frame.in_memory(address, size.into()).read(0, size);
                (self.stack.pop().and_then(load).map(|value| value.extended(size, false)), self.kind(base_type)?)
            }
            Operation::Convert { base_type } => {
                (self.integer().map(|(value, _)| value), self.kind(base_type)?.filter(|kind| *kind != Kind::Float))
            }
            Operation::Reinterpret { base_type } => (self.stack.pop().map(|(value, _)| value), self.kind(base_type)?),
            Operation::TypedLiteral { base_type, value } => {
                (constant(&value.to_slice()?).into_iter().next().map(|piece| piece.value), self.kind(base_type)?)
            }
            Operation::EntryValue { expression } => {
                let mut inner = Expression(expression).operations(unit.encoding());
                let (number, kind) = match (inner.next()?, inner.next()?) {
                    (Some(Operation::Register { register: number }), None) => (register(number), Some(GENERIC)),
                    (Some(Operation::RegisterOffset { register: number, offset: 0, base_type }), None) => {
                        (register(number), self.kind(base_type)?)
                    }
                    _ => (None, None),
                };
                (number.and_then(|number| self.frame.on_entry(number)), kind)
            }
            Operation::ImplicitValue { data } => return Ok(Some(Outcome::Bytes(data.to_slice()?.into()))),
            operation => return Ok(self.plain_step(operation)),
        };
        Ok(value.zip(kind).and_then(|(value, kind)| self.push(value, kind)))
    }

    /// The operations that need nothing more from the file.
    fn plain_step(&mut self, operation: Operation<Bytes>) -> Option<Outcome> {
        let depth = self.stack.len();
        match operation {
            Operation::Register { register: number } => return register(number).map(Outcome::Register),
            Operation::StackValue => return Some(Outcome::Value),
            Operation::UnsignedConstant { value } => return self.push(Formula::Constant(value), GENERIC),
            Operation::SignedConstant { value } => return self.push(Formula::Constant(value as u64), GENERIC),
            Operation::FrameOffset { offset } => {
                return self.push(self.frame.frame_base()?.plus(offset as u64), GENERIC);
            }
            Operation::CallFrameCFA => return self.push(self.frame.frame_address()?, GENERIC),
            Operation::PlusConstant { value } => return self.unary(|it| it.plus(value)),
            Operation::Neg => return self.unary(|it| Formula::Constant(0).binary(Op::Subtract, it)),
            Operation::Not => return self.unary(|it| it.with(Op::Xor, u64::MAX)),
            Operation::Nop => {}
            Operation::Drop => _ = self.stack.pop()?,
            Operation::Pick { index } => {
                self.stack.push(self.stack[depth.checked_sub(1 + usize::from(index))?].clone())
            }
            Operation::Swap => self.stack[depth.checked_sub(2)?..].reverse(),
            Operation::Rot => self.stack[depth.checked_sub(3)?..].rotate_right(1),
            operation => {
                return self.binary(match operation {
                    Operation::Plus => Op::Add,
                    Operation::Minus => Op::Subtract,
                    Operation::Mul => Op::Multiply,
                    Operation::Div => Op::DivideSigned,
                    Operation::Mod => Op::Remainder,
                    Operation::And => Op::And,
                    Operation::Or => Op::Or,
                    Operation::Xor => Op::Xor,
                    Operation::Shl => Op::ShiftLeft,
                    Operation::Shr => Op::ShiftRight,
                    Operation::Shra => Op::ShiftRightSigned,
                    _ => return None,
                });
            }
        }
        Some(Outcome::Stack)
    }
}
