//! Calls: prototypes, and the functions that give a value.

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{Checked, Checker, counted, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax};
use crate::lang::diagnostic::{Diagnostic, suggest};
use crate::lang::library::functions::{self, Does, FUNCTIONS, Function, Parameter};
use crate::lang::library::{self, kernel};
use crate::lang::source::Span;
use crate::lang::tree::{Expr, ExprKind, Int, Repr, Scope, Subroutine};
use crate::lang::types::Type;

/// The error for an action or aggregating function where a value is wanted.
pub fn misplaced(function: &Function, span: Span) -> Diagnostic {
    let name = function.name;
    let (what, remedy) = match function.does {
        Does::Aggregate(_) => ("an aggregating function", format!("assign it to an aggregation: `@ = {name}(...)`")),
        _ => ("an action", "make it a statement of its own".into()),
    };
    Diagnostic::new("D_CG_EXPR", span, format!("`{name}()` is {what}, and has no value")).remedy(remedy)
}

impl Checker<'_> {
    pub(super) fn callee(&self, callee: &ast::Expr) -> Checked<&'static Function> {
        let span = callee.span;
        let Syntax::Name(Scope::Global, name) = &*callee.kind else {
            return fail("D_FUNC_IDENT", span, "only a function's name can be called");
        };
        match functions::find(name) {
            Some(function) => Ok(function),
            None if self.env.symbol(Scope::Global, name).is_some() || library::is_reserved(name) => {
                fail("D_FUNC_IDKIND", span, format!("`{name}` is a variable, not a function"))
            }
            None if let Some(instead) = kernel::instead_of(name) => refuse(
                "D_FUNC_UNDEF",
                span,
                format!("`{name}()` works on the kernel, and rdtrace sees only user programs"),
                instead,
            ),
            None => {
                let help = suggest(name, FUNCTIONS.iter().map(|function| function.name));
                Err(Diagnostic::new("D_FUNC_UNDEF", span, format!("D has no function `{name}`")).help(help))
            }
        }
    }

    /// Checks the arguments against the prototype, and converts none.
    pub(super) fn arguments(
        &mut self,
        function: &Function,
        arguments: &[ast::Expr],
        span: Span,
    ) -> Checked<Vec<Value>> {
        let mut values = self.values(arguments)?;
        for (value, parameter) in values.iter_mut().zip(function.parameters) {
            if matches!(parameter, Parameter::Integer(_)) || matches!(function.does, Does::Aggregate(_)) {
                *value = self.numeric(value.clone())?;
            } else if *parameter == Parameter::Text {
                *value = self.by_name(value.clone());
            }
        }
        let (name, most) = (function.name, function.parameters.len());
        if values.len() < function.required || values.len() > most && !function.is_variadic() {
            let takes = match function.required {
                least if function.is_variadic() => format!("at least {}", counted(least, "argument")),
                least if least == most => counted(most, "argument"),
                least => format!("{least} to {most} arguments"),
            };
            return refuse(
                "D_PROTO_LEN",
                span,
                format!("`{name}()` takes {takes}"),
                format!("it is given {}", values.len()),
            );
        }
        for (number, (value, parameter)) in (1..).zip(values.iter().zip(function.parameters)) {
            if let Err(wanted) = self.accepts(*parameter, value) {
                let mut remedy = format!("this is `{}`", self.type_name(value));
                if *parameter == Parameter::Text && self.types().integer(value.ty).is_some() {
                    remedy += "; `copyinstr()` reads the string at an address";
                }
                return refuse(
                    "D_PROTO_ARG",
                    value.span,
                    format!("argument {number} of `{name}()` must be {wanted}"),
                    remedy,
                );
            }
        }
        if function.is_destructive() && !self.settings.destructive {
            let remedy = "allow it with -w or `#pragma D option destructive`";
            return refuse("D_DESTRUCTIVE", span, format!("`{name}()` is destructive"), remedy);
        }
        Ok(values)
    }

    /// Whether the parameter accepts the value. The error says what the parameter wants instead.
    fn accepts(&self, parameter: Parameter, value: &Value) -> Result<(), &'static str> {
        let types = self.types();
        let points_to_in6 =
            || types.element(value.ty).is_some_and(|to| to == Type::VOID || types.name(to) == "struct in6_addr");
        let (accepted, wanted) = match parameter {
            Parameter::Any => (true, ""),
            Parameter::Integer(_) => (types.integer(value.ty).is_some(), "an integer"),
            Parameter::Text => (self.fits(value, Type::STRING), "a string"),
            Parameter::Address => (types.is_scalar(value.ty) || string_argument(value).is_some(), "an address"),
            Parameter::Pointer | Parameter::Buffer => (self.fits(value, Type::VOID_POINTER), "a pointer"),
            Parameter::In6Address => (points_to_in6() || self.is_null(value), "a `struct in6_addr *`"),
        };
        if accepted { Ok(()) } else { Err(wanted) }
    }

    pub(super) fn pass(&self, value: Value, parameter: Parameter) -> Expr {
        match parameter {
            Parameter::Any => self.exact(value),
            Parameter::Integer(ty) => {
                let signed = self.types().integer(ty).is_some_and(|int| int.signed);
                fold::to_int(self.convert(value, ty), Int { bytes: 8, signed })
            }
            Parameter::Text => self.convert(value, Type::STRING),
            Parameter::Address => fold::convert(string_argument(&value).unwrap_or(value.expr), ADDRESS),
            Parameter::Pointer | Parameter::In6Address => fold::convert(value.expr, ADDRESS),
            Parameter::Buffer => fold::writable(fold::convert(value.expr, ADDRESS)),
        }
    }

    pub(super) fn call(&mut self, callee: &ast::Expr, arguments: &[ast::Expr], span: Span) -> Checked<Value> {
        let function = self.callee(callee)?;
        let values = self.arguments(function, arguments, span)?;
        let (kind, ty) = match function.does {
            Does::Action(_) => return Ok(Value::placeholder(Form::Misplaced(function), Type::VOID, span)),
            Does::Aggregate(_) => return Ok(Value::placeholder(Form::Misplaced(function), Type::AGGREGATION, span)),
            Does::Stack { mixed } => {
                let default = if mixed { self.settings.jstackframes } else { self.settings.ustackframes };
                (ExprKind::Stack { mixed, frames: self.frames(function, &values)?.or(default) }, Type::STACK)
            }
            Does::Symbol(ty) => (ExprKind::Symbol(Box::new(self.passed(function, values).remove(0))), ty),
            Does::Subroutine(Subroutine::InetNtoa6, ty) if values.len() == 2 => {
                (self.inet_ntoa6(function, values).kind, ty)
            }
            Does::Subroutine(subroutine, ty) => {
                self.within_scratch(subroutine, &values)?;
                if function.is_destructive() {
                    self.ordering.destructive(span)?;
                }
                (ExprKind::Call(subroutine, self.passed(function, values)), ty)
            }
        };
        Ok(Value::new(Expr { kind, repr: self.types().repr(ty) }, ty, span))
    }

    pub(super) fn passed(&self, function: &Function, values: Vec<Value>) -> Vec<Expr> {
        values.into_iter().zip(function.parameters).map(|(value, parameter)| self.pass(value, *parameter)).collect()
    }

    /// Oracle's second argument asks for the strict form, which is that of `inet_ntop`.
    fn inet_ntoa6(&mut self, function: &Function, values: Vec<Value>) -> Expr {
        let (mut passed, mut prologue) = (self.passed(function, values), fold::Prologue::default());
        let address = self.keep(&mut prologue, passed.remove(0));
        let family = fold::constant(libc::AF_INET6 as u64, Int::I64);
        let strict = fold::call(Subroutine::InetNtop, vec![family, address.clone()], Repr::String);
        let usual = fold::call(Subroutine::InetNtoa6, vec![address], Repr::String);
        prologue.before(fold::conditional(passed.remove(0), strict, usual))
    }

    /// The second argument sizes DTrace's buffer for the names of frames, which is not needed here.
    fn frames(&self, function: &Function, values: &[Value]) -> Checked<Option<u32>> {
        let name = function.name;
        if let Some(size) = values.get(1).filter(|size| self.constant(size).is_none_or(|size| size < 0)) {
            return fail(
                "D_USTACK_STRSIZE",
                size.span,
                format!("argument 2 of `{name}()` must be a constant, and not negative"),
            );
        }
        let Some(frames) = values.first() else { return Ok(None) };
        match self.constant(frames) {
            Some(count @ 1..) => Ok(Some(count.try_into().unwrap_or(u32::MAX))),
            _ => fail(
                "D_USTACK_FRAMES",
                frames.span,
                format!("the number of frames in `{name}()` must be a positive constant"),
            ),
        }
    }

    fn within_scratch(&self, subroutine: Subroutine, values: &[Value]) -> Checked<()> {
        if let (Subroutine::Alloca | Subroutine::Copyin, Some(size), limit) =
            (subroutine, values.last(), self.settings.scratchsize)
            && let Some(bytes) = self.constant(size).filter(|bytes| *bytes > limit.into())
        {
            let message = format!("{bytes} bytes do not fit in a `scratchsize` of {limit}");
            return refuse("D_ALLOCA_SIZE", size.span, message, "ask for less; the option goes up to 128k");
        }
        Ok(())
    }
}

/// The pointer behind an `args[N]` that is a string. Scripts written for DTrace see a `char *` there, and copy it in
/// themselves.
fn string_argument(value: &Value) -> Option<Expr> {
    match (&value.form, &value.expr.kind, value.expr.repr) {
        (Form::ReadOnly | Form::Fetched(..), ExprKind::Call(Subroutine::Copyinstr, arguments), Repr::String)
            if arguments.len() == 1 =>
        {
            Some(arguments[0].clone())
        }
        _ => None,
    }
}
