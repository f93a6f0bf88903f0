//! From specifiers and a declarator to a type.

use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, Declarator, Derivation, Ident, Name, Parameters, Specifier, Specifiers};
use crate::lang::lex::{QUALIFIERS, STORAGE_CLASSES};
use crate::lang::library::kernel;
use crate::lang::limits::{MAX_TYPE_BYTES, MAX_TYPE_NESTING};
use crate::lang::program::Sought;
use crate::lang::source::Span;
use crate::lang::tree::Int;
use crate::lang::types::{Def, Type};

pub struct Declared {
    pub ty: Type,
    /// The keys, if this is an associative array. Its values then have the type `ty`.
    pub keys: Vec<(Option<Name>, Type)>,
}

impl Checker<'_> {
    /// The storage class and the type.
    pub(super) fn specifiers(&mut self, specifiers: &Specifiers) -> Checked<(Option<&'static str>, Type)> {
        let span = specifiers.span;
        let (mut class, mut base, mut modifiers) = (None, None, Vec::new());
        for specifier in &specifiers.list {
            let ty = match specifier {
                Specifier::Attribute(_) => continue,
                Specifier::Word(word) if QUALIFIERS.contains(word) => continue,
                Specifier::Word(word) if STORAGE_CLASSES.contains(word) => match class.replace(*word) {
                    Some(first) => {
                        return fail(
                            "D_DECL_CLASS",
                            span,
                            format!("a declaration cannot be both `{first}` and `{word}`"),
                        );
                    }
                    None => continue,
                },
                Specifier::Word(word @ ("short" | "long" | "signed" | "unsigned")) => {
                    modifiers.push(*word);
                    continue;
                }
                _ if base.is_some() => {
                    return refuse("D_DECL_COMBO", span, "a declaration has more than one type", "is a `;` missing?");
                }
                Specifier::Word("void") => Type::VOID,
                Specifier::Word("char") => Type::CHAR,
                Specifier::Word("float") => Type::FLOAT,
                Specifier::Word("double") => Type::DOUBLE,
                Specifier::Word(_) => Type::INT,
                Specifier::Named(name) if let Some(ty) = self.scoped_type(name, Sought::Typedef) => ty?,
                Specifier::Record(_, Some(tag), None) if let Some(ty) = self.scoped_type(tag, Sought::Record) => ty?,
                Specifier::Enum(Some(tag), None) if let Some(ty) = self.scoped_type(tag, Sought::Enumeration) => ty?,
                Specifier::Named(name) => self.typedef(name)?,
                Specifier::Record(keyword, tag, members) => {
                    let attributes = self.type_attributes(specifiers)?;
                    self.open_records += 1;
                    let record =
                        self.deeper(|it| it.record(keyword, tag.as_ref(), members.as_deref(), attributes, span));
                    self.open_records -= 1;
                    record?
                }
                Specifier::Enum(tag, enumerators) => {
                    let packed = self.type_attributes(specifiers)?.packed;
                    self.enumeration(tag.as_ref(), enumerators.as_deref(), packed)?
                }
            };
            base = Some(ty);
        }
        Ok((class, modified(base.unwrap_or(Type::INT), &modifiers, span)?))
    }

    fn typedef(&mut self, Ident { name, span }: &Ident) -> Checked<Type> {
        match self.env.typedefs.get(name) {
            Some(named) => Ok(named.ty),
            None if self.settings.foreign_types => Ok(self.env.types.declare(Def::Foreign(name.clone()))),
            None if kernel::TYPES.contains(&&**name) => {
                let message = format!("`{name}` is a type of the kernel's, and rdtrace sees only user programs");
                refuse("D_UNKNOWN", *span, message, kernel::INSTEAD_OF_TYPES)
            }
            None => refuse(
                "D_UNKNOWN",
                *span,
                format!("there is no type `{name}`"),
                "give it a `typedef` earlier in the file",
            ),
        }
    }

    /// A type with no storage class and no keys, as in a cast.
    pub fn plain_type(&mut self, written: &ast::Parameter) -> Checked<Type> {
        let (class, base) = self.specifiers(&written.specifiers)?;
        if let Some(class) = class.filter(|class| *class != "register") {
            return fail(
                "D_DECL_PARMCLASS",
                written.span,
                format!("`{class}` has no place in a parameter or a type's name"),
            );
        }
        match self.derive(base, &written.declarator, written.span)? {
            Declared { ty, keys } if keys.is_empty() => Ok(ty),
            _ => fail("D_DECL_PROTO_TYPE", written.span, "an associative array cannot be a parameter or a value"),
        }
    }

    pub(super) fn derive(&mut self, base: Type, declarator: &Declarator, span: Span) -> Checked<Declared> {
        let span = declarator.name.as_ref().map_or(span, |name| name.span);
        let mut declared = Declared { ty: base, keys: Vec::new() };
        for derivation in &declarator.derivations {
            if !declared.keys.is_empty() {
                return refuse(
                    "D_DECL_DYNOBJ",
                    span,
                    "an associative array cannot be part of another type",
                    "give it all the keys at once",
                );
            }
            match derivation {
                Derivation::Pointer => declared.ty = self.env.types.pointer_to(declared.ty),
                Derivation::Array(length) => declared.ty = self.array(declared.ty, length.as_ref(), span)?,
                Derivation::Tuple(parameters) => declared.keys = self.deeper(|it| it.tuple(parameters))?,
                Derivation::Function(parameters) => {
                    self.deeper(|it| it.prototype(parameters))?;
                    declared.ty = Type::FUNCTION;
                }
            }
            self.within_limits(declared.ty, span)?;
        }
        Ok(declared)
    }

    pub(super) fn within_limits(&self, ty: Type, span: Span) -> Checked<()> {
        if self.types().depth(ty) > MAX_TYPE_NESTING {
            return fail("D_LIMIT", span, format!("this type is nested more than {MAX_TYPE_NESTING} deep"));
        }
        Ok(())
    }

    /// Whether there can be objects of the type.
    pub(super) fn must_have_size(&self, ty: Type, span: Span) -> Checked<()> {
        match ty {
            Type::VOID | Type::FUNCTION => {
                fail("D_DECL_VOIDOBJ", span, format!("this cannot be a `{}`", self.types().name(ty)))
            }
            _ if self.types().is_incomplete(ty) => Err(self.incomplete("D_DECL_INCOMPLETE", ty, span)),
            _ => Ok(()),
        }
    }

    fn array(&mut self, element: Type, length: Option<&ast::Expr>, span: Span) -> Checked<Type> {
        self.must_have_size(element, span)?;
        if matches!(self.types().def(element), Def::Array(_, 0)) {
            return fail("D_DECL_ARRNULL", span, "only the first dimension of an array may be left out");
        }
        let Some(written) = length else { return Ok(self.env.types.array_of(element, 0)) };
        let length = self.value(written)?;
        match self.constant(&length) {
            Some(length) if length * i128::from(self.types().size(element).max(1)) > MAX_TYPE_BYTES.into() => fail(
                "D_DECL_ARRBIG",
                written.span,
                format!("the array is larger than the limit of {} GB", MAX_TYPE_BYTES >> 30),
            ),
            // Headers end a structure with `[0]`, which means `[]`.
            Some(length) if length >= (self.open_records == 0).into() => {
                Ok(self.env.types.array_of(element, length as u32))
            }
            _ => {
                let remedy = "for an associative array, give the types of its keys";
                refuse("D_DECL_ARRSUB", written.span, "the length of an array must be a positive constant", remedy)
            }
        }
    }

    fn tuple(&mut self, parameters: &Parameters) -> Checked<Vec<(Option<Name>, Type)>> {
        if let Some(span) = parameters.variadic {
            return fail("D_DECL_PROTO_VARARGS", span, "an associative array has a fixed number of keys");
        }
        let key = |parameter: &ast::Parameter| {
            let ty = self.plain_type(parameter)?;
            if self.types().size(ty) == 0 {
                return fail(
                    "D_DECL_PROTO_TYPE",
                    parameter.span,
                    format!("a key cannot be `{}`", self.types().name(ty)),
                );
            }
            let ty = if self.types().is_array(ty) && self.types().is_text(ty) { Type::STRING } else { ty };
            let ty = if self.types().is_array(ty) { self.decayed(ty) } else { ty };
            Ok((parameter.declarator.name.as_ref().map(|name| name.name.clone()), ty))
        };
        parameters.list.iter().map(key).collect()
    }

    /// The types of a function's or probe's parameters. The list is empty for `(void)`.
    pub(super) fn prototype(&mut self, parameters: &Parameters) -> Checked<Vec<Type>> {
        let mut types = Vec::new();
        for parameter in &parameters.list {
            match (self.plain_type(parameter)?, &parameter.declarator.name) {
                (Type::VOID, Some(name)) => {
                    return fail("D_DECL_PROTO_NAME", name.span, "a `void` parameter cannot have a name");
                }
                (Type::VOID, None) if parameters.list.len() > 1 || parameters.variadic.is_some() => {
                    return fail("D_DECL_PROTO_VOID", parameter.span, "`void` must be the only parameter");
                }
                (Type::VOID, None) => {}
                (ty, _) => types.push(ty),
            }
        }
        Ok(types)
    }
}

