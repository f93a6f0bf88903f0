//! Last changes to a checked clause before it is compiled.
//!
//! A stack with no frame count gets that of `ustackframes` or `jstackframes`.
//!
//! A constant under a bare `%s` or `%c` moves into its format. It is then the script's own text, which may hold an
//! escape sequence for the terminal or a whole command for `system`, while a traced string never can.

use std::sync::Arc;

use super::Options;
use crate::lang::format::{Conversion, Format, Piece};
use crate::lang::tree::{Action, Clause, Expr, ExprKind, Statement};

pub(super) fn clause(clause: &mut Clause, options: &Options) {
    statements(&mut clause.body, options);
}

fn statements(body: &mut [Statement], options: &Options) {
    for statement in body {
        let recorded: &mut [Expr] = match statement {
            Statement::If { then, otherwise, .. } => {
                statements(then, options);
                statements(otherwise, options);
                continue;
            }
            Statement::Action(Action::Printf { format, values, .. }) => {
                inline(Arc::make_mut(format), values);
                values
            }
            Statement::Action(Action::Trace(value)) => std::slice::from_mut(value),
            Statement::Aggregate { keys, .. } => keys,
            _ => continue,
        };
        for value in recorded {
            if let ExprKind::Stack { mixed, frames: frames @ None } = &mut value.kind {
                *frames = if *mixed { options.jstackframes } else { options.ustackframes };
            }
        }
    }
}

fn inline(format: &mut Format, values: &mut Vec<Expr>) {
    let mut given = std::mem::take(values).into_iter();
    for piece in &mut format.pieces {
        let Piece::Conversion(conversion) = *piece else { continue };
        values.extend(given.by_ref().take(conversion.stars()));
        let Some(value) = given.next() else { return };
        let is_bare = |letter| conversion == Conversion { letter, ..Conversion::default() };
        match &value.kind {
            ExprKind::String(text) if is_bare(b's') && !text.contains(&0) => *piece = Piece::Text(text.to_vec()),
            ExprKind::Constant(code) if is_bare(b'c') => *piece = Piece::Text(vec![*code as u8]),
            _ => values.push(value),
        }
    }
}
