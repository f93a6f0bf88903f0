//! One entry of a unit: a function, a variable, a type or a part of one.

use std::ops::Range;
use std::sync::Arc;

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwTag, LocationListEntry, Operation, RangeIter, Reader, UnitOffset,
    constants::*,
};

use super::{Bytes, Dwarf, Error, Language, Position, Result, Unit, damaged};
use crate::address::FileAddress;
use crate::elf::demangle;

/// An entry takes attributes from its abstract origin, and that from its declaration. No compiler makes a longer chain.
const LONGEST_CHAIN: usize = 8;
const DEEPEST_SCOPE: usize = 64;

#[derive(Clone)]
pub struct Entry {
    pub dwarf: Arc<Dwarf>,
    pub unit: Arc<Unit>,
    raw: DebuggingInformationEntry<Bytes>,
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.id().fmt(f)
    }
}

/// The linker leaves the entries of code that it has discarded, with addresses that count from 0 or 1.
pub(super) fn range(range: gimli::Range) -> Option<Range<FileAddress>> {
    (range.begin > 1).then_some(FileAddress(range.begin)..FileAddress(range.end))
}

pub(super) fn ranges(ranges: RangeIter<Bytes>) -> Result<Vec<Range<FileAddress>>> {
    Ok(ranges.filter_map(|it| it.map(range).transpose()).collect::<gimli::Result<_>>()?)
}

impl Entry {
    pub(super) fn read(dwarf: &Arc<Dwarf>, unit: &Arc<Unit>, offset: UnitOffset) -> Result<Entry> {
        Ok(Entry { dwarf: dwarf.clone(), unit: unit.clone(), raw: unit.raw.entry(offset)? })
    }

    /// Another entry of the same unit.
    pub fn beside(&self, offset: UnitOffset) -> Result<Entry> {
        Entry::read(&self.dwarf, &self.unit, offset)
    }

    /// Tells it from the other entries of its file.
    pub fn id(&self) -> (Position, usize) {
        (self.unit.position, self.raw.offset.0)
    }

    pub fn tag(&self) -> DwTag {
        self.raw.tag
    }

    /// An attribute that the entry has itself.
    pub fn own(&self, name: DwAt) -> Option<AttributeValue<Bytes>> {
        self.raw.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        let attribute = self.raw.attr(name)?;
        attribute.raw_value().udata_value().or_else(|| attribute.sdata_value().map(|value| value as u64))
    }

    pub fn flag(&self, name: DwAt) -> bool {
        matches!(self.own(name), Some(AttributeValue::Flag(true)))
    }

    pub fn address(&self, name: DwAt) -> Result<Option<FileAddress>> {
        let address = self.own(name).map(|value| self.unit.parsed().attr_address(value)).transpose()?;
        Ok(address.flatten().map(FileAddress))
    }

    /// The entry that one of its own attributes refers to.
    pub fn reference(&self, name: DwAt) -> Result<Option<Entry>> {
        let (is_shared, offset) = match self.own(name) {
            None => return Ok(None),
            Some(AttributeValue::UnitRef(offset)) => return self.beside(offset).map(Some),
            Some(AttributeValue::DebugInfoRef(offset)) if self.unit.is_split() => {
                let within = offset.to_unit_offset(&self.unit.raw.header);
                return self.beside(within.ok_or_else(|| damaged("a reference leaves its split unit"))?).map(Some);
            }
            Some(AttributeValue::DebugInfoRef(offset)) => (self.unit.position.is_shared, offset.0),
            Some(AttributeValue::DebugInfoRefSup(offset)) => (true, offset.0),
            Some(AttributeValue::DebugTypesRef(_)) => return Err(Error::TypeUnits),
            Some(_) => return Err(damaged("a reference has the form of something else")),
        };
        let unit = self.dwarf.unit(self.dwarf.unit_around(Position { is_shared, offset })?)?;
        Entry::read(&self.dwarf, &unit, UnitOffset(offset - unit.position.offset)).map(Some)
    }

    /// The first entry that is `wanted`, of this one and those from which it takes attributes.
    pub fn first(&self, wanted: impl Fn(&Entry) -> bool) -> Result<Option<Entry>> {
        let mut entry = self.clone();
        for _ in 0..LONGEST_CHAIN {
            if wanted(&entry) {
                return Ok(Some(entry));
            }
            let link =
                if entry.raw.has_attr(DW_AT_abstract_origin) { DW_AT_abstract_origin } else { DW_AT_specification };
            let Some(next) = entry.reference(link)? else { return Ok(None) };
            entry = next;
        }
        Err(damaged("an entry is its own origin"))
    }

    /// The entry from which this one has an attribute.
    pub fn holder(&self, name: DwAt) -> Result<Option<Entry>> {
        self.first(|entry| entry.raw.has_attr(name))
    }

    /// The entry of which this one is a copy, or else itself.
    pub fn origin(&self) -> Result<Entry> {
        Ok(self.first(|entry| !entry.raw.has_attr(DW_AT_abstract_origin))?.unwrap_or_else(|| self.clone()))
    }