/// Applies `short`, `long`, `signed` and `unsigned`.
fn modified(base: Type, modifiers: &[&str], span: Span) -> Checked<Type> {
    let [short, long, signed, unsigned] =
        ["short", "long", "signed", "unsigned"].map(|word| modifiers.iter().filter(|given| **given == word).count());
    let integer = |bytes| Ok(Type::of(Int { bytes, signed: unsigned == 0 }));
    let invalid = |tag, why: &str| fail(tag, span, format!("invalid type: {why}"));
    match base {
        _ if modifiers.is_empty() => Ok(base),
        Type::CHAR if short + long > 0 => invalid("D_DECL_CHARATTR", "a `char` cannot be short or long"),
        Type::VOID => invalid("D_DECL_VOIDATTR", "`void` has no size or sign"),
        Type::CHAR | Type::INT if signed > 0 && unsigned > 0 => invalid("D_UNKNOWN", "it is both signed and unsigned"),
        Type::CHAR => integer(1),
        Type::INT => match (short, long) {
            (0, 0) => integer(4),
            (_, 0) => integer(2),
            (0, 1 | 2) => integer(8),
            (0, _) => invalid("D_DECL_ATTR", "`long` may be given at most twice"),
            _ => invalid("D_UNKNOWN", "it is both short and long"),
        },
        _ if signed + unsigned > 0 => invalid("D_DECL_SIGNINT", "only an integer can be signed or unsigned"),
        Type::DOUBLE if (short, long) == (0, 1) => Ok(Type::LONG_DOUBLE),
        Type::FLOAT | Type::DOUBLE if long < 2 => invalid("D_UNKNOWN", "there is no floating-point type of this size"),
        _ => invalid("D_DECL_LONGINT", "only an integer can be short or long"),
    }
}
