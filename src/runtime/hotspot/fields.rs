//! The fields that a loaded class declares.

use std::sync::Arc;

use super::methods::Methods;
use super::nmethod::unpack;
use super::tables::Tables;
use crate::unwind::Reader;

const STATIC: u64 = 0x0008;

/// A field that is not static.
pub struct Field {
    pub name: Arc<str>,
    pub descriptor: Arc<str>,
    offset: u64,
}

/// The offset of a field in the instances of `class`.
pub fn field_offset(class: u64, name: &str, tables: &Tables, methods: &Methods, reader: &Reader) -> Option<u64> {
    Some(declared_fields(class, tables, methods, reader)?.iter().find(|field| *field.name == *name)?.offset)
}

pub fn declared_fields(class: u64, tables: &Tables, methods: &Methods, reader: &Reader) -> Option<Vec<Field>> {
    let rows = match tables.field("InstanceKlass::_fieldinfo_stream") {
        Some(stream) => packed_fields(stream.of(class, reader)?, tables, reader)?,
        None => listed_fields(class, tables, reader)?,
    };
    let text = |index| methods.class_constant(class, index, reader);
    let rows = rows.into_iter().filter(|[_, _, access, _]| access & STATIC == 0);
    rows.map(|[name, descriptor, _, offset]| Some(Field { name: text(name)?, descriptor: text(descriptor)?, offset }))
        .collect()
}

/// The name, the descriptor, the access flags and the offset of each field. Before JDK 21, each is six short words.
fn listed_fields(class: u64, tables: &Tables, reader: &Reader) -> Option<Vec<[u64; 4]>> {
    let first =
        tables.field("InstanceKlass::_fields")?.of(class, reader)?.wrapping_add(tables.offset("Array<u2>::_data")?);
    let constant = |name| tables.constant(name).map(|value| value as u64);
    let (words, tag_bits) = (constant("FieldInfo::field_slots")?, constant("FIELDINFO_TAG_SIZE")? as u32);
    let field = |index: u64| {
        let part = |name, size| reader.unsigned(first.wrapping_add(2 * (index * words + constant(name)?)), size);
        let (name, descriptor) =
            (part("FieldInfo::name_index_offset", 2)?, part("FieldInfo::signature_index_offset", 2)?);
        let offset = part("FieldInfo::low_packed_offset", 4)?.checked_shr(tag_bits)?;
        Some([name, descriptor, part("FieldInfo::access_flags_offset", 2)?, offset])
    };
    (0..tables.field("InstanceKlass::_java_fields_count")?.of(class, reader)?).map(field).collect()
}

/// The same from a compressed list.
fn packed_fields(array: u64, tables: &Tables, reader: &Reader) -> Option<Vec<[u64; 4]>> {
    let length = tables.field("Array<int>::_length")?.of(array, reader)?;
    let mut bytes = reader.bytes(array.wrapping_add(tables.offset("Array<u1>::_data")?), length)?.into_iter();
    let mut next = || unpack(&mut bytes, 1);
    let mut optional = 0;
    for flag in ["initialized", "generic", "contended"] {
        optional |= 1 << (tables.constant(&format!("FieldInfo::FieldFlags::_ff_{flag}"))? & 31);
    }
    let (declared, _injected) = (next()?, next()?);
    let field = |_| {
        let (name, descriptor, offset, access, flags) = (next()?, next()?, next()?, next()?, next()?);
        (0..(flags & optional).count_ones()).try_for_each(|_| next().map(drop))?;
        Some([name, descriptor, access, offset])
    };
    (0..declared).map(field).collect()
}
