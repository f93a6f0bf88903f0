//! What the traced program's strings, slices, enumerations and floating-point numbers read as.

use std::sync::Arc;

use super::fold::{self, ADDRESS, Prologue};
use super::value::Value;
use super::{Checked, Checker, fail};
use crate::lang::ast;
use crate::lang::format::Format;
use crate::lang::program::{Contents, Length};
use crate::lang::source::Span;
use crate::lang::tree::{Action, BinaryOp, CompareOp, Expr, ExprKind, Int, Repr, Sink, Subroutine};
use crate::lang::types::{Def, Type};

fn load(address: &Expr, offset: u32, bytes: u8) -> Expr {
    let address = fold::with_constant(BinaryOp::Add, address.clone(), offset.into());
    fold::to_int(fold::load(fold::memory(address), Repr::Int(Int { bytes, signed: false })), Int::U64)
}

fn is_below(left: Expr, right: u64, int: Int) -> Expr {
    fold::compare(CompareOp::Less, left, fold::constant(right, int), Repr::Int(int))
}

/// Chooses among names, which are in the order of their values, by halves.
fn name_of(value: &Expr, names: &[(String, i64)], most: usize) -> Expr {
    let (lower, upper) = names.split_at(names.len() / 2);
    match (lower, upper) {
        (_, []) => fold::call(Subroutine::Lltostr, vec![value.clone()], Repr::String),
        ([], [(name, number), ..]) => {
            let name =
                Expr { kind: ExprKind::String(name.as_bytes()[..name.len().min(most)].into()), repr: Repr::String };
            let is_it =
                fold::compare(CompareOp::Equal, value.clone(), fold::constant(*number as u64, Int::I64), value.repr);
            fold::conditional(is_it, name, name_of(value, &[], most))
        }
        (_, [(_, middle), ..]) => {
            let is_lower = is_below(value.clone(), *middle as u64, Int::I64);
            fold::conditional(is_lower, name_of(value, lower, most), name_of(value, upper, most))
        }
    }
}

