//! Clauses, statements, aggregations and actions.

use crate::events::{Recorded, SUM_BUCKET, histogram};
use crate::lang::tree::{Action, AggregationId, Aggregator, CheckedClause, Expr, ExprKind, Int, Key, Repr, Statement};
use crate::vm::{self, Header, Kind, Op, Request};

use super::assembler::{Label, Operand};
use super::calls::{argument_string, whole_argument};
use super::{Generator, Result, TooLarge};

fn acts_on_aggregation(action: &Action) -> bool {
    matches!(
        action,
        Action::Printa { .. }
            | Action::Clear(_)
            | Action::Trunc { .. }
            | Action::Normalize { .. }
            | Action::Denormalize(_)
    )
}

fn is_plain(value: &Expr) -> bool {
    matches!(value.kind, ExprKind::Constant(_)) || whole_argument(value).is_some()
}

impl Generator<'_> {
    pub(super) fn clause(&mut self, clause: &CheckedClause) -> Result<vm::Bytecode> {
        if self.strsize > vm::MAX_STRSIZE {
            let cause = format!("`strsize` is {}, and the most is {}", self.strsize, vm::MAX_STRSIZE);
            return Err(TooLarge { cause, remedy: "lower it" });
        }
        let (mut done, mut end) = (Label::default(), Label::default());
        if let Some(predicate) = &clause.predicate {
            self.branch(predicate, false, &mut end)?;
        }
        self.block(&clause.body, &mut done)?;
        self.code.place(done);
        if !self.layout.actions.is_empty() {
            let acts = self.layout.actions.iter().any(|recorded| acts_on_aggregation(&recorded.action));
            self.code.emit(Op::Emit, 0, 0, Operand::ZERO, acts.into());
        }
        Ok(self.code.finish(end))
    }

    /// `done` is the end of the clause's body.
    fn block(&mut self, statements: &[Statement], done: &mut Label) -> Result {
        for statement in statements {
            self.code.statement += 1;
            match statement {
                Statement::Evaluate(expr) => self.effect(expr)?,
                Statement::If { condition, then, otherwise } => {
                    let (mut second, mut end) = (Label::default(), Label::default());
                    self.branch(condition, false, &mut second)?;
                    self.perhaps(|this| this.block(then, done))?;
                    if !otherwise.is_empty() {
                        self.code.jump(Op::Jump, 0, Operand::ZERO, &mut end);
                    }
                    self.code.place(second);
                    self.perhaps(|this| this.block(otherwise, done))?;
                    self.code.place(end);
                }
                Statement::Aggregate { aggregation, keys, value, increment } => {
                    self.aggregate(*aggregation, keys, value.as_ref(), increment.as_ref())?;
                }
                Statement::Action(action) => self.action(action, done)?,
            }
            self.code.top = 0;
        }
        Ok(())
    }

    fn aggregate(
        &mut self,
        id: AggregationId,
        keys: &[Expr],
        value: Option<&Expr>,
        increment: Option<&Expr>,
    ) -> Result {
        // Such a key is read after the values, so they must be unable to change it.
        let are_plain = value.into_iter().chain(increment).all(is_plain);
        let argument = if let ([key], true) = (keys, are_plain) { argument_string(key) } else { None };
        let (function, count) = (self.aggregations[id as usize].function, keys.len());
        let keys = self.keys(if argument.is_some() { &[] } else { keys })?;
        let mark = self.code.top;
        let (mut value, mut bucket) = (value.map_or(Ok(0), |value| self.register(value))?, 0);
        let summed = histogram(function).filter(|_| self.options.histogram_sums).map(|_| value);
        if let Some(histogram) = histogram(function) {
            let (op, parameters) = histogram.operation();
            // The bucket takes the value's register, unless the value is needed again.
            let mark = if summed.is_some() { self.code.top } else { mark };
            bucket = self.code.result(mark, op, value, Operand::constant(parameters), 0)?.register;
            value = increment.map_or(Ok(0), |increment| self.register(increment))?;
        }
        let kind = match function {
            Aggregator::Sum => Kind::Sum,
            Aggregator::Min => Kind::Min,
            Aggregator::Max => Kind::Max,
            Aggregator::Avg => Kind::Avg,
            Aggregator::Stddev => Kind::Stddev,
            _ if increment.is_some() => Kind::Sum,
            _ => Kind::Count,
        };
        let op = match (count, keys.texts) {
            _ if argument.is_some() => Op::AggregateByArgument,
            (0, _) => Op::AggregateUnkeyed,
            (1, 0) => Op::AggregateByInteger,
            (1, _) => Op::AggregateByText,
            _ => Op::Aggregate,
        };
        let last = Operand { register: bucket, constant: Header::new(id, kind, count, 0).0 };
        let texts = argument.map_or(keys.texts, u32::from);
        self.code.emit(op, value, keys.first, last, texts);
        if let Some(mut summed) = summed {
            if increment.is_some() {
                summed = self.code.result(self.code.top, Op::Multiply, summed, Operand::register(value), 0)?.register;
            }
            let header = Header::new(id, Kind::Sum, count, SUM_BUCKET as u32);
            self.code.emit(op, summed, keys.first, Operand::constant(header.0), texts);
        }
        Ok(())
    }

    fn action(&mut self, action: &Action, done: &mut Label) -> Result {
        let nspec = Operand::constant(self.options.nspec.into());
        match action {
            Action::Speculate(id) | Action::Commit(id) | Action::Discard(id) => {
                let (speculates, mut unused) = (matches!(action, Action::Speculate(_)), Label::default());
                let (op, id) = (if speculates { Op::Speculate } else { Op::EndSpeculation }, self.register(id)?);
                let token = self.code.result(0, op, id, nspec, 0)?;
                self.code.jump(
                    Op::JumpEqual,
                    token.register,
                    Operand::ZERO,
                    if speculates { done } else { &mut unused },
                );
                self.begin(action);
                self.record_operand(token, Repr::Int(Int::U64))?;
                self.code.place(unused);
                return Ok(());
            }
            _ => self.begin(action),
        }
        match action {
            Action::Trace(value, _)
            | Action::Print { value, .. }
            | Action::Trunc { keep: value, .. }
            | Action::Normalize { factor: value, .. } => self.record(value),
            Action::Printf { values, .. } => values.iter().try_for_each(|value| self.record(value)),
            Action::Setopt { name, value } => [name].into_iter().chain(value).try_for_each(|value| self.record(value)),
            Action::Tracemem { address, size, shown } => {
                let address = self.register(address)?;
                let bytes = self.code.result(0, Op::Snapshot, address, Operand::constant((*size).into()), 0)?;
                self.record_operand(bytes, Repr::Bytes(*size))?;
                shown.iter().try_for_each(|shown| self.record(shown))
            }
            Action::Exit(status) => {
                let value = self.value(status)?;
                self.code.exit(value);
                self.record_operand(value, status.repr)
            }
            Action::Raise(signal) => {
                let signal = self.value(signal)?;
                self.ask(0, Request::Raise(0), signal, Operand::ZERO).map(drop)
            }
            Action::Stop => self.ask_for(Request::Stop).map(drop),
            _ => Ok(()),
        }
    }

    /// Starts an action's data with its place in the layout.
    fn begin(&mut self, action: &Action) {
        self.code.emit(Op::RecordInteger, 0, 0, Operand::constant(self.layout.actions.len() as u64), 0);
        self.layout.actions.push(Recorded { action: action.clone(), values: Vec::new() });
    }

    fn record(&mut self, expr: &Expr) -> Result {
        let value = if matches!(expr.repr, Repr::Int(_)) { self.as_number(expr)? } else { self.datum(expr)? };
        self.record_operand(value, expr.repr)
    }

    fn record_operand(&mut self, value: Operand, repr: Repr) -> Result {
        if matches!(repr, Repr::String | Repr::Bytes(_)) {
            let text = self.code.register(value)?;
            self.code.emit(Op::RecordText, 0, text, Operand::ZERO, 0);
        } else {
            self.code.emit(Op::RecordInteger, 0, 0, value, 0);
        }
        let Recorded { action, values } = self.layout.actions.last_mut().expect("an action has begun");
        let text = match action {
            Action::Trace(_, text) => text.clone(),
            Action::Printf { texts, .. } => texts[values.len()].clone(),
            _ => String::new(),
        };
        values.push(Key { repr, text });
        self.code.top = 0;
        Ok(())
    }
}
