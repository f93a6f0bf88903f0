//! The traced program's own variables: `args` where DWARF describes a site, and ``module`name``.
//!
//! Each is an object at an address that is a [`Hole`], since only a site can tell where it is.

use super::fold::{self, ADDRESS};
use super::program_types::explained;
use super::value::{Form, Value};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax, Ident};
use crate::lang::program::{Scoped, Sought, Typed};
use crate::lang::source::Span;
use crate::lang::tree::{BinaryOp, Expr, ExprKind, Place, Repr, Scope};
use crate::lang::types::Type;
use crate::vm::{Hole, Part, Selector};

fn hole(hole: Hole) -> Expr {
    Expr { kind: ExprKind::Hole(hole.into()), repr: ADDRESS }
}

/// The hole from which an address is worked out without reading any pointer.
pub fn root(address: &mut Expr) -> Option<&mut Hole> {
    let is_object = matches!(address.repr, Repr::Bytes(_));
    match &mut address.kind {
        ExprKind::Hole(hole) => Some(hole),
        ExprKind::Binary(BinaryOp::Add, base, _) | ExprKind::Convert(base) => root(base),
        ExprKind::Load(Place::Memory(base)) if is_object => root(base),
        _ => None,
    }
}

/// Has the address be the program's own, where a copy's would otherwise do.
pub fn in_place(mut address: Expr) -> Expr {
    if let Some(Hole::Variable { part, .. }) = root(&mut address) {
        *part = Part::Address;
    }
    address
}

/// The module and the name, if `name` has both.
pub fn split(name: &str) -> Option<(&str, &str)> {
    name.split_once('`').filter(|(module, name)| !module.is_empty() && !name.is_empty())
}

impl Checker<'_> {
    fn selector(&mut self, expr: &ast::Expr) -> Option<Selector> {
        let (Syntax::Member(_, base, _) | Syntax::Index(base, _)) = &*expr.kind else { return None };
        let is_args = matches!(&*base.kind, Syntax::Name(Scope::Global, name) if &**name == "args");
        match &*expr.kind {
            _ if !is_args || self.binding(Scope::Global, "args").is_some() => None,
            Syntax::Member(_, _, name) => Some(Selector::Name(name.name.to_string())),
            Syntax::Index(_, keys) if keys.len() == 1 => {
                let position = self.value(&keys[0]).ok().and_then(|key| self.constant(&key))?;
                Some(Selector::Position(position.try_into().ok()?))
            }
            _ => None,
        }
    }

    /// The value of `expr`, if it is `args->name` or `args[N]` and DWARF has the say at the clause's probes.
    pub(super) fn program_argument(&mut self, expr: &ast::Expr) -> Option<Checked<Value>> {
        let (selector, span) = (self.selector(expr)?, expr.span);
        let answers = Vec::from_iter(self.descriptions.iter().map(|it| self.context.variable(it, &selector)));
        let is_raw = |answer: &Option<Result<_, crate::lang::Untyped>>| match answer {
            Some(Err(untyped)) => untyped.is_undescribed && matches!(selector, Selector::Position(_)),
            _ => false,
        };
        if answers.iter().all(Option::is_none) || answers.iter().any(is_raw) {
            return None;
        }
        let mut common: Option<Typed> = None;
        for answer in answers {
            match answer {
                Some(Err(untyped)) => return Some(Err(explained("D_ARGS_IDX", span, &untyped.why))),
                Some(Ok(typed)) if common.as_ref().is_none_or(|it| it.digest == typed.digest) => common = Some(typed),
                _ => {
                    let message = format!("`{selector}` does not have one type in all the probes of this clause");
                    return Some(refuse("D_ARGS_MULTI", span, message, "give each probe a clause of its own"));
                }
            }
        }
        let Typed { form, digest } = common?;
        let address = hole(Hole::Variable { selector, digest, part: Part::Bytes });
        Some(self.program_type(form, span).map(|ty| self.object(address, ty, span)))
    }

    /// `None` if the name has no module, or no process is named in which to look for that.
    fn scoped(&mut self, name: &str, sought: Sought, span: Span) -> Option<Checked<Scoped>> {
        let (module, name) = split(name)?;
        let tag = if sought == Sought::Value { "D_IDENT_UNDEF" } else { "D_UNKNOWN" };
        Some(self.context.scoped(module, name, sought)?.map_err(|why| explained(tag, span, &why)))
    }

    pub(super) fn scoped_type(&mut self, Ident { name, span }: &Ident, sought: Sought) -> Option<Checked<Type>> {
        self.scoped(name, sought, *span).map(|scoped| match scoped? {
            Scoped::Type(form) => self.program_type(form, *span),
            _ => fail("D_UNKNOWN", *span, format!("`{name}` is not a type")),
        })
    }

    pub(super) fn scoped_value(&mut self, name: &str, span: Span) -> Option<Checked<Value>> {
        self.scoped(name, Sought::Value, span).map(|scoped| match scoped? {
            Scoped::Global(global, Ok(form)) => {
                self.program_type(form, span).map(|ty| self.object(hole(Hole::Global(global)), ty, span))
            }
            Scoped::Global(_, Err(why)) => {
                let (cause, remedy) = why.split_once("; ").unwrap_or((&why, "build it with -g"));
                let message = format!("the type of {name} is not known, because {cause}");
                refuse(
                    "D_SYM_NOTYPES",
                    span,
                    message,
                    format!("give it one with a cast, as in (int){name}, or {remedy}"),
                )
            }
            Scoped::Constant(bits, form) => {
                let ty = self.program_type(form, span)?;
                let Repr::Int(int) = self.types().repr(ty) else {
                    return fail("D_IDENT_UNDEF", span, format!("the compiler did not keep {name}"));
                };
                Ok(Value::new(fold::constant(bits, int), ty, span).with(Form::ReadOnly))
            }
            Scoped::Type(_) => fail("D_IDENT_UNDEF", span, format!("`{name}` is a type")),
        })
    }

    /// The value of ``module`package.name``, which is how Go writes a global, if that is what a member is.
    pub(super) fn packaged_global(&mut self, base: &ast::Expr, member: &Ident) -> Option<Value> {
        let Syntax::Name(Scope::Global, package) = &*base.kind else { return None };
        self.scoped_value(&format!("{package}.{}", member.name), member.span)?.ok()
    }

    /// The type that `operand` names, if it is ``module`name`` where either a type or a value could stand.
    pub(super) fn type_in_place_of(&mut self, operand: &ast::Expr) -> Option<Type> {
        let Syntax::Name(Scope::Global, name) = &*operand.kind else { return None };
        self.scoped_type(&Ident { name: name.clone(), span: operand.span }, Sought::Typedef)?.ok()
    }

    /// What `operand` is when it is read as a `ty`, if it is a global that has a symbol and no type.
    pub(super) fn untyped_global(&mut self, operand: &ast::Expr, ty: Type) -> Option<Value> {
        let Syntax::Name(Scope::Global, name) = &*operand.kind else { return None };
        let Ok(Scoped::Global(global, Err(_))) = self.scoped(name, Sought::Value, operand.span)? else { return None };
        Some(self.object(hole(Hole::Global(global)), ty, operand.span))
    }
}
