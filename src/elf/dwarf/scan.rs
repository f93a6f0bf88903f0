//! Finds the units that may have a name, with no index and without parsing every unit.
//!
//! An entry holds its name as an offset into `.debug_str`. So the name is looked for there, and its offset is then
//! looked for in the raw bytes of `.debug_info`, or in the table through which a unit finds its strings. Only the units
//! that have those four bytes are parsed. Some have them by chance, which costs time and changes no answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use gimli::{Abbreviation, DebugInfoOffset, Reader, Section, constants::*};
use memchr::memmem::{self, Finder};

use super::{Bytes, Dwarf, Position, Result, Sections, lock};

/// gcc writes a name into the entry itself if it takes no more room than an offset would.
const LONGEST_INLINE: usize = 3;
/// Up to this many offsets are each searched for in turn.
const FEW: usize = 6;
/// How far before a word the start of its name is looked for.
const LONGEST_PREFIX: usize = 256;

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

/// Units, each with the positions in `.debug_info` of what was found, if it was all found there as offsets.
pub(super) type Mentions = BTreeMap<Position, Option<Vec<usize>>>;

impl Word {
    pub(super) fn text(&self) -> &str {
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
pub(super) struct Offsets {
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

    pub fn add(&mut self, offset: usize) {
        self.few.extend((self.few.len() <= FEW && !self.has(offset)).then_some(offset as u32));
        self.bits.resize(self.bits.len().max(offset / 64 + 1), 0);
        self.bits[offset / 64] |= 1 << (offset % 64);
    }

    #[inline]
    fn has(&self, offset: usize) -> bool {
        self.bits.get(offset / 64).is_some_and(|bits| bits >> (offset % 64) & 1 != 0)
    }

    /// Gives `visit` each position in `section` at which one of them is written.
    pub fn locate(&self, section: &Bytes, mut visit: impl FnMut(usize)) -> Result<()> {
        if self.few.is_empty() {
            return Ok(());
        }
        let finders = Vec::from_iter(self.few.iter().map(|offset| Finder::new(&offset.to_le_bytes()).into_owned()));
        Ok(section.scan(3, |base, block| {
            if finders.len() <= FEW {
                for finder in &finders {
                    // Matches may overlap.
                    let next = |last: &usize| finder.find(&block[last + 1..]).map(|at| last + 1 + at);
                    std::iter::successors(finder.find(block), next).for_each(|at| visit(base + at));
                }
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
    pub(super) fn add_units(
        &self,
        units: &mut Mentions,
        locate: impl Fn(&Bytes, &mut dyn FnMut(usize)) -> Result<()>,
    ) -> Result<()> {
        for (is_shared, file) in [false, true].into_iter().filter_map(|it| Some((it, self.file(it)?))) {
            let mut failure = Ok(());
            locate(file.debug_info.reader(), &mut |offset| match self.unit_around(Position { is_shared, offset }) {
                Ok(unit) => units.entry(unit).or_insert(Some(Vec::new())).iter_mut().for_each(|hits| hits.push(offset)),
                Err(error) => failure = Err(error),
            })?;
            failure?;
        }
        Ok(())
    }

    /// The units that may have a name with one of `words`.
    pub(super) fn units_naming(&self, words: &[Word]) -> Result<Arc<Mentions>> {
        let search = || {
            let files = Vec::from_iter([&*self.sections].into_iter().chain(self.sections.sup()));
            let (offsets, mut units) = (Offsets::of_names(words, &files)?, Mentions::new());
            self.add_units(&mut units, |info, visit| offsets.locate(info, visit))?;
            for word in words.iter().filter(|word| self.is_inline(word)) {
                let mut inline = Mentions::new();
                self.add_units(&mut inline, |info, visit| word.locate(info, visit))?;
                units.extend(inline.into_keys().map(|unit| (unit, None)));
            }
            if self.has_indexes() {
                self.add_indexed_units(words, &offsets, &mut units)?;
            }
            Ok(Arc::new(units))
        };
        let known = lock(&self.searches.units).get(words).cloned();
        known.unwrap_or_else(|| lock(&self.searches.units).entry(words.into()).or_insert(search()).clone())
    }

    fn is_inline(&self, word: &Word) -> bool {
        self.has_names_inline || word.text().len() <= LONGEST_INLINE
    }

    /// Adds the units that have the names in a table of their own, or in a file of their own.
    fn add_indexed_units(&self, words: &[Word], offsets: &Offsets, units: &mut Mentions) -> Result<()> {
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
            units.extend(sharing.iter().map(|root| (root.unit, None)));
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
            units.extend(is_hit.then_some((root.unit, None)));
        }
        Ok(())
    }

    /// Whether `.debug_abbrev` has any of these runs of bytes, other than as the code with which an abbreviation begins.
    fn has_abbreviation(&self, wanted: &[&[u8]]) -> bool {
        let mut has = false;
        let search = |base, block: &[u8]| {
            // The first two bytes of a block have been seen as the end of the last.
            let counts = |at: usize| if at < 2 { base == 0 } else { block[at - 2..at] != [0, 0] };
            has = has || wanted.iter().any(|it| memmem::find_iter(block, it).any(counts));
        };
        self.sections.debug_abbrev.reader().scan(3, search).is_err() || has
    }

    /// Whether an entry may have its origin or its declaration in another unit, as after `dwz` or `-flto`.
    pub(super) fn refers_across_units(&self) -> bool {
        let links = [DW_AT_abstract_origin, DW_AT_specification].map(|link| [link.0 as u8, DW_FORM_ref_addr.0 as u8]);
        let search = || self.sections.sup.is_some() || self.has_abbreviation(&[&links[0], &links[1]]);
        *self.searches.refers_across_units.get_or_init(search)
    }

    /// Whether a unit is worth parsing for an entry that is of a `kind`, given the `hits` at which the unit has the entry's name.
    /// With `is_origin`, only an entry that another refers to counts.
    ///
    /// A header declares a name in every unit that includes it. The abbreviations tell how far before its name an entry
    /// begins, and with what code, so most such units can be passed over.
    pub(super) fn may_have(
        &self,
        (unit, hits): (Position, Option<&[usize]>),
        kind: impl Fn(&Abbreviation) -> bool,
        is_origin: bool,
    ) -> bool {
        let check = || {
            let (file, hits) = (self.file(unit.is_shared)?, hits?);
            let header = file.unit_header(DebugInfoOffset(unit.offset)).ok()?;
            let (abbreviations, mut bytes) = (file.abbreviations(&header).ok()?, file.debug_info.reader().clone());
            bytes.skip(unit.offset).and_then(|()| bytes.truncate(header.length_including_self())).ok()?;
            let all = || (1..).map_while(|code| abbreviations.get(code));
            let mut starts = Vec::new();
            for abbreviation in all().filter(|it| kind(it)) {
                let attributes = abbreviation.attributes();
                let Some(name) = attributes.iter().position(|it| it.name() == DW_AT_name) else { continue };
                let before: usize = attributes[..name].iter().map(|it| it.size(&header)).sum::<Option<_>>()?;
                let code = abbreviation.code();
                let has_code = |start: &usize| {
                    let mut entry = bytes.clone();
                    entry.skip(*start).and_then(|()| entry.read_uleb128()).is_ok_and(|it| it == code)
                };
                let distance = unit.offset + before + code.ilog2() as usize / 7 + 1;
                starts.extend(hits.iter().filter_map(|hit| hit.checked_sub(distance)).filter(has_code));
            }
            let is_link =
                |it: &&gimli::AttributeSpecification| [DW_AT_abstract_origin, DW_AT_specification].contains(&it.name());
            if !is_origin
                || all().flat_map(|it| it.attributes().iter().filter(is_link)).any(|it| it.form() != DW_FORM_ref4)
            {
                return Some(!starts.is_empty());
            }
            let (mut offsets, mut is_referred_to) = (Offsets::default(), false);
            starts.into_iter().for_each(|start| offsets.add(start));
            offsets.locate(&bytes, |_| is_referred_to = true).ok().map(|()| is_referred_to)
        };
        check().unwrap_or(true)
    }
}
