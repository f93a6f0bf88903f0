//! An undeclared variable is as wide as the widest integer that is assigned to it.
//!
//! The assignment that shows the need may come after uses of the variable. The clauses are then checked again from the
//! start, with the wider type.

use std::collections::HashMap;

use super::fold;
use super::value::Value;
use super::{Checked, Checker, refuse};
use crate::lang::environment::{Symbol, spelt};
use crate::lang::tree::{ExprKind, Int, Place, Repr, Variable};
use crate::lang::types::Type;

/// Each pass may reveal one more link of a chain such as `a = b; b = c;`. After this many, every undeclared integer
/// gets 64 bits.
const MOST_PASSES: u32 = 8;

/// What the passes over one input have learnt.
#[derive(Default)]
pub(super) struct Widths {
    /// The type that each variable needs, by id.
    needed: HashMap<u32, Type>,
    has_grown: bool,
    passes: u32,
    /// The variables from this id on are new in this input.
    first_variable: u32,
    /// Set while an action or an aggregating statement is checked.
    pub is_recording: bool,
    /// The variables that such statements of this input read.
    recorded: Vec<u32>,
}

impl Checker<'_> {
    /// Runs `check` again until no variable has become wider.
    pub fn until_widths_settle<T>(&mut self, mut check: impl FnMut(&mut Self) -> T) -> T {
        let (before, errors) = (self.env.clone(), self.errors.len());
        self.widths.first_variable = before.variable_count;
        loop {
            let result = check(self);
            if !std::mem::take(&mut self.widths.has_grown) || self.errors.len() > errors {
                return result;
            }
            self.env.clone_from(&before);
            self.expanded = 0;
            self.widths.passes += 1;
            self.widths.recorded.clear();
            self.apply_widths();
        }
    }

    /// Notes that the clauses just checked will keep running, and so fix the width of the variables that they record.
    pub fn fix_recorded_widths(&mut self) {
        self.env.recorded_variables.extend(self.widths.recorded.drain(..));
    }

    pub(super) fn note_use(&mut self, variable: &Variable) {
        self.widths.recorded.extend(self.widths.is_recording.then_some(variable.id));
    }

    /// The type for the next undeclared variable, whose first value is a `ty`.
    pub(super) fn settled_type(&mut self, ty: Type) -> Type {
        let id = self.env.variable_count;
        self.env.undeclared_variables.insert(id);
        match (self.widths.needed.get(&id), self.types().integer(ty)) {
            (_, Some(Int { bytes: ..8, .. })) if self.widths.passes >= MOST_PASSES => Type::LONG,
            (Some(&needed), Some(_)) => needed,
            _ => ty,
        }
    }

    /// Makes `target` wide enough for `value`, if it is an undeclared integer variable.
    pub(super) fn widen(&mut self, target: &mut Value, value: &Value) -> Checked<()> {
        let ExprKind::Load(Place::Variable(variable) | Place::Element(variable, _)) = &target.expr.kind else {
            return Ok(());
        };
        let Some((old, new)) = self.types().integer(target.ty).zip(self.types().integer(value.ty)) else {
            return Ok(());
        };
        let wide = holding(old, new);
        let fits = self.constant(value).is_some_and(|n| fold::value_of(&fold::constant(n as u64, old)) == Some(n));
        if wide == old || fits || !self.env.undeclared_variables.contains(&variable.id) {
            return Ok(());
        }
        let has_room = matches!(variable.repr, Repr::Int(held) if held.bytes >= wide.bytes);
        if variable.id < self.widths.first_variable && (!has_room || self.env.recorded_variables.contains(&variable.id))
        {
            let (name, ty) = (spelt(variable.scope, &variable.name), self.type_name(target));
            let message = format!("an earlier script uses `{name}` as `{ty}`, which is too narrow for this value");
            return refuse("D_OP_INCOMPAT", value.span, message, "give it `0L` there, or cast the value here");
        }
        target.ty = Type::of(wide);
        self.widths.needed.insert(variable.id, target.ty);
        self.widths.has_grown = true;
        // Later statements of this pass see the new type at once, so a chain in the script's order takes one pass.
        let key = (self.env.namespace, variable.scope, variable.name.as_str().into());
        if let Some(Symbol::Variable { ty, .. }) = self.env.symbols.get_mut(&key) {
            *ty = target.ty;
        }
        Ok(())
    }

    /// Gives the variables of earlier inputs the types that this one needs.
    fn apply_widths(&mut self) {
        for symbol in self.env.symbols.values_mut() {
            if let Symbol::Variable { variable, ty, .. } = symbol {
                *ty = self.widths.needed.get(&variable.id).copied().unwrap_or(*ty);
            }
        }
    }
}

/// The integer that a variable of type `old` needs for a value of type `new`. As in C, a mere difference of sign changes
/// nothing. A signed variable stays signed.
fn holding(old: Int, new: Int) -> Int {
    match (old.signed, new.signed) {
        _ if new.bytes <= old.bytes => old,
        (true, false) => Int { bytes: (2 * new.bytes).min(8), signed: true },
        _ => new,
    }
}
