//! Finds entries by name, with no index and without parsing every unit.
//!
//! An entry holds its name as an offset into `.debug_str`. So the name is looked for there, and its offset is then
//! looked for in the raw bytes of `.debug_info`, or in the table through which a unit finds its strings. Only the units
//! that have those four bytes are parsed. Some have them by chance, which costs time and changes no answer.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};

use gimli::{AttributeValue, DwTag, Section, UnitOffset, constants::*};
use hashbrown::HashMap;
use memchr::memmem::Finder;

use super::{Bytes, Dwarf, Entry, Error, Position, Result, Sections, Unit, lock};

/// gcc writes a name into the entry itself if it takes no more room than an offset would.
const LONGEST_INLINE: usize = 3;
/// Up to this many offsets are each searched for in turn.
const FEW: usize = 6;
/// How far before a word the start of its name is looked for.
const LONGEST_PREFIX: usize = 256;
/// An inlined call refers to an abstract function, and that to a declaration, each perhaps in another unit.
const MOST_HOPS: usize = 3;

/// What the abbreviation for a skeleton unit has: its tag, with children or without, or before DWARF 5 the
/// attribute `DW_AT_GNU_dwo_name`.
const SKELETONS: [&[u8]; 3] = [&[0x4a, 0], &[0x4a, 1], &[0xb0, 0x42]];

/// What a name must have in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    /// The whole name, but for the arguments of a template.
    Whole(String),
    Part(String),
}

/// What a search gives. A unit that cannot be read does not spoil the others.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub entries: Vec<Entry>,
    pub trouble: Option<Error>,
}

/// What searches have found out.
#[derive(Default)]
pub(super) struct Memory {
    units: Mutex<HashMap<Vec<Word>, Result<Vec<Position>>>>,
    /// The units that have inlined calls, by the key of the search.
    callers: Mutex<HashMap<String, BTreeSet<Position>>>,
    /// The entries that other searches have found, by their keys.
    entries: Mutex<HashMap<String, Vec<(Position, usize)>>>,
    refers_across_units: OnceLock<bool>,
}

impl Word {
    fn text(&self) -> &str {
        let (Word::Whole(text) | Word::Part(text)) = self;
        text
    }

    /// Gives `visit` each offset in `section` at which a name with this word may start.
    fn locate(&self, section: &Bytes, mut visit: impl FnMut(usize)) -> Result<()> {
        let (finder, size) = (Finder::new(self.text()), self.text().len());
        Ok(section.scan(size + LONGEST_PREFIX, |base, block| {
            for at in finder.find_iter(block) {
                let start = match self {
                    Word::Whole(_) if !matches!(block.get(at + size), Some(0 | b'<')) => continue,
                    Word::Whole(_) => at,
                    // The linker stores a name as the end of a longer one, so any byte before the word may start one.
                    Word::Part(_) => memchr::memrchr(0, &block[..at]).map_or(0, |end| end + 1),
                };
                (start.max(at.saturating_sub(LONGEST_PREFIX))..=at).for_each(|start| visit(base + start));
            }
        })?)
    }
}

/// Offsets to be looked for.
#[derive(Default)]
struct Offsets {
    few: Vec<u32>,
    bits: Vec<u64>,
}

impl Offsets {
    fn of_names(words: &[Word], files: &[&Sections]) -> Result<Offsets> {
        let mut offsets = Offsets::default();
        for (word, file) in words.iter().flat_map(|word| files.iter().map(move |file| (word, file))) {
            word.locate(file.debug_str.reader(), |offset| offsets.add(offset))?;
        }
        Ok(offsets)
    }

    fn add(&mut self, offset: usize) {
        self.few.extend((self.few.len() <= FEW && !self.has(offset)).then_some(offset as u32));
        self.bits.resize(self.bits.len().max(offset / 64 + 1), 0);
        self.bits[offset / 64] |= 1 << (offset % 64);
    }

    #[inline]
    fn has(&self, offset: usize) -> bool {
        self.bits.get(offset / 64).is_some_and(|bits| bits >> (offset % 64) & 1 != 0)
    }

    /// Gives `visit` each position in `section` at which one of them is written.
    fn locate(&self, section: &Bytes, mut visit: impl FnMut(usize)) -> Result<()> {
        if self.few.is_empty() {
            return Ok(());
        }
        let finders = Vec::from_iter(self.few.iter().map(|offset| Finder::new(&offset.to_le_bytes()).into_owned()));
        Ok(section.scan(3, |base, block| {
            if finders.len() <= FEW {
                // A match may overlap the one that is meant, but is then in the same unit.
                finders.iter().flat_map(|finder| finder.find_iter(block)).for_each(|at| visit(base + at));
            } else {
                let words = block.array_windows().map(|&bytes| u32::from_le_bytes(bytes) as usize).enumerate();
                words.filter(|&(_, word)| self.has(word)).for_each(|(at, _)| visit(base + at));
            }
        })?)
    }

    /// The same for a table of offsets, in which each is aligned.
    fn locate_in_table(&self, table: &Bytes, mut visit: impl FnMut(usize)) -> Result<()> {
        Ok(table.scan(0, |base, block| {
            let words = block.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize).enumerate();
            words.filter(|&(_, word)| self.has(word)).for_each(|(index, _)| visit(base + 4 * index));
        })?)
    }
}

impl Dwarf {
    /// Adds the units in whose bytes `locate` finds something.
    fn add_units(
        &self,
        units: &mut BTreeSet<Position>,
        locate: impl Fn(&Bytes, &mut dyn FnMut(usize)) -> Result<()>,
    ) -> Result<()> {
        for (is_shared, file) in [false, true].into_iter().filter_map(|it| Some((it, self.file(it)?))) {
            let mut failure = Ok(());
            locate(file.debug_info.reader(), &mut |offset| match self.unit_around(Position { is_shared, offset }) {
                Ok(unit) => _ = units.insert(unit),
                Err(error) => failure = Err(error),
            })?;
            failure?;
        }
        Ok(())
    }

