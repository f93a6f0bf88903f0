//! Assignment, `++` and `--`. Assigning to a new name declares it, with the type of the value.

use super::fold::{self, ADDRESS, Prologue};
use super::operator::{arithmetic_op, result_of};
use super::value::{Form, Value, carried, common};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax, Name};
use crate::lang::environment::spelt;
use crate::lang::source::Span;
use crate::lang::tree::{BinaryOp, CompareOp, Expr, ExprKind, Int, Place, Repr, Scope, Subroutine};
use crate::lang::types::Type;

/// The name, and any keys, of a target that could be a new variable.
fn variable_in(target: &ast::Expr) -> Option<(Scope, &Name, &[ast::Expr])> {
    match &*target.kind {
        Syntax::Name(scope, name) => Some((*scope, name, &[])),
        Syntax::Index(base, keys) if let Syntax::Name(scope, name) = &*base.kind => Some((*scope, name, keys)),
        _ => None,
    }
}

/// Whether an `int` may owe its size to a product, whose overflow is cut when it is stored, as in DTrace. Otherwise it
/// comes from a variable that holds 64 bits, as in `total = total + 1`.
fn has_product(expr: &Expr) -> bool {
    match &expr.kind {
        ExprKind::Load(_) | ExprKind::Convert(_) => false,
        ExprKind::Constant(value) => Int::I32.wrap(*value) != *value,
        ExprKind::Binary(BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Divide, a, b)
        | ExprKind::Conditional(_, a, b) => has_product(a) || has_product(b),
        _ => true,
    }
}

