//! What `packed` and `aligned` ask of a type or a member.

use super::{Checked, Checker, fail};
use crate::lang::ast::{Attribute, Specifier, Specifiers};

const MAX_ALIGNMENT: i128 = 1 << 16;

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub packed: bool,
    pub aligned: Option<u32>,
}

fn attribute(specifier: &Specifier) -> Option<&Attribute> {
    if let Specifier::Attribute(attribute) = specifier { Some(attribute) } else { None }
}

/// The places of the attributes that belong to the type that `list` defines.
fn of_definition(list: &[Specifier]) -> std::ops::Range<usize> {
    let defines = |it: &Specifier| matches!(it, Specifier::Record(_, _, Some(_)) | Specifier::Enum(_, Some(_)));
    let start = list.iter().position(defines).map_or(list.len(), |at| at + 1);
    start..start + list[start..].iter().map_while(attribute).count()
}

impl Checker<'_> {
    pub(super) fn type_attributes(&mut self, Specifiers { list, .. }: &Specifiers) -> Checked<Attributes> {
        self.attributes(Attributes::default(), list[of_definition(list)].iter().filter_map(attribute))
    }

    /// The attributes among the specifiers that apply to each of the things declared.
    pub(super) fn shared_attributes(&mut self, Specifiers { list, .. }: &Specifiers) -> Checked<Attributes> {
        let taken = of_definition(list);
        self.attributes(
            Attributes::default(),
            list[..taken.start].iter().chain(&list[taken.end..]).filter_map(attribute),
        )
    }

    /// Adds `written` to `all`.
    pub(super) fn attributes<'a>(
        &mut self,
        mut all: Attributes,
        written: impl IntoIterator<Item = &'a Attribute>,
    ) -> Checked<Attributes> {
        for attribute in written {
            let Attribute::Aligned(size) = attribute else {
                all.packed = true;
                continue;
            };
            let value = self.value(size)?;
            match self.constant(&value) {
                Some(bytes @ 1..=MAX_ALIGNMENT) if bytes.count_ones() == 1 => {
                    all.aligned = all.aligned.max(Some(bytes as u32))
                }
                _ => {
                    return fail(
                        "D_DECL_ATTR",
                        size.span,
                        format!("an alignment must be a power of two, up to {MAX_ALIGNMENT}"),
                    );
                }
            }
        }
        Ok(all)
    }
}
