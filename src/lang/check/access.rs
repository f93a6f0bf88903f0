//! Getting at the parts of things: `*`, `&`, `[]`, `.`, `->` and `offsetof`.

use super::fold::{self, ADDRESS};
use super::program_values::in_place;
use super::value::{Form, Value};
use super::{Checked, Checker, counted, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax, Ident};
use crate::lang::diagnostic::{Diagnostic, Tag, suggest, suggest_several};
use crate::lang::environment::{Symbol, spelt};
use crate::lang::library::kernel;
use crate::lang::source::Span;
use crate::lang::tree::{BinaryOp, Expr, ExprKind, Int, Place, Repr, Scope};
use crate::lang::types::{Def, Member, Type};

/// Whether an object lies in a variable of D's. In the target, C lets an array run past its declared length.
fn is_in_variable(expr: &Expr) -> bool {
    match &expr.kind {
        ExprKind::Load(Place::Variable(_) | Place::Element(..)) => matches!(expr.repr, Repr::Bytes(_)),
        ExprKind::Load(Place::Memory(address)) => matches!(expr.repr, Repr::Bytes(_)) && is_in_variable(address),
        ExprKind::Convert(inner) | ExprKind::Binary(BinaryOp::Add, inner, _) => is_in_variable(inner),
        _ => false,
    }
}

