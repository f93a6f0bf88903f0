//! Expressions: as values, as conditions, and for their effects alone.

use crate::lang::tree::{BinaryOp, CompareOp, Expr, ExprKind, Int, LogicalOp, Place, Repr, UnaryOp};
use crate::vm::{Hole, Op, TextHandle};

use super::assembler::{Label, Operand};
use super::{Generator, Result};

/// Goes one level down a tree, which may be thousands deep.
pub(super) fn deeper<T>(generate: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 4 << 20, generate)
}

/// How an expression's 64 bits are to be read, whatever they stand for.
pub(super) fn int_of(repr: Repr) -> Int {
    if let Repr::Int(int) = repr { int } else { Int::U64 }
}

/// Whether every value of `from`, as a register holds it, is already in the form of `to`.
fn fits(from: Int, to: Int) -> bool {
    from == to || from.bytes < to.bytes && (to.signed || !from.signed)
}

/// Whether an address is worked out from that of an array's element, which any store to an array may move.
fn is_within_element(address: &Expr) -> bool {
    match &address.kind {
        ExprKind::Address(Place::Element(..)) => true,
        ExprKind::Convert(inner) | ExprKind::Binary(BinaryOp::Add, inner, _) => is_within_element(inner),
        ExprKind::Load(Place::Memory(inner)) => matches!(address.repr, Repr::Bytes(_)) && is_within_element(inner),
        _ => false,
    }
}

/// The jump that is taken when `op` gives `sense`.
fn jump_for(op: CompareOp, sense: bool, signed: bool) -> Op {
    let (when_true, when_false) = match (op, signed) {
        (CompareOp::Equal, _) => (Op::JumpEqual, Op::JumpNotEqual),
        (CompareOp::NotEqual, _) => (Op::JumpNotEqual, Op::JumpEqual),
        (CompareOp::Less, true) => (Op::JumpLess, Op::JumpGreaterOrEqual),
        (CompareOp::LessOrEqual, true) => (Op::JumpLessOrEqual, Op::JumpGreater),
        (CompareOp::Greater, true) => (Op::JumpGreater, Op::JumpLessOrEqual),
        (CompareOp::GreaterOrEqual, true) => (Op::JumpGreaterOrEqual, Op::JumpLess),
        (CompareOp::Less, false) => (Op::JumpBelow, Op::JumpAboveOrEqual),
        (CompareOp::LessOrEqual, false) => (Op::JumpBelowOrEqual, Op::JumpAbove),
        (CompareOp::Greater, false) => (Op::JumpAbove, Op::JumpBelowOrEqual),
        (CompareOp::GreaterOrEqual, false) => (Op::JumpAboveOrEqual, Op::JumpBelow),
    };
    if sense { when_true } else { when_false }
}

