//! The places at which a function has been inlined.
//!
//! gcc marks the start of each inlined call in its table of lines, and copies the mark when it copies the code. Other
//! compilers say only which instructions come from the call, so its start is where control first meets one of those.

use std::collections::BTreeSet;
use std::ops::Range;

use gimli::constants::*;
use hashbrown::HashSet;

use super::placing::{Spot, spots_among};
use crate::address::FileAddress;
use crate::arch::code::Code;
use crate::elf::dwarf::{Compiler, Entry, Moment, Result, Row, Word};
use crate::probe::source::Occasion;

/// What a name in DWARF must have in it for a function to match `field`, if the field says enough.
pub(super) fn word(field: &str) -> Option<Word> {
    let mut depth = 0;
    let outside_brackets = |&c: &char| {
        depth += i32::from(c == '<');
        let is_outside = depth == 0;
        depth -= i32::from(c == '>' && depth > 0);
        is_outside
    };
    let plain: String = field.chars().filter(outside_brackets).collect();
    let last = plain.rsplit("::").next().unwrap_or(&plain);
    let is_literal = |text: &str| !text.contains(['*', '?', '[']);
    let unescaped = last.replace("\\*", "\0");
    if is_literal(&unescaped) && !last.is_empty() && !last.starts_with("operator") {
        return Some(Word::Whole(unescaped.replace('\\', "").replace('\0', "*")));
    }
    let words = plain.split('[').next()?.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty()).max_by_key(|word| word.len()).map(|word| Word::Part(word.into()))
}

/// The function with code of its own that a call is inlined into.
pub(super) fn host(call: &Entry) -> Result<Option<Entry>> {
    let mut outer = call.parent()?;
    while let Some(block) = outer.as_ref().filter(|it| it.tag() != DW_TAG_subprogram) {
        outer = block.parent()?;
    }
    Ok(outer)
}

fn touches(ranges: &[Range<FileAddress>], address: FileAddress) -> bool {
    ranges.iter().any(|range| range.contains(&address) || range.start == address)
}

fn marked_entry(call: &Entry) -> Result<Option<Moment>> {
    let view = call.number(DW_AT_GNU_entry_view);
    Ok(call.address(DW_AT_entry_pc)?.zip(view).map(|(address, view)| Moment { address, view }))
}

/// The line and the column of a function's name.
fn declared(call: &Entry) -> Result<(u64, u64)> {
    Ok((call.inherited_number(DW_AT_decl_line)?.unwrap_or(0), call.inherited_number(DW_AT_decl_column)?.unwrap_or(0)))
}

/// gcc splits the unlikely end off a function, and may inline that as well. It then says that the function's name calls it.
fn is_end_of_another(call: &Entry) -> Result<bool> {
    let called = (call.number(DW_AT_call_line).unwrap_or(0), call.number(DW_AT_call_column).unwrap_or(0));
    let caller =
        std::iter::successors(call.parent()?, |it| it.parent().ok()?).find(|it| it.tag() != DW_TAG_lexical_block);
    Ok(called == declared(call)?
        && caller.map(|it| it.origin()).transpose()?.map(|it| it.id()) == Some(call.origin()?.id()))
}

/// One start of an inlined call.
pub(super) struct Start {
    pub spot: Spot,
    pub occasion: Occasion,
}

