//! An expression with its C type, and the rules for which types go together.

use std::sync::Arc;

use super::Checker;
use super::fold::{self, Prologue};
use crate::lang::environment::Translator;
use crate::lang::fetch::{Held, Step};
use crate::lang::library::functions::Function;
use crate::lang::source::Span;
use crate::lang::tree::{AggregationId, Expr, ExprKind, Int, Repr};
use crate::lang::types::Type;

/// As in DTrace, arithmetic on `int` is carried in 64 bits and cut only when it is stored, recorded or cast, so that
/// `timestamp > seconds * 1000000000` means what it says. `expr.repr` may therefore be wider than `ty`.
#[derive(Clone)]
pub struct Value {
    pub expr: Expr,
    pub ty: Type,
    pub span: Span,
    pub form: Form,
}

#[derive(Clone)]
pub enum Form {
    Plain,
    /// It can be assigned to: `expr` is a `Load`.
    Object,
    /// A built-in variable or an inline.
    ReadOnly,
    /// What a runtime fetches from the end of this path.
    Fetched(Arc<[Step]>, Held),
    /// A string constant, in full whatever `strsize` is.
    Text(Arc<[u8]>),
    /// A bit-field that has not been taken out yet: `expr` loads the integer that holds it.
    Bits {
        shift: u8,
        width: u8,
    },
    /// A translation that has not been made yet: `expr` is its input.
    Translated(Arc<Translator>),
    /// A translation that has been made whole, in scratch memory.
    Built,
    Aggregation(AggregationId),
    /// A call of an action or aggregating function, which has no value.
    Misplaced(&'static Function),
}

impl Value {
    pub fn new(expr: Expr, ty: Type, span: Span) -> Value {
        Value { expr, ty, span, form: Form::Plain }
    }

    pub fn integer(value: u64, int: Int, span: Span) -> Value {
        Value::new(fold::constant(value, int), Type::of(int), span)
    }

    /// A value with no code behind it, such as an aggregation's name, which only certain functions can take.
    pub fn placeholder(form: Form, ty: Type, span: Span) -> Value {
        Value { expr: Expr { kind: ExprKind::Constant(0), repr: Repr::Void }, ty, span, form }
    }

    pub fn with(self, form: Form) -> Value {
        Value { form, ..self }
    }
}

/// The type in which C does arithmetic on two integers.
pub fn common(a: Int, b: Int) -> Int {
    wider(wider(a, b), Int::I32)
}

pub fn wider(a: Int, b: Int) -> Int {
    match a.bytes.cmp(&b.bytes) {
        std::cmp::Ordering::Less => b,
        std::cmp::Ordering::Greater => a,
        std::cmp::Ordering::Equal => Int { bytes: a.bytes, signed: a.signed && b.signed },
    }
}

/// The integer in which arithmetic of type `int` is really done: 64 bits in place of a signed 32.
pub fn carried(int: Int) -> Int {
    if int == Int::I32 { Int::I64 } else { int }
}

impl Checker<'_> {
    pub(super) fn constant(&self, value: &Value) -> Option<i128> {
        self.types().integer(value.ty).and(fold::value_of(&value.expr))
    }

    pub(super) fn is_null(&self, value: &Value) -> bool {
        self.constant(value) == Some(0)
    }

    /// Converts with no check.
    pub(super) fn convert(&self, value: Value, to: Type) -> Expr {
        let decays = self.types().is_array(value.ty) && self.types().is_pointer(to);
        let converted = fold::convert(value.expr, self.types().repr(to));
        if decays { fold::writable(converted) } else { converted }
    }

    /// The value at exactly its own type, as it is recorded.
    pub(super) fn exact(&self, value: Value) -> Expr {
        let ty = value.ty;
        self.convert(value, ty)
    }

    /// Whether `value` may be assigned to, or passed as, a `to`.
    pub(super) fn fits(&self, value: &Value, to: Type) -> bool {
        self.types_agree(value.ty, to) || self.is_null(value) && self.types().element(to).is_some()
    }

    pub(super) fn types_agree(&self, a: Type, b: Type) -> bool {
        let types = self.types();
        let both_integers = |a, b| types.integer(a).zip(types.integer(b));
        match (types.element(a), types.element(b)) {
            (Some(x), Some(y)) => {
                x == y
                    || x == Type::VOID
                    || y == Type::VOID
                    || types.is_text(a) && types.is_text(b)
                    || both_integers(x, y).is_some_and(|(x, y)| x.bytes == y.bytes)
            }
            _ => both_integers(a, b).is_some() || a == b && types.repr(a) != Repr::Void,
        }
    }

    /// The type that an array has as an operand.
    pub(super) fn decayed(&mut self, ty: Type) -> Type {
        match self.types().element(ty) {
            Some(element) if !self.types().is_pointer(ty) => self.env.types.pointer_to(element),
            _ => ty,
        }
    }

    /// The type of a variable or key that takes its type from `value`.
    pub(super) fn inferred(&mut self, value: &Value) -> Type {
        match (self.types().is_array(value.ty), self.types().is_text(value.ty)) {
            (true, true) => Type::STRING,
            (true, false) => self.decayed(value.ty),
            (false, _) => value.ty,
        }
    }

    pub(super) fn temporary(&mut self) -> u32 {
        let (taken, most) = &mut self.temporaries;
        *taken += 1;
        *most = (*most).max(*taken);
        *taken - 1
    }

    /// Computes `value` once, in `prologue`, and gives an expression that stands for the result.
    pub(super) fn keep(&mut self, prologue: &mut Prologue, value: Expr) -> Expr {
        if matches!(value.kind, ExprKind::Constant(_) | ExprKind::String(_)) {
            value
        } else {
            prologue.keep(self.temporary(), value)
        }
    }
}