impl Checker<'_> {
    /// Checks the value that goes to `target`. If that fails, later uses of a new name are not worth reporting.
    fn assigned(&mut self, target: &ast::Expr, value: &ast::Expr) -> Checked<Value> {
        self.value(value)
            .inspect_err(|_| self.lost.extend(variable_in(target).map(|(scope, name, _)| spelt(scope, name))))
    }

    /// Checks `target`, first declaring it as a `ty` if it is new.
    fn target(&mut self, target: &ast::Expr, ty: Type) -> Checked<Value> {
        let Some((scope, name, keys)) = variable_in(target).filter(|(scope, name, _)| self.is_free(*scope, name))
        else {
            return self.lazy(target);
        };
        self.lost.insert(spelt(scope, name));
        if scope == Scope::Clause && !keys.is_empty() {
            let remedy = "use `self->`, or declare a C array such as `this int a[8];`";
            return refuse("D_ARR_LOCAL", target.span, "a `this->` variable cannot be an associative array", remedy);
        }
        let keys = self.values(keys)?;
        let mut types = Vec::new();
        for key in &keys {
            // A first use with a small integer must not cut the keys of the others.
            let ty = self.key_type(key)?;
            types.push(self.types().integer(ty).map_or(ty, |int| Type::of(Int { bytes: 8, ..int })));
        }
        if !self.is_free(scope, name) {
            return fail("D_IDENT_UNDEF", target.span, format!("`{name}` is first assigned inside its own keys"));
        }
        let keys = self.fit_keys(name, keys, &types, target.span)?;
        // An `int` has room for a `long`, so that a later input can widen it.
        let ty = self.settled_type(ty);
        let repr = self.carrier(ty);
        let variable = self.add_variable(scope, name, ty, repr, types);
        let place = if keys.is_empty() { Place::Variable(variable) } else { Place::Element(variable, keys) };
        Ok(Value::new(fold::load(place, repr), ty, target.span).with(Form::Object))
    }

    fn place(&self, mut target: Value, operator: &str) -> Checked<Place> {
        if let ExprKind::Load(Place::Memory(address)) = &mut target.expr.kind
            && super::program_values::root(address).is_some()
        {
            target.form = Form::ReadOnly;
        }
        match (target.form, target.expr.kind) {
            (Form::Object | Form::Bits { .. }, ExprKind::Load(Place::Memory(address))) => {
                Ok(fold::memory(fold::writable(*address)))
            }
            (Form::Object, ExprKind::Load(place)) => Ok(place),
            (Form::ReadOnly | Form::Fetched(..) | Form::Translated(_), _) => {
                refuse("D_OP_WRITE", target.span, format!("`{operator}` needs something writable"), "this is read-only")
            }
            _ => refuse("D_OP_LVAL", target.span, format!("`{operator}` needs a variable"), "this is only a value"),
        }
    }

    pub(super) fn assign(&mut self, target: &ast::Expr, value: &ast::Expr, span: Span) -> Checked<Value> {
        if super::aggregate::is_aggregation(target) {
            return refuse("D_OP_DYN", span, "aggregating gives no value", "make it a statement of its own");
        }
        let value = self.assigned(target, value)?;
        self.has_value(&value)?;
        let ty = self.inferred(&value);
        let mut target = self.target(target, ty)?;
        let value = self.suited(value, target.ty)?;
        let value = if self.types().is_array(target.ty) { value } else { self.keeping_null(value) };
        self.widen(&mut target, &value)?;
        self.store(target, value, span)
    }

    pub(super) fn has_value(&self, value: &Value) -> Checked<()> {
        match value.form {
            Form::Misplaced(function) => Err(super::call::misplaced(function, value.span)),
            Form::Aggregation(_) => {
                refuse("D_OP_DYN", value.span, "an aggregation cannot be read", "show it with `printa()`")
            }
            _ if value.expr.repr == Repr::Void => fail("D_OP_INCOMPAT", value.span, "this is `void`, and has no value"),
            _ => Ok(()),
        }
    }

    pub(super) fn store(&mut self, target: Value, value: Value, span: Span) -> Checked<Value> {
        let (ty, repr, form) = (target.ty, target.expr.repr, target.form.clone());
        let is_array = self.types().is_array(ty);
        if is_array && !(self.types().is_text(ty) && value.ty == Type::STRING) {
            return refuse("D_OP_ARRFUN", target.span, "an array cannot be assigned to", "copy it with `bcopy()`");
        }
        let is_id = matches!(repr, Repr::Stack | Repr::Symbol(_));
        let clears = (is_id || self.types().is_record(ty)) && self.is_null(&value);
        if !clears && !self.fits(&value, ty) {
            return Err(self.incompatible(ty, "=", value.ty, span));
        }
        let expr = match (self.place(target, "=")?, form) {
            (Place::Memory(address), Form::Bits { shift, width }) => {
                return Ok(self.change_bits(*address, ty, (shift, width), value, |_, new| new, false));
            }
            (place, _) if is_array => self.copy_text(place, ty, value.expr),
            (place, _) if clears && is_id => fold::store(place, Expr { kind: ExprKind::Constant(0), repr }, repr),
            (place, _) if clears => fold::store(place, value.expr, repr),
            (place, _)
                if matches!(value.ty, Type::LONG | Type::ULONG)
                    || value.ty == Type::INT && !has_product(&value.expr) =>
            {
                fold::store(place, fold::convert(value.expr, repr), repr)
            }
            (place, _) => fold::store(place, fold::convert(self.convert(value, ty), repr), repr),
        };
        Ok(Value::new(expr, if is_array { Type::STRING } else { ty }, span))
    }

    /// Copies as much of a string, with its NUL, as an array of characters holds.
    fn copy_text(&mut self, array: Place, ty: Type, text: Expr) -> Expr {
        let mut prologue = Prologue::default();
        let text = self.keep(&mut prologue, text);
        let length = fold::with_constant(BinaryOp::Add, fold::call(Subroutine::Strlen, vec![text.clone()], ADDRESS), 1);
        let length = self.keep(&mut prologue, length);
        let room = fold::constant(self.types().size(ty).into(), Int::U64);
        let count =
            fold::conditional(fold::compare(CompareOp::Less, length.clone(), room.clone(), ADDRESS), length, room);
        let to = fold::writable(fold::convert(fold::load(array, self.types().repr(ty)), ADDRESS));
        let from = fold::convert(text.clone(), ADDRESS);
        self.keep(&mut prologue, fold::call(Subroutine::Bcopy, vec![from, to, count], Repr::Void));
        prologue.before(text)
    }

    /// Sets a bit-field to `combine(old, operand)`.
    fn change_bits(
        &mut self,
        address: Expr,
        ty: Type,
        (shift, width): (u8, u8),
        operand: Value,
        combine: impl FnOnce(Expr, Expr) -> Expr,
        yields_old: bool,
    ) -> Value {
        let (repr, span) = (self.types().repr(ty), operand.span);
        let mut prologue = Prologue::default();
        let operand = self.keep(&mut prologue, operand.expr);
        let place = fold::memory(self.keep(&mut prologue, address));
        let holder = self.keep(&mut prologue, fold::load(place.clone(), repr));
        let old = self.extract(Value::new(holder.clone(), ty, span), shift, width);
        let mask = u64::MAX >> (64 - width) << shift;
        let new = fold::with_constant(BinaryOp::ShiftLeft, combine(old.expr.clone(), operand), shift.into());
        let (new, others) =
            (fold::with_constant(BinaryOp::And, new, mask), fold::with_constant(BinaryOp::And, holder, !mask));
        let merged = fold::convert(fold::binary(BinaryOp::Or, others, new, Int::U64), repr);
        let stored = self.keep(&mut prologue, fold::store(place, merged, repr));
        let result = if yields_old { old } else { self.extract(Value::new(stored, ty, span), shift, width) };
        Value { expr: prologue.before(result.expr), ..result }
    }

    /// `+=` and its kind.
    pub(super) fn compound(
        &mut self,
        operator: &str,
        target: &ast::Expr,
        value: &ast::Expr,
        span: Span,
    ) -> Checked<Value> {
        let value = self.assigned(target, value)?;
        let value = self.numeric(value)?;
        let new_type = self.types().integer(value.ty).map_or(Type::INT, |int| Type::of(common(int, int)));
        let mut target = self.target(target, new_type)?;
        let op = arithmetic_op(&operator[..operator.len() - 1]);
        // With the other operators, the width of the right operand does not show in the result.
        if matches!(op, BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply | BinaryOp::Or | BinaryOp::Xor) {
            self.widen(&mut target, &value)?;
        }
        if matches!(op, BinaryOp::Add | BinaryOp::Subtract) {
            if target.ty == Type::STRING || value.ty == Type::STRING {
                return Err(self.incompatible(target.ty, operator, value.ty, span));
            }
            self.steppable(&target, operator)?;
            if self.types().integer(value.ty).is_none() {
                let tag = if self.types().is_scalar(value.ty) && self.stride(value.ty).is_none() {
                    "D_OP_VFPTR"
                } else {
                    "D_OP_INCOMPAT"
                };
                return Err(crate::lang::Diagnostic { tag, ..self.incompatible(target.ty, operator, value.ty, span) });
            }
        } else {
            let tag = if matches!(op, BinaryOp::Multiply | BinaryOp::Divide) { "D_OP_ARITH" } else { "D_OP_INT" };
            self.integer_operand(&target, tag, operator)?;
            self.integer_operand(&value, tag, operator)?;
        }
        self.update(operator, op, target, value, false)
    }

    /// `++` and `--`.
    pub(super) fn step(&mut self, operator: &str, target: &ast::Expr, yields_old: bool) -> Checked<Value> {
        let target = self.target(target, Type::LONG)?;
        self.steppable(&target, operator)?;
        let one = Value::integer(1, Int::I32, target.span);
        self.update(operator, arithmetic_op(&operator[1..]), target, one, yields_old)
    }

    fn steppable(&self, target: &Value, operator: &str) -> Checked<()> {
        let this = || format!("this is `{}`", self.type_name(target));
        if !self.types().is_scalar(target.ty) {
            return refuse("D_OP_SCALAR", target.span, format!("`{operator}` needs an integer or a pointer"), this());
        }
        if self.types().is_pointer(target.ty) && self.stride(target.ty).is_none() {
            return refuse(
                "D_OP_VFPTR",
                target.span,
                format!("`{operator}` needs a pointer to something of known size"),
                this(),
            );
        }
        Ok(())
    }

    /// `target` is an integer, or a pointer that `op` moves; `value` is an integer.
    fn update(
        &mut self,
        operator: &str,
        op: BinaryOp,
        target: Value,
        mut value: Value,
        yields_old: bool,
    ) -> Checked<Value> {
        let (ty, repr, span, form) = (target.ty, target.expr.repr, target.span, target.form.clone());
        let int = |ty| self.types().integer(ty).unwrap_or(Int::U64);
        let within = result_of(op, int(ty), int(value.ty));
        let within = if repr == Repr::Int(Int::I64) { carried(within) } else { within };
        if let Some(stride) = self.stride(ty) {
            value.expr = fold::with_constant(BinaryOp::Multiply, value.expr, stride);
        }
        match (self.place(target, operator)?, form) {
            (Place::Memory(address), Form::Bits { shift, width }) => {
                let within = result_of(op, if width < 32 { Int::I32 } else { int(ty) }, int(value.ty));
                let combine = |old, operand| fold::binary(op, old, operand, within);
                Ok(self.change_bits(*address, ty, (shift, width), value, combine, yields_old))
            }
            (place, _) => {
                let value = Box::new(fold::to_int(value.expr, within));
                let kind = ExprKind::Update { place, op, value, within, yields_old };
                Ok(Value::new(Expr { kind, repr }, ty, span))
            }
        }
    }
}
