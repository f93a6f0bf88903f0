//! Clauses: descriptions, predicates, statements, and the order that speculation imposes on actions.

use std::sync::Arc;

use super::aggregate::is_aggregation;
use super::call::misplaced;
use super::value::{Form, Value};
use super::{Checked, Checker, fail, refuse};
use crate::lang::Input;
use crate::lang::ast::{self, ExprKind as Syntax};
use crate::lang::format::Format;
use crate::lang::library::functions::Does;
use crate::lang::limits::MAX_ERRORS;
use crate::lang::source::Span;
use crate::lang::tree::{Action, CheckedClause, Description, Expr, Program, Repr, Sink, Statement};
use crate::lang::types::Type;

/// What the clause has done so far. A clause's record goes to one place: the output or one speculation.
#[derive(Clone, Copy, Default)]
pub struct Ordering {
    recorded: bool,
    speculated: bool,
    committed: bool,
}

impl Ordering {
    fn admit(&mut self, statement: &Statement, span: Span) -> Checked<()> {
        let Ordering { recorded, speculated, committed } = *self;
        let (tag, what, after) = match statement {
            Statement::Evaluate(_) | Statement::If { .. } | Statement::Action(Action::Discard(_)) => return Ok(()),
            Statement::Aggregate { .. } if committed => ("D_AGG_COMM", "aggregating", "`commit()`"),
            Statement::Aggregate { .. } if speculated => ("D_AGG_SPEC", "aggregating", "`speculate()`"),
            Statement::Action(Action::Commit(_)) if recorded => ("D_COMM_DREC", "`commit()`", "an action that records"),
            Statement::Action(Action::Commit(_)) => {
                self.committed = true;
                return Ok(());
            }
            Statement::Action(Action::Speculate(_)) if speculated => ("D_SPEC_SPEC", "`speculate()`", "`speculate()`"),
            Statement::Action(Action::Speculate(_)) if committed => ("D_SPEC_COMM", "`speculate()`", "`commit()`"),
            Statement::Action(Action::Speculate(_)) if recorded => {
                ("D_SPEC_DREC", "`speculate()`", "an action that records")
            }
            Statement::Action(Action::Speculate(_)) => {
                self.speculated = true;
                return Ok(());
            }
            Statement::Action(Action::Exit(_)) if speculated => ("D_EXIT_SPEC", "`exit()`", "`speculate()`"),
            _ if committed => ("D_DREC_COMM", "an action that records", "`commit()`"),
            _ => {
                self.recorded = true;
                return Ok(());
            }
        };
        refuse(tag, span, format!("{what} may not follow {after}"), "move it to a clause of its own")
    }

    pub fn destructive(&self, span: Span) -> Checked<()> {
        if self.speculated {
            return refuse(
                "D_ACT_SPEC",
                span,
                "a destructive action may not follow `speculate()`",
                "move it to a clause of its own",
            );
        }
        Ok(())
    }
}