    pub fn inherited_number(&self, name: DwAt) -> Result<Option<u64>> {
        Ok(self.holder(name)?.and_then(|holder| holder.number(name)))
    }

    pub fn inherited_flag(&self, name: DwAt) -> Result<bool> {
        Ok(self.holder(name)?.is_some_and(|holder| holder.flag(name)))
    }

    /// Its type, or the type that it is made from. `None` is `void`.
    pub fn ty(&self) -> Result<Option<Entry>> {
        self.holder(DW_AT_type)?.map_or(Ok(None), |holder| holder.reference(DW_AT_type))
    }

    fn text(&self, name: DwAt) -> Result<Option<String>> {
        let Some((value, holder)) = self.holder(name)?.and_then(|it| Some((it.own(name)?, it))) else {
            return Ok(None);
        };
        Ok(Some(holder.unit.parsed().attr_string(value)?.to_string_lossy()?.into()))
    }

    pub fn name(&self) -> Result<Option<String>> {
        self.text(DW_AT_name)
    }

    pub fn linkage_name(&self) -> Result<Option<String>> {
        self.text(DW_AT_linkage_name)
    }

    /// Its name after those of the namespaces, types and functions that it is declared in.
    pub fn qualified_name(&self) -> Result<Option<String>> {
        let (Some(mut name), mut inner) = (self.name()?, self.holder(DW_AT_name)?) else { return Ok(None) };
        for _ in 0..DEEPEST_SCOPE {
            let Some(outer) = inner.map_or(Ok(None), |it| it.parent())? else { break };
            let is_open = outer.tag() == DW_TAG_enumeration_type && !outer.flag(DW_AT_enum_class);
            match outer.name()? {
                Some(scope) if !is_open => name = format!("{scope}::{name}"),
                None if outer.tag() == DW_TAG_namespace => name = format!("(anonymous namespace)::{name}"),
                _ => {}
            }
            inner = outer.holder(DW_AT_name)?.or(Some(outer));
        }
        Ok(Some(name))
    }

    /// A function's name as it is shown for a symbol.
    pub fn function_name(&self) -> Result<String> {
        Ok(match self.linkage_name()?.filter(|name| name.starts_with("_Z") || name.starts_with("_R")) {
            Some(mangled) => demangle(&mangled).into(),
            None => self.qualified_name()?.unwrap_or_default(),
        })
    }

    /// The namespace, type, function or block that holds it.
    pub fn parent(&self) -> Result<Option<Entry>> {
        self.unit.parent(self.raw.offset)?.map(|offset| self.beside(offset)).transpose()
    }

    pub fn children(&self) -> Result<Vec<Entry>> {
        let (mut children, mut tree) = (Vec::new(), self.unit.raw.entries_tree(Some(self.raw.offset))?);
        let mut nodes = tree.root()?.children();
        while let Some(node) = nodes.next()? {
            children.push(Entry { dwarf: self.dwarf.clone(), unit: self.unit.clone(), raw: node.entry().clone() });
        }
        Ok(children)
    }

    pub fn children_of(&self, tag: DwTag) -> Result<Vec<Entry>> {
        Ok(self.children()?.into_iter().filter(|child| child.tag() == tag).collect())
    }

    /// The calls that have been inlined into it, at any depth. Each comes before those within it.
    pub fn inlined_calls(&self) -> Result<Vec<Entry>> {
        let calls = self.unit.within(self.raw.offset)?.iter().filter(|it| it.tag == DW_TAG_inlined_subroutine);
        calls.map(|node| self.beside(node.offset)).collect()
    }

    /// Its code, in the order in which it is listed.
    pub fn ranges(&self) -> Result<Vec<Range<FileAddress>>> {
        ranges(self.unit.parsed().die_ranges(&self.raw)?)
    }

    /// Whether a function shows signs of having been optimised by LLVM or Go: its calls are described, or its variables pass
    /// through registers.
    pub fn is_optimised(&self) -> bool {
        let is_in_register = |entry: LocationListEntry<Bytes>| {
            matches!(entry.data.operations(self.unit.raw.encoding()).next(), Ok(Some(Operation::Register { .. })))
        };
        let moves = |variable: &Entry| {
            let list = variable.own(DW_AT_location).and_then(|it| self.unit.parsed().attr_locations(it).ok()?);
            list.is_some_and(|list| list.map_while(|entry| entry.ok()).any(is_in_register))
        };
        self.flag(DW_AT_call_all_calls)
            || self.flag(DW_AT_GNU_all_call_sites)
            || !matches!(self.unit.language, Language::C | Language::Cpp)
                && self.children().is_ok_and(|children| children.iter().any(moves))
    }

    /// The file and the line at which it is declared.
    pub fn declared_at(&self) -> Result<Option<(String, u64)>> {
        let file = self.holder(DW_AT_decl_file)?.and_then(|it| it.unit.path(it.number(DW_AT_decl_file)?));
        Ok(file.zip(self.inherited_number(DW_AT_decl_line)?))
    }
}
