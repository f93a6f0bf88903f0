//! Structures and unions, laid out as the System V ABI says, and when they are packed as GCC does.

use std::collections::HashSet;

use super::attributes::Attributes;
use super::declare::unscoped;
use super::specify::Declared;
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, Declaration, Ident, Name, Specifier};
use crate::lang::environment::NamedType;
use crate::lang::limits::MAX_TYPE_BYTES;
use crate::lang::source::Span;
use crate::lang::tree::Int;
use crate::lang::types::{Def, Member, Type};

#[derive(Default)]
struct RecordBuilder {
    is_union: bool,
    packed: bool,
    members: Vec<Member>,
    names: HashSet<Name>,
    /// In bits.
    end: u64,
    align: u32,
}

impl RecordBuilder {
    /// Finds room for `bits` at a multiple of `align` bytes, and gives the first of them.
    fn place(&mut self, bits: u64, align: Option<u32>) -> u64 {
        let start = self.next().next_multiple_of(align.map_or(1, |align| 8 * u64::from(align)));
        self.end = self.end.max(start + bits);
        start
    }

    fn next(&self) -> u64 {
        if self.is_union { 0 } else { self.end }
    }

    fn add(&mut self, member: Member, span: Span) -> Checked<()> {
        unscoped(&member.name, span)?;
        if !self.names.insert(member.name.clone()) {
            return fail("D_UNKNOWN", span, format!("there is already a member `{}`", member.name));
        }
        self.members.push(member);
        Ok(())
    }
}

