//! DWARF's types in the form that the checker takes, and in words.

use std::hash::{DefaultHasher, Hash, Hasher};

use gimli::{AttributeValue, constants::*};

use super::members::Record;
use crate::elf::dwarf::{Entry, Language, Result, damaged};
use crate::lang::TypeForm;
use crate::lang::tree::Int;

/// How many types may be made one from the other.
pub const DEEPEST: u32 = 64;
/// How many definitions of a type that is only declared are compared with one another.
const DEFINITIONS: usize = 3;

pub const RECORDS: [DwTag; 3] = [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type];
const QUALIFIERS: [(DwTag, &str); 4] = [
    (DW_TAG_const_type, "const"),
    (DW_TAG_volatile_type, "volatile"),
    (DW_TAG_restrict_type, "restrict"),
    (DW_TAG_atomic_type, "_Atomic"),
];

pub fn deeper(depth: u32) -> Result<u32> {
    if depth < DEEPEST { Ok(depth + 1) } else { Err(damaged("a type is made of itself")) }
}

/// A type without its typedefs and qualifiers, and the last of the names that it had on the way. `None` is `void`.
pub fn peeled(mut ty: Option<Entry>) -> Result<Option<(Entry, Option<Entry>)>> {
    let (mut alias, mut depth) = (None, 0);
    while let Some(entry) = ty {
        if entry.tag() != DW_TAG_typedef && QUALIFIERS.iter().all(|(tag, _)| *tag != entry.tag()) {
            return Ok(Some((entry, alias)));
        }
        (ty, depth) = (entry.ty()?, deeper(depth)?);
        alias = Some(entry).filter(|entry| entry.tag() == DW_TAG_typedef).or(alias);
    }
    Ok(None)
}

pub fn plain(ty: Option<Entry>) -> Result<Option<Entry>> {
    Ok(peeled(ty)?.map(|(entry, _)| entry))
}

/// The entry that has the members of a record, which another unit may have. There is none if units disagree.
pub fn definition(record: &Entry) -> Result<Option<Entry>> {
    if !record.flag(DW_AT_declaration) {
        return Ok(Some(record.clone()));
    }
    let (Some(name), qualified) = (record.name()?, record.qualified_name()?) else { return Ok(None) };
    let defines = |it: &Entry| Ok(!it.flag(DW_AT_declaration) && it.qualified_name()? == qualified);
    // Only C lets one name mean several types.
    let enough = if record.unit.language == Language::Cpp { 1 } else { DEFINITIONS };
    let search = || record.dwarf.named(&name, &RECORDS, enough, defines);
    let found = record.dwarf.remembered(qualified.as_deref().unwrap_or_default(), search)?;
    let mut sizes = found.entries.iter().map(|entry| entry.number(DW_AT_byte_size));
    let agree = sizes.next().is_some_and(|first| sizes.all(|size| size == first));
    found.trouble.filter(|_| !agree).map_or(Ok(found.entries.into_iter().next().filter(|_| agree)), Err)
}

/// The length of each dimension of an array, or 0 where it is not a constant.
pub fn lengths(array: &Entry) -> Result<Vec<u64>> {
    let length =
        |range: &Entry| range.number(DW_AT_count).or(range.number(DW_AT_upper_bound).map(|it| it.wrapping_add(1)));
    Ok(array.children_of(DW_TAG_subrange_type)?.iter().map(|range| length(range).unwrap_or(0)).collect())
}

/// The size in bytes, or 0 if it is not known.
pub fn size(ty: Option<Entry>, depth: u32) -> Result<u32> {
    let Some(ty) = plain(ty)? else { return Ok(0) };
    let size = match (ty.number(DW_AT_byte_size), ty.tag()) {
        (Some(size), _) => size,
        (_, DW_TAG_array_type) => {
            lengths(&ty)?.into_iter().fold(size(ty.ty()?, deeper(depth)?)?.into(), u64::saturating_mul)
        }
        (_, DW_TAG_enumeration_type) => size(ty.ty()?, deeper(depth)?)?.into(),
        (_, DW_TAG_ptr_to_member_type) if plain(ty.ty()?)?.is_some_and(|it| it.tag() == DW_TAG_subroutine_type) => 16,
        (_, tag) if RECORDS.contains(&tag) => match super::contents::known_string(&ty)? {
            Some(size) => size.into(),
            None => definition(&ty)?.and_then(|it| it.number(DW_AT_byte_size)).unwrap_or(0),
        },
        _ => 8,
    };
    size.try_into().map_err(|_| damaged("a type is too large"))
}

