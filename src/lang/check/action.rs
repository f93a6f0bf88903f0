//! Actions: the calls that are statements.

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast;
use crate::lang::diagnostic::Tag;
use crate::lang::library::functions::{Act, Function};
use crate::lang::source::Span;
use crate::lang::tree::{Action, AggregationId, Expr, Int, Repr};
use crate::lang::types::Type;

impl Checker<'_> {
    pub(super) fn action(
        &mut self,
        function: &Function,
        act: Act,
        arguments: &[ast::Expr],
        span: Span,
    ) -> Checked<Action> {
        let mut values = self.arguments(function, arguments, span)?;
        let name = function.name;
        Ok(match act {
            Act::Trace | Act::Print
                if let Some(action) = self.program_trace(&values[0], &arguments[0], matches!(act, Act::Print)) =>
            {
                action
            }
            Act::Trace => {
                let value = self.shown(values.remove(0));
                Action::Trace(self.traced(value)?, self.source_text(&arguments[0]))
            }
            Act::Printf(sink) => self.printf(name, sink, values, arguments)?,
            Act::Printa => self.printa(values, span)?,
            Act::Print => self.print(values.remove(0))?,
            Act::Tracemem => self.tracemem(function, values)?,
            Act::Clear => Action::Clear(self.subject(name, "D_CLEAR_AGGARG", &values[0])?),
            Act::Denormalize => Action::Denormalize(self.subject(name, "D_NORMALIZE_AGGARG", &values[0])?),
            Act::Normalize => Action::Normalize {
                aggregation: self.subject(name, "D_NORMALIZE_AGGARG", &values[0])?,
                factor: self.passed(function, values).remove(1),
            },
            Act::Trunc => Action::Trunc {
                aggregation: self.subject(name, "D_TRUNC_AGGARG", &values[0])?,
                keep: self.passed(function, values).into_iter().nth(1).unwrap_or(fold::constant(0, Int::I64)),
            },
            Act::Setopt => {
                let mut strings = self.passed(function, values);
                Action::Setopt { name: strings.remove(0), value: strings.pop() }
            }
            Act::Ftruncate => Action::Ftruncate,
            Act::Stop => Action::Stop,
            Act::Exit => Action::Exit(self.passed(function, values).remove(0)),
            Act::Raise => Action::Raise(self.passed(function, values).remove(0)),
            Act::Speculate => Action::Speculate(self.passed(function, values).remove(0)),
            Act::Commit => Action::Commit(self.passed(function, values).remove(0)),
            Act::Discard => Action::Discard(self.passed(function, values).remove(0)),
        })
    }

    /// The aggregation that an action works on.
    pub(super) fn subject(&self, action: &str, tag: Tag, value: &Value) -> Checked<AggregationId> {
        match value.form {
            Form::Aggregation(id) => Ok(id),
            Form::Misplaced(_) => fail(tag, value.span, format!("`{action}()` needs the name of an aggregation")),
            _ => refuse(
                tag,
                value.span,
                format!("`{action}()` needs an aggregation"),
                format!("this is `{}`", self.type_name(value)),
            ),
        }
    }

    pub(super) fn traced(&self, value: Value) -> Checked<Expr> {
        match value.ty {
            Type::AGGREGATION => {
                refuse("D_TRACE_DYN", value.span, "`trace()` cannot show an aggregation", "use `printa()`")
            }
            _ if matches!(value.form, Form::Built) => refuse(
                "D_TRACE_DYN",
                value.span,
                "`trace()` cannot show a whole translation",
                "use `print()`, or name a member",
            ),
            _ if value.expr.repr == Repr::Void => {
                fail("D_TRACE_VOID", value.span, "`trace()` needs a value, and this has none")
            }
            _ => Ok(self.exact(value)),
        }
    }

    /// Checks `print`. Oracle's DTrace takes a pointer and illumos's takes the object itself, so both are accepted.
    pub(super) fn print(&mut self, value: Value) -> Checked<Action> {
        let (ty, span) = (value.ty, value.span);
        let shown = match self.types().element(ty) {
            Some(target) if self.types().is_pointer(ty) => target,
            _ if matches!(value.expr.repr, Repr::Bytes(_)) => ty,
            _ => {
                let remedy = format!("this is `{}`; use `trace()` or `printf()`", self.type_name(&value));
                return refuse("D_PROTO_ARG", span, "`print()` needs a pointer, a structure or an array", remedy);
            }
        };
        let size = self.types().size(shown);
        if size == 0 {
            let message = format!("`print()` does not know the size of `{}`", self.types().name(shown));
            return refuse("D_PRINT_SIZE", span, message, "cast this to a pointer to a defined type");
        }
        Ok(Action::Print { value: fold::convert(value.expr, Repr::Bytes(size)), shape: self.env.types.shape(shown) })
    }

    fn tracemem(&self, function: &Function, values: Vec<Value>) -> Checked<Action> {
        let (address, size) = (&values[0], &values[1]);
        if !self.types().is_scalar(address.ty) && !self.types().is_array(address.ty) {
            let remedy = format!("this is `{}`", self.type_name(address));
            return refuse("D_TRACEMEM_ADDR", address.span, "`tracemem()` needs an address or a pointer", remedy);
        }
        let Some(size @ 1..) = self.constant(size).and_then(|size| u32::try_from(size).ok()) else {
            let remedy = "give the most bytes here, and a length that varies as a third argument";
            return refuse(
                "D_TRACEMEM_SIZE",
                size.span,
                "the size in `tracemem()` must be a positive constant",
                remedy,
            );
        };
        let mut passed = self.passed(function, values);
        Ok(Action::Tracemem {
            address: fold::convert(passed.remove(0), ADDRESS),
            size,
            shown: passed.into_iter().nth(1),
        })
    }
}