impl Checker<'_> {
    pub(super) fn object(&self, address: Expr, ty: Type, span: Span) -> Value {
        Value::new(fold::load(fold::memory(address), self.types().repr(ty)), ty, span).with(Form::Object)
    }

    /// What `pointer` points to, if that is something with a value.
    pub(super) fn pointee(&self, pointer: &Value) -> Checked<Type> {
        let span = pointer.span;
        match self.types().element(pointer.ty) {
            None => {
                let message = format!("`{}` is not a pointer", self.type_name(pointer));
                refuse("D_DEREF_NONPTR", span, message, "cast it to one, as in `*(int *)arg0`")
            }
            Some(Type::VOID) => {
                refuse("D_DEREF_VOID", span, "a `void *` points to no value", "cast it to another pointer")
            }
            Some(Type::FUNCTION) => fail("D_DEREF_FUNC", span, "a pointer to a function points to no value"),
            Some(target) if self.types().is_incomplete(target) => Err(self.incomplete("D_OP_INCOMPLETE", target, span)),
            Some(target) => Ok(target),
        }
    }

    pub(super) fn incomplete(&self, tag: Tag, ty: Type, span: Span) -> Diagnostic {
        let name = self.types().name(ty);
        let is_kernel =
            ["struct task_struct", "struct file", "struct sk_buff", "struct inode", "struct proc"].contains(&&*name);
        let error = |why: &str| Diagnostic::new(tag, span, format!("`{name}` {why}"));
        match is_kernel {
            _ if self.is_program_record(ty) => error(
                "is declared in the program's DWARF, but has no one definition there",
            )
            .remedy("cast it to the type of the module that defines it, or build with -fstandalone-debug if by clang"),
            true => {
                error("is a type of the kernel's, and rdtrace sees only user programs").remedy(kernel::INSTEAD_OF_TYPES)
            }
            false => {
                error("has not been defined").remedy("define it earlier in the script, or include its header with -C")
            }
        }
    }

    pub(super) fn dereference(&mut self, operand: &ast::Expr, span: Span) -> Checked<Value> {
        let pointer = self.lazy(operand)?;
        if matches!(pointer.form, Form::Translated(_)) {
            return Ok(Value { ty: self.pointee(&pointer)?, ..pointer });
        }
        let pointer = self.settle(pointer)?;
        let target = self.pointee(&pointer)?;
        Ok(self.object(fold::convert(pointer.expr, ADDRESS), target, span))
    }

    pub(super) fn address_of(&mut self, operand: &ast::Expr) -> Checked<Value> {
        let untyped = self.untyped_global(operand, Type::VOID);
        let Value { expr, ty, span, form } = untyped.map_or_else(|| self.lazy(operand), Ok)?;
        match (form, expr.kind) {
            (Form::Bits { .. }, _) => fail("D_ADDROF_BITFIELD", span, "a bit-field has no address"),
            (Form::Object, ExprKind::Load(Place::Memory(address))) => {
                Ok(Value::new(fold::writable(in_place(*address)), self.env.types.pointer_to(ty), span))
            }
            (Form::Object | Form::ReadOnly | Form::Fetched(..) | Form::Aggregation(_), _) => refuse(
                "D_ADDROF_VAR",
                span,
                "a variable of D's has no address",
                "copy its value into memory from `alloca()`",
            ),
            _ => fail("D_ADDROF_LVAL", span, "`&` needs something that lies in memory"),
        }
    }

    pub(super) fn index(&mut self, base: &ast::Expr, keys: &[ast::Expr], span: Span) -> Checked<Value> {
        match &*base.kind {
            Syntax::Name(scope, name) if self.binding(*scope, name).is_none() => {
                match self.array_symbol(*scope, name) {
                    Some(Symbol::Variable { variable, ty, keys: types }) if !types.is_empty() => {
                        let keys = self.values(keys)?;
                        let keys = self.fit_keys(&spelt(*scope, name), keys, &types, span)?;
                        let element = fold::load(Place::Element(variable.clone(), keys), variable.repr);
                        return Ok(Value::new(element, ty, span).with(Form::Object));
                    }
                    Some(Symbol::Inline(inline)) if !inline.parameters.is_empty() => {
                        let types: Vec<Type> = inline.parameters.iter().map(|(_, ty)| *ty).collect();
                        let keys = self.values(keys)?;
                        let keys = self.fit_keys(name, keys, &types, span)?;
                        return self.expand_inline(&inline, keys, span);
                    }
                    None if *scope == Scope::Global && &**name == "args" => return self.numbered_argument(keys, span),
                    None if *scope == Scope::Global && &**name == "uregs" => return self.register(keys, span),
                    _ => {}
                }
            }
            Syntax::Aggregation(_) => return self.value(base),
            _ => {}
        }
        let array = self.value(base)?;
        if let Some(element) = self.element(&array, keys, span) {
            return element;
        }
        let ([index], true) =
            (keys, self.types().element(array.ty).is_some() || !matches!(*base.kind, Syntax::Name(..)))
        else {
            let message =
                format!("`{}` is `{}`, not an associative array", self.source_text(base), self.type_name(&array));
            return fail(if keys.len() == 1 { "D_DEREF_NONPTR" } else { "D_ARR_BADREF" }, span, message);
        };
        let index = self.value(index)?;
        // C lets the operands change places.
        let (array, index) = if self.types().integer(array.ty).is_some() { (index, array) } else { (array, index) };
        if self.types().integer(index.ty).is_none() {
            return Err(self.incompatible(array.ty, "[]", index.ty, span));
        }
        let element = self.pointee(&array)?;
        let index = match *self.types().def(array.ty) {
            Def::Array(_, length @ 1..) if is_in_variable(&array.expr) => self.bounded(index, length)?,
            _ => index.expr,
        };
        let stride = self.types().size(element).into();
        Ok(self.object(Self::offset(BinaryOp::Add, array.expr, index, stride), element, span))
    }

    fn bounded(&self, index: Value, length: u32) -> Checked<Expr> {
        match self.constant(&index) {
            Some(known) if (0..length.into()).contains(&known) => Ok(index.expr),
            Some(known) if !self.expanding => {
                let remedy = format!("it has {}", counted(length as usize, "element"));
                refuse("D_ARR_BOUNDS", index.span, format!("index {known} is outside the array"), remedy)
            }
            _ => Ok(Expr {
                kind: ExprKind::Bounded(Box::new(fold::convert(index.expr, ADDRESS)), length),
                repr: ADDRESS,
            }),
        }
    }

    /// The text of `expr`, for a message. Within an expansion there is none, as the text lies elsewhere, perhaps in
    /// another source.
    pub(super) fn source_text(&self, expr: &ast::Expr) -> String {
        if self.expanding { "...".into() } else { self.source.text(expr.span).into() }
    }

    /// The type that an array or aggregation gets for a key from its first use.
    pub(super) fn key_type(&mut self, key: &Value) -> Checked<Type> {
        if key.expr.repr == Repr::Void {
            return fail("D_KEY_TYPE", key.span, format!("`{}` cannot be a key", self.type_name(key)));
        }
        if matches!(key.form, Form::Built) {
            return refuse("D_KEY_TYPE", key.span, "a whole translation cannot be a key", "name a member");
        }
        Ok(self.inferred(key))
    }

    pub(super) fn fit_keys(&mut self, name: &str, keys: Vec<Value>, types: &[Type], span: Span) -> Checked<Vec<Expr>> {
        if keys.len() != types.len() {
            let message = format!("`{name}` has {}, and is given {}", counted(types.len(), "key"), keys.len());
            return refuse("D_PROTO_LEN", span, message, "every use must have the keys of the first");
        }
        let fit = |(key, ty): (Value, &Type)| {
            let key = self.suited(key, *ty)?;
            self.key_type(&key)?;
            if self.fits(&key, *ty) {
                return Ok(self.convert(key, *ty));
            }
            let message = format!("this key of `{name}` must be `{}`", self.types().name(*ty));
            refuse("D_PROTO_ARG", key.span, message, format!("this is `{}`", self.type_name(&key)))
        };
        keys.into_iter().zip(types).map(fit).collect()
    }

    pub(super) fn member(&mut self, operator: &str, base: &ast::Expr, name: &Ident) -> Checked<Value> {
        if matches!(&*base.kind, Syntax::Name(Scope::Global, args) if &**args == "args" && self.binding(Scope::Global, args).is_none())
        {
            return self.named_argument(name);
        }
        let base = match self.lazy(base) {
            Err(error) if operator == "." => return self.packaged_global(base, name).ok_or(error),
            base => base?,
        };
        let record = match (operator, self.types().element(base.ty)) {
            // C++, Rust and Go do not all tell `.` from `->`, and neither does a debugger.
            (_, target) if self.is_program_record(target.unwrap_or(base.ty)) => target.unwrap_or(base.ty),
            (".", _) => base.ty,
            (_, Some(target)) if base.ty != Type::STRING => target,
            _ => {
                let remedy =
                    if self.types().is_record(base.ty) { "use `.`" } else { "cast it to a pointer to a structure" };
                return refuse(
                    "D_OP_PTR",
                    base.span,
                    format!("`->` needs a pointer, not `{}`", self.type_name(&base)),
                    remedy,
                );
            }
        };
        if !self.types().is_record(record) {
            let message = format!("`{}` is not a structure or union", self.types().name(record));
            let points_to_one = self.types().element(record).is_some_and(|target| self.types().is_record(target));
            return Err(Diagnostic::new("D_OP_SOU", base.span, message).help(points_to_one.then(|| "use `->`".into())));
        }
        if self.types().is_incomplete(record) {
            return Err(self.incomplete("D_OP_INCOMPLETE", record, base.span));
        }
        if let Some(length) = (&*name.name == "length").then(|| self.length(&base, record)).flatten() {
            return length;
        }
        let member = self.find_member(record, name, "D_TYPE_MEMBER")?;
        if let Form::Translated(translator) = &base.form {
            return self.translate_member(translator, base.expr, &member, name.span);
        }
        Ok(self.member_at(base.expr, &member, name.span))
    }

    /// Gives a member of a record. `base` is either the record or its address.
    pub(super) fn member_at(&self, base: Expr, member: &Member, span: Span) -> Value {
        let object = self.object(fold::with_constant(BinaryOp::Add, base, member.offset.into()), member.ty, span);
        match member.bits {
            Some((shift, width)) => object.with(Form::Bits { shift, width }),
            None => object,
        }
    }

    pub(super) fn find_member(&self, record: Type, name: &Ident, tag: Tag) -> Checked<Member> {
        let members = self.types().members(record);
        members.iter().find(|member| member.name == name.name).cloned().ok_or_else(|| {
            let names: Vec<&str> = members.iter().map(|member| &*member.name).collect();
            let names = [names, Vec::from_iter(self.contents(record).map(|_| "length"))].concat();
            let near = if self.is_program_record(record) {
                suggest_several(&name.name, &names)
            } else {
                suggest(&name.name, &names)
            };
            let error = Diagnostic::new(
                tag,
                name.span,
                format!("`{}` has no member `{}`", self.types().name(record), name.name),
            )
            .remedy(near.unwrap_or_else(|| format!("it has {}", names.join(", "))));
            Diagnostic { choices: names.into_iter().map(String::from).collect(), ..error }
        })
    }

    pub(super) fn offsetof(&mut self, record: &ast::Parameter, name: &Ident) -> Checked<Value> {
        let ty = self.plain_type(record)?;
        if self.types().members(ty).is_empty() {
            let message = format!("`offsetof` needs a defined structure or union, not `{}`", self.types().name(ty));
            return fail("D_OFFSETOF_TYPE", record.span, message);
        }
        match self.find_member(ty, name, "D_UNKNOWN")? {
            Member { bits: Some(_), .. } => fail("D_OFFSETOF_BITFIELD", name.span, "a bit-field has no offset"),
            Member { offset, .. } => Ok(Value::integer(offset.into(), Int::U64, name.span)),
        }
    }
}
