//! Finds entries by name, and the calls of a function that have been inlined.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use gimli::{Abbreviation, AttributeValue, DwTag, Reader, UnitOffset, constants::*};
use hashbrown::HashMap;

use super::scan::{Mentions, Offsets, Word};
use super::{Dwarf, Entry, Error, Language, Position, Result, Unit, lock};
use crate::address::FileAddress;

/// An inlined call refers to an abstract function, and that to a declaration, each perhaps in another unit.
const MOST_HOPS: usize = 3;

/// What a search gives. A unit that cannot be read does not spoil the others.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub entries: Vec<Entry>,
    pub trouble: Option<Error>,
}

/// What searches have found out.
#[derive(Default)]
pub(super) struct Memory {
    pub units: Mutex<HashMap<Vec<Word>, Result<Arc<Mentions>>>>,
    /// The units that have inlined calls, by the key of the search.
    callers: Mutex<HashMap<String, BTreeSet<Position>>>,
    /// The entries that other searches have found, by their keys.
    entries: Mutex<HashMap<String, Vec<(Position, usize)>>>,
    pub refers_across_units: OnceLock<bool>,
}

impl Dwarf {
    /// Adds to `found` the entries of a unit that have one of `tags` and are `wanted`.
    fn search_unit(
        self: &Arc<Self>,
        position: Position,
        tags: &[DwTag],
        found: &mut Found,
        wanted: &mut dyn FnMut(&Entry) -> Result<bool>,
    ) {
        let mut search = |unit: Arc<Unit>| {
            for node in unit.outline()?.iter().filter(|node| tags.contains(&node.tag)) {
                let entry = Entry::read(self, &unit, node.offset)?;
                if wanted(&entry)? {
                    self.keep(unit.clone());
                    found.entries.push(entry);
                }
            }
            Ok(())
        };
        if let Err(error) = self.peek(position).and_then(&mut search) {
            found.trouble.get_or_insert(error);
        }
    }

    /// The entries with one of `tags` that are called `name` and are `wanted`. A type that is only declared may be
    /// left out. The search ends with the unit in which the count reaches `enough`.
    pub fn named(
        self: &Arc<Self>,
        name: &str,
        tags: &[DwTag],
        enough: usize,
        mut wanted: impl FnMut(&Entry) -> Result<bool>,
    ) -> Found {
        let mut is_it = |entry: &Entry| Ok(entry.name()?.as_deref() == Some(name) && wanted(entry)?);
        let mut found = Found::default();
        match self.units_naming(&[Word::Whole(name.into())]) {
            Ok(units) => {
                let is_type = |tag| ![DW_TAG_variable, DW_TAG_member].contains(&tag);
                let is_declaration =
                    |it: &Abbreviation| it.attributes().iter().any(|it| it.name() == DW_AT_declaration);
                let kind = |it: &Abbreviation| tags.contains(&it.tag()) && !(is_type(it.tag()) && is_declaration(it));
                for (&unit, hits) in units.iter() {
                    if found.entries.len() < enough && self.may_have((unit, hits.as_deref()), kind, false) {
                        self.search_unit(unit, tags, &mut found, &mut is_it);
                    }
                }
            }
            Err(error) => found.trouble = Some(error),
        }
        found
    }

    /// What `search` finds. It is not run again for the same `key`.
    pub fn remembered(self: &Arc<Self>, key: &str, search: impl FnOnce() -> Found) -> Result<Found> {
        let Some(known) = lock(&self.searches.entries).get(key).cloned() else {
            let found = search();
            let ids = found.trouble.is_none().then(|| (key.into(), found.entries.iter().map(Entry::id).collect()));
            lock(&self.searches.entries).extend(ids);
            return Ok(found);
        };
        let entries = known.into_iter().map(|(unit, offset)| Entry::read(self, &self.unit(unit)?, UnitOffset(offset)));
        Ok(Found { entries: entries.collect::<Result<_>>()?, trouble: None })
    }

