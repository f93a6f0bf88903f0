//! Declarations of variables and typedefs.

use std::sync::Arc;

use super::specify::Declared;
use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{Declaration, Ident, Name, Specifier};
use crate::lang::environment::{NamedType, Symbol, spelt};
use crate::lang::library;
use crate::lang::source::Span;
use crate::lang::tree::{Repr, Scope, Variable};
use crate::lang::types::{Def, Type};

/// A backquote joins a module to one of its symbols, so no name that a script declares can have one.
pub fn unscoped(name: &str, span: Span) -> Checked<()> {
    if name.contains('`') {
        fail("D_DECL_SCOPE", span, "a name that is declared cannot hold a backquote")
    } else {
        Ok(())
    }
}

impl Checker<'_> {
    pub fn declaration(&mut self, declaration: &Declaration) -> Checked<()> {
        let span = declaration.specifiers.span;
        let (class, base) = self.specifiers(&declaration.specifiers)?;
        if let Some(class @ ("auto" | "register" | "static")) = class {
            return refuse(
                "D_DECL_BADCLASS",
                span,
                format!("D has no `{class}` variables"),
                "leave the word out, or use `self` or `this`",
            );
        }
        let has_tag =
            declaration.specifiers.list.iter().any(|it| matches!(it, Specifier::Record(..) | Specifier::Enum(..)));
        let shared = self.shared_attributes(&declaration.specifiers)?;
        for (declarator, _) in &declaration.declarators {
            let declared = self.derive(base, declarator, span)?;
            let Some(name) = &declarator.name else {
                if has_tag && declared.ty == base && declared.keys.is_empty() {
                    continue;
                }
                return fail("D_DECL_USELESS", span, "this declaration declares no name");
            };
            unscoped(&name.name, name.span)?;
            match class {
                Some("typedef") => {
                    let aligned = self.attributes(shared, &declarator.attributes)?.aligned;
                    let ty = aligned.map_or(declared.ty, |align| self.env.types.aligned(declared.ty, align));
                    self.define_typedef(name, Declared { ty, ..declared })?
                }
                Some("self") => self.declare_variable(Scope::Thread, name, declared)?,
                Some("this") => self.declare_variable(Scope::Clause, name, declared)?,
                None if declared.ty != Type::FUNCTION => self.declare_variable(Scope::Global, name, declared)?,
                _ => drop(self.env.externals.insert(name.name.clone())),
            }
        }
        Ok(())
    }

    fn define_typedef(&mut self, Ident { name, span }: &Ident, Declared { ty, keys }: Declared) -> Checked<()> {
        if !keys.is_empty() {
            return fail("D_DECL_DYNOBJ", *span, "an associative array is not a type that can be named");
        }
        if let Some(known) = self.env.typedefs.get(name).filter(|known| !known.predefined && known.ty != ty) {
            let remedy = format!("it is already `{}`", self.types().name(known.ty));
            return refuse("D_DECL_IDRED", *span, format!("the type `{name}` is defined again"), remedy);
        }
        self.env.typedefs.insert(name.clone(), NamedType { ty, predefined: false });
        Ok(())
    }

    fn declare_variable(&mut self, scope: Scope, name: &Ident, Declared { ty, keys }: Declared) -> Checked<()> {
        let keys: Vec<Type> = keys.into_iter().map(|(_, ty)| ty).collect();
        if scope == Scope::Clause && !keys.is_empty() {
            return refuse(
                "D_DECL_LOCASSC",
                name.span,
                "a `this` variable cannot be an associative array",
                "use `self`",
            );
        }
        if matches!(self.types().def(ty), Def::Array(_, 0)) {
            return refuse(
                "D_DECL_ARRNULL",
                name.span,
                "the array has no length",
                "give a length, or the types of its keys",
            );
        }
        self.must_have_size(ty, name.span)?;
        if !matches!(self.env.symbol(scope, &name.name), Some(Symbol::Variable { ty: old, keys: old_keys, .. }) if *old == ty && *old_keys == keys)
        {
            self.must_be_new(scope, name)?;
            self.add_variable(scope, &name.name, ty, self.types().repr(ty), keys);
        }
        Ok(())
    }

    pub(super) fn must_be_new(&self, scope: Scope, Ident { name, span }: &Ident) -> Checked<()> {
        let already = match self.env.symbol(scope, name) {
            Some(Symbol::Variable { ty, keys, .. }) if keys.is_empty() => {
                format!("a variable of type `{}`", self.types().name(*ty))
            }
            Some(Symbol::Variable { ty, .. }) => format!("an associative array of `{}`", self.types().name(*ty)),
            Some(Symbol::Enumerator(..)) => "an enumerator".into(),
            Some(Symbol::Inline(_)) => "an inline".into(),
            None if scope == Scope::Global && library::is_reserved(name) => "built into D".into(),

            None => return unscoped(name, *span),
        };
        refuse(
            "D_DECL_IDRED",
            *span,
            format!("`{}` is declared again", spelt(scope, name)),
            format!("it is already {already}"),
        )
    }

    pub(super) fn add_variable(
        &mut self,
        scope: Scope,
        name: &Name,
        ty: Type,
        repr: Repr,
        keys: Vec<Type>,
    ) -> Arc<Variable> {
        let variable = Arc::new(Variable {
            id: self.env.variable_count,
            name: name.to_string(),
            scope,
            repr,
            keys: keys.iter().map(|key| self.types().repr(*key)).collect(),
        });
        self.env.variable_count += 1;
        self.env.add_symbol(scope, name, Symbol::Variable { variable: variable.clone(), ty, keys });
        variable
    }
}
