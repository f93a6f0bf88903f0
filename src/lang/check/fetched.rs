//! `args` on the probes of a runtime that fetches values on request, as [`crate::lang::fetch`] describes.

use std::sync::Arc;

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{Checked, Checker, refuse};
use crate::lang::ast::{self, ExprKind as Syntax};
use crate::lang::fetch::{Fetch, Held, Reading, Step};
use crate::lang::limits::MAX_ARGUMENTS;
use crate::lang::source::Span;
use crate::lang::tree::{Expr, ExprKind, Int, Repr, Scope, Subroutine};
use crate::lang::types::Type;
use crate::vm::fetched::fraction;

/// The most steps in a path.
const MAX_STEPS: usize = 8;

/// The fetches of the clause that is being checked.
#[derive(Default)]
pub struct Fetches {
    /// Each with the number of values that stand for it. The place of one that has none is free.
    list: Vec<(Fetch, u32)>,
    /// A bit for each `argN` that the clause reads.
    pub untyped: u16,
}

impl Fetches {
    /// The number of the argument that stands for `fetch`, unless there are too many.
    fn number(&mut self, fetch: Fetch) -> Option<u8> {
        let known = self.list.iter().position(|(known, _)| *known == fetch);
        let index = known.or_else(|| self.list.iter().position(|(_, uses)| *uses == 0)).unwrap_or(self.list.len());
        match self.list.get_mut(index) {
            Some(entry) => *entry = (fetch, entry.1 + 1),
            None if index < MAX_ARGUMENTS.into() => self.list.push((fetch, 1)),
            None => return None,
        }
        Some(Fetch::number(index))
    }

    fn forget(&mut self, fetch: &Fetch) {
        self.list.iter_mut().filter(|(known, _)| known == fetch).for_each(|(_, uses)| *uses = uses.saturating_sub(1));
    }
}

fn too_many<T>(span: Span) -> Checked<T> {
    let message = format!("a clause can read {MAX_ARGUMENTS} values from `args`, `arg0` and their kind");
    refuse("D_LIMIT", span, message, "read fewer")
}

fn reading(held: Held) -> Reading {
    match held {
        Held::Integer(_) => Reading::Integer(fraction::REFUSE),
        Held::Float => Reading::Float,
        Held::Text | Held::Unknown => Reading::Text,
    }
}

/// How to round the left and the right operand of a comparison with an integer, so that its result stays the same.
fn roundings(operator: &str) -> Option<[u8; 2]> {
    match operator {
        "==" | "!=" => Some([fraction::DIFFER; 2]),
        "<" | ">=" => Some([fraction::ROUND_DOWN, fraction::ROUND_UP]),
        ">" | "<=" => Some([fraction::ROUND_UP, fraction::ROUND_DOWN]),
        _ => None,
    }
}

/// Whether the script says `NULL` here, as against 0.
pub fn is_written_null(expr: &ast::Expr) -> bool {
    matches!(&*expr.kind, Syntax::Name(Scope::Global, name) if &**name == "NULL")
}