    /// The units that may have a name with one of `words`.
    fn units_naming(&self, words: &[Word]) -> Result<Vec<Position>> {
        let search = || {
            let files = Vec::from_iter([&*self.sections].into_iter().chain(self.sections.sup()));
            let (offsets, mut units) = (Offsets::of_names(words, &files)?, BTreeSet::new());
            self.add_units(&mut units, |info, visit| offsets.locate(info, visit))?;
            for word in words.iter().filter(|word| self.is_inline(word)) {
                self.add_units(&mut units, |info, visit| word.locate(info, visit))?;
            }
            if self.has_indexes() {
                self.add_indexed_units(words, &offsets, &mut units)?;
            }
            Ok(Vec::from_iter(units))
        };
        let known = lock(&self.searches.units).get(words).cloned();
        known.unwrap_or_else(|| lock(&self.searches.units).entry(words.into()).or_insert(search()).clone())
    }

    fn is_inline(&self, word: &Word) -> bool {
        self.has_names_inline || word.text().len() <= LONGEST_INLINE
    }

    /// Adds the units that have the names in a table of their own, or in a file of their own.
    fn add_indexed_units(&self, words: &[Word], offsets: &Offsets, units: &mut BTreeSet<Position>) -> Result<()> {
        let mut hits = Vec::new();
        offsets.locate_in_table(self.sections.debug_str_offsets.reader(), |at| hits.push(at))?;
        if hits.is_empty() && !self.has_abbreviation(&SKELETONS) {
            return Ok(());
        }
        let mut roots = Vec::from_iter(self.roots()?);
        roots.sort_by_key(|root| root.strings);
        for hit in hits {
            let before = &roots[..roots.partition_point(|root| root.strings <= hit)];
            // Units that have been optimised together share one table.
            let sharing = before.chunk_by(|a, b| a.strings == b.strings).next_back().unwrap_or_default();
            units.extend(sharing.iter().map(|root| root.unit));
        }
        // The units of a package share their strings, which are then searched once.
        let mut last: Option<(Bytes, Offsets)> = None;
        for root in roots.iter().filter(|root| root.is_split) {
            // The trouble with a unit that cannot be read is met again when it is searched.
            let mut is_hit = true;
            if let Ok(unit) = self.peek(root.unit) {
                let strings = unit.sections.debug_str.reader();
                let (_, offsets) = match last.take().filter(|(searched, _)| searched.is(strings)) {
                    Some(same) => last.insert(same),
                    None => last.insert((strings.clone(), Offsets::of_names(words, &[&unit.sections])?)),
                };
                is_hit = false;
                offsets.locate_in_table(unit.sections.debug_str_offsets.reader(), |_| is_hit = true)?;
                for word in words.iter().filter(|word| self.is_inline(word)) {
                    word.locate(unit.sections.debug_info.reader(), |_| is_hit = true)?;
                }
            }
            units.extend(is_hit.then_some(root.unit));
        }
        Ok(())
    }

    /// Whether `.debug_abbrev` has any of these runs of bytes.
    fn has_abbreviation(&self, wanted: &[&[u8]]) -> bool {
        let mut has = false;
        let search = |_, block: &[u8]| has = has || wanted.iter().any(|it| memchr::memmem::find(block, it).is_some());
        self.sections.debug_abbrev.reader().scan(3, search).is_err() || has
    }

    /// Whether an entry may have its origin or its declaration in another unit, as after `dwz` or `-flto`.
    fn refers_across_units(&self) -> bool {
        let links = [DW_AT_abstract_origin, DW_AT_specification].map(|link| [link.0 as u8, DW_FORM_ref_addr.0 as u8]);
        let search = || self.sections.sup.is_some() || self.has_abbreviation(&[&links[0], &links[1]]);
        *self.searches.refers_across_units.get_or_init(search)
    }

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

    /// The entries with one of `tags` that are called `name` and are `wanted`. The search ends with the unit in which the
    /// count reaches `enough`.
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
                for unit in units {
                    if found.entries.len() < enough {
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

    /// The inlined calls of the functions that are `wanted`. The unit that declares each names one of `words`. The
    /// same `key` must mean the same search.
    pub fn inlined_calls(
        self: &Arc<Self>,
        key: &str,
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
        let mut all = BTreeSet::from_iter(self.units_naming(words)?);
        let mut new = if !all.is_empty() && self.refers_across_units() { all.clone() } else { BTreeSet::new() };
        let mut may_be_origin = |function: &Entry| {
            let has_word = |name: String| words.iter().any(|word| name.contains(word.text()));
            let is_named = |name: Option<String>| name.is_some_and(has_word);
            Ok(function.own(DW_AT_low_pc).is_none()
                && (is_named(function.name()?) || is_named(function.linkage_name()?)))
        };
        for _ in 0..MOST_HOPS {
            let (mut origins, mut offsets) = (Found::default(), Offsets::default());
            for unit in std::mem::take(&mut new) {
                self.search_unit(unit, &[DW_TAG_subprogram], &mut origins, &mut may_be_origin);
            }
            origins.entries.iter().map(Entry::id).for_each(|(unit, offset)| offsets.add(unit.offset + offset));
            self.add_units(&mut new, |info, visit| offsets.locate(info, visit))?;
            new.retain(|&unit| all.insert(unit));
        }
        Ok(all)
    }
}