pub fn encoding(base: &Entry) -> Option<DwAte> {
    if let Some(AttributeValue::Encoding(encoding)) = base.own(DW_AT_encoding) { Some(encoding) } else { None }
}

/// Whether a floating type of 16 bytes, or a complex one of 32, is made of `long double`s.
pub fn is_extended(base: &Entry) -> Result<bool> {
    Ok(base.name()?.is_some_and(|name| !name.contains("128")))
}

pub fn integer(bytes: u32, signed: bool) -> Option<Int> {
    matches!(bytes, 1 | 2 | 4 | 8).then_some(Int { bytes: bytes as u8, signed })
}

pub fn bytes(count: u32) -> TypeForm {
    TypeForm::Array(TypeForm::Int(Int { bytes: 1, signed: false }).into(), count)
}

/// Turns the types of one file into those of the checker.
#[derive(Clone, Copy, Debug)]
pub struct Forms {
    /// The identity of the file.
    pub file: u64,
}

impl Forms {
    pub fn of(self, ty: Option<Entry>, depth: u32) -> Result<TypeForm> {
        let Some((ty, alias)) = peeled(ty)? else { return Ok(TypeForm::Void) };
        let inner = || self.of(ty.ty()?, deeper(depth)?);
        Ok(match ty.tag() {
            DW_TAG_base_type => self.base(&ty)?,
            DW_TAG_pointer_type if ty.name()?.is_none_or(|name| !name.starts_with('&')) => {
                TypeForm::Pointer(inner()?.into())
            }
            DW_TAG_pointer_type | DW_TAG_reference_type | DW_TAG_rvalue_reference_type => {
                TypeForm::Reference(inner()?.into())
            }
            DW_TAG_array_type => {
                let array = |element, length: u64| TypeForm::Array(Box::new(element), length.try_into().unwrap_or(0));
                lengths(&ty)?.into_iter().take(DEEPEST as usize).rfold(inner()?, array)
            }
            DW_TAG_enumeration_type => enumeration(&ty, alias.as_ref(), depth)?,
            tag if RECORDS.contains(&tag) => Record::form(self, &ty, alias.as_ref())?,
            // Only Go gives a function a size, which is that of a pointer to it.
            DW_TAG_subroutine_type if ty.number(DW_AT_byte_size).is_none() => TypeForm::Void,
            DW_TAG_subroutine_type | DW_TAG_unspecified_type => TypeForm::Pointer(TypeForm::Void.into()),
            _ => bytes(size(Some(ty), depth)?),
        })
    }

    fn base(self, ty: &Entry) -> Result<TypeForm> {
        let (size, encoding) = (size(Some(ty.clone()), 0)?, encoding(ty).unwrap_or(DW_ATE_unsigned));
        Ok(match (encoding, size) {
            (DW_ATE_float, 4 | 8) => TypeForm::Float(size as u8),
            (DW_ATE_float, 16) if is_extended(ty)? => TypeForm::Float(16),
            (DW_ATE_complex_float, 8 | 16) | (DW_ATE_signed | DW_ATE_unsigned, 16) => Record::form(self, ty, None)?,
            (DW_ATE_float | DW_ATE_complex_float | DW_ATE_decimal_float, _) => bytes(size),
            _ => {
                integer(size, matches!(encoding, DW_ATE_signed | DW_ATE_signed_char)).map_or(bytes(size), TypeForm::Int)
            }
        })
    }
}