impl Checker<'_> {
    /// The steps of `expr`, if it is `args` followed by any.
    fn path(&mut self, mut expr: &ast::Expr) -> Option<Vec<Step>> {
        let is_args = |it: &Self, expr: &ast::Expr| {
            matches!(&*expr.kind, Syntax::Name(Scope::Global, name) if &**name == "args")
                && it.binding(Scope::Global, "args").is_none()
        };
        let mut steps = Vec::new();
        while !is_args(self, expr) {
            let (base, step) = match &*expr.kind {
                Syntax::Member(_, base, name) => (base, Step::Name(name.name.to_string())),
                Syntax::Index(base, keys) if is_args(self, base) && keys.len() == 1 => {
                    let position = self.value(&keys[0]).ok().and_then(|key| self.constant(&key))?;
                    (base, Step::Position(position.try_into().ok()?))
                }
                _ => return None,
            };
            steps.push(step);
            expr = base;
        }
        steps.reverse();
        Some(steps)
    }

    /// The value of `expr`, if it is a path from `args` and the clause's probes are those of such a runtime.
    pub(super) fn fetched(&mut self, expr: &ast::Expr) -> Option<Checked<Value>> {
        let (path, span) = (self.path(expr)?, expr.span);
        let answers = Vec::from_iter(self.descriptions.iter().map(|it| self.context.held(it, &path)));
        answers.iter().any(Option::is_some).then(|| {
            if path.len() > MAX_STEPS {
                return refuse("D_LIMIT", span, format!("a path from `args` can have {MAX_STEPS} steps"), "shorten it");
            }
            let mut common = None;
            for answer in answers {
                let held = match answer {
                    Some(Ok(held)) => held,
                    Some(Err(why)) => {
                        let (cause, remedy) = why.split_once("; ").unwrap_or((&why, "-lv lists a probe's arguments"));
                        return refuse("D_ARGS_IDX", span, cause, remedy);
                    }
                    None => {
                        let message = "the probes of this clause pass their arguments in different ways";
                        return refuse("D_ARGS_MULTI", span, message, "give each provider a clause of its own");
                    }
                };
                common = Some(if common.is_none_or(|common| common == held) { held } else { Held::Unknown });
            }
            self.fetch(path.into(), common.unwrap_or(Held::Unknown), span)
        })
    }

    fn fetch(&mut self, path: Arc<[Step]>, held: Held, span: Span) -> Checked<Value> {
        self.fetch_by(path, (held, reading(held)), span)
    }

    fn fetch_by(&mut self, path: Arc<[Step]>, (held, reading): (Held, Reading), span: Span) -> Checked<Value> {
        let Some(number) = self.fetches.number(Fetch { path: path.to_vec(), reading }) else { return too_many(span) };
        self.env.program.has_floats |= held == Held::Float;
        let word = Expr { kind: ExprKind::Argument(number), repr: Repr::Int(Int::I64) };
        let (expr, ty) = match held {
            Held::Integer(int) => (fold::to_int(word, int), Type::of(int)),
            Held::Float => (word, Type::DOUBLE),
            _ => (fold::call(Subroutine::Copyinstr, vec![fold::convert(word, ADDRESS)], Repr::String), Type::STRING),
        };
        Ok(Value::new(expr, ty, span).with(Form::Fetched(path, held)))
    }

    /// Reads a value as the number `wanted`, if only a firing can tell its type. Any other value stays as it is.
    pub(super) fn fetched_as(&mut self, value: Value, wanted: Held) -> Checked<Value> {
        let Form::Fetched(path, Held::Unknown) = value.form else { return Ok(value) };
        self.fetches.forget(&Fetch { path: path.to_vec(), reading: Reading::Text });
        self.fetch(path, wanted, value.span)
    }

    /// Reads a value that may have a fraction as an integer, in this `way`. Any other value stays as it is.
    fn without_fraction(&mut self, value: Value, way: u8) -> Checked<Value> {
        let Form::Fetched(path, held @ (Held::Unknown | Held::Float)) = value.form else { return Ok(value) };
        self.fetches.forget(&Fetch { path: path.to_vec(), reading: reading(held) });
        self.fetch_by(path, (Held::Integer(Int::I64), Reading::Integer(way)), value.span)
    }

    /// For a value that stands where only an integer can.
    pub(super) fn numeric(&mut self, value: Value) -> Checked<Value> {
        self.fetched_as(value, Held::Integer(Int::I64))
    }

    /// For a value that meets one of type `ty`.
    pub(super) fn suited(&mut self, value: Value, ty: Type) -> Checked<Value> {
        match self.types().integer(ty) {
            Some(_) => self.numeric(value),
            None if ty.is_float() => self.fetched_as(value, Held::Float),
            None => Ok(value),
        }
    }

    pub(super) fn suited_to_each_other(&mut self, left: Value, right: Value) -> Checked<(Value, Value)> {
        let left = self.suited(left, right.ty)?;
        let right = self.suited(right, left.ty)?;
        Ok((left, right))
    }

    /// For the operands of a binary operator. `tests_null` says whether one of them is written as `NULL`.
    pub(super) fn operands(
        &mut self,
        operator: &str,
        both: (Value, Value),
        tests_null: bool,
    ) -> Checked<(Value, Value)> {
        let (mut left, mut right) = both;
        if let Some([for_left, for_right]) = roundings(operator).filter(|_| !tests_null) {
            if self.types().integer(right.ty).is_some() {
                left = self.without_fraction(left, for_left)?;
            } else if self.types().integer(left.ty).is_some() {
                right = self.without_fraction(right, for_right)?;
            }
        }
        let is_unknown = |value: &Value| matches!(value.form, Form::Fetched(_, Held::Unknown));
        match operator {
            "," | "&&" | "||" | "^^" => Ok((left, right)),
            "==" | "!=" => {
                let (left, right) = if tests_null { (left, right) } else { self.suited_to_each_other(left, right)? };
                let has_zero = self.is_null(&left) || self.is_null(&right);
                Ok(if has_zero { (address(left), address(right)) } else { (left, right) })
            }
            "<" | "<=" | ">" | ">=" if !(is_unknown(&left) && is_unknown(&right)) => {
                self.suited_to_each_other(left, right)
            }
            _ => Ok((self.numeric(left)?, self.numeric(right)?)),
        }
    }

    /// For the operand of a cast. Casting is the one way to cut the fraction from a floating-point number.
    pub(super) fn cast_operand(&mut self, value: Value, to: Type) -> Checked<Value> {
        match self.types().integer(to) {
            Some(_) => self.without_fraction(value, fraction::CUT),
            None => self.suited(value, to),
        }
    }

    /// For a value that is tested against zero: fetched text counts as true unless it is null.
    pub(super) fn truth(&mut self, value: Value) -> Checked<Value> {
        Ok(address(self.without_fraction(value, fraction::DIFFER)?))
    }

    /// For a value that is stored. Fetched text that is null reads as "", and must stay null in a variable.
    pub(super) fn keeping_null(&self, value: Value) -> Value {
        match (&value.form, value.ty) {
            (Form::Fetched(..), Type::STRING) => {
                let null = Expr { kind: ExprKind::Constant(0), repr: Repr::String };
                let expr = fold::conditional(address(value.clone()).expr, value.expr, null);
                Value::new(expr, Type::STRING, value.span)
            }
            _ => value,
        }
    }

    /// The fetches of the clause that has just been checked.
    pub(super) fn take_fetches(&mut self, span: Span) -> Vec<Fetch> {
        let Fetches { list, untyped } = std::mem::take(&mut self.fetches);
        if (0..list.len()).any(|index| untyped >> Fetch::number(index) & 1 != 0) {
            self.attempt(|_| too_many(span));
        }
        list.into_iter().map(|(fetch, _)| fetch).collect()
    }
}

/// The address of fetched text, which is 0 if it is null. Any other value stays as it is.
fn address(value: Value) -> Value {
    match (&value.form, &value.expr.kind) {
        (Form::Fetched(..), ExprKind::Call(_, arguments)) => Value::new(arguments[0].clone(), Type::ULONG, value.span),
        _ => value,
    }
}
