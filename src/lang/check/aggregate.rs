//! `@name[keys] = function(...)`. The first such statement fixes an aggregation's keys, function and parameters.

use super::fold;
use super::value::{Form, Value, common};
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, ExprKind as Syntax, Name};
use crate::lang::diagnostic::Tag;
use crate::lang::library::functions::{Aggregating, Does};
use crate::lang::source::Span;
use crate::lang::tree::{Aggregation, AggregationId, Aggregator, Expr, Int, Key, Scope, Statement};
use crate::lang::types::Type;

pub fn is_aggregation(target: &ast::Expr) -> bool {
    match &*target.kind {
        Syntax::Aggregation(_) => true,
        Syntax::Index(base, _) => is_aggregation(base),
        _ => false,
    }
}

impl Checker<'_> {
    pub(super) fn aggregation(&self, name: &Name, span: Span) -> Checked<Value> {
        match self.env.visible_aggregation(name) {
            Some(id) => Ok(Value::placeholder(Form::Aggregation(id), Type::AGGREGATION, span)),
            None => Err(self.undefined(Scope::Global, &format!("@{name}"), span)),
        }
    }

    pub(super) fn signature(&self, id: AggregationId) -> &[Type] {
        &self.env.known_aggregations[&id].key_types
    }

    pub(super) fn aggregate(&mut self, target: &ast::Expr, call: &ast::Expr) -> Checked<Statement> {
        let (name, written_keys) = match &*target.kind {
            Syntax::Aggregation(name) => (name, &[][..]),
            Syntax::Index(base, keys) if let Syntax::Aggregation(name) = &*base.kind => (name, &keys[..]),
            _ => return refuse("D_AGG_MDIM", target.span, "an aggregation has one list of keys", "write `@a[x, y]`"),
        };
        let known = self.env.own_aggregation(name);
        if known.is_none() {
            self.lost.insert(format!("@{name}"));
        }
        let keys = Vec::from_iter(self.values(written_keys)?.into_iter().map(|key| self.shown(key)));
        let keys = Vec::from_iter(keys.into_iter().map(|key| self.by_name(key)));
        if let Some(key) = keys.iter().find(|key| self.is_true_float(key)) {
            return refuse(
                "D_KEY_TYPE",
                key.span,
                "a floating-point number cannot be a key",
                "print it with `printf()`",
            );
        }
        let (function, kind, arguments) = match &*call.kind {
            Syntax::Call(callee, arguments)
                if let function = self.callee(callee)?
                    && let Does::Aggregate(kind) = function.does =>
            {
                (function, kind, arguments)
            }
            _ => {
                self.value(call)?;
                let remedy =
                    "use `count()`, `sum()`, `avg()`, `min()`, `max()`, `stddev()` or one of the `quantize()` family";
                return refuse(
                    "D_AGG_FUNC",
                    call.span,
                    format!("`@{name}` must be assigned an aggregating function"),
                    remedy,
                );
            }
        };
        let values = self.arguments(function, arguments, call.span)?;
        let scalar = |index: usize, tag: Tag| -> Checked<Option<Expr>> {
            let role = || format!("argument {} of `{}()`", index + 1, function.name);
            let Some(value) = values.get(index) else { return Ok(None) };
            if !self.types().is_scalar(value.ty) {
                return refuse(
                    tag,
                    value.span,
                    format!("{} must be an integer", role()),
                    format!("this is `{}`", self.type_name(value)),
                );
            }
            Ok(Some(fold::to_int(value.expr.clone(), Int::I64)))
        };
        let value = scalar(0, "D_AGG_SCALAR")?;
        let (aggregator, increment) = match kind {
            Aggregating::Count => (Aggregator::Count, None),
            Aggregating::Sum => (Aggregator::Sum, None),
            Aggregating::Min => (Aggregator::Min, None),
            Aggregating::Max => (Aggregator::Max, None),
            Aggregating::Avg => (Aggregator::Avg, None),
            Aggregating::Stddev => (Aggregator::Stddev, None),
            Aggregating::Quantize => (Aggregator::Quantize, scalar(1, "D_PROTO_ARG")?),
            Aggregating::Lquantize => (self.linear(&values)?, scalar(4, "D_PROTO_ARG")?),
            Aggregating::Llquantize => (self.log_linear(&values)?, scalar(5, "D_PROTO_ARG")?),
        };
        let aggregation = known.unwrap_or(self.env.aggregations.len() as AggregationId);
        if known.is_none() {
            let types: Vec<Type> = keys.iter().map(|key| self.key_type(key)).collect::<Checked<_>>()?;
            let key = |(ty, written): (&Type, &ast::Expr)| Key {
                repr: self.types().repr(*ty),
                text: self.source_text(written),
            };
            let aggregation = Aggregation {
                id: aggregation,
                name: name.to_string(),
                function: aggregator,
                keys: types.iter().zip(written_keys).map(key).collect(),
                value_text: arguments.first().map(|value| self.source_text(value)).unwrap_or_default(),
            };
            self.env.add_aggregation(aggregation, types);
        }
        same_function(name, self.env.aggregations[aggregation as usize].function, aggregator, call.span)?;
        self.widen_keys(aggregation, name, &keys)?;
        let types = self.signature(aggregation).to_vec();
        let keys = self.fit_keys(&format!("@{name}"), keys, &types, target.span)?;
        Ok(Statement::Aggregate { aggregation, keys, value, increment })
    }

    /// After `@[0]`, `@[arg0]` must not be cut to an `int`. Integers are held in 64 bits whatever their type, so the
    /// statements already checked stay right when a key's type grows.
    fn widen_keys(&mut self, id: AggregationId, name: &Name, keys: &[Value]) -> Checked<()> {
        let env = &mut *self.env;
        let Some(known) = env.known_aggregations.get_mut(&id) else { return Ok(()) };
        for ((ty, described), key) in known.key_types.iter_mut().zip(&mut env.aggregations[id as usize].keys).zip(keys)
        {
            let Some((old, new)) = env.types.integer(*ty).zip(env.types.integer(key.ty)) else { continue };
            if new.bytes <= old.bytes
                || fold::value_of(&key.expr) == fold::value_of(&fold::to_int(key.expr.clone(), old))
                    && fold::value_of(&key.expr).is_some()
            {
                continue;
            }
            if id < self.first_aggregation {
                let message =
                    format!("this key of `@{name}` is `{}`, which is too narrow for this value", env.types.name(*ty));
                return refuse("D_PROTO_ARG", key.span, message, "cast the value, or use another aggregation");
            }
            *ty = Type::of(common(old, new));
            described.repr = env.types.repr(*ty);
        }
        Ok(())
    }

    /// Reads a constant parameter that must fit in a `T`. The first tag is for a value that is not constant, and the
    /// second for one that does not fit.
    fn parameter<T: TryFrom<i128>>(&self, value: &Value, what: &str, tags: [Tag; 2]) -> Checked<T> {
        let Some(known) = self.constant(value) else {
            return fail(tags[0], value.span, format!("the {what} must be an integer constant"));
        };
        T::try_from(known).or_else(|_| {
            let range = if size_of::<T>() == 2 { "from 0 to 65535" } else { "a signed 32-bit integer" };
            refuse(tags[1], value.span, format!("the {what} must be {range}"), format!("this is {known}"))
        })
    }

    fn step_parameter(&self, value: &Value, what: &str, tags: [Tag; 2]) -> Checked<u16> {
        if self.constant(value).is_none_or(|step| step <= 0) {
            return fail(tags[0], value.span, format!("the {what} must be a positive integer constant"));
        }
        self.parameter(value, what, tags)
    }

    fn linear(&self, values: &[Value]) -> Checked<Aggregator> {
        let base: i32 =
            self.parameter(&values[1], "base of `lquantize()`", ["D_LQUANT_BASETYPE", "D_LQUANT_BASEVAL"])?;
        let limit: i32 =
            self.parameter(&values[2], "limit of `lquantize()`", ["D_LQUANT_LIMTYPE", "D_LQUANT_LIMVAL"])?;
        let span = values[1].span.to(values[values.len().min(4) - 1].span);
        if limit < base {
            return fail("D_LQUANT_MISMATCH", span, "the base of `lquantize()` must be less than its limit");
        }
        let step = |step| self.step_parameter(step, "step of `lquantize()`", ["D_LQUANT_STEPTYPE", "D_LQUANT_STEPVAL"]);
        let step = values.get(3).map_or(Ok(1), step)?;
        match u16::try_from(limit.abs_diff(base) / u32::from(step)) {
            Ok(0) => fail("D_LQUANT_STEPLARGE", span, "the step of `lquantize()` is larger than its whole range"),
            Ok(levels) => Ok(Aggregator::Lquantize { base, step, levels }),
            Err(_) => refuse(
                "D_LQUANT_STEPSMALL",
                span,
                "`lquantize()` would have more than 65535 buckets",
                "use a larger step",
            ),
        }
    }

    fn log_linear(&self, values: &[Value]) -> Checked<Aggregator> {
        let factor: u16 =
            self.parameter(&values[1], "factor of `llquantize()`", ["D_LLQUANT_FACTORTYPE", "D_LLQUANT_FACTORVAL"])?;
        if factor < 2 {
            return fail("D_LLQUANT_FACTORVAL", values[1].span, "the factor of `llquantize()` must be at least 2");
        }
        let low: u16 = self.parameter(&values[2], "low magnitude", ["D_LLQUANT_LMAGTYPE", "D_LLQUANT_LMAGVAL"])?;
        let high: u16 = self.parameter(&values[3], "high magnitude", ["D_LLQUANT_HMAGTYPE", "D_LLQUANT_HMAGVAL"])?;
        let steps = self.step_parameter(&values[4], "number of steps", ["D_LLQUANT_STEPTYPE", "D_LLQUANT_STEPVAL"])?;
        let top_of = |magnitude: u16| u64::from(factor).checked_pow(u32::from(magnitude) + 1);
        if high < low {
            return fail("D_LLQUANT_HMAGVAL", values[3].span, "the high magnitude must not be less than the low one");
        }
        // Magnitude 0 gets a bucket for each integer if it has fewer than `steps`.
        let Some(first_divided) = top_of(high).and(top_of(low.max(1))) else {
            return fail(
                "D_LLQUANT_HMAGVAL",
                values[3].span,
                format!("{factor} to the power of {high} + 1 overflows 64 bits"),
            );
        };
        let evenly = if steps < factor { factor.is_multiple_of(steps) } else { steps.is_multiple_of(factor) };
        if !evenly || high > 0 && !first_divided.is_multiple_of(steps.into()) {
            let remedy = format!("it must divide {factor}, or be a multiple of {factor} that divides {first_divided}");
            return refuse(
                "D_LLQUANT_STEPVAL",
                values[4].span,
                format!("{steps} steps do not divide a magnitude evenly"),
                remedy,
            );
        }
        Ok(Aggregator::Llquantize { factor, low, high, steps })
    }
}

