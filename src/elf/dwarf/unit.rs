//! One unit: what the compiler made of one source file. A split unit and its skeleton are one here.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gimli::{AttributeValue, DebugInfoOffset, DwTag, Reader, UnitOffset, UnitRef, constants::*};

use super::{Bytes, Dwarf, Error, Position, Result, Row, Sections, damaged, entry};
use crate::address::FileAddress;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cpp,
    Rust,
    Go,
    Assembly,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    Gcc,
    Llvm,
    Other,
}

/// A stretch of code, and the function that has it.
type Extent = (Range<FileAddress>, UnitOffset);

pub struct Unit {
    pub(super) position: Position,
    pub(super) sections: Arc<Sections>,
    pub(super) raw: gimli::Unit<Bytes>,
    /// What has the lines of a split unit.
    skeleton: Option<(Arc<Sections>, gimli::Unit<Bytes>)>,
    pub language: Language,
    pub compiler: Compiler,
    /// The name of the compiler, with which gcc gives its options.
    producer: String,
    outline: OnceLock<Result<Vec<Node>>>,
    functions: OnceLock<Result<Vec<Extent>>>,
    pub(super) rows: OnceLock<Result<Vec<Row>>>,
}

/// An entry that can be searched for, or that can hold one.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub offset: UnitOffset,
    pub tag: DwTag,
    parent: Option<u32>,
    pub has_code: bool,
}

const OUTLINED: [DwTag; 12] = [
    DW_TAG_subprogram,
    DW_TAG_inlined_subroutine,
    DW_TAG_lexical_block,
    DW_TAG_namespace,
    DW_TAG_structure_type,
    DW_TAG_class_type,
    DW_TAG_union_type,
    DW_TAG_enumeration_type,
    DW_TAG_enumerator,
    DW_TAG_typedef,
    DW_TAG_variable,
    DW_TAG_member,
];

impl Unit {
    pub(super) fn open(dwarf: &Dwarf, position: Position) -> Result<Unit> {
        let mut sections = dwarf.file(position.is_shared).ok_or_else(|| damaged("it names no shared file"))?.clone();
        let mut raw = sections.unit(sections.unit_header(DebugInfoOffset(position.offset))?)?;
        let mut skeleton = None;
        if let Some(id) = raw.dwo_id {
            let name = raw.dwo_name()?.map(|name| sections.attr_string(&raw, name)).transpose()?;
            let split = dwarf.split_sections(id, raw.comp_dir.as_ref(), name.as_ref())?;
            let units = split.units().map_while(|header| split.unit(header.ok()?).ok());
            let mut whole =
                { units }.find(|it| it.dwo_id == Some(id)).ok_or_else(|| damaged("a split unit is lost"))?;
            whole.copy_relocated_attributes(&raw);
            skeleton = Some((std::mem::replace(&mut sections, split.into()), std::mem::replace(&mut raw, whole)));
        }
        let root = raw.entry(raw.root_offset())?;
        let language = match root.attr_value(DW_AT_language) {
            Some(AttributeValue::Language(language)) => language_of(language),
            _ => Language::Other,
        };
        let producer = root.attr_value(DW_AT_producer).map(|it| sections.attr_string(&raw, it)).transpose()?;
        let producer: String = producer.as_ref().map(Bytes::to_string_lossy).transpose()?.unwrap_or_default().into();
        let compiler = match &producer {
            name if name.starts_with("GNU ") => Compiler::Gcc,
            name if name.contains("clang") => Compiler::Llvm,
            _ => Compiler::Other,
        };
        let (outline, functions, rows) = Default::default();
        Ok(Unit { position, sections, raw, skeleton, language, compiler, producer, outline, functions, rows })
    }

