//! Builds expressions of the checked tree, folding constants as it goes.

use crate::lang::tree::{BinaryOp, CompareOp, Expr, ExprKind, Int, LogicalOp, Place, Repr, Subroutine, UnaryOp};

pub const ADDRESS: Repr = Repr::Int(Int::U64);

pub fn constant(value: u64, int: Int) -> Expr {
    Expr { kind: ExprKind::Constant(int.wrap(value)), repr: Repr::Int(int) }
}

fn truth(value: bool) -> Expr {
    constant(value.into(), Int::I32)
}

/// The value of an integer constant.
pub fn value_of(expr: &Expr) -> Option<i128> {
    match (&expr.kind, expr.repr) {
        (ExprKind::Constant(value), Repr::Int(Int { signed: true, .. })) => Some((*value as i64).into()),
        (ExprKind::Constant(value), Repr::Int(_)) => Some((*value).into()),
        _ => None,
    }
}

pub fn convert(expr: Expr, repr: Repr) -> Expr {
    let node = |expr| Expr { kind: ExprKind::Convert(Box::new(expr)), repr };
    match (expr.repr, repr, value_of(&expr)) {
        (from, to, _) if from == to => expr,
        (_, Repr::Int(int), Some(value)) => constant(value as u64, int),
        (_, Repr::String, Some(0)) => Expr { kind: ExprKind::Constant(0), repr },
        (Repr::Int(_), Repr::String | Repr::Bytes(_), _) => node(convert(expr, ADDRESS)),
        (Repr::Bytes(_), Repr::Int(_), _) if let ExprKind::Load(Place::Memory(address)) = expr.kind => {
            convert(*address, repr)
        }
        (Repr::String | Repr::Bytes(_), Repr::Int(_), _) if repr != ADDRESS => node(convert(expr, ADDRESS)),
        _ => node(expr),
    }
}

pub fn to_int(expr: Expr, int: Int) -> Expr {
    convert(expr, Repr::Int(int))
}

pub fn unary(op: UnaryOp, operand: Expr, int: Int) -> Expr {
    match (op, value_of(&operand)) {
        (UnaryOp::Negate, Some(value)) => constant(-value as u64, int),
        (UnaryOp::Complement, Some(value)) => constant(!value as u64, int),
        (UnaryOp::Not, Some(value)) => truth(value == 0),
        (_, None) => Expr { kind: ExprKind::Unary(op, Box::new(operand)), repr: Repr::Int(int) },
    }
}

/// Applies a binary operator, after converting both operands to `int`.
pub fn binary(op: BinaryOp, left: Expr, right: Expr, int: Int) -> Expr {
    use BinaryOp::*;
    let left = to_int(left, int);
    let right = if matches!(op, ShiftLeft | ShiftRight) { right } else { to_int(right, int) };
    let folded = match (op, value_of(&left), value_of(&right)) {
        (Add | Subtract | ShiftLeft | ShiftRight, _, Some(0)) | (Multiply | Divide, _, Some(1)) => return left,
        (Divide | Remainder, _, Some(0)) | (_, None, _) | (_, _, None) => None,
        (_, Some(a), Some(b)) => Some(match op {
            Add => a + b,
            Subtract => a - b,
            Multiply => a.wrapping_mul(b),
            Divide => a / b,
            Remainder => a % b,
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            ShiftLeft => a << (b & 63),
            ShiftRight => a >> (b & 63),
        }),
    };
    match folded {
        Some(value) => constant(value as u64, int),
        None => Expr { kind: ExprKind::Binary(op, Box::new(left), Box::new(right)), repr: Repr::Int(int) },
    }
}

/// An operation on addresses or bits, with a constant.
pub fn with_constant(op: BinaryOp, left: Expr, right: u64) -> Expr {
    binary(op, left, constant(right, Int::U64), Int::U64)
}

/// Compares two operands, after converting both to `repr`.
pub fn compare(op: CompareOp, left: Expr, right: Expr, repr: Repr) -> Expr {
    let (left, right) = (convert(left, repr), convert(right, repr));
    let (Some(a), Some(b)) = (value_of(&left), value_of(&right)) else {
        return Expr { kind: ExprKind::Compare(op, Box::new(left), Box::new(right)), repr: Repr::Int(Int::I32) };
    };
    truth(match op {
        CompareOp::Equal => a == b,
        CompareOp::NotEqual => a != b,
        CompareOp::Less => a < b,
        CompareOp::LessOrEqual => a <= b,
        CompareOp::Greater => a > b,
        CompareOp::GreaterOrEqual => a >= b,
    })
}

