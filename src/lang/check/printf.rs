//! Whether a format fits the arguments of `printf`, or the keys of the aggregations in `printa`.

use std::sync::Arc;

use super::fold::{self, ADDRESS};
use super::value::{Form, Value};
use super::{Checked, Checker, counted, fail, refuse};
use crate::lang::ast;
use crate::lang::diagnostic::Diagnostic;
use crate::lang::fetch::Held;
use crate::lang::format::{Conversion, Count, Format, Piece};
use crate::lang::source::Span;
use crate::lang::tree::{Action, AggregationId, Expr, ExprKind, Int, Repr, Sink, SymbolStyle};
use crate::lang::types::Type;

fn is_float(letter: u8) -> bool {
    b"eEfgG".contains(&letter)
}

/// Whether the expression is `argN`. That has no type to say whether it holds a floating-point value.
fn is_untyped_argument(expr: &Expr) -> bool {
    matches!(expr.kind, ExprKind::Argument(_))
}

/// A constant under a bare `%s` or `%c` moves into the format. It is then the script's own text, which may hold an escape
/// sequence for the terminal or a whole command for `system`, while a traced string never can.
fn inline_constants(format: &mut Format, values: &mut Vec<(Expr, String)>) {
    let mut given = std::mem::take(values).into_iter();
    for piece in &mut format.pieces {
        let Piece::Conversion(conversion) = *piece else { continue };
        values.extend(given.by_ref().take(conversion.stars()));
        let Some(value) = given.next() else { return };
        let is_bare = |letter| conversion == Conversion { letter, ..Conversion::default() };
        match &value.0.kind {
            ExprKind::String(text) if is_bare(b's') && !text.contains(&0) => *piece = Piece::Text(text.to_vec()),
            ExprKind::Constant(code) if is_bare(b'c') => *piece = Piece::Text(vec![*code as u8]),
            _ => values.push(value),
        }
    }
}