    pub fn parsed(&self) -> UnitRef<'_, Bytes> {
        self.raw.unit_ref(&self.sections)
    }

    /// The part that has the table of lines.
    pub(super) fn with_lines(&self) -> UnitRef<'_, Bytes> {
        self.skeleton.as_ref().map_or(self.parsed(), |(sections, raw)| raw.unit_ref(sections))
    }

    pub(super) fn is_split(&self) -> bool {
        self.skeleton.is_some()
    }

    /// Whether gcc has marked the start of each statement and of each inlined call, as it does when it optimises.
    pub fn has_marks(&self) -> bool {
        let mut levels = self.producer.split(' ').filter(|option| option.starts_with("-O"));
        let is_optimised = levels.next_back().is_some_and(|level| level != "-O0");
        self.compiler == Compiler::Gcc && (is_optimised || self.has_attribute(DW_AT_GNU_locviews))
    }

    /// Whether it has more than lines and the names of functions. A unit that has been linked from others, or from which
    /// `dwz` has taken much, may have its types elsewhere.
    pub fn has_types(&self) -> bool {
        [DW_AT_type, DW_AT_prototyped, DW_AT_import].into_iter().any(|name| self.has_attribute(name))
            || self.abbreviations().any(|it| it.tag() == DW_TAG_formal_parameter)
    }

    /// Compilers number their abbreviations from 1.
    fn abbreviations(&self) -> impl Iterator<Item = &gimli::Abbreviation> {
        (1..).map_while(|code| self.raw.abbreviations.get(code))
    }

    fn has_attribute(&self, name: DwAt) -> bool {
        self.abbreviations().any(|abbreviation| abbreviation.attributes().iter().any(|it| it.name() == name))
    }

    /// The list of views at this offset in the section that has its lists of locations.
    pub fn views(&self, offset: usize) -> Result<Bytes> {
        let lists = &self.sections.locations;
        let mut sections = Vec::new();
        lists.borrow(|section| sections.push(section.clone()));
        let mut section = sections.swap_remove(usize::from(self.raw.header.version() >= 5));
        // In a split unit, gcc counts from the end of the section's header.
        section.skip(offset.saturating_add(if self.is_split() { self.raw.loclists_base.0 } else { 0 }))?;
        Ok(section)
    }

    /// The nodes, in order.
    pub(super) fn outline(&self) -> Result<&[Node]> {
        let read = || {
            let (mut nodes, mut open) = (Vec::new(), Vec::<(isize, u32)>::new());
            let mut entries = self.raw.entries_raw(None)?;
            while !entries.is_empty() {
                let (offset, depth) = (entries.next_offset(), entries.next_depth());
                let Some(abbreviation) = entries.read_abbreviation()? else { continue };
                let (tag, attributes) = (abbreviation.tag(), abbreviation.attributes());
                entries.skip_attributes(attributes)?;
                while open.pop_if(|(level, _)| *level >= depth).is_some() {}
                let has = |names: &[DwAt]| attributes.iter().any(|it| names.contains(&it.name()));
                // DWARF 4 declares a static member of a class as a member.
                if OUTLINED.contains(&tag) && (tag != DW_TAG_member || has(&[DW_AT_declaration])) {
                    let parent = open.last().map(|&(_, index)| index);
                    open.push((depth, nodes.len() as u32));
                    nodes.push(Node {
                        offset,
                        tag,
                        parent,
                        has_code: has(&[DW_AT_low_pc, DW_AT_ranges, DW_AT_entry_pc]),
                    });
                }
            }
            Ok(nodes)
        };
        self.outline.get_or_init(read).as_deref().map_err(Error::clone)
    }

    /// The node that holds the one at `offset`.
    pub(super) fn parent(&self, offset: UnitOffset) -> Result<Option<UnitOffset>> {
        let nodes = self.outline()?;
        let index = nodes.binary_search_by_key(&offset, |node| node.offset).ok();
        Ok(index.and_then(|index| nodes[index].parent).map(|parent| nodes[parent as usize].offset))
    }

    /// The nodes within the one at `offset`, at any depth.
    pub(super) fn within(&self, offset: UnitOffset) -> Result<&[Node]> {
        let nodes = self.outline()?;
        let Ok(index) = nodes.binary_search_by_key(&offset, |node| node.offset) else { return Ok(&[]) };
        let later = &nodes[index + 1..];
        Ok(&later[..later.iter().take_while(|node| node.parent >= Some(index as u32)).count()])
    }

    pub(super) fn function_at(&self, address: FileAddress) -> Result<Option<UnitOffset>> {
        let read = || {
            let mut functions = Vec::new();
            for node in self.outline()?.iter().filter(|node| node.has_code && node.tag == DW_TAG_subprogram) {
                let ranges = entry::ranges(self.parsed().die_ranges(&self.raw.entry(node.offset)?)?)?;
                functions.extend(ranges.into_iter().map(|range| (range, node.offset)));
            }
            functions.sort_by_key(|(range, _)| range.start);
            Ok(functions)
        };
        let functions = self.functions.get_or_init(read).as_deref().map_err(Error::clone)?;
        let last = functions[..functions.partition_point(|(range, _)| range.start <= address)].last();
        Ok(last.filter(|(range, _)| range.contains(&address)).map(|&(_, offset)| offset))
    }
}

fn language_of(language: DwLang) -> Language {
    const C: [DwLang; 5] = [DW_LANG_C89, DW_LANG_C, DW_LANG_C99, DW_LANG_C11, DW_LANG_C17];
    match language {
        _ if C.contains(&language) => Language::C,
        _ if language.static_string().is_some_and(|name| name.starts_with("DW_LANG_C_plus_plus")) => Language::Cpp,
        _ if language == DW_LANG_Rust => Language::Rust,
        _ if language == DW_LANG_Go => Language::Go,
        _ if language == DW_LANG_Mips_Assembler => Language::Assembly,
        _ => Language::Other,
    }
}