/// What a record or an enumeration is called: by its tag, or else by the typedef that is its `alias`.
pub fn title(ty: &Entry, alias: Option<&Entry>) -> Result<String> {
    let keyword = match ty.tag() {
        DW_TAG_base_type => "",
        DW_TAG_union_type => "union ",
        DW_TAG_enumeration_type => "enum ",
        _ => "struct ",
    };
    Ok(match (ty.qualified_name()?, alias) {
        (Some(name), _) => format!("{keyword}{name}"),
        (None, Some(alias)) => alias.qualified_name()?.unwrap_or_default(),
        (None, None) => format!("{keyword}{{...}}"),
    })
}

/// The value of an enumerator or of a constant. gcc gives a negative one a form with a sign, and any other one none.
pub fn constant(entry: &Entry) -> Option<u64> {
    entry.number(DW_AT_const_value)
}

fn enumeration(ty: &Entry, alias: Option<&Entry>, depth: u32) -> Result<TypeForm> {
    let enumerators = ty.children_of(DW_TAG_enumerator)?;
    let holder = plain(ty.ty()?)?.and_then(|base| encoding(&base)).or(encoding(ty));
    let has_negative = || enumerators.iter().any(|it| constant(it).is_some_and(|value| (value as i64) < 0));
    let signed = holder.map_or_else(has_negative, |it| matches!(it, DW_ATE_signed | DW_ATE_signed_char));
    let size = size(Some(ty.clone()), depth)?;
    let Some(int) = integer(size, signed) else { return Ok(bytes(size)) };
    let value = |it: &Entry| Ok((it.name()?.unwrap_or_default(), int.wrap(constant(it).unwrap_or(0)) as i64));
    Ok(TypeForm::Symbolic(title(ty, alias)?.into(), enumerators.iter().map(value).collect::<Result<_>>()?, int))
}

/// A number that is the same for two types if a value of one can be read as the other.
pub fn digest(mut form: &TypeForm) -> std::result::Result<u64, String> {
    let mut hasher = DefaultHasher::new();
    loop {
        std::mem::discriminant(form).hash(&mut hasher);
        match form {
            TypeForm::Pointer(inner) | TypeForm::Reference(inner) => {
                form = inner;
                continue;
            }
            TypeForm::Array(element, length) => {
                length.hash(&mut hasher);
                form = element;
                continue;
            }
            TypeForm::Int(int) => int.hash(&mut hasher),
            TypeForm::Float(size) => size.hash(&mut hasher),
            TypeForm::Symbolic(_, values, int) => (values, int).hash(&mut hasher),
            TypeForm::Deferred(record) => record.0.read()?.map(|layout| layout.key).hash(&mut hasher),
            _ => {}
        }
        return Ok(hasher.finish());
    }
}

/// The type as its source spells it.
pub fn spelling(ty: Option<Entry>, depth: u32) -> Result<String> {
    let Some(ty) = ty else { return Ok("void".into()) };
    let inner = || spelling(ty.ty()?, deeper(depth)?);
    let after = |inner: String, mark: &str| if inner.ends_with('*') { inner + mark } else { format!("{inner} {mark}") };
    let is_c = ty.unit.language == Language::C;
    Ok(match ty.tag() {
        tag if (RECORDS.contains(&tag) || tag == DW_TAG_enumeration_type) && (is_c || ty.name()?.is_none()) => {
            title(&ty, None)?
        }
        _ if let Some(name) = ty.qualified_name()? => name,
        DW_TAG_pointer_type => after(inner()?, "*"),
        DW_TAG_reference_type => after(inner()?, "&"),
        DW_TAG_rvalue_reference_type => after(inner()?, "&&"),
        DW_TAG_array_type => inner()? + " " + &lengths(&ty)?.iter().map(|it| format!("[{it}]")).collect::<String>(),
        DW_TAG_subroutine_type => inner()? + " (...)",
        tag => match (QUALIFIERS.iter().find(|(it, _)| *it == tag), inner()?) {
            (Some((_, word)), inner) if inner.ends_with('*') => inner + word,
            (Some((_, word)), inner) => format!("{word} {inner}"),
            (None, inner) => inner,
        },
    })
}
