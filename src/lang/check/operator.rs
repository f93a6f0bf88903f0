//! Arithmetic, comparison and logic, by C's rules; and comparison of strings, by D's.

use super::fetched::is_written_null;
use super::fold::{self, ADDRESS, Prologue};
use super::value::{Form, Value, carried, common, wider};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast;
use crate::lang::diagnostic::{Diagnostic, Tag};
use crate::lang::source::Span;
use crate::lang::tree::{BinaryOp, CompareOp, Expr, Int, LogicalOp, Repr, UnaryOp};
use crate::lang::types::Type;

pub fn arithmetic_op(operator: &str) -> BinaryOp {
    match operator {
        "+" => BinaryOp::Add,
        "-" => BinaryOp::Subtract,
        "*" => BinaryOp::Multiply,
        "/" => BinaryOp::Divide,
        "%" => BinaryOp::Remainder,
        "&" => BinaryOp::And,
        "|" => BinaryOp::Or,
        "^" => BinaryOp::Xor,
        "<<" => BinaryOp::ShiftLeft,
        ">>" => BinaryOp::ShiftRight,
        _ => unreachable!("the parser has no arithmetic operator {operator}"),
    }
}

/// The type of `left op right`.
pub fn result_of(op: BinaryOp, left: Int, right: Int) -> Int {
    common(left, if matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight) { left } else { right })
}