    /// The unit of the function at `address`, if no other can have inlined it: it is the only function of its name, its text
    /// is not in a header, and the units have been optimised each by itself.
    fn only_unit(self: &Arc<Self>, address: FileAddress) -> Result<Option<Position>> {
        let Some(function) = self.function_at(address)? else { return Ok(None) };
        let own_file = function.unit.with_lines().name.clone().or(function.unit.raw.name.clone());
        let own_file = own_file.map(|name| name.to_string_lossy().map(String::from)).transpose()?.unwrap_or_default();
        let is_own = |(path, _): (String, u64)| Path::new(&path).file_name() == Path::new(&own_file).file_name();
        let is_alone = function.inherited_flag(DW_AT_external)? && function.declared_at()?.is_some_and(is_own);
        let is_c = matches!(function.unit.language, Language::C | Language::Cpp);
        let is_plain = function.unit.language == Language::Assembly || is_c && is_alone && !self.refers_across_units();
        Ok(is_plain.then_some(function.unit.position))
    }

    /// The inlined calls of the functions that are `wanted`. The unit that declares each names one of `words`. The
    /// same `key` must mean the same search. `only` has where the functions start, if their name can mean no others.
    pub fn inlined_calls(
        self: &Arc<Self>,
        (key, only): (&str, &[FileAddress]),
        words: &[Word],
        mut wanted: impl FnMut(&Entry) -> Result<bool>,
    ) -> Found {
        let (mut found, mut verdicts) = (Found::default(), HashMap::new());
        let mut is_call = |call: &Entry| {
            let origin = match call.own(DW_AT_abstract_origin) {
                Some(AttributeValue::UnitRef(offset)) => (Some(call.id().0), false, offset.0),
                Some(AttributeValue::DebugInfoRef(offset)) => (None, false, offset.0),
                Some(AttributeValue::DebugInfoRefSup(offset)) => (None, true, offset.0),
                _ => return Ok(false),
            };
            verdicts.entry(origin).or_insert_with(|| wanted(call)).clone()
        };
        let known = lock(&self.searches.callers).get(key).cloned();
        let known = known
            .or_else(|| (!only.is_empty()).then(|| only.iter().map(|&start| self.only_unit(start).ok()?).collect())?);
        match known.map_or_else(|| self.units_calling(words), Ok) {
            Ok(units) => units.into_iter().for_each(|unit| {
                self.search_unit(unit, &[DW_TAG_inlined_subroutine], &mut found, &mut is_call);
            }),
            Err(error) => found.trouble = Some(error),
        }
        if found.trouble.is_none() {
            lock(&self.searches.callers).insert(key.into(), found.entries.iter().map(|call| call.id().0).collect());
        }
        found
    }

    /// The units that name one of `words`, and those that refer to a function there which has such a name.
    fn units_calling(self: &Arc<Self>, words: &[Word]) -> Result<BTreeSet<Position>> {
        let (naming, are_whole) = (self.units_naming(words)?, words.iter().all(|word| matches!(word, Word::Whole(_))));
        let is_across = !naming.is_empty() && self.refers_across_units();
        let declares = |(unit, hits): &(&Position, &Option<Vec<usize>>)| {
            !are_whole || self.may_have((**unit, hits.as_deref()), |it| it.tag() == DW_TAG_subprogram, !is_across)
        };
        let mut all = BTreeSet::from_iter(naming.iter().filter(declares).map(|(&unit, _)| unit));
        let mut new = Mentions::from_iter(all.iter().filter(|_| is_across).map(|&unit| (unit, None)));
        let mut may_be_origin = |function: &Entry| {
            let has_word = |name: String| words.iter().any(|word| name.contains(word.text()));
            let is_named = |name: Option<String>| name.is_some_and(has_word);
            Ok(function.own(DW_AT_low_pc).is_none()
                && (is_named(function.name()?) || is_named(function.linkage_name()?)))
        };
        for _ in 0..MOST_HOPS {
            let (mut origins, mut offsets) = (Found::default(), Offsets::default());
            for unit in std::mem::take(&mut new).into_keys() {
                self.search_unit(unit, &[DW_TAG_subprogram], &mut origins, &mut may_be_origin);
            }
            origins.entries.iter().map(Entry::id).for_each(|(unit, offset)| offsets.add(unit.offset + offset));
            self.add_units(&mut new, |info, visit| offsets.locate(info, visit))?;
            new.retain(|&unit, _| all.insert(unit));
        }
        Ok(all)
    }
}
