//! Structures, unions and enumerations, laid out as the System V ABI says.

use std::collections::HashSet;

use super::declare::unscoped;
use super::specify::Declared;
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, Declaration, Ident, Name, Specifier};
use crate::lang::environment::{NamedType, Symbol};
use crate::lang::limits::MAX_TYPE_BYTES;
use crate::lang::source::Span;
use crate::lang::tree::Scope;
use crate::lang::types::{Def, Member, Type};

#[derive(Default)]
struct Layout {
    is_union: bool,
    members: Vec<Member>,
    names: HashSet<Name>,
    /// In bits.
    end: u64,
    align: u32,
}

impl Layout {
    /// Finds room for an object, or for `width` bits of one. Gives the object's offset and the first of the bits.
    fn place(&mut self, size: u32, align: u32, width: Option<u8>) -> (u64, u8) {
        let (start, unit) = (if self.is_union { 0 } else { self.end }, 8 * u64::from(align));
        let bits = width.map_or(8 * u64::from(size), u64::from);
        let shares = width.is_some_and(|width| width > 0) && start % unit + bits <= unit;
        let start = if shares { start } else { start.next_multiple_of(unit) };
        self.end = self.end.max(start + bits);
        (start / unit * u64::from(align), (start % unit) as u8)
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
    fn tagged(&self, keyword: &str, tag: Option<&Ident>, defines: bool) -> (Name, Option<Type>) {
        let name: Name = format!("{keyword} {}", tag.map_or("{...}", |tag| &tag.name)).into();
        let known = self.env.tags.get(&name).filter(|known| tag.is_some() && !(defines && known.predefined));
        (name, known.map(|known| known.ty))
    }

    fn add_tag(&mut self, name: Name, def: Def) -> Type {
        let ty = self.env.types.declare(def);
        self.env.tags.insert(name, NamedType { ty, predefined: false });
        ty
    }

    pub(super) fn record(
        &mut self,
        keyword: &str,
        tag: Option<&Ident>,
        lines: Option<&[Declaration]>,
        span: Span,
    ) -> Checked<Type> {
        let (name, known) = self.tagged(keyword, tag, lines.is_some());
        let ty = known.unwrap_or_else(|| self.add_tag(name.clone(), Def::Record(name.clone(), None)));
        let Some(lines) = lines else { return Ok(ty) };
        unscoped(&name, span)?;
        let mut layout = Layout { is_union: keyword == "union", align: 1, ..Layout::default() };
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

    fn members(&mut self, line: &Declaration, layout: &mut Layout) -> Checked<()> {
        let span = line.specifiers.span;
        let (class, base) = self.specifiers(&line.specifiers)?;
        if let Some(class) = class {
            return fail("D_DECL_BADCLASS", span, format!("a member cannot be `{class}`"));
        }
        for (declarator, width) in &line.declarators {
            let span = declarator.name.as_ref().map_or(span, |name| name.span);
            let Declared { ty, keys } = self.derive(base, declarator, span)?;
            if !keys.is_empty() {
                return fail("D_DECL_DYNOBJ", span, "a member cannot be an associative array");
            }
            self.must_have_size(ty, span)?;
            let width = width.as_ref().map(|width| self.bit_width(width, ty, declarator.name.is_some())).transpose()?;
            let (offset, shift) = layout.place(self.types().size(ty), self.types().align(ty), width);
            let offset = offset.min(MAX_TYPE_BYTES) as u32;
            let is_anonymous =
                line.specifiers.list.iter().any(|specifier| matches!(specifier, Specifier::Record(_, None, _)));
            match &declarator.name {
                Some(name) => layout.add(
                    Member { name: name.name.clone(), ty, offset, bits: width.map(|width| (shift, width)) },
                    span,
                )?,
                None if width.is_some() => continue,
                None if is_anonymous => {
                    for inner in self.types().members(ty) {
                        layout.add(Member { offset: offset + inner.offset, ..inner.clone() }, span)?;
                    }
                }
                None => return fail("D_DECL_MNAME", span, "a member must have a name"),
            }
            layout.align = layout.align.max(self.types().align(ty));
        }
        Ok(())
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

    pub(super) fn enumeration(
        &mut self,
        tag: Option<&Ident>,
        enumerators: Option<&[(Ident, Option<ast::Expr>)]>,
    ) -> Checked<Type> {
        let (name, known) = self.tagged("enum", tag, enumerators.is_some());
        let Some(enumerators) = enumerators else {
            return Ok(known.unwrap_or_else(|| self.add_tag(name.clone(), Def::Enum(name, [].into()))));
        };
        if let Some(tag) = tag.filter(|_| {
            known.is_some_and(|ty| matches!(self.types().def(ty), Def::Enum(_, values) if !values.is_empty()))
        }) {
            return fail("D_DECL_TYPERED", tag.span, format!("`{name}` is defined again"));
        }
        let mut values: Vec<(String, i64)> = Vec::new();
        for (ident, written) in enumerators {
            let value = match written {
                None => values.last().map_or(0, |(_, last)| i128::from(*last) + 1),
                Some(written) => {
                    let value = self.value(written)?;
                    let not_constant =
                        || fail("D_DECL_ENCONST", written.span, "an enumerator's value must be an integer constant");
                    self.constant(&value).map_or_else(not_constant, Ok)?
                }
            };
            let Ok(value) = i32::try_from(value) else {
                return fail(
                    "D_DECL_ENOFLOW",
                    ident.span,
                    format!("`{}` is {value}, which does not fit in an `int`", ident.name),
                );
            };
            if let Err(mut error) = self.must_be_new(Scope::Global, ident) {
                if values.iter().any(|(earlier, _)| **earlier == *ident.name) {
                    error.tag = "D_UNKNOWN";
                }
                return Err(error);
            }
            self.env.symbols.insert((Scope::Global, ident.name.clone()), Symbol::Enumerator(value));
            values.push((ident.name.to_string(), value.into()));
        }
        Ok(self.add_tag(name.clone(), Def::Enum(name, values.into())))
    }
}