impl Checker<'_> {
    fn format(&self, name: &str, value: &Value) -> Checked<Format> {
        let Form::Text(text) = &value.form else {
            let message = format!("the format of `{name}()` must be a string constant");
            return refuse("D_PRINTF_ARG_FMT", value.span, message, "put \"%s\" before it");
        };
        match (name, &**text) {
            ("freopen", b".") => fail("D_FREOPEN_INVALID", value.span, "`freopen()` cannot write to \".\""),
            (_, []) if name != "freopen" => {
                fail("D_PRINTF_FMT_EMPTY", value.span, format!("the format of `{name}()` is empty"))
            }
            _ => Format::parse(text).map_err(|(tag, message)| Diagnostic::new(tag, value.span, message)),
        }
    }

    pub(super) fn printf(
        &mut self,
        name: &str,
        sink: Sink,
        mut values: Vec<Value>,
        written: &[ast::Expr],
    ) -> Checked<Action> {
        let first = values.remove(0);
        let mut format = self.format(name, &first)?;
        let mut values = values.into_iter();
        let recorded = self.match_format(name, &format, first.span, &mut values)?;
        if let Some(extra) = values.next() {
            let message = format!("the format of `{name}()` takes only {}", counted(recorded.len(), "value"));
            return refuse("D_PRINTF_ARG_EXTRA", extra.span, message, "no conversion is left for this");
        }
        let mut recorded = recorded.into_iter().zip(written[1..].iter().map(|value| self.source_text(value))).collect();
        inline_constants(&mut format, &mut recorded);
        let (values, texts) = recorded.into_iter().unzip();
        Ok(Action::Printf { sink, format: Arc::new(format), values, texts })
    }

    /// Takes from `values` what each conversion needs, converted for recording.
    fn match_format(
        &mut self,
        name: &str,
        format: &Format,
        span: Span,
        values: &mut dyn Iterator<Item = Value>,
    ) -> Checked<Vec<Expr>> {
        let supply = if name == "printa" { "key" } else { "argument" };
        let mut recorded = Vec::new();
        for (number, conversion) in (1..).zip(format.conversions()) {
            let this = || format!("conversion {number} (`%{}`) of `{name}()`", char::from(conversion.letter));
            for _ in [conversion.width, conversion.precision].iter().filter(|count| **count == Some(Count::Argument)) {
                let Some(count) = values.next() else {
                    return fail("D_PRINTF_DYN_PROTO", span, format!("{} has no {supply} for its `*`", this()));
                };
                let count = self.numeric(count)?;
                if self.types().integer(count.ty).is_none() {
                    let remedy = format!("the {supply} is `{}`", self.type_name(&count));
                    return refuse(
                        "D_PRINTF_DYN_TYPE",
                        count.span,
                        format!("the `*` of {} needs an integer", this()),
                        remedy,
                    );
                }
                recorded.push(fold::to_int(count.expr, Int::I32));
            }
            let value = match conversion.aggregation {
                true if name == "printa" => Some(Value::integer(0, Int::I64, span)),
                true => {
                    return refuse(
                        "D_PRINTF_AGG_CONV",
                        span,
                        format!("{} has `@`", this()),
                        "only `printa()` shows aggregations",
                    );
                }
                false => values.next(),
            };
            let Some(value) = value else {
                let help = (name == "printa").then(|| "the aggregation's value is `%@d`".into());
                return Err(
                    Diagnostic::new("D_PRINTF_ARG_PROTO", span, format!("{} has no {supply}", this())).help(help)
                );
            };
            let value = match conversion.letter {
                b's' | b'S' => value,
                letter if is_float(letter) => self.fetched_as(value, Held::Float)?,
                _ => self.numeric(value)?,
            };
            let is_text = name != "printa" && matches!(conversion.letter, b's' | b'S');
            let value = if is_text { self.shown(value) } else { value };
            let value = if b"sS".contains(&conversion.letter) { self.by_name(value) } else { value };
            if let Err(wanted) = self.prints(conversion, &value) {
                let mut remedy = format!("the {supply} is `{}`", self.type_name(&value));
                if conversion.letter == b's' && self.types().integer(value.ty).is_some() {
                    remedy += "; use `%d`, or `copyinstr()` if it is the address of a string";
                }
                return refuse("D_PRINTF_ARG_TYPE", value.span, format!("{} needs {wanted}", this()), remedy);
            }
            if let (ExprKind::Argument(index), true) = (&value.expr.kind, is_float(conversion.letter)) {
                self.floats |= u16::from(value.ty != Type::DOUBLE) << index;
            }
            recorded.push(self.recorded(conversion.letter, value));
        }
        Ok(recorded)
    }

    /// Whether the conversion can print the value. The error says what the conversion wants instead.
    fn prints(&self, conversion: &Conversion, value: &Value) -> Result<(), &'static str> {
        let types = self.types();
        let is_address = types.is_scalar(value.ty) || types.is_array(value.ty);
        let (accepted, wanted) = match conversion.letter {
            b's' | b'S' => (types.is_text(value.ty), "a string"),
            b'k' => (value.ty == Type::STACK, "a stack"),
            b'a' | b'A' => (is_address || matches!(value.expr.repr, Repr::Symbol(_)), "an address or a symbol"),
            b'p' => (is_address, "a pointer or an integer"),
            letter if is_float(letter) => (
                matches!(value.ty, Type::FLOAT | Type::DOUBLE) || is_untyped_argument(&value.expr),
                "a `float`, a `double` or a probe's argument",
            ),
            _ => (types.is_scalar(value.ty), "an integer"),
        };
        if accepted { Ok(()) } else { Err(wanted) }
    }

    fn recorded(&self, letter: u8, value: Value) -> Expr {
        match letter {
            b's' | b'S' => fold::convert(value.expr, Repr::String),
            _ if matches!(value.expr.repr, Repr::Symbol(_)) => value.expr,
            b'A' => {
                let address = Box::new(fold::convert(value.expr, ADDRESS));
                Expr { kind: ExprKind::Symbol(address), repr: Repr::Symbol(SymbolStyle::Address) }
            }
            _ if self.types().is_array(value.ty) => fold::convert(value.expr, ADDRESS),
            _ if is_float(letter) && is_untyped_argument(&value.expr) => Expr { repr: Repr::Float, ..value.expr },
            _ => self.exact(value),
        }
    }

    pub(super) fn printa(&mut self, mut values: Vec<Value>, span: Span) -> Checked<Action> {
        let written = matches!(values[0].form, Form::Text(_)).then(|| values.remove(0));
        let format = written.as_ref().map(|written| self.format("printa", written)).transpose()?;
        let aggregations: Vec<AggregationId> =
            values.iter().map(|value| self.subject("printa", "D_PRINTA_AGGARG", value)).collect::<Checked<_>>()?;
        let Some(first) = aggregations.first().map(|id| self.signature(*id)) else {
            return refuse("D_PRINTA_PROTO", span, "`printa()` is given no aggregation", "name one after the format");
        };
        for (id, value) in aggregations.iter().zip(&values) {
            let keys = self.signature(*id);
            let tag = match keys.iter().zip(first).all(|(a, b)| self.types_agree(*a, *b)) {
                _ if keys.len() != first.len() => "D_PRINTA_AGGKEY",
                false => "D_PRINTA_AGGPROTO",
                true => continue,
            };
            let list = |keys: &[Type]| keys.iter().map(|key| self.types().name(*key)).collect::<Vec<_>>().join(", ");
            let remedy = format!("this has [{}], and the first has [{}]", list(keys), list(first));
            return refuse(tag, value.span, "the aggregations of one `printa()` must have the same keys", remedy);
        }
        if let Some((format, written)) = format.as_ref().zip(written) {
            let key = |ty: &Type| {
                Value::new(Expr { kind: ExprKind::Temporary(0), repr: self.types().repr(*ty) }, *ty, written.span)
            };
            let keys: Vec<_> = first.iter().map(key).collect();
            self.match_format("printa", format, written.span, &mut keys.into_iter())?;
        }
        Ok(Action::Printa { format: format.map(Arc::new), aggregations })
    }
}
