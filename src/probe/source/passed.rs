//! What a calling convention needs to know of a type.

use gimli::constants::*;

use super::members::fields;
use super::types::{self, RECORDS, deeper, definition, plain};
use crate::arch::code::{Class, Leaf, Passed};
use crate::elf::dwarf::{Entry, Result, damaged};

/// No convention puts more than this in registers.
const LARGE: u32 = 256;
/// How many types are looked at for one value.
const MOST_VISITED: u32 = 100_000;

struct Walk {
    passed: Passed,
    visited: u32,
}

pub fn passed(ty: Option<Entry>) -> Result<Passed> {
    let size = types::size(ty.clone(), 0)?;
    let mut walk = Walk { passed: Passed { size, align: 1, is_large: size > LARGE, ..Passed::default() }, visited: 0 };
    walk.add(ty, 0, 0)?;
    Ok(walk.passed)
}

impl Walk {
    fn leaf(&mut self, offset: u32, size: u32, class: Class) {
        self.passed.align = self.passed.align.max(if class == Class::Bits { 1 } else { size });
        let is_inside = !self.passed.is_large && size > 0 && offset.saturating_add(size) <= self.passed.size;
        self.passed.leaves.extend(is_inside.then_some(Leaf { offset, size, class }));
    }

    fn add(&mut self, ty: Option<Entry>, offset: u32, depth: u32) -> Result<()> {
        let Some(ty) = plain(ty)? else { return Ok(()) };
        self.visited += 1;
        if self.visited > MOST_VISITED {
            return Err(damaged("a type has too many parts"));
        }
        let (size, depth) = (types::size(Some(ty.clone()), 0)?, deeper(depth)?);
        let floating = |size| {
            Ok::<_, crate::elf::dwarf::Error>(if size == 16 && types::is_extended(&ty)? {
                Class::Extended
            } else {
                Class::Float
            })
        };
        match (ty.tag(), types::encoding(&ty)) {
            (DW_TAG_array_type, _) if ty.flag(DW_AT_GNU_vector) => self.leaf(offset, size, Class::Float),
            (DW_TAG_array_type, _) => {
                let stride = types::size(ty.ty()?, 0)?.max(1);
                self.passed.has_array |= size > stride;
                for at in (0..size.min(if self.passed.is_large { 1 } else { LARGE })).step_by(stride as usize) {
                    self.add(ty.ty()?, offset.saturating_add(at), depth)?;
                }
            }
            (tag, _) if RECORDS.contains(&tag) => self.record(&ty, offset, depth)?,
            (DW_TAG_base_type, Some(DW_ATE_float | DW_ATE_decimal_float)) => self.leaf(offset, size, floating(size)?),
            (DW_TAG_base_type, Some(DW_ATE_complex_float)) => {
                let class = floating(size / 2)?;
                [0, size / 2].into_iter().for_each(|at| self.leaf(offset.saturating_add(at), size / 2, class));
            }
            (DW_TAG_ptr_to_member_type, _) => {
                (0..size.min(16)).step_by(8).for_each(|at| self.leaf(offset.saturating_add(at), 8, Class::Integer));
            }
            _ => self.leaf(offset, size, Class::Integer),
        }
        Ok(())
    }

    fn record(&mut self, declared: &Entry, offset: u32, depth: u32) -> Result<()> {
        // A compiler leaves out the members of a class that it passes only if the class has code of its own somewhere.
        let is_string = super::contents::known_string(declared)?.is_some();
        let Some(record) = (if is_string { None } else { definition(declared)? }) else {
            self.passed.is_pinned = true;
            return Ok(());
        };
        let (fields, size) = (fields(&record)?, types::size(Some(record.clone()), 0)?);
        let align = self.passed.align;
        for field in &fields {
            let at = offset.saturating_add(field.offset());
            match field.width {
                Some(width) => self.leaf(at, (field.start % 8 + width).div_ceil(8) as u32, Class::Bits),
                None => self.add(field.entry.ty()?, at, depth)?,
            }
        }
        // gcc lists no members for a transparent union, which is passed as a pointer is.
        if fields.is_empty() && record.tag() == DW_TAG_union_type && size == 8 {
            self.leaf(offset, size, Class::Integer);
        }
        let is_packed = !size.is_multiple_of(self.passed.align);
        let stated = record.number(DW_AT_alignment).map_or(1, |align| align as u32);
        self.passed.align = stated.max(if is_packed { align } else { self.passed.align });
        match record.number(DW_AT_calling_convention).map(|value| DwCc(value as u8)) {
            Some(convention) if depth == 1 => self.passed.is_pinned = convention == DW_CC_pass_by_reference,
            _ => self.passed.is_pinned |= is_pinned(&record)?,
        }
        Ok(())
    }
}

/// Whether a class has anything virtual, or a destructor or a constructor for copies or moves that does work of its own.
/// gcc does not say how a class is passed.
fn is_pinned(class: &Entry) -> Result<bool> {
    let name = class.name()?.unwrap_or_default();
    let name = name.split('<').next().unwrap_or_default();
    let (mut has_deleted, mut has_copy) = (false, false);
    for child in class.children()? {
        if child.number(DW_AT_virtuality).is_some_and(|virtuality| virtuality != 0) {
            return Ok(true);
        }
        let Some(method) = child.name()?.filter(|_| child.tag() == DW_TAG_subprogram) else { continue };
        let is_copy = method == name && takes_its_own(&child, class)?;
        let is_trivial =
            child.flag(DW_AT_artificial) || child.number(DW_AT_defaulted) == Some(DW_DEFAULTED_in_class.0.into());
        if child.flag(DW_AT_deleted) {
            has_deleted |= is_copy;
        } else if (is_copy || method.starts_with('~')) && !is_trivial {
            return Ok(true);
        } else {
            has_copy |= is_copy;
        }
    }
    Ok(has_deleted && !has_copy)
}

/// Whether the only parameter after `this` is a reference to `class`.
fn takes_its_own(constructor: &Entry, class: &Entry) -> Result<bool> {
    let [_, only] = &constructor.children_of(DW_TAG_formal_parameter)?[..] else { return Ok(false) };
    let is_reference = |it: &Entry| matches!(it.tag(), DW_TAG_reference_type | DW_TAG_rvalue_reference_type);
    let Some(reference) = plain(only.ty()?)?.filter(is_reference) else { return Ok(false) };
    plain(reference.ty()?)?.map_or(Ok(false), |target| Ok(target.name()? == class.name()?))
}