pub fn logical(op: LogicalOp, left: Expr, right: Expr) -> Expr {
    match (op, value_of(&left).map(|a| a != 0), value_of(&right).map(|b| b != 0)) {
        (LogicalOp::And, Some(false), _) => truth(false),
        (LogicalOp::Or, Some(true), _) => truth(true),
        (LogicalOp::Xor, Some(a), Some(b)) => truth(a != b),
        (_, Some(_), Some(b)) => truth(b),
        _ => Expr { kind: ExprKind::Logical(op, Box::new(left), Box::new(right)), repr: Repr::Int(Int::I32) },
    }
}

pub fn conditional(condition: Expr, then: Expr, otherwise: Expr) -> Expr {
    match value_of(&condition) {
        Some(0) => otherwise,
        Some(_) => then,
        None => Expr {
            repr: then.repr,
            kind: ExprKind::Conditional(Box::new(condition), Box::new(then), Box::new(otherwise)),
        },
    }
}

pub fn load(place: Place, repr: Repr) -> Expr {
    Expr { kind: ExprKind::Load(place), repr }
}

pub fn store(place: Place, value: Expr, repr: Repr) -> Expr {
    Expr { kind: ExprKind::Store { place, value: Box::new(value) }, repr }
}

pub fn memory(address: Expr) -> Place {
    Place::Memory(Box::new(address))
}

pub fn call(subroutine: Subroutine, arguments: Vec<Expr>, repr: Repr) -> Expr {
    Expr { kind: ExprKind::Call(subroutine, arguments), repr }
}

/// Gives the same address in a form that may be written through, if it lies within a variable.
pub fn writable(mut address: Expr) -> Expr {
    let mut root = &mut address;
    loop {
        let is_variable = |expr: &Expr| {
            matches!(expr.repr, Repr::String | Repr::Bytes(_))
                && matches!(expr.kind, ExprKind::Load(Place::Variable(_) | Place::Element(..)))
        };
        if matches!(&root.kind, ExprKind::Convert(inner) if is_variable(inner)) && root.repr == ADDRESS {
            if let ExprKind::Convert(inner) = std::mem::replace(&mut root.kind, ExprKind::Constant(0))
                && let ExprKind::Load(place) = inner.kind
            {
                root.kind = ExprKind::Address(place);
            }
            return address;
        }
        root = match &mut root.kind {
            ExprKind::Binary(BinaryOp::Add | BinaryOp::Subtract, base, _) | ExprKind::Convert(base) => base,
            ExprKind::Let { body, .. } => body,
            ExprKind::Load(Place::Memory(base)) if root.repr == Repr::String => base,
            _ => return address,
        };
    }
}

/// Values that are computed once, in order, ahead of an expression that uses them.
#[derive(Default)]
pub struct Prologue(Vec<(u32, Expr)>);

impl Prologue {
    /// An expression for `value` that is cheap and safe to repeat.
    pub fn keep(&mut self, temporary: u32, value: Expr) -> Expr {
        let kept = Expr { kind: ExprKind::Temporary(temporary), repr: value.repr };
        self.0.push((temporary, value));
        kept
    }

    pub fn before(self, body: Expr) -> Expr {
        self.0.into_iter().rfold(body, |body, (temporary, value)| Expr {
            repr: body.repr,
            kind: ExprKind::Let { temporary, value: Box::new(value), body: Box::new(body) },
        })
    }
}

/// Joins `effects` into one expression that has them in order and is as shallow as it can be. It overwrites the
/// temporary `spare`.
pub fn in_order(spare: u32, mut effects: Vec<Expr>) -> Option<Expr> {
    if effects.len() <= 1 {
        return effects.pop();
    }
    let later = effects.split_off(effects.len() / 2);
    Some(Prologue(vec![(spare, in_order(spare, effects)?)]).before(in_order(spare, later)?))
}