impl Checker<'_> {
    pub(super) fn unary(&mut self, operator: &str, operand: &ast::Expr) -> Checked<Value> {
        let value = self.value(operand)?;
        let span = value.span;
        if operator == "!" {
            let operand = self.condition(value, "D_OP_SCALAR", "the operand of `!`")?;
            return Ok(Value::new(fold::unary(UnaryOp::Not, operand, Int::I32), Type::INT, span));
        }
        let value = self.numeric(value)?;
        let int = self.integer_operand(&value, if operator == "~" { "D_OP_INT" } else { "D_OP_ARITH" }, operator)?;
        let int = common(int, int);
        let operand = fold::to_int(value.expr, carried(int));
        let expr = match operator {
            "-" => fold::unary(UnaryOp::Negate, operand, carried(int)),
            "~" => fold::unary(UnaryOp::Complement, operand, carried(int)),
            _ => operand,
        };
        Ok(Value::new(expr, Type::of(int), span))
    }

    pub(super) fn integer_operand(&self, value: &Value, tag: Tag, operator: &str) -> Checked<Int> {
        self.types().integer(value.ty).ok_or_else(|| {
            Diagnostic::new(tag, value.span, format!("`{operator}` needs an integer"))
                .remedy(format!("this is `{}`", self.type_name(value)))
        })
    }

    /// A value that is tested against zero.
    pub(super) fn condition(&mut self, value: Value, tag: Tag, role: &str) -> Checked<Expr> {
        let value = self.truth(value)?;
        if self.types().is_scalar(value.ty) {
            return Ok(value.expr);
        }
        let remedy = match value.ty {
            Type::STRING => "compare the string with `NULL` or with \"\"".into(),
            _ => format!("this is `{}`", self.type_name(&value)),
        };
        refuse(tag, value.span, format!("{role} must be an integer or a pointer"), remedy)
    }

    pub(super) fn binary(&mut self, operator: &str, left: &ast::Expr, right: &ast::Expr, span: Span) -> Checked<Value> {
        let tests_null = is_written_null(left) || is_written_null(right);
        let (left, right) = match (self.value(left), self.value(right)) {
            // In `tick-1()`, the call is the real mistake, and the unknown name only follows from it.
            (Err(_), Err(error)) if error.tag == "D_FUNC_IDENT" => return Err(error),
            (left, right) => (left?, right?),
        };
        let (left, right) = self.operands(operator, (left, right), tests_null)?;
        // An enumeration of the program's can be compared with a name.
        let has_name = left.ty == Type::STRING || right.ty == Type::STRING;
        let (left, right) =
            if has_name && operator != "," { (self.by_name(left), self.by_name(right)) } else { (left, right) };
        match operator {
            "," => self.sequence(left, right),
            "&&" => self.logical(LogicalOp::And, operator, left, right),
            "||" => self.logical(LogicalOp::Or, operator, left, right),
            "^^" => self.logical(LogicalOp::Xor, operator, left, right),
            "==" => self.compare(CompareOp::Equal, operator, left, right),
            "!=" => self.compare(CompareOp::NotEqual, operator, left, right),
            "<" => self.compare(CompareOp::Less, operator, left, right),
            "<=" => self.compare(CompareOp::LessOrEqual, operator, left, right),
            ">" => self.compare(CompareOp::Greater, operator, left, right),
            ">=" => self.compare(CompareOp::GreaterOrEqual, operator, left, right),
            "+" | "-" if [&left, &right].iter().any(|side| self.types().integer(side.ty).is_none()) => {
                self.pointer_arithmetic(operator, left, right)
            }
            _ => {
                let tag = if matches!(operator, "*" | "/") { "D_OP_ARITH" } else { "D_OP_INT" };
                let op = arithmetic_op(operator);
                let (a, b) =
                    (self.integer_operand(&left, tag, operator)?, self.integer_operand(&right, tag, operator)?);
                let int = result_of(op, a, b);
                // DTrace computes as C does, but gives the result no more width than its operands had.
                let ty =
                    Type::of(if matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight) { int } else { wider(a, b) });
                if matches!(op, BinaryOp::Divide | BinaryOp::Remainder)
                    && self.is_null(&right)
                    && self.is_literal(&right)
                {
                    return refuse("D_DIV_ZERO", right.span, "division by zero", "this is always 0");
                }
                Ok(Value::new(fold::binary(op, left.expr, right.expr, carried(int)), ty, span))
            }
        }
    }

    /// Whether the script spells the value out here. A zero from an inline or its argument may be guarded by a test, so
    /// dividing by it is left to run time.
    fn is_literal(&self, value: &Value) -> bool {
        !self.expanding && !matches!(value.form, Form::ReadOnly)
    }

    fn sequence(&mut self, first: Value, second: Value) -> Checked<Value> {
        for value in [&first, &second] {
            match value.form {
                Form::Misplaced(_) if value.ty == Type::VOID => {
                    return refuse("D_OP_ACT", value.span, "an action cannot be an operand of `,`", "end it with `;`");
                }
                Form::Misplaced(_) | Form::Aggregation(_) => {
                    return fail("D_OP_DYN", value.span, "an aggregation cannot be an operand of `,`");
                }
                _ => {}
            }
        }
        let mut prologue = Prologue::default();
        self.keep(&mut prologue, first.expr);
        Ok(Value::new(prologue.before(second.expr), second.ty, second.span))
    }

    fn logical(&mut self, op: LogicalOp, operator: &str, left: Value, right: Value) -> Checked<Value> {
        let (span, role) = (left.span, format!("an operand of `{operator}`"));
        let (left, right) = (self.condition(left, "D_OP_SCALAR", &role)?, self.condition(right, "D_OP_SCALAR", &role)?);
        Ok(Value::new(fold::logical(op, left, right), Type::INT, span))
    }

    pub(super) fn incompatible(&self, left: Type, operator: &str, right: Type, span: Span) -> Diagnostic {
        let types = self.types();
        let mixes = |text: Type, number: Type| text == Type::STRING && types.integer(number).is_some();
        let help = match () {
            _ if operator.starts_with('+') && types.is_text(left) && types.is_text(right) => {
                "`strjoin()` joins strings"
            }
            _ if mixes(left, right) || mixes(right, left) => {
                "`copyinstr()` reads the string at an address, and `lltostr()` makes one of a number"
            }
            _ if [left, right].contains(&Type::VOID_POINTER) => "cast the `void *` to a pointer to something",
            _ if types.is_scalar(left) && types.is_scalar(right) => "cast one to the type of the other",
            _ => "these do not go together",
        };
        let message = format!("incompatible types: `{}` {operator} `{}`", types.name(left), types.name(right));
        Diagnostic::new("D_OP_INCOMPAT", span, message).remedy(help)
    }

    /// The type at which two values meet, in a comparison or as the branches of `?:`.
    fn meet(&mut self, left: &Value, right: &Value) -> Option<Type> {
        if let Some((a, b)) = self.types().integer(left.ty).zip(self.types().integer(right.ty)) {
            return Some(Type::of(common(a, b)));
        }
        if !self.fits(left, right.ty) && !self.fits(right, left.ty) {
            return None;
        }
        let ty = if right.ty == Type::STRING
            || self.is_null(left)
            || left.ty == Type::VOID_POINTER && !self.is_null(right)
        {
            right.ty
        } else {
            left.ty
        };
        Some(if ty == Type::STRING { ty } else { self.decayed(ty) })
    }

    pub(super) fn carrier(&self, ty: Type) -> Repr {
        self.types().integer(ty).map_or(self.types().repr(ty), |int| Repr::Int(carried(int)))
    }

    fn compare(&mut self, op: CompareOp, operator: &str, left: Value, right: Value) -> Checked<Value> {
        let span = left.span.to(right.span);
        match self.meet(&left, &right) {
            Some(ty) if ty == Type::STRING || self.types().is_scalar(ty) => {
                Ok(Value::new(fold::compare(op, left.expr, right.expr, self.carrier(ty)), Type::INT, span))
            }
            _ => Err(self.incompatible(left.ty, operator, right.ty, span)),
        }
    }

    pub(super) fn conditional(
        &mut self,
        condition: &ast::Expr,
        then: &ast::Expr,
        otherwise: &ast::Expr,
        span: Span,
    ) -> Checked<Value> {
        let condition = self.value(condition)?;
        let Some(constant) = self.constant(&condition) else {
            let (then, otherwise) = (self.value(then)?, self.value(otherwise)?);
            return self.choice(condition, then, otherwise, span);
        };
        // As in DTrace, the branch that a constant rules out need not be valid. If it is, it has its say in the type.
        let (chosen, both) = if constant != 0 {
            let then = self.value(then)?;
            (then.clone(), self.dead_branch(otherwise).map(|otherwise| (then, otherwise)))
        } else {
            let (then, otherwise) = (self.dead_branch(then), self.value(otherwise)?);
            (otherwise.clone(), then.map(|then| (then, otherwise)))
        };
        Ok(both.and_then(|(then, otherwise)| self.choice(condition, then, otherwise, span).ok()).unwrap_or(chosen))
    }

    /// The value of a branch that never runs, if it has one. Its errors do not count, but it may declare variables.
    pub(super) fn dead_branch(&mut self, branch: &ast::Expr) -> Option<Value> {
        let outer = std::mem::replace(&mut self.tentative, true);
        let value = self.value(branch);
        self.tentative = outer;
        value.ok()
    }

    fn choice(&mut self, condition: Value, then: Value, otherwise: Value, span: Span) -> Checked<Value> {
        let condition = self.condition(condition, "D_OP_SCALAR", "the condition of `?:`")?;
        for branch in [&then, &otherwise] {
            match branch.form {
                Form::Misplaced(_) if branch.ty == Type::VOID => {
                    return refuse(
                        "D_OP_ACT",
                        branch.span,
                        "an action cannot be a branch of `?:`",
                        "use `if` and `else`",
                    );
                }
                Form::Misplaced(_) | Form::Aggregation(_) => {
                    return refuse(
                        "D_OP_DYN",
                        branch.span,
                        "an aggregation cannot be a branch of `?:`",
                        "use `if` and `else`",
                    );
                }
                _ => {}
            }
        }
        let (then, otherwise) = self.suited_to_each_other(then, otherwise)?;
        let both_void = (then.ty == Type::VOID && otherwise.ty == Type::VOID).then_some(Type::VOID);
        let ty = both_void.or_else(|| self.meet(&then, &otherwise));
        let ty = ty.ok_or_else(|| self.incompatible(then.ty, ":", otherwise.ty, span))?;
        let [then, otherwise] = [then, otherwise].map(|branch| fold::convert(branch.expr, self.carrier(ty)));
        Ok(Value::new(fold::conditional(condition, then, otherwise), ty, span))
    }

    /// The size of what `ty` points to, if it is a pointer or array and that is known.
    pub(super) fn stride(&self, ty: Type) -> Option<u64> {
        self.types().element(ty).map(|element| self.types().size(element).into()).filter(|size| *size != 0)
    }

    /// The address of element `index`.
    pub(super) fn offset(op: BinaryOp, base: Expr, index: Expr, stride: u64) -> Expr {
        fold::binary(op, base, fold::with_constant(BinaryOp::Multiply, index, stride), Int::U64)
    }

    fn pointer_arithmetic(&mut self, operator: &str, left: Value, right: Value) -> Checked<Value> {
        let span = left.span.to(right.span);
        let error = self.incompatible(left.ty, operator, right.ty, span);
        let swapped = operator == "+" && self.types().integer(left.ty).is_some();
        let (base, other) = if swapped { (right, left) } else { (left, right) };
        let Some(stride) = self.stride(base.ty).filter(|_| base.ty != Type::STRING) else { return Err(error) };
        let pointer = self.decayed(base.ty);
        if self.types().integer(other.ty).is_some() {
            let address = Self::offset(arithmetic_op(operator), self.convert(base, pointer), other.expr, stride);
            return Ok(Value::new(address, pointer, span));
        }
        if operator == "+" || self.stride(other.ty) != Some(stride) || !self.types_agree(base.ty, other.ty) {
            return Err(error);
        }
        let [base, other] = [base, other].map(|side| fold::convert(side.expr, ADDRESS));
        let bytes = fold::binary(BinaryOp::Subtract, base, other, Int::I64);
        Ok(Value::new(
            fold::binary(BinaryOp::Divide, bytes, fold::constant(stride, Int::I64), Int::I64),
            Type::LONG,
            span,
        ))
    }
}
