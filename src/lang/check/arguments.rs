//! `args[N]`, `args->name` and `uregs[N]`.

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{Checked, Checker, counted, fail, refuse};
use crate::lang::ast::{self, Ident};
use crate::lang::context::{Argument, ProbeArguments};
use crate::lang::diagnostic::{Diagnostic, suggest};
use crate::lang::library::constants;
use crate::lang::limits::MAX_ARGUMENTS;
use crate::lang::probe_type::ProbeType;
use crate::lang::source::Span;
use crate::lang::tree::{Builtin, CompareOp, Expr, ExprKind, Int, Repr, Subroutine};
use crate::lang::types::Type;

impl Checker<'_> {
    fn constant_index(&mut self, array: &str, keys: &[ast::Expr], span: Span) -> Checked<i128> {
        let [key] = keys else { return fail("D_PROTO_LEN", span, format!("`{array}[]` takes one index")) };
        let index = self.value(key)?;
        self.constant(&index).map_or_else(
            || fail("D_PROTO_ARG", key.span, format!("the index of `{array}[]` must be an integer constant")),
            Ok,
        )
    }

    pub(super) fn register(&mut self, keys: &[ast::Expr], span: Span) -> Checked<Value> {
        let index = self.constant_index("uregs", keys, span)?;
        let Some(register) = constants::register(index) else {
            return refuse(
                "D_REGS_IDX",
                span,
                format!("`uregs[]` has no register {index}"),
                "use a name such as `R_RAX` or `R_PC`",
            );
        };
        Ok(Value::new(Expr { kind: ExprKind::Register(register), repr: ADDRESS }, Type::ULONG, span)
            .with(Form::ReadOnly))
    }

    pub(super) fn numbered_argument(&mut self, keys: &[ast::Expr], span: Span) -> Checked<Value> {
        let index = self.constant_index("args", keys, span)?;
        self.argument(span, |probe, all| {
            usize::try_from(index).ok().and_then(|index| all.get(index)).cloned().ok_or_else(|| {
                let message =
                    format!("`{probe}` has {}, so there is no `args[{index}]`", counted(all.len(), "typed argument"));
                Diagnostic::new("D_ARGS_IDX", span, message)
                    .remedy("-lv lists a probe's arguments; `arg0` and its kind are untyped")
            })
        })
    }

    pub(super) fn named_argument(&mut self, name: &Ident) -> Checked<Value> {
        self.argument(name.span, |probe, all| {
            all.iter().find(|argument| argument.name.as_deref() == Some(&name.name)).cloned().ok_or_else(|| {
                let names: Vec<&str> = all.iter().filter_map(|argument| argument.name.as_deref()).collect();
                let listed = (!names.is_empty()).then(|| format!("it has {}", names.join(", ")));
                Diagnostic::new("D_ARGS_IDX", name.span, format!("`{probe}` has no argument called `{}`", name.name))
                    .help(suggest(&name.name, &names).or(listed))
            })
        })
    }

    /// The argument that `choose` picks, which must have one type in all of the clause's probes.
    fn argument(&mut self, span: Span, choose: impl Fn(&str, &[Argument]) -> Checked<Argument>) -> Checked<Value> {
        let mut chosen: Vec<(ProbeArguments, Argument)> = Vec::new();
        for description in &self.descriptions {
            let probes = self
                .context
                .arguments(description)
                .or_else(|why| refuse("D_ARGS_IDX", span, why, "`arg0` and its kind need no types"))?;
            for probe in probes {
                let argument = choose(&probe.probe, &probe.arguments)?;
                if let Some((first, theirs)) = chosen.first()
                    && (&theirs.ty, &theirs.translated) != (&argument.ty, &argument.translated)
                {
                    return differs(span, "type", first, &probe);
                }
                chosen.push((probe, argument));
            }
        }
        let is_readable = chosen.iter().all(|(_, argument)| argument.index < MAX_ARGUMENTS);
        let Some((_, Argument { ty, translated, index, .. })) = chosen.first().filter(|_| is_readable).cloned() else {
            return refuse(
                "D_ARGS_NONE",
                span,
                "`args` has no types here",
                "use it in a clause, on one of the first 12 arguments",
            );
        };
        let ty = self.argument_type(&ty, span)?;
        let raw = self.raw_argument(&chosen, span)?;
        let (expr, ty) = match self.types().repr(ty) {
            Repr::String => (fold::call(Subroutine::Copyinstr, vec![fold::convert(raw, ADDRESS)], Repr::String), ty),
            // The operand says how wide it is, and `printf` reads it accordingly.
            _ if ty.is_float() => (raw, Type::DOUBLE),
            repr @ Repr::Int(_) => (fold::convert(raw, repr), ty),
            _ => {
                return refuse(
                    "D_ARGS_TYPE",
                    span,
                    format!("a probe cannot pass a whole `{}`", self.types().name(ty)),
                    format!("read `arg{index}`"),
                );
            }
        };
        let value = Value::new(expr, ty, span).with(Form::ReadOnly);
        let Some(translated) = translated else { return Ok(value) };
        let output = self.argument_type(&translated, span)?;
        if self.translator(output, &value).is_none() && self.fits(&value, output) {
            return Ok(Value::new(self.convert(value, output), output, span).with(Form::ReadOnly));
        }
        self.translate(output, value, span).map_err(|error| Diagnostic { tag: "D_ARGS_XLATOR", ..error })
    }

    /// The `argN` that an argument is made from. System calls may have it in different places, as `open` and `openat` have
    /// `pathname`, and `probefunc` then decides. `chosen` is not empty.
    fn raw_argument(&self, chosen: &[(ProbeArguments, Argument)], span: Span) -> Checked<Expr> {
        let raw = |index| Expr { kind: ExprKind::Argument(index), repr: Repr::Int(Int::I64) };
        let text = |kind| Expr { kind, repr: Repr::String };
        let usual = chosen[0].1.index;
        let mut value = raw(usual);
        for (probe, Argument { index, .. }) in chosen.iter().filter(|(_, argument)| argument.index != usual) {
            let mut elsewhere = chosen.iter().filter(|(_, other)| other.index != *index).map(|(other, _)| other);
            let alike = elsewhere.find(|other| other.function.is_none() || other.function == probe.function);
            // Names that `strsize` cuts could not be told apart.
            let function = probe.function.as_ref().filter(|name| name.len() + 1 < self.settings.strsize as usize);
            let (Some(function), None) = (function, alike) else {
                return differs(span, "position", alike.unwrap_or(&chosen[0].0), probe);
            };
            let names = (ExprKind::Builtin(Builtin::ProbeFunction), ExprKind::String(function.as_bytes().into()));
            let is_it = fold::compare(CompareOp::Equal, text(names.0), text(names.1), Repr::String);
            value = fold::conditional(is_it, raw(*index), value);
        }
        Ok(value)
    }

    /// As in C, an array is passed as a pointer to its first element.
    fn argument_type(&mut self, ty: &ProbeType, span: Span) -> Checked<Type> {
        let ty = self.import(ty, span)?;
        Ok(if self.types().is_array(ty) { self.decayed(ty) } else { ty })
    }
}

fn differs<T>(span: Span, what: &str, one: &ProbeArguments, other: &ProbeArguments) -> Checked<T> {
    let message = format!("this argument has one {what} in `{}` and another in `{}`", one.probe, other.probe);
    refuse("D_ARGS_MULTI", span, message, "give each probe a clause of its own")
}
