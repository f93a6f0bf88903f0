//! A file's DWARF: its units, their entries and their lines.
//!
//! Opening it reads nothing. A unit is parsed only when an address or a name leads to it, so the cost of a question
//! follows what is asked and not the size of the program. The contents are untrusted: every chain of references is
//! bounded, and what is malformed is an [`Error`].

mod bytes;
mod entry;
mod files;
mod inflater;
mod lines;
mod places;
mod scan;
mod search;
mod unit;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use gimli::{Reader, Section, UnitHeader};
use hashbrown::HashMap;

pub use self::bytes::Bytes;
pub use self::entry::Entry;
use self::files::SplitFiles;
pub use self::lines::{Moment, Row};
pub use self::places::{Places, SourcePlace};
pub use self::scan::Word;
pub use self::search::Found;
pub use self::unit::{Compiler, Language, Unit};
use super::Elf;
use crate::address::FileAddress;

pub type Sections = gimli::Dwarf<Bytes>;
pub type Result<T> = std::result::Result<T, Error>;

/// Why DWARF gives no answer. The message has the cause, a semicolon and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("its DWARF is damaged ({0}); build it again, or install its debug package again")]
    Damaged(String),
    #[error("a part of its DWARF is in {0}, which is missing or from another build; put that file back")]
    Missing(String),
    #[error("its DWARF keeps types in units of their own; build it without -fdebug-types-section")]
    TypeUnits,
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Error {
        match error {
            gimli::Error::Io => damaged("a section cannot be read"),
            error => damaged(&error.to_string()),
        }
    }
}

pub fn damaged(what: &str) -> Error {
    Error::Damaged(what.into())
}

/// Where a unit or an entry begins in `.debug_info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// It is in the file that `dwz` has made of what several programs share.
    is_shared: bool,
    offset: usize,
}

/// What the first entry of a unit says.
struct Root {
    unit: Position,
    ranges: Vec<Range<FileAddress>>,
    /// Where its part of `.debug_str_offsets` begins, or 0.
    strings: usize,
    is_split: bool,
}

pub struct Dwarf {
    sections: Arc<Sections>,
    split: SplitFiles,
    /// Go writes names into the entries themselves, where other compilers do so only with the shortest.
    has_names_inline: bool,
    /// Those of the file itself, and those of the shared file.
    headers: [OnceLock<Result<Vec<UnitHeader<Bytes>>>>; 2],
    listed_ranges: OnceLock<Vec<(Range<FileAddress>, Position)>>,
    roots: OnceLock<Result<Vec<Root>>>,
    units: Mutex<HashMap<Position, Arc<Unit>>>,
    searches: search::Memory,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Elf {
    /// The file's DWARF, from the file itself or from its debug file, if it has any.
    pub fn dwarf(&self) -> Result<Option<Arc<Dwarf>>> {
        let open = || {
            let Some(sections) = files::open(self)? else { return Ok(None) };
            let (headers, listed_ranges, roots, units, searches) = Default::default();
            let (sections, split, has_names_inline) = (Arc::new(sections), SplitFiles::of(self), self.is_go());
            Ok(Some(Arc::new(Dwarf {
                sections,
                split,
                has_names_inline,
                headers,
                listed_ranges,
                roots,
                units,
                searches,
            })))
        };
        self.dwarf.get_or_init(open).clone()
    }
}

impl Dwarf {
    fn file(&self, is_shared: bool) -> Option<&Arc<Sections>> {
        if is_shared { self.sections.sup.as_ref() } else { Some(&self.sections) }
    }

    fn headers(&self, is_shared: bool) -> Result<&[UnitHeader<Bytes>]> {
        let read = || Ok(self.file(is_shared).iter().flat_map(|file| file.units()).collect::<gimli::Result<_>>()?);
        self.headers[usize::from(is_shared)].get_or_init(read).as_deref().map_err(Error::clone)
    }

    /// The unit that has a byte at `position`.
    fn unit_around(&self, position: Position) -> Result<Position> {
        let headers = self.headers(position.is_shared)?;
        let header = headers[..headers.partition_point(|header| header.offset().0 <= position.offset)].last();
        Ok(Position { offset: header.ok_or_else(|| damaged("a reference leads to no unit"))?.offset().0, ..position })
    }

    /// The unit at `position`, which is not kept unless it has been before.
    fn peek(&self, position: Position) -> Result<Arc<Unit>> {
        let known = lock(&self.units).get(&position).cloned();
        known.map_or_else(|| Unit::open(self, position).map(Arc::new), Ok)
    }

    fn keep(&self, unit: Arc<Unit>) -> Arc<Unit> {
        lock(&self.units).entry(unit.position).or_insert(unit).clone()
    }

    fn unit(&self, position: Position) -> Result<Arc<Unit>> {
        self.peek(position).map(|unit| self.keep(unit))
    }

    fn roots(&self) -> Result<&[Root]> {
        let root = |header: &UnitHeader<Bytes>| {
            let unit = self.sections.unit(header.clone())?;
            Ok(Root {
                unit: Position { is_shared: false, offset: header.offset().0 },
                ranges: entry::ranges(self.sections.unit_ranges(&unit)?)?,
                strings: unit.str_offsets_base.0,
                is_split: unit.dwo_id.is_some(),
            })
        };
        self.roots.get_or_init(|| self.headers(false)?.iter().map(root).collect()).as_deref().map_err(Error::clone)
    }

    /// What `.debug_aranges` has. clang writes none, so it may leave units out.
    fn listed_ranges(&self) -> &[(Range<FileAddress>, Position)] {
        self.listed_ranges.get_or_init(|| {
            let (mut listed, mut headers) = (Vec::new(), self.sections.debug_aranges.headers());
            while let Ok(Some(header)) = headers.next() {
                let unit = Position { is_shared: false, offset: header.debug_info_offset().0 };
                let ranges = header.entries().map_while(|entry| entry.ok()).filter_map(|it| entry::range(it.range()));
                listed.extend(ranges.map(|range| (range, unit)));
            }
            listed
        })
    }

    /// The function whose code has `address`.
    pub fn function_at(self: &Arc<Self>, address: FileAddress) -> Result<Option<Entry>> {
        let listed = self.listed_ranges().iter().find(|(range, _)| range.contains(&address));
        let position = match listed {
            Some(&(_, unit)) => Some(unit),
            None => self.roots()?.iter().find(|it| it.ranges.iter().any(|it| it.contains(&address))).map(|it| it.unit),
        };
        position.map_or(Ok(None), |position| self.function_in(&self.unit(position)?, address))
    }

    /// The same, within one unit.
    pub fn function_in(self: &Arc<Self>, unit: &Arc<Unit>, address: FileAddress) -> Result<Option<Entry>> {
        unit.function_at(address)?.map(|offset| Entry::read(self, unit, offset)).transpose()
    }

    /// The sections of the split unit with this id and file name.
    fn split_sections(&self, id: gimli::DwoId, folder: Option<&Bytes>, name: Option<&Bytes>) -> Result<Sections> {
        let text = |bytes: Option<&Bytes>| bytes.map_or(Ok(String::new()), |it| it.to_string_lossy().map(String::from));
        self.split.open(&self.sections, id, &text(folder)?, &text(name)?)
    }

    /// Whether any unit may be split, or find its strings through a table. Either needs one of these sections.
    fn has_indexes(&self) -> bool {
        !self.sections.debug_addr.reader().is_empty() || !self.sections.debug_str_offsets.reader().is_empty()
    }
}