impl Checker<'_> {
    pub fn clause(&mut self, clause: &ast::ParsedClause) -> CheckedClause {
        self.descriptions.clear();
        for written in &clause.descriptions {
            let description = self.description(written);
            let description = self.report(description);
            self.descriptions.extend(description);
        }
        if clause.predicate.is_none() && clause.body.is_none() && self.settings.script_file {
            let remedy = "follow it with `{ }` for the default action";
            self.attempt(|_| {
                refuse("D_SYNTAX", clause.span, "the probe description has no predicate or actions", remedy)
            });
        }
        (self.ordering, self.temporaries, self.floats) = Default::default();
        let written = clause.body.as_deref().unwrap_or_default();
        let check_predicate =
            |it: &mut Self| clause.predicate.as_ref().map(|predicate| it.predicate(predicate)).transpose();
        self.tentative = true;
        let mut predicate = check_predicate(self);
        self.tentative = false;
        let body = if written.is_empty() { vec![Statement::Action(Action::Default)] } else { self.block(written) };
        // The predicate is checked again after the body, as in `/self->x/ { self->x = 0; }` the body is what declares
        // the variable.
        if predicate.as_ref().is_err_and(|error| matches!(error.tag, "D_IDENT_UNDEF" | "D_VAR_UNDEF")) {
            predicate = check_predicate(self);
        }
        let predicate = self.report(predicate).flatten();
        self.finish(predicate, body, clause.span)
    }

    fn finish(&mut self, predicate: Option<Expr>, body: Vec<Statement>, span: Span) -> CheckedClause {
        let descriptions = std::mem::take(&mut self.descriptions);
        CheckedClause {
            descriptions,
            predicate,
            body,
            temporaries: self.temporaries.1,
            floats: self.floats,
            fetches: self.take_fetches(span),
            is_optional: false,
            tool: self.env.tool(),
            strsize: self.settings.strsize,
            span,
        }
    }

    fn predicate(&mut self, predicate: &ast::Expr) -> Checked<Expr> {
        self.temporaries.0 = 0;
        let value = self.value(predicate)?;
        self.condition(value, "D_PRED_SCALAR", "a condition")
    }

    fn block(&mut self, statements: &[ast::Statement]) -> Vec<Statement> {
        let mut block = Vec::new();
        for statement in statements {
            if self.errors.len() < MAX_ERRORS {
                let checked = self.deeper(|it| it.statement(statement));
                block.extend(self.report(checked));
            }
        }
        block
    }

    fn statement(&mut self, statement: &ast::Statement) -> Checked<Statement> {
        match statement {
            ast::Statement::Expr(expr) => {
                self.temporaries.0 = 0;
                let statement = self.simple_statement(expr);
                self.widths.is_recording = false;
                let statement = statement?;
                self.ordering.admit(&statement, expr.span).map(|()| statement)
            }
            ast::Statement::If { condition, then, otherwise } => {
                let condition = self.predicate(condition);
                let before = self.ordering;
                let then = self.block(then);
                let other = std::mem::replace(&mut self.ordering, before);
                let otherwise = self.block(otherwise);
                self.ordering.recorded |= other.recorded;
                self.ordering.speculated |= other.speculated;
                self.ordering.committed |= other.committed;
                Ok(Statement::If { condition: condition?, then, otherwise })
            }
        }
    }

    fn simple_statement(&mut self, expr: &ast::Expr) -> Checked<Statement> {
        match &*expr.kind {
            Syntax::Assign("=", target, call) if is_aggregation(target) => {
                self.widths.is_recording = true;
                return self.aggregate(target, call);
            }
            // Scripts from before D had `if` choose between actions in this way.
            Syntax::Conditional(condition, then, otherwise)
                if let condition = self.value(condition)?
                    && let Some(constant) = self.constant(&condition) =>
            {
                let (chosen, other) = if constant != 0 { (then, otherwise) } else { (otherwise, then) };
                self.dead_branch(other);
                return self.deeper(|it| it.simple_statement(chosen));
            }
            Syntax::Call(callee, arguments)
                if let function = self.callee(callee)?
                    && let Does::Action(act) = function.does =>
            {
                if function.is_destructive() {
                    self.ordering.destructive(expr.span)?;
                }
                self.widths.is_recording = true;
                return self.action(function, act, arguments, expr.span).map(Statement::Action);
            }
            _ => {}
        }
        let value = self.value(expr)?;
        match (value.form, value.expr.repr) {
            (Form::Misplaced(function), _) => Err(misplaced(function, expr.span)),
            (Form::Built, _) => {
                refuse("D_CG_DYN", expr.span, "nothing uses this translation", "assign it, or name a member")
            }
            (Form::Aggregation(_), _) => {
                refuse("D_AGG_NULL", expr.span, "this statement does nothing", "show an aggregation with `printa()`")
            }
            (_, Repr::Stack | Repr::Symbol(_)) if matches!(*expr.kind, Syntax::Call(..)) => {
                Ok(Statement::Action(Action::Trace(value.expr, self.source_text(expr))))
            }
            _ => Ok(Statement::Evaluate(value.expr)),
        }
    }

    /// Statements typed at a prompt, as a clause that runs at once and shows the last one's value.
    pub fn bare_statements(&mut self, statements: &[ast::Statement]) -> Input {
        let (mut effects, mut shown) = (statements, None);
        if let Some((ast::Statement::Expr(last), others)) = statements.split_last() {
            let is_effect = match &*last.kind {
                Syntax::Aggregation(name)
                    if others.is_empty()
                        && let Some(id) = self.env.visible_aggregation(name) =>
                {
                    return Input::Aggregation(id);
                }
                Syntax::Call(callee, _) => {
                    !self.callee(callee).is_ok_and(|it| matches!(it.does, Does::Subroutine(_, ty) if ty != Type::VOID))
                }
                kind => matches!(kind, Syntax::Assign(..)),
            };
            if !is_effect {
                (effects, shown) = (others, Some(last));
            }
        }
        self.descriptions = vec![Description {
            provider: "dtrace".into(),
            name: "BEGIN".into(),
            text: "BEGIN".into(),
            ..Description::default()
        }];
        let mut body = self.block(effects);
        if let Some(shown) = shown {
            let action = self.value(shown).and_then(|value| self.show(value));
            body.extend(self.report(action).map(Statement::Action));
        }
        let clause = self.finish(None, body, Span::new(0, self.source.bytes().len()));
        Input::Expression(Program { clauses: vec![clause], providers: Vec::new() })
    }

    fn show(&mut self, value: Value) -> Checked<Action> {
        self.has_value(&value)?;
        let value = self.by_name(value);
        let format = match self.types().integer(value.ty) {
            Some(int) if int.signed => "%d\n",
            Some(_) => "%u\n",
            None if self.types().is_pointer(value.ty) => "0x%x\n",
            None if value.ty == Type::STRING => "%s\n",
            None if matches!(value.ty, Type::FLOAT | Type::DOUBLE) => "%.15g\n",
            None if matches!(value.expr.repr, Repr::Bytes(_)) => return self.print(value),
            None => return self.traced(value).map(|value| Action::Trace(value, String::new())),
        };
        let format = Format::parse(format.as_bytes()).or_else(|(tag, why)| fail(tag, value.span, why))?;
        // An `int` is shown in full, as a prompt makes a handy calculator.
        Ok(Action::Printf {
            sink: Sink::Output,
            format: Arc::new(format),
            values: vec![if value.ty.is_float() { self.exact(value) } else { value.expr }],
            texts: vec![String::new()],
        })
    }
}
