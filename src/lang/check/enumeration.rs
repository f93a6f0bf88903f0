//! Enumerations.

use super::{Checked, Checker, fail};
use crate::lang::ast::{self, Ident};
use crate::lang::environment::Symbol;
use crate::lang::tree::{Int, Scope};
use crate::lang::types::Def;
use crate::lang::types::Type;

/// The integer that holds these values: an `int` if that will do, or when `packed` the smallest.
fn holder(values: &[(String, i64)], packed: bool) -> Int {
    let holds = |int: &Int| values.iter().all(|&(_, value)| int.wrap(value as u64) == value as u64);
    let small = [1, 2].into_iter().flat_map(|bytes| [false, true].map(|signed| Int { bytes, signed }));
    small.filter(|_| packed).chain([Int::I32, Int::U32]).find(holds).unwrap_or(Int::I64)
}

impl Checker<'_> {
    pub(super) fn enumeration(
        &mut self,
        tag: Option<&Ident>,
        enumerators: Option<&[(Ident, Option<ast::Expr>)]>,
        packed: bool,
    ) -> Checked<Type> {
        let (name, known) = self.tagged("enum", tag, enumerators.is_some());
        let Some(enumerators) = enumerators else {
            return Ok(known.unwrap_or_else(|| self.add_tag(name.clone(), Def::Enum(name, [].into(), Int::I32))));
        };
        if let Some(tag) = tag.filter(|_| {
            known.is_some_and(|ty| matches!(self.types().def(ty), Def::Enum(_, values, _) if !values.is_empty()))
        }) {
            return fail("D_DECL_TYPERED", tag.span, format!("`{name}` is defined again"));
        }
        let mut values: Vec<(String, i64)> = Vec::new();
        for (ident, written) in enumerators {
            let (value, is_flag) = match written {
                None => (values.last().map_or(0, |(_, last)| i128::from(*last) + 1), false),
                Some(written) => {
                    let value = self.value(written)?;
                    let not_constant =
                        || fail("D_DECL_ENCONST", written.span, "an enumerator's value must be an integer constant");
                    (
                        self.constant(&value).map_or_else(not_constant, Ok)?,
                        value.ty == Type::INT || value.ty == Type::UINT,
                    )
                }
            };
            // Headers use the top bit as a flag: `1u << 31`.
            let int = if value > i32::MAX.into() && is_flag { Int::U32 } else { Int::I32 };
            if i128::from(int.wrap(value as u64) as i64) != value {
                return fail(
                    "D_DECL_ENOFLOW",
                    ident.span,
                    format!("`{}` is {value}, which does not fit in an `int`", ident.name),
                );
            }
            if let Err(mut error) = self.must_be_new(Scope::Global, ident) {
                if values.iter().any(|(earlier, _)| **earlier == *ident.name) {
                    error.tag = "D_UNKNOWN";
                }
                return Err(error);
            }
            self.env.add_symbol(Scope::Global, &ident.name, Symbol::Enumerator(value as i64, int));
            values.push((ident.name.to_string(), value as i64));
        }
        let int = holder(&values, packed);
        Ok(self.add_tag(name.clone(), Def::Enum(name, values.into(), int)))
    }
}