fn same_function(name: &str, first: Aggregator, now: Aggregator, span: Span) -> Checked<()> {
    let parameters = |aggregator| -> Vec<(Tag, &str, i64)> {
        match aggregator {
            Aggregator::Lquantize { base, step, levels } => vec![
                ("D_LQUANT_MATCHBASE", "base", base.into()),
                ("D_LQUANT_MATCHLIM", "limit", i64::from(base) + i64::from(step) * i64::from(levels)),
                ("D_LQUANT_MATCHSTEP", "step", step.into()),
            ],
            Aggregator::Llquantize { factor, low, high, steps } => vec![
                ("D_LLQUANT_MATCHFACTOR", "factor", factor.into()),
                ("D_LLQUANT_MATCHLMAG", "low magnitude", low.into()),
                ("D_LLQUANT_MATCHHMAG", "high magnitude", high.into()),
                ("D_LLQUANT_MATCHSTEPS", "number of steps", steps.into()),
            ],
            _ => Vec::new(),
        }
    };
    if std::mem::discriminant(&first) != std::mem::discriminant(&now) {
        let message = format!("`@{name}` was first used with another aggregating function");
        return refuse("D_AGG_REDEF", span, message, "give this aggregation a name of its own");
    }
    match parameters(first).into_iter().zip(parameters(now)).find(|(first, now)| first != now) {
        Some(((tag, what, first), (.., now))) => {
            refuse(tag, span, format!("`@{name}` was first used with a {what} of {first}"), format!("here it is {now}"))
        }
        None => Ok(()),
    }
}
