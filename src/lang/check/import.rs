//! Turns the type that a provider gives an argument into a type of the script.
//!
//! A provider may take its types from a target's files, so no size, offset or position in them is trusted.

use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::Name;
use crate::lang::limits::{MAX_TYPE_BYTES, MAX_TYPE_NESTING};
use crate::lang::probe_type::{ProbeType, RecordType, TypeForm};
use crate::lang::source::Span;
use crate::lang::types::{Def, Member, Type};

/// The state of one import.
struct Import<'a> {
    records: &'a [RecordType],
    /// The script's type for each of the records that has been met.
    types: Vec<Option<Type>>,
    /// The positions of records that have been met through a pointer, and may still lack their members.
    waiting: Vec<usize>,
    span: Span,
}

impl Checker<'_> {
    /// The same type is imported only once, so its values can be assigned to one another.
    pub(super) fn import(&mut self, ty: &ProbeType, span: Span) -> Checked<Type> {
        let earlier = self.env.imported.iter().position(|(records, _)| *records == ty.records);
        let types = earlier.map_or_else(|| vec![None; ty.records.len()], |at| self.env.imported.swap_remove(at).1);
        let mut import = Import { records: &ty.records, types, waiting: Vec::new(), span };
        let imported = self.import_form(&mut import, &ty.form, 0)?;
        while let Some(position) = import.waiting.pop() {
            self.import_form(&mut import, &TypeForm::Record(position), 0)?;
        }
        self.env.imported.push((ty.records.clone(), import.types));
        Ok(imported)
    }

    /// Makes a new type of a record whose members refer to no table.
    pub(super) fn import_record(&mut self, record: &RecordType, depth: u32, span: Span) -> Checked<Type> {
        let ty = self.env.types.declare(Def::Record(record.name.clone(), None));
        let mut import = Import { records: &[], types: Vec::new(), waiting: Vec::new(), span };
        self.deeper(|it| it.import_members(&mut import, ty, record, depth)).map(|()| ty)
    }

    fn import_form(&mut self, import: &mut Import, form: &TypeForm, depth: u32) -> Checked<Type> {
        if depth > MAX_TYPE_NESTING {
            return damaged(import.span);
        }
        Ok(match form {
            TypeForm::Void => Type::VOID,
            TypeForm::Int(int) => Type::of(*int),
            TypeForm::Float(4) => Type::FLOAT,
            TypeForm::Float(8) => Type::DOUBLE,
            TypeForm::Float(_) => Type::LONG_DOUBLE,
            TypeForm::String => Type::STRING,
            TypeForm::Enum(name, values, int) => self.env.types.enumeration(name, values, *int),
            TypeForm::Symbolic(name, values, int) => {
                let ty = self.env.types.enumeration(name, values, *int);
                self.env.program.enumerations.insert(ty);
                ty
            }
            TypeForm::Deferred(record) => self.read_record(record, depth + 1, import.span)?,
            TypeForm::Pointer(target) | TypeForm::Reference(target) => {
                let target = match &**target {
                    TypeForm::Record(position) => self.declared_record(import, *position)?,
                    TypeForm::Deferred(record) => self.stand_in(record),
                    // Only a script that follows the pointer needs to know what it points to.
                    TypeForm::Named(name) => self.named_type(name).unwrap_or(Type::VOID),
                    target => self.import_form(import, target, depth + 1)?,
                };
                if matches!(form, TypeForm::Reference(_)) {
                    self.reference_to(target)
                } else {
                    self.env.types.pointer_to(target)
                }
            }
            TypeForm::Array(element, length) => {
                let element = self.import_form(import, element, depth + 1)?;
                if u64::from(self.types().size(element)) * u64::from(*length) > MAX_TYPE_BYTES {
                    return damaged(import.span);
                }
                self.env.types.array_of(element, *length)
            }
            TypeForm::Record(position) => {
                let ty = self.declared_record(import, *position)?;
                if self.types().is_incomplete(ty) {
                    self.import_members(import, ty, &import.records[*position], depth)?;
                }
                ty
            }
            TypeForm::Named(name) => match self.named_type(name) {
                Some(ty) => ty,
                None => {
                    let message = format!("this argument's type, `{name}`, has not been declared");
                    return refuse(
                        "D_ARGS_TYPE",
                        import.span,
                        message,
                        "give it a `typedef`, or use `arg0` and its kind",
                    );
                }
            },
        })
    }

    /// The script's type for a record. That is the script's own definition if it has one with the same members.
    fn declared_record(&mut self, import: &mut Import, position: usize) -> Checked<Type> {
        let Some(record) = import.records.get(position) else { return damaged(import.span) };
        if let Some(ty) = import.types[position] {
            return Ok(ty);
        }
        let own = self.env.tags.get(&record.name).map(|named| named.ty).filter(|&own| {
            let members = self.types().members(own).iter().map(|it| (&it.name, it.offset, it.bits));
            !record.name.contains('{')
                && self.types().size(own) == record.size
                && members.eq(record.members.iter().map(|it| (&it.name, it.offset, it.bits)))
        });
        let ty = own.unwrap_or_else(|| self.env.types.declare(Def::Record(record.name.clone(), None)));
        import.types[position] = Some(ty);
        import.waiting.push(position);
        Ok(ty)
    }

    fn import_members(&mut self, import: &mut Import, ty: Type, record: &RecordType, depth: u32) -> Checked<()> {
        let mut members = Vec::new();
        for member in &record.members {
            let ty = self.import_form(import, &member.form, depth + 1)?;
            let room = self.types().integer(ty).map_or(0, |int| 8 * u32::from(int.bytes));
            let fits = match member.bits {
                Some((first, width)) => width > 0 && u32::from(first) + u32::from(width) <= room,
                None => u64::from(member.offset) + u64::from(self.types().size(ty)) <= record.size.into(),
            };
            if !fits || member.offset > record.size {
                return damaged(import.span);
            }
            members.push(Member { name: member.name.clone(), ty, offset: member.offset, bits: member.bits });
        }
        if u64::from(record.size) > MAX_TYPE_BYTES {
            return damaged(import.span);
        }
        self.env.types.complete(ty, members, record.size, record.align.max(1));
        self.within_limits(ty, import.span)
    }

    /// What the script or the library means by a typedef name or a tag. A tag that neither has is declared.
    fn named_type(&mut self, name: &Name) -> Option<Type> {
        self.env.read_preludes(name.as_bytes(), self.grammar, self.settings.strsize);
        let known = self.env.typedefs.get(name).or(self.env.tags.get(name)).map(|named| named.ty);
        let is_tag = (name.starts_with("struct ") || name.starts_with("union ")) && !name.contains('{');
        known.or_else(|| is_tag.then(|| self.add_tag(name.clone(), Def::Record(name.clone(), None))))
    }
}

fn damaged<T>(span: Span) -> Checked<T> {
    fail("D_ARGS_TYPE", span, "the provider gives this argument a type that is impossible or too large")
}