impl Generator<'_> {
    /// Evaluates `expr`, and leaves the registers of its result taken.
    pub(super) fn value(&mut self, expr: &Expr) -> Result<Operand> {
        deeper(|| self.evaluate(expr))
    }

    fn evaluate(&mut self, expr: &Expr) -> Result<Operand> {
        let (mark, int) = (self.code.top, int_of(expr.repr));
        match &expr.kind {
            ExprKind::Constant(constant) => Ok(Operand::constant(*constant)),
            ExprKind::String(bytes) => self.code.string(mark, bytes),
            ExprKind::Argument(number) => {
                let argument = self.code.result(mark, Op::Argument, 0, Operand::ZERO, (*number).into())?;
                self.code.wrap(mark, argument, int)
            }
            ExprKind::Hole(hole) => self.code.hole(mark, Hole::clone(hole), Int::U64),
            ExprKind::Register(number) => self.code.result(mark, Op::Register, 0, Operand::ZERO, (*number).into()),
            ExprKind::Builtin(builtin) => self.builtin(*builtin),
            ExprKind::Load(place) => self.load(place, expr.repr, true),
            ExprKind::Address(place) => self.address(place),
            ExprKind::Store { place, value } => self.store(place, value, expr.repr, true),
            ExprKind::Update { .. } => self.update(expr, true),
            ExprKind::Unary(UnaryOp::Negate, operand) => {
                let operand = self.value(operand)?;
                self.binary(mark, BinaryOp::Subtract, Operand::ZERO, operand, int)
            }
            ExprKind::Unary(UnaryOp::Complement, operand) => {
                let operand = self.value(operand)?;
                self.binary(mark, BinaryOp::Xor, operand, Operand::constant(int.wrap(u64::MAX)), int)
            }
            ExprKind::Unary(UnaryOp::Not, _) | ExprKind::Compare(..) | ExprKind::Logical(..) => self.truth(expr),
            ExprKind::Binary(BinaryOp::Add, left, right) if is_within_element(left) => {
                let (right, left) = (self.value(right)?, self.value(left)?);
                self.binary(mark, BinaryOp::Add, left, right, int)
            }
            ExprKind::Binary(op, left, right) => {
                let left = if *op == BinaryOp::ShiftRight { self.as_number(left)? } else { self.value(left)? };
                let right = self.value(right)?;
                self.binary(mark, *op, left, right, int)
            }
            ExprKind::Conditional(condition, then, otherwise) => {
                self.choose(condition, |this| this.value(then), |this| this.value(otherwise))
            }
            ExprKind::Convert(operand) => self.convert(operand, expr.repr),
            ExprKind::Call(subroutine, arguments) => {
                let result = self.call(*subroutine, arguments, int)?;
                self.code.wrap(mark, result, int)
            }
            ExprKind::Stack { mixed, frames } => self.stack(*mixed, *frames),
            ExprKind::Symbol(address) => self.symbol(address, expr.repr),
            ExprKind::Let { temporary, value, body } => {
                self.temporaries[*temporary as usize] = self.value(value)?;
                let body = self.value(body)?;
                if body.register <= mark {
                    self.code.top = mark;
                    return Ok(body);
                }
                self.code.settle(mark, body).map(Operand::register)
            }
            ExprKind::Temporary(temporary) => Ok(self.temporaries[*temporary as usize]),
            ExprKind::Bounded(index, length) => {
                let index = self.register(index)?;
                self.code.emit(Op::CheckIndex, 0, index, Operand::constant((*length).into()), 0);
                Ok(Operand::register(index))
            }
        }
    }

    /// Evaluates `expr` into a register of its own.
    pub(super) fn register(&mut self, expr: &Expr) -> Result<u8> {
        let operand = self.value(expr)?;
        self.code.register(operand)
    }

    /// Evaluates `expr` where it is no longer an address. As in DTrace, what `alloca` gave shows as its offset.
    pub(super) fn as_number(&mut self, expr: &Expr) -> Result<Operand> {
        let (mark, operand) = (self.code.top, self.value(expr)?);
        if !self.uses_alloca || !matches!(expr.repr, Repr::Int(Int { bytes: 8, .. })) {
            return Ok(operand);
        }
        let register = self.code.register(operand)?;
        self.code.result(mark, Op::AllocaOffset, register, Operand::ZERO, 0)
    }

    /// Evaluates `expr` and discards its result.
    pub(super) fn effect(&mut self, expr: &Expr) -> Result {
        let mark = self.code.top;
        match &expr.kind {
            ExprKind::Store { place, value } => _ = self.store(place, value, expr.repr, false)?,
            ExprKind::Update { .. } => _ = self.update(expr, false)?,
            ExprKind::Convert(operand) if expr.repr == Repr::Void => self.effect(operand)?,
            _ => _ = self.value(expr)?,
        }
        self.code.top = mark;
        Ok(())
    }

    pub(super) fn binary(
        &mut self,
        mark: u8,
        op: BinaryOp,
        left: Operand,
        right: Operand,
        int: Int,
    ) -> Result<Operand> {
        let by_sign = |signed, unsigned| if int.signed { signed } else { unsigned };
        let (operation, may_overflow) = match (op, right.as_constant()) {
            (BinaryOp::Add, Some(addend)) => return self.code.wrap(mark, left.plus(addend), int),
            (BinaryOp::Subtract, Some(amount)) => return self.code.wrap(mark, left.plus(amount.wrapping_neg()), int),
            (BinaryOp::Add, _) if left.register == 0 => return self.code.wrap(mark, right.plus(left.constant), int),
            (BinaryOp::Add, _) => (Op::Add, true),
            (BinaryOp::Subtract, _) => (Op::Subtract, true),
            (BinaryOp::Multiply, _) => (Op::Multiply, true),
            (BinaryOp::ShiftLeft, _) => (Op::ShiftLeft, true),
            (BinaryOp::Divide, _) => (by_sign(Op::DivideSigned, Op::Divide), int.signed),
            (BinaryOp::Remainder, _) => (by_sign(Op::RemainderSigned, Op::Remainder), false),
            (BinaryOp::ShiftRight, _) => (by_sign(Op::ShiftRightSigned, Op::ShiftRight), false),
            (BinaryOp::And, _) => (Op::And, false),
            (BinaryOp::Or, _) => (Op::Or, false),
            (BinaryOp::Xor, _) => (Op::Xor, false),
        };
        let left = self.code.register(left)?;
        let result = self.code.result(mark, operation, left, right, 0)?;
        if may_overflow { self.code.wrap(mark, result, int) } else { Ok(result) }
    }

    pub(super) fn convert_int(&mut self, mark: u8, operand: Operand, from: Int, to: Int) -> Result<Operand> {
        if fits(from, to) { Ok(operand) } else { self.code.wrap(mark, operand, to) }
    }

    fn convert(&mut self, operand: &Expr, to: Repr) -> Result<Operand> {
        let mark = self.code.top;
        match (operand.repr, to) {
            (_, Repr::Void) => self.effect(operand).map(|()| Operand::ZERO),
            (Repr::String, Repr::String) => self.value(operand),
            (Repr::String, _) => {
                let string = self.register(operand)?;
                let address = self.code.result(mark, Op::StringAddress, string, Operand::ZERO, 0)?;
                self.code.wrap(mark, address, int_of(to))
            }
            (from, Repr::String) => {
                // A null pointer makes a null string, which is a fault only when it is read.
                let (address, mut null) = (self.value(operand)?, Label::default());
                let address = self.code.settle(mark, address)?;
                self.code.jump(Op::JumpEqual, address, Operand::ZERO, &mut null);
                let limit = if let Repr::Bytes(size) = from { size.into() } else { u64::MAX };
                let string = self.code.result(mark, Op::ReadString, address, Operand::constant(limit), 0);
                self.code.place(null);
                string
            }
            (from, _) => {
                let value = self.value(operand)?;
                self.convert_int(mark, value, int_of(from), int_of(to))
            }
        }
    }

    /// Generates code that may not run.
    pub(super) fn perhaps<T>(&mut self, generate: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.branches += 1;
        let result = deeper(|| generate(self));
        self.branches -= 1;
        result
    }

    fn choose(
        &mut self,
        condition: &Expr,
        then: impl FnOnce(&mut Self) -> Result<Operand>,
        otherwise: impl FnOnce(&mut Self) -> Result<Operand>,
    ) -> Result<Operand> {
        let (mark, mut second, mut end) = (self.code.top, Label::default(), Label::default());
        self.branch(condition, false, &mut second)?;
        let first = self.perhaps(then)?;
        self.code.settle(mark, first)?;
        self.code.jump(Op::Jump, 0, Operand::ZERO, &mut end);
        self.code.place(second);
        self.code.top = mark;
        let other = self.perhaps(otherwise)?;
        let result = self.code.settle(mark, other)?;
        self.code.place(end);
        Ok(Operand::register(result))
    }

    /// 1 if `condition` holds, and otherwise 0.
    fn truth(&mut self, condition: &Expr) -> Result<Operand> {
        self.choose(condition, |_| Ok(Operand::constant(1)), |_| Ok(Operand::ZERO))
    }

    /// Jumps to `target` if the truth of `condition` is `sense`.
    pub(super) fn branch(&mut self, condition: &Expr, sense: bool, target: &mut Label) -> Result {
        deeper(|| self.test(condition, sense, target))
    }

    fn test(&mut self, condition: &Expr, sense: bool, target: &mut Label) -> Result {
        let mark = self.code.top;
        let (op, left, right, signed) = match &condition.kind {
            ExprKind::Unary(UnaryOp::Not, operand) => return self.branch(operand, !sense, target),
            ExprKind::Logical(LogicalOp::Xor, left, right) => {
                (CompareOp::NotEqual, self.truth(left)?, self.truth(right)?, false)
            }
            ExprKind::Logical(op, left, right) => {
                let (decisive, mut decided) = (*op == LogicalOp::Or, Label::default());
                self.branch(left, decisive, if decisive == sense { target } else { &mut decided })?;
                self.perhaps(|this| this.branch(right, sense, target))?;
                self.code.place(decided);
                return Ok(());
            }
            ExprKind::Compare(op, left, right) if left.repr == Repr::String => {
                (*op, self.compare_strings(*op, left, right)?, Operand::ZERO, true)
            }
            ExprKind::Compare(op, left, right) => {
                (*op, self.value(left)?, self.value(right)?, int_of(left.repr).signed)
            }
            ExprKind::Convert(string) if string.repr == Repr::String => {
                (CompareOp::NotEqual, self.nullable(string)?, Operand::ZERO, false)
            }
            _ => (CompareOp::NotEqual, self.value(condition)?, Operand::ZERO, false),
        };
        let left = self.code.register(left)?;
        self.code.jump(jump_for(op, sense, signed), left, right, target);
        self.code.top = mark;
        Ok(())
    }

    /// A number that compares with zero as `left` does with `right`.
    ///
    /// Scripts test for a string that was never set both as `s == NULL` and as `s == ""`, so both are true of one.
    fn compare_strings(&mut self, op: CompareOp, left: &Expr, right: &Expr) -> Result<Operand> {
        let mark = self.code.top;
        if matches!(op, CompareOp::Equal | CompareOp::NotEqual) {
            for (string, other) in [(left, right), (right, left)] {
                match &other.kind {
                    ExprKind::Constant(_) => return self.nullable(string),
                    ExprKind::String(bytes) if bytes.is_empty() => {
                        let string = self.register(string)?;
                        return self.code.result(mark, Op::And, string, Operand::constant(TextHandle::SIZE), 0);
                    }
                    _ => {}
                }
            }
        }
        let (left, right) = (self.register(left)?, self.value(right)?);
        self.code.result(mark, Op::CompareStrings, left, right, 0)
    }

    /// A string that is only tested for null.
    fn nullable(&mut self, string: &Expr) -> Result<Operand> {
        match &string.kind {
            ExprKind::Load(place) => self.load(place, Repr::String, false),
            _ => self.value(string),
        }
    }
}
