//! The walk over an expression, and its simplest kinds: constants, names, casts and `sizeof`.

use std::sync::Arc;

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{CONSEQUENCE, Checked, Checker, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax, Name};
use crate::lang::diagnostic::{Diagnostic, suggest};
use crate::lang::environment::{Symbol, spelt};
use crate::lang::library::{self, constants, functions, kernel};
use crate::lang::limits::{MAX_EXPANSION, MAX_NESTING};
use crate::lang::source::Span;
use crate::lang::tree::{BinaryOp, Expr, ExprKind, Int, Place, Repr, Scope};
use crate::lang::types::Type;

impl Checker<'_> {
    pub(super) fn value(&mut self, expr: &ast::Expr) -> Checked<Value> {
        let value = self.lazy(expr)?;
        self.settle(value)
    }

    pub(super) fn values(&mut self, exprs: &[ast::Expr]) -> Checked<Vec<Value>> {
        exprs.iter().map(|expr| self.value(expr)).collect()
    }

    /// Finishes a value that [`Checker::lazy`] gave: it takes out a bit-field, or makes a whole translation.
    pub(super) fn settle(&mut self, value: Value) -> Checked<Value> {
        match value.form.clone() {
            Form::Bits { shift, width } => Ok(self.extract(value, shift, width)),
            Form::Translated(translator) => self.translate_whole(value, &translator),
            _ => self.as_d_has_it(value),
        }
    }

    pub(super) fn extract(&self, holder: Value, shift: u8, width: u8) -> Value {
        let declared = self.types().bit_field(holder.ty).unwrap_or(Int::U64);
        let raised = fold::with_constant(BinaryOp::ShiftLeft, holder.expr, (64 - shift - width).into());
        let count = fold::constant((64 - width).into(), Int::I32);
        let lowered = fold::binary(BinaryOp::ShiftRight, raised, count, Int { bytes: 8, ..declared });
        if self.is_symbolic(holder.ty) {
            return Value::new(fold::convert(lowered, self.types().repr(holder.ty)), holder.ty, holder.span);
        }
        let promoted = if width < 32 { Int::I32 } else { declared };
        Value::new(fold::to_int(lowered, promoted), Type::of(promoted), holder.span)
    }

    /// Like [`Checker::value`], but the form may be `Bits` or `Translated`.
    pub(super) fn lazy(&mut self, expr: &ast::Expr) -> Checked<Value> {
        self.expanded += u32::from(self.expanding);
        if self.depth > 2 * MAX_NESTING || self.expanded > MAX_EXPANSION {
            let tag = if self.errors.iter().any(|error| error.tag == "D_LIMIT") { CONSEQUENCE } else { "D_LIMIT" };
            return refuse(
                tag,
                expr.span,
                "inlines and translators expand to too much",
                "keep a shared part in a variable",
            );
        }
        let value = self.deeper(|it| it.node(expr))?;
        let value = self.with_program_type(value)?;
        if let ExprKind::Load(Place::Variable(variable) | Place::Element(variable, _)) = &value.expr.kind {
            self.note_use(variable);
        }
        Ok(Value { span: expr.span, ..value })
    }

    fn node(&mut self, expr: &ast::Expr) -> Checked<Value> {
        let span = expr.span;
        match &*expr.kind {
            Syntax::Index(..) | Syntax::Member(..) if let Some(value) = self.program_argument(expr) => value,
            Syntax::Index(..) | Syntax::Member(..) if let Some(value) = self.fetched(expr) => value,
            Syntax::Integer(value, int) => Ok(Value::integer(*value, *int, span)),
            Syntax::String(bytes) => Ok(self.string(bytes, span)),
            Syntax::Name(scope, name) => self.name(*scope, name, span),
            Syntax::Aggregation(name) => self.aggregation(name, span),
            Syntax::Prefix("sizeof", operand) => self.sizeof_value(operand),
            Syntax::Prefix("stringof", operand) => self.stringof(operand),
            Syntax::Prefix("*", operand) => self.dereference(operand, span),
            Syntax::Prefix("&", operand) => self.address_of(operand),
            Syntax::Prefix(operator @ ("++" | "--"), operand) => self.step(operator, operand, false),
            Syntax::Postfix(operator, operand) => self.step(operator, operand, true),
            Syntax::Prefix(operator, operand) => self.unary(operator, operand),
            Syntax::Binary(operator, left, right) => self.binary(operator, left, right, span),
            Syntax::Assign("=", target, value) => self.assign(target, value, span),
            Syntax::Assign(operator, target, value) => self.compound(operator, target, value, span),
            Syntax::Conditional(condition, then, otherwise) => self.conditional(condition, then, otherwise, span),
            Syntax::Call(callee, arguments) => self.call(callee, arguments, span),
            Syntax::Index(base, keys) => self.index(base, keys, span),
            Syntax::Member(operator, base, member) => self.member(operator, base, member),
            Syntax::Cast(target, operand) => self.cast(target, operand, span),
            Syntax::SizeofType(target) => self.plain_type(target).and_then(|ty| self.sizeof(ty, span)),
            Syntax::Offsetof(record, member) => self.offsetof(record, member),
            Syntax::Xlate(output, input) => {
                let (output, input) = (self.plain_type(output)?, self.value(input)?);
                self.translate(output, input, span)
            }
        }
    }

    fn string(&self, bytes: &Arc<[u8]>, span: Span) -> Value {
        let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        let kept = &text[..text.len().min(self.settings.strsize as usize - 1)];
        Value::new(Expr { kind: ExprKind::String(kept.into()), repr: Repr::String }, Type::STRING, span)
            .with(Form::Text(text.into()))
    }

    pub(super) fn binding(&self, scope: Scope, name: &str) -> Option<&Value> {
        self.bindings.iter().find(|(bound, _)| scope == Scope::Global && **bound == *name).map(|(_, value)| value)
    }

    /// Whether assigning to the name would make a variable.
    pub(super) fn is_free(&self, scope: Scope, name: &Name) -> bool {
        let built_in =
            scope == Scope::Global && (library::is_reserved(name) || &**name == "NULL" || name.contains('`'));
        !built_in && self.binding(scope, name).is_none() && self.env.symbol(scope, name).is_none()
    }

    fn name(&mut self, scope: Scope, name: &Name, span: Span) -> Checked<Value> {
        if let Some(bound) = self.binding(scope, name) {
            return Ok(bound.clone());
        }
        let needs_keys = || {
            let name = spelt(scope, name);
            refuse(
                "D_IDENT_BADREF",
                span,
                format!("`{name}` is an array, used here as one value"),
                format!("write `{name}[...]`"),
            )
        };
        match self.env.symbol(scope, name) {
            Some(Symbol::Variable { variable, ty, keys }) if keys.is_empty() => {
                Ok(Value::new(fold::load(Place::Variable(variable.clone()), variable.repr), *ty, span)
                    .with(Form::Object))
            }
            Some(Symbol::Enumerator(value, int)) => Ok(Value::integer(*value as u64, *int, span)),
            Some(Symbol::Inline(inline)) if inline.parameters.is_empty() => {
                self.expand_inline(&inline.clone(), Vec::new(), span)
            }
            Some(_) => needs_keys(),
            None if scope != Scope::Global => Err(self.undefined(scope, name, span)),
            None if ["args", "uregs"].contains(&&**name) => needs_keys(),
            None if &**name == library::facts::DESCRIPTORS.0 && !self.tentative => needs_keys(),
            None if name.contains('`') => self.scoped_value(name, span).unwrap_or_else(|| self.built_in(name, span)),
            None => self.fact_variable(name, span).unwrap_or_else(|| self.built_in(name, span)),
        }
    }

    fn built_in(&mut self, name: &str, span: Span) -> Checked<Value> {
        self.fetches.untyped |= library::argument(name).map_or(0, |index| 1 << index);
        let read_only =
            |kind, ty| Ok(Value::new(Expr { kind, repr: self.types().repr(ty) }, ty, span).with(Form::ReadOnly));
        if let Some(index) = library::argument(name) {
            read_only(ExprKind::Argument(index), Type::LONG)
        } else if let Some((builtin, ty)) = library::variable(name) {
            read_only(ExprKind::Builtin(builtin), ty)
        } else if let Some(value) = constants::find(name) {
            Ok(Value::integer(value as u64, Int::I32, span))
        } else if functions::find(name).is_some() && library::is_reserved(name) {
            let remedy = format!("call it as `{name}(...)`, or give your variable another name");
            refuse("D_IDENT_BADREF", span, format!("`{name}` is a function, used here as a variable"), remedy)
        } else {
            Err(self.undefined(Scope::Global, name, span))
        }
    }

    pub(super) fn undefined(&self, scope: Scope, name: &str, span: Span) -> Diagnostic {
        let written = spelt(scope, name);
        let tag = match scope {
            _ if self.lost.contains(&written) && !self.errors.is_empty() => CONSEQUENCE,
            Scope::Global => "D_IDENT_UNDEF",
            _ => "D_VAR_UNDEF",
        };
        if let Some(instead) = kernel::instead_of(&written) {
            let message = format!("`{name}` belongs to the kernel or its symbols, and rdtrace sees only user programs");
            return Diagnostic::new(tag, span, message).remedy(instead);
        }
        let in_another_scope = [Scope::Global, Scope::Thread, Scope::Clause]
            .into_iter()
            .find(|other| self.env.symbol(*other, &name.into()).is_some())
            .map(|other| format!("did you mean `{}`?", spelt(other, name)));
        let help = match name.strip_prefix('@') {
            _ if tag == CONSEQUENCE || self.tentative => None,
            Some(_) => suggest(name, self.env.aggregations.iter().map(|known| format!("@{}", known.name))),
            None if self.env.externals.contains(name) => Some("D cannot reach what is declared `extern`".into()),
            None => in_another_scope.or_else(|| suggest(&written, self.env.variable_names())),
        };
        Diagnostic::new(tag, span, format!("`{written}` has not been declared or assigned"))
            .remedy(help.unwrap_or("an assignment to it must come earlier in the script".into()))
    }

    fn sizeof_value(&mut self, operand: &ast::Expr) -> Checked<Value> {
        let value = match self.lazy(operand) {
            Err(error) => return self.type_in_place_of(operand).map_or(Err(error), |ty| self.sizeof(ty, operand.span)),
            Ok(value) => value,
        };
        match &value.form {
            Form::Bits { .. } => fail("D_SIZEOF_BITFIELD", value.span, "`sizeof` cannot be applied to a bit-field"),
            Form::Text(text) => Ok(Value::integer(text.len() as u64 + 1, Int::U64, value.span)),
            _ => self.sizeof(value.ty, value.span),
        }
    }

    fn sizeof(&self, ty: Type, span: Span) -> Checked<Value> {
        match if ty == Type::STRING { self.settings.strsize - 1 } else { self.types().size(ty) } {
            0 => fail("D_SIZEOF_TYPE", span, format!("`{}` has no known size", self.types().name(ty))),
            size => Ok(Value::integer(size.into(), Int::U64, span)),
        }
    }

    fn stringof(&mut self, operand: &ast::Expr) -> Checked<Value> {
        let value = self.value(operand)?;
        let value = self.shown(value);
        let value = self.as_text(value)?;
        if !self.is_address(&value) {
            let message = format!("`stringof` cannot be applied to `{}`", self.type_name(&value));
            return refuse("D_STRINGOF_TYPE", value.span, message, "it takes an address, a pointer or an array");
        }
        Ok(Value::new(fold::convert(value.expr, Repr::String), Type::STRING, value.span))
    }

    /// An integer, pointer, array or string.
    fn is_address(&self, value: &Value) -> bool {
        self.types().integer(value.ty).is_some() || self.types().element(value.ty).is_some()
    }

    fn cast(&mut self, target: &ast::Parameter, operand: &ast::Expr, span: Span) -> Checked<Value> {
        let to = self.plain_type(target)?;
        if let Some(global) = self.untyped_global(operand, to) {
            return self.must_have_size(to, span).and_then(|()| self.settle(global));
        }
        let value = self.value(operand)?;
        let value = if to == Type::STRING { self.as_text(value)? } else { value };
        let value = self.cast_operand(value, to)?;
        let holds_address = self.types().repr(to) == ADDRESS || to == Type::LONG || to == Type::STRING;
        let allowed = match value.form {
            Form::Misplaced(_) | Form::Aggregation(_) => false,
            _ if to == value.ty || to == Type::VOID => true,
            _ if value.ty == Type::STRING => holds_address && !to.is_float(),
            _ => (self.types().is_scalar(to) || to == Type::STRING) && self.is_address(&value),
        };
        if !allowed {
            let message = format!("`{}` cannot be cast to `{}`", self.type_name(&value), self.types().name(to));
            let help = (value.ty == Type::STRING).then(|| "`strtoll()` reads the number in a string".into());
            return Err(Diagnostic::new("D_CAST_INVAL", span, message).help(help));
        }
        Ok(Value::new(self.convert(value, to), to, span))
    }
}
