//! The strings, slices and vectors of C++, Rust and Go. Each is known by its name, and its parts by theirs.

use gimli::constants::*;

use super::members::fields;
use super::types::{Forms, RECORDS, deeper, plain};
use crate::elf::dwarf::{Entry, Result};
use crate::lang::tree::Int;
use crate::lang::{Contents, Length, TypeForm};

/// How many records are searched for one member.
const MOST_SEARCHED: u32 = 200;

/// The strings whose layout their library has promised, by name, with their size. clang leaves their members to the
/// library's own DWARF, which is seldom installed.
const STRINGS: [(&str, u32, Length); 2] = [
    ("std::__cxx11::basic_string<char,", 32, Length::Count(8)),
    ("std::__1::basic_string<char,", 24, Length::InFirstByte),
];

/// The size of a record that is one of [`STRINGS`].
pub fn known_string(record: &Entry) -> Result<Option<u32>> {
    let name = record.qualified_name()?.unwrap_or_default();
    Ok(string(&name).map(|&(_, size, _)| size))
}

/// Another allocator may add members.
fn string(name: &str) -> Option<&(&str, u32, Length)> {
    let is_usual = name.contains("::allocator<char>");
    STRINGS.iter().find(|(start, ..)| name.starts_with(start) && is_usual)
}

/// The offset and the type of the first member, at any depth, that has one of `names` and is no record.
fn find(record: &Entry, names: &[&str], depth: u32, searched: &mut u32) -> Result<Option<(u32, Entry)>> {
    *searched += 1;
    for field in fields(record)? {
        let Some(ty) = plain(field.entry.ty()?)?.filter(|_| *searched < MOST_SEARCHED) else { continue };
        if !RECORDS.contains(&ty.tag()) && field.entry.name()?.is_some_and(|name| names.contains(&&*name)) {
            return Ok(Some((field.offset(), ty)));
        }
        let inner = RECORDS.contains(&ty.tag()).then(|| find(&ty, names, deeper(depth)?, searched)).transpose()?;
        if let Some((offset, ty)) = inner.flatten() {
            return Ok(Some((offset.saturating_add(field.offset()), ty)));
        }
    }
    Ok(None)
}

pub fn of(forms: Forms, record: &Entry) -> Result<Option<Contents>> {
    let full_name = record.qualified_name()?.unwrap_or_default();
    let character = TypeForm::Int(Int { bytes: 1, signed: true });
    if let Some(&(.., length)) = string(&full_name) {
        return Ok(Some(Contents { data: 0, length, element: character, is_text: true }));
    }
    let name = full_name.replacen("std::__1::", "std::", 1);
    let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    // The names of the pointer, and of the count or of the pointer to the end.
    let (data, length, is_text): (&[&str], &[&str], _) = match &*name {
        "string" => (&["str"], &["len"], true),
        "&str" | "&mut str" => (&["data_ptr"], &["length"], true),
        "alloc::string::String" => (&["pointer"], &["len"], true),
        _ if starts(&["alloc::boxed::Box<str,"]) => (&["data_ptr"], &["length"], true),
        _ if starts(&["std::basic_string_view<char,"]) => {
            (&["_M_str", "__data", "__data_"], &["_M_len", "__size", "__size_"], true)
        }
        _ if starts(&["[]"]) => (&["array"], &["len"], false),
        _ if starts(&["&[", "&mut [", "alloc::boxed::Box<["]) => (&["data_ptr"], &["length"], false),
        _ if starts(&["alloc::vec::Vec<"]) => (&["pointer"], &["len"], false),
        _ if starts(&["std::span<"]) => {
            (&["_M_ptr", "__data", "__data_"], &["_M_extent_value", "__size", "__size_"], false)
        }
        _ if starts(&["std::vector<"]) => (&["_M_start", "__begin_"], &["_M_finish", "__end_"], false),
        _ => return Ok(None),
    };
    let (Some((data, pointer)), Some((at, counter))) =
        (find(record, data, 0, &mut 0)?, find(record, length, 0, &mut 0)?)
    else {
        return Ok(None);
    };
    let length = if counter.tag() == DW_TAG_pointer_type { Length::End(at) } else { Length::Count(at) };
    // A `Vec` holds a pointer to bytes, whatever its elements are.
    let parameter = record.children_of(DW_TAG_template_type_parameter)?.into_iter().next();
    let holder = parameter.filter(|_| starts(&["alloc::vec::"])).unwrap_or(pointer);
    let element = if is_text { character } else { forms.of(holder.ty()?, 0)? };
    Ok(Some(Contents { data, length, element, is_text }))
}