/// The starts of `calls`, which are all inlined into `function`.
pub(super) fn starts(code: &Code<'_>, function: &Entry, calls: &[Entry]) -> Result<Vec<Start>> {
    let mut starts = Vec::new();
    let mut add = |call: &Entry, spot: Spot, is_sure| {
        let occasion = Occasion::Inlined { function: function.clone(), call: call.clone(), at: spot.at, is_sure };
        starts.push(Start { spot, occasion });
    };
    let is_gcc = function.unit.compiler == Compiler::Gcc;
    let is_optimised = if is_gcc { function.unit.has_marks() } else { function.is_optimised() };
    for call in calls {
        let ranges = call.ranges()?;
        match marked_entry(call)? {
            _ if is_end_of_another(call)? => {}
            Some(at) => add(call, Spot::marked(code, &function.unit, at, &ranges)?, true),
            None => {
                let own = BTreeSet::from_iter(ranges.iter().flat_map(|range| code.instructions_in(range)));
                // Code that has been hoisted out of the call is no statement to gcc, and has no line to LLVM.
                let mut firsts = BTreeSet::from_iter(call.address(DW_AT_entry_pc)?);
                for range in ranges.iter().filter(|_| is_optimised && call.own(DW_AT_entry_pc).is_none()) {
                    let rows = function
                        .unit
                        .rows_in(range)?
                        .iter()
                        .filter(|row| row.line > 0 && (row.is_statement || !is_gcc));
                    firsts.extend(rows.map(|row| row.at.address));
                }
                for spot in spots_among(
                    code,
                    &function.unit,
                    if firsts.is_empty() { &own } else { &firsts },
                    &own,
                    is_optimised,
                )? {
                    add(call, spot, true);
                }
            }
        }
    }
    for (call, at, is_sure) in copied_marks(function, calls)? {
        add(&call, Spot::marked(code, &function.unit, at, &call.ranges()?)?, is_sure);
    }
    Ok(starts)
}

/// The marks that gcc has copied, as when it unrolls a loop. Each has the call that it belongs to, and whether that is
/// sure.
fn copied_marks(function: &Entry, calls: &[Entry]) -> Result<Vec<(Entry, Moment, bool)>> {
    let mut statements: Vec<&Row> = Vec::new();
    for range in function.ranges()?.iter().filter(|_| calls.iter().any(|it| it.own(DW_AT_GNU_entry_view).is_some())) {
        // What is marked at the very start is the function itself, or an end that has been split off another.
        let is_own = |row: &&Row| row.is_statement && row.at != (Moment { address: range.start, view: 0 });
        statements.extend(function.unit.rows_in(range)?.iter().filter(is_own));
    }
    let place = |row: &Row| (row.file, row.line, row.column);
    // A mark is known by its place and by that of the next statement, which tells a function from its split end.
    let kind = |index: usize| Some((place(statements.get(index)?), place(statements.get(index + 1)?)));
    let kind_of = |call: &Entry| {
        let (at, name) = (marked_entry(call)?, declared(call)?);
        let index = statements.iter().position(|row| Some(row.at) == at && (row.line, row.column) == name);
        // All the statements of a function that a macro has made have one place.
        Result::Ok(index.and_then(kind).filter(|(mark, next)| mark != next))
    };
    let (mut kinds, wanted) = (Vec::new(), HashSet::<_>::from_iter(calls.iter().map(Entry::id)));
    let names = calls.iter().map(declared).collect::<Result<HashSet<_>>>()?;
    let mut originals = HashSet::new();
    for call in if statements.is_empty() { Vec::new() } else { function.inlined_calls()? } {
        if names.contains(&declared(&call)?) {
            originals.extend(marked_entry(&call)?);
            kinds.extend(kind_of(&call)?.map(|kind| call.ranges().map(|ranges| (kind, ranges, call))).transpose()?);
        }
    }
    let mut copies = Vec::new();
    for (index, row) in statements.iter().enumerate().filter(|(_, row)| !originals.contains(&row.at)) {
        let alike = Vec::from_iter(kinds.iter().filter(|(its, ..)| Some(*its) == kind(index)));
        let around = Vec::from_iter(alike.iter().copied().filter(|(_, ranges, _)| touches(ranges, row.at.address)));
        let owners = if around.is_empty() { alike } else { around };
        let is_wanted = |call: &Entry| Result::Ok(wanted.contains(&call.id()) && !is_end_of_another(call)?);
        if let Some((.., call)) = owners.last()
            && owners.iter().try_fold(true, |all, (.., call)| is_wanted(call).map(|is| all && is))?
        {
            copies.push((call.clone(), row.at, owners.len() == 1));
        }
    }
    Ok(copies)
}
