//! Inlines and translators: their definitions, and their expansion where they are used.

use std::sync::Arc;

use super::fold::{self, ADDRESS, Prologue};
use super::specify::Declared;
use super::value::{Form, Value};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, Ident, Name};
use crate::lang::diagnostic::Diagnostic;
use crate::lang::environment::{Inline, Symbol, Translator};
use crate::lang::source::Span;
use crate::lang::tree::{Expr, ExprKind, Int, Scope, Subroutine};
use crate::lang::types::{Member, Type};

impl Checker<'_> {
    /// Checks `body` with only `bindings` for local names.
    fn with_bindings(&mut self, bindings: Vec<(Name, Value)>, body: &ast::Expr) -> Checked<Value> {
        let outer = std::mem::replace(&mut self.bindings, bindings);
        let value = self.lazy(body);
        self.bindings = outer;
        value
    }

    /// Checks a body that was written elsewhere. An error in it is reported at `span`, where it is used.
    fn expansion(&mut self, bindings: Vec<(Name, Value)>, body: &ast::Expr, span: Span) -> Checked<Value> {
        let outer = std::mem::replace(&mut self.expanding, true);
        let value = self.with_bindings(bindings, body);
        self.expanding = outer;
        value.map(|value| Value { span, ..value }).map_err(|error| Diagnostic { span, ..error })
    }

    /// A stand-in for a parameter, which is used while the definition itself is checked.
    fn unknown(&self, name: &Name, ty: Type, span: Span) -> (Name, Value) {
        let expr = Expr { kind: ExprKind::Temporary(0), repr: self.types().repr(ty) };
        (name.clone(), Value::new(expr, ty, span).with(Form::ReadOnly))
    }

    /// The value of an inline or member that is declared to be a `ty`.
    fn declared_as(&mut self, value: Value, ty: Type) -> Checked<Value> {
        let span = value.span;
        match value.form {
            Form::Translated(_) | Form::Text(_) if value.ty == ty => return Ok(value),
            // DTrace makes no difference between a translation and a pointer to one.
            Form::Translated(ref translator)
                if [Some(ty), self.types().element(ty)].contains(&Some(translator.output)) =>
            {
                return Ok(Value { ty, ..value });
            }
            _ => {}
        }
        let value = self.settle(value)?;
        if !self.fits(&value, ty) {
            return Err(self.incompatible(ty, "=", value.ty, span));
        }
        let ty = match self.types().is_array(ty) {
            true if value.ty == ty => ty,
            true if self.types().is_text(ty) => Type::STRING,
            true => self.decayed(ty),
            false => ty,
        };
        Ok(Value::new(self.convert(value, ty), ty, span).with(Form::ReadOnly))
    }

    pub fn define_inline(&mut self, declared: &ast::Parameter, value: ast::Expr) -> Checked<()> {
        let Some(name) = &declared.declarator.name else {
            return fail("D_DECL_USELESS", declared.span, "the inline has no name");
        };
        let (class, base) = self.specifiers(&declared.specifiers)?;
        if let Some(class) = class {
            return fail("D_DECL_BADCLASS", declared.span, format!("an inline cannot be `{class}`"));
        }
        let Declared { ty, keys } = self.derive(base, &declared.declarator, declared.span)?;
        self.must_be_new(Scope::Global, name)?;
        if ty == Type::VOID || ty == Type::FUNCTION {
            return fail("D_DECL_VOIDOBJ", name.span, format!("the inline `{}` must have a value", name.name));
        }
        if self.types().is_incomplete(ty) {
            return Err(self.incomplete("D_DECL_INCOMPLETE", ty, declared.span));
        }
        let parameters: Vec<(Name, Type)> = keys.into_iter().map(|(name, ty)| (name.unwrap_or_default(), ty)).collect();
        let bindings = parameters.iter().map(|(name, ty)| self.unknown(name, *ty, declared.span)).collect();
        let checked = self.with_bindings(bindings, &value).and_then(|value| self.declared_as(value, ty));
        // An inline that reads `args` can be checked only in a clause.
        if let Err(error) = checked
            && error.tag != "D_ARGS_NONE"
        {
            self.lost.insert(name.name.to_string());
            return Err(error);
        }
        self.env.add_symbol(Scope::Global, &name.name, Symbol::Inline(Arc::new(Inline { ty, parameters, value })));
        Ok(())
    }

    pub(super) fn expand_inline(&mut self, inline: &Inline, arguments: Vec<Expr>, span: Span) -> Checked<Value> {
        let mut prologue = Prologue::default();
        let bind = |((name, ty), argument): (&(Name, Type), Expr)| {
            (name.clone(), Value::new(self.keep(&mut prologue, argument), *ty, span).with(Form::ReadOnly))
        };
        let bindings = inline.parameters.iter().zip(arguments).map(bind).collect();
        let value = self.expansion(bindings, &inline.value, span)?;
        let value = self.declared_as(value, inline.ty)?;
        Ok(Value { expr: prologue.before(value.expr), ..value })
    }

    pub fn define_translator(
        &mut self,
        output: &ast::Parameter,
        input: &ast::Parameter,
        members: Vec<(Ident, ast::Expr)>,
    ) -> Checked<()> {
        let (to, from) = (self.plain_type(output)?, self.plain_type(input)?);
        if self.types().is_incomplete(to) {
            return Err(self.incomplete("D_XLATE_SOU", to, output.span));
        }
        if !self.types().is_record(to) {
            return fail(
                "D_XLATE_SOU",
                output.span,
                format!("a translator makes a structure or union, not `{}`", self.types().name(to)),
            );
        }
        if self.env.translators.get(&to).is_some_and(|known| known.iter().any(|known| known.input == from)) {
            let message = format!(
                "there is already a translator from `{}` to `{}`",
                self.types().name(from),
                self.types().name(to)
            );
            return fail("D_XLATE_REDECL", output.span.to(input.span), message);
        }
        let parameter = input.declarator.name.as_ref().map(|name| name.name.clone());
        for (name, value) in &members {
            let member = self.find_member(to, name, "D_XLATE_MEMB")?;
            let bindings = parameter.iter().map(|name| self.unknown(name, from, input.span)).collect();
            let value = self.with_bindings(bindings, value)?;
            self.declared_as(value, member.ty).map_err(|error| Diagnostic { tag: "D_XLATE_INCOMPAT", ..error })?;
        }
        self.env.translators.entry(to).or_default().push(Arc::new(Translator {
            output: to,
            input: from,
            parameter,
            members,
        }));
        Ok(())
    }

    /// The translator to `output`, or to what it points to, that suits `input` best.
    pub(super) fn translator(&self, output: Type, input: &Value) -> Option<Arc<Translator>> {
        let known = self.env.translators.get(&self.types().element(output).unwrap_or(output))?;
        let exact = known.iter().find(|translator| translator.input == input.ty);
        exact.or_else(|| known.iter().find(|translator| self.fits(input, translator.input))).cloned()
    }

    pub(super) fn translate(&mut self, output: Type, input: Value, span: Span) -> Checked<Value> {
        let Some(translator) = self.translator(output, &input).filter(|_| !self.types().is_array(output)) else {
            let message =
                format!("there is no translator from `{}` to `{}`", self.type_name(&input), self.types().name(output));
            return refuse("D_XLATE_NONE", span, message, "define one with `translator`");
        };
        Ok(Value::new(self.convert(input, translator.input), output, span).with(Form::Translated(translator)))
    }

    pub(super) fn translate_member(
        &mut self,
        translator: &Translator,
        input: Expr,
        member: &Member,
        span: Span,
    ) -> Checked<Value> {
        let Some((_, body)) = translator.members.iter().rfind(|(name, _)| name.name == member.name) else {
            return fail("D_XLATE_NOCONV", span, format!("the translator gives no value to `{}`", member.name));
        };
        let mut prologue = Prologue::default();
        let input = Value::new(self.keep(&mut prologue, input), translator.input, span).with(Form::ReadOnly);
        let bindings = translator.parameter.iter().map(|name| (name.clone(), input.clone())).collect();
        let value = self.expansion(bindings, body, span)?;
        let value = self.declared_as(value, member.ty)?;
        Ok(Value { expr: prologue.before(value.expr), ..value })
    }

    /// Builds the whole output in scratch memory. Members that the translator leaves out are zero.
    pub(super) fn translate_whole(&mut self, value: Value, translator: &Translator) -> Checked<Value> {
        let Value { expr: input, ty, span, .. } = value;
        let mut prologue = Prologue::default();
        let input = self.keep(&mut prologue, input);
        let size = fold::constant(self.types().size(translator.output).into(), Int::U64);
        let output = self.keep(&mut prologue, fold::call(Subroutine::Alloca, vec![size], ADDRESS));
        let mut stores = Vec::new();
        for (name, _) in &translator.members {
            let member = self.find_member(translator.output, name, "D_XLATE_MEMB")?;
            let value = self.translate_member(translator, input.clone(), &member, span)?;
            let value = self.deeper(|it| it.settle(value))?;
            let target = self.member_at(output.clone(), &member, span);
            stores.push(match target.expr.kind {
                ExprKind::Load(place) if value.ty == member.ty && member.bits.is_none() => {
                    fold::store(place, value.expr, target.expr.repr)
                }
                _ => self.store(target, value, span)?.expr,
            });
        }
        let spare = self.temporary();
        if let Some(all) = fold::in_order(spare, stores) {
            prologue.keep(spare, all);
        }
        Ok(Value::new(prologue.before(fold::convert(output, self.types().repr(ty))), ty, span).with(Form::Built))
    }
}
