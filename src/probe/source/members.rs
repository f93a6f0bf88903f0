//! Structures, unions and classes, whose members are read only when a script comes to them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use gimli::{AttributeValue, Operation, constants::*};

use super::contents;
use super::types::{self, Forms, deeper, definition, plain};
use crate::elf::dwarf::{Entry, Result, damaged};
use crate::lang::tree::Int;
use crate::lang::{Deferred, Layout, RecordMember, RecordSource, RecordType, TypeForm};

/// How many members a record may have, with those of its bases. Bases that repeat could multiply them without end.
const MOST_MEMBERS: usize = 100_000;

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A member or a base class, where its record has it.
pub struct Field {
    pub entry: Entry,
    /// In bits.
    pub start: u64,
    pub width: Option<u64>,
}

impl Field {
    pub fn offset(&self) -> u32 {
        (self.start / 8).try_into().unwrap_or(u32::MAX)
    }

    pub fn is_base(&self) -> bool {
        self.entry.tag() == DW_TAG_inheritance
    }
}

/// `None` for a virtual base, whose place only the object knows.
fn field(entry: Entry) -> Result<Option<Field>> {
    let offset = match entry.own(DW_AT_data_member_location) {
        Some(AttributeValue::Exprloc(code)) => match code.operations(entry.unit.parsed().encoding()).next()? {
            Some(Operation::PlusConstant { value }) => value,
            _ => return Ok(None),
        },
        _ => entry.number(DW_AT_data_member_location).unwrap_or(0),
    };
    let width = entry.number(DW_AT_bit_size);
    let within = match (entry.number(DW_AT_bit_offset), width) {
        // Before DWARF 5, bits were counted from the top of the integer that holds them.
        (Some(from_top), Some(width)) => {
            let holder =
                entry.number(DW_AT_byte_size).map_or_else(|| types::size(entry.ty()?, 0).map(u64::from), Ok)?;
            holder.wrapping_mul(8).wrapping_sub(from_top).wrapping_sub(width)
        }
        _ => entry.number(DW_AT_data_bit_offset).unwrap_or(0),
    };
    let start = offset.wrapping_mul(8).wrapping_add(within);
    if start >> 35 != 0 || width.is_some_and(|width| width > 128) {
        return Err(damaged("a member lies outside any structure"));
    }
    Ok(Some(Field { entry, start, width }))
}

/// The members and the bases that a record has itself. The variants of a Rust enum overlap, as those of a union do.
pub fn fields(record: &Entry) -> Result<Vec<Field>> {
    let (mut fields, mut children) = (Vec::new(), record.children()?);
    children.reverse();
    while let Some(child) = children.pop() {
        match child.tag() {
            DW_TAG_variant_part | DW_TAG_variant => children.extend(child.children()?.into_iter().rev()),
            DW_TAG_member | DW_TAG_inheritance if !child.flag(DW_AT_declaration) => fields.extend(field(child)?),
            _ => {}
        }
    }
    Ok(fields)
}

#[derive(Debug)]
pub struct Record {
    forms: Forms,
    entry: Entry,
    name: Arc<str>,
}

impl RecordSource for Record {
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    fn id(&self) -> u64 {
        hash((self.forms.file, self.entry.id()))
    }

    fn read(&self) -> std::result::Result<Option<Layout>, String> {
        self.layout().map_err(|error| format!("cannot read `{}` from the program: {error}", self.name))
    }
}

impl Record {
    pub fn form(forms: Forms, entry: &Entry, alias: Option<&Entry>) -> Result<TypeForm> {
        let name = types::title(entry, alias)?.into();
        Ok(TypeForm::Deferred(Deferred(Arc::new(Record { forms, entry: entry.clone(), name }))))
    }

    fn layout(&self) -> Result<Option<Layout>> {
        let is_known = self.entry.flag(DW_AT_declaration) && contents::known_string(&self.entry)?.is_some();
        let Some(entry) = (if is_known { Some(self.entry.clone()) } else { definition(&self.entry)? }) else {
            return Ok(None);
        };
        let size = types::size(Some(entry.clone()), 0)?;
        let members = match entry.tag() {
            DW_TAG_base_type => halves(&entry, size),
            _ => self.members(&entry, size, 0, &mut 0)?,
        };
        let contents = contents::of(self.forms, &entry)?;
        let named = |form: &TypeForm| if let TypeForm::Deferred(it) = form { Some(it.0.name().clone()) } else { None };
        let outline =
            members.iter().map(|it| (&it.name, it.offset, it.bits, std::mem::discriminant(&it.form), named(&it.form)));
        // A string is the same string whether or not a unit lists its members.
        let is_text = contents.as_ref().is_some_and(|it| it.is_text);
        let key = hash((self.forms.file, &self.name, size, Vec::from_iter(outline.filter(|_| !is_text))));
        Ok(Some(Layout { key, record: RecordType { name: self.name.clone(), size, align: 1, members }, contents }))
    }