impl Checker<'_> {
    /// The full name for a tag, and the type that it has so far. A definition takes the place of a predefined one.
    pub(super) fn tagged(&self, keyword: &str, tag: Option<&Ident>, defines: bool) -> (Name, Option<Type>) {
        let name: Name = format!("{keyword} {}", tag.map_or("{...}", |tag| &tag.name)).into();
        let known = self.env.tags.get(&name).filter(|known| tag.is_some() && !(defines && known.predefined));
        (name, known.map(|known| known.ty))
    }

    pub(super) fn add_tag(&mut self, name: Name, def: Def) -> Type {
        let ty = self.env.types.declare(def);
        self.env.tags.insert(name, NamedType { ty, predefined: false });
        ty
    }

    pub(super) fn record(
        &mut self,
        keyword: &str,
        tag: Option<&Ident>,
        lines: Option<&[Declaration]>,
        Attributes { packed, aligned }: Attributes,
        span: Span,
    ) -> Checked<Type> {
        let (name, known) = self.tagged(keyword, tag, lines.is_some());
        let ty = known.unwrap_or_else(|| self.add_tag(name.clone(), Def::Record(name.clone(), None)));
        let Some(lines) = lines else { return Ok(ty) };
        unscoped(&name, span)?;
        let mut layout = RecordBuilder {
            is_union: keyword == "union",
            packed,
            align: aligned.unwrap_or(1),
            ..RecordBuilder::default()
        };
        for line in lines {
            self.members(line, &mut layout)?;
            if layout.end / 8 > MAX_TYPE_BYTES {
                return fail(
                    "D_LIMIT",
                    span,
                    format!("`{name}` is larger than the limit of {} GB", MAX_TYPE_BYTES >> 30),
                );
            }
        }
        // Checked last, as a definition might hold another of the same tag.
        if !self.types().is_incomplete(ty) {
            return fail("D_DECL_TYPERED", tag.map_or(span, |tag| tag.span), format!("`{name}` is defined again"));
        }
        let size = (layout.end.div_ceil(8) as u32).max(1).next_multiple_of(layout.align);
        self.env.types.complete(ty, layout.members, size, layout.align);
        self.within_limits(ty, span).map(|()| ty)
    }

    fn members(&mut self, line: &Declaration, layout: &mut RecordBuilder) -> Checked<()> {
        let span = line.specifiers.span;
        let (class, base) = self.specifiers(&line.specifiers)?;
        if let Some(class) = class {
            return fail("D_DECL_BADCLASS", span, format!("a member cannot be `{class}`"));
        }
        let shared = self.shared_attributes(&line.specifiers)?;
        for (declarator, width) in &line.declarators {
            let span = declarator.name.as_ref().map_or(span, |name| name.span);
            let Declared { ty, keys } = self.derive(base, declarator, span)?;
            if !keys.is_empty() {
                return fail("D_DECL_DYNOBJ", span, "a member cannot be an associative array");
            }
            self.must_have_size(ty, span)?;
            let width = width.as_ref().map(|width| self.bit_width(width, ty, declarator.name.is_some())).transpose()?;
            let attributes = self.attributes(shared, &declarator.attributes)?;
            let (start, align) = self.find_room(layout, ty, width, attributes);
            let (ty, offset, shift) = match width {
                Some(width @ 1..) => self.holder(ty, start, width, span)?,
                _ => (ty, start / 8, 0),
            };
            let (offset, bits) = (offset.min(MAX_TYPE_BYTES) as u32, width.map(|width| (shift, width)));
            let is_anonymous =
                line.specifiers.list.iter().any(|specifier| matches!(specifier, Specifier::Record(_, None, _)));
            match &declarator.name {
                Some(name) => layout.add(Member { name: name.name.clone(), ty, offset, bits }, span)?,
                None if width.is_some() => continue,
                None if is_anonymous => {
                    for inner in self.types().members(ty) {
                        layout.add(Member { offset: offset + inner.offset, ..inner.clone() }, span)?;
                    }
                }
                None => return fail("D_DECL_MNAME", span, "a member must have a name"),
            }
            layout.align = layout.align.max(align);
        }
        Ok(())
    }

    /// Gives a member's first bit, and the alignment that it asks of the whole.
    fn find_room(&self, layout: &mut RecordBuilder, ty: Type, width: Option<u8>, attributes: Attributes) -> (u64, u32) {
        let (natural, packed) = (self.types().align(ty), layout.packed || attributes.packed);
        let capped = |align: u32| align.min(self.pack.unwrap_or(align));
        let least = if packed && (width.is_none() || self.pack.is_none()) { 1 } else { natural };
        let align = capped(attributes.aligned.unwrap_or(1).max(least));
        let Some(width) = width.map(u64::from) else {
            return (layout.place(8 * u64::from(self.types().size(ty)), Some(align)), align);
        };
        let start = layout.place(0, attributes.aligned.map(capped));
        let unit = 8 * u64::from(natural);
        let moves_on = width == 0 || !packed && self.pack.is_none() && start % unit + width > unit;
        (layout.place(width, moves_on.then_some(natural)), align)
    }

    /// The integer that is read for a bit-field, its offset, and the field's first bit in it. A packed field may lie across
    /// two integers of its own type.
    fn holder(&self, ty: Type, start: u64, width: u8, span: Span) -> Checked<(Type, u64, u8)> {
        let own = self.types().bit_field(ty).unwrap_or(Int::U64);
        let (bytes, shift) = (u64::from(own.bytes), (start % (8 * u64::from(own.bytes))) as u8);
        if shift + width <= 8 * own.bytes {
            return Ok((ty, start / 8 / bytes * bytes, shift));
        }
        match (shift % 8 + width).div_ceil(8).next_power_of_two() {
            bytes @ ..=8 => Ok((Type::of(Int { bytes, ..own }), start / 8, shift % 8)),
            _ => refuse("D_DECL_BFSIZE", span, "the bit-field spans more than 8 bytes", "split it in two"),
        }
    }

    fn bit_width(&mut self, width: &ast::Expr, ty: Type, is_named: bool) -> Checked<u8> {
        let value = self.value(width)?;
        let Some(bits) = self.constant(&value).filter(|bits| *bits >= is_named.into()) else {
            return fail("D_DECL_BFCONST", width.span, "the width of a bit-field must be a positive constant");
        };
        let name = self.types().name(ty);
        match self.types().integer(ty).map(|int| 8 * int.bytes) {
            None => fail("D_DECL_BFTYPE", width.span, format!("a bit-field must be an integer, not `{name}`")),
            Some(room) if bits > room.into() => refuse(
                "D_DECL_BFSIZE",
                width.span,
                "the bit-field is wider than its type",
                format!("`{name}` has {room} bits"),
            ),
            Some(_) => Ok(bits as u8),
        }
    }
}
