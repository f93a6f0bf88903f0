//! The type of a probe's argument, in a form that belongs to no script.
//!
//! A provider builds a [`ProbeType`] from whatever it knows, and the checker turns it into a type of the script that
//! reads the argument. Structures and unions lie in a table and are referred to by position, so they may point to one
//! another. Every offset and size is given, so nothing is laid out a second time.

use std::collections::HashMap;
use std::sync::Arc;

use super::ast::Name;
use super::program::Deferred;
use super::tree::Int;
use super::types::{Def, Type, Types};

/// A type, with the structures and unions that it refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeType {
    pub form: TypeForm,
    /// What [`TypeForm::Record`] counts in. Many arguments may share one table.
    pub records: Arc<[RecordType]>,
}

/// How a type is made from others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TypeForm {
    Void,
    Int(Int),
    /// A floating-point number of 4, 8 or 16 bytes.
    Float(u8),
    /// As an argument, the address of text that is read with `copyinstr`. As a member, D's `string`.
    String,
    Pointer(Box<TypeForm>),
    /// The length is 0 if it is not known.
    Array(Box<TypeForm>, u32),
    /// An enumeration with its full name, its values and the integer that holds them.
    Enum(Name, Arc<[(String, i64)]>, Int),
    /// The structure or union at this position in [`ProbeType::records`].
    Record(usize),
    /// A typedef name or a tag, such as `struct order`, that the script or D's library must define.
    Named(Name),
    /// A structure or union of the traced program.
    Deferred(Deferred),
    /// An enumeration of the traced program, which is shown by name.
    Symbolic(Name, Arc<[(String, i64)]>, Int),
    /// A reference of C++ or Rust.
    Reference(Box<TypeForm>),
}

/// A structure or a union. The two differ only in the offsets of their members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordType {
    /// With its keyword: `struct order`.
    pub name: Name,
    pub size: u32,
    pub align: u32,
    /// The members of anonymous members and of base classes are listed here directly.
    pub members: Vec<RecordMember>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordMember {
    pub name: Name,
    pub form: TypeForm,
    pub offset: u32,
    /// For a bit-field, its first bit and its width within the integer at `offset`.
    pub bits: Option<(u8, u8)>,
}

impl From<TypeForm> for ProbeType {
    /// A type that refers to no structure or union.
    fn from(form: TypeForm) -> ProbeType {
        ProbeType { form, records: Arc::default() }
    }
}

impl ProbeType {
    /// Describes a type of a script, with everything that can be reached from it.
    pub(super) fn of(types: &Types, ty: Type) -> ProbeType {
        let mut found = Found { types, records: Vec::new(), positions: HashMap::new() };
        let form = found.form(ty);
        let mut records = Vec::new();
        // Describing the members of one record may find more records.
        while let Some(&record) = found.records.get(records.len()) {
            let members = types.members(record).iter().map(|member| RecordMember {
                name: member.name.clone(),
                form: found.form(member.ty),
                offset: member.offset,
                bits: member.bits,
            });
            let (name, size, align) = (types.name(record).into(), types.size(record), types.align(record));
            records.push(RecordType { name, size, align, members: members.collect() });
        }
        ProbeType { form, records: records.into() }
    }
}

/// The records that have been met while a type is described, in the order of their positions.
struct Found<'a> {
    types: &'a Types,
    records: Vec<Type>,
    positions: HashMap<Type, usize>,
}

impl Found<'_> {
    fn form(&mut self, ty: Type) -> TypeForm {
        match self.types.def(ty) {
            Def::Pointer(target) => TypeForm::Pointer(self.form(*target).into()),
            Def::Array(element, length) => TypeForm::Array(self.form(*element).into(), *length),
            Def::Enum(name, values, int) => TypeForm::Enum(name.clone(), values.clone(), *int),
            Def::Record(name, None) | Def::Foreign(name) => TypeForm::Named(name.clone()),
            Def::Record(..) => TypeForm::Record(*self.positions.entry(ty).or_insert_with(|| {
                self.records.push(ty);
                self.records.len() - 1
            })),
            Def::Simple(..) if ty == Type::STRING => TypeForm::String,
            Def::Simple(..) if ty.is_float() => TypeForm::Float(self.types.size(ty) as u8),
            Def::Simple(..) => self.types.integer(ty).map_or(TypeForm::Void, TypeForm::Int),
        }
    }
}