impl Checker<'_> {
    pub(super) fn contents(&self, ty: Type) -> Option<&Contents> {
        self.env.program.records.get(&ty)?.as_ref()
    }

    /// The address of an object, in a form that can be repeated. That of a variable stays as it is, since its parts may
    /// lie in registers.
    fn repeatable(&mut self, prologue: &mut Prologue, object: Expr) -> Expr {
        let address = fold::convert(object, ADDRESS);
        if address.as_hole().is_some() { address } else { self.keep(prologue, address) }
    }

    /// The address of the first element, and the number of them.
    fn extent(
        &mut self,
        prologue: &mut Prologue,
        object: Expr,
        contents: &Contents,
        span: Span,
    ) -> Checked<(Expr, Expr)> {
        let base = self.repeatable(prologue, object);
        let data = load(&base, contents.data, 8);
        Ok(match contents.length {
            Length::Count(offset) => (data, load(&base, offset, 8)),
            Length::End(offset) => {
                let element = self.program_type(contents.element.clone(), span)?;
                let bytes = fold::binary(BinaryOp::Subtract, load(&base, offset, 8), data.clone(), Int::U64);
                match self.types().size(element) {
                    0 => {
                        return fail(
                            "D_SIZEOF_TYPE",
                            span,
                            format!("`{}` has no known size", self.types().name(element)),
                        );
                    }
                    size => (data, fold::with_constant(BinaryOp::Divide, bytes, size.into())),
                }
            }
            Length::InFirstByte => {
                let is_long = || fold::with_constant(BinaryOp::And, load(&base, 0, 1), 1);
                let short = fold::with_constant(BinaryOp::ShiftRight, load(&base, 0, 1), 1);
                (
                    fold::conditional(
                        is_long(),
                        load(&base, 16, 8),
                        fold::with_constant(BinaryOp::Add, base.clone(), 1),
                    ),
                    fold::conditional(is_long(), load(&base, 8, 8), short),
                )
            }
        })
    }

    fn text(&mut self, object: Value, contents: &Contents) -> Checked<Value> {
        let mut prologue = Prologue::default();
        let (data, length) = self.extent(&mut prologue, object.expr, contents, object.span)?;
        let text = fold::call(Subroutine::Copyinstr, vec![data, length], Repr::String);
        Ok(Value::new(prologue.before(text), Type::STRING, object.span))
    }

    /// Reads a string of the program as one of D's, and a `long double` as the nearest `double`.
    pub(super) fn as_d_has_it(&mut self, value: Value) -> Checked<Value> {
        match self.contents(value.ty).filter(|contents| contents.is_text).cloned() {
            Some(contents) => self.text(value, &contents),
            None if value.ty == Type::LONG_DOUBLE && self.env.program.are_used => Ok(self.narrowed(value)),
            None => Ok(value),
        }
    }

    fn narrowed(&mut self, value: Value) -> Value {
        use BinaryOp::*;
        /// The difference between the biases of the two exponents.
        const REBIAS: u64 = 16383 - 1023;
        let (mut prologue, with) = (Prologue::default(), fold::with_constant);
        let base = self.repeatable(&mut prologue, value.expr);
        let (fraction, top) =
            (self.keep(&mut prologue, load(&base, 0, 8)), self.keep(&mut prologue, load(&base, 8, 2)));
        let exponent = || with(And, top.clone(), 0x7fff);
        let join = |op, left, right| fold::binary(op, left, right, Int::U64);
        let stored = || with(ShiftRight, with(ShiftLeft, fraction.clone(), 1), 12);
        let rounding = with(And, with(ShiftRight, fraction.clone(), 10), 1);
        let normal = join(Add, join(Or, with(ShiftLeft, with(Subtract, exponent(), REBIAS), 52), stored()), rounding);
        let [zero, infinite] = [0, 0x7ff << 52].map(|bits| fold::constant(bits, Int::U64));
        let huge =
            fold::conditional(is_below(exponent(), 0x7fff, Int::U64), infinite.clone(), join(Or, infinite, stored()));
        let size = fold::conditional(is_below(exponent(), REBIAS + 0x7ff, Int::U64), normal, huge);
        let size = fold::conditional(is_below(exponent(), REBIAS + 1, Int::U64), zero, size);
        let bits = join(Or, with(ShiftLeft, with(ShiftRight, top.clone(), 15), 63), size);
        Value::new(prologue.before(bits), Type::DOUBLE, value.span)
    }

    /// For `stringof`: the text of bytes in a slice, of a string behind a pointer, or of an enumerator.
    pub(super) fn as_text(&mut self, value: Value) -> Checked<Value> {
        let record = self.types().element(value.ty).filter(|_| self.types().is_pointer(value.ty)).unwrap_or(value.ty);
        let is_bytes = |it: &&Contents| matches!(it.element, crate::lang::TypeForm::Int(Int { bytes: 1, .. }));
        match self.contents(record).filter(is_bytes).cloned() {
            Some(contents) => self.text(value, &contents),
            None => Ok(self.by_name(value)),
        }
    }

    /// `length`, if `base` is or points to a `record` that has contents.
    pub(super) fn length(&mut self, base: &Value, record: Type) -> Option<Checked<Value>> {
        let (contents, mut prologue) = (self.contents(record)?.clone(), Prologue::default());
        let extent = self.extent(&mut prologue, base.expr.clone(), &contents, base.span);
        Some(extent.map(|(_, length)| Value::new(prologue.before(length), Type::ULONG, base.span)))
    }

    /// An element of a slice or a vector, if `array` is one. An index past the end is a fault.
    pub(super) fn element(&mut self, array: &Value, keys: &[ast::Expr], span: Span) -> Option<Checked<Value>> {
        let (contents, [key]) = (self.contents(array.ty)?.clone(), keys) else { return None };
        let mut element = || {
            let (ty, mut prologue) = (self.program_type(contents.element.clone(), span)?, Prologue::default());
            let (data, length) = self.extent(&mut prologue, array.expr.clone(), &contents, span)?;
            let index = self.value(key)?;
            if self.types().integer(index.ty).is_none() {
                return Err(self.incompatible(array.ty, "[]", index.ty, span));
            }
            let (data, index) =
                (self.keep(&mut prologue, data), self.keep(&mut prologue, fold::convert(index.expr, ADDRESS)));
            let outside = Expr { kind: ExprKind::Bounded(index.clone().into(), 0), repr: ADDRESS };
            let index =
                fold::conditional(fold::compare(CompareOp::Less, index.clone(), length, ADDRESS), index, outside);
            let address = Self::offset(BinaryOp::Add, data, index, self.types().size(ty).into());
            Ok(self.object(prologue.before(address), ty, span))
        };
        Some(element())
    }

    pub(super) fn is_symbolic(&self, ty: Type) -> bool {
        self.env.program.enumerations.contains(&ty)
    }

    /// Turns a value of one of the program's enumerations into its name, or into its digits if it has none.
    pub(super) fn by_name(&mut self, value: Value) -> Value {
        let (Def::Enum(_, names, _), true) = (self.types().def(value.ty), self.is_symbolic(value.ty)) else {
            return value;
        };
        let (mut names, mut prologue) = (names.to_vec(), Prologue::default());
        names.sort_by_key(|(_, number)| *number);
        names.dedup_by_key(|(_, number)| *number);
        let number = self.keep(&mut prologue, fold::to_int(value.expr, Int::I64));
        let name = name_of(&number, &names, self.settings.strsize as usize - 1);
        Value::new(prologue.before(name), Type::STRING, value.span)
    }

    /// Whether the value is a floating-point number that must not be shown as its bits, as DTrace would show it.
    pub(super) fn is_true_float(&self, value: &Value) -> bool {
        value.ty.is_float() && (self.env.program.are_used || self.env.program.has_floats)
    }

    /// How `trace` shows an enumeration or a floating-point number, once a script has the program's types. `print` then
    /// shows these alike, and strings and integers too.
    pub(super) fn program_trace(&mut self, value: &Value, written: &ast::Expr, is_print: bool) -> Option<Action> {
        let text = (self.env.program.are_used || self.is_true_float(value)).then(|| self.source_text(written))?;
        let is_plain = self.types().integer(value.ty).is_some() || value.ty == Type::STRING;
        Some(match value.ty {
            ty if self.is_symbolic(ty) => Action::Trace(self.by_name(value.clone()).expr, text),
            Type::DOUBLE => {
                Action::Trace(Expr { kind: ExprKind::Convert(value.expr.clone().into()), repr: Repr::Float }, text)
            }
            Type::FLOAT => {
                let format = Arc::new(Format::parse(b" %f").ok()?);
                Action::Printf { sink: Sink::Output, format, values: vec![value.expr.clone()], texts: vec![text] }
            }
            _ if is_print && is_plain => Action::Trace(self.exact(value.clone()), text),
            _ => return None,
        })
    }
}