    /// With the members of its bases and of its anonymous members. `count` is that of all the members met so far.
    fn members(&self, record: &Entry, size: u32, depth: u32, count: &mut usize) -> Result<Vec<RecordMember>> {
        // Each comes with the base that it is from.
        let mut members: Vec<(Option<String>, RecordMember)> = Vec::new();
        for field in fields(record)? {
            *count += 1;
            let (ty, offset) = (field.entry.ty()?, field.offset());
            let inner = plain(ty.clone())?.filter(|it| types::RECORDS.contains(&it.tag()));
            match (field.entry.name()?, inner) {
                _ if *count > MOST_MEMBERS => return Err(damaged("a structure has too many members")),
                (None, Some(inner)) => {
                    let Some(inner) = definition(&inner)? else { continue };
                    let base = field.is_base().then(|| inner.name()).transpose()?.flatten();
                    for member in self.members(&inner, size.saturating_sub(offset), deeper(depth)?, count)? {
                        members.push((
                            base.clone(),
                            RecordMember { offset: member.offset.saturating_add(offset), ..member },
                        ));
                    }
                }
                (None, None) if field.width.is_some() => {}
                // The only other member with no name says which variant a Rust enum has.
                (name, _) => {
                    let (name, form) = (name.as_deref().unwrap_or("tag").into(), self.forms.of(ty, 0)?);
                    members.extend(
                        placed(RecordMember { name, form, offset, bits: None }, &field, size).map(|it| (None, it)),
                    );
                }
            }
        }
        // C++ would not take a name that a derived class hides, or that two bases have, for a base's member either.
        let mut uses = hashbrown::HashMap::<Arc<str>, usize>::new();
        members.iter().for_each(|(_, member)| *uses.entry(member.name.clone()).or_default() += 1);
        let named = |(base, member): (Option<String>, RecordMember)| match base.filter(|_| uses[&member.name] > 1) {
            Some(base) => RecordMember { name: format!("{base}::{}", member.name).into(), ..member },
            None => member,
        };
        Ok(members.into_iter().map(named).collect())
    }
}

/// Gives a bit-field the integer that is read for it. One that no integer holds is left out.
fn placed(member: RecordMember, field: &Field, size: u32) -> Option<RecordMember> {
    let Some(width) = field.width else { return Some(member) };
    let (TypeForm::Int(own) | TypeForm::Symbolic(.., own)) = member.form else { return None };
    let unit = 8 * u64::from(own.bytes);
    let (first, shift) = (field.start / unit * unit, field.start % unit);
    if shift + width <= unit && (first + unit) / 8 <= size.into() {
        return Some(RecordMember { offset: (first / 8) as u32, bits: Some((shift as u8, width as u8)), ..member });
    }
    let holder = types::integer((field.start % 8 + width).div_ceil(8).next_power_of_two() as u32, own.signed)?;
    Some(RecordMember { form: TypeForm::Int(holder), bits: Some(((field.start % 8) as u8, width as u8)), ..member })
}

/// D has no complex numbers and no integers of 128 bits, so each is a structure of two halves.
fn halves(base: &Entry, size: u32) -> Vec<RecordMember> {
    let halves = match types::encoding(base) {
        Some(DW_ATE_complex_float) => ["real", "imag"].map(|name| (name, TypeForm::Float((size / 2) as u8))),
        Some(DW_ATE_signed) => [("low", TypeForm::Int(Int::U64)), ("high", TypeForm::Int(Int::I64))],
        _ => ["low", "high"].map(|name| (name, TypeForm::Int(Int::U64))),
    };
    let member = |((name, form), offset): ((&str, _), _)| RecordMember { name: name.into(), form, offset, bits: None };
    halves.into_iter().zip([0, size / 2]).map(member).collect()
}
