//! Expressions, and the places that they read and write.

use std::sync::Arc;

use super::{Builtin, Int, Repr, Subroutine};
use crate::vm::Hole;

#[derive(Clone, Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub repr: Repr,
}

impl Expr {
    /// The hole and the constant of which it is the sum.
    pub fn as_hole(&self) -> Option<(&Hole, u64)> {
        match &self.kind {
            ExprKind::Hole(hole) => Some((hole, 0)),
            ExprKind::Binary(BinaryOp::Add, base, addend) if let ExprKind::Constant(addend) = addend.kind => {
                base.as_hole().map(|(hole, offset)| (hole, offset.wrapping_add(addend)))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    /// A number that is already cut to the repr's width. With [`Repr::String`] it is 0, the null string.
    Constant(u64),
    /// A string constant without its NUL. It is shorter than `strsize`.
    String(Arc<[u8]>),
    /// `argN`, where N is below 12. `args[N]` becomes this inside a `Convert` or a `copyinstr`.
    Argument(u8),
    /// The address of one of the program's variables. An integer that is loaded from there needs no address.
    Hole(Box<Hole>),
    /// `uregs[]`, by DWARF number: 0 to 16.
    Register(u8),
    Builtin(Builtin),
    /// An unset variable or element reads as zeroes. A `String` or `Bytes` in [`Place::Memory`] is its own address.
    Load(Place),
    /// Where a `String` or `Bytes` variable or element is kept, for writing into it. A missing element is created.
    /// The place is never [`Place::Memory`].
    Address(Place),
    /// `value` has the place's repr, and is the result. Storing zero frees an element. One exception: a `Bytes` place
    /// may be given the integer `Constant(0)`, which zeroes or frees it.
    Store {
        place: Place,
        value: Box<Expr>,
    },
    /// `place op= value`, `++` and `--`, on integers: the old value is converted to `within`, the operation is done
    /// there, and the result is converted to the place's repr, which is this expression's. `value` is `within`
    /// already, unless it is a shift count.
    Update {
        place: Place,
        op: BinaryOp,
        value: Box<Expr>,
        within: Int,
        yields_old: bool,
    },
    /// The operand has the result's repr, but for `Not`, where it is any integer.
    Unary(UnaryOp, Box<Expr>),
    /// Both operands have the result's repr, but for a shift count, which is any integer and is taken modulo 64. The
    /// result is wrapped. Division by zero is a fault.
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// Both operands have one repr, an integer or `String`. Gives 0 or 1.
    Compare(CompareOp, Box<Expr>, Box<Expr>),
    /// The operands are any integers. Gives 0 or 1.
    Logical(LogicalOp, Box<Expr>, Box<Expr>),
    /// The condition, which is any integer, and the values for when it is true and when it is false.
    Conditional(Box<Expr>, Box<Expr>, Box<Expr>),
    /// Converts the operand to this expression's repr.
    ///
    /// - An integer is wrapped to another integer.
    /// - A `String` or `Bytes` becomes an [`Int::U64`] by giving its address.
    /// - An [`Int::U64`] or `Bytes` becomes a `String` as by `stringof`. The text lies at that address, in scratch
    ///   memory or in the target, and ends within the `Bytes`.
    /// - An [`Int::U64`] becomes the `Bytes` that lie at that address.
    /// - Converting to `Void` discards the value.
    Convert(Box<Expr>),
    /// Arguments have the reprs that [`Subroutine`] lists; optional ones may be missing from the end.
    Call(Subroutine, Vec<Expr>),
    /// `ustack` or, if `mixed`, `jstack`. With no `frames`, the tracer's default applies.
    Stack {
        mixed: bool,
        frames: Option<u32>,
    },
    /// The symbol of an address; the repr has the style.
    Symbol(Box<Expr>),
    /// An index, as [`Int::U64`], that faults unless it is less than the length.
    Bounded(Box<Expr>, u32),
    /// Keeps the 64 bits of `value` in a temporary, then gives `body`. Also serves to put two effects in order.
    Let {
        temporary: u32,
        value: Box<Expr>,
        body: Box<Expr>,
    },
    Temporary(u32),
}

#[derive(Clone, Debug)]
pub enum Place {
    Variable(Arc<Variable>),
    /// An element of an associative array; each key has the repr that the variable lists.
    Element(Arc<Variable>, Vec<Expr>),
    /// What lies at an address, with the repr of the expression that holds the place.
    Memory(Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Global,
    /// `self->`
    Thread,
    /// `this->`, which lasts through all the clauses of one firing.
    Clause,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Variable {
    /// Counts from 0 over all scopes, and never changes.
    pub id: u32,
    pub name: String,
    pub scope: Scope,
    pub repr: Repr,
    /// The keys of an associative array; other variables have none. A `this->` variable is never such an array.
    pub keys: Vec<Repr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryOp {
    Negate,
    Complement,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompareOp {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// `And` and `Or` evaluate their right operand only if they must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogicalOp {
    And,
    Or,
    Xor,
}
