//! Brings the traced program's structures into a script, each when a value first has its type.

use super::fold::{self, ADDRESS};
use super::value::Value;
use super::{Checked, Checker, refuse};
use crate::lang::diagnostic::{Diagnostic, Tag};
use crate::lang::limits::MAX_TYPE_NESTING;
use crate::lang::probe_type::TypeForm;
use crate::lang::program::Deferred;
use crate::lang::source::Span;
use crate::lang::types::{Def, Type};

/// The error for a cause, a semicolon and a remedy.
pub fn explained(tag: Tag, span: Span, why: &str) -> Diagnostic {
    let (cause, remedy) = why.split_once("; ").map_or((why, None), |(cause, remedy)| (cause, Some(remedy.into())));
    Diagnostic::new(tag, span, cause).help(remedy)
}

impl Checker<'_> {
    pub(super) fn program_type(&mut self, form: TypeForm, span: Span) -> Checked<Type> {
        self.env.program.are_used = true;
        let ty = self.import(&form.into(), span)?;
        self.defined(ty, span)
    }

    /// An incomplete type that stands for a record behind a pointer.
    pub(super) fn stand_in(&mut self, record: &Deferred) -> Type {
        let env = &mut *self.env;
        *env.program.stand_ins.entry(record.0.id()).or_insert_with(|| {
            let ty = env.types.declare(Def::Record(record.0.name().clone(), None));
            env.program.sources.insert(ty, record.clone());
            ty
        })
    }

    pub(super) fn reference_to(&mut self, target: Type) -> Type {
        let types = &mut self.env.types;
        *self.env.program.references.entry(target).or_insert_with(|| types.distinct_pointer_to(target))
    }

    /// The record with its members. It stays incomplete if the program only declares it.
    pub(super) fn read_record(&mut self, record: &Deferred, depth: u32, span: Span) -> Checked<Type> {
        if let Some(&ty) = self.env.program.read.get(&record.0.id()) {
            return Ok(ty);
        } else if depth > MAX_TYPE_NESTING {
            return refuse("D_ARGS_TYPE", span, format!("`{}` holds itself", record.0.name()), "its DWARF is damaged");
        }
        let ty = match record.0.read().map_err(|why| explained("D_ARGS_TYPE", span, &why))? {
            None => self.stand_in(record),
            Some(layout) if let Some(&ty) = self.env.program.by_key.get(&layout.key) => ty,
            Some(layout) => {
                let ty = self.import_record(&layout.record, depth, span)?;
                self.env.program.by_key.insert(layout.key, ty);
                self.env.program.records.insert(ty, layout.contents);
                ty
            }
        };
        self.env.program.read.insert(record.0.id(), ty);
        Ok(ty)
    }

    /// The same type, with the record itself in place of a stand-in that it is made from.
    fn defined(&mut self, ty: Type, span: Span) -> Checked<Type> {
        let (inner, length) = match *self.types().def(ty) {
            Def::Pointer(target) => (target, None),
            Def::Array(element, length) => (element, Some(length)),
            _ => return self.env.program.sources.get(&ty).cloned().map_or(Ok(ty), |it| self.read_record(&it, 0, span)),
        };
        Ok(match (self.defined(inner, span)?, length) {
            (same, _) if same == inner => ty,
            (target, None) if self.is_reference(ty) => self.reference_to(target),
            (target, None) => self.env.types.pointer_to(target),
            (element, Some(length)) => self.env.types.array_of(element, length),
        })
    }

    fn is_reference(&self, ty: Type) -> bool {
        self.types().element(ty).and_then(|target| self.env.program.references.get(&target)) == Some(&ty)
    }

    /// Readies a value that may have one of the program's types. A reference to a structure serves as a pointer, and any
    /// other stands for what it refers to.
    pub(super) fn with_program_type(&mut self, mut value: Value) -> Checked<Value> {
        if !self.env.program.are_used {
            return Ok(value);
        }
        value.ty = self.defined(value.ty, value.span)?;
        while let Some(target) = self.types().element(value.ty).filter(|_| self.is_reference(value.ty)) {
            value = if self.types().size(target) == 0
                || self.types().is_record(target) && self.contents(target).is_none()
            {
                Value { ty: self.env.types.pointer_to(target), ..value }
            } else {
                self.object(fold::convert(value.expr, ADDRESS), target, value.span)
            };
        }
        Ok(value)
    }

    pub(super) fn is_program_record(&self, ty: Type) -> bool {
        self.env.program.records.contains_key(&ty) || self.env.program.sources.contains_key(&ty)
    }
}
